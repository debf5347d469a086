"""Gives mpipe's attention to the models that take theirs from `transformers`' registry.

As with FlashAttention there, the model then makes no mask, and says its window and scale in the call.
"""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mpipe.hardware.kernels import Kernels
from mpipe.model import KeyValueCache
from mpipe.model.transformers.skeleton import Unsplittable
from mpipe.ops.attention import causal_attention
from mpipe.ops.gradients import DeferredGradients

# Soft-capped scores and attention sinks are beyond torch's fused kernels.
_EAGER_OPTIONS = ("softcap", "s_aux")
_QUERY_CHUNK = 256
_UNREAD_TENSORS = ("position_ids", "cache_position")


class BlockCall(NamedTuple):
    """What attention and the experts need to know of the block that is running."""

    kernels: Kernels
    deferred: DeferredGradients
    packed_lengths: Sequence[int] | None = None
    cache: KeyValueCache | None = None
    unit: str = ""


RUNNING = ContextVar[BlockCall]("RUNNING")


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Maps [samples, heads, length, size] to [samples, length, heads, size]."""
    call, window, dtype = RUNNING.get(), options.get("sliding_window"), query.dtype
    tensors = {name for name, each in options.items() if isinstance(each, Tensor)}
    if attention_mask is not None or tensors.difference(_EAGER_OPTIONS, _UNREAD_TENSORS):
        raise Unsplittable("its attention takes a mask or a bias of its own")
    width, value_width = query.shape[-1], value.shape[-1]
    options["scaling"] = width**-0.5 if options.get("scaling") is None else options["scaling"]
    if width != value_width:  # The fused kernels and the cache want one size of head.
        query, key, value = (F.pad(x, (0, max(width, value_width) - x.shape[-1])) for x in (query, key, value))
    query, key, value = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
    if cache := call.cache:
        first = max(cache.position + 1 - window, 0) if window else 0
        key, value = cache.extend(f"{call.unit}/{id(module)}", key, value, dtype)[:, :, first:]
    if any(options.get(name) is not None for name in _EAGER_OPTIONS):
        parts = (x.split(list(call.packed_lengths), 1) if call.packed_lengths else [x] for x in (query, key, value))
        mixed = torch.cat([_eager(module, q, k, v, options) for q, k, v in zip(*parts)], 1)
    else:
        query, key, value = (x.float() if call.kernels.widen else x for x in (query, key, value))
        dropout, scale = options.get("dropout") or 0.0, options["scaling"]
        mixed = causal_attention(query, key, value, window, dropout, scale, call.kernels, call.packed_lengths)
        mixed = mixed.unflatten(2, query.shape[2:]).to(dtype)
    return mixed[..., :value_width].contiguous(), None


def _eager(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """Runs the model's own attention on sequences that are not packed. The queries are those of the last keys.

    It takes a chunk of queries at a time and recomputes its scores in the backward pass, so memory is linear in length.
    """
    stop, window, chunks = key.shape[1] - query.shape[1], options.get("sliding_window"), []
    for queries in query.split(_QUERY_CHUNK, 1):
        start, stop = max(stop + 1 - window, 0) if window else 0, stop + queries.shape[1]
        arguments = (module, queries, key[:, start:stop], value[:, start:stop], options)
        drops = bool(options.get("dropout"))
        chunks.append(checkpoint(_attend_by_mask, *arguments, use_reentrant=False, preserve_rng_state=drops))
    return torch.cat(chunks, 1)


def _attend_by_mask(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    queries, keys = query.shape[1], key.shape[1]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
    if window := options.get("sliding_window"):
        visible.triu_(keys - queries - window + 1)
    mask = query.new_full((1, 1, queries, keys), torch.finfo(query.dtype).min).masked_fill_(visible, 0)
    own = sys.modules[type(module).__module__].eager_attention_forward
    return own(module, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask, **options)[0]
