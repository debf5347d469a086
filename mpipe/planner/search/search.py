"""The plan with the shortest update that fits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from mpipe.errors import UserError
from mpipe.model import Model
from mpipe.model.storage import DEVICE, TIERS
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import Forecast, predict, update_seconds
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Plan
from mpipe.planner.search.allowances import disk_allowances, ram_allowances
from mpipe.planner.search.layouts import Layouts
from mpipe.planner.search.offload_levels import Allowance
from mpipe.planner.search.pipeline import Bindings, PipelineSearch
from mpipe.planner.search.refine import refine, try_v_schedules
from mpipe.planner.search.replicas import ReplicaSearch
from mpipe.planner.search.timed_orders import try_timed_orders

# Replicas and offload must earn their memory and their traffic, whose cost is the least certain.
_WORTHWHILE_GAIN = 0.99
# The disk wears out, so a plan that fits without it, or with less of it, must be clearly slower.
_WORTH_THE_WEAR = 0.9


def search(costs: Costs, bindings: Bindings, effort: float | None = None) -> Plan | None:
    """Returns None if nothing fits. `effort` limits the work, in steps of about a microsecond."""
    effort = effort or min(4e5 * max(len(costs.profile.devices) / 4, 1) ** 2, 2.5e6)
    if costs.workload.keeps_matrices_whole:
        bindings = replace(bindings, tensor_parallel=1)
    is_allowed = partial(obeys, bindings=bindings, model=costs.model)
    finalists = list(_finalists(costs, bindings, effort))
    best, to_beat = None, math.inf
    for finalist in finalists:
        plan = refine(finalist, costs, is_allowed, effort / 2 / len(finalists))
        plan = try_v_schedules(plan, costs, is_allowed, effort / 2 / len(finalists))
        if (seconds := update_seconds(plan, costs.workload.samples, costs)) < to_beat:
            best, to_beat = plan, _WORTHWHILE_GAIN * seconds
    return best and try_timed_orders(best, costs, is_allowed, min(4 * effort, 2.5e6))


def _finalists(costs: Costs, bindings: Bindings, effort: float) -> Iterator[Plan]:
    """Yields plans that fit, each faster than the one before until they are refined.

    Each further way to save memory is searched only if the best plan so far is short of what it saves.
    """
    best: Forecast | None = None

    def attempt(layouts: Layouts, allowances: Sequence[Allowance], effort: float, gain: float) -> list[Plan]:
        return _search(
            costs, bindings, layouts, allowances, effort, gain * best.seconds_per_update if best else math.inf
        )

    def kept(plans: list[Plan]) -> Iterator[Plan]:
        nonlocal best
        for forecast in (predict(plan, costs) for plan in plans):
            if forecast.fits:
                best = forecast
                yield forecast.plan

    may_chunk = costs.workload.mlp_chunk and bindings.recompute != "none"
    every_layouts = [Layouts(costs), *([Layouts(costs, costs.workload.mlp_chunk)] if may_chunk else [])]
    for layouts in every_layouts:
        if bindings.offload in ("auto", "none") and _is_cramped(best):
            yield from kept(attempt(layouts, (), effort, _WORTHWHILE_GAIN))
        if bindings.offload == "none" or not _is_cramped(best):
            continue
        hopeful, *safe = ram_allowances(costs)
        found = (
            attempt(layouts, hopeful, effort / 2 if best else effort, _WORTHWHILE_GAIN)
            if any(map(any, hopeful))
            else []
        )
        if not found or not predict(found[-1], costs).host_shortfall:
            yield from kept(found)
            continue
        before = best
        for allowances in safe:
            yield from kept(attempt(layouts, allowances, effort / 2, _WORTHWHILE_GAIN if best is before else 1.0))
    for weights_too in (False, True) if costs.profile.disks and bindings.offload != "none" else ():
        for layouts in every_layouts if _is_short_of_ram(best) else ():
            for allowances in disk_allowances(costs, weights_too):
                gain = _WORTHWHILE_GAIN if best and best.plan.uses_disk and not weights_too else _WORTH_THE_WEAR
                yield from kept(attempt(layouts, allowances, effort / 2, gain))


def _search(
    costs: Costs, bindings: Bindings, layouts: Layouts, allowances: Sequence[Allowance], effort: float, to_beat: float
) -> list[Plan]:
    """Returns the best single pipeline, then replicas if they are better.

    A plan keeps to each rank's allowance, but those may add up to more than the machine has.
    """
    pipelines = PipelineSearch(costs, bindings, allowances)
    single: list[Plan] = []
    seconds = to_beat
    if bindings.replicas in (None, 1):
        device_groups = layouts.device_groups(range(len(costs.profile.devices)), bindings.tensor_parallel)
        if found := pipelines.fastest(device_groups, costs.workload.samples, 1.0, effort, to_beat):
            single, seconds = [Plan((found[0],))], found[1]
    if bindings.replicas == 1:
        return single
    best = single
    replicas = ReplicaSearch(costs, bindings, layouts, pipelines, effort / 12)
    limit = pipelines.steps + (0.5 if allowances else 1.5) * effort
    for guess, grouping in replicas.promising_groupings():
        if math.isfinite(seconds) and (guess > seconds or pipelines.steps > limit):
            break
        for plan in replicas.plans(grouping, seconds):
            forecast = predict(plan, costs)
            if forecast.fits and forecast.seconds_per_update < seconds * _WORTHWHILE_GAIN:
                best, seconds = [*single, plan], forecast.seconds_per_update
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


def check_bindings(bindings: Bindings, workload: Workload, devices: int) -> None:
    """Refuses what no measurement could make possible."""
    model = workload.model
    bound = {name: value for name, value in vars(bindings).items() if isinstance(value, int)}
    if (needed := math.prod(bound.values())) > devices:
        request = " ".join(f"{name}={value}" for name, value in bound.items())
        raise UserError(f"{request} needs {needed} devices, and the run has {devices}. Lower it or leave it at auto.")
    if bound.get("stages", 1) > (units := len(model.units)):
        raise UserError(f"stages={bindings.stages} is more than the model's {units} units. Lower it.")
    if bound.get("tensor_parallel", 1) > model.widest_group:
        raise UserError(
            f"tensor_parallel={bindings.tensor_parallel} is more ranks than the model has to share out: it has "
            f"{len(model.whole.kv_heads)} attention heads, and each rank needs a whole one, an FFN column and a token."
        )
    if bound.get("tensor_parallel", 1) > 1 and workload.keeps_matrices_whole:
        raise UserError(
            f"optimizer={workload.optimizer.name} keeps statistics over whole matrices, which tensor_parallel would "
            "split. Leave tensor_parallel at auto, or choose another optimizer."
        )
    if bound.get("replicas", 1) > workload.samples:
        raise UserError(
            f"replicas={bindings.replicas} needs a sample for each, and an update has {workload.samples}. "
            "Raise batch_size or update_freq."
        )


def obeys(plan: Plan, bindings: Bindings, model: Model) -> bool:
    stages = [stage for replica in plan.replicas for stage in replica.stages]
    units = [(stage, model.units[name]) for stage in stages for name in stage.units]
    recomputed = [stage.recomputes(unit) for stage, unit in units if unit.can_recompute and unit.runs_backward]
    places = {(stage.residency(each).of(unit.name), unit.can_stream) for stage, unit in units for each in stage.shards}
    keeps_inputs = not any(stage.offloaded_inputs for stage in stages)
    offloads = {
        "auto": True,
        "none": keeps_inputs and all(place == "resident" for place, _ in places),
        "optimizer": keeps_inputs and not plan.streams and any(place != "resident" for place, _ in places),
        "all": all(TIERS[place].weights is not DEVICE for place, can_stream in places if can_stream),
    }
    return (
        bindings.replicas in (None, len(plan.replicas))
        and all(bindings.stages in (None, replica.depth) for replica in plan.replicas)
        and all(bindings.tensor_parallel in (None, len(stage.shards)) for stage in stages)
        and {"auto": True, "none": not any(recomputed), "all": all(recomputed)}[bindings.recompute]
        and offloads[bindings.offload]
    )
