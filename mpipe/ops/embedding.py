"""Looks up the rows of a table."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.ops.gradients import gradient_of


class Lookup(Function):
    """Computes `table[ids]`, without the dense gradient of the whole table that `nn.Embedding` makes in each pass."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        (ids,) = ctx.saved_tensors
        # Repeats are first summed in fp32 onto one row. The rest of `index_add_` then adds zeros, which
        # makes it deterministic on CUDA and spares a 16-bit buffer a rounding for every repeat.
        ordered = ids.sort().values
        first = torch.searchsorted(ordered, ids)
        sums = torch.ops.aten.embedding_dense_backward(grad.float(), first, len(ids), -1, False)
        buffer = gradient_of(ctx.table)
        buffer.index_add_(0, ordered, sums.to(buffer.dtype))
        return None, None
