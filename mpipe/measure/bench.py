"""Runs one unit alone, through the code that trains it, and watches the device."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from mpipe.config.settings import Precision
from mpipe.data.batching.samples import Batch, Samples
from mpipe.hardware.device import DTYPES, Device
from mpipe.hardware.meter import on_host
from mpipe.model.decoder.units import build_unit, share_rotary_table
from mpipe.model.parallel_group import ParallelGroup
from mpipe.model.spec import RECOMPUTABLE, Share, TensorSpec
from mpipe.optim.slot import Slot, Step
from mpipe.planner.cost.profile import Workload
from mpipe.planner.cost.sorts import CostKey, example_of
from mpipe.planner.plan import Place
from mpipe.runtime.stage import Parcel, Pass, StageRunner
from mpipe.runtime.state.optimizer import RankOptimizer
from mpipe.runtime.state.parameters import Parameters


class Reading(NamedTuple):
    forward: tuple[Any, Any]
    """The device's time marks around the pass."""
    backward: tuple[Any, Any]
    sizes: tuple[int, int, int]
    """The bytes of a `UnitCost`, or of a `Deferral`."""
    weights: tuple[Any, Any] | None = None


class UnitBench:
    def __init__(
        self, device: Device, workload: Workload, precision: Precision, sort: CostKey, width: int, loss_chunk: int = 0
    ) -> None:
        self._device, self._workload, self._sort, self._dtype = device, workload, sort, DTYPES[precision]
        share = Share(range(width), range(width), range(width))
        architecture, name = example_of(workload.decoder, sort)
        unit = build_unit(name, architecture, share, device.traits.kernels(precision, loss_chunk), ParallelGroup())
        share_rotary_table([unit], workload.tokens_per_sample, device.torch_device)
        Parameters([unit], device, self._dtype, DTYPES[workload.gradient_precision(precision)])
        for parameter in unit.parameters():
            parameter.detach().uniform_(-0.02, 0.02)
        self._runner = StageRunner([unit], frozenset(), device)

    def run(self, size: int, defers: bool = False) -> Reading:
        device, length = self._device, self._workload.tokens_per_sample
        tokens = np.arange(size * length + 1) % self._workload.decoder.vocab_size
        work, parcel = Pass(Batch(Samples(tokens, length), range(size)), seed=0), Parcel()
        self._runner.forget()
        before = device.allocated_bytes()
        device.take_peak_bytes()

        parcel.put(None if self._sort == "embed" else self._hidden(size))
        start = device.mark_time()
        self._runner.forward(0, work, parcel, training=True)
        forward, forward_peak = (start, device.mark_time()), device.take_peak_bytes() - before
        parcel.put(None)
        held = device.allocated_bytes() - before
        if not self._runner.learning:
            return Reading(forward, (start, start), (held, forward_peak, forward_peak))

        parcel.put(None if self._sort == "head" else self._hidden(size))
        device.take_peak_bytes()
        start = device.mark_time()
        self._runner.backward(0, work, parcel, defers)
        backward, backward_peak = (start, device.mark_time()), device.take_peak_bytes() - before
        if self._sort in RECOMPUTABLE:
            # If it is recomputed, the forward pass runs again while the output's gradient waits.
            gradient = self._workload.hidden_elements(size) * self._dtype.itemsize
            backward_peak = max(backward_peak, forward_peak + gradient)
        if not defers:
            return Reading(forward, backward, (held, forward_peak, backward_peak))

        parcel.put(None)
        held = device.allocated_bytes() - before
        device.take_peak_bytes()
        start = device.mark_time()
        self._runner.catch_up()
        weights, working = (start, device.mark_time()), device.take_peak_bytes() - before - held
        return Reading(forward, backward, (held, backward_peak, working), weights)

    def _hidden(self, size: int) -> torch.Tensor:
        shape = (size, self._workload.tokens_per_sample, self._workload.decoder.dim)
        return torch.empty(shape, dtype=self._dtype, device=self._device.torch_device).uniform_(-1, 1)


class StepBench:
    """All that an update does to each parameter in one place, once its gradient is known."""

    def __init__(
        self,
        device: Device,
        workload: Workload,
        precision: Precision,
        matrices: int,
        elements: int,
        place: Place = "resident",
    ) -> None:
        self._device, self._workload, self._place = device, workload, place
        dim = min(math.isqrt(workload.usual_matrix) // 2 + 1, elements)
        specs = [TensorSpec("", "", shape) for shape in [(elements // dim, dim), (dim,), (dim,)] * matrices]
        dtypes = [
            DTYPES[each] for each in (workload.weight_precision(precision), workload.gradient_precision(precision))
        ]
        master_dtype, host = DTYPES[workload.master_precision(precision)], torch.device("cpu")
        self._slots = []
        for spec in specs:
            with on_host() if place == "streamed" else nullcontext():
                where = host if place == "streamed" else device.torch_device
                weight, grad = (torch.ones(spec.shape, dtype=dtype, device=where) for dtype in dtypes)
            with nullcontext() if place == "resident" else on_host():
                home = device.torch_device if place == "resident" else host
                self._slots.append(Slot.around(spec, weight, grad, workload.optimizer, master_dtype, home))
        self._optimizer = RankOptimizer({place: self._slots}, workload, device)
        self.parameters = sum(slot.weight.numel() for slot in self._slots)

    def run(self) -> float:
        self._device.synchronize()
        start = time.perf_counter()
        self._optimizer.squared_gradient_norm()
        self._optimizer.step(Step(1, 1e-4, 1.0, seed=0))
        if self._place != "streamed":
            torch._foreach_zero_([slot.grad for slot in self._slots])
        self._device.synchronize()
        return time.perf_counter() - start


def copy_rate(device: Device, size: int) -> float:
    """Bytes a second between host RAM and the device, there and back."""
    home, berth = device.pinned(size, torch.uint8), torch.zeros(size, dtype=torch.uint8, device=device.torch_device)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        with on_host():
            device.wait_for_copies(device.start_copies([(berth, home), (home, berth)]))
        seconds.append(time.perf_counter() - start)
    return 2 * size / min(seconds)


def miniature(workload: Workload) -> Workload:
    """Small enough to run anywhere, for warming up."""
    architecture = replace(workload.decoder, dim=8, ffn_dim=8, kv_heads=1, vocab_size=8, learned_positions=False)
    return replace(workload, architecture=architecture, tokens_per_sample=8)
