"""Defines the failures that are reported as one message rather than a traceback."""

import difflib
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
Say = Callable[[str], None]
"""Shows the user a line."""


class UserError(Exception):
    """This is a failure that the user can put right. The message names the cause and the fix."""

    details: Mapping[str, object] = MappingProxyType({})
    """`--json` prints these beside the message."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class SharedError(UserError):
    """This is a user's error that every rank raises together, so one of them reports it."""


class PeerLostError(Exception):
    """Another worker has gone. That worker reports the cause, not this one."""


def escaped(text: str) -> str:
    """Spells out the control characters that a message may quote from a file, since a terminal would obey them."""
    return CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def warn(text: str) -> None:
    """Tells the user something where no command is there to say it, as in `mpipe.load`."""
    warnings.warn(escaped(text), stacklevel=2)


def first_line(error: BaseException) -> str:
    """Returns what another library's error says, shortened to fit into a sentence."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1]).rstrip(".")[:400]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (" and more" if len(names) > most else "")


def first_problem(error: "ValidationError") -> str:
    """Returns the first thing that is wrong with a file, as `where: what`."""
    problem = error.errors()[0]
    where = ".".join(str(part) for part in problem["loc"])
    what = problem["msg"].removeprefix("Value error, ")
    return f"{where}: {what}" if where else what


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."


def as_user_error(error: UserError | OSError) -> UserError:
    return error if isinstance(error, UserError) else UserError(describe_os_error(error))
