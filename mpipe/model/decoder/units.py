"""The four kinds of unit. Hidden states between them are [samples, length, dim]."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from mpipe.hardware.kernels import Kernels
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.positions import RotaryTable, sinusoids
from mpipe.model.parallel_group import ParallelGroup
from mpipe.model.spec import Share, TensorSpec, adapters_of, kind_of, unit_tensors
from mpipe.ops.interface import Ops
from mpipe.ops.linear import Adapter, Linear
from mpipe.ops.residual import Mask

_UNSHARED = ParallelGroup()


class Unit(nn.Module):
    """One share of one unit. Its parameters start on `meta`, for the owner to fill."""

    def __init__(
        self, name: str, architecture: Architecture, share: Share, kernels: Kernels, partners: ParallelGroup
    ) -> None:
        super().__init__()
        self.name, self.architecture, self.ops, self.partners = name, architecture, Ops(kernels), partners
        self.part, self.specs = share.of(kind_of(name)), unit_tensors(architecture, name)
        for spec in self.specs:
            self.bind(spec, nn.Parameter(torch.empty(self.shape_of(spec), device="meta"), spec.trained))
        self._adapters = {spec.role: (spec.rows_each, list(adapters_of(architecture, spec))) for spec in self.specs}

    def shape_of(self, spec: TensorSpec) -> tuple[int, ...]:
        return (len(spec.rows(self.part)), *spec.shape[1:])

    def bind(self, spec: TensorSpec, parameter: Tensor) -> None:
        setattr(self, spec.role, parameter)

    def dropout_mask(self, x: Tensor, rate: float, holders: ParallelGroup) -> Mask:
        if not (self.training and rate):
            return Mask()
        kept = torch.empty_like(x, dtype=torch.bool)
        holders.draw_mask_(kept, rate)
        return Mask(kept, 1 / (1 - rate))

    def optional(self, role: str) -> Tensor | None:
        return self._parameters.get(role)


class Embedding(Unit):
    tokens: nn.Parameter
    positions: nn.Parameter

    def forward(self, ids: Tensor, start: int = 0) -> Tensor:
        """`start` tokens came before these."""
        architecture = self.architecture
        hidden = self._look_up(ids.flatten()).unflatten(0, ids.shape)
        if architecture.scale_embedding:
            hidden = hidden * math.sqrt(architecture.dim)
        rows = torch.arange(ids.shape[1], device=ids.device) + (architecture.first_position + start)
        if architecture.learned_positions:
            hidden = hidden + self.ops.lookup(rows, self.positions)
        elif not architecture.rotary:
            hidden = hidden + sinusoids(rows, architecture.dim).to(hidden.dtype)
        return self.ops.dropout(hidden, self.dropout_mask(hidden, architecture.dropout, self.partners))

    def _look_up(self, ids: Tensor) -> Tensor:
        if len(self.part) == self.architecture.vocab_size:
            return self.ops.lookup(ids, self.tokens)
        rows = (ids - self.part.start).clamp_(0, len(self.part) - 1)
        here = rows + self.part.start == ids
        return self.partners.all_reduce(self.ops.lookup(rows, self.tokens) * here[:, None])


class _NormedUnit(Unit):
    norm_weight: nn.Parameter

    def norm(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.norm(x, self.norm_weight, self.optional("norm_bias"), self.architecture.norm_eps)

    def share_input(self, hidden: Tensor, normed: bool) -> tuple[Tensor, Tensor]:
        """Returns the input of this rank's share and the residual stream, both as [tokens, dim]."""
        stream = hidden.flatten(0, 1)
        x, stream = self.norm(stream) if normed else (stream, stream)
        return self.partners.copy_to_group(x), stream


class _HalfBlock(_NormedUnit):
    """A residual branch: a column-parallel layer, `mix`, a row-parallel layer. Its norm comes first, or last."""

    def forward(self, hidden: Tensor, mix: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`mix` takes the place of the unit's own."""
        architecture = self.architecture
        x, stream = self.share_input(hidden, architecture.pre_norm)
        x = self._linear("in_weight").column_parallel(x, self.optional("in_bias"))
        x = (mix or self.mix)(x.unflatten(0, hidden.shape[:2])).flatten(0, 1)
        x = self.partners.all_reduce(self._linear("out_weight").row_parallel(x))
        mask = self.dropout_mask(x, architecture.dropout, self.partners)
        x = self.ops.add_to_stream_(x, self.optional("out_bias"), mask, stream)
        return (x if architecture.pre_norm else self.norm(x)[0]).view_as(hidden)

    def mix(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _linear(self, role: str) -> Linear:
        (period, specs), lora = self._adapters[role], self.architecture.lora
        adapters = [
            Adapter(getattr(self, rows.role), getattr(self, columns.role), matrix.rows, period)
            for matrix, rows, columns in specs
        ]
        return self.ops.linear(getattr(self, role), adapters, lora.scale if lora else 1.0)


class Attention(_HalfBlock):
    rotary_table: RotaryTable | None = None

    @property
    def window(self) -> int | None:
        return self.architecture.window(int(self.name.partition(".")[2]))

    def mix(self, x: Tensor) -> Tensor:
        return self.attend(*self.split_heads(x, 0)).to(x.dtype)

    def split_heads(self, x: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values as [samples, length, heads, head size], for the positions from `start`."""
        if self.rotary_table is None:
            share_rotary_table([self], 0, x.device)
        table = self.rotary_table.between(start, start + x.shape[1], x.device) if self.rotary_table else None
        by_head = x.unflatten(2, (len(self.part), self.architecture.queries_per_head + 2, -1))
        return self.ops.split_heads(by_head, self.optional("in_bias"), table)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rate = self.architecture.attention_dropout if self.training else 0.0
        return self.ops.attention(query, key, value, self.window, rate, None if self.architecture.scale_scores else 1.0)


class Mlp(_HalfBlock):
    def mix(self, x: Tensor) -> Tensor:
        mixed = self.ops.activation(x.flatten(0, 1), self.optional("in_bias"), self.architecture.activation)
        # Partners hold different columns, so each draws a mask of its own.
        mask = self.dropout_mask(mixed, self.architecture.activation_dropout, _UNSHARED)
        return self.ops.dropout(mixed, mask).unflatten(0, x.shape[:2])


class Head(_NormedUnit):
    weight: nn.Parameter

    def forward(self, hidden: Tensor, targets: Tensor, loss_scale: float = 1.0) -> Tensor:
        x, _ = self.share_input(hidden, self.architecture.final_norm)
        return self.ops.loss(self.weight, self.part, self.partners)(x, targets.flatten(), loss_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32 over this share's vocabulary, for inference."""
        x, _ = self.share_input(hidden, self.architecture.final_norm)
        return self.ops.logits(x, self.weight).unflatten(0, hidden.shape[:2])


def share_rotary_table(units: Iterable[object], length: int, device: torch.device) -> None:
    """Gives the attention units one table, made now for so many positions. It grows if more are asked for."""
    attention = [unit for unit in units if isinstance(unit, Attention)]
    if attention and (rotary := attention[0].architecture.rotary):
        table = RotaryTable(rotary, attention[0].architecture.head_dim)
        table.between(0, length, device)
        for unit in attention:
            unit.rotary_table = table


_CLASSES = {"embed": Embedding, "attn": Attention, "mlp": Mlp, "head": Head}


def build_unit(name: str, architecture: Architecture, share: Share, kernels: Kernels, partners: ParallelGroup) -> Unit:
    return _CLASSES[kind_of(name)](name, architecture, share, kernels, partners)
