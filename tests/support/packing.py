"""Packed micro-batches of random tokens, and a pass over them in one process."""

import torch

from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.specs import DeviceSpec
from mpipe.model import MicroBatch
from mpipe.runtime.stage import MicroBatchState, StageRunner
from tests.support.oracle import VOCAB


def packed_batch(lengths, masked=0.0, seed=0):
    generator, shape = torch.Generator().manual_seed(2), (1, sum(lengths))
    ids, targets = torch.randint(VOCAB, (2, *shape), generator=generator)
    targets[torch.rand(shape, generator=generator) < masked] = -100
    count = int((targets >= 0).sum())
    return MicroBatch(lambda: ids, count, seed, shape, lambda: targets, lengths=tuple(lengths), is_packed=True)


def run_packed(units, batch, recompute=(), defers=False, device=None):
    runner = StageRunner(units, frozenset(recompute), device or CpuDevice(DeviceSpec("cpu", "cpu")))
    state = MicroBatchState(batch)
    runner.forward([state], training=True)
    loss = state.take().item()
    runner.backward([state], defers)
    runner.weight_gradients([state])
    return loss


def gradients(units):
    held = {spec.name: getattr(unit, spec.role) for unit in units for spec in unit.spec.tensors}
    return {name: parameter.grad for name, parameter in held.items() if parameter.grad is not None}
