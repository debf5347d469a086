"""Which costs a search needs, and which a given plan does."""

import math
from collections.abc import Iterable

from mpipe.model.decoder.architecture import Architecture
from mpipe.model.spec import RECOMPUTABLE, Model, Share
from mpipe.planner.cost.profile import Probe, Workload
from mpipe.planner.cost.sorts import CostKey, kind_of_sort, sorts_of, width_of
from mpipe.planner.plan import Plan

# No device gains from more tokens than this at once.
_MOST_TOKENS = 2**14


def micro_batch_sizes(workload: Workload) -> list[int]:
    """About each power of two, lowered where that cuts the update more evenly."""
    samples = workload.samples
    powers = [2**n for n in range(samples.bit_length() + 1)]
    sizes = sorted({math.ceil(samples / math.ceil(samples / power)) for power in powers})
    return [size for size in sizes if size == 1 or size * workload.tokens_per_sample <= _MOST_TOKENS]


def widths(architecture: Architecture, sort: CostKey, partners: int) -> list[int]:
    """The whole, and the shares between which those of so many partners are interpolated."""
    whole = width_of(Share.whole(architecture), sort)
    fractions = [1] if partners == 1 else [1, 2, 4 * partners]
    grain = 64 if whole >= 1024 else 8 if whole >= 64 and kind_of_sort(sort) != "attn" else 1
    parts = {whole if n == 1 else max(whole // n // grain, 1) * grain for n in fractions}
    return sorted(parts, reverse=True)


def deferrable(probes: Iterable[Probe], architecture: Model) -> set[Probe]:
    """Those on which the search may defer weight gradients: whole half-blocks that learn."""
    whole = Share.whole(architecture)
    return {probe for probe in probes if probe.sort in RECOMPUTABLE and probe.width == width_of(whole, probe.sort)}


def plan_probes(plan: Plan, architecture: Model, rank: int, deferring: bool = False) -> set[Probe]:
    """If `deferring`, only those whose weight gradients wait."""
    return {
        Probe.of(shard, sort, replica.micro_batch_size)
        for replica, stage, shard in plan.placements()
        if shard.rank == rank
        for sort in {sorts_of(architecture)[unit] for unit in stage.units}
        if not deferring or (stage.deferred and sort in RECOMPUTABLE)
    }
