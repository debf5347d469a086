"""The subsets of the devices that might have a faster plan than all of them were found to have."""

import heapq
from collections.abc import Iterator
from dataclasses import replace

from mpipe.planner.cost.costs import Costs
from mpipe.planner.plan import Plan, Stage
from mpipe.planner.routes import Ranks
from mpipe.planner.search.bounds import LeastSeconds
from mpipe.planner.search.likeness import device_likeness, with_equal_budgets
from mpipe.planner.search.pipeline import Bindings


def subsets(costs: Costs, bindings: Bindings) -> Iterator[tuple[float, Ranks]]:
    """Yields all the ranks and then ever fewer, each after a bound on its seconds that holds for those to come too.

    Of equal cards on one machine, the last are the ones that are left out.
    """
    kinds = [(each.machine, device_likeness(each)) for each in with_equal_budgets(costs).profile.devices]
    bound = LeastSeconds(costs, may_offload=bindings.offload != "none")
    everything = tuple(range(len(kinds)))
    waiting, seen = [(bound(everything), everything)], set[Ranks]()
    while waiting:
        seconds, ranks = heapq.heappop(waiting)
        yield seconds, ranks
        last = {kinds[rank]: rank for rank in ranks}
        for left_out in last.values() if len(ranks) > bindings.least_devices else ():
            if (fewer := tuple(rank for rank in ranks if rank != left_out)) not in seen:
                seen.add(fewer)
                heapq.heappush(waiting, (bound(fewer), fewer))


def renumbered(plan: Plan, ranks: Ranks) -> Plan:
    """Takes a plan for `Costs.among(ranks)`, and returns it with the run's own ranks."""

    def moved(stage: Stage) -> Stage:
        return replace(stage, shards=tuple(replace(shard, rank=ranks[shard.rank]) for shard in stage.shards))

    return Plan(tuple(replace(replica, stages=tuple(map(moved, replica.stages))) for replica in plan.replicas))
