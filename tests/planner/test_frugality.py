"""A little speed is given up for much host RAM, and none for a little."""

from types import SimpleNamespace

import pytest

from benchmarks.search_time import surveyed
from mpipe.planner.cost.predict import predict
from mpipe.planner.search.frugality import most_frugal
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import search
from mpipe.utils.sizes import GIB


def forecast(speed, offloaded, process=4, disk=0):
    """Takes sizes in GiB."""
    return SimpleNamespace(
        tokens_per_second=speed,
        seconds_per_update=1 / speed,
        host_bytes=(process + offloaded) * GIB,
        disk_bytes=disk * GIB,
        plan=SimpleNamespace(uses_disk=bool(disk)),
        ranks=[SimpleNamespace(offloaded_bytes=offloaded * GIB)],
        costs=SimpleNamespace(profile=SimpleNamespace(devices=[SimpleNamespace(machine=0)])),
    )


@pytest.mark.parametrize(
    ("candidates", "chosen"),
    [
        ([forecast(104.7, 23), forecast(100, 0)], 1),
        ([forecast(106, 23), forecast(100, 0)], 0),
        ([forecast(101, 120), forecast(100, 110)], 0),
        ([forecast(101, 0.5, process=0.1), forecast(100, 0, process=0.1)], 0),
        ([forecast(104, 23), forecast(103, 1), forecast(100, 0)], 1),
        ([forecast(108, 40), forecast(104, 20), forecast(100, 0)], 1),
        ([forecast(101, 23), forecast(100, 2, disk=21)], 0),
    ],
    ids=["large", "too slow", "small share", "few bytes", "small next step", "losses add up", "to the disk"],
)
def test_which_saving_is_worth_its_speed(candidates, chosen):
    assert most_frugal(candidates[0], candidates) is candidates[chosen]


@pytest.mark.slow
def test_the_search_finds_a_plan_that_offloads_less_and_is_nearly_as_fast(monkeypatch):
    costs = surveyed("qwen3_32b_qlora", "rtx-3090,rtx-3060", "host_memory=16GiB")
    frugal = predict(search(costs, Bindings()), costs)
    monkeypatch.setattr("mpipe.planner.search.frugality._LEAST_BYTES_SAVED", 2**60)
    fastest = predict(search(costs, Bindings()), costs)
    assert frugal.fits
    assert frugal.host_bytes <= 2 / 3 * fastest.host_bytes
    assert frugal.tokens_per_second >= 0.95 * fastest.tokens_per_second
