"""Timings are noisy and drift. What the planner makes of that, at the start and in the first updates."""

from dataclasses import replace

import pytest

from mpipe.measure.pooling import pool_timings
from mpipe.planner.correction import Correction
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import search
from tests.support import nccl_rules, oracle
from tests.support.plans import rank, units, write_plan
from tests.support.profiles import steady_costs, steady_device
from tests.support.workers import Case, run_cases


def shares_over_time(slowness_by_update, samples=32):
    """The first replica's samples after each update, if the second device is so many times slower than measured."""
    costs = steady_costs([1, 1])
    plan = search(costs, Bindings(replicas=2))
    correction, shares = Correction(plan, costs), []
    for slowness in slowness_by_update:
        first, second = plan.split(samples)
        plan, _ = correction.better_plan([0.1 * first, 0.1 * second * slowness], samples) or (plan, None)
        assert sum(replica.samples for replica in plan.replicas) == 32
        shares.append(plan.replicas[0].samples)
    return shares


def test_samples_follow_the_speeds_seen_in_training_and_then_stay():
    assert shares_over_time([3] * 8) == [16, 20, *[24] * 6]
    assert shares_over_time([1] * 20 + [1 / 3] * 8)[-4:] == [8] * 4


def test_warming_up_a_hiccup_and_a_small_difference_move_no_samples():
    assert shares_over_time([9, 1, 1, 9, 1.03, 1.05, 1.04, 1.05, 1.05]) == [16] * 9


def test_batches_with_fewer_samples_tell_the_same():
    assert shares_over_time([3] * 5, samples=5)[-1] == 24
    assert shares_over_time([1] * 5, samples=5) == shares_over_time([3] * 5, samples=1) == [16] * 5


def test_no_replica_is_left_without_samples():
    assert shares_over_time([1000] * 4)[-1] == 31


def test_only_devices_of_one_kind_within_their_scatter_share_their_timings():
    noisy = [replace(steady_device(slowness), jitter=0.1) for slowness in (1.0, 1.1, 2.0)]
    other_kind, quiet = replace(noisy[1], name="other"), [steady_device(1.0), steady_device(1.1)]

    def slowness(devices):
        probe, cost = next(iter(steady_device(1).costs.items()))
        return [each.costs[probe].backward_seconds / cost.backward_seconds for each in pool_timings(devices)]

    assert slowness([*noisy, other_kind]) == pytest.approx([1.05, 1.05, 2.0, 1.1])
    assert slowness(quiet) == pytest.approx([1.0, 1.1])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("correction")
    model, data = oracle.make_model(folder / "model"), oracle.make_data(folder / "data", samples=80)
    words = [*oracle.settings(model, data), "devices=cpu,cpu", "batch_size=16", "max_update=5", "replicas=2"]
    ranks = [rank(units(oracle.LAYERS), replica=n) for n in (0, 1)]
    given = write_plan(folder / "plan.yaml", ranks, [{"samples": 8}, {"samples": 8}])
    cases = {"free": [], "given": [given], "saved": ["save_interval_updates=1"]}
    cases = {name: Case([*words, *own], ("seconds_per_sample", 1, 7), watch=True) for name, own in cases.items()}
    return run_cases(folder, 2, cases)


def samples_taken(run):
    return [(round(fast), round(slow / 7)) for fast, slow in (line["busy_seconds"] for line in run.updates)]


@pytest.mark.slow
def test_a_worker_that_turns_out_slow_loses_samples_and_the_result_is_the_same(runs):
    free, given = runs["free"], runs["given"]
    fast, slow = (replica["samples"] for replica in free.plan["replicas"])
    assert fast + slow == 16
    assert fast > 3 * slow
    assert free.plan["ranks"][1]["busy"] > free.plan["ranks"][0]["busy"] / 3, "predicted from the corrected speeds"
    assert samples_taken(free)[0] != samples_taken(free)[-1] == (fast, slow)
    assert free.losses == pytest.approx(given.losses, rel=1e-4)
    assert oracle.worst_error(free.gradients(4), given.gradients(4)) < 1e-4
    assert nccl_rules.check(free.calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["given", "saved"])
def test_a_plan_that_was_given_or_has_a_checkpoint_stays(runs, name):
    assert samples_taken(runs[name]) == [tuple(replica["samples"] for replica in runs[name].plan["replicas"])] * 5
