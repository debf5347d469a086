"""The CPU time of the search, with all three kinds of parallelism open. Tracing the units is not counted."""

import time

from benchmarks.runs import print_header, print_row
from benchmarks.workstation import ADAPTERS, AMPLE, FRUGAL
from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.hardware.specs import parse_devices
from mpipe.jobs.text_job import TextJob
from mpipe.measure.catalogue import Catalogue
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import predict
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import search

TWO = "titan-rtx,rtx-2080-ti"
FOUR = "rtx-4090,rtx-3090,a6000,rtx-3060"
EIGHT = f"{FOUR},a100-40gb,rtx-5090,rtx-4060-ti,h100-80gb"
EIGHT_SMALL = f"{TWO},rtx-3060,rtx-4060-ti,t4,p100,gtx-1080-ti,p40"
SIXTY_FOUR = "16xa100-40gb,24xv100-32gb,24xrtx-3090"
_RAM, _NVME = "host_memory=64GiB", "offload_dir=/nvme offload_space=500GiB"
CASES = [
    *((recipe, TWO, _RAM) for recipe in ("gpt2_xl", "gpt_neo_2_7b")),
    *(
        (job.recipe, job.devices, " ".join(map("{0[0]}={0[1]}".format, (("host_memory", job.host_memory), *job.more))))
        for job in (*ADAPTERS, AMPLE, *FRUGAL)
    ),
    *(("megatron_small", devices, f"{_RAM} decoder_layers=512") for devices in (TWO, EIGHT)),
    *((recipe, FOUR, _RAM) for recipe in ("gpt2", "gpt2_big", "gpt2_xl")),
    ("megatron_11b", FOUR, f"{_RAM} {_NVME}"),
    *((recipe, EIGHT, _RAM) for recipe in ("gpt2", "gpt2_xl", "megatron_11b")),
    ("gpt_neo_2_7b", "4xrtx-3090,p100,t4,gtx-1080-ti,p40", _RAM),
    ("megatron_11b", EIGHT_SMALL, f"host_memory=48GiB {_NVME}"),
    *((recipe, SIXTY_FOUR, _RAM) for recipe in ("gpt2_xl", "megatron_11b")),
]
"""Each is a recipe, the devices and further settings."""


def surveyed(name: str, devices: str, words: str) -> Costs:
    recipe, specs = load_recipe(name, split_words(words.split(), ())[1]), parse_devices(devices)
    workload = TextJob.draft(recipe, resuming=False, only_plans=True).workload
    return Costs(Catalogue(specs, recipe.settings).survey(workload, min(len(specs), 8)), workload)


def main() -> None:
    shape = ("Replicas", "Most stages", "Widest stage")
    print_header("Recipe", "Devices", "Settings", "CPU seconds", *shape, "Tokens/s (estimated)")
    for name, devices, words in CASES:
        costs = surveyed(name, devices, words)
        start = time.process_time()
        plan = search(costs, Bindings())
        seconds = time.process_time() - start
        assert plan is not None
        print_row(
            name,
            len(costs.profile.devices),
            f"`{words}`",
            f"{seconds:.1f}",
            len(plan.replicas),
            max(len(replica.stages) for replica in plan.replicas),
            max(len(stage.shards) for _, stage, _ in plan.placements()),
            f"{predict(plan, costs).tokens_per_second:,.0f}",
        )


if __name__ == "__main__":
    main()
