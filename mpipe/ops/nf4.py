"""Dequantises a frozen weight that is held in NF4, the 4-bit format of QLoRA and bitsandbytes.

A block is 64 consecutive elements of a whole [out, in] matrix. A weight may interleave several matrices, be their
transpose, or be one rank's rows of them, and each element still finds the scale that it has in the whole matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.kernels import Kernels
from mpipe.ops.launch import blocks, launch

BLOCK, NESTED_BLOCK = 64, 256
LEVELS, NESTED_LEVELS = 16, 256
OFFSET_AT = LEVELS + NESTED_LEVELS


class Scales(NamedTuple):
    absmax: Tensor
    """Each block's largest magnitude: in fp32, or with double quantisation as the index of a nested level."""
    constants: Tensor
    """In fp32: the 16 levels and then, with double quantisation, the 256 nested ones, the offset and the nested absmax.

    The levels travel with the weight, so that no pass copies a table to the device.
    """

    def decoded(self) -> Tensor:
        """Returns each block's scale in fp32."""
        if self.absmax.is_floating_point():
            return self.absmax
        nested = _each_repeated(self.constants[OFFSET_AT + 1 :], NESTED_BLOCK)[: len(self.absmax)]
        levels = self.constants[LEVELS:OFFSET_AT].index_select(0, self.absmax.int())
        return levels.mul_(nested).add_(self.constants[OFFSET_AT])


@dataclass(frozen=True)
class Layout:
    """Says where the matrices that are quantised apart lie in a whole weight."""

    height: int
    width: int
    is_double: bool
    """The scales are quantised too."""
    is_transposed: bool = False
    """The weight is one matrix, with a row for each input."""
    period: int = 1
    matrices: tuple[tuple[range, ...], ...] = ((range(1),),)
    """Each has these spans of every `period` rows. One with several, as GPT-2's `c_attn`, has one after another."""

    @property
    def code_width(self) -> int:
        """A byte holds two neighbours in a row, the first in its high half."""
        return blocks(self.width, 2)

    def shape_of(self, spans: tuple[range, ...]) -> tuple[int, int]:
        """Returns a matrix's numbers of outputs and inputs."""
        rows = self.height // self.period * sum(map(len, spans))
        return (self.width, rows) if self.is_transposed else (rows, self.width)

    @property
    def scale_sizes(self) -> tuple[list[int], list[int]]:
        """The length of each matrix's absmax, and of its constants."""
        counts = [blocks(outputs * inputs, BLOCK) for outputs, inputs in map(self.shape_of, self.matrices)]
        return counts, [OFFSET_AT + 1 + blocks(count, NESTED_BLOCK) if self.is_double else LEVELS for count in counts]


class _Span(NamedTuple):
    """Consecutive rows of one matrix, or of its transpose."""

    rows: range
    """Their place in every period of the weight."""
    first: int
    """The place of the first of them in the matrix."""
    scales: Scales


@dataclass(frozen=True)
class PackedWeight:
    """Some whole periods of a weight's rows, with the scales of all of it."""

    layout: Layout
    codes: Tensor
    scales: Scales
    """Those of each matrix in turn."""
    first_row: int
    dtype: torch.dtype

    def __len__(self) -> int:
        return len(self.codes)

    def dequantized(self, kernels: Kernels) -> Tensor:
        """Both forms round as bitsandbytes does, and so give the same bits."""
        result = self.codes.new_empty(len(self), self.layout.width, dtype=self.dtype)
        for span in self._spans():
            if "nf4" in kernels.fused:
                self._fused_(result, span)
            else:
                self._eager_(result, span, kernels.block_elements)
        return result

    def _spans(self) -> Iterator[_Span]:
        layout = self.layout
        by_matrix = (tensor.split(sizes) for tensor, sizes in zip(self.scales, layout.scale_sizes))
        for spans, absmax, constants in zip(layout.matrices, *by_matrix):
            starts = accumulate((layout.height // layout.period * len(rows) for rows in spans), initial=0)
            for rows, start in zip(spans, starts):
                yield _Span(rows, start + self.first_row // layout.period * len(rows), Scales(absmax, constants))

    def _within(self, tensor: Tensor, rows: range) -> Tensor:
        return tensor.unflatten(0, (-1, self.layout.period))[:, rows.start : rows.stop]

    def _eager_(self, result: Tensor, span: _Span, elements: int) -> None:
        width, levels, scales = self.layout.width, span.scales.constants[:LEVELS], span.scales.decoded()
        # Both values of a byte are looked up at once, as one integer.
        pairs = torch.stack(torch.broadcast_tensors(levels[:, None], levels), 2).flatten().view(torch.int64)
        periods = max(elements // (len(span.rows) * width), 1)
        chunks = zip(*(self._within(each, span.rows).split(periods) for each in (self.codes, result)))
        for index, (codes, target) in enumerate(chunks):
            first = span.first + index * periods * len(span.rows)
            values = pairs.index_select(0, codes.int().flatten()).view(torch.float32).view(-1, 2 * codes.shape[2])
            self._scale_(values := values[:, :width], scales, range(first, first + len(values)))
            target.copy_(values.unflatten(0, target.shape[:2]))
            del values

    def _scale_(self, values: Tensor, scales: Tensor, rows: range) -> None:
        """Multiplies these rows by their scales, in the cheapest way that the matrix's shape allows."""
        height, width = self.layout.height, self.layout.width
        if not self.layout.is_transposed:
            first, skipped = divmod(rows.start * width, BLOCK)
            own = scales[first : blocks(rows.stop * width, BLOCK)]
            if width % BLOCK == 0:
                values.view(-1, BLOCK).mul_(own[:, None])
            else:
                values.mul_(_each_repeated(own, BLOCK)[skipped : skipped + values.numel()].view(-1, width))
        elif height % BLOCK == 0:
            first, skipped = divmod(rows.start, BLOCK)
            own = scales.view(width, -1)[:, first : blocks(rows.stop, BLOCK)].T.contiguous()
            values.mul_(_each_repeated(own, BLOCK)[skipped : skipped + len(rows)])
        else:
            down = torch.arange(rows.start, rows.stop, device=scales.device)
            places = down[:, None] + torch.arange(0, width * height, height, device=scales.device)
            values.mul_(scales.index_select(0, places.floor_divide_(BLOCK).flatten()).view(-1, width))

    def _fused_(self, result: Tensor, span: _Span) -> None:
        layout, rows = self.layout, len(self) // self.layout.period * len(span.rows)
        others = (range(span.rows.start), range(span.rows.stop, layout.period))
        launch(
            "nf4.dequantize",
            blocks(rows, BLOCK) * blocks(layout.width, BLOCK),
            (),
            [self._within(tensor, each) for tensor in (self.codes, result) for each in others],
            **{"codes": self.codes, "absmax": span.scales.absmax, "constants": span.scales.constants, "result": result},
            **{"rows": rows, "first_row": span.first, "span_start": span.rows.start, "span_rows": len(span.rows)},
            **{"period": layout.period, "height": layout.height, "blocks": len(span.scales.absmax)},
            **{"width": layout.width, "code_width": layout.code_width, "TRANSPOSED": layout.is_transposed},
            enable_fp_fusion=False,  # A fused multiply-add would skip a rounding of the scale.
        )


def _each_repeated(values: Tensor, times: int) -> Tensor:
    return values[:, None].expand(-1, times, *values.shape[1:]).flatten(0, 1)
