"""Implements Adam with decoupled weight decay. The gradient is unscaled and clipped, by one factor, as it is read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.ops.launch import blocks, launch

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
    beta1, beta2 = step.betas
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
        seed=seed % 2**63,
        gradient_factor=float(step.gradient_factor),
        # In fp32, 1 - 0.999 would be off by 1 part in 80,000.
        mean_weight=1.0 - beta1,
        square_weight=1.0 - beta2,
        step_size=step.lr / (1 - beta1**step.number),
        square_correction=1 / math.sqrt(1 - beta2**step.number),
        eps=float(step.eps),
        shrinkage=1.0 - step.lr * step.weight_decay,
        BLOCK=_BLOCK,
        num_warps=8,
    )
