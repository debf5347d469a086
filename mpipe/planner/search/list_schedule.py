"""Orders a pipeline's passes by their measured times, with a list scheduler that keeps each rank within its memory."""

import heapq
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from mpipe.planner.cost.simulate import StageTimes


class StageRoom(NamedTuple):
    """The bytes that a micro-batch keeps in a stage, on the fullest of its ranks."""

    saved: int
    deferred: int
    defers: bool

    @property
    def most(self) -> int:
        """A stage keeps this for each micro-batch in flight, so that a backward pass never needs more room."""
        return max(self.saved, self.deferred)


class Ordered(NamedTuple):
    order: str
    seconds: float
    most_deferred: tuple[int, ...]
    """By stage."""


def list_schedule(
    lanes: Sequence[int],
    times: Sequence[StageTimes],
    sizes: Sequence[StageRoom],
    rooms: dict[int, int],
    count: int,
    eagerness: float,
) -> Ordered:
    """Takes the room of each lane, which must hold one micro-batch in each of its stages.

    A lane that is free takes the ready pass that would start first if micro-batches entered at an even pace, which is
    that of the busiest lane divided by `eagerness`. Weight gradients fill the time in which no other pass can run.
    """
    last, own = len(lanes) - 1, {lane: [i for i, each in enumerate(lanes) if each == lane] for lane in lanes}
    # A micro-batch's chain of passes has the forward ones first, and then the backward ones from the last stage.
    stages = [*range(last + 1), *range(last, -1, -1)]
    seconds = [each.forward + each.fetch_for_forward for each in times]
    seconds += [each.backward - each.weights + each.fetch_for_backward for each in reversed(times)]
    sends = [*(each.send_output for each in times), *(each.send_gradient for each in reversed(times))]
    offsets = [0.0, *accumulate(seconds)]
    pace = max(sum(times[stage].busy for stage in each) for each in own.values()) / eagerness
    links = {lane: [link for link, stage in enumerate(stages) if lanes[stage] == lane] for lane in own}
    needs = [each.most for each in sizes]
    most = 2 * len(own)  # More micro-batches than this, in flight or deferred, would only take memory.

    arrivals: list[list[float]] = [[0.0] * count, *([] for _ in stages)]
    started, owed, most_owed = [0] * len(stages), [0] * len(lanes), [0] * len(lanes)
    free, held = dict.fromkeys(own, 0.0), dict.fromkeys(own, 0)
    events, ends = [(0.0, lane) for lane in sorted(own)], list[tuple[float, int, str]]()

    def has_room(stage: int, lane: int) -> bool:
        """Keeps room for one micro-batch in each later stage of the lane, without which none could finish."""
        in_flight = started[stage] - started[-1 - stage]
        kept = sum(needs[later] for later in own[lane] if later > stage and started[later] == started[-1 - later])
        return in_flight < most and held[lane] + needs[stage] + kept <= rooms[lane]

    while events:
        now, lane = heapq.heappop(events)
        if now < free[lane]:
            continue
        ready = [
            (started[link] * pace + offsets[link], link)
            for link in links[lane]
            if started[link] < len(arrivals[link]) and arrivals[link][started[link]] <= now
            if (owed[stages[link]] < most if link > last else has_room(link, lane))
        ]
        if ready:
            link = min(ready)[1]
            stage, end = stages[link], now + seconds[link]
            if link <= last:
                held[lane] += needs[stage]
                end = end if started[link] else max(end, times[stage].first_forward_end)
            else:
                owed[stage] += sizes[stage].defers
                most_owed[stage] = max(most_owed[stage], owed[stage])
                held[lane] -= needs[stage] - sizes[stage].deferred
            started[link] += 1
            arrivals[link + 1].append(end + sends[link])
            if link + 1 < len(stages):
                heapq.heappush(events, (end + sends[link], lanes[stages[link + 1]]))
            word = f"{'F' if link <= last else 'B'}{stage}"
        elif waiting := [stage for stage in own[lane] if owed[stage]]:
            stage = max(waiting, key=lambda each: owed[each])
            owed[stage] -= 1
            held[lane] -= sizes[stage].deferred
            word, end = f"W{stage}", now + times[stage].weights
        else:
            continue
        free[lane] = end
        ends.append((end, len(ends), word))
        heapq.heappush(events, (end, lane))
    return Ordered(" ".join(word for *_, word in sorted(ends)), max(free.values()), tuple(most_owed))
