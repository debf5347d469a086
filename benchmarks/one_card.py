"""mpipe beside `transformers`, eager, compiled and with Liger, on one card of 80 GB, in bf16 and with random weights.

Liger takes part where `liger-kernel` is installed, and the LoRA peers where `peft` is.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np
import torch

from benchmarks.card_peers import FORMS, LORA_RANK, SHAPES, Shape, shape_of
from benchmarks.large_model import seconds_of
from benchmarks.runs import print_header, print_row, train
from mpipe.utils.sizes import format_bytes

_UPDATES = 4


def product_rate(device: str, size: int) -> float:
    square = torch.randn(size, size, device=device).bfloat16()
    return 2 * size**3 / seconds_of(lambda: [square @ square for _ in range(10)], device, 5) * 10


def flops_per_token(model: str, shape: Shape) -> float:
    """Counts the products of both passes, with causal attention. A frozen matrix takes two of its three."""
    is_frozen, kv_dim = model != "gpt2_xl", shape.dim // shape.heads * shape.kv_heads
    block = shape.dim * (2 * shape.dim + 2 * kv_dim + (3 if is_frozen else 2) * shape.ffn_dim)
    matrices = shape.layers * block + shape.vocab * shape.dim
    return (4 if is_frozen else 6) * matrices + 6 * shape.layers * shape.length * shape.dim


def peer(model: str, form: str, device: str, is_tiny: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.card_peers", model, form, device, *(["tiny"] if is_tiny else [])]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return {"absent": "failed"} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def ours(model: str, shape: Shape, device: str, kernels: str) -> dict[str, Any]:
    words = [f"recipe={model}", "finetune_from_model=null", f"devices={device}", f"kernels={kernels}", "precision=bf16"]
    words += [f"decoder_layers={shape.layers}", f"decoder_embed_dim={shape.dim}", f"vocab_size={shape.vocab}"]
    words += [f"decoder_ffn_embed_dim={shape.ffn_dim}", f"decoder_attention_heads={shape.heads}", "update_freq=1"]
    words += [f"tokens_per_sample={shape.length}", f"batch_size={shape.samples}", f"max_update={_UPDATES}"]
    words += ["dropout=0", "attention_dropout=0", f"lora_rank={0 if model == 'gpt2_xl' else LORA_RANK}"]
    with tempfile.TemporaryDirectory() as folder:
        ids = np.random.default_rng(0).integers(
            min(shape.vocab, 2**16), size=_UPDATES * shape.samples * shape.length + 1
        )
        ids.astype(np.uint16).tofile(f"{folder}/train.bin")
        outcome = train([*words, f"data={folder}"])
    if outcome is None:
        return {"absent": "does not fit"}
    speed, peak = shape.samples * shape.length / min(outcome.seconds), outcome.updates[-1]["peak_bytes"][0]
    size = outcome.plan["replicas"][0]["micro_batch_size"]
    return {"tokens_per_second": speed, "peak_bytes": peak, "micro_batch_size": size}


def race(model: str, device: str, is_tiny: bool) -> None:
    """Each row is printed as soon as it is known, and is the fastest of its timed updates."""
    shape, rate = shape_of(model, is_tiny), product_rate(device, 64 if is_tiny else 8192)
    if device != "cpu":
        torch.cuda.empty_cache()
    of_rate = f"Of the measured {rate / 1e12:.0f} TFLOP/s"
    print_header(f"`{model}`", "Tokens/s", of_rate, "Against mpipe", "Peak", "Micro-batch")
    first = ours(model, shape, device, "auto")

    def show(name: str, result: dict[str, Any]) -> dict[str, Any]:
        if not (speed := result.get("tokens_per_second")):
            print_row(name, result["absent"], "", "", "", "")
            return result
        share, ratio = speed * flops_per_token(model, shape) / rate, speed / first.get("tokens_per_second", np.nan)
        peak = format_bytes(result["peak_bytes"]) if result["peak_bytes"] else ""
        print_row(name, f"{speed:,.0f}", f"{share:.0%}", f"{ratio:.2f}", peak, result["micro_batch_size"])
        return result

    show("mpipe", first)
    peers = [show(f"`transformers`, {form}", peer(model, form, device, is_tiny)) for form in FORMS]
    if peaks := [each["peak_bytes"] for each in peers if each.get("peak_bytes")]:
        # The planner spends whatever memory it has, so it is also held to less than any peer took.
        show("mpipe, capped at the peers' least peak", ours(model, shape, f"{device}@{min(peaks)}", "auto"))
    show("mpipe, `kernels=eager`", ours(model, shape, device, "eager"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="a model that shows only that the benchmark runs")
    options = parser.parse_args()
    race(options.model, options.device, options.tiny)


if __name__ == "__main__":
    main()
