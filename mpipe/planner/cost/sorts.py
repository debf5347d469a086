"""Units of one sort cost the same, so one of each is measured."""

from collections import Counter
from dataclasses import replace
from functools import cache

from mpipe.model.decoder.architecture import Architecture
from mpipe.model.sequential.description import SequentialModel
from mpipe.model.spec import RECOMPUTABLE, Kind, Model, Share, costliest_of_kind, kind_of, runs_backward, unit_names

CostKey = str
"""Each of a user's layers is a sort of its own, with its unit's name."""
SORTS = ("embed", "attn", "mlp", "head", "frozen_attn", "frozen_mlp")
"""The decoder's. A frozen half-block comes before the first one that learns, and only runs forward."""


def kind_of_sort(sort: CostKey) -> Kind:
    return kind_of(sort.removeprefix("frozen_"))


def width_of(share: Share, sort: CostKey) -> int:
    return len(share.of(kind_of_sort(sort)))


@cache
def sorts_of(architecture: Model) -> dict[str, CostKey]:
    """By unit, in the model's order."""
    if isinstance(architecture, SequentialModel):
        return {unit: unit for unit in architecture.units}

    def sort(unit: str) -> CostKey:
        is_frozen = kind_of(unit) in RECOMPUTABLE and not runs_backward(architecture, unit)
        return SORTS[SORTS.index("frozen_" * is_frozen + kind_of(unit))]

    return {unit: sort(unit) for unit in unit_names(architecture)}


@cache
def count_sorts(architecture: Model) -> Counter[CostKey]:
    return Counter(sorts_of(architecture).values())


def example_of(architecture: Architecture, sort: CostKey) -> tuple[Architecture, str]:
    """A unit that stands for the sort, and an architecture in which it is of that sort."""
    example = replace(architecture, train_layers=0) if sort.startswith("frozen") else architecture
    return example, costliest_of_kind(example, kind_of_sort(sort))
