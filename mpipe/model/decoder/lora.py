"""LoRA: the adapters' tensors, and the weight sources that add fresh ones to a model or merge trained ones into it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mpipe.model import Matrix, TensorSpec, WeightSource
from mpipe.model.decoder.options import Lora
from mpipe.utils.seeds import derive_seed

TOKEN_TABLE = "embed.tokens"


def adapters_of(lora: Lora, spec: TensorSpec) -> Iterator[tuple[Matrix, TensorSpec, TensorSpec]]:
    """Yields each targeted matrix of a tensor, with the `rows` and `columns` whose product LoRA adds to it."""
    unit, matrices = spec.name.rpartition(".")[0], spec.matrices
    if spec.is_vocabulary:  # A tied head's tensor is named after the embedding, but its adapter is its own.
        unit = "embed" if spec.role == "tokens" else "head"
        matrices = (Matrix(unit, range(1)),)
    for matrix in matrices:
        if len(spec.shape) == 2 and matrix.name in lora.targets:
            rows, columns = f"lora_{matrix.name}_rows", f"lora_{matrix.name}_columns"
            height = spec.shape[0] // spec.rows_each * len(matrix.rows)
            yield (
                matrix,
                TensorSpec(f"{unit}.{rows}", rows, (height, lora.rank), len(matrix.rows)),
                TensorSpec(f"{unit}.{columns}", columns, (lora.rank, spec.shape[1]), partial=True),
            )


@dataclass(frozen=True)
class WithFreshAdapters:
    """As in PEFT, the factor on the input's side is drawn like `nn.Linear`'s weight, and the other is zero.

    The embedding's are the other way round: its rows are zero, and its columns are normal.
    """

    base: WeightSource
    seed: int

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if not spec.role.startswith("lora_"):
            return self.base.read(spec, rows)
        _, matrix, factor = spec.role.split("_")
        rows_are_inputs = matrix in ("out", "down")
        values, generator = torch.zeros(spec.shape), torch.Generator().manual_seed(derive_seed(self.seed, spec.name))
        if (matrix, factor) == ("embed", "columns"):
            values.normal_(generator=generator)
        elif (factor == "rows") == rows_are_inputs:
            bound = spec.shape[0 if rows_are_inputs else 1] ** -0.5
            values.uniform_(-bound, bound, generator=generator)
        return values[rows.start : rows.stop]


@dataclass(frozen=True)
class Merged:
    """The weights of a plain model that computes what an adapted one does, which is its `merged` architecture."""

    source: WeightSource
    lora: Lora | None
    tensors: Mapping[str, TensorSpec]
    """Those of the adapted model, whose frozen blocks have no adapters."""

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        lora = self.lora
        if spec.is_vocabulary and spec.name not in self.tensors:  # An adapter at either end has untied the head.
            spec = replace(spec, name=TOKEN_TABLE)
        if not (lora and (adapters := [each for each in adapters_of(lora, spec) if each[1].name in self.tensors])):
            return self.source.read(spec, rows)
        part = spec.part(rows)
        whole = spec.rows(part)
        merged = self.source.read(spec, whole).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for matrix, left, right in adapters:
            factors = [self.source.read(factor, factor.rows(part)).float() for factor in (left, right)]
            if len(matrix.rows) == spec.rows_each:  # This needs no second matrix of the vocabulary's size.
                merged.addmm_(*factors, alpha=lora.scale)
                continue
            by_part = merged.view(len(part), spec.rows_each, -1)[:, matrix.rows.start : matrix.rows.stop]
            by_part.add_((factors[0] @ factors[1]).view_as(by_part), alpha=lora.scale)
        return merged[rows.start - whole.start : rows.stop - whole.start]
