"""A very deep model or a very long sample gets its answer from a small amount of work."""

from collections import Counter

import pytest

from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.hardware.cards import CARDS
from mpipe.hardware.specs import parse_devices
from mpipe.jobs.text_job import TextJob
from mpipe.measure.catalogue import Catalogue, traits_of
from mpipe.measure.trace import Tracer
from mpipe.ops.loss import ChunkedLoss
from mpipe.planner.cost.profile import Probe
from mpipe.planner.search.stage_table import StageTable
from mpipe.planning.choice import choose_plan
from mpipe.planning.no_fit import NoFitError


def job_of(name, *words):
    recipe = load_recipe(name, split_words(["finetune_from_model=null", *words], ())[1])
    return TextJob.draft(recipe, resuming=False, only_plans=True)


def suggestions(job):
    cards = Catalogue(parse_devices("titan-rtx,rtx-2080-ti"), job.recipe.settings)
    with pytest.raises(NoFitError) as refusal:
        choose_plan(job, cards, lambda work: work())
    return refusal.value.details["suggestions"]


def counted(monkeypatch, owner, name):
    """Returns a list that grows with each call. A mock would keep the arguments, and so change the peaks."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or method(*given))
    return calls


@pytest.mark.parametrize("card", ["rtx-3090", "p100"])
def test_repeating_the_chunks_of_the_loss_gives_the_trace_of_running_them_all(card, monkeypatch):
    workload = job_of("gpt2", "tokens_per_sample=3700").workload

    def traced():
        trace = Tracer(workload, "fp16", traits_of(CARDS[card])).trace(Probe("head", 1, 50257))
        return Counter(trace.forward), Counter(trace.backward), trace.sizes

    repeated = traced()
    monkeypatch.setattr("mpipe.measure.loss_chunks._FEW_CHUNKS", 2**30)
    assert repeated == traced()


@pytest.mark.slow
def test_a_million_tokens_are_refused_without_running_every_chunk_of_the_loss(monkeypatch):
    chunks = counted(monkeypatch, ChunkedLoss, "_chunk")
    found = suggestions(job_of("gpt2", "tokens_per_sample=1000000", "host_memory=32GiB"))
    assert len(chunks) < 200, "one trace has 1,954"
    lengths = [words for words in found if any(word.startswith("tokens_per_sample=") for word in words)]
    assert lengths == [["tokens_per_sample=500000"]], "a shorter length with further changes is no other remedy"


@pytest.mark.slow
def test_512_layers_are_refused_without_weighing_what_to_recompute(monkeypatch):
    tables, choices = (counted(monkeypatch, StageTable, name) for name in ("__init__", "_cheapest"))
    found = suggestions(job_of("gpt2_xl", "decoder_layers=512", "host_memory=32GiB"))
    assert ["decoder_layers=64"] in found
    assert len(tables) < 200
    assert not choices
