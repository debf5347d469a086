"""What the large model's work takes on one card, from the catalogue's tables. The simulator has no part in it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from mpipe.model import UnitSpec
from mpipe.planner.cost.profile import Probe, Profile, UnitCost
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Shard
from mpipe.planner.routes import Ranks


class Passes(NamedTuple):
    forward: float
    backward: float
    """Without the weight gradients, if the card's table has those apart."""
    weights: float


@dataclass(frozen=True)
class Rates:
    profile: Profile
    workload: Workload

    def unit_cost(self, shard: Shard, unit: UnitSpec, samples: int) -> UnitCost:
        """Gives a short last micro-batch its share of the next size up that is known."""
        device = self.profile.devices[shard.rank]
        known = ((size, device.cost(Probe.of(shard, unit, size))) for size in self._sizes if size >= samples)
        size, cost = next((size, cost) for size, cost in known if cost)
        return cost._replace(forward_seconds=cost[0] * samples / size, backward_seconds=cost[1] * samples / size)

    def passes(self, shard: Shard, unit: UnitSpec, samples: int) -> Passes:
        forward, backward, *_ = self.unit_cost(shard, unit, samples)
        size = next(size for size in self._sizes if size >= samples)
        deferral = self.profile.devices[shard.rank].deferrals.get(Probe.of(shard, unit, size))
        weights = backward * deferral.share if deferral else 0.0
        return Passes(forward, backward - weights, weights)

    def link_seconds(self, size: float, ranks: Ranks) -> float:
        links = [self.profile.link(*pair) for pair in combinations(ranks, 2)]
        return max(link.latency_seconds for link in links) + size / min(link.bytes_per_second for link in links)

    @cached_property
    def _sizes(self) -> list[int]:
        return self.profile.micro_batch_sizes
