"""The host's optimizer step, while it is still under way."""

import threading
from unittest import mock

import pytest
import torch

from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.specs import parse_devices
from mpipe.model import ParallelGroup
from mpipe.model.decoder.architecture import Architecture
from mpipe.optim.rule import Rule
from mpipe.optim.slot import Step
from mpipe.planner.cost.workload import Workload
from mpipe.planner.ownership import pieces
from mpipe.planner.plan import Plan, Replica, Residency, Shard, Stage
from mpipe.runtime.state.optimizer import RankOptimizer
from mpipe.runtime.state.parameters import Parameters

MODEL = Architecture(2, 16, 32, 2, vocab_size=32)


def offloaded(shared=()):
    device, workload, names = CpuDevice(parse_devices("cpu")[0]), Workload(MODEL, 8, 1), tuple(MODEL.units)
    units = [MODEL.build_unit(name, MODEL.whole, device.traits.kernels("fp32"), ParallelGroup()) for name in names]
    parameters = Parameters(units, device, workload.formats("fp32"), Residency(frozenset(names)))
    parameters.own(pieces(Plan((Replica((Stage(names, (Shard(0, MODEL.whole),)),)),)), MODEL), workload.rule)
    for slot in parameters.slots.values():
        slot.grad.fill_(1)
    return units, parameters, RankOptimizer(parameters.placed_slots(), workload, device, parameters.pending, shared)


def stopping_at(name, then):
    def update(rule, slots, *others, real=Rule.update):
        if any(slot.spec.name == name for slot in slots):
            then()
        real(rule, slots, *others)

    return mock.patch.object(Rule, "update", update)


def test_a_unit_can_run_before_later_ones_are_updated_and_their_gradients_are_kept_until_then():
    (units, parameters, optimizer), go_on = offloaded(shared=["head.weight"]), threading.Event()
    late = parameters.by_name["mlp.1.out_weight"]
    with stopping_at("mlp.1.in_weight", lambda: go_on.wait(60)):
        optimizer.step(Step(1, 0.5, 1.0, 0))
        assert parameters.by_name["head.weight"].all()
        parameters.zero_gradients()
        parameters.pending.wait_for_unit(units[1])
        assert all(each.all() and not each.grad.any() for each in units[1].parameters())
        assert not late.any() and late.grad.all()
        go_on.set()
        parameters.stored()
    for each in parameters.by_name.values():
        torch.testing.assert_close(each.detach(), torch.full_like(each, -0.5))
        assert not each.grad.any()


def test_a_step_that_failed_half_way_is_never_saved():
    _, parameters, optimizer = offloaded()
    with stopping_at("attn.1.in_weight", mock.Mock(side_effect=MemoryError)):
        optimizer.step(Step(1, 0.5, 1.0, 0))
        for _ in range(2):
            with pytest.raises(MemoryError):
                parameters.stored()
