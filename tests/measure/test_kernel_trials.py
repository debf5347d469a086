"""A kernel is used only where it agrees with its eager form and is faster."""

import os
import re
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mpipe.errors import UserError
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.cuda import CudaDevice
from mpipe.hardware.kernels import TRITON_KERNELS
from mpipe.hardware.specs import DeviceSpec
from mpipe.hardware.traits import card_traits
from mpipe.measure import kernel_trials
from mpipe.measure.kernel_cases import INTERPRETED, Cases
from mpipe.measure.kernel_trials import choose_kernels
from mpipe.ops import launch
from mpipe.workers import preflight
from tests.support.commands import MPIPE, run

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MPIPE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def card(triton_device, monkeypatch):
    """The interpreter stands in for a card, on which every kernel but those in `slow` halves the time."""
    if triton_device.type == "cuda":
        pytest.skip("the real card is tried instead")
    device = CpuDevice(DeviceSpec("cuda:0", "cpu"))
    device.traits, device.slow = card_traits((7, 5), True), set()

    def seconds(_, case, kernels):
        return 2.0 if not kernels.fused else 2.1 if kernels.fused & device.slow else 1.0

    monkeypatch.setattr(kernel_trials, "_is_interpreted", lambda: False)
    monkeypatch.setattr(kernel_trials, "Cases", lambda where, dtype, _: Cases(where, dtype, INTERPRETED))
    monkeypatch.setattr(kernel_trials, "_seconds", seconds)
    return device


def spoiling(kernel, argument, spoil):
    def run_and_spoil(launched):
        launched.run()
        if launched.kernel == kernel:
            spoil(launched.arguments[argument].view(-1))

    return launch.intercepting(run_and_spoil)


def lines_for(verdicts):
    devices = SimpleNamespace(labels=["cuda:0"], verdicts=[verdicts])
    return list(preflight.kernel_lines(SimpleNamespace(devices=devices)))


def test_a_slower_kernel_is_left_out_unless_all_are_asked_for(card):
    card.slow = {"gelu"}
    verdicts = choose_kernels(card, "fp32", "auto")
    assert verdicts.kept == set(TRITON_KERNELS) - {"gelu"}
    # A CPU has no variable-length attention either.
    assert lines_for(verdicts) == ["Rank 0 (cuda:0) uses 8 of 10 fused kernels. Left eager: gelu, efficient_varlen."]
    assert choose_kernels(card, "fp32", "fused").kept == set(TRITON_KERNELS)
    assert choose_kernels(card, "fp32", "eager") == ("fp32", (), frozenset(), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "argument", "spoil", "left_out"),
    [
        ("rotary.rotate", "key", lambda values: values[-1:].add_(1), {"rotary"}),
        ("norm.backward", "weight_sums", lambda values: values.mul_(1.01), {"rms_norm", "layer_norm"}),
        ("adam.step", "square", lambda values: values[:1].fill_(torch.nan), {"adam"}),
        ("adam.step", "master", lambda values: values.mul_(1.001 if values.dtype == torch.float32 else 1), {"adam"}),
        ("loss.gradient", "logits", lambda values: values[-1:].fill_(2), {"cross_entropy"}),
        ("residual.forward", "x", lambda values: values.view(torch.int16)[:1].add_(1), {"residual"}),
    ],
)
def test_a_kernel_that_is_wrong_anywhere_is_left_out_or_refused(card, kernel, argument, spoil, left_out):
    with spoiling(kernel, argument, spoil):
        assert set(TRITON_KERNELS) - choose_kernels(card, "fp16", "auto").kept == left_out
    with pytest.raises(UserError, match=f"on cuda:0: ({'|'.join(left_out)}) disagrees with its eager form"):
        choose_kernels(card, "fp16", "fused")


@pytest.mark.parametrize(
    ("kernel", "argument", "left_out"),
    [
        ("adam.step", "mean", {"adam"}),
        ("tiles.add_rows", "total", set(TRITON_KERNELS) - {"cross_entropy", "adam", "nf4"}),
    ],
)
def test_a_kernel_that_forgets_what_it_should_add_to_is_left_out(card, kernel, argument, left_out):
    def forget_and_run(launched):
        if launched.kernel == kernel:
            launched.arguments[argument].zero_()
        launched.run()

    with launch.intercepting(forget_and_run):
        assert set(TRITON_KERNELS) - choose_kernels(card, "bf16", "auto").kept == left_out


def test_answers_are_cached_by_card_and_type_but_errors_are_not(card, tmp_path):
    with spoiling("adam.step", "mean", mock.Mock(side_effect=torch.OutOfMemoryError("Full.\nMore."))):
        assert ("adam", "fails (Full)", None) in choose_kernels(card, "fp32", "auto").trials
    card.slow = set(TRITON_KERNELS) - {"adam"}
    assert choose_kernels(card, "fp32", "auto").kept == set(TRITON_KERNELS)
    assert choose_kernels(card, "fp16", "auto").kept == {"adam"}
    card.name = "another"
    assert choose_kernels(card, "fp32", "auto").kept == {"adam"}
    for file in (tmp_path / "cache").glob("*/trial.json"):
        file.write_text("{")
    assert choose_kernels(card, "fp32", "auto").kept == {"adam"}


def test_a_kernel_that_breaks_the_cards_context_is_named(card):
    card.synchronize = mock.Mock(side_effect=RuntimeError("CUDA error: an illegal memory access was encountered"))
    with (
        spoiling("rotary.rotate", "key", lambda _: card.synchronize()),
        pytest.raises(UserError, match=r"The rotary kernel crashed on cuda:0 \(CUDA error.*Use kernels=eager"),
    ):
        choose_kernels(card, "fp32", "auto")


@pytest.mark.parametrize("cause", ["compute capability 7.0", "C compiler", "cannot be imported"])
def test_a_card_without_triton_trains_eagerly_and_says_so_in_one_line(card, monkeypatch, cause):
    if "capability" in cause:
        card.traits = card_traits((6, 1), False)
    elif "compiler" in cause:
        error = RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
        monkeypatch.setattr(launch, "find_kernel", mock.Mock(side_effect=error))
    else:
        monkeypatch.undo()
        monkeypatch.setitem(sys.modules, "triton", None)
    verdicts = choose_kernels(card, "fp32", "auto")
    (line,) = lines_for(verdicts)
    assert not verdicts.kept
    assert re.fullmatch(rf"Rank 0 \(cuda:0\) runs eagerly, without fused kernels: .*{cause}.*", line)
    with pytest.raises(UserError, match=f"kernels=fused cannot run on cuda:0: .*{cause}"):
        choose_kernels(card, "fp32", "fused")


def test_torchs_own_kernels_are_tried_where_they_could_serve_and_dropped_if_they_fail(card):
    card.traits = replace(card_traits((9, 0), True), triton_obstacle="none is installed")
    card.slow = {"cudnn_attention"}
    verdicts = choose_kernels(card, "bf16", "auto")  # A CPU has none of them, but falls back from cuDNN.
    assert [(kernel, bool(fault)) for kernel, fault, _ in verdicts.trials] == [
        *(("fp32_accumulation", True), ("flash_window", True), ("cudnn_attention", False), ("flash_varlen", True))
    ]
    assert not verdicts.kept
    assert [trial.kernel for trial in choose_kernels(card, "fp32", "auto").trials] == ["efficient_varlen"]


@pytest.mark.slow
def test_a_cpu_runs_fused_kernels_only_when_asked_and_interpreted(triton_device, tmp_path):
    if triton_device.type == "cuda":
        pytest.skip("runs the interpreter")

    def report(choice, interpret):
        command = [*MPIPE, "doctor", "devices=cpu", f"kernels={choice}"]
        return run(command, tmp_path, os.environ | {"TRITON_INTERPRET": interpret})

    assert not choose_kernels(CpuDevice(DeviceSpec("cpu", "cpu")), "fp32", "auto").trials
    refusal = report("fused", "0")
    assert (refusal.returncode, refusal.stderr.count("\n"), "TRITON_INTERPRET=1" in refusal.stderr) == (2, 1, True)
    assert re.findall(r"^0 +fp32 +(\w+) +yes +agrees$", report("fused", "1").stdout, re.M) == list(TRITON_KERNELS)


@pytest.mark.gpu
@needs_a_card
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_every_kernel_agrees_on_the_card(precision):
    verdicts = choose_kernels(device := CudaDevice(DeviceSpec("cuda:0", "cuda", 0)), precision, "auto")
    assert verdicts.obstacle == device.traits.triton_obstacle
    assert [trial for trial in verdicts.trials if trial.fault] == []
