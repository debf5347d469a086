"""Computes the three matrix products of a linear layer, for a weight of shape [rows, dim].

Weight gradients are added straight into their buffer, so no pass makes a second copy of them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mpipe.hardware.kernels import Kernels

# Below so many multiply-adds, oneDNN takes longer to get ready than it saves.
_WORTH_ONEDNN = 2**25


def _suits_onednn(x: Tensor, weight: Tensor, kernels: Kernels) -> bool:
    return kernels.onednn and x.dtype == torch.float32 and len(x) * weight.numel() >= _WORTH_ONEDNN


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _row_blocks(weight: Tensor, elements: int) -> Iterator[slice]:
    step = max(1, elements // weight.shape[1])
    return (slice(start, start + step) for start in range(0, weight.shape[0], step))


def matmul_nt(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, kernels: Kernels) -> Tensor:
    """Returns `x @ weight.T + bias` in `dtype`: from [tokens, dim] to [tokens, rows]."""
    if not kernels.widen:
        linear = _onednn_linear if _suits_onednn(x, weight, kernels) else torch.nn.functional.linear
        return linear(x, weight, bias).to(dtype)
    result, wide = x.new_empty(len(x), len(weight), dtype=dtype), x.float()
    for rows in _row_blocks(weight, kernels.block_elements):
        wide_bias = None if bias is None else bias[rows].float()
        result[:, rows] = torch.nn.functional.linear(wide, weight[rows].float(), wide_bias)
    return result


def matmul_nn(y: Tensor, weight: Tensor, kernels: Kernels) -> Tensor:
    """Returns `y @ weight`: from [tokens, rows] to [tokens, dim]."""
    if not kernels.widen:
        result = _onednn_linear(y, weight.T, None) if _suits_onednn(y, weight, kernels) else y @ weight
        return result.to(weight.dtype)  # A caller's autocast may have chosen another.
    result = y.new_zeros(len(y), weight.shape[1], dtype=torch.float32)
    for rows in _row_blocks(weight, kernels.block_elements):
        result.addmm_(y[:, rows].float(), weight[rows].float())
    return result.to(weight.dtype)


def addmm_nt_(total: Tensor, x: Tensor, weight: Tensor, kernels: Kernels) -> Tensor:
    """Computes `total += x @ weight.T`, within the product where the device can."""
    if kernels.widen or _suits_onednn(x, weight, kernels):
        return total.add_(matmul_nt(x, weight, None, total.dtype, kernels))
    return total.addmm_(x, weight.T)


def addmm_nn_(total: Tensor, y: Tensor, weight: Tensor, kernels: Kernels) -> Tensor:
    """Computes `total += y @ weight`, within the product where the device can."""
    if kernels.widen or _suits_onednn(y, weight, kernels):
        return total.add_(matmul_nn(y, weight, kernels))
    return total.addmm_(y, weight)


def accumulate(grad: Tensor, y: Tensor, x: Tensor, kernels: Kernels) -> None:
    """Computes `grad += y.T @ x`, for y of [tokens, rows] and x of [tokens, dim]."""
    if kernels.widen:
        wide = x.float()
        for rows in _row_blocks(grad, kernels.block_elements):
            if grad.dtype == torch.float32:
                grad[rows].addmm_(y[:, rows].float().T, wide)
            else:
                grad[rows].add_(y[:, rows].float().T @ wide)
    elif grad.dtype == x.dtype:
        grad.addmm_(y.T, x)
    elif "fp32_accumulation" in kernels.fused:
        torch.addmm(grad, y.T, x, out_dtype=torch.float32, out=grad)
    else:
        for rows in _row_blocks(grad, kernels.block_elements):
            grad[rows].add_(y[:, rows].T @ x)
