"""Finds the best split for one of torch's schedules, as a patient user might by hand.

The peers get mpipe's kernels, formats and half-block cuts, and recompute just as much as they must.
Their temporaries take no memory.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, combinations, pairwise, permutations
from typing import NamedTuple

import numpy as np

from benchmarks.paced.peers import Order, Pipeline, paced_update
from benchmarks.paced.rates import Passes, Rates
from benchmarks.paced.workers import Update
from mpipe.planner.plan import Shard

_SIZES, _CLIMBS, _FEW = (1, 2, 4), 10, 4


class Split(NamedTuple):
    cards: tuple[int, ...]
    size: int
    edges: tuple[int, ...]
    """The first unit of each stage, and the number of units."""


def best_split(rates: Rates, is_v: bool) -> tuple[Split, Update] | None:
    """Returns None if no split fits. Splits are ranked by replaying torch's order of passes, and the best is paced."""
    splits = _Splits(rates, is_v)
    starts = sorted(splits.balanced(), key=splits.estimate)
    best = min(map(splits.climb, starts[:_CLIMBS]), key=splits.estimate)
    pipeline, shortfall = splits.pipeline(best)
    return None if shortfall else (best, paced_update(pipeline)[0])


@cache
def _orders(ranks: int, stages: int, micro_batches: int) -> list[Order]:
    """Returns what torch makes each rank do, which depends on no time."""
    return paced_update(Pipeline([Passes(1, 1, 1)] * stages, [0.0] * ranks, [0.0] * ranks, micro_batches))[1]


@cache
def _fullest_moments(ranks: int, stages: int, micro_batches: int) -> list[set[tuple[tuple[int, int], ...]]]:
    """Returns by rank the counts of micro-batches that its stages hold together."""
    moments = []
    for order in _orders(ranks, stages, micro_batches):
        held, seen = Counter[int](), set()
        for kind, stage in order:
            held[stage] += (kind == "forward") - (kind == "weights")
            seen.add(tuple(held.items()))
        moments.append(seen)
    return moments


class _Splits:
    def __init__(self, rates: Rates, is_v: bool) -> None:
        self._rates, self._is_v, self._units = rates, is_v, list(rates.workload.model.units.values())
        self._totals, self.estimate = cache(self._running_totals), cache(self._estimate)

    def balanced(self) -> Iterator[Split]:
        """Yields cuts that follow the cards' speeds."""
        samples, total = self._rates.workload.samples, len(self._units)
        sizes = [size for size in _SIZES if size in self._rates.profile.micro_batch_sizes]
        for cards in self._line_ups():
            for size in (size for size in sizes if samples // size >= len(cards)):
                speeds = [1 / self._totals(card, size)[-1, :3].sum() for card in cards]
                speeds += speeds[::-1] * self._is_v
                running, edges = self._totals(cards[0], size)[:, :3].sum(1), [0]
                for index, reached in enumerate(accumulate(speeds[:-1]), 1):
                    nearest = int(abs(running / running[-1] - reached / sum(speeds)).argmin())
                    edges.append(min(max(nearest, edges[-1] + 1), total - len(speeds) + index))
                yield Split(cards, size, (*edges, total))

    def _line_ups(self) -> Iterator[tuple[int, ...]]:
        """Yields the first machine's cards in every order, also without some, and all the machines' in like orders."""
        machines = [device.machine for device in self._rates.profile.devices]
        first = [card for card, machine in enumerate(machines) if not machine][:_FEW]
        for count in range(max(len(first) - 1, 2), len(first) + 1):
            for cards in permutations(first, count):
                yield cards
                if any(machines):
                    yield (*cards, *(card + len(first) for card in cards))
                    yield (*cards, *(card + len(first) for card in reversed(cards)))

    def climb(self, split: Split) -> Split:
        """Moves any run of cuts by one or two units, while that gains."""
        runs = [range(*ends) for ends in combinations(range(1, len(split.edges)), 2)]
        while True:
            before = split
            for run, distance in ((run, distance) for distance in (1, -1, 2, -2) for run in runs):
                edges = tuple(edge + distance * (index in run) for index, edge in enumerate(split.edges))
                if all(start < stop for start, stop in pairwise(edges)):
                    split = min(split, split._replace(edges=edges), key=self.estimate)
            if split == before:
                return split

    def pipeline(self, split: Split) -> tuple[Pipeline, float]:
        """Returns it with the bytes that the cards lack even if they recompute everything."""
        workload, devices, (cards, size, edges) = self._rates.workload, self._rates.profile.devices, split
        pipeline = Pipeline([Passes(0, 0, 0)] * (len(edges) - 1), [], [0.0] * len(cards), workload.samples // size)
        moments, shortfall = _fullest_moments(len(cards), len(edges) - 1, pipeline.micro_batches), 0.0
        tied = [spec for spec in self._units[-1].tensors if spec.trained and not self._units[-1].owns(spec)]
        for rank, card in enumerate(cards):
            totals, device = self._totals(card, size), devices[card]
            spans = (each for each in enumerate(pairwise(edges)) if pipeline.rank_of(each[0]) == rank)
            own = {stage: totals[stop] - totals[start] for stage, (start, stop) in spans}
            *_, state, parameters = np.sum(list(own.values()), axis=0)
            if tied and not self._is_v and rank in (0, len(cards) - 1):
                formats, rows = workload.formats(device.precision), tied[0].shape[0]
                sizes = workload.tensor_bytes(tied[0], rows, rows, formats)
                pipeline.after[rank] += self._rates.link_seconds(sizes.gradients, (cards[0], cards[-1]))
                state, parameters = state + sum(sizes) * bool(rank), parameters + tied[0].elements * bool(rank)
            pipeline.after[rank] += parameters * device.step_seconds_per_parameter
            recomputed = 0.0
            for moment in moments[rank]:
                held, savable = np.sum([count * own[stage][4:6] for stage, count in moment], axis=0)
                excess = state + held - device.budget_bytes
                recomputed = max(recomputed, min(excess / max(savable, 1), 1))
                shortfall = max(shortfall, excess - savable)
            for stage, (forward, backward, weights, again, *_) in own.items():
                pipeline.stages[stage] = Passes(*map(float, (forward, backward + recomputed * again, weights)))
        hidden = workload.boundary_bytes(self._units[-1].input, size, devices[cards[0]].precision)
        return pipeline._replace(sends=[self._rates.link_seconds(hidden, pair) for pair in pairwise(cards)]), shortfall

    def _estimate(self, split: Split) -> tuple[float, float]:
        pipeline, shortfall = self.pipeline(split)
        orders = _orders(len(split.cards), len(pipeline.stages), pipeline.micro_batches)
        return shortfall, math.inf if shortfall else _replay(pipeline, orders) + max(pipeline.after)

    def _running_totals(self, card: int, size: int) -> np.ndarray:
        """Returns by unit: the three passes, recomputation, the bytes held and savable, the state and what learns."""
        workload, rows = self._rates.workload, [[0.0] * 8]
        shard, precision = Shard(card, workload.model.whole), self._rates.profile.devices[card].precision
        for unit in self._units:
            passes, held = self._rates.passes(shard, unit, size), self._rates.unit_cost(shard, unit, size).held_bytes
            savable = unit.can_recompute * max(held - workload.boundary_bytes(unit.input, size, precision), 0)
            own = [spec for spec in unit.tensors if unit.owns(spec)]
            state = (workload.tensor_bytes(s, s.shape[0], s.shape[0], workload.formats(precision)) for s in own)
            learning = sum(spec.elements for spec in own if spec.trained)
            rows.append([*passes, passes.forward * unit.can_recompute, held, savable, sum(map(sum, state)), learning])
        return np.cumsum(rows, axis=0)


def _replay(pipeline: Pipeline, orders: Sequence[Order]) -> float:
    last, clocks, places = len(pipeline.stages) - 1, [0.0] * len(orders), [0] * len(orders)
    ends: dict[tuple[str, int], list[float]] = {(k, s): [] for k in Passes._fields for s in range(last + 1)}
    gradient = "backward" if len(pipeline.stages) > len(orders) else "weights"  # 1F1B sends it after both.
    while any(place < len(order) for place, order in zip(places, orders)):
        for rank, order in enumerate(orders):
            while places[rank] < len(order):
                kind, stage = order[places[rank]]
                source, own = stage + (kind == "backward") - (kind == "forward"), ends[kind, stage]
                if source != stage and 0 <= source <= last:
                    sent, sender = ends["forward" if kind == "forward" else gradient, source], pipeline.rank_of(source)
                    if len(sent) <= len(own):
                        break
                    delay = pipeline.sends[min(rank, sender)] if sender != rank else 0.0
                    clocks[rank] = max(clocks[rank], sent[len(own)] + delay)
                clocks[rank] += getattr(pipeline.stages[stage], kind)
                own.append(clocks[rank])
                places[rank] += 1
    return max(clocks)
