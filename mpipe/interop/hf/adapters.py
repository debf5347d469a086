"""Converts between the factors that any model trains and the low-rank updates of its modules in `transformers`."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.interop.hf.peft_files import LowRank, Updates
from mpipe.model import TensorSpec, WeightSource


class Site(NamedTuple):
    """One pair of a model's factors, and the module that it adapts."""

    module: str
    a: TensorSpec
    b: TensorSpec
    scale: float
    transposed: bool = False
    """The model stores [inputs, rank] and [rank, outputs], where peft has [rank, inputs] and [outputs, rank]."""
    place: tuple[int, int] = (0, 1)
    """Which of how many equal parts of the module's outputs it adapts. GPT-2's `c_attn` has three."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Returns the rank, and the numbers of inputs and outputs."""
        (rank, inputs), (outputs, _) = (spec.shape[:: -1 if self.transposed else 1] for spec in (self.a, self.b))
        return rank, inputs, outputs

    @property
    def outputs(self) -> slice:
        return slice(self.place[0] * self.sizes[2], (self.place[0] + 1) * self.sizes[2])

    def oriented(self, factor: Tensor) -> Tensor:
        """Turns the model's layout into peft's, or back."""
        return factor.T if self.transposed else factor

    def part_of(self, update: LowRank) -> LowRank:
        """Leaves out the components that serve only the module's other parts."""
        a, b = update.a, update.b[self.outputs]
        used = b.any(0) | ~update.b.any(0) if self.place[1] > 1 else slice(None)
        return LowRank(a[used], b[:, used], update.scale)


def _by_module(sites: Sequence[Site]) -> dict[str, list[Site]]:
    found = defaultdict(list)
    for site in sites:
        found[site.module].append(site)
    return dict(found)


@dataclass(frozen=True)
class TrainedUpdates:
    """Reads a model's factors as updates. Those of a module's parts become one of their summed rank."""

    sites: Sequence[Site]
    source: WeightSource

    @cached_property
    def modules(self) -> dict[str, list[Site]]:
        return _by_module(self.sites)

    def read(self, module: str) -> LowRank:
        sites, lefts, rights = self.modules[module], [], []
        for site in sites:
            a, b = (site.oriented(self.source.read(spec, range(spec.shape[0]))) for spec in (site.a, site.b))
            padded = b.new_zeros(len(b) * site.place[1], b.shape[1])
            padded[site.outputs] = b
            lefts.append(a)
            rights.append(padded)
        return LowRank(torch.cat(lefts), torch.cat(rights, 1), sites[0].scale)


def obstacle_to_holding(updates: Updates, sites: Sequence[Site]) -> str | None:
    """Says why factors at these sites cannot compute what the updates do, if they cannot."""
    by_module = _by_module(sites)
    for module in updates.modules:
        update, own = updates.read(module), by_module.get(module, [])
        is_covered = torch.zeros(len(update.b), dtype=torch.bool)
        for site in own:
            rank, inputs, outputs = site.sizes
            if (inputs, outputs * site.place[1]) != (update.a.shape[1], len(update.b)):
                return f"{module} has another size now"
            if (needed := len(site.part_of(update).a)) > rank:
                return f"it has rank {needed} for {module}, and lora_rank is {rank}"
            is_covered[site.outputs] = True
        if not own or update.b[~is_covered].any():
            return f"it adapts {module}, which lora_targets or train_layers leaves out"
    return None


@dataclass(frozen=True)
class WithUpdates:
    """Puts updates into the first components of fresh factors, whose other components add nothing yet."""

    fresh: WeightSource
    updates: Updates
    sites: Sequence[Site]

    @cached_property
    def _by_tensor(self) -> dict[str, Site]:
        modules: Collection[str] = self.updates.modules
        return {spec.name: site for site in self.sites if site.module in modules for spec in (site.a, site.b)}

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if (site := self._by_tensor.get(spec.name)) is None:
            return self.fresh.read(spec, rows)
        a, b, scale = site.part_of(self.updates.read(site.module))
        values = self.fresh.read(spec, range(spec.shape[0])).to(torch.float32, copy=True)
        if spec.name == site.a.name:
            site.oriented(values)[: len(a)] = a
        else:
            site.oriented(values)[:, : len(a)] = b.float() * (scale / site.scale)
        return values[rows.start : rows.stop]
