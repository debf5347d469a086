"""What an update rule works on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from mpipe.model import TensorSpec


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

    def split(self, elements: int) -> Iterator["Slot"]:
        """Yields flat parts, for rules that treat every element alone."""
        tensors = (self.weight, self.grad, self.master, *self.state.values())
        for weight, grad, master, *state in zip(*(tensor.view(-1).split(elements) for tensor in tensors)):
            yield Slot(self.spec, weight, grad, master, dict(zip(self.state, state)))
