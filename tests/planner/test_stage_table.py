"""The search's closed form of a stage's memory, against the simulator's replay."""

import random
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from mpipe.planner.cost.costs import Costs
from mpipe.planner.cost.predict import predict
from mpipe.planner.plan import Plan, Replica, Shard, Stage
from mpipe.planner.schedule import lead
from mpipe.planner.search.offload_levels import Allowance, OffloadLevels, OffloadOrder
from mpipe.planner.search.run_costs import RunCosts
from mpipe.planner.search.runs import RangeMax, Runs
from mpipe.planner.search.stage_table import Pace, StageTable
from tests.support.profiles import long_costs, random_costs, random_layer_costs, with_disk

PLENTY = Allowance(2**40)


def on_three_devices(costs):
    """Rank 0 takes the run that is tested, and the others what comes before and after it."""
    links = dict.fromkeys(combinations(range(3), 2), next(iter(costs.profile.links.values()), None))
    return Costs(replace(costs.profile, devices=costs.profile.devices[:1] * 3, links=links), costs.workload)


def verdicts(costs, draw, recompute, offloads, allowance=PLENTY, mlp_chunk=None):
    """Yields for each run whether the table fits it, the simulator's forecast for the stage, and that stage."""
    model, samples, runs = costs.model, costs.workload.samples, Runs(costs.model)
    group_size, overlap = min(draw.choice([1, 1, 2]), samples), draw.random() < 0.5
    shards = [(Shard(rank, model.whole, None, mlp_chunk),) for rank in range(3)]
    run_costs = RunCosts(runs, costs, shards[0], (1, group_size), recompute, 1.0)
    about = (OffloadOrder(runs), costs, "auto", 1.0, shards[0], *shards[0], allowance)
    levels = [OffloadLevels(*about)] if offloads else []
    groups, tables = -(-samples // group_size), []
    for ahead in (lead(0, overlap), lead(1, overlap)):
        pace = Pace(1, group_size, overlap, min(ahead, groups), groups > ahead, groups >= ahead, groups)
        tables.append(StageTable(run_costs, pace, levels))
    for start, stop in combinations(range(len(runs.units) + 1), 2):
        table = tables[stop < len(runs.units)]
        fits = np.isfinite(table.seconds[runs.number[start, stop]])
        own = table.stage(shards[0], start, stop) if fits else Stage(runs.names[start:stop], shards[0])
        stages = (Stage(runs.names[:start], shards[1]), own, Stage(runs.names[stop:], shards[2]))
        replica = Replica(tuple(each for each in stages if each.units), 1, overlap, samples, 1.0, group_size)
        yield fits, predict(Plan((replica,)), costs).ranks[0], own


def test_for_the_decoder_a_run_fits_the_table_exactly_if_it_fits_the_simulator():
    seen = set()
    for seed in range(30):
        draw = random.Random(seed)
        costs = random_costs(seed, 2, 3, draw.choice([1, 2, 8]), train_layers=draw.choice([None, 2]))
        for fits, rank, _ in verdicts(on_three_devices(costs), draw, "none", offloads=False):
            assert fits == (rank.peak_bytes <= rank.budget_bytes), seed
            seen.add(fits)
    assert seen == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("offloads", [False, True])
def test_whatever_the_table_recomputes_and_offloads_fits_the_simulator(offloads):
    fullest = 0
    for seed in range(40):
        draw = random.Random(seed)
        decoder = random_costs(seed, 2, 3, 8, room=(0.3, 1.5), host=(5, 5), train_layers=draw.choice([None, 2]))
        layers = random_layer_costs(seed, (3e5, 1.5e6))
        layers = Costs(replace(layers.profile, links=decoder.profile.links), layers.workload)
        for costs in (decoder, layers):
            for fits, rank, _ in verdicts(on_three_devices(costs), draw, "auto", offloads):
                assert not fits or rank.peak_bytes <= rank.budget_bytes, seed
                fullest = max(fullest, fits * rank.peak_bytes / rank.budget_bytes)
    assert fullest > 0.99, "too easy"


@pytest.mark.slow
def test_what_the_table_puts_on_the_disk_and_the_inputs_that_it_offloads_keep_to_the_allowance():
    seen = Counter()
    for seed in range(120):
        draw = random.Random(seed)
        costs = with_disk(long_costs(seed, 2, 3, 8, room=(0.3, 1.5), train_layers=draw.choice([None, 2])), 2**40)
        state, chunk = sum(costs.workload.state_bytes("fp32")), draw.choice([None, costs.workload.mlp_chunk])
        allowance = Allowance(int(state * 2 ** draw.uniform(-2.5, 1.5)), int(state * draw.uniform(0, 1)), seed % 3 > 0)
        for fits, rank, stage in verdicts(on_three_devices(costs), draw, "auto", True, allowance, chunk):
            if fits:
                assert rank.peak_bytes <= rank.budget_bytes, seed
                assert rank.offloaded_bytes <= allowance.ram and rank.disk_bytes <= allowance.disk, seed
                own = stage.residency(stage.shards[0])
                assert allowance.weights_to_disk or not own.disk_weights, seed
                seen.update(state=bool(own.disk_optimizer), weights=bool(own.disk_weights))
                seen.update(inputs=bool(stage.offloaded_inputs), both=bool(stage.offloaded_inputs and own.uses_disk))
    assert min(seen.values()) > 5, f"too easy: {seen}"


@pytest.mark.parametrize("count", [1, 2, 7, 16])
def test_range_maxima_equal_plain_ones(count):
    values, (starts, stops) = np.random.default_rng(0).integers(100, size=(2, count)), np.triu_indices(count + 1)
    expected = [[max(row[start:stop], default=0) for start, stop in zip(starts, stops)] for row in values]
    assert RangeMax(starts, stops, count)(values).tolist() == expected
