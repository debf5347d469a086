"""Moves heads between a packed projection and separate queries, keys and values, rotating the first two."""

import triton
import triton.language as tl

from mpipe.ops.fused.tiles import load, store, tiles_left


@triton.jit(do_not_specialize=["rows", "length", "kv_heads"], do_not_specialize_on_alignment=["table"])
def rotate(
    packed: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    kv_heads: tl.tensor,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Rotates and moves the heads. Each program takes one head for some tokens, as its two halves."""
    HALF: tl.constexpr = (SIZE + 1) // 2
    slots = kv_heads * (QUERIES + 2)
    down, slot = (tl.program_id(0) // slots).to(tl.int64), tl.program_id(0) % slots
    group, within = slot // (QUERIES + 2), slot % (QUERIES + 2)
    if within < QUERIES:
        part, head, heads = query, group * QUERIES + within, kv_heads * QUERIES
    elif within == QUERIES:
        part, head, heads = key, group, kv_heads
    else:
        part, head, heads = value, group, kv_heads
    column = tl.arange(0, COLUMNS)
    has_low, has_high = column < HALF, column < SIZE - HALF
    low_sum, high_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tiles_left(down, rows, ROWS, STEPS)):
        row = (down * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        in_low, in_high = (row < rows) & has_low[None, :], (row < rows) & has_high[None, :]
        source = packed + (row * slots + slot) * SIZE + column[None, :]
        result = part + (row * heads + head) * SIZE + column[None, :]
        if BACKWARD:
            source, result = result, source
        low, high = load(source, in_low), load(source + HALF, in_high)
        if table is not None:  # noqa: SIM102, since only the outer test is decided when compiling.
            if within <= QUERIES:
                if positions is None:
                    position = (row.to(tl.uint32) % length.to(tl.uint32)).to(tl.int64)
                else:
                    position = tl.load(positions + row, row < rows, other=0)
                angles = table + position * SIZE + column[None, :]
                cos, sin = load(angles, in_low), load(angles + HALF, in_low) * (-1.0 if BACKWARD else 1.0)
                low, high = low * cos - high * sin, high * cos + low * sin
        store(result, low, in_low)
        store(result + HALF, high, in_high)
        low_sum += low
        high_sum += high
    if sums is not None:
        own = sums + (down * slots + slot) * SIZE + column
        store(own, tl.sum(low_sum, 0), has_low)
        store(own + HALF, tl.sum(high_sum, 0), has_high)
