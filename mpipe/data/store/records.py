"""Reads the files that hold one document in each record: JSON Lines, and tables in CSV or TSV."""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from mpipe.errors import UserError

LONGEST_RECORD = 2**26
_CHUNK = 2**16
_NOT_SPACE = re.compile(r"\S")
_DELIMITERS = ",;\t"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def open_text(path: Path) -> TextIO:
    """Opens a text file. Bad bytes are let through as surrogates, so that `check_text` can name their line."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def check_text(chunk: str, path: Path, first_line: int) -> None:
    if bad := _NOT_TEXT.search(chunk):
        line = first_line + chunk.count("\n", 0, bad.start())
        what = "a NUL byte, like UTF-16 or a binary file" if bad[0] == "\0" else f"the byte 0x{ord(bad[0]) & 0xFF:02x}"
        raise UserError(f"{path}, line {line}, is not UTF-8 text: it holds {what}. Save it as UTF-8.")


def json_documents(file: TextIO, path: Path, key: str) -> Iterator[str]:
    for where, record in _json_lines(file, path):
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object. Each line must be like {{"{key}": "..."}}.')
        if not isinstance(document := record.get(key), str):
            fields = ", ".join([name for name, value in record.items() if isinstance(value, str)][:8])
            remedy = f"Set text_key to one of its fields: {fields}" if fields else "Mend or remove the line"
            raise UserError(f'{where} has no text in "{key}". {remedy}.')
        yield without_surrogates(document)


def without_surrogates(text: str) -> str:
    """Replaces the halves of surrogate pairs, which JSON can spell and no tokenizer takes."""
    return _SURROGATE.sub("\ufffd", text)


def json_records(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the values of JSON Lines or of one JSON array, each after the words that name its file and line."""
    is_array = file.read(_CHUNK).lstrip().startswith("[")
    file.seek(0)
    return (_array_items if is_array else _json_lines)(file, path)


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(file, path), 1):
        where = f"{path}, line {number},"
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise UserError(f"{where} is not valid JSON ({reason}). Each line must hold one whole object.") from None
        yield where, record


def _array_items(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """Holds little more than one item at a time. `line` is that of `text[at]`."""
    text, at, line, decoder = "", 0, 1, json.JSONDecoder()

    def read_on() -> bool:
        nonlocal text, at
        more = file.read(max(len(text) - at, _CHUNK))
        check_text(more, path, line + text.count("\n", at))
        text, at = text[at:] + more, 0
        return bool(more)

    def advance(stop: int) -> str:
        """Moves to the first character from `stop` on that is not a space, and returns it."""
        nonlocal at, line
        while True:
            found = _NOT_SPACE.search(text, stop)
            stop = found.start() if found else len(text)
            at, line, stop = stop, line + text.count("\n", at, stop), 0
            if found or not read_on():
                return text[at : at + 1]

    def invalid(reason: str, position: int) -> UserError:
        number = line + text.count("\n", at, position)
        return UserError(f"{path}, line {number}, is not valid JSON ({reason}). It must hold one array of objects.")

    advance(0)
    following, count = advance(at + 1), 0
    while following != "]":
        try:
            record, stop = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if len(text) - at <= LONGEST_RECORD and read_on():
                continue
            # The last reading has moved the item to the start of the text.
            shift = len(getattr(error, "doc", text)) - len(text)
            raise invalid(getattr(error, "msg", "too large"), getattr(error, "pos", at) - shift) from None
        yield f"{path}, line {line}, record {(count := count + 1)},", record
        if (following := advance(stop)) not in (",", "]"):
            raise invalid("Expecting ',' or ']'", at)
        following = advance(at + 1) if following == "," else following
    if advance(at + 1):
        raise invalid("Extra data", at)


def table_documents(file: TextIO, path: Path, key: str) -> Iterator[str]:
    """Yields one column. The first line names the columns."""
    lines = _lines(file, path)
    heading = next((line for line in lines if not line.isspace()), "")
    if not heading:
        return
    delimiter = _delimiter(heading, path)
    names = _column_names(heading, delimiter)
    if len(columns := _matching(names, key)) != 1:
        found = ", ".join(name[:30] for name in names[:8])
        raise UserError(
            f'The first line of {path} must name one column "{key}", and it names: {found}. Set text_key to the column '
            "that holds the documents."
        )
    csv.field_size_limit(LONGEST_RECORD)
    # Strictly, so that a stray quotation mark is an error, and does not swallow the rows after it.
    is_spaced = f"{delimiter} " in heading
    rows = csv.reader(chain([heading], lines), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    try:
        next(rows)
        for row in rows:
            if any(cell.strip() for cell in row):
                if len(row) <= columns[0] or any(row[len(names) :]):
                    raise csv.Error(f"it has {len(row)} fields, and the first line {len(names)}")
                yield row[columns[0]]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {rows.line_num}, is not a valid row ({error}). Put a text that holds {delimiter!r}, a line "
            'break or a " between quotation marks, and double those inside it.'
        ) from None


def has_column(path: Path, key: str) -> bool:
    with open_text(path) as file:
        heading = file.readline(csv.field_size_limit())
    return bool(_matching(_column_names(heading, _delimiter(heading, path)), key))


def _matching(names: list[str], key: str) -> list[int]:
    """Returns the columns of that name or, if there is none, those that differ from it only in case."""
    exact = [index for index, name in enumerate(names) if name == key]
    return exact or [index for index, name in enumerate(names) if name.casefold() == key.casefold()]


def _delimiter(heading: str, path: Path) -> str:
    """Returns a table's delimiter. Spreadsheets save CSV with semicolons in much of the world."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    return next((delimiter for delimiter in usual + _DELIMITERS if delimiter in heading), usual)


def _column_names(heading: str, delimiter: str) -> list[str]:
    rows = csv.reader([heading[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [name.strip() for name in next(rows, [])]


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LONGEST_RECORD + 1), ""), 1):
        if len(line) > LONGEST_RECORD:
            raise UserError(
                f"{path}, line {number}, is over the limit of {LONGEST_RECORD:,} characters. Split the document."
            )
        check_text(line, path, number)
        yield line
