"""The ways worth trying of grouping ranks: into the device groups that share a stage, and into replicas."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, combinations, pairwise

from mpipe.model import CostKey, Model, Share
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.profile import DeviceProfile
from mpipe.planner.plan import DeviceGroup, Shard, apportion_to_all

Grouping = tuple[tuple[int, ...], ...]
Layout = Sequence[DeviceGroup]
"""The device groups that a pipeline can choose from."""

# Up to this many ranks, every grouping is tried.
_FEW = 4
# From shares that follow speed (0) to shares that follow memory (1), and a little beyond, since the
# smaller card also holds a whole copy of the residual stream.
_BLENDS = (0.0, 0.35, 0.7, 1.0, 1.3)


def speed(device: DeviceProfile, model: Model) -> float:
    """Returns its samples per second through the most numerous units, each at its best size. It is a rough rank."""
    most, rates = max(model.key_counts.values()), dict[CostKey, tuple[int, float]]()
    for (key, size, width, _), cost in device.costs.items():
        if model.key_counts[key] == most:
            part = width / len(model.whole.along(model.examples[key].axis))
            rate = size * part / (cost.forward_seconds + cost.backward_seconds)
            rates[key] = max(rates.get(key, (0, 0.0)), (width, rate))
    return len(rates) / len(model.units) / sum(1 / rate for _, rate in rates.values()) if rates else 1e-9


def divide(total: int, weights: Sequence[float], grains: Sequence[int]) -> list[range]:
    """Returns ranges that follow `weights`, cut at multiples of the largest grain that is fine enough."""
    grain = next((grain for grain in grains if total >= 8 * grain * len(weights)), grains[-1])
    grain = grain if total >= grain * len(weights) else 1
    counts = apportion_to_all(total // grain, weights)
    edges = [0, *accumulate(grain * count for count in counts[:-1]), total]
    return [range(start, stop) for start, stop in pairwise(edges)]


def shares(model: Model, weights: Sequence[float]) -> list[Share]:
    """Divides the model by `weights`. Tensor cores need multiples of 8 and prefer those of 64."""
    whole = model.whole
    heads = divide(len(whole.kv_heads), weights, [1])
    ffn, vocab = (divide(len(axis), weights, [64, 8]) for axis in (whole.ffn, whole.vocab))
    return [Share(*ranges) for ranges in zip(heads, ffn, vocab)]


class Layouts:
    def __init__(self, costs: Costs, mlp_chunk: int | None = None) -> None:
        self._devices, self._model, self._mlp_chunk = costs.profile.devices, costs.model, mlp_chunk
        self.speeds = [speed(device, self._model) for device in self._devices]

    def device_groups(self, ranks: Sequence[int], width: int | None) -> list[tuple[DeviceGroup, ...]]:
        """Returns sets of device groups that a pipeline can choose from. `width` binds their size."""
        layouts: dict[tuple[DeviceGroup, ...], None] = {}
        for grouping in self._stage_groupings(ranks, width):
            usable = [group for group in grouping if width in (None, len(group))]
            if usable and all(map(self._can_share_a_stage, usable)):
                for blend in _BLENDS:
                    layouts[tuple(self._device_group(group, blend) for group in usable)] = None
        return list(layouts)

    def replicas(self, count: int | None) -> list[Grouping]:
        """Returns ways to make two or more replicas, or exactly `count`. A rank in no group is left out."""
        groupings = (grouping for pool in self._pools() for grouping in self._replica_groupings(pool, count))
        distinct = {tuple(sorted(tuple(sorted(group)) for group in grouping)) for grouping in groupings}
        return sorted(grouping for grouping in distinct if len(grouping) > 1 and count in (None, len(grouping)))

    def _pools(self) -> set[tuple[int, ...]]:
        """Returns subsets of the ranks too, since every replica waits for the slowest link and device."""
        ranks = self._sorted(range(len(self._devices)))
        if len(ranks) <= _FEW:
            return {pool for size in range(len(ranks)) for pool in combinations(ranks, size + 1)}
        machines = sorted(_group_by(ranks, self._machine), key=lambda group: -sum(self.speeds[r] for r in group))
        models = sorted(_group_by(ranks, self._kind_of_card), key=lambda group: -self.speeds[group[0]])
        pools = [*models, *(pool for groups in (machines, models) for pool in accumulate(groups))]
        return {tuple(self._sorted(pool)) for pool in pools}

    def _replica_groupings(self, pool: tuple[int, ...], count: int | None) -> Iterator[Grouping]:
        if len(pool) <= _FEW:
            yield from _partitions(pool)
            return
        yield from (_group_by(pool, self._kind_of_card), _group_by(pool, self._machine))
        by_speed = sorted(pool, key=lambda rank: -self.speeds[rank])
        usual = {2, 3, 4, *(len(pool) // size for size in (1, 2, 3, 4, 8, 16))}
        for number in {count} if count else usual:
            if 1 < number <= len(pool):
                for used in (by_speed, by_speed[: len(pool) - len(pool) % number]):
                    yield _spread(self._sorted(used), number)
                    yield tuple(tuple(used[first::number]) for first in range(number))

    def _stage_groupings(self, ranks: Sequence[int], width: int | None) -> Iterator[Grouping]:
        if len(ranks) <= _FEW:
            yield from _partitions(tuple(ranks))
            return
        ordered = self._sorted(ranks)
        neighbours = _group_by(ordered, lambda rank: (self._machine(rank), self._devices[rank].precision))
        alike = _group_by(ordered, lambda rank: (self._machine(rank), self._kind_of_card(rank)))
        if width:
            one_type = _group_by(ordered, lambda rank: self._devices[rank].precision)
            yield from (_chunks(groups, width) for groups in (alike, neighbours, one_type))
            return
        yield _chunks(neighbours, 1)
        for size in (2, 4, 8):
            yield from (_chunks(alike, size), _chunks(neighbours, size))
            # Only the ends wide, for a vocabulary that no one device can hold.
            wide = _chunks(neighbours, size)
            for ends in (1, 2):
                yield wide[:ends] + _chunks(wide[ends:], 1)
        yield from (neighbours, (tuple(ordered),))

    def _can_share_a_stage(self, group: Sequence[int]) -> bool:
        one_type = len({self._devices[rank].precision for rank in group}) == 1
        return one_type and len(group) <= self._model.widest_group

    def _device_group(self, group: Sequence[int], blend: float) -> DeviceGroup:
        group = sorted(group)
        speeds, budgets = (
            [self.speeds[rank] for rank in group],
            [self._devices[rank].budget_bytes + 1 for rank in group],
        )
        weights = [(1 - blend) * s / sum(speeds) + blend * b / sum(budgets) for s, b in zip(speeds, budgets)]
        weights = [round(max(weight, 1e-3), 9) for weight in weights]
        return tuple(
            Shard(rank, share, None, self._mlp_chunk) for rank, share in zip(group, shares(self._model, weights))
        )

    def _machine(self, rank: int) -> int:
        return self._devices[rank].machine

    def _kind_of_card(self, rank: int) -> tuple[str, str, int]:
        device = self._devices[rank]
        return device.precision, device.name, device.budget_bytes.bit_length()

    def _sorted(self, ranks: Sequence[int]) -> list[int]:
        devices = self._devices
        return sorted(
            ranks, key=lambda r: (self._machine(r), devices[r].precision, -devices[r].budget_bytes, devices[r].name)
        )


def _partitions(ranks: tuple[int, ...]) -> Iterator[Grouping]:
    """Yields every way to divide the ranks into groups, starting with each on its own."""
    if not ranks:
        yield ()
        return
    for groups in _partitions(ranks[:-1]):
        yield (*groups, ranks[-1:])
        for index, group in enumerate(groups):
            yield (*groups[:index], (*group, ranks[-1]), *groups[index + 1 :])


def _group_by(ranks: Sequence[int], key: Callable[[int], Hashable]) -> Grouping:
    groups: dict[Hashable, list[int]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return tuple(map(tuple, groups.values()))


def _chunks(groups: Grouping, size: int) -> Grouping:
    return tuple(group[start : start + size] for group in groups for start in range(0, len(group), size))


def _spread(ranks: Sequence[int], number: int) -> Grouping:
    return tuple(tuple(ranks[len(ranks) * i // number : len(ranks) * (i + 1) // number]) for i in range(number))
