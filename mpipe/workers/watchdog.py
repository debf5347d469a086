"""Ends a job in which a rank has died or stands still, and says which one it was and what it was doing.

Every worker has a thread that posts a note about its main thread and reads the others'. They all reach the
same verdict, and on each machine the first rank that still answers reports it.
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
# Once a connection has closed, a rank that misses so many notes is the one that has gone.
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
    """Why it left, unless that was only because another had."""


@dataclass
class Sighting:
    status: Status
    silent_seconds: float = 0.0
    is_dead: bool = False
    """Known only of ranks on this machine."""


def judge(seen: Mapping[int, Sighting], limit: float, silence: float) -> str | None:
    """The first cause, if the job is to end. A rank may idle for `limit` seconds and be silent for `silence`."""
    present = [sighting for sighting in seen.values() if not sighting.status.has_left]
    for sighting in present:
        status = sighting.status
        if sighting.is_dead:
            return f"{status.name} has died. It was last seen in {status.action}."
        if sighting.silent_seconds >= silence:
            return f"{status.name} has not answered for {silence:g} s. It was last seen in {status.action}."
    notes, remedy = [sighting.status for sighting in present], "If that is to be expected, raise stall_seconds."
    for status in notes:
        if status.idle_seconds >= limit and not status.may_wait:
            return f"{status.name} has made no progress for {limit:g} s, in {status.action}. {remedy}"
    if notes and all(status.idle_seconds >= limit for status in notes):
        longest = sorted(notes, key=lambda status: -status.idle_seconds)[:8]
        places = "".join(f"\n  {status.name}: {status.action}" for status in longest)
        return f"No rank has made progress for {limit:g} s, so a link or a card has stalled. Try mpipe doctor.{places}"
    return None


class Watchdog:
    def __init__(
        self, heartbeats: HeartbeatStore, heartbeat: Heartbeat, rank_info: RankInfo, label: str, stall_seconds: float
    ) -> None:
        self._heartbeats, self._heartbeat, self._rank_info = heartbeats, heartbeat, rank_info
        where = f" on machine {rank_info.machine}" * (rank_info.local_size < rank_info.size)
        self._name = f"Rank {rank_info.rank} ({label[:_LONGEST_TEXT]}{where})"
        self._limit = self._silence = stall_seconds or float("inf")
        self._tick_seconds = min(_LONGEST_TICK, self._limit / 10)
        self._seen: dict[int, Sighting] = {}
        self._work, self._beats, self._ticks, self._idle_seconds = WorkMeter(), 0, 0, 0.0
        self._compiling_seconds = 0.0
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self, cause: str | None = None) -> None:
        """A `cause` ends the other ranks. This one is to report it."""
        with self._lock, suppress(OSError, dist.DistError):
            if not self._closed.is_set():
                self._closed.set()
                self._exchange(has_left=True, cause=cause)

    def sees_a_death(self) -> bool:
        """Whether a rank on this machine has ended without a word."""
        with self._lock, suppress(OSError, dist.DistError):
            if not self._closed.is_set():
                self._exchange()
                return any(not (seen.status.has_left or _is_alive(seen.status.pid)) for seen in self._here().values())
        return False

    def await_verdict(self) -> None:
        """For a main thread whose peer has gone. It returns only if no cause comes to light."""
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
                    self._look()
            except (OSError, dist.DistError):
                if not self._closed.wait(_TICKS_OF_GRACE * self._tick_seconds):  # Or else the job has simply ended.
                    exit_with(1, "Machine 0 has gone. Its output says why." * (self._rank_info.local_rank == 0))
            self._closed.wait(self._tick_seconds)

    def _look(self) -> None:
        self._compiling_seconds = self._compiling_seconds + self._tick_seconds if compiling.is_set() else 0.0
        is_excused = 0 < self._compiling_seconds < _LONGEST_COMPILATION_SECONDS
        # Another thread's stack is read only once that has long stood still.
        is_excused |= self._idle_seconds >= self._limit / 2 and _waits_for_a_person()
        has_worked = (self._work.has_advanced() and not self._heartbeat.may_wait) or is_excused
        self._idle_seconds = (
            0.0 if has_worked or self._heartbeat.beats != self._beats else self._idle_seconds + self._tick_seconds
        )
        self._beats = self._heartbeat.beats
        self._exchange()
        here = self._here()
        for seen in here.values():
            seen.is_dead = not _is_alive(seen.status.pid)
        silent = [seen.status.pid for seen in here.values() if seen.silent_seconds >= self._silence / 2]
        able = (
            rank
            for rank, seen in here.items()
            if not (seen.is_dead or seen.status.has_left or seen.status.pid in silent)
        )
        is_reporter = self._rank_info.rank == min(able, default=self._rank_info.rank)
        causes = {rank: seen.status.cause for rank, seen in self._seen.items() if seen.status.cause}
        if causes.keys() & here.keys():
            self.close()
            exit_with(PEER_LOST_STATUS)
        verdict = next(iter(causes.values()), None) or judge(self._seen, self._limit, self._silence)
        if verdict and is_reporter:
            # After a death here, the launcher is left to add the signal that caused it.
            status = PEER_LOST_STATUS if any(seen.is_dead and not seen.status.has_left for seen in here.values()) else 1
            exit_with(status, verdict, then=lambda: self._end_others(verdict, here))

    def _here(self) -> dict[int, Sighting]:
        return {rank: seen for rank, seen in self._seen.items() if seen.status.machine == self._rank_info.machine}

    def _end_others(self, verdict: str, here: Mapping[int, Sighting]) -> None:
        self.close(verdict)
        for seen in here.values():
            if seen.silent_seconds >= self._silence and not seen.is_dead and not seen.status.has_left:
                os.kill(seen.status.pid, signal.SIGKILL)  # It can no longer end itself.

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
            notes = self._heartbeats.exchange(own.model_dump_json().encode())
        for rank, text in enumerate(notes):
            with suppress(ValidationError):  # Not yet written, or read in mid-write.
                status = Status.model_validate_json(text)
                if rank in self._seen and self._seen[rank].status == status:
                    self._seen[rank].silent_seconds += self._tick_seconds
                else:
                    self._seen[rank] = Sighting(status)


def _waits_for_a_person() -> bool:
    """In a debugger, or writing to a terminal or pager that is paused."""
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
