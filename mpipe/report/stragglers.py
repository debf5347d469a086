"""Notices a device that has slowed down since the run began, as a hot or shared card does."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from mpipe.planner.correction import LASTING_SECONDS, LEAST_TELLING_SECONDS
from mpipe.report.metrics import UpdateRecord

_UPDATES, _SLOWER, _RECOVERED = 7, 1.4, 1.15


class StragglerDetector:
    """Warns of a slow device, and only once in a run, since the remedy is the same whichever device is slow."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels, self._has_warned = labels, False
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets the usual times, which another plan changes."""
        self._recent: deque[list[float]] = deque(maxlen=_UPDATES)
        self._usual: list[float] = []
        self._work = [1.0] * len(self._labels)
        self._slow_seconds = [0.0] * len(self._labels)

    def scale_work(self, factors: Mapping[int, float]) -> None:
        """Scales each rank's expected work, when samples have moved between replicas."""
        self._work = [work * factors.get(rank, 1.0) for rank, work in enumerate(self._work)]

    def remarks(self, record: UpdateRecord) -> Iterator[str]:
        self._recent.append([seconds / work / record.work for seconds, work in zip(record.busy_seconds, self._work)])
        if len(self._recent) < _UPDATES or self._has_warned:
            return
        current = [median(of_rank) for of_rank in zip(*self._recent)]
        self._usual = self._usual or current
        slow = []
        for rank, (now, usual) in enumerate(zip(current, self._usual)):
            if now < _RECOVERED * usual:
                self._slow_seconds[rank] = 0.0
            elif now > _SLOWER * usual and usual * record.work > LEAST_TELLING_SECONDS:
                self._slow_seconds[rank] += record.seconds
                slow.append(f"rank {rank} ({self._labels[rank]}) takes {now / usual:.1f} times as long")
        if max(self._slow_seconds) >= LASTING_SECONDS:
            self._has_warned = True
            yield f"Warning: {' and '.join(slow)} as at first. It may be hot, or shared with another program."
