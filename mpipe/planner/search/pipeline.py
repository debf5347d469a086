"""The fastest single pipeline on some ranks."""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import count, product
from typing import NamedTuple

from mpipe.config.settings import Settings
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import update_seconds
from mpipe.planner.plan import DeviceGroup, Plan, Replica
from mpipe.planner.search.cuts import Branch, CutSearch, Orders
from mpipe.planner.search.layouts import Layout
from mpipe.planner.search.likeness import likeness
from mpipe.planner.search.offload_levels import Allowance, Offload, OffloadLevels, OffloadOrder
from mpipe.planner.search.run_costs import Recompute, RunCosts
from mpipe.planner.search.runs import Runs
from mpipe.planner.search.stage_table import Pace, StageTable

# Work is counted in steps of roughly a microsecond, not timed, so that equal profiles give equal plans.
_TABLE_STEPS, _TRANSITION_STEPS, _BRANCH_STEPS, _STAGE_STEPS, _PASS_STEPS = 400, 100, 3, 150, 4
_LEVEL_STEPS, _OFFLOAD_FACTOR, _USUAL_RUNS, _USUAL_UNITS = 0.05, 5, 2048, 170
_MOST_SIMULATED_PASSES = 64

Shape = tuple[int, int]
"""The samples of a micro-batch, and the micro-batches of a group."""
Found = tuple[Replica, float]
"""A replica with its seconds per update."""


@dataclass(frozen=True)
class Bindings:
    """What the user has fixed. None leaves the choice to the planner."""

    stages: int | None = None
    tensor_parallel: int | None = None
    replicas: int | None = None
    recompute: Recompute = "auto"
    offload: Offload = "auto"

    @staticmethod
    def of(settings: Settings) -> "Bindings":
        options = settings.parallel
        counts = {name: getattr(options, name) for name in ("stages", "tensor_parallel", "replicas")}
        bound = {name: count for name, count in counts.items() if count != "auto"}
        return Bindings(**bound, recompute=options.recompute, offload=options.offload)

    @property
    def least_devices(self) -> int:
        return (self.stages or 1) * (self.tensor_parallel or 1) * (self.replicas or 1)


class _Option(NamedTuple):
    guess: float
    bound: float
    layout: int
    template: Replica


class PipelineSearch:
    def __init__(self, runs: Runs, costs: Costs, bindings: Bindings, allowances: Sequence[Allowance] = ()) -> None:
        """Takes what each rank may offload. Without that, all state is resident."""
        self._costs, self._bindings, self._allowances = costs, bindings, allowances
        self._runs, self._counts = runs, costs.model.key_counts
        self._run_costs: dict[tuple[Hashable, Shape], RunCosts] = {}
        self._tables: dict[Hashable, StageTable] = {}
        self._offloads: dict[Hashable, Sequence[OffloadLevels]] = {}
        self._seconds_by_key = cache(
            lambda shards, size: [sum(costs.unit_seconds(shards, key, size)) for key in self._counts]
        )
        self.steps = 0.0

    def fastest(
        self, layouts: Sequence[Layout], samples: int, state_share: float, effort: float, to_beat: float = math.inf
    ) -> Found | None:
        """Returns the best replica over any of the layouts' device groups.

        It is the very best unless `effort` steps run out first. Some plan is found whenever one fits the tables.
        """
        template = Replica((), samples=samples, state_share=state_share)
        sizes = [size for size in self._costs.profile.micro_batch_sizes if size <= samples]
        best = self._fastest_of(layouts, template, [(size, 1) for size in sizes], effort, to_beat)
        # Groups only cost memory, unless they spare fetches. Double their samples while that pays.
        span, misses = 1, 0
        while effort and best and span < samples and misses < 2 and Plan((best[0],)).streams:
            span *= 2
            groups = math.ceil(samples / span)
            shapes = [(size, group) for size in sizes if (group := math.ceil(samples / size / groups)) > 1]
            found = self._fastest_of(layouts, template, shapes, effort / 3, best[1])
            best, misses = (found, 0) if found else (best, misses + (span > best[0].micro_batch_size))
        return best

    def _fastest_of(
        self, layouts: Sequence[Layout], template: Replica, shapes: Sequence[Shape], effort: float, to_beat: float
    ) -> Found | None:
        costs, samples, table_for = self._costs, template.samples, partial(self._table, template.state_share)
        best: Found | None = None
        cutoff, limit = to_beat, self.steps + effort
        waiting: list[tuple[float, int, CutSearch, Branch]] = []
        ticket = count()

        def dive(search: CutSearch, branches: list[Branch]) -> None:
            nonlocal best, cutoff
            while branches := [branch for branch in branches if branch.bound < cutoff]:
                self.steps += _STAGE_STEPS + _BRANCH_STEPS * len(branches)
                branch = min(branches, key=lambda branch: branch.bound)
                for other in branches:
                    if other is not branch:
                        heapq.heappush(waiting, (other.bound, next(ticket), search, other))
                if not branch.remaining:
                    replica = search.replica(branch)
                    passes = min(replica.groups(samples), _MOST_SIMULATED_PASSES + 8 * len(replica.stages))
                    self.steps += len(replica.stages) * (_STAGE_STEPS + _PASS_STEPS * passes)
                    seconds = update_seconds(Plan((replica,)), samples, costs)
                    if seconds < cutoff:
                        best, cutoff = (replica, seconds), seconds * (1 - 1e-9)
                    return
                branches = search.children(branch, cutoff)

        def begin(layout: int, shaped: Replica) -> tuple[CutSearch, list[Branch]]:
            search = CutSearch(self._runs, costs, orders[layout], shaped, table_for)
            roots = search.roots()
            self.steps += _TRANSITION_STEPS * search.transitions * max(len(self._runs.units) / _USUAL_UNITS, 1) ** 2
            return search, roots

        orders: dict[int, Orders] = {}
        checked, too_small = set[int](), set[int]()
        for option in sorted(self._options(layouts, template, shapes), key=lambda option: option.guess):
            if math.isfinite(cutoff) and self.steps > limit - effort / 4:
                break
            if option.bound >= cutoff or option.layout in too_small:
                continue
            if option.layout not in orders:
                orders[option.layout] = Orders(layouts[option.layout], costs, self._bindings.stages)
            search, roots = begin(option.layout, option.template)
            if not roots and shapes[0] == (1, 1) and option.layout not in checked:
                # Single samples take least memory, so where they do not fit, no other micro-batches need be tried.
                leanest, before = replace(template, micro_batch_size=1, group_size=1), self.steps
                if leanest == option.template or not begin(option.layout, leanest)[1]:
                    too_small.add(option.layout)
                checked.add(option.layout)
                limit += self.steps - before
            # A lone stage has no transfers to overlap.
            dive(search, [root for root in roots if len(root.remaining) > 1 or not option.template.overlap])
        while waiting and waiting[0][0] < cutoff and self.steps < limit:
            _, _, search, branch = heapq.heappop(waiting)
            dive(search, [branch])
        return best

    def _options(self, layouts: Sequence[Layout], template: Replica, shapes: Iterable[Shape]) -> Iterator[_Option]:
        for (index, layout), (size, group) in product(enumerate(layouts), shapes):
            shaped = replace(template, micro_batch_size=size, group_size=group)
            one_group, speed = self._hopes(layout, size)
            if math.isinf(one_group := one_group * group):
                continue
            groups = shaped.groups(template.samples)
            last = shaped.last_group(template.samples)
            bound = one_group * max((groups - 1 + last) / speed, last)
            # Offload makes each try dear, so those go in order of a guess that counts the pipeline's filling.
            guess = one_group * (1 + (groups - 1) / speed) if self._allowances else bound
            yield _Option(guess, bound, index, shaped)
            if len(layout) > 1 and groups > (2 if last == 1 else 1):
                yield _Option(guess, bound, index, replace(shaped, overlap=True))

    def _hopes(self, layout: Layout, size: int) -> tuple[float, float]:
        """Returns a micro-batch's seconds with each unit where it is fastest, and how many of those all are worth."""
        seconds = [self._seconds_by_key(shards, size) for shards in layout]
        fastest = [min(of_key) for of_key in zip(*seconds)]
        one_pass = sum(units * least for units, least in zip(self._counts.values(), fastest))
        if math.isinf(one_pass):
            return math.inf, 1.0
        speeds = sorted((max(least / own for least, own in zip(fastest, row)) for row in seconds), reverse=True)
        return one_pass, sum(speeds[: self._bindings.stages])

    def allowances_of(self, ranks: Iterable[int]) -> tuple[Allowance, ...]:
        return tuple(self._allowances[rank] for rank in ranks) if self._allowances else ()

    @cached_property
    def _offload_order(self) -> OffloadOrder:
        return OffloadOrder(self._runs)

    def _table(self, state_share: float, shards: DeviceGroup, pace: Pace) -> StageTable:
        costs, allowances = self._costs, self.allowances_of(shard.rank for shard in shards)
        alike, shape = (likeness(shards, costs), allowances, state_share), (pace.micro_batch_size, pace.group_size)
        pace = pace if allowances else replace(pace, groups=1)
        if (alike, pace) in self._tables:
            return self._tables[alike, pace]
        if allowances and alike not in self._offloads:
            levels = partial(OffloadLevels, self._offload_order, costs, self._bindings.offload, state_share, shards)
            self._offloads[alike] = list(map(levels, shards, allowances))
            self.steps += _LEVEL_STEPS * sum(each.relief.size for each in self._offloads[alike])
        if (alike, shape) not in self._run_costs:
            # The tables of one shape are made together.
            self._run_costs = {key: each for key, each in self._run_costs.items() if key[1] == shape}
            run_costs = RunCosts(self._runs, costs, shards, shape, self._bindings.recompute, state_share)
            self._run_costs[alike, shape] = run_costs
        steps = _TABLE_STEPS * (1 + len(shards)) * max(len(self._runs) / _USUAL_RUNS, 1)
        self.steps += _OFFLOAD_FACTOR * steps if allowances else steps
        self._tables[alike, pace] = StageTable(self._run_costs[alike, shape], pace, self._offloads.get(alike, ()))
        return self._tables[alike, pace]
