"""Records what a worker's main thread is doing, for the watchdog's thread to read."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpipe.errors import PeerLostError

_SIGNS_OF_A_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe", "Socket closed", "remote process exit")


class Heartbeat:
    def __init__(self) -> None:
        self.beats = 0
        self.may_wait = False
        """If true, standing still may be another rank's fault, and spinning is no sign of progress."""
        self._phase, self._action = "start-up", ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self._phase, self._action]))

    def begin(self, phase: str) -> None:
        self._phase = phase
        self.beat()

    def beat(self, action: str = "") -> None:
        self._action = action
        self.beats += 1

    @contextmanager
    def waiting(self, action: str) -> Iterator[None]:
        before = self.may_wait, self._action
        self.may_wait, self._action = True, action
        try:
            yield
        except RuntimeError as error:
            if any(sign in str(error) for sign in _SIGNS_OF_A_LOST_PEER):
                raise PeerLostError(str(error)) from error
            raise
        finally:
            self.may_wait, self._action = before
            self.beats += 1
