"""Ends a job in which a rank has died or stands still, and says which one it was and what it was doing.

Every worker has a thread that posts the status of its main thread and reads the others'. They all find the
same cause, and on each machine the first rank that still answers reports it.
"""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch.distributed as dist
from pydantic import BaseModel, ValidationError

from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.world import RankInfo
from mpipe.hardware.host import WorkMeter
from mpipe.ops.launch import compiling
from mpipe.workers.heartbeat_store import HeartbeatStore
from mpipe.workers.signals import exit_unless_done_within, exit_with

PEER_LOST_STATUS = 3
_LONGEST_TICK, _LONGEST_TEXT = 0.5, 200
# Once a connection has closed, a rank that misses so many ticks is the one that has gone.
_TICKS_OF_GRACE = 6
_LONGEST_COMPILATION_SECONDS = 900


class Status(BaseModel):
    tick: int
    name: str
    machine: int
    pid: int
    action: str
    may_wait: bool
    idle_seconds: float
    has_left: bool
    cause: str | None
    """This says why it left, unless that was only because another had."""


@dataclass
class PeerState:
    status: Status
    silent_seconds: float = 0.0
    is_dead: bool = False
    """This is known only of ranks on this machine."""


def find_failure(peers: Mapping[int, PeerState], limit: float, silence: float) -> str | None:
    """Returns why the job must end, if it must. A rank may idle for `limit` seconds and be silent for `silence`."""
    present = [peer for peer in peers.values() if not peer.status.has_left]
    for peer in present:
        status = peer.status
        if peer.is_dead:
            return f"{status.name} has died. It was last seen in {status.action}."
        if peer.silent_seconds >= silence:
            return f"{status.name} has not answered for {silence:g} s. It was last seen in {status.action}."
    statuses, remedy = [peer.status for peer in present], "If that is to be expected, raise stall_seconds."
    for status in statuses:
        if status.idle_seconds >= limit and not status.may_wait:
            return f"{status.name} has made no progress for {limit:g} s, in {status.action}. {remedy}"
    if statuses and all(status.idle_seconds >= limit for status in statuses):
        longest = sorted(statuses, key=lambda status: -status.idle_seconds)[:8]
        actions = "".join(f"\n  {status.name}: {status.action}" for status in longest)
        return f"No rank has made progress for {limit:g} s, so a link or a card has stalled. Try mpipe doctor.{actions}"
    return None


class Watchdog:
    def __init__(
        self, heartbeats: HeartbeatStore, heartbeat: Heartbeat, rank_info: RankInfo, label: str, stall_seconds: float
    ) -> None:
        self._heartbeats, self._heartbeat, self._rank_info = heartbeats, heartbeat, rank_info
        where = f" on machine {rank_info.machine}" if rank_info.local_size < rank_info.size else ""
        self._name = f"Rank {rank_info.rank} ({label[:_LONGEST_TEXT]}{where})"
        self._limit = self._silence = stall_seconds or float("inf")
        self._tick_seconds = min(_LONGEST_TICK, self._limit / 10)
        self._peers: dict[int, PeerState] = {}
        self._work, self._beats, self._ticks, self._idle_seconds = WorkMeter(), 0, 0, 0.0
        self._compiling_seconds = 0.0
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self, cause: str | None = None) -> None:
        """Stops watching. A `cause` ends the other ranks, and this one is to report it."""
        with self._lock, suppress(OSError, dist.DistError):
            if not self._closed.is_set():
                self._closed.set()
                self._exchange(has_left=True, cause=cause)

    def has_dead_peer(self) -> bool:
        """Returns whether a rank on this machine has ended without saying so."""
        with self._lock, suppress(OSError, dist.DistError):
            if not self._closed.is_set():
                self._exchange()
                statuses = (peer.status for peer in self._local_peers().values())
                return any(not (status.has_left or _is_alive(status.pid)) for status in statuses)
        return False

    def await_cause(self) -> None:
        """Gives the watchdog time to find why a peer has gone. It returns only if no cause comes to light."""
        self._silence = _TICKS_OF_GRACE * self._tick_seconds
        with self._heartbeat.waiting("waiting for a rank that has gone"):
            time.sleep(3 * self._silence)

    def _watch(self) -> None:
        # Time is counted in ticks, so a job that was suspended as a whole does not seem to have stalled.
        while True:
            try:
                with self._lock:
                    if self._closed.is_set():
                        return
                    self._poll()
            except (OSError, dist.DistError):
                if not self._closed.wait(_TICKS_OF_GRACE * self._tick_seconds):  # Or else the job has simply ended.
                    exit_with(1, "Machine 0 has gone. Its output says why." if self._rank_info.local_rank == 0 else "")
            self._closed.wait(self._tick_seconds)

    def _poll(self) -> None:
        self._compiling_seconds = self._compiling_seconds + self._tick_seconds if compiling.is_set() else 0.0
        is_excused = 0 < self._compiling_seconds < _LONGEST_COMPILATION_SECONDS
        # Another thread's stack is read only once that has long stood still.
        is_excused |= self._idle_seconds >= self._limit / 2 and _waits_for_the_user()
        has_worked = (self._work.has_advanced() and not self._heartbeat.may_wait) or is_excused
        has_worked |= self._heartbeat.beats != self._beats
        self._idle_seconds = 0.0 if has_worked else self._idle_seconds + self._tick_seconds
        self._beats = self._heartbeat.beats
        self._exchange()
        local = self._local_peers()
        for peer in local.values():
            peer.is_dead = not _is_alive(peer.status.pid)
        silent = [peer.status.pid for peer in local.values() if peer.silent_seconds >= self._silence / 2]
        present = {rank: peer for rank, peer in local.items() if not (peer.is_dead or peer.status.has_left)}
        able = (rank for rank, peer in present.items() if peer.status.pid not in silent)
        is_reporter = self._rank_info.rank == min(able, default=self._rank_info.rank)
        causes = {rank: peer.status.cause for rank, peer in self._peers.items() if peer.status.cause}
        if causes.keys() & local.keys():
            self.close()
            exit_with(PEER_LOST_STATUS)
        failure = next(iter(causes.values()), None) or find_failure(self._peers, self._limit, self._silence)
        if failure and is_reporter:
            # After a death on this machine, the launcher is left to add the signal that caused it.
            has_died = any(peer.is_dead and not peer.status.has_left for peer in local.values())
            exit_with(PEER_LOST_STATUS if has_died else 1, failure, then=lambda: self._end_others(failure, local))

    def _local_peers(self) -> dict[int, PeerState]:
        return {rank: peer for rank, peer in self._peers.items() if peer.status.machine == self._rank_info.machine}

    def _end_others(self, failure: str, local: Mapping[int, PeerState]) -> None:
        self.close(failure)
        for peer in local.values():
            if peer.silent_seconds >= self._silence and not peer.is_dead and not peer.status.has_left:
                os.kill(peer.status.pid, signal.SIGKILL)  # It can no longer end itself.

    def _exchange(self, has_left: bool = False, cause: str | None = None) -> None:
        self._ticks += 1
        own = Status(
            tick=self._ticks,
            name=self._name,
            machine=self._rank_info.machine,
            pid=os.getpid(),
            action=str(self._heartbeat)[:_LONGEST_TEXT],
            may_wait=self._heartbeat.may_wait,
            idle_seconds=self._idle_seconds,
            has_left=has_left,
            cause=cause and cause[:_LONGEST_TEXT],
        )
        with exit_unless_done_within(max(self._limit, 5), f"Machine 0 has not answered for {self._limit:g} s."):
            statuses = self._heartbeats.exchange(own.model_dump_json().encode())
        for rank, text in enumerate(statuses):
            with suppress(ValidationError):  # Not yet written, or read in mid-write.
                status = Status.model_validate_json(text)
                if rank in self._peers and self._peers[rank].status == status:
                    self._peers[rank].silent_seconds += self._tick_seconds
                else:
                    self._peers[rank] = PeerState(status)


def _waits_for_the_user() -> bool:
    """Returns whether the main thread is in a debugger, or writing to a terminal or pager that is paused."""
    # Python 3.11 can crash if it collects garbage while it makes the object for another thread's frame.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
        return any(frame.f_globals.get("__name__") in ("bdb", "pydevd", "mpipe.report.display") for frame, _ in frames)
    finally:
        if was_collecting:
            gc.enable()


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
