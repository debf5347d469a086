"""Stochastic rounding from fp32 to a 16-bit type, so that steps too small to represent still add up."""

import torch
from torch import Tensor

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# Lines fp16's subnormals up with fp32's, so that the same mantissa bits are dropped at every magnitude.
_FP16_SHIFT = 2.0**112


def draw_noise(size: int, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Returns random values for the bits that `dtype` drops."""
    bound = 1 << _DROPPED_BITS[dtype]
    return torch.randint(bound, (size,), dtype=torch.int32, device=generator.device, generator=generator)


def round_stochastically_(wide: Tensor, dtype: torch.dtype, noise: Tensor) -> None:
    """Moves each value to a neighbour that `dtype` holds exactly, keeping its expectation."""
    if dtype == torch.float16:
        wide.mul_(1 / _FP16_SHIFT)
    wide.view(torch.int32).add_(noise).bitwise_and_(-1 << _DROPPED_BITS[dtype])
    if dtype == torch.float16:
        wide.mul_(_FP16_SHIFT)


class StochasticRounding:
    """Drawing costs more than an update, so all chunks share one draw. Each weight still gets fresh noise each step."""

    def __init__(self, seed: int, chunk: int) -> None:
        self._seed, self._chunk, self._noise = seed, chunk, dict[torch.dtype, Tensor]()

    def store(self, wide: Tensor, weight: Tensor) -> None:
        """Writes fp32 values, which it may overwrite, into 16-bit weights."""
        wide, dtype = wide.contiguous(), weight.dtype
        if dtype not in self._noise:
            self._noise[dtype] = draw_noise(self._chunk, dtype, torch.Generator(wide.device).manual_seed(self._seed))
        for part in wide.view(-1).split(self._chunk):
            round_stochastically_(part, dtype, self._noise[dtype][: len(part)])
        weight.copy_(wide)
