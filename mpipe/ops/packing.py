"""Makes the indices of packed sequences. Their lengths are known on the host, so nothing waits for the device."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        with suppress(RuntimeError):  # Some hosts cannot pin memory.
            tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True, copy=True)


def host_positions(lengths: Sequence[int]) -> np.ndarray:
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)


def positions(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Returns each token's position within its own sequence."""
    return upload(host_positions(lengths), device)
