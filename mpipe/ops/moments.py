"""Adam's moments in 8 bits: the dynamic maps and block-wise absmax scales of https://arxiv.org/abs/2110.02861.

Blocks lie within the last dimension, so no split of the rows changes a value.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.meter import on_host

BLOCK = 256
LEAST_SCALE = 1e-30
"""Moments are divided by no less, so that the quotient is finite."""
_DECADES = 7
# Codes are looked up by the bits of an fp16 value. This factor lifts the whole map above fp16's subnormals.
_LOOKUP_FACTOR = 2.0**15


class Moment(NamedTuple):
    """An element is its code's value in the map, times its block's scale."""

    codes: Tensor
    scales: Tensor
    is_signed: bool


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // BLOCK))


def split_blocks(tensor: Tensor, width: int, elements: int) -> Sequence[Tensor]:
    """Splits values or their scales by rows of `width` values, or between blocks if one row is too long."""
    matrix = tensor.view(-1, tensor.shape[-1])
    if width <= elements:
        return matrix.split(elements // width)
    columns = max(elements // BLOCK, 1) * (BLOCK if matrix.shape[1] == width else 1)
    return [part for row in matrix.split(1) for part in row.split(columns, 1)]


def dynamic_map(is_signed: bool) -> Tensor:
    """Returns each code's value. Each decade up to 1 has twice as many as the one below, in equal steps."""
    magnitudes = []
    for decade in range(_DECADES):
        count = 2 ** (decade if is_signed else decade + 1)
        magnitudes += [10.0 ** (decade - _DECADES) * (1 + 9 * (step + 0.5) / count) for step in range(count)]
    negative = [-each for each in reversed(magnitudes)] if is_signed else []
    return torch.tensor([*negative, 0.0, *magnitudes, 1.0], dtype=torch.float32, device="cpu")


class _Tables(NamedTuple):
    values: Tensor
    codes: Tensor


@cache
def _tables(is_signed: bool, device: torch.device) -> _Tables:
    with on_host():
        values = dynamic_map(is_signed)
        ratios = torch.arange(2**16, device="cpu").to(torch.uint16).view(torch.float16).float() / _LOOKUP_FACTOR
        nearest = torch.bucketize(ratios, (values[:-1] + values[1:]) / 2)
        # The second moment never rounds to zero: the first outlasts it, and would then be divided by epsilon alone.
        codes = nearest if is_signed else nearest.clamp_(min=1)
        return _Tables(values.to(device), codes.to(torch.uint8).to(device))


class MomentCoder:
    """Decodes and encodes matrices of up to so many elements, and allocates nothing more as it does."""

    BYTES_PER_ELEMENT = 10

    def __init__(self, elements: int, device: torch.device) -> None:
        self._indices = torch.empty(elements, dtype=torch.int64, device=device)
        self._ratios = torch.empty(elements, dtype=torch.float16, device=device)

    def decode(self, moment: Moment, values: Tensor) -> None:
        self._look_up(_tables(moment.is_signed, values.device).values, moment.codes, values)
        for blocks, scales in _by_block(values, moment.scales):
            blocks.mul_(scales)

    def encode_(self, values: Tensor, moment: Moment) -> None:
        """Stores fp32 values, which it overwrites."""
        spare = self._indices.view(torch.float32)
        magnitudes = torch.abs(values, out=front(spare, values)) if moment.is_signed else values
        for blocks, scales in _by_block(magnitudes, moment.scales):
            torch.amax(blocks, 2, keepdim=True, out=scales)
        factors = torch.clamp(moment.scales, min=LEAST_SCALE, out=front(spare, moment.scales))
        for blocks, own in _by_block(values, factors.reciprocal_().mul_(_LOOKUP_FACTOR)):
            blocks.mul_(own)
        bits = front(self._ratios, values).copy_(values).view(torch.uint16)
        self._look_up(_tables(moment.is_signed, values.device).codes, bits, moment.codes)

    def _look_up(self, table: Tensor, keys: Tensor, found: Tensor) -> None:
        # On a CPU, `index_select` keeps to one thread, and `take` and a flat `gather` take twice as long as this.
        torch.gather(table.expand(len(keys), -1), 1, front(self._indices, keys).copy_(keys), out=found)


def front(buffer: Tensor, like: Tensor) -> Tensor:
    """Returns the start of a flat buffer, in another tensor's shape."""
    return buffer[: like.numel()].view(like.shape)


def _by_block(matrix: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the whole blocks and then each row's short last one, as [rows, blocks, elements], with their scales."""
    whole, rest = divmod(matrix.shape[1], BLOCK)
    if whole:
        yield matrix[:, : whole * BLOCK].unflatten(1, (whole, BLOCK)), scales[:, :whole, None]
    if rest:
        yield matrix[:, None, whole * BLOCK :], scales[:, whole:, None]
