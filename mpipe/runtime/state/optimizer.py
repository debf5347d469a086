"""One rank's optimizer, over every tier in which it keeps state."""

from collections.abc import Mapping

from mpipe.hardware.device import Device
from mpipe.hardware.disk import ScratchFile
from mpipe.model.storage import DEVICE, HOST, STAGED, TIERS, Place
from mpipe.optim.norm import squared_norm
from mpipe.optim.slot import Slot, Step
from mpipe.planner.cost.workload import Workload
from mpipe.runtime.state.offloaded_step import Beat, OffloadedStep


class RankOptimizer:
    """A parameter is updated on the device if all of it is there. If not, what is outside host RAM is staged there."""

    def __init__(
        self,
        slots: Mapping[Place, list[Slot]],
        workload: Workload,
        device: Device,
        disk: ScratchFile | None = None,
        beat: Beat = lambda: None,
    ) -> None:
        self._rule, self._slots, self._fused = workload.rule, slots, device.traits.fused
        self._chunks = {
            DEVICE: workload.chunk_elements(device.traits.chunk_elements),
            HOST: workload.host_chunk_elements,
        }
        staged = [(slot, TIERS[place]) for place in STAGED for slot in slots.get(place, ())]
        self._staged = OffloadedStep(staged, workload, device, disk, beat) if staged else None

    def squared_gradient_norm(self) -> float:
        total = self._staged.squared_norm_on_disk() if self._staged else 0.0
        for tier in (HOST, DEVICE):
            gradients = [
                slot.grad for place, own in self._slots.items() if TIERS[place].weights is tier for slot in own
            ]
            with tier.scope():
                total += squared_norm(gradients, self._chunks[tier])
        return total

    def step(self, step: Step) -> None:
        """Starts with the device's own parameters, so that a card updates those while the host does the rest."""
        for place, (tier, _) in TIERS.items():
            if place in self._slots and place not in STAGED:
                with tier.scope():
                    self._rule.update(
                        self._slots[place], step, self._chunks[tier], self._fused if tier is DEVICE else ()
                    )
        if self._staged:
            self._staged.apply(step)
