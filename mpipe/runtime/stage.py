"""Runs micro-batches through one rank's share of a stage. The profiler measures units with this same code."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from mpipe.data.batching.collated import Batches
from mpipe.data.batching.samples import Batch
from mpipe.hardware.device import Device
from mpipe.model.decoder.decoding import Cache, decode
from mpipe.model.decoder.units import Embedding, Head, Unit
from mpipe.model.spec import runs_backward
from mpipe.ops.gradients import Product, is_finite
from mpipe.utils.seeds import derive_seed


class Parcel:
    """Holds the tensor that goes into a pass and then the one that comes out.

    An argument would stay alive in the caller for the whole pass. Taken from here, it is freed in time.
    """

    def __init__(self, tensor: Any = None) -> None:
        self._tensor = tensor

    @property
    def is_empty(self) -> bool:
        return self._tensor is None

    def put(self, tensor: Any) -> None:
        self._tensor = tensor

    def take(self) -> Any:
        tensor, self._tensor = self._tensor, None
        return tensor


class Pass(NamedTuple):
    """One micro-batch in one update."""

    batch: Batch | Batches
    seed: int
    loss_scale: float = 1.0
    decodes: bool = False
    """The head gives the next token's logits in place of a loss."""
    cache: Cache | None = None
    non_finite: set[tuple[str, bool]] | None = None
    """Collects each unit whose result is not finite, and whether in the backward pass. This waits for the device."""

    @property
    def tokens(self) -> Batch:
        assert isinstance(self.batch, Batch)
        return self.batch


class _Record(NamedTuple):
    input: Tensor
    output: GradientEdge | None
    """None if the unit is to be recomputed. An edge does not keep the output's memory alive."""


class Member(NamedTuple):
    """One micro-batch of a group, on its way through a stage."""

    key: int
    work: Pass
    parcel: Parcel


class StageRunner:
    """Each unit gets a graph of its own, so that its memory is the same wherever the cuts fall."""

    def __init__(
        self,
        units: Sequence[Unit],
        recompute: frozenset[str],
        device: Device,
        around_unit: Callable[[Unit], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.units, self._recompute, self._device, self._around_unit = units, recompute, device, around_unit
        self.learning = [unit for unit in units if runs_backward(unit.architecture, unit.name)]
        """The units that have a backward pass."""
        self._records: dict[int, list[_Record]] = {}
        self._deferred: deque[list[Product]] = deque()
        """For each unit of each backward pass, in their order."""

    def forward(self, key: int, work: Pass, parcel: Parcel, training: bool) -> None:
        self.forward_group([Member(key, work, parcel)], training)

    def backward(self, key: int, work: Pass, parcel: Parcel, defers: bool = False) -> None:
        self.backward_group([Member(key, work, parcel)], defers)

    def forward_group(self, group: Sequence[Member], training: bool) -> None:
        """From hidden states (nothing, at the embedding) to hidden states (the summed loss, at the head)."""
        for position, unit in enumerate(self.units):
            unit.training = training
            learns = training and position >= len(self.units) - len(self.learning)
            with self._around_unit(unit):
                for key, work, parcel in group:
                    if isinstance(unit, Embedding):
                        parcel.put(self._device.upload(work.tokens.inputs()))
                    self._forward_unit(unit, work, parcel, self._records.setdefault(key, []) if learns else None)

    def backward_group(self, group: Sequence[Member], defers: bool = False) -> None:
        """From the output's gradient (nothing, at the head) to the input's (nothing, at the embedding)."""
        records = [self._records.pop(key, []) for key, _, _ in group]
        for unit in reversed(self.learning):
            products: list[Product] = []
            if defers:
                self._deferred.append(products)
            with self._around_unit(unit):
                for (_, work, parcel), own in zip(group, records):
                    # The search for the unit where a gradient goes wrong needs it at once.
                    with unit.ops.deferred.collecting(products if defers and work.non_finite is None else None):
                        self._backward_unit(unit, work, parcel, own.pop())

    def catch_up(self) -> None:
        """The weight gradients of the oldest backward pass that deferred them."""
        for unit in reversed(self.learning):
            with self._around_unit(unit):
                products = self._deferred.popleft()
                while products:
                    products.pop(0)()

    def forget(self) -> None:
        self._records.clear()
        self._deferred.clear()

    def _forward_unit(self, unit: Unit, work: Pass, parcel: Parcel, records: list[_Record] | None) -> None:
        x = parcel.take()
        x.requires_grad_(records is not None and x.is_floating_point())
        with torch.set_grad_enabled(records is not None and unit.name not in self._recompute):
            output = self._apply(unit, x, work)
        if records is not None:
            records.append(_Record(x, get_gradient_edge(output) if output.requires_grad else None))
        if work.non_finite is not None and not is_finite(output.detach()):
            work.non_finite.add((unit.name, False))
        parcel.put(output.detach())

    def _backward_unit(self, unit: Unit, work: Pass, parcel: Parcel, record: _Record) -> None:
        edge = record.output or get_gradient_edge(self._apply(unit, record.input, work))
        gradient = torch.ones((), device=self._device.torch_device) if isinstance(unit, Head) else parcel.take()
        torch.autograd.backward([edge], [gradient])
        if work.non_finite is not None:
            gradients = [record.input.grad, *(parameter.grad for parameter in unit.parameters())]
            if not all(is_finite(each) for each in gradients if each is not None):
                work.non_finite.add((unit.name, True))
        parcel.put(record.input.grad)

    def _apply(self, unit: Unit, x: Tensor, work: Pass) -> Tensor:
        if work.decodes:
            return decode(unit, x, work.cache)
        if isinstance(unit, Head):
            return unit(x, self._device.upload(work.tokens.targets()), work.loss_scale)
        # Seeded afresh, so that recomputing and resuming draw the same masks. Partners differ by their
        # shares, since each drops attention to heads of its own.
        self._device.generator.manual_seed(derive_seed(work.seed, unit.name, unit.part.start))
        return unit(x)
