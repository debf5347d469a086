"""mpipe, planned and run by the code that `mpipe train` uses."""

import time
from collections.abc import Sequence
from itertools import count

import yaml

from benchmarks.peers.setting import LR, SAMPLES, Inside, Setting, Update
from mpipe.config.keys import split_words
from mpipe.config.recipe import Recipe, load_recipe
from mpipe.data.batching.order import Position
from mpipe.jobs.text_job import TextJob
from mpipe.planner.cost.simulate import busy_seconds
from mpipe.planner.plan import Plan
from mpipe.planning.choice import correction_for
from mpipe.training.rehearsal import fit_engine
from mpipe.training.startup import load_weights
from mpipe.workers.worker import Worker


def recipe_for(setting: Setting, words: Sequence[str] = ()) -> Recipe:
    shape, caps = setting.shape, setting.budgets or (None, None)
    devices = ",".join(f"{device}@{cap}" if cap else device for device, cap in zip(setting.devices, caps))
    common = [
        f"finetune_from_model={setting.folder / 'model'}",
        f"data={setting.folder / 'data'}",
        f"devices={devices}",
    ]
    common += [f"tokens_per_sample={shape.length}", f"batch_size={SAMPLES}", f"precision={shape.precision}"]
    return load_recipe(None, split_words([*common, "optimizer=adamw", *words], ())[1])


def by_hand(
    setting: Setting, worker: Worker, units: Sequence[Sequence[str]], size: int, shares: Sequence[int] = (1,)
) -> list[str]:
    """With two `shares`, each rank is a replica. The end of a pipeline defers weight gradients."""
    path = setting.folder / "plan.yaml"
    replicas = [{"micro_batch_size": size, "overlap": True, "samples": n, "state_share": n} for n in shares]
    ranks = [
        {"units": list(own), "replica": rank % len(shares), "deferred": 0 if "embed" in own else 2}
        for rank, own in enumerate(units)
    ]
    plan = {"replicas": replicas, "ranks": ranks}
    worker.world.once(lambda: path.write_text(yaml.safe_dump(plan)))
    return [f"plan={path}"]


def mpipe(setting: Setting, worker: Worker, words: Sequence[str], inside: Inside, muted: bool = False) -> Update:
    """If `muted`, nothing is sent, which shows what the machine allows."""
    job = worker.world.once_per_machine(
        lambda: TextJob.draft(recipe_for(setting, words), resuming=False).with_data(print)
    )
    planned, engine = fit_engine(worker, job, lambda _: None)
    load_weights(worker, job, engine)
    batch, numbers, correction = job.training.take(Position())[0], count(1), correction_for(planned, job)
    inside.plan = _describe(planned.plan)

    @worker.transport.muted() if muted else lambda work: work
    def update() -> float:
        start = time.perf_counter()
        gradients = engine.compute_gradients(batch, 0, 1.0, lambda _: None)
        assert gradients is not None
        engine.step(next(numbers), LR, gradients.factor, 0)
        spans = engine.spans()
        busy, ends = worker.world.gather_numbers([busy_seconds(spans), spans[-1].stop if spans else 0.0])
        seconds = time.perf_counter() - start
        inside.shares.append([*(each / seconds for each in busy), 1 - max(ends) / seconds])
        if correction and (better := correction.better_plan(busy, SAMPLES)):
            engine.share_samples(better[0])
            inside.plan = _describe(better[0])
        return gradients.loss / 2

    return update


def _describe(plan: Plan) -> str:
    stages = [stage for replica in plan.replicas for stage in replica.stages]
    held = " + ".join(f"{len(stage.units)} on {'/'.join(map(str, stage.ranks))}" for stage in stages)
    cuts = " + ".join(f"{n} by {each.micro_batch_size}" for n, each in zip(plan.split(SAMPLES), plan.replicas))
    offloads, defers = (any(getattr(stage, name) for stage in stages) for name in ("residencies", "deferred"))
    return f"units {held}, samples {cuts}{', offload' * offloads}{', deferred' * defers}"
