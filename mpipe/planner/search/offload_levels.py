"""For one rank, what each level of offload saves on its device and costs, for all runs at once."""

from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from mpipe.model.storage import PREFETCH_BUFFERS
from mpipe.planner.cost.costs import Costs
from mpipe.planner.plan import DeviceGroup, Residency, Shard
from mpipe.planner.search.runs import RangeMax, Runs, running

Offload = Literal["auto", "none", "optimizer", "all"]
_Index = np.ndarray | slice | int
_Amounts = np.ndarray | float
_NEVER = np.iinfo(np.int64).min // 2
# A unit is outsized if it is so many times larger than the smallest ones that make up a quarter of all.
_OUTSIZED = 4


class OffloadOrder:
    """The levels of offload of each run, which come in four phases that each take their units one after another.

    The usual units give up their optimizer state, and then the others do, so that no more goes than must. Then the
    usual ones are streamed. Last come any as large as an embedding, since the largest sizes both prefetch buffers.
    """

    def __init__(self, runs: Runs) -> None:
        sizes = np.array([sum(each.elements for each in unit.tensors) if unit.can_stream else 0 for unit in runs.units])
        ordered = np.sort(sizes)
        usual = (sizes > 0) & (sizes <= _OUTSIZED * ordered[np.searchsorted(ordered.cumsum(), sizes.sum() / 4)])
        self.runs, self.in_phase = runs, np.stack([usual, ~usual, usual, (sizes > 0) & ~usual])
        self.stops = [runs.prefixes(tuple(own.tolist())) for own in self.in_phase]
        self._first_levels = running(np.array([stops.shape[1] for stops in self.stops]))
        self.all_optimizer = self._first_levels[2] - 1
        """The last level of the second phase."""
        self._largest = [RangeMax(runs.starts[:, None], stops, len(sizes)) for stops in self.stops[2:]]
        self._buffers = np.minimum(self.streamed(np.ones_like(sizes)), PREFETCH_BUFFERS)

    def by_level(self, offloading: np.ndarray, streaming: np.ndarray) -> np.ndarray:
        """Sums, by [run, level], the values of the units whose optimizer state is offloaded and of those streamed."""
        return self._sums(0, [offloading, offloading, streaming, streaming])

    def streamed(self, values: np.ndarray) -> np.ndarray:
        """Sums the values of the streamed units, for the levels of the last two phases."""
        return self._sums(2, [values, values])

    def prefetch_bytes(self, sizes: np.ndarray) -> np.ndarray:
        """Returns the buffers' bytes for the same levels, given the units' weights and gradients."""
        usual, outsized = (largest(sizes * own) for largest, own in zip(self._largest, self.in_phase[2:]))
        return self._buffers * np.concatenate([usual, np.maximum(usual[..., -1:], outsized)], -1).sum(0)

    def ends(self, runs: np.ndarray | int, levels: np.ndarray | int) -> list[np.ndarray]:
        """Returns for each phase the position at which the units that it has taken end."""
        phases = zip(self.stops, self._first_levels)
        return [stops[runs, np.clip(levels - first, 0, stops.shape[1] - 1)] for stops, first in phases]

    def _sums(self, first_phase: int, values: list[np.ndarray]) -> np.ndarray:
        parts, so_far = [], np.zeros((len(self.runs), 1), np.int64)
        for own, stops, each in zip(self.in_phase[first_phase:], self.stops[first_phase:], values):
            sums = running(own * each)
            parts.append(sums[stops] + (so_far - sums[self.runs.starts, None]))
            so_far = parts[-1][:, -1:]
        return np.hstack(parts)


class Allowance(NamedTuple):
    """The bytes that one rank may offload."""

    ram: int
    disk: int = 0
    weights_to_disk: bool = False
    """If false, the disk takes only optimizer state."""


class OffloadLevels:
    """Its arrays are by [run, level].

    What RAM cannot hold goes to the disk: first optimizer state, which moves once in an update, and then the weights
    and gradients of streamed units, which move in every pass.
    """

    def __init__(
        self,
        order: OffloadOrder,
        costs: Costs,
        offload: Offload,
        share: float,
        group: DeviceGroup,
        shard: Shard,
        allowance: Allowance,
    ) -> None:
        """Takes the replica's share of the optimizer state."""
        self.order, runs, device = order, order.runs, costs.profile.devices[shard.rank]
        self._allowance, self._disk = allowance, costs.disk(shard.rank) if allowance.disk else None
        by_key = [costs.unit_state(group, shard, key, share) for key in runs.keys]
        weights, gradients, self._optimizer, _, owned = np.array(by_key)[runs.key_of].T
        self._streamed = weights + gradients
        moved, staged = order.by_level(self._optimizer, self._streamed), order.by_level(owned, -owned)
        streaming, updates_any = slice(order.all_optimizer + 1, None), order.by_level(owned, 0 * owned) > 0
        staging = (staged > 0) * costs.staging_bytes(shard.rank)
        self._on_host = moved + staging + updates_any * costs.host_scratch_bytes(shard.rank)
        if self._disk:
            self._state = order.by_level(self._optimizer, 0 * owned)
            self._weights = (moved - self._state) * allowance.weights_to_disk
            bounce = costs.bounce_bytes(by_key) * allowance.weights_to_disk
            self._disk_buffers = updates_any * costs.staging_bytes(shard.rank, True) - staging + bounce
        moved[:, streaming] -= order.prefetch_bytes(np.stack([weights, gradients]))

        levels = np.arange(moved.shape[1])
        bound = {"auto": levels, "none": 0, "optimizer": order.all_optimizer, "all": levels[-1]}
        is_open = levels == bound[offload if device.host else "none"]
        self.takes_inputs = bool(device.host) and offload in ("auto", "all")
        self.relief = np.where(is_open & self.has_room(slice(None), slice(None), 0), moved, _NEVER)
        """The bytes that leave the device. It is far below zero for a level that is not open."""
        resident = device.step_seconds("resident")
        self.extra_step_seconds = staged * (device.step_seconds("optimizer") - resident)
        self.extra_step_seconds[:, streaming] += order.streamed(owned) * (device.step_seconds("streamed") - resident)

    def least_level(self, runs: np.ndarray, need: np.ndarray) -> np.ndarray:
        """Returns the first level that frees so many bytes, or else the one that frees most."""
        relief = self.relief[runs]
        return (relief >= np.minimum(np.maximum(need, _NEVER + 1), relief.max(1))[:, None]).argmax(1)

    def has_room(self, runs: _Index, levels: _Index, inputs: np.ndarray | int) -> np.ndarray:
        """Returns whether RAM and the disk hold these levels, beside so many bytes of offloaded inputs."""
        excess = self._excess(runs, levels, inputs)
        if not self._disk:
            return excess == 0
        movable = self._state[runs, levels] + self._weights[runs, levels]
        whole_units = np.minimum(excess + (self._optimizer + self._streamed).max(), movable)
        return (excess == 0) | ((excess <= movable) & (whole_units <= self._allowance.disk))

    def on_disk(self, runs: np.ndarray, levels: np.ndarray, inputs: np.ndarray) -> tuple[_Amounts, _Amounts]:
        """Returns the disk's seconds in a step, and the share of the streamed bytes that are on it."""
        if not self._disk:
            return 0.0, 0.0
        excess = self._excess(runs, levels, inputs)
        state = np.minimum(excess, self._state[runs, levels])
        return self._disk.seconds(state, state), (excess - state) / np.maximum(self._weights[runs, levels], 1)

    def residency(self, start: int, stop: int, level: int, inputs: int = 0) -> Residency:
        order, runs = self.order, self.order.runs
        run, names = runs.number[start, stop], runs.names[start:stop]
        reaches = np.array(order.ends(run, level)) - runs.starts[run]
        taken = order.in_phase[:, start:stop] & (np.arange(len(names)) < reaches[:, None])
        offloaded, streamed = taken[:2].any(0) & (self._optimizer[start:stop] > 0), taken[2:].any(0)
        sizes = np.concatenate([offloaded * self._optimizer[start:stop], streamed * self._streamed[start:stop]])
        state, weights = np.split((sizes > 0) & (running(sizes)[:-1] < self._excess(run, level, inputs)), 2)
        chosen = (offloaded & ~streamed, streamed, state & ~weights, weights)
        return Residency(*(frozenset(compress(names, own)) for own in chosen))

    def _excess(self, runs: _Index, levels: _Index, inputs: np.ndarray | int) -> np.ndarray:
        """Returns the bytes that must go to the disk."""
        over = self._on_host[runs, levels] + inputs - self._allowance.ram
        return (over > 0) * (over + (self._disk_buffers[runs, levels] if self._disk else 0))
