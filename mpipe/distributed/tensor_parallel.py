"""Megatron's tensor parallelism in any shares, applied to the units from outside."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from mpipe.distributed.transport import Transport
from mpipe.model import ParallelGroup
from mpipe.planner.routes import Ranks


class TensorParallelGroup(ParallelGroup):
    """Every rank of the group holds the same residual stream, bit for bit, whatever its card.

    It changes only by reduced sums, which all ranks receive alike, and by single additions and
    multiplications, which IEEE 754 defines exactly. Norms and products may round differently on each
    rank, but reach the stream only through a sum.
    """

    def __init__(self, transport: Transport, ranks: Ranks) -> None:
        self._transport, self._ranks = transport, ranks

    def copy_to_group(self, x: Tensor) -> Tensor:
        return _CopyToGroup.apply(x, self)

    def all_reduce(self, partial: Tensor) -> Tensor:
        return _AllReduce.apply(partial, self)

    def sum_(self, values: Tensor) -> None:
        self._transport.all_reduce(values, self._ranks)

    def max_(self, values: Tensor) -> None:
        self._transport.all_reduce(values, self._ranks, dist.ReduceOp.MAX)

    def draw_mask_(self, kept: Tensor, rate: float) -> None:
        """Has the first rank draw the mask for all, since equal seeds give other numbers on other GPU models."""
        if self._transport.rank == self._ranks[0]:
            super().draw_mask_(kept, rate)
        self._transport.broadcast(kept.view(torch.uint8), self._ranks[0], self._ranks).wait()


class _CopyToGroup(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ParallelGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.group.sum_(grad)  # In place: the one consumer of `x` has just made this tensor.
        return grad, None


class _AllReduce(Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: ParallelGroup) -> Tensor:
        ctx.mark_dirty(partial)
        group.sum_(partial)
        return partial

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
