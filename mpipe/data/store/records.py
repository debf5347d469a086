"""Reads the files that hold one document in each record: JSON Lines, and tables in CSV or TSV."""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from mpipe.errors import UserError

LONGEST_RECORD = 2**26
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
    for number, line in enumerate(_lines(file, path), 1):
        where = f"{path}, line {number},"
        if line.isspace():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise UserError(f"{where} is not valid JSON ({reason}). Each line must hold one whole object.") from None
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object. Each line must be like {{"{key}": "..."}}.')
        if not isinstance(document := record.get(key), str):
            fields = ", ".join([name for name, value in record.items() if isinstance(value, str)][:8])
            remedy = f"Set text_key to one of its fields: {fields}" if fields else "Mend or remove the line"
            raise UserError(f'{where} has no text in "{key}". {remedy}.')
        yield _SURROGATE.sub("\ufffd", document)  # JSON can spell half a surrogate pair, which no tokenizer takes.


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
