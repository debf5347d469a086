"""Training on fused kernels, on every kind of split, against `transformers` in one plain process."""

import json
import math
import os

import pytest
import torch

from tests.interop.test_families_split import SAMPLES, TOLERANCE, UPDATES, loss_in_transformers, train_reference
from tests.support import families, nccl_rules, oracle
from tests.support.commands import run, torchrun
from tests.support.families import FFN, LAYERS
from tests.support.oracle import VOCAB, worst_error
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

U = units(LAYERS)
MODELS = ["gpt2", "llama", "qwen2_yarn", "qwen3"]
SHARES = [((0, 2), (0, 9), (0, 70)), ((2, 3), (9, FFN), (70, VOCAB))]
PLANS = {
    "one_worker": ([rank(U, loss_chunk=11), rank([])], 3),
    "two_stages": ([rank(U[:3], recompute=U[1:2], deferred=1), rank(U[3:], deferred=2)], 2),
    "uneven_shares": ([rank(U, share, loss_chunk=20) for share in SHARES], 3),
}
NOISY = ["dropout=0.2", "attention_dropout=0.2", "activation_dropout=0.2"]
NARROW = {"bf16": ["precision=bf16"], "fp16": ["precision=fp16", "memory_efficient=true"]}
SIZED = ["finetune_from_model=null", "decoder_layers=2", "decoder_embed_dim=128", "decoder_attention_heads=2"]
SIZED += ["vocab_size=101", "batch_size=2", "max_update=1", "disable_validation=true", "no_save=true"]
PEAKS = {"gpt2": ["arch=gpt2", *NARROW["fp16"]], "smollm2": ["arch=smollm2_135m", "precision=bf16", "lora_rank=4"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("fused")
    oracle.make_data(root / "data", SAMPLES, vocab=80)
    oracle.make_data(root / "long", 200)
    for name in MODELS:
        families.make_model(root / name, name)
    return root


@pytest.fixture(scope="module")
def runs(hardware, folder, tmp_path_factory):
    pytest.importorskip("triton")
    if hardware[0] == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton compiles for the card instead")
    devices = "devices=" + ",".join(f"{device}@1GiB" for device in hardware[:2])

    def case(model, layout, *words, fault=()):
        plan = write_plan(folder / f"{abs(hash(repr(layout)))}.yaml", layout[0], micro_batch_size=layout[1])
        settings = oracle.settings(folder / model, folder / "data", SAMPLES, UPDATES)
        return Case([devices, *settings, "kernels=fused", plan, *words], fault, watch=True)

    cases = {f"{model}-{name}": case(model, layout) for model in MODELS for name, layout in PLANS.items()}
    once, shares = "max_update=1", PLANS["uneven_shares"]
    recomputed = ([rank(U, share, recompute=U[1:-1], loss_chunk=20) for share in SHARES], 3)
    cases["dropout_eager"] = case("gpt2", shares, *NOISY, once, "kernels=eager")
    cases["dropout_recomputed"] = case("gpt2", recomputed, *NOISY, once)
    cases["unlike"] = case("gpt2", recomputed, *NOISY, *NARROW["bf16"], fault=("kernels_by_rank", "eager", "fused"))
    cases |= {name: case("qwen2_yarn", PLANS["two_stages"], *words, once) for name, words in NARROW.items()}
    cases["lora_eager"] = case("llama", PLANS["one_worker"], "lora_rank=2", "lr=0.05", "kernels=eager")
    cases["lora_shares"] = case(
        "llama", ([entry | {"deferred": 1} for entry in shares[0]], 2), "lora_rank=2", "lr=0.05"
    )
    full = f"data={folder / 'long'}"
    for name, words in PEAKS.items():
        cases[f"peaks_{name}"] = case("gpt2", ([rank(U[:3]), rank(U[3:], deferred=1)], 1), *SIZED, full, *words)
    return run_cases(tmp_path_factory.mktemp("runs"), 2, cases)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", MODELS)
def test_losses_gradients_and_weights_match_transformers(runs, folder, name, plan):
    (losses, gradients, weights), run = train_reference(folder, name), runs[f"{name}-{plan}"]
    assert all("adam" in entry["kernels"] and "rotary" in entry["kernels"] for entry in run.plan["ranks"])
    assert run.losses == pytest.approx(losses, rel=TOLERANCE)
    for update, expected in enumerate(gradients):
        assert worst_error(run.gradients(update), expected) < TOLERANCE
    assert worst_error(oracle.stored_tensors(run.folder), weights) < TOLERANCE
    assert plan == "one_worker" or nccl_rules.check(run.calls) > 0


def test_dropout_masks_depend_neither_on_the_kernels_nor_on_recomputing(runs):
    eager, fused = runs["dropout_eager"], runs["dropout_recomputed"]
    assert fused.losses == pytest.approx(eager.losses, rel=1e-6)
    assert worst_error(fused.gradients(0), eager.gradients(0)) < TOLERANCE
    assert worst_error(fused.gradients(0), runs["gpt2-uneven_shares"].gradients(0)) > 0.1


def test_an_eager_rank_and_a_fused_one_hold_the_same_stream(runs):
    run = runs["unlike"]
    assert [bool(entry["kernels"]) for entry in run.plan["ranks"]] == [False, True]
    assert run.ranks[0].stream_digest == run.ranks[1].stream_digest != ""
    assert run.ranks[0].shared_digests == run.ranks[1].shared_digests
    assert nccl_rules.check(run.calls) > 0


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_16_bit_gradients_are_as_near_to_fp32_as_those_of_transformers(runs, folder, name, dtype):
    model = families.load_reference(folder / "qwen2_yarn").to(dtype)
    loss_in_transformers(model, folder / "data" / "train.bin").backward()
    theirs = families.in_mpipe_layout({name: p.grad for name, p in model.named_parameters()})
    exact = train_reference(folder, "qwen2_yarn")[1][0]
    assert worst_error(runs[name].gradients(0), exact) < 1.25 * worst_error(theirs, exact)


def test_adapters_on_uneven_shares_learn_as_on_one_eager_worker(runs):
    assert worst_error(runs["lora_shares"].gradients(1), runs["lora_eager"].gradients(1)) < TOLERANCE


@pytest.mark.parametrize("name", PEAKS)
def test_peaks_are_as_predicted(runs, name):
    run = runs[f"peaks_{name}"]
    for peak, planned in zip(run.updates[0]["peak_bytes"], run.plan["ranks"]):
        assert 0.97 <= peak / planned["peak_bytes"] <= 1


def test_the_big_recipe_trains_on_real_text_through_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    words = ["recipe=gpt2_big", "kernels=fused", "devices=cpu,cpu", "stages=2", "decoder_layers=1", "max_update=8"]
    words += ["decoder_embed_dim=32", "decoder_ffn_embed_dim=64", "decoder_attention_heads=2", "tokens_per_sample=16"]
    words += ["sentencepiece_vocab_size=400", "update_freq=1", "warmup_updates=1", "lr=0.02", "disable_validation=true"]
    done = run([*torchrun(), *words], tmp_path, os.environ | {"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("uses 9 of 9 fused kernels") == 2
    lines = (tmp_path / "runs" / "gpt2_big" / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert min(losses[-3:]) < math.log(400) - 0.3 < losses[0]
