"""For one site, the cheapest recomputation and offload with which each run of units fits, for all runs at once.

This is `predict`'s memory model turned round. The search's tests hold the two together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from mpipe.planner.cost.costs import Costs, DeviceGroup
from mpipe.planner.cost.sorts import SORTS
from mpipe.planner.plan import Shard, Stage
from mpipe.planner.search.offload_levels import OffloadLevels
from mpipe.planner.search.runs import ATTN, EMBED, HEAD, MLP, Runs

Recompute = Literal["auto", "none", "all"]
_BLOCK = [ATTN, MLP]
_ABSENT = np.iinfo(np.int64).min // 4


@dataclass(frozen=True)
class Pace:
    """What a stage's place in a schedule means for its memory and time. The counts are of groups."""

    micro_batch_size: int
    group_size: int
    overlap: bool
    in_flight: int
    refills: bool
    reaches_lead: bool
    groups: int
    """In an update. It weighs recomputation against offload, so it is 1 where there is none."""


class _Member(NamedTuple):
    excess: np.ndarray
    """[run, sort]: bytes over budget at the last unit of each sort, with nothing recomputed or offloaded."""
    step_excess: np.ndarray
    savings: np.ndarray
    """By sort, for each micro-batch that passes a recomputed unit."""
    step_seconds: np.ndarray

    def of(self, runs: np.ndarray) -> "_Member":
        return _Member(self.excess[runs], self.step_excess[runs], self.savings, self.step_seconds[runs])


class StageTable:
    def __init__(
        self,
        runs: Runs,
        costs: Costs,
        site: DeviceGroup,
        pace: Pace,
        recompute: Recompute,
        state_share: float,
        ladders: Sequence[OffloadLevels] = (),
    ) -> None:
        """Without a ladder for each shard, nothing is offloaded."""
        self._runs, self._costs, self._site, self._pace = runs, costs, site, pace
        self._recompute, self._state_share, self._ladders = recompute, state_share, ladders
        forward, backward = np.array([costs.unit_seconds(site, sort, pace.micro_batch_size) for sort in SORTS]).T
        runnable = np.isfinite(forward)
        self._forward, backward = np.where(runnable, forward, 0), np.where(runnable, backward, 0)
        self._plain_seconds = pace.group_size * (runs.counts @ (self._forward + backward))
        self._members = [self._member(shard) for shard in site]

        count = len(runs.counts)
        self.seconds = np.full(count + 1, np.inf)
        """By run number: one group forward and backward. Infinite where it does not fit."""
        self.step_seconds = np.zeros(count + 1)
        self._recomputed = np.zeros((count, 2), np.int64)
        """[run, (attn, mlp)]: how many of the run's first units of that sort to recompute."""
        self._levels = np.zeros((len(site), count), np.int64)
        candidates = np.flatnonzero(~(runs.counts[:, ~runnable] > 0).any(1))
        if ladders:
            self._weigh_offload(candidates)
        else:
            self._consider(candidates, self._levels[:, candidates])

    def stage(self, site: DeviceGroup, start: int, stop: int) -> Stage:
        """`site` is this table's own or one just like it."""
        runs, number = self._runs, self._runs.number[start, stop]
        # The earliest ones, since a later unit's own peak comes on top of all that the earlier ones hold.
        chosen = frozenset(
            runs.units[start + index]
            for sort, count in zip(_BLOCK, self._recomputed[number])
            for index in np.flatnonzero(runs.sorts[start:stop] == sort)[:count]
        )
        places = tuple(
            ladder.residency(start, stop, level) for ladder, level in zip(self._ladders, self._levels[:, number])
        )
        return Stage(tuple(runs.units[start:stop]), site, chosen, places if any(map(any, places)) else ())

    def _weigh_offload(self, runs: np.ndarray) -> None:
        """Time is nearly linear in both remedies, so the best mixture lies at one of a few corners."""

        def levels_for(attn: bool, mlp: bool) -> np.ndarray:
            recomputed = self._runs.counts[runs][:, _BLOCK] * [attn, mlp]
            needs = (self._need(member.of(runs), runs, recomputed) for member in self._members)
            return np.stack([ladder.least_level(runs, need) for ladder, need in zip(self._ladders, needs)])

        least = levels_for(*[self._recompute != "none"] * 2)
        self._consider(runs, least)
        if self._recompute == "auto":
            recomputes = self._recomputed[runs].any(1)
            runs, least = runs[recomputes], least[:, recomputes]
            most = levels_for(False, False)
            unstreamed = np.minimum(np.maximum(self._ladders[0].all_optimizer[runs], least), most)
            tried = [least]
            for levels in (most, unstreamed, levels_for(True, False), levels_for(False, True)):
                new = np.all([(levels != earlier).any(0) for earlier in tried], axis=0)
                self._consider(runs[new], levels[:, new])
                tried.append(levels)

    def _consider(self, runs: np.ndarray, levels: np.ndarray) -> None:
        """Keep these levels of offload, with the least recomputation, for the runs that they make faster."""
        members = [self._relieved(index, runs, own) for index, own in enumerate(levels)]
        most = self._runs.counts[runs][:, _BLOCK]
        allowed, recomputed = most * (self._recompute != "none"), most * (self._recompute == "all")
        fits = np.all([self._need(member, runs, allowed) <= 0 for member in members], axis=0)
        if self._recompute == "auto":
            tight = np.flatnonzero(fits & np.any([(member.excess > 0).any(1) for member in members], axis=0))
            if tight.size:
                recomputed[tight] = self._cheapest(runs[tight], [(m.excess[tight], m.savings) for m in members])
        seconds = self._plain_seconds[runs] + self._pace.group_size * (recomputed @ self._forward[_BLOCK])
        if self._ladders:
            seconds += np.max([self._waits(index, runs, own, recomputed) for index, own in enumerate(levels)], axis=0)
        step = np.max([member.step_seconds for member in members], axis=0)
        groups = self._pace.groups
        better = fits & (groups * seconds + step < groups * self.seconds[runs] + self.step_seconds[runs])
        kept = runs[better]
        self.seconds[kept], self.step_seconds[kept] = seconds[better], step[better]
        self._recomputed[kept], self._levels[:, kept] = recomputed[better], levels[:, better]

    def _waits(self, index: int, runs: np.ndarray, levels: np.ndarray, recomputed: np.ndarray) -> np.ndarray:
        """For fetches. The units that are streamed and those that are recomputed are both the earliest."""
        streamed, pace = self._ladders[index].streamed_counts(runs, levels), self._pace
        if not streamed.any():
            return np.zeros(len(runs))
        fetch = partial(self._costs.fetch_seconds, self._site, self._site[index])
        plain, with_recompute = (
            np.array([sum(fetch(sort, pace.micro_batch_size, pace.group_size, again)) for sort in SORTS])
            for again in (False, True)
        )
        return streamed @ plain + np.minimum(streamed[:, _BLOCK], recomputed) @ (with_recompute - plain)[_BLOCK]

    def _relieved(self, index: int, runs: np.ndarray, levels: np.ndarray) -> _Member:
        """A member's figures for just these runs, after offloading."""
        member = self._members[index].of(runs)
        if not self._ladders:
            return member
        ladder = self._ladders[index]
        relief, seconds = ladder.relief[runs, levels], member.step_seconds + ladder.extra_step_seconds[runs, levels]
        return _Member(member.excess - relief[:, None], member.step_excess - relief, member.savings, seconds)

    def _member(self, shard: Shard) -> _Member:
        costs, runs, pace, site = self._costs, self._runs, self._pace, self._site
        device, size, group = costs.profile.devices[shard.rank], pace.micro_batch_size, pace.group_size
        counts, hidden = runs.counts, costs.hidden_bytes(shard.rank, size)
        has_embed, has_head = counts[:, EMBED] > 0, counts[:, HEAD] > 0

        states = [costs.unit_state(site, shard, sort, self._state_share) for sort in SORTS]
        tied_copy = (
            states[HEAD].bytes
            - costs.unit_state(site, shard, "head", self._state_share, costs.shared_tensors("head")).bytes
        )
        state = counts @ [state.bytes for state in states] - (has_embed & has_head) * tied_copy
        room = device.budget_bytes - costs.fixed_bytes(shard.rank) - state
        step_seconds = counts @ [state.owned_parameters for state in states] * device.step_seconds_per_parameter

        unit_costs = [costs.unit_cost(shard, sort, size) for sort in SORTS]
        held, forward_peak, backward_peak = np.array([cost[2:] if cost else (0, 0, 0) for cost in unit_costs]).T
        buffers = costs.buffer_bytes(
            shard.rank, size * group, pace.overlap, refills=pace.refills, reaches_lead=pace.reaches_lead
        )
        during_forward = runs.sends_gradients * buffers.gradient_out + runs.receives_gradients * buffers.gradient_in
        during_backward = ~has_embed * buffers.input_in
        peaks = np.maximum(forward_peak + during_forward[:, None], backward_peak + during_backward[:, None])
        waiting = [(group - 1) * costs.waiting_bytes(sort, own, hidden) for sort, own in zip(SORTS, held)]
        others = (pace.in_flight - 1) * (group * (counts @ held) + ~has_head * buffers.output)
        excess = np.where(
            counts > 0, (others - room)[:, None] + group * (runs.before @ held) + waiting + peaks, _ABSENT
        )

        shares = costs.shares_tied_matrix & (has_embed != has_head) | (len(site) > 1 or self._state_share < 1)
        updates = [costs.step_bytes(shard.rank, [sort] * (self._state_share > 0), False) for sort in SORTS]
        step = np.maximum(((counts > 0) * updates).max(1), shares * costs.step_bytes(shard.rank, (), True))
        return _Member(excess, step - room, np.maximum(held - hidden, 1), step_seconds)

    def _need(self, member: _Member, runs: np.ndarray, recomputed: np.ndarray) -> np.ndarray:
        """Bytes over budget once so many of each run's units are recomputed."""
        excess, before = member.excess, self._runs.before[runs]
        for sort, count in zip(_BLOCK, recomputed.T):
            is_own = np.arange(len(SORTS)) == sort
            excess = excess - member.savings[sort] * self._copies(count[:, None], before[:, :, sort], is_own)
        return np.maximum(excess.max(1), member.step_excess)

    def _copies(self, recomputed: np.ndarray, before: np.ndarray, is_own: np.ndarray | bool) -> np.ndarray:
        """Activations spared at some unit by recomputing the first units of a sort, which may be its own."""
        group = self._pace.group_size
        spared = (self._pace.in_flight - 1) * recomputed + np.minimum(recomputed, before)
        return spared if group == 1 else group * spared + (group - 1) * (is_own & (recomputed > before))

    def _cheapest(self, runs: np.ndarray, members: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """For every number of attention units, the fewest MLPs that make up the rest. Then the fastest pair."""
        counts, before, in_flight = self._runs.counts[runs], self._runs.before[runs], self._pace.in_flight
        attn, all_mlps = np.arange(counts[:, ATTN].max() + 1), counts[:, MLP, None]
        mlp = np.zeros((len(runs), len(attn)))
        for sort in np.flatnonzero(np.any([(excess > 0).any(0) for excess, _ in members], axis=0)):
            attn_copies = self._copies(attn, before[:, sort, ATTN, None], sort == ATTN)
            mlp_before = before[:, sort, MLP, None]
            for excess, savings in members:
                missing = np.ceil((excess[:, sort, None] - attn_copies * savings[ATTN]) / savings[MLP])
                copies = np.ceil(missing / self._pace.group_size)
                # An MLP ahead of this unit saves a copy for each group in flight, a later one one fewer.
                late = np.ceil((copies - mlp_before) / (in_flight - 1)) if in_flight > 1 else np.inf
                needed = np.where(copies <= in_flight * mlp_before, np.ceil(copies / in_flight), late)
                if sort == MLP and self._pace.group_size > 1:  # The last one also spares its own group.
                    needed = np.where(
                        missing <= self._copies(all_mlps, mlp_before, True), np.minimum(needed, all_mlps), needed
                    )
                mlp = np.maximum(mlp, needed)
        possible = (attn <= counts[:, ATTN, None]) & (mlp <= all_mlps)
        mlp = np.where(possible, mlp, 0)
        best = np.where(possible, attn * self._forward[ATTN] + mlp * self._forward[MLP], np.inf).argmin(1)
        return np.stack([best, mlp[np.arange(len(runs)), best]], axis=1)
