"""Measures a user's layers one after another, each on what the one before made of a few real batches."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import mean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from mpipe.data.batching.collated import Pair
from mpipe.errors import UserError
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.device import Device
from mpipe.hardware.meter import on_host
from mpipe.hardware.specs import DeviceSpec
from mpipe.model.sequential.description import Layer, SequentialModel
from mpipe.model.sequential.layers import Layers, Loss, Value, mapped, seed_all, tensors_of
from mpipe.model.sequential.unit import LayerUnit
from mpipe.planner.cost.profile import UnitCost

# A layer is run again, with other random numbers, while some parameter has had no gradient.
_MOST_TRIES = 24
_MOST_VARIANTS = 6


class Surveyed(NamedTuple):
    layer: Layer
    """With what running it has shown."""
    cost: UnitCost | None
    """None if it does not fit the device."""


class _Try(NamedTuple):
    cost: UnitCost
    example: Pair
    """The output, on the host, with the batch's targets."""
    input_bytes: int


def survey(
    layers: Layers, loss: Loss | None, examples: Sequence[Pair], device: Device, dtype: torch.dtype
) -> list[Surveyed]:
    results = []
    for name in layers.stack.units:
        own_loss = loss if name == layers.stack.units[-1] else None
        try:
            try:
                result, examples = _Bench(layers, name, own_loss, device, dtype).run(examples)
            except torch.OutOfMemoryError:
                result = None
            if result is None:  # The later layers still need its output.
                gc.collect()
                with on_host():
                    found, examples = _Bench(layers, name, own_loss, CpuDevice(DeviceSpec("cpu", "cpu")), dtype).run(
                        examples
                    )
                result = Surveyed(found.layer, None)
        except UserError:
            raise
        except Exception as error:
            error.add_note(f"mpipe: this was raised by {layers.stack.describe(name)}{' or the loss' * bool(own_loss)}.")
            raise
        results.append(result)
    layers.forget()
    return results


def merged(surveys: Sequence[Sequence[Surveyed]]) -> SequentialModel:
    """What any device has seen."""
    fields = ("input_bytes", "output_bytes", "keeps_state", "changes_input", "passes_input")
    layers = (
        replace(alike[0].layer, **{field: max(getattr(each.layer, field) for each in alike) for field in fields})
        for alike in zip(*surveys)
    )
    return SequentialModel(tuple(layers))


class _Bench:
    def __init__(self, layers: Layers, name: str, loss: Loss | None, device: Device, dtype: torch.dtype) -> None:
        self._unit, self._device = LayerUnit(name, layers.stack, layers, loss, dtype), device
        self._untouched: set[int] = set()
        self._initial: list[tuple[Tensor, Tensor]] = []
        self._changes_input = self._passes_input = False
        with device.metering():
            for spec in self._unit.specs:
                with on_host():
                    values = layers.read(spec, range(spec.shape[0])).reshape(self._unit.shape_of(spec))
                tensor = values.to(device.torch_device, copy=True)
                tensor = tensor if spec.buffer_type else nn.Parameter(tensor, spec.trained)
                self._initial.append((tensor, values))
                if spec.trained:
                    tensor.grad = torch.zeros_like(tensor)
                    self._untouched.add(id(tensor))
                    tensor.register_post_accumulate_grad_hook(_remover(self._untouched))
                self._unit.bind(spec, tensor)

    def run(self, examples: Sequence[Pair]) -> tuple[Surveyed, list[Pair]]:
        unit, sized = self._unit, list[_Try]()
        self._try(examples[0], 0, guarded=True)
        unit.layer = replace(unit.layer, changes_input=self._changes_input)
        # The largest batch comes first, and is also the one on which other branches are sought.
        while len(sized) < len(examples) or (self._untouched and len(sized) < _MOST_TRIES):
            with self._device.metering():
                sized.append(self._try(examples[len(sized) if len(sized) < len(examples) else 0], len(sized)))
        timed = [self._try(example, seed).cost for seed, example in enumerate(examples)]
        seconds = (max(mean(min(a[part], b.cost[part]) for a, b in zip(timed, sized)), 1e-9) for part in (0, 1))
        cost = UnitCost(*seconds, *(max(int(each.cost[part]) for each in sized) for part in (2, 3, 4)))  # type: ignore[arg-type]
        outputs = sorted((each.example for each in sized), key=lambda example: -_bytes(example[0]))
        with on_host():
            has_changed = any(not torch.equal(tensor.cpu(), before) for tensor, before in self._initial)
        facts = {
            "input_bytes": max(each.input_bytes for each in sized),
            "output_bytes": max(sum(map(_bytes, each)) for each in outputs),
            "passes_input": self._passes_input,
        }
        layer = replace(unit.layer, keeps_state=unit.layer.keeps_state or has_changed, **facts)  # type: ignore[arg-type]
        step = math.ceil(len(outputs) / _MOST_VARIANTS)
        return Surveyed(layer, cost), outputs[::step]

    def _try(self, example: Pair, seed: int, guarded: bool = False) -> _Try:
        """`guarded`: on a copy, to see whether the layer writes to its input."""
        unit, device = self._unit, self._device
        before = device.allocated_bytes()
        device.take_peak_bytes()
        value, targets = (_copied(part, device.torch_device) for part in example)
        value = mapped(torch.clone, value) if guarded else value
        versions = [tensor._version for tensor in tensors_of(value)]
        seed_all(seed)
        start = device.mark_time()
        output = unit(value, targets, True, device.torch_device)
        forward, forward_peak = device.seconds_between(start, device.mark_time()), device.take_peak_bytes() - before
        self._changes_input |= versions != [tensor._version for tensor in tensors_of(value)]
        with on_host():
            kept = _copied(output, torch.device("cpu"))
        learning = [each for each in tensors_of(output) if each.requires_grad]
        edges, shapes = list(map(get_gradient_edge, learning)), [(each.shape, each.dtype) for each in learning]
        self._passes_input |= not set(map(_storage, tensors_of(value))).isdisjoint(map(_storage, tensors_of(output)))
        if not guarded and not _leaves([edge.node for edge in edges]) <= set(
            map(id, (*tensors_of(value), *unit.parameters()))
        ):
            raise UserError(
                f"{unit.description}{' or the loss' * bool(unit.loss)} uses a weight that is not a parameter of the "
                "layer, or reaches one through a closure, so it would never learn. Use the layer's own attributes."
            )
        del output, learning
        held = device.allocated_bytes() - before
        gradients = [torch.full(shape, 1e-3, dtype=dtype, device=device.torch_device) for shape, dtype in shapes]
        start = device.mark_time()
        if edges:
            torch.autograd.backward(edges, gradients)
        backward, backward_peak = device.seconds_between(start, device.mark_time()), device.take_peak_bytes() - before
        # If it is recomputed, the forward pass runs again while the output's gradient waits.
        peaks = forward_peak, max(backward_peak, forward_peak + _bytes(tuple(gradients)))
        return _Try(
            UnitCost(forward, backward, held, *peaks),
            (kept, example[1]),
            _bytes(value) + _bytes(targets),
        )


def _remover(untouched: set[int]) -> Callable[[Tensor], None]:
    """It refers to no bench, or the parameter would keep that alive, and the layer's memory with it."""
    return lambda parameter: untouched.discard(id(parameter))


def _leaves(nodes: list[Any]) -> set[int]:
    """The ids of the tensors whose gradients a graph would add to."""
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
