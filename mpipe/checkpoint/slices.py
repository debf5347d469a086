"""Writes the rows that a rank owns, and reads any rows back. Neither holds more than a few blocks of a tensor."""

import re
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from mpipe.checkpoint.manifest import DamagedError, Manifest, Slice, read_manifest
from mpipe.checkpoint.tensor_file import FileTensor, as_bytes, write_file
from mpipe.errors import UserError
from mpipe.hardware.meter import on_host
from mpipe.model import TensorSpec, WeightSource
from mpipe.ops.gradients import is_finite
from mpipe.optim.rule import rule_for
from mpipe.optim.widths import convert_moments
from mpipe.planner.ownership import Piece
from mpipe.utils.sizes import MIB

SLICE_BYTES = 32 * MIB
"""A slice is checksummed as a whole, so this is the most that is read in vain for some of its rows."""
FILE_BYTES = 256 * MIB
"""A file stays in the page cache until it has been synced."""

Written = tuple[str, str, Slice]
"""A parameter's name, which of its tensors this is, and the slice."""
Owned = Mapping[Piece, Mapping[str, Tensor]]
"""A rank's weights and optimizer state."""


class _Unwritten(NamedTuple):
    spec: TensorSpec
    part: str
    rows: range
    values: Tensor


def write_slices(folder: Path, owned: Owned, writer: int, on_file: Callable[[str], None]) -> list[Written]:
    """Writes a file for each unit, or several for a large one."""
    by_unit: dict[str, list[_Unwritten]] = defaultdict(list)
    written: list[Written] = []
    with on_host():
        for piece, parts in owned.items():
            unit = re.split(r"\.(?!\d+\.)|(?<=\d)\.", piece.spec.name)[0]
            by_unit[unit] += (each for part, tensor in parts.items() for each in _cut(piece, part, tensor))
        for unit, slices in by_unit.items():
            for number, some in enumerate(_by_file(slices)):
                path = folder / f"{unit}-{writer}{f'-{number}' if number else ''}.safetensors"
                on_file(f"writing {path.name}")
                written += _write(path, some)
    return written


def _cut(piece: Piece, part: str, tensor: Tensor) -> Iterator[_Unwritten]:
    # Adafactor's statistics of the columns have a row for each matrix instead, and stay whole.
    has_rows = len(tensor) == len(piece.rows) > len(piece.spec.matrices)
    if tensor.nbytes <= SLICE_BYTES or not has_rows:
        yield _Unwritten(piece.spec, part, piece.rows, tensor)
        return
    count = max(SLICE_BYTES * len(tensor) // tensor.nbytes, 1)
    for start in range(0, len(tensor), count):
        yield _Unwritten(piece.spec, part, piece.rows[start : start + count], tensor[start : start + count])


def _by_file(slices: Sequence[_Unwritten]) -> Iterator[list[_Unwritten]]:
    some, size = list[_Unwritten](), 0
    for each in slices:
        if some and size + each.values.nbytes > FILE_BYTES:
            yield some
            some, size = [], 0
        some.append(each)
        size += each.values.nbytes
    yield some


def _write(path: Path, slices: Sequence[_Unwritten]) -> Iterator[Written]:
    by_key = {f"{each.spec.name}/{each.part}/{each.rows.start}": each for each in slices}
    checksums = dict.fromkeys(by_key, 0)
    for key, block in write_file(path, {key: each.values for key, each in by_key.items()}):
        if (own := by_key[key]).spec.trained and not is_finite(block):
            raise UserError(
                f"The {own.part} of {own.spec.name} is no longer finite, so it is not saved. "
                "Earlier checkpoints are untouched. Lower lr, or set clip_norm or warmup_updates."
            )
        checksums[key] = zlib.crc32(as_bytes(block), checksums[key])
    for key, (spec, part, rows, _) in by_key.items():
        yield spec.name, part, Slice(start=rows.start, stop=rows.stop, file=path.name, key=key, crc32=checksums[key])


class _Wanted(NamedTuple):
    entry: Slice
    tensor: FileTensor
    elements: range


@dataclass(frozen=True)
class StoredCheckpoint:
    folder: Path
    manifest: Manifest
    base: WeightSource | None = None
    """The checked weights of the model that the manifest refers to, once that has been found."""

    @staticmethod
    def open(folder: Path) -> "StoredCheckpoint":
        return StoredCheckpoint(folder, read_manifest(folder))

    def read(self, spec: TensorSpec, rows: range, part: str = "weight") -> Tensor:
        if self.base and self.manifest.refers_to(spec):
            return self.base.read(spec, rows)
        with on_host():
            wanted = self._find(spec, rows, part)
            dtype = reduce(torch.promote_types, {each.tensor.dtype for each in wanted} or {torch.float32})
            values = torch.empty(self._shape(spec, len(rows), part), dtype=dtype, device="cpu")
            _fill(values, self._blocks(wanted))
        return values

    def verify(self, reader: int, readers: int) -> None:
        """Reads this reader's part of the files, which together is all of them."""
        manifest = self.manifest
        files = {manifest.tokenizer: manifest.tokenizer_crc32, **manifest.other_files} if manifest.tokenizer else {}
        for name, crc32 in files.items() if reader == 0 else ():
            if not (path := self.folder / name).is_file() or crc32 not in (None, zlib.crc32(path.read_bytes())):
                raise DamagedError(self.folder, f"{name} is missing, or does not match its checksum")
        with on_host():
            for spec in manifest.held[reader::readers]:
                for part in ("weight", *rule_for(manifest.optimizer).state_shapes(spec, spec.shape[0])):
                    deque(self.blocks(spec, range(spec.shape[0]), part), maxlen=0)

    def load_optimizer_state(self, owned: Owned) -> None:
        """Fills the state, and converts moments that were saved with another `optimizer_bits`."""
        rule = rule_for(self.manifest.optimizer)
        with on_host():
            for piece, parts in owned.items():
                stored = partial(self.blocks, piece.spec, piece.rows)
                state = {part: tensor for part, tensor in parts.items() if part != "weight"}
                if state and state.keys() != rule.state_shapes(piece.spec, len(piece.rows)).keys():
                    convert_moments(stored, state)
                else:
                    for part, tensor in state.items():
                        _fill(tensor, stored(part))

    def blocks(self, spec: TensorSpec, rows: range, part: str = "weight") -> Iterator[Tensor]:
        """Yields the rows' elements in order. Each block is overwritten by the next, and is sound only if all come."""
        return self._blocks(self._find(spec, rows, part))

    def _find(self, spec: TensorSpec, rows: range, part: str) -> list[_Wanted]:
        stored = self.manifest.tensors.get(spec.name)
        if stored is None or stored.shape != spec.shape:
            raise DamagedError(self.folder, f"it has no {spec.name} of shape {list(spec.shape)}")
        found, reached = [], rows.start
        for entry in sorted(stored.slices.get(part, []), key=lambda entry: entry.start):
            if entry.start <= reached < (stop := min(entry.stop, rows.stop)):
                tensor = self._locate(spec, part, entry)
                # State without a row for each of its parameter's, such as a column's statistics, is only read whole.
                size, height = tensor.shape.numel(), entry.stop - entry.start
                elements = range(*((row - entry.start) * size // height for row in (reached, stop)))
                found.append(_Wanted(entry, tensor, elements))
                reached = stop
        if reached < rows.stop:
            raise DamagedError(self.folder, f"the {part} of {spec.name} lacks row {reached}")
        return found

    def _locate(self, spec: TensorSpec, part: str, entry: Slice) -> FileTensor:
        with self._reading(entry):
            tensor = FileTensor.find(self.folder / entry.file, entry.key)
        if part == "weight":
            has_its_type = bool(spec.buffer_type) or tensor.dtype.is_floating_point
        else:
            has_its_type = tensor.dtype == rule_for(self.manifest.optimizer).state_format(spec, part).dtype
        if not has_its_type or tensor.shape != self._shape(spec, entry.stop - entry.start, part):
            raise self._mismatch(entry)
        return tensor

    def _shape(self, spec: TensorSpec, rows: int, part: str) -> tuple[int, ...]:
        return rule_for(self.manifest.optimizer).state_shapes(spec, rows).get(part, (rows, *spec.shape[1:]))

    def _blocks(self, wanted: Sequence[_Wanted]) -> Iterator[Tensor]:
        for entry, tensor, elements in wanted:
            crc32 = start = 0
            with self._reading(entry):
                for block in tensor.blocks():
                    crc32 = zlib.crc32(as_bytes(block), crc32)
                    if len(inside := block[max(elements.start - start, 0) : max(elements.stop - start, 0)]):
                        yield inside
                    start += len(block)
            if crc32 != entry.crc32:
                raise self._mismatch(entry)

    @contextmanager
    def _reading(self, entry: Slice) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise DamagedError(self.folder, f"{entry.file}: {error}") from None

    def _mismatch(self, entry: Slice) -> DamagedError:
        return DamagedError(self.folder, f"{entry.key} in {entry.file} does not match its checksum")


def _fill(tensor: Tensor, blocks: Iterator[Tensor]) -> None:
    flat, start = tensor.view(-1), 0
    for block in blocks:
        flat[start : start + len(block)].copy_(block)
        start += len(block)
    assert start == len(flat)
