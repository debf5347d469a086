"""Reads arrays that stay on the disk. A memory map would count every page it had touched as resident."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpipe.errors import UserError

CHUNK = 2**17
"""A pass over a file holds this many numbers at a time."""


@dataclass(frozen=True)
class FileArray:
    path: Path
    dtype: str
    length: int
    offset: int = 0
    """This many bytes come before the first number."""
    stamp: tuple[int, int] = field(init=False, compare=False)
    """This is the file's size and the time of its last change, which every read checks."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamp", _stamp(self.path.stat()))

    @staticmethod
    def whole(path: Path, dtype: str, offset: int = 0) -> "FileArray":
        length, ragged = divmod(path.stat().st_size - offset, np.dtype(dtype).itemsize)
        if ragged:
            raise UserError(f"{path} is not a whole number of {np.dtype(dtype).name} values. Is it truncated?")
        return FileArray(path.resolve(), dtype, length, offset)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, stop: int) -> np.ndarray:
        numbers = np.empty(min(stop, self.length) - start, self.dtype)
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(self.offset + start * numbers.itemsize)
                count, stamp = file.readinto(numbers.data), _stamp(os.fstat(file.fileno()))
        except OSError as error:
            raise UserError(f"{self.path} can no longer be read: {error.strerror}. Put it back as it was.") from None
        if count != numbers.nbytes or stamp != self.stamp:
            how = "became shorter" if stamp[0] < self.stamp[0] else "was changed"
            raise UserError(f"{self.path} {how} while it was in use. Put it back as it was.")
        return numbers

    def chunks(self) -> Iterator[np.ndarray]:
        return (self.read(start, start + CHUNK) for start in range(0, self.length, CHUNK))


def _stamp(state: os.stat_result) -> tuple[int, int]:
    return state.st_size, state.st_mtime_ns
