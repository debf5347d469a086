"""Computes dropout, and the end of a residual branch: bias, dropout and the sum with the stream.

The mask comes from outside, so neither recomputation nor the choice of kernel changes it. Both forms round after
each step and so give the same bits, which tensor-parallel ranks on different cards rely on.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.hardware.kernels import Kernels
from mpipe.ops.gradients import add_column_sums_, gradient_if_trained
from mpipe.ops.launch import TILE, Argument, launch, launch_with_bias_gradient, tile_grid


class Mask(NamedTuple):
    kept: Tensor | None = None
    """This has a byte for each element. None keeps them all."""
    scale: float = 1.0

    def applied_to(self, x: Tensor) -> Tensor:
        # Despite its name, this is the one kernel of torch that applies a given mask.
        return x if self.kept is None else torch.ops.aten.native_dropout_backward(x, self.kept, self.scale)


DrawMask = Callable[[Tensor, float], object]
"""Fills in which elements dropout at this rate keeps."""


def draw_own_mask_(kept: Tensor, rate: float) -> None:
    kept.bernoulli_(1 - rate)


class Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.save_for_backward(mask.kept)
        ctx.scale = mask.scale
        return mask.applied_to(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Mask(ctx.saved_tensors[0], ctx.scale).applied_to(grad), None


class Residual(Function):
    """Computes `stream + dropout(x + bias)` in the place of `x`, for [tokens, width]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, mask: Mask, stream: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(mask.kept)
        ctx.bias, ctx.scale, ctx.is_fused = bias, mask.scale, "residual" in kernels.fused and x.is_contiguous()
        (_fused_forward_ if ctx.is_fused else _eager_forward_)(x, bias, mask, stream.contiguous())
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mask, total = Mask(ctx.saved_tensors[0], ctx.scale), gradient_if_trained(ctx.bias)
        if ctx.is_fused and (total is not None or mask.kept is not None):
            grad_x = _fused_backward(grad.contiguous(), mask, total)
        else:
            add_column_sums_(total, grad_x := mask.applied_to(grad))
        return grad_x, None, None, grad, None


def _eager_forward_(x: Tensor, bias: Tensor | None, mask: Mask, stream: Tensor) -> None:
    if bias is not None:
        x.add_(bias)
    if mask.kept is not None:
        x.mul_(mask.kept).mul_(mask.scale)
    x.add_(stream)


def _arguments(x: Tensor, mask: Mask) -> dict[str, Argument]:
    kept = None if mask.kept is None else mask.kept.view(torch.uint8)
    return {"kept": kept, "scale": mask.scale, "rows": len(x), "width": x.shape[1], **TILE}


def _fused_forward_(x: Tensor, bias: Tensor | None, mask: Mask, stream: Tensor) -> None:
    programs, shared = math.prod(tile_grid(x)), _arguments(x, mask)
    # A fused multiply-add would skip one of the roundings.
    launch("residual.forward", programs, [x], x=x, bias=bias, residual=stream, enable_fp_fusion=False, **shared)


def _fused_backward(grad: Tensor, mask: Mask, total: Tensor | None) -> Tensor:
    grad_x, shared = None if mask.kept is None else torch.empty_like(grad), _arguments(grad, mask)
    launch_with_bias_gradient("residual.backward", total, tile_grid(grad), grad=grad, grad_x=grad_x, **shared)
    return grad if grad_x is None else grad_x
