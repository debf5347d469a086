"""Finds where samples start and stop in a stream of tokens, under each of fairseq's break modes."""

import json
import math
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from mpipe.config.settings import BreakMode
from mpipe.data.store.arrays import CHUNK, FileArray
from mpipe.data.store.cache import cache_entry, is_cached
from mpipe.data.store.streams import Stream
from mpipe.utils.files import building_folder


class EvenBlocks:
    """Cuts a stream into blocks of `size` tokens. The last of each segment may be short."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._segments, self._size = stream.segments, size
        self._firsts = list(accumulate((math.ceil((stop - start) / size) for start, stop in self._segments), initial=0))
        self.longest = min(size, max(stop - start for start, stop in self._segments))

    def __len__(self) -> int:
        return self._firsts[-1]

    def span(self, index: int) -> tuple[int, int]:
        segment = bisect_right(self._firsts, index) - 1
        start, stop = self._segments[segment]
        start += (index - self._firsts[segment]) * self._size
        return start, min(start + self._size, stop)


@dataclass(frozen=True)
class BlockOptions:
    """Says how to make blocks of whole items."""

    mode: BreakMode
    size: int
    limit: int
    """Longer blocks are dropped."""
    end_id: int | None
    """This id ends an item where there is no index."""
    first: int
    """This is the first token that can be predicted."""


class ItemBlocks:
    """Cuts a stream into blocks of whole items, which are listed on the disk, in order and by length."""

    def __init__(self, stream: Stream, cutting: BlockOptions) -> None:
        files = [(len(file.ids), file.checksum, file.index_checksum) for file in stream.files]
        folder = cache_entry("blocks", files, cutting)
        if not is_cached(folder, "spans", "census.json", "by-length"):
            with building_folder(folder) as building:
                _write_lists(stream, cutting, building)
        summary = json.loads((folder / "census.json").read_text())
        self.lengths: list[int] = summary["lengths"]
        """These are the lengths that occur, ascending."""
        self.counts: list[int] = summary["counts"]
        self.dropped: int = summary["dropped"]
        self.longest_dropped: int = summary["longest_dropped"]
        self.longest = max(self.lengths, default=0)
        self._spans = FileArray.whole(folder / "spans", "<i8")
        self.by_length = FileArray.whole(folder / "by-length", "<i8")

    def __len__(self) -> int:
        return len(self.by_length)

    def span(self, index: int) -> tuple[int, int]:
        start, stop = self._spans.read(2 * index, 2 * index + 2).tolist()
        return start, stop


def _write_lists(stream: Stream, cutting: BlockOptions, folder: Path) -> None:
    counts: Counter[int] = Counter()
    dropped = longest_dropped = 0
    with (folder / "spans").open("wb") as file:
        for spans in _spans(stream, cutting):
            spans = np.maximum(spans, cutting.first)
            lengths = spans[:, 1] - spans[:, 0]
            too_long = lengths[lengths > cutting.limit]
            dropped, longest_dropped = dropped + len(too_long), int(too_long.max(initial=longest_dropped))
            kept = (lengths > 0) & (lengths <= cutting.limit)
            counts.update(lengths[kept].tolist())
            file.write(spans[kept].astype("<i8").tobytes())
    lengths_seen = sorted(counts)
    summary = {"lengths": lengths_seen, "counts": [counts[length] for length in lengths_seen]}
    (folder / "census.json").write_text(json.dumps(summary | {"dropped": dropped, "longest_dropped": longest_dropped}))
    free = dict(zip(lengths_seen, accumulate(summary["counts"], initial=0)))
    _sort_by_length(FileArray.whole(folder / "spans", "<i8"), free, folder / "by-length")


def _sort_by_length(spans: FileArray, free: dict[int, int], path: Path) -> None:
    """Writes a counting sort to a file. `free` has the next position for a block of each length."""
    with path.open("wb") as file:
        for number, chunk in enumerate(spans.chunks()):
            lengths = chunk[1::2] - chunk[::2]
            order = lengths.argsort(kind="stable")
            distinct, firsts = np.unique(lengths[order], return_index=True)
            for length, indices in zip(distinct.tolist(), np.split(order + number * (CHUNK // 2), firsts[1:])):
                file.seek(8 * free[length], os.SEEK_SET)
                file.write(indices.astype("<i8").tobytes())
                free[length] += len(indices)


def _spans(stream: Stream, cutting: BlockOptions) -> Iterator[np.ndarray]:
    for segment, (start, _) in enumerate(stream.segments):
        chunks = stream.item_ends(segment, cutting.end_id)
        if cutting.mode == "eos":
            for ends in filter(len, chunks):
                yield np.stack([np.append(start, ends[:-1]), ends], axis=1)
                start = int(ends[-1])
        else:
            packed = _pack(start, (end for ends in chunks for end in ends.tolist()), cutting)
            while (spans := np.fromiter(islice(packed, CHUNK // 2), np.dtype((np.int64, 2)))).size:
                yield spans


def _pack(start: int, ends: Iterator[int], cutting: BlockOptions) -> Iterator[tuple[int, int]]:
    """Yields blocks of as many items as fit, or one that does not. Under `complete_doc`, a blank line ends one."""
    stop, size, by_document = start, cutting.size, cutting.mode == "complete_doc"
    for end in ends:
        if by_document and end - stop == 1:
            yield start, stop
            start = end
        elif end - start > size:
            yield start, stop
            start = stop
        stop = end
    yield start, stop
