"""Measures a user's layers one after another, each on what the one before made of a few real batches."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from mpipe.errors import UserError
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.device import Device
from mpipe.hardware.meter import on_host
from mpipe.hardware.specs import DeviceSpec
from mpipe.measure.bench import Reading, measure_passes
from mpipe.model import MicroBatch, Value, mapped, tensors_of
from mpipe.model.sequential.description import Layer, SequentialModel
from mpipe.model.sequential.layers import InitialLayerWeights, Layers, Loss
from mpipe.model.sequential.unit import LayerUnit
from mpipe.model.storage import Formats
from mpipe.planner.cost.profile import UnitCost
from mpipe.runtime.state.parameters import Parameters

# A layer is run again, with other random numbers, while some parameter has had no gradient.
_LEAST_TRIES, _MOST_TRIES = 4, 24
_MOST_VARIANTS = 6


class Surveyed(NamedTuple):
    layer: Layer
    """With what running it has shown."""
    cost: UnitCost | None
    """None if it does not fit the device."""


def survey(
    layers: Layers, loss: Loss | None, examples: Sequence[Value], device: Device, dtype: torch.dtype
) -> list[Surveyed]:
    """Takes each example as a pair of inputs and targets."""
    results: list[Surveyed] = []
    for name in layers.model.units:
        try:
            try:
                result, examples = _survey_layer(_Watched(name, layers.model, layers, loss, dtype), examples, device)
            except torch.OutOfMemoryError:
                result = None
            if result is None:  # The later layers still need its output.
                gc.collect()
                with on_host():
                    unit, host = _Watched(name, layers.model, layers, loss, dtype), CpuDevice(DeviceSpec("cpu", "cpu"))
                    found, examples = _survey_layer(unit, examples, host)
                result = Surveyed(found.layer, None)
        except UserError:
            raise
        except Exception as error:
            or_loss = " or the loss" if loss and len(results) + 1 == len(layers.model.units) else ""
            error.add_note(f"mpipe: this was raised by {layers.model.describe(name)}{or_loss}.")
            raise
        results.append(result)
    return results


def merged(surveys: Sequence[Sequence[Surveyed]]) -> SequentialModel:
    """Returns the model with what any device has seen of it."""
    fields = ("input_bytes", "output_bytes", "keeps_state", "changes_input", "passes_input")
    layers = (
        replace(alike[0].layer, **{field: max(getattr(each.layer, field) for each in alike) for field in fields})
        for alike in zip(*surveys)
    )
    return SequentialModel(tuple(layers))


class _Watched(LayerUnit):
    """It notes in `layer` what its module does to its input, and refuses one that would never learn."""

    is_first_run = is_watching = True

    def apply(self, value: Value, targets: Value, training: bool, device: torch.device) -> Value:
        if self.is_first_run:  # It gets a copy, to see whether it writes to it.
            value = mapped(torch.clone, value)
        versions = [tensor._version for tensor in tensors_of(value)]
        output = super().apply(value, targets, training, device)
        if self.is_first_run:
            self.layer = replace(self.layer, changes_input=versions != [each._version for each in tensors_of(value)])
        elif self.is_watching:
            nodes = [get_gradient_edge(each).node for each in tensors_of(output) if each.requires_grad]
            if not _leaves(nodes) <= set(map(id, (*tensors_of(value), *self.parameters()))):
                raise UserError(
                    f"{self.description}{' or the loss' if self.loss else ''} uses a weight that is not a parameter of "
                    "the layer, or reaches one through a closure, so it would never learn. "
                    "Use the layer's own attributes."
                )
        if not set(map(_storage, tensors_of(value))).isdisjoint(map(_storage, tensors_of(output))):
            self.layer = replace(self.layer, passes_input=True)
        self.is_first_run = False
        return output


def _survey_layer(unit: _Watched, examples: Sequence[Value], device: Device) -> tuple[Surveyed, list[Value]]:
    """Returns what it has found, and examples for the next layer."""
    initial, kept, readings = InitialLayerWeights(unit.layers), dict[object, Value](), list[Reading]()
    with device.metering():
        parameters = Parameters([unit], device, Formats())
    parameters.fill(initial)
    untouched = set(map(id, unit.parameters()))
    for parameter in unit.parameters():
        parameter.register_post_accumulate_grad_hook(_remover(untouched))

    def keep(index: int, output: Value) -> None:
        with on_host():
            kept[index, tuple(each.shape for each in tensors_of(output))] = _copied(output, torch.device("cpu"))

    def run(index: int, seed: int, keeps: bool = True) -> Reading:
        make_input = partial(_copied, examples[index], device.torch_device)
        on_output = partial(keep, index) if keeps else id
        return measure_passes(unit, device, MicroBatch(make_input, 1, seed), make_input, on_output=on_output)

    # Every branch must be seen on the largest batch, so only the runs on that one count as having touched a parameter.
    examples = sorted(examples, key=_bytes, reverse=True)
    run(0, 0, keeps=False)
    untouched.update(map(id, unit.parameters()))
    with device.metering():
        while len(readings) < _LEAST_TRIES or (untouched and len(readings) < _MOST_TRIES):
            readings.append(run(0, len(readings)))
        readings += [run(index, index) for index in range(1, len(examples))]
    unit.is_watching = False
    first_times = [readings[0], *readings[len(readings) + 1 - len(examples) :]]
    pairs = [(run(i, i, keeps=False).seconds(device), each.seconds(device)) for i, each in enumerate(first_times)]
    forward, backward = (max(mean(min(one[part], other[part]) for one, other in pairs), 1e-9) for part in (0, 1))
    cost = UnitCost(forward, backward, *map(max, zip(*(reading.sizes for reading in readings))))
    with on_host():
        now = ((spec, parameters.by_name[spec.name].cpu().view(spec.shape)) for spec in unit.spec.tensors)
        has_changed = any(not torch.equal(values, initial.read(spec, range(len(values)))) for spec, values in now)
    outputs = sorted(kept.values(), key=_bytes, reverse=True)
    layer = replace(
        unit.layer,
        input_bytes=max(map(_bytes, examples)),
        output_bytes=_bytes(outputs[0]),
        keeps_state=unit.layer.keeps_state or has_changed,
    )
    return Surveyed(layer, cost), outputs[:: math.ceil(len(outputs) / _MOST_VARIANTS)]


def _remover(untouched: set[int]) -> Callable[[Tensor], None]:
    """Returns a hook that refers to no unit, or the parameter would keep that alive, and its memory with it."""
    return lambda parameter: untouched.discard(id(parameter))


def _leaves(nodes: list[Node]) -> set[int]:
    """Returns the ids of the tensors whose gradients a graph would add to."""
    seen = set(nodes)
    while nodes:
        fresh = {node for node, _ in nodes.pop().next_functions if node is not None} - seen
        seen |= fresh
        nodes += fresh
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copied(value: Value, device: torch.device) -> Value:
    return mapped(lambda tensor: tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad), value)


def _bytes(value: Value) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(value))
