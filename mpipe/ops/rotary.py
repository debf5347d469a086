"""Splits a projection into queries, keys and values, and rotates the first two by their positions.

Feature i is paired with feature i + size / 2, as in `transformers`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.hardware.kernels import Kernels
from mpipe.ops.gradients import add_column_sums_, gradient_if_trained
from mpipe.ops.launch import blocks, launch_with_bias_gradient, next_power_of_two

_TILE_ROWS = 16


class SplitHeads(Function):
    """Splits [samples, length, kv_heads, their queries + 2, size] into three of [samples, length, heads, size].

    `table` has the fp32 cosines and sines as [length, 2, size / 2]. With None, nothing is rotated.
    `positions` has each token's row of the table, where sequences are packed.
    `bias` is already in `x`. Its gradient is summed here, while that of `x` is at hand.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, table: Tensor | None, positions: Tensor | None, kernels: Kernels
    ) -> tuple[Tensor, ...]:
        ctx.bias, ctx.table, ctx.shape, ctx.is_fused = bias, table, x.shape, "rotary" in kernels.fused
        ctx.positions = positions
        parts = list(x.split([x.shape[3] - 2, 1, 1], 3))
        if table is None:
            return tuple(part.flatten(2, 3) for part in parts)
        if not ctx.is_fused:  # A view of the values would keep the unrotated queries and keys alive too.
            return tuple(
                part.flatten(2, 3) for part in (*_rotate(parts[:2], table, positions, 1), parts[2].contiguous())
            )
        results = [x.new_empty(*x.shape[:2], part.shape[2] * part.shape[3], x.shape[4]) for part in parts]
        _launch(x.contiguous(), results, table, positions, None, backward=False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        total = gradient_if_trained(ctx.bias)
        if ctx.is_fused:
            grad_x = grads[0].new_empty(ctx.shape)
            _launch(grad_x, [grad.contiguous() for grad in grads], ctx.table, ctx.positions, total, backward=True)
        else:
            parts = [grad.unflatten(2, (ctx.shape[2], -1)) for grad in grads]
            if ctx.table is not None:
                parts[:2] = _rotate(parts[:2], ctx.table, ctx.positions, -1)
            grad_x = torch.cat(parts, 3)
            del parts
            add_column_sums_(total, grad_x.flatten(2).flatten(0, 1))
        return grad_x, None, None, None, None


def _rotate(parts: list[Tensor], table: Tensor, positions: Tensor | None, direction: int) -> list[Tensor]:
    """Rotates whole heads at a time, since a CPU does not vectorise a short half."""
    table = table if positions is None else table.index_select(0, positions)
    cos, sin = table.to(parts[0].dtype)[:, None, None].unbind(3)
    own, other = torch.cat([cos, cos], 3), torch.cat([-sin, sin][::direction], 3)
    return [part.roll(table.shape[2], 4).mul_(other).addcmul_(part, own) for part in parts]


def _launch(
    packed: Tensor,
    parts: list[Tensor],
    table: Tensor | None,
    positions: Tensor | None,
    total: Tensor | None,
    backward: bool,
) -> None:
    samples, length, kv_heads, slots, size = packed.shape
    tensors = {"packed": packed, **dict(zip(("query", "key", "value"), parts)), "table": table, "positions": positions}
    shape = {"rows": samples * length, "length": length, "kv_heads": kv_heads, "QUERIES": slots - 2, "SIZE": size}
    tile = {"ROWS": _TILE_ROWS, "COLUMNS": next_power_of_two(blocks(size, 2))}
    grid = blocks(samples * length, _TILE_ROWS), kv_heads * slots
    launch_with_bias_gradient("rotary.rotate", total, grid, **tensors, **shape, **tile, BACKWARD=backward)
