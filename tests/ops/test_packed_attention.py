"""Every form of packed attention against the definition, one sequence at a time."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mpipe.hardware.meter import MemoryMeter
from mpipe.hardware.traits import card_traits
from mpipe.measure.kernel_cases import Cases, Size
from mpipe.measure.trace import WorkCounter
from mpipe.ops import varlen, window
from mpipe.ops.attention import causal_attention
from tests.ops.test_attention import AMPERE, CPU, ON_A_CARD, TURING, by_definition
from tests.support.varlen import on_the_cpu

FLASH = replace(AMPERE, fused=frozenset(["flash_varlen"]))
EFFICIENT = replace(TURING, fused=frozenset(["efficient_varlen"]))
FORMS = {"repeated": CPU, "grouped": AMPERE, "flash": FLASH, "efficient": EFFICIENT}
MIXES = [(23,), (1,), (1, 1, 1), (9, 1, 140, 2, 33, 5, 70, 1, 1, 12)]


def heads(lengths, size=8, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(1, sum(lengths), count, size, generator=generator) for count in (4, 2, 2))
    return [x.to(device, dtype).requires_grad_() for x in drawn]


def worst_error(inputs, lengths, reach, kernels):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    actual = causal_attention(*inputs, reach, 0.0, 0.2, kernels, lengths)
    expected = torch.cat([by_definition(*own, reach) for own in zip(*(x.split(lengths, 1) for x in wide))], 1)
    upstream = torch.randn_like(actual)
    ours, theirs = torch.autograd.grad(actual, inputs, upstream), torch.autograd.grad(expected, wide, upstream.double())
    pairs = zip((actual, *ours), (expected, *theirs))
    return max(((one - other).abs().max() / other.abs().max().clamp(min=1)).item() for one, other in pairs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reach", [None, 1, 5, 33])
@pytest.mark.parametrize("lengths", MIXES, ids=str)
def test_no_sequence_sees_another(monkeypatch, form, reach, lengths):
    monkeypatch.setattr(window, "_LEAST_BLOCK", 4)
    with on_the_cpu() as calls:
        assert worst_error(heads(lengths), lengths, reach, FORMS[form]) < 2e-6
    has_window = reach is not None and reach < sum(lengths)
    assert bool(calls) == (form == "flash" or (form == "efficient" and not has_window))


@pytest.mark.parametrize("device", [ON_A_CARD])
@pytest.mark.parametrize("fused", [(), ("flash_varlen", "efficient_varlen")], ids=["eager", "fused"])
@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize(("reach", "size"), [(None, 64), (33, 128), (None, 256)])
@pytest.mark.parametrize("lengths", MIXES, ids=str)
def test_a_cards_kernels(device, fused, flash, reach, size, lengths):
    kernels = card_traits(torch.cuda.get_device_capability(), True).kernels("fp16")
    kernels = replace(kernels, fused=frozenset(fused), flash=flash and kernels.flash)
    assert worst_error(heads(lengths, size, device, torch.float16), lengths, reach, kernels) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("form", ["flash", "efficient"])
def test_no_mix_makes_a_call_take_more_than_was_reserved(form):
    peaks = set()
    for lengths in [(256, 256), (1,) * 512, (256, *(2,) * 128), (129, 129, 129, 125), (*(3,) * 100, 212)]:
        inputs = heads(lengths, 64, dtype=torch.bfloat16)
        with on_the_cpu() as calls, MemoryMeter() as meter:
            result = causal_attention(*inputs, None, 0.0, None, FORMS[form], lengths)
            grad = torch.ones_like(result)
            held = meter.allocated
            torch.autograd.grad(result, inputs, grad)
        totals = 3 * inputs[0].nbytes
        assert held + totals + max(calls) <= meter.peak
        peaks.add((held, meter.peak))
    assert len(peaks) == 1


def test_conversations_of_usual_lengths_take_one_call_of_flash_attention():
    assert len(list(varlen.Flash(None).groups([700, 90, 310, 1200, 45, 260, 380, 150, 961]))) == 1


@pytest.mark.parametrize(("form", "reach"), [("flash", None), ("flash", 64), ("efficient", None)])
def test_the_tracer_counts_what_it_does_for_separate_rows(form, reach):
    def flops(rows, lengths):
        kernels = replace(FORMS[form], fused=FORMS[form].fused | {"flash_window"})
        with FakeTensorMode(allow_non_fake_inputs=True), (counter := WorkCounter()).counting():
            inputs = [
                torch.empty(rows, 1536 // rows, 4, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
            ]
            causal_attention(*inputs, reach, 0.0, None, kernels, lengths).sum().backward()
        return sum(call.attention_flops for call in counter.calls)

    assert flops(1, (512,) * 3) == flops(3, None) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), [("flash_varlen", "flash"), ("efficient_varlen", "efficient")])
def test_the_trial_takes_several_calls_and_agrees(name, form):
    case = Cases(torch.device("cpu"), torch.float32, Size(11, 48, 128)).of(name)
    with on_the_cpu() as calls:
        torch.testing.assert_close(case(FORMS[form]), case(replace(FORMS[form], fused=frozenset())))
    assert len(calls) > 2


def test_dropout_repeats_without_gradients():
    inputs, results = heads(lengths := MIXES[-1]), []
    for learns, rate in ((False, 0.5), (True, 0.5), (True, 0.0)):
        torch.manual_seed(0)
        with torch.set_grad_enabled(learns):
            results.append(causal_attention(*inputs, None, rate, None, CPU, lengths))
    assert results[0].equal(results[1])
    assert not torch.allclose(results[0], results[2], atol=0.1)


def test_lengths_that_do_not_fill_the_row_are_an_error():
    with pytest.raises(ValueError, match="do not fill"):
        causal_attention(*heads([9]), None, 0.0, None, CPU, [4, 4])
