"""Times contenders in one pair of workers. Both ranks make the same calls, and decide by the same numbers."""

import gc
import math
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.peers.breakdown import break_down
from benchmarks.peers.setting import SAMPLES, Inside, Setting, Update
from mpipe.hardware.host import release_freed_memory
from mpipe.workers.worker import Worker


@dataclass
class Entry:
    name: str
    detail: str
    build: Callable[[], Update]
    seconds: list[float] = field(default_factory=list)
    idle: list[list[float]] = field(default_factory=list)
    """For each update, by rank."""
    losses: list[float] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)
    inside: Inside = field(default_factory=Inside)
    breakdown: dict[str, float] = field(default_factory=dict)
    kept: Update | None = None

    @property
    def split(self) -> str:
        return self.inside.plan or self.detail

    @property
    def typical(self) -> float:
        return median(self.seconds) if self.seconds else math.inf

    @property
    def fastest(self) -> float:
        return min(self.seconds, default=math.inf)


def _busy_seconds() -> float:
    """This process's time on a core, and its main thread's time in the queue for one."""
    return time.process_time() + int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


class Arena:
    def __init__(self, setting: Setting, worker: Worker) -> None:
        self.setting, self.worker = setting, worker
        self.tokens = SAMPLES * setting.shape.length

    def run(self, entry: Entry, updates: int, weigh: bool = False, keep: bool = False) -> Entry:
        """From the initial weights, after one update that is not timed. A peer that does not fit gets no times.

        With `keep` it stays built, and its next turn carries on at once.
        """
        if entry.kept:
            for _ in range(updates):
                self._record(entry, entry.kept)
            return entry
        device, world, budgets = self.worker.device, self.worker.world, self.setting.budgets
        is_ours = entry.name.startswith("mpipe")
        if budgets:  # A peer that ran out on one rank would leave the other waiting, so it is judged afterwards.
            device.restrict(budgets[world.rank] if is_ours else 2**50)
        with device.enforcing():
            with device.metering() if weigh else nullcontext():
                update = entry.build()
                device.take_peak_bytes()
                losses = [self._time(update)[2]]
                if weigh:  # A peer has Adam's state only from its second update.
                    losses.append(self._time(update)[2])
            for _ in range(updates):
                losses.append(self._record(entry, update))
                if weigh or budgets:
                    entry.peaks = list(
                        map(max, entry.peaks or (0, 0), world.gather_numbers([device.take_peak_bytes()])[0])
                    )
                if budgets and any(peak > budget for peak, budget in zip(entry.peaks, budgets)):
                    entry.seconds.clear()
                    break
            if weigh and device.card is None:
                loss, entry.breakdown = break_down(update)
                losses.append(sum(world.gather_numbers([loss])[0]))
        entry.losses = max(entry.losses, losses, key=len)
        entry.kept = update if keep else None
        del update
        gc.collect()
        device.release_cache()
        release_freed_memory()
        if world.rank == 0:
            print(f"  {entry.name}, {entry.split}: {self.tokens / entry.fastest:,.0f}", file=sys.stderr, flush=True)
        return entry

    def best_of(self, candidates: Iterable[Entry], count: int, updates: int = 1) -> Entry:
        """The fastest of the first so many that fit. What does not fit costs a try, of which there are few more."""
        if count == 1 and not self.setting.budgets:
            return next(iter(candidates))
        tried: list[Entry] = []
        for entry in candidates:
            tried.append(self.run(entry, updates))
            if sum(bool(each.seconds) for each in tried) == count or len(tried) == count + 4:
                break
        return min(tried, key=lambda entry: entry.fastest)

    def _record(self, entry: Entry, update: Update) -> float:
        seconds, idle, loss = self._time(update)
        entry.seconds.append(seconds)
        entry.idle.append(idle)
        return loss

    def _time(self, update: Update) -> tuple[float, list[float], float]:
        world = self.worker.world
        world.gather_numbers([0])
        start, used = time.perf_counter(), _busy_seconds()
        loss = update()
        self.worker.device.synchronize()
        seconds, busy, losses = world.gather_numbers([time.perf_counter() - start, _busy_seconds() - used, loss])
        return max(seconds), [max(1 - each / max(seconds), 0.0) for each in busy], sum(losses)
