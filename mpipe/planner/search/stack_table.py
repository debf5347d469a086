"""What `StageTable` is to the decoder, for layers that all differ.

Its memory is an upper bound: all that a stage holds for the batches in flight, and then its largest temporaries.
Remedies are taken in order of seconds a byte until a run of layers fits.
"""

from typing import NamedTuple

import numpy as np

from mpipe.model.sequential.description import SequentialModel
from mpipe.model.spec import can_recompute, can_stream
from mpipe.planner.cost.costs import Costs, DeviceGroup
from mpipe.planner.plan import Residency, Stage
from mpipe.planner.search.offload_levels import Offload
from mpipe.planner.search.stage_table import Pace, Recompute

_RECOMPUTE, _OFFLOAD, _STREAM = range(3)


class StackRuns:
    def __init__(self, stack: SequentialModel) -> None:
        self.units, size = stack.units, len(stack.layers) + 1
        self.number = np.arange(size**2).reshape(size, size)
        """Of the run [start, stop)."""
        self.recomputable, self.streamable = (
            np.array([can(stack, unit) for unit in self.units]) for can in (can_recompute, can_stream)
        )


class _Choice(NamedTuple):
    """By the run's last unit."""

    seconds: np.ndarray
    step_seconds: np.ndarray
    taken: np.ndarray
    """[last, remedy, unit]"""


class StackTable:
    def __init__(
        self,
        runs: StackRuns,
        costs: Costs,
        site: DeviceGroup,
        pace: Pace,
        recompute: Recompute,
        offload: Offload,
        share: float,
        allowance: int | None,
    ) -> None:
        """Without an `allowance` of host RAM, nothing is offloaded."""
        self._runs, self._costs, self._site, self._pace, self._share = runs, costs, site, pace, share
        self._device, self._allowance = costs.profile.devices[site[0].rank], allowance or 0
        offload = offload if allowance is not None and self._device.host else "none"
        self._open = np.array([recompute != "none", offload != "none", offload in ("auto", "all")])
        self._forced = np.array([recompute == "all", offload in ("optimizer", "all"), offload == "all"])
        seconds, steps = np.full(runs.number.shape, np.inf), np.zeros(runs.number.shape)
        for start in range(len(runs.units)):
            choice = self._choose(start)
            stops = slice(start + 1, start + 1 + len(choice.seconds))
            seconds[start, stops], steps[start, stops] = choice[:2]
        self.seconds, self.step_seconds = seconds.ravel(), steps.ravel()

    def stage(self, site: DeviceGroup, start: int, stop: int) -> Stage:
        units = np.array(self._runs.units[start:stop])
        taken = self._choose(start).taken[stop - start - 1][:, : stop - start]
        recomputed, offloaded, streamed = (frozenset(units[chosen].tolist()) for chosen in taken)
        residency = Residency(offloaded - streamed, streamed)
        return Stage(tuple(units.tolist()), site, recomputed, (residency,) if any(residency) else ())

    def _choose(self, start: int) -> _Choice:
        costs, pace, device, (shard,) = self._costs, self._pace, self._device, self._site
        rank, units, states, seen = shard.rank, [], [], frozenset[str]()
        for unit in self._runs.units[start:]:
            if costs.unit_cost(shard, unit, 1) is None:
                break
            units.append(unit)
            states.append(costs.unit_state(self._site, shard, unit, self._share, seen & costs.shared_tensors(unit)))
            seen |= costs.shared_tensors(unit)
        if not units:
            return _Choice(np.zeros(0), np.zeros(0), np.zeros((0, 3, 0), bool))
        count, own = len(units), slice(start, start + len(units))
        forward, backward = np.array([costs.unit_seconds(self._site, unit, 1) for unit in units]).T
        held, inputs, transient = np.array([costs.layer_bytes(shard, unit, pace.group_size) for unit in units]).T
        weights, gradients, optimizer, _, owned = np.array(states).T
        copies, host = pace.in_flight * pace.group_size, device.host
        in_transit = [costs.layer_buffer_bytes(units[0], last, pace.in_flight, pace.group_size) for last in units]
        activations = copies * held.cumsum() + np.maximum.accumulate(transient) + in_transit
        scratch = np.maximum.accumulate([costs.step_bytes(rank, [unit], True) for unit in units])
        need = (weights + gradients + optimizer).cumsum() + activations + scratch
        need += costs.fixed_bytes(rank) - device.budget_bytes

        # Arrays are by [remedy, unit].
        saves = np.stack([copies * (held - inputs), optimizer, weights + gradients])
        is_open = (
            np.stack([self._runs.recomputable[own], optimizer > 0, self._runs.streamable[own]]) & self._open[:, None]
        )
        is_forced = is_open & self._forced[:, None]
        per_group, per_step = np.zeros((2, 3, count))
        per_group[_RECOMPUTE] = pace.group_size * forward
        if host:
            per_group[_STREAM] = [
                sum(costs.fetch_seconds(self._site, shard, u, 1, pace.group_size, False)) for u in units
            ]
            per_step[_OFFLOAD] = owned * (host.offloaded_step_seconds - device.step_seconds_per_parameter)
            per_step[_STREAM] = owned * (host.streamed_step_seconds - host.offloaded_step_seconds)
        price = np.maximum(pace.groups * per_group + per_step, 0) / np.maximum(saves, 1)
        price[_STREAM] = np.maximum(price[_STREAM], price[_OFFLOAD])  # A streamed unit's optimizer goes first.
        order = np.argsort(np.where(is_forced, -1, price), axis=None, kind="stable")
        order = order[(is_forced | is_open & (saves > 0)).ravel()[order]]
        remedy, unit_of = np.divmod(order, count)

        # From here they are by [last, step].
        usable = unit_of <= np.arange(count)[:, None]
        room = self._allowance - costs.staging_bytes(rank) - costs.host_scratch_bytes(rank)
        refused = (
            usable
            & (remedy != _RECOMPUTE)
            & ((usable * (remedy != _RECOMPUTE) * saves.ravel()[order]).cumsum(1) > room)
        )
        usable &= ~refused
        streams = usable & (remedy == _STREAM)
        berth = sum(np.maximum.accumulate(streams * sizes[unit_of], 1) for sizes in (weights, gradients))
        relief = (usable * saves.ravel()[order]).cumsum(1) - np.minimum(streams.cumsum(1), 2) * berth
        enough = np.hstack([np.zeros((count, 1)), relief]) >= need[:, None]
        enough[:, : is_forced.sum()] = False
        chosen = usable & (np.arange(len(order)) < enough.argmax(1)[:, None])
        fits = enough.any(1) & ~(refused & is_forced.ravel()[order]).any(1)

        taken = np.zeros((count, 3, count), bool)
        taken[:, remedy, unit_of] = chosen
        seconds = pace.group_size * (forward + backward).cumsum() + chosen @ per_group.ravel()[order]
        steps = owned.cumsum() * device.step_seconds_per_parameter + chosen @ per_step.ravel()[order]
        return _Choice(np.where(fits, seconds, np.inf), steps, taken)
