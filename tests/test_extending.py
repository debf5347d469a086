"""A toy optimizer and a toy type of unit, each one file and one registration, against plain PyTorch."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpipe.checkpoint.manifest import read_manifest
from mpipe.config.settings import OPTIMIZERS
from mpipe.data.batching.order import Position, Shuffle
from mpipe.data.batching.samples import Samples
from mpipe.errors import UserError
from mpipe.model.decoder.architecture import UNIT_TYPES
from mpipe.model.decoder.weights import InitialWeights
from tests.support import nccl_rules, oracle
from tests.support.plans import stages_of
from tests.support.workers import Case, run_cases

TOYS = ("tests.support.toy_optimizer", "tests.support.toy_unit")
LAYERS, DIM, HEADS, LENGTH, BATCH, UPDATES, LR, SEED = 3, 64, 4, 16, 4, 4, 1e-2, 3
SPLITS = {
    "two_stages": ["stages=2", "offload=none"],
    "optimizer_offloaded": ["stages=2", "offload=optimizer"],
    "streamed": ["stages=2", "offload=all", "recompute=all"],
    "tensor_parallel": ["tensor_parallel=2"],
    "replicas": ["replicas=2"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extending")
    words = [
        *("arch=gpt2", f"decoder_layers={LAYERS}", f"decoder_embed_dim={DIM}", f"decoder_ffn_embed_dim={2 * DIM}"),
        *(f"decoder_attention_heads={HEADS}", f"max_target_positions={LENGTH}", "dropout=0", "attention_dropout=0"),
        *(f"data={oracle.make_data(folder / 'data', samples=40)}", f"tokens_per_sample={LENGTH}", f"seed={SEED}"),
        *("optimizer=softsign", f"lr={LR}", f"batch_size={BATCH}", f"max_update={UPDATES}"),
        "devices=cpu@12MiB,cpu@8MiB",
    ]
    cases = SPLITS | {
        "narrow": ["stages=2", "precision=bf16", "memory_efficient=true"],
        "first_half": [*SPLITS["streamed"], f"max_update={UPDATES // 2}"],
        "resumed": [*SPLITS["two_stages"], f"save_dir={folder / 'first_half'}"],
    }
    blocks = ("blocks_of", "attn", "gate", "mlp")
    cases = {name: Case([*words, *own], blocks, watch=True, imports=TOYS) for name, own in cases.items()}
    with mock.patch.dict(OPTIMIZERS), mock.patch.dict(UNIT_TYPES):
        yield run_cases(folder, 2, cases)
    for module in TOYS:
        del sys.modules[module]


def summed_loss(weights, ids):
    def of(unit):
        return {name.rpartition(".")[2]: value for name, value in weights.items() if name.startswith(f"{unit}.")}

    def branch(x, own, mix):
        normed = F.layer_norm(x, (DIM,), own["norm_weight"], own["norm_bias"])
        return x + mix(F.linear(normed, own["in_weight"], own["in_bias"])) @ own["out_weight"] + own["out_bias"]

    def attend(x):
        heads = x.unflatten(1, (HEADS, 3, -1)).permute(2, 1, 0, 3)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)

    x = weights["embed.tokens"][ids[:-1]] + weights["embed.positions"][: len(ids) - 1]
    for layer in range(LAYERS):
        x = branch(x, of(f"attn.{layer}"), attend)
        x = x * F.linear(x, **of(f"gate.{layer}")).sigmoid()
        x = branch(x, of(f"mlp.{layer}"), lambda inner: F.gelu(inner, approximate="tanh"))
    x = F.layer_norm(x, (DIM,), weights["head.norm_weight"], weights["head.norm_bias"])
    return F.cross_entropy(x @ weights["embed.tokens"].T, ids[1:], reduction="sum")


@pytest.fixture(scope="module")
def reference(runs):
    """All that is taken from mpipe is the initial weights and the order of the samples."""
    folder = runs["two_stages"].folder
    model = read_manifest(max((folder / "checkpoints").iterdir())).architecture
    initial = InitialWeights(model, SEED)
    weights = {name: initial.read(spec, range(spec.shape[0])).requires_grad_() for name, spec in model.tensors.items()}
    means, tokens = dict.fromkeys(weights, 0), np.fromfile(folder.parent / "data" / "train.bin", np.uint16)
    shuffle, position = Shuffle(Samples(tokens, LENGTH), SEED), Position()
    result = oracle.Reference([], [], [], [], weights, 0.0)
    for _ in range(UPDATES):
        batch, position = shuffle.take(position, BATCH)
        rows = [torch.tensor(tokens[i * LENGTH : (i + 1) * LENGTH + 1].astype(np.int64)) for i in batch.indices]
        loss = sum(summed_loss(weights, row) for row in rows) / sum(len(row) - 1 for row in rows)
        result.losses.append(loss.item())
        result.gradients.append(dict(zip(weights, torch.autograd.grad(loss, list(weights.values())))))
        for name, gradient in result.gradients[-1].items():
            means[name] = 0.75 * means[name] + 0.25 * gradient
            weights[name].data -= LR * means[name] / (means[name].abs() + 0.01)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLITS)
def test_both_train_as_plain_pytorch_does(runs, reference, name):
    run = runs[name]
    assert run.losses == pytest.approx(reference.losses, rel=1e-5)
    assert all(oracle.worst_error(run.gradients(i), each) < 1e-4 for i, each in enumerate(reference.gradients))
    assert oracle.worst_error(oracle.stored_tensors(run.folder), reference.weights) < 1e-4
    nccl_rules.check(run.calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SPLITS, "narrow"])
def test_the_plan_knows_their_memory(runs, name):
    for index, planned in enumerate(runs[name].plan["ranks"]):
        peak = max(line["peak_bytes"][index] for line in runs[name].updates)
        assert 0.99 * planned["peak_bytes"] < peak <= planned["peak_bytes"]


@pytest.mark.slow
def test_the_plan_places_recomputes_and_offloads_them(runs):
    def listed(name, key):
        return {unit for entry in runs[name].plan["ranks"] for unit in entry[key]}

    gates, plan = {f"gate.{layer}" for layer in range(LAYERS)}, runs["two_stages"].plan
    assert len(stages_of(plan)) == 2
    assert sum(entry["memory"]["optimizer"] for entry in plan["ranks"]) == 4 * plan["parameters"]
    assert gates <= listed("optimizer_offloaded", "offload_optimizer")
    assert gates <= listed("streamed", "stream") & listed("streamed", "recompute")


@pytest.mark.slow
def test_a_run_resumes_with_their_state_on_another_plan(runs, reference):
    assert runs["resumed"].losses == pytest.approx(reference.losses, rel=1e-5)
    assert oracle.worst_error(oracle.stored_tensors(runs["resumed"].folder), reference.weights) < 1e-4


@pytest.mark.slow
def test_a_checkpoint_of_a_type_that_is_not_registered_is_refused_by_name(runs):
    with mock.patch.dict(UNIT_TYPES), pytest.raises(UserError, match=r"cannot build a block of .*gate"):
        del UNIT_TYPES["gate"]
        read_manifest(max((runs["two_stages"].folder / "checkpoints").iterdir()))
