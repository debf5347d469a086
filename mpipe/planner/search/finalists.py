"""The plans that are worth refining: the fastest with each way to save memory."""

import math
import sys
from collections.abc import Iterator, Sequence

from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import Forecast, predict
from mpipe.planner.plan import Plan
from mpipe.planner.search.allowances import disk_allowances, frugal_allowances, ram_allowances
from mpipe.planner.search.bounds import least_offloaded_bytes, offload_room
from mpipe.planner.search.layouts import Layouts
from mpipe.planner.search.offload_levels import Allowance
from mpipe.planner.search.pipeline import Bindings, PipelineSearch
from mpipe.planner.search.replicas import ReplicaSearch
from mpipe.planner.search.runs import Runs

# Replicas and offload must earn their memory and their traffic, whose cost is the least certain.
WORTHWHILE_GAIN = 0.99
# The disk wears out, so a plan that fits without it, or with less of it, must be clearly slower.
_WORTH_THE_WEAR = 0.9
# A step of a search with offload takes about as long as so many of one without.
_OFFLOAD_STEP = 2
# A search with less effort than this may not have come to the few plans that fit.
_ENOUGH_TO_GIVE_UP = 5e5


class Finalists:
    def __init__(self, runs: Runs, costs: Costs, bindings: Bindings, effort: float) -> None:
        """With no effort, each search ends at the first plan that fits."""
        self._runs, self._costs, self._bindings, self._effort = runs, costs, bindings, effort
        self._ranks = range(len(costs.profile.devices))
        self._may_use_disk = bool(costs.profile.disks) and bindings.offload != "none"
        self._best: Forecast | None = None
        self._best_layouts = Layouts(costs)
        self.steps = 0.0

    def ever_faster(self) -> Iterator[Plan]:
        """Yields plans that fit, each faster than the one before until they are refined.

        Each further way to save memory is searched only if the best plan so far is short of what it saves.
        """
        costs, bindings = self._costs, self._bindings
        may_chunk = costs.workload.mlp_chunk and bindings.recompute != "none"
        every_layouts = [Layouts(costs), *([Layouts(costs, costs.workload.mlp_chunk)] if may_chunk else [])]
        for layouts in every_layouts:
            if bindings.offload in ("auto", "none") and _is_cramped(self._best):
                yield from self._kept(layouts, self._faster(layouts, (), self._effort, WORTHWHILE_GAIN))
            if bindings.offload != "none" and _is_cramped(self._best):
                yield from self._with_ram(layouts)
        for weights_too in (False, True) if self._may_use_disk else ():
            for layouts in every_layouts if _is_short_of_ram(self._best) else ():
                for allowances in disk_allowances(costs, weights_too):
                    wears_already = self._best and self._best.plan.uses_disk and not weights_too
                    gain = WORTHWHILE_GAIN if wears_already else _WORTH_THE_WEAR
                    yield from self._kept(layouts, self._faster(layouts, allowances, self._effort / 2, gain))

    def within_ram(self, most_bytes: int, to_beat: float) -> Plan | None:
        """Returns the fastest plan that offloads some state or inputs, but no more than this on any machine."""
        if most_bytes <= 0:
            return None
        plans = self._search(self._best_layouts, frugal_allowances(self._costs, most_bytes), self._effort / 2, to_beat)
        return next((plan for plan in reversed(plans) if predict(plan, self._costs).fits), None)

    def _with_ram(self, layouts: Layouts) -> Iterator[Plan]:
        hopeful, *safe = ram_allowances(self._costs)
        if not any(map(any, hopeful)):
            return
        found = self._faster(layouts, hopeful, self._effort / 2 if self._best else self._effort, WORTHWHILE_GAIN)
        if not found or not predict(found[-1], self._costs).host_shortfall:
            yield from self._kept(layouts, found)
            return
        before = self._best
        for allowances in safe:
            gain = WORTHWHILE_GAIN if self._best is before else 1.0
            yield from self._kept(layouts, self._faster(layouts, allowances, self._effort / 2, gain))

    def _kept(self, layouts: Layouts, plans: list[Plan]) -> Iterator[Plan]:
        for forecast in (predict(plan, self._costs) for plan in plans):
            if forecast.fits:
                self._best, self._best_layouts = forecast, layouts
                yield forecast.plan

    def _faster(self, layouts: Layouts, allowances: Sequence[Allowance], effort: float, gain: float) -> list[Plan]:
        if self._best:
            return self._search(layouts, allowances, effort, gain * self._best.seconds_per_update)
        # With nothing to beat, a search goes on until it has a plan. On many devices the disk's is found far sooner.
        disk_is_next = self._may_use_disk and not any(each.disk for each in allowances)
        may_give_up = disk_is_next and effort >= _ENOUGH_TO_GIVE_UP
        return self._search(layouts, allowances, effort, sys.float_info.max if may_give_up else math.inf)

    def _search(self, layouts: Layouts, allowances: Sequence[Allowance], effort: float, to_beat: float) -> list[Plan]:
        """Returns the best single pipeline, then replicas if they are better.

        A plan keeps to each rank's allowance, but those may add up to more than the machine has.
        """
        costs, bindings = self._costs, self._bindings
        room = offload_room(costs, self._ranks, any(each.disk for each in allowances))
        if least_offloaded_bytes(costs, self._ranks) > min(sum(each.ram + each.disk for each in allowances), room):
            return []
        pipelines = PipelineSearch(self._runs, costs, bindings, allowances)
        single: list[Plan] = []
        seconds = to_beat
        if bindings.replicas in (None, 1):
            device_groups = layouts.device_groups(self._ranks, bindings.tensor_parallel)
            if found := pipelines.fastest(device_groups, costs.workload.samples, 1.0, effort, to_beat):
                single, seconds = [Plan((found[0],))], found[1]
        best = single
        replicas = ReplicaSearch(costs, bindings, layouts, pipelines, effort / 12)
        limit = pipelines.steps + (0.5 if allowances else 1.5) * effort
        for guess, grouping in replicas.promising_groupings() if bindings.replicas != 1 else ():
            if math.isfinite(seconds) and (guess > seconds or pipelines.steps >= limit):
                break
            for plan in replicas.plans(grouping, seconds):
                forecast = predict(plan, costs)
                if forecast.fits and forecast.seconds_per_update < seconds * WORTHWHILE_GAIN:
                    best, seconds = [*single, plan], forecast.seconds_per_update
        self.steps += pipelines.steps * (_OFFLOAD_STEP if allowances else 1)
        return best


def _is_cramped(best: Forecast | None) -> bool:
    """Returns whether more room might make a faster plan. It cannot if every device could hold twice its part."""
    if best is None or any(stage.offloads for _, stage, _ in best.plan.placements()):
        return True
    fullest = max(rank.peak_bytes for rank in best.ranks)
    return any(2 * (rank.peak_bytes or fullest) > rank.budget_bytes for rank in best.ranks)


def _is_short_of_ram(best: Forecast | None) -> bool:
    if best is None:
        return True
    room = sum(map(best.costs.host_room, best.costs.profile.disks))
    return _is_cramped(best) and 2 * sum(rank.offloaded_bytes for rank in best.ranks) >= room
