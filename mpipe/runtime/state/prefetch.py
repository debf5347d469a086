"""Units whose weights and gradients live in host RAM, and are fetched to the device ahead of use."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpipe.hardware.device import Copies, Device
from mpipe.hardware.meter import on_host
from mpipe.model.decoder.units import Unit
from mpipe.model.sequential.unit import LayerUnit
from mpipe.model.spec import TensorSpec

AnyUnit = Unit | LayerUnit


class Visit(NamedTuple):
    unit: str
    is_backward: bool


class Flat(NamedTuple):
    """A unit's tensors end to end, so that each of the two moves in one copy."""

    weights: Tensor
    gradients: Tensor


@dataclass
class _Berth:
    """Room on the device for one unit at a time."""

    flat: Flat
    visits: deque[Visit] = field(default_factory=deque)
    occupant: str | None = None
    ready: Any = None


class Prefetcher:
    """Units take turns in two berths: while one computes, the other sends gradients home and fetches the next.

    A unit always comes to the same berth, so its parameters are fixed views of it. Its gradient travels with
    it and is summed on the device, exactly as a resident unit's is.
    """

    def __init__(
        self, units: Sequence[AnyUnit], device: Device, dtype: torch.dtype, gradient_dtype: torch.dtype
    ) -> None:
        self._device, self._dtypes = device, (dtype, gradient_dtype)
        self._units = {unit.name: unit for unit in units}
        lengths = {
            unit.name: [self._offset(unit, None, of_gradients) for of_gradients in (False, True)] for unit in units
        }
        self._homes = {name: Flat(*map(device.pinned, own, self._dtypes)) for name, own in lengths.items()}
        longest = list(zip(map(max, zip(*lengths.values())), self._dtypes))
        self._berths = [
            _Berth(Flat(*(torch.zeros(length, dtype=dtype, device=device.torch_device) for length, dtype in longest)))
            for _ in units[:2]
        ]
        self._berth_of = {unit.name: self._berths[index % 2] for index, unit in enumerate(units)}
        self._summed: set[str] = set()

    def streams(self, unit: AnyUnit) -> bool:
        return unit.name in self._units

    def views(self, unit: AnyUnit, spec: TensorSpec, on_device: bool) -> tuple[Tensor, Tensor | None]:
        """A parameter's weight and gradient, at home or in the unit's berth."""
        flat, shape = self._berth_of[unit.name].flat if on_device else self._homes[unit.name], _shape(unit, spec)

        def view(of_gradients: bool) -> Tensor:
            # Through `data`, so that autograd does not take a refill of the berth for a change to a saved weight.
            return flat[of_gradients].narrow(0, self._offset(unit, spec, of_gradients), shape.numel()).view(shape).data

        return view(False), view(True) if spec.trained else None

    @contextmanager
    def serving(self, visits: Iterable[Visit], training: bool) -> Iterator[None]:
        """`visits` is all that will run, in order. Afterwards the gradients at home are their sums."""
        self._summed.clear()
        for berth in self._berths:
            berth.visits, berth.occupant = deque(), None  # The weights at home may have changed.
        for visit in visits if self._berths else ():
            if visit.unit in self._units:
                self._berth_of[visit.unit].visits.append(visit)
        for berth in self._berths:
            self._fetch_next(berth, [])
        yield
        for berth in self._berths:
            self._device.wait_for_copies(berth.ready)
        for name in self._homes.keys() - self._summed if training else ():
            self._homes[name].gradients.zero_()

    @contextmanager
    def visiting(self, unit: AnyUnit) -> Iterator[None]:
        if unit.name not in self._units:
            yield
            return
        berth, home = self._berth_of[unit.name], self._homes[unit.name]
        name, is_backward = berth.visits.popleft()
        assert name == unit.name
        self._device.compute_after(berth.ready)
        gradients = berth.flat.gradients[: len(home.gradients)]
        if is_backward and name not in self._summed:
            gradients.zero_()
            self._summed.add(name)
        yield
        self._fetch_next(berth, [(home.gradients, gradients)] * is_backward)

    def _fetch_next(self, berth: _Berth, copies: Copies) -> None:
        if berth.visits:
            name, is_backward = berth.visits[0]
            home = self._homes[name]
            if name != berth.occupant:
                copies.append((berth.flat.weights[: len(home.weights)], home.weights))
            if is_backward and name in self._summed:
                copies.append((berth.flat.gradients[: len(home.gradients)], home.gradients))
            berth.occupant = name
        with on_host():
            berth.ready = self._device.start_copies(copies)

    def _offset(self, unit: AnyUnit, until: TensorSpec | None, of_gradients: bool) -> int:
        """Each tensor is aligned as if it had been allocated alone, which matrix kernels count on."""
        grain = max(self._device.traits.alignment // self._dtypes[of_gradients].itemsize, 1)
        before = unit.specs[: unit.specs.index(until) if until else None]
        sizes = (_shape(unit, spec).numel() for spec in before if spec.trained or not of_gradients)
        return sum(-(-size // grain) * grain for size in sizes)


def _shape(unit: AnyUnit, spec: TensorSpec) -> torch.Size:
    return torch.Size((len(spec.rows(unit.part)), *spec.shape[1:]))
