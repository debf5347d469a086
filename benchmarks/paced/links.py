"""Paces transfers as NCCL makes them: each starts when both ends have reached it, and those of a pair take turns."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import permutations

import torch.distributed as dist
from torch import Tensor

from benchmarks.paced.device import PacedDevice
from benchmarks.paced.events import Task, end_times
from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.transport import Transfer, Transport
from mpipe.distributed.world import RankInfo, World
from mpipe.planner.routes import Ranks

_HOST_ROUND_SECONDS = 2e-4

Seconds = Callable[[Tensor, Ranks, float], float]
"""The time that a part of a tensor takes on the slowest link between some ranks."""


class PacedWorld(World):
    def __init__(self, rank_info: RankInfo, store: dist.Store, device: PacedDevice, machines: Sequence[int]) -> None:
        super().__init__(rank_info, store, Heartbeat())
        self._device, self._machines = device, machines
        self._meetings, self._streams = Counter[Hashable](), dict[Hashable, int]()

    def meeting(self, *place: Hashable) -> Hashable:
        """Returns a value that is equal on the ranks that come to a place for the same time."""
        self._meetings[place] += 1
        return place, self._meetings[place], "meeting"

    def meet_hosts(self, ranks: Ranks) -> int:
        return self._device.on_host("", _HOST_ROUND_SECONDS * (len(ranks) > 1), self.meeting("hosts", ranks))

    def barrier(self) -> int:
        return self.meet_hosts(tuple(range(self.size)))

    def gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        self.barrier()
        return super().gather_numbers(numbers)

    def post(self, ends: tuple[int, int], seconds: float, stream: Hashable) -> Callable[[], None]:
        """Starts a transfer from one rank to another, and returns what makes the device wait for it."""
        after = (self._streams.get(stream, 0), self._device.mark_time())
        task = Task(after, seconds, "transfer", self.networks([ends]), self.meeting(*ends))
        self._streams[stream] = self._device.add(task)
        return partial(self._device.compute_after, self._streams[stream])

    def networks(self, pairs: Sequence[tuple[int, ...]]) -> tuple[Hashable, ...]:
        """Returns the directions of the network between machines that these senders and receivers use."""
        crossings = {(self._machines[sender], self._machines[receiver]) for sender, receiver in pairs}
        return tuple(("network", one, other) for one, other in sorted(crossings) if one != other)

    def work_out_times(self) -> None:
        tasks = self.gather(self._device.tasks)
        self._device.ends = self.once(lambda: end_times(tasks))[self.rank]


class _PacedTransfer(Transfer):
    def __init__(self, real: Transfer, wait: Callable[[], None]) -> None:
        self._real, self._wait = real, wait

    def wait(self) -> Tensor:
        self._wait()
        return self._real.wait()


class PacedTransport(Transport):
    device: PacedDevice
    world: PacedWorld

    def __init__(self, world: PacedWorld, device: PacedDevice, seconds: Seconds) -> None:
        super().__init__(world, device)
        self._seconds = seconds

    def send(self, tensor: Tensor, peer: int, between_hosts: bool = False) -> Transfer:
        wait = self.world.post((self.rank, peer), self._seconds(tensor, (self.rank, peer), 1), peer)
        return _PacedTransfer(super().send(tensor, peer, between_hosts), wait)

    def receive(self, into: Tensor, peer: int, between_hosts: bool = False) -> Transfer:
        wait = self.world.post((peer, self.rank), self._seconds(into, (self.rank, peer), 1), peer)
        return _PacedTransfer(super().receive(into, peer, between_hosts), wait)

    def broadcast(self, tensor: Tensor, root: int, ranks: Ranks) -> Transfer:
        if len(ranks) > 2:
            self._take_time(self._seconds(tensor, ranks, 1), ranks, [(root, other) for other in ranks])
        return super().broadcast(tensor, root, ranks)

    def reduce(self, tensor: Tensor, root: int, ranks: Ranks) -> Transfer:
        if len(ranks) > 2:
            self._take_time(self._seconds(tensor, ranks, 1), ranks, [(other, root) for other in ranks])
        return super().reduce(tensor, root, ranks)

    def all_reduce(self, tensor: Tensor, ranks: Ranks, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        ring = 2 * (len(ranks) - 1) * self._seconds(tensor, ranks, 1 / len(ranks))
        self._take_time(ring, ranks, list(permutations(ranks, 2)))
        super().all_reduce(tensor, ranks, op)

    def any(self, flag: bool, ranks: Ranks) -> bool:
        self.world.meet_hosts(ranks)
        return super().any(flag, ranks)

    def _take_time(self, seconds: float, ranks: Ranks, pairs: Sequence[tuple[int, ...]]) -> None:
        meeting = self.world.meeting("cards", tuple(sorted(ranks)))
        self.device.compute("collective", seconds, self.world.networks(pairs), meeting)
