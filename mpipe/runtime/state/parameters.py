"""The weights, gradients and optimizer state on one rank, wherever each of them lives."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mpipe.config.settings import Optimizer
from mpipe.hardware.device import Device
from mpipe.hardware.meter import on_host
from mpipe.model.decoder.weights import WeightSource
from mpipe.model.spec import TensorSpec
from mpipe.optim.slot import Slot
from mpipe.planner.ownership import Piece
from mpipe.planner.plan import RESIDENT, Place, Residency
from mpipe.runtime.state.prefetch import AnyUnit, Prefetcher


class _Held(NamedTuple):
    spec: TensorSpec
    rows: range
    place: Place
    weight: Tensor
    gradient: Tensor | None
    """A streamed unit's are those in host RAM."""


class Parameters:
    """Gives units real tensors in place of their `meta` ones. A tied matrix is made once."""

    def __init__(
        self,
        units: Sequence[AnyUnit],
        device: Device,
        dtype: torch.dtype,
        gradient_dtype: torch.dtype,
        residency: Residency = RESIDENT,
    ) -> None:
        self._device = device
        self.prefetcher = Prefetcher(
            [unit for unit in units if unit.name in residency.streamed], device, dtype, gradient_dtype
        )
        self._held: dict[str, _Held] = {}
        made: dict[str, Tensor] = {}
        for unit, spec in [(each, spec) for each in units for spec in each.specs]:
            if spec.name not in made:
                place = residency.of(unit.name)
                if place == "streamed":
                    used, home = (self.prefetcher.views(unit, spec, on_device) for on_device in (True, False))
                else:
                    used = home = _allocate(spec, unit.part, device, dtype, gradient_dtype)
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

    def own(self, pieces: Sequence[Piece], options: Optimizer, master_dtype: torch.dtype) -> None:
        self._owned = pieces
        for piece in pieces:
            if piece.spec.trained:
                is_resident = self._held[piece.spec.name].place == "resident"
                home = self._device.torch_device if is_resident else torch.device("cpu")
                with nullcontext() if is_resident else on_host():
                    tensors = (self.weight(piece), self.gradient(piece))
                    self.slots[piece] = Slot.around(piece.spec, *tensors, options, master_dtype, home)

    def slots_by_place(self) -> dict[Place, list[Slot]]:
        by_place = defaultdict(list)
        for piece, slot in self.slots.items():
            by_place[self._held[piece.spec.name].place].append(slot)
        return by_place

    def stored(self) -> dict[Piece, dict[str, Tensor]]:
        """This rank's part of a checkpoint."""
        trained = {piece: {"weight": slot.master, **slot.state} for piece, slot in self.slots.items()}
        return {piece: trained.get(piece) or {"weight": self.weight(piece)} for piece in self._owned}

    def fill(self, source: WeightSource) -> None:
        """One tensor at a time. Master copies take the source's full precision."""
        masters: dict[str, list[tuple[Piece, Tensor]]] = defaultdict(list)
        for piece, slot in self.slots.items():
            masters[piece.spec.name] += [(piece, slot.master)] * slot.has_master
        with on_host():
            for held in self._held.values():
                values = source.read(held.spec, held.rows)
                held.weight.copy_(values)
                for piece, master in masters[held.spec.name]:
                    master.copy_(self._rows(piece, values))
                del values

    def zero_gradients(self) -> None:
        """The streamer zeroes its own, on the device."""
        on_device = (held.gradient for held in self._held.values() if held.place != "streamed")
        if gradients := [gradient for gradient in on_device if gradient is not None]:
            torch._foreach_zero_(gradients)

    def _rows(self, piece: Piece, held: Tensor | None) -> Tensor:
        assert held is not None
        return held.narrow(0, piece.rows.start - self._held[piece.spec.name].rows.start, len(piece.rows))


def _allocate(
    spec: TensorSpec, part: range, device: Device, dtype: torch.dtype, gradient_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    shape = (spec.rows_in_memory(part, device.traits.vocabulary_multiple), *spec.shape[1:])

    def zeros(dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device.torch_device)[: len(spec.rows(part))]

    return zeros(getattr(torch, spec.buffer_type or "", dtype)), zeros(gradient_dtype) if spec.trained else None


def _parameter(weight: Tensor, gradient: Tensor | None, shape: tuple[int, ...]) -> nn.Parameter:
    parameter = nn.Parameter(weight.view(shape), requires_grad=gradient is not None)
    if gradient is not None:
        parameter.grad_dtype = gradient.dtype
        parameter.grad = gradient.view(shape)
    return parameter
