"""Updates weights that are on the device with optimizer state that is in host RAM, as ZeRO-Offload does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from mpipe.hardware.device import Copies, Device
from mpipe.hardware.meter import on_host
from mpipe.optim.slot import Slot, Step
from mpipe.planner.cost.workload import Workload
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
        self._rule, size = workload.rule, workload.staging_elements
        buffers = [
            tuple(device.pinned(size, each.dtype) for each in (slots[0].weight, slots[0].grad)) for _ in range(2)
        ]
        parts = slots if workload.keeps_matrices_whole else [part for slot in slots for part in slot.split(size)]
        self._loads = [_load(batch, *buffers[index % 2]) for index, batch in enumerate(_batches(parts, size))]

    def apply(self, step: Step) -> None:
        """Updates the slots. The device's later work waits for the new weights, so it never sees a stale one."""
        device, loads = self._device, self._loads
        with on_host():
            arrivals = [device.start_copies(load.down) for load in loads[:2]]
            for index, load in enumerate(loads):
                device.wait_for_copies(arrivals[index])
                self._rule.update(load.slots, step._replace(seed=derive_seed(step.seed, index)), self._chunk)
                following = loads[index + 2].down if index + 2 < len(loads) else []
                arrivals.append(device.start_copies([*load.up, *following]))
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
        load.down.extend([(grad, slot.grad)] if slot.has_master else [(grad, slot.grad), (weight, slot.weight)])
        load.up.append((slot.weight, weight))
    return load
