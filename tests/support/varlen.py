"""CPU stand-ins for CUDA's variable-length attention, with the layouts, checks and scratch memory of torch's source.

They show that mpipe calls the operators as they are declared. They say nothing of the real kernels.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch


def _scores(query, key, scale, left):
    key, positions = key.repeat_interleave(query.shape[1] // key.shape[1], 1), torch.arange(len(query))
    back = positions[:, None] - positions
    scores = torch.einsum("qhd,khd->hqk", query, key).float() * (scale or query.shape[2] ** -0.5)
    return scores.masked_fill((back < 0) | (back > (len(query) if left is None else left)), -torch.inf)


def _forward(query, key, value, edges, longest, scale, left):
    assert (edges.dtype, edges[0], edges[-1]) == (torch.int32, 0, len(query))
    assert 0 < edges.diff().min() <= edges.diff().max() <= longest
    value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    for rows in (slice(*pair) for pair in pairwise(edges.tolist())):
        scores = _scores(query[rows], key[rows], scale, left)
        yield torch.einsum("hqk,khd->qhd", scores.softmax(2), value[rows].float()).to(query.dtype), scores.logsumexp(2)


def _backward(grad, query, key, value, result, statistics, edges, scale, left):
    """Works from the saved result and statistics, as the kernels do, so that misplaced ones show."""
    found, group = [], query.shape[1] // key.shape[1]
    for rows, own in zip((slice(*pair) for pair in pairwise(edges.tolist())), statistics, strict=True):
        keys, values = (x[rows].float().repeat_interleave(group, 1) for x in (key, value))
        weights, upstream = (_scores(query[rows], key[rows], scale, left) - own[:, :, None]).exp(), grad[rows].float()
        by_score = torch.einsum("qhd,khd->hqk", upstream, values) - (upstream * result[rows]).sum(2).T[:, :, None]
        by_score *= weights * (scale or query.shape[2] ** -0.5)
        shared = (
            torch.einsum("hqk,qhd->khd", *pair) for pair in ((by_score, query[rows].float()), (weights, upstream))
        )
        found.append(
            [torch.einsum("hqk,khd->qhd", by_score, keys), *(x.unflatten(1, (-1, group)).sum(2) for x in shared)]
        )
    return [torch.cat(parts).to(query.dtype) for parts in zip(*found)]


def _up(size, multiple):
    return size + -size % multiple


@contextmanager
def on_the_cpu():
    """Yields a list of the bytes that each backward call would allocate on a card."""
    allocated = []

    def flash_forward(query, key, value, edges, _, longest, __, rate, causal, ___, scale=None, **window):
        assert (rate, causal) == (0, True)
        results, statistics = zip(*_forward(query, key, value, edges, longest, scale, window.get("window_size_left")))
        return torch.cat(results), torch.cat(statistics, 1), *(torch.empty(0) for _ in range(3))

    def flash_backward(grad, query, key, value, result, statistics, edges, *_, scale=None, **window):
        assert statistics.is_contiguous()
        (tokens, heads, size), apart = query.shape, statistics.split(edges.diff().tolist(), 1)
        grads = _backward(grad, query, key, value, result, apart, edges, scale, window.get("window_size_left"))
        summed = 4 * (tokens + 128 * len(apart)) * heads * (_up(size, 32) + 1)
        allocated.append(summed + 2 * (3 * query.numel() + 2 * key.numel()))
        return tuple(grads)

    def efficient_forward(query, key, value, bias, edges, _, longest, __, rate, mask, keeps, scale=None):
        assert (len(query), query.shape[2], bias, rate, mask, keeps) == (1, key.shape[2], None, 0, 1, True)
        results, statistics = zip(*_forward(query[0], key[0], value[0], edges, longest, scale, None))
        padded = torch.full((len(results), query.shape[2], _up(longest, 32)), torch.inf)
        for row, own in zip(padded, statistics):
            row[:, : own.shape[1]] = own
        return torch.cat(results)[None], padded, torch.empty(0), torch.empty(0), longest, longest

    def efficient_backward(grad, query, key, value, bias, result, edges, _, longest, __, padded, *___, scale=None):
        assert padded.shape == (len(edges) - 1, query.shape[2], _up(longest, 32))
        assert longest <= query.shape[1]
        apart = [row[:, :length] for row, length in zip(padded, edges.diff().tolist())]
        grads = _backward(grad[0], query[0], key[0], value[0], result[0], apart, edges, scale, None)
        summed = 3 * 4 * len(apart) * _up(longest, 128) * query.shape[2] * _up(query.shape[3], 64)
        allocated.append(summed + 3 * query.nbytes + padded.nbytes)
        return *(each[None] for each in grads), torch.empty(0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for function in (flash_forward, flash_backward, efficient_forward, efficient_backward):
            library.impl("_" + function.__name__.replace("_", "_attention_"), function, "CPU")
        yield allocated
