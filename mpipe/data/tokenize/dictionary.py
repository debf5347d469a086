"""Reads fairseq's `dict.txt`."""

import re
from io import StringIO

from mpipe.errors import UserError

BOS, PAD, EOS, UNK = range(4)
_SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
_LINE = re.compile(r"(.*?\S|\s)[ \t]+-?\d+( #fairseq:overwrite)?")


def read_symbols(content: bytes, name: str) -> list[str]:
    """Returns every symbol, by id."""
    try:
        lines = StringIO(content.decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"The dictionary {name}, line {line}, is not UTF-8. Save it as UTF-8.") from None
    symbols, seen = list(_SPECIAL_SYMBOLS), set(_SPECIAL_SYMBOLS)
    for number, text in enumerate(lines, 1):
        if not (text := text.rstrip()):
            continue
        if not (match := _LINE.fullmatch(text)):
            raise UserError(f"The dictionary {name}, line {number}, should be a symbol and a count: {text[:40]!r}.")
        if match[1] in seen and not match[2]:
            raise UserError(
                f"The dictionary {name}, line {number}, repeats {match[1]!r}. "
                "If that is meant, end the line with #fairseq:overwrite."
            )
        symbols.append(match[1])
        seen.add(match[1])
    if len(symbols) == len(_SPECIAL_SYMBOLS):
        raise UserError(f"The dictionary {name} is empty.")
    return symbols


def ordinary(symbols: list[str]) -> list[str]:
    """Returns the symbols without the special ones, and without the fillers that round the size up."""
    size = len(symbols)
    while re.fullmatch(r"madeupword\d+|<mask>", symbols[size - 1]):
        size -= 1
    return symbols[len(_SPECIAL_SYMBOLS) : size]
