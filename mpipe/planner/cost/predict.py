"""The time and memory that a plan will take."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpipe.model.sequential.description import SequentialModel
from mpipe.planner.cost.activations import Moment, fullest_moment
from mpipe.planner.cost.costs import Costs, State
from mpipe.planner.cost.profile import ITEM_BYTES
from mpipe.planner.cost.simulate import Span, StageTimes, pipeline_seconds, pipeline_spans
from mpipe.planner.cost.sorts import CostKey
from mpipe.planner.plan import Plan, Replica, Shard, Stage


class Memory(NamedTuple):
    """What fills a rank at its peak, in bytes."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    """Saved for backward passes and deferred weight gradients, with those on their way to other stages."""
    working: int = 0
    """Temporaries of the unit or optimizer step in progress."""


@dataclass(frozen=True)
class RankForecast:
    memory: Memory
    budget_bytes: int
    busy: float
    """The share of an update that it spends computing."""
    offloaded_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory)


@dataclass(frozen=True)
class Forecast:
    seconds_per_update: float
    tokens_per_second: float
    host_bytes: int
    """On the machine that needs most."""
    host_shortfall: int
    """Offloaded bytes for which some machine has no room."""
    ranks: Sequence[RankForecast]

    @property
    def fits(self) -> bool:
        within_budgets = all(rank.peak_bytes <= rank.budget_bytes for rank in self.ranks)
        return within_budgets and not self.host_shortfall and math.isfinite(self.seconds_per_update)


class _Footprint(NamedTuple):
    """A rank's state, once it has been put in its places."""

    on_device: tuple[int, int, int]
    """Weights, gradients and optimizer state."""
    offloaded_bytes: int
    held_parameters: int
    step_seconds: float


def predict(plan: Plan, costs: Costs) -> Forecast:
    workload, devices = costs.workload, costs.profile.devices
    seconds, footprints = update_seconds(plan, workload.samples, costs), _footprints(plan, costs)
    fullest: dict[int, Moment] = {}
    busy = {rank: footprint.step_seconds for rank, footprint in footprints.items()}
    sharing, updated = _ranks_that_share(plan, costs), _updated_on_devices(plan, costs)
    for replica, samples in zip(plan.replicas, plan.split(workload.samples)):
        for stage in replica.stages:
            for shard in stage.shards:
                if shard.rank not in fullest:
                    fullest[shard.rank] = fullest_moment(replica, shard, max(samples, 1), costs)
                alone = _stage_seconds(
                    Stage(stage.units, (shard,), stage.recompute), replica.micro_batch_size, 1, costs
                )
                busy[shard.rank] += _full_micro_batches(replica, samples) * sum(alone)

    ranks, host, offloaded = [], Counter[int](), Counter[int]()
    for rank, device in enumerate(devices):
        memory, own = Memory(), footprints[rank].offloaded_bytes if rank in footprints else 0
        if rank in footprints:
            step = costs.step_bytes(rank, updated[rank], rank in sharing)
            total, transient = fullest[rank] if fullest[rank].total >= step else (step, step)
            memory = Memory(*footprints[rank].on_device, total - transient, transient + costs.fixed_bytes(rank))
        ranks.append(RankForecast(memory, device.budget_bytes, busy.get(rank, 0.0) / seconds, own))
        host[device.machine] += device.process_bytes + own + (sum(memory) if device.is_cpu else 0)
        offloaded[device.machine] += own
    shortfall = max(size - costs.host_room(machine) for machine, size in offloaded.items())
    tokens_per_second = workload.samples * workload.tokens_per_sample / seconds
    return Forecast(seconds, tokens_per_second, max(host.values()), max(shortfall, 0), ranks)


def update_seconds(plan: Plan, samples: int, costs: Costs) -> float:
    """The pipelines, then the exchange of what is shared, then the optimizer, which waits for the norm."""
    footprints = _footprints(plan, costs)
    pipelines = max(replica_seconds(*pair, costs) for pair in zip(plan.replicas, plan.split(samples)))
    step = max(footprint.step_seconds for footprint in footprints.values())
    return pipelines + _sharing_seconds(plan, footprints, costs) + step


def replica_seconds(replica: Replica, samples: int, costs: Costs) -> float:
    times = _stage_times(replica, costs)
    if len(times) == 1 and replica.group_size == 1:
        return (times[0].forward + times[0].backward) * _full_micro_batches(replica, samples)
    return pipeline_seconds(times, replica.groups(samples), replica.overlap) if times else math.inf


def _full_micro_batches(replica: Replica, samples: int) -> float:
    """A replica's share seldom divides evenly, and its last micro-batch is as much quicker as it is shorter."""
    is_plain = len(replica.stages) == 1 and replica.state_share < 1 and replica.group_size == 1
    return samples / replica.micro_batch_size if is_plain else replica.micro_batches(samples)


def predicted_spans(plan: Plan, costs: Costs) -> list[list[Span]]:
    """By rank."""
    by_rank: list[list[Span]] = [[] for _ in costs.profile.devices]
    for replica, samples in zip(plan.replicas, plan.split(costs.workload.samples)):
        fullness = _full_micro_batches(replica, samples) / max(replica.micro_batches(samples), 1)
        for span in pipeline_spans(_stage_times(replica, costs), replica.groups(samples), replica.overlap):
            for rank in replica.stages[span.stage].ranks:
                by_rank[rank].append(span._replace(start=fullness * span.start, stop=fullness * span.stop))
    return by_rank


def _stage_times(replica: Replica, costs: Costs) -> list[StageTimes]:
    """Empty if some unit cannot run."""
    size, group, stages = replica.micro_batch_size, replica.group_size, replica.stages
    times = []
    for index, stage in enumerate(stages):
        forward, backward = _stage_seconds(stage, size, group, costs)
        if math.isinf(forward):
            return []
        onward, back = (
            costs.send_seconds(stage.shards, stages[other].shards, size * group, stages[max(index, other)].units[0])
            if 0 <= other < len(stages)
            else 0.0
            for other in (index + 1, index - 1)
        )
        weights = _deferred_seconds(stage, size, costs) if stage.deferred else 0.0
        times.append(StageTimes(stage.ranks[0], forward, backward, onward, back, weights, stage.deferred))
    return times


def _deferred_seconds(stage: Stage, size: int, costs: Costs) -> float:
    def of_unit(shard: Shard, sort: CostKey) -> float:
        cost, deferral = costs.unit_cost(shard, sort, size), costs.deferral(shard, sort, size)
        return deferral.share * cost.backward_seconds if cost and deferral else 0.0

    counts = costs.count(stage.units).items()
    return max(sum(count * of_unit(shard, sort) for sort, count in counts) for shard in stage.shards)


def _stage_seconds(stage: Stage, size: int, group: int, costs: Costs) -> tuple[float, float]:
    """For one group, forward and backward."""
    forward = backward = 0.0
    recomputed = costs.count(stage.recompute)
    for sort, count in costs.count(stage.units).items():
        unit_forward, unit_backward = costs.unit_seconds(stage.shards, sort, size)
        forward += count * unit_forward
        backward += count * unit_backward + (unit_backward > 0) * recomputed[sort] * unit_forward
    if math.isinf(forward):
        return math.inf, math.inf
    waits = [(0.0, 0.0)]
    for shard, residency in zip(stage.shards, stage.residencies):
        each = [
            (count, *costs.fetch_seconds(stage.shards, shard, sort, size, group, is_recomputed))
            for is_recomputed, units in (
                (False, residency.streamed - stage.recompute),
                (True, residency.streamed & stage.recompute),
            )
            for sort, count in costs.count(units).items()
        ]
        waits.append((sum(n * onward for n, onward, _ in each), sum(n * back for n, _, back in each)))
    onward, back = max(waits, key=sum)
    return group * forward + onward, group * backward + back


def _footprints(plan: Plan, costs: Costs) -> dict[int, _Footprint]:
    parts: dict[int, list[list[tuple[State, int]]]] = defaultdict(lambda: [[], [], []])
    present: dict[int, frozenset[str]] = defaultdict(frozenset)
    for replica, stage, shard in plan.placements():
        counts = (costs.count(stage.units), *map(costs.count, stage.residency(shard)))
        for sort in counts[0]:
            shared = costs.shared_tensors(sort)
            state = costs.unit_state(stage.shards, shard, sort, replica.state_share, present[shard.rank] & shared)
            present[shard.rank] |= shared
            for own, count in zip(parts[shard.rank], counts):
                own += [(state, count[sort])] * (sort in count)
    return {rank: _footprint(rank, *counted, costs=costs) for rank, counted in parts.items()}


def _footprint(rank: int, *counted: list[tuple[State, int]], costs: Costs) -> _Footprint:
    """`counted` lists all its units, those whose optimizer state is offloaded, and those that are streamed."""
    device, (whole, offloaded, streamed) = costs.profile.devices[rank], map(State.total, counted)
    berths = min(sum(count for _, count in counted[2]), 2)
    weights, gradients = (
        whole[part] - streamed[part] + berths * max((state[part] for state, _ in counted[2]), default=0)
        for part in (0, 1)
    )
    optimizer = whole.optimizer_bytes - offloaded.optimizer_bytes - streamed.optimizer_bytes
    staged, at_home = offloaded.owned_parameters, streamed.owned_parameters
    on_host = offloaded.optimizer_bytes + streamed.bytes
    resident = whole.owned_parameters - staged - at_home
    seconds = resident * device.step_seconds_per_parameter
    if device.host and staged + at_home:
        on_host += costs.host_scratch_bytes(rank) + (staged > 0) * costs.staging_bytes(rank)
        seconds += staged * device.host.offloaded_step_seconds + at_home * device.host.streamed_step_seconds
    return _Footprint((weights, gradients, optimizer), on_host, whole.held_parameters, seconds)


def _updated_on_devices(plan: Plan, costs: Costs) -> dict[int, set[CostKey]]:
    """By rank."""
    sorts: dict[int, set[CostKey]] = defaultdict(set)
    for replica, stage, shard in plan.placements():
        if replica.state_share:
            offloaded, streamed = map(costs.count, stage.residency(shard))
            sorts[shard.rank].update(costs.count(stage.units) - offloaded - streamed)
    return sorts


def _tied_apart(replica: Replica, costs: Costs) -> bool:
    return costs.shares_tied_matrix and replica.stages[0].ranks != replica.stages[-1].ranks


def _shared_apart(stage: Stage, stack: SequentialModel) -> int:
    """The parameters that this stage shares with others."""
    own = {held for unit in stage.units for held in stack[unit].tensors if held.trained}
    return sum(math.prod(held.shape) for held in own if not set(stack.holders[held.name]) <= set(stage.units))


def _ranks_that_share(plan: Plan, costs: Costs) -> set[int]:
    return {
        shard.rank
        for replica, stage, shard in plan.placements()
        if len(plan.replicas) > 1
        or len(stage.shards) > 1
        or (costs.stack and any(map(costs.shared_tensors, stage.units)))
        or (_tied_apart(replica, costs) and stage in (replica.stages[0], replica.stages[-1]))
    }


def _sharing_seconds(plan: Plan, footprints: dict[int, _Footprint], costs: Costs) -> float:
    """Each shared parameter goes to its owner as an fp32 gradient and comes back as a weight."""
    devices, workload = costs.profile.devices, costs.workload
    loads = {}
    for replica, stage, shard in plan.placements():
        first, last = replica.stages[0], replica.stages[-1]
        if len(plan.replicas) > 1:
            elements = footprints[shard.rank].held_parameters
            peers = tuple(
                rank
                for other in plan.replicas
                if other is not replica
                for theirs in other.stages
                if theirs.units[0] in stage.units or stage.units[0] in theirs.units
                for rank in theirs.ranks
            )
        elif _tied_apart(replica, costs) and (stage is first or stage is last):
            elements, peers = len(shard.share.vocab) * workload.decoder.dim, (last if stage is first else first).ranks
        elif costs.stack and (apart := _shared_apart(stage, costs.stack)):
            elements, peers = apart, tuple(other.ranks[0] for other in replica.stages)
            if set(peers) == {shard.rank}:
                continue
        else:
            continue
        device = devices[shard.rank]
        link = costs.slowest_link((shard.rank,), peers)
        seconds = elements * (4 + ITEM_BYTES[workload.weight_precision(device.precision)]) / link.bytes_per_second
        seconds += 2 * math.ceil(elements / workload.bucket_elements) * link.latency_seconds
        leaves_machine = any(devices[peer].machine != device.machine for peer in peers)
        # The ranks of a machine queue for its one network link.
        loads[shard.rank] = (("machine", device.machine) if leaves_machine else ("rank", shard.rank), seconds)
    totals: dict[tuple[str, int], float] = defaultdict(float)
    for resource, seconds in loads.values():
        totals[resource] += seconds
    return max(totals.values(), default=0.0)
