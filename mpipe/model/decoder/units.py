"""The decoder's types of unit. Hidden states between them are [samples, length, dim]."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from mpipe.hardware.device import Device
from mpipe.hardware.kernels import Kernels
from mpipe.model import KeyValueCache, MicroBatch, ParallelGroup, Unit, Value
from mpipe.model.decoder.lora import TOKEN_TABLE, adapters_of
from mpipe.model.decoder.options import DecoderOptions
from mpipe.model.decoder.positions import RotaryTable, sinusoids
from mpipe.model.quantization import packed_weight
from mpipe.model.spec import Axis, Boundary, Matrix, Share, TensorSpec, UnitSpec
from mpipe.ops.interface import Ops
from mpipe.ops.linear import Adapter, Linear
from mpipe.ops.loss import Counted, HeadAdapter
from mpipe.ops.nf4 import PackedWeight
from mpipe.ops.packing import positions
from mpipe.ops.residual import Mask
from mpipe.ops.rotary import HeadNorm
from mpipe.utils.seeds import derive_seed

_UNSHARED = ParallelGroup()


class DecoderUnit(nn.Module, Unit):
    """A type of unit defines `describe` and `forward`, and finds each of its tensors under the tensor's role."""

    def __init__(
        self, spec: UnitSpec, options: DecoderOptions, share: Share, kernels: Kernels, group: ParallelGroup
    ) -> None:
        super().__init__()
        self.spec, self.options, self.part, self.group = spec, options, share.along(spec.axis), group
        self.ops = Ops(kernels)
        self.deferred = self.ops.deferred
        for tensor in spec.tensors:
            empty = torch.empty(self.shape_of(tensor), device="meta")
            self.bind(tensor, empty if tensor.buffer_type else nn.Parameter(empty, tensor.trained))

    @classmethod
    @abstractmethod
    def describe(cls, options: DecoderOptions, name: str) -> UnitSpec:
        """Returns the unit as it is when all of it learns."""

    def bind(self, spec: TensorSpec, tensor: Tensor) -> None:
        setattr(self, spec.role, tensor)

    def run(self, value: Value, micro_batch: MicroBatch, device: Device, training: bool) -> Tensor:
        assert isinstance(value, Tensor)
        value.requires_grad_(training and self.spec.runs_backward and value.is_floating_point())
        self.training = training
        return self.decode(value, micro_batch.cache) if micro_batch.decodes else self._run(value, micro_batch, device)

    def _run(self, x: Tensor, micro_batch: MicroBatch, device: Device) -> Tensor:
        self.seed(micro_batch, device)
        return self.packed(x, micro_batch.lengths) if micro_batch.is_packed else self(x)

    def seed(self, micro_batch: MicroBatch, device: Device) -> None:
        # Tensor-parallel ranks differ by their shares, since each drops attention to heads of its own.
        device.generator.manual_seed(derive_seed(micro_batch.seed, self.name, self.part.start))

    def packed(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Runs one row of sequences. A unit that mixes tokens or knows their positions overrides it."""
        return self(x)

    def decode(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        """Runs the tokens that follow those in the cache. With no cache, nothing came before them."""
        return self(x)

    def dropout_mask(self, x: Tensor, rate: float, holders: ParallelGroup) -> Mask:
        if not (self.training and rate):
            return Mask()
        kept = torch.empty_like(x, dtype=torch.bool)
        holders.draw_mask_(kept, rate)
        return Mask(kept, 1 / (1 - rate))

    def optional(self, role: str) -> Tensor | None:
        return self._parameters.get(role)

    @property
    def lora_dropout(self) -> float:
        return self.options.lora.dropout if self.options.lora and self.training else 0.0


class Embedding(DecoderUnit):
    tokens: nn.Parameter
    positions: nn.Parameter
    lora_embed_rows: nn.Parameter
    lora_embed_columns: nn.Parameter

    @classmethod
    def describe(cls, options: DecoderOptions, name: str) -> UnitSpec:
        dim = options.dim
        tensors = [TensorSpec(TOKEN_TABLE, "tokens", (options.vocab_size, dim), rows_each=1, is_vocabulary=True)]
        if options.learned_positions:
            assert options.max_positions is not None
            rows = options.first_position + options.max_positions
            tensors.append(TensorSpec(f"{name}.positions", "positions", (rows, dim)))
        drops = options.dropout > 0
        return UnitSpec(name, name, tuple(tensors), output=Boundary(dim), axis="vocab", shares_dropout=drops)

    def forward(self, ids: Tensor, start: int = 0, lengths: Sequence[int] = ()) -> Tensor:
        """Embeds tokens that `start` others came before, or packed sequences of these lengths."""
        options = self.options
        hidden = self._look_up(ids.flatten()).unflatten(0, ids.shape)
        if options.scale_embedding:
            hidden = hidden * math.sqrt(options.dim)
        if options.learned_positions or not options.rotary:
            rows = positions(lengths, ids.device) if lengths else torch.arange(ids.shape[1], device=ids.device)
            hidden = hidden + self._positions(rows + (options.first_position + start)).to(hidden.dtype)
        return self.ops.dropout(hidden, self.dropout_mask(hidden, options.dropout, self.group))

    def decode(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        return self(x, cache.position if cache else 0)

    def packed(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return self(x, 0, lengths)

    def _positions(self, rows: Tensor) -> Tensor:
        options = self.options
        return self.ops.lookup(rows, self.positions) if options.learned_positions else sinusoids(rows, options.dim)

    def _look_up(self, ids: Tensor) -> Tensor:
        if len(self.part) == self.options.vocab_size:
            return self._rows(ids)
        rows = (ids - self.part.start).clamp_(0, len(self.part) - 1)
        here = rows + self.part.start == ids
        return self.group.all_reduce(self._rows(rows) * here[:, None])

    def _rows(self, rows: Tensor) -> Tensor:
        hidden, lora = self.ops.lookup(rows, self.tokens), self.options.lora
        if not (lora and "embed" in lora.targets):
            return hidden
        return hidden + self.ops.embedding_adapter(rows, self.lora_embed_rows, self.lora_embed_columns, lora.scale)


class _NormedUnit(DecoderUnit):
    norm_weight: nn.Parameter

    @staticmethod
    def describe_norm(options: DecoderOptions, name: str) -> list[TensorSpec]:
        roles = {"norm_weight": 1.0, "norm_bias": 0.0} if options.norm == "layer" else {"norm_weight": 1.0}
        return [TensorSpec(f"{name}.{role}", role, (options.dim,), initial_value=roles[role]) for role in roles]

    def norm(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.norm(x, self.norm_weight, self.optional("norm_bias"), self.options.norm_eps)

    def share_input(self, hidden: Tensor, normed: bool) -> tuple[Tensor, Tensor]:
        """Returns the input of this rank's share and the residual stream, both as [tokens, dim]."""
        stream = hidden.flatten(0, 1)
        x, stream = self.norm(stream) if normed else (stream, stream)
        return self.group.copy_to_group(x), stream


class _HalfBlock(_NormedUnit):
    """A residual branch: a column-parallel layer, `mix`, a row-parallel layer. Its norm comes first, or last."""

    @classmethod
    def describe_branch(
        cls, options: DecoderOptions, name: str, axis: Axis, heights: Sequence[dict[str, int]], biases: Sequence[bool]
    ) -> UnitSpec:
        """Takes, for each of the two layers, the rows that its matrices have per head or column, and its bias."""
        count, dim = options.kv_heads if axis == "kv_heads" else options.ffn_dim, options.dim

        def linear(role: str, own: dict[str, int], *columns: int) -> TensorSpec:
            edges = [0, *accumulate(own.values())]
            matrices = tuple(Matrix(matrix, range(*rows)) for matrix, rows in zip(own, pairwise(edges)))
            return TensorSpec(f"{name}.{role}", role, (count * edges[-1], *columns), edges[-1], matrices)

        tensors = [*cls.describe_norm(options, name), linear("in_weight", heights[0], dim)]
        if biases[0]:
            tensors.append(linear("in_bias", heights[0]))
        tensors.append(linear("out_weight", heights[1], dim))
        if biases[1]:
            tensors.append(TensorSpec(f"{name}.out_bias", "out_bias", (dim,)))
        unit = UnitSpec(name, name.partition(".")[0], tuple(tensors), Boundary(dim), Boundary(dim), axis)
        return replace(unit, can_recompute=True, can_stream=True, can_defer=True, shares_dropout=options.dropout > 0)

    def forward(self, hidden: Tensor, mix: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Runs the branch, with `mix` in place of the unit's own if it is given."""
        options = self.options
        x, stream = self.share_input(hidden, options.pre_norm)
        x = self._linear("in_weight").column_parallel(x, self.optional("in_bias"))
        x = (mix or self.mix)(x.unflatten(0, hidden.shape[:2])).flatten(0, 1)
        x = self.group.all_reduce(self._linear("out_weight").row_parallel(x))
        mask = self.dropout_mask(x, options.dropout, self.group)
        x = self.ops.bias_dropout_add_(x, self.optional("out_bias"), mask, stream)
        return (x if options.pre_norm else self.norm(x)[0]).view_as(hidden)

    @abstractmethod
    def mix(self, x: Tensor) -> Tensor: ...

    @cached_property
    def _adapters(self) -> dict[str, tuple[int, list[tuple[Matrix, TensorSpec, TensorSpec]]]]:
        lora = self.options.lora if any(each.role.startswith("lora_") for each in self.spec.tensors) else None
        specs = (each.dense for each in self.spec.tensors)
        return {each.role: (each.rows_each, list(adapters_of(lora, each)) if lora else []) for each in specs}

    def _weight(self, role: str) -> Tensor | PackedWeight:
        specs = [each for each in self.spec.tensors if each.dense.role == role]
        tensors: list[Tensor] = [getattr(self, each.role) for each in specs]
        if (packing := specs[0].packing) is None:
            return tensors[0]
        return packed_weight(packing, tensors, packing.dense.rows(self.part).start, self.norm_weight.dtype)

    def _linear(self, role: str) -> Linear:
        (period, specs), lora = self._adapters[role], self.options.lora
        adapters = [Adapter(getattr(self, a.role), getattr(self, b.role), each.rows, period) for each, a, b in specs]
        scale = lora.scale if lora else 1.0
        return self.ops.linear(self._weight(role), adapters, scale, self.lora_dropout, self.group.draw_mask_)


class Attention(_HalfBlock):
    q_norm: nn.Parameter
    k_norm: nn.Parameter
    rotary_table: RotaryTable | None = None

    @classmethod
    def describe(cls, options: DecoderOptions, name: str) -> UnitSpec:
        # The input rows run head by head: the queries, key and value of head 0, then those of head 1.
        size, queries = options.head_dim, options.queries_per_head * options.head_dim
        heights = {"q": queries, "k": size, "v": size}, {"out": queries}
        unit = cls.describe_branch(options, name, "kv_heads", heights, (options.qkv_bias, options.attention_out_bias))
        if options.qk_norm:  # Each rank has the gradient of its own heads.
            gains = (
                TensorSpec(f"{name}.{role}", role, (size,), partial=True, initial_value=1.0)
                for role in ("q_norm", "k_norm")
            )
            unit = replace(unit, tensors=(*unit.tensors, *gains))
        window = options.window(int(name.partition(".")[2]))
        return replace(unit, cost_key=f"attn_window_{window}" if window else "attn", cached_width=2 * size)

    @property
    def window(self) -> int | None:
        return self.options.window(int(self.name.partition(".")[2]))

    def mix(self, x: Tensor, lengths: Sequence[int] = ()) -> Tensor:
        return self.attend(*self.split_heads(x, 0, lengths), lengths).to(x.dtype)

    def packed(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return self(x, partial(self.mix, lengths=lengths))

    def decode(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        return self(x, partial(self._attend_to_past, cache) if cache else None)

    def split_heads(self, x: Tensor, start: int, lengths: Sequence[int] = ()) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values as [samples, length, heads, head size], for the positions from `start`."""
        if self.options.rotary and self.rotary_table is None:
            self.rotary_table = RotaryTable(self.options.rotary, self.options.head_dim)
        stop = start + max(lengths, default=x.shape[1])
        table = self.rotary_table.between(start, stop, x.device) if self.rotary_table else None
        rows = positions(lengths, x.device) if lengths and self.rotary_table else None
        by_head = x.unflatten(2, (len(self.part), self.options.queries_per_head + 2, -1))
        norm = HeadNorm(self.options.norm_eps, self.q_norm, self.k_norm) if self.options.qk_norm else None
        return self.ops.split_heads(by_head, self.optional("in_bias"), table, rows, norm)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int] = ()) -> Tensor:
        rate = self.options.attention_dropout if self.training else 0.0
        scale = None if self.options.scale_scores else 1.0
        return self.ops.attention(query, key, value, self.window, rate, scale, lengths)

    def _attend_to_past(self, cache: KeyValueCache, x: Tensor) -> Tensor:
        query, key, value = self.split_heads(x, cache.position)
        first = max(cache.position + 1 - self.window, 0) if self.window else 0
        key, value = cache.extend(self.name, key, value, x.dtype)[:, :, first:].to(query.dtype)
        return self.attend(query, key, value).to(x.dtype)


class Mlp(_HalfBlock):
    @classmethod
    def describe(cls, options: DecoderOptions, name: str) -> UnitSpec:
        inward = {"gate": 1, "up": 1} if options.activation == "swiglu" else {"up": 1}
        unit = cls.describe_branch(options, name, "ffn", (inward, {"down": 1}), (options.mlp_bias, options.mlp_bias))
        return replace(unit, is_tokenwise=True)

    def mix(self, x: Tensor) -> Tensor:
        mixed = self.ops.activation(x.flatten(0, 1), self.optional("in_bias"), self.options.activation)
        # Tensor-parallel ranks hold different columns, so each draws a mask of its own.
        mask = self.dropout_mask(mixed, self.options.activation_dropout, _UNSHARED)
        return self.ops.dropout(mixed, mask).unflatten(0, x.shape[:2])


class Head(_NormedUnit):
    """It takes its gradients during the forward pass, so there is nothing to recompute."""

    weight: nn.Parameter
    lora_head_rows: nn.Parameter
    lora_head_columns: nn.Parameter

    @classmethod
    def describe(cls, options: DecoderOptions, name: str) -> UnitSpec:
        shape, norm = (options.vocab_size, options.dim), cls.describe_norm(options, name) if options.final_norm else []
        weight = TensorSpec(TOKEN_TABLE if options.tied else f"{name}.weight", "weight", shape, 1, is_vocabulary=True)
        return UnitSpec(name, name, (*norm, weight), Boundary(options.dim), axis="vocab", chunks_loss=True)

    def forward(self, hidden: Tensor, targets: Tensor | Counted, loss_scale: float = 1.0) -> Tensor:
        x, _ = self.share_input(hidden, self.options.final_norm)
        return self.ops.loss(self.weight, self.part, self.group, self._adapter())(x, targets, loss_scale)

    def _run(self, x: Tensor, micro_batch: MicroBatch, device: Device) -> Tensor:
        assert micro_batch.targets
        self.seed(micro_batch, device)
        return self(x, Counted.of(micro_batch.targets, device.upload), micro_batch.loss_scale)

    def decode(self, x: Tensor, cache: KeyValueCache | None) -> Tensor:
        return self.logits(x[:, -1:])[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns fp32 logits over this share's vocabulary, for inference."""
        x, _ = self.share_input(hidden, self.options.final_norm)
        return self.ops.logits(x, self.weight, self._adapter()).unflatten(0, hidden.shape[:2])

    def _adapter(self) -> HeadAdapter | None:
        if not ((lora := self.options.lora) and "head" in lora.targets):
            return None
        return HeadAdapter(self.lora_head_rows, self.lora_head_columns, lora.scale, self.lora_dropout)
