"""Each published layout through prepare, training, a second fine-tune, generate and export, beside `transformers`."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, GenerationConfig

import mpipe
from mpipe.commands.export import export
from mpipe.jobs.text_job import prepare
from tests.config.test_config import recipe
from tests.support import layouts
from tests.support.families import load_reference
from tests.support.layouts import LAYOUTS, auto_tokenizer, prose, write_documents
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

PROMPT, REPLY = "the otter", " sleeps near the mill."
TRAINING = ["tokens_per_sample=32", "batch_size=4", "devices=cpu", "save_interval=0", "validate_interval=0"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fine_tunes")


@pytest.fixture(scope="module")
def runs(folder):
    """Afterwards only each second run's checkpoint is left, under another name, and a copy of its base to compare."""
    first, second = (
        write_documents(folder / "a.jsonl", prose(60)),
        write_documents(folder / "b.jsonl", [PROMPT + REPLY] * 80),
    )
    cases = {}
    for name in LAYOUTS:
        base = layouts.make_base(folder / f"{name}-base", name, pad_token_id=7, a_key_of_its_own=[1])
        prepare(recipe(f"data={first}", f"tokenizer={base}"), str(folder / f"{name}-ids"), len)
        words = [f"data={folder / f'{name}-ids'}", f"finetune_from_model={base}", "lora_rank=2", "max_update=1"]
        cases[f"{name}-first"] = Case([*TRAINING, *words, "lr=1e-3", "validate_at_start=true"])
        words = [f"data={second}", f"finetune_from_model={folder / f'{name}-first'}", "lr=0.01", "max_update=80"]
        cases[f"{name}-second"] = Case([*TRAINING, *words, "sample_break_mode=eos"])
        words = [f"checkpoint={folder / f'{name}-second'}", f"prompt={PROMPT}", "temperature=0", "max_new_tokens=30"]
        cases[f"{name}-text"] = Case([*words, "devices=cpu"], command="generate")
    done = run_cases(folder, 1, cases, timeout=400)
    for name in LAYOUTS:
        (folder / f"{name}-base").rename(folder / f"{name}-original")
        max((folder / f"{name}-second" / "checkpoints").iterdir()).rename(folder / f"{name}-alone")
        shutil.rmtree(folder / f"{name}-first" / "checkpoints")
        export(str(folder / f"{name}-alone"), folder / f"{name}-out", len)
    return done


@pytest.mark.parametrize("name", LAYOUTS)
def test_training_starts_from_the_loss_that_transformers_has_on_the_last_documents(runs, folder, name):
    tokenizer, model = auto_tokenizer(folder / f"{name}-original"), load_reference(folder / f"{name}-original")
    documents = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(prose(60)).input_ids]
    held_out = json.loads((folder / f"{name}-ids" / "prepared.json").read_text())["valid_tokens"]
    (ids,) = (torch.tensor(own) for n in range(60) if len(own := sum(documents[n:], [])) == held_out)  # noqa: RUF017
    blocks = (ids[start : start + 33] for start in range(0, len(ids) - 1, 32))
    total = sum(F.cross_entropy(model(each[None, :-1]).logits[0], each[1:], reduction="sum") for each in blocks)
    assert runs[f"{name}-first"].lines[0]["valid_loss"] == pytest.approx(total.item() / (len(ids) - 1), rel=1e-6)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_tuned_model_stops_by_itself_here_and_in_transformers(runs, folder, name):
    tokenizer, model = auto_tokenizer(folder / f"{name}-original"), load_reference(folder / f"{name}-out")
    # These vocabularies merge across words, so the prompt is the first ids of the text that was learnt.
    learnt = [*tokenizer(PROMPT + REPLY).input_ids, tokenizer.eos_token_id]
    start = torch.tensor([learnt[:3]])
    assert model.generate(start, do_sample=False, max_new_tokens=30)[0].tolist() == learnt
    written = model.generate(**tokenizer(PROMPT, return_tensors="pt"), do_sample=False, max_new_tokens=30)[0]
    said = runs[f"{name}-text"].ranks[0].said
    assert written[-1] == tokenizer.eos_token_id
    assert "".join(said[said.index(PROMPT) :]) == tokenizer.decode(written, skip_special_tokens=True)


@pytest.mark.parametrize("name", LAYOUTS)
def test_all_that_came_with_the_base_is_in_the_export_of_a_lone_checkpoint(runs, folder, name):
    pair = folder / f"{name}-original", folder / f"{name}-out"
    before, after = map(auto_tokenizer, pair)
    text = f" Odd  text\n\n{before.eos_token} 12345 漢"
    assert (type(after), after(text).input_ids) == (type(before), before(text).input_ids)
    assert (after.special_tokens_map, after.chat_template) == (before.special_tokens_map, before.chat_template)
    for kind, surplus in ((AutoConfig, "_name_or_path"), (GenerationConfig, "_from_model_config")):
        before, after = (kind.from_pretrained(each).to_dict() | {surplus: None} for each in pair)
        assert after == before
    assert (pair[1] / "LICENSE").read_text() == "Keep this notice."


def test_new_tokens_start_as_the_mean_on_any_split_and_then_learn_and_resume(tmp_path):
    base = layouts.make_base(tmp_path / "base", "smollm2", initializer_range=0.2)
    tokenizer, model = auto_tokenizer(base), load_reference(base)
    old = len(tokenizer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path / "larger")
    data = write_documents(tmp_path / "a.jsonl", [f"<think>{line}</think>" for line in prose(60)])
    shares = [((0, 1), (0, 9), (0, old + 1)), ((1, 2), (9, 32), (old + 1, old + 2))]
    words = [
        *TRAINING,
        f"data={data}",
        f"finetune_from_model={base}",
        f"tokenizer={tmp_path / 'larger'}",
        "devices=2xcpu",
    ]
    words.append(write_plan(tmp_path / "plan.yaml", [rank(units(1), share) for share in shares]))
    cases = {"still": Case([*words, "lr=0", "max_update=1"]), "tuned": Case([*words, "lr=0.01", "max_update=2"])}
    cases["resumed"] = Case([*words, "lr=0.01", "max_update=3", f"save_dir={tmp_path / 'tuned'}"])
    runs = run_cases(tmp_path, 2, cases, timeout=200)
    assert len(runs["resumed"].updates) == 3
    export(str(runs["tuned"].folder), tmp_path / "out", len)
    still, tuned = mpipe.load(runs["still"].folder), load_reference(tmp_path / "out")
    for ours, theirs in ((still.units[0].tokens, model.model.embed_tokens), (still.units[-1].weight, model.lm_head)):
        torch.testing.assert_close(ours, torch.cat([theirs.weight, theirs.weight.mean(0).expand(2, -1)]))
    assert len(auto_tokenizer(tmp_path / "out")) == len(tuned.lm_head.weight) == old + 2
    assert not torch.allclose(*tuned.model.embed_tokens.weight[-2:])


def test_sampling_stops_at_any_of_the_models_end_tokens(tmp_path):
    base = layouts.make_base(tmp_path / "base", "llama_3", initializer_range=0.3)
    tokenizer = auto_tokenizer(base)
    options = {**tokenizer(PROMPT, return_tensors="pt"), "do_sample": False, "max_new_tokens": 12}
    free = load_reference(base).generate(**options)[0].tolist()
    GenerationConfig(eos_token_id=[tokenizer.eos_token_id, free[-6]]).save_pretrained(base)
    expected = load_reference(base).generate(**options)[0, :-1]
    words = [f"checkpoint={base}", f"prompt={PROMPT}", "temperature=0", "max_new_tokens=12", "devices=cpu"]
    words.append("raw_prompt=true")
    said = run_cases(tmp_path, 1, {"text": Case(words, command="generate")}, timeout=200)["text"].ranks[0].said
    assert len(expected) < len(free) - 5
    assert "".join(said[said.index(PROMPT) :]) == tokenizer.decode(expected, skip_special_tokens=True)
