"""For one rank, what each level of offload saves on its device and costs, for all runs at once."""

from typing import Literal

import numpy as np

from mpipe.planner.cost.costs import Costs, DeviceGroup
from mpipe.planner.cost.sorts import SORTS
from mpipe.planner.plan import Residency, Shard
from mpipe.planner.search.runs import Runs

Offload = Literal["auto", "none", "optimizer", "all"]
_NEVER = np.iinfo(np.int64).min // 2


class OffloadLevels:
    """Arrays are by [run, level]. This is `predict`'s model of offload turned round."""

    def __init__(
        self,
        runs: Runs,
        costs: Costs,
        site: DeviceGroup,
        shard: Shard,
        state_share: float,
        offload: Offload,
        host_bytes: int,
    ) -> None:
        self._runs = runs
        device, steps = costs.profile.devices[shard.rank], runs.ladder
        self._states = [costs.unit_state(site, shard, sort, state_share) for sort in SORTS]
        weights, gradients, optimizer, _, owned = np.array(self._states).T
        nothing = np.zeros(len(SORTS), np.int64)

        def by_step(offloading: np.ndarray, streaming: np.ndarray) -> np.ndarray:
            return np.concatenate([offloading, streaming, [0]])[steps]

        moved = by_step(optimizer, weights + gradients).cumsum(1)
        berth = sum(np.maximum.accumulate(by_step(nothing, sizes), 1) for sizes in (weights, gradients))
        berths = np.minimum(by_step(nothing, nothing + 1).cumsum(1), 2)
        staged, streamed = by_step(owned, -owned).cumsum(1), by_step(nothing, owned).cumsum(1)
        on_host = (
            moved
            + (staged > 0) * costs.staging_bytes(shard.rank)
            + (staged + streamed > 0) * costs.host_scratch_bytes(shard.rank)
        )

        levels, self.all_optimizer = np.arange(steps.shape[1]), runs.counts.sum(1)
        everything = (steps < 2 * len(SORTS)).sum(1)
        if device.host is None:
            allowed = levels == 0
        elif offload == "auto":
            allowed = levels <= everything[:, None]
        else:
            allowed = levels == (everything if offload == "all" else self.all_optimizer)[:, None]
        self.relief = np.where(allowed & (on_host <= host_bytes), moved - berths * berth, _NEVER)
        """Bytes that leave the device. Far below zero for a level that is not open."""
        self.extra_step_seconds = np.zeros(steps.shape)
        if device.host:
            self.extra_step_seconds += staged * (device.host.offloaded_step_seconds - device.step_seconds_per_parameter)
            self.extra_step_seconds += streamed * (
                device.host.streamed_step_seconds - device.step_seconds_per_parameter
            )

    def least_level(self, runs: np.ndarray, need: np.ndarray) -> np.ndarray:
        """The first that frees so many bytes, or else the one that frees most."""
        relief = self.relief[runs]
        return (relief >= np.minimum(np.maximum(need, _NEVER + 1), relief.max(1))[:, None]).argmax(1)

    def streamed_counts(self, runs: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """[run, sort]"""
        counts = np.zeros((len(runs), len(SORTS)))
        if (deep := np.flatnonzero(levels > self.all_optimizer[runs])).size:
            steps = np.where(np.arange(self.relief.shape[1]) <= levels[deep, None], self._runs.ladder[runs[deep]], 0)
            for sort in np.flatnonzero(self._runs.counts.any(0)):
                counts[deep, sort] = (steps == len(SORTS) + sort).sum(1)
        return counts

    def residency(self, start: int, stop: int, level: int) -> Residency:
        order, _ = self._runs.offload_order(start, stop)
        streamed = max(level - len(order), 0)
        offloaded = [index for index in order[streamed:level] if self._states[self._runs.sorts[index]].optimizer_bytes]
        return Residency(
            *(frozenset(self._runs.units[index] for index in own) for own in (offloaded, order[:streamed]))
        )
