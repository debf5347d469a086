"""The largest model that trains on two budgets in the ratio 24:11, with and without each of the planner's levers."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import yaml

from benchmarks.runs import Outcome, print_header, print_row, train
from mpipe.utils.sizes import MIB, format_bytes

# fp32 weights, gradients and Adam's two moments.
STATE_BYTES = 16
TIMES_THE_BUDGETS = 5


def even_split(layers: int, folder: Path) -> list[str]:
    """Given its best chance: one sample at a time, everything recomputed, and the larger budget first."""
    blocks = [f"{kind}.{layer}" for layer in range(layers) for kind in ("attn", "mlp")]
    halves = [("embed", *blocks[:layers]), (*blocks[layers:], "head")]
    ranks = [{"units": list(half), "recompute": [unit for unit in half if unit in blocks]} for half in halves]
    (folder / "even.yaml").write_text(yaml.safe_dump({"replicas": [{"micro_batch_size": 1}], "ranks": ranks}))
    return [f"plan={folder / 'even.yaml'}"]


def deepest(attempt: Callable[[int], Outcome | None], guess: int) -> tuple[int, Outcome]:
    """Steps from the guess until one depth trains and the next does not."""
    layers, outcome = guess, attempt(guess)
    while outcome is None:
        layers, outcome = layers - 1, attempt(layers - 1)
    while layers >= guess and (deeper := attempt(layers + 1)):
        layers, outcome = layers + 1, deeper
    return layers, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or a card for both ranks to share, such as cuda:0")
    device = parser.parse_args().device
    dim, scale = (256, 8 * MIB) if device == "cpu" else (1024, 128 * MIB)
    shape = [f"decoder_embed_dim={dim}", f"decoder_ffn_embed_dim={4 * dim}", "precision=fp32", "tokens_per_sample=128"]
    common = [
        "recipe=tiny",
        *shape,
        "batch_size=4",
        "max_update=2",
        f"devices={device}@{24 * scale},{device}@{11 * scale}",
    ]
    blocks_in_budgets = 35 * scale / (STATE_BYTES * 12 * dim**2)

    def attempt(layers: int, *words: str) -> Outcome | None:
        return train([*common, f"decoder_layers={layers}", *words])

    with tempfile.TemporaryDirectory() as folder:
        even = deepest(lambda n: attempt(n, *even_split(n, Path(folder))), int(blocks_in_budgets * 22 / 35) - 1)
    planned = deepest(lambda n: attempt(n, "offload=none"), int(blocks_in_budgets) - 2)
    layers = int(TIMES_THE_BUDGETS * blocks_in_budgets) + 1
    offloaded = attempt(layers)
    assert offloaded, f"{layers} blocks do not fit with offload."

    print_header("Split", "Blocks", "Parameters", "Against even", "State / both budgets", "Peaks measured")
    rows = {
        "even": even,
        "planned, `offload=none`": planned,
        "planned, with offload (not the limit)": (layers, offloaded),
    }
    for name, (layers, outcome) in rows.items():
        count = outcome.plan["parameters"]
        ratios = f"{count / even[1].plan['parameters']:.2f}", f"{STATE_BYTES * count / (35 * scale):.2f}"
        peaks = " + ".join(format_bytes(outcome.peak_bytes(rank)) for rank in range(2))
        print_row(name, layers, f"{count:,}", *ratios, peaks)


if __name__ == "__main__":
    main()
