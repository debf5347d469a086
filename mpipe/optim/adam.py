"""fairseq's Adam and torch's AdamW."""

import math
from collections.abc import Sequence

import torch

from mpipe.model import TensorSpec
from mpipe.model.storage import FP32, Format
from mpipe.ops.adam import AdamStep, eager_adam_, fused_8bit_adam_, fused_adam_
from mpipe.ops.moments import BLOCK, Moment, MomentCoder, front, scales_shape
from mpipe.optim.rounding import StochasticRounding
from mpipe.optim.rule import ElementwiseRule
from mpipe.optim.slot import SCALES, Slot, Step
from mpipe.utils.seeds import derive_seed

IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False}
_CODES = Format(torch.uint8)
_LEAST_8BIT_WIDTH = 64


def moments_of(slot: Slot) -> list[Moment]:
    return [Moment(slot.state[name], slot.state[name + SCALES], is_signed) for name, is_signed in IS_SIGNED.items()]


class Adam(ElementwiseRule):
    kernel = "adam"
    state_names = ("exp_avg", "exp_avg_sq")

    def state_shapes(self, spec: TensorSpec, rows: int) -> dict[str, tuple[int, ...]]:
        shapes = super().state_shapes(spec, rows)
        return shapes | {name + SCALES: scales_shape(shape) for name, shape in shapes.items() if self._is_8bit(spec)}

    def state_format(self, spec: TensorSpec, name: str) -> Format:
        return _CODES if self._is_8bit(spec) and name in self.state_names else FP32

    def scratch_bytes(self, spec: TensorSpec, is_narrow: bool, chunk: int, alignment: int = 1) -> int:
        if not self._is_8bit(spec):
            return super().scratch_bytes(spec, is_narrow, chunk, alignment)
        size, moments, widened_and_noise = max(chunk, BLOCK), 2, 3 * is_narrow
        return size * (4 * (moments + widened_and_noise) + MomentCoder.BYTES_PER_ELEMENT)

    def apply(self, slots: Sequence[Slot], step: Step, chunk: int) -> None:
        if in_32_bits := [slot for slot in slots if not slot.has_blocks]:
            super().apply(in_32_bits, step, chunk)
        if in_8_bits := [slot for slot in slots if slot.has_blocks]:
            self._apply_in_8_bits(in_8_bits, step, max(chunk, BLOCK))

    def apply_in_fp32(self, slots: Sequence[Slot], step: Step) -> None:
        for decay in {self._decay(slot) for slot in slots}:
            alike = [slot for slot in slots if self._decay(slot) == decay]
            first, second = ([slot.state[name] for slot in alike] for name in self.state_names)
            masters, grads = [slot.master for slot in alike], [slot.grad for slot in alike]
            eager_adam_(masters, grads, first, second, self._adam_step(step, decay))

    def apply_fused(self, slots: Sequence[Slot], step: Step) -> None:
        for index, slot in enumerate(slots):
            tensors = (slot.master, slot.weight if slot.has_master else None, slot.grad)
            own, seed = self._adam_step(step, self._decay(slot)), derive_seed(step.seed, index)
            if slot.has_blocks:
                mean, square = moments_of(slot)
                fused_8bit_adam_(*tensors, mean, square, own, seed)
            else:
                fused_adam_(*tensors, slot.state["exp_avg"], slot.state["exp_avg_sq"], own, seed)

    def _apply_in_8_bits(self, slots: Sequence[Slot], step: Step, chunk: int) -> None:
        device, is_narrow = slots[0].weight.device, slots[0].master.dtype != torch.float32
        coder, rounding = MomentCoder(chunk, device), StochasticRounding(step.seed, chunk)
        buffers = torch.empty(4 if is_narrow else 2, chunk, device=device).unbind()
        for part in (part for slot in slots for part in slot.split(chunk)):
            mean, square, *widened = (front(buffer, part.weight) for buffer in buffers)
            master, grad = part.master, part.grad
            if is_narrow:
                master, grad = widened[0].copy_(master), widened[1].copy_(grad)
            moments = list(zip(moments_of(part), (mean, square)))
            for moment, values in moments:
                coder.decode(moment, values)
            eager_adam_([master], [grad], [mean], [square], self._adam_step(step, self._decay(part)))
            for moment, values in moments:
                coder.encode_(values, moment)
            if is_narrow:
                rounding.store(master, part.weight)

    def _is_8bit(self, spec: TensorSpec) -> bool:
        """Vectors keep 32 bits, since a split may cut them anywhere. So do narrow matrices, whose blocks are short."""
        return self.options.optimizer_bits == 8 and len(spec.shape) > 1 and spec.shape[-1] >= _LEAST_8BIT_WIDTH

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
