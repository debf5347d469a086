"""Orders of passes that are made for measured times."""

import random
from dataclasses import replace

import pytest

from mpipe.errors import UserError
from mpipe.planner.cost.predict import predict
from mpipe.planner.cost.simulate import Moment, StageBytes, StageTimes, replay_bytes, replay_seconds
from mpipe.planner.order import check_order
from mpipe.planner.plan_file import read_plan, to_yaml
from mpipe.planner.schedule import PASSES, UPDATE, Op, Schedule
from mpipe.planner.search.list_schedule import StageRoom, list_schedule
from mpipe.planner.search.pipeline import Bindings
from mpipe.planner.search.search import search
from mpipe.planner.search.timed_orders import try_timed_orders
from tests.support.plans import rank, units, write_plan
from tests.support.profiles import random_costs, with_deferrals

LANES = [(0, 1), (0, 1, 0), (0, 1, 0, 1), (0, 1, 2, 1, 0), (0, 1, 2, 0, 1, 2, 0)]


def random_pipeline(seed):
    draw = random.Random(seed)
    lanes, count = draw.choice(LANES), draw.randint(1, 12)
    defers = [draw.random() < 0.6 for _ in lanes]
    times = [StageTimes(draw.uniform(0, 2), draw.uniform(1, 4), 0.01, 0.01, draw.random() * each) for each in defers]
    sizes = [StageRoom(draw.randint(1, 9), draw.randint(0, 12) * each, each) for each in defers]
    least = {lane: sum(own.most for at, own in zip(lanes, sizes) if at == lane) for lane in lanes}
    rooms = {lane: int(need * draw.choice([1, 1.5, 4])) for lane, need in least.items()}
    found = list_schedule(lanes, times, sizes, rooms, count, draw.choice([1, 3]))
    return Schedule(lanes, deferred=found.most_deferred, order=found.order), times, sizes, rooms, count, found


def peak(schedule, sizes, lane, count):
    own = {
        stage: StageBytes(Moment(saved, 0), Moment(max(saved, deferred), 0), saved, deferred, *[0] * 5)
        for stage, (saved, deferred, _) in enumerate(sizes)
        if schedule.lanes[stage] == lane
    }
    return replay_bytes(schedule, own, count, dict.fromkeys(UPDATE, 0)).total


def test_any_order_that_is_found_is_whole_fits_and_takes_the_time_that_the_simulator_says():
    for seed in range(200):
        schedule, times, sizes, rooms, count, found = random_pipeline(seed)
        check_order(found.order, [each.defers for each in sizes])
        assert found.order.split().count("F0") == count
        assert replay_seconds(schedule, times, count) == pytest.approx(found.seconds, rel=0.01), seed
        for lane, room in rooms.items():
            peaks = [peak(schedule, sizes, lane, fewer) for fewer in range(1, count + 1)]
            assert peaks == sorted(peaks) and peaks[-1] <= room, seed


@pytest.mark.parametrize("count", [0, 1, 3, 4, 7])
def test_an_order_serves_any_number_of_micro_batches(count):
    actions = Schedule((0, 1), deferred=(0, 1), order="F0 F0 F1 B1 F0 F1 B0 W1 B1 F1 B0 B1 W1 W1 B0").training(count)
    for op in Op:
        stages = {Op.FORWARD: (0, 1), Op.BACKWARD: (0, 1), Op.SEND_OUTPUT: (0,), Op.RELEASE_OUTPUT: (0,)}.get(op, (1,))
        for stage in stages if op in PASSES or op.name.startswith(("SEND", "RELEASE")) else ():
            assert [index for *key, index in actions if key == [op, stage]] == list(range(count))
    in_flight = [(op is Op.FORWARD) - (op is Op.BACKWARD) for op, stage, _ in actions if not stage]
    assert max((sum(in_flight[:stop]) for stop in range(len(in_flight))), default=0) == min(count, 3)


def test_a_v_of_equal_passes_has_no_bubble():
    """Qi et al., "Pipeline Parallelism with Controllable Memory", give this for ZB-V, with the memory of 1F1B."""
    times = [StageTimes(weight, 2 * weight, weights=weight) for weight in (1.0, 2.0, 1.0)]
    sizes = [StageRoom(size, size, True) for size in (1, 2, 1)]
    found = list_schedule((0, 1, 0), times, sizes, {0: 8, 1: 8}, 8, 1.5)
    assert found.seconds == 8 * 6 + 1  # The second rank starts one pass late.


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("F0 F1 B1 X0", "X0 is not F, B or W"),
        ("F0 F1 F2 B1 B0", "stage 2 does not exist"),
        ("F0 F1 B1 W1 B0 W0", "stage 0 does not defer"),
        ("F1 F0 B1 W1 B0", "F1 comes before the F0 that it needs"),
        ("F0 F1 B0 B1 W1", "B0 comes before the B1"),
        ("F0 F1 B1 B0", "too few of W1"),
        ("F0 F0 F1 B1 W1 B0", "too few of B0"),
        (" ", "too few of F0"),
    ],
)
def test_a_plan_whose_order_would_lose_a_pass_or_hang_is_refused(tmp_path, order, message):
    write_plan(tmp_path / "plan.yaml", [rank(units(2)[:3]), rank(units(2)[3:], deferred=1)], order=order)
    with pytest.raises(UserError, match=message):
        read_plan(tmp_path / "plan.yaml", random_costs(0, 2, 2, 4).model, 2)


@pytest.mark.slow
@pytest.mark.usefixtures("without_timed_orders")
def test_an_order_is_chosen_only_where_it_is_faster_and_fits_and_it_survives_a_plan_file(tmp_path):
    chosen = 0
    for seed in range(16):
        costs = with_deferrals(
            random_costs(seed, 2 + seed % 2, 6, 8, room=(2, 8), train_layers=[None, 4][seed % 4 > 2])
        )
        plain = predict(search(costs, Bindings(replicas=1), 1e5), costs)
        timed = predict(try_timed_orders(plain.plan, costs, lambda _: True, 3e5), costs)
        assert timed.fits and (timed.plan == plain.plan or timed.seconds_per_update < 0.99 * plain.seconds_per_update)
        (tmp_path / "plan.yaml").write_text(to_yaml(timed))
        assert (
            read_plan(tmp_path / "plan.yaml", costs.model, len(timed.ranks))[0] == timed.plan
            or not timed.plan.replicas[0].order
        )
        chosen += bool(timed.plan.replicas[0].order)
        noisy = [replace(device, jitter=1.5) for device in costs.profile.devices]
        noisy_costs = type(costs)(replace(costs.profile, devices=noisy), costs.workload)
        assert try_timed_orders(plain.plan, noisy_costs, lambda _: True, 1e4) == plain.plan
    assert chosen >= 4
