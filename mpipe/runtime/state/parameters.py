"""The weights, gradients and optimizer state on one rank, wherever each of them lives."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpipe.hardware.device import Device
from mpipe.hardware.disk import ScratchFile
from mpipe.hardware.meter import on_host
from mpipe.model import TensorSpec, Unit, WeightSource
from mpipe.model.storage import DEVICE, TIERS, Formats, ParameterStorage, Place, Storage
from mpipe.optim.rule import Rule
from mpipe.optim.slot import Slot
from mpipe.planner.ownership import Piece
from mpipe.planner.plan import RESIDENT, Residency
from mpipe.runtime.state.offloaded_step import Placed
from mpipe.runtime.state.pending_step import PendingStep
from mpipe.runtime.state.prefetch import Prefetcher


class _Held(NamedTuple):
    spec: TensorSpec
    rows: range
    place: Place
    weight: Tensor
    gradient: Tensor | None
    """These two are in the tier in which they stay between uses."""


class Parameters:
    """Allocates the units' tensors in their formats and tiers, and binds them. A shared tensor is made once."""

    def __init__(
        self,
        units: Sequence[Unit],
        device: Device,
        formats: Formats,
        residency: Residency = RESIDENT,
        disk: ScratchFile | None = None,
    ) -> None:
        self._formats, self._disk, self.pending = formats, disk, PendingStep(device)
        streamed = [unit for unit in units if TIERS[residency.of(unit.name)].weights is not DEVICE]
        self.prefetcher = Prefetcher(streamed, device, formats, residency.disk_weights, disk, self.pending)
        self._held: dict[str, _Held] = {}
        made: dict[str, Tensor] = {}
        for unit, spec in [(each, spec) for each in units for spec in each.spec.tensors]:
            if spec.name not in made:
                place = residency.of(unit.name)
                if unit in streamed:
                    used, home = (self.prefetcher.views(unit, spec, on_device) for on_device in (True, False))
                else:
                    used = home = _allocate(spec, unit.part, device, formats.storage(spec, place))
                made[spec.name] = (
                    used[0].view(unit.shape_of(spec)) if spec.buffer_type else _parameter(*used, unit.shape_of(spec))
                )
                self._held[spec.name] = _Held(spec, spec.rows(unit.part), place, *home)
            unit.bind(spec, made[spec.name])
        self.by_name = made
        self._owned: Sequence[Piece] = ()
        self.slots: dict[Piece, Slot] = {}

    def weight(self, piece: Piece) -> Tensor:
        return self._rows(piece, self._held[piece.spec.name].weight)

    def gradient(self, piece: Piece) -> Tensor:
        return self._rows(piece, self._held[piece.spec.name].gradient)

    def own(self, pieces: Sequence[Piece], rule: Rule) -> None:
        """Allocates the optimizer state of the rows that this rank updates."""
        self._owned = pieces
        for piece in pieces:
            if (spec := piece.spec).trained:
                storage = self._formats.storage(spec, self._held[spec.name].place)
                self.slots[piece] = rule.slot(spec, self.weight(piece), self.gradient(piece), storage, self._disk)

    def placed_slots(self) -> list[Placed]:
        return [(slot, TIERS[self._held[piece.spec.name].place]) for piece, slot in self.slots.items()]

    def stored(self) -> dict[Piece, dict[str, Tensor]]:
        """Returns this rank's part of a checkpoint."""
        self.pending.finish()
        trained = {piece: {"weight": slot.master, **slot.state} for piece, slot in self.slots.items()}
        return {piece: trained.get(piece) or {"weight": self.weight(piece)} for piece in self._owned}

    def fill(self, source: WeightSource) -> None:
        """Loads one tensor at a time. Master copies take the source's full precision."""
        masters: dict[str, list[tuple[range, Tensor]]] = defaultdict(list)
        for piece, slot in self.slots.items():
            if slot.has_master:
                masters[piece.spec.name].append((piece.rows, slot.master))
        with on_host():
            for held in self._held.values():
                for span in held.spec.spans_to_read(held.rows):
                    values = source.read(held.spec, span)
                    for rows, tensor in [(held.rows, held.weight), *masters[held.spec.name]]:
                        start, stop = max(rows.start, span.start), min(rows.stop, span.stop)
                        if start < stop:
                            own = tensor[start - rows.start : stop - rows.start]
                            own.copy_(values.narrow(0, start - span.start, stop - start))
                    del values

    def check_disk(self) -> None:
        """Raises if the disk has failed, in which case nothing that was read from it or computed since can be kept."""
        if self._disk:
            self._disk.check()

    def release_disk(self) -> None:
        with suppress(Exception):  # Nothing is kept any more, but the step must be done with its memory and the file.
            self.pending.finish()
        if self._disk:
            self._disk.release()

    def zero_gradients(self) -> None:
        """Zeroes those on the device. The prefetcher zeroes the others as it fetches them."""
        gradients = []
        for name, held in self._held.items():
            if held.gradient is not None and TIERS[held.place].weights is DEVICE:
                if name in self.pending:
                    self.pending.zero_afterwards(name, held.gradient)
                else:
                    gradients.append(held.gradient)
        if gradients:
            torch._foreach_zero_(gradients)

    def _rows(self, piece: Piece, held: Tensor | None) -> Tensor:
        assert held is not None
        return held.narrow(0, piece.rows.start - self._held[piece.spec.name].rows.start, len(piece.rows))


def _allocate(spec: TensorSpec, part: range, device: Device, storage: ParameterStorage) -> tuple[Tensor, Tensor | None]:
    shape = (spec.rows_in_memory(part, device.traits.vocabulary_multiple), *spec.shape[1:])

    def zeros(own: Storage) -> Tensor:
        return own.zeros(shape, device.torch_device)[: len(spec.rows(part))]

    return zeros(storage.weight), zeros(storage.gradient) if storage.gradient else None


def _parameter(weight: Tensor, gradient: Tensor | None, shape: tuple[int, ...]) -> nn.Parameter:
    parameter = nn.Parameter(weight.view(shape), requires_grad=gradient is not None)
    if gradient is not None:
        parameter.grad_dtype = gradient.dtype
        parameter.grad = gradient.view(shape)
    return parameter
