"""fairseq's Adam and torch's AdamW."""

import math
from collections.abc import Sequence

from mpipe.ops.adam import AdamStep, eager_adam_, fused_adam_
from mpipe.optim.rule import ElementwiseRule
from mpipe.optim.slot import Slot, Step
from mpipe.utils.seeds import derive_seed


class Adam(ElementwiseRule):
    kernel = "adam"
    state_names = ("exp_avg", "exp_avg_sq")

    def apply_in_fp32(self, slots: Sequence[Slot], step: Step) -> None:
        for decay in {self._decay(slot) for slot in slots}:
            alike = [slot for slot in slots if self._decay(slot) == decay]
            first, second = ([slot.state[name] for slot in alike] for name in self.state_names)
            masters, grads = [slot.master for slot in alike], [slot.grad for slot in alike]
            eager_adam_(masters, grads, first, second, self._adam_step(step, decay))

    def apply_fused(self, slots: Sequence[Slot], step: Step) -> None:
        for index, slot in enumerate(slots):
            tensors = (slot.master, slot.weight if slot.has_master else None, slot.grad)
            moments, seed = (slot.state["exp_avg"], slot.state["exp_avg_sq"]), derive_seed(step.seed, index)
            fused_adam_(*tensors, *moments, self._adam_step(step, self._decay(slot)), seed)

    def _decay(self, slot: Slot) -> float:
        return self.options.weight_decay

    def _eps(self, update: int) -> float:
        """Returns torch's epsilon, which comes after the bias correction, for fairseq's, which comes before it."""
        return self.options.adam_eps / math.sqrt(1 - self.options.adam_betas[1] ** update)

    def _adam_step(self, step: Step, decay: float) -> AdamStep:
        betas = self.options.adam_betas
        return AdamStep(step.update, step.lr, betas, self._eps(step.update), decay, step.gradient_factor)


class AdamW(Adam):
    def _decay(self, slot: Slot) -> float:
        return 0.0 if len(slot.spec.shape) == 1 or slot.spec.stacks_vectors else self.options.weight_decay

    def _eps(self, update: int) -> float:
        return self.options.adam_eps
