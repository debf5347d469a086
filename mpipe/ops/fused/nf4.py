"""Dequantises NF4 in tiles of 64 by 64. Each line of a tile along the matrix's inputs lies in at most two blocks."""

import triton
import triton.language as tl

from mpipe.ops import nf4
from mpipe.ops.fused.tiles import program_tile, store

_BLOCK, _NESTED_BLOCK = tl.constexpr(nf4.BLOCK), tl.constexpr(nf4.NESTED_BLOCK)
_LEVELS, _OFFSET_AT = tl.constexpr(nf4.LEVELS), tl.constexpr(nf4.OFFSET_AT)


@triton.jit
def _scales(absmax: tl.tensor, constants: tl.tensor, block: tl.tensor, inside: tl.tensor) -> tl.tensor:
    scales = tl.load(absmax + block, inside, other=0)
    if absmax.dtype.element_ty == tl.uint8:
        nested = tl.load(constants + _OFFSET_AT + 1 + block // _NESTED_BLOCK, inside, other=0)
        scales = tl.load(constants + _LEVELS + scales.to(tl.int32)) * nested + tl.load(constants + _OFFSET_AT)
    return scales


@triton.jit(
    do_not_specialize=["rows", "first_row", "span_start", "span_rows", "period", "height", "blocks"],
    do_not_specialize_on_alignment=["absmax", "constants"],
)
def dequantize(
    codes: tl.tensor,
    absmax: tl.tensor,
    constants: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    first_row: tl.tensor,
    span_start: tl.tensor,
    span_rows: tl.tensor,
    period: tl.tensor,
    height: tl.tensor,
    blocks: tl.tensor,
    width: tl.tensor,
    code_width: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    down, first = program_tile(width, _BLOCK)
    steps = tl.arange(0, _BLOCK)
    row, column, byte = down.to(tl.int32) * _BLOCK + steps, first + steps, first // 2 + tl.arange(0, _BLOCK // 2)
    place = (row // span_rows * period + span_start + row % span_rows).to(tl.int64)[:, None]
    has_row, has_column = row < rows, column < width

    if TRANSPOSED:
        start, has_line = column.to(tl.int64) * height + first_row + down * _BLOCK, has_column
    else:
        start, has_line = (first_row + row).to(tl.int64) * width + first, has_row
    block, left = start // _BLOCK, -(start % _BLOCK).to(tl.int32) + _BLOCK
    own = _scales(absmax, constants, block, has_line)
    following = _scales(absmax, constants, block + 1, has_line & (left < _BLOCK) & (block + 1 < blocks))
    if TRANSPOSED:
        scales = tl.where(steps[:, None] < left[None, :], own[None, :], following[None, :])
    else:
        scales = tl.where(steps[None, :] < left[:, None], own[:, None], following[:, None])

    pairs = tl.load(codes + place * code_width + byte[None, :], has_row[:, None] & (byte < code_width)[None, :], 0)
    levels = tl.load(constants + tl.interleave(pairs >> 4, pairs & 15).to(tl.int32))
    store(result + place * width + column[None, :], levels * scales, has_row[:, None] & has_column[None, :])
