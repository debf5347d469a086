"""Computes causal attention over packed sequences with torch's variable-length kernels.

Both kernels pad each sequence in their scratch memory, so many short ones would take far more than the few long ones
that the planner measured. Sequences therefore go in groups of a bounded padded size, and each pass first allocates and
frees what the largest group could take. Its peak then depends on the number of tokens alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.ops.launch import blocks
from mpipe.ops.packing import host_positions, upload

_aten = torch.ops.aten
_TILE, _STATISTICS_TILE = 128, 32
_CAUSAL_FROM_TOP_LEFT = 1


class Group(NamedTuple):
    """Holds consecutive sequences that one call takes."""

    rows: slice
    lengths: Sequence[int]

    def edges(self, device: torch.device) -> Tensor:
        return upload(np.cumsum([0, *self.lengths], dtype=np.int32), device)


@dataclass(frozen=True)
class VarlenKernel(ABC):
    """Takes tensors of [tokens, heads, size]. The statistics are each query's log-sum-exp, as [heads, tokens]."""

    scale: float | None

    @abstractmethod
    def padded(self, count: int, tokens: int, longest: int) -> int:
        """Returns the rows of scratch memory that so many sequences take."""

    @abstractmethod
    def scratch_bytes(self, rows: int, tokens: int) -> int:
        """Returns the most that a backward call allocates for each feature of the queries, with its results."""

    @abstractmethod
    def forward(self, group: Group, *inputs: Tensor) -> Sequence[Tensor]:
        """Returns the result and the statistics."""

    @abstractmethod
    def backward(self, group: Group, *tensors: Tensor) -> Sequence[Tensor]:
        """Takes the result's gradient, the inputs, the result and the statistics. Returns the inputs' gradients."""

    def groups(self, lengths: Sequence[int]) -> Iterator[Group]:
        most, first, start, tokens, longest = _most_rows(sum(lengths)), 0, 0, 0, 0
        for index, length in enumerate(lengths):
            if self.padded(index + 1 - first, tokens + length, max(longest, length)) > most:
                yield Group(slice(start, start + tokens), lengths[first:index])
                first, start, tokens, longest = index, start + tokens, 0, 0
            tokens, longest = tokens + length, max(longest, length)
        yield Group(slice(start, start + tokens), lengths[first:])


def _most_rows(tokens: int) -> int:
    return tokens + tokens // 2 + _TILE


@dataclass(frozen=True)
class Flash(VarlenKernel):
    """FlashAttention reads grouped keys and values, and has a sliding window."""

    window: int | None = None

    def padded(self, count: int, tokens: int, longest: int) -> int:
        return tokens + _TILE * count

    def scratch_bytes(self, rows: int, tokens: int) -> int:
        # The queries' gradient in fp32. In 16 bits: three gradients, and two more before grouped heads are summed.
        return 4 * rows + 10 * tokens

    def forward(self, group: Group, *inputs: Tensor) -> Sequence[Tensor]:
        return _aten._flash_attention_forward(*inputs, *self._shape(group, inputs[0]), False, **self._options)[:2]

    def backward(self, group: Group, *tensors: Tensor) -> Sequence[Tensor]:
        *tensors_but_statistics, statistics = tensors
        no_seed = statistics.new_empty(2, dtype=torch.uint64)
        arguments = (*tensors_but_statistics, statistics.contiguous(), *self._shape(group, statistics))
        return _aten._flash_attention_backward(*arguments, no_seed, no_seed, **self._options)

    def _shape(self, group: Group, like: Tensor) -> tuple[Any, ...]:
        edges, longest = group.edges(like.device), max(group.lengths)
        # With 1, the kernel would take grouped heads for a decoding step, and lay out the statistics otherwise.
        return edges, edges, max(longest, 2), max(longest, 2), 0.0, True

    @property
    def _options(self) -> dict[str, Any]:
        window = {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}
        return {"scale": self.scale, **window}


class Efficient(VarlenKernel):
    """The memory-efficient kernel serves cards before Ampere, and fp32. It pads every sequence to the longest."""

    def padded(self, count: int, tokens: int, longest: int) -> int:
        return count * blocks(longest, _TILE) * _TILE

    def scratch_bytes(self, rows: int, tokens: int) -> int:
        # Up to three gradients are summed in fp32, and are then returned in at most that type.
        return 12 * rows + 12 * tokens

    def forward(self, group: Group, *inputs: Tensor) -> Sequence[Tensor]:
        edges, longest = group.edges(inputs[0].device), max(group.lengths)
        arguments = (None, edges, edges, longest, longest, 0.0, _CAUSAL_FROM_TOP_LEFT, True)
        result, padded, *_ = _aten._efficient_attention_forward(
            *(each[None] for each in inputs), *arguments, scale=self.scale
        )
        sequence, position = self._places(group, result.device)
        return result[0], padded[sequence, :, position].T

    def backward(self, group: Group, *tensors: Tensor) -> Sequence[Tensor]:
        *inputs, result, statistics = tensors
        edges, longest = group.edges(result.device), max(group.lengths)
        shape = (len(group.lengths), len(statistics), blocks(longest, _STATISTICS_TILE) * _STATISTICS_TILE)
        padded, (sequence, position) = statistics.new_full(shape, torch.inf), self._places(group, result.device)
        padded[sequence, :, position] = statistics.T
        no_seed = torch.empty((), dtype=torch.int64)
        arguments = (None, result[None], edges, edges, longest, longest, padded, 0.0, no_seed, no_seed)
        grads = _aten._efficient_attention_backward(
            *(each[None] for each in inputs), *arguments, _CAUSAL_FROM_TOP_LEFT, False, scale=self.scale
        )
        return [grad[0] for grad in grads[:3]]

    def _places(self, group: Group, device: torch.device) -> Sequence[Tensor]:
        sequences = np.repeat(np.arange(len(group.lengths)), group.lengths)
        return upload(np.stack([sequences, host_positions(group.lengths)]), device).unbind()


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], kernel: VarlenKernel) -> Tensor:
    """Attends within each sequence. All tensors are [1, tokens, heads, size]."""
    return _Varlen.apply(query.squeeze(0), key.squeeze(0), value.squeeze(0), lengths, kernel)[None]


class _Varlen(Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], kernel: VarlenKernel
    ) -> Tensor:
        ctx.kernel, ctx.groups, (tokens, heads, _) = kernel, list(kernel.groups(lengths)), query.shape
        result, statistics = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
        _reserve(query, (query.element_size() + 4) * tokens)  # A call's result, and the same while it is summed.
        for group in ctx.groups:
            rows = group.rows
            result[rows], statistics[:, rows] = kernel.forward(group, query[rows], key[rows], value[rows])
        ctx.save_for_backward(query, key, value, result, statistics)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, result, statistics = ctx.saved_tensors
        grad, totals = grad.contiguous(), [each.new_empty(each.shape) for each in inputs]
        _reserve(grad, ctx.kernel.scratch_bytes(_most_rows(len(grad)), len(grad)))
        for group in ctx.groups:
            rows = group.rows
            parts = ctx.kernel.backward(group, *(each[rows] for each in (grad, *inputs, result)), statistics[:, rows])
            torch._foreach_copy_([total[rows] for total in totals], list(parts))
            del parts
        return *totals, None, None


def _reserve(query: Tensor, bytes_per_feature: int) -> None:
    """The kernels round a head up to 64 features, and a few more stand for their statistics, indices and locks."""
    _, heads, size = query.shape
    query.new_empty(bytes_per_feature * heads * (blocks(size, 64) * 64 + 8), dtype=torch.uint8)
