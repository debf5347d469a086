"""Errors in mid-run that leave the weights and the optimizer's state whole, so that the run can be saved first."""

from collections.abc import Callable
from typing import NoReturn, TypeVar

from mpipe.distributed.world import World
from mpipe.errors import PeerLostError, SharedError, UserError

T = TypeVar("T")


class SavableError(Exception):
    """Every rank raises this together, between two updates."""

    def __init__(self, message: str | None, own: Exception | None) -> None:
        """Takes a `message` if the user can put it right. `own` is the error of a rank that had one."""
        super().__init__(message)
        self._message, self._own = message, own

    def end_run(self, outcome: str) -> NoReturn:
        """Raises the user's error on all ranks, or any other with its traceback on the rank that had it."""
        if self._message is not None:
            raise SharedError(f"{self._message} {outcome}") from None
        if self._own is None:
            raise PeerLostError from None
        self._own.add_note(f"mpipe: {outcome}")
        raise self._own from None


def raise_on_all_ranks(world: World, own: Exception | None) -> None:
    """Raises on every rank if any had an error. Every rank calls this."""
    if any(world.gather_numbers([own is not None])[0]):
        message = str(own) if isinstance(own, UserError) else None
        raise SavableError(next(filter(None, world.gather(message)), None), own)


def attempt_on_all_ranks(world: World, work: Callable[[], T]) -> T:
    """Runs work that talks to no other rank and changes no state. If it fails on any rank, it does on all."""
    results, own = list[T](), None
    try:
        results.append(work())
    except Exception as error:
        own = error
    raise_on_all_ranks(world, own)
    return results[0]
