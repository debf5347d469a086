"""Measures time and memory for one unit of each kind on this worker's own device, within seconds."""

import gc
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import fmean, median

import torch

from mpipe.config.settings import Precision
from mpipe.hardware.device import Device
from mpipe.measure.bench import Reading, StepBench, UnitBench, copy_rate, miniature
from mpipe.measure.probes import deferrable, micro_batch_sizes, widths
from mpipe.model.spec import count_parameters, unit_names
from mpipe.planner.cost.profile import Deferral, DeviceProfile, HostCosts, Probe, UnitCost, Workload
from mpipe.planner.cost.sorts import CostKey, count_sorts, kind_of_sort
from mpipe.planner.plan import Place

# A device that needs this long for one unit on so many tokens is saturated, and a larger micro-batch gains nothing.
_SATURATED_SECONDS, _SATURATED_TOKENS = 0.03, 1024
# Timing again may take as long as so many updates, up to so many seconds.
_RETIMING_UPDATES, _RETIMING_SECONDS, _MOST_RETIMINGS = 3, 8.0, 8
_HICCUP = 1.5
# A pass this long is timed well enough by running it once.
_LONG_SECONDS = 0.5
_TIMING_SECONDS, _MOST_REPEATS = 0.03, 9
# Each weight's gradient is one product, as is its input's. A larger share would be noise.
_MOST_DEFERRED_SHARE = 0.5
_STEP_SAMPLE_ELEMENTS, _LEAST_COPY_BYTES, _MOST_COPY_BYTES = 2**24, 2**20, 2**25


def _usual_seconds(times: Sequence[float]) -> float:
    """An update adds its passes up, slow ones included. But one hiccup among so few would count for too much."""
    most = _HICCUP * median(times)
    return fmean(min(seconds, most) for seconds in times)


class Profiler:
    def __init__(
        self,
        device: Device,
        workload: Workload,
        precision: Precision,
        budget: int,
        may_offload: bool,
        known: Mapping[Probe, UnitCost] | None = None,
    ) -> None:
        """A user's layers have been measured already, and their costs are `known`."""
        self._device, self._workload, self._precision = device, workload, precision
        self._budget = budget
        self._costs, self._is_complete = dict(known or {}), known is not None
        self._tried: set[Probe] = set()
        self._deferrals: dict[Probe, Deferral] = {}
        self._jitter = 0.0
        # First calls import modules, load kernels and allocate workspaces that then stay.
        with suppress(torch.OutOfMemoryError):
            for sort in () if self._is_complete else count_sorts(workload.decoder):
                UnitBench(device, miniature(workload), precision, sort, 1 if kind_of_sort(sort) == "attn" else 8).run(1)
        self._step_seconds = self._measure_step("resident")
        self._host_costs = self._measure_host() if may_offload else None

    def survey(self, partners: int, may_pipeline: bool) -> None:
        """All that a search needs, where a stage may be split between so many `partners`."""
        if self._is_complete:
            return
        decoder, sizes = self._workload.decoder, micro_batch_sizes(self._workload)
        # The MLP shows which sizes are pointless. The head works in chunks, and so gains nothing from any.
        first, *others = sorted(count_sorts(decoder), key=lambda sort: kind_of_sort(sort) != "mlp")
        reached = max(self._measure(first, width, sizes, stop_early=True) for width in widths(decoder, first, partners))
        for sort in others:
            for width in widths(decoder, sort, partners):
                self._measure(sort, width, sizes[: reached or 1], stop_early=False)
        self._retime()
        self.measure_deferrals(deferrable(self._costs, decoder) if may_pipeline else ())

    def _retime(self) -> None:
        """A machine's speed drifts over seconds, which would pass for a difference between units, sizes or devices.

        So all is timed again in rounds, as far as the length of an update makes that worthwhile.
        """
        workload, counts = self._workload, count_sorts(self._workload.decoder)
        seconds = {probe: [cost[:2]] for probe, cost in self._costs.items()}
        widest = {probe.sort: sum(times[0]) for probe, times in sorted(seconds.items()) if probe.micro_batch_size == 1}
        update = workload.samples * sum(counts[sort] * each for sort, each in widest.items())
        deadline = time.monotonic() + min(_RETIMING_UPDATES * update, _RETIMING_SECONDS)
        round_seconds = sum(sum(times[0]) for times in seconds.values())
        with suppress(torch.OutOfMemoryError):
            for _ in range(_MOST_RETIMINGS):
                if (start := time.monotonic()) + round_seconds > deadline:
                    break
                for unit, probes in groupby(seconds, lambda probe: (probe.sort, probe.width, probe.loss_chunk)):
                    bench = UnitBench(self._device, workload, self._precision, *unit)
                    for probe in probes:
                        seconds[probe].append(self._seconds(bench.run(probe.micro_batch_size)))
                    del bench
                round_seconds = time.monotonic() - start
        gc.collect()
        steps = [abs(math.log(sum(one) / sum(other))) for times in seconds.values() for one, other in pairwise(times)]
        self._jitter = median(steps or [0.0])
        for probe, times in seconds.items():
            forward, backward = map(_usual_seconds, zip(*times))
            self._costs[probe] = self._costs[probe]._replace(forward_seconds=forward, backward_seconds=backward)

    def measure(self, probes: Iterable[Probe]) -> None:
        for sort, size, width, loss_chunk in () if self._is_complete else sorted(set(probes) - self._tried):
            self._measure(sort, width, [size], stop_early=False, loss_chunk=loss_chunk)

    def measure_deferrals(self, probes: Iterable[Probe]) -> None:
        """Their costs must have been measured."""
        wanted = sorted(probe for probe in probes if probe in self._costs and probe not in self._deferrals)
        for (sort, width), alike in groupby(wanted, lambda probe: (probe.sort, probe.width)):
            with suppress(torch.OutOfMemoryError):
                self._defer(sort, width, alike)
        if wanted:
            gc.collect()

    def _defer(self, sort: CostKey, width: int, probes: Iterable[Probe]) -> None:
        """The share hardly varies with the micro-batch, so each size gets the median, which is less noisy."""
        shares, sizes = [], {}
        try:
            with self._device.metering():
                bench = UnitBench(self._device, self._workload, self._precision, sort, width)
                for probe in probes:
                    _, backward, sizes[probe], weights = bench.run(probe.micro_batch_size, defers=True)
                    assert weights
                    early, late = (self._device.seconds_between(*marks) for marks in (backward, weights))
                    shares.append(min(late / (early + late), _MOST_DEFERRED_SHARE))
        finally:
            self._deferrals |= {probe: Deferral(median(shares), *own) for probe, own in sizes.items()}

    def fill_in(self, outline: DeviceProfile) -> DeviceProfile:
        return replace(
            outline,
            costs=dict(self._costs),
            step_seconds_per_parameter=self._step_seconds,
            fixed_bytes=self._device.allocated_bytes(),
            host=self._host_costs,
            jitter=self._jitter,
            deferrals=dict(self._deferrals),
        )

    def _measure(self, sort: CostKey, width: int, sizes: list[int], stop_early: bool, loss_chunk: int = 0) -> int:
        """Returns how many of the sizes it measured."""
        measured = 0
        try:
            self._tried.add(Probe(sort, sizes[0], width, loss_chunk))
            with self._device.metering():
                bench = UnitBench(self._device, self._workload, self._precision, sort, width, loss_chunk)
            for size in sizes:
                self._tried.add(probe := Probe(sort, size, width, loss_chunk))
                cost = self._costs[probe] = self._cost(bench, size)
                measured += 1
                is_large = size * self._workload.tokens_per_sample >= _SATURATED_TOKENS
                if stop_early and is_large and cost.forward_seconds + cost.backward_seconds > _SATURATED_SECONDS:
                    break
            return measured
        except torch.OutOfMemoryError:
            pass
        gc.collect()  # The failed pass's frames hold its tensors.
        return measured

    def _cost(self, bench: UnitBench, size: int) -> UnitCost:
        with self._device.metering():
            first = bench.run(size)
        seconds = [self._seconds(first)]
        sizes = first.sizes
        # A card's first pass at any shape may spend a second on choosing kernels.
        if sum(seconds[0]) < _LONG_SECONDS or self._device.card:
            repeats = min(max(int(_TIMING_SECONDS / sum(seconds[0])), 2), _MOST_REPEATS)
            readings = [bench.run(size) for _ in range(repeats)]
            seconds = [self._seconds(reading) for reading in readings]
            if self._device.is_metered:  # A card's first pass may also allocate a workspace that stays.
                sizes = readings[-1].sizes
        # Noise only ever adds time, so the faster half of the passes tells most.
        forward, backward = (median(sorted(times)[: math.ceil(len(times) / 2)]) for times in zip(*seconds))
        return UnitCost(forward, backward, *sizes)

    def _seconds(self, reading: Reading) -> tuple[float, float]:
        return self._device.seconds_between(*reading.forward), self._device.seconds_between(*reading.backward)

    def _measure_host(self) -> HostCosts | None:
        of_a_unit = max(16 * self._workload.usual_matrix, _LEAST_COPY_BYTES)
        try:
            rate = copy_rate(self._device, max(min(of_a_unit, _MOST_COPY_BYTES, self._budget // 4), 1))
        except torch.OutOfMemoryError:
            return None
        return HostCosts(rate, self._measure_step("optimizer"), self._measure_step("streamed"))

    def _measure_step(self, place: Place) -> float:
        workload = self._workload
        if not workload.learns:
            return 0.0
        trained = count_parameters(workload.architecture, trained_only=True)
        total = max(min(_STEP_SAMPLE_ELEMENTS, self._budget // 64, trained), 1)
        elements = min(workload.usual_matrix, total)
        matrices = min(total // elements, len(unit_names(workload.architecture)) * 3 // 2)
        try:
            bench = StepBench(self._device, self._workload, self._precision, matrices, elements, place)
            return min(bench.run() for _ in range(3)) / bench.parameters
        except torch.OutOfMemoryError:
            return 0.0  # A budget this small holds no unit either.
