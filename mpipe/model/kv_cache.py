"""The keys and values of earlier tokens, kept while text is generated."""

import torch
from torch import Tensor


class KeyValueCache:
    """The past of one batch on one rank, up to `length` tokens. A unit's room is taken at its first use."""

    def __init__(self, length: int) -> None:
        self.length, self.position = length, 0
        self._stored: dict[str, Tensor] = {}

    @property
    def elements(self) -> int:
        return sum(stored.numel() for stored in self._stored.values())

    def advance(self, tokens: int) -> None:
        """Moves past tokens that all of this rank's units have seen."""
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
