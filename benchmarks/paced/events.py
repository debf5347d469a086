"""Everything that the ranks did, as tasks that wait for each other, and the times at which those can run."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple


class Task(NamedTuple):
    after: tuple[int, ...]
    """The rank's tasks that must have ended."""
    seconds: float = 0.0
    kind: str = ""
    resources: tuple[Hashable, ...] = ()
    """Tasks take these in the order in which they become ready, whichever stream or rank they are on."""
    meeting: Hashable = None
    """Tasks of several ranks with the same value are one, which waits for all that any of them does."""


def end_times(tasks_by_rank: Sequence[Mapping[int, Task]]) -> list[dict[int, float]]:
    """Raises if the tasks wait for each other in a circle, as they would then on cards."""
    names: dict[Hashable, int] = {}
    merged = [
        {number: names.setdefault(task.meeting or (rank, number), len(names)) for number, task in tasks.items()}
        for rank, tasks in enumerate(tasks_by_rank)
    ]
    tasks, followers, waits = dict[int, Task](), defaultdict(list), [0] * len(names)
    for own, name_of in zip(tasks_by_rank, merged):
        for number, task in own.items():
            tasks[name := name_of[number]] = task
            waits[name] += len(task.after)
            for earlier in task.after:
                followers[name_of[earlier]].append(name)
    ready, ends, free = [0.0] * len(names), dict[int, float](), defaultdict[Hashable, float](float)
    queue = [(0.0, "", name) for name, count in enumerate(waits) if not count]
    while queue:
        now, _, name = heapq.heappop(queue)
        task = tasks[name]
        ends[name] = end = max([now, *(free[each] for each in task.resources)]) + task.seconds
        free.update(dict.fromkeys(task.resources, end))
        for later in followers[name]:
            ready[later], waits[later] = max(ready[later], end), waits[later] - 1
            if not waits[later]:  # Two threads number their tasks in any order, so the kind breaks ties.
                heapq.heappush(queue, (ready[later], tasks[later].kind, later))
    if len(ends) < len(names):
        raise RuntimeError("The ranks wait for each other in a circle.")
    return [{number: ends[name] for number, name in name_of.items()} for name_of in merged]
