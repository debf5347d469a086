"""Tensors in a scratch file, for state that RAM cannot hold."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from mpipe.errors import UserError
from mpipe.hardware.meter import on_host
from mpipe.utils.sizes import MIB, format_bytes

PAGE_CACHE_BYTES = 32 * MIB
"""A file's pages are written out and dropped each time that so much has passed through them."""
_ALIGNMENT, _CONVERTED_BYTES = 64, 16 * MIB
# The rest is left for the system and for other programs.
_USABLE_SHARE_OF_DISK = 0.9
_aten = torch.ops.aten


def nearest_existing(folder: Path) -> Path:
    path = Path(os.path.realpath(folder))
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def usable_bytes(folder: Path) -> int:
    """Returns most of what is free on the disk that has this folder, or will have it."""
    return int(_USABLE_SHARE_OF_DISK * shutil.disk_usage(nearest_existing(folder)).free)


def is_in_ram(folder: Path) -> bool:
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


class ScratchFile:
    """A file without a name, so the system reclaims it however the process ends, and no other run can meet it.

    A failed read or write does not raise, since other ranks may be waiting for this one. From then on reads give
    zeros, and the owner must call `check` before it keeps any result.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.size, self._cached = folder, 0, 0
        self._error: OSError | None = None
        self._fault: BaseException | None = None
        if not hasattr(os, "posix_fallocate"):
            raise UserError("offload_dir needs Linux. Leave it out.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(buffering=0, prefix="mpipe-", dir=folder)  # noqa: SIM115
        except OSError as error:
            raise UserError(f"Cannot write to offload_dir {folder}: {error.strerror}. Choose another.") from None
        self._descriptor, self._thread = file.fileno(), ThreadPoolExecutor(1, "disk")
        weakref.finalize(self, file.close)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # What it read ahead would be dropped unused.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Reserves the space now, so that a disk which fills up later does not stop the run."""
        start, size = self.size, torch.Size(shape).numel() * dtype.itemsize
        self.size += size + -size % _ALIGNMENT
        try:
            if size:
                os.posix_fallocate(self._descriptor, start, self.size - start)
        except OSError as error:
            raise UserError(
                f"Cannot take more than {format_bytes(start)} in offload_dir {self.folder}: {error.strerror}. "
                "Make room, or choose another."
            ) from None
        with on_host():
            layout = torch.empty(self.size, dtype=torch.uint8, device="meta")[start : start + size]
            return DiskTensor(self, layout.view(dtype).view(shape))

    def in_background(self, work: Callable[[], None]) -> Future[None]:
        """Queues work for the file's own thread, which takes it in order."""
        return self._thread.submit(self._noting_faults, work)

    def _noting_faults(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as fault:
            self._fault = self._fault or fault  # Nothing may wait for a write.
            raise

    def release(self) -> None:
        """Gives the space back now. The file stays open, since its thread may still be using it."""
        self._error = self._error or OSError(0, "its space has been given back")
        with suppress(OSError):
            os.ftruncate(self._descriptor, 0)

    def check(self) -> None:
        """Waits for the queued work, and raises if a read or a write has ever failed."""
        self.in_background(lambda: None).result()
        if self._fault:
            raise self._fault
        if self._error:
            raise UserError(
                f"The disk of offload_dir {self.folder} has failed: {self._error.strerror}. The checkpoints are "
                "untouched. Put the disk right or choose another, and run the same command to carry on from the last."
            )

    def read(self, offset: int, values: Tensor) -> None:
        self._move(os.preadv, offset, values)
        if self._error:
            values.zero_()

    def write(self, offset: int, values: Tensor) -> None:
        self._move(os.pwritev, offset, values)

    def drop_pages(self) -> None:
        self._cached = 0
        try:
            os.fdatasync(self._descriptor)  # Only clean pages can be dropped.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            self._error = self._error or error

    def _move(self, call: Callable[[int, list[memoryview], int], int], offset: int, values: Tensor) -> None:
        left = values.detach().view(-1).view(torch.uint8).numpy().data
        try:
            while left and not self._error:
                if not (moved := call(self._descriptor, [left[: PAGE_CACHE_BYTES // 2]], offset)):
                    raise OSError(0, "the file has been cut short")
                left, offset, self._cached = left[moved:], offset + moved, self._cached + moved
                if self._cached >= PAGE_CACHE_BYTES:
                    self.drop_pages()
        except OSError as error:
            self._error = error


class DiskTensor(Tensor):
    """It can be viewed, and copied to and from. To compute with it, copy it."""

    file: ScratchFile
    layout_in_file: Tensor
    """A tensor without data, whose storage stands for the file."""

    @staticmethod
    def __new__(cls, file: ScratchFile, layout: Tensor) -> "DiskTensor":
        shape = {"strides": layout.stride(), "storage_offset": layout.storage_offset(), "dtype": layout.dtype}
        tensor: DiskTensor = Tensor._make_wrapper_subclass(cls, layout.shape, device="meta", **shape)  # type: ignore
        tensor.file, tensor.layout_in_file = file, layout
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DiskTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        first, kwargs = args[0], kwargs or {}
        if func.is_view:
            views = func(first.layout_in_file, *args[1:], **kwargs)
            return cls(first.file, views) if isinstance(views, Tensor) else [cls(first.file, each) for each in views]
        if func is _aten._to_copy.default:
            return first._read().to(kwargs["device"], kwargs.get("dtype"))
        if func is _aten.copy_.default and isinstance(first, DiskTensor):
            return first._write(args[1])
        if func is _aten.zero_.default:
            return first._write(torch.zeros((), dtype=first.dtype))
        if func is _aten.copy_.default:
            source = args[1]
            if first.is_cpu and first.is_contiguous() and (first.dtype, first.shape) == (source.dtype, source.shape):
                source.file.read(source._offset, first)
                return first
            return first.copy_(source._read())
        raise NotImplementedError(f"{func} cannot run on a tensor that is on the disk")

    @property
    def _offset(self) -> int:
        assert self.is_contiguous()
        return int(self.storage_offset()) * self.dtype.itemsize

    def _write(self, values: Tensor) -> "DiskTensor":
        """Takes a few rows at a time, since converting them makes a copy."""
        rows, offset = max(_CONVERTED_BYTES * len(self) // max(self.nbytes, 1), 1), self._offset
        for block in values.expand(self.shape).split(rows):
            self.file.write(offset, block.to("cpu", self.dtype).contiguous())
            offset += block.numel() * self.itemsize
        return self

    def _read(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype)
        self.file.read(self._offset, values)
        return values
