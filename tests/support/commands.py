"""Runs mpipe as a user does, in processes of its own."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.workers import ROOT

MPIPE = [sys.executable, "-m", "mpipe"]
TRAIN_SCRIPT = str(ROOT / "launch" / "train.py")


def torchrun(*options, port=None):
    """On loopback, whatever this machine's name resolves to."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, *options, TRAIN_SCRIPT]


def faulty_workers(*faults, options=()):
    """Two of torchrun's own. Each fault is the name of one in `faults`, and its arguments."""
    launcher = torchrun("--nproc-per-node=2", *options)[:-1]
    return ["env", f"PYTHONPATH={ROOT}", *launcher, "-m", "tests.support.faulty", json.dumps(faults), "train"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Launched:
    def __init__(self, process, log):
        self.process, self._log, self.family = process, log, {psutil.Process(process.pid)}

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            with suppress(psutil.NoSuchProcess):
                self.family |= set(psutil.Process(self.process.pid).children(recursive=True))
            time.sleep(0.05)

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output

    def finish(self):
        """Waits for it and for everything that it started. Returns its exit status."""
        self.wait_until(lambda: self.process.poll() is not None and not self.alive())
        return self.process.returncode

    def alive(self):
        living = []
        for member in self.family:
            with suppress(psutil.NoSuchProcess):
                living += [member] * (member.is_running() and member.status() != psutil.STATUS_ZOMBIE)
        return living

    def workers(self):
        return sorted((member for member in self.alive() if not member.children()), key=lambda member: member.pid)


@contextmanager
def launched(command, folder, environment=None):
    log = folder / f"log-{time.monotonic_ns()}"
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=file, stderr=file)
    job = Launched(process, log)
    try:
        yield job
    finally:
        for member in job.alive():
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def run(command, folder, environment=None):
    return subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
