"""The part of an optimizer step that the host is still taking when the next forward pass begins."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from mpipe.hardware.device import Device, TimeMark
from mpipe.model import Unit

Wait = Callable[[], None]
"""Returns once a tensor has its new weights, and raises if the step has failed."""


class PendingStep:
    """Whatever reads a weight or writes a gradient waits here first, so no weight is ever stale."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._waits: dict[str, Wait] = {}
        self._to_zero: dict[str, Tensor] = {}
        self._stalls: list[tuple[TimeMark, TimeMark]] = []

    def expect(self, waits: Mapping[str, Wait]) -> None:
        """Takes, by name, the tensors that are being updated."""
        self._waits |= waits

    def __contains__(self, name: str) -> bool:
        return name in self._waits

    def zero_afterwards(self, name: str, gradient: Tensor) -> None:
        self._to_zero[name] = gradient

    def wait_for(self, names: Iterable[str]) -> None:
        if not (due := [name for name in names if name in self._waits]):
            return
        start = self._device.mark_time()
        for name in due:
            self._waits[name]()  # If it raises it stays, so that a half-updated state is never saved.
            del self._waits[name]
            if name in self._to_zero:
                self._to_zero.pop(name).zero_()
        self._stalls.append((start, self._device.mark_time()))

    def wait_for_unit(self, unit: Unit) -> None:
        if self._waits:
            self.wait_for(spec.name for spec in unit.spec.tensors)

    def finish(self) -> None:
        self.wait_for(self._waits)

    def take_stalls(self) -> list[tuple[TimeMark, TimeMark]]:
        """Returns the waits since the last call."""
        stalls, self._stalls = self._stalls, []
        return stalls
