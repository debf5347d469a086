"""Makes one pass of Adam over one tensor."""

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
    values = load(master + offsets, inside) * shrinkage - change
    if master.dtype.element_ty != tl.float32:
        # Seven rounds of Philox are the fewest that pass its authors' statistical tests.
        values = _round_stochastically(values, tl.randint(seed, offsets, 7), master.dtype.element_ty)
    store(mean + offsets, first, inside)
    store(square + offsets, second, inside)
    store(master + offsets, values, inside)
    if copy is not None:
        store(copy + offsets, values, inside)
