"""The simulator's seconds against the paced ones, over plans of every kind."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from statistics import median

from benchmarks.paced.cases import Case
from benchmarks.paced.speeds import paced
from benchmarks.runs import print_header, print_row

_PLANS = 30
_CARDS = ["titan-rtx", "rtx-3090", "rtx-4090", "rtx-2080-ti", "rtx-3060", "v100-16gb", "a6000"]
_RECIPES = ["gpt2_big", "gpt2_xl", "qwen3_lora", "gpt_neo_2_7b"]
_KINDS = [
    (2, "stages=2"),
    (3, "stages=3 recompute=all"),
    (4, ""),
    (2, "tensor_parallel=2"),
    (4, "tensor_parallel=2 stages=2"),
    (2, "replicas=2"),
    (4, "replicas=2 stages=2"),
    (3, "replicas=3"),
    (2, "offload=optimizer stages=2"),
    (2, "offload=all stages=2"),
    (1, "offload=all"),
    (1, "offload=optimizer"),
    (2, "offload=optimizer replicas=2"),
    (2, "offload=all tensor_parallel=2"),
    (3, "tensor_parallel=3"),
]


def varied(seed: int) -> Iterator[tuple[Case, int]]:
    """Yields shortened models on cards that are drawn by chance, with their samples. Four are on two machines."""
    draw = random.Random(seed)
    for count, bindings in islice(cycle(_KINDS), _PLANS):
        cards, layers = draw.sample(_CARDS, count), draw.choice([4, 6, 8])
        devices = ";".join(",".join(machine) for machine in (cards[:2], cards[2:]) if machine)
        words = ("finetune_from_model=null", f"decoder_layers={layers}", *bindings.split())
        case = Case("", draw.choice(_RECIPES), devices if count == 4 else ",".join(cards), words)
        yield case, draw.choice([4, 8, 13, 32])


def report(seed: int) -> None:
    print_header("Recipe", "Cards", "Settings", "Samples", "Predicted seconds", "Paced (simulated)", "Error")
    errors = []
    for case, samples in varied(seed):
        planned = case.planned(samples)
        seconds = planned.seconds_per_update, paced(planned).seconds
        errors.append(abs(error := seconds[0] / seconds[1] - 1))
        print_row(*case[1:3], " ".join(case.words[1:]), samples, *(f"{each:.3f}" for each in seconds), f"{error:+.1%}")
    print(f"\nThe median error is {median(errors):.1%}, and the worst {max(errors):.1%}.")
