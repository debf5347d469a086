"""Computes RMSNorm and LayerNorm over [tokens, width]. A norm with a bias is LayerNorm.

The norm also hands its input on as the residual stream, so its backward pass adds that stream's gradient as it goes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from mpipe.hardware.kernels import Kernels
from mpipe.ops.gradients import gradient_if_trained
from mpipe.ops.launch import add_partial_sums_, blocks, launch, next_power_of_two, partial_sums

# A wider row no longer fits in registers, and is read in several passes.
_WIDEST_BLOCK_BYTES = 16384
_LEAST_TILE_ELEMENTS = 2048
# Enough to fill any card, and few enough that their partial sums are small beside the activations.
_MOST_BACKWARD_PROGRAMS = 256


class Norm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        ctx.is_fused = ("rms_norm" if bias is None else "layer_norm") in kernels.fused
        ctx.weight, ctx.bias, ctx.widens = weight, bias, kernels.widen_norm
        if ctx.is_fused:
            normed, mean, rstd = _fused_forward(x.contiguous(), weight, bias, eps)
        else:
            normed, mean, rstd = _eager_forward(x, weight, bias, eps, ctx.widens)
        ctx.save_for_backward(x, mean, rstd)
        ctx.set_materialize_grads(False)
        return normed, x

    @staticmethod
    def backward(ctx: Any, grad: Tensor, residual: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.is_fused:
            grad_x = _fused_backward(ctx, grad.contiguous(), None if residual is None else residual.contiguous())
        else:
            grad_x = _eager_backward(ctx, grad) if residual is None else _eager_backward(ctx, grad).add_(residual)
        return grad_x, None, None, None, None


def eager_rms_forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the norm over the last dimension, and the reciprocal of each root mean square."""
    wide = x.float()
    rstd = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return (wide * rstd).mul_(weight).to(x.dtype), rstd


def eager_rms_backward(grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> Tensor:
    """Returns the input's gradient, and adds the weight's."""
    normed = x * rstd
    product = grad * normed
    if (total := gradient_if_trained(weight)) is not None:
        total.add_(product.sum(tuple(range(x.dim() - 1))))
    along = product.mul_(weight).mean(-1, keepdim=True)
    return normed.mul_(-along).addcmul_(grad, weight).mul_(rstd).to(x.dtype)


def _eager_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, widens: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the norm and its statistics. torch's own RMSNorm would save fp32 copies on some devices."""
    if bias is None:
        normed, rstd = eager_rms_forward(x, weight, eps)
        return normed, None, rstd
    dtype = torch.float32 if widens else x.dtype
    normed, mean, rstd = torch.native_layer_norm(x.to(dtype), weight.shape, weight.to(dtype), bias.to(dtype), eps)
    return normed.to(x.dtype), mean, rstd


def _eager_backward(ctx: Any, grad: Tensor) -> Tensor:
    (x, mean, rstd), weight, bias = ctx.saved_tensors, ctx.weight, ctx.bias
    if bias is None:
        return eager_rms_backward(grad, x, weight, rstd)
    totals = gradient_if_trained(weight), gradient_if_trained(bias)
    dtype, wanted = torch.float32 if ctx.widens else x.dtype, [True, *(total is not None for total in totals)]
    grad_x, *sums = torch.ops.aten.native_layer_norm_backward(
        grad.to(dtype), x.to(dtype), weight.shape, mean, rstd, weight.to(dtype), bias.to(dtype), wanted
    )
    for total, own in zip(totals, sums):
        if total is not None:
            total.add_(own)
    return grad_x.to(x.dtype)


def _tiling(x: Tensor) -> dict[str, int]:
    rows, width = x.shape
    columns = min(next_power_of_two(width), _WIDEST_BLOCK_BYTES // x.element_size())
    tile = {"ROWS": max(_LEAST_TILE_ELEMENTS // columns, 1), "COLUMNS": columns, "WHOLE": width <= columns}
    return {"rows": rows, "width": width, "num_warps": 16 if columns > 4096 else 8, **tile}


def _fused_forward(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor | None, Tensor]:
    tiling, normed, rstd = _tiling(x), torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
    mean = None if bias is None else torch.empty_like(rstd)
    again = [] if tiling["WHOLE"] else [x] if bias is None else [x, x]
    tensors = {"x": x, "weight": weight, "bias": bias, "normed": normed, "means": mean, "rstds": rstd}
    launch("norm.forward", blocks(len(x), tiling["ROWS"]), again, **tensors, eps=float(eps), **tiling)
    return normed, mean, rstd


def _fused_backward(ctx: Any, grad: Tensor, residual: Tensor | None) -> Tensor:
    (x, mean, rstd), weight, bias = ctx.saved_tensors, ctx.weight, ctx.bias
    x = x.contiguous()
    tiling, grad_x, totals = _tiling(x), torch.empty_like(x), (gradient_if_trained(weight), gradient_if_trained(bias))
    down = min(blocks(len(x), tiling["ROWS"]), _MOST_BACKWARD_PROGRAMS)
    across = blocks(tiling["width"], tiling["COLUMNS"])
    weight_sums, bias_sums = (partial_sums(total, down) for total in totals)
    tensors = {"grad": grad, "residual": residual, "x": x, "weight": weight, "means": mean, "rstds": rstd}
    results = {"grad_x": grad_x, "weight_sums": weight_sums, "bias_sums": bias_sums}
    again = [] if tiling["WHOLE"] else [grad, x] * across
    launch("norm.backward", down * across, again, **tensors, **results, **tiling)
    add_partial_sums_(totals[0], weight_sums)
    add_partial_sums_(totals[1], bias_sums)
    return grad_x
