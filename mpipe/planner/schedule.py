"""Schedules, as a single list of actions for the whole pipeline. The executor runs it, and the simulator replays it.

Each rank runs the actions that concern it in the list's order, and a transfer is one action for both of its
ends. So no two ranks can disagree about the order of their transfers, and the schedule finishes even if every
send blocks until it is received, which is all that NCCL promises.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from mpipe.model import Model
from mpipe.planner.order import Pass, micro_batches_in, passes_of
from mpipe.planner.plan import Replica


class Op(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    WEIGHTS = auto()
    """The weight gradients that a backward pass has deferred."""
    SEND_OUTPUT = auto()
    """The stage starts sending and the next one starts receiving. Neither waits."""
    SEND_GRADIENT = auto()
    RELEASE_OUTPUT = auto()
    """The sender waits until that transfer is done, and frees its buffer."""
    RELEASE_GRADIENT = auto()
    FETCH_FOR_FORWARD = auto()
    """The stage queues a pass's streamed units. Each is copied to the device once a prefetch buffer is free."""
    FETCH_FOR_BACKWARD = auto()
    REDUCE_GRADIENTS = auto()
    """The gradients of tied, replicated and data-parallel parameters are summed at their owners."""
    GRADIENT_NORM = auto()
    """Clipping and the overflow check follow this, and an update that is skipped ends here."""
    OPTIMIZER_STEP = auto()
    BROADCAST_WEIGHTS = auto()


PASSES = (Op.FORWARD, Op.BACKWARD, Op.WEIGHTS)
FETCHES = {Op.FORWARD: Op.FETCH_FOR_FORWARD, Op.BACKWARD: Op.FETCH_FOR_BACKWARD}
UPDATE = (Op.REDUCE_GRADIENTS, Op.GRADIENT_NORM, Op.OPTIMIZER_STEP, Op.BROADCAST_WEIGHTS)
"""Every rank of every replica takes these actions, after its last pass."""
EVERY_STAGE = -1


class Action(NamedTuple):
    op: Op
    stage: int
    micro_batch: int

    @property
    def peer(self) -> int:
        """The other end of a transfer. For any other action, this is its own stage."""
        return self.stage + (self.op is Op.SEND_OUTPUT) - (self.op is Op.SEND_GRADIENT)


@dataclass(frozen=True)
class Schedule:
    """All that the order of one replica's actions depends on."""

    lanes: tuple[int, ...]
    """For each stage, the first stage on the same ranks. The stages of a lane take turns."""
    overlap: bool = False
    deferred: tuple[int, ...] = ()
    frozen_stages: int = 0
    """So many stages come before the first that learns, and get no gradients."""
    streaming: frozenset[int] = frozenset()
    sends_shapes: bool = False
    """A header goes before each message, and the receiver waits for it."""
    order: str = ""

    @staticmethod
    def of(replica: Replica, model: Model) -> "Schedule":
        stages, ranks = replica.stages, [stage.shards[0].rank for stage in replica.stages]
        learns = [model.units[stage.units[-1]].runs_backward for stage in stages]
        return Schedule(
            tuple(map(ranks.index, ranks)),
            replica.overlap,
            tuple(stage.deferred if own else 0 for stage, own in zip(stages, learns)),
            learns.count(False),
            frozenset(i for i, stage in enumerate(stages) if any(each.streamed for each in stage.residencies)),
            not model.is_static,
            replica.order,
        )

    @property
    def settled(self) -> int:
        """After so many micro-batches, the pipeline repeats itself."""
        if self.order:
            return micro_batches_in(self.order)
        return 2 * lead(len(self.lanes) - 1, self.overlap) + max(self.deferred, default=0)

    def training(self, micro_batches: int) -> list[Action]:
        actions = (
            in_order(len(self.lanes), micro_batches, self.order)
            if self.order
            else one_forward_one_backward(len(self.lanes), micro_batches, self.overlap, self.deferred)
        )
        if self.frozen_stages:
            first = dict.fromkeys((Op.BACKWARD, Op.WEIGHTS), self.frozen_stages)
            first |= dict.fromkeys((Op.SEND_GRADIENT, Op.RELEASE_GRADIENT), self.frozen_stages + 1)
            actions = (action for action in actions if action.stage >= first.get(action.op, 0))
        return [*self._with_fetches(actions), *(Action(op, EVERY_STAGE, 0) for op in UPDATE)]

    def evaluation(self, micro_batches: int) -> list[Action]:
        return list(self._with_fetches(forward_only(len(self.lanes), micro_batches)))

    def _with_fetches(self, actions: Iterable[Action]) -> Iterable[Action]:
        """Puts each fetch before its lane's previous pass that streams, whose compute then hides the first copies."""
        if not self.streaming:
            return actions
        slots: list[list[Action]] = [[]]
        previous: dict[int, list[Action]] = {}
        for action in actions:
            if action.op in FETCHES and action.stage in self.streaming:
                lane = self.lanes[action.stage]
                previous.get(lane, slots[0]).append(Action(FETCHES[action.op], action.stage, action.micro_batch))
                previous[lane] = []
                slots.append(previous[lane])
            slots.append([action])
        return (action for slot in slots for action in slot)


def lead(later_stages: int, overlap: bool) -> int:
    """Returns the forward passes that a stage runs before its first backward pass, given enough micro-batches."""
    return 1 + later_stages * (2 if overlap else 1)


def one_forward_one_backward(
    stages: int, micro_batches: int, overlap: bool, deferred: Sequence[int] = ()
) -> Iterator[Action]:
    """Yields 1F1B. Time is cut into slots in which a stage alternates between a forward and a backward pass.

    Without `overlap`, a result is used in the slot after the one that made it, so its transfer is waited
    for. With it, a whole slot lies between the two, and the transfer runs beside that slot's compute.
    `deferred` is by stage. Weight gradients come after their slot's transfers, so that they hold none up.
    """
    hop, last = (2 if overlap else 1), stages - 1
    for slot in range(2 * (micro_batches + lead(last, overlap) - 1)):
        transfers, weights = [], list[Action]()
        for stage in range(stages):
            step, is_backward = divmod(slot - hop * stage, 2)
            index = step - (lead(last - stage, overlap) - 1) * is_backward
            if not 0 <= index < micro_batches:
                continue
            if not is_backward:
                yield Action(Op.FORWARD, stage, index)
                if stage < last:
                    transfers.append(Action(Op.SEND_OUTPUT, stage, index))
                continue
            if stage < last:
                yield Action(Op.RELEASE_OUTPUT, stage, index)
            if stage > 0 and index > 0:
                yield Action(Op.RELEASE_GRADIENT, stage, index - 1)
            yield Action(Op.BACKWARD, stage, index)
            if stage > 0:
                transfers.append(Action(Op.SEND_GRADIENT, stage, index))
            if deferred and deferred[stage]:
                oldest = index + 1 - deferred[stage]
                due = range(max(oldest, 0), micro_batches if index == micro_batches - 1 else oldest + 1)
                weights += (Action(Op.WEIGHTS, stage, each) for each in due)
        yield from transfers + weights
    if micro_batches:
        yield from (Action(Op.RELEASE_GRADIENT, stage, micro_batches - 1) for stage in range(1, stages))


def in_order(stages: int, micro_batches: int, order: str) -> Iterator[Action]:
    """Yields these passes with their transfers.

    With fewer micro-batches than the order is for, it leaves the others out. With more, it drains the pipeline and
    begins again. So no update takes more memory than one that the order is for.
    """
    last, at_once = stages - 1, micro_batches_in(order)
    for first in range(0, micro_batches, at_once):
        stop, done = min(first + at_once, micro_batches), Counter[Pass]()
        for kind, stage in passes_of(order):
            index = first + done[kind, stage]
            done[kind, stage] += 1
            if index >= stop:
                continue
            if kind == "F":
                yield Action(Op.FORWARD, stage, index)
                if stage < last:
                    yield Action(Op.SEND_OUTPUT, stage, index)
            elif kind == "B":
                if stage < last:
                    yield Action(Op.RELEASE_OUTPUT, stage, index)
                if stage > 0 and index > first:
                    yield Action(Op.RELEASE_GRADIENT, stage, index - 1)
                yield Action(Op.BACKWARD, stage, index)
                if stage > 0:
                    yield Action(Op.SEND_GRADIENT, stage, index)
            else:
                yield Action(Op.WEIGHTS, stage, index)
        yield from (Action(Op.RELEASE_GRADIENT, stage, stop - 1) for stage in range(1, stages))


def forward_only(stages: int, micro_batches: int) -> Iterator[Action]:
    """Yields forward passes only. A stage holds one output at most, so this needs less memory than training."""
    for slot in range(micro_batches + stages):
        for stage in range(stages):
            if stage < stages - 1 and 0 < slot - stage <= micro_batches:
                yield Action(Op.RELEASE_OUTPUT, stage, slot - stage - 1)
            if 0 <= slot - stage < micro_batches:
                yield Action(Op.FORWARD, stage, slot - stage)
        for stage in range(stages - 1):
            if 0 <= slot - stage < micro_batches:
                yield Action(Op.SEND_OUTPUT, stage, slot - stage)
