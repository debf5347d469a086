"""Tries links under a deadline, and chooses what to fall back on when one fails."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

import torch
import torch.distributed as dist

from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.world import World
from mpipe.errors import PeerLostError, SharedError
from mpipe.hardware.device import Device
from mpipe.planner.routes import Ranks

T = TypeVar("T")

LINKS_VARIABLE = "MPIPE_LINKS"
DEADLINE_SECONDS = 25.0
# NCCL's first call loads hundreds of megabytes of kernels, perhaps from a cold disk, and may compile them.
_COLD_START_DEADLINES = 5
# Each fallback keeps the settings of those before it.
_FALLBACKS = {
    "no-p2p": ("NCCL_P2P_DISABLE", "1", "peer-to-peer transfers"),
    "no-cumem": ("NCCL_CUMEM_ENABLE", "0", "NCCL's cuMem allocations"),
}


class CorruptedError(Exception):
    pass


class LinkError(SharedError):
    """A link has failed. A thread may still be stuck on it, so this process can only be ended or replaced."""

    def __init__(self, ranks: Ranks, fault: str, over_nccl: bool) -> None:
        self.finding = f"The link between ranks {' and '.join(map(str, ranks))} {fault}."
        self.over_nccl = over_nccl
        super().__init__(f"{self.finding} Between machines, check the firewall and GLOO_SOCKET_IFNAME.")


def nccl_is_allowed() -> bool:
    return dist.is_nccl_available() and os.environ.get(LINKS_VARIABLE) != "host"


def fallback(world: World) -> tuple[dict[str, str], str]:
    """Returns the environment to restart in, and a line about it. NCCL reads its settings once per process."""
    for name, (variable, value, without) in _FALLBACKS.items():
        if not all(world.gather(os.environ.get(variable) == value)):
            return {LINKS_VARIABLE: name, variable: value}, f"Going on without {without} ({variable}={value})."
    return {LINKS_VARIABLE: "host"}, f"Going on without NCCL, by gloo through host memory ({LINKS_VARIABLE}=host)."


def try_links(
    world: World,
    device: Device,
    links: Iterable[Ranks],
    attempt: Callable[[Ranks], T],
    is_nccl: Callable[[Ranks], bool],
) -> dict[Ranks, T]:
    """Tries each link, and returns the results of those that this rank is on. Every rank must call it."""
    results = {}
    for together in _rounds(links):
        fault = None
        for ranks in (ranks for ranks in together if world.rank in ranks):
            try:
                with world.heartbeat.waiting(f"testing the link between ranks {ranks}"):
                    beats, future = world.heartbeat.beats, _in_background(device, attempt, ranks)
                    allowed = DEADLINE_SECONDS
                    # A broken link hangs a transfer. Until the first call has returned, NCCL is only starting.
                    if wait([future], allowed).not_done and is_nccl(ranks) and world.heartbeat.beats == beats:
                        allowed *= _COLD_START_DEADLINES
                        _wait_while_starting(future, allowed - DEADLINE_SECONDS, world.heartbeat)
                    results[ranks] = future.result(0)
            except TimeoutError:
                fault = (ranks, f"stalled for {allowed:g} s")
            except CorruptedError:
                fault = (ranks, "corrupts what is sent")
            except (dist.DistError, torch.AcceleratorError, PeerLostError) as error:
                # NCCL says that its peer has exited whenever a connection breaks. If so, the gathering below tells.
                if isinstance(error, PeerLostError) and not is_nccl(ranks):
                    raise
                fault = (ranks, f"failed ({_reason(error)})")
        # Where one end fails the other stalls, and the failure is the better clue.
        if faults := sorted(filter(None, world.gather(fault)), key=lambda fault: fault[1].startswith("stalled")):
            raise LinkError(*faults[0], over_nccl=is_nccl(faults[0][0]))
    return results


def _wait_while_starting(future: Future[T], seconds: float, heartbeat: Heartbeat) -> None:
    """Waits for NCCL to start. The wait has a deadline of its own, so the watchdog is told that it is no stall."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and wait([future], 0.2).not_done:
        heartbeat.beat("waiting for NCCL to start")


def _reason(error: Exception) -> str:
    """Returns the line of an error that names its cause: NCCL's last, or CUDA's first."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0 if isinstance(error, torch.AcceleratorError) else -1][:200]


def expect(received: torch.Tensor, sent: torch.Tensor) -> None:
    if not torch.equal(received, sent):
        raise CorruptedError


def _in_background(device: Device, attempt: Callable[[Ranks], T], ranks: Ranks) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            device.bind_thread()
            future.set_result(attempt(ranks))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # An executor's thread would be waited for at exit.
    return future


def _rounds(links: Iterable[Ranks]) -> Iterator[list[Ranks]]:
    """Yields the links in rounds, whose links have no rank in common, so none waits for another."""
    left = sorted(set(links), key=lambda ranks: (ranks[0] ^ ranks[1], ranks))
    while left:
        busy, now = set[int](), []
        for ranks in left:
            if busy.isdisjoint(ranks):
                busy.update(ranks)
                now.append(ranks)
        left = [ranks for ranks in left if ranks not in now]
        yield now
