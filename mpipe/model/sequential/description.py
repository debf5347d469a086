"""A user's own layers as plain data, which is to them what `Architecture` is to the decoder."""

from dataclasses import dataclass, field
from functools import cached_property

MOST_LAYERS = 256


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter or buffer."""

    name: str
    """After the first layer that holds it, as in `layer.3.conv.weight`."""
    shape: tuple[int, ...]
    trained: bool
    buffer_type: str | None = None
    """torch's name for it. Parameters are fp32."""
    item_bytes: int = 4


@dataclass(frozen=True)
class Layer:
    kind: str
    """The name of its class."""
    tensors: tuple[ParameterSpec, ...]
    input_bytes: int = field(default=0, compare=False)
    """These two count the targets, which travel with a batch."""
    output_bytes: int = field(default=0, compare=False)
    keeps_state: bool = field(default=False, compare=False)
    """It changes its buffers or weights, so it must see every batch once and in order."""
    changes_input: bool = field(default=False, compare=False)
    passes_input: bool = field(default=False, compare=False)
    """Some output is a view of an input."""


@dataclass(frozen=True)
class SequentialModel:
    layers: tuple[Layer, ...]

    def __getitem__(self, unit: str) -> Layer:
        return self.layers[int(unit.partition(".")[2])]

    @property
    def units(self) -> list[str]:
        """The last one also computes the loss."""
        return [f"layer.{index}" for index in range(len(self.layers))]

    def describe(self, unit: str) -> str:
        return f"{unit} ({self[unit].kind})"

    def sharers(self, unit: str) -> list[str]:
        """The other units that hold any of its tensors."""
        return [other for held in self[unit].tensors for other in self.holders[held.name] if other != unit]

    @cached_property
    def holders(self) -> dict[str, list[str]]:
        """By the name of each tensor."""
        found: dict[str, list[str]] = {}
        for unit, layer in zip(self.units, self.layers):
            for held in layer.tensors:
                found.setdefault(held.name, []).append(unit)
        return found

    def check(self) -> None:
        """For one that was read from a file."""
        shapes = (held.shape for layer in self.layers for held in layer.tensors)
        if not 0 < len(self.layers) <= MOST_LAYERS or any(size < 1 for shape in shapes for size in shape):
            raise ValueError(f"the model must have 1 to {MOST_LAYERS} layers, and sizes above 0")
