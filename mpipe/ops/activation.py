"""Computes the MLP's activation, over [tokens, width]. SwiGLU's gates and values alternate along the width."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from mpipe.hardware.kernels import Kernels
from mpipe.ops.gradients import add_column_sums_, gradient_if_trained
from mpipe.ops.launch import TILE, Argument, launch, launch_with_bias_gradient, tile_grid

Name = Literal["relu", "gelu", "gelu_accurate", "swiglu"]
_APPROXIMATIONS = {"gelu": "none", "gelu_accurate": "tanh"}


class Activation(Function):
    """Applies an activation to `x`, which includes `bias`. The bias's gradient is summed here, beside that of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, name: Name, kernels: Kernels) -> Tensor:
        ctx.bias, ctx.function = bias, name
        ctx.is_fused = name.removesuffix("_accurate") in kernels.fused
        result = _fused_forward(x.contiguous(), name) if ctx.is_fused else _eager_forward(x, name)
        ctx.save_for_backward(result if name == "relu" else x)  # The next product keeps the result anyway.
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), total = ctx.saved_tensors, gradient_if_trained(ctx.bias)
        if ctx.is_fused:
            return _fused_backward_(grad.contiguous(), x.detach().contiguous(), total, ctx.function), None, None, None
        grad_x = _eager_backward(grad, x, ctx.function)
        add_column_sums_(total, grad_x)
        return grad_x, None, None, None


def _eager_forward(x: Tensor, name: Name) -> Tensor:
    if name == "swiglu":
        return F.silu(x[:, 0::2].contiguous()).mul_(x[:, 1::2])
    return F.relu(x) if name == "relu" else F.gelu(x, approximate=_APPROXIMATIONS[name])


def _eager_backward(grad: Tensor, x: Tensor, name: Name) -> Tensor:
    if name == "relu":
        return torch.ops.aten.threshold_backward(grad, x, 0)
    if name != "swiglu":
        return torch.ops.aten.gelu_backward(grad, x, approximate=_APPROXIMATIONS[name])
    gate, grad_x = x[:, 0::2].contiguous(), torch.empty_like(x)
    grad_x[:, 0::2] = torch.ops.aten.silu_backward(grad * x[:, 1::2], gate)
    grad_x[:, 1::2] = F.silu(gate).mul_(grad)
    return grad_x


def _tiling(result: Tensor, name: Name) -> dict[str, Argument]:
    return {"rows": len(result), "width": result.shape[1], "NAME": name, **TILE}


def _fused_forward(x: Tensor, name: Name) -> Tensor:
    result = x.new_empty(len(x), x.shape[1] // 2 if name == "swiglu" else x.shape[1])
    launch("activation.forward", math.prod(tile_grid(result)), x=x, result=result, **_tiling(result, name))
    return result


def _fused_backward_(grad: Tensor, x: Tensor, total: Tensor | None, name: Name) -> Tensor:
    """Turns `x`, the widest tensor of a block, into its gradient in place."""
    tiling = _tiling(grad, name)
    launch_with_bias_gradient("activation.backward", total, tile_grid(grad), [x], grad=grad, x=x, num_warps=8, **tiling)
    torch.autograd.graph.increment_version(x)  # So that a second backward pass is an error, not a wrong result.
    return x
