"""What release 0.1 wrote opens, and resumes on the ids that it was started on, with no cache to help."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from transformers import GenerationConfig

from mpipe.commands.export import export
from mpipe.data.batching.order import Position
from mpipe.jobs.text_job import TextJob, prepare
from tests.config.test_config import recipe
from tests.support import format_1
from tests.support.commands import MPIPE, run
from tests.support.data import FIXTURES, ids_of, job_for
from tests.support.format_1 import RUNS, STOPPED_AT, UPDATES
from tests.support.layouts import auto_tokenizer
from tests.support.workers import Case, Run, run_cases

STORED = FIXTURES / "format-1-runs"
UNBROKEN = json.loads((STORED / "unbroken-losses.json").read_text())
GUESSED_END, REAL_END = 2, 3


def copied(folder):
    format_1.write_texts(shutil.copytree(STORED, folder))
    return folder


@pytest.fixture
def folder(tmp_path):
    return copied(tmp_path / "old")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each is resumed twice, the second time from a checkpoint in today's format."""
    folder, cases = copied(tmp_path_factory.mktemp("format_1") / "old"), {}
    for name, settings in RUNS.items():
        data = f"data={folder / settings['data']}"
        words = [*(f"{key}={value}" for key, value in settings.items()), data, f"save_dir={folder / name}"]
        cases[f"{name}-scored"] = Case([f"checkpoint={folder / name}", data, "devices=cpu"], command="eval")
        cases[f"{name}-once"] = Case([*words, f"max_update={STOPPED_AT + 1}", "disable_validation=true"])
        cases[name] = Case([*words, f"max_update={UPDATES}"])
    environment = {"MPIPE_CACHE": str(folder / "empty-cache")}
    return run_cases(folder, 1, cases, {0: environment}, timeout=300)


def later_losses(run):
    return [line.get("loss", line.get("valid_loss")) for line in run.lines if line["update"] > STOPPED_AT]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_on_text_goes_on_as_it_would_have(runs, name):
    assert runs[name].error is None and later_losses(runs[name]) == pytest.approx(UNBROKEN[name], rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_it_is_scored_on_the_tokens_that_it_held_out(runs, name):
    scores = json.loads(runs[f"{name}-scored"].ranks[0].said[-1])
    assert scores["loss"] == pytest.approx(Run(STORED / name, []).lines[-1]["valid_loss"], rel=1e-4)


def test_once_resumed_it_exports_without_its_base(runs):
    (folder := runs["lora"].folder).with_name("base").rename(folder.with_name("gone"))
    export(str(folder), out := folder.with_name("out"), len)
    assert auto_tokenizer(out).chat_template == "{{ messages }}"
    assert GenerationConfig.from_pretrained(out).eos_token_id == [REAL_END, GUESSED_END]


def test_a_run_of_fit_goes_on_at_the_rate_that_it_had(folder):
    assert later_losses(Run(format_1.fit(folder / "fit", UPDATES), [])) == pytest.approx(UNBROKEN["fit"], rel=1e-4)


@pytest.mark.parametrize("base_is_gone", [False, True])
def test_an_export_stops_where_the_run_ended_its_documents_and_says_what_it_lacks(folder, base_is_gone):
    said = []
    if base_is_gone:
        shutil.rmtree(folder / "base")
    export(str(folder / "lora"), folder / "out", said.append)
    tokenizer, stops = auto_tokenizer(folder / "out"), GenerationConfig.from_pretrained(folder / "out").eos_token_id
    expected = (
        (GUESSED_END, None, GUESSED_END) if base_is_gone else (REAL_END, "{{ messages }}", [REAL_END, GUESSED_END])
    )
    assert (tokenizer.eos_token_id, tokenizer.chat_template, stops) == expected
    assert tokenizer("the pond").input_ids == auto_tokenizer(STORED / "base")("the pond").input_ids
    assert any("no longer within reach" in text for text in said) == base_is_gone


def test_a_run_on_bare_ids_goes_on_cutting_them_at_the_token_that_it_guessed(folder):
    (data := folder / "bare").mkdir()
    np.array([5, GUESSED_END, 6, REAL_END, 7, GUESSED_END], "<u2").tofile(data / "train.bin")
    settings = recipe(f"data={data}", f"finetune_from_model={folder / 'base'}", "sample_break_mode=eos", "batch_size=1")
    new = TextJob.draft(settings, resuming=False)
    jobs = [job.with_data(len) for job in (replace(new, text_format=1), new)]
    assert [job.training.take(Position())[0].samples.targets(0)[-1] for job in jobs] == [GUESSED_END, REAL_END]


@pytest.mark.slow
def test_a_base_that_is_away_during_a_resume_is_found_again_afterwards(folder):
    (folder / "base").rename(folder / "away")
    words = [*(f"{key}={value}" for key, value in RUNS["lora"].items()), f"data={folder / 'texts'}"]
    assert run([*MPIPE, "train", *words, f"max_update={STOPPED_AT + 1}", "save_dir=lora"], folder).returncode == 0
    (folder / "away").rename(folder / "base")
    export(str(folder / "lora"), folder / "out", len)
    assert GenerationConfig.from_pretrained(folder / "out").eos_token_id == [REAL_END, GUESSED_END]
    assert auto_tokenizer(folder / "out").chat_template == "{{ messages }}"


def test_a_prepared_folder_keeps_its_ids_and_is_still_up_to_date(folder):
    said, out = [], folder / "prepared"
    prepare(recipe(f"data={folder / 'texts' / 'b.jsonl'}", f"tokenizer={folder / 'base'}"), str(out), said.append)
    assert "is up to date" in said[0]
    job = job_for(out, f"finetune_from_model={folder / 'base'}", "sample_break_mode=eos", say=said.append)
    assert ids_of(job.corpus.train) == np.fromfile(STORED / "prepared" / "train.bin", "<u2").tolist()
    assert job.training.take(Position())[0].samples.targets(0)[-1] == GUESSED_END
    assert sum("Warning" in text for text in said) == 2
