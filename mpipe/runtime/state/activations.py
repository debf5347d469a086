"""Keeps the inputs of recomputed units in host RAM between the forward and the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from mpipe.hardware.device import CopyEvent, Device
from mpipe.hardware.meter import on_host


@dataclass
class OffloadedInput:
    buffer: Tensor
    values: Tensor
    """A view of the buffer."""
    arriving: tuple[Tensor, CopyEvent] | None = None


class ActivationOffload:
    """Pinned buffers are made when first needed. Copies run in order, so one is free once its last has started."""

    def __init__(self, device: Device, buffer_bytes: int) -> None:
        self._device, self._buffer_bytes = device, buffer_bytes
        self._buffers: list[Tensor] = []
        self._free: list[Tensor] = []

    def reset(self) -> None:
        """Takes back the buffers of passes that were cut short."""
        self._free = list(self._buffers)

    @contextmanager
    def sending(self, value: Tensor) -> Iterator[OffloadedInput]:
        """Copies an input out while its unit runs. After that, its memory on the device may be used again."""
        if not self._free:
            self._buffers.append(self._device.pinned(self._buffer_bytes, torch.uint8))
            self._free.append(self._buffers[-1])
        buffer = self._free.pop()
        offloaded = OffloadedInput(buffer, buffer[: value.nbytes].view(value.dtype).view(value.shape))
        with on_host():
            sent = self._device.start_copies([(offloaded.values, value.detach())])
        try:
            yield offloaded
        finally:
            self._device.compute_after(sent)

    def prefetch(self, offloaded: OffloadedInput) -> tuple[Tensor, CopyEvent]:
        if offloaded.arriving is None:
            value = torch.empty_like(offloaded.values, device=self._device.torch_device)
            with on_host():
                offloaded.arriving = value, self._device.start_copies([(value, offloaded.values)])
            self._free.append(offloaded.buffer)
        return offloaded.arriving

    def take(self, offloaded: OffloadedInput) -> Tensor:
        value, arrived = self.prefetch(offloaded)
        self._device.compute_after(arrived)
        offloaded.arriving = None
        return value

    def abandon(self, offloaded: OffloadedInput) -> None:
        """Keeps a prefetch that no pass will use from writing to memory that has been freed."""
        if offloaded.arriving:
            self.take(offloaded)
