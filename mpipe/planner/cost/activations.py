"""What a rank holds for the micro-batches in flight, at the moment when that is most."""

from typing import NamedTuple

from mpipe.model.spec import RECOMPUTABLE
from mpipe.planner.cost.costs import Costs
from mpipe.planner.plan import Replica, Shard, Stage
from mpipe.planner.schedule import Op, lead, training_actions


class Moment(NamedTuple):
    """In bytes."""

    total: int
    transient: int
    """The part of it that is the temporaries of the unit in progress."""


class _Passes(NamedTuple):
    """One group in one stage of a decoder, with no transfer under way. In bytes."""

    forward: Moment
    backward: Moment
    saved: int
    """From the forward pass until the backward pass."""
    deferred: int
    """From the backward pass until the weight gradients are computed."""
    catching_up: int
    """Temporaries while they are."""


def fullest_moment(replica: Replica, shard: Shard, samples: int, costs: Costs) -> Moment:
    """It is the whole budget if some unit cannot run."""
    own = [index for index, stage in enumerate(replica.stages) if shard in stage.shards]
    if costs.stack:
        moments = [moment for index in own if (moment := _in_layers(replica, index, shard, samples, costs))]
        if len(moments) == len(own):
            transient = max(moment.transient for moment in moments)
            return Moment(sum(moment.total - moment.transient for moment in moments) + transient, transient)
    else:
        passes = {i: each for i in own if (each := _passes(replica, replica.stages[i], shard, samples, costs))}
        if len(passes) == len(own) == 1:
            return _in_one_stage(replica, own[0], passes[own[0]], shard.rank, samples, costs)
        if len(passes) == len(own):
            return _in_several_stages(replica, passes, shard.rank, samples, costs)
    return Moment(*[costs.profile.devices[shard.rank].budget_bytes] * 2)


def _in_layers(replica: Replica, index: int, shard: Shard, samples: int, costs: Costs) -> Moment | None:
    """The bound that `StackTable` plans by."""
    stage, group = replica.stages[index], min(replica.group_size, samples)
    if any(costs.unit_cost(shard, unit, 1) is None for unit in stage.units):
        return None
    in_flight = min(lead(len(replica.stages) - 1 - index, replica.overlap), replica.groups(samples))
    sizes = [costs.layer_bytes(shard, unit, group) for unit in stage.units]
    held = sum(own[unit in stage.recompute] for unit, own in zip(stage.units, sizes))
    in_transit = costs.layer_buffer_bytes(stage.units[0], stage.units[-1], in_flight, group)
    transient = max(transient for _, _, transient in sizes)
    return Moment(in_flight * group * held + in_transit + transient, transient)


def _passes(replica: Replica, stage: Stage, shard: Shard, samples: int, costs: Costs) -> _Passes | None:
    size, sorts = replica.micro_batch_size, costs.sorts
    group, hidden = min(replica.group_size, replica.micro_batches(samples)), costs.hidden_bytes(shard.rank, size)
    # `before` is what the earlier units hold for this group. The backward moments count `deferred` against it.
    before, deferred, catching_up = 0, 0, 0
    forward, backward = [], []
    for unit in stage.units:
        cost = costs.unit_cost(shard, sorts[unit], size)
        if cost is None:
            return None
        backward_peak = cost.backward_peak_bytes
        if stage.deferred and sorts[unit] in RECOMPUTABLE:
            if (deferral := costs.deferral(shard, sorts[unit], size)) is None:
                return None
            deferred += deferral.held_bytes
            backward_peak, catching_up = deferral.backward_peak_bytes, max(catching_up, deferral.working_bytes)
        kept = hidden if unit in stage.recompute and sorts[unit] in RECOMPUTABLE else cost.held_bytes
        around = before + (group - 1) * costs.waiting_bytes(sorts[unit], kept, hidden)
        forward.append((around + cost.forward_peak_bytes, cost.forward_peak_bytes - cost.held_bytes))
        backward.append((around - deferred + backward_peak, backward_peak - cost.held_bytes, unit in costs.learning))
        before += group * kept
    fullest = max(Moment(total + learns * deferred, transient) for total, transient, learns in backward)
    return _Passes(Moment(*max(forward)), fullest, before, deferred, catching_up)


def _in_one_stage(replica: Replica, index: int, passes: _Passes, rank: int, samples: int, costs: Costs) -> Moment:
    """The peak falls inside one unit of one group, while other groups wait for their later passes."""
    stage, size, groups = replica.stages[index], replica.micro_batch_size, replica.groups(samples)
    group = min(replica.group_size, replica.micro_batches(samples))
    has_previous, has_next = index > 0, index < len(replica.stages) - 1
    sends, receives = (stage.units[end] in costs.learning for end in (0, -1))
    ahead = lead(len(replica.stages) - 1 - index, replica.overlap)
    buffers = costs.buffer_bytes(
        rank, size * group, replica.overlap, refills=groups > ahead, reaches_lead=groups >= ahead
    )
    during_forward = has_previous * sends * buffers.gradient_out + has_next * receives * buffers.gradient_in
    forward = Moment(*(part + during_forward for part in passes.forward))
    backward = Moment(*(part + has_previous * buffers.input_in for part in passes.backward))
    if passes.deferred:
        # By then the gradient is on its way, and the next message from either side has its buffer.
        arriving = (has_previous + has_next * receives) * costs.workload.hidden_elements(size) * costs.widest_item
        working = passes.catching_up + has_previous * sends * buffers.output + arriving
        backward = max(backward, Moment(passes.deferred + working, working))

    each, moments = passes.saved + has_next * buffers.output, []
    for owed in range(min(max(stage.deferred, 1), groups)):
        others = (min(ahead, groups - owed) - 1) * each + owed * passes.deferred
        total, transient = max(backward, forward) if not owed or groups - owed >= ahead else backward
        moments.append(Moment(others + total, transient))
    return max(moments)


def _in_several_stages(replica: Replica, own: dict[int, _Passes], rank: int, samples: int, costs: Costs) -> Moment:
    """They take turns, so this follows the schedule until it repeats itself."""
    stages, last = replica.stages, len(replica.stages) - 1
    at_once = replica.micro_batch_size * min(replica.group_size, replica.micro_batches(samples))
    sent = costs.hidden_bytes(rank, at_once)
    arriving = costs.workload.hidden_elements(at_once) * costs.widest_item
    gets_gradient = [index < last and stage.units[-1] in costs.learning for index, stage in enumerate(stages)]
    deferred = [stage.deferred for stage in stages]
    groups = min(replica.groups(samples), 2 * lead(last, replica.overlap) + max(deferred))
    held, fullest = 0, Moment(0, 0)
    for op, index, _ in training_actions(len(stages), groups, replica.overlap, deferred):
        sends_gradient = index > 0 and gets_gradient[index - 1]
        if op is Op.SEND_OUTPUT:
            held += arriving * (index + 1 in own)
        elif op is Op.SEND_GRADIENT:
            held += arriving * (index - 1 in own and sends_gradient)
        elif index not in own:
            continue
        elif op is Op.RELEASE_OUTPUT:
            held -= sent
        elif op is Op.RELEASE_GRADIENT:
            held -= sent * sends_gradient
        else:
            passes = own[index]
            if op is Op.FORWARD:
                taken, during, left = arriving * (index > 0), passes.forward, passes.saved + sent * (index < last)
            elif op is Op.BACKWARD:
                taken, during = passes.saved + arriving * gets_gradient[index], passes.backward
                left = passes.deferred + sent * sends_gradient
            else:
                taken, during, left = (
                    passes.deferred,
                    Moment(passes.deferred + passes.catching_up, passes.catching_up),
                    0,
                )
            fullest = max(fullest, Moment(held - taken + during.total, during.transient))
            held += left - taken
    return fullest
