"""Computes RMSNorm and, where there are means, LayerNorm. A row that is `WHOLE` in one tile is read once."""

import triton
import triton.language as tl

from mpipe.ops.fused.tiles import load, program_tile, store, store_column_sums, tile


@triton.jit
def _vector(pointer: tl.tensor, first: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    column = first + tl.arange(0, COLUMNS)[None, :]
    return load(pointer + column, column < width)


@triton.jit
def _affine(
    values: tl.tensor, weight: tl.tensor, bias: tl.tensor, first: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    values *= _vector(weight, first, width, COLUMNS)
    if bias is not None:
        values += _vector(bias, first, width, COLUMNS)
    return values


@triton.jit
def _row_means(values: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True) / width


@triton.jit(do_not_specialize=["rows"])
def forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    down = tl.program_id(0).to(tl.int64)
    mean = tl.zeros((ROWS, 1), tl.float32)
    if WHOLE:
        offsets, inside = tile(down, 0, rows, width, ROWS, COLUMNS)
        values = load(x + offsets, inside)
        if means is not None:
            mean = _row_means(values, width)
            values = tl.where(inside, values - mean, 0.0)
        rstd = tl.rsqrt(_row_means(values * values, width) + eps)
        store(normed + offsets, _affine(values * rstd, weight, bias, 0, width, COLUMNS), inside)
    else:
        if means is not None:
            for first in range(0, width, COLUMNS):
                offsets, inside = tile(down, first, rows, width, ROWS, COLUMNS)
                mean += _row_means(load(x + offsets, inside), width)
        variance = tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, width, COLUMNS):
            offsets, inside = tile(down, first, rows, width, ROWS, COLUMNS)
            values = tl.where(inside, load(x + offsets, inside) - mean, 0.0)
            variance += _row_means(values * values, width)
        rstd = tl.rsqrt(variance + eps)
        for first in range(0, width, COLUMNS):
            offsets, inside = tile(down, first, rows, width, ROWS, COLUMNS)
            values = (load(x + offsets, inside) - mean) * rstd
            store(normed + offsets, _affine(values, weight, bias, first, width, COLUMNS), inside)
    row = down * ROWS + tl.arange(0, ROWS)[:, None]
    store(rstds + row, rstd, row < rows)
    if means is not None:
        store(means + row, mean, row < rows)


@triton.jit(do_not_specialize=["rows"])
def backward(
    grad: tl.tensor,
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    grad_x: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Computes the gradients. Each program takes every so many tiles of its columns, and keeps their sums."""
    start, first = program_tile(width, COLUMNS)
    gain = _vector(weight, first, width, COLUMNS)
    weight_sum, bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(start, tl.cdiv(rows, ROWS), tl.num_programs(0) // ((width + COLUMNS - 1) // COLUMNS)):
        down = tl.cast(step, tl.int64)
        row = down * ROWS + tl.arange(0, ROWS)[:, None]
        mean, rstd = tl.zeros((ROWS, 1), tl.float32), load(rstds + row, row < rows)
        if means is not None:
            mean = load(means + row, row < rows)
        offsets, inside = tile(down, first, rows, width, ROWS, COLUMNS)
        incoming, normed = load(grad + offsets, inside), (load(x + offsets, inside) - mean) * rstd
        scaled = incoming * gain
        if WHOLE:
            along, level = _row_means(scaled * normed, width), _row_means(scaled, width)
        else:
            along, level = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
            for other in range(0, width, COLUMNS):
                others, within = tile(down, other, rows, width, ROWS, COLUMNS)
                part = load(grad + others, within) * _vector(weight, other, width, COLUMNS)
                along += _row_means(part * (load(x + others, within) - mean) * rstd, width)
                level += _row_means(part, width)
        if means is not None:
            scaled -= level
        result = (scaled - normed * along) * rstd
        if residual is not None:
            result += load(residual + offsets, inside)
        store(grad_x + offsets, result, inside)
        weight_sum += incoming * normed
        bias_sum += incoming
    if weight_sums is not None:
        store_column_sums(weight_sums, start, first, width, weight_sum)
    if bias_sums is not None:
        store_column_sums(bias_sums, start, first, width, bias_sum)
