"""`mpipe generate` continues a prompt."""

import sys
from dataclasses import replace
from functools import partial
from itertools import chain

from mpipe.commands.inference import inference_recipe, start_engine
from mpipe.commands.invocation import Invocation
from mpipe.config.keys import find_key
from mpipe.config.recipe import Recipe
from mpipe.jobs.text_job import TextJob
from mpipe.report.display import Verbatim, printable
from mpipe.training.sampling import continuation, pieces_of_text
from mpipe.workers.worker import Worker


def run(call: Invocation) -> int:
    recipe = inference_recipe(call.recipe, call.required("checkpoint", "checkpoint=X prompt=TEXT"))
    return call.on_workers(partial(generate, prompt=call.arguments.get("prompt", "")), recipe)


def generate(worker: Worker, recipe: Recipe, prompt: str) -> int:
    world, log, options = worker.world, worker.log, recipe.settings.generation
    job = world.once_per_machine(lambda: TextJob.for_inference(recipe).with_tokenizer(log).with_base_files(log))
    ids = world.once(lambda: job.encode_prompt(prompt))
    context = min(len(ids) + options.max_new_tokens, job.architecture.max_positions or 2**63)
    if "tokens_per_sample" in recipe.typed:
        context = min(context, recipe.settings.task.tokens_per_sample)
    if len(ids) > context:
        log(f"The prompt has {len(ids):,} tokens, and the model sees the last {context:,}.")
    for warning in job.length_warnings(context):
        log(warning)
    one_text = {find_key("tokens_per_sample"): context, find_key("replicas"): 1}
    engine, _ = start_engine(worker, replace(job, recipe=recipe.with_overrides(one_text), keeps_keys=True))
    with worker.stop.deferred():
        tokens = continuation(engine, world, ids, options, recipe.settings.common.seed, context, cached=True)
        for piece in chain([prompt], pieces_of_text(job.encoder(), ids, tokens, job.stop_ids)):
            worker.say(printable(piece) if sys.stdout.isatty() else Verbatim(piece), end="")
        worker.say("")
        return worker.stopped_status()
