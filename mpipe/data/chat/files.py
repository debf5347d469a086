"""Tells files of conversations from other text, and lists their records."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

from mpipe.config.settings import Task, TrainOn
from mpipe.data.chat.records import is_conversation
from mpipe.data.store.records import json_records, open_text
from mpipe.data.store.text import JSON_SUFFIXES, Progress, Text
from mpipe.errors import UserError

_SUFFIXES = (*JSON_SUFFIXES, ".json")
_TELLING_RECORDS = 4


@dataclass(frozen=True)
class Conversations(Text):
    """Names JSON Lines or JSON arrays of conversations, and what their tokens depend on beside the tokenizer."""

    train_on: TrainOn = "assistant"
    day: date | None = None
    """This is for a template that shows the date."""

    def records_by_file(self, subset: str, progress: Progress) -> Iterator[Iterator[tuple[str, Any]]]:
        """Yields for each file its records, each after the words that name its file and line."""
        paths = self.files[subset]
        total, done = sum(path.stat().st_size for path in paths), 0

        def read(path: Path) -> Iterator[tuple[str, Any]]:
            with open_text(path) as file:
                for record in json_records(file, path):
                    progress((done + os.lseek(file.fileno(), 0, os.SEEK_CUR)) / max(total, 1))
                    yield record

        for path in paths:
            yield read(path)
            done += path.stat().st_size

    def is_read(self, path: Path) -> bool:
        if path.suffix.lower() == ".json":  # A data set's folder has other JSON too.
            return any(map(is_conversation, _first_records(path)))
        return path.suffix.lower() in JSON_SUFFIXES and super().is_read(path)


def as_conversations(text: Text, task: Task) -> Conversations | None:
    """Returns the same files if most hold conversations. Records that also have a document are text, unless asked."""
    is_asked = task.train_on in ("assistant", "last") or bool(task.chat_template)

    def holds_some(path: Path) -> bool:
        records = _first_records(path)
        has_documents = any(isinstance(record.get(text.key), str) for record in records[:1])
        return any(map(is_conversation, records)) and (is_asked or not has_documents)

    if not (own := set(filter(holds_some, _json_files(text)))):
        return None
    others = (path for path in text.listing if path not in own and path.exists() and text.is_read(path))
    if not is_asked and sum(map(os.path.getsize, others)) > sum(map(os.path.getsize, own)):
        return None
    return Conversations(text.path, text.key, task.train_on or "assistant")


def may_be_conversations(text: Text) -> bool:
    return any(is_conversation(record) for path in _json_files(text) for record in _first_records(path))


def _json_files(text: Text) -> list[Path]:
    paths = text.listing if text.path is None or text.path.is_dir() else [text.path]
    return [path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file()]


def _first_records(path: Path) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    with suppress(UserError, OSError), open_text(path) as file:  # Reading it in earnest says what is wrong.
        for _, record in islice(json_records(file, path), _TELLING_RECORDS):
            records += [record] if isinstance(record, dict) else []
    return records
