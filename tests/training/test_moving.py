"""A run moves to a new plan when a device's speed changes, and learns the same as one that stays."""

import shutil

import pytest

from mpipe.checkpoint.manifest import read_manifest
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.specs import DeviceSpec
from mpipe.measure.speed import SpeedBenchmark
from tests.support import conversations, families, moves, nccl_rules, oracle, own_layers
from tests.support.chat_templates import chat_tokenizer
from tests.support.plans import rank, stages_of, units, write_plan
from tests.support.tiny_models import save_tiny_model
from tests.support.workers import Case, run_cases

TOLERANCE = 1e-4
U, TWO, L = units(oracle.LAYERS), units(families.LAYERS), [f"layer.{index}" for index in range(10)]
SHARES = [((0, 3), (0, 100), (0, 70)), ((3, 5), (100, 160), (70, oracle.VOCAB))]
PLANS = {
    "stages": [rank(U[:3]), rank(U[3:])],
    "other_stages": [rank(U[:5]), rank(U[5:])],
    "partners": [rank(U, share) for share in SHARES],
    "replicas": [rank(U, offload_optimizer=U), rank(U, replica=1)],
    "disk": [rank(U[:4], disk_weights=U[1:3]), rank(U[4:], stream=U[4:6], disk_optimizer=U[5:])],
    "first": [rank(U), rank([])],
    "second": [rank([]), rank(U)],
    "v": [rank(U[:2] + U[6:]), rank(U[2:6])],
    "llama": [rank(TWO[:2]), rank(TWO[2:])],
    "other_llama": [rank(TWO[3:]), rank(TWO[:3], stream=TWO[1:3])],
    "blocks": [rank(["embed", "block.0"]), rank(["block.1", "head"])],
    "other_blocks": [rank(["embed", "block.0", "block.1"], stream=["block.1"]), rank(["head"])],
    "layers": [rank(L[:4]), rank(L[4:])],
    "other_layers": [rank(L[7:]), rank(L[:7], stream=L[3:5])],
    "counting": [rank(L[:2]), rank(L[2:4])],
    "other_counting": [rank(L[:3]), rank(L[3:4])],
}
TOUR = ["stages", "partners", "disk", "replicas", "second", "v"]
OBSTACLES = {
    "full_disk": ((moves.bad_first_save, 1, True), "No space left"),
    "bad_disk": ((moves.bad_first_save, 1, False), "is damaged"),
    "small_disk": (("small_disk", 1_200_000), "That needs"),
    "rehearsal": ((moves.failing_rehearsals, 1, [2]), "ran out of memory"),
    "both_rehearsals": ((moves.failing_rehearsals, 1, [2, 3]), "ran out of memory"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moving")
    model, data = oracle.make_model(folder / "model"), oracle.make_data(folder / "data", samples=17)
    given = {
        name: write_plan(folder / f"{name}.yaml", ranks, [{}, {}] if name == "replicas" else None)
        for name, ranks in PLANS.items()
    }
    metered = ["devices=cpu@64MiB,cpu@64MiB", f"offload_dir={folder / 'scratch'}", "offload_space=64MiB"]
    short = [*oracle.settings(model, data, updates=6), *metered]
    long = [*oracle.settings(model, data, updates=42), "devices=cpu,cpu", "replicas=1", "tensor_parallel=1"]

    def tour(words, names, *faults, **options):
        return Case(words, (moves.touring, [folder / f"{name}.yaml" for name in names], *faults), **options)

    cases = {"steady": Case([*long, given["stages"]], (moves.changing_speed, 1, {2: 3}))}
    cases["slowed"] = Case([*long, "max_update=20"], (moves.changing_speed, 1, {2: 2}))
    cases["to_resume"] = Case([*long, "max_update=16"], (moves.changing_speed, 1, {2: 2}))
    cases["resumed"] = Case([*long, "max_update=22", f"save_dir={folder / 'to_resume'}"], (moves.changing_speed, 1, {}))
    cases["recovered"] = Case([*long, "no_save=true"], (moves.changing_speed, 0, {2: 50, 15: 1}))
    cases["tour"] = tour(short, TOUR)
    cases["unsaved_tour"] = tour([*short, "no_save=true"], TOUR[:3])
    cases["periodic"] = tour([*short, "save_interval_updates=2"], TOUR[:4])

    one_move = ["stages", "other_stages"]
    for name, (fault, _) in OBSTACLES.items():
        cases[name] = tour([*short, "max_update=3"], one_move, fault)
    cases["bad_link"] = tour(short, one_move, (moves.bad_new_link,))
    cases["signalled"] = tour(short, one_move, (moves.signalled, 1))
    cases["after_signal"] = Case([*short, f"save_dir={folder / 'signalled'}"])
    cases["copied"] = tour([*short, "max_update=2"], one_move, (moves.copied, folder / "copied", folder / "after_kill"))
    cases["after_kill"] = Case(short)
    cases["types"] = tour(
        [*short, "fp16_init_scale=8", "fp16_scale_window=1"],
        ["first", "stages", "other_stages", "first", "second"],
        ("types_by_rank", "fp32", "fp16"),
    )
    cases["eight_bits"] = tour([*short, "max_update=3", "optimizer_bits=8", "precision=bf16"], TOUR[:3])
    adapted, lost_base = [*short, "max_update=3", "lora_rank=3"], shutil.copytree(model, folder / "lost_base")
    cases["base_gone"] = tour([*adapted, f"finetune_from_model={lost_base}"], one_move, (moves.base_gone, lost_base))

    llama = [*adapted, f"finetune_from_model={families.make_model(folder / 'base', 'llama')}", "quantize=nf4"]
    layers = [*own_layers.SETTINGS, *metered, "max_update=3"]
    conversations.make_data(folder / "chats")
    tokenizer = chat_tokenizer("chatml")
    save_tiny_model(folder / "phi3", "phi3", layers=2, tokens=len(tokenizer))
    tokenizer.save_pretrained(folder / "phi3")
    blocks = [*conversations.settings(folder / "phi3", folder / "chats"), *metered, "max_update=3"]
    kinds = {"qlora": (llama, "llama", None), "blocks": (blocks, "blocks", None)}
    kinds |= {"layers": (layers, "layers", "oddities"), "counting": (layers, "counting", "counting")}
    for name, (words, plan, own) in kinds.items():
        cases[name] = tour(words, [plan, f"other_{plan}"], layers=own)
        cases[f"steady_{name}"] = Case([*words, given[plan]], layers=own)
    cases["unsaved_qlora"] = tour([*llama, "no_save=true"], ["llama", "other_llama"])
    return run_cases(folder, 2, cases, timeout=400)


def said(run, start):
    return [line for seen in run.ranks for line in seen.said if line.startswith(start)]


def moves_of(run):
    return sorted(int(line.split()[3].rstrip(",")) for line in said(run, "Replanned"))


def kept(run):
    return [read_manifest(path).update for path in sorted((run.folder / "checkpoints").glob("update-*"))]


def learns_the_same(run, steady, updates):
    return run.losses == pytest.approx(steady.losses[:updates], rel=TOLERANCE)


@pytest.mark.slow
def test_a_worker_at_half_speed_loses_units_and_the_losses_stay(runs):
    run = runs["slowed"]
    (update,) = moves_of(run)
    assert "100% + 50%" in said(run, "Replanned")[0]
    before, after = (max(line["busy_seconds"]) for line in run.updates[update - 1 :: 5][:2])
    assert after < 0.8 * before
    fast, slow = map(len, stages_of(run.plan))
    assert fast > slow
    assert learns_the_same(run, runs["steady"], 20)
    assert kept(run) == [20]
    assert nccl_rules.check(run.calls)


@pytest.mark.slow
def test_a_new_link_that_fails_its_check_ends_the_workers_with_the_run_saved(runs):
    assert "corrupts what is sent" in runs["bad_link"].error and kept(runs["bad_link"]) == [1]


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_the_new_plan(runs):
    assert moves_of(runs["to_resume"]) and not moves_of(runs["resumed"])
    assert stages_of(runs["resumed"].plan) == stages_of(runs["slowed"].plan)
    assert learns_the_same(runs["resumed"], runs["steady"], 22)


@pytest.mark.slow
def test_a_worker_that_was_left_out_is_taken_back_and_the_display_follows(runs):
    run = runs["recovered"]
    out, back = moves_of(run)
    assert out < 15 < back <= 15 + 20
    assert [line["update"] for line in run.updates if not line["busy_seconds"][0]] == list(range(out + 1, back + 1))
    assert len(stages_of(run.plan)) == 2
    assert len(said(run, "update ")) == 42
    assert learns_the_same(run, runs["steady"], 42)


@pytest.mark.slow
def test_a_plan_that_was_given_stays(runs):
    assert not moves_of(runs["steady"]) and stages_of(runs["steady"].plan) == [U[:3], U[3:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "checkpoints"), [("tour", 5, [6]), ("unsaved_tour", 2, []), ("periodic", 3, [2, 4, 6])]
)
def test_moves_between_splits_and_tiers_leave_only_the_checkpoints_asked_for(runs, name, count, checkpoints):
    run = runs[name]
    assert moves_of(run) == list(range(1, count + 1))
    assert learns_the_same(run, runs["steady"], 6)
    assert stages_of(run.plan) == stages_of({"ranks": PLANS[TOUR[count]]})
    assert kept(run) == checkpoints and not (run.folder / ".moving").exists()
    assert len(set(run.ranks[0].saves)) == len(run.ranks[0].saves)
    assert nccl_rules.check(run.calls)
    for line in run.updates[count:]:
        assert all(peak <= own["peak_bytes"] for peak, own in zip(line["peak_bytes"], run.plan["ranks"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qlora", "unsaved_qlora", "blocks", "layers", "counting"])
def test_every_kind_of_job_moves(runs, name):
    assert moves_of(runs[name]) == [1]
    assert learns_the_same(runs[name], runs["steady_" + name.removeprefix("unsaved_")], 3)


@pytest.mark.slow
def test_masters_and_eight_bit_moments_move(runs):
    assert moves_of(runs["eight_bits"]) == [1, 2]  # Each move has compared all values.


@pytest.mark.slow
def test_the_loss_scale_moves_and_applies_while_a_working_rank_needs_it(runs):
    assert [line.get("loss_scale") for line in runs["types"].updates] == [None, 8, 16, None, 32, 64]


@pytest.mark.slow
@pytest.mark.parametrize("name", OBSTACLES)
def test_a_run_that_cannot_move_goes_on_with_its_plan(runs, name):
    run = runs[name]
    (warning,) = said(run, "Warning: the devices' speeds")
    assert OBSTACLES[name][1] in warning and not moves_of(run)
    assert stages_of(run.plan) == [U[:3], U[3:]] and kept(run) == [3]
    assert learns_the_same(run, runs["steady"], 3)


@pytest.mark.slow
def test_a_run_whose_base_is_gone_keeps_its_engine(runs):
    (warning,) = said(run := runs["base_gone"], "Warning: the devices' speeds")
    assert "holds only adapters" in warning and len(run.losses) == 3


@pytest.mark.slow
def test_a_signal_or_a_kill_in_the_move_loses_no_update(runs):
    assert [seen.status for seen in runs["signalled"].ranks] == [143, 143]
    for name in ("after_signal", "after_kill"):
        assert said(runs[name], "Resuming")[0].endswith("update-00000001.")
        assert learns_the_same(runs[name], runs["steady"], 6)


def test_the_benchmark_takes_nothing_of_a_budget():
    device = CpuDevice(DeviceSpec("cpu", "cpu", cap=1024))
    with device.enforcing():
        assert SpeedBenchmark(device, device.restrict(1024)).slowness(is_idle=True) > 0
    assert device.take_peak_bytes() == 0
