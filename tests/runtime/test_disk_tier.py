"""State on the disk and long samples: predicted sizes, each format, and disks that fail."""

import json

import pytest

from mpipe.checkpoint.directory import CheckpointDirectory
from mpipe.checkpoint.slices import StoredCheckpoint
from tests.support import oracle
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

U = units(4)
SHARES = [((0, 3), (0, 96), (0, 100)), ((3, 4), (96, 256), (100, 256))]
FORMATS = {
    "fp32": [],
    "master_weights": ["precision=bf16"],
    "eight_bits": ["optimizer_bits=8"],
    "adafactor": ["optimizer=adafactor"],
    "frozen": ["lora_rank=4"],
    "nf4": ["lora_rank=4", "quantize=nf4"],
}
# By name: the call that fails, its error, and the update and the method from which it does.
FAILURES = {
    "full_in_the_step": ("pwritev", "ENOSPC", 3, "step"),
    "gone_in_a_pass": ("preadv", "EIO", 3, "compute_gradients"),
    "gone_in_a_save": ("preadv", "ENODEV", 2, "save"),
}
LONG = ["tokens_per_sample=4096", "max_target_positions=4096", "decoder_embed_dim=32", "decoder_attention_heads=1"]
LONG += ["decoder_ffn_embed_dim=512", "decoder_layers=3", "batch_size=2", "max_update=1", "no_save=true"]


@pytest.fixture(scope="module")
def runs(hardware, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk_tier")
    scale = 1 if hardware[0] == "cpu" else 8  # A card's workspaces call for a model 64 times the size.
    model = [
        *("arch=gpt2", "decoder_layers=4", f"decoder_embed_dim={64 * scale}", "decoder_attention_heads=4"),
        *("max_target_positions=32", "vocab_size=256", "dropout=0", "attention_dropout=0", "tokens_per_sample=32"),
        *(f"data={oracle.make_data(folder / 'data', samples=300, vocab=256, length=32)}", "batch_size=4", "lr=1e-3"),
        *("max_update=4", "save_interval_updates=2", "disable_validation=true"),
        f"devices={hardware[0]}@{64 * scale**2}MiB,{hardware[1]}@{64 * scale**2}MiB",
    ]
    disk = [f"offload_dir={folder / 'scratch'}", f"offload_space={16 * scale**2}MiB"]

    def plan(name, first, second, **options):
        return write_plan(folder / f"{name}.yaml", [rank(U[:5], **first), rank(U[5:], **second)], **options)

    spread = {"disk_optimizer": U[:3], "stream": U[2:5], "disk_weights": U[3:5]}
    on_disk, in_ram = plan("on_disk", spread, {"disk_weights": U[5:-1]}), plan("in_ram", {}, {})
    cases = {name: Case([*model, *words, *disk, on_disk]) for name, words in FORMATS.items()}
    cases |= {f"{name}_in_ram": Case([*model, *words, in_ram]) for name, words in FORMATS.items()}
    shares = [rank(U, share, disk_optimizer=U[:1]) for share in SHARES] if scale == 1 else [rank(U), rank([])]
    shared = [*model, "precision=bf16", *disk, write_plan(folder / "shares.yaml", shares)]
    cases["tables_whole"], cases["tables_in_parts"] = Case(shared), Case(shared, ("tables_read_in_parts", 64 * 37))
    cases["rounded"] = Case([*model, "precision=bf16", "memory_efficient=true", *disk, on_disk])
    for name, failure in FAILURES.items():
        cases[name] = Case([*model, *disk, on_disk], ("failing_offload_dir", 1, *failure))
    cases["broken"] = Case([*model, *disk, on_disk], ("failing_offload_dir", 1, *FAILURES["full_in_the_step"]))
    cases["mended"] = Case([*model, *disk, on_disk, f"save_dir={folder / 'broken'}"])
    full = ("failing_offload_dir", 1, "posix_fallocate", "ENOSPC", 0, "__init__")
    cases["full_at_the_start"] = Case([*model, *disk, on_disk], full)
    scored = [f"checkpoint={folder / 'fp32'}", next(word for word in model if word.startswith("devices="))]
    cases["scored_in_ram"] = Case([*scored, in_ram], command="eval")
    cases["scored"] = Case([*scored, *disk, on_disk], command="eval")
    cases["no_room_to_save"] = Case([*model, *disk, on_disk], ("small_disk", 6 * 2**20 * scale**2))
    cases["no_need_to_save"] = Case([*model, *disk, on_disk, "no_save=true"], cases["no_room_to_save"].fault)
    cases["no_folder"] = Case([*model, on_disk])
    cases["no_space"] = Case([*model, *disk, on_disk, "offload_space=64KiB"])

    saving = [{"recompute": own, "offload_activations": own[:-1], "mlp_chunk": 12} for own in (U[1:5], U[5:-1])]
    cases["inputs_and_chunks"] = Case([*model, plan("inputs", *saving, micro_batch_size=2)])
    cases["inputs_in_groups"] = Case([*model, "update_freq=3", plan("groups", *saving, group_size=2, overlap=True)])
    kept = [{"recompute": each["recompute"], "mlp_chunk": 12} for each in saving]
    cases["dropout_offloaded"] = Case([*model, "dropout=0.2", plan("dropped", *saving)])
    cases["dropout_kept"] = Case([*model, "dropout=0.2", plan("kept", *kept)])
    if hardware[0] == "cpu":
        long = [*model, *LONG, f"data={oracle.make_data(folder / 'long_data', samples=2, vocab=256, length=4096)}"]
        cases["long"] = Case([*long, "devices=cpu@8MiB,cpu@64KiB"])
        cases["long_with_room"] = Case([*long, "devices=cpu@256MiB,cpu@64KiB", "stages=1"])
    return run_cases(folder, 2, cases)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_losses_and_the_checkpoint_of_a_run_in_ram(runs, hardware, name):
    on_disk, in_ram = runs[name], runs[f"{name}_in_ram"]
    assert all(entry["disk_bytes"] for entry in on_disk.plan["ranks"])
    # A card and the host round differently, which 8-bit codes and 16-bit weights magnify.
    assert on_disk.losses == pytest.approx(in_ram.losses, rel=1e-6 if hardware[0] == "cpu" else 1e-3)
    if hardware[0] == "cpu":
        stored = (oracle.stored_tensors(run.folder).items() for run in (on_disk, in_ram))
        assert oracle.worst_error(*({key: each.float() for key, each in own} for own in stored)) < 1e-4


def test_a_model_is_scored_from_the_disk(runs):
    on_disk, in_ram = (json.loads(runs[name].ranks[0].said[-1]) for name in ("scored", "scored_in_ram"))
    assert all(seen.disk_bytes for seen in runs["scored"].ranks)
    assert on_disk["loss"] == in_ram["loss"]


def test_a_table_of_tokens_is_loaded_in_parts_with_its_master_copy(runs):
    assert runs["tables_in_parts"].losses == runs["tables_whole"].losses


def test_stochastic_rounding_learns_as_master_weights_do(runs):
    assert runs["rounded"].losses == pytest.approx(runs["master_weights"].losses, rel=2e-3)
    assert runs["rounded"].losses[-1] < 0.95 * runs["rounded"].losses[0]


@pytest.mark.parametrize("name", [*FORMATS, "rounded", "inputs_and_chunks", "inputs_in_groups"])
def test_peaks_and_offloaded_bytes_are_within_3_percent_of_the_plan(runs, name):
    run = runs[name]
    for index, (planned, seen) in enumerate(zip(run.plan["ranks"], run.ranks)):
        peak = max(line["peak_bytes"][index] for line in run.updates)
        assert 0.97 * planned["peak_bytes"] <= peak <= planned["peak_bytes"]
        assert seen.disk_bytes == pytest.approx(planned["disk_bytes"], rel=0.03)
        assert seen.pinned_bytes <= planned["offloaded_bytes"]


@pytest.mark.parametrize("name", ["inputs_and_chunks", "inputs_in_groups"])
def test_offloaded_inputs_take_the_host_ram_that_was_planned(runs, name):
    planned = [entry["offloaded_bytes"] for entry in runs[name].plan["ranks"]]
    assert all(planned) and [seen.pinned_bytes for seen in runs[name].ranks] == planned


def test_chunks_draw_the_same_dropout_masks_wherever_their_inputs_wait(runs):
    assert runs["dropout_offloaded"].losses == runs["dropout_kept"].losses != runs["fp32"].losses


def test_the_planner_chunks_mlps_and_offloads_inputs_only_where_a_long_sample_needs_it(runs, hardware):
    if hardware[0] != "cpu":
        pytest.skip("the budgets are for CPU workers")
    (tight, _), (roomy, _) = (runs[name].plan["ranks"] for name in ("long", "long_with_room"))
    assert tight["mlp_chunk"] == 512 and tight["offload_activations"]
    assert "mlp_chunk" not in roomy and not roomy["offload_activations"]
    (line,), (expected,) = runs["long"].updates, runs["long_with_room"].updates
    assert [line[key] for key in ("loss", "grad_norm")] == pytest.approx(
        [expected["loss"], expected["grad_norm"]], 1e-5
    )
    assert line["peak_bytes"][0] == pytest.approx(tight["peak_bytes"], rel=0.03)


def test_the_plan_shows_what_is_written_in_a_day(runs):
    run = runs["fp32"]
    per_update = run.plan["terabytes_written_per_day"] * 1e12 * run.plan["seconds_per_update"] / 86400
    assert sum(seen.written_bytes for seen in run.ranks) == pytest.approx(4 * per_update, rel=0.03)
    assert any("TB a day" in text and "wears an SSD out" in text for text in run.ranks[0].said)


@pytest.mark.parametrize("name", FAILURES)
def test_a_disk_that_fails_ends_the_run_on_every_rank_and_leaves_the_last_checkpoint_whole(runs, name):
    run = runs[name]
    assert all("offload_dir" in seen.error and "has failed" in seen.error for seen in run.ranks)
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["update-00000002"]
    StoredCheckpoint.open(CheckpointDirectory(run.folder).newest()).verify(0, 1)


def test_a_run_that_never_saves_has_the_room_of_the_checkpoints(runs):
    assert runs["no_need_to_save"].losses == runs["fp32"].losses


def test_the_same_command_carries_on_after_a_failure(runs):
    assert "No space left" in runs["broken"].error
    assert runs["mended"].losses == runs["fp32"].losses


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("full_at_the_start", "No space left on device. Make room"),
        ("no_folder", "Say where, with offload_dir"),
        ("no_room_to_save", "more on the disk than offload_dir and offload_space have room for"),
        ("no_space", "more on the disk than offload_dir and offload_space have room for"),
    ],
)
def test_a_lack_of_room_is_explained_before_training(runs, name, message):
    assert all(message in seen.error for seen in runs[name].ranks)
