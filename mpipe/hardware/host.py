"""Measures this machine's memory and cores, and shares them among workers."""

import ctypes
import math
import os
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_memory(cgroup: Path = _CGROUP, membership: Path = Path("/proc/self/cgroup")) -> int:
    """Returns the RAM that could be had without swapping, within the limit of every enclosing cgroup."""
    room = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(cgroup, membership, "memory"):
        for limit_file, anonymous in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            limit = _words(folder / limit_file)
            if limit and limit[0].isdigit():
                # Page cache counts towards the limit but is given up on demand, so it is left out.
                stat = _words(folder / "memory.stat")
                room.append(int(limit[0]) - int(dict(zip(stat[::2], stat[1::2])).get(anonymous, 0)))
    return max(min(room), 0)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """Returns this process's peak. `getrusage` would count the process that launched it as well."""
    status = _words(Path("/proc/self/status"))
    return 1024 * int(status[status.index("VmHWM:") + 1]) if "VmHWM:" in status else resident_bytes()


class WorkMeter:
    """Tells whether the thread that made it, or a child process, is computing or using a disk."""

    def __init__(self) -> None:
        self._process, self._thread = psutil.Process(), threading.get_native_id()
        self._last = self._read()

    def has_advanced(self) -> bool:
        """Returns whether work was done since the last call, and by more than logging would."""
        (seconds, moved), self._last = self._last, self._read()
        return abs(self._last[0] - seconds) > 0.005 or self._last[1] - moved > 2**16

    def _read(self) -> tuple[float, int]:
        seconds, moved = 0.0, 0
        with suppress(psutil.Error):
            seconds += sum(sum(thread[1:]) for thread in self._process.threads() if thread.id == self._thread)
            # A child counts for less, so that one that merely ticks over, such as a logger, hides nothing.
            seconds += sum(sum(child.cpu_times()[:2]) for child in self._process.children()) / 20
        with suppress(psutil.Error, AttributeError, OSError):  # Not every system counts them.
            moved = sum(self._process.io_counters()[2:4])
        return seconds, moved


def release_freed_memory() -> None:
    """Hands back the freed memory that glibc keeps for later, which the system counts as taken."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_amd() -> bool:
    return "AuthenticAMD" in _words(Path("/proc/cpuinfo"))


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def usable_cores() -> list[list[int]]:
    """Returns the logical CPUs that this process may use, grouped by physical core."""
    if not hasattr(os, "sched_getaffinity"):
        return [[cpu] for cpu in range(psutil.cpu_count(logical=False) or 1)]
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _words(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(siblings[0] if siblings else str(cpu), []).append(cpu)
    return list(cores.values())


def core_quota(cgroup: Path = _CGROUP, membership: Path = Path("/proc/self/cgroup")) -> float:
    """Returns how many cores' worth of time a container allows."""
    quotas = [_words(folder / "cpu.max") for folder in _cgroup_folders(cgroup, membership, "cpu")]
    return min((int(q[0]) / int(q[1]) for q in quotas if q and q[0].isdigit()), default=math.inf)


def share_of_cores(cores: Sequence[list[int]], worker: int, workers: int) -> Sequence[list[int]]:
    """Returns one of disjoint, near-equal shares. With fewer cores than workers, each gets one, in turn."""
    if workers > len(cores):
        return [cores[worker % len(cores)]]
    return cores[worker * len(cores) // workers : (worker + 1) * len(cores) // workers]


def pin_process(cpus: Sequence[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # It may have ended since it was listed.
                os.sched_setaffinity(thread.id, cpus)


def use_batch_scheduling() -> None:
    """Switches to SCHED_BATCH, since gloo's thread spins out its time slice if it preempts one that holds a lock.

    That makes a pinned worker's exchange of gradients six times as slow. A policy that the user has chosen stays.
    """
    if _has_usual_policy():
        _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)


@contextmanager
def scheduling_restored() -> Iterator[None]:
    """Undoes `use_batch_scheduling`, also for the threads that have inherited its policy since."""
    was_usual = _has_usual_policy()
    try:
        yield
    finally:
        if was_usual and not _has_usual_policy():
            _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _has_usual_policy() -> bool:
    return hasattr(os, "sched_setscheduler") and os.sched_getscheduler(0) == os.SCHED_OTHER


def _change_policy(old: int, new: int) -> None:
    for thread in psutil.Process().threads():
        with suppress(OSError):  # Some sandboxes refuse, and a thread may have ended.
            if os.sched_getscheduler(thread.id) == old:
                os.sched_setscheduler(thread.id, new, os.sched_param(0))


def share_of_memory(total: int, caps: Sequence[int | None]) -> list[int]:
    """Returns each worker's share: its cap, if that is within an equal share of what the smaller ones leave."""
    shares = [0] * len(caps)
    by_cap = sorted(range(len(caps)), key=lambda worker: caps[worker] or math.inf)
    for served, worker in enumerate(by_cap):
        equal_share = max(total, 0) // (len(caps) - served)
        shares[worker] = min(caps[worker] or equal_share, equal_share)
        total -= shares[worker]
    return shares


def _cgroup_folders(root: Path, membership: Path, controller: str) -> list[Path]:
    folders = []
    for line in _words(membership):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / controllers / folder for folder in (own, *own.parents)]
    return folders


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
