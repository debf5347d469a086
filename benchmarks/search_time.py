"""How long the search takes, with all three kinds of parallelism open. Tracing the units is not counted."""

import time

from benchmarks.runs import print_header, print_row
from mpipe.config.recipe import load_recipe
from mpipe.hardware.specs import parse_devices
from mpipe.jobs.text_job import TextJob
from mpipe.measure.catalogue import Catalogue
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import predict
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import search

FOUR = "rtx-4090,rtx-3090,a6000,rtx-3060"
EIGHT = f"{FOUR},a100-40gb,rtx-5090,rtx-4060-ti,h100-80gb"
SIXTY_FOUR = "16xa100-40gb,24xv100-32gb,24xrtx-3090"
CASES = [
    *((recipe, FOUR) for recipe in ("gpt2", "gpt2_big", "gpt2_xl")),
    *((recipe, EIGHT) for recipe in ("gpt2", "gpt2_xl", "megatron_11b")),
    *((recipe, SIXTY_FOUR) for recipe in ("gpt2_xl", "megatron_11b")),
]


def main() -> None:
    print_header("Recipe", "Devices", "Seconds", "Replicas", "Most stages", "Widest stage", "Tokens/s (estimated)")
    for name, devices in CASES:
        job, specs = TextJob.draft(load_recipe(name, {}), resuming=False), parse_devices(devices)
        costs = Costs(Catalogue(specs, job.recipe.settings).survey(job.workload, min(len(specs), 8)), job.workload)
        start = time.perf_counter()
        plan = search(costs, Bindings())
        seconds = time.perf_counter() - start
        assert plan is not None
        print_row(
            name,
            len(specs),
            f"{seconds:.1f}",
            len(plan.replicas),
            max(len(replica.stages) for replica in plan.replicas),
            max(len(stage.shards) for _, stage, _ in plan.placements()),
            f"{predict(plan, costs).tokens_per_second:,.0f}",
        )


if __name__ == "__main__":
    main()
