"""Times a pipeline by replaying the very actions that the executor runs."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from mpipe.planner.schedule import PASSES, Action, Op, lead, training_actions


class StageTimes(NamedTuple):
    """Seconds for one micro-batch."""

    lane: int
    """Stages in one lane share their ranks, and so take turns."""
    forward: float
    backward: float
    send_output: float
    send_gradient: float
    weights: float = 0.0
    """What it takes out of the backward pass, if it defers any."""
    deferred: int = 0

    def of(self, op: Op) -> float:
        return self.forward if op is Op.FORWARD else self.weights if op is Op.WEIGHTS else self.backward - self.weights


class Span(NamedTuple):
    """One stage's pass over a group, in seconds from the update's start."""

    stage: int
    group: int
    op: Op
    start: float
    stop: float


def busy_seconds(spans: Sequence[Span]) -> float:
    return sum(span.stop - span.start for span in spans)


def pipeline_spans(stages: Sequence[StageTimes], micro_batches: int, overlap: bool) -> list[Span]:
    spans: list[Span] = []
    _replay(stages, _actions(tuple(stage.deferred for stage in stages), micro_batches, overlap), spans)
    return spans


def pipeline_seconds(stages: Sequence[StageTimes], micro_batches: int, overlap: bool) -> float:
    """From the first forward pass to the last gradient."""
    return _pipeline_seconds(tuple(stages), micro_batches, overlap)


@lru_cache(maxsize=256)  # A search changes one replica at a time.
def _pipeline_seconds(stages: tuple[StageTimes, ...], micro_batches: int, overlap: bool) -> float:
    deferred = tuple(stage.deferred for stage in stages)
    settled = 2 * lead(len(stages) - 1, overlap) + 8 + max(deferred)
    if micro_batches <= 2 * settled:
        return _replay(stages, _actions(deferred, micro_batches, overlap))
    # By then the pipeline repeats itself, and each further micro-batch adds the same time.
    short, long = (_replay(stages, _actions(deferred, count, overlap)) for count in (settled, 2 * settled))
    loads: dict[int, float] = defaultdict(float)
    for stage in stages:
        loads[stage.lane] += stage.forward + stage.backward
    return long + (micro_batches - 2 * settled) * max((long - short) / settled, *loads.values())


@lru_cache(maxsize=64)
def _actions(deferred: tuple[int, ...], micro_batches: int, overlap: bool) -> tuple[Action, ...]:
    return tuple(training_actions(len(deferred), micro_batches, overlap, deferred))


def _replay(stages: Sequence[StageTimes], actions: Sequence[Action], spans: list[Span] | None = None) -> float:
    clock: dict[int, float] = defaultdict(float)
    # A pair of ranks has one stream, on which transfers in both directions queue.
    pairs = [{one.lane, other.lane} for one, other in pairwise(stages)]
    links, link_free = [pairs.index(pair) for pair in pairs], [0.0] * len(stages)
    outputs_arrive: dict[tuple[int, int], float] = {}
    gradients_arrive: dict[tuple[int, int], float] = {}
    for op, index, micro_batch in actions:
        stage = stages[index]
        now = clock[stage.lane]
        if op is Op.FORWARD:
            clock[stage.lane] = max(now, outputs_arrive.get((index - 1, micro_batch), 0.0)) + stage.forward
        elif op is Op.BACKWARD:
            start = max(now, gradients_arrive.get((index + 1, micro_batch), 0.0))
            clock[stage.lane] = start + stage.backward - stage.weights
        elif op is Op.WEIGHTS:
            clock[stage.lane] = now + stage.weights
        elif op is Op.SEND_OUTPUT:
            start = max(now, clock[stages[index + 1].lane], link_free[links[index]])
            outputs_arrive[index, micro_batch] = link_free[links[index]] = start + stage.send_output
        elif op is Op.SEND_GRADIENT:
            start = max(now, clock[stages[index - 1].lane], link_free[links[index - 1]])
            gradients_arrive[index, micro_batch] = link_free[links[index - 1]] = start + stage.send_gradient
        else:
            arrivals = outputs_arrive if op is Op.RELEASE_OUTPUT else gradients_arrive
            clock[stage.lane] = max(now, arrivals[index, micro_batch])
        if spans is not None and op in PASSES:
            spans.append(Span(index, micro_batch, op, clock[stage.lane] - stage.of(op), clock[stage.lane]))
    return max(clock.values(), default=0.0)
