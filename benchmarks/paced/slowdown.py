"""Halves one card's speed, and gives the replanner the paced updates until it has moved to another plan."""

from collections.abc import Sequence
from functools import cache

from benchmarks.paced.cases import Case
from benchmarks.paced.ours import paced_update
from benchmarks.paced.rates import Rates
from benchmarks.paced.workers import Update
from benchmarks.runs import print_header, print_row
from mpipe.planner.correction import slowed
from mpipe.planner.cost.predict import Forecast
from mpipe.planner.cost.simulate import busy_seconds
from mpipe.planner.plan import Plan
from mpipe.planner.replanning import Replanner
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import search

_UPDATES_BEFORE, _MOST_UPDATES = 10, 200


def report(cases: Sequence[Case], sample_counts: Sequence[int]) -> None:
    columns = ("Samples", "Slower card", "Updates until the move", "Time against a fresh plan's", "Without the move")
    print_header("Simulated", *columns)
    for case in cases:
        for samples in sample_counts:
            planned = case.planned(samples)
            for rank in planned.plan.ranks[:2]:
                print_row(case.name, samples, planned.costs.profile.devices[rank].label, *_outcome(planned, rank))


def _outcome(planned: Forecast, slow_rank: int) -> tuple[object, str, str]:
    costs, replanner = planned.costs, Replanner(planned.plan, planned.costs)

    @cache
    def update(plan: Plan, slowness: float) -> Update:
        return paced_update(plan, Rates(slowed(costs, {slow_rank: slowness}).profile, costs.workload))

    moved_after = None
    for number in range(1 - _UPDATES_BEFORE, _MOST_UPDATES):
        slowness = 2.0 if number > 0 else 1.0
        busy = list(map(busy_seconds, update(replanner.plan, slowness).spans))
        fixed_work = [slowness if rank == slow_rank else 1.0 for rank in range(len(busy))]
        corrected = replanner.observe(busy, costs.workload.samples, fixed_work if replanner.wants_benchmark else None)
        if corrected and (found := search(corrected, Bindings())) and replanner.is_worth_moving(found, None):
            replanner.moved(found)
            moved_after = number
            break
    fresh = search(slowed(costs, {slow_rank: 2.0}), Bindings())
    assert fresh
    ratios = (update(plan, 2.0).seconds / update(fresh, 2.0).seconds for plan in (replanner.plan, planned.plan))
    return moved_after or "none", f"{next(ratios):.3f}", f"{next(ratios):.2f}"
