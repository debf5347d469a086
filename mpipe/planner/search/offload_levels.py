"""For one rank, what each level of offload saves on its device and costs, for all runs at once."""

from typing import Literal

import numpy as np

from mpipe.planner.cost.costs import Costs
from mpipe.planner.plan import DeviceGroup, Residency, Shard
from mpipe.planner.search.runs import RangeMax, Runs, running

Offload = Literal["auto", "none", "optimizer", "all"]
_NEVER = np.iinfo(np.int64).min // 2


class OffloadOrder:
    """The levels of offload of each run, which come in three phases.

    First the units that can be streamed give up their optimizer state, one after another. Then the others do,
    such as the large embedding, so that no more goes than must. Then the first ones are streamed.
    """

    def __init__(self, runs: Runs) -> None:
        self.runs, self.can_stream = runs, np.array([unit.can_stream for unit in runs.units])
        self.streamable, self.others = (runs.prefixes(tuple(each)) for each in (self.can_stream, ~self.can_stream))
        self.all_optimizer = self.streamable.shape[1] + self.others.shape[1] - 1
        """The last level of the second phase."""
        self.largest_streamed = RangeMax(runs.starts[:, None], self.streamable, len(runs.units))
        self.prefetch_buffers = np.minimum(self.sums(self.can_stream, self.streamable), 2)

    def sums(self, values: np.ndarray, stops: np.ndarray) -> np.ndarray:
        sums = running(values)
        return sums[stops] - sums[self.runs.starts, None]

    def by_level(self, offloading: np.ndarray, streaming: np.ndarray) -> np.ndarray:
        """Sums, by [run, level], the values of the units whose optimizer state is offloaded and of those streamed."""
        first = self.sums(offloading * self.can_stream, self.streamable)
        second = first[:, -1:] + self.sums(offloading * ~self.can_stream, self.others)
        return np.hstack([first, second, second[:, -1:] + self.sums(streaming * self.can_stream, self.streamable)])

    def streamed_until(self, runs: np.ndarray, levels: np.ndarray | int) -> np.ndarray:
        return self.streamable[runs, np.maximum(levels - self.all_optimizer - 1, 0)]


class OffloadLevels:
    """Its arrays are by [run, level]."""

    def __init__(
        self,
        order: OffloadOrder,
        costs: Costs,
        offload: Offload,
        share: float,
        group: DeviceGroup,
        shard: Shard,
        ram: int,
    ) -> None:
        """Takes the replica's share of the optimizer state, and the host RAM that the rank may use."""
        self.order, runs, device = order, order.runs, costs.profile.devices[shard.rank]
        states = np.array([costs.unit_state(group, shard, key, share) for key in runs.keys])[runs.key_of]
        weights, gradients, self._optimizer, _, owned = states.T
        moved, staged = order.by_level(self._optimizer, weights + gradients), order.by_level(owned, -owned)
        third = slice(order.all_optimizer + 1, None)
        streamed = staged[:, order.all_optimizer, None] - staged[:, third]
        on_host = moved + (staged > 0) * (costs.staging_bytes(shard.rank) + costs.host_scratch_bytes(shard.rank))
        on_host[:, third] += ((streamed > 0) & (staged[:, third] == 0)) * costs.host_scratch_bytes(shard.rank)
        largest = order.largest_streamed(np.stack([weights, gradients]) * order.can_stream)
        moved[:, third] -= order.prefetch_buffers * largest.sum(0)

        levels = np.arange(moved.shape[1])
        bound = {"auto": levels, "none": 0, "optimizer": order.all_optimizer, "all": levels[-1]}
        is_open = levels == bound[offload if device.host else "none"]
        self.relief = np.where(is_open & (on_host <= ram), moved, _NEVER)
        """The bytes that leave the device. It is far below zero for a level that is not open."""
        resident = device.step_seconds("resident")
        self.extra_step_seconds = staged * (device.step_seconds("optimizer") - resident)
        self.extra_step_seconds[:, third] += streamed * (device.step_seconds("streamed") - resident)

    def least_level(self, runs: np.ndarray, need: np.ndarray) -> np.ndarray:
        """Returns the first level that frees so many bytes, or else the one that frees most."""
        relief = self.relief[runs]
        return (relief >= np.minimum(np.maximum(need, _NEVER + 1), relief.max(1))[:, None]).argmax(1)

    def residency(self, start: int, stop: int, level: int) -> Residency:
        order, runs = self.order, self.order.runs
        run, width = runs.number[start, stop], order.streamable.shape[1]
        columns = (min(level, width - 1), min(max(level - width, 0), order.others.shape[1] - 1))
        ends = order.streamable[run, columns[0]], order.others[run, columns[1]], order.streamed_until(run, level)
        first, second, third = (end + start - runs.starts[run] for end in ends)
        streamed = frozenset(unit.name for unit in runs.units[start:third] if unit.can_stream)
        offloaded = frozenset(
            unit.name
            for index, unit in enumerate(runs.units[start:stop], start)
            if index < (first if unit.can_stream else second) and self._optimizer[index]
        )
        return Residency(offloaded - streamed, streamed)
