"""Which costs a search needs, and which a given plan does."""

import math
from collections.abc import Iterable

from mpipe.model import CostKey, Model
from mpipe.planner.cost.profile import Probe
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Plan

# No device gains from more tokens than this at once.
_MOST_TOKENS = 2**14


def micro_batch_sizes(workload: Workload, most_tokens: int = _MOST_TOKENS) -> list[int]:
    """Returns about each power of two, lowered where that cuts the update more evenly."""
    samples = workload.samples
    powers = [2**n for n in range(samples.bit_length() + 1)]
    sizes = sorted({math.ceil(samples / math.ceil(samples / power)) for power in powers})
    return [size for size in sizes if size == 1 or size * workload.tokens_per_sample <= most_tokens]


def widths(model: Model, key: CostKey, group_size: int) -> list[int]:
    """Returns the whole width, and those between which the shares of so many tensor-parallel ranks are interpolated."""
    axis = model.examples[key].axis
    whole, fractions = len(model.whole.along(axis)), [1] if group_size == 1 else [1, 2, 4 * group_size]
    grain = 64 if whole >= 1024 else 8 if whole >= 64 and axis != "kv_heads" else 1
    parts = {whole if n == 1 else max(whole // n // grain, 1) * grain for n in fractions}
    return sorted(parts, reverse=True)


def chunked_probes(workload: Workload, group_size: int) -> set[Probe]:
    """Returns those of the MLPs in chunks. One long sample is as much as such a plan takes at a time."""
    if not (chunk := workload.mlp_chunk):
        return set()
    keys = (key for key, unit in workload.model.examples.items() if unit.is_tokenwise)
    return {Probe(key, 1, width, chunk) for key in keys for width in widths(workload.model, key, group_size)}


def deferrable(probes: Iterable[Probe], model: Model) -> set[Probe]:
    """Returns those on which the search may defer weight gradients, which it does only on whole units."""
    able = {key: len(model.whole.along(unit.axis)) for key, unit in model.examples.items() if unit.can_defer}
    return {probe for probe in probes if able.get(probe.key) == probe.width and not probe.chunk}


def plan_probes(plan: Plan, model: Model, rank: int, deferring: bool = False) -> set[Probe]:
    """Returns those of a rank's units or, if `deferring`, of those whose weight gradients wait."""
    return {
        Probe.of(shard, unit, replica.micro_batch_size)
        for replica, stage, shard in plan.placements()
        if shard.rank == rank
        for unit in map(model.units.__getitem__, stage.units)
        if not deferring or (stage.deferred and unit.can_defer and not shard.chunks(unit))
    }
