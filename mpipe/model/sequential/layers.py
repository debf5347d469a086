"""A user's own layers: describing them, and making copies of them one at a time."""

import copy
import random
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpipe.errors import UserError
from mpipe.model import TensorSpec
from mpipe.model.sequential.description import MOST_LAYERS, Layer, ParameterSpec, SequentialModel
from mpipe.utils.seeds import derive_seed

Loss = Callable[[Any, Any], Tensor]
LayerList = nn.Sequential | Sequence[nn.Module | Callable[[], nn.Module]]


def seed_all(seed: int) -> None:
    """Seeds the generators that a layer or a data set might draw from on the host."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


class Layers:
    """The user's modules are only ever copied. A factory is called again whenever its layer is needed."""

    def __init__(self, layers: LayerList, seed: int) -> None:
        if isinstance(layers, nn.Module) and type(layers).forward not in (nn.Sequential.forward, nn.ModuleList.forward):
            raise UserError(
                f"{type(layers).__name__} has a forward of its own, so mpipe cannot tell where to cut it. "
                "Give an nn.Sequential, or a list of the layers that follow one another."
            )
        self._sources, self._seed = list(layers), seed
        if not 0 < len(self._sources) <= MOST_LAYERS:
            raise UserError(f"There must be 1 to {MOST_LAYERS} layers. Group some in an nn.Sequential of their own.")
        self._known: dict[int, tuple[weakref.ref[Tensor], ParameterSpec]] = {}
        self.module_classes: list[str] = []
        """For each layer, the classes of the modules in it."""
        self.model = SequentialModel(tuple(map(self._describe, range(len(self._sources)))))
        if not any(held.trained for layer in self.model.layers for held in layer.tensors):
            raise UserError("No layer has a parameter that requires a gradient.")

    def make(self, index: int) -> nn.Module:
        source = self._sources[index]
        if isinstance(source, nn.Module):
            return source
        seed_all(derive_seed(self._seed, "layer", index))
        made = source() if callable(source) else source
        if not isinstance(made, nn.Module):
            raise UserError(f"layer.{index} is a {type(made).__name__}. Give a module, or a function that makes one.")
        return made

    def around(self, index: int, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Returns a copy of a layer that has these tensors, by their global names, in place of its own."""
        module, layer = self.make(index), self.model.layers[index]
        memo = {id(own): tensors[held.name] for (_, own), held in zip(_tensors(module), layer.tensors, strict=True)}
        for _, own in _tensors(module):
            if not memo[id(own)]._backward_hooks:
                for hook in (own._backward_hooks or {}).values():
                    memo[id(own)].register_hook(hook)
        # `weight_norm` leaves a computed weight on its module, which it makes again in each pass.
        attributes = (value for each in module.modules() for value in vars(each).values())
        memo |= {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
        try:
            return copy.deepcopy(module, memo)
        except (TypeError, RuntimeError) as error:
            raise UserError(f"layer.{index} ({layer.kind}) cannot be copied: {str(error).split('. ')[0]}.") from None

    def _describe(self, index: int) -> Layer:
        module, tensors = self.make(index), []
        for name, tensor in _tensors(module):
            is_parameter = isinstance(tensor, nn.Parameter)
            if problem := _problem_with(tensor, is_parameter):
                raise UserError(f"The {name} of layer.{index} ({type(module).__name__}) {problem}")
            # The same object is the same tensor. One that was freed may have left its id to another.
            if id(tensor) not in self._known or self._known[id(tensor)][0]() is not tensor:
                buffer_type = None if is_parameter else str(tensor.dtype).removeprefix("torch.")
                about = (tuple(tensor.shape), is_parameter and tensor.requires_grad, buffer_type, tensor.element_size())
                self._known[id(tensor)] = (weakref.ref(tensor), ParameterSpec(f"layer.{index}.{name}", *about))
            tensors.append(self._known[id(tensor)][1])
        if sparse := [name for name, each in module.named_modules() if getattr(each, "sparse", False) is True]:
            raise UserError(f"layer.{index}{f'.{sparse[0]}'.rstrip('.')} has sparse gradients. Set sparse=False.")
        self.module_classes.append(" ".join(type(each).__name__ for each in module.modules()))
        tracks = any(getattr(each, "track_running_stats", False) and each.training for each in module.modules())
        return Layer(type(module).__name__, tuple(tensors), keeps_state=tracks)


class InitialLayerWeights:
    """A weight source that keeps only the layer which was read last."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._latest = layers, dict[str, Tensor]()

    def read(self, spec: TensorSpec, rows: range) -> Tensor:
        if spec.name not in self._latest:
            self._latest, index = {}, int(spec.name.split(".")[1])
            pairs = zip(self._layers.model.layers[index].tensors, _tensors(self._layers.make(index)))
            self._latest = {held.name: tensor.detach() for held, (_, tensor) in pairs}
        return self._latest[spec.name].cpu().reshape(spec.shape)[rows.start : rows.stop]


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    named = chain(module.named_parameters(), module.named_buffers())
    return ((name, tensor) for name, tensor in named if nn.parameter.is_lazy(tensor) or tensor.numel())


def _problem_with(tensor: Tensor, is_parameter: bool) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "has no shape yet. Run the layer once first."
    if tensor.is_meta:
        return "is on the meta device, so it has no values. Give a function that makes the layer instead."
    if is_parameter and tensor.dtype != torch.float32:
        return f"is {tensor.dtype}. Call .float() on it: precision= chooses the type to compute in."
    return None
