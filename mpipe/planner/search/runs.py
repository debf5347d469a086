"""The distinct runs of consecutive units, and sums and maxima over all of them at once.

Runs with the same cost keys are one run. So a model of like blocks has only a few for each length.
"""

from functools import cache
from itertools import pairwise

import numpy as np

from mpipe.model import Model

# Choices of how many of a run's units to recompute or offload are thinned out so that all runs have no more.
_MOST_CHOICES, _LEAST_CHOICES_PER_RUN = 2**18, 6


class RangeMax:
    """Takes the maximum of values from 0 up over many fixed ranges, by a sparse table. An empty range gives 0."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray, count: int) -> None:
        self._count, lengths = count, stops - starts
        level = np.frexp(np.maximum(lengths, 1))[1] - 1
        self._left = np.where(lengths > 0, level * (count + 1) + starts, count)
        self._right = np.where(lengths > 0, level * (count + 1) + stops - 2**level, count)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Takes the values by [..., unit]."""
        table = np.zeros((*values.shape[:-1], self._count.bit_length(), self._count + 1), values.dtype)
        table[..., 0, :-1] = values
        for level in range(1, table.shape[-2]):
            below, half = table[..., level - 1, :], 2 ** (level - 1)
            np.maximum(below[..., :-half], below[..., half:], out=table[..., level, :-half])
        flat = table.reshape(*values.shape[:-1], -1)
        return np.maximum(flat.take(self._left, -1), flat.take(self._right, -1))


def running(values: np.ndarray) -> np.ndarray:
    """Returns for each position along the last axis, and for the end, the sum of the values before it."""
    sums = np.zeros((*values.shape[:-1], values.shape[-1] + 1), np.result_type(values, np.int64))
    np.cumsum(values, -1, out=sums[..., 1:])
    return sums


class Runs:
    def __init__(self, model: Model) -> None:
        self.units, self.names, self.keys = list(model.units.values()), tuple(model.units), list(model.examples)
        numbers = {key: number for number, key in enumerate(self.keys)}
        keys, count = [numbers[unit.cost_key] for unit in self.units], len(self.units)
        self.key_of = np.array(keys)
        """Indexing values by key with this gives them by unit."""
        learns = np.array([unit.runs_backward for unit in self.units])
        seen: dict[tuple[int, int, bool], int] = {}
        examples, self.number = list[tuple[int, int]](), np.full((count + 1, count + 1), -1)
        """The number of the run [start, stop), or -1 where that is empty."""
        for start in range(count):
            run, row = -2 - int(learns[start - 1]) if start else -1, []
            for last in range(start, count):
                run = seen.setdefault((run, keys[last], last + 1 == count), len(seen))
                row.append(run)
                if run == len(examples):
                    examples.append((start, last + 1))
            self.number[start, start + 1 :] = row
        self.starts, self.stops = starts, stops = np.array(examples).T.copy()
        """Those of the first run with each number, which stands for the others."""
        self.has_previous, self.has_next = starts > 0, stops < count
        self.sends_gradients = self.has_previous & learns[starts - 1]
        self.receives_gradients = self.has_next & learns[stops - 1]
        self.largest = RangeMax(starts, stops, count)
        self.prefixes = cache(self._prefixes)
        positions = {name: position for position, name in enumerate(model.units)}
        self.shared: dict[tuple[int, int], list[str]] = {}
        """The tensors that each pair of positions holds, with no other holder between them."""
        for name, holders in model.holders.items():
            for pair in pairwise(map(positions.__getitem__, holders)):
                self.shared.setdefault(pair, []).append(name)

    def __len__(self) -> int:
        return len(self.starts)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums values by [..., unit] over each run."""
        sums = running(values)
        return sums.take(self.stops, -1) - sums.take(self.starts, -1)

    def holds(self, position: int) -> np.ndarray:
        return (self.starts <= position) & (position < self.stops)

    def _prefixes(self, chosen: tuple[bool, ...]) -> np.ndarray:
        """Returns by [run, choice] where the first none, one, two and at last all of its chosen units end."""
        before = running(np.array(chosen))
        first, counts = before[self.starts, None], (before[self.stops] - before[self.starts])[:, None]
        width = min(counts.max(), max(_MOST_CHOICES // len(self), _LEAST_CHOICES_PER_RUN))
        taken = np.minimum(-(-np.arange(width + 1) * np.maximum(counts, width) // max(width, 1)), counts)
        return np.maximum(np.searchsorted(before, first + taken), self.starts[:, None])
