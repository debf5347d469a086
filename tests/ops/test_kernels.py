"""Each operation, eager and fused, against plain PyTorch in fp64."""

import mmap
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpipe.config.settings import Optimizer
from mpipe.hardware.kernels import TRITON_KERNELS, Kernels
from mpipe.measure.kernel_cases import INTERPRETED, Cases
from mpipe.model import ParallelGroup, TensorSpec
from mpipe.ops import launch, norm
from mpipe.ops.adam import AdamStep, fused_adam_
from mpipe.ops.interface import Ops
from mpipe.ops.loss import cross_entropy_
from mpipe.ops.residual import Mask
from mpipe.ops.rotary import HeadNorm
from mpipe.optim.rule import rule_for
from mpipe.optim.slot import Step
from tests.support.units import slot_around

FUSED = Kernels(fused=frozenset(TRITON_KERNELS))
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
FORMS = pytest.mark.parametrize("kernels", [Kernels(widen_norm=True), FUSED], ids=["eager", "fused"])
# One column, a few, more than a tile, and a size that is a multiple of 16. 70 rows take two programs' sums.
SHAPES = pytest.mark.parametrize("shape", [(1, 1), (70, 5), (9, 257), (3, 528)], ids=str)

# Lanes outside a tensor may overflow, and are then not stored.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture
def random(triton_device):
    generator = torch.Generator().manual_seed(0)
    return lambda dtype, *shape: torch.randn(shape, generator=generator).to(triton_device, dtype)


def assert_near(actual, expected, dtype, roundings=1):
    """Within so many roundings of the largest value. fp32 gets more, for its own arithmetic."""
    tolerance = 2e-6 if dtype == torch.float32 else roundings * torch.finfo(dtype).eps / 2 * 1.01
    assert actual.shape == expected.shape
    assert (actual.double() - expected).abs().max() <= tolerance * max(expected.abs().max(), 1)


def compare(ours, theirs, inputs, weights, roundings):
    """Both take the inputs and then the weights, whose fp32 gradients start from 1 to show that they are added to."""
    dtype, leaves = inputs[0].dtype, [x.clone().requires_grad_() for x in (*inputs, *weights)]
    for weight in leaves[len(inputs) :]:
        weight.grad_dtype = torch.float32
        weight.grad = torch.ones_like(weight, dtype=torch.float32)
    wide = [x.double().requires_grad_() for x in (*inputs, *weights)]
    actual, expected = ours(*(x.clone() for x in leaves[: len(inputs)]), *leaves[len(inputs) :]), theirs(*wide)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(each.shape, generator=generator).to(each) for each in actual]
    torch.autograd.backward(actual, [each.clone() for each in upstream])
    torch.autograd.backward(expected, [each.double() for each in upstream])
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == dtype
        assert_near(one.detach(), other.detach(), dtype, roundings)
    for index, (one, other) in enumerate(zip(leaves, wide)):
        assert_near(one.grad, other.grad + (index >= len(inputs)), dtype, roundings)


def roundings(kernels):
    """A fused kernel rounds once, when it stores."""
    return 1 if kernels.fused else 4


def as_if_added(x, bias):
    """The value of `x`, with the gradients of a sum that already holds `bias`."""
    return x + (bias - bias.detach())


def compare_norms(random, kernels, dtype, shape, has_bias):
    def theirs(x, weight, bias=None):
        return F.layer_norm(x, shape[1:], weight, bias, 0.01) if has_bias else F.rms_norm(x, shape[1:], weight, 0.01), x

    def ours(x, weight, bias=None):
        return Ops(kernels).norm(x, weight, bias, 0.01)

    weights = [random(dtype, shape[1]) for _ in range(1 + has_bias)]
    compare(ours, theirs, [random(dtype, *shape) + 1], weights, roundings(kernels))


@pytest.mark.slow
@FORMS
@DTYPES
@pytest.mark.parametrize("shape", [(70, 5), (9, 257), (3, 2064), (2, 8200)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True], ids=["rms", "layer"])
def test_norms(random, kernels, dtype, shape, has_bias):
    compare_norms(random, kernels, dtype, shape, has_bias)


@pytest.mark.parametrize("shape", [(1, 1), (23, 1030), (5, 2500)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True], ids=["rms", "layer"])
def test_a_norms_programs_take_several_tiles_each(random, monkeypatch, shape, has_bias):
    monkeypatch.setattr(norm, "_MOST_BACKWARD_PROGRAMS", 3)
    monkeypatch.setattr(norm, "_WIDEST_BLOCK_BYTES", 4096)
    compare_norms(random, FUSED, torch.float32, shape, has_bias)


ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_accurate": lambda x: F.gelu(x, approximate="tanh"),
    "swiglu": lambda x: F.silu(x[:, 0::2]) * x[:, 1::2],
}


@FORMS
@DTYPES
@SHAPES
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(random, kernels, dtype, shape, name):
    x = 3 * random(dtype, shape[0], shape[1] * (2 if name == "swiglu" else 1))
    compare(
        lambda x, bias: [Ops(kernels).activation(x, bias, name)],
        lambda x, bias: [ACTIVATIONS[name](as_if_added(x, bias))],
        [x],
        [random(dtype, x.shape[1])],
        roundings(kernels),
    )


@pytest.mark.parametrize("name", ["gelu", "gelu_accurate", "swiglu"])
def test_activations_stay_finite_at_the_ends_of_fp16(triton_device, name):
    x = torch.tensor([[-65504, 1, -200, 1, 0, 1, 200, 1, 65504, 1]], dtype=torch.float16, device=triton_device)
    ours, theirs = (lambda x: [Ops(FUSED).activation(x, None, name)]), (lambda x: [ACTIVATIONS[name](x)])
    compare(ours, theirs, [x / 4], [], 1)


def test_a_second_backward_pass_through_an_overwritten_input_is_an_error(random):
    result = Ops(FUSED).activation(random(torch.float32, 2, 4).requires_grad_().clone(), None, "gelu")
    result.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@FORMS
@DTYPES
@SHAPES
@pytest.mark.parametrize(("has_bias", "rate"), [(False, 0), (True, 0), (False, 0.3), (True, 0.3)])
def test_bias_dropout_and_residual(random, kernels, dtype, shape, has_bias, rate):
    mask = Mask(random(dtype, *shape) > -0.5, 1 / (1 - rate)) if rate else Mask()
    inputs, weights = [random(dtype, *shape) for _ in range(2)], [random(dtype, shape[1])] if has_bias else []

    def ours(x, stream, bias=None, kernels=kernels):
        return [Ops(kernels).bias_dropout_add_(x, bias, mask, stream)]

    def theirs(x, stream, bias=0):
        return [stream + (x + bias) * (mask.kept.double() * mask.scale if rate else 1)]

    compare(ours, theirs, inputs, weights, 3)
    # Tensor-parallel ranks on different cards may use either form, and must hold one stream.
    assert ours(inputs[0].clone(), inputs[1], *weights)[0].equal(ours(*inputs, *weights, kernels=Kernels())[0])


@FORMS
@DTYPES
@pytest.mark.parametrize(
    ("shape", "turns"),
    [((1, 1, 1, 3, 2), True), ((3, 45, 1, 3, 12), True), ((2, 7, 3, 5, 80), True), ((2, 9, 2, 4, 5), False)],
    ids=str,
)
def test_rotary_positions(random, kernels, dtype, shape, turns):
    angles = 3 * random(torch.float32, shape[1] + 3, shape[4] // 2)[3:]
    table = torch.stack([angles.cos(), angles.sin()], 1) if turns else None

    def turned(x):
        rotation = torch.polar(torch.ones_like(angles).double(), angles.double())[:, None]
        pairs = torch.complex(*x.chunk(2, 3)) * rotation
        return torch.cat([pairs.real, pairs.imag], 3)

    def theirs(x, bias):
        x = as_if_added(x, bias.view(shape[2:]))
        query, key, value = x[:, :, :, :-2].flatten(2, 3), x[:, :, :, -2], x[:, :, :, -1]
        return (turned(query), turned(key), value) if turns else (query, key, value)

    x = random(dtype, *shape)
    ours = Ops(kernels).split_heads
    compare(lambda x, bias: ours(x, bias, table), theirs, [x], [random(dtype, x[0, 0].numel())], roundings(kernels))


@FORMS
@DTYPES
@pytest.mark.parametrize(
    ("lengths", "heads"), [((1,), (1, 3, 2)), ((9, 1, 125), (1, 3, 12)), ((3, 4), (3, 5, 80))], ids=str
)
@pytest.mark.parametrize("normed", [False, True], ids=["plain", "normed"])
def test_packed_positions_and_the_norm_of_each_head(random, kernels, dtype, lengths, heads, normed):
    angles = 3 * random(torch.float32, max(lengths), heads[2] // 2)
    table = torch.stack([angles.cos(), angles.sin()], 1)
    positions = torch.cat([torch.arange(length, device=table.device) for length in lengths])

    def turned(x, gain=None):
        x, own = F.rms_norm(x, heads[2:], gain, 0.01) if normed else x, angles.double()[positions]
        pairs = torch.complex(*x.chunk(2, 3)) * torch.polar(torch.ones_like(own), own)[:, None]
        return torch.cat([pairs.real, pairs.imag], 3)

    def theirs(x, bias, *gains):
        x = as_if_added(x, bias.view(heads))
        return turned(x[:, :, :, :-2].flatten(2, 3), *gains[:1]), turned(x[:, :, :, -2], *gains[1:]), x[:, :, :, -1]

    def ours(x, bias, *gains):
        return Ops(kernels).split_heads(x, bias, table, positions, HeadNorm(0.01, *gains) if normed else None)

    x, gains = random(dtype, 1, len(positions), *heads), [random(dtype, heads[2]) for _ in range(2 * normed)]
    compare(ours, theirs, [x], [random(dtype, x[0, 0].numel()), *gains], roundings(kernels))


class Replay(ParallelGroup):
    """Stands for the other shares of a vocabulary, whose logits it is given."""

    def __init__(self, logits, target_logits):
        self._logits, self._target_logits = logits.float(), target_logits.float()

    def max_(self, values):
        self._largest = values.copy_(torch.maximum(values, self._logits.amax(1)))

    def sum_(self, values):
        values += torch.stack([(self._logits - self._largest[:, None]).exp().sum(1), self._target_logits])


@FORMS
@DTYPES
@pytest.mark.parametrize(
    ("size", "share", "padded"),
    [
        (1, range(1), 1),
        (101, range(101), 104),
        (9000, range(9000), 9024),
        (101, range(7, 8), 8),
        (5000, range(800, 5000), 4200),
    ],
    ids=str,
)
def test_cross_entropy_turns_logits_into_their_gradient(random, kernels, dtype, size, share, padded):
    whole = 6 * random(dtype, 8, size) + 20
    targets = torch.tensor([0, size - 1, -100, share.start, share.stop - 1, size // 2, size // 9, -1]).to(whole.device)
    wide = whole.double().requires_grad_()
    (32 * (expected := F.cross_entropy(wide, targets.where(targets >= 0, -100), reduction="sum"))).backward()

    group, own = ParallelGroup(), slice(share.start, share.stop)
    if len(share) < size:
        others = whole.clone()
        others[:, own] = 0
        target_logits = others.gather(1, targets.clamp(min=0)[:, None])[:, 0] * (targets >= 0)
        others[:, own] = -torch.inf
        group = Replay(others, target_logits)
    logits = F.pad(whole[:, own], (0, padded - len(share)), value=100)
    assert_near(cross_entropy_(logits.clone(), targets, share, None, group, kernels), expected.detach(), torch.float32)
    assert_near(cross_entropy_(logits, targets, share, 32, group, kernels), expected.detach(), torch.float32)
    assert_near(logits[:, : len(share)], wide.grad[:, own], logits.dtype)
    assert not logits[:, len(share) :].any()


def adam_slot(weight, options, master_dtype, gradient_dtype):
    spec, grad = TensorSpec("", "", tuple(weight.shape)), torch.zeros_like(weight, dtype=gradient_dtype)
    return slot_around(spec, weight, grad, options, master_dtype)


@DTYPES
@pytest.mark.parametrize("shape", [(1, 1), (7, 301), (300,)], ids=str)
def test_adam_unscales_clips_and_steps(random, dtype, shape):
    options = Optimizer(_name="adamw", weight_decay=0.3, adam_eps=1e-2)
    slot = adam_slot(random(dtype, *shape), options, torch.float32, torch.float32)
    theirs = slot.weight.double().requires_grad_()
    oracle = torch.optim.AdamW([theirs], 0.1, eps=1e-2, weight_decay=0.3 if len(shape) > 1 else 0)
    for number in range(1, 5):
        theirs.grad = slot.grad.copy_(128 * random(torch.float32, *shape)).double() / 128
        clip = min(0.5 / (torch.nn.utils.clip_grad_norm_(theirs, 0.5).item() + 1e-6), 1)
        oracle.step()
        rule_for(options).update([slot], Step(number, 0.1, clip / 128, seed=0), 1, FUSED.fused)
    assert_near(slot.master, theirs.detach(), torch.float32)
    assert slot.weight.equal(slot.master.to(dtype))
    for name, state in slot.state.items():
        torch.testing.assert_close(state.double(), oracle.state[theirs][name], rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fp32_gradients", [False, True])
@pytest.mark.parametrize(("start", "lr"), [(1.0, 1e-4), (-0.75, 3e-5), (1234.0, 0.3), (2.0**-20, 2e-8), (0.0, 4e-8)])
def test_adam_rounds_to_a_neighbour_without_bias(triton_device, dtype, fp32_gradients, start, lr):
    options, weight = Optimizer(adam_eps=1e-12), torch.full((2, 16384), start, dtype=dtype, device=triton_device)
    exact = weight[0, 0].item() - lr
    slots = [adam_slot(row, options, dtype, torch.float32 if fp32_gradients else dtype) for row in weight]
    for slot in slots:
        slot.grad.fill_(1)
    rule_for(options).update(slots, Step(1, lr, 1.0, seed=3), 1, FUSED.fused)
    low, high = weight.cpu().unique()
    assert low.item() < exact < high.item() == torch.nextafter(low, high).item()
    assert weight.double().mean().item() == pytest.approx(exact, abs=0.01 * (high.item() - low.item()))
    assert not weight[0].equal(weight[1]), "two tensors share their noise"


def interpreter_of(device):
    if device.type == "cuda":
        pytest.skip("looks inside the interpreter")
    return pytest.importorskip("triton.runtime.interpreter").interpreter_builder


@pytest.mark.parametrize("kernel", TRITON_KERNELS)
def test_kernels_move_the_bytes_that_the_tracer_counts_and_stay_inside_their_tensors(triton_device, kernel):
    builder, touched, launches = interpreter_of(triton_device), [], []

    def noting(name, mask_index):
        def noted(*arguments, _real=getattr(builder, name), **options):  # noqa: B008
            pointers, mask = arguments[0].data, arguments[mask_index].data.astype(bool)  # Some are integers.
            touched.append(pointers[np.broadcast_to(mask, pointers.shape)])
            return _real(*arguments, **options)

        return mock.patch.object(builder, name, noted)

    def run(launched):
        touched.clear()
        launched.run()
        addresses, moved, found = np.concatenate(touched), 0, 0
        for name, tensor in launched.arguments.items():
            if isinstance(tensor, torch.Tensor):
                own = addresses[(addresses >= tensor.data_ptr()) & (addresses < tensor.data_ptr() + tensor.nbytes)]
                is_cached = name in ("weight", "bias", "table", "positions", "query_gain", "key_gain", "absmax")
                # Which of NF4's levels are looked up depends on the codes.
                count = tensor.numel() if name == "constants" else len(np.unique(own) if is_cached else own)
                moved, found = moved + tensor.itemsize * count, found + len(own)
        assert found == len(addresses)
        assert moved == pytest.approx(launched.moved_bytes, rel=0.005), launched.kernel
        launches.append(launched.kernel)

    case = Cases(triton_device, torch.bfloat16, INTERPRETED).of(kernel)
    with noting("create_masked_load", 1), noting("create_masked_store", 2), launch.intercepting(run):
        case(Kernels(fused=frozenset([kernel])))
    assert launches


def untouched(device, dtype, *shape):
    """On the CPU its pages take no memory until they are written."""
    if device.type == "cuda":
        return torch.zeros(shape, dtype=dtype, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    return torch.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize, flags), dtype=dtype).view(shape)


@pytest.fixture
def last_programs(triton_device):
    """The interpreter runs only the end of each grid, which is where offsets pass 2^31."""
    if triton_device.type == "cuda":
        if torch.cuda.mem_get_info()[0] < 40 * 2**30:
            pytest.skip("needs 40 GiB free on the card")
        yield
        return
    builder = interpreter_of(triton_device)

    def run(launched):
        first = max(launched.programs - 12, 0)
        dim, index = builder.set_grid_dim, builder.set_grid_idx
        with (
            mock.patch.object(builder, "set_grid_dim", lambda _, y, z: dim(launched.programs, y, z)),
            mock.patch.object(builder, "set_grid_idx", lambda x, y, z: index(first + x, y, z)),
            mock.patch("triton.runtime.interpreter.GridExecutor._restore_args_dev"),  # It would touch every page.
        ):
            launched._replace(programs=launched.programs - first).run()

    with launch.intercepting(run), mock.patch.object(norm, "_MOST_BACKWARD_PROGRAMS", 2**30):
        yield


def huge_and_small(device, dtype, width):
    """Zeros with more than 2^31 elements but for their last rows, and a copy of those rows."""
    huge = untouched(device, dtype, 2**31 // width + 8, width)
    return huge, huge[-2:].normal_().clone()


HUGE = {
    "norm": lambda ops, x, weight: ops.norm(x, weight, weight, 1e-5)[0],
    "gelu": lambda ops, x, _: ops.activation(x, None, "gelu"),
    "swiglu": lambda ops, x, _: ops.activation(x, None, "swiglu"),
    "residual": lambda ops, x, bias: ops.bias_dropout_add_(
        x, bias, Mask(x.new_empty(x.shape, dtype=torch.bool), 2.0), x
    ),
    "rotary": lambda ops, x, table: ops.split_heads(x.view(-1, 2, 1, 8, 256), None, table[:512].float().view(2, 2, -1))[
        0
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HUGE)
def test_tensors_of_more_than_2_31_elements(triton_device, last_programs, monkeypatch, name):
    if name == "residual":
        real = torch.Tensor.new_empty

        def last_kept(x, *shape, **options):
            made = real(x, *shape, **options)
            made[-2:] = True
            return made

        monkeypatch.setattr(torch.Tensor, "new_empty", last_kept)
    weight, results = torch.randn(2048, dtype=torch.bfloat16, device=triton_device), []
    upstream = torch.randn(2, 2048, dtype=torch.bfloat16, device=triton_device)
    for x in huge_and_small(triton_device, torch.bfloat16, 2048):
        anchor = torch.zeros((), requires_grad=True)
        result = HUGE[name](Ops(FUSED), Tracked.apply(x, anchor, gradients := []), weight)
        grad = untouched(triton_device, torch.bfloat16, *result.shape)
        tail = slice(-2 * result.numel() // len(x), None)
        grad.view(-1)[tail] = upstream.view(-1)[tail]
        results.append(result.detach().view(-1)[tail].clone())
        result.backward(grad)
        results.append(gradients[0])
        del result, grad
    assert results[2].any() and results[3].any()
    assert results[0].equal(results[2]) and results[1].equal(results[3])


class Tracked(torch.autograd.Function):
    """Keeps the last rows of a tensor's gradient, without the copy that a leaf would make of it all."""

    @staticmethod
    def forward(ctx, x, anchor, gradients):
        ctx.gradients = gradients
        return x.data

    @staticmethod
    def backward(ctx, grad):
        ctx.gradients.append(grad[-2:].clone())
        return None, None, None


def test_logits_and_weights_of_more_than_2_31_elements(triton_device, last_programs):
    logits = huge_and_small(triton_device, torch.bfloat16, 4096)
    for own in logits:
        targets = torch.full((len(own),), 4095, device=triton_device)
        cross_entropy_(own, targets, range(4096), 1.0, ParallelGroup(), FUSED)
    assert logits[0][-2:].equal(logits[1]) and (logits[1][:, -1] < -0.9).all()
    del logits, own

    weights, step = huge_and_small(triton_device, torch.bfloat16, 2048), AdamStep(1, 4.0, (0.9, 0.999), 1e-8, 0.25, 1.0)
    signs = weights[1].sign()
    for own in weights:  # The weights decay to nothing, and serve as their own gradient.
        fused_adam_(own, None, own, *(untouched(triton_device, torch.float32, *own.shape) for _ in range(2)), step, 0)
        torch.testing.assert_close(own[-2:], -4 * signs)


def test_lora_takes_the_same_few_products_for_any_number_of_matrices():
    from mpipe.measure.trace import WorkCounter
    from mpipe.ops.linear import Adapter

    def products(places):
        weight, counter = torch.ones(24, 8), WorkCounter()
        factors = [(torch.ones(4 * len(own), 2), torch.ones(2, 8)) for own in places]
        adapters = [Adapter(*(each.requires_grad_() for each in pair), own, 6) for pair, own in zip(factors, places)]
        with counter.counting():
            Ops(Kernels()).linear(weight, adapters).column_parallel(torch.ones(5, 8), None).sum().backward()
        return Counter(bool(call.product_flops) for call in counter.calls)[True]

    assert products([range(6)]) == products([range(4), range(4, 5), range(5, 6)]) == 8
