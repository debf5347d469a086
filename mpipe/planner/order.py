"""A pipeline's passes in an order of their own, as in `F0 F0 F1 B1 B0 W1`: each a kind of pass and its stage.

Each stage takes its micro-batches in turn, so the words need not name them. They are listed as they are expected to
end, which is the order in which their results are sent.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

Pass = tuple[str, int]


@lru_cache(maxsize=64)
def passes_of(order: str) -> tuple[Pass, ...]:
    return tuple((word[0], int(word[1:])) for word in order.split())


def micro_batches_in(order: str) -> int:
    return passes_of(order).count(("F", 0))


def check_order(order: str, defers: Sequence[bool]) -> None:
    """Raises `ValueError` unless each stage has every pass once for each micro-batch, after what it needs."""
    if wrong := [word for word in order.split() if not re.fullmatch(r"[FBW][0-9]{1,4}", word)]:
        raise ValueError(f"{wrong[0]} is not F, B or W with the number of a stage")
    done, last = Counter[Pass](), len(defers) - 1
    for kind, stage in passes_of(order):
        if stage > last or (kind == "W" and not defers[stage]):
            raise ValueError(f"it has {kind}{stage}, but stage {stage} does not {'exist' if stage > last else 'defer'}")
        needs = {"F": ("F", stage - 1), "B": ("B", stage + 1) if stage < last else ("F", stage), "W": ("B", stage)}[
            kind
        ]
        done[kind, stage] += 1
        if needs[1] >= 0 and done[kind, stage] > done[needs]:
            raise ValueError(f"{kind}{stage} comes before the {needs[0]}{needs[1]} that it needs")
    for stage, is_deferring in enumerate(defers):
        for kind in "FBW" if is_deferring else "FB":
            if done[kind, stage] < max(done["F", 0], 1):
                raise ValueError(f"it has too few of {kind}{stage}")
