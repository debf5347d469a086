"""Runs one of a user's layers with the tensors that mpipe has placed for it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mpipe.errors import UserError
from mpipe.hardware.device import Device
from mpipe.hardware.meter import on_host
from mpipe.model import MicroBatch, TensorSpec, Unit, Value, mapped
from mpipe.model.sequential.description import SequentialModel
from mpipe.model.sequential.layers import Layers, Loss, generators_restored, seed_all
from mpipe.utils.seeds import derive_seed


class LayerUnit(Unit):
    """It takes and returns a pair of a value and the targets, so a batch is loaded once and nothing can part them.

    Its module is made once all of its tensors have been placed.
    """

    def __init__(
        self, name: str, model: SequentialModel, layers: Layers, loss: Loss | None, dtype: torch.dtype
    ) -> None:
        """Takes the loss, which only the last layer uses, and the type of autocast."""
        self.spec, self.layer, self.description = model.units[name], model[name], model.describe(name)
        self.layers, self._dtype, self.loss = layers, dtype, loss if name == list(model.units)[-1] else None
        self._tensors: dict[str, Tensor] = {}
        self._places: list[tuple[Tensor, Tensor]] = []
        self._module: nn.Module | None = None
        self._training = True

    def shape_of(self, tensor: TensorSpec) -> tuple[int, ...]:
        return next(held.shape for held in self.layer.tensors if held.name == tensor.name)

    def bind(self, spec: TensorSpec, tensor: Tensor) -> None:
        self._tensors[spec.name] = tensor
        self._places.append((tensor, tensor.data))

    def parameters(self) -> Iterator[Tensor]:
        return (tensor for tensor in self._tensors.values() if tensor.requires_grad)

    def run(self, value: Value, micro_batch: MicroBatch, device: Device, training: bool) -> Value:
        (inputs, targets), seed = value, derive_seed(micro_batch.seed, self.name)
        seed_all(seed)
        device.generator.manual_seed(seed)
        # Even a unit that is to be recomputed builds its graph, since that tells which outputs need gradients.
        with torch.set_grad_enabled(training):
            output = self.apply(inputs, targets, training, device.torch_device)
            if self.loss:
                return mapped(lambda mean: mean * micro_batch.target_count, output)
            return mapped(_compact, output), targets

    def apply(self, value: Value, targets: Value, training: bool, device: torch.device) -> Value:
        module = self._make(device) if self._module is None else self._module
        if training != self._training:
            self._training = module.train(training).training
            for each in self._left_in_eval if training else ():
                each.training = False
        with torch.autocast(device.type, self._dtype) if self._dtype != torch.float32 else nullcontext():
            output = module(mapped(torch.clone, value) if self.layer.changes_input else value)
        self._put_back()
        if self.loss:  # In fp32 and outside autocast, which refuses some losses.
            return self._checked_loss(self.loss(tree_map_only(Tensor, _widened, output), targets))
        # A view of a weight would change under the later layers, once that is stepped or its prefetch buffer refilled.
        own = {place.untyped_storage().data_ptr() for _, place in self._places}
        return mapped(
            lambda each: each.clone() if each.untyped_storage().data_ptr() in own else each, self._checked(output)
        )

    def _make(self, device: torch.device) -> nn.Module:
        with on_host(), generators_restored():
            self._module = self.layers.around(int(self.name.partition(".")[2]), self._tensors)
        if isinstance(self.loss, nn.Module):  # It may hold class weights.
            self.loss = copy.deepcopy(self.loss).to(device)
        self._left_in_eval = [each for each in self._module.modules() if not each.training]
        own = {id(tensor) for tensor in self._tensors.values()}
        self._buffers = [
            (owner, name, buffer)
            for owner in self._module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if id(buffer) in own
        ]
        return self._module

    def _put_back(self) -> None:
        """Copies a buffer or `.data` that the layer has assigned to where the optimizer and checkpoints look."""
        for owner, name, buffer in self._buffers:
            if (current := getattr(owner, name)) is not buffer:
                buffer.data = current.detach().to(buffer.dtype)
                setattr(owner, name, buffer)
        for tensor, place in self._places:
            if tensor.data_ptr() != place.data_ptr():
                if tensor.shape != place.shape:
                    raise UserError(
                        f"{self.description} changes the shape of a buffer or weight, which mpipe has placed."
                    )
                tensor.data = place.copy_(tensor.data)

    def _checked(self, output: object) -> Value:
        if isinstance(output, Tensor):
            return output
        if type(output) in (tuple, list) and isinstance(output, Sequence) and output:
            if all(isinstance(each, Tensor) for each in output):
                return tuple(output)
            output = next(each for each in output if not isinstance(each, Tensor))
        raise UserError(
            f"{self.description} returns a {type(output).__name__}. Layers pass a tensor, or a flat tuple of tensors."
        )

    def _checked_loss(self, loss: object) -> Tensor:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError(f"The loss of what {self.description} returns must be one number: the batch's mean.")
        return loss.float().reshape(())


def _compact(tensor: Tensor) -> Tensor:
    """Copies a slice, which would keep all of a larger tensor alive for as long as the next layer holds it."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
