"""Implements Adam with decoupled weight decay. The gradient is unscaled and clipped, by one factor, as it is read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.ops import moments
from mpipe.ops.launch import blocks, launch
from mpipe.ops.moments import Moment

_BLOCK = 2048
Tensors = Sequence[Tensor]


class AdamStep(NamedTuple):
    number: int
    """Steps are counted from 1."""
    lr: float
    betas: tuple[float, float]
    eps: float
    """It is added after the bias correction, as in torch."""
    weight_decay: float
    gradient_factor: float


def eager_adam_(masters: Tensors, grads: Tensors, means: Tensors, squares: Tensors, step: AdamStep) -> None:
    """Steps in fp32 only, so the caller widens 16-bit weights before and rounds them afterwards."""
    count, divisor = (masters[0].new_full((), value) for value in (step.number, 1 / step.gradient_factor))
    torch._fused_adamw_(
        list(masters),
        list(grads),
        list(means),
        list(squares),
        [],
        [count] * len(masters),
        lr=step.lr,
        beta1=step.betas[0],
        beta2=step.betas[1],
        weight_decay=step.weight_decay,
        eps=step.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )


def fused_adam_(
    master: Tensor, copy: Tensor | None, grad: Tensor, mean: Tensor, square: Tensor, step: AdamStep, seed: int
) -> None:
    """Steps, and rounds a 16-bit `master` stochastically, with noise from `seed`. `copy` gets the nearest values."""
    launch(
        "adam.step",
        blocks(master.numel(), _BLOCK),
        [master, mean, square],
        master=master,
        copy=copy,
        grad=grad,
        mean=mean,
        square=square,
        count=master.numel(),
        **_scalars(step, seed),
        BLOCK=_BLOCK,
        num_warps=8,
    )


def fused_8bit_adam_(
    master: Tensor, copy: Tensor | None, grad: Tensor, mean: Moment, square: Moment, step: AdamStep, seed: int
) -> None:
    """Does the same with 8-bit moments. The step uses them as they are before they are rounded again."""
    count, together = mean.scales.numel(), _BLOCK // moments.BLOCK
    launch(
        "adam.step_8bit",
        blocks(count, together),
        [master, mean.codes, mean.scales, square.codes, square.scales],
        master=master,
        copy=copy,
        grad=grad,
        mean=mean.codes,
        mean_scales=mean.scales,
        square=square.codes,
        square_scales=square.scales,
        count=count,
        width=master.shape[-1],
        **_scalars(step, seed),
        LEAST_SCALE=moments.LEAST_SCALE,
        BLOCKS=together,
        BLOCK=moments.BLOCK,
        num_warps=8,
    )


def _scalars(step: AdamStep, seed: int) -> dict[str, float]:
    beta1, beta2 = step.betas
    return {
        "seed": seed % 2**63,
        "gradient_factor": float(step.gradient_factor),
        # In fp32, 1 - 0.999 would be off by 1 part in 80,000.
        "mean_weight": 1.0 - beta1,
        "square_weight": 1.0 - beta2,
        "step_size": step.lr / (1 - beta1**step.number),
        "square_correction": 1 / math.sqrt(1 - beta2**step.number),
        "eps": float(step.eps),
        "shrinkage": 1.0 - step.lr * step.weight_decay,
    }
