"""Gets the files of a Hugging Face model, from a folder or by name."""

import json
import logging
import math
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpipe.errors import UserError, first_few, first_line

CONFIG_FILE = "config.json"
_SECONDS_BEFORE_ASKING_AGAIN = 60
_unanswered: dict[str, float] = {}
"""This holds when the hub last failed to answer for a model. Its client retries for 30 s for each optional file."""


@dataclass(frozen=True)
class Repository:
    name: str
    lenient: bool = False
    """If true, a file that cannot be reached is absent. Offline, or behind a mirror, the two look the same."""
    downloads: bool = True
    """If false, a file that is not in the cache is absent."""
    revision: str | None = None
    """The hub's branch or commit. A folder has none."""

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    def pinned(self) -> "Repository":
        """Returns a name that means the same files anywhere: an absolute path, or the commit that the cache has."""
        if self.is_local:
            return Repository(str(Path(self.name).expanduser().resolve()))
        config = self.file(CONFIG_FILE)
        return Repository(self.name, revision=config.parent.name if config else self.revision)

    def file(self, filename: str) -> Path | None:
        """Returns the local path of one file, downloaded if need be, or None if the repository lacks it."""
        folder = Path(self.name).expanduser()
        if self.is_local:
            return folder / filename if (folder / filename).is_file() else None
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise UserError(self._not_found() or f"{self.name} is neither a folder nor a Hugging Face model's name.")
        return self._download(filename)

    def is_out_of_reach(self, filename: str) -> bool:
        """Returns whether the file can neither be had nor is known not to exist."""
        try:
            replace(self, lenient=False).file(filename)
        except UserError:
            return True
        return False

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.file(filename)
        if path is None:
            return None
        try:
            document = json.loads(path.read_text(encoding="utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(document, dict):
            raise UserError(f"{path} must hold a JSON object.")
        return document

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
            if cached is None and self.downloads:
                if time.monotonic() < _unanswered.get(self.name, -math.inf) + _SECONDS_BEFORE_ASKING_AGAIN:
                    raise errors.LocalEntryNotFoundError(filename)
                return Path(hf_hub_download(self.name, filename, revision=self.revision))
            # Anything but a path is the cache's mark for a file that the repository is known to lack.
            return Path(cached) if isinstance(cached, str) else None
        except errors.GatedRepoError:
            if self.lenient:
                return None
            raise UserError(f"{self.name} is gated. Accept its licence on the hub, and run `hf auth login`.") from None
        except (errors.LocalEntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and _is_connection_failure(error.__cause__):
                _unanswered[self.name] = time.monotonic()
            if self.lenient:
                return None
            if not_found := self._not_found():
                raise UserError(not_found) from None
            reason = "It is not a folder here, and the Hugging Face hub does not have it or cannot be reached"
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Those of its HTTP client differ from release to release.
            reason = first_line(error)
        raise UserError(f"Cannot get {filename} of {self.name}. {reason}. Check the name, or give a folder.")

    def _not_found(self) -> str | None:
        """Returns the message for a name that was meant as a folder, such as that of a run which has been renamed."""
        path = Path(self.name).expanduser()
        if path.exists() or not (path.is_absolute() or (path.parent != Path() and Path(path.parts[0]).is_dir())):
            return None
        beside = sorted(each.name for each in path.parent.glob("[!.]*") if each.is_dir())
        there = f" {path.parent} holds {first_few(beside, 8)}." if beside else ""
        return f"The folder {self.name} does not exist. If it was moved or renamed, give its new name.{there}"


def _is_connection_failure(cause: BaseException | None) -> bool:
    """Returns whether no answer came at all. A mirror that lacks a file does answer, and so may have the next."""
    return cause is not None and getattr(cause, "response", None) is None
