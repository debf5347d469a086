"""`mpipe eval` and `mpipe generate`: a frozen model, planned and split like any other."""

import json
import math
import sys
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from mpipe.checkpoint.directory import find_checkpoint
from mpipe.checkpoint.manifest import Manifest, read_manifest
from mpipe.config.keys import find_key
from mpipe.config.recipe import Recipe
from mpipe.data.store.text import Text
from mpipe.errors import SharedError, UserError
from mpipe.interop.fairseq.checkpoint import FairseqCheckpoint
from mpipe.jobs.pretrained import pretrained_architecture
from mpipe.jobs.text_job import TextJob
from mpipe.report.display import Display, PlainDisplay, Verbatim, printable
from mpipe.report.metrics import perplexity
from mpipe.runtime.engine import Engine
from mpipe.training.rehearsal import fit_engine
from mpipe.training.sampling import continuation, pieces_of_text
from mpipe.training.startup import load_weights
from mpipe.workers.check_up import check_up
from mpipe.workers.worker import Worker

_USUAL_LENGTH = 1024
_SAMPLES_AS_IN_TRAINING = ("tokens_per_sample", "sample_break_mode", "add_bos_token", "text_key", "bpe", "data")


def inference_recipe(recipe: Recipe, checkpoint: str) -> Recipe:
    """What was not typed is as in the checkpoint's own training, where that is known."""
    positions = pretrained_architecture(checkpoint).max_positions
    values: dict[str, Any] = {"tokens_per_sample": min(positions or _USUAL_LENGTH, _USUAL_LENGTH)}
    if manifest := _manifest(checkpoint):
        values |= {key: value for key in _SAMPLES_AS_IN_TRAINING if (value := manifest.setting("task", key))}
    elif (fairseq := FairseqCheckpoint.find(checkpoint)) and fairseq.tokens_per_sample:
        values["tokens_per_sample"] = fairseq.tokens_per_sample
    values = {key: value for key, value in values.items() if key not in recipe.typed}
    # The planner sizes the micro-batches, whatever a batch is said to be.
    values |= {"finetune_from_model": checkpoint, "batch_size": 1, "max_tokens": None}
    return replace(recipe.with_overrides({find_key(key): value for key, value in values.items()}), typed=recipe.typed)


def evaluate(worker: Worker, recipe: Recipe, as_json: bool) -> int:
    world, tell = worker.world, partial(worker.say, stream="stderr")
    for note in recipe.remarks:
        tell(note)
    job = world.once_per_machine(lambda: _with_subset(TextJob.for_inference(recipe), worker))
    words = world.once(job.evaluation_words)
    if not world.once(lambda: job.evaluation_batch().target_count):
        raise SharedError(f"{job.data} has no token to score: all that it would predict is padding.")
    engine, first_rank = _start(worker, job)
    batch, display = job.evaluation_batch(), Display()
    if world.rank == first_rank:
        display = PlainDisplay([], [], 0.0, True, 1, stream="stderr")
    with closing(display), worker.stop.deferred():
        display.begin("scoring")
        objective = engine.evaluate(batch, display.progress)
    if objective is None:
        return worker.stopped_status()
    if not math.isfinite(loss := objective.mean):
        raise SharedError(f"The loss is {loss}. If the model ran in fp16, try precision=bf16 or fp32.")
    scores = {"loss": loss, "loss_bits": loss / math.log(2), "perplexity": perplexity(loss)}
    counts = {"tokens": batch.target_count}
    line = "{tokens:,} tokens | loss {loss:.4f} nats, {loss_bits:.4f} bits | perplexity {perplexity:.2f}"
    if words:
        scores["word_perplexity"], counts["words"] = perplexity(loss * batch.target_count / words), words
        line += " | {words:,} words, perplexity {word_perplexity:.2f} a word"
    worker.say(json.dumps(scores | counts) if as_json else line.format(**scores, **counts))
    return 0


def generate(worker: Worker, recipe: Recipe, prompt: str) -> int:
    world, options = worker.world, recipe.settings.generation
    tell = partial(worker.say, stream="stderr")
    job = world.once_per_machine(lambda: TextJob.for_inference(recipe).with_tokenizer(tell).with_base_files(tell))
    ids = world.once(lambda: job.encode_prompt(prompt))
    context = min(len(ids) + options.max_new_tokens, job.architecture.max_positions or 2**63)
    if "tokens_per_sample" in recipe.typed:
        context = min(context, recipe.settings.task.tokens_per_sample)
    if len(ids) > context:
        tell(f"The prompt has {len(ids):,} tokens, and the model sees the last {context:,}.")
    for warning in job.length_warnings(context):
        tell(warning)
    one_text = {find_key("tokens_per_sample"): context, find_key("replicas"): 1}
    engine, _ = _start(worker, replace(job, recipe=recipe.with_overrides(one_text), keeps_keys=True))
    with worker.stop.deferred():
        tokens = continuation(engine, world, ids, options, recipe.settings.common.seed, context, cached=True)
        for piece in chain([prompt], pieces_of_text(job.encoder(), ids, tokens, job.stop_ids)):
            worker.say(printable(piece) if sys.stdout.isatty() else Verbatim(piece), end="")
        worker.say("")
        return worker.stopped_status()


def _manifest(checkpoint: str) -> Manifest | None:
    folder = find_checkpoint(checkpoint)
    return read_manifest(folder) if folder else None


def _with_subset(job: TextJob, worker: Worker) -> TextJob:
    """A plain text is scored whole, unless the model was trained on it."""
    recipe, tell = job.recipe, partial(worker.say, stream="stderr")
    manifest = _manifest(recipe.settings.checkpoint.finetune_from_model or "")
    if recipe.settings.task.data is None and not manifest:
        raise UserError("Say what to score: mpipe eval checkpoint=X data=D.")
    job = job.with_tokenizer(tell)
    if manifest and isinstance(job.data, Text):
        as_trained = replace(job, text_format=manifest.text_format)
        with suppress(UserError):  # A text that could not be trained on can still be scored.
            job = as_trained if manifest.data.startswith(as_trained.training_fingerprint(tell)) else job
        if job is as_trained and "gen_subset" not in recipe.typed:
            job = replace(job, recipe=recipe.with_overrides({find_key("gen_subset"): "valid"}))
    job = job.with_data(tell)
    tell(f"Scoring {job.evaluated_part} {job.data}, {recipe.settings.task.tokens_per_sample:,} tokens at a time.")
    return job


def _start(worker: Worker, job: TextJob) -> tuple[Engine, int]:
    """With the first rank that has work."""
    check_up(worker, "stderr")
    planned, engine = fit_engine(worker, job, partial(worker.say, stream="stderr"))
    load_weights(worker, job, engine)
    worker.world.heartbeat.begin("inference")
    return engine, planned.plan.ranks[0]
