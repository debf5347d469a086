from itertools import product

import pytest

from mpipe.planner.cost import simulate
from mpipe.planner.cost.simulate import Moment, StageBytes, StageTimes, pipeline_seconds, replay_bytes
from mpipe.planner.schedule import PASSES, UPDATE, Op, Schedule, forward_only, lead, one_forward_one_backward
from tests.support.nccl_rules import Call, RuleViolation, check

SHAPES = list(product(range(1, 5), range(10), (False, True)))


def passes(actions, stage):
    return " ".join(f"{op.name[0]}{index}" for op, at, index in actions if at == stage and op in PASSES)


def test_it_is_one_forward_one_backward():
    actions = list(one_forward_one_backward(3, 4, overlap=False))
    assert passes(actions, 0) == "F0 F1 F2 B0 F3 B1 B2 B3"
    assert passes(actions, 1) == "F0 F1 B0 F2 B1 F3 B2 B3"
    assert passes(actions, 2) == "F0 B0 F1 B1 F2 B2 F3 B3"
    assert passes(one_forward_one_backward(2, 4, overlap=True), 0) == "F0 F1 F2 B0 F3 B1 B2 B3"


@pytest.mark.parametrize(("stages", "micro_batches", "overlap"), SHAPES)
def test_everything_is_done_once_after_what_it_needs(stages, micro_batches, overlap):
    actions = list(one_forward_one_backward(stages, micro_batches, overlap))
    place = {action: index for index, action in enumerate(actions)}
    assert len(place) == len(actions) == micro_batches * (2 * stages + 4 * (stages - 1))
    for stage, index in product(range(stages - 1), range(micro_batches)):
        chain = [(Op.FORWARD, stage), (Op.SEND_OUTPUT, stage), (Op.FORWARD, stage + 1), (Op.BACKWARD, stage + 1)]
        chain += [(Op.SEND_GRADIENT, stage + 1), (Op.RELEASE_OUTPUT, stage), (Op.BACKWARD, stage)]
        places = [place[op, at, index] for op, at in chain]
        assert places == sorted(places)
        assert place[Op.SEND_GRADIENT, stage + 1, index] < place[Op.RELEASE_GRADIENT, stage + 1, index]
    for stage in range(stages):
        in_flight = most = 0
        for op, at, _ in actions:
            in_flight += (at == stage) * ((op is Op.FORWARD) - (op is Op.BACKWARD))
            most = max(most, in_flight)
        assert most == min(micro_batches, lead(stages - 1 - stage, overlap))


def test_deferred_weight_gradients_lag_behind_and_hold_no_transfer_up():
    actions = list(one_forward_one_backward(3, 4, False, deferred=(0, 1, 3)))
    assert passes(actions, 0) == "F0 F1 F2 B0 F3 B1 B2 B3"
    assert passes(actions, 1) == "F0 F1 B0 W0 F2 B1 W1 F3 B2 W2 B3 W3"
    assert passes(actions, 2) == "F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3"
    assert passes(one_forward_one_backward(2, 2, True, deferred=(0, 9)), 1) == "F0 B0 F1 B1 W0 W1"
    assert [action for action in actions if action.op is not Op.WEIGHTS] == list(one_forward_one_backward(3, 4, False))
    for index in range(4):
        assert actions.index((Op.SEND_GRADIENT, 1, index)) < actions.index((Op.WEIGHTS, 1, index))


def test_evaluation_holds_one_output_at_a_time():
    actions = list(forward_only(3, 4))
    assert [op for op, stage, _ in actions if stage == 1] == [Op.FORWARD, Op.SEND_OUTPUT, Op.RELEASE_OUTPUT] * 4
    assert passes(actions, 2) == "F0 F1 F2 F3"


def seconds(times, micro_batches, overlap, deferred=()):
    return pipeline_seconds(Schedule(tuple(range(len(times))), overlap, deferred), tuple(times), micro_batches)


@pytest.mark.parametrize(("stages", "micro_batches"), [(1, 5), (2, 1), (4, 8), (3, 500)])
def test_the_simulator_gives_the_textbook_time(stages, micro_batches):
    times = [StageTimes(1.0, 2.0)] * stages
    assert seconds(times, micro_batches, False) == pytest.approx(3 * (micro_batches + stages - 1))


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 8), (4, 8), (3, 500)])
def test_deferring_leaves_a_third_of_the_bubble(stages, micro_batches):
    """Qi et al., "Zero Bubble Pipeline Parallelism", give (p - 1)(F + B - W) for their schedule H1."""
    times, deferred = [StageTimes(1.0, 2.0, weights=1.0)] * stages, tuple(range(1, stages + 1))
    assert seconds(times, micro_batches, True, deferred) == pytest.approx(3 * micro_batches + stages - 1)


def test_overlap_hides_the_transfers():
    times = [StageTimes(1.0, 2.0, 0.4, 0.4)] * 3
    assert seconds(times, 200, overlap=True) < 3 * 200 * 1.02
    assert seconds(times, 200, overlap=False) > 3.4 * 200


@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_update_is_extrapolated_faithfully(overlap):
    times = [StageTimes(1.0, 2.3, 0.2, 0), StageTimes(1.3, 2.1, 0.1, 0.2), StageTimes(0.7, 2.0, 0, 0.1)]
    replayed = simulate.replay_seconds(Schedule((0, 1, 2), overlap), times, 300)
    assert seconds(times, 300, overlap) == pytest.approx(replayed, rel=0.005)


def test_a_stage_that_does_not_learn_gets_no_gradient_and_the_update_comes_last():
    actions = Schedule((0, 1, 2), frozen_stages=1).training(3)
    assert (passes(actions, 0), passes(actions, 1)) == ("F0 F1 F2", "F0 F1 B0 F2 B1 B2")
    assert {stage for op, stage, _ in actions if op in (Op.SEND_GRADIENT, Op.RELEASE_GRADIENT)} == {2}
    assert tuple(action.op for action in actions[-4:]) == UPDATE


def test_each_pass_is_fetched_before_the_one_ahead_of_it_on_its_ranks():
    actions = Schedule((0, 1, 0), streaming=frozenset({0, 2})).training(3)
    fetches = [(op.name.removeprefix("FETCH_FOR_"), *rest) for op, *rest in actions if op.name.startswith("FETCH")]
    own = [action for action in actions if action.op in PASSES and action.stage != 1]
    assert fetches == [(op.name, *rest) for op, *rest in own]
    for count, action in enumerate(own[:-1]):
        assert sum(op.name.startswith("FETCH") for op, _, _ in actions[: actions.index(action)]) == count + 2


def test_a_fetch_that_compute_does_not_hide_lengthens_its_pass():
    times = (StageTimes(1.0, 2.0, fetch_for_forward=0.25, fetch_for_backward=0.5),)
    assert pipeline_seconds(Schedule((0,), streaming=frozenset({0})), times, 4) == 4 * 3.75


def test_a_receiver_that_waits_for_shapes_cannot_run_ahead():
    times = (StageTimes(1.0, 1.0), StageTimes(3.0, 3.0), StageTimes(2.0, 2.0))
    free, waiting = (pipeline_seconds(Schedule((0, 1, 0), True, sends_shapes=each), times, 8) for each in (False, True))
    assert free < waiting


@pytest.mark.parametrize(("overlap", "in_flight"), [(False, 3), (True, 5)])
def test_the_first_stage_holds_the_textbook_activations_and_the_update_holds_none(overlap, in_flight):
    own = {0: StageBytes(Moment(100, 0), Moment(130, 30), 100, 0, 0, 0, 0, 0, 0)}
    schedule, nothing = Schedule((0, 1, 2), overlap), dict.fromkeys(UPDATE, 0)
    assert replay_bytes(schedule, own, 50, nothing) == (100 * in_flight + 30, 30)
    assert replay_bytes(schedule, own, 2, nothing) == (230, 30)
    assert replay_bytes(schedule, own, 50, nothing | {Op.OPTIMIZER_STEP: 900}) == (900, 900)


def transfer(sender, receiver, size=8, dtype="torch.float32"):
    return Call("transfer", (sender, receiver), (size, dtype))


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        ([[transfer(0, 1), transfer(1, 0)], [transfer(1, 0), transfer(0, 1)]], "deadlock"),
        ([[transfer(0, 1)], []], "deadlock"),
        (
            [[transfer(0, 1), Call("all_reduce", (0, 1), ())], [Call("all_reduce", (0, 1), ()), transfer(0, 1)]],
            "deadlock",
        ),
        ([[transfer(0, 1, size=4)], [transfer(0, 1)]], "mismatch"),
        ([[transfer(0, 1, dtype="torch.int32")], [transfer(0, 1)]], "mismatch"),
    ],
)
def test_the_checker_rejects_what_nccl_would(calls, fault):
    with pytest.raises(RuleViolation, match=fault):
        check(calls)
