"""Moves tensors between ranks: by NCCL between different cards, otherwise by gloo through the host.

Callers keep to NCCL's rules whichever is used. Both ends know each message's size and type, there are no
tags, and all ranks issue their calls in one global order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from mpipe.distributed import nccl
from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.link_check import expect, nccl_is_allowed, try_links
from mpipe.distributed.world import TIMEOUT, World
from mpipe.hardware.device import Device
from mpipe.hardware.meter import on_host
from mpipe.planner.routes import Ranks

_FIRST_USE_ELEMENTS = 2**20


class Transfer:
    """Tracks a send or receive in progress, and keeps its tensor alive."""

    def __init__(
        self, work: dist.Work | None, tensor: Tensor, heartbeat: Heartbeat, action: str, arriving: Tensor | None = None
    ) -> None:
        self._work, self._tensor, self._arriving = work, tensor, arriving
        self._heartbeat, self._action = heartbeat, action

    def wait(self) -> Tensor:
        """Returns the tensor once it has been transferred. Under NCCL this orders the streams, and the CPU runs on."""
        with self._heartbeat.waiting(self._action):
            if self._work is not None:
                self._work.wait()
        return self._tensor if self._arriving is None else self._tensor.copy_(self._arriving)


class Transport:
    def __init__(self, world: World, device: Device) -> None:
        self.rank, self.heartbeat, self.world, self.device = world.rank, world.heartbeat, world, device
        self._cards = world.gather(nccl.identify_card(device.card, world.rank) if nccl_is_allowed() else None)
        self._groups: dict[Ranks, dist.ProcessGroup] = {}
        self._host_groups: dict[Ranks, dist.ProcessGroup] = {}
        self._used: set[tuple[Ranks, bool]] = set()
        self._is_muted = False

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Opens a scope in which nothing is sent, zeros are received, and collectives change nothing."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def uses_nccl(self, ranks: Sequence[int]) -> bool:
        return len({self._cards[rank] for rank in ranks} - {None}) == len(ranks)

    def open(self, pairs: Iterable[Ranks], groups: Iterable[Ranks] = ()) -> bool:
        """Prepares for transfers within `pairs` and collectives within `groups`. Every rank must call it.

        NCCL connects, and takes memory outside torch's allocator, on first use. So each of its links is used
        here, and the result says whether there was a new one.
        """
        wanted = {(tuple(sorted(ranks)), False) for ranks in pairs} | {(tuple(sorted(ranks)), True) for ranks in groups}
        new = sorted(wanted - self._used)
        self._used |= wanted
        with self.heartbeat.waiting("opening links"):
            for ranks, is_collective in new:
                if is_collective:
                    self._host_groups[ranks] = dist.new_group(list(ranks), TIMEOUT, "gloo")
                # A group for each pair gives it a stream of its own, and torch closes groups in one order.
                if self.uses_nccl(ranks) and ranks not in self._groups:
                    self._groups[ranks] = nccl.new_group(ranks)
        by_nccl = [ranks for ranks, _ in new if self.uses_nccl(ranks)]
        try_links(self.world, self.device, by_nccl, self._warm_up, self.uses_nccl)
        return bool(by_nccl)

    def close(self) -> None:
        """Closes all links, which can be opened again afterwards. Every rank must call it."""
        with self.heartbeat.waiting("closing links"):
            for group in (*self._groups.values(), *self._host_groups.values()):
                dist.destroy_process_group(group)
        self._groups, self._host_groups, self._used = {}, {}, set()

    def _warm_up(self, ranks: Ranks) -> None:
        self.device.release_cache()
        pattern = torch.arange(_FIRST_USE_ELEMENTS, dtype=torch.float32, device=self.device.torch_device) % 251
        arrivals = []
        for root in ranks[:2]:
            message = pattern.clone() if self.rank == root else torch.zeros_like(pattern)
            self.broadcast(message, root, ranks).wait()
            self.reduce(message, root, ranks).wait()
            if self.rank == root:
                arrivals.append((message, len(ranks) - 1))
        if (ranks, True) in self._used:
            self.all_reduce(message := pattern.clone(), ranks)
            arrivals.append((message, len(ranks)))
        self.device.synchronize()
        for message, summands in arrivals:
            expect(message, pattern * summands)

    def send(self, tensor: Tensor, peer: int, between_hosts: bool = False) -> Transfer:
        about = (self.heartbeat, f"sending to rank {peer}")
        if self._is_muted:
            return Transfer(None, tensor, *about)
        with on_host(), self.heartbeat.waiting(about[1]):
            if self.uses_nccl((self.rank, peer)) and not between_hosts:
                return Transfer(nccl.start_transfer(tensor, peer, self._pair(peer), sends=True), tensor, *about)
            staged = tensor.cpu()
            return Transfer(dist.isend(staged, peer), staged, *about)

    def receive(self, into: Tensor, peer: int, between_hosts: bool = False) -> Transfer:
        about = (self.heartbeat, f"receiving from rank {peer}")
        if self._is_muted:
            return Transfer(None, into.zero_(), *about)
        with on_host(), self.heartbeat.waiting(about[1]):
            if self.uses_nccl((self.rank, peer)) and not between_hosts:
                return Transfer(nccl.start_transfer(into, peer, self._pair(peer), sends=False), into, *about)
            arriving = None if into.is_cpu else torch.empty_like(into, device="cpu")
            return Transfer(dist.irecv(into if arriving is None else arriving, peer), into, *about, arriving)

    def broadcast(self, tensor: Tensor, root: int, ranks: Ranks) -> Transfer:
        if len(ranks) == 2:
            return (self.send if self.rank == root else self.receive)(tensor, self._other(ranks))
        self._collective(tensor, ranks, lambda staged, group: dist.broadcast(staged, root, group))
        return Transfer(None, tensor, self.heartbeat, "")

    def reduce(self, tensor: Tensor, root: int, ranks: Ranks) -> Transfer:
        """Leaves in the root's tensor the sum of the other ranks' tensors, which may be overwritten."""
        if len(ranks) == 2:
            return (self.receive if self.rank == root else self.send)(tensor, self._other(ranks))
        if self.rank == root:
            tensor.zero_()
        self._collective(tensor, ranks, lambda staged, group: dist.reduce(staged, root, group=group))
        return Transfer(None, tensor, self.heartbeat, "")

    def all_reduce(self, tensor: Tensor, ranks: Ranks, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        """Reduces in place. Every rank ends with the same bits."""
        self._collective(tensor, ranks, lambda staged, group: dist.all_reduce(staged, op, group))

    def any(self, flag: bool, ranks: Ranks) -> bool:
        """Returns whether any rank's flag is set. The hosts decide it, so no device waits for it."""
        if self._is_muted:
            return flag
        with on_host(), self.heartbeat.waiting(f"a collective of ranks {ranks}"):
            vote = torch.tensor([int(flag)])
            dist.all_reduce(vote, dist.ReduceOp.MAX, self._host_groups[tuple(sorted(ranks))])
            return bool(vote)

    def _pair(self, peer: int) -> dist.ProcessGroup:
        return self._groups[min(self.rank, peer), max(self.rank, peer)]

    def _other(self, pair: Ranks) -> int:
        return pair[0] if pair[1] == self.rank else pair[1]

    def _collective(self, tensor: Tensor, ranks: Ranks, call: Callable[[Tensor, dist.ProcessGroup], object]) -> None:
        if self._is_muted:
            return
        with on_host(), self.heartbeat.waiting(f"a collective of ranks {ranks}"):
            if self.uses_nccl(ranks):
                call(tensor, self._groups[tuple(sorted(ranks))])
                return
            # Copied even from a CPU worker: gloo's thread lets go of the tensor some time after the call
            # returns, and until then it would count against the budget.
            staged = tensor.to("cpu", copy=True)
            call(staged, self._host_groups[tuple(sorted(ranks))])
            tensor.copy_(staged)
