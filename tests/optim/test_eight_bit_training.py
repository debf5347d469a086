"""Whole runs with 8-bit moments: on every kind of split, through checkpoints, and in the memory that was planned."""

import pytest
import torch

from mpipe.checkpoint.directory import find_checkpoint
from mpipe.checkpoint.slices import StoredCheckpoint
from tests.support import any_model, oracle
from tests.support.plans import rank, units, write_plan
from tests.support.tiny_models import save_tiny_model
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

U, IDLE, UPDATES = units(2), rank([]), 6
SHAPE = ["arch=gpt2", "decoder_layers=2", "decoder_embed_dim=96", "decoder_attention_heads=3"]
SHAPE += ["decoder_ffn_embed_dim=160", "vocab_size=101", *any_model.NO_DROPOUT]
SHARES = [((0, 2), (0, 23), (0, 70)), ((2, 3), (23, 160), (70, 101))]
PLANS = {
    "one_worker": ([rank(U), IDLE], [{}]),
    "stages": ([rank(U[:2]), rank(U[2:])], [{}]),
    "uneven_shares": ([rank(U, share) for share in SHARES], [{}]),
    "replicas": (
        [rank(U), rank(U, replica=1)],
        [{"samples": 3, "state_share": 0.7}, {"samples": 1, "state_share": 0.3}],
    ),
    "offloaded_optimizer": ([rank(U, offload_optimizer=U), IDLE], [{}]),
    "on_the_disk": (
        [rank(U, offload_optimizer=U[:3], stream=U[3:5], disk_optimizer=U[:3], disk_weights=U[4:5]), IDLE],
        [{}],
    ),
    "streamed": ([rank(U, stream=U[1:-1], offload_optimizer=["embed", "head"]), IDLE], [{}]),
}
FORMATS = {"master_weights": ["precision=bf16"], "memory_efficient": ["precision=bf16", "memory_efficient=true"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight_bit")
    common = [
        *oracle.settings("null", oracle.make_data(folder / "data", 40, vocab=90), updates=UPDATES),
        "devices=2xcpu@64MiB",
    ]
    common += ["optimizer_bits=8", "disable_validation=true"]
    plans = {name: write_plan(folder / f"{name}.yaml", *layout) for name, layout in PLANS.items()}

    def case(plan, *words):
        disk = [f"offload_dir={folder}", "offload_space=16MiB"] if plan == "on_the_disk" else []
        return Case([*common, *SHAPE, plans[plan], *disk, *words])

    def stopped(name):
        return f"max_update={UPDATES // 2}", f"save_dir={folder / name}"

    cases = {name: case(name) for name in PLANS} | {"wide": case("one_worker", "optimizer_bits=32")}
    cases |= {name: case("stages", *words) for name, words in FORMATS.items()}
    for name, before, after in [
        ("resumed", ["stages", *FORMATS["memory_efficient"]], ["stages", *FORMATS["memory_efficient"]]),
        ("widened", ["uneven_shares"], ["replicas", "optimizer_bits=32"]),
        ("narrowed", ["replicas", "optimizer_bits=32"], ["on_the_disk"]),
    ]:
        cases |= {f"{name}_stopped": case(*before, *stopped(name)), name: case(*after)}
    save_tiny_model(folder / "mixtral", "mixtral", layers=1)
    experts = [f"finetune_from_model={folder / 'mixtral'}", "replicas=2", "max_update=3"]
    layers = ["devices=2xcpu@64MiB", "stages=2", "batch_size=3", "lr=0.002", "max_update=3"]
    for bits in (8, 32):
        cases[f"experts_{bits}"] = Case([*common, *experts, f"optimizer_bits={bits}"])
        cases[f"own_layers_{bits}"] = Case([*layers, f"optimizer_bits={bits}"], layers="wide")
    return run_cases(folder, 2, cases)


def shapes_in_8_bits(run):
    stored = StoredCheckpoint.open(find_checkpoint(str(run.folder)))
    stored.verify(0, 1)
    return [each.shape for each in stored.manifest.tensors.values() if "exp_avg_absmax" in each.slices]


@pytest.mark.parametrize("name", list(PLANS)[1:])
def test_every_split_trains_as_one_worker(runs, name):
    """A gradient that differs by rounding may tip a code. That moves one weight by a small part of one step."""
    run, alone = runs[name], runs["one_worker"]
    assert shapes_in_8_bits(run) == shapes_in_8_bits(alone) != []
    assert run.losses == pytest.approx(alone.losses, rel=1e-5)
    assert oracle.worst_error(*(oracle.stored_tensors(each.folder) for each in (run, alone))) < 1e-3
    ours, theirs = (oracle.stored_tensors(each.folder, "exp_avg_sq") for each in (run, alone))
    tipped = torch.cat([ours[key].ne(theirs[key]).view(-1) for key in ours if ours[key].dtype == torch.uint8])
    assert tipped.float().mean() < 1e-3


@pytest.mark.parametrize("name", ["one_worker", *FORMATS, "widened", "narrowed"])
def test_it_stays_near_the_run_in_32_bits_also_across_a_change_of_width(runs, name):
    assert runs[name].losses == pytest.approx(runs["wide"].losses, rel=2e-3 if name in FORMATS else 2e-4)
    assert bool(shapes_in_8_bits(runs[name])) == (name != "widened")


def test_the_same_plan_resumes_exactly(runs):
    resumed, unbroken = runs["resumed"], runs["memory_efficient"]
    assert resumed.losses == unbroken.losses
    for part in ("weight", "exp_avg", "exp_avg_sq"):
        ours, theirs = (oracle.stored_tensors(run.folder, part) for run in (resumed, unbroken))
        assert all(ours[key].equal(theirs[key]) for key in theirs)


@pytest.mark.parametrize("name", ["experts", "own_layers"])
def test_other_kinds_of_model_train_in_8_bits(runs, name):
    narrow, wide = runs[f"{name}_8"], runs[f"{name}_32"]
    assert narrow.losses == pytest.approx(wide.losses, rel=1e-3)
    assert max(map(len, shapes_in_8_bits(narrow))) == (3 if name == "experts" else 2)


@pytest.mark.parametrize("name", [*PLANS, *FORMATS, "experts_8", "own_layers_8"])
def test_peaks_are_as_predicted(runs, name):
    least = 0 if name == "own_layers_8" else 0.97  # In either width, a plan only bounds the activations of those.
    peaks = map(max, zip(*(line["peak_bytes"] for line in runs[name].updates)))
    for peak, planned in zip(peaks, runs[name].plan["ranks"]):
        assert not planned["units"] or least <= peak / planned["peak_bytes"] <= 1
