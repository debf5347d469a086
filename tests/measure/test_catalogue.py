"""Plans for cards that are not here."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks import catalogue_error, kernel_time
from mpipe.cli import main
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import TRITON_KERNELS
from mpipe.hardware.specs import DeviceSpec
from mpipe.hardware.traits import card_traits
from mpipe.measure.bench import UnitBench
from mpipe.measure.trace import Tracer
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.named import named_architecture
from mpipe.planner.cost.profile import Probe
from mpipe.planner.cost.workload import Workload
from mpipe.utils.sizes import parse_bytes
from mpipe.workers.signals import StopRequest
from tests.support.workers import ROOT

WORKLOAD = Workload(Architecture(1, 64, 256, 4, vocab_size=500), 96, 4)


@pytest.fixture
def plan(capsys):
    def run_plan(*words):
        with mock.patch.object(StopRequest, "listen"):
            status = main(["plan", *words, "--json"])
        document = json.loads(capsys.readouterr().out)
        assert status == (0 if document.get("fits") else 2)
        assert all(rank["peak_bytes"] <= rank["budget_bytes"] for rank in document.get("ranks", []))
        return document

    return run_plan


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "probe", [Probe("embed", 2, 123), Probe("attn", 3, 3), Probe("mlp", 1, 256), Probe("head", 4, 500)]
)
def test_traced_sizes_equal_measured_ones(probe, precision):
    device = CpuDevice(DeviceSpec("cpu", "cpu", cap=2**30))
    with device.enforcing():
        measured = UnitBench(device, WORKLOAD, precision, probe.key, probe.width).run(probe.micro_batch_size)
    assert Tracer(WORKLOAD, precision, device.traits).trace(probe).sizes == pytest.approx(measured.sizes, rel=0.01)


def test_traced_work_is_the_textbook_count():
    tracer = Tracer(WORKLOAD, "bf16", card_traits((8, 0), True))
    mlp, attention = tracer.trace(Probe("mlp", 2, 256)), tracer.trace(Probe("attn", 2, 4))
    flops = [sum(call.product_flops for call in work) for work in mlp[:2]]
    assert flops == [4 * 192 * 64 * 256, 8 * 192 * 64 * 256]
    assert sum(call.attention_flops for call in attention.forward) == 2 * 192 * 96 * 64


@pytest.mark.parametrize("key", ["attn", "mlp", "head"])
@pytest.mark.parametrize("name", ["gpt2", "smollm2_135m"])
def test_traced_sizes_of_fused_kernels_equal_measured_ones(triton_device, name, key):
    if triton_device.type == "cuda":
        pytest.skip("a card rounds its sizes")
    shape = {"layers": 1, "dim": 32, "ffn_dim": 64, "kv_heads": 2, "vocab_size": 61, "attention_dropout": 0.0}
    workload = Workload(replace(named_architecture(name), **shape), 24, 1)
    device = CpuDevice(DeviceSpec("cpu", "cpu", cap=2**30))
    device.traits = replace(card_traits((8, 6), True), fused=frozenset(TRITON_KERNELS))
    probe = Probe(key, 1, len(workload.model.whole.along(workload.model.examples[key].axis)))
    with device.enforcing():
        measured = UnitBench(device, workload, "bf16", key, probe.width).run(1)
    assert Tracer(workload, "bf16", device.traits).trace(probe).sizes == measured.sizes


@pytest.mark.slow
def test_planning_for_fused_kernels_needs_no_triton():
    code = "import sys, mpipe.cli; sys.modules['triton'] = None; sys.exit(mpipe.cli.main(sys.argv[1:]))"
    words = ["plan", "recipe=tiny", "devices=rtx-4090", "--json"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=120)
    assert set(TRITON_KERNELS) < set(json.loads(done.stdout)["ranks"][0]["kernels"]), done.stderr


@pytest.mark.slow
def test_a_card_too_old_for_triton_is_planned_eagerly_or_refused(plan):
    assert [bool(rank["kernels"]) for rank in plan("recipe=tiny", "devices=p40,rtx-3060")["ranks"]] == [False, True]
    assert "compute capability 7.0" in plan("recipe=tiny", "devices=p40,rtx-3060", "kernels=fused")["error"]


def test_the_loss_chunk_grows_while_there_is_room_and_it_pays(plan):
    words = ["recipe=smollm2_lora", "lora_rank=0", "finetune_from_model=null", "decoder_layers=1", "vocab_size=150000"]
    words += ["tokens_per_sample=4096", "batch_size=1", "offload=none", "recompute=none"]
    ranks = [plan(*words, f"devices=rtx-4090@{cap}GiB")["ranks"][0] for cap in (1.9, 2.1, 20)]
    assert [rank.get("loss_chunk") for rank in ranks] == [None, 1024, 2048]


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", [catalogue_error, kernel_time])
def test_the_documented_estimates_are_current(capsys, benchmark):
    benchmark.main()
    assert capsys.readouterr().out in (ROOT / "docs" / "benchmarks.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fewer", "extra", "words"),
    [("8xa100-40gb", "a100-40gb", ["update_freq=8"]), ("6xrtx-3090", "gtx-1080-ti", ["update_freq=12"])],
)
def test_another_card_never_slows_a_run_of_replicas(plan, fewer, extra, words):
    without, with_it = (plan("recipe=gpt2", *words, f"devices={devices}") for devices in (fewer, f"{fewer},{extra}"))
    assert with_it["tokens_per_second"] >= 0.99 * without["tokens_per_second"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [["devices=8xv100-32gb"], ["devices=8xv100-32gb", "tensor_parallel=8"], ["devices=2xa6000,4xrtx-3090,2xtitan-rtx"]],
)
def test_megatron_11b_fits(plan, words):
    document = plan("recipe=megatron_11b", "offload=none", *words)
    assert (document["fits"], document["estimated"], document["parameters"]) == (True, True, 11_032_246_272)
    assert sum(rank["memory"]["optimizer"] for rank in document["ranks"]) == pytest.approx(8 * 11_032_246_272, rel=1e-3)
    if "tensor_parallel=8" in words:
        assert [rank["share"]["heads"] for rank in document["ranks"]] == [[n, n + 4] for n in range(0, 32, 4)]


@pytest.mark.slow
def test_25_heads_split_over_two_unequal_cards(plan):
    large, small = plan("recipe=gpt2_xl", "devices=titan-rtx,rtx-2080-ti", "tensor_parallel=2", "offload=none")["ranks"]
    assert large["share"]["heads"][1] == small["share"]["heads"][0] >= 16
    assert small["share"]["heads"][1] == 25


@pytest.mark.slow
def test_a_vocabulary_too_large_for_any_card_is_split_unasked(plan):
    words = [
        "recipe=gpt2",
        "finetune_from_model=null",
        "vocab_size=1000000",
        "batch_size=1",
        "devices=3xrtx-2080-ti",
        "offload=none",
    ]
    holders = [rank for rank in plan(*words)["ranks"] if "embed" in rank["units"]]
    assert len(holders) > 1
    assert not plan(*words, "tensor_parallel=1")["fits"]


def test_one_large_card_and_two_small_ones_make_two_replicas(plan):
    words = ["recipe=gpt2_big", "decoder_layers=32", "devices=titan-rtx,2xrtx-2080-ti", "replicas=2", "offload=none"]
    document = plan(*words)
    assert [rank["replica"] for rank in document["ranks"]] == [0, 1, 1]
    alone, paired = document["replicas"]
    assert alone["samples"] < paired["samples"] == 32 - alone["samples"]


PAIR = "devices=titan-rtx,rtx-2080-ti"
SHAPE_2_7B = ["recipe=gpt2_xl", "finetune_from_model=null", "arch=transformer_lm_gpt3_2_7", "host_memory=48GiB"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["recipe=gpt2_xl", "devices=v100-16gb", "host_memory=30GiB"],
        ["recipe=gpt2_xl", "devices=rtx-3060", "host_memory=30GiB"],
        [*SHAPE_2_7B, "devices=v100-16gb"],
        [*SHAPE_2_7B, PAIR],
        [
            "recipe=gpt2_big",
            "tokens_per_sample=3072",
            "vocab_size=267744",
            "devices=8xv100-32gb",
            "offload=none",
            "recompute=none",
            "host_memory=64GiB",
        ],
        ["recipe=megatron_11b", PAIR, "host_memory=128GiB"],
    ],
)
def test_the_cases_that_ran_out_of_memory_elsewhere_fit(plan, words):
    document = plan(*words)
    assert document["fits"]
    assert document["host_bytes"] <= parse_bytes(next(word for word in words if "host_memory" in word).split("=")[1])


@pytest.mark.slow
def test_the_small_card_adds_its_speed_and_not_only_its_memory(plan):
    alone, both = (plan("recipe=gpt2_xl", devices, "host_memory=32GiB") for devices in ("devices=titan-rtx", PAIR))
    assert both["tokens_per_second"] >= 1.7 * alone["tokens_per_second"]
    assert both["ranks"][1]["offloaded_bytes"] > both["ranks"][0]["offloaded_bytes"]


def test_a_fetch_is_shared_by_a_group_where_the_link_is_the_limit(plan):
    (replica,) = plan("recipe=megatron_11b", "devices=rtx-4090", "host_memory=256GiB")["replicas"]
    assert replica["group_size"] * replica["micro_batch_size"] >= 4


@pytest.mark.slow
def test_lora_and_more_ram_are_suggested_and_fit(plan):
    words = ["recipe=gpt2_xl", "devices=rtx-3060", "host_memory=3GiB"]
    suggestions = plan(*words)["suggestions"]
    assert ["lora_rank=8"] in suggestions
    assert suggestions[-1][0].startswith("host_memory=")
    assert all(plan(*words, *suggestion)["fits"] for suggestion in suggestions)


@pytest.mark.slow
def test_the_longest_length_fits_and_a_longer_one_does_not(plan):
    words = ["recipe=gpt2_big", "decoder_layers=4", "devices=rtx-2080-ti@4GiB", "offload=none"]
    longest = plan(*words, "--longest")["longest_tokens_per_sample"]
    assert [plan(*words, f"tokens_per_sample={n}")["fits"] for n in (longest, int(1.02 * longest))] == [True, False]
    assert plan("recipe=gpt2", "devices=p40", "tokens_per_sample=256", "--longest")["longest_tokens_per_sample"] == 1024


def test_every_suggestion_fits(plan):
    words = [
        "recipe=gpt2_big",
        "devices=rtx-3090",
        "memory_efficient=false",
        "recompute=none",
        "batch_size=1",
        "update_freq=1",
        "host_memory=4GiB",
    ]
    refusal = plan(*words)
    assert (refusal["fits"], 2 <= len(refusal["suggestions"]) <= 6) == (False, True)
    assert re.search(r"for weights, .* for gradients and .* for optimizer state.* GiB short", refusal["error"])
    assert all(plan(*words, *suggestion)["fits"] for suggestion in refusal["suggestions"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["devices=2xp40", "tensor_parallel=3"], "tensor_parallel=3 needs 3 devices"),
        (["devices=3xp40", "stages=2", "replicas=2"], "needs 4 devices"),
        (["devices=8xp40", "tensor_parallel=8"], "4 attention heads"),
        (["devices=2xp40", "replicas=2", "batch_size=1"], "a sample for each"),
        (["devices=8xp40", "stages=5", "decoder_layers=1"], "4 units"),
        (["devices=2xp40", "tensor_parallel=2", "optimizer=adafactor"], "statistics over whole matrices"),
        (["devices=p40", "train_layers=5"], "more than the model's 4 blocks"),
        (["devices=p40", "lora_rank=2", "lora_targets=gate"], "no matrix that lora_targets=gate names"),
    ],
)
def test_impossible_requests_are_refused_with_the_reason(plan, words, message):
    assert message in plan("recipe=tiny", *words)["error"]


def test_catalogue_cards_are_marked_as_estimates_and_cannot_train(capsys):
    with mock.patch.object(StopRequest, "listen"):
        assert main(["plan", "recipe=tiny", "devices=p40"]) == 0
        assert "Estimated from the catalogue, not measured" in capsys.readouterr().out
        assert main(["train", "recipe=tiny", "devices=p40"]) == 2
        assert "for mpipe plan only" in capsys.readouterr().err
