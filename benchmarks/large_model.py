"""GPT-2 XL's shape in bf16 at 1,024 tokens, against the time of its matrix products alone."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch

from benchmarks.runs import Outcome, print_header, print_row, train
from mpipe.hardware.host import release_freed_memory
from mpipe.utils.sizes import format_bytes

DIM, VOCAB, LENGTH = 1600, 50257, 1024
MODEL = ["recipe=gpt2_xl", "finetune_from_model=null", f"vocab_size={VOCAB}", "dropout=0", "attention_dropout=0"]


def seconds_of(work: Callable[[], object], device: str, repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def product_seconds(layers: int, tokens: int, device: str) -> float:
    """The three products of each linear layer, and of the head, for so many tokens at once."""
    # Without the instructions for bf16, fp32 is the faster by far.
    dtype = torch.bfloat16 if device != "cpu" or torch.cpu._is_avx512_bf16_supported() else torch.float32

    def of_layer(rows: int, columns: int) -> float:
        shapes = ((tokens, columns), (rows, columns), (tokens, rows))
        x, weight, y = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
        return seconds_of(lambda: (x @ weight.T, y @ weight, y.T @ x), device, 3)

    block = sum(of_layer(*shape) for shape in ((3 * DIM, DIM), (DIM, DIM), (4 * DIM, DIM), (DIM, 4 * DIM)))
    return layers * block + of_layer(VOCAB, DIM)


def trained(words: list[str]) -> Outcome:
    outcome = train([*MODEL, "precision=bf16", "update_freq=1", *words])
    assert outcome, f"{words} does not fit."
    return outcome


def on_the_cpu(layers: int) -> None:
    words = [f"decoder_layers={layers}", "devices=cpu", "memory_efficient=true", "host_memory=22GiB"]
    before = product_seconds(layers, LENGTH, "cpu")
    release_freed_memory()
    outcome = trained([*words, "batch_size=4", "max_update=2"])
    products = 4 * (before + product_seconds(layers, LENGTH, "cpu")) / 2
    print_header("Update of 4 samples", "Its matrix products alone", "Ratio", "Predicted", "Largest resident size")
    seconds, peak = outcome.seconds[0], format_bytes(outcome.updates[-1]["host_peak_bytes"][0])
    predicted = outcome.plan["seconds_per_update"]
    print_row(f"{seconds:.1f} s", f"{products:.1f} s", f"{seconds / products:.2f}", f"{predicted:.1f} s", peak)


def on_a_card(layers: int, device: str) -> None:
    """Shows what a small card's memory costs in speed. `benchmarks.one_card` has the peers."""
    print_header(torch.cuda.get_device_name(device), "Tokens/s")
    for devices in (device, f"{device}@11GiB", f"{device}@24GiB,{device}@11GiB"):
        words = [f"decoder_layers={layers}", f"devices={devices}", "batch_size=64", "max_update=3"]
        print_row(
            f"`devices={devices}`", f"{trained([*words, *['stages=2'] * (',' in devices)]).tokens_per_second:,.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or a card of 80 GB such as cuda:0")
    parser.add_argument("--layers", type=int, default=48)
    options = parser.parse_args()
    on_the_cpu(options.layers) if options.device == "cpu" else on_a_card(options.layers, options.device)


if __name__ == "__main__":
    main()
