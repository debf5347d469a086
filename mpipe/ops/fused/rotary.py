"""Moves heads between a packed projection and separate queries, keys and values, norming and rotating the first two."""

import triton
import triton.language as tl

from mpipe.ops.fused.tiles import load, store, tiles_left


@triton.jit
def _rstd(low: tl.tensor, high: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + eps)


@triton.jit
def _store_sums(row: tl.tensor, low: tl.tensor, high: tl.tensor, SIZE: tl.constexpr) -> None:
    HALF: tl.constexpr = (SIZE + 1) // 2
    column = tl.arange(0, low.shape[1])
    store(row + column, tl.sum(low, 0), column < HALF)
    store(row + HALF + column, tl.sum(high, 0), column < SIZE - HALF)


@triton.jit(do_not_specialize=["rows", "length", "kv_heads"], do_not_specialize_on_alignment=["table"])
def rotate(
    packed: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    unnormed: tl.tensor,
    sums: tl.tensor,
    query_sums: tl.tensor,
    key_sums: tl.tensor,
    eps: tl.tensor,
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
    """Rotates and moves the heads. Each program takes one head for some tokens, as its two halves.

    The norm's backward pass reads the `unnormed` projection again.
    """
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
    if query_gain is not None:
        gain = query_gain if within < QUERIES else key_gain
        low_gain = load(gain + column, has_low & (within <= QUERIES))[None, :]
        high_gain = load(gain + HALF + column, has_high & (within <= QUERIES))[None, :]
        low_gain_sum, high_gain_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tiles_left(down, rows, ROWS, STEPS)):
        row = (down * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        in_low, in_high = (row < rows) & has_low[None, :], (row < rows) & has_high[None, :]
        source = packed + (row * slots + slot) * SIZE + column[None, :]
        result = part + (row * heads + head) * SIZE + column[None, :]
        if BACKWARD:
            source, result = result, source
        low, high = load(source, in_low), load(source + HALF, in_high)
        if query_gain is not None and not BACKWARD:  # noqa: SIM102
            if within <= QUERIES:
                rstd = _rstd(low, high, eps, SIZE)
                low, high = low * rstd * low_gain, high * rstd * high_gain
        if table is not None:  # noqa: SIM102, since only the outer test is decided when compiling.
            if within <= QUERIES:
                if positions is None:
                    position = (row.to(tl.uint32) % length.to(tl.uint32)).to(tl.int64)
                else:
                    position = tl.load(positions + row, row < rows, other=0)
                angles = table + position * SIZE + column[None, :]
                cos, sin = load(angles, in_low), load(angles + HALF, in_low) * (-1.0 if BACKWARD else 1.0)
                low, high = low * cos - high * sin, high * cos + low * sin
        if unnormed is not None:  # noqa: SIM102
            if within <= QUERIES:
                before = unnormed + (row * slots + slot) * SIZE + column[None, :]
                low_x, high_x = load(before, in_low), load(before + HALF, in_high)
                rstd = tl.where(row < rows, _rstd(low_x, high_x, eps, SIZE), 0.0)
                low_x, high_x = low_x * rstd, high_x * rstd
                low_gain_sum += low * low_x
                high_gain_sum += high * high_x
                low, high = low * low_gain, high * high_gain
                along = tl.sum(low * low_x + high * high_x, 1, keep_dims=True) / SIZE
                low, high = (low - low_x * along) * rstd, (high - high_x * along) * rstd
        store(result, low, in_low)
        store(result + HALF, high, in_high)
        low_sum += low
        high_sum += high
    if sums is not None:
        _store_sums(sums + (down * slots + slot) * SIZE, low_sum, high_sum, SIZE)
    if query_sums is not None:  # noqa: SIM102
        if within < QUERIES:
            _store_sums(query_sums + (down * heads + head) * SIZE, low_gain_sum, high_gain_sum, SIZE)
    if key_sums is not None:  # noqa: SIM102
        if within == QUERIES:
            _store_sums(key_sums + (down * heads + head) * SIZE, low_gain_sum, high_gain_sum, SIZE)
