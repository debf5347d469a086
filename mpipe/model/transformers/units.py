"""The three types of unit of a `transformers` model. Hidden states between them are [samples, length, width]."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpipe.hardware.device import Device
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.meter import on_host
from mpipe.model import MicroBatch, ParallelGroup, TensorSpec, Unit, UnitSpec, Value
from mpipe.model.decoder.options import Lora
from mpipe.model.quantization import packed_tensors, packed_weight
from mpipe.model.transformers.attention import RUNNING, BlockCall
from mpipe.model.transformers.blueprint import Blueprint
from mpipe.model.transformers.layers import Layers
from mpipe.model.transformers.logits import LossOfLogits
from mpipe.model.transformers.shell import Inputs, Shell, copy_module
from mpipe.model.transformers.skeleton import quietly
from mpipe.model.transformers.wiring import first_result, with_hidden_states
from mpipe.ops.interface import Ops
from mpipe.ops.loss import Counted, HeadAdapter
from mpipe.ops.nf4 import PackedWeight
from mpipe.ops.packing import host_positions
from mpipe.utils.seeds import derive_seed


@dataclass(frozen=True)
class Tables:
    """What a rank's units have in common."""

    constants: Mapping[int, Tensor]
    """By the ids of the skeleton's."""
    zero: Tensor

    @staticmethod
    def of(blueprint: Blueprint, device: torch.device) -> "Tables":
        constants = {id(each): each.to(device, copy=True) for each in blueprint.constants}
        return Tables(constants, torch.zeros(8, dtype=torch.uint8, device=device))


class TransformersUnit(Unit):
    """Its modules are copied from the skeleton at its first pass, once all of its tensors have been placed."""

    tables: Tables

    def __init__(self, spec: UnitSpec, blueprint: Blueprint, kernels: Kernels, lora: Lora | None = None) -> None:
        self.spec, self._blueprint, self._kernels, self._ops = spec, blueprint, kernels, Ops(kernels)
        self.deferred, self._layers = self._ops.deferred, Layers(self._ops, lora)
        self._bound: dict[str, Tensor] = {}
        self._width = math.prod(blueprint.hidden_shape)

    def shape_of(self, tensor: TensorSpec) -> tuple[int, ...]:
        original = self._blueprint.tensors.get(self._blueprint.path_of(tensor))
        return tensor.shape if original is None else tuple(original.shape)

    def bind(self, spec: TensorSpec, tensor: Tensor) -> None:
        self._bound[self._blueprint.path_of(spec)] = tensor

    def parameters(self) -> Iterator[Tensor]:
        return (tensor for tensor in self._bound.values() if isinstance(tensor, nn.Parameter))

    def run(self, value: Value, micro_batch: MicroBatch, device: Device, training: bool) -> Tensor:
        assert isinstance(value, Tensor)
        value.requires_grad_(training and self.spec.runs_backward and value.is_floating_point())
        inputs = {name: device.upload(each) for name, each in model_inputs(micro_batch).items()}
        self._layers.training = training
        with quietly():
            device.generator.manual_seed(derive_seed(micro_batch.seed, self.name))
            return self._run(value, inputs, micro_batch, device, training)

    @abstractmethod
    def _run(self, x: Tensor, inputs: Inputs, micro_batch: MicroBatch, device: Device, training: bool) -> Tensor: ...

    @cached_property
    def _dtype(self) -> torch.dtype:
        return min((each.dtype for each in self.parameters()), key=lambda dtype: dtype.itemsize)

    @cached_property
    def _replacements(self) -> dict[int, Tensor]:
        originals = self._blueprint.tensors
        own = {id(originals[path]): tensor for path, tensor in self._bound.items() if path in originals}
        return {**self.tables.constants, **own}

    @cached_property
    def _shell(self) -> Shell:
        return self._blueprint.shell(self._replacements, self.tables.zero, self._dtype)

    def _hidden(self, stream: Tensor) -> Tensor:
        hidden = stream[..., : self._width].contiguous() if self._blueprint.router_loss else stream
        hidden = hidden.unflatten(2, self._blueprint.hidden_shape)
        return hidden.clone() if self._blueprint.wiring.changes_input else hidden


def model_inputs(micro_batch: MicroBatch) -> Inputs:
    """Returns them in host memory. Positions are left to the model unless they restart, or follow cached ones."""
    with on_host():
        inputs = {"input_ids": cast(Tensor, micro_batch.inputs())}
        if micro_batch.is_packed:
            inputs["position_ids"] = torch.from_numpy(host_positions(micro_batch.lengths))[None]
        elif cache := micro_batch.cache:
            inputs["position_ids"] = torch.arange(micro_batch.shape[1])[None] + cache.position
    return inputs


class EmbedUnit(TransformersUnit):
    def _run(self, x: Tensor, inputs: Inputs, micro_batch: MicroBatch, device: Device, training: bool) -> Tensor:
        self._shell.train(training)
        with self._layers.lookups(self._bound):
            stream = self._shell.embed(inputs).flatten(2).to(self._dtype).contiguous()
        router_loss = self._blueprint.router_loss
        return F.pad(stream, (0, router_loss.width)) if router_loss else stream


class BlockUnit(TransformersUnit):
    @cached_property
    def _index(self) -> int:
        return int(self.name.partition(".")[2])

    @cached_property
    def _block(self) -> nn.Module:
        blueprint, packed = self._blueprint, self._packed_weights()
        # A model's own code may ask a weight for its type or shape, so each packed one leaves a view of one zero.
        zero, originals = self.tables.zero.view(self._dtype)[0], [blueprint.tensors[path] for path in packed]
        stand_ins = {id(each): nn.Parameter(zero.expand(each.shape), requires_grad=False) for each in originals}
        replacements = self._replacements | stand_ins
        block: nn.Module = copy_module(blueprint.blocks[self._index], blueprint.skeleton.config, replacements)
        self._layers.take_over(block, f"{blueprint.wiring.blocks}.{self._index}", self._bound, packed)
        return block

    def _packed_weights(self) -> dict[str, PackedWeight]:
        path_of, found = self._blueprint.path_of, {}
        for packing in {spec.packing for spec in self.spec.tensors if spec.packing}:
            buffers = [self._bound[path_of(spec)] for spec in packed_tensors(packing)]
            found[path_of(packing.dense)] = packed_weight(packing, buffers, 0, self._dtype)
        return found

    def _run(self, x: Tensor, inputs: Inputs, micro_batch: MicroBatch, device: Device, training: bool) -> Tensor:
        self._dtype = x.dtype  # In NF4 a block may have no parameter to take the type from.
        block, router_loss = self._block, self._blueprint.router_loss
        if block.training != training:
            block.train(training)
        args, kwargs = with_hidden_states(self._shell.block_arguments(self._index, inputs), self._hidden(x))
        lengths = micro_batch.lengths if micro_batch.is_packed else None
        token = RUNNING.set(BlockCall(self._kernels, self.deferred, lengths, micro_batch.cache, self.name))
        try:
            with ExitStack() as scope:
                routed = scope.enter_context(router_loss.collecting(block)) if router_loss else []
                stream = first_result(block(*args, **kwargs)).flatten(2).to(x.dtype).contiguous()
        finally:
            RUNNING.reset(token)
        if not router_loss:
            return stream
        sums = sum((each.unflatten(0, x.shape[:2]) for each in routed), x[..., self._width :])
        return torch.cat([stream, sums.to(x.dtype)], 2)


class HeadUnit(TransformersUnit):
    """It takes its gradients during the forward pass, so there is nothing to recompute."""

    def _run(self, x: Tensor, inputs: Inputs, micro_batch: MicroBatch, device: Device, training: bool) -> Tensor:
        self._shell.train(training)
        if micro_batch.decodes:
            return self.logits(self.head_input(x, inputs)[:, -1])
        assert micro_batch.targets
        hidden, counted = self.head_input(x, inputs).flatten(0, 1), Counted.of(micro_batch.targets, device.upload)
        loss = self._loss(hidden, counted, micro_batch.loss_scale)
        return loss + self.router_loss(x, micro_batch) if training and self._blueprint.router_loss else loss

    def head_input(self, stream: Tensor, inputs: Inputs) -> Tensor:
        return self._shell.head_input(self._hidden(stream), inputs).to(self._dtype)

    def logits(self, x: Tensor) -> Tensor:
        """Returns fp32 logits for [tokens, width], for inference."""
        product = self._ops.logits(x, self._shell.head.weight, self._adapter)
        return self._finish(product).float() if self._blueprint.changes_logits else product

    def router_loss(self, stream: Tensor, micro_batch: MicroBatch) -> Tensor:
        assert self._blueprint.router_loss and micro_batch.targets
        with on_host():
            counts = [int((each >= 0).sum()) for each in sequences(micro_batch.targets(), micro_batch)]
        return self._blueprint.router_loss.summed(sequences(stream[..., self._width :], micro_batch), counts)

    @property
    def _adapter(self) -> HeadAdapter | None:
        adapters = self._layers.adapters(self._blueprint.wiring.head, self._bound)
        return HeadAdapter(*adapters[0][:2], self._layers.scale, self._layers.dropout) if adapters else None

    @property
    def _loss(self) -> LossOfLogits:
        weight = self._shell.head.weight
        finish = self._finish if self._blueprint.changes_logits else None
        return LossOfLogits(weight, range(len(weight)), self._kernels, ParallelGroup(), self._adapter, finish)

    def _finish(self, product: Tensor) -> Tensor:
        bias = self._shell.head.bias
        return self._shell.finish_logits(product if bias is None else product + bias)


def sequences(values: Tensor, micro_batch: MicroBatch) -> Sequence[Tensor]:
    if micro_batch.is_packed:
        return values[0].split(list(micro_batch.lengths))
    return [row[:length] for row, length in zip(values.unbind(), micro_batch.lengths)]


def build_unit(spec: UnitSpec, blueprint: Blueprint, kernels: Kernels, lora: Lora | None = None) -> TransformersUnit:
    return _UNIT_TYPES[spec.name.partition(".")[0]](spec, blueprint, kernels, lora)


_UNIT_TYPES: dict[str, type[TransformersUnit]] = {"embed": EmbedUnit, "block": BlockUnit, "head": HeadUnit}
