"""Equal real cards are measured apart, and must still be searched as one kind."""

import pickle
from dataclasses import replace
from itertools import combinations

from mpipe.measure.pooling import pool_timings
from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.profile import Deferral, HostCosts, Link, Profile
from mpipe.planner.plan import Shard
from mpipe.planner.search.cuts import Orders
from mpipe.planner.search.likeness import likeness, with_equal_budgets
from tests.support.profiles import steady_costs, steady_device


def measured(noise, **changes):
    device = steady_device(noise)
    timings = {
        "step_seconds_per_parameter": 1e-10 * noise,
        "host": HostCosts(1e10 / noise, 1e-9 * noise, 1e-9 * noise),
        "jitter": 0.05 * noise,
        "deferrals": dict.fromkeys(device.costs, Deferral(0.4 * noise, 10, 20, 0)),
    }
    return replace(device, is_cpu=False, **timings | changes)


def gathered(devices, links=None):
    slow = dict.fromkeys(combinations(range(len(devices)), 2), Link(1e-5, 1e10))
    profile = Profile(pool_timings(pickle.loads(pickle.dumps(devices))), slow | (links or {}))
    return Costs(profile, steady_costs([1, 1]).workload)


def classes(costs):
    layout = [(Shard(rank, costs.model.whole),) for rank in range(len(costs.profile.devices))]
    return [[shards[0].rank for shards in members] for members in Orders(layout, costs, None).classes]


def test_cards_that_differ_only_by_noise_are_one_kind():
    slow_slot = HostCosts(2e9, 1e-9, 1e-9)
    devices = [measured(1), measured(1.03), measured(2), measured(1, host=slow_slot), measured(1, budget_bytes=2**32)]
    assert classes(gathered([*devices, measured(0.98)])) == [[0, 1, 5], [2], [3], [4]]


def test_nearly_equal_budgets_are_taken_as_the_least_of_them():
    budgets = [2**33, 2**33 - 2**21, 2**33 + 2**22, 2**32, 2**33]
    costs = with_equal_budgets(gathered([measured(1, budget_bytes=budget) for budget in budgets]))
    assert classes(costs) == [[0, 1, 2, 4], [3]]
    assert {device.budget_bytes for device in costs.profile.devices} == {2**33 - 2**21, 2**32}


def test_a_pair_on_a_faster_link_is_not_taken_for_the_others():
    costs = gathered([measured(1)] * 4, {(0, 1): Link(1e-5, 5e10), (1, 2): Link(1e-5, 1.02e10)})
    fast, one, other = (likeness(tuple(Shard(r, costs.model.whole) for r in (n, n + 1)), costs) for n in range(3))
    assert fast != one == other
