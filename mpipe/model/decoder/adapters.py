"""Weight sources that add fresh LoRA adapters to a model, or fold trained ones into it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.weights import WeightSource
from mpipe.model.spec import TensorSpec, adapters_of
from mpipe.utils.seeds import derive_seed


@dataclass(frozen=True)
class WithFreshAdapters:
    """As in PEFT, the factor on the input's side is drawn like `nn.Linear`'s weight, and the other is zero."""

    base: WeightSource
    seed: int

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if not spec.role.startswith("lora_"):
            return self.base.read(spec, rows)
        _, matrix, factor = spec.role.split("_")
        rows_are_inputs = matrix in ("out", "down")
        values = torch.zeros(spec.shape)
        if (factor == "rows") == rows_are_inputs:
            bound = spec.shape[0 if rows_are_inputs else 1] ** -0.5
            values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(self.seed, spec.name)))
        return values[rows.start : rows.stop]


@dataclass(frozen=True)
class Merged:
    """The weights of `architecture.plain` that compute what `architecture` does."""

    source: WeightSource
    architecture: Architecture

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        lora = self.architecture.lora
        if lora is None or not (adapters := list(adapters_of(self.architecture, spec))):
            return self.source.read(spec, rows)
        part = spec.part(rows)
        whole = spec.rows(part)
        merged = self.source.read(spec, whole).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for matrix, left, right in adapters:
            factors = [self.source.read(factor, factor.rows(part)).float() for factor in (left, right)]
            by_part = merged.view(len(part), spec.rows_each, -1)[:, matrix.rows.start : matrix.rows.stop]
            by_part.add_((factors[0] @ factors[1]).view_as(by_part), alpha=lora.scale)
        return merged[rows.start - whole.start : rows.stop - whole.start]
