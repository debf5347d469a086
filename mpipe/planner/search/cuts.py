"""Branch and bound over the choice of device groups, their order and the cuts between them.

No update is shorter than the time a micro-batch takes to reach some stage and return from it, plus all of
that stage's own work. The least such bound for "these device groups take the units from here on" has an exact
recurrence. It steers each dive to a promising pipeline, which the simulator then times, and it rules out
the branches that cannot beat the best so far.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from mpipe.model import Boundary
from mpipe.planner.cost.costs import Costs
from mpipe.planner.plan import DeviceGroup, Replica
from mpipe.planner.schedule import lead
from mpipe.planner.search.layouts import Layout
from mpipe.planner.search.likeness import likeness
from mpipe.planner.search.runs import Runs
from mpipe.planner.search.stage_table import Pace, StageTable

# Up to this many subsets of the device groups, every order is open. Beyond, a few sensible orders are.
_MOST_SUBSETS = 256
# Each subset's work grows with the square of the units, so a model with more than these gets fewer, down to so many.
_MANY_UNITS, _LEAST_SUBSETS = 300, 16

Remaining = tuple[int, ...]
"""The classes of the device groups that are still to be placed."""
TableFor = Callable[[DeviceGroup, Pace], StageTable]


def whole_model_seconds(shards: DeviceGroup, costs: Costs, size: int) -> float:
    counts = costs.model.key_counts
    return sum(count * sum(costs.unit_seconds(shards, key, size)) for key, count in counts.items())


class Orders:
    """Which device groups a pipeline may use, and which may come next. Groups that are alike form one class."""

    def __init__(self, layout: Layout, costs: Costs, stages: int | None) -> None:
        devices = costs.profile.devices
        by_class: dict[Hashable, list[DeviceGroup]] = {}
        for shards in layout:
            by_class.setdefault((devices[shards[0].rank].machine, likeness(shards, costs)), []).append(shards)
        self.classes = list(by_class.values())
        most = max(_MOST_SUBSETS * min(_MANY_UNITS / len(costs.model.units), 1) ** 2, _LEAST_SUBSETS)
        self._any_order = math.prod(len(members) + 1 for members in self.classes) <= most
        if self._any_order:
            counts = product(*(range(len(members) + 1) for members in self.classes))
            starts = [tuple(Counter(dict(enumerate(taken))).elements()) for taken in counts]
        else:
            starts = [chain[-length:] for chain in self._chains(costs) for length in range(1, len(chain) + 1)]
        allowed = {start for start in starts if start and stages in (None, len(start))}
        self.starts = sorted(allowed, key=lambda start: (len(start), start))

    def _chains(self, costs: Costs) -> Iterator[Remaining]:
        """Yields orders by machine, with and without the slowest. The roomiest is first, as it holds most in flight."""
        devices = costs.profile.devices
        layout = [members[0] for members in self.classes]
        room = [sum(devices[shard.rank].budget_bytes for shard in shards) for shards in layout]
        machines = [devices[shards[0].rank].machine for shards in layout]
        roomiest = {machine: max(r for r, m in zip(room, machines) if m == machine) for machine in machines}
        order = sorted(range(len(layout)), key=lambda i: (-roomiest[machines[i]], machines[i], -room[i]))
        seconds = [whole_model_seconds(shards, costs, 1) for shards in layout]
        for tolerance in (math.inf, 4.0, 1.5):
            kept = [i for i in order if tolerance == math.inf or seconds[i] <= tolerance * min(seconds)]
            yield tuple(i for i in kept for _ in self.classes[i])

    def moves(self, remaining: Remaining) -> Iterator[tuple[int, Remaining]]:
        for index in range(len(remaining) if self._any_order else 1):
            if index == 0 or remaining[index] != remaining[index - 1]:
                yield remaining[index], remaining[:index] + remaining[index + 1 :]


class Placed(NamedTuple):
    shards: DeviceGroup
    table: StageTable
    start: int
    stop: int


@dataclass(frozen=True)
class Branch:
    """The first stages of a pipeline."""

    bound: float
    remaining: Remaining
    placed: tuple[Placed, ...] = ()
    round_trip: float = 0.0
    """One micro-batch through the placed stages and back."""
    longest: float = 0.0
    """The bound that the placed stages alone put on the pipeline."""
    step: float = 0.0


class CutSearch:
    """The pipelines over some device groups, at one size of micro-batch and group, and with or without overlap."""

    def __init__(self, runs: Runs, costs: Costs, orders: Orders, template: Replica, table_for: TableFor) -> None:
        self._runs, self._costs, self._orders = runs, costs, orders
        self._template, self._table_for = template, table_for
        self._groups = template.groups(template.samples)
        layout = [shards for members in orders.classes for shards in members[:2]]
        size = self._group_samples = template.micro_batch_size * template.group_size
        # The last group may be short, and then so is the pipeline's draining.
        self._last = template.last_group(template.samples)
        narrowest = min((unit.input for unit in runs.units[1:]), default=Boundary())
        sends = (costs.send_seconds(a, b, size, narrowest) for a, b in permutations(layout, 2))
        self._least_send = min(sends, default=0.0)
        self.transitions = 0
        """A measure of the work done, for the caller's limit."""
        self._rest = cache(self._least_bound)

    def roots(self) -> list[Branch]:
        branches = [Branch(float(self._rest(start)[0]), start) for start in self._orders.starts]
        return [branch for branch in branches if math.isfinite(branch.bound)]

    def children(self, branch: Branch, cutoff: float) -> list[Branch]:
        """Returns every next stage that might lead to an update shorter than `cutoff`."""
        start = branch.placed[-1].stop if branch.placed else 0
        size, numbers = self._group_samples, self._runs.number[start]
        children = []
        for chosen, remaining in self._orders.moves(branch.remaining):
            shards = next(s for s in self._orders.classes[chosen] if all(s is not p.shards for p in branch.placed))
            table = self._table(chosen, len(remaining))
            arrival = branch.round_trip
            if branch.placed:
                ends, cut = (branch.placed[-1].shards, shards), self._runs.units[start].input
                arrival += sum(self._costs.send_seconds(a, b, size, cut) for a, b in permutations(ends))
            seconds = table.seconds[numbers]
            longest = self._last * arrival + self._own_work(seconds, len(remaining), start > 0)
            longest = np.maximum(branch.longest, longest)
            onward = self._last * (arrival + seconds + self._return_trip(remaining)) + self._rest(remaining)
            steps = table.step_seconds[numbers]
            if self._template.group_size > 1:  # The host steps during a forward pass, which is then worth counting.
                steps = np.maximum(steps - np.where(np.isfinite(seconds), arrival + seconds, 0) / 2, 0)
            steps = np.maximum(branch.step, steps)
            bounds = np.maximum(longest, onward) + steps
            for stop in np.flatnonzero(bounds < cutoff).tolist():
                placed, trip = (*branch.placed, Placed(shards, table, start, stop)), arrival + seconds[stop]
                children.append(Branch(bounds[stop], remaining, placed, trip, longest[stop], steps[stop]))
        return children

    def replica(self, leaf: Branch) -> Replica:
        stages = tuple(table.stage(shards, start, stop) for shards, table, start, stop in leaf.placed)
        return replace(self._template, stages=stages)

    def _table(self, chosen: int, later_stages: int) -> StageTable:
        ahead, count, template = (lead(later_stages, self._template.overlap), self._groups, self._template)
        sizes = (template.micro_batch_size, template.group_size)
        pace = Pace(*sizes, template.overlap, min(ahead, count), count > ahead, count >= ahead, count)
        return self._table_for(self._orders.classes[chosen][0], pace)

    def _own_work(self, seconds: np.ndarray, later_stages: int, has_previous: bool | np.ndarray) -> np.ndarray:
        waits = 0.0 if self._template.overlap else self._least_send * (has_previous + min(later_stages, 1))
        work = (self._groups - 1 + self._last) * seconds
        work += self._last * (self._groups - 1) * waits
        return work

    def _return_trip(self, remaining: Remaining) -> float:
        return 2 * self._least_send if remaining else 0.0

    def _least_bound(self, remaining: Remaining) -> np.ndarray:
        """Returns by first unit the least bound if exactly these device groups take all the units from there on."""
        count = len(self._runs.units)
        least = np.full(count + 1, np.inf)
        if not remaining:
            least[count] = 0.0
            return least
        for chosen, later in self._orders.moves(remaining):
            rest = self._rest(later)
            stops = np.flatnonzero(np.isfinite(rest))
            if not stops.size:
                continue
            self.transitions += 1
            first, last = stops[0], stops[-1] + 1
            seconds = self._table(chosen, len(later)).seconds[self._runs.number[:last, first:last]]
            own = self._own_work(seconds, len(later), np.arange(last)[:, None] > 0)
            if self._last < 1:
                seconds *= self._last
            seconds += self._last * self._return_trip(later) + rest[first:last]
            np.minimum(least[:last], np.maximum(own, seconds, out=own).min(1), out=least[:last])
        return least
