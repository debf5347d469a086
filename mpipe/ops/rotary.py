"""Splits a projection into queries, keys and values, and rotates the first two by their positions.

Feature i is paired with feature i + size / 2, as in `transformers`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.hardware.kernels import Kernels
from mpipe.ops.gradients import add_column_sums_, gradient_if_trained
from mpipe.ops.launch import SUMMED_TILES, add_partial_sums_, blocks, launch, next_power_of_two, partial_sums
from mpipe.ops.norm import eager_rms_backward, eager_rms_forward

_TILE_ROWS = 16


class HeadNorm(NamedTuple):
    """Describes an RMSNorm of each query and key head, before it is rotated. All heads share its weights."""

    eps: float
    query_weight: Tensor
    key_weight: Tensor


class SplitHeads(Function):
    """Splits [samples, length, kv_heads, their queries + 2, size] into three of [samples, length, heads, size].

    `table` has the fp32 cosines and sines as [length, 2, size / 2]. With None, nothing is rotated.
    `positions` has each token's row of the table, where sequences are packed.
    `bias` is already in `x`. Its gradient is summed here, while that of `x` is at hand.
    The fields of a `HeadNorm` may follow.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        table: Tensor | None,
        positions: Tensor | None,
        kernels: Kernels,
        eps: float = 0.0,
        *gains: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.bias, ctx.table, ctx.positions, ctx.eps, ctx.gains = bias, table, positions, eps, gains
        ctx.shape, ctx.is_fused = x.shape, "rotary" in kernels.fused
        parts = _parts(x)
        if table is None and not gains:
            return tuple(part.flatten(2, 3) for part in parts)
        if ctx.is_fused:
            results = [x.new_empty(*x.shape[:2], part.shape[2] * part.shape[3], x.shape[4]) for part in parts]
            ctx.save_for_backward(x if gains else None)
            _launch(ctx, x.contiguous(), results, backward=False)
            return tuple(results)
        if gains:
            parts[:2], rstds = zip(*(eager_rms_forward(part, gain, eps) for part, gain in zip(parts, gains)))
            ctx.save_for_backward(x, *rstds)
        if table is not None:
            parts[:2] = _rotate(parts[:2], table, positions, 1)
        # A view of the values would keep the unrotated queries and keys alive too.
        return tuple(part.flatten(2, 3) for part in (*parts[:2], parts[2].contiguous()))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_fused:
            grad_x = grads[0].new_empty(ctx.shape)
            _launch(ctx, grad_x, [grad.contiguous() for grad in grads], backward=True)
        else:
            grad_x = torch.cat(_eager_backward(ctx, grads), 3)
            add_column_sums_(gradient_if_trained(ctx.bias), grad_x.flatten(2).flatten(0, 1))
        return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)


def _parts(x: Tensor) -> list[Tensor]:
    return list(x.split([x.shape[3] - 2, 1, 1], 3))


def _eager_backward(ctx: Any, grads: Sequence[Tensor]) -> list[Tensor]:
    parts = [grad.unflatten(2, (ctx.shape[2], -1)) for grad in grads]
    if ctx.table is not None:
        parts[:2] = _rotate(parts[:2], ctx.table, ctx.positions, -1)
    if ctx.gains:
        x, *rstds = ctx.saved_tensors
        parts[:2] = map(eager_rms_backward, parts, _parts(x), ctx.gains, rstds)
    return parts


def _rotate(parts: list[Tensor], table: Tensor, positions: Tensor | None, direction: int) -> list[Tensor]:
    """Rotates whole heads at a time, since a CPU does not vectorise a short half."""
    table = table if positions is None else table.index_select(0, positions)
    cos, sin = table.to(parts[0].dtype)[:, None, None].unbind(3)
    own, other = torch.cat([cos, cos], 3), torch.cat([-sin, sin][::direction], 3)
    return [part.roll(table.shape[2], 4).mul_(other).addcmul_(part, own) for part in parts]


def _launch(ctx: Any, packed: Tensor, parts: list[Tensor], backward: bool) -> None:
    samples, length, kv_heads, slots, size = packed.shape
    query_gain, key_gain = ctx.gains or (None, None)
    totals = [gradient_if_trained(each) if backward else None for each in (ctx.bias, query_gain, key_gain)]
    steps = 1 if all(total is None for total in totals) else SUMMED_TILES
    down = blocks(samples * length, _TILE_ROWS * steps)
    sums = [partial_sums(total, down * heads) for total, heads in zip(totals, (1, kv_heads * (slots - 2), kv_heads))]
    tensors = dict(zip(("query", "key", "value", "sums", "query_sums", "key_sums"), (*parts, *sums)))
    tensors |= {"packed": packed, "table": ctx.table, "positions": ctx.positions}
    tensors |= {"query_gain": query_gain, "key_gain": key_gain}
    tensors["unnormed"] = unnormed = ctx.saved_tensors[0].contiguous() if backward and ctx.gains else None
    unread = [] if unnormed is None else _parts(unnormed)[2:]  # Values are not normed.
    shape = {"rows": samples * length, "length": length, "kv_heads": kv_heads, "QUERIES": slots - 2, "SIZE": size}
    tile = {"ROWS": _TILE_ROWS, "COLUMNS": next_power_of_two(blocks(size, 2)), "STEPS": steps}
    programs = down * kv_heads * slots
    launch("rotary.rotate", programs, (), unread, **tensors, eps=float(ctx.eps), **shape, **tile, BACKWARD=backward)
    for total, own in zip(totals, sums):
        add_partial_sums_(total, own)
