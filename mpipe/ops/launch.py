"""Launches Triton kernels by name, so that Triton is imported only when one really runs."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.meter import on_host

TILE = {"ROWS": 8, "COLUMNS": 256}
"""Element-wise kernels use one tile for every shape, so a new shape compiles nothing."""
SUMMED_TILES = 8
"""A program that also sums a bias's gradient goes down this many tiles."""
_SUM_ROWS, _SUM_COLUMNS = 32, 32

compiling = threading.Event()
"""It is set while a launch waits for Triton to build something, which the watchdog must not take for a stall."""
Argument = Tensor | float | str | None


class Launch(NamedTuple):
    kernel: str
    """This is its module in `mpipe.ops.fused`, and its name."""
    programs: int
    arguments: dict[str, Argument]
    """These include Triton's own options, such as `num_warps`."""
    again: Sequence[Tensor | None]
    """Each tensor among the arguments is read or written once, and these once more."""
    unread: Sequence[Tensor] = ()
    """These are the parts of the arguments that the kernel skips."""

    @property
    def moved_bytes(self) -> int:
        """Returns the traffic to and from the device's memory. Vectors that all programs read stay in its cache."""
        tensors = (each for each in (*self.arguments.values(), *self.again) if isinstance(each, Tensor))
        return sum(tensor.nbytes for tensor in tensors) - sum(tensor.nbytes for tensor in self.unread)

    def run(self) -> None:
        try:
            kernel = find_kernel(self.kernel)[(self.programs,)]
            if any(isinstance(value, Tensor) and value.is_cuda for value in self.arguments.values()):
                kernel(**self.arguments)
                return
            with on_host():
                kernel(**{name: _unowned_view(value) for name, value in self.arguments.items()})
        finally:
            compiling.clear()


def _unowned_view(value: Argument) -> Argument:
    """Returns a view that owns no memory, which the interpreter's reference cycles would keep in a CPU's budget."""
    if not isinstance(value, Tensor):
        return value
    assert value.is_contiguous()
    return torch.frombuffer((ctypes.c_char * value.nbytes).from_address(value.data_ptr()), dtype=value.dtype)


_launchers: list[Callable[[Launch], None]] = [Launch.run]


def launch(
    kernel: str,
    programs: int,
    again: Sequence[Tensor | None] = (),
    unread: Sequence[Tensor] = (),
    /,
    **arguments: Argument,
) -> None:
    """Runs a kernel on so many programs. Every tensor must be contiguous."""
    arguments.setdefault("enable_fp_fusion", True)  # Triton's own default is about to change.
    if programs:
        _launchers[-1](Launch(kernel, programs, arguments, again, unread))


@contextmanager
def intercepting(launcher: Callable[[Launch], None]) -> Iterator[None]:
    """Hands every launch to `launcher` instead of running it."""
    _launchers.append(launcher)
    try:
        yield
    finally:
        _launchers.pop()


def _before_compiling(*, fn: Any, **_: object) -> None:
    if fn.module.startswith("mpipe."):
        compiling.set()


@cache
def find_kernel(name: str) -> Any:
    from triton import knobs

    compiling.set()  # The very first launch also builds Triton's driver.
    if not knobs.runtime.jit_cache_hook:
        knobs.runtime.jit_cache_hook = _before_compiling
    module, _, function = name.partition(".")
    return getattr(import_module(f"mpipe.ops.fused.{module}"), function)


def tile_grid(matrix: Tensor) -> tuple[int, int]:
    return blocks(len(matrix), TILE["ROWS"]), blocks(matrix.shape[1], TILE["COLUMNS"])


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def partial_sums(total: Tensor | None, count: int) -> Tensor | None:
    """Makes a row for each program's part of a gradient. Atomic additions would not give the same bits twice."""
    return None if total is None else total.new_empty(count, total.numel(), dtype=torch.float32)


def launch_with_bias_gradient(
    kernel: str, total: Tensor | None, tiles: tuple[int, int], again: Sequence[Tensor] = (), /, **arguments: Argument
) -> None:
    """Launches a backward kernel over `tiles`, down and across, and adds its column sums to a bias's `total`."""
    steps = 1 if total is None else SUMMED_TILES
    sums = partial_sums(total, down := blocks(tiles[0], steps))
    launch(kernel, down * tiles[1], again, **arguments, sums=sums, STEPS=steps)
    add_partial_sums_(total, sums)


def add_partial_sums_(total: Tensor | None, partial: Tensor | None) -> None:
    if partial is not None:
        count, width = partial.shape
        shape = {"count": count, "width": width, "ROWS": _SUM_ROWS, "COLUMNS": _SUM_COLUMNS}
        launch("tiles.add_rows", blocks(width, _SUM_COLUMNS), [total], total=total, partial=partial, **shape)
