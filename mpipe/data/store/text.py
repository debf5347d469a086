"""Reads the text to train on in passages, whatever its size: a file, JSON Lines, a table, or a folder of them."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from io import StringIO
from pathlib import Path
from typing import Literal, NoReturn, TextIO

from mpipe.data.store.cache import cached_json
from mpipe.data.store.records import check_text, has_column, json_documents, open_text, table_documents
from mpipe.errors import UserError

PASSAGE_CHARACTERS = 2**16
JSON_SUFFIXES = (".jsonl", ".ndjson")
PROSE_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens", ".bpe")
_TABLE_SUFFIXES = (".csv", ".tsv")
_UNREAD_CONTAINERS = (
    *(".parquet", ".arrow", ".feather", ".gz", ".zst", ".bz2", ".xz", ".zip", ".tar", ".7z"),
    *(".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf", ".epub"),
)
_CONVERT = "Unpack or convert it to text, JSON Lines or CSV."
_ABOUT_THE_FOLDER = ("readme", "license", "licence", "notice")
_ABOUT_THE_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "encoder.json", "config.json")
_SUBSETS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Progress = Callable[[float], None]
Kind = Literal["prose", "json", "table"]
Passages = Iterator[str | None]
"""Passages are text, cut anywhere. None ends a document: it follows each record, and separates files of prose."""


def subset_named_in(name: str) -> str | None:
    """Returns the subset that a name mentions, such as `valid` for `wiki.valid.raw` or `fineweb_val_000000`."""
    return next((_SUBSETS[word] for word in re.findall("[a-z]+", name.lower())[::-1] if word in _SUBSETS), None)


@dataclass(frozen=True)
class Text:
    path: Path | None
    """None is the built-in sample: the reference prose of Python's own `help()`."""
    key: str = "text"
    """This is the field of a JSON line, or the column of a table, that holds its document."""

    def __str__(self) -> str:
        return str(self.path or "the built-in sample text")

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        """Returns the files by subset. All are `train`, unless their names tell training data from other data."""
        if self.path is None:
            return {"train": []}
        found = [path for path in self.listing if self.is_read(path)] if self.path.is_dir() else [self.path]
        self._check_nothing_is_missed(found)
        if not self.path.is_dir():
            return {"train": found}
        names = [next(filter(None, map(subset_named_in, path.relative_to(self.path).parts)), None) for path in found]
        # Beside a plain `valid.txt`, the rest is for training.
        if any(path.stem.lower() in _SUBSETS for path in found):
            names = [name or "train" for name in names]
        files: dict[str, list[Path]] = {}
        for path, name in zip(found, names):
            files.setdefault(name if name and "train" in names else "train", []).append(path)
        return files

    @property
    def skipped(self) -> list[Path]:
        return [path for path in self.listing if not self.is_read(path)]

    def digest(self) -> str:
        if self.path is None:
            return hashlib.sha256(_sample_text().encode()).hexdigest()
        kinds = [(subset, path, self._kind(path)) for subset, paths in self.files.items() for path in paths]

        def read() -> str:
            digest = hashlib.sha256(self.key.encode())
            for subset, path, kind in kinds:
                with path.open("rb") as file:
                    suffix = path.suffix.lower() if kind == "table" else ""
                    digest.update(f"{subset} {kind == 'json'}{suffix}".encode())
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            return digest.hexdigest()

        return str(cached_json(f"text {self.key} {kinds}", [path for _, path, _ in kinds], read))

    def passages(self, subset: str = "train", progress: Progress = lambda _: None) -> Passages:
        return (passage for _, passages in self.by_file(subset, progress) for passage in passages)

    def by_file(self, subset: str, progress: Progress) -> Iterator[tuple[bool, Passages]]:
        """Yields for each file whether it is prose, and its passages, which must be read before the next file's."""
        if self.path is None:
            yield True, self._cut(_chunks(StringIO(_sample_text())))
            return
        paths, is_blank = self.files[subset], True
        total, done = sum(path.stat().st_size for path in paths), 0

        def read(path: Path) -> Passages:
            nonlocal is_blank
            with open_text(path) as file:
                for passage in self._read(file, path):
                    is_blank = is_blank and not (passage and passage.strip())
                    progress((done + os.lseek(file.fileno(), 0, os.SEEK_CUR)) / max(total, 1))
                    yield passage
            if path != paths[-1] and self._kind(path) == "prose":
                yield None

        for path in paths:
            yield self._kind(path) == "prose", read(path)
            done += path.stat().st_size
        if is_blank:
            raise UserError(f"The data {paths[0] if len(paths) == 1 else self} is empty. Give a file with text in it.")

    def _read(self, file: TextIO, path: Path) -> Passages:
        if (kind := self._kind(path)) == "prose":
            yield from self._cut(_checked(file, path))
            return
        for document in (json_documents if kind == "json" else table_documents)(file, path, self.key):
            if document.strip():
                yield from self._cut(_chunks(StringIO(document)))
                yield None

    def _cut(self, chunks: Iterator[str]) -> Iterator[str]:
        return chunks

    def _kind(self, path: Path) -> Kind:
        suffix = path.suffix.lower()
        return "json" if suffix in (*JSON_SUFFIXES, ".json") else "table" if suffix in _TABLE_SUFFIXES else "prose"

    def is_read(self, path: Path) -> bool:
        """Returns whether a file of the folder is data. A link that leads nowhere is, so that reading it says so."""
        if path.name == "dict.txt" or (path.parent == self.path and path.stem.lower() in _ABOUT_THE_FOLDER):
            return False
        if path.exists() and not path.is_file():
            return False
        if self._kind(path) == "table":
            return has_column(path, self.key)
        return path.suffix.lower() in PROSE_SUFFIXES + JSON_SUFFIXES

    def _check_nothing_is_missed(self, found: list[Path]) -> None:
        """Refuses data whose larger part is in files that cannot be read."""
        if found == [self.path] and found[0].suffix.lower() in _UNREAD_CONTAINERS:
            raise UserError(f"mpipe does not read {found[0].suffix} files such as {self}. {_CONVERT}")
        kinds = (*_UNREAD_CONTAINERS, *_TABLE_SUFFIXES, ".json")
        converted = {_without_suffixes(path) for path in found}
        unread = {
            path: path.stat().st_size
            for path in self.skipped
            if path.suffix.lower() in kinds and path.exists()
            if _without_suffixes(path) not in converted and path.name not in _ABOUT_THE_TOKENIZER
        }
        if sum(unread.values()) > sum(path.stat().st_size for path in found):
            largest = max(unread, key=unread.__getitem__)
            remedy = {
                "table": f'It has no column "{self.key}": set text_key.',
                "json": "If it is JSON Lines, rename it to .jsonl.",
                "prose": _CONVERT,
            }[self._kind(largest)]
            raise UserError(
                f"Most of the data in {self} would be left out, such as {largest.name}. {remedy} "
                "If it is not data, move it out of the folder."
            )
        if not found:
            suffixes = ", ".join(PROSE_SUFFIXES + JSON_SUFFIXES + _TABLE_SUFFIXES)
            others = f" It holds {max(self.skipped, key=_size).name}, which is not read." if self.skipped else ""
            raise UserError(f"The data folder {self} has no train.bin, no .idx and no text ({suffixes}).{others}")

    @cached_property
    def listing(self) -> list[Path]:
        """Returns the folder's files. Linked folders are followed, each once however many links lead to it."""
        if self.path is None or not self.path.is_dir():
            return []
        found, seen, roots = list[Path](), set[Path](), [self.path]
        for root in roots:
            for folder, folders, names in os.walk(root, onerror=_raise):
                if (real := Path(folder).resolve()) in seen:
                    folders.clear()
                    continue
                seen.add(real)
                folders[:] = sorted(name for name in folders if not name.startswith("."))
                links = (path for name in folders if (path := Path(folder, name)).is_symlink())
                roots += [link for link in links if not real.is_relative_to(link.resolve())]
                found += [Path(folder, name) for name in names if not name.startswith(".")]
        return sorted(found)


def _raise(error: OSError) -> NoReturn:
    raise error


def _without_suffixes(path: Path) -> Path:
    """Returns the same for `a.txt`, `a.pdf` and `a.txt.gz`, but not for `a.1.txt` and `a.2.txt`."""
    while path.suffix.lower() in (*_UNREAD_CONTAINERS, *PROSE_SUFFIXES, *JSON_SUFFIXES, *_TABLE_SUFFIXES, ".json"):
        path = path.with_suffix("")
    return path


def _size(path: Path) -> int:
    return path.lstat().st_size


def _sample_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))


def _chunks(file: TextIO) -> Iterator[str]:
    return iter(partial(file.read, PASSAGE_CHARACTERS), "")


def _checked(file: TextIO, path: Path) -> Iterator[str]:
    line = 1
    for chunk in _chunks(file):
        check_text(chunk, path, line)
        line += chunk.count("\n")
        yield chunk
