"""`eval`, `generate` and samples in training, on one worker and split, against fairseq and `transformers`."""

import json
import math
import re
from collections import Counter

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from mpipe.config.settings import Generation
from mpipe.training.sampling import draw
from mpipe.utils.sizes import parse_bytes
from tests.support import families, nccl_rules
from tests.support.commands import MPIPE, run
from tests.support.data import DATA_BIN
from tests.support.families import FFN, LAYERS
from tests.support.oracle import VOCAB
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

CHECKPOINTS = DATA_BIN.parent / "fairseq-checkpoint"
EXPECTED = json.loads((CHECKPOINTS / "expected.json").read_text())
U = units(LAYERS)
PROMPT, NEW = "w5 w17 w3 w99 w42 w8 w1", 30
MODELS = ["gpt_neo", "qwen2_yarn"]
LAYOUTS = ["one_worker", "pipeline", "shares"]


def layouts(folder, heads, ffn, vocab):
    plans = {
        "one_worker": [rank([]), rank(U)],
        "pipeline": [rank(U[2:], stream=U[2:-1]), rank(U[:2])],
        "shares": [rank(U, ((1, heads), (9, ffn), (70, vocab))), rank(U, ((0, 1), (0, 9), (0, 70)))],
    }
    return {name: write_plan(folder / f"{name}-{vocab}.yaml", ranks) for name, ranks in plans.items()}


def with_words(folder):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("inference")
    for name in MODELS:
        with_words(families.make_model(root / name, name))
    (root / "text.txt").write_text(" ".join(f"w{index}" for index in np.random.default_rng(0).zipf(1.3, 700) % VOCAB))
    return root


@pytest.fixture(scope="module")
def runs(hardware, folder, tmp_path_factory):
    own, cases = tmp_path_factory.mktemp("runs"), {}
    trace = EXPECTED["checkpoint_last.pt"]["continued_training"]["options"]
    for layout, plan in layouts(folder, 2, 64, 80).items():
        for name, expected in EXPECTED.items():
            for window in (entry["context_window"] for entry in expected["eval_lm_valid"]):
                words = [DATA_BIN, "--path", CHECKPOINTS / name, "--context-window", window, plan]
                cases[f"{name}-{window}-{layout}"] = Case(words, command="eval")
        start = [DATA_BIN, f"finetune_from_model={CHECKPOINTS / 'checkpoint_last.pt'}", "tokens_per_sample=16"]
        whole = ["batch_size=4", "update_freq=4", "max_update=8", "dropout=0", "attention_dropout=0", "no_save=true"]
        cases[f"trace-{layout}"] = Case([*start, *whole, *(f"{key}={value}" for key, value in trace.items()), plan])
    for layout, plan in layouts(folder, 3, FFN, VOCAB).items():
        asked = [f"prompt={PROMPT}", f"max_new_tokens={NEW}", plan]
        for name in MODELS:
            cases[f"{name}-{layout}"] = Case(
                [f"checkpoint={folder / name}", *asked, "temperature=0"], command="generate"
            )
        cases[f"drawn-{layout}"] = Case([f"checkpoint={folder / MODELS[1]}", *asked, "top_p=0.9"], command="generate")
    tuning = [f"finetune_from_model={folder / MODELS[1]}", f"data={folder / 'text.txt'}", "tokens_per_sample=12"]
    tuning += ["batch_size=4", "max_update=3", "lr=0.01", "dropout=0.1", plan]
    samples = ["sample_interval_updates=1", f"sample_prompt={PROMPT}", "max_new_tokens=9", "temperature=0"]
    cases["quiet"], cases["sampling"] = Case(tuning), Case([*tuning, *samples])
    tuned = f"checkpoint={own / 'quiet'}"
    cases["own_text"] = Case([tuned], command="eval")
    cases["other_model"] = Case([f"checkpoint={folder / MODELS[1]}", tuning[1], tuning[2]], command="eval")
    cases["tuned"] = Case([tuned, f"prompt={PROMPT}", *samples[2:], "tokens_per_sample=12"], command="generate")
    cases["no_data"] = Case([f"checkpoint={folder / MODELS[1]}"], command="eval")
    cases["long"] = Case([tuned, f"prompt={' '.join([PROMPT] * 40)}", "max_new_tokens=20"], command="generate")
    for case in cases.values():
        case.words.append(f"devices={hardware[0]}@256MiB,{hardware[1]}@256MiB")
    return run_cases(own, 2, cases)


def scores(run):
    assert run.error is None, run.error
    return json.loads(run.ranks[0].said[-1])


def text_of(run):
    assert run.error is None, run.error
    said = run.ranks[0].said
    return "".join(said[next(index for index, text in enumerate(said) if text.startswith(PROMPT)) :])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", EXPECTED)
def test_losses_at_each_context_window_are_fairseqs(runs, name, layout):
    for expected in EXPECTED[name]["eval_lm_valid"]:
        found = scores(runs[f"{name}-{expected['context_window']}-{layout}"])
        assert found["loss_bits"] == pytest.approx(expected["loss_bits"], rel=1e-6)
        assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-5)
        assert found["word_perplexity"] == pytest.approx(found["perplexity"] ** (found["tokens"] / found["words"]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_eight_updates_follow_fairseqs(runs, layout):
    expected = EXPECTED["checkpoint_last.pt"]["continued_training"]["updates"]
    names = {"lr": "lr", "tokens": "ntokens", "loss": "loss_nats", "grad_norm": "grad_norm_before_clip"}
    for ours, theirs in names.items():
        found = [line[ours] for line in runs[f"trace-{layout}"].updates]
        assert found == pytest.approx([update[theirs] for update in expected], rel=1e-5), ours


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_greedy_text_is_that_of_transformers_even_beyond_the_last_position(runs, folder, name, layout):
    model, ids = families.load_reference(folder / name), [int(word[1:]) for word in PROMPT.split()]
    for _ in range(NEW):
        ids.append(int(model(torch.tensor([ids[-model.config.max_position_embeddings :]])).logits[0, -1].argmax()))
    assert text_of(runs[f"{name}-{layout}"]) == " ".join(f"w{index}" for index in ids)
    nccl_rules.check(runs[f"{name}-{layout}"].calls)


def test_the_seed_fixes_a_drawn_text_on_any_split(runs):
    texts = {text_of(runs[f"drawn-{layout}"]) for layout in LAYOUTS}
    assert len(texts) == 1 and texts != {text_of(runs[f"{MODELS[1]}-one_worker"])}


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 34.5, 25 / 34.5, 2.25 / 34.5, 6.25 / 34.5]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_temperature_top_k_and_top_p(options, chances):
    logits, generator = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    counts = Counter(draw(logits, Generation(**options), generator) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(chances, abs=0.03)
    assert set(counts) == {token for token in range(4) if chances[token]}


def test_samples_in_training_change_nothing_and_equal_generate(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert runs["sampling"].losses == runs["quiet"].losses
    peaks = [[line["peak_bytes"] for line in runs[name].updates] for name in ("sampling", "quiet")]
    assert peaks[0] == peaks[1]
    events = EventAccumulator(str(runs["sampling"].folder / "tensorboard")).Reload().Tensors("sample/text_summary")
    assert [event.step for event in events] == [1, 2, 3]
    assert events[-1].tensor_proto.string_val[0].decode().strip() == text_of(runs["tuned"])


def test_a_run_is_scored_on_the_part_of_its_text_that_was_held_out(runs):
    assert scores(runs["own_text"])["loss"] == pytest.approx(runs["quiet"].lines[-1]["valid_loss"], rel=1e-5)
    assert scores(runs["own_text"])["tokens"] < 100 < 699 <= scores(runs["other_model"])["tokens"]
    assert "data=D" in runs["no_data"].error


def test_the_plan_has_room_for_the_cache(runs):
    table = next(text for text in runs["long"].ranks[0].said if "budget" in text)
    peaks = {int(rank): parse_bytes(size) for rank, size in re.findall(r"^(\d) +([\d.]+ [KM]iB)", table, re.MULTILINE)}
    for index, predicted in peaks.items():
        assert 0 < runs["long"].ranks[index].peak_bytes <= 1.01 * predicted  # The table rounds.
    assert peaks


def test_the_commands_print_only_their_result(folder, tmp_path):
    checkpoint = CHECKPOINTS / "checkpoint_last.pt"
    scored = run(
        [*MPIPE, "eval", f"checkpoint={checkpoint}", f"data={DATA_BIN}", "devices=cpu,cpu", "--json"], tmp_path
    )
    expected = EXPECTED["checkpoint_last.pt"]["eval_lm_valid"][0]["loss_bits"] * math.log(2)
    assert json.loads(scored.stdout)["loss"] == pytest.approx(expected), scored.stderr
    assert run([*MPIPE, "export", f"checkpoint={checkpoint}", "out=exported"], tmp_path).returncode == 0
    written = run([*MPIPE, "generate", "checkpoint=exported", "prompt=the", "devices=cpu", "top_k=3"], tmp_path)
    assert written.stdout.startswith("the") and "parameters" in written.stderr and "parameters" not in written.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["exported"]
