"""Plans with several data-parallel replicas."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from mpipe.hardware.device import DTYPES
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import replica_seconds
from mpipe.planner.plan import Plan, Replica, Shard, apportion_to_all
from mpipe.planner.search.bounds import offload_room, state_bytes
from mpipe.planner.search.cuts import whole_model_seconds
from mpipe.planner.search.layouts import Grouping, Layouts
from mpipe.planner.search.likeness import device_likeness, link_likeness
from mpipe.planner.search.pipeline import Bindings, PipelineSearch

# The part of a device that is assumed to go on activations when the optimizer state is shared out.
_ACTIVATION_SHARE = 0.15
# A share of 1 is what marks a lone replica, which exchanges nothing.
_NEARLY_ALL = 1 - 1e-9


class ReplicaSearch:
    """Plans each group of ranks as a pipeline of its own, then balances the samples between them."""

    def __init__(
        self, costs: Costs, bindings: Bindings, layouts: Layouts, pipelines: PipelineSearch, effort: float
    ) -> None:
        self._costs, self._bindings, self._layouts = costs, bindings, layouts
        self._pipelines, self._effort = pipelines, effort
        self._rates = [self._rate(rank) for rank in range(len(costs.profile.devices))]
        self._parameters = costs.model.count_parameters(trained_only=True)
        self._found: dict[Hashable, tuple[Sequence[int], Replica | None]] = {}

    def promising_groupings(self) -> list[tuple[float, Grouping]]:
        """Returns those with room for every copy, best first, each after a hopeful guess at its seconds per update."""
        bindings, samples = self._bindings, self._costs.workload.samples
        smallest = (bindings.stages or 1) * (bindings.tensor_parallel or 1)
        groupings = [
            grouping
            for grouping in self._layouts.replicas(bindings.replicas)
            if len(grouping) <= samples and min(map(len, grouping)) >= smallest and self._state_shares(grouping)
        ]
        return sorted((self._guess(grouping), grouping) for grouping in groupings)

    def plans(self, grouping: Grouping, to_beat: float) -> list[Plan]:
        state_shares, total = self._state_shares(grouping), self._costs.workload.samples
        rates = [sum(self._rates[rank] for rank in group) for group in grouping]
        plans: list[Plan] = []
        tried = set()
        # First by the devices' speeds. Then by the pipelines' own, also in lots that suit larger micro-batches.
        for lot in (1, 1, 4):
            if total % lot or total // lot < len(grouping):
                continue
            counts = tuple(lot * count for count in apportion_to_all(total // lot, rates))
            if counts in tried:
                continue
            tried.add(counts)
            found = [replica for each in zip(grouping, counts, state_shares) if (replica := self._replica(*each))]
            if len(found) < len(grouping):
                break
            plans.append(Plan(tuple(found)))
            rates = [replica.samples / replica_seconds(replica, replica.samples, self._costs) for replica in found]
            if total / sum(rates) > 1.1 * to_beat:
                break
        return plans

    def _rate(self, rank: int) -> float:
        """Returns a rank's samples per second if it had room for the whole model, at its best micro-batch size."""
        shards = (Shard(rank, self._costs.model.whole),)
        rates = (
            size / whole_model_seconds(shards, self._costs, size) for size in self._costs.profile.micro_batch_sizes
        )
        return max(rates, default=0.0) or self._layouts.speeds[rank]

    def _guess(self, grouping: Grouping) -> float:
        """Assumes that every device is always busy, and that the ranks of a group each do a part of the exchange."""
        costs, ranks = self._costs, [rank for group in grouping for rank in group]
        leaders = tuple(group[0] for group in grouping)
        exchange = 6 * self._parameters / costs.slowest_link(leaders, leaders).bytes_per_second
        machines = Counter(costs.profile.devices[rank].machine for rank in ranks)
        queue = max(machines.values()) if len({costs.profile.devices[r].machine for r in leaders}) > 1 else 1
        compute = costs.workload.samples / sum(self._rates[rank] for rank in ranks)
        return compute + exchange * queue / max(map(len, grouping))

    def _state_shares(self, grouping: Grouping) -> list[float]:
        """Returns shares that follow the memory that each replica has left, or none if that is too little."""
        workload, devices = self._costs.workload, self._costs.profile.devices
        spare, state, copies = [], [], 0
        for group in grouping:
            weights, gradients, optimizer = state_bytes(
                workload, min((devices[rank].precision for rank in group), key=lambda each: DTYPES[each].itemsize)
            )
            offloaded = sum(each.ram + each.disk for each in self._pipelines.allowances_of(group))
            room = sum(devices[rank].budget_bytes for rank in group) + offloaded
            spare.append(room - weights - gradients)
            state.append(optimizer)
            copies += weights + gradients
        # Allowances may add up to more than the machines have.
        ranks = [rank for group in grouping for rank in group]
        in_all = sum(devices[rank].budget_bytes for rank in ranks) + offload_room(self._costs, ranks, with_disk=True)
        if min(spare) <= 0 or min(sum(spare), in_all - copies) <= min(state):
            return []
        if workload.keeps_matrices_whole:
            return [_NEARLY_ALL * (index == spare.index(max(spare))) for index in range(len(spare))]
        # Activations take about the same room on any device, however large.
        each = _ACTIVATION_SHARE * min(devices[rank].budget_bytes for group in grouping for rank in group)
        free = [max(room - each * len(group), 0.01 * room) for room, group in zip(spare, grouping)]
        return [min(round(room / sum(free), 6), _NEARLY_ALL) for room in free]

    def _replica(self, group: Sequence[int], samples: int, state_share: float) -> Replica | None:
        """Searches once for all groups of the same cards that are spread alike over machines."""
        devices = self._costs.profile.devices
        machines = list(dict.fromkeys(devices[rank].machine for rank in group))
        cards = tuple((device_likeness(devices[rank]), machines.index(devices[rank].machine)) for rank in group)
        # A lone device's best micro-batch size is the same for any share, so it is sought for one that all divide.
        sought = (
            2 ** (samples.bit_length() - 1) if len(group) == 1 and not self._pipelines.allowances_of(group) else samples
        )
        key = (cards, link_likeness(group, self._costs), self._pipelines.allowances_of(group), sought, state_share)
        if key not in self._found:
            device_groups = self._layouts.device_groups(group, self._bindings.tensor_parallel)
            found = self._pipelines.fastest(device_groups, sought, state_share, self._effort)
            self._found[key] = (group, found[0] if found else None)
        searched, replica = self._found[key]
        if replica is None:
            return None
        renamed = dict(zip(searched, group))
        stages = (
            replace(stage, shards=tuple(replace(shard, rank=renamed[shard.rank]) for shard in stage.shards))
            for stage in replica.stages
        )
        return replace(replica, stages=tuple(stages), samples=samples)
