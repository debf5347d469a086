"""Pipelines whose two ends are on the same ranks, as in a V.

A tied matrix is then stored once and never sent. The next stage also starts sooner, and work is shared out more finely.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, repeat

from mpipe.model.spec import Share
from mpipe.planner.cost.costs import Costs, DeviceGroup
from mpipe.planner.plan import Plan, Replica, Residency, Shard, Stage

_BISECTIONS = 16
# A device that does nearly all the work likes a few large micro-batches, and a balanced pipeline needs about so many.
_MICRO_BATCHES = 8
# Of the half-blocks that the ends' ranks take, so many come before the other stages.
_FRONT_SHARES = (0.0, 0.5)


def folds(plan: Plan, costs: Costs) -> Iterator[Plan]:
    """Starting points for a climb. They need not fit."""
    if any(len(replica.stages) > 1 for replica in plan.replicas):
        options = (_folds(each, costs) if len(each.stages) > 1 else repeat(each) for each in plan.replicas)
        yield from map(Plan, zip(*options))
    if len(plan.replicas) == 1 and not any(map(any, map(plan.residency, plan.ranks))):
        yield from (Plan((replica,)) for replica in _with_spare_device(plan, costs))


def _folds(replica: Replica, costs: Costs) -> Iterator[Replica]:
    first, *middle, last = (stage.shards for stage in replica.stages)
    if len(replica.stages[0].units) > 1:
        yield _with_embedding_last(replica)
    if not any(stage.residencies for stage in replica.stages):
        yield from _around(replica, first, [*middle, last], costs)
        yield from _around(replica, last, [first, *middle], costs)


def _with_spare_device(plan: Plan, costs: Costs) -> Iterator[Replica]:
    """One that is too slow or small for either end may still be worth some blocks in the middle."""
    (replica,), whole = plan.replicas, Share.whole(costs.workload.architecture)
    spare = [(Shard(rank, whole),) for rank in range(len(costs.profile.devices)) if rank not in plan.ranks]
    if spare:
        *others, last = (stage.shards for stage in replica.stages)
        fastest = min(spare, key=lambda site: sum(_seconds(site, list(costs.sorts)[1:-1], 1, costs)))
        yield from _around(replica, last, [*others, fastest], costs)


def _around(replica: Replica, ends: DeviceGroup, inner: Sequence[DeviceGroup], costs: Costs) -> Iterator[Replica]:
    most = max(min(replica.micro_batch_size, replica.samples // _MICRO_BATCHES), 1)
    size = max((size for size in costs.profile.micro_batch_sizes if size <= most), default=replica.micro_batch_size)
    resized = replace(replica, micro_batch_size=size)
    for share in _FRONT_SHARES:
        if stages := _balanced(resized, ends, inner, share, costs):
            yield replace(resized, stages=stages)


def _with_embedding_last(replica: Replica) -> Replica:
    """It takes next to no time, so the cuts can stay. Its state joins that of the head."""
    first, *middle, last = replica.stages
    embed = frozenset(first.units[:1])
    taken = tuple(Residency(embed if any(own) else frozenset()) for own in last.residencies)
    left = tuple(own._replace(optimizer=own.optimizer - embed) for own in first.residencies)
    front = Stage(first.units[:1], last.shards, residencies=taken, deferred=last.deferred)
    rest = replace(first, units=first.units[1:], residencies=left * any(map(any, left)))
    return replace(replica, stages=(front, rest, *middle, last))


def _seconds(site: DeviceGroup, units: Sequence[str], size: int, costs: Costs) -> list[float]:
    return [sum(costs.unit_seconds(site, costs.sorts[unit], size)) for unit in units]


def _balanced(
    replica: Replica, ends: DeviceGroup, inner: Sequence[DeviceGroup], front_share: float, costs: Costs
) -> tuple[Stage, ...] | None:
    """The inner stages take all that they can in some time, and the least time that the ends can keep up with wins."""
    units = tuple(unit for stage in replica.stages for unit in stage.units)
    recompute = frozenset().union(*(stage.recompute for stage in replica.stages))

    size = replica.micro_batch_size
    own = [0.0, *accumulate(_seconds(ends, units, size, costs))]
    # The inner stages never get `embed` or `head`, which may be too large for them.
    others = [[0.0, 0.0, *accumulate([*_seconds(site, units[1:-1], size, costs), 0.0])] for site in inner]
    if any(math.isinf(seconds[-1]) for seconds in (own, *others)):
        return None

    def cuts_from(start: int, limit: float) -> list[int]:
        cuts = [start]
        for seconds in others:
            reach = bisect_right(seconds, seconds[min(cuts[-1], len(units))] + limit) - 1
            cuts.append(max(min(reach, len(units) - 1), cuts[-1] + 1))
        return cuts

    low, high = 0.0, own[-1]
    for _ in range(_BISECTIONS):
        limit = (low + high) / 2
        stop = min(cuts_from(1, limit)[-1], len(units))
        low, high = (limit, high) if own[1] + own[-1] - own[stop] > limit else (low, limit)
    spare = len(units) - 1 - cuts_from(1, high)[-1]
    cuts = cuts_from(1 + int(front_share * max(spare, 0)), high)
    if cuts[-1] >= len(units):
        return None
    runs = (units[start:stop] for start, stop in pairwise((0, *cuts, len(units))))
    return tuple(Stage(run, site, recompute & set(run)) for run, site in zip(runs, (ends, *inner, ends)))
