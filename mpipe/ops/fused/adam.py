"""Makes one pass of Adam over one tensor, with moments in 32 bits or in 8."""

import triton
import triton.language as tl

from mpipe.ops.fused.tiles import load, store


@triton.jit
def _round_stochastically(values: tl.tensor, noise: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Moves each value to a neighbour that `dtype` holds exactly, keeping its expectation."""
    DROPPED: tl.constexpr = 13 if dtype == tl.float16 else 16
    shift = tl.zeros_like(values)
    if dtype == tl.float16:  # Its subnormals are as far apart as the values just above them, so they round there.
        shift = tl.where(tl.abs(values) < 2.0**-14, tl.where(values < 0, -(2.0**-14), 2.0**-14), 0.0)
    bits = (values + shift).to(tl.uint32, bitcast=True) + (noise.to(tl.uint32, bitcast=True) >> (32 - DROPPED))
    return (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True) - shift


@triton.jit
def _move_weights(
    master: tl.tensor,
    copy: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    change: tl.tensor,
    shrinkage: tl.tensor,
    seed: tl.tensor,
) -> None:
    values = load(master + offsets, inside) * shrinkage - change
    if master.dtype.element_ty != tl.float32:
        # Seven rounds of Philox are the fewest that pass its authors' statistical tests.
        values = _round_stochastically(values, tl.randint(seed, offsets, 7), master.dtype.element_ty)
    store(master + offsets, values, inside)
    if copy is not None:
        store(copy + offsets, values, inside)


@triton.jit(do_not_specialize=["seed"])
def step(
    master: tl.tensor,
    copy: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    count: tl.int64,
    seed: tl.int64,
    gradient_factor: tl.tensor,
    mean_weight: tl.tensor,
    square_weight: tl.tensor,
    step_size: tl.tensor,
    square_correction: tl.tensor,
    eps: tl.tensor,
    shrinkage: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    gradient = load(grad + offsets, inside) * gradient_factor
    first, second = load(mean + offsets, inside), load(square + offsets, inside)
    first += (gradient - first) * mean_weight
    second += (gradient * gradient - second) * square_weight
    change = tl.div_rn(first * step_size, tl.sqrt_rn(second) * square_correction + eps)
    _move_weights(master, copy, offsets, inside, change, shrinkage, seed)
    store(mean + offsets, first, inside)
    store(square + offsets, second, inside)


# The maps of `ops/moments.py` are computed here, since lanes that look up different entries would wait for each other.
# In a decade of n values, the j-th has the rank n + j. The lowest decade has LEAST of them, and 1 has the last rank.


@triton.jit
def _magnitude(rank: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    bits = rank.to(tl.float32).to(tl.int32, bitcast=True)
    exponent = bits >> 23
    decade = exponent - (126 + LEAST)
    start = tl.where((decade & 1) != 0, 1e-6, 1e-7) * tl.where((decade & 2) != 0, 1e2, 1.0)
    start *= tl.where((decade & 4) != 0, 1e4, 1.0)
    step_width = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    within = (rank.to(tl.float32) + 0.5) * step_width - 1.0
    return tl.where(rank < LEAST, 0.0, tl.where(rank == 128 * LEAST, 1.0, start * (1.0 + 9.0 * within)))


@triton.jit
def _nearest_rank(magnitude: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """Returns the rank of the nearest value other than zero."""
    count, to_decade = tl.full(magnitude.shape, LEAST, tl.float32), tl.full(magnitude.shape, 1e7, tl.float32)
    for below in tl.static_range(6):
        is_above = magnitude > 10.0 ** (below - 6) * (1.0 + 0.9 / (LEAST * 2**below))
        count = tl.where(is_above, LEAST * 2.0 ** (below + 1), count)
        to_decade = tl.where(is_above, 10.0 ** (6 - below), to_decade)
    within = tl.minimum(tl.maximum((magnitude * to_decade - 1.0) * (count * (1 / 9)), 0.0), count - 1.0)
    return tl.where(magnitude > 1.0 - 0.225 / (64 * LEAST), 128 * LEAST, count.to(tl.int32) + within.to(tl.int32))


@triton.jit
def _scale_down(values: tl.tensor, scales: tl.tensor, is_block: tl.tensor, LEAST_SCALE: tl.constexpr) -> tl.tensor:
    """Stores each block's largest magnitude, and returns the magnitudes divided by it."""
    # A maximum passes over NaN, and codes cannot hold it. In the scale, infinity keeps it from being saved.
    magnitudes = tl.where(values == values, tl.abs(values), float("inf"))
    largest = tl.max(magnitudes, 1, keep_dims=True)
    tl.store(scales, largest, is_block)
    return magnitudes * (1.0 / tl.maximum(largest, LEAST_SCALE))


@triton.jit(do_not_specialize=["count", "seed"])
def step_8bit(
    master: tl.tensor,
    copy: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    mean_scales: tl.tensor,
    square: tl.tensor,
    square_scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    seed: tl.int64,
    gradient_factor: tl.tensor,
    mean_weight: tl.tensor,
    square_weight: tl.tensor,
    step_size: tl.tensor,
    square_correction: tl.tensor,
    eps: tl.tensor,
    shrinkage: tl.tensor,
    LEAST_SCALE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, across = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None], (width + BLOCK - 1) // BLOCK
    column, is_block = block % across * BLOCK + tl.arange(0, BLOCK)[None, :], block < count
    offsets, inside = (block // across).to(tl.int64) * width + column, is_block & (column < width)
    gradient = load(grad + offsets, inside) * gradient_factor
    signed_rank = tl.load(mean + offsets, inside, other=127).to(tl.int32) - 127
    first = _magnitude(tl.abs(signed_rank), 1) * load(mean_scales + block, is_block)
    first = tl.where(signed_rank < 0, -first, first)
    second = _magnitude(tl.load(square + offsets, inside, other=0).to(tl.int32) + 1, 2)
    second *= load(square_scales + block, is_block)
    first += (gradient - first) * mean_weight
    second += (gradient * gradient - second) * square_weight
    change = tl.div_rn(first * step_size, tl.sqrt_rn(second) * square_correction + eps)
    _move_weights(master, copy, offsets, inside, change, shrinkage, seed)
    tl.debug_barrier()  # Many threads read a scale, and one of them overwrites it.
    ratio = _scale_down(first, mean_scales + block, is_block, LEAST_SCALE)
    rank = tl.where(ratio > 2.75e-7, _nearest_rank(ratio, 1), 0)
    # The signed map has no -1.
    tl.store(mean + offsets, tl.where(first < 0, tl.maximum(127 - rank, 0), 127 + rank).to(tl.uint8), inside)
    rank = _nearest_rank(_scale_down(second, square_scales + block, is_block, LEAST_SCALE), 2)
    tl.store(square + offsets, (rank - 1).to(tl.uint8), inside)
