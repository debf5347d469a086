"""fairseq's SGD and NAG."""

from collections.abc import Sequence

import torch

from mpipe.optim.rule import ElementwiseRule
from mpipe.optim.slot import Slot, Step


class Sgd(ElementwiseRule):
    usual_momentum = 0.0

    @property
    def momentum(self) -> float:
        return self.usual_momentum if self.options.momentum is None else self.options.momentum

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def apply_in_fp32(self, slots: Sequence[Slot], step: Step) -> None:
        self._step(slots, step, self.options.weight_decay, nesterov=False)

    def _step(self, slots: Sequence[Slot], step: Step, weight_decay: float, nesterov: bool) -> None:
        torch._fused_sgd_(
            [slot.master for slot in slots],
            [slot.grad for slot in slots],
            [buffer for slot in slots for buffer in slot.state.values()],
            weight_decay=weight_decay,
            momentum=self.momentum,
            lr=step.lr,
            dampening=0.0,
            nesterov=nesterov,
            maximize=False,
            is_first_step=False,
            grad_scale=slots[0].master.new_full((), 1 / step.gradient_factor),
        )


class Nag(Sgd):
    """fairseq keeps its buffer times minus the last rate. Without that factor the rule is Nesterov's."""

    usual_momentum = 0.99

    def apply_in_fp32(self, slots: Sequence[Slot], step: Step) -> None:
        if decay := self.options.weight_decay:
            torch._foreach_mul_([slot.master for slot in slots], 1 - step.lr * decay)
        self._step(slots, step, 0.0, nesterov=self.momentum > 0)
        if self.momentum and not step.lr:  # That factor was zero.
            torch._foreach_zero_([slot.state["momentum"] for slot in slots])
