"""Runs many training cases in one set of worker processes, and reports what each rank saw."""

import gc
import hashlib
import importlib
import json
import math
import os
import pickle
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import yaml

from mpipe.commands.eval import evaluate
from mpipe.commands.generate import generate
from mpipe.commands.inference import inference_recipe
from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.world import RankInfo, World
from mpipe.errors import SharedError
from mpipe.hardware.device import Device
from mpipe.hardware.devices import local_devices, take_cores
from mpipe.hardware.disk import ScratchFile
from mpipe.hardware.meter import on_host
from mpipe.jobs.sequential_job import SequentialJob
from mpipe.runtime.engine import Engine
from mpipe.training.run_folder import RunFolder
from mpipe.training.trainer import Trainer, train
from mpipe.workers.signals import StopRequest
from mpipe.workers.worker import Worker
from tests.support import faults, interpreter, own_layers, timings
from tests.support.nccl_rules import recording

ROOT = Path(__file__).parents[2]


@dataclass
class Case:
    words: list
    fault: tuple = ()
    """A context manager or the name of one in `faults`, and its arguments."""
    watch: bool = False
    """Keep every update's raw gradients, and digests of what tensor-parallel ranks must agree on."""
    command: str = "train"
    layers: str | None = None
    """The function in `own_layers` that gives a model to train in place of the decoder."""
    timed: bool = False
    """Plan by measured times, as a real run does. Most cases hold on any plan, and get made-up ones."""
    imports: tuple = ()
    """Modules that register something, which the workers import first."""


@dataclass
class Seen:
    calls: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    """For each update, the rows that this rank owns: (name, first row, values)."""
    shared_digests: list = field(default_factory=list)
    stream_digest: str = ""
    error: str | None = None
    details: dict = field(default_factory=dict)
    status: int | None = None
    peak_bytes: int = 0
    said: list = field(default_factory=list)
    saves: list = field(default_factory=list)
    disk_bytes: int = 0
    pinned_bytes: int = 0
    """These two count what was allocated for the engine."""
    written_bytes: int = 0
    """To the disk, in all updates."""


@dataclass
class Run:
    folder: Path
    ranks: list

    @property
    def lines(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def updates(self):
        assert self.error is None, self.error
        return [line for line in self.lines if "loss" in line]

    @property
    def losses(self):
        return [line["loss"] for line in self.updates]

    @property
    def plan(self):
        assert self.error is None, self.error
        return yaml.safe_load((self.folder / "plan.yaml").read_text())

    @property
    def error(self):
        return self.ranks[0].error if self.ranks else None

    @property
    def calls(self):
        return [rank.calls for rank in self.ranks]

    def gradients(self, update):
        rows = sorted((entry for rank in self.ranks for entry in rank.gradients[update]), key=lambda entry: entry[:2])
        names = dict.fromkeys(name for name, _, _ in rows)
        return {name: torch.cat([values for other, _, values in rows if other == name]) for name in names}


def run_cases(folder, size, cases, environments=None, timeout=840):
    """Cases run in order. Each has a run folder named after it, unless it sets its own `save_dir`."""
    exchange = folder / f"workers-{time.monotonic_ns()}"
    exchange.mkdir(parents=True)
    for name, case in cases.items():
        case.words = [f"save_dir={folder / name}", *map(str, case.words)]
    (exchange / "cases").write_bytes(pickle.dumps(cases))
    with ExitStack() as stack, (exchange / "log").open("w") as log:
        workers = []
        for rank in range(size):
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (environments or {}).get(rank, {})
            command = [sys.executable, "-m", "tests.support.workers", str(exchange), str(rank), str(size)]
            workers.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].kill)
        deadline = time.monotonic() + timeout
        while None in (statuses := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
            if any(statuses):
                break
            time.sleep(0.1)
    assert statuses == [0] * size, f"statuses {statuses}\n{(exchange / 'log').read_text()[-6000:]}"
    seen = [pickle.loads((exchange / f"seen-{rank}").read_bytes()) for rank in range(size)]
    return {name: Run(_recipe(case).save_dir, [own[name] for own in seen]) for name, case in cases.items()}


def _recipe(case):
    for module in case.imports:
        importlib.import_module(module)
    arguments, overrides = split_words(case.words, ["recipe", "checkpoint", "prompt"])
    recipe = load_recipe(arguments.get("recipe"), overrides)
    return recipe if case.command == "train" else inference_recipe(recipe, arguments["checkpoint"])


def _run_command(case, worker, recipe):
    if case.layers:
        with on_host():
            given = getattr(own_layers, case.layers)()
        return train(worker, recipe, partial(SequentialJob.settle, given))
    if case.command == "generate":
        return generate(worker, recipe, split_words(case.words, ["checkpoint", "prompt"])[0]["prompt"])
    return train(worker, recipe) if case.command == "train" else evaluate(worker, recipe, as_json=True)


def _digest(tensor):
    return hashlib.sha1(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()


def _watch(seen, stack):
    step, compute = Engine.step, Engine.compute_gradients
    factors = []

    def note_stream(unit, inputs, output):
        with on_host():
            seen.stream_digest = hashlib.sha1((seen.stream_digest + _digest(output)).encode()).hexdigest()

    def watched_compute(engine, *arguments):
        hooks = [
            unit.register_forward_hook(note_stream)
            for unit in engine.units
            if isinstance(unit, torch.nn.Module) and unit.name != "head"
        ]
        gradients = compute(engine, *arguments)
        factors.append(gradients and gradients.factor)
        for hook in hooks:
            hook.remove()
        return gradients

    def watched_step(engine, *arguments):
        with on_host():
            slots = engine.parameters.slots.items()
            seen.gradients.append([(p.spec.name, p.rows.start, s.grad.float().cpu() * factors[-1]) for p, s in slots])
        step(engine, *arguments)
        with on_host():
            shared = [piece for piece in engine.pieces if len(piece.holders) > 1 and dist.get_rank() in piece.holders]
            seen.shared_digests.append({(p.spec.name, p.rows): _digest(engine.parameters.weight(p)) for p in shared})

    stack.enter_context(mock.patch.object(Engine, "compute_gradients", watched_compute))
    stack.enter_context(mock.patch.object(Engine, "step", watched_step))


def _count_offload(seen, stack):
    def noting(owner, name, note):
        real = getattr(owner, name)
        stack.enter_context(mock.patch.object(owner, name, lambda *a, **k: (note(*a), real(*a, **k))[1]))

    def add(name, size):
        setattr(seen, name, getattr(seen, name) + size)

    def restart(*names):
        return lambda *_: [setattr(seen, name, 0) for name in names]

    noting(Engine, "__init__", restart("disk_bytes", "pinned_bytes"))
    noting(Trainer, "run", restart("written_bytes"))
    noting(Device, "pinned", lambda _, elements, dtype: add("pinned_bytes", elements * dtype.itemsize))
    noting(ScratchFile, "zeros", lambda _, shape, dtype: add("disk_bytes", math.prod(shape) * dtype.itemsize))
    noting(ScratchFile, "write", lambda _, offset, values: add("written_bytes", values.nbytes))


def _run_case(world, name, case):
    seen, recipe, stop = Seen(), _recipe(case), StopRequest()
    spec = local_devices(recipe.settings.parallel.devices, world.size)[world.rank]
    with ExitStack() as stack:
        seen.calls = stack.enter_context(recording())
        stack.enter_context(
            mock.patch("mpipe.workers.worker.say", side_effect=lambda text, *_: (seen.said.append(text), print(text)))
        )
        save = RunFolder.save
        stack.enter_context(
            mock.patch.object(RunFolder, "save", lambda *a: (seen.saves.append(a[1].update), save(*a))[1])
        )
        _count_offload(seen, stack)
        if recipe.settings.common.kernels == "fused":
            stack.enter_context(interpreter.sped_up())
        if not case.timed:
            stack.enter_context(timings.made_up(name, world.rank))
        if case.fault:
            fault, *arguments = case.fault
            stack.enter_context((fault if callable(fault) else getattr(faults, fault))(world.rank, stop, *arguments))
        if case.watch:
            _watch(seen, stack)
        try:
            worker = Worker.start(world, spec, recipe, stop)
            stack.callback(worker.transport.close)
            with worker.device.enforcing():
                seen.status = _run_command(case, worker, recipe)
            seen.peak_bytes = worker.device.take_peak_bytes()
        except SharedError as error:
            seen.error, seen.details = str(error), dict(error.details)
    return seen


def _main(exchange, rank, size):
    take_cores(local_devices("cpu")[0], rank, size)
    torch.set_num_threads(1)  # The models are tiny, and threads that wait for each other crawl on a busy machine.
    world = World(RankInfo(rank, size, 0, rank, size), dist.FileStore(str(exchange / "store"), size), Heartbeat())
    seen = {}
    gc.freeze()  # Each collection would otherwise walk all of torch.
    for name, case in pickle.loads((exchange / "cases").read_bytes()).items():
        print(f"rank {rank}: {name}", flush=True)
        seen[name] = _run_case(world, name, case)
        gc.collect()
    (exchange / f"seen-{rank}").write_bytes(pickle.dumps(seen))
    world.gather(None)
    world.close()


if __name__ == "__main__":
    from tests.support import workers  # So that what is pickled names this module, not `__main__`.

    workers._main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
