"""Writes the rows that a rank owns, and reads any rows back."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mpipe.checkpoint.manifest import DamagedError, Manifest, Slice, read_manifest
from mpipe.errors import UserError
from mpipe.hardware.meter import on_host
from mpipe.model import TensorSpec, WeightSource
from mpipe.ops.gradients import is_finite
from mpipe.optim.rule import rule_for
from mpipe.planner.ownership import Piece
from mpipe.utils.files import sync

Written = tuple[str, str, Slice]
"""A parameter's name, which of its tensors this is, and the slice."""
Owned = Mapping[Piece, Mapping[str, Tensor]]
"""A rank's weights and optimizer state."""


def write_slices(folder: Path, owned: Owned, writer: int, on_file: Callable[[str], None]) -> list[Written]:
    """Writes a file for each unit, so the host never holds a copy of more than one."""
    by_unit = defaultdict(list)
    for piece in owned:
        by_unit[re.split(r"\.(?!\d+\.)|(?<=\d)\.", piece.spec.name)[0]].append(piece)
    written = []
    with on_host():
        for unit, pieces in by_unit.items():
            path, tensors = folder / f"{unit}-{writer}.safetensors", {}
            on_file(f"writing {path.name}")
            for piece in pieces:
                name, start, stop = piece.spec.name, piece.rows.start, piece.rows.stop
                for part, tensor in owned[piece].items():
                    key = f"{name}/{part}/{start}"
                    tensors[key] = tensor.cpu()
                    if piece.spec.trained and not is_finite(tensors[key]):
                        raise UserError(
                            f"The {part} of {name} is no longer finite, so it is not saved. "
                            "Earlier checkpoints are untouched. Lower lr, or set clip_norm or warmup_updates."
                        )
                    crc32 = _checksum(tensors[key])
                    written.append((name, part, Slice(start=start, stop=stop, file=path.name, key=key, crc32=crc32)))
            try:
                save_file(tensors, path)
            except SafetensorError as error:
                raise OSError(f"{path}: {error}") from None
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
            sync(path)
    return written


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
        stored = self.manifest.tensors.get(spec.name)
        if stored is None or stored.shape != spec.shape:
            raise DamagedError(self.folder, f"it has no {spec.name} of shape {list(spec.shape)}")
        found, reached = [], rows.start
        for entry in sorted(stored.slices.get(part, []), key=lambda entry: entry.start):
            if entry.start <= reached < min(entry.stop, rows.stop):
                shapes = rule_for(self.manifest.optimizer).state_shapes(spec, entry.stop - entry.start)
                tensor = self._load(
                    entry, shapes.get(part, (entry.stop - entry.start, *spec.shape[1:])), bool(spec.buffer_type)
                )
                # State without a row for each of its parameter's, such as a column's statistics, is only read whole.
                is_whole = range(entry.start, entry.stop) == rows
                found.append(tensor if is_whole else tensor[reached - entry.start : rows.stop - entry.start])
                reached = entry.stop
        if reached < rows.stop:
            raise DamagedError(self.folder, f"the {part} of {spec.name} lacks row {reached}")
        return found[0] if len(found) == 1 else torch.cat(found)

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
                    self.read(spec, range(spec.shape[0]), part)

    def load_optimizer_state(self, owned: Owned) -> None:
        with on_host():
            for piece, parts in owned.items():
                for part, tensor in parts.items():
                    if part != "weight":
                        tensor.copy_(self.read(piece.spec, piece.rows, part))

    def _load(self, entry: Slice, shape: tuple[int, ...], is_buffer: bool) -> Tensor:
        try:
            with safe_open(self.folder / entry.file, "pt") as file:
                tensor: Tensor = file.get_tensor(entry.key)
        except (OSError, SafetensorError) as error:
            raise DamagedError(self.folder, f"{entry.file}: {error}") from None
        if tensor.shape != shape or not (is_buffer or tensor.is_floating_point()) or _checksum(tensor) != entry.crc32:
            raise DamagedError(self.folder, f"{entry.key} in {entry.file} does not match its checksum")
        return tensor


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data)
