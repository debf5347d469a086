"""Runs a unit that treats each token alone on a chunk of the sequence at a time. Only one chunk's activations exist."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mpipe.hardware.device import Device
from mpipe.model import MicroBatch, Unit
from mpipe.utils.seeds import derive_seed


@dataclass(frozen=True)
class SequenceChunks:
    unit: Unit
    tokens: int
    micro_batch: MicroBatch
    device: Device

    def forward(self, hidden: Tensor, training: bool) -> Tensor:
        """Keeps no graph."""
        output = torch.empty_like(hidden, memory_format=torch.contiguous_format)
        with torch.no_grad():
            for micro_batch, (own, result) in self._chunks(hidden, output):
                result.copy_(self._run(own, micro_batch, training))
        return output

    def backward(self, hidden: Tensor, output_gradient: Tensor) -> Tensor:
        """Recomputes each chunk, and returns the input's gradient."""
        gradient = torch.empty_like(hidden, memory_format=torch.contiguous_format)
        for micro_batch, (own, arriving, result) in self._chunks(hidden, output_gradient, gradient):
            with torch.enable_grad():
                self._run(own, micro_batch, True).backward(arriving)
            assert own.grad is not None
            result.copy_(own.grad)
            own.grad = None
        return gradient

    def _run(self, chunk: Tensor, micro_batch: MicroBatch, training: bool) -> Tensor:
        output = self.unit.run(chunk, micro_batch, self.device, training)
        assert isinstance(output, Tensor)
        return output

    def _chunks(self, *tensors: Tensor) -> Iterator[tuple[MicroBatch, list[Tensor]]]:
        rows = (tensor.detach().flatten(0, 1)[None].split(self.tokens, 1) for tensor in tensors)
        for index, chunks in enumerate(zip(*rows)):
            seed = derive_seed(self.micro_batch.seed, "chunk", index)
            yield replace(self.micro_batch, seed=seed), [chunk.detach() for chunk in chunks]
