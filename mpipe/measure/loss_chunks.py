"""Traces a few of the loss's chunks in place of all, of which a long sample has thousands."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from unittest import mock

from torch import Tensor

from mpipe.ops.loss import ChunkedLoss, Counted

_Call = TypeVar("_Call", bound=Hashable)
# With no more whole chunks than this, all are run.
_FEW_CHUNKS = 4


@contextmanager
def repeating_loss_chunks(calls: list[_Call]) -> Iterator[None]:
    """Adds to `calls` what the chunks that are not run would have. Each frees all that it takes, so peaks are exact."""
    over_chunks = ChunkedLoss.over_chunks

    def over_a_few(loss: ChunkedLoss, x: Tensor, counted: Counted, grad_x: Tensor | None, loss_scale: float) -> Tensor:
        (targets, rows), size = counted, loss.kernels.loss_chunk
        whole_chunks, start = len(targets) // size, len(calls)

        def without(chunks: int) -> Tensor:
            kept = slice(chunks * size, None)
            # Where some rows have no target, `rows` indexes all of `x`.
            inputs = kept if len(targets) == len(x) else slice(None)
            fewer = Counted(targets[kept], None if rows is None else rows[kept])
            return over_chunks(loss, x[inputs], fewer, None if grad_x is None else grad_x[inputs], loss_scale)

        if whole_chunks <= _FEW_CHUNKS:
            return over_chunks(loss, x, counted, grad_x, loss_scale)
        without(whole_chunks - 1)
        with_one = Counter(calls[start:])
        del calls[start:]
        total = without(whole_chunks - 2)
        calls.extend(list((Counter(calls[start:]) - with_one).elements()) * (whole_chunks - 2))
        return total

    with mock.patch.object(ChunkedLoss, "over_chunks", over_a_few):
        yield
