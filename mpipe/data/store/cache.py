"""Keeps work on the data between runs."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpipe.utils.files import building_folder
from mpipe.utils.sizes import MIB

VERSION = 2
WORTH_CACHING_BYTES = 64 * MIB


def cache_entry(kind: str, *identity: object) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mpipe")
    root = Path(os.environ.get("MPIPE_CACHE") or default).expanduser().resolve()
    return root / f"{kind}-v{VERSION}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:20]}"


def is_cached(folder: Path, *names: str) -> bool:
    """Returns whether an entry has these files, none changed since the last was written. If not, it is removed."""
    if not folder.exists():
        return False
    with suppress(FileNotFoundError):
        *others, last = ((folder / name).stat().st_mtime_ns for name in names)
        if all(other <= last for other in others):
            return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def cached_json(what: str, paths: Sequence[Path], read: Callable[[], Any]) -> Any:
    """Returns the JSON value that `read` finds in some files. Large ones are read again only if they change."""
    states = [path.stat() for path in paths]
    if sum(state.st_size for state in states) < WORTH_CACHING_BYTES:
        return read()
    stamps = [(str(p.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p, s in zip(paths, states)]
    file = cache_entry("summary", what, stamps) / "summary.json"
    if not is_cached(file.parent, file.name):
        with building_folder(file.parent) as building:
            (building / file.name).write_text(json.dumps(read()))
    return json.loads(file.read_text())
