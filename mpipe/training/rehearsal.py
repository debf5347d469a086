"""Tries a plan on the devices before any weights are loaded, and plans again if memory runs out."""

import gc
import re
from functools import partial

import torch

from mpipe.errors import Say, SharedError
from mpipe.jobs.job import Job
from mpipe.planner.cost.predict import Forecast
from mpipe.planning.choice import choose_plan
from mpipe.report.plan_table import describe_plan
from mpipe.runtime.engine import Engine
from mpipe.utils.sizes import format_bytes
from mpipe.workers.worker import Worker

# What is left of its predicted peak for a rank that ran out, each time in turn.
_SHARES_OF_PEAK = (0.9, 0.8, 0.7, 0.5)


def fit_engine(worker: Worker, job: Job, say: Say) -> tuple[Forecast, Engine]:
    """Returns a plan that has been rehearsed, and its engine, whose weights are all zero."""
    world, devices = worker.world, worker.devices
    say("Measuring the devices.")
    for share in (*_SHARES_OF_PEAK, None):
        world.heartbeat.begin("measuring and planning")
        planned = choose_plan(job, devices, world.once)
        say(describe_plan(planned))
        engine, failed = rehearsed_engine(worker, job, planned, say)
        if engine:
            return planned, engine
        what = f"Rank {failed[0]} ({devices.labels[failed[0]]}) ran out of memory in the rehearsal"
        if share is None or job.recipe.settings.parallel.plan:
            break
        ceilings = {rank: int(share * planned.ranks[rank].peak_bytes) for rank in failed}
        say(f"{what}. Planning again, with {format_bytes(ceilings[failed[0]])} for it.")
        devices.lower_budgets(ceilings)
    remedy = "Leave plan= out" if job.recipe.settings.parallel.plan else "Free the device of other programs"
    raise SharedError(f"{what}. {remedy}, or give the device a lower cap.")


def rehearsed_engine(worker: Worker, job: Job, planned: Forecast, say: Say) -> tuple[Engine | None, list[int]]:
    """Returns the plan's engine or, on every rank, None and the ranks that ran out of memory."""
    world = worker.world
    world.heartbeat.begin("the rehearsal")
    engine = world.on_every_rank(partial(_rehearse, worker, job, planned))
    outcomes = world.gather((engine is None, worker.device.pinning_failed))
    if failed := [rank for rank, (has_failed, _) in enumerate(outcomes) if has_failed]:
        del engine
        gc.collect()  # The failed pass's frames hold its tensors.
        worker.device.release_cache()
        return None, failed
    if any(is_pageable for _, is_pageable in outcomes):
        say("Warning: host memory could not be pinned, so offloading copies will not overlap compute.")
    return engine, []


def _rehearse(worker: Worker, job: Job, planned: Forecast) -> Engine | None:
    """Returns None if this rank ran out of memory."""
    device = worker.device
    try:
        engine = Engine(planned, job.build_unit, worker.transport, worker.stop.is_set)
        if device.is_metered:  # Any other gets no error to catch.
            engine.rehearse()
            engine.synchronize()
    except RuntimeError as error:
        # cuBLAS and the driver take memory of their own, and report its lack in their own ways.
        if not (isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", str(error))):
            raise
        device.synchronize()  # Copies may still be using what is about to be freed.
        return None
    return engine
