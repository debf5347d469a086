"""Computes cross entropy over rows of `stride` logits, of which those from `width` on are padding.

Loads are masked by `stride`, which is a round number, so that they are vectorised whatever the vocabulary.
"""

import triton
import triton.language as tl

from mpipe.ops.fused.tiles import load, program_tile, store


@triton.jit(do_not_specialize=["width"])
def statistics(
    logits: tl.tensor, targets: tl.tensor, result: tl.tensor, width: tl.tensor, stride: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Finds a row's largest logit and its sum of exponentials in one pass, as in online softmax."""
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    largest, total = tl.full((), -3.0e38, tl.float32), tl.zeros((), tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.where(column < width, load(logits + row * stride + column, column < stride), -float("inf"))
        larger = tl.maximum(largest, tl.max(values, 0))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger), 0)
        largest = larger
    target = tl.load(targets + row)
    tl.store(result + row, largest)
    tl.store(result + rows + row, total)
    tl.store(result + 2 * rows + row, load(logits + row * stride + target, (target >= 0) & (target < width)))


@triton.jit(do_not_specialize=["width"])
def gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    largest: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Overwrites the logits with their gradient, and the padding with zeros."""
    row, first = program_tile(stride, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    own = logits + row * stride + column
    values = tl.exp(load(own, column < stride) - tl.load(largest + row)) * tl.load(factors + row)
    values = tl.where(column == tl.load(targets + row), values - scale, values)
    store(own, tl.where(column < width, values, 0.0), column < stride)
