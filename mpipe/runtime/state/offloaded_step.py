"""Updates offloaded parameters on the host, as ZeRO-Offload and ZeRO-Infinity do, beside the next forward pass."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.device import Copier, Copies, CopyEvent, Device
from mpipe.hardware.disk import DiskTensor, ScratchFile
from mpipe.hardware.meter import on_host
from mpipe.model.storage import HOST, Format, Formats, Tiers
from mpipe.optim.norm import squared_norm
from mpipe.optim.slot import Slot, Step
from mpipe.planner.cost.workload import Workload
from mpipe.runtime.state.disk_copies import DiskCopier
from mpipe.runtime.state.pending_step import Wait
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
        """Takes the slots in the order in which their weights will be needed."""
        self._device, self._beat = device, beat
        self._chunk, self._rule, size = workload.host_chunk_elements, workload.rule, workload.staging_elements
        uses_disk, first = any(tiers.optimizer is not HOST for _, tiers in slots), slots[0][0]
        self._copier: Copier = DiskCopier(device, disk) if disk and uses_disk else device
        formats = Formats(*(Format(each.dtype) for each in (first.weight, first.grad, first.master)))
        is_staged = any(tiers != (HOST, HOST) for _, tiers in slots)
        lengths = workload.staging_bytes(formats, uses_disk) if is_staged else (0, 0, 0)
        buffers = [[device.pinned(length, torch.uint8) for length in lengths] for _ in range(2)]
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
        turns = self._take_turns(
            [_Load([], down, []) for down in reads] if any(reads) else [],
            lambda _, load: squares.append(squared_norm([staged for staged, _ in load.down], self._chunk)),
        )
        with on_host():
            for event in list(turns)[-2:]:
                self._copier.wait_for_copies(event)
        return sum(squares)

    def start(self, step: Step) -> dict[str, Wait]:
        """Starts to update the slots on another thread, and returns how to wait for each tensor."""
        uploads = [Future[CopyEvent]() for _ in self._loads]

        def update(index: int, load: _Load) -> None:
            self._rule.update(load.slots, step._replace(seed=derive_seed(step.seed, index)), self._chunk)

        def update_all() -> None:
            for upload, event in zip(uploads, self._take_turns(self._loads, update)):
                upload.set_result(event)

        def fail_the_rest(ended: Future[None]) -> None:
            for upload in (each for each in uploads if not each.done()):
                upload.set_exception(ended.exception())

        def wait(upload: Future[CopyEvent]) -> None:
            self._copier.wait_for_copies(upload.result())

        self._device.in_background(update_all).add_done_callback(fail_the_rest)
        waits = [partial(wait, upload) for upload in uploads]
        return {slot.spec.name: wait for load, wait in zip(self._loads, waits) for slot in load.slots}

    def _take_turns(self, loads: Sequence[_Load], work: Callable[[int, _Load], None]) -> Iterator[CopyEvent]:
        """Yields for each load the event of its copies back."""
        arrivals = [self._copier.start_copies(load.down) for load in loads[:2]]
        for index, load in enumerate(loads):
            self._copier.wait_for_copies(arrivals[index])
            work(index, load)
            self._beat()
            following = loads[index + 2].down if index + 2 < len(loads) else []
            arrivals.append(self._copier.start_copies([*load.up, *following]))
            yield arrivals[-1]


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
