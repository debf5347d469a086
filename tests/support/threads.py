"""Tensor-parallel ranks as threads of one process, for inference."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from mpipe.model import ParallelGroup


class _ThreadGroup(ParallelGroup):
    def __init__(self, rank, table, barrier):
        self._rank, self._table, self._barrier = rank, table, barrier

    def gather(self, value):
        self._table[self._rank] = value
        self._barrier.wait()
        values = list(self._table)
        self._barrier.wait()
        return values

    def all_reduce(self, partial):
        return sum(self.gather(partial))


def on_threads(shares, work):
    """The results of `work(share, group)` for each share."""
    table, barrier = [None] * len(shares), Barrier(len(shares), timeout=20)
    with ThreadPoolExecutor(len(shares)) as pool:
        return list(pool.map(work, shares, (_ThreadGroup(rank, table, barrier) for rank in range(len(shares)))))
