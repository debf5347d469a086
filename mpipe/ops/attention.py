"""Computes causal attention, in the forms that keep to torch's fused kernels on every card."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mpipe.hardware.kernels import Kernels
from mpipe.ops.varlen import Efficient, Flash, varlen_attention
from mpipe.ops.window import banded_attention

# cuDNN builds a plan for each new shape, which takes longer than the pass itself. So it gets round lengths only.
_CUDNN_LENGTH_MULTIPLE, _CUDNN_WIDEST_HEAD = 256, 128


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    dropout: float,
    scale: float | None,
    kernels: Kernels,
    lengths: Sequence[int] | None = None,
) -> Tensor:
    """Maps [samples, length, heads, size] to [samples, length, features]. The queries are those of the last keys.

    With `lengths`, there is one sample, which holds sequences of those lengths that do not see each other.
    """
    if lengths:
        return _packed_attention(query, key, value, window, dropout, scale, kernels, lengths).flatten(2)
    (samples, queries, query_heads, size), (_, keys, kv_heads, _) = query.shape, key.shape
    is_plain = queries == (reach := min(window or keys, keys)) == keys
    backends = attention_backends(queries if is_plain else None, size, dropout, kernels)
    has_flash = SDPBackend.FLASH_ATTENTION in backends
    if has_flash and reach < keys == queries and size % 8 == 0 and "flash_window" in kernels.fused:
        # torch's public function has no window yet. This is the operator beneath it.
        options = {"scale": scale, "window_size_left": reach - 1, "window_size_right": 0}
        arguments = (query, key, value, None, None, queries, keys, dropout, True, False)
        return torch.ops.aten._flash_attention_forward(*arguments, **options)[0].flatten(2)
    with sdpa_kernel(backends, set_priority=True) if kernels.flash and query.is_cuda else nullcontext():
        if queries == 1 and reach == keys:  # One token needs no mask, so a head's queries can pass for a sequence.
            heads = (query.reshape(samples, kv_heads, -1, size), key.transpose(1, 2), value.transpose(1, 2))
            return F.scaled_dot_product_attention(*heads, dropout_p=dropout, scale=scale).reshape(samples, 1, -1)
        if query_heads > kv_heads and not (has_flash and is_plain):
            key, value = _repeated(query_heads, key, value)
        if not is_plain:
            return banded_attention(query, key, value, reach, dropout, scale).flatten(2)
        heads = (query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        is_grouped = key.shape != query.shape
        mixed = F.scaled_dot_product_attention(*heads, None, dropout, True, scale=scale, enable_gqa=is_grouped)
        return mixed.transpose(1, 2).flatten(2)


def _packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    dropout: float,
    scale: float | None,
    kernels: Kernels,
    lengths: Sequence[int],
) -> Tensor:
    """Takes the same way for any lengths, even a single one, so that full-length sequences bound the memory."""
    samples, tokens, heads, size = query.shape
    if (samples, tokens, key.shape[1]) != (1, sum(lengths), tokens):
        raise ValueError(f"Sequences of {sum(lengths)} tokens in all do not fill a batch of {samples} by {tokens}.")
    window = window if window and window < tokens else None
    backends = attention_backends(None, size, dropout, kernels)
    has_flash = SDPBackend.FLASH_ATTENTION in backends and value.shape[3] == size
    # No trial can check a kernel's dropout, since each form draws other masks.
    suits_varlen = not dropout and size % 8 == 0 and value.shape[3] == size
    if suits_varlen and has_flash and "flash_varlen" in kernels.fused:
        return varlen_attention(query, key, value, lengths, Flash(scale, window))
    if window or not has_flash:
        key, value = _repeated(heads, key, value)
    if suits_varlen and not (window or has_flash) and "efficient_varlen" in kernels.fused:
        return varlen_attention(query, key, value, lengths, Efficient(scale))
    with sdpa_kernel(backends, set_priority=True) if kernels.flash and query.is_cuda else nullcontext():
        return banded_attention(query, key, value, window, dropout, scale, lengths)


def _repeated(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Repeats grouped heads. Without FlashAttention, `enable_gqa` would silently select the quadratic kernel."""
    return [x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2) for x in tensors]


def attention_backends(length: int | None, size: int, dropout: float, kernels: Kernels) -> list[SDPBackend]:
    """Lists the kernels that a card may use, the best first. `length` is None where there is a mask or a past.

    On sm_86, 89 and 120, torch uses FlashAttention for some wide heads only while gradients are off. A recomputed unit
    would then draw another dropout mask than in its first pass, so those heads never get it.
    """
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if not kernels.flash or not (size <= 192 or (224 < size <= 256 and not dropout)):
        return backends
    backends.insert(0, SDPBackend.FLASH_ATTENTION)
    # cuDNN would round the rate of dropout to sixteenths.
    is_round = length is not None and length % _CUDNN_LENGTH_MULTIPLE == 0
    if is_round and not dropout and size <= _CUDNN_WIDEST_HEAD and "cudnn_attention" in kernels.fused:
        backends.insert(0, SDPBackend.CUDNN_ATTENTION)
    return backends
