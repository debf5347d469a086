"""Positions that are computed rather than learned. All is made on the device, so nothing is uploaded."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mpipe.model.decoder.options import Rotary


def sinusoids(rows: Tensor, dim: int) -> Tensor:
    """Returns fairseq's table: all the sines, then all the cosines, then a zero if the width is odd."""
    half = dim // 2
    frequencies = torch.exp(torch.arange(half, device=rows.device) * (-math.log(10000) / max(half - 1, 1)))
    angles = rows[:, None] * frequencies
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, dim % 2))


class RotaryTable:
    """The cosines and sines of every position, made once and shared by a rank's attention units."""

    def __init__(self, rotary: Rotary, size: int) -> None:
        self._rotary, self._size, self._table = rotary, size, torch.empty(0, device="meta")

    def between(self, start: int, stop: int, device: torch.device) -> Tensor:
        """Returns fp32 values as [positions, 2, size / 2]."""
        if len(self._table) < stop or self._table.device != device:
            angles = torch.arange(stop, device=device)[:, None] * _frequencies(self._rotary, self._size, device)
            self._table = torch.stack([angles.cos(), angles.sin()], 1).mul_(self._rotary.gain)
        return self._table[start:stop]


def _frequencies(rotary: Rotary, size: int, device: torch.device) -> Tensor:
    """Returns the radians per token of each pair of features."""
    pairs = torch.arange(size // 2, device=device)
    plain = 1 / rotary.theta ** (2 * pairs / size)
    if rotary.scaling in ("default", "linear"):
        return plain / rotary.factor
    few, many = rotary.turns
    if rotary.scaling == "llama3":
        slowed = (many - plain * (rotary.original_context / math.tau)) / (many - few)
    else:
        first, last = _yarn_blend(rotary, size)
        slowed = (pairs - first) / (last - first or 1e-3)
    return plain.lerp(plain / rotary.factor, slowed.clamp_(0, 1))


def _yarn_blend(rotary: Rotary, size: int) -> tuple[float, float]:
    """Returns the pairs at which slowing begins, and is full."""
    last, first = (size / 2 * math.log(rotary.original_context / (math.tau * n), rotary.theta) for n in rotary.turns)
    if rotary.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, size - 1)
