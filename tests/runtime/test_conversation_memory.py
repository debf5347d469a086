"""No mix of lengths exceeds the planned peak, and the plan is for the tokens that conversations really have."""

import json
import random
import re

import pytest

from mpipe.cli import main
from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.jobs.text_job import TextJob
from tests.support import conversations, nccl_rules
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

U = units(3)
SHAPE = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "max_position_embeddings": 4096}
SHAPE |= {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
STAGES = [rank(U[:4]), rank(U[4:])]
PLANS = {
    # With one planned micro-batch in flight, some updates have two.
    "one_micro_batch": (STAGES, {"micro_batch_size": 4, "overlap": True}),
    "small": (STAGES, {"overlap": True}),
    "deferring": ([rank(U[:4], deferred=3), rank(U[4:], deferred=3, recompute=U[4:6])], {"micro_batch_size": 2}),
    "groups": ([rank(U[:4], stream=U[1:4]), rank(U[4:])], {"group_size": 4}),
}
SEARCHED = {
    "searched": [],
    "shares": ["tensor_parallel=2", "precision=bf16"],
    "replicas": ["replicas=2", "dropout=0.1", "attention_dropout=0.1"],
    "lora": ["stages=2", "lora_rank=2", "train_on=all"],
}
PADDED = ["one_micro_batch", "small"]


def exchange(prompt, reply):
    return [{"role": "user", "content": " a" * prompt}, {"role": "assistant", "content": " a" * reply}]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder, pick = tmp_path_factory.mktemp("memory"), random.Random(0)
    (data := folder / "data").mkdir()
    short = [exchange(pick.randint(1, 9), pick.randint(1, 9)) for _ in range(50)]
    conversations.write(data / "train.jsonl", short + [exchange(1, 300)] * 7 + [exchange(300, 1)] * 7)
    conversations.write(data / "valid.jsonl", [exchange(0, 0)] * 200 + [exchange(1, 300)] * 9)
    model = conversations.make_model(folder / "model", **SHAPE)
    return [f"finetune_from_model={model}", f"data={data}", "tokens_per_sample=4096", "batch_size=8", "lr=1e-3"]


@pytest.fixture(scope="module")
def runs(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    common = [*words, "devices=cpu@64MiB,cpu@48MiB", "max_epoch=1", "no_save=true", "seed=3"]
    plans = {name: [write_plan(folder / f"{name}.yaml", ranks, **more)] for name, (ranks, more) in PLANS.items()}
    cases = {name: Case([*common, *own]) for name, own in (plans | SEARCHED).items()}
    cases |= {f"padded_{name}": Case([*common, *plans[name]], ("cannot_pack",)) for name in PADDED}
    return run_cases(folder, 2, cases)


@pytest.mark.parametrize("name", [*PLANS, *SEARCHED, *(f"padded_{name}" for name in PADDED)])
def test_the_peak_stays_within_the_plan_and_comes_near_it(runs, name):
    run = runs[name]
    for index, planned in enumerate(run.plan["ranks"]):
        if planned["units"]:
            peak = max(run.ranks[index].peak_bytes, *(line["peak_bytes"][index] for line in run.updates))
            assert (0.7 if name in PLANS else 0.4) <= peak / planned["peak_bytes"] <= 1


def test_an_update_beyond_the_planned_micro_batches_changes_nothing_else(runs):
    planned = re.search(r"about 1 micro-batch of up to ([\d,]+) packed", "".join(runs["one_micro_batch"].ranks[0].said))
    assert max(line["all_tokens"] for line in runs["one_micro_batch"].updates) > int(planned[1].replace(",", ""))
    for name in PLANS:
        assert runs[name].losses == pytest.approx(runs["small"].losses, rel=1e-4)
        assert nccl_rules.check(runs[name].calls) > 0


def test_the_plan_is_for_the_tokens_of_a_usual_update(runs, words, capsys):
    def tokens(plan):
        return plan["tokens_per_second"] * plan["seconds_per_update"]

    updates = runs["searched"].updates
    mean = sum(line["all_tokens"] for line in updates) / len(updates)
    assert tokens(runs["searched"].plan) == pytest.approx(mean, rel=0.01)
    assert main(["plan", *words, "devices=rtx-3090", "--json"]) == 0
    assert tokens(json.loads(capsys.readouterr().out)) == pytest.approx(mean, rel=0.01)


def test_a_limit_that_no_conversation_reaches_takes_no_memory(words):
    def workload(limit):
        recipe = load_recipe(None, split_words([*words, f"tokens_per_sample={limit}"], ())[1])
        return TextJob.draft(recipe, resuming=False).with_data(print).workload

    assert workload(4096) == workload(700) != workload(400)
