"""Runs `mpipe.fit` from inside a user's script, whose further runs are the workers."""

import os
import signal
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from mpipe.config.keys import find_key
from mpipe.config.recipe import Recipe
from mpipe.errors import UserError
from mpipe.hardware import host
from mpipe.hardware.devices import local_devices
from mpipe.jobs.sequential_job import Ingredients, SequentialJob
from mpipe.model.sequential.layers import generators_restored
from mpipe.training.trainer import train
from mpipe.workers import launch
from mpipe.workers.signals import STOP_SIGNALS, Interrupted, StopRequest, stop_with_launcher
from mpipe.workers.supervision import run_on_workers

# A script may call `fit` more than once. The workers that one call starts pass over those before it.
_WANTED_VARIABLE, _FOLDER_VARIABLE = "MPIPE_WANTED_CALL", "MPIPE_SAVE_DIR"


def fit_in_script(given: Ingredients, recipe: Recipe) -> Path:
    """Trains, and returns in the process that the user started. A worker that mpipe started ends here."""
    call = str(launch.count_call())
    is_started = launch.was_started_by_mpipe()
    if is_started:  # The script may name its folder after the time of day, so the launcher's counts.
        recipe = recipe.with_overrides({find_key("save_dir"): os.environ[f"{_FOLDER_VARIABLE}_{call}"]})
        if call != os.environ[_WANTED_VARIABLE]:
            return recipe.save_dir
    os.environ.update({_WANTED_VARIABLE: call, f"{_FOLDER_VARIABLE}_{call}": str(recipe.save_dir)})
    devices = len(local_devices(recipe.settings.parallel.devices, launch.torchrun_workers()))
    if devices > launch.torchrun_workers() == 1 and not is_started and not _is_a_script():
        raise UserError("Several devices need a script, which each worker runs again. In a notebook, use mpipe.pipe.")
    stop, errors = StopRequest(), list[UserError]()
    is_alone = devices == 1 and not launch.under_torchrun()

    def report(error: UserError) -> None:
        errors.append(error) if is_alone else print(f"mpipe: {error}", file=sys.stderr, flush=True)

    with ExitStack() as undo:
        for number in STOP_SIGNALS:
            undo.callback(signal.signal, number, signal.getsignal(number))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(host.pin_process, [cpu for core in host.usable_cores() for cpu in core])
        undo.enter_context(generators_restored())
        undo.enter_context(torch.enable_grad())
        try:
            stop.listen()
            stop_with_launcher()
            command = partial(train, settle=partial(SequentialJob.settle, given))
            status = run_on_workers(command, recipe, sys.orig_argv[1:], stop, report)
        except Interrupted as interruption:
            status = interruption.exit_status
    if errors:
        raise UserError(str(errors[0]))
    if status or is_started:
        raise SystemExit(status)
    return recipe.save_dir


def _is_a_script() -> bool:
    return "ipykernel" not in sys.modules and (
        (hasattr(sys.modules["__main__"], "__file__") and os.path.isfile(sys.argv[0])) or sys.argv[0] == "-c"
    )
