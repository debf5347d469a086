"""Updates weights that are on the device with optimizer state that is in host RAM."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from mpipe.config.settings import Optimizer
from mpipe.hardware.device import Copies, Device
from mpipe.hardware.meter import on_host
from mpipe.optim.slot import Slot, Step
from mpipe.optim.updater import update
from mpipe.planner.cost.profile import Workload
from mpipe.utils.seeds import derive_seed


class _Load(NamedTuple):
    """What passes through a staging buffer at once."""

    slots: list[Slot]
    """With the buffer in place of the device's weights and gradients."""
    down: Copies
    up: Copies


class OffloadedStep:
    """Two staging buffers take turns, so one load travels while the CPU updates another."""

    def __init__(self, slots: Sequence[Slot], workload: Workload, device: Device) -> None:
        self._device, self._chunk = device, workload.host_chunk_elements
        self._options: Optimizer = workload.optimizer
        size = max(
            [workload.staging_elements, *(slot.weight.numel() * workload.keeps_matrices_whole for slot in slots)]
        )
        buffers = [
            (device.pinned(size, slot.weight.dtype), device.pinned(size, slot.grad.dtype)) for slot in [*slots[:1]] * 2
        ]
        parts = slots if workload.keeps_matrices_whole else [part for slot in slots for part in slot.split(size)]
        self._loads = [_load(batch, *buffers[index % 2]) for index, batch in enumerate(_batches(parts, size))]

    def apply(self, step: Step) -> None:
        """The device's later work waits for the new weights, so it never sees a stale one."""
        device, loads = self._device, self._loads
        with on_host():
            arrivals = [device.start_copies(load.down) for load in loads[:2]]
            for index, load in enumerate(loads):
                device.wait_for_copies(arrivals[index])
                update(load.slots, self._options, step._replace(seed=derive_seed(step.seed, index)), self._chunk)
                following = loads[index + 2].down if index + 2 < len(loads) else []
                arrivals.append(device.start_copies([*load.up, *following]))
            if arrivals:
                device.compute_after(arrivals[-1])


def _batches(slots: Sequence[Slot], size: int) -> Iterator[list[Slot]]:
    batch: list[Slot] = []
    room = size
    for slot in slots:
        if slot.weight.numel() > room:
            yield batch
            batch, room = [], size
        batch.append(slot)
        room -= slot.weight.numel()
    if batch:
        yield batch


def _load(slots: Sequence[Slot], weights: Tensor, grads: Tensor) -> _Load:
    load, offset = _Load([], [], []), 0
    for slot in slots:
        weight, grad = (
            buffer[offset : offset + slot.weight.numel()].view_as(slot.weight) for buffer in (weights, grads)
        )
        offset += weight.numel()
        load.slots.append(replace(slot, weight=weight, grad=grad, master=slot.master if slot.has_master else weight))
        load.down.extend([(grad, slot.grad)] + [(weight, slot.weight)] * (not slot.has_master))
        load.up.append((slot.weight, weight))
    return load
