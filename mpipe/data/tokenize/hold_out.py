"""Sets a part of the training tokens aside for validation: whole documents, from every file in proportion."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mpipe.data.store.arrays import CHUNK, FileArray
from mpipe.data.store.item_ends import DTYPE, SourceFile, copy_item_ends, ends_path
from mpipe.data.tokenize.encoders import Encoder

VALID_SHARE = 0.05
MOST_VALID_TOKENS = 2**18
_LONGEST_LONE_DOCUMENT = 4 * MOST_VALID_TOKENS
_LONG_LINE_TOKENS = 64


class _Span(NamedTuple):
    start: int
    stop: int
    is_cut: bool = False
    """If true, it starts inside a document."""


def valid_tokens(total: int) -> int:
    return min(max(int(total * VALID_SHARE), 2), MOST_VALID_TOKENS)


def hold_out(ids: FileArray, ends: FileArray, files: Sequence[SourceFile], encoder: Encoder, valid: Path) -> bool:
    """Moves tokens from the file of `ids` to `valid`. Returns whether they were simply its last ones.

    `ends` has the position where each document of each of the `files` ends.
    """
    spans = [span for span in _spans(ids, ends, files, encoder) if span.stop > span.start]
    if sum(span.stop - span.start for span in spans) < 2:
        spans = _shortest_document(ends)
    is_tail = len(spans) <= 1 and all(span.stop == len(ids) for span in spans)
    width = np.dtype(ids.dtype).itemsize
    if ends_path(ids.path).exists():
        _divide_item_ends(ids, spans, is_tail, encoder, valid)
    with valid.open("wb") as file:
        for start, stop, is_cut in spans:
            file.write(np.array(encoder.start_ids if is_cut and not is_tail else [], ids.dtype).data)
            file.write(ids.read(start, stop).data)
    with ids.path.open("r+b") as file:
        written = width * (spans[0].start if spans else len(ids))
        for span, following in zip(spans, [*(span.start for span in spans[1:]), len(ids)]):
            if span.is_cut and span.stop < len(ids):  # The next document must not run on from what stays.
                file.seek(written)
                written += file.write(np.array(encoder.ending([]), ids.dtype).data)
            written = _move(file, width * span.stop, width * following, written)
        file.truncate(written)
    return is_tail


def _divide_item_ends(ids: FileArray, spans: list[_Span], is_tail: bool, encoder: Encoder, valid: Path) -> None:
    """Moves the item ends as `hold_out` moves the tokens."""
    ends = FileArray.whole(ends_path(ids.path).rename(ids.path.with_suffix(".whole")), DTYPE)
    start = kept = held = 0
    with ends_path(ids.path).open("wb") as train, ends_path(valid).open("wb") as other:
        for span in [*spans, _Span(len(ids), len(ids))]:
            copy_item_ends(ends, start, span.start, kept, train)
            kept, start = kept + span.start - start, span.stop
            if span.is_cut and span.stop < len(ids):
                kept += len(encoder.ending([]))
                train.write(np.array([kept], DTYPE).data)
            held += len(encoder.start_ids) if span.is_cut and not is_tail else 0
            copy_item_ends(ends, span.start, span.stop, held, other)
            held += span.stop - span.start
    ends.path.unlink()


def _spans(ids: FileArray, ends: FileArray, files: Sequence[SourceFile], encoder: Encoder) -> Iterator[_Span]:
    """Yields the last documents of each file. What one gives too little or too much is made up by the next."""
    wanted, held, start, first = valid_tokens(len(ids)), 0, 0, 0
    for documents, is_prose in (file for file in files if file.documents):
        last = first + documents - 1
        stop = ends[last]
        target = stop - (wanted * stop // len(ids) - held)
        if is_prose and stop - start > wanted:
            latest = stop - max(len(encoder.ending([])), 2)
            span = _Span(_break_near(ids, target, start + 2, latest, encoder), stop, is_cut=True)
        else:
            after = min(bisect_left(ends, target, first, last + 1), last)
            edges = (ends[after], ends[after - 1] if after > first else start)
            span = _Span(min(edges, key=lambda edge: abs(edge - target)), stop)
        if target < stop and span.stop - span.start <= len(ids) - held - 2:
            held += span.stop - span.start
            yield span
        start, first = stop, last + 1


def _break_near(ids: FileArray, target: int, earliest: int, latest: int, encoder: Encoder) -> int:
    """Returns where to cut prose near the target: after an end token, or else a blank line, or else any line."""
    target = min(max(target, earliest), latest)
    reach = max((latest - target) // 4, _LONG_LINE_TOKENS)
    first, last = max(target - reach, earliest), min(target + reach, latest)
    if first > last:
        return latest
    tokens = ids.read(first - 2, last).tolist()
    texts = {token: encoder.decode([token]) for token in set(tokens)}

    def score(position: int) -> tuple[bool, bool, bool, int]:
        before, token = tokens[position - first : position - first + 2]
        text = texts[before] + texts[token]
        ends_document = token == encoder.end_id and not encoder.ends_every_line
        return ends_document, text.endswith("\n\n"), text.endswith("\n"), -abs(position - target)

    return max(range(first, last + 1), key=score)


def _shortest_document(ends: FileArray) -> list[_Span]:
    """Returns the shortest of a few long records, none of which is cut. A single one leaves no validation data."""
    shortest, start, count = _Span(0, _LONGEST_LONE_DOCUMENT + 1), 0, 0
    for stop in (end for chunk in ends.chunks() for end in chunk.tolist()):
        if stop - start >= 2:
            count += 1
            shortest = min(_Span(start, stop), shortest, key=lambda span: span.stop - span.start)
        start = stop
    return [shortest] if count > 1 and shortest.stop - shortest.start <= _LONGEST_LONE_DOCUMENT else []


def _move(file: BinaryIO, start: int, stop: int, destination: int) -> int:
    """Moves bytes towards the start of a file, so that no second copy of it is needed. Returns where they end."""
    for position in range(start, stop, 8 * CHUNK):
        file.seek(position)
        content = file.read(min(8 * CHUNK, stop - position))
        file.seek(destination)
        destination += file.write(content)
    return destination
