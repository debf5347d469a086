"""Holds what the kernels share: finding a program's tile, and adding up partial sums."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def program_tile(width: tl.tensor, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many programs lie above this one, and its first column. The grid is flat, having no other limit."""
    across = (width + COLUMNS - 1) // COLUMNS
    return (tl.program_id(0) // across).to(tl.int64), (tl.program_id(0) % across) * COLUMNS


@triton.jit
def tile(
    down: tl.tensor, first: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the offsets of the tile that has `down` others above it, and which of them lie inside the tensor."""
    row, column = down * ROWS + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    return row * width + column, (row < rows) & (column < width)


@triton.jit
def tiles_left(down: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, STEPS: tl.constexpr) -> tl.tensor:
    """Returns how many tiles a program takes that goes down up to `STEPS` of them."""
    return tl.minimum((rows + ROWS - 1) // ROWS - down * STEPS, STEPS).to(tl.int32)


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0).to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest, and ties to even."""
    if _INTERPRETED and dtype == tl.bfloat16:  # The interpreter's own conversion truncates, unlike a card's.
        bits = values.to(tl.uint32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), inside)


@triton.jit
def store_column_sums(sums: tl.tensor, down: tl.tensor, first: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    column = first + tl.arange(0, values.shape[1])
    tl.store(sums + down * width + column, tl.sum(values, 0), column < width)


@triton.jit(do_not_specialize=["count"])
def add_rows(
    total: tl.tensor, partial: tl.tensor, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    first, sums = tl.program_id(0) * COLUMNS, tl.zeros((ROWS, COLUMNS), tl.float32)
    for down in range(tl.cdiv(count, ROWS)):
        offsets, inside = tile(tl.cast(down, tl.int64), first, count, width, ROWS, COLUMNS)
        sums += load(partial + offsets, inside)
    column = first + tl.arange(0, COLUMNS)
    store(total + column, load(total + column, column < width) + tl.sum(sums, 0), column < width)
