"""Writes and reads safetensors files a block at a time. The library's own calls hold or map whole tensors."""

import json
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from mpipe.errors import UserError
from mpipe.utils.sizes import MIB

BLOCK_BYTES = 4 * MIB
_HEADER_LENGTH = struct.Struct("<Q")
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64, "BOOL": torch.bool},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F8_E8M0": torch.float8_e8m0fnu},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "F4": torch.float4_e2m1fn_x2,  # A header counts its values, of which torch has two in each element.
}
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def as_bytes(block: Tensor) -> memoryview:
    return block.view(torch.uint8).numpy().data


def write_file(path: Path, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Writes tensors from any tier, and yields each block with its key as it passes through the host."""
    keys = sorted(tensors, key=lambda key: -tensors[key].itemsize)  # Wide types go first, so that all are aligned.
    header = _header({key: tensors[key] for key in keys})
    try:
        with path.open("wb") as file:
            file.write(_HEADER_LENGTH.pack(len(header)) + header)
            for key in keys:
                for part in tensors[key].view(-1).split(BLOCK_BYTES // tensors[key].itemsize):
                    yield key, (block := part.cpu())
                    file.write(as_bytes(block))
            file.flush()
            os.fsync(file.fileno())
            _drop_pages(file.fileno(), 0, file.tell())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    entries, offset = {}, 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _TYPE_NAMES:
            raise UserError(f"Cannot save {key}: safetensors has no type for {tensor.dtype}. Give it another.")
        place = [offset, offset := offset + tensor.nbytes]
        name, shape = _TYPE_NAMES[tensor.dtype], list(tensor.shape)
        shape = [*shape[:-1], 2 * shape[-1]] if name == "F4" else shape
        entries[key] = {"dtype": name, "shape": shape, "data_offsets": place}
    header = json.dumps(entries, separators=(",", ":")).encode()
    return header + b" " * (-len(header) % 8)


class FileTensor(NamedTuple):
    """A tensor in a file, not yet read."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: torch.Size

    @staticmethod
    def find(path: Path, key: str) -> "FileTensor":
        with safe_open(path, "numpy") as checked:  # It refuses a header that does not describe the file exactly.
            type_name = checked.get_slice(key).get_dtype()
        if type_name not in _DTYPES:
            raise ValueError(f"{key} has the unknown type {type_name}")
        with path.open("rb") as file:
            (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
            entry = json.loads(file.read(length))[key]
            offset = file.tell() + entry["data_offsets"][0]
        shape = [*entry["shape"][:-1], entry["shape"][-1] // 2] if type_name == "F4" else entry["shape"]
        return FileTensor(path, offset, _DTYPES[type_name], torch.Size(shape))

    def blocks(self) -> Iterator[Tensor]:
        """Yields its elements in order. Each block is overwritten by the next."""
        count, size = self.shape.numel(), BLOCK_BYTES // self.dtype.itemsize
        buffer = torch.empty(min(count, size), dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, count, size):
                block = buffer[: count - start]
                if file.readinto(as_bytes(block)) != block.nbytes:
                    raise OSError("it has been cut short")
                _drop_pages(file.fileno(), self.offset, file.tell())
                yield block


def _drop_pages(descriptor: int, start: int, stop: int) -> None:
    """Keeps a large checkpoint from filling the page cache. Small tensors stay, since they are soon read again."""
    if stop - start >= BLOCK_BYTES and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)
