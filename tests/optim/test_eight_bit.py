"""Adam with 8-bit moments, against bitsandbytes and against 32 bits, eager and fused."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from mpipe.config.settings import Optimizer
from mpipe.hardware.disk import ScratchFile
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.meter import MemoryMeter
from mpipe.measure.adam_case import adam_case
from mpipe.measure.kernel_trials import _agrees
from mpipe.model import TensorSpec
from mpipe.ops.moments import Moment, MomentCoder, dynamic_map
from mpipe.optim.rule import rule_for
from mpipe.optim.slot import Slot, Step
from tests.support.units import slot_around
from tests.support.workers import ROOT

EIGHT = Optimizer(_name="adamw", optimizer_bits=8)
SHAPES = pytest.mark.parametrize("shape", [(9, 64), (7, 300), (3, 4, 512), (2, 1100)], ids=str)
TARGETS = ["75:float16", "86:bfloat16", "89:float32", "90:bfloat16", "120:float16"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


def random(count, *shape):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))


def slot_for(weight, options=EIGHT, master=torch.float32):
    grad = torch.zeros_like(weight, dtype=master)
    return slot_around(TensorSpec("", "", weight.shape), weight.clone(), grad, options, master)


def trained(slot, grads, options=EIGHT, chunk=2**14, fused=(), lr=0.01):
    """Returns the weights before the first update and after each."""
    weights = [slot.master.clone()]
    for number, grad in enumerate(grads, 1):
        slot.grad.copy_(grad)
        rule_for(options).update([slot], Step(number, lr, 1.0, seed=number), chunk, fused)
        weights.append(slot.master.clone())
    return weights


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("is_signed", [True, False])
def test_the_maps_are_those_of_bitsandbytes(is_signed):
    theirs = pytest.importorskip("bitsandbytes").functional.create_dynamic_map(is_signed)
    assert torch.allclose(dynamic_map(is_signed), theirs, rtol=3e-7, atol=0)


@pytest.mark.parametrize("is_signed", [True, False])
def test_a_value_takes_the_nearest_code_to_fp16s_precision(is_signed):
    values = torch.logspace(-6.4, 0, 255 * 40).view(40, 255) * (random(40, 255).sign() if is_signed else 1)
    values = torch.cat([values, torch.ones(40, 1)], 1)
    moment, decoded = Moment(values.to(torch.uint8), torch.empty(40, 1), is_signed), torch.empty_like(values)
    (coder := MomentCoder(values.numel(), values.device)).encode_(3 * values, moment)
    coder.decode(moment, decoded)
    least = (values[..., None] - dynamic_map(is_signed)).abs().amin(2)
    assert ((decoded / 3 - values).abs() <= least + 2**-10 * values.abs()).all()


@pytest.mark.parametrize(("name", "theirs"), [("adam", "Adam8bit"), ("adamw", "AdamW8bit")])
def test_it_follows_bitsandbytes_on_the_same_gradients(name, theirs):
    start, *grads = random(51, 16, 512)
    options, parameter = Optimizer(_name=name, optimizer_bits=8, weight_decay=0.1), torch.nn.Parameter(start.clone())
    oracle = getattr(pytest.importorskip("bitsandbytes").optim, theirs)([parameter], lr=0.01, weight_decay=0.1)
    expected = []
    for grad in grads:
        parameter.grad = grad.clone()
        oracle.step()
        expected.append(
            (parameter.detach().clone(), {k: v.clone() for k, v in oracle.state[parameter].items() if k != "step"})
        )
    trained(slot := slot_for(start, options), grads[:1], options)
    for ours, number in zip(rule_for(options).state_names, "12"):
        codes, scales = (expected[0][1][kind + number] for kind in ("state", "absmax"))
        assert torch.allclose(slot.state[f"{ours}_absmax"].view(-1), scales, rtol=1e-4, atol=0)
        assert ((slot.state[ours].int() - codes).abs() <= 1).float().mean() > 0.99
    eight = trained(slot_for(start, options), grads, options)[-1] - start
    wide = options.model_copy(update={"optimizer_bits": 32})
    exact, reference = trained(slot_for(start, wide), grads, wide)[-1] - start, expected[-1][0] - start
    # Two roundings that differ once go on differing. Still the two are nearer to each other than to 32 bits.
    assert error(eight, reference) < error(reference, exact) < 0.03
    assert error(eight, exact) < 1.05 * error(reference, exact)


def test_a_second_moment_far_below_its_blocks_largest_does_not_blow_up_the_step():
    """As in an embedding, rows seldom have a gradient. Rounded to zero, the steps reach thousands of times the rate."""
    grads = random(40, 32, 256) * torch.logspace(0, -5, 256) * (random(40, 32, 1) > 1.3)
    weights = trained(slot_for(torch.zeros(32, 256)), grads, lr=1.0)
    assert 0.5 < max((after - before).abs().max() for before, after in pairwise(weights)) < 2


@SHAPES
def test_neither_the_split_of_the_rows_nor_the_chunk_changes_a_value(shape):
    start, *grads = random(4, *shape)
    trained(whole := slot_for(start), grads)
    for rows, chunk in ((slice(0, 1), 600), (slice(1, None), 100)):
        trained(part := slot_for(start[rows]), [grad[rows] for grad in grads], chunk=chunk)
        assert all(part.state[name].equal(whole.state[name][rows]) for name in ("exp_avg", "exp_avg_sq"))
        assert torch.allclose(part.weight, whole.weight[rows], rtol=0, atol=1e-6)


@SHAPES
def test_parts_are_contiguous_views_that_tile_a_slot_in_any_tier(tmp_path, shape):
    slot, disk = slot_for(torch.zeros(shape)), ScratchFile(tmp_path)
    slot = replace(slot, state={name: disk.zeros(each.shape, each.dtype) for name, each in slot.state.items()})
    for part in (part for larger in slot.split(1300) for part in larger.split(600)):
        assert part.weight.numel() <= 600 and sum(each.nbytes for each in part.state.values()) < 3 * part.weight.numel()
        for tensor in (part.weight, *part.state.values()):
            assert tensor.is_contiguous()
            tensor.copy_(tensor.cpu() + 1)
    assert all((tensor.cpu() == 1).all() for tensor in (slot.weight, *slot.state.values()))


@pytest.mark.parametrize(("shape", "size"), [((5000,), 8), ((100, 63), 8), ((9, 64), 2.125), ((2, 3, 512), 2.03125)])
def test_bytes_of_state_for_each_parameter(shape, size):
    slot = slot_for(torch.zeros(shape))
    assert sum(each.nbytes for each in slot.state.values()) == size * slot.weight.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_master", [False, True])
def test_steps_too_small_for_16_bits_add_up(dtype, has_master):
    slot = slot_for(torch.full((100, 500), 0.75, dtype=dtype), master=torch.float32 if has_master else dtype)
    trained(slot, torch.ones(50, 1), lr=4e-5)
    assert 0.75 - slot.weight.double().mean().item() == pytest.approx(50 * 4e-5, abs=2**-9 if has_master else 1e-4)
    assert 0.75 - slot.master.double().mean().item() == pytest.approx(50 * 4e-5, rel=0.05)


@SHAPES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunk", [100, 1000, 2**14])
def test_an_update_borrows_what_the_planner_counts(shape, chunk, dtype):
    slot = slot_for(torch.ones(shape, dtype=dtype), master=dtype)
    with MemoryMeter() as meter:
        rule_for(EIGHT).update([slot, slot], Step(1, 0.1, 1.0, seed=0), chunk)
    assert meter.peak - 64 <= rule_for(EIGHT).scratch_bytes(slot.spec, dtype != torch.float32, chunk) <= meter.peak


@SHAPES
def test_the_kernel_steps_as_the_eager_form_from_any_codes(triton_device, shape):
    torch.manual_seed(0)
    eager = slot_for(random(1, *shape)[0].to(triton_device))
    for tensor in eager.state.values():
        tensor.uniform_(0.5, 1) if tensor.is_floating_point() else tensor.random_()
    state = {name: tensor.clone() for name, tensor in eager.state.items()}
    fused = Slot(eager.spec, weight := eager.weight.clone(), eager.grad.clone(), weight, state)
    grads = random(1, *shape) * 10 ** (-8 * torch.rand(shape))
    expected, actual = trained(eager, grads), trained(fused, grads, fused={"adam"})
    assert torch.allclose(actual[1], expected[1], rtol=2e-6, atol=2e-6)
    for name in rule_for(EIGHT).state_names:
        assert torch.allclose(fused.state[f"{name}_absmax"], eager.state[f"{name}_absmax"], rtol=2e-6, atol=0)
        apart = (fused.state[name].int() - eager.state[name]).abs()
        assert apart.max() <= 1 and apart.float().mean() < 0.02


@pytest.mark.parametrize("fused", [(), {"adam"}], ids=["eager", "fused"])
def test_no_gradient_moves_nothing_and_one_that_is_not_finite_shows_in_the_scales(triton_device, fused):
    slot, grads = slot_for(torch.ones(2, 300, device=triton_device)), torch.zeros(2, 2, 300)
    grads[1, 1, 299] = torch.nan
    assert trained(slot, grads, fused=fused)[-1][0].eq(1).all()
    for name in ("exp_avg_absmax", "exp_avg_sq_absmax"):
        assert slot.state[name].view(-1)[:3].eq(0).all() and not slot.state[name][1, 1].isfinite()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_trial_passes_the_kernel_and_would_notice_one_wrong_code(triton_device, dtype):
    torch.manual_seed(0)
    case = adam_case(lambda *shape: torch.randn(shape).to(triton_device, dtype), dtype, 11, 48)
    expected, actual = case(Kernels()), case(Kernels(fused=frozenset(["adam"])))
    assert all(_agrees(one, other, one.dtype) for one, other in zip(actual, expected, strict=True))
    codes = actual[-4]
    assert (codes > 0).float().mean() > 0.9 and len(codes.unique()) > 100
    codes[0, 0] += 1
    assert not _agrees(codes, expected[-4], codes.dtype)


@pytest.mark.slow
def test_the_kernel_compiles_for_every_card_to_vector_loads_within_its_registers(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.eight_bit_builds", *TARGETS]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    for target, kernels in zip(TARGETS, json.loads(done.stdout), strict=True):
        assert [each["kernel"] for each in kernels] == ["adam.step_8bit"] * (1 if "float32" in target else 2)
        assert all(each["is_vectorised"] and not each["spilled_bytes"] for each in kernels)
        assert all(each["shared_bytes"] <= 48 * 1024 for each in kernels)
