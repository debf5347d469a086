"""Applies an update rule to slots that lie on one device, whatever their types."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from mpipe.config.settings import Optimizer
from mpipe.hardware.kernels import Kernel
from mpipe.optim.adafactor import Adafactor
from mpipe.optim.elementwise import ElementwiseRule
from mpipe.optim.footprint import has_fused_step
from mpipe.optim.rounding import draw_noise, round_stochastically_
from mpipe.optim.slot import Slot, Step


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


def update(slots: Sequence[Slot], options: Optimizer, step: Step, chunk: int, fused: Collection[Kernel] = ()) -> None:
    """`chunk` is the number of elements that are widened to fp32 at a time."""
    if not slots:
        return
    if (counts := step.counts) is not None:
        for count in {counts.get(slot.spec.name) for slot in slots}:
            if count:
                alike = [slot for slot in slots if counts.get(slot.spec.name) == count]
                update(alike, options, step._replace(update=count, counts=None), chunk, fused)
        return
    if has_fused_step(options, fused):
        ElementwiseRule(options, step).apply_fused_adam(slots)
        return
    device = slots[0].weight.device

    @cache
    def noise(dtype: torch.dtype) -> Tensor:
        # Drawing costs more than the update itself, so all chunks share one draw. Each weight still gets
        # fresh noise at every update, which is all that unbiased rounding needs.
        return draw_noise(chunk, dtype, torch.Generator(device).manual_seed(step.seed))

    def store(wide: Tensor, weight: Tensor) -> None:
        wide = wide.contiguous()
        for part in wide.view(-1).split(chunk):
            round_stochastically_(part, weight.dtype, noise(weight.dtype)[: len(part)])
        weight.copy_(wide)

    if options.name == "adafactor":
        adafactor = Adafactor(options, step, chunk, store)
        for slot in slots:
            adafactor.apply(slot)
    elif slots[0].master.dtype == torch.float32:
        ElementwiseRule(options, step).apply(slots)
    else:
        rule, (masters, grads) = ElementwiseRule(options, step), torch.empty(2, chunk, device=device)
        for part in (part for slot in slots for part in slot.split(chunk)):
            size = len(part.weight)
            widened = replace(part, master=masters[:size].copy_(part.weight), grad=grads[:size].copy_(part.grad))
            rule.apply([widened])
            store(widened.master, part.weight)
    if slots[0].has_master:
        torch._foreach_copy_([slot.weight for slot in slots], [slot.master for slot in slots])
