"""What a shard's state weighs, and how long units and transfers take on a group of ranks."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import NamedTuple

from mpipe.config.settings import Precision
from mpipe.model.sequential.description import SequentialModel
from mpipe.model.spec import TOKEN_TABLE, runs_backward, unit_tensors
from mpipe.optim.footprint import has_fused_step, scratch_bytes
from mpipe.planner.cost.profile import ITEM_BYTES, Deferral, Link, Probe, Profile, UnitCost, Workload
from mpipe.planner.cost.sorts import CostKey, example_of, kind_of_sort, sorts_of
from mpipe.planner.plan import Shard

DeviceGroup = tuple[Shard, ...]
"""The ranks that would run a stage together, with their shares."""

# Scalars such as the running loss and the gradient norm's partial sums.
_BOOKKEEPING_TENSORS, _BOOKKEEPING_BYTES = 8, 256
# A CPU also copies a message out and back, and adds it up, on the cores that move it.
_HOST_RING_FACTOR = 3


class State(NamedTuple):
    """What stays on a rank from one update to the next."""

    weight_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    held_parameters: int = 0
    owned_parameters: int = 0
    """These two count only what learns."""

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes

    @staticmethod
    def total(counted: Iterable[tuple["State", int]]) -> "State":
        return State(*map(sum, zip(*([count * value for value in state] for state, count in counted))))


class Costs:
    """Answers questions about one profile and workload, and remembers the answers."""

    def __init__(self, profile: Profile, workload: Workload) -> None:
        self.profile, self.workload = profile, workload
        self.unit_cost = cache(self._unit_cost)
        self.unit_state = cache(self._unit_state)
        self.unit_seconds = cache(self._unit_seconds)
        self.slowest_link = cache(self._slowest_link)
        self.widest_item = max(ITEM_BYTES[device.precision] for device in profile.devices)
        self.fetch_seconds = cache(self._fetch_seconds)
        self.host_room = cache(self._host_room)
        self.count = lru_cache(maxsize=4096)(self._count)
        self.scratch_bytes = cache(self._scratch_bytes)
        self.host_scratch_bytes = cache(self._host_scratch_bytes)
        architecture = workload.architecture
        self.sorts = sorts_of(architecture)
        self.learning = {unit for unit in self.sorts if runs_backward(architecture, unit)}
        self.stack = architecture if isinstance(architecture, SequentialModel) else None
        self.shares_tied_matrix = not self.stack and workload.decoder.tied and architecture == workload.decoder.plain
        self.shared_tensors = cache(self._shared_tensors)

    def _shared_tensors(self, sort: CostKey) -> frozenset[str]:
        """Those of its tensors that other units hold too."""
        if self.stack:
            return frozenset(held.name for held in self.stack[sort].tensors if len(self.stack.holders[held.name]) > 1)
        return frozenset([TOKEN_TABLE] * (self.workload.decoder.tied and sort in ("embed", "head")))

    def _count(self, units: tuple[str, ...] | frozenset[str]) -> Counter[CostKey]:
        return Counter(map(self.sorts.__getitem__, units))

    def _unit_cost(self, shard: Shard, sort: CostKey, size: int) -> UnitCost | None:
        device, workload = self.profile.devices[shard.rank], self.workload
        cost = device.cost(Probe.of(shard, sort, size))
        if cost is None or not workload.keeps_keys or kind_of_sort(sort) != "attn":
            return cost
        elements = 2 * size * workload.tokens_per_sample * len(shard.share.kv_heads) * workload.decoder.head_dim
        kept = elements * ITEM_BYTES[device.precision] + device.alignment
        return UnitCost(*cost[:2], *(bytes_ + kept for bytes_ in cost[2:]))

    def deferral(self, shard: Shard, sort: CostKey, size: int) -> Deferral | None:
        return self.profile.devices[shard.rank].deferrals.get(Probe.of(shard, sort, size))

    def _unit_state(
        self, site: DeviceGroup, shard: Shard, sort: CostKey, state_share: float, present: frozenset[str] = frozenset()
    ) -> State:
        """`present` has the shared tensors that an earlier unit on this rank has brought."""
        device, workload = self.profile.devices[shard.rank], self.workload
        gradient_item = ITEM_BYTES[workload.gradient_precision(device.precision)]

        def aligned(size: int) -> int:
            return -(-size // device.alignment) * device.alignment

        states, part = [], shard.share.of(kind_of_sort(sort))
        model, unit = (self.stack, sort) if self.stack else example_of(workload.decoder, sort)
        for spec in unit_tensors(model, unit):
            if spec.name in present:
                continue
            is_tied_copy = not spec.name.startswith(f"{unit}.")
            rows = len(spec.rows(part))
            owned = 0 if is_tied_copy or not spec.trained or not (spec.rows_each or shard == site[0]) else rows
            if state_share < 1:  # `ownership` rounds to whole rows.
                owned = min(owned, math.ceil(owned * state_share) + (len(site) > 1))
            optimizer = sum(map(aligned, workload.optimizer_tensors(spec, owned, device.precision)))
            padded = spec.rows_in_memory(part, device.kernels.vocabulary_multiple)
            weight = aligned(workload.weight_bytes(spec, padded, device.precision))
            gradient = aligned(padded * spec.row_size * gradient_item) if spec.trained else 0
            learning = rows * spec.row_size if spec.trained else 0
            states.append((State(weight, gradient, optimizer, learning, owned * spec.row_size), 1))
        return State.total(states) if states else State()

    def _unit_seconds(self, site: DeviceGroup, sort: CostKey, size: int) -> tuple[float, float]:
        """Forward and backward, with the partners' meetings. Infinite if a rank cannot run its share."""
        costs = [cost for shard in site if (cost := self.unit_cost(shard, sort, size))]
        if len(costs) < len(site):
            return math.inf, math.inf
        forward, backward = (max(cost.forward_seconds for cost in costs), max(cost.backward_seconds for cost in costs))
        if len(site) == 1:
            return forward, backward
        ranks = tuple(shard.rank for shard in site)
        link, steps = self.slowest_link(ranks, ranks), 2 * (len(site) - 1)
        devices = [self.profile.devices[rank] for rank in ranks]
        # Partners meet in every unit, so each pass takes as long as whichever happens to be slower in it.
        lockstep = 1 + max(device.jitter for device in devices)
        forward, backward = lockstep * forward, lockstep * backward
        ring = steps * link.seconds(self.hidden_bytes(ranks[0], size) / len(site))
        ring *= _HOST_RING_FACTOR if any(device.is_cpu for device in devices) else 1
        ring_back = ring if backward else 0.0
        if sort == "head":
            chunks = math.ceil(
                size * self.workload.tokens_per_sample / (site[0].loss_chunk or devices[0].kernels.loss_chunk)
            )
            return forward + 2 * chunks * steps * link.latency_seconds, backward + ring_back
        mask = link.seconds(self.workload.hidden_elements(size)) if self.workload.decoder.dropout else 0.0
        return forward + ring + mask, backward + (0.0 if sort == "embed" else ring_back)

    def _fetch_seconds(
        self, site: DeviceGroup, shard: Shard, sort: CostKey, size: int, group: int, is_recomputed: bool
    ) -> tuple[float, float]:
        """What streaming a unit adds to a group's forward and backward pass. A card copies while it computes."""
        device, state = self.profile.devices[shard.rank], self.unit_state(site, shard, sort, 1.0)
        forward, backward = self.unit_seconds(site, sort, size)
        if device.host is None or math.isinf(forward):
            return 0.0, 0.0
        moved = (state.weight_bytes, (state.weight_bytes + 2 * state.gradient_bytes) * (backward > 0))
        onward, back = (
            max(size / device.host.copy_bytes_per_second - (0.0 if device.is_cpu else group * busy), 0.0)
            for size, busy in zip(moved, (forward, backward + is_recomputed * forward))
        )
        return onward, back

    def _slowest_link(self, ranks: Sequence[int], others: Sequence[int]) -> Link:
        pairs = combinations(ranks, 2) if ranks == others else ((a, b) for a in ranks for b in others if a != b)
        links = [self.profile.link(*pair) for pair in pairs]
        return Link(max(link.latency_seconds for link in links), min(link.bytes_per_second for link in links))

    def hidden_bytes(self, rank: int, size: int) -> int:
        return self.workload.hidden_elements(size) * ITEM_BYTES[self.profile.devices[rank].precision]

    def send_seconds(
        self, source: DeviceGroup, destination: DeviceGroup, size: int, before: str | None = None
    ) -> float:
        """Across the cut `before` a unit, or the cheapest cut. Hidden states travel in the sender's type."""
        if self.stack:
            sent = size * (self.stack[before].input_bytes if before else 0)
        else:
            sent = self.hidden_bytes(source[0].rank, size)
        copies = math.ceil(len(destination) / len(source))
        return max(
            self.profile.link(source[index % len(source)].rank, shard.rank).seconds(copies * sent)
            for index, shard in enumerate(destination)
        )

    def fixed_bytes(self, rank: int) -> int:
        device = self.profile.devices[rank]
        bookkeeping = _BOOKKEEPING_TENSORS * max(device.alignment, _BOOKKEEPING_BYTES)
        return device.fixed_bytes + bookkeeping + self.workload.rotary_table_bytes

    def step_bytes(self, rank: int, updated: Iterable[CostKey], shares_parameters: bool) -> int:
        """Scratch space after the last backward pass, when no activations are left. `updated`: on the device."""
        device, workload = self.profile.devices[rank], self.workload
        chunk = workload.chunk_elements(device.chunk_elements)
        norm = chunk * (workload.gradient_precision(device.precision) != "fp32")  # It widens a quarter of a chunk.
        updated = () if has_fused_step(workload.optimizer, device.kernels.fused) else updated
        updates = (self.scratch_bytes(sort, device.precision, chunk, device.alignment) for sort in updated)
        return max(norm, 4 * workload.bucket_elements * shares_parameters, *updates)

    def _scratch_bytes(self, sort: CostKey, precision: Precision, chunk: int, alignment: int) -> int:
        workload = self.workload
        model, unit = (self.stack, sort) if self.stack else example_of(workload.decoder, sort)
        owned = (spec for spec in unit_tensors(model, unit) if spec.trained and spec.name.startswith(f"{unit}."))
        is_narrow = workload.master_precision(precision) != "fp32"
        return max((scratch_bytes(workload.optimizer, spec, is_narrow, chunk, alignment) for spec in owned), default=0)

    def staging_bytes(self, rank: int) -> int:
        """The two buffers through which offloaded parameters are updated."""
        precision = self.profile.devices[rank].precision
        each = (
            ITEM_BYTES[self.workload.weight_precision(precision)]
            + ITEM_BYTES[self.workload.gradient_precision(precision)]
        )
        return 2 * each * self.workload.staging_elements

    def _host_scratch_bytes(self, rank: int) -> int:
        precision, chunk = self.profile.devices[rank].precision, self.workload.host_chunk_elements
        return max(self.scratch_bytes(sort, precision, chunk, 1) for sort in set(self.sorts.values()))

    def _host_room(self, machine: int) -> int:
        """What is left for offloading. Each worker needs its process, and a tensor's room for loading."""
        devices = [device for device in self.profile.devices if device.machine == machine]
        taken = sum(device.process_bytes + device.is_cpu * device.budget_bytes for device in devices)
        return max(
            self.profile.host_memory.get(machine, 0) - taken - 4 * self.workload.largest_tensor * len(devices), 0
        )

    @staticmethod
    def waiting_bytes(sort: CostKey, kept: int, hidden: int) -> int:
        """For each other micro-batch of a group, while a unit that keeps so much runs one of them."""
        return max(kept, hidden) if sort == "head" else kept + hidden

    def layer_bytes(self, shard: Shard, unit: str, group: int) -> tuple[int, int, int]:
        """For a batch in one of a user's layers: what is held, what is held if it is recomputed, and temporaries."""
        cost = self.unit_cost(shard, unit, 1)
        assert cost and self.stack
        layer = self.stack[unit]
        waiting = (group - 1) * (layer.input_bytes + layer.output_bytes)
        kept = min(layer.input_bytes, cost.held_bytes)
        return cost.held_bytes, kept, max(cost[3:]) - kept + waiting

    def layer_buffer_bytes(self, first: str, last: str, in_flight: int, group: int) -> int:
        """Outputs until their gradients return, and one message each way at either end."""
        assert self.stack
        before, after = first != "layer.0", self.stack[last] is not self.stack.layers[-1]
        return group * (
            2 * before * self.stack[first].input_bytes + (in_flight + 1) * after * self.stack[last].output_bytes
        )

    def buffer_bytes(self, rank: int, size: int, overlap: bool, *, refills: bool, reaches_lead: bool) -> "Buffers":
        """`refills`: forward passes follow the first backward one. `reaches_lead`: the warm-up is whole."""
        sent = self.hidden_bytes(rank, size)
        prefetched = self.workload.hidden_elements(size) * self.widest_item if overlap else 0
        return Buffers(sent, sent * refills, prefetched * reaches_lead, prefetched * refills)


class Buffers(NamedTuple):
    """What the schedule keeps for transfers, on a stage that has a neighbour on that side."""

    output: int
    """For each micro-batch in flight, until its gradient returns."""
    gradient_out: int
    """During a forward pass, on its way to the previous stage."""
    gradient_in: int
    """During a forward pass, arriving from the next stage."""
    input_in: int
    """During a backward pass, arriving from the previous stage."""
