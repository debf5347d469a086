"""Starts one worker for each local device, and lets a worker find the others."""

import fcntl
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch.distributed as dist

import mpipe
from mpipe.distributed.link_check import LINKS_VARIABLE
from mpipe.distributed.world import RankInfo
from mpipe.errors import SharedError
from mpipe.workers.heartbeat_store import FileHeartbeatStore, HeartbeatStore, TcpHeartbeatStore
from mpipe.workers.signals import LAUNCHER_VARIABLE, STOP_SIGNALS
from mpipe.workers.watchdog import PEER_LOST_STATUS

T = TypeVar("T")

_WORKER_VARIABLE = "MPIPE_WORKER"
_RENDEZVOUS_TIMEOUT = timedelta(minutes=15)
_calls = 0


def count_call() -> int:
    """Counts a script's calls that train. An environment variable would not do, since children inherit it."""
    global _calls
    _calls += 1
    return _calls


def under_torchrun() -> bool:
    return "LOCAL_WORLD_SIZE" in os.environ and "RANK" in os.environ


def was_started_by_mpipe() -> bool:
    return LAUNCHER_VARIABLE in os.environ


def torchrun_workers() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else 1


class Membership(NamedTuple):
    """Holds what a worker gets from the rendezvous."""

    rank_info: RankInfo
    store: dist.Store
    heartbeats: HeartbeatStore
    environment: dict[str, str]
    """A new process with this environment would take the worker's place."""


class Rendezvous:
    """Finds the ranks of this machine's workers, and the store through which all workers connect."""

    def __init__(self, local_size: int, error: str | None = None) -> None:
        """Contacts the other machines. One that cannot start sends its `error`, so that they do not wait for it."""
        self._local_size = local_size
        self._shared_store: dist.Store | None = None
        self._machine, self._sizes = 0, [local_size]
        if _WORKER_VARIABLE in os.environ or not under_torchrun() or os.environ["WORLD_SIZE"] == "1":
            return
        store, rank, processes = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        store = self._shared_store = _for_this_attempt(store)
        self._machine = int(os.environ.get("GROUP_RANK", rank))
        # Machines may have different numbers of devices, which torchrun knows nothing of.
        arrivals = _exchange(store, "arrival", rank, processes, (self._machine, local_size, error))
        sizes = {machine: size for machine, size, _ in arrivals}
        self._sizes = [sizes[machine] for machine in sorted(sizes)]
        if errors := [(machine, text) for machine, _, text in arrivals if text]:
            with suppress(dist.DistError):  # The store goes when machine 0 does, so it waits until all have heard.
                _exchange(store, "heard", rank, processes, None)
            raise SharedError(error or "On machine {}: {}".format(*errors[0]))

    @property
    def needs_workers(self) -> bool:
        return self._local_size > 1 and torchrun_workers() == 1 and _WORKER_VARIABLE not in os.environ

    @contextmanager
    def join(self) -> Iterator[Membership]:
        """Joins the other workers, for a process that is itself one."""
        folder = None
        if _WORKER_VARIABLE in os.environ:
            given = json.loads(os.environ[_WORKER_VARIABLE])
            rank_info, folder = RankInfo(**given["rank_info"]), given["folder"]
            store: dist.Store = dist.FileStore(f"{folder}/store", -1) if folder else _connect()
        else:
            rank_info = self._rank_info(int(os.environ["LOCAL_RANK"]) if under_torchrun() else 0)
            store = self._shared_store or dist.HashStore()
        if rank_info.size == rank_info.local_size:
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        # The prefix gives the workers a new rendezvous after a fallback.
        store = dist.PrefixStore(f"links/{os.environ.get(LINKS_VARIABLE)}", store)
        rank, size = rank_info.rank, rank_info.size
        heartbeats = FileHeartbeatStore(folder, rank, size) if folder else TcpHeartbeatStore(store, rank, size)
        try:
            _exchange(store, "present", rank, size, None)
            yield Membership(rank_info, store, heartbeats, _worker_environment(rank_info, folder))
        finally:
            if folder and os.getppid() != int(os.environ[LAUNCHER_VARIABLE]):
                shutil.rmtree(folder, ignore_errors=True)

    def run_workers(self, program: Sequence[str], labels: Sequence[str]) -> int:
        """Runs `python <program>` once for each device, through torch's launcher. Returns the exit status."""
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
        with _scratch_folder() as folder:
            # A file needs no open port, which torch's own store has on every interface.
            store_folder = None if self._shared_store else folder
            environments = {rank: self._environment(rank, store_folder) for rank in range(self._local_size)}
            arguments = dict.fromkeys(environments, tuple(program))
            handled = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
            os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = signal.SIGUSR2.name  # It insists on one.
            workers = start_processes("mpipe", sys.executable, arguments, environments, DefaultLogsSpecs(folder))

            def forward(number: int, _: object) -> None:
                """Passes a signal on. torch's own handler would kill the workers 30 s later, perhaps in mid-save."""
                for pid in workers.pids().values():
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)

            for number in handled:
                signal.signal(number, forward)
            result = workers.wait(period=0.05)
        assert result is not None
        return _first_cause({rank: failure.exitcode for rank, failure in result.failures.items()}, labels)

    def _rank_info(self, local_rank: int) -> RankInfo:
        first = sum(self._sizes[: self._machine])
        return RankInfo(first + local_rank, sum(self._sizes), self._machine, local_rank, self._local_size)

    def _environment(self, local_rank: int, folder: str | None) -> dict[str, str]:
        rank_info = self._rank_info(local_rank)
        environment = _worker_environment(rank_info, folder) | {
            LAUNCHER_VARIABLE: str(os.getpid()),
            "RANK": str(rank_info.rank),
            "WORLD_SIZE": str(rank_info.size),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(rank_info.local_size),
        }
        home = Path(mpipe.__file__).parents[1]
        if (home / "setup.cfg").exists():  # A checkout, which need not be installed.
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
        return environment


def _worker_environment(rank_info: RankInfo, folder: str | None) -> dict[str, str]:
    return {_WORKER_VARIABLE: json.dumps({"rank_info": asdict(rank_info), "folder": folder})}


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """Yields a folder that is locked while in use, and removes the unlocked ones that killed launchers have left."""
    for lock in Path(tempfile.gettempdir()).glob("mpipe-launch-*/lock"):
        with suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(prefix="mpipe-launch-") as folder, Path(folder, "new").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        Path(folder, "new").rename(Path(folder, "lock"))
        yield folder


def tell_other_machines(error: str) -> None:
    with suppress(SharedError, dist.DistError):
        Rendezvous(0, error)


def _exchange(store: dist.Store, topic: str, rank: int, processes: int, value: T) -> list[T]:
    keys = [f"{topic}/{other}" for other in range(processes)]
    store.set(keys[rank], json.dumps(value))
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    while not store.check(keys):  # Polling, because Ctrl+C cannot interrupt a wait inside the store.
        if time.monotonic() > deadline:
            raise SharedError("Another machine started torchrun but never mpipe. Its output says why.")
        time.sleep(0.01)
    return [json.loads(store.get(key)) for key in keys]


def _connect() -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return _for_this_attempt(dist.TCPStore(address, port, is_master=False, timeout=_RENDEZVOUS_TIMEOUT))


def _for_this_attempt(store: dist.Store) -> dist.Store:
    """Returns the store under a fresh prefix, since the workers' old addresses outlive a restart or a script's call."""
    return dist.PrefixStore(f"mpipe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{_calls}", store)


def _first_cause(statuses: dict[int, int], labels: Sequence[str]) -> int:
    """Returns the job's exit status, and names the signal that killed a worker, which only the launcher knows."""
    if reported := [status for status in statuses.values() if 0 < status < 128 and status != PEER_LOST_STATUS]:
        return min(reported)
    killed = {rank: -status for rank, status in statuses.items() if status < 0 and -status not in STOP_SIGNALS}
    if killed:
        # The launcher itself sends SIGKILL to a worker that is stuck waiting for a dead one.
        rank = min(killed, key=lambda rank: killed[rank] == signal.SIGKILL)
        name = signal.Signals(killed[rank]).name
        hint = " That is usually the system running out of RAM: lower host_memory." if name == "SIGKILL" else ""
        print(f"mpipe: worker {rank} ({labels[rank]}) was killed by {name}.{hint}", file=sys.stderr)
        return 1
    stopped = [status if status > 0 else 128 - status for status in statuses.values() if status != PEER_LOST_STATUS]
    if statuses and not stopped:
        print("mpipe: the connection to a worker was lost.", file=sys.stderr)
    return min(stopped, default=int(bool(statuses)))
