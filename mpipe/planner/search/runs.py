"""The distinct runs of consecutive units. Blocks are alike, so there are only a few for each length."""

from functools import cached_property

import numpy as np

from mpipe.model.decoder.architecture import Architecture
from mpipe.model.spec import runs_backward
from mpipe.planner.cost.sorts import SORTS, sorts_of

EMBED, ATTN, MLP, HEAD = range(4)
NO_STEP = 2 * len(SORTS)


class Runs:
    def __init__(self, architecture: Architecture) -> None:
        self.units = list(sorts_of(architecture))
        self.sorts = sorts = np.array([SORTS.index(sort) for sort in sorts_of(architecture).values()])
        count, is_sort = len(sorts), sorts[:, None] == np.arange(len(SORTS))
        totals = np.vstack([np.zeros(len(SORTS), np.int64), is_sort.cumsum(0)])
        starts, stops = np.triu_indices(count + 1, 1)
        frozen = totals[:, HEAD + 1 :].sum(1)
        signatures = np.ravel_multi_index(
            (stops - starts, frozen[stops] - frozen[starts], sorts[starts], sorts[stops - 1]),
            (count + 1, count + 1, len(SORTS), len(SORTS)),
        )
        _, examples, numbers = np.unique(signatures, return_index=True, return_inverse=True)

        self.number = np.full((count + 1,) * 2, len(examples))
        """Of the run [start, stop). One past the last where that is empty."""
        self.number[starts, stops] = numbers
        self._starts, self._stops = starts, stops = starts[examples], stops[examples]
        self.counts = totals[stops] - totals[starts]
        """[run, sort]"""
        latest = np.maximum.accumulate(np.where(is_sort, np.arange(count)[:, None], 0))
        self.before = np.maximum(totals[latest[stops - 1]] - totals[starts][:, None], 0)
        """[run, sort, other]: units of the other sort ahead of the run's last of this sort."""
        learns = np.array([runs_backward(architecture, unit) for unit in self.units])
        self.sends_gradients = learns[starts] & (starts > 0)
        self.receives_gradients = learns[stops - 1] & (stops < count)

    @cached_property
    def ladder(self) -> np.ndarray:
        """[run, level]: the step that reaches each level of offload. Level 0 is all resident.

        First one unit after another gives up its optimizer state: that step is the unit's sort. The large
        ends come last, so that no more goes than must. Then one half-block after another is streamed: that
        step is `len(SORTS)` more.
        """
        ladder = np.full((len(self.counts), 2 * len(self.units) - 1), NO_STEP, np.int8)
        for row, start, stop in zip(ladder, self._starts, self._stops):
            order, blocks = self.offload_order(start, stop)
            steps = np.concatenate([self.sorts[order], len(SORTS) + self.sorts[order[:blocks]]])
            row[1 : 1 + len(steps)] = steps
        return ladder

    def offload_order(self, start: int, stop: int) -> tuple[list[int], int]:
        """The run's units by index, and how many of them, from the first, are half-blocks."""
        last = len(self.units) - 1
        blocks = list(range(max(start, 1), min(stop, last)))
        return blocks + [end for end in (0, last) if start <= end < stop], len(blocks)
