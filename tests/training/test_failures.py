"""Ways in which other trainers have failed, which no other test covers."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mpipe
from tests.support import fairseq_files, nccl_rules, oracle
from tests.support.commands import MPIPE, run
from tests.support.data import DATA_BIN, write_items
from tests.support.oracle import LENGTH
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, Run, run_cases

pytestmark = pytest.mark.slow

U = units(oracle.LAYERS)
VALID_SAMPLES = (0, 1, 9)
PAD, EOS = 1, 2
ITEMS = [[PAD], [EOS], [5, 6, 7, 8, 9, 10, 11, 12, 13, EOS], [7, EOS]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("failures")
    oracle.make_model(root / "model")
    for samples in VALID_SAMPLES:
        data = oracle.make_data(root / f"data-{samples}")
        (data / "val.bin").unlink()
        if samples:
            np.fromfile(data / "train.bin", np.uint16)[: samples * LENGTH + 1].tofile(data / "val.bin")
    (root / "padded").mkdir()
    shutil.copy(DATA_BIN / "dict.txt", root / "padded")
    write_items(root / "padded" / "train", ITEMS)
    return root


@pytest.fixture(scope="module")
def runs(folder):
    ranks, replicas = [rank(U[:3]), rank(U[3:]), rank(U, replica=1)], [{"micro_batch_size": 2}, {}]
    common = [write_plan(folder / "plan.yaml", ranks, replicas), "devices=3xcpu@16MiB", "validate_interval_updates=1"]
    cases = {
        f"valid-{samples}": Case([*oracle.settings(folder / "model", folder / f"data-{samples}"), *common], watch=True)
        for samples in VALID_SAMPLES
    }
    padded = [folder / "padded", f"finetune_from_model={fairseq_files.FOLDER / fairseq_files.CFG_STYLE}", "dropout=0"]
    padded += ["attention_dropout=0", "sample_break_mode=eos", "batch_size=4", "max_update=1", "devices=3xcpu"]
    thirds = [rank(units(2), replica=replica) for replica in range(3)]
    cases["padded"] = Case([*padded, write_plan(folder / "thirds.yaml", thirds, [{}] * 3)], watch=True)
    sampling = ["sample_interval_updates=1", "max_new_tokens=20", "tokens_per_sample=16", "devices=3xcpu@16MiB"]
    pipeline = write_plan(folder / "pipeline.yaml", [rank(units(2)[:2]), rank(units(2)[2:4]), rank(units(2)[4:])])
    cases["sampling"] = Case([DATA_BIN, *padded[1:3], "batch_size=4", "max_update=2", *sampling, pipeline])
    return run_cases(folder, 3, cases)


@pytest.mark.parametrize("samples", VALID_SAMPLES)
def test_validation_of_any_size_counts_each_token_once_and_leaves_training_alone(runs, folder, samples):
    run = runs[f"valid-{samples}"]
    assert run.losses == runs["valid-0"].losses and nccl_rules.check(run.calls)
    losses = [line["valid_loss"] for line in run.lines if "valid_loss" in line]
    assert len(losses) == 4 * bool(samples)
    if samples:
        ids = torch.from_numpy(np.fromfile(folder / f"data-{samples}" / "val.bin", np.uint16).astype(np.int64))
        rows, model = ids.unfold(0, LENGTH + 1, LENGTH), mpipe.load(run.folder)
        assert losses[-1] == pytest.approx(F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).item())


@pytest.mark.parametrize("name", ["valid-9", "sampling"])
def test_validation_and_samples_peak_no_higher_than_training(runs, name):
    for index, seen in enumerate(runs[name].ranks):  # Its peak is that since the last update ended.
        assert 0 < seen.peak_bytes <= max(line["peak_bytes"][index] for line in runs[name].updates)


def test_micro_batches_with_no_target_or_one_weigh_in_by_their_tokens(runs):
    model = mpipe.load(fairseq_files.FOLDER / fairseq_files.CFG_STYLE)
    scores = torch.cat([model(torch.tensor([[EOS, *item[:-1]]]))[0] for item in ITEMS[1:]])
    loss = F.cross_entropy(scores, torch.tensor([token for item in ITEMS[1:] for token in item]))
    loss.backward()
    expected = {spec.name: getattr(unit, spec.role).grad for unit in model.units for spec in unit.spec.tensors}
    assert (runs["padded"].updates[0]["tokens"], runs["padded"].losses[0]) == (13, pytest.approx(loss.item()))
    assert oracle.worst_error(runs["padded"].gradients(0), expected) < 1e-4


def test_loading_takes_a_ranks_share_and_one_tensor(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_layer": 18, "n_embd": 512, "n_head": 8, "vocab_size": 128, "n_positions": 16}
    GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0)).save_pretrained(tmp_path / "model")
    names, whole = units(18), (tmp_path / "model" / "model.safetensors").stat().st_size
    plan = write_plan(tmp_path / "plan.yaml", [rank(names[:3]), rank(names[3:13]), rank(names[13:])])
    words = [*oracle.settings("model", oracle.make_data(tmp_path / "data"), 1, 1), plan, "train_layers=1"]
    done = run([*MPIPE, "train", *words, "devices=3xcpu@1GiB", "no_save=true", "save_dir=run"], tmp_path)
    assert done.returncode == 0, done.stderr
    trained = Run(tmp_path / "run", [])
    # Had each rank read it all, they would be three times its size over.
    assert whole > 200e6 and sum(trained.updates[0]["host_peak_bytes"]) < trained.plan["host_bytes"] + 0.5 * whole
