"""Computes bias, dropout and the sum with the residual stream."""

import triton
import triton.language as tl

from mpipe.ops.fused.tiles import load, narrow, program_tile, store, store_column_sums, tile, tiles_left


@triton.jit
def _rounded(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    return narrow(values, like.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def forward(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    kept: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down, first = program_tile(width, COLUMNS)
    offsets, inside = tile(down, first, rows, width, ROWS, COLUMNS)
    values = load(x + offsets, inside)
    if bias is not None:
        column = first + tl.arange(0, COLUMNS)[None, :]
        values = _rounded(values + load(bias + column, column < width), x)
    if kept is not None:
        values = _rounded(values * load(kept + offsets, inside) * scale, x)
    store(x + offsets, values + load(residual + offsets, inside), inside)


@triton.jit(do_not_specialize=["rows"])
def backward(
    grad: tl.tensor,
    grad_x: tl.tensor,
    sums: tl.tensor,
    kept: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    down, first = program_tile(width, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tiles_left(down, rows, ROWS, STEPS)):
        offsets, inside = tile(down * STEPS + step, first, rows, width, ROWS, COLUMNS)
        values = load(grad + offsets, inside)
        if kept is not None:
            values = values * load(kept + offsets, inside) * scale
            store(grad_x + offsets, values, inside)
        total += values
    if sums is not None:
        store_column_sums(sums, down, first, width, total)
