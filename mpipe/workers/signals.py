"""Turns Ctrl+C, SIGTERM and a launcher's death into one request to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LAUNCHER_VARIABLE = "MPIPE_LAUNCHER"
_EXIT_SECONDS = 5


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.exit_status = 128 + signal_number


class StopRequest:
    """Records a signal to stop. It also interrupts at once, until there is something to save."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._deferring = False

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                signal.signal(number, self._on_signal)

    def is_set(self) -> bool:
        return self.signal_number != 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def _on_signal(self, number: int, _: object) -> None:
        is_first = not self.signal_number
        self.signal_number = self.signal_number or number
        if is_first and not self._deferring:
            raise Interrupted(number)


def stop_with_launcher() -> None:
    """Stops this worker when its launcher dies. torch's launchers detach their workers, which would live on."""
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return
    launcher = int(os.environ.get(LAUNCHER_VARIABLE) or os.getppid())

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def exit_with(status: int, message: str = "", then: Callable[[], None] = lambda: None) -> NoReturn:
    """Exits from any thread, whatever the others are stuck in, and even if nobody is reading standard error."""
    threading.Timer(_EXIT_SECONDS, os._exit, (status,)).start()
    try:
        with suppress(OSError):
            os.write(2, f"mpipe: {message}\n".encode() if message else b"")
        then()
    finally:
        os._exit(status)


@contextmanager
def exit_unless_done_within(seconds: float, message: str, status: int = 1) -> Iterator[None]:
    """Ends the process at a deadline, for a call that can hang where no exception or signal handler reaches it."""
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), exit_with, (status, message))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
