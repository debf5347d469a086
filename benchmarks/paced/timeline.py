"""Draws a paced update as text, and says where each card's time went."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.paced.device import Busy
from benchmarks.paced.workers import Update

_COLUMNS = 100
_LETTERS = {"forward": "F", "recompute": "R", "backward": "B", "weights": "W", "collective": "C", "step": "S"}
_LETTERS |= {"host": "H"}
LEGEND = ", ".join(f"{letter} {kind}" for kind, letter in _LETTERS.items())


def draw(update: Update, labels: Sequence[str]) -> Iterator[str]:
    for label, timeline in zip(labels, update.timelines):
        drawn = [each for each in timeline if each.kind in _LETTERS]
        on_card, on_host = ([each for each in drawn if (each.kind == "host") is host] for host in (False, True))
        shares = defaultdict[str, float](float)
        for kind, start, stop in on_card:
            shares[kind if kind in ("recompute", "collective", "step") else "passes"] += (stop - start) / update.seconds
        summary = ", ".join(
            f"{share:.1%} {kind}" for kind, share in (*shares.items(), ("idle", 1 - sum(shares.values())))
        )
        yield f"{label:>12} {_row(on_card, update.seconds)} {summary}"
        if on_host:
            yield f"{'its host':>12} {_row(on_host, update.seconds)}"


def _row(timeline: Sequence[Busy], seconds: float) -> str:
    """Gives each column a dot if it is mostly idle, or else the letter of what takes most of it."""
    columns = [Counter({".": 1.0}) for _ in range(_COLUMNS)]
    for kind, *ends in timeline:
        start, stop = (_COLUMNS * end / seconds for end in ends)
        for index in range(int(start), min(int(stop) + 1, _COLUMNS)):
            part = min(stop, index + 1) - max(start, index)
            columns[index].update({_LETTERS[kind]: part, ".": -part})
    return "".join("." if column.pop(".") > 0.5 else column.most_common(1)[0][0] for column in columns)
