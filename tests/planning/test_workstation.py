"""Large jobs plan for a workstation. The speeds are the catalogue's, so nothing here is timed."""

import pytest

from benchmarks.workstation import ADAPTERS, AMPLE, FRUGAL

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("job", ADAPTERS, ids=lambda job: f"{job.recipe}-{job.devices}")
def test_adapters_on_a_large_model_or_a_long_sample_use_both_cards(job):
    plan = job.plan()
    assert plan["fits"], plan["error"]
    assert all(rank["units"] for rank in plan["ranks"])


@pytest.fixture(scope="module")
def ample():
    return AMPLE.plan()


@pytest.mark.parametrize("job", FRUGAL, ids=lambda job: f"{job.more[0][0]}-{job.host_memory}")
def test_megatron_11b_keeps_its_share_of_the_speed_with_ample_ram(job, ample):
    plan = job.plan()
    assert plan["fits"], plan["error"]
    assert plan["tokens_per_second"] >= FRUGAL[job] * ample["tokens_per_second"]
