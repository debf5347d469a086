"""Implements Megatron's column-parallel and row-parallel linear layers, with LoRA. Activations are [tokens, width].

Both use a weight of shape [rows, dim], so the forward pass of each is the backward pass of the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.hardware.kernels import Kernels
from mpipe.ops.gradients import DeferredGradients, gradient_of
from mpipe.ops.nf4 import PackedWeight
from mpipe.ops.products import accumulate, addmm_nn_, addmm_nt_, matmul_nn, matmul_nt
from mpipe.ops.residual import DrawMask, Mask, draw_own_mask_


class Adapter(NamedTuple):
    """Holds LoRA's factors, which add `rows @ columns` to one of the matrices that a weight interleaves."""

    rows: Tensor
    columns: Tensor
    span: range
    """The matrix has these of every `period` rows of the weight."""
    period: int

    def within(self, block: Tensor) -> Tensor:
        """Returns its rows of a tensor that is as tall as the weight, grouped by period."""
        return block.unflatten(0, (-1, self.period))[:, self.span.start : self.span.stop]

    def grouped(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, len(self.span)))


@dataclass(frozen=True)
class Linear:
    """Multiplies by a weight and its adapters, which are joined so that all take only two more products per pass."""

    weight: Tensor | PackedWeight
    """A packed one is dequantised for each product, so that no pass keeps it."""
    adapters: Sequence[Adapter]
    scale: float
    kernels: Kernels
    deferred: DeferredGradients
    dropout: float = 0.0
    """As in peft, each adapter drops its input with a mask of its own. Their thin products are then not joined."""
    draw_shared_mask_: DrawMask = draw_own_mask_
    """This draws for a column-parallel layer, whose input every tensor-parallel rank holds."""

    def column_parallel(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Returns `x @ weight.T + bias`. The bias's gradient is left to the operation that takes the result."""
        return _Linear.apply(x, self, None if bias is None else bias.detach(), True, *self._parameters)

    def row_parallel(self, y: Tensor) -> Tensor:
        """Returns `y @ weight`."""
        return _Linear.apply(y, self, None, False, *self._parameters)

    @property
    def _parameters(self) -> list[Tensor]:
        own = [self.weight] if isinstance(self.weight, Tensor) else []
        return [*own, *(factor for adapter in self.adapters for factor in adapter[:2])]

    def joined_adapters(self) -> tuple[Tensor, ...]:
        """Returns the rows and columns of one adapter that equals them all, or nothing if there are none."""
        if not self.adapters or len(self.adapters[0].rows) == len(self.weight):
            return self.adapters[0][:2] if self.adapters else ()
        columns = torch.cat([adapter.columns for adapter in self.adapters])
        rows = columns.new_zeros(len(self.weight), len(columns))
        for adapter, block in zip(self.adapters, rows.chunk(len(self.adapters), 1)):
            adapter.within(block).copy_(adapter.grouped(adapter.rows))
        return rows, columns

    def multiply(
        self, x: Tensor, is_column: bool, bias: Tensor | None, joined: Sequence[Tensor], kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the result, and the adapters' scaled low-rank activation."""
        kernels = self.kernels
        weight = self.weight if isinstance(self.weight, Tensor) else self.weight.dequantized(kernels)
        if not joined:
            return matmul_nt(x, weight, bias, x.dtype, kernels) if is_column else matmul_nn(x, weight, kernels), None
        # The large product goes last, since it can add to a result at no cost. The thin one would only move bytes.
        rows, columns = joined
        if kept is None:
            low_rank = self._down(x, is_column, joined)
        else:
            apart = zip(self._masks(kept), self._apart(joined))
            low_rank = torch.cat([self._down(mask.applied_to(x), is_column, own) for mask, own in apart], 1)
        if is_column:
            return addmm_nt_(matmul_nt(low_rank, rows, bias, x.dtype, kernels), x, weight, kernels), low_rank
        return addmm_nn_(matmul_nn(low_rank, columns, kernels), x, weight, kernels), low_rank

    def draw_masks(self, x: Tensor, is_column: bool) -> Tensor | None:
        """Returns which elements of the input each adapter keeps, as [adapters, tokens, width]."""
        if not (self.dropout and self.adapters):
            return None
        kept = x.new_empty(len(self.adapters), *x.shape, dtype=torch.bool)
        (self.draw_shared_mask_ if is_column else draw_own_mask_)(kept, self.dropout)
        return kept

    def through_dropout(
        self, grad: Tensor, is_column: bool, joined: Sequence[Tensor], kept: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Is `multiply` for the backward pass, where the masks apply to the adapters' results."""
        grad_x, low_grad = self.multiply(grad, is_column, None, ())[0], self._down(grad, is_column, joined)
        for mask, (rows, columns), low in zip(self._masks(kept), self._apart(joined), low_grad.chunk(len(kept), 1)):
            own = matmul_nn(low.contiguous(), rows.T if is_column else columns, self.kernels)
            grad_x.add_(mask.applied_to(own))
            del own
        return grad_x, low_grad

    def _down(self, x: Tensor, is_column: bool, factors: Sequence[Tensor]) -> Tensor:
        (rows, columns), kernels = factors, self.kernels
        low_rank = matmul_nt(x, columns, None, x.dtype, kernels) if is_column else matmul_nn(x, rows, kernels)
        return low_rank.mul_(self.scale)

    def _masks(self, kept: Tensor) -> list[Mask]:
        return [Mask(own, 1 / (1 - self.dropout)) for own in kept]

    def _apart(self, joined: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Returns each adapter's part of the joined rows and columns."""
        return list(zip(joined[0].chunk(len(self.adapters), 1), joined[1].chunk(len(self.adapters))))

    def add_gradients(
        self,
        y: Tensor,
        x: Tensor,
        low_y: Tensor | None,
        low_x: Tensor | None,
        kept_y: Tensor | None,
        kept_x: Tensor | None,
    ) -> None:
        """Adds the weight gradients. `y` is the activation or gradient as wide as the weight's rows, `x` the other.

        The one that was the layer's input may come with the adapters' masks.
        """
        if isinstance(self.weight, Tensor) and self.weight.requires_grad:
            accumulate(gradient_of(self.weight), y, x, self.kernels)
        if low_y is None or low_x is None:
            return
        count, first = len(self.adapters), self.adapters[0]
        if is_whole := len(first.rows) == len(self.weight):
            rows, columns = gradient_of(first.rows), gradient_of(first.columns)
        else:
            zeros = gradient_of(first.rows).new_zeros
            rows, columns = zeros(y.shape[1], low_x.shape[1]), zeros(low_y.shape[1], x.shape[1])
        masks_y, masks_x = ([Mask()] if kept is None else self._masks(kept) for kept in (kept_y, kept_x))
        for mask, total, low in zip(masks_y, rows.chunk(len(masks_y), 1), low_x.chunk(len(masks_y), 1)):
            accumulate(total, mask.applied_to(y), low, self.kernels)
        for mask, total, low in zip(masks_x, columns.chunk(len(masks_x)), low_y.chunk(len(masks_x), 1)):
            accumulate(total, low, mask.applied_to(x), self.kernels)
        if is_whole:
            return
        torch._foreach_add_([gradient_of(adapter.columns) for adapter in self.adapters], columns.chunk(count))
        for adapter, block in zip(self.adapters, rows.chunk(count, 1)):
            adapter.grouped(gradient_of(adapter.rows)).add_(adapter.within(block))


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: Linear, bias: Tensor | None, is_column: bool, *weights: Tensor) -> Tensor:
        joined, kept = linear.joined_adapters(), linear.draw_masks(x, is_column)
        result, low_rank = linear.multiply(x, is_column, bias, joined, kept)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4:]) else None, low_rank, kept, *joined)
        ctx.linear, ctx.is_column = linear, is_column
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, kept, *joined = ctx.saved_tensors
        if kept is None:
            grad_x, low_grad = ctx.linear.multiply(grad, not ctx.is_column, None, joined)
        else:
            grad_x, low_grad = ctx.linear.through_dropout(grad, not ctx.is_column, joined, kept)
        if x is not None:
            grad, x = grad.detach(), x.detach()
            factors = (grad, x, low_grad, low_rank) if ctx.is_column else (x, grad, low_rank, low_grad)
            ctx.linear.deferred.add(
                partial(ctx.linear.add_gradients, *factors, *((None, kept) if ctx.is_column else (kept, None)))
            )
        return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)
