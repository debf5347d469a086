"""Quantising and dequantising, against bitsandbytes."""

import pytest
import torch

from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.specs import DeviceSpec
from mpipe.ops.interface import Ops
from mpipe.ops.nf4 import Layout, PackedWeight, Scales
from mpipe.ops.quantize import quantize

bnb = pytest.importorskip("bitsandbytes.functional")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

HEADS = (range(6), range(6, 9), range(9, 12))
LAYOUTS = {
    "whole_blocks": Layout(6, 128, True),
    "odd": Layout(5, 71, True),
    "plain_scales": Layout(70, 10, False),
    "transposed_whole_blocks": Layout(128, 6, True, is_transposed=True, period=4, matrices=((range(4),),)),
    "transposed_odd": Layout(77, 67, True, is_transposed=True),
    "interleaved": Layout(36, 40, True, period=12, matrices=tuple((rows,) for rows in HEADS)),
    "stacked": Layout(36, 40, True, period=12, matrices=(HEADS,)),
}
# These take several chunks, and have many nested blocks.
LARGE = {"large": Layout(1100, 520, True), "large_transposed": Layout(520, 1101, True, is_transposed=True)}


def random_weight(layout, dtype=torch.float32):
    weight = torch.randn(layout.height, layout.width, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[1:3] = 0
    return weight


@torch.compiler.set_stance("force_eager")
def through_bitsandbytes(weight, layout):
    """Quantises and dequantises each matrix whole, as [out, in]."""
    result, by_period = torch.empty(weight.shape), torch.arange(layout.height).view(-1, layout.period)
    for spans in layout.matrices:
        rows = torch.cat([by_period[:, span.start : span.stop].flatten() for span in spans])
        matrix = weight[rows].T.contiguous() if layout.is_transposed else weight[rows]
        codes, state = bnb.quantize_4bit(matrix, quant_type="nf4", compress_statistics=layout.is_double)
        state.dtype = torch.float32
        values = bnb.dequantize_4bit(codes, state)
        result[rows] = values.T if layout.is_transposed else values
    return result


def share_of(packed, layout, rows, dtype=torch.float32, device="cpu"):
    codes, *scales = (each.to(device) for each in packed)
    return PackedWeight(layout, codes[rows.start : rows.stop], Scales(*scales), rows.start, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYOUTS | LARGE)
def test_quantising_gives_the_bits_of_bitsandbytes(name, dtype):
    weight = random_weight(layout := (LAYOUTS | LARGE)[name], dtype)
    whole = share_of(quantize(weight, layout), layout, range(layout.height))
    assert whole.dequantized(Kernels(block_elements=2**16)).equal(through_bitsandbytes(weight, layout))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fused", [[], ["nf4"]], ids=["eager", "fused"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_share_has_the_values_of_the_whole(triton_device, name, fused, dtype):
    weight = random_weight(layout := LAYOUTS[name])
    packed, kernels = quantize(weight, layout), Kernels(block_elements=200, fused=frozenset(fused))
    shares = (range(layout.period), range(layout.period, layout.height))
    found = [share_of(packed, layout, rows, dtype, triton_device).dequantized(kernels) for rows in shares]
    assert torch.cat(found).cpu().equal(through_bitsandbytes(weight, layout).to(dtype))


def test_the_scales_do_not_depend_on_the_number_of_threads():
    layout, before, found = Layout(1100, 4096, True), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(quantize(random_weight(layout), layout))
    finally:
        torch.set_num_threads(before)
    assert all(one.equal(other) for one, other in zip(*found))
    assert sum(each.nbytes for each in found[0]) / (layout.height * layout.width) == pytest.approx(0.517, abs=1e-3)


def test_a_product_keeps_no_dequantised_matrix_and_makes_only_one():
    layout, device = Layout(1024, 512, True), CpuDevice(DeviceSpec("cpu", "cpu", cap=2**30))
    weight = share_of(quantize(random_weight(layout), layout), layout, range(layout.height))
    dense, x = weight.dequantized(Kernels()), torch.ones(2, layout.width, requires_grad=True)
    with device.enforcing():
        result = Ops(Kernels(block_elements=2**14)).linear(weight).column_parallel(x, None)
        assert device.allocated_bytes() == result.nbytes
        result.sum().backward()
        assert dense.nbytes < device.take_peak_bytes() < 1.2 * dense.nbytes
    torch.testing.assert_close(x.grad, dense.sum(0).expand_as(x), rtol=1e-4, atol=1e-4)
