"""Reads just the rows that are asked for from named tensors in files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mpipe.errors import UserError
from mpipe.hardware.kernels import Kernels
from mpipe.interop.pickles import load_mapped
from mpipe.ops.nf4 import Layout, PackedWeight
from mpipe.ops.quantize import QuantizedMatrix, laid_out_codes, scales_from

_ROWS_COMPARED = 1024


class Entry(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    nf4: "Nf4Entries | None" = None
    """With these, the key holds a matrix's codes, and reading it gives the dequantised values of this shape."""

    def inputs_first(self) -> "Entry":
        """Returns a quantised matrix as GPT-2's layers hold it, [in, out]. Any other is stored that way already."""
        return self._replace(shape=self.shape[::-1], nf4=self.nf4._replace(is_transposed=True)) if self.nf4 else self


class Nf4Entries(NamedTuple):
    absmax: Entry
    nested: tuple[Entry, float, Entry] | None
    """With double quantisation: the levels, the offset and the absmax."""
    is_transposed: bool = False


@dataclass
class Store:
    """Indexes the tensors of some files. It can be sent to another process, which then maps the files itself."""

    entries: dict[str, Entry]
    _mapped: dict[Path, Mapping[str, Tensor]] = field(default_factory=dict)

    @staticmethod
    def open(paths: Iterable[Path]) -> "Store":
        store = Store({})
        for path in paths:
            store.entries |= {key: Entry(path, key, shape) for key, shape in store._shapes(path).items()}
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.entries,)

    def read(self, name: str, axis: int, span: range) -> Tensor:
        path, key, _, nf4 = self.entries[name]
        index = (*[slice(None)] * axis, slice(span.start, span.stop))
        if nf4:
            return self._dequantized(name, span) if axis == 0 else self.whole(name)[index]
        if path.suffix != ".safetensors":
            return self._unpickled(path)[key][index]
        with safe_open(path, "pt") as file:
            return file.get_slice(key)[index]

    def whole(self, name: str) -> Tensor:
        entry = self.entries[name]
        return self._dequantized(name, range(entry.shape[0])) if entry.nf4 else self._stored(entry)

    def _dequantized(self, name: str, rows: range) -> Tensor:
        entry = self.entries[name]
        assert entry.nf4
        layout = Layout(entry.shape[0], entry.shape[1], entry.nf4.nested is not None, entry.nf4.is_transposed)
        codes = laid_out_codes([matrix := self.quantized(name)], layout)[rows.start : rows.stop]
        return PackedWeight(layout, codes, matrix.scales, rows.start, torch.float32).dequantized(Kernels())

    def quantized(self, name: str) -> QuantizedMatrix:
        """Returns a matrix that is stored in NF4, as it is."""
        entry = self.entries[name]
        assert entry.nf4
        absmax, nested, _ = entry.nf4
        second = (self._stored(nested[0]), nested[1], self._stored(nested[2])) if nested else None
        return QuantizedMatrix(
            self._stored(entry).flatten().view(torch.uint8), scales_from(self._stored(absmax), second)
        )

    def _stored(self, entry: Entry) -> Tensor:
        if entry.path.suffix != ".safetensors":
            return self._unpickled(entry.path)[entry.key]
        with safe_open(entry.path, "pt") as file:
            return file.get_tensor(entry.key)

    def differ(self, one: str, other: str) -> bool:
        """Compares two tensors a few rows at a time."""
        if (shape := self.entries[one].shape) != self.entries[other].shape or not shape:
            return True
        if self.entries[one].nf4 or self.entries[other].nf4:
            return not self.whole(one).float().equal(self.whole(other).float())
        spans = (range(start, min(start + _ROWS_COMPARED, shape[0])) for start in range(0, shape[0], _ROWS_COMPARED))
        return not all(self.read(one, 0, span).float().equal(self.read(other, 0, span).float()) for span in spans)

    def _shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        if path.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in self._unpickled(path).items()}
        try:
            with safe_open(path, "pt") as file:
                return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Fetch it again.") from None

    def _unpickled(self, path: Path) -> Mapping[str, Tensor]:
        if path not in self._mapped:
            document = load_mapped(path)
            state = document["model"] if isinstance(document.get("model"), dict) else document
            self._mapped[path] = {str(key): value.detach() for key, value in state.items() if isinstance(value, Tensor)}
        return self._mapped[path]
