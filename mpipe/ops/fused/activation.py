"""Computes SwiGLU and both forms of GELU. `width` is that of the result."""

import triton
import triton.language as tl

from mpipe.ops.fused.tiles import load, program_tile, store, store_column_sums, tile, tiles_left


@triton.jit
def _activate(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the function and its derivative. Each function is x times a gate between 0 and 1."""
    if NAME == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif NAME == "gelu_accurate":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        gate = tl.sigmoid(x)
        slope = gate * (1 - gate)
    return x * gate, gate + x * slope


@triton.jit(do_not_specialize=["rows"])
def forward(
    x: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down, first = program_tile(width, COLUMNS)
    offsets, inside = tile(down, first, rows, width, ROWS, COLUMNS)
    if NAME == "swiglu":  # Pairs are loaded whole and then split, since a strided load is not vectorised.
        pairs, within = tile(down, 2 * first, rows, 2 * width, ROWS, 2 * COLUMNS)
        gate, up = tl.split(tl.reshape(load(x + pairs, within), (ROWS, COLUMNS, 2)))
        values = _activate(gate, NAME)[0] * up
    else:
        values = _activate(load(x + offsets, inside), NAME)[0]
    store(result + offsets, values, inside)


@triton.jit(do_not_specialize=["rows"])
def backward(
    grad: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Overwrites `x` with its gradient."""
    INPUTS: tl.constexpr = 2 if NAME == "swiglu" else 1
    down, first = program_tile(width, COLUMNS)
    total = tl.zeros((ROWS, INPUTS * COLUMNS), tl.float32)
    for step in range(tiles_left(down, rows, ROWS, STEPS)):
        offsets, inside = tile(down * STEPS + step, first, rows, width, ROWS, COLUMNS)
        inputs, within = tile(down * STEPS + step, INPUTS * first, rows, INPUTS * width, ROWS, INPUTS * COLUMNS)
        incoming, values = load(grad + offsets, inside), load(x + inputs, within)
        if NAME == "swiglu":
            gate, up = tl.split(tl.reshape(values, (ROWS, COLUMNS, 2)))
            activated, slope = _activate(gate, NAME)
            result = tl.reshape(tl.join(incoming * up * slope, incoming * activated), (ROWS, 2 * COLUMNS))
        else:
            result = incoming * _activate(values, NAME)[1]
        store(x + inputs, result, within)
        total += result
    if sums is not None:
        store_column_sums(sums, down, INPUTS * first, INPUTS * width, total)
