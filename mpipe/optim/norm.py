"""The gradient norm."""

from collections.abc import Sequence

import torch
from torch import Tensor


def squared_norm(gradients: Sequence[Tensor], chunk: int) -> float:
    if not gradients:
        return 0.0
    total = gradients[0].new_zeros((), dtype=torch.float64)
    # By chunks: the CPU sums a long tensor inexactly, and copies all of a 16-bit one to widen it.
    parts = [part for gradient in gradients for part in gradient.view(-1).split(chunk // 4 + 1)]
    for start in range(0, len(parts), 64):
        total += (
            torch.stack(torch._foreach_norm(parts[start : start + 64], 2, dtype=torch.float32)).double().square().sum()
        )
    return total.item()
