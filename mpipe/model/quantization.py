"""NF4 for frozen matrices: the buffers that take a matrix's place, and the weight source that converts between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mpipe.hardware.kernels import Kernels
from mpipe.model.model import WeightSource
from mpipe.model.spec import Packing, TensorSpec, UnitSpec
from mpipe.ops.nf4 import PackedWeight, Scales
from mpipe.ops.quantize import Packed, QuantizedMatrix, joined_scales, laid_out_codes, quantize

Packings = Mapping[str, Packing]
"""By the names of the tensors that they stand for."""


@dataclass(frozen=True)
class Nf4:
    """Says that a model holds its blocks' frozen matrices in NF4. Checkpoints store these fields."""

    double_quantization: bool = True
    skipped: tuple[str, ...] = ()
    """The tensors that the published model leaves unquantised."""
    trained: tuple[str, ...] = ()
    """The tensors that an earlier run has trained, and so stored unquantised."""

    def covered(self, packings: Packings) -> Packings:
        left_out = {*self.skipped, *self.trained}
        return {name: packing for name, packing in packings.items() if name not in left_out}

    def after_training(self, packings: Packings, tensors: Mapping[str, TensorSpec]) -> "Nf4":
        """Returns the format in which a run with these tensors stores its weights."""
        return replace(self, trained=(*self.trained, *(name for name in packings if name in tensors)))


def packed_tensors(packing: Packing) -> tuple[TensorSpec, ...]:
    """Returns the buffers in the order of `Packed`. Any share of the codes is a run of rows, and the rest is whole."""
    (dense, layout), (absmax, constants) = packing, packing.layout.scale_sizes

    def buffer(part: str, shape: tuple[int, ...], buffer_type: str, rows_each: int = 0) -> TensorSpec:
        name, role = f"{dense.name}_{part}", f"{dense.role}_{part}"
        return TensorSpec(name, role, shape, rows_each, trained=False, buffer_type=buffer_type, packing=packing)

    return (
        buffer("codes", (layout.height, layout.code_width), "uint8", dense.rows_each),
        buffer("absmax", (sum(absmax),), "uint8" if layout.is_double else "float32"),
        buffer("constants", (sum(constants),), "float32"),
    )


def read_packed(matrices: Sequence[QuantizedMatrix], spec: TensorSpec, rows: range) -> Tensor:
    """Returns rows of one of a weight's buffers, given its matrices as bitsandbytes has quantised them."""
    assert spec.packing
    index, scales = packed_tensors(spec.packing).index(spec), joined_scales(each.scales for each in matrices)
    whole = scales[index - 1] if index else laid_out_codes(matrices, spec.packing.layout)
    return whole[rows.start : rows.stop]


def with_packed_matrices(unit: UnitSpec, packings: Packings, packable: Packings) -> UnitSpec:
    """Replaces the unit's frozen matrices. If that leaves out some that are packable, its costs are its own."""
    tensors, left_out = list[TensorSpec](), []
    for index, spec in enumerate(unit.tensors):
        is_packed = spec.name in packings and not spec.trained
        tensors += packed_tensors(packings[spec.name]) if is_packed else [spec]
        left_out += [f"_unpacked_{index}"] if spec.name in packable and not (is_packed or spec.trained) else []
    return replace(unit, tensors=tuple(tensors), cost_key=unit.cost_key + "".join(left_out))


def packed_weight(packing: Packing, buffers: list[Tensor], first_row: int, dtype: torch.dtype) -> PackedWeight:
    codes, absmax, constants = buffers
    return PackedWeight(packing.layout, codes, Scales(absmax, constants), first_row, dtype)


@dataclass(frozen=True)
class EitherFormat:
    """Reads any matrix in NF4 or in full, whichever way the source holds it."""

    source: WeightSource
    stored: Packings = field(default_factory=dict)
    """The matrices that the source holds in NF4."""
    _unread: dict[Packing, Packed] = field(default_factory=dict)
    """The matrix that was quantised last, until the last of its buffers has been read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return EitherFormat, (self.source, self.stored)

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if spec.packing and self.stored.get(spec.packing.dense.name) != spec.packing:
            return self._quantized(spec, spec.packing, rows)
        if spec.name in self.stored:
            return self._dequantized(self.stored[spec.name], rows)
        return self.source.read(spec, rows)

    def _quantized(self, spec: TensorSpec, packing: Packing, rows: range) -> Tensor:
        """Quantises the whole matrix for any share of it, since its scales depend on all of it."""
        if packing not in self._unread:
            self._unread.clear()
            self._unread[packing] = quantize(self.read(packing.dense, range(packing.layout.height)), packing.layout)
        packed, index = self._unread[packing], packed_tensors(packing).index(spec)
        if index == len(packed) - 1:
            self._unread.clear()
        return packed[index][rows.start : rows.stop]

    def _dequantized(self, packing: Packing, rows: range) -> Tensor:
        (codes, *scales), period = packed_tensors(packing), packing.layout.period
        whole = range(rows.start - rows.start % period, rows.stop + -rows.stop % period)
        buffers = [self.source.read(codes, whole), *(self.source.read(each, range(each.shape[0])) for each in scales)]
        values = packed_weight(packing, buffers, whole.start, torch.float32).dequantized(Kernels())
        return values[rows.start - whole.start : rows.stop - whole.start]
