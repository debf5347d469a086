"""Masked, packed training on two workers, against a plain loop over single conversations."""

import json
from functools import cache

import pytest

from mpipe.cli import main
from mpipe.commands.export import export
from tests.support import conversations, families, layouts, nccl_rules, oracle
from tests.support.chat_templates import CHATML, GEMMA_3, unmarked
from tests.support.families import CONFIGS, FFN, LAYERS
from tests.support.oracle import worst_error
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
U = units(LAYERS)
# A sliding window and rotary positions; learned positions.
MODELS = {"qwen": CONFIGS["qwen2_yarn"], "gpt2": CONFIGS["gpt2"] | {"n_positions": 128}}
PROMPT = "the red otter"


def plans(vocabulary):
    shares = [rank(U, ((0, 2), (0, 9), (0, 70))), rank(U, ((2, 3), (9, FFN), (70, vocabulary)))]
    replicas = [{"samples": 3, "micro_batch_size": 2, "state_share": 0.5}, {"samples": 1, "state_share": 0.5}]
    return {
        "one_worker": ([rank(U), rank([])], {"micro_batch_size": 8}),
        "stages": ([rank(U[:3], recompute=U[1:2]), rank(U[3:], deferred=1)], {"overlap": True}),
        "offloading_stages": ([rank(U[:2], offload_optimizer=U[:1]), rank(U[2:], stream=U[2:-1])], {"group_size": 2}),
        "shares": (shares, {"micro_batch_size": 3}),
        "replicas": ([rank(U, replica=0), rank(U, replica=1)], {"replicas": replicas}),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("conversations")
    conversations.make_data(root / "data")
    for name, config in MODELS.items():
        conversations.make_model(root / name, **config)
    # A base model, whose end token does not end a turn.
    (conversations.make_model(root / "base", "gemma_3", **CONFIGS["llama"]) / "chat_template.jinja").unlink()
    (root / "template.jinja").write_text(unmarked(GEMMA_3))
    (root / "chatml.jinja").write_text(unmarked(CHATML) + "{# The same ids. #}")
    taught = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "sleeps near a mill"}]
    conversations.write(root / "taught.jsonl", [taught] * 5)
    (root / "plain.txt").write_text("\n".join(layouts.prose(40)))
    words = [f"data={root / 'data'}", f"tokenizer={root / 'qwen'}", f"out={root / 'prepared'}", "train_on=last"]
    assert main(["prepare", *words]) == 0
    return root


@pytest.fixture(scope="module")
def runs(hardware, folder, tmp_path_factory):
    own, cases = tmp_path_factory.mktemp("runs"), {}
    devices = "devices=" + ",".join(f"{device}@1GiB" for device in hardware[:2])
    for model in MODELS:
        vocabulary = json.loads((folder / model / "config.json").read_text())["vocab_size"]
        for name, (ranks, options) in plans(vocabulary).items():
            plan = write_plan(own / f"{model}-{name}.yaml", ranks, **options)
            cases[f"{model}-{name}"] = [*conversations.settings(folder / model, folder / "data"), plan]
    staged = cases["qwen-stages"]
    cases |= {"last": [*staged, "train_on=last"], "all": [*staged, "train_on=all"], "searched": staged[:-1]}
    cases["prepared"] = [*staged, f"data={folder / 'prepared'}"]
    cases["prepared_for_another"] = [*cases["prepared"], "train_on=assistant"]
    cases["two_batches"] = [*staged, "batch_size=4", "update_freq=2"]
    cases["by_tokens"] = [*staged, "batch_size=null", "max_tokens=200", "max_update=0", "max_epoch=2"]
    cases = {name: Case([devices, *words], watch=True) for name, words in cases.items()}
    for name in ("stages", "replicas"):
        cases[f"padded-{name}"] = Case(cases[f"qwen-{name}"].words, ("cannot_pack",), watch=True)

    def add(name, *words, command="train"):
        cases[name] = Case([devices, *words], command=command)

    resumed = [*staged, f"save_dir={own / 'resumed'}"]
    add("begun", *resumed, "max_update=2")
    add("other_mask", *resumed, "train_on=last")
    add("other_template", *resumed, f"chat_template={folder / 'chatml.jinja'}")
    add("resumed", *resumed)
    add("eval", f"checkpoint={own / 'qwen-stages'}", command="eval")
    add("eval_last", f"checkpoint={own / 'prepared'}", f"data={folder / 'data' / 'valid.jsonl'}", command="eval")
    add("eval_prepared", f"checkpoint={own / 'prepared'}", command="eval")
    teaching = [*conversations.settings(folder / "base", folder / "taught.jsonl", 4, 40), "lr=0.02", "adam_eps=1e-8"]
    sampling = ["sample_interval_updates=40", f"sample_prompt={PROMPT}", "temperature=0"]
    add("no_template", *teaching)
    add("taught", *teaching, *sampling, f"chat_template={folder / 'template.jinja'}")
    add("plain", *conversations.settings(own / "taught", folder / "plain.txt", 2, 1), "lr=0")
    add("plain_with_mask", *conversations.settings(folder / "qwen", folder / "plain.txt"), "train_on=last")
    spelt_out = f"prompt=<bos><start_of_turn>user\n{PROMPT}<end_of_turn>\n<start_of_turn>model\n"
    for name, run, *words in [
        ("reply", "taught"),
        ("spelt_out", "taught", spelt_out),
        ("raw", "taught", "raw_prompt=true"),
        ("after_text", "plain"),
        ("forced", "plain", "raw_prompt=false"),
    ]:
        greedy = [f"prompt={PROMPT}", "temperature=0", "max_new_tokens=20"]
        add(name, f"checkpoint={own / run}", *greedy, *words, command="generate")
    return run_cases(own, 2, cases)


@cache
def reference(folder, model, train_on="assistant"):
    return conversations.train_reference(folder / model, folder / "data", train_on=train_on)


def assert_matches(run, expected):
    assert run.losses == pytest.approx(expected.losses, rel=TOLERANCE)
    assert [line["tokens"] for line in run.updates] == expected.tokens
    for update, gradients in enumerate(expected.gradients):
        assert worst_error(run.gradients(update), families.in_mpipe_layout(gradients)) < TOLERANCE
    assert worst_error(oracle.stored_tensors(run.folder), families.in_mpipe_layout(expected.weights)) < TOLERANCE
    assert run.lines[-1]["valid_loss"] == pytest.approx(expected.valid_loss, rel=TOLERANCE)


def said(run):
    assert run.error is None, run.error
    return "".join(run.ranks[0].said)


def generated(run):
    """What follows the plan and the line on loading."""
    assert run.error is None, run.error
    said = run.ranks[0].said
    return "".join(said[max(at for at, text in enumerate(said) if "of host memory" in text) + 1 :])


@pytest.mark.parametrize("plan", plans(0))
@pytest.mark.parametrize("model", MODELS)
def test_losses_gradients_and_weights_are_those_of_a_plain_loop(runs, folder, model, plan):
    assert_matches(run := runs[f"{model}-{plan}"], reference(folder, model))
    assert "packed tokens" in said(run)
    assert plan == "one_worker" or nccl_rules.check(run.calls) > 0


@pytest.mark.parametrize(
    "name", ["padded-stages", "padded-replicas", "searched", "two_batches", "prepared_for_another"]
)
def test_so_they_are_however_the_conversations_are_stored_and_cut(runs, folder, name):
    assert_matches(runs[name], reference(folder, "qwen"))
    assert ("padded tokens" in said(runs[name])) == name.startswith("padded")


@pytest.mark.parametrize(("name", "train_on"), [("last", "last"), ("all", "all"), ("prepared", "last")])
def test_so_they_are_under_the_other_masks(runs, folder, name, train_on):
    assert_matches(runs[name], reference(folder, "qwen", train_on))


def test_max_tokens_bounds_a_batch_and_an_epoch_has_every_conversation_once(runs, folder):
    updates, samples = (
        runs["by_tokens"].updates,
        conversations.labelled(layouts.auto_tokenizer(folder / "qwen"), folder / "data" / "train.jsonl"),
    )
    assert 200 - conversations.LIMIT < max(line["all_tokens"] for line in updates) <= 200
    for epoch in (1, 2):
        counted = sum(line["tokens"] for line in updates if line["epoch"] == epoch)
        assert counted == sum(int((labels >= 0).sum()) for _, labels in samples)


def test_a_run_counts_what_it_keeps_cuts_and_drops(runs, folder):
    tokenizer, path = layouts.auto_tokenizer(folder / "qwen"), folder / "data" / "train.jsonl"
    whole = conversations.labelled(tokenizer, path, limit=999)[1:]
    cut = sum(bool((labels[conversations.LIMIT + 1 :] >= 0).any()) for _, labels in whole)
    assert cut and f"for training: 23 kept, {cut} cut to 96 tokens, 1 dropped" in said(runs["qwen-stages"])


def test_a_resumed_run_is_the_unbroken_one_and_keeps_its_mask_and_template(runs):
    assert runs["resumed"].losses == runs["qwen-stages"].losses
    assert "train_on=assistant" in runs["other_mask"].error and "train_on=last" in runs["other_mask"].error
    assert "holds a different run" in runs["other_template"].error


@pytest.mark.parametrize(
    ("name", "train_on"), [("eval", "assistant"), ("eval_last", "last"), ("eval_prepared", "last")]
)
def test_eval_scores_the_tokens_that_training_counted(runs, folder, name, train_on):
    assert runs[name].error is None, runs[name].error
    scores, expected = json.loads(runs[name].ranks[0].said[-1]), reference(folder, "qwen", train_on)
    assert (scores["loss"], scores["tokens"]) == pytest.approx((expected.valid_loss, expected.valid_tokens), TOLERANCE)


def test_a_setting_that_does_not_suit_the_data_is_refused(runs):
    assert "has no chat template. Give one with chat_template=FILE" in runs["no_template"].error
    assert "train_on=last is for conversations" in runs["plain_with_mask"].error


def test_a_tuned_model_replies_as_taught_and_stops(runs):
    assert generated(runs["reply"]) == generated(runs["forced"]) == "sleeps near a mill"
    assert generated(runs["spelt_out"]).endswith("<start_of_turn>model\nsleeps near a mill")
    assert f"{PROMPT}\nsleeps near a mill\n" in next(runs["taught"].folder.parent.glob("workers-*/log")).read_text()


def test_a_raw_prompt_and_one_for_a_model_that_last_learnt_text_are_continued(runs):
    assert generated(runs["raw"]).startswith(PROMPT)
    assert generated(runs["after_text"]) == generated(runs["raw"])


def test_the_export_has_the_template_and_stops_at_the_end_of_the_turn(runs, tmp_path):
    export(str(runs["taught"].folder), tmp_path / "out", print)
    tokenizer, model = layouts.auto_tokenizer(tmp_path / "out"), families.load_reference(tmp_path / "out")
    prompt = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "sleeps near a mill<end_of_turn>"
