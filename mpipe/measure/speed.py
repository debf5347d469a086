"""Times some fixed work, which shows a device's speed where its passes do not."""

import math
import time
from statistics import median

import torch

from mpipe.hardware.device import Device
from mpipe.hardware.meter import on_host

# This spans several of the turns that two programs take on one card or core.
_TIMED_SECONDS = 0.025
# An idle card has lowered its clocks.
_WARM_UP_SECONDS = 0.07
_CARD_SIDE, _CPU_SIDE = 2048, 256
# The matrices fit in what a card's budget sets aside for fragments.
_SHARE_OF_BUDGET = 0.01


class SpeedBenchmark:
    def __init__(self, device: Device, budget: int) -> None:
        """Takes the device's speed now as the usual one."""
        affordable = math.isqrt(int(_SHARE_OF_BUDGET * budget) // (2 * torch.float32.itemsize))
        self._device, self._side = device, max(min(_CARD_SIDE, affordable), 1) if device.card else _CPU_SIDE
        self._seconds_per_product(_WARM_UP_SECONDS)
        self._usual = median(self._seconds_per_product(_TIMED_SECONDS) for _ in range(3))

    def slowness(self, is_idle: bool) -> float:
        """Returns how many times as long the work takes as at first, or 0 if there is no memory for it."""
        if is_idle:
            self._seconds_per_product(_WARM_UP_SECONDS)
        return self._usual and self._seconds_per_product(_TIMED_SECONDS) / self._usual

    def _seconds_per_product(self, duration: float) -> float:
        device = self._device
        with on_host():
            try:
                factor, result = torch.ones(2, self._side, self._side, dtype=torch.float32, device=device.torch_device)
            except torch.OutOfMemoryError:
                return 0.0
            device.synchronize()
            start, products = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start) < duration or not products:
                torch.mm(factor, factor, out=result)
                device.synchronize()
                products += 1
        return seconds / products
