"""Runs one function on every rank of a new set of workers, and holds what they saw of an update."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from benchmarks.paced.device import Busy, PacedDevice
from mpipe.distributed.world import RankInfo
from mpipe.planner.cost.simulate import Span

T = TypeVar("T")

_TIMEOUT_SECONDS = 600


class Update(NamedTuple):
    seconds: float
    timelines: list[list[Busy]]
    spans: list[list[Span]]
    """These two are by rank."""

    @staticmethod
    def between(first: int, last: int, device: PacedDevice, spans: Sequence[Span] = ()) -> "Update":
        """Returns one rank's view of the time between the ends of two tasks."""
        start, stop = device.ends[first], device.ends[last]
        inside = (each for each in device.timeline() if each.stop > start and each.start < stop)
        clipped = [Busy(kind, max(begin, start) - start, min(end, stop) - start) for kind, begin, end in inside]
        return Update(stop - start, [clipped], [list(spans)])

    @staticmethod
    def of_ranks(views: Sequence["Update"]) -> "Update":
        seconds = max(view.seconds for view in views)
        return Update(seconds, [view.timelines[0] for view in views], [view.spans[0] for view in views])


def on_workers(size: int, work: Callable[[RankInfo, dist.Store], T]) -> list[T]:
    """Forks them from a server that has imported torch, so that a set starts at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.paced.ours", "benchmarks.paced.peers"])
    with tempfile.TemporaryDirectory() as folder, context.Pool(size) as pool:
        tasks = [(work, RankInfo(rank, size, 0, rank, size), Path(folder, "store")) for rank in range(size)]
        results = pool.imap_unordered(_run, tasks)  # So that a rank's error comes before the others' long wait.
        by_rank = dict(results.next(_TIMEOUT_SECONDS) for _ in tasks)
    return [by_rank[rank] for rank in range(size)]


def _run(task: tuple[Callable[[RankInfo, dist.Store], T], RankInfo, Path]) -> tuple[int, T]:
    work, rank_info, path = task
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    result = work(rank_info, dist.FileStore(str(path), rank_info.size))
    dist.barrier()
    return rank_info.rank, result
