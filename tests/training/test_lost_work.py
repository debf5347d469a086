"""Whatever goes wrong in mid-run is named, and what the run has learnt is kept."""

import json
import re
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from mpipe.checkpoint.directory import find_checkpoint
from mpipe.checkpoint.retention import DIVERGED, Saved, last_good
from mpipe.data.batching import samples
from mpipe.data.batching.samples import Samples, TokenBatch
from tests.support import fairseq_files, nccl_rules, oracle
from tests.support.commands import run
from tests.support.data import write_items
from tests.support.plans import rank, units, write_plan
from tests.support.workers import ROOT, Case, run_cases

U = units(oracle.LAYERS)
PAD, EOS = 1, 2
MEDDLING = {
    "deleted": ("delete", "train.bin", "can no longer be read"),
    "overwritten": ("overwrite", "train.bin", "was changed while it was in use"),
    "validation_deleted": ("delete", "val.bin", "can no longer be read"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lost_work")
    model, data = oracle.make_model(folder / "model"), oracle.make_data(folder / "data")
    pipeline = write_plan(folder / "pipeline.yaml", [rank(U[:3]), rank(U[3:])])
    base = [*oracle.settings(model, data), "devices=cpu,cpu", pipeline]
    cases = {"unbroken": Case(base)}
    for name, (action, file, _) in MEDDLING.items():
        own = shutil.copytree(data, folder / f"data-{name}")
        words = [*base, f"data={own}", "validate_interval_updates=3"]
        cases[name] = Case(words, ("meddling", 2, action, str(own / file)))
    cases["restored"] = Case([*base, f"save_dir={folder / 'to_restore'}"])
    own = shutil.copytree(data, folder / "data-to_restore")
    cases = {"to_restore": Case([*base, f"data={own}"], ("meddling", 2, "delete", str(own))), **cases}
    moving = ("meddling", 3, "rename", str(folder / "renamed"), str(folder / "new_name"))
    cases["renamed"] = Case([*base, "save_interval_updates=2"], moving)

    epochs = [*base, "precision=fp16", "max_update=0", "max_epoch=3", "validate_interval=1", "save_interval=1"]
    cases["overflow"] = Case(epochs, ("overflow", 1, [3, 6]))
    cases["overflow_after_a_save"] = Case(
        [*epochs, "save_interval_updates=2", "keep_interval_updates=0"], ("overflow", 1, [3])
    )
    pruning = [*base, "max_update=8", "save_interval_updates=2", "keep_interval_updates=1"]
    for update in (3, 4):
        cases[f"wrecked_at_{update}"] = Case(pruning, ("wrecking_step", update))
    cases["healthy"] = Case(pruning)
    (folder / "read_only" / "checkpoints").mkdir(parents=True)
    cases["read_only"] = Case(base, ("read_only_checkpoints", 1))

    alone = write_plan(folder / "alone.yaml", [rank(U), rank([])])
    cases["fp16_left_out"] = Case([*base, alone], ("types_by_rank", "fp32", "fp16"))
    weights = load_file(shutil.copytree(model, folder / "nan") / "model.safetensors")
    weights["transformer.h.2.mlp.c_fc.weight"][3, 4] = float("nan")
    save_file(weights, folder / "nan" / "model.safetensors")
    cases["nan_start"] = Case([*base, f"finetune_from_model={folder / 'nan'}"])

    fairseq = [f"finetune_from_model={fairseq_files.FOLDER / fairseq_files.CFG_STYLE}", "devices=cpu,cpu"]
    fairseq += ["sample_break_mode=eos", "batch_size=1", "lr=1e-3"]
    for name, items in {"some_padding": [[PAD, PAD], [5, 6, EOS], [7, EOS]], "all_padding": [[PAD, PAD]] * 2}.items():
        write_items(folder / f"data-{name}" / "valid", [[PAD]])
        own = write_items(folder / f"data-{name}" / "train", items)
        shutil.copy(fairseq_files.FOLDER / "dict.txt", own)
        cases[name] = Case([own, *fairseq, "max_update=4"])
    cases["scoring_padding"] = Case(
        [own, fairseq[0].replace("finetune_from_model", "checkpoint"), fairseq[1]], command="eval"
    )
    return run_cases(folder, 2, cases, timeout=300)


def checkpoints(folder):
    return [int(path.name[-8:]) for path in sorted((folder / "checkpoints").glob("update-*"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", MEDDLING)
def test_token_files_that_go_or_change_are_named_and_the_run_is_saved(runs, name):
    _, file, message = MEDDLING[name]
    update = 3 if file == "val.bin" else 2
    for seen in runs[name].ranks:
        assert f"{file} {message}" in seen.error and f"Stopped after update {update}. Run the same" in seen.error
    assert checkpoints(runs[name].folder) == [update] and nccl_rules.check(runs[name].calls)


@pytest.mark.slow
def test_with_its_files_back_it_goes_on_as_if_unbroken(runs):
    assert runs["to_restore"].ranks[0].saves == [2] and runs["restored"].ranks[0].saves == [4]
    assert runs["restored"].losses == runs["unbroken"].losses


@pytest.mark.slow
def test_a_run_whose_folder_is_renamed_under_it_goes_on_and_saves(runs):
    run = runs["renamed"]
    assert (run.error, checkpoints(run.folder), checkpoints(run.folder.with_name("new_name"))) == (None, [4], [2])


@pytest.mark.slow
def test_an_epoch_whose_last_batch_overflows_is_validated_and_saved(runs):
    run = runs["overflow"]
    assert checkpoints(run.folder) == [line["update"] for line in run.lines if "valid_loss" in line] == [2, 4, 7]
    path = runs["overflow_after_a_save"].folder / "checkpoints" / "update-00000002" / "manifest.json"
    manifest = json.loads(path.read_text())
    assert (manifest["ends_epoch"], manifest["position"]) == (True, {"epoch": 2, "offset": 0})


@pytest.mark.slow
@pytest.mark.parametrize("update", [3, 4])
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(runs, update):
    run = runs[f"wrecked_at_{update}"]
    assert min(run.losses[update:]) > 2 * run.losses[0]
    assert 2 in checkpoints(run.folder) and checkpoints(runs["healthy"].folder) == [8]
    assert find_checkpoint(str(run.folder / "best")).name == "update-00000002"


@pytest.mark.slow
def test_a_read_only_folder_of_checkpoints_is_found_before_training(runs):
    assert "checkpoints: Permission denied" in runs["read_only"].error
    assert not (runs["read_only"].folder / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_card_that_is_left_out_turns_on_no_loss_scaling(runs):
    assert [line.get("loss_scale") for line in runs["fp16_left_out"].updates] == [None] * 4


@pytest.mark.slow
def test_a_starting_model_that_holds_nan_is_named_as_the_cause(runs):
    assert "nan holds NaN or infinite values in mlp.2.in_weight, before any training" in runs["nan_start"].error


@pytest.mark.slow
def test_a_batch_in_which_no_token_counts_is_no_update(runs):
    assert sorted(line["tokens"] for line in runs["some_padding"].updates) == [2, 2, 3, 3]
    assert checkpoints(runs["some_padding"].folder)[-1] == 4
    assert "No token of epoch 1 counts" in runs["all_padding"].error
    assert "no token to score" in runs["scoring_padding"].error


def test_a_large_validation_set_is_read_in_parts_that_make_it_up(monkeypatch):
    monkeypatch.setattr(samples, "_TOKENS_IN_MEMORY", 12)
    batch = TokenBatch(Samples(oracle.np.arange(32), 4), range(8))
    parts = [part.in_memory() for part in batch.readable_parts()]
    assert [row for part in parts for row in part.targets().tolist()] == batch.targets().tolist()
    assert [part.target_count for part in parts] == [12, 12, 7]


FAILING_SCRIPT = """
import sys, torch, mpipe

class Flaky(torch.nn.BatchNorm1d):
    def forward(self, x):
        output = super().forward(x)
        if self.num_batches_tracked == 60:
            {"bug": lambda: 1 / 0, "file": lambda: open("clip.wav"), "memory": lambda: torch.ones(2**26)}[sys.argv[1]]()
        return output

data = torch.utils.data.TensorDataset(*torch.arange(512.0).sin().view(2, 64, 4))
layers = [lambda: torch.nn.Linear(4, 4), lambda: Flaky(4), lambda: torch.nn.Linear(4, 4)]
settings = dict(batch_size=4, update_freq=2, max_update=32, lr=0.01, save_interval=0, stages=2, save_dir="run")
mpipe.fit(layers, torch.nn.MSELoss(), data, devices="cpu@16MiB,cpu@16MiB", **settings)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("bug", "ZeroDivisionError"),
        ("file", "clip.wav: No such file"),
        ("memory", "ran out of memory in update 30/32, the forward pass of layer.1"),
    ],
)
def test_an_error_in_a_layer_is_named_and_the_last_whole_update_is_saved(tmp_path, cause, message):
    (tmp_path / "train.py").write_text(FAILING_SCRIPT)
    failed = run(["env", f"PYTHONPATH={ROOT}", sys.executable, "train.py", cause], tmp_path)
    assert failed.returncode and message in failed.stderr, failed.stderr
    assert checkpoints(tmp_path / "run") == [29]
    stored = oracle.stored_tensors(tmp_path / "run")
    assert stored["layer.1.num_batches_tracked"] == 58  # The batch before the error, in the same update, is undone.


@pytest.mark.slow
def test_a_script_can_catch_its_own_os_error_after_the_save(tmp_path):
    script = FAILING_SCRIPT.replace(",cpu@16MiB", "").replace("stages=2, ", "")
    (tmp_path / "train.py").write_text(script)
    failed = run(["env", f"PYTHONPATH={ROOT}", sys.executable, "train.py", "file"], tmp_path)
    assert re.search(r'train.py", line \d+, in forward.*FileNotFoundError', failed.stderr, re.DOTALL), failed.stderr
    assert checkpoints(tmp_path / "run") == [29]


def test_a_noisy_loss_keeps_a_checkpoint_more_but_is_no_divergence():
    saved = [Saved(update, train_loss=loss) for update, loss in enumerate([3.0, 0.8, 1.3], 1)]
    assert (last_good(saved).update, last_good(saved, DIVERGED).update) == (2, 3)


OVERSIZED = """
import torch, mpipe
from torch import nn

class Data:
    def __len__(self):
        return 2_000_000

    def __getitem__(self, index):  # The third update is far larger than any batch that the survey looks at.
        return torch.ones(16384 if 8 <= index < 12 else 8, 16), torch.zeros(1)

layers = [nn.Sequential(nn.Linear(16, 256), nn.ReLU(True), nn.Linear(256, 256)), nn.Linear(256, 1)]
mpipe.fit(
    layers, lambda output, _: output.square().mean(), Data(), shuffle=False, batch_size=1, update_freq=4,
    max_update=4, devices="cpu@44MiB,cpu@200MiB", plan="plan.yaml", save_dir="run",
)
"""


@pytest.mark.slow
def test_a_stage_that_runs_out_of_memory_frees_its_micro_batches_and_saves(tmp_path):
    write_plan(tmp_path / "plan.yaml", [rank(["layer.0"]), rank(["layer.1"])])
    (tmp_path / "script.py").write_text(OVERSIZED)
    result = run([sys.executable, "script.py"], tmp_path)
    assert "ran out of memory in update 3" in result.stderr
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["update-00000002"]
