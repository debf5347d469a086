"""The trial of the `adam` kernel: one update with moments of each width, with the kernel or without it."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe.config.settings import Optimizer
from mpipe.hardware.kernels import Kernels
from mpipe.model import TensorSpec
from mpipe.model.storage import Format, Formats
from mpipe.ops.moments import BLOCK, MomentCoder, dynamic_map
from mpipe.optim.adam import moments_of
from mpipe.optim.rule import rule_for
from mpipe.optim.slot import Slot, Step

_BETAS, _STEP = (0.5, 0.75), Step(3, 0.5, 0.25, seed=0)
# The eager form finds a code through fp16, which moves a value by up to a quarter of this.
_NEAR_TIE = 2e-3


class _Inputs(NamedTuple):
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    is_decided: dict[str, Tensor]
    """For each tensor of codes, those whose new moment is not about halfway between two values."""


def adam_case(
    random: Callable[..., Tensor], dtype: torch.dtype, rows: int, width: int
) -> Callable[[Kernels], list[Tensor]]:
    """Takes a matrix and two vectors, as a unit has, and a matrix with 8-bit moments, in each format of weights.

    Near a tie, either of two codes is right, so those are left out. All other codes must be equal.
    """
    shapes = [(rows // 3, width), (width,), (width,)]
    by_bits = {
        32: [_in_32_bits(random(*shape), random(*shape)) for shape in shapes],
        8: [_in_8_bits(*(random(rows // 12 + 3, width + BLOCK) for _ in range(3)))],
    }
    types = dict.fromkeys([(torch.float32, torch.float32), (dtype, torch.float32), (dtype, dtype)])

    def run(kernels: Kernels) -> list[Tensor]:
        results = []
        for (bits, inputs), (weight_type, master_type) in product(by_bits.items(), types):
            slots = [_slot(each, bits, weight_type, master_type) for each in inputs]
            rule_for(_options(bits)).update(slots, _STEP, inputs[0].weight.numel(), kernels.fused)
            for slot, each in zip(slots, inputs):
                results += [slot.weight, slot.master]
                for name, state in slot.state.items():
                    results.append(state.float().mul_(each.is_decided[name]) if name in each.is_decided else state)
        return results

    return run


def _options(bits: int) -> Optimizer:
    given = {"_name": "adamw", "weight_decay": 0.1, "adam_betas": _BETAS, "optimizer_bits": bits}
    return Optimizer.model_validate(given)


def _slot(inputs: _Inputs, bits: int, weight_type: torch.dtype, master_type: torch.dtype) -> Slot:
    spec, formats = TensorSpec("", "", inputs.weight.shape), Formats(*map(Format, (weight_type, *[master_type] * 2)))
    weight, grad = inputs.weight.to(weight_type, copy=True), inputs.grad.to(master_type, copy=True)
    slot = rule_for(_options(bits)).slot(spec, weight, grad, formats.storage(spec))
    slot.master.copy_(weight)
    for name, values in inputs.state.items():
        slot.state[name].copy_(values)
    return slot


def _in_32_bits(weight: Tensor, grad: Tensor) -> _Inputs:
    return _Inputs(weight, grad, {"exp_avg": weight, "exp_avg_sq": weight.float().square_().add_(0.01)}, {})


def _in_8_bits(weight: Tensor, grad: Tensor, mean: Tensor) -> _Inputs:
    """The columns differ in size, so that every decade of both maps is used."""
    sizes = torch.logspace(0, -7, 8, device=weight.device).repeat(weight.shape[1])[: weight.shape[1]]
    grad, coder = (grad * sizes).to(grad.dtype), MomentCoder(weight.numel(), weight.device)
    slot = _slot(_Inputs(weight, grad, {}, {}), 8, torch.float32, torch.float32)
    before = (mean * sizes, (mean.float().square_() + 0.01) * sizes.square())
    gradient, is_decided = grad.float() * _STEP.gradient_factor, {}
    for name, moment, values, beta in zip(("exp_avg", "exp_avg_sq"), moments_of(slot), before, _BETAS):
        coder.encode_(values, moment)
        coder.decode(moment, values)
        values.lerp_(gradient if moment.is_signed else gradient.square(), 1 - beta)
        is_decided[name] = _is_decided(values, moment.is_signed)
    return _Inputs(weight, grad, dict(slot.state), is_decided)


def _is_decided(values: Tensor, is_signed: bool) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % BLOCK)).view(len(values), -1, BLOCK)
    ratios = (padded / padded.abs().amax(2, keepdim=True)).flatten(1)[:, : values.shape[1]]
    edges = dynamic_map(is_signed).unfold(0, 2, 1).mean(1).to(values.device)
    lower, upper = (torch.bucketize(ratios * (1 + shift), edges, out_int32=True) for shift in (-_NEAR_TIE, _NEAR_TIE))
    return lower == upper
