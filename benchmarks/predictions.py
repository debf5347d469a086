"""Predicted against measured memory and time over 20 varied plans, and the time from launch to the first update."""

import argparse
import time
from statistics import median

from benchmarks.runs import print_header, print_row, train
from mpipe.utils.sizes import format_bytes

CPU_MODEL = ["recipe=megatron_small", "decoder_layers=12", "precision=fp32", "max_update=9"]
CARD_MODEL = ["recipe=gpt2_big", "update_freq=4", "max_update=4", "decoder_layers=24"]
SHALLOW = "decoder_layers=4"
ON_THE_PAIR = [
    [],
    ["offload=none"],
    ["offload=optimizer"],
    ["offload=all"],
    ["recompute=all"],
    ["tensor_parallel=2"],
    ["tensor_parallel=2", "offload=optimizer"],
    ["replicas=2", SHALLOW],
    ["replicas=2", "offload=all"],
    ["stages=2", SHALLOW, "tokens_per_sample=256"],
    ["stages=2", SHALLOW, "update_freq=16"],
    ["precision=bf16"],
    ["precision=bf16", "memory_efficient=true"],
    ["optimizer=adafactor"],
    ["optimizer=nag", "lr=1e-3"],
    ["train_layers=3"],
    ["lora_rank=8"],
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or a card for both ranks to share, such as cuda:0")
    parser.add_argument("--plans", type=int, default=20)
    options = parser.parse_args()
    model, mebibytes = (CPU_MODEL, 5.5) if options.device == "cpu" else (CARD_MODEL, 430)
    large, small = (f"{options.device}@{share * mebibytes:g}MiB" for share in (24, 11))
    cases = [("24:11", words) for words in ON_THE_PAIR] + [("11:24", []), ("24", []), ("11", [])]
    devices = {"24:11": f"{large},{small}", "11:24": f"{small},{large}", "24": large, "11": small}
    memory_errors, time_errors = list[float](), list[tuple[float, float]]()
    print_header("Budgets", "Settings", "Peaks", "Against predicted", "Predicted seconds", "Median update", "Fastest")
    for budgets, words in cases[: options.plans]:
        outcome = train([*model, f"devices={devices[budgets]}", *words])
        assert outcome, f"{words} does not fit."
        used = {rank: entry["peak_bytes"] for rank, entry in enumerate(outcome.plan["ranks"]) if entry["units"]}
        errors = [outcome.peak_bytes(rank) / predicted - 1 for rank, predicted in used.items()]
        memory_errors += errors
        seconds = outcome.plan["seconds_per_update"]
        time_errors.append((median(outcome.seconds) / seconds - 1, min(outcome.seconds) / seconds - 1))
        peaks = " + ".join(format_bytes(outcome.peak_bytes(rank)) for rank in used)
        times = f"{seconds:.2f}", *(f"{error:+z.0%}" for error in time_errors[-1])
        print_row(
            budgets, " ".join(f"`{word}`" for word in words), peaks, ", ".join(f"{e:+z.1%}" for e in errors), *times
        )
    memory, typical, fastest = (median(map(abs, errors)) for errors in (memory_errors, *zip(*time_errors)))
    print(f"\nMedian error: {memory:.2%} in memory, {typical:.1%} in time, and {fastest:.1%} for the fastest update.")
    start = time.perf_counter()
    train(["recipe=tiny", f"devices={large},{small}", "stages=2", "max_update=1"])
    print(f"From launch to exit, with one update of `tiny` on two workers: {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
