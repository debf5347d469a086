"""`mpipe generate` continues a prompt, or replies to it."""

import sys
from dataclasses import replace
from functools import partial
from itertools import chain

from mpipe.commands.inference import inference_job, inference_recipe, start_engine
from mpipe.commands.invocation import Invocation
from mpipe.config.keys import find_key
from mpipe.config.recipe import Recipe
from mpipe.report.display import Verbatim, printable
from mpipe.training.sampling import continuation, pieces_of_text
from mpipe.workers.worker import Worker


def run(call: Invocation) -> int:
    recipe = inference_recipe(call.recipe, call.required("checkpoint", "checkpoint=X prompt=TEXT"))
    return call.on_workers(partial(generate, prompt=call.arguments.get("prompt", "")), recipe)


def generate(worker: Worker, recipe: Recipe, prompt: str) -> int:
    world, log, options = worker.world, worker.log, recipe.settings.generation
    job = world.once_per_machine(lambda: inference_job(recipe).with_tokenizer(log).with_base_files(log))
    ids, stop_ids, is_message = world.once(lambda: job.prompt(prompt))
    if is_message:
        log("The prompt is a user's message in the model's chat template. raw_prompt=true gives it as it is.")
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
        tokens = continuation(
            engine, world, ids, options, recipe.settings.common.seed, context, job.architecture.can_pack
        )
        pieces = pieces_of_text(job.encoder(), [] if is_message else ids, tokens, stop_ids)
        for piece in pieces if is_message else chain([prompt], pieces):
            worker.say(printable(piece) if sys.stdout.isatty() else Verbatim(piece), end="")
        worker.say("")
        return worker.stopped_status()
