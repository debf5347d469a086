"""A checkpoint knows nothing of the split."""

import json
import shutil
from pathlib import Path

import pytest

from tests.runtime.test_equivalence import BY_HAND
from tests.support import nccl_rules, oracle
from tests.support.plans import stages_of, write_plan
from tests.support.workers import Case, Run, run_cases

pytestmark = pytest.mark.slow

PIPELINE = ["tensor_parallel=1", "replicas=1"]
NOISY = ["dropout=0.2", "attention_dropout=0.2", "lr_scheduler=inverse_sqrt", "warmup_updates=3"]
EXACT = {
    "fp32": [*NOISY, "stages=2", *PIPELINE],
    "fp16": [*NOISY, "stages=2", *PIPELINE, "precision=fp16", "fp16_scale_window=3"],
    "bf16_memory_efficient": [*NOISY, "tensor_parallel=2", "precision=bf16", "memory_efficient=true"],
    "replicas": [*NOISY, "replicas=2", "precision=bf16"],
}
# Each resumes from the one before, so every one of them is both read and written.
TOUR = ["heads_3_and_2", "unequal_replicas", "widths_2_and_1", "heads_4_and_1_recomputed", "two_by_two"]
TOUR += ["replicas_of_other_shapes", "three_partners", "cut_inside_a_block"]
OFFLOAD_TOUR = ["streamed", "cut_inside_a_block", "optimizer_offloaded", "replicas_that_offload"]
OFFLOAD_TOUR += ["partners_that_offload_differently", "optimizer_offloaded", "streamed", "every_residency_in_groups"]
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    model, data = oracle.make_model(folder / "model"), oracle.make_data(folder / "data")
    return folder, oracle.settings(model, data, updates=8), oracle.train_reference(model, data, updates=8)


@pytest.fixture(scope="module")
def runs(setup):
    folder, base, _ = setup

    def on(size, cases, device="cpu"):
        return run_cases(
            folder, size, {name: Case([*base, f"devices={size}x{device}", *words]) for name, words in cases.items()}
        )

    first = {name: ["stages=2", "max_update=4"] for name in ("onto_1", "onto_3")}
    for name, words in EXACT.items():
        first[f"{name}_stopped"] = [*words, "max_update=4", f"save_dir={folder / name}"]
        first[name] = words
        first[f"{name}_unbroken"] = [*words, f"plan={folder / name / 'plan.yaml'}"]
    done = on(2, first)
    assert len(stages_of(done["onto_1"].plan)) == 2
    done |= on(1, {"onto_1": []}) | on(3, {"onto_3": ["stages=3"]})
    tours = {
        f"{tour}_{n}": [
            write_plan(folder / f"{name}.yaml", *BY_HAND[name]),
            f"save_dir={folder / tour}",
            f"max_update={n}",
        ]
        for tour, names in (("tour", TOUR), ("offload_tour", OFFLOAD_TOUR))
        for n, name in enumerate(names, 1)
    }
    return done | on(4, tours, "cpu@64MiB")


@pytest.mark.parametrize(("name", "stages"), [("onto_1", 1), ("onto_3", 3), ("tour_8", 2), ("offload_tour_8", 2)])
def test_another_split_continues_the_unbroken_run(setup, runs, name, stages):
    run, reference = runs[name], setup[2]
    assert len(stages_of(run.plan)) == stages
    assert [line["update"] for line in run.updates] == list(range(1, 9))
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)
    assert oracle.worst_error(oracle.stored_tensors(run.folder), reference.weights) < 1e-4


@pytest.mark.parametrize("name", EXACT)
def test_the_same_plan_continues_exactly_with_dropout(setup, runs, name):
    resumed, unbroken = runs[name], runs[f"{name}_unbroken"]
    assert resumed.updates[0]["grad_norm"] != pytest.approx(setup[2].norms[0], rel=0.05), "dropout is off"
    for key in ("update", "epoch", "loss", "lr", "grad_norm", "tokens", "loss_scale"):
        assert [line.get(key) for line in resumed.updates] == [line.get(key) for line in unbroken.updates]
    for part in ("weight", "exp_avg", "exp_avg_sq"):
        ours, theirs = (oracle.stored_tensors(run.folder, part) for run in (resumed, unbroken))
        assert all(ours[key].equal(theirs[key]) for key in theirs)


def test_resuming_obeys_the_rules_of_nccl(runs):
    for run in runs.values():
        assert nccl_rules.check(run.calls) > 0 or len(run.ranks) == 1


def test_a_run_stored_in_format_1_carries_on(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    words = [f"recipe={tmp_path / 'run' / 'recipe.yaml'}", f"data={tmp_path / 'data'}", "max_update=6"]
    words += [f"save_dir={tmp_path / 'run'}", f"plan={tmp_path / 'run' / 'plan.yaml'}"]
    run = run_cases(tmp_path, 2, {"run": Case(words)})["run"]
    unbroken = json.loads((FORMAT_1 / "unbroken-losses.json").read_text())
    assert run.losses[:3] == Run(FORMAT_1 / "run", []).losses
    assert run.losses == pytest.approx(unbroken, rel=1e-4)
