"""Every form of attention against scores, a dense mask and softmax in fp64."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from mpipe.hardware.meter import MemoryMeter
from mpipe.hardware.traits import card_traits, cpu_traits
from mpipe.ops import window
from mpipe.ops.attention import attention_backends, causal_attention

CPU = cpu_traits(False).kernels("fp32")
AMPERE, TURING = (card_traits(capability, True).kernels("fp16") for capability in ((8, 6), (7, 5)))
ON_A_CARD = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")]
)


def by_definition(query, key, value, reach):
    key, value = (x.repeat_interleave(query.shape[2] // key.shape[2], 2) for x in (key, value))
    positions = torch.arange(key.shape[1], device=key.device)
    back = positions[-query.shape[1] :, None] - positions
    scores = torch.einsum("sqhd,skhd->shqk", query, key) * 0.2
    scores = scores.masked_fill((back < 0) | (back >= (reach or len(positions))), -torch.inf)
    return torch.einsum("shqk,skhd->sqhd", scores.softmax(3), value).flatten(2)


def heads(queries, keys, size=8, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, queries, 4, size), (2, keys, 2, size), (2, keys, 2, size)]
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def worst_error(inputs, reach, kernels):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = causal_attention(*inputs, reach, 0.0, 0.2, kernels), by_definition(*wide, reach)
    upstream = torch.randn_like(actual)
    ours, theirs = torch.autograd.grad(actual, inputs, upstream), torch.autograd.grad(expected, wide, upstream.double())
    pairs = zip((actual, *ours), (expected, *theirs))
    return max(((one - other).abs().max() / other.abs().max().clamp(min=1)).item() for one, other in pairs)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(window, "_LEAST_BLOCK", 4)
    monkeypatch.setattr(window, "_MOST_BLOCK", 6)


@pytest.mark.parametrize("kernels", [CPU, AMPERE], ids=["repeated", "grouped"])
@pytest.mark.parametrize("reach", [None, 1, 3, 5, 13, 22, 23, 99])
@pytest.mark.parametrize(("queries", "keys"), [(23, 23), (9, 23), (1, 23), (1, 1)])
def test_any_window_over_any_past(small_blocks, kernels, reach, queries, keys):
    assert worst_error(heads(queries, keys), reach, kernels) < 2e-6


@pytest.mark.parametrize("device", [ON_A_CARD])
@pytest.mark.parametrize("fused", [(), ("flash_window", "cudnn_attention")], ids=["eager", "fused"])
@pytest.mark.parametrize(("reach", "length", "size"), [(None, 512, 64), (100, 700, 128), (None, 70, 208), (9, 70, 256)])
def test_a_cards_kernels(device, fused, reach, length, size):
    kernels = replace(card_traits(torch.cuda.get_device_capability(), True).kernels("fp16"), fused=frozenset(fused))
    assert worst_error(heads(length, length, size, device, torch.float16), reach, kernels) < 5e-3


@pytest.mark.parametrize("device", ["cpu", ON_A_CARD])
@pytest.mark.parametrize(("reach", "size"), [(None, 64), (5, 64), (None, 208), (None, 256)])
def test_dropout_is_the_same_with_gradients_and_without(small_blocks, device, reach, size):
    """The values' gradient is then the transpose of the same linear map."""
    is_card = device == "cuda"
    kernels = card_traits(torch.cuda.get_device_capability(), True).kernels("fp16") if is_card else CPU
    inputs, results = heads(23, 23, size, device, torch.float16 if is_card else torch.float32), []
    for learns in (False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(learns):
            results.append(causal_attention(*inputs, reach, 0.5, None, kernels))
    assert results[0].equal(results[1])
    assert not torch.allclose(results[0], causal_attention(*inputs, reach, 0.0, None, kernels), atol=0.1)
    (grad,) = torch.autograd.grad(results[1], inputs[2], results[0])
    assert (grad.float() * inputs[2]).sum().item() == pytest.approx(results[0].float().square().sum().item(), rel=2e-3)


def test_a_window_takes_memory_in_proportion_to_the_length():
    def peak(length):
        inputs = heads(length, length)
        with MemoryMeter() as meter:
            causal_attention(*inputs, 64, 0.0, None, CPU).sum().backward()
        return meter.peak

    assert peak(4096) < 2 * peak(2048) < 0.6 * 4 * 2048**2


@pytest.mark.parametrize(
    ("kernels", "size", "kv_heads"),
    [(AMPERE, 8, 2), (TURING, 8, 4), (card_traits((8, 6), True).kernels("fp32"), 8, 4), (AMPERE, 208, 4)],
)
def test_keys_are_repeated_only_where_flash_attention_cannot_run(kernels, size, kv_heads):
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        causal_attention(*heads(5, 5, size), None, 0.0, None, kernels)
    assert (attention.call_args.args[1].shape[1], attention.call_args.kwargs["enable_gqa"]) == (kv_heads, kv_heads == 2)


def test_flash_attention_is_told_the_window_and_takes_its_own_backward_pass():
    inputs, kernels = heads(40, 40, 64, "meta", torch.float16), replace(AMPERE, fused=frozenset(["flash_window"]))
    node = causal_attention(*inputs, 7, 0.0, None, kernels).grad_fn.next_functions[0][0]
    assert (node.name(), node._saved_window_size_left, node._saved_is_causal) == ("FlashAttentionBackward0", 6, True)
    assert node._saved_key.shape == inputs[1].shape


@pytest.mark.parametrize(
    ("length", "size", "dropout", "best"),
    [
        (1024, 128, 0.0, SDPBackend.CUDNN_ATTENTION),
        (None, 128, 0.0, SDPBackend.FLASH_ATTENTION),
        (1023, 128, 0.0, SDPBackend.FLASH_ATTENTION),
        (1024, 64, 0.1, SDPBackend.FLASH_ATTENTION),
        (1024, 192, 0.1, SDPBackend.FLASH_ATTENTION),
        (1024, 256, 0.0, SDPBackend.FLASH_ATTENTION),
        (1024, 200, 0.0, SDPBackend.EFFICIENT_ATTENTION),
        (1024, 200, 0.1, SDPBackend.EFFICIENT_ATTENTION),
        (1024, 256, 0.1, SDPBackend.EFFICIENT_ATTENTION),
    ],
)
def test_no_kernel_is_allowed_that_torch_would_use_only_without_gradients(length, size, dropout, best):
    assert attention_backends(length, size, dropout, replace(AMPERE, fused=frozenset(["cudnn_attention"])))[0] == best
    assert SDPBackend.CUDNN_ATTENTION not in attention_backends(length, size, dropout, AMPERE)
