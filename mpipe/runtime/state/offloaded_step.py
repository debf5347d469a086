"""Updates parameters on the host whose tensors are not all there, as ZeRO-Offload and ZeRO-Infinity do."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.device import Copier, Copies, Device
from mpipe.hardware.disk import DiskTensor, ScratchFile
from mpipe.hardware.meter import on_host
from mpipe.model.storage import HOST, Format, Formats, Tiers
from mpipe.optim.norm import squared_norm
from mpipe.optim.slot import Slot, Step
from mpipe.planner.cost.workload import Workload
from mpipe.runtime.state.disk_copies import DiskCopier
from mpipe.utils.seeds import derive_seed

Placed = tuple[Slot, Tiers]
Beat = Callable[[], None]
"""Tells the watchdog of progress, since a slow disk may take minutes."""


class _Load(NamedTuple):
    """What passes through a staging buffer at once."""

    slots: list[Slot]
    """With the buffer in place of every tensor that is not in host RAM."""
    down: Copies
    up: Copies


class OffloadedStep:
    """Two staging buffers take turns, so one load travels while the CPU updates another."""

    def __init__(
        self, slots: Sequence[Placed], workload: Workload, device: Device, disk: ScratchFile | None, beat: Beat
    ) -> None:
        self._beat = beat
        self._chunk, self._rule, size = workload.host_chunk_elements, workload.rule, workload.staging_elements
        uses_disk, first = any(tiers.optimizer is not HOST for _, tiers in slots), slots[0][0]
        self._copier: Copier = DiskCopier(device, disk) if disk and uses_disk else device
        formats = Formats(*(Format(each.dtype) for each in (first.weight, first.grad, first.master)))
        buffers = [
            [device.pinned(length, torch.uint8) for length in workload.staging_bytes(formats, uses_disk)]
            for _ in range(2)
        ]
        if not workload.keeps_matrices_whole:
            slots = [(part, tiers) for slot, tiers in slots for part in slot.split(size)]
        batches = _batches(slots, size, len(buffers[0][2]))
        self._loads = [_load(batch, buffers[index % 2]) for index, batch in enumerate(batches)]

    def squared_norm_on_disk(self) -> float:
        """Returns that of the gradients which are on the disk."""
        wanted = (({id(slot.grad) for slot in load.slots}, load.down) for load in self._loads)
        reads = [
            [pair for pair in down if id(pair[0]) in ids and isinstance(pair[1], DiskTensor)] for ids, down in wanted
        ]
        squares: list[float] = []
        self._take_turns(
            [_Load([], down, []) for down in reads] if any(reads) else [],
            lambda _, load: squares.append(squared_norm([staged for staged, _ in load.down], self._chunk)),
        )
        return sum(squares)

    def apply(self, step: Step) -> None:
        """Updates the slots. The device's later work waits for the new weights, so it never sees a stale one."""

        def update(index: int, load: _Load) -> None:
            self._rule.update(load.slots, step._replace(seed=derive_seed(step.seed, index)), self._chunk)

        self._take_turns(self._loads, update)

    def _take_turns(self, loads: Sequence[_Load], work: Callable[[int, _Load], None]) -> None:
        copier = self._copier
        with on_host():
            arrivals = [copier.start_copies(load.down) for load in loads[:2]]
            for index, load in enumerate(loads):
                copier.wait_for_copies(arrivals[index])
                work(index, load)
                self._beat()
                following = loads[index + 2].down if index + 2 < len(loads) else []
                arrivals.append(copier.start_copies([*load.up, *following]))
            for last in arrivals[-2:]:
                copier.compute_after(last)


def _batches(slots: Sequence[Placed], size: int, state_bytes: int) -> Iterator[list[Placed]]:
    batch: list[Placed] = []
    room, state_room = size, state_bytes
    for slot, tiers in slots:
        on_disk = [*slot.state.values(), *[slot.master] * slot.has_master] if tiers.optimizer is not HOST else []
        state = sum(each.nbytes + -each.nbytes % 4 for each in on_disk)
        if slot.weight.numel() > room or state > state_room:
            yield batch
            batch, room, state_room = [], size, state_bytes
        batch.append((slot, tiers))
        room, state_room = room - slot.weight.numel(), state_room - state
    if batch:
        yield batch


def _load(slots: Sequence[Placed], buffers: Sequence[Tensor]) -> _Load:
    """Takes the bytes for weights, for gradients and, with a disk, for master weights and state."""
    load, offsets = _Load([], [], []), [0] * len(buffers)

    def staged(tensor: Tensor, buffer: int, is_read: bool = True, is_written: bool = True) -> Tensor:
        start = offsets[buffer] + -offsets[buffer] % tensor.itemsize
        offsets[buffer] = start + tensor.nbytes
        view = buffers[buffer][start : offsets[buffer]].view(tensor.dtype).view(tensor.shape)
        load.down.extend([(view, tensor)] if is_read else [])
        load.up.extend([(tensor, view)] if is_written else [])
        return view

    for slot, tiers in slots:
        weight, grad, master, state = slot.weight, slot.grad, slot.master, slot.state
        if tiers.weights is not HOST:
            grad, weight = staged(grad, 1, is_written=False), staged(weight, 0, is_read=not slot.has_master)
        if tiers.optimizer is not HOST:
            master = staged(master, 2) if slot.has_master else master
            state = {name: staged(tensor, 2) for name, tensor in state.items()}
        load.slots.append(Slot(slot.spec, weight, grad, master if slot.has_master else weight, state))
    return load
