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
from mpipe.ops.products import accumulate, addmm_nn_, addmm_nt_, matmul_nn, matmul_nt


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

    weight: Tensor
    adapters: Sequence[Adapter]
    scale: float
    kernels: Kernels
    deferred: DeferredGradients

    def column_parallel(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Returns `x @ weight.T + bias`. The bias's gradient is left to the operation that takes the result."""
        return _Linear.apply(x, self, None if bias is None else bias.detach(), True, *self._parameters)

    def row_parallel(self, y: Tensor) -> Tensor:
        """Returns `y @ weight`."""
        return _Linear.apply(y, self, None, False, *self._parameters)

    @property
    def _parameters(self) -> list[Tensor]:
        return [self.weight, *(factor for adapter in self.adapters for factor in adapter[:2])]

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
        self, x: Tensor, is_column: bool, bias: Tensor | None, joined: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the result, and the adapters' scaled low-rank activation."""
        weight, kernels = self.weight, self.kernels
        if not joined:
            return matmul_nt(x, weight, bias, x.dtype, kernels) if is_column else matmul_nn(x, weight, kernels), None
        # The large product goes last, since it can add to a result at no cost. The thin one would only move bytes.
        rows, columns = joined
        if is_column:
            low_rank = matmul_nt(x, columns, None, x.dtype, kernels).mul_(self.scale)
            return addmm_nt_(matmul_nt(low_rank, rows, bias, x.dtype, kernels), x, weight, kernels), low_rank
        low_rank = matmul_nn(x, rows, kernels).mul_(self.scale)
        return addmm_nn_(matmul_nn(low_rank, columns, kernels), x, weight, kernels), low_rank

    def add_gradients(self, y: Tensor, x: Tensor, low_y: Tensor | None, low_x: Tensor | None) -> None:
        """Adds the weight gradients. `y` is the activation or gradient as wide as the weight's rows, `x` the other."""
        if self.weight.requires_grad:
            accumulate(gradient_of(self.weight), y, x, self.kernels)
        if low_y is None or low_x is None:
            return
        count, first = len(self.adapters), self.adapters[0]
        if len(first.rows) == len(self.weight):
            accumulate(gradient_of(first.rows), y, low_x, self.kernels)
            accumulate(gradient_of(first.columns), low_y, x, self.kernels)
            return
        rows, columns = (self._product(*pair, gradient_of(first.rows)) for pair in ((y, low_x), (low_y, x)))
        torch._foreach_add_([gradient_of(adapter.columns) for adapter in self.adapters], columns.chunk(count))
        for adapter, block in zip(self.adapters, rows.chunk(count, 1)):
            adapter.grouped(gradient_of(adapter.rows)).add_(adapter.within(block))

    def _product(self, y: Tensor, x: Tensor, like: Tensor) -> Tensor:
        result = like.new_zeros(y.shape[1], x.shape[1])
        accumulate(result, y, x, self.kernels)
        return result


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: Linear, bias: Tensor | None, is_column: bool, *weights: Tensor) -> Tensor:
        joined = linear.joined_adapters()
        result, low_rank = linear.multiply(x, is_column, bias, joined)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4:]) else None, low_rank, *joined)
        ctx.linear, ctx.is_column = linear, is_column
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, *joined = ctx.saved_tensors
        grad_x, low_grad = ctx.linear.multiply(grad, not ctx.is_column, None, joined)
        if x is not None:
            grad, x = grad.detach(), x.detach()
            factors = (grad, x, low_grad, low_rank) if ctx.is_column else (x, grad, low_rank, low_grad)
            ctx.linear.deferred.add(partial(ctx.linear.add_gradients, *factors))
        return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)
