"""One rank's optimizer, over the three places in which a unit's state can live."""

from collections.abc import Mapping
from typing import get_args

from mpipe.hardware.device import Device
from mpipe.hardware.meter import on_host
from mpipe.optim.slot import Slot, Step
from mpipe.optim.updater import squared_norm, update
from mpipe.planner.cost.profile import Workload
from mpipe.planner.plan import Place
from mpipe.runtime.state.offloaded_step import OffloadedStep


class RankOptimizer:
    def __init__(self, slots: Mapping[Place, list[Slot]], workload: Workload, device: Device) -> None:
        self._options, self._host_chunk = workload.optimizer, workload.host_chunk_elements
        self._chunk, self._fused = workload.chunk_elements(device.traits.chunk_elements), device.traits.fused
        self._resident, self._offloaded, self._streamed = (slots.get(place, []) for place in get_args(Place))
        self._host_update = OffloadedStep(self._offloaded, workload, device)

    def squared_gradient_norm(self) -> float:
        with on_host():
            at_home = squared_norm([slot.grad for slot in self._streamed], self._host_chunk)
        return at_home + squared_norm([slot.grad for slot in self._resident + self._offloaded], self._chunk)

    def step(self, step: Step) -> None:
        # First, so that a card does it meanwhile.
        update(self._resident, self._options, step, self._chunk, self._fused)
        with on_host():
            update(self._streamed, self._options, step, self._host_chunk)
        self._host_update.apply(step)
