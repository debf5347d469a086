"""A user's own layers, on any split, against plain PyTorch."""

import random
from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise, permutations

import pytest
import torch

import mpipe
from mpipe.data.batching.collated import as_pair
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.specs import DeviceSpec
from mpipe.measure.layer_survey import survey
from mpipe.model.sequential.description import Layer, ParameterSpec, SequentialModel
from mpipe.model.sequential.layers import Layers
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import predict
from mpipe.planner.cost.profile import DeviceProfile, HostCosts, Link, Probe, Profile, UnitCost
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Plan, Replica, Shard, Stage
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import obeys, search
from tests.support import nccl_rules, own_layers
from tests.support.oracle import worst_error
from tests.support.plans import rank, stages_of, write_plan
from tests.support.profiles import random_layer_costs
from tests.support.workers import Case, run_cases

TOLERANCE = 1e-4
L = [f"layer.{index}" for index in range(10)]
BY_HAND = {
    "chirps-one": [rank([]), rank(L[:6]), rank([])],
    "chirps-two": [rank(L[:2], recompute=L[1:2]), rank([]), rank(L[2:6], stream=L[2:5], offload_optimizer=L[5:6])],
    "chirps-three": [rank(L[4:6]), rank(L[:1], offload_optimizer=L[:1]), rank(L[1:4], recompute=L[1:4])],
    "oddities-one": [rank(L), rank([]), rank([])],
    "oddities-three": [
        rank(L[:2], stream=L[1:2]),
        rank(L[2:6], recompute=L[2:6], stream=L[3:5]),
        rank(L[6:], recompute=L[6:]),
    ],
    "oddities-replicas": [rank(L, offload_optimizer=L), rank(L[:4], replica=1), rank(L[4:], replica=1)],
    "chirps-overlapping_v": [rank(L[:2] + L[4:6], recompute=L[1:2], stream=[L[1], L[4]]), rank(L[2:4]), rank([])],
    "oddities-disk": [
        rank(L[:2], disk_weights=L[1:2]),
        rank(L[2:6], disk_optimizer=L[2:4], disk_weights=L[4:5]),
        rank(L[6:], disk_optimizer=L[6:]),
    ],
    "oddities-v": [rank(L[:4] + L[8:]), rank(L[4:8]), rank([])],
    "idioms-three": [rank(L[:1], stream=L[:1]), rank(L[1:2], offload_optimizer=L[1:2]), rank(L[2:4])],
    "pooled-overlap": [rank(L[:3]), rank(L[3:4]), rank([])],
    "pooled-replicas": [rank(L[:4], stream=L[2:4]), rank(L[:4], stream=L[2:4], replica=1), rank([])],
    "counting-two": [rank(L[:2]), rank(L[2:4]), rank([])],
}
TOURS = {"chirps": ["two", "three", "one"], "oddities": ["three", "replicas", "one"]}


@cache
def reference(model):
    return own_layers.train_reference(getattr(own_layers, model)())


@pytest.fixture(scope="module")
def runs(hardware, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("own_layers"), {}
    roomy = f"devices={','.join(f'{device}@256MiB' for device in hardware[:3])}"

    def add(name, *words, **options):
        cases[name] = Case([*own_layers.SETTINGS, roomy, *words], layers=name.partition("-")[0], **options)

    plans = {}
    for name, ranks in BY_HAND.items():
        replicas = (
            [{"samples": 1}, {"samples": 2}]
            if "replicas" in name
            else [{"group_size": 1 + ("two" in name), "overlap": "overlap" in name}]
        )
        plans[name] = write_plan(folder / f"{name}.yaml", ranks, replicas)
        disk = [f"offload_dir={folder}", "offload_space=16MiB"] * ("disk" in name)
        add(name, plans[name], *disk, f"validate_at_start={name == 'pooled-replicas'}", watch=True)
    for model, tour in TOURS.items():
        for leg, name in enumerate(tour, 1):
            add(f"{model}-leg_{leg}", plans[f"{model}-{name}"], f"max_update={2 * leg}", f"save_dir={folder / model}")
    add("chirps-planned", "stages=3", watch=True)
    add("chirps-bf16", plans["chirps-three"], "precision=bf16")
    add("chirps-mixed", plans["chirps-three"], fault=("types_by_rank", "fp32", "bf16", "fp16"))
    add("counting-stopped", plans["counting-two"], fault=("interrupt", 1, 17))
    add("counting-resumed", plans["counting-two"], f"save_dir={folder / 'counting-stopped'}")
    add("counting-replicas", "replicas=2")
    add("counting-other", f"save_dir={folder / 'chirps'}")
    if hardware[0] == "cpu":
        small = "devices=cpu@8MiB,cpu@6MiB,cpu@100KiB"
        add("wide-resident", small, "offload=none", watch=True)
        add("wide-offloaded", "devices=cpu@4MiB,cpu@100KiB,cpu@100KiB", watch=True)
        add("wide-too_large", "devices=cpu@4MiB,cpu@100KiB,cpu@100KiB", "offload=none")
        add("wide-no_layer_fits", "devices=3xcpu@100KiB")
    return run_cases(folder, 3, cases)


def assert_ends_as_the_reference(run, model):
    expected = reference(model)
    assert run.losses == pytest.approx(expected.losses, rel=TOLERANCE)
    assert [line["grad_norm"] for line in run.updates] == pytest.approx(expected.norms, rel=TOLERANCE)
    loaded = mpipe.load(run.folder, getattr(own_layers, model)().layers)
    ours, theirs = (
        {key: value.float().nan_to_num(neginf=-1) for key, value in each.state_dict().items()}
        for each in (loaded, expected.model)
    )
    assert worst_error(ours, theirs) < TOLERANCE
    assert run.lines[-1].get("valid_loss", 0) == pytest.approx(expected.valid_loss or 0, rel=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BY_HAND, "chirps-planned", "wide-resident", "wide-offloaded"])
def test_losses_gradients_weights_and_buffers_match_plain_pytorch(runs, name):
    if name not in runs:
        pytest.skip("the budgets are for CPU workers")
    run, model = runs[name], name.partition("-")[0]
    assert_ends_as_the_reference(run, model)
    for update, expected in enumerate(reference(model).gradients):
        for key, gradient in run.gradients(update).items():
            wanted = torch.zeros_like(gradient) if expected[key] is None else expected[key].reshape(gradient.shape)
            assert (gradient - wanted).norm() <= TOLERANCE * wanted.norm(), (update, key)
    for index, entry in enumerate(run.plan["ranks"]):
        assert max(line["peak_bytes"][index] for line in run.updates) <= entry["peak_bytes"] or not entry["units"]
    nccl_rules.check(run.calls)


@pytest.mark.parametrize("model", TOURS)
def test_the_models_do_leave_weights_without_a_gradient(model):
    assert any(each is None for gradients in reference(model).gradients for each in gradients.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chirps-leg_3", "oddities-leg_3", "counting-resumed"])
def test_a_run_resumes_on_another_split_and_after_a_stop_in_mid_update(runs, name):
    assert [seen.status for seen in runs["counting-stopped"].ranks] == [130] * 3
    assert_ends_as_the_reference(runs[name], name.partition("-")[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chirps-bf16", "chirps-mixed"])
def test_autocast_follows_fp32(runs, name):
    assert runs[name].losses == pytest.approx(reference("chirps").losses, rel=0.01)
    assert runs[name].losses != pytest.approx(reference("chirps").losses, rel=1e-6)


@pytest.mark.slow
def test_the_planner_cuts_offloads_or_explains(runs):
    assert len(stages_of(runs["chirps-planned"].plan)) == 3
    assert "layer.2 (Apply) keeps running state" in runs["counting-replicas"].error
    assert "layer.0.conv.weight was [48, 24, 5] and is now absent" in runs["counting-other"].error
    if "wide-resident" in runs:
        assert len(stages_of(runs["wide-resident"].plan)) == 2
        assert runs["wide-offloaded"].plan["ranks"][0]["stream"]
        assert ["offload=auto"] in runs["wide-too_large"].ranks[0].details["suggestions"]
        assert "layer.0 (Sequential) does not fit any device" in runs["wide-no_layer_fits"].error


@pytest.mark.usefixtures("straight_pipelines")
def test_with_room_the_search_over_layers_equals_brute_force():
    for seed in range(25):
        costs = random_layer_costs(seed, (1e8, 2e8))
        units, whole, ranks = tuple(costs.model.units), costs.model.whole, range(len(costs.profile.devices))
        seconds = []
        for order in (order for depth in ranks for order in permutations(ranks, depth + 1)):
            for cuts in combinations(range(1, len(units)), len(order) - 1):
                runs = (units[start:stop] for start, stop in pairwise((0, *cuts, len(units))))
                stages = tuple(Stage(run, (Shard(each, whole),)) for each, run in zip(order, runs))
                plans = (Plan((Replica(stages, overlap=each),)) for each in (False, True))
                seconds += [predict(plan, costs).seconds_per_update for plan in plans]
        found = search(costs, Bindings(replicas=1))
        assert predict(found, costs).seconds_per_update == pytest.approx(min(seconds), rel=1e-6), seed


def test_whatever_the_search_over_layers_finds_fits_and_obeys():
    features = set()
    for seed in range(80):
        costs = random_layer_costs(seed, (3e5, 1.5e6))
        bindings = replace(Bindings(), **[{}, {"recompute": "all"}, {"offload": "none"}, {"offload": "all"}][seed % 4])
        if plan := search(costs, bindings):
            assert predict(plan, costs).fits and obeys(plan, bindings, costs.model), seed
            for _, stage, shard in plan.placements() if seed % 4 == 0 else ():
                features |= {stage.residency(shard).of(unit) for unit in stage.units} | {bool(stage.recompute)}
    assert features == {"resident", "optimizer", "streamed", True, False}


def test_layers_that_share_a_large_weight_over_a_slow_link_get_a_v_schedule():
    table = ParameterSpec("layer.0.table", (1000, 1000), True)
    layers = tuple(Layer("Some", (table,) if index in (0, 7) else (), 100, 100) for index in range(8))
    costs = {Probe(f"layer.{index}", 1, 1): UnitCost(0.1, 0.2, 200, 300, 400) for index in range(8)}
    profile = Profile([DeviceProfile("cpu", "CPU", "fp32", 2**30, costs)] * 2, {(0, 1): Link(1e-3, 1e6)})
    (replica,) = search(Costs(profile, Workload(SequentialModel(layers), 4, 16)), Bindings()).replicas
    assert [stage.ranks for stage in replica.stages] in ([(0,), (1,), (0,)], [(1,), (0,), (1,)])


class Seldom(torch.nn.Linear):
    """Its weights are used only by a wide branch, which one run in five takes."""

    def forward(self, x):
        return super().forward(x).tanh().sum(1, keepdim=True) * x if random.random() < 0.2 else 2 * x


@pytest.mark.parametrize("small_batches", [1, 12])
def test_a_random_branch_is_measured_on_the_largest_batch(small_batches):
    examples = [(torch.ones(rows, 4), ()) for rows in [*[1] * small_batches, 64]]
    layers, device = Layers([Seldom(4, 1000)], seed=0), CpuDevice(DeviceSpec("cpu", "cpu"))
    (found,) = survey(layers, None, examples, device, torch.float32)
    assert found.cost.held_bytes > 4 * 64 * 1000


def test_every_example_reaches_the_later_layers():
    """The one with most bytes is not the one that needs most memory."""
    examples = [
        ((torch.ones(rows, 1), torch.ones(filler)), ()) for rows, filler in [(8, 900), (300, 0), (8, 9), (8, 1)]
    ]
    through = own_layers.Apply(
        lambda self, value: (self.gain * value[0], value[1]), gain=torch.nn.Parameter(torch.ones(1))
    )
    scores = own_layers.Apply(lambda _, value: (value[0] @ value[0].T).tanh().sum(1))
    found = survey(
        Layers([through, through, scores], 0), None, examples, CpuDevice(DeviceSpec("cpu", "cpu")), torch.float32
    )
    assert found[-1].cost.held_bytes > 4 * 300**2


@pytest.mark.parametrize("targets", ["cat", ["cat"], [{"a": 1}], [1, 2], (torch.ones(1), None), [[torch.ones(1)]]])
def test_a_batch_of_anything_but_tensors_is_refused(targets):
    with pytest.raises(mpipe.UserError, match="A batch must be"):
        as_pair((torch.ones(1), targets))


@pytest.mark.parametrize(("has_head", "room", "streamed_ends"), [(False, 1.0, 0), (True, 1.6, 0), (True, 1.42, 2)])
def test_an_embedding_is_streamed_only_if_nothing_else_will_do(has_head, room, streamed_ends):
    """Both prefetch buffers are as large as the largest streamed layer."""
    rows = [1280, *[126] * 24, *[1280] * has_head]
    layers = tuple(Layer("Some", (ParameterSpec(f"layer.{i}.w", (n, 1000), True),), 8, 8) for i, n in enumerate(rows))
    costs = {Probe(f"layer.{index}", 1, 1): UnitCost(0.1, 0.2, 16, 24, 24) for index in range(len(rows))}
    device = DeviceProfile("cpu", "CPU", "fp32", int(room * 15e6), costs, 1e-9, host=HostCosts(1e7, 3e-9, 2e-9))
    plan = search(
        Costs(Profile([device], {}, host_memory={0: 2**40}), Workload(SequentialModel(layers), 4, 2)), Bindings()
    )
    assert len(plan.residency(0).streamed & {"layer.0", "layer.25"}) == streamed_ends
