"""Computes windowed or packed attention on any device, a block of queries at a time, in linear time and memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

# CUDA's kernel copies a mask whose rows are not aligned.
_MASK_ALIGNMENT = 16
# A smaller block wastes launches, and a larger one computes more scores outside the window.
_LEAST_BLOCK, _MOST_BLOCK = 256, 1024
_Saved = list[Tensor | Callable[[], Tensor]]
_Slices = tuple[slice, slice, slice]
"""These run along the length of the queries, keys and values."""


class _Block(NamedTuple):
    slices: _Slices
    inputs: list[Tensor]
    output: GradientEdge


def banded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    reach: int | None,
    dropout: float,
    scale: float | None,
    lengths: Sequence[int] = (),
) -> Tensor:
    """Lets each query attend to `reach` keys, its own included. All tensors are [samples, length, heads, size].

    With `lengths`, no block and no query reaches beyond its own sequence.
    """
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    attention = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    if query.shape[2] != key.shape[2]:
        attention = partial(attention, enable_gqa=True)
    queries, keys = query.shape[1], key.shape[1]
    if lengths:
        starts = accumulate(lengths, initial=0)
        blocks = [each for start, own in zip(starts, lengths) for each in _block_slices(own, own, reach, start)]
    elif torch.jit.is_tracing() or torch.compiler.is_compiling():  # They cannot follow the blocks' own graphs.
        mask = _band(queries, keys, reach or keys, query.dtype, query.device)
        return attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask).transpose(1, 2)
    else:
        blocks = list(_block_slices(queries, keys, reach, 0))
    return _Banded.apply(query, key, value, blocks, reach or keys, attention, trains)


class _Banded(Function):
    """Gives each block a graph of its own. Autograd would make a gradient of the full length for every slice."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[_Slices],
        reach: int,
        attention: partial[Tensor],
        trains: bool,
    ) -> Tensor:
        ctx.blocks, ctx.shapes = [], (query.shape, key.shape, value.shape)
        result = query.new_empty(*query.shape[:3], value.shape[3])
        statistics = query.new_empty(*query.shape[:2], query.shape[2] * trains, dtype=torch.float32)
        for slices in blocks:
            inputs = [x.detach()[:, own].requires_grad_(trains) for x, own in zip((query, key, value), slices)]
            if edge := _attend(inputs, reach, attention, result.data[:, slices[0]], statistics[:, slices[0]]):
                ctx.blocks.append(_Block(slices, inputs, edge))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        totals, blocks = [grad.new_zeros(shape) for shape in ctx.shapes], ctx.blocks
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        for slices, inputs, edge in blocks:
            own = [grad[:, slices[0]].transpose(1, 2)]
            parts = torch.autograd.grad([edge], inputs, own, retain_graph=keeps_graph)
            for total, rows, part in zip(totals, slices, parts):
                total[:, rows].add_(part)
            del parts, part
        if not keeps_graph:
            del ctx.blocks
        return *totals, None, None, None, None


def _block_slices(queries: int, keys: int, reach: int | None, first: int) -> Iterator[_Slices]:
    """Cuts one sequence, which starts at row `first`. With no window it stays whole."""
    step, earlier = min(max(reach, _LEAST_BLOCK), _MOST_BLOCK) if reach else queries, keys - queries
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        seen = slice(first + max(earlier + start + 1 - (reach or keys), 0), first + earlier + stop)
        yield slice(first + start, first + stop), seen, seen


def _attend(
    inputs: list[Tensor], reach: int, attention: partial[Tensor], out: Tensor, statistics: Tensor
) -> GradientEdge | None:
    """Writes one block's result to `out`. Its graph keeps no mask and no second copy of the result.

    A fused kernel's log-sum-exp, which CUDA pads, moves to `statistics`. So a local layer holds no more than a global
    one, and many short sequences no more than a few long ones.
    """
    query, key, _ = inputs
    make_mask = partial(_band, query.shape[1], key.shape[1], reach, query.dtype, query.device)
    mask = None if query.shape[1] == key.shape[1] <= reach else make_mask()
    saved: list[_Saved] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append([tensor.detach()])
        return saved[-1]

    def unpack(box: _Saved) -> Tensor:
        return box[0] if isinstance(box[0], Tensor) else box[0]()

    with torch.set_grad_enabled(query.requires_grad), saved_tensors_hooks(pack, unpack):
        mixed = attention(*(x.transpose(1, 2) for x in inputs), mask, is_causal=mask is None)
    out.copy_(mixed.transpose(1, 2))
    is_fused = mixed.grad_fn is not None and mixed.grad_fn.name().startswith("ScaledDotProduct")
    while saved:
        box = saved.pop()
        tensor = unpack(box)
        storage, layout = tensor.untyped_storage(), (tensor.shape, tensor.stride())
        if mask is not None and storage is mask.untyped_storage():
            box[0] = partial(_remade, make_mask, *layout)
        elif storage is mixed.untyped_storage() and tensor.shape == mixed.shape:
            box[0] = partial(_copied, out.transpose(1, 2), *layout)
        elif is_fused and tensor.dim() == 3 and tensor.dtype == torch.float32:
            box[0] = partial(_padded, statistics.transpose(1, 2).copy_(tensor[:, :, : out.shape[1]]), *layout)
        elif is_fused and not tensor.is_floating_point() and not attention.keywords["dropout_p"]:  # An unused seed.
            box[0] = partial(torch.empty, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return get_gradient_edge(mixed) if query.requires_grad else None


def _remade(make: Callable[[], Tensor], shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    return make().as_strided(shape, stride)


def _copied(source: Tensor, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    """Returns a copy with the strides that a kernel's forward pass chose, which its backward pass counts on."""
    return source.new_empty_strided(shape, stride).copy_(source)


def _padded(statistics: Tensor, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    """Returns them as the kernel left them, with infinities after the last query."""
    result, queries = statistics.new_empty_strided(shape, stride), statistics.shape[2]
    result[:, :, :queries] = statistics
    if queries < shape[2]:
        result[:, :, queries:] = torch.inf
    return result


def _band(queries: int, keys: int, reach: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns 0 where a query sees a key, and minus infinity elsewhere."""
    seen = torch.ones(queries, keys + -keys % _MASK_ALIGNMENT, dtype=dtype, device=device)
    return seen.tril_(keys - queries).triu_(keys - queries - reach + 1).log_()[:, :keys]
