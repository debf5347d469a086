"""Faults that make a run move to other plans, and check each move from inside."""

import shutil
import signal
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from mpipe.distributed.link_check import LinkError
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.meter import on_host
from mpipe.measure import live
from mpipe.measure.profiler import Profiler
from mpipe.measure.speed import SpeedBenchmark
from mpipe.planner import replanning
from mpipe.planner.cost.profile import Link
from mpipe.planner.plan_file import read_plan
from mpipe.planning import choice
from mpipe.report import display
from mpipe.runtime.engine import Engine
from mpipe.runtime.stage import StageRunner
from mpipe.training import moving, run_folder
from mpipe.training.moving import Mover
from mpipe.training.placement import Placement
from mpipe.training.run_logger import RunLogger
from mpipe.training.speed_watch import SpeedWatch
from mpipe.workers import worker
from tests.support import faults
from tests.support.faults import _wrapped

_UNIT_SECONDS = 0.1


@contextmanager
def changing_speed(rank, stop, slow_rank, slowness_after):
    """Every unit is measured to take equally long. After each of these updates, one rank's clock reports otherwise."""
    clock = SimpleNamespace(seconds=0.0, slowness=1.0)

    def steady(real, profiler, outline):
        device, model = real(profiler, outline), profiler._workload.model

        def timed(probe, cost):
            part = probe.width / len(model.whole.along(model.examples[probe.key].axis))
            seconds = _UNIT_SECONDS * probe.micro_batch_size * part
            return cost._replace(forward_seconds=seconds, backward_seconds=2 * seconds)

        costs = {probe: timed(probe, cost) for probe, cost in device.costs.items()}
        return replace(device, costs=costs, step_seconds_per_parameter=0.0, jitter=0.0)

    def mark(real, device):
        clock.seconds += 1e-9
        return clock.seconds

    def forward(real, runner, group, training):
        samples = sum(state.micro_batch.shape[0] for state in group)
        clock.seconds += 3 * _UNIT_SECONDS * len(runner.units) * samples * clock.slowness
        real(runner, group, training)

    def updated(real, logger, record):
        real(logger, record)
        if rank == slow_rank:
            clock.slowness = slowness_after.get(record.update, clock.slowness)

    replacements = [
        (Profiler, "fill_in", steady),
        (live, "measure_links", lambda real, *arguments: dict.fromkeys(real(*arguments), Link(1e-4, 1e9))),
        (CpuDevice, "mark_time", mark),
        (StageRunner, "forward", forward),
        (RunLogger, "update", updated),
        (SpeedBenchmark, "slowness", lambda *_, **__: clock.slowness),
    ]
    with mock.patch.object(replanning, "LEAST_TELLING_SECONDS", 0.1), _wrapped(True, *replacements), _checked():
        yield


@contextmanager
def touring(rank, stop, plan_files, *other_faults):
    """The search finds the first of these plans at the start, and the next after each update."""
    remaining = iter(plan_files)

    def following(costs):
        return (path := next(remaining, None)) and read_plan(Path(path), costs.model, 2)[0]

    def first(real, costs, bindings):
        return read_plan(Path(plan_files[0]), costs.model, 2)[0]

    next(remaining)
    with ExitStack() as stack:
        found = (SpeedWatch, "better_plan", lambda real, watch, left: following(watch.replanner.costs))
        stack.enter_context(_wrapped(True, (choice, "search", first), found))
        stack.enter_context(mock.patch.object(replanning.Replanner, "is_worth_moving", return_value=True))
        for fault, *arguments in other_faults:
            stack.enter_context((fault if callable(fault) else getattr(faults, fault))(rank, stop, *arguments))
        stack.enter_context(_checked())
        yield


def bad_new_link(rank, stop):
    def broken(real, *_):
        raise LinkError((0, 1), "corrupts what is sent", over_nccl=True)

    return _wrapped(True, (moving, "confirm_plan", broken))


def _whole_state(world, engine):
    with on_host():
        own = [
            ((piece.spec.name, part), piece.rows.start, torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor))
            for piece, parts in engine.parameters.stored().items()
            for part, tensor in parts.items()
        ]
        rows = sorted((row for theirs in world.gather(own) for row in theirs), key=lambda row: row[:2])
        keys = dict.fromkeys(key for key, _, _ in rows)
        return {key: torch.cat([each for other, _, each in rows if other == key]).tolist() for key in keys}


@contextmanager
def _checked():
    """A move keeps every value, and frees the old engine first. The display's lines go where the test sees them."""
    engines = []

    def moved(real, mover, *arguments):
        world, placement = mover._worker.world, mover._placement
        before = _whole_state(world, placement.engine), dict(placement.engine.update_state.steps)
        plan = real(mover, *arguments)
        assert (_whole_state(world, placement.engine), placement.engine.update_state.steps) == before
        return plan

    def built(real, engine, planned, build_unit, transport, should_stop):
        allocated = transport.device.allocated_bytes()
        assert not any(earlier() or allocated > then for earlier, then in engines)
        engines.append((weakref.ref(engine), allocated))
        real(engine, planned, build_unit, transport, should_stop)

    said = (display.PlainDisplay, "note", lambda real, _, text: worker.say(text))
    with _wrapped(True, (Mover, "move", moved), (Engine, "__init__", built), said):
        yield


def _in_the_move(condition, action):
    """Acts once the old engine is gone."""
    return _wrapped(condition, (Placement, "free", lambda real, placement: (real(placement), action())))


def signalled(rank, stop, signalled_rank):
    return _in_the_move(rank == signalled_rank, lambda: setattr(stop, "signal_number", signal.SIGTERM))


def copied(rank, stop, folder, copy):
    """The copy is what a kill would leave."""
    return _in_the_move(rank == 0, lambda: shutil.copytree(folder, copy))


def base_gone(rank, stop, folder):
    return faults.meddling(rank, stop, 1, "delete", folder)


def failing_rehearsals(rank, stop, bad_rank, numbers):
    count = SimpleNamespace(rehearsals=0)

    def rehearse(real, engine):
        count.rehearsals += 1
        if count.rehearsals in numbers:
            raise torch.OutOfMemoryError
        real(engine)

    return _wrapped(rank == bad_rank, (Engine, "rehearse", rehearse))


def bad_first_save(rank, stop, bad_rank, is_full):
    """The disk is full, or else it changes a byte."""
    pending = [True]

    def written(real, folder, *arguments):
        slices = real(folder, *arguments)
        if pending and pending.pop():
            if is_full:
                raise OSError(28, "No space left on device", str(folder))
            content = bytearray((path := folder / slices[0][2].file).read_bytes())
            content[-1] ^= 1
            path.write_bytes(content)
        return slices

    return _wrapped(rank == bad_rank, (run_folder, "write_slices", written))
