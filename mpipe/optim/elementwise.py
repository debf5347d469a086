"""The rules that treat every element alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mpipe.config.settings import Optimizer
from mpipe.ops.adam import AdamStep, eager_adam_, fused_adam_
from mpipe.optim.footprint import momentum
from mpipe.optim.slot import Slot, Step
from mpipe.utils.seeds import derive_seed


class ElementwiseRule:
    def __init__(self, options: Optimizer, step: Step) -> None:
        self._options, self._step = options, step

    def apply(self, slots: Sequence[Slot]) -> None:
        """Changes fp32 master copies, with torch's own kernels."""
        if self._options.name in ("nag", "sgd"):
            self._sgd(slots)
            return
        for decay in {self._decay(slot) for slot in slots}:
            alike = [slot for slot in slots if self._decay(slot) == decay]
            tensors = ([slot.master for slot in alike], [slot.grad for slot in alike])
            eager_adam_(*tensors, _state(alike, "exp_avg"), _state(alike, "exp_avg_sq"), self._adam_step(decay))

    def apply_fused_adam(self, slots: Sequence[Slot]) -> None:
        """Changes weights of any type and their master copies, in one pass and with no temporaries."""
        for index, slot in enumerate(slots):
            tensors = (slot.master, slot.weight if slot.has_master else None, slot.grad)
            moments, seed = (slot.state["exp_avg"], slot.state["exp_avg_sq"]), derive_seed(self._step.seed, index)
            fused_adam_(*tensors, *moments, self._adam_step(self._decay(slot)), seed)

    def _decay(self, slot: Slot) -> float:
        return 0.0 if self._options.name == "adamw" and len(slot.spec.shape) == 1 else self._options.weight_decay

    def _adam_step(self, weight_decay: float) -> AdamStep:
        options, step = self._options, self._step
        # fairseq adds epsilon before the bias correction, and torch after it.
        correction = math.sqrt(1 - options.adam_betas[1] ** step.update) if options.name == "adam" else 1.0
        eps = options.adam_eps / correction
        return AdamStep(step.update, step.lr, options.adam_betas, eps, weight_decay, step.gradient_factor)

    def _sgd(self, slots: Sequence[Slot]) -> None:
        """fairseq's `nag` keeps its buffer times minus the last rate. Without that factor it is Nesterov's."""
        options, lr = self._options, self._step.lr
        masters, buffers, is_nag = [slot.master for slot in slots], _state(slots, "momentum"), options.name == "nag"
        if is_nag and options.weight_decay:
            torch._foreach_mul_(masters, 1 - lr * options.weight_decay)
        torch._fused_sgd_(
            masters,
            [slot.grad for slot in slots],
            buffers,
            weight_decay=0.0 if is_nag else options.weight_decay,
            momentum=momentum(options),
            lr=lr,
            dampening=0.0,
            nesterov=is_nag and bool(buffers),
            maximize=False,
            is_first_step=False,
            grad_scale=masters[0].new_full((), 1 / self._step.gradient_factor),
        )
        if is_nag and buffers and not lr:  # That factor was zero.
            torch._foreach_zero_(buffers)


def _state(slots: Sequence[Slot], name: str) -> list[Tensor]:
    return [slot.state[name] for slot in slots if name in slot.state]
