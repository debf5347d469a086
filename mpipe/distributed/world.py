"""Carries the small messages by which a run's workers agree. These go over gloo, from the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from mpipe.distributed.heartbeat import Heartbeat
from mpipe.errors import SharedError, UserError, as_user_error
from mpipe.hardware.meter import on_host

T = TypeVar("T")

# A worker may rightly wait for hours: for a download, for tokenising, or for a CPU's long update.
# Whether the wait is for something alive is the watchdog's to say.
TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class RankInfo:
    """Identifies a worker among those of the run and of its machine."""

    rank: int = 0
    size: int = 1
    machine: int = 0
    local_rank: int = 0
    local_size: int = 1


class World:
    def __init__(self, rank_info: RankInfo, store: dist.Store, heartbeat: Heartbeat) -> None:
        self.rank_info, self.rank, self.size, self.heartbeat = rank_info, rank_info.rank, rank_info.size, heartbeat
        with heartbeat.waiting("connecting to the other ranks"):
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size, timeout=TIMEOUT)

    def close(self) -> None:
        dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        with on_host(), self.heartbeat.waiting("waiting for the other ranks"):
            dist.all_gather_object(values, value)
        return values

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """Gathers numbers in one round, as a list by rank for each number."""
        if self.size == 1:
            return [[number] for number in numbers]
        with on_host(), self.heartbeat.waiting("waiting for the other ranks"):
            own = torch.tensor(numbers, dtype=torch.float64)
            gathered = [torch.empty_like(own) for _ in range(self.size)]
            dist.all_gather(gathered, own)
            return torch.stack(gathered, dim=1).tolist()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank and gathers the results. A user's error on any rank is raised on all."""
        result, message = None, None
        try:
            result = work()
        except (UserError, OSError) as error:
            message = str(as_user_error(error))
        outcomes = self.gather((result, message, self.rank_info.machine))
        for _, message, machine in outcomes:
            if message is not None:
                is_local = self.rank_info.local_size < self.size and any(m != message for _, m, _ in outcomes)
                raise SharedError(f"On machine {machine}: {message}" if is_local else message)
        return [result for result, _, _ in outcomes]  # type: ignore[misc]

    def on_every_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank as `each` does, but returns only this rank's result."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def once(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and returns its result on every rank."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def once_per_machine(self, work: Callable[[], T]) -> T:
        results = self.each(lambda: work() if self.rank_info.local_rank == 0 else None)
        return results[self.rank - self.rank_info.local_rank]  # type: ignore[return-value]
