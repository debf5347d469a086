"""For one device group, the cheapest recomputation and offload with which each run of units fits.

Its memory is a closed form of the simulator's for a rank with one stage, and never less. Tests hold the two together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from mpipe.planner.plan import DeviceGroup, Stage
from mpipe.planner.search.offload_levels import OffloadLevels
from mpipe.planner.search.run_costs import ABSENT, RankCosts, RunCosts
from mpipe.planner.search.runs import running


@dataclass(frozen=True)
class Pace:
    """What a stage's place in a schedule means for its memory and time. The counts are of groups."""

    micro_batch_size: int
    group_size: int
    overlap: bool
    in_flight: int
    refills: bool
    """Forward passes follow the first backward pass."""
    reaches_lead: bool
    """The warm-up is whole."""
    groups: int
    """Those of an update. It weighs recomputation against offload, so it is 1 where there is none."""


class StageTable:
    """Choices of what to recompute are by [class, run], as the position at which each class's recomputed units end."""

    def __init__(self, costs: RunCosts, pace: Pace, offloads: Sequence[OffloadLevels] = ()) -> None:
        """Offloads nothing unless it is given the levels of each rank."""
        self._costs, self._runs, self._pace, self._offloads = costs, costs.runs, pace, offloads
        self._excess, count = [self._over_budget(rank) for rank in costs.ranks], len(costs.runs)
        self.seconds = np.full(count + 1, np.inf)
        """One group's forward and backward time, by run number. It is infinite where the run does not fit."""
        self.step_seconds = np.zeros(count + 1)
        self._recomputed, self._levels = np.zeros((2, count), np.int64), np.zeros((len(costs.ranks), count), np.int64)
        self._offloaded_inputs = self._runs.starts.copy()
        """The position at which the units whose inputs are offloaded end."""
        self._can_offload_input, self._inputs_before = costs.can_offload_input, running(costs.can_offload_input)
        self._buffer_bytes = [pace.in_flight * pace.group_size * rank.input_buffer_bytes for rank in costs.ranks]
        if offloads:
            self._weigh_offload(costs.runnable)
            if costs.costs.workload.is_long and all(own.takes_inputs for own in offloads):
                self._weigh_offloading_inputs(costs.runnable)
        else:
            self._consider(costs.runnable, self._levels[:, costs.runnable])
        self._in_class = costs.in_class
        del self._costs, self._excess  # A search keeps many tables, and these are most of each.

    def stage(self, group: DeviceGroup, start: int, stop: int) -> Stage:
        """Returns the stage for this table's own device group, or for one just like it."""
        runs, number = self._runs, self._runs.number[start, stop]
        ends = self._recomputed[:, number] - runs.starts[number] + start
        chosen = [start + np.flatnonzero(own[start:end]) for own, end in zip(self._in_class, ends)]
        recompute = frozenset(runs.names[index] for own in chosen for index in own.tolist())
        end = self._offloaded_inputs[number] - runs.starts[number] + start
        inputs = frozenset(compress(runs.names[start:end], self._can_offload_input[start:end]))
        ranks = zip(self._offloads, self._levels[:, number], self._buffer_bytes)
        places = tuple(own.residency(start, stop, level, len(inputs) * size) for own, level, size in ranks)
        return Stage(runs.names[start:stop], group, recompute, places if any(map(any, places)) else (), 0, inputs)

    def _over_budget(self, rank: RankCosts) -> np.ndarray:
        """Returns the excess bytes by [peak, run], with nothing recomputed or offloaded."""
        pace = self._pace
        leaving, early_input = pace.refills * rank.sent_gradient, (pace.overlap and pace.refills) * rank.arriving_input
        early_gradient = (pace.overlap and pace.reaches_lead) * rank.arriving_gradient
        passes = np.maximum(rank.forward + (leaving + early_gradient), rank.backward + early_input)
        # Recomputing saves most between the passes, so that moment counts only where it starts as the fullest.
        between = rank.between_passes + leaving + early_input
        peaks = np.vstack([passes, np.where(between > passes.max(0), between, ABSENT)])
        return peaks + ((pace.in_flight - 1) * (rank.held + rank.sent_output) - rank.room)

    def _weigh_offload(self, runs: np.ndarray) -> None:
        """Tries a few corners. Time is nearly linear in both remedies, so the best mixture lies at one of them."""

        def levels_for(cheap: bool, dear: bool) -> np.ndarray:
            needs = (self._need(index, runs, self._ends(runs, cheap, dear)) for index in range(len(self._offloads)))
            return np.stack([own.least_level(runs, need) for own, need in zip(self._offloads, needs)])

        least = levels_for(True, True)
        self._consider(runs, least)
        if self._costs.recompute == "auto":
            recomputes = (self._recomputed[:, runs] > self._runs.starts[runs]).any(0)
            runs, least = runs[recomputes], least[:, recomputes]
            most = levels_for(False, False)
            unstreamed = np.minimum(np.maximum(self._offloads[0].order.all_optimizer, least), most)
            tried = [least]
            for levels in (most, unstreamed, levels_for(True, False), levels_for(False, True)):
                new = np.all([(levels != earlier).any(0) for earlier in tried], axis=0)
                self._consider(runs[new], levels[:, new])
                tried.append(levels)

    def _weigh_offloading_inputs(self, runs: np.ndarray) -> None:
        """Recomputes all, offloads the fewest inputs with which a run fits, and leaves any rest to the levels."""
        offloads = list(enumerate(self._offloads))
        runs = runs[
            np.any([self._need(index, runs, self._ends(runs, True, True)) > 0 for index, _ in offloads], axis=0)
        ]
        everything, (low, high) = self._ends(runs, True, True), self._ends(runs, False, True)
        lowest = [own.relief[runs, own.least_level(runs, 0 * runs)] for _, own in offloads]
        while (low < high).any():
            middle = (low + high) // 2
            fits = np.all(
                [self._need(index, runs, everything, middle) <= lowest[index] for index, _ in offloads], axis=0
            )
            low, high = np.where(fits, low, np.minimum(middle + 1, high)), np.where(fits, middle, high)
        levels = [own.least_level(runs, self._need(index, runs, everything, high)) for index, own in offloads]
        self._consider(runs, np.stack(levels), high)

    def _ends(self, runs: np.ndarray, *wholly: bool) -> np.ndarray:
        return np.stack([(self._runs.stops if each else self._runs.starts)[runs] for each in wholly])

    def _consider(self, runs: np.ndarray, levels: np.ndarray, inputs: np.ndarray | None = None) -> None:
        """Keeps these levels of offload for the runs that they make faster, with the least recomputation.

        If it is given the position at which the offloaded inputs end, it recomputes everything.
        """
        costs, everything = self._costs, self._ends(runs, True, True)
        reliefs = [own.relief[runs, each] for own, each in zip(self._offloads, levels)] or list(levels)
        fits = np.all([self._need(i, runs, everything, inputs) <= each for i, each in enumerate(reliefs)], axis=0)
        ends = self._runs.starts[runs] if inputs is None else inputs
        count = self._inputs_before[ends] - self._inputs_before[self._runs.starts[runs]]
        for own, each, size in zip(self._offloads, levels, self._buffer_bytes) if inputs is not None else ():
            fits &= own.has_room(runs, each, count * size)
        runs, levels, ends, count = runs[fits], levels[:, fits], ends[fits], count[fits]
        reliefs = [each[fits] for each in reliefs]
        recomputed = self._ends(runs, *[costs.recompute == "all" or inputs is not None] * 2)
        if costs.recompute == "auto" and inputs is None:
            excesses = [excess.take(runs, 1) - relief for excess, relief in zip(self._excess, reliefs)]
            if (tight := np.flatnonzero(np.any([(each > 0).any(0) for each in excesses], axis=0))).size:
                recomputed[:, tight] = self._cheapest(runs[tight], [each[:, tight] for each in excesses])
        starts = self._runs.starts[runs]
        again = sum(own[ends] - own[starts] for own, ends in zip(costs.recompute_seconds, recomputed))
        seconds, steps = costs.plain_seconds[runs] + again, [rank.step_seconds[runs] for rank in costs.ranks]
        if self._offloads:
            stalls = []
            for index, (own, each) in enumerate(zip(self._offloads, levels)):
                disk_seconds, on_disk = own.on_disk(runs, each, count * self._buffer_bytes[index])
                steps[index] = np.maximum(steps[index] + own.extra_step_seconds[runs, each], disk_seconds)
                stalls.append((1 - on_disk) * self._stalls(index, runs, each, recomputed, False))
                stalls[-1] += on_disk * self._stalls(index, runs, each, recomputed, True) if np.any(on_disk) else 0.0
                stalls[-1] += self._input_stalls(index, runs, ends) if inputs is not None else 0.0
            seconds += np.max(stalls, axis=0)
        step, groups = np.max(steps, axis=0), self._pace.groups
        better = groups * seconds + step < groups * self.seconds[runs] + self.step_seconds[runs]
        kept = runs[better]
        self.seconds[kept], self.step_seconds[kept] = seconds[better], step[better]
        self._recomputed[:, kept], self._levels[:, kept] = recomputed[:, better], levels[:, better]
        self._offloaded_inputs[kept] = ends[better]

    def _input_stalls(self, index: int, runs: np.ndarray, ends: np.ndarray) -> np.ndarray:
        costs = self._costs
        by_key = [
            sum(costs.costs.input_seconds(costs.group, costs.group[index], key, costs.size)) for key in self._runs.keys
        ]
        sums = costs.group_size * running(costs.can_offload_input * np.array(by_key)[self._runs.key_of])
        return sums[ends] - sums[self._runs.starts[runs]]

    def _stalls(
        self, index: int, runs: np.ndarray, levels: np.ndarray, recomputed: np.ndarray, is_on_disk: bool
    ) -> np.ndarray:
        """Returns the time for which a rank waits for its streamed units."""
        costs, order, starts = self._costs, self._offloads[index].order, self._runs.starts[runs]
        if (levels <= order.all_optimizer).all():
            return np.zeros(len(runs))
        fetch = partial(costs.costs.fetch_seconds, costs.group, costs.group[index])
        by_key = [
            [sum(fetch(key, costs.size, costs.group_size, again, is_on_disk)) for key in self._runs.keys]
            for again in (False, True)
        ]
        plain, with_recompute = np.array(by_key)[:, self._runs.key_of]
        values, stalls = np.vstack([plain, costs.in_class * (with_recompute - plain)]), np.zeros(len(runs))
        for own, streamed in zip(order.in_phase[2:], order.ends(runs, levels)[2:]):
            sums, ends = running(own * values), np.vstack([streamed, np.minimum(recomputed, streamed)])
            stalls += (np.take_along_axis(sums, ends, 1) - sums[:, starts]).sum(0)
        return stalls

    def _need(
        self, index: int, runs: np.ndarray, recomputed: np.ndarray, inputs: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns a rank's bytes over budget once these units are recomputed, and these inputs offloaded."""
        rank, excess, starts = self._costs.ranks[index], self._excess[index].take(runs, 1), self._runs.starts[runs]
        peak_at, group = self._costs.peak_at.take(runs, 1), self._pace.group_size
        remedies = list(zip(rank.savings, recomputed))
        if inputs is not None:
            remedies.append((rank.input_savings, inputs))
            excess += (inputs > starts) * rank.input_buffer_bytes  # The next one comes back while one is in use.
        for number, (savings, ends) in enumerate(remedies):
            # A unit ahead of the peak saves a copy for each group in flight, and a later one saves one fewer.
            first, saved = savings[starts], savings[ends]
            excess -= group * (
                (self._pace.in_flight - 1) * (saved - first) + np.minimum(saved, savings[peak_at]) - first
            )
            if group > 1 and number < len(recomputed):  # The unit at the peak also saves in the rest of its own group.
                excess -= (ends > peak_at) * self._own_savings(rank, number)[:, None]
        return np.maximum(excess.max(0), rank.update_excess[runs])

    def _own_savings(self, rank: RankCosts, number: int) -> np.ndarray:
        return (self._costs.class_of_peak == number) * (self._pace.group_size - 1) * rank.least_saving

    def _cheapest(self, runs: np.ndarray, excesses: list[np.ndarray]) -> np.ndarray:
        """Finds for each number of cheap units the fewest dear ones that make up the rest, and takes the fastest."""
        costs, group, in_flight = self._costs, self._pace.group_size, self._pace.in_flight
        starts, stops = self._runs.starts[runs, None], self._runs.stops[runs, None]
        cheap = self._runs.prefixes(tuple(costs.in_class[0].tolist()))[runs]
        dear = np.broadcast_to(starts, cheap.shape)

        def dear_savings(missing: np.ndarray, ahead: np.ndarray) -> np.ndarray:
            if in_flight == 1:
                return np.where(missing <= ahead, missing, np.inf)
            return np.maximum(missing / in_flight, (missing - ahead) / (in_flight - 1))

        for rank, excess in zip(costs.ranks, excesses):
            savings, own = rank.savings.astype(float), [self._own_savings(rank, number) / group for number in (0, 1)]
            first, needed = savings[:, starts], np.zeros(cheap.shape)
            saved = savings[0][cheap] - first[0]
            elsewhere = (in_flight - 1) * saved
            for peak in np.flatnonzero((excess > 0).any(1)):
                at = costs.peak_at[peak, runs, None]
                ahead = savings[:, at] - first
                missing = excess[peak, :, None] / group - elsewhere - np.minimum(saved, ahead[0])
                if own[0][peak]:
                    missing -= own[0][peak] * (cheap > at)
                least = dear_savings(missing, ahead[1])
                if own[1][peak]:
                    with_its_own = dear_savings(missing - own[1][peak], ahead[1])
                    least = np.minimum(least, np.maximum(with_its_own, savings[1][at + 1] - first[1]))
                np.maximum(needed, least, out=needed)
            dear = np.maximum(dear, np.searchsorted(savings[1], first[1] + needed))
        seconds = costs.recompute_seconds[0][cheap] + costs.recompute_seconds[1].take(dear, mode="clip")
        seconds[dear > stops] = np.inf
        best = np.arange(len(runs)), seconds.argmin(1)
        # The caller has seen that recomputing everything fits, which rounding may have hidden here.
        return np.where(np.isfinite(seconds[best]), np.stack([cheap[best], dear[best]]), stops.T)
