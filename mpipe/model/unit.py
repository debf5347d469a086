"""The contract between the runtime and a unit: what it is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from mpipe.hardware.device import Device
from mpipe.model.kv_cache import KeyValueCache
from mpipe.model.spec import TensorSpec, UnitSpec
from mpipe.ops.gradients import DeferredGradients

Value = Tensor | tuple["Value", ...]
"""What a unit takes and returns."""


def tensors_of(value: Value) -> tuple[Tensor, ...]:
    return (value,) if isinstance(value, Tensor) else tuple(each for part in value for each in tensors_of(part))


def mapped(change: Callable[[Tensor], Tensor], value: Value) -> Value:
    return change(value) if isinstance(value, Tensor) else tuple(mapped(change, part) for part in value)


@dataclass(frozen=True)
class MicroBatch:
    """What any unit may read about the samples that it runs. Every rank makes the same one, so none is sent."""

    inputs: Callable[[], Value]
    """Reads the first unit's input into host memory."""
    target_count: int
    """The terms in its summed loss."""
    seed: int
    """Every random number is derived from this, so recomputing and resuming draw the same ones."""
    shape: tuple[int, ...] = ()
    """Samples and tokens per sample, for a static model."""
    targets: Callable[[], Tensor] | None = None
    """Reads the targets, of which negative ones are masked out. None if they travel with the inputs."""
    loss_scale: float = 1.0
    decodes: bool = False
    """The last unit returns the next token's logits in place of a loss."""
    cache: KeyValueCache | None = None
    lengths: tuple[int, ...] = ()
    """The tokens in each sequence, without padding. Each has a row of its own, unless they are packed."""
    is_packed: bool = False
    """The sequences lie end to end in one row. None may see another, and each starts at position 0."""


@dataclass(frozen=True)
class Objective:
    """A summed loss and its count. Sums weigh micro-batches and replicas rightly, whatever their sizes."""

    summed_loss: float = 0.0
    count: int = 0

    def __add__(self, other: "Objective") -> "Objective":
        return Objective(self.summed_loss + other.summed_loss, self.count + other.count)

    @property
    def weight(self) -> float:
        """One term's weight in the mean. With no terms, the loss and the gradients are zero."""
        return 1 / max(self.count, 1)

    @property
    def mean(self) -> float:
        return self.summed_loss * self.weight


class Unit(ABC):
    """One rank's share of a unit. It allocates no weights: the runtime places each tensor and binds it."""

    spec: UnitSpec
    part: range = range(1)
    """This rank's indices along the spec's axis."""
    deferred = DeferredGradients()
    """A unit that can defer has its own, and hands its weight gradients to it."""

    @property
    def name(self) -> str:
        return self.spec.name

    def shape_of(self, tensor: TensorSpec) -> tuple[int, ...]:
        return (len(tensor.rows(self.part)), *tensor.shape[1:])

    @abstractmethod
    def bind(self, spec: TensorSpec, tensor: Tensor) -> None: ...

    @abstractmethod
    def parameters(self) -> Iterator[Tensor]: ...

    @abstractmethod
    def run(self, value: Value, micro_batch: MicroBatch, device: Device, training: bool) -> Value:
        """Runs the forward pass. It gets gradients for the tensors of `value` that require them once it returns."""
