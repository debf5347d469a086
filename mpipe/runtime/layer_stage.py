"""Runs batches through a stage of a user's own layers, as `StageRunner` does the decoder's units."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from mpipe.data.batching.collated import Batches
from mpipe.hardware.device import Device
from mpipe.model.sequential.layers import Value, mapped, seed_all, tensors_of
from mpipe.model.sequential.unit import LayerUnit
from mpipe.ops.gradients import is_finite
from mpipe.runtime.stage import Member, Pass
from mpipe.utils.seeds import derive_seed

Gradients = tuple[Tensor | None, ...]
"""One for each tensor of a value. None is no gradient, which an optimizer does not treat as it does zeros."""


class _Record(NamedTuple):
    input: Value
    targets: Value
    outputs: list[tuple[GradientEdge, torch.dtype] | None] | None
    """None if the unit is to be recomputed."""


class LayerRunner:
    def __init__(
        self,
        units: Sequence[LayerUnit],
        recompute: frozenset[str],
        device: Device,
        around_unit: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.units = self.learning = units
        self._recompute, self._device, self._around_unit = recompute, device, around_unit
        self._records: dict[int, list[_Record | None]] = {}

    def forward_group(self, group: Sequence[Member], training: bool) -> None:
        """From a value and its targets (nothing, at the first layer) to the same (the summed loss, at the last).

        The targets travel along, so that a batch is loaded once, and nothing can part them from its inputs.
        """
        for unit in self.units:
            with self._around_unit(unit):
                for key, work, parcel in group:
                    if unit.name == "layer.0":
                        assert isinstance(work.batch, Batches)
                        parcel.put([mapped(self._device.upload, part) for part in work.batch.load()])
                    records = self._records.setdefault(key, []) if training else None
                    parcel.put(self._forward(unit, parcel.take(), work, records))

    def backward_group(self, group: Sequence[Member]) -> None:
        records = [self._records.pop(key) for key, _, _ in group]
        for unit in reversed(self.units):
            with self._around_unit(unit):
                for (_, work, parcel), own in zip(group, records):
                    scale = (torch.full((), work.loss_scale, device=self._device.torch_device),) if unit.loss else None
                    parcel.put(self._backward(unit, own.pop(), scale or parcel.take(), work))

    def forget(self) -> None:
        self._records.clear()

    def _forward(self, unit: LayerUnit, load: list[Value], work: Pass, records: list[_Record | None] | None) -> Any:
        value, targets = load
        # Even a unit that is to be recomputed builds its graph, since that tells which outputs need gradients.
        with torch.set_grad_enabled(records is not None):
            output = self._apply(unit, value, targets, work, records is not None)
        if records is not None:
            edges = _edges(output)
            records.append(
                _Record(value, targets, None if unit.name in self._recompute else edges) if any(edges) else None
            )
        if work.non_finite is not None and not all(
            is_finite(each) for each in tensors_of(output) if each.requires_grad
        ):
            work.non_finite.add((unit.name, False))
        if unit.loss:
            return mapped(Tensor.detach, output)
        return [mapped(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), output), targets]

    def _backward(self, unit: LayerUnit, record: _Record | None, gradients: Gradients, work: Pass) -> Gradients:
        if record is None:
            return ()
        if any(gradient is not None for gradient in gradients):
            edges = record.outputs or _edges(self._apply(unit, record.input, record.targets, work, True))
            pairs = [(edge[0], each.to(edge[1])) for edge, each in zip(edges, gradients) if edge and each is not None]
            torch.autograd.backward([edge for edge, _ in pairs], [gradient for _, gradient in pairs])
        results = tuple(tensor.grad for tensor in tensors_of(record.input))
        if work.non_finite is not None:
            own = (parameter.grad for parameter in unit.parameters())
            if not all(is_finite(each) for each in (*results, *own) if each is not None):
                work.non_finite.add((unit.name, True))
        return results

    def _apply(self, unit: LayerUnit, value: Value, targets: Value, work: Pass, training: bool) -> Value:
        """Seeded by the batch's place in the data, so a random branch is the same on any plan, and when recomputed."""
        assert isinstance(work.batch, Batches)
        seed = derive_seed(work.batch.indices[0].seed, unit.name)
        seed_all(seed)
        self._device.generator.manual_seed(seed)
        output = unit(value, targets, training, self._device.torch_device)
        return mapped(lambda loss: loss * work.batch.token_count, output) if unit.loss else output


def _edges(output: Value) -> list[tuple[GradientEdge, torch.dtype] | None]:
    return [(get_gradient_edge(each), each.dtype) if each.requires_grad else None for each in tensors_of(output)]
