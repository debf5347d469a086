"""Quantises a weight to NF4 on the CPU as bitsandbytes does, or lays out the matrices that it has quantised."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpipe.ops.nf4 import BLOCK, NESTED_BLOCK, Layout, Scales

# The quantiles of a normal distribution, from appendix E of the QLoRA paper.
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_CHUNK_ELEMENTS = 2**18
# torch sums up to so many elements on one thread, so the sum does not depend on how many a worker has.
_SERIAL_SUM = 2**15
_NESTED_GRID = 2**16 - 1


class Packed(NamedTuple):
    """The three tensors of a whole weight."""

    codes: Tensor
    absmax: Tensor
    constants: Tensor


class QuantizedMatrix(NamedTuple):
    codes: Tensor
    """Two to a byte, over the flat [out, in] matrix."""
    scales: Scales


def quantize(weight: Tensor, layout: Layout) -> Packed:
    """Works on a few rows at a time, so it takes little more memory than its result."""
    codes, scales = _no_codes(layout), []
    for spans in layout.matrices:
        absmax = []
        for place in _chunks(layout, spans):
            values = weight[:, place].T if isinstance(place, slice) else weight[place]
            scaled, largest = _normalized(values.reshape(-1).float(), BLOCK)
            _put_(codes, place, _nearest_levels(scaled).view(values.shape))
            absmax.append(largest)
        scales.append(_quantized_again(torch.cat(absmax)) if layout.is_double else Scales(torch.cat(absmax), _levels()))
    return Packed(codes, *joined_scales(scales))


def laid_out_codes(matrices: Sequence[QuantizedMatrix], layout: Layout) -> Tensor:
    """Moves the codes to their places in the weight, and changes none."""
    codes = _no_codes(layout)
    for spans, matrix in zip(layout.matrices, matrices, strict=True):
        (outputs, inputs), done = layout.shape_of(spans), 0
        for place in _chunks(layout, spans):
            count = (min(place.stop, outputs) - place.start if isinstance(place, slice) else len(place)) * inputs
            pairs = matrix.codes[done // 2 : (done + count + 1) // 2]
            _put_(codes, place, torch.stack([pairs >> 4, pairs & 15], 1).flatten()[:count].view(-1, inputs))
            done += count
    return codes


def joined_scales(scales: Iterable[Scales]) -> Scales:
    return Scales(*map(torch.cat, zip(*scales)))


def scales_from(absmax: Tensor, nested: tuple[Tensor, float, Tensor] | None) -> Scales:
    """Takes with double quantisation the nested levels, the offset and the nested absmax."""
    if nested is None:
        return Scales(absmax.float(), _levels())
    levels, offset, nested_absmax = nested
    return Scales(absmax, torch.cat([_levels(), levels.float(), torch.tensor([offset]), nested_absmax.float()]))


def _no_codes(layout: Layout) -> Tensor:
    return torch.empty(layout.height, layout.code_width, dtype=torch.uint8)


def _chunks(layout: Layout, spans: tuple[range, ...]) -> Iterator[Tensor | slice]:
    """Yields a matrix's outputs in runs of whole blocks: as the weight's rows, or as its columns if transposed."""
    outputs, inputs = layout.shape_of(spans)
    step = BLOCK * max(_CHUNK_ELEMENTS // (BLOCK * inputs), 1)
    if layout.is_transposed:
        yield from (slice(start, start + step) for start in range(0, outputs, step))
    else:
        by_period = torch.arange(layout.height).view(-1, layout.period)
        yield from torch.cat([by_period[:, rows.start : rows.stop].flatten() for rows in spans]).split(step)


def _put_(codes: Tensor, place: Tensor | slice, indices: Tensor) -> None:
    """Stores the level of each element in some rows of an [out, in] matrix."""
    indices = indices.T if isinstance(place, slice) else indices
    indices = F.pad(indices, (0, indices.shape[1] % 2))
    pairs = indices[:, ::2] << 4 | indices[:, 1::2]
    if isinstance(place, slice):
        codes[:, place.start // 2 : place.stop // 2] = pairs
    else:
        codes[place] = pairs


def _normalized(values: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Returns the values over their block's largest magnitude, and those magnitudes."""
    by_block = F.pad(values, (0, -len(values) % block)).view(-1, block)
    absmax = by_block.abs().amax(1)
    return by_block.mul_(1 / absmax.clamp(min=1e-38)[:, None]).flatten()[: len(values)], absmax


def _nearest_levels(values: Tensor) -> Tensor:
    """Counts the midpoints below each value. For so few, that is several times as fast as a binary search."""
    counts, is_above = torch.zeros_like(values), torch.empty_like(values)
    for midpoint in _midpoints(_levels()).tolist():
        counts.add_(torch.gt(values, midpoint, out=is_above))
    return counts.to(torch.uint8)


def _midpoints(levels: Tensor) -> Tensor:
    return (levels[:-1] + levels[1:]) / 2


def _quantized_again(absmax: Tensor) -> Scales:
    offset = torch.tensor(sum(part.sum().item() for part in absmax.split(_SERIAL_SUM)) / len(absmax))
    scaled, nested_absmax = _normalized(absmax - offset, NESTED_BLOCK)
    # On a CPU bitsandbytes first rounds to a grid, which moves one scale in 700 to the level beside its nearest.
    on_grid = -1 + 2 * ((scaled.clamp_(-1, 1) + 1) * 0.5 * _NESTED_GRID + 0.5).floor_() / _NESTED_GRID
    indices = torch.bucketize(on_grid, _midpoints(_nested_levels()), out_int32=True).to(torch.uint8)
    return scales_from(indices, (_nested_levels(), offset.item(), nested_absmax))


def _levels() -> Tensor:
    return torch.tensor(NF4_LEVELS)


def _nested_levels() -> Tensor:
    return torch.tensor(_dynamic_levels())


@cache
def _dynamic_levels() -> list[float]:
    """Returns the dynamic 8-bit type of Dettmers (2015): seven decades, each with twice the levels of the one below."""
    decades = [_midpoints(torch.linspace(0.1, 1, 2**decade + 1)) * 10 ** (decade - 6) for decade in range(7)]
    magnitudes = torch.cat(decades).tolist()
    return [*(-each for each in reversed(magnitudes)), 0.0, *magnitudes, 1.0]
