"""The weight sources that draw, check and extend the decoder's weights."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mpipe.errors import UserError
from mpipe.model import TensorSpec, WeightSource
from mpipe.model.decoder.architecture import Architecture
from mpipe.utils.seeds import derive_seed

# Rows are drawn in blocks with a seed each, so a rank can draw its share without the rest.
_BLOCK_ROWS = 256
_PADDING_ROW = 1


@dataclass(frozen=True)
class CheckedFinite:
    """Refuses a model that is broken from the start, which training would take for one that has diverged."""

    source: WeightSource
    name: str

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        values = self.source.read(spec, rows)
        # A block at a time, since the mask of a whole embedding would take memory that no plan counts.
        blocks = values.split(_BLOCK_ROWS if values.dim() > 1 else _BLOCK_ROWS**2) if values.is_floating_point() else ()
        if not all(block.isfinite().all() for block in blocks):
            raise UserError(
                f"{self.name} holds NaN or infinite values in {spec.name}, before any training. "
                "Start from a sound copy of it, or from an earlier checkpoint."
            )
        return values


@dataclass(frozen=True)
class WithNewTokens:
    """Adds rows to the embedding and the head. Each is the mean of the old ones, so predictions hardly change."""

    source: WeightSource
    old_rows: int

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if not spec.is_vocabulary:
            return self.source.read(spec, rows)
        old = replace(spec, shape=(self.old_rows, *spec.shape[1:]))
        if rows.stop <= self.old_rows:
            return self.source.read(old, rows)
        total = torch.zeros(spec.shape[1:], dtype=torch.float64)
        for span in old.spans_to_read(range(self.old_rows)):
            total += sum(block.double().sum(0) for block in self.source.read(old, span).split(_BLOCK_ROWS))
        first = min(rows.start, self.old_rows - 1)  # At least one row, for its type.
        kept = self.source.read(old, range(first, self.old_rows))[rows.start - first :]
        new = (total / self.old_rows).to(kept.dtype).expand(len(rows) - len(kept), *spec.shape[1:])
        return torch.cat([kept, new])


@dataclass(frozen=True)
class InitialWeights:
    """Fixed by the seed and each parameter's name. Drawn on the CPU, since GPU models disagree."""

    architecture: Architecture
    seed: int

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        first = rows.start - rows.start % _BLOCK_ROWS
        last = min(math.ceil(rows.stop / _BLOCK_ROWS) * _BLOCK_ROWS, spec.shape[0])
        drawn = torch.empty(last - first, *spec.shape[1:])
        for start, block in zip(range(first, last, _BLOCK_ROWS), drawn.split(_BLOCK_ROWS)):
            self._fill(block, spec, torch.Generator().manual_seed(derive_seed(self.seed, spec.name, start)))
        is_fairseq_table = self.architecture.init in ("fairseq", "megatron") and spec.name.startswith("embed")
        if is_fairseq_table and first <= _PADDING_ROW < last:
            drawn[_PADDING_ROW] = 0
        return drawn[rows.start - first : rows.stop - first]

    def _fill(self, block: Tensor, spec: TensorSpec, generator: torch.Generator) -> None:
        architecture = self.architecture
        if spec.initial_value is not None:
            block.fill_(spec.initial_value)
        elif architecture.init in ("gpt2", "llama"):
            shrinks_with_depth = architecture.init == "gpt2" and spec.role == "out_weight"
            std = 0.02 / math.sqrt(2 * architecture.layers) if shrinks_with_depth else 0.02
            block.normal_(std=0.0 if spec.role.endswith("bias") else std, generator=generator)
        elif spec.role in ("tokens", "positions", "weight"):
            block.normal_(std=architecture.dim**-0.5, generator=generator)
        else:
            bound = self._uniform_bound(spec)
            block.uniform_(-bound, bound, generator=generator)

    def _uniform_bound(self, spec: TensorSpec) -> float:
        """Follows fairseq, which uses Xavier's rule for attention and leaves the rest at `nn.Linear`'s default."""
        dim = self.architecture.dim
        if self.architecture.init == "megatron":
            # Xavier's rule with the gain of a model-parallel run, whatever the split, since that is how
            # the published models were made.
            inner = dim if spec.name.startswith("attn") else self.architecture.ffn_dim
            return math.sqrt(3 / (dim + inner)) if spec.role.endswith("weight") else 0.0
        if spec.name.startswith("mlp"):
            return (dim if spec.role.startswith("in") else self.architecture.ffn_dim) ** -0.5
        xavier = math.sqrt(3 / dim)
        bounds = {"in_weight": xavier / math.sqrt(2), "in_bias": dim**-0.5, "out_weight": xavier, "out_bias": 0.0}
        return bounds.get(spec.role, dim**-0.5)
