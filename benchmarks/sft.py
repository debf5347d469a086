"""mpipe beside TRL's `SFTTrainer` on one device: LoRA on the same conversations, with the loss on the replies.

It needs `pip install trl`. TRL's ways of batching are tried first, and the fastest then takes turns with mpipe.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from benchmarks.runs import print_header, print_row, train
from benchmarks.sft_trl import LR, RANK, Setting

Messages = list[dict[str, str]]
_LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}


def conversations(count: int, words: int) -> list[Messages]:
    """Returns chats of one to three exchanges from Python's documentation. A typical reply has so many words."""
    pick = random.Random(0)
    prose = [word for word in " ".join(topics.values()).split() if word.isascii() and word.isalpha()]

    def turn(role: str, typical: float) -> dict[str, str]:
        length, start = math.ceil(typical * min(pick.lognormvariate(0, 0.6), 3)), pick.randrange(len(prose) // 2)
        return {"role": role, "content": " ".join(prose[start : start + length]) + "."}

    exchanges = (pick.choice((1, 1, 2, 3)) for _ in range(count))
    return [[each for _ in range(n) for each in (turn("user", words / 3), turn("assistant", words))] for n in exchanges]


def labelled(tokenizer: Any, messages: Messages) -> dict[str, list[int]]:
    """Marks each reply, through its end-of-turn token, without any of mpipe's code."""

    def ids(count: int, prompts: bool) -> list[int]:
        return list(tokenizer.apply_chat_template(messages[:count], add_generation_prompt=prompts)["input_ids"])

    whole, labels = ids(len(messages), False), list[int]()
    for reply in range(1, len(messages), 2):
        start = len(ids(reply, True))
        labels += [-100] * (start - len(labels)) + whole[start : whole.index(tokenizer.eos_token_id, start) + 1]
    return {"input_ids": whole[: len(labels)], "labels": labels}


def candidates(count: int, longest: int, on_card: bool) -> list[Setting]:
    """Without FlashAttention a flattened batch pays for attention across conversations, so small ones may win."""
    if not on_card:
        sizes_of = {"padded": (1, 2, 4), "padding_free": (2, 4), "packing": (longest,)}
        return [Setting(batching, size) for batching, own in sizes_of.items() for size in own]
    sizes = sorted({max(count // parts, 1) for parts in (1, 2, 4, 8)})
    kinds = ["sdpa", *(["flash_attention_2"] if find_spec("flash_attn") else [])]
    flattened = [Setting("padding_free", size, kind) for size in sizes for kind in kinds]
    packed = [Setting("packing", longest * times, kind) for times in (1, 8, 32) for kind in kinds]
    return [*(Setting("padded", size) for size in sizes), *flattened, *packed]


def run_trl(folder: Path, task: dict[str, Any], settings: list[Setting], updates: int) -> list[dict[str, Any]]:
    (path := folder / "task.json").write_text(json.dumps(task | {"settings": settings, "updates": updates}))
    environment = {"THP_MEM_ALLOC_ENABLE": "1", **os.environ}  # mpipe switches on huge pages for itself.
    if task["device"] != "cpu":  # The trainer takes every card that it sees.
        visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), int(task["device"].partition(":")[2] or 0)
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
        environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    command = [sys.executable, "-m", "benchmarks.sft_trl", str(path)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode or not done.stdout:
        raise SystemExit(done.stderr)
    return list(map(json.loads, done.stdout.splitlines()))


def race(folder: Path, options: argparse.Namespace) -> None:
    from transformers import AutoTokenizer

    on_card, tokenizer = options.device != "cpu", AutoTokenizer.from_pretrained(options.model)
    precision = options.precision or ("bf16" if on_card else "fp32")
    chats = conversations(options.conversations or (128 if on_card else 8), 150 if on_card else 40)
    rows = [labelled(tokenizer, messages) for messages in chats]
    lengths = [len(row["input_ids"]) for row in rows]
    tokens, counted = sum(lengths), sum(label >= 0 for row in rows for label in row["labels"])
    print(f"{options.model} on {options.device} in {precision}, against TRL {version('trl')}.")
    print(f"An update is {len(rows)} conversations of {min(lengths)} to {max(lengths)} tokens.")
    print(f"It has {tokens:,} tokens, of which {counted:,} count in the loss.\n")

    task = {"model": options.model, "device": options.device, "precision": precision, "rows": rows}
    tried = run_trl(folder, task, candidates(len(rows), max(lengths), on_card), tries := 4 if on_card else 2)
    fastest = Setting(*min(tried, key=lambda each: min(each["seconds"]))["setting"])
    tried += run_trl(folder, task, [fastest._replace(loss="fused")], tries)
    print_header("TRL's settings", "Tokens/s")
    for each in tried:
        print_row(Setting(*each["setting"]), f"{tokens / min(each['seconds']):,.0f}")
    best = Setting(*min(tried, key=lambda each: min(each["seconds"]))["setting"])

    (data := folder / "data").mkdir()
    for name in ("train.jsonl", "valid.jsonl"):  # With a part for validation, none is held out.
        (data / name).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    words = [f"finetune_from_model={options.model}", f"data={data}", f"devices={options.device}", "optimizer=adamw"]
    words += [f"precision={precision}", f"batch_size={len(rows)}", f"tokens_per_sample={max(lengths) + 1}"]
    words += [
        f"lora_rank={RANK}",
        "lora_targets=all-linear",
        f"lr={LR}",
        "clip_norm=1",
        f"max_update={options.updates}",
    ]
    ours, theirs = list[float](), list[float]()
    for _ in range(options.rounds):
        if (outcome := train(words)) is None:
            raise SystemExit("mpipe finds that it does not fit.")
        (peer,) = run_trl(folder, task, [best], options.updates)
        first = outcome.updates[0]
        if (first["tokens"], peer["tokens"]) != (counted, tokens):
            raise SystemExit(f"The updates differ: mpipe counts {first['tokens']}, and TRL reads {peer['tokens']}.")
        if not math.isclose(first["loss"], peer["loss"], rel_tol=_LOSS_TOLERANCE[precision]):
            raise SystemExit(f"The first losses differ: {first['loss']} in mpipe, and {peer['loss']} in TRL.")
        ours += outcome.seconds
        theirs += peer["seconds"]

    print()
    print_header("Trainer", "Tokens/s, median", "Slowest to fastest", "Against TRL", "First loss")
    for name, seconds, loss in (("mpipe", ours, first["loss"]), (f"TRL: {best}", theirs, peer["loss"])):
        spread, ratio = (
            f"{tokens / max(seconds):,.0f} to {tokens / min(seconds):,.0f}",
            median(theirs) / median(seconds),
        )
        print_row(name, f"{tokens / median(seconds):,.0f}", spread, f"{ratio:.2f}", f"{loss:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", help="cpu, or a card such as cuda:0")
    parser.add_argument("--precision", choices=_LOSS_TOLERANCE, help="default: fp32 on a CPU, bf16 on a card")
    parser.add_argument("--conversations", type=int, help="in an update; default: 8 on a CPU, 128 on a card")
    parser.add_argument("--rounds", type=int, default=2, help="turns that each trainer takes")
    parser.add_argument("--updates", type=int, default=4, help="in a turn, of which the first is not timed")
    options = parser.parse_args()
    if options.rounds < 1 or options.updates < 2:
        parser.error("it takes at least one round of two updates")
    if find_spec("trl") is None:
        parser.error("it needs TRL: pip install trl")
    with tempfile.TemporaryDirectory() as folder:
        race(Path(folder), options)


if __name__ == "__main__":
    main()
