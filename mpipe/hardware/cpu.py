"""Implements the device of a CPU worker, which with a cap behaves like a card of that size."""

import os
import time
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from mpipe.hardware import host
from mpipe.hardware.device import Copies, Device
from mpipe.hardware.meter import MemoryMeter
from mpipe.hardware.specs import DeviceSpec
from mpipe.hardware.traits import cpu_traits

# The rest is for what the meter cannot see: malloc's fragments, and buffers inside kernels.
USABLE_SHARE_OF_RAM = 0.9
KEPT_BESIDE_A_DISK = 0.75
"""A worker without a cap keeps this share of its memory if it has a disk. The rest is for loading and staging."""


class CpuDevice(Device):
    def __init__(self, spec: DeviceSpec, host_room: int | None = None, has_disk: bool = False) -> None:
        """Takes as `host_room` what the `host_memory` setting leaves for tensors."""
        self.spec, self._host_room, self._has_disk = spec, host_room, has_disk
        threads = torch.get_num_threads()
        self.name = f"CPU, {threads} thread{'s' if threads > 1 else ''}"
        self.torch_device, self.generator = torch.device("cpu"), torch.default_generator
        self._meter = MemoryMeter()
        has_bf16 = torch.cpu._is_avx512_bf16_supported()
        # MKL_CBWR asks for MKL's reproducible results.
        onednn = has_bf16 and host.is_amd() and torch.backends.mkldnn.is_available() and "MKL_CBWR" not in os.environ
        self.traits = cpu_traits(has_bf16, onednn)

    def free_bytes(self) -> int:
        room = host.available_memory() if self._host_room is None else self._host_room
        return int(room * USABLE_SHARE_OF_RAM * (KEPT_BESIDE_A_DISK if self._has_disk and not self.is_metered else 1))

    def restrict(self, allowance: int) -> int:
        self._meter.limit = allowance
        return allowance

    def enforcing(self) -> AbstractContextManager[object]:
        return self._meter if self.is_metered else nullcontext()

    def metering(self) -> AbstractContextManager[object]:
        return nullcontext() if self.is_metered else self._meter

    @property
    def is_metered(self) -> bool:
        return self.spec.cap is not None

    @property
    def can_offload(self) -> bool:
        return self.is_metered or self._has_disk

    def allocated_bytes(self) -> int:
        return self._meter.allocated

    def take_peak_bytes(self) -> int:
        peak, self._meter.peak = self._meter.peak, self._meter.allocated
        return peak

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def start_copies(self, copies: Copies) -> bool:
        for destination, source in copies:
            destination.copy_(source)
        return True

    def copy_from_another_thread(self, copies: Copies, after: float) -> None:
        for destination, source in copies:
            destination.copy_(source)

    def mark_time(self) -> float:
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start

    def synchronize(self) -> None:
        pass
