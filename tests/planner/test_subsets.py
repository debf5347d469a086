"""Another device never makes a plan slower, or loses it."""

import math
import random
from dataclasses import replace
from itertools import combinations

import pytest

from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import predict
from mpipe.planner.search.bounds import LeastSeconds
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.runs import Runs
from mpipe.planner.search.search import anything_fits, search
from mpipe.planner.search.subsets import subsets
from tests.support.profiles import random_costs, steady_costs, with_deferrals

MEMORY = {"roomy": {"room": (2, 6)}, "tight": {"room": (0.9, 1.6)}, "offload": {"room": (0.3, 1), "host": (0.6, 2)}}


def drawn(seed, devices):
    costs = random_costs(seed, devices, layers=4, samples=8, group_size=2, **list(MEMORY.values())[seed % 3])
    return with_deferrals(costs) if seed % 2 else costs


def without(costs, left_out):
    """The run on one device fewer, with the same room to offload to."""
    profile, kept = costs.profile, [rank for rank in range(len(costs.profile.devices)) if rank != left_out]
    links = {(a, b): profile.link(kept[a], kept[b]) for a, b in combinations(range(len(kept)), 2)}
    memory = {machine: size - 4 * costs.model.largest_read for machine, size in profile.host_memory.items()}
    devices = [profile.devices[rank] for rank in kept]
    fewer = Costs(replace(profile, devices=devices, links=links, host_memory=memory), costs.workload)
    assert fewer.host_room(0) == costs.host_room(0)
    return fewer


def seconds(costs, effort):
    plan = search(costs, Bindings(), effort)
    assert plan is None or predict(plan, costs).fits
    return predict(plan, costs).seconds_per_update if plan else math.inf


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6, 7, 8, 10, 11, 13, 21])
def test_another_device_never_slows_a_plan_or_loses_it(seed, monkeypatch):
    # With little effort each search is erratic, as it is on a large model. The steps in all stay the usual ones.
    monkeypatch.setattr("mpipe.planner.search.search._EFFORTS_IN_ALL", math.inf)
    costs = drawn(seed, devices := 2 + seed % 5)
    fewer = without(costs, random.Random(seed).randrange(devices))
    assert seconds(costs, effort=3e4) <= seconds(fewer, effort=3e4)


@pytest.mark.slow
def test_no_plan_beats_the_bound_and_the_quick_answer_agrees_on_what_fits():
    outcomes = set()
    for seed in range(18):
        costs = drawn(seed, devices := 1 + seed // 6)
        found = seconds(costs, effort=3e4)
        assert LeastSeconds(costs, may_offload=True)(range(devices)) <= found * (1 + 1e-9), seed
        assert anything_fits(Runs(costs.model), costs, Bindings()) == math.isfinite(found), seed
        outcomes.add(math.isfinite(found))
    assert outcomes == {True, False}, "too easy"


def test_every_subset_comes_once_and_equal_devices_count_as_one_kind():
    assert len({ranks for _, ranks in subsets(drawn(0, 4), Bindings())}) == 15
    assert [len(ranks) for _, ranks in subsets(drawn(0, 4), Bindings(stages=3))] == [4, 3, 3, 3, 3]
    assert [ranks for _, ranks in subsets(steady_costs([1, 1]), Bindings())] == [(0, 1), (0,)]


def test_the_worker_of_a_device_that_is_left_out_still_takes_host_ram():
    costs = drawn(2, 3)
    assert costs.among((0, 2)).host_room(0) == costs.host_room(0) > 0
    assert costs.among((0, 2)).profile.link(0, 1) == costs.profile.link(0, 2)
