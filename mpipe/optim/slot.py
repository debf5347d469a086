"""What an update rule works on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from mpipe.model import TensorSpec
from mpipe.ops.moments import split_blocks

SCALES = "_absmax"
"""This ends the name of the scales of a tensor of 8-bit state."""


class Step(NamedTuple):
    update: int
    """Counted from 1."""
    lr: float
    gradient_factor: float
    """Turns the stored gradients into those to apply."""
    seed: int
    counts: Mapping[str, int] | None = None
    """If given, only these parameters step, each with its own number in place of `update`."""


@dataclass(frozen=True)
class Slot:
    """Rows of one parameter that this rank updates, with their state."""

    spec: TensorSpec
    weight: Tensor
    grad: Tensor
    master: Tensor
    """The most exact copy: `weight` itself, unless that is 16-bit and has an fp32 copy."""
    state: Mapping[str, Tensor]

    @property
    def has_master(self) -> bool:
        return self.master.dtype != self.weight.dtype

    @property
    def has_blocks(self) -> bool:
        """Whether its state has a scale for each block of the last dimension."""
        return any(name.endswith(SCALES) for name in self.state)

    def split(self, elements: int) -> Iterator["Slot"]:
        """Yields contiguous views for rules that treat every element alone: flat ones, or matrices of whole blocks."""
        tensors = (self.weight, self.grad, self.master, *self.state.values())
        if self.has_blocks:
            parts = (split_blocks(tensor, self.weight.shape[-1], elements) for tensor in tensors)
        else:
            parts = (tensor.view(-1).split(elements) for tensor in tensors)
        for weight, grad, master, *state in zip(*parts):
            yield Slot(self.spec, weight, grad, master, dict(zip(self.state, state)))
