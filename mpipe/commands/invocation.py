"""What each command does, once its command line has been read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from mpipe.commands.doctor import doctor
from mpipe.commands.export import export
from mpipe.commands.inference import evaluate, generate, inference_recipe
from mpipe.config.recipe import Recipe
from mpipe.data.store.tokens import locate_data
from mpipe.errors import UserError
from mpipe.hardware.device import DTYPES
from mpipe.hardware.specs import parse_devices
from mpipe.jobs.text_job import TextJob, check_recipe, prepare
from mpipe.measure.catalogue import Catalogue
from mpipe.planning.choice import Devices, Once, choose_plan, refuse_the_hopeless
from mpipe.planning.no_fit import NoFitError
from mpipe.planning.what_if import WhatIf, length_words
from mpipe.report import page
from mpipe.report.display import say
from mpipe.report.plan_table import describe_plan
from mpipe.training.trainer import train
from mpipe.workers.signals import StopRequest
from mpipe.workers.supervision import run_on_workers
from mpipe.workers.worker import Worker


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    """The whole command line, for starting workers with."""
    recipe: Recipe
    arguments: dict[str, str]
    flags: frozenset[str]
    stop: StopRequest
    report: Callable[[UserError], None]

    def required(self, name: str, example: str) -> str:
        if not self.arguments.get(name):
            raise UserError(f"{name}= is missing: mpipe {self.words[0]} {example}.")
        return self.arguments[name]

    def on_workers(self, command: Callable[[Worker, Recipe], int], recipe: Recipe | None = None) -> int:
        return run_on_workers(
            command, recipe or self.recipe, ["-P", "-m", "mpipe", *self.words], self.stop, self.report
        )


def run_train(call: Invocation) -> int:
    check_recipe(call.recipe)
    return call.on_workers(train)


def run_plan(call: Invocation) -> int:
    recipe, setting = call.recipe, call.recipe.settings.parallel.devices
    check_recipe(recipe)

    def show(devices: Devices, once: Once, is_first: bool) -> int:
        for note in recipe.notes(len(devices.labels)) if is_first else ():
            say(note, "stderr")
        job = once(lambda: TextJob.draft(recipe, resuming=False))
        once(lambda: job.architecture)
        if job.plan_depends_on_data:
            refuse_the_hopeless(job, devices, once)
            job = once(lambda: job.with_data(lambda text: say(text, "stderr")))
        extra, remark = _longest(job, devices, once) if "--longest" in call.flags else ({}, "")
        try:
            planned = choose_plan(job, devices, once)
        except NoFitError as error:
            error.args, error.details = (f"{error}{remark}",), {**error.details, **extra}
            raise
        if out := call.arguments.get("out"):
            text = page.render(f"A plan for {recipe.name}", planned.plan, planned.forecast, planned.costs)
            once(lambda: Path(out).expanduser().write_text(text, encoding="utf-8"))
        if is_first and "--json" in call.flags:
            say(json.dumps(planned.document | extra))
        elif is_first:
            say(describe_plan(planned.plan, planned.forecast, planned.costs) + remark)
        return 0

    def on_worker(worker: Worker, _: Recipe) -> int:
        return show(worker.devices, worker.world.once, worker.world.rank == 0)

    if setting != "auto" and not (specs := parse_devices(setting))[0].is_real:
        return show(Catalogue(specs, recipe.settings), lambda work: work(), is_first=True)
    return call.on_workers(on_worker)


def _longest(job: TextJob, devices: Devices, once: Once) -> tuple[dict[str, int | None], str]:
    """As a field of the JSON, and as a line of text."""
    outline = devices.outline()
    length = once(lambda: WhatIf(job.without_data(), outline, devices.traits).longest_sample())
    remark = f"The longest samples that fit: {' '.join(length_words(job, length))}" if length else "No length fits."
    return {"longest_tokens_per_sample": length}, f"\n{remark}"


def run_prepare(call: Invocation) -> int:
    prepare(call.recipe, call.arguments.get("out"), say)
    return 0


def run_eval(call: Invocation) -> int:
    recipe = inference_recipe(call.recipe, call.required("checkpoint", "checkpoint=X data=D"))
    locate_data(recipe.settings.task.data)
    return call.on_workers(partial(evaluate, as_json="--json" in call.flags), recipe)


def run_generate(call: Invocation) -> int:
    recipe = inference_recipe(call.recipe, call.required("checkpoint", "checkpoint=X prompt=TEXT"))
    return call.on_workers(partial(generate, prompt=call.arguments.get("prompt", "")), recipe)


def run_export(call: Invocation) -> int:
    checkpoint, out = (call.required(name, "checkpoint=X out=DIR") for name in ("checkpoint", "out"))
    dtype = _export_type(call)
    if idle := sorted(call.recipe.typed - {"precision", "tokenizer", "data"}):
        say(f"Note: export has no use for {', '.join(idle)}.")
    export(checkpoint, Path(out), say, call.recipe.settings.task.tokenizer or _dictionary_in(call.recipe), dtype)
    return 0


def _export_type(call: Invocation) -> torch.dtype | None:
    """`precision=` means the same as `dtype=` here. With neither, or `auto`, every tensor keeps its type."""
    asked = {call.recipe.settings.common.precision} if "precision" in call.recipe.typed else set[str]()
    names = sorted((asked | {call.arguments.get("dtype", "auto")}) - {"auto"})
    types = [dtype for name, dtype in DTYPES.items() if name in names]
    if len(names) > 1 or len(types) < len(names):
        raise UserError(f"An export has one dtype, of {', '.join(DTYPES)}, not {' and '.join(names)}.")
    return next(iter(types), None)


def _dictionary_in(recipe: Recipe) -> str | None:
    path = Path(recipe.settings.task.data or "").expanduser() / "dict.txt"
    return str(path) if recipe.settings.task.data and path.is_file() else None


COMMANDS: dict[str, Callable[[Invocation], int]] = {
    "train": run_train,
    "plan": run_plan,
    "prepare": run_prepare,
    "eval": run_eval,
    "generate": run_generate,
    "export": run_export,
    "doctor": lambda call: call.on_workers(doctor),
}
