"""The plan with the shortest update that fits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from mpipe.errors import UserError
from mpipe.model import Model
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import predict, update_seconds
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Plan
from mpipe.planner.search.layouts import Layouts
from mpipe.planner.search.pipeline import Bindings, PipelineSearch
from mpipe.planner.search.refine import refine, try_v_schedules
from mpipe.planner.search.replicas import ReplicaSearch

# Replicas and offload must earn their memory and their traffic, whose cost is the least certain.
_WORTHWHILE_GAIN = 0.99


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
    return best


def _finalists(costs: Costs, bindings: Bindings, effort: float) -> Iterator[Plan]:
    """Yields plans that fit, each faster than the one before until they are refined."""
    resident = _search(costs, bindings, (), effort, math.inf) if bindings.offload in ("auto", "none") else []
    yield from resident
    if bindings.offload == "none" or (resident and not _is_cramped(resident[-1], costs)):
        return
    to_beat = _WORTHWHILE_GAIN * predict(resident[-1], costs).seconds_per_update if resident else math.inf
    hopeful, *safe = _allowances(costs)
    found = _search(costs, bindings, hopeful, effort / 2 if resident else effort, to_beat) if any(hopeful) else []
    if not found or not predict(found[-1], costs).host_shortfall:
        yield from (plan for plan in found if predict(plan, costs).fits)
        return
    for allowances in safe:
        if found := _search(costs, bindings, allowances, effort / 2, to_beat):
            yield from found
            to_beat = predict(found[-1], costs).seconds_per_update


def _search(costs: Costs, bindings: Bindings, allowances: Sequence[int], effort: float, to_beat: float) -> list[Plan]:
    """Returns the best single pipeline, then replicas if they are better.

    A plan keeps to each rank's allowance, but those may add up to more than the machine has.
    """
    layouts, pipelines = Layouts(costs), PipelineSearch(costs, bindings, allowances)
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


def _is_cramped(plan: Plan, costs: Costs) -> bool:
    """Returns whether more room might make a faster plan. It cannot if every device could hold twice its part."""
    ranks = predict(plan, costs).ranks
    fullest = max(rank.peak_bytes for rank in ranks)
    return any(2 * (rank.peak_bytes or fullest) > rank.budget_bytes for rank in ranks)


def _allowances(costs: Costs) -> list[tuple[int, ...]]:
    """Returns what each rank may offload: first its machine's whole room, then shares of it that add up.

    Once every device is full, moving a cut only moves host memory from one rank to another. So nearly any
    shares fit if some do, and those that suit an even load are the ones to try.
    """
    devices, speeds = costs.profile.devices, Layouts(costs).speeds
    rooms = [costs.host_room(device.machine) if device.host else 0 for device in devices]
    state = sum(costs.workload.state_bytes(devices[0].precision))
    needs = [
        max(state * speed / sum(speeds) - 0.7 * device.budget_bytes, 0.01 * state / len(devices))
        for device, speed in zip(devices, speeds)
    ]

    def shared(weights: Sequence[float]) -> tuple[int, ...]:
        totals: dict[int, float] = defaultdict(float)
        for device, weight in zip(devices, weights):
            totals[device.machine] += weight * bool(device.host)
        return tuple(
            room and int(room * w / totals[device.machine]) for room, w, device in zip(rooms, weights, devices)
        )

    return [tuple(rooms), *dict.fromkeys([shared(needs), shared([1.0] * len(devices))])]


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
    recomputed = [unit.name in stage.recompute for stage, unit in units if unit.can_recompute and unit.runs_backward]
    places = {(stage.residency(each).of(unit.name), unit.can_stream) for stage, unit in units for each in stage.shards}
    offloads = {
        "auto": True,
        "none": all(place == "resident" for place, _ in places),
        "optimizer": not plan.streams and any(place == "optimizer" for place, _ in places),
        "all": all(place == "streamed" for place, can_stream in places if can_stream),
    }
    return (
        bindings.replicas in (None, len(plan.replicas))
        and all(bindings.stages in (None, replica.depth) for replica in plan.replicas)
        and all(bindings.tensor_parallel in (None, len(stage.shards)) for stage in stages)
        and {"auto": True, "none": not any(recomputed), "all": all(recomputed)}[bindings.recompute]
        and offloads[bindings.offload]
    )
