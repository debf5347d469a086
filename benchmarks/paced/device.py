"""A CPU worker that keeps the time of a card.

It runs a small model's real operations and copies, and advances a clock by what the card would have taken. As on a
card, the host runs ahead of the compute stream and the copy stream. Nothing sleeps, so the machine's load has no say.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.device import Copies, CopyEvent
from mpipe.hardware.specs import DeviceSpec


class Busy(NamedTuple):
    """A stretch of work on one of a rank's resources."""

    kind: str
    start: float
    stop: float


class _Thread(threading.local):
    """Each host thread has its own time, and its own stream for copies."""

    def __init__(self) -> None:
        self.now = self.copied = 0.0
        self.is_background = False


class PacedDevice(CpuDevice):
    def __init__(self, copy_seconds: Callable[[Tensor], float] = lambda _: 0.0) -> None:
        super().__init__(DeviceSpec("cpu", "cpu"))
        self.timeline: list[Busy] = []
        self._copy_seconds, self._thread, self._computed = copy_seconds, _Thread(), 0.0
        self._pinned: set[int] = set()

    @property
    def host_time(self) -> float:
        return self._thread.now

    def compute(self, kind: str, seconds: float) -> None:
        """Queues work on the compute stream."""
        start = self.mark_time()
        self._computed = start + seconds
        self.timeline.append(Busy(kind, start, self._computed))

    def work_on_host(self, kind: str, seconds: float) -> None:
        self.timeline.append(Busy(kind, self._thread.now, self._thread.now + seconds))
        self._thread.now += seconds

    def is_in_host_ram(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._pinned

    def pinned(self, elements: int, dtype: torch.dtype) -> Tensor:
        tensor = super().pinned(elements, dtype)
        self._pinned.add(tensor.untyped_storage().data_ptr())
        return tensor

    def start_copies(self, copies: Copies) -> CopyEvent:
        super().start_copies(copies)
        thread = self._thread
        start = max(thread.copied, thread.now if thread.is_background else self.mark_time())
        thread.copied = start + sum(self._copy_seconds(source) for _, source in copies)
        return thread.copied

    def compute_after(self, event: float) -> None:
        self._computed = max(self._computed, event)

    def wait_for_copies(self, event: float) -> None:
        self._thread.now = max(self._thread.now, event)

    host_after = wait_for_copies

    def in_background(self, work: Callable[[], None]) -> None:
        now, queued = self._thread.now, self.mark_time()

        def with_its_own_time() -> None:
            thread = self._thread
            thread.now, thread.copied, thread.is_background = max(thread.now, now), max(thread.copied, queued), True
            work()

        super().in_background(with_its_own_time)

    def mark_time(self) -> float:
        return max(self._computed, self._thread.now)

    def synchronize(self) -> None:
        self._thread.now = max(self.mark_time(), self._thread.copied)
