"""Runs units on a few new tokens at a time, keeping the keys and values of those before."""

from functools import partial

import torch
from torch import Tensor

from mpipe.model.decoder.units import Attention, Embedding, Head, Unit


class Cache:
    """The past of one batch on one rank, up to `length` tokens. A unit's room is taken at its first use."""

    def __init__(self, length: int) -> None:
        self.length, self.position = length, 0
        self._stored: dict[str, Tensor] = {}

    def advance(self, tokens: int) -> None:
        """Once all of this rank's units have seen them."""
        self.position += tokens

    def extend(self, unit: str, key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        """Stores these at the current position. Returns all so far, as [2, samples, tokens, heads, size]."""
        samples, tokens, heads, size = key.shape
        stop = self.position + tokens
        if stop > self.length:
            raise ValueError(f"{stop} tokens do not fit a cache of {self.length}.")
        if unit not in self._stored:
            self._stored[unit] = key.new_empty(2, samples, self.length, heads, size, dtype=dtype)
        stored = self._stored[unit]
        stored[0, :, self.position : stop], stored[1, :, self.position : stop] = key, value
        return stored[:, :, :stop]


@torch.no_grad()
def decode(unit: Unit, x: Tensor, cache: Cache | None) -> Tensor:
    """One unit on the next n tokens, without dropout. With no cache, nothing came before them.

    The embedding takes ids [samples, n]. The head gives the last token's fp32 logits over `unit.part`.
    """
    unit.training = False
    if isinstance(unit, Embedding):
        return unit(x, cache.position if cache else 0)
    if isinstance(unit, Attention) and cache:
        return unit(x, partial(_attend_to_past, unit, cache))
    return unit.logits(x[:, -1:])[:, 0] if isinstance(unit, Head) else unit(x)


def _attend_to_past(unit: Attention, cache: Cache, x: Tensor) -> Tensor:
    query, key, value = unit.split_heads(x, cache.position)
    first = max(cache.position + 1 - unit.window, 0) if unit.window else 0
    key, value = cache.extend(unit.name, key, value, x.dtype)[:, :, first:].to(query.dtype)
    return unit.attend(query, key, value).to(x.dtype)
