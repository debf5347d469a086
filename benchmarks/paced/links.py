"""Paces transfers as NCCL makes them: each starts when both ends have reached it, and those of a pair take turns."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.paced.device import PacedDevice
from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.transport import Transfer, Transport
from mpipe.distributed.world import RankInfo, World
from mpipe.planner.routes import Ranks

_HOST_ROUND_SECONDS = 2e-4

Seconds = Callable[[Tensor, Ranks, float], float]
"""The time that a part of a tensor takes on the slowest link between some ranks."""


@dataclass
class _Posted:
    own: Tensor
    theirs: Tensor
    works: list[dist.Work | None]
    seconds: float
    end: float | None = None


class Links:
    """The ends of a transfer tell each other when they reached it, and so work out the same end for it."""

    def __init__(self, device: PacedDevice) -> None:
        self._device, self._group = device, dist.new_group(backend="gloo")
        self._queues = defaultdict[Hashable, deque[_Posted]](deque)
        self._free = defaultdict[Hashable, float](float)

    def post(self, peer: int, sends: bool, seconds: float, stream: Hashable) -> Callable[[], None]:
        """Returns what makes the device wait for the transfer."""
        own, theirs = (torch.tensor([self._device.mark_time()], dtype=torch.float64) for _ in range(2))
        works = [dist.isend(own, peer, self._group, int(sends)), dist.irecv(theirs, peer, self._group, int(not sends))]
        self._queues[stream].append(posted := _Posted(own, theirs, works, seconds))

        def wait() -> None:
            while posted.end is None:
                oldest = self._queues[stream].popleft()
                for work in filter(None, oldest.works):
                    work.wait()
                start = max(float(oldest.own), float(oldest.theirs), self._free[stream])
                oldest.end = self._free[stream] = start + oldest.seconds
            self._device.compute_after(posted.end)

        return wait


class PacedWorld(World):
    def __init__(self, rank_info: RankInfo, store: dist.Store, device: PacedDevice) -> None:
        super().__init__(rank_info, store, Heartbeat())
        self._device = device

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        *gathered, times = super().gather_numbers([*numbers, self._device.host_time])
        self._device.host_after(max(times) + _HOST_ROUND_SECONDS * (self.size > 1))
        return gathered


class _PacedTransfer(Transfer):
    def __init__(self, real: Transfer, wait: Callable[[], None]) -> None:
        self._real, self._wait = real, wait

    def wait(self) -> Tensor:
        self._wait()
        return self._real.wait()


class PacedTransport(Transport):
    device: PacedDevice

    def __init__(self, world: World, device: PacedDevice, seconds: Seconds) -> None:
        super().__init__(world, device)
        self._links, self._seconds = Links(device), seconds

    def send(self, tensor: Tensor, peer: int, between_hosts: bool = False) -> Transfer:
        wait = self._links.post(peer, True, self._seconds(tensor, (self.rank, peer), 1), peer)
        return _PacedTransfer(super().send(tensor, peer, between_hosts), wait)

    def receive(self, into: Tensor, peer: int, between_hosts: bool = False) -> Transfer:
        wait = self._links.post(peer, False, self._seconds(into, (self.rank, peer), 1), peer)
        return _PacedTransfer(super().receive(into, peer, between_hosts), wait)

    def all_reduce(self, tensor: Tensor, ranks: Ranks, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        super().all_reduce(tensor, ranks, op)
        # A ring takes twice the steps of a broadcast, whose time has been counted, with a part of the tensor in each.
        ring = 2 * (len(ranks) - 1) * self._seconds(tensor, ranks, 1 / len(ranks))
        self.device.compute("collective", ring - self._seconds(tensor, ranks, 1))

    def any(self, flag: bool, ranks: Ranks) -> bool:
        self.device.host_after(self._latest(self.device.host_time, ranks) + _HOST_ROUND_SECONDS)
        return super().any(flag, ranks)

    def _collective(self, tensor: Tensor, ranks: Ranks, call: Callable[[Tensor, dist.ProcessGroup], object]) -> None:
        self.device.compute_after(self._latest(self.device.mark_time(), ranks))
        self.device.compute("collective", self._seconds(tensor, ranks, 1))
        super()._collective(tensor, ranks, call)

    def _latest(self, own: float, ranks: Ranks) -> float:
        latest = torch.tensor([own], dtype=torch.float64)
        dist.all_reduce(latest, dist.ReduceOp.MAX, self._host_groups[tuple(sorted(ranks))])
        return float(latest)
