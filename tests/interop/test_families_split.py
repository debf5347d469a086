"""Training the imported models on two workers, against one plain process."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpipe.commands.export import export
from tests.support import fairseq_files, families, nccl_rules, oracle
from tests.support.families import FFN, LAYERS
from tests.support.oracle import CLIP, DECAY, EPS, LENGTH, LR, VOCAB, worst_error
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

TOLERANCE, SAMPLES, UPDATES = 1e-4, 3, 2
U = units(LAYERS)
MODELS = ["gpt_neo", "llama3_tied_wide_heads", "qwen2_yarn", "qwen3_biased_windowed"]
PLANS = {
    "one_worker": [rank(U), rank([])],
    "pipeline_that_offloads": [rank(U[:2], recompute=U[1:2], offload_optimizer=U[:1]), rank(U[2:], stream=U[2:-1])],
    "unequal_shares": [rank(U, ((0, 2), (0, 9), (0, 70))), rank(U, ((2, 3), (9, FFN), (70, VOCAB)))],
}
SCRATCH = ["finetune_from_model=null", "lora_rank=0", "precision=fp32", "decoder_layers=4", "vocab_size=128"]
NEO = ["recipe=gpt_neo_2_7b", *SCRATCH, "decoder_embed_dim=128", "decoder_attention_heads=2", "tokens_per_sample=320"]
LLAMA = ["recipe=smollm2_lora", *SCRATCH, "decoder_embed_dim=96", "decoder_attention_heads=6", "tokens_per_sample=64"]
FROM_SCRATCH = {
    # The first stage has only a global layer.
    "neo_pipeline": (NEO, [rank(units(4)[:3]), rank(units(4)[3:], recompute=["attn.1"])]),
    "llama_shares": (
        [*LLAMA, "precision=bf16"],
        [rank(units(4), ((0, 1), (0, 64), (0, 32))), rank(units(4), ((1, 2), (64, 256), (32, 128)))],
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    oracle.make_data(root / "data", SAMPLES, vocab=80)
    oracle.make_data(root / "long", 40, vocab=128, length=320)
    for name in MODELS:
        families.make_model(root / name, name, max_shard_size="20KB")
    return root


def post_norm_document():
    document = fairseq_files.with_learned_positions()
    document["args"].decoder_normalize_before = False
    return document


@pytest.fixture(scope="module")
def runs(hardware, folder, tmp_path_factory):
    own = tmp_path_factory.mktemp("runs")

    def settings(model):  # Every update is the whole of the data, so its order does not matter.
        return [*oracle.settings(model, folder / "data", SAMPLES, UPDATES), "dropout=0", "attention_dropout=0"]

    plans = {name: write_plan(folder / f"{name}.yaml", ranks) for name, ranks in PLANS.items()}
    cases = {f"{model}-{name}": [*settings(folder / model), plan] for model in MODELS for name, plan in plans.items()}
    cases["lora"] = [*cases["qwen2_yarn-unequal_shares"], "lora_rank=2", "lr=0.05"]
    cases["bf16"] = [*cases["qwen2_yarn-unequal_shares"], "precision=bf16"]
    halves = write_plan(
        folder / "halves.yaml", [rank(U, ((0, 1), (0, 45), (0, 7))), rank(U, ((1, 2), (45, 64), (7, 80)))]
    )
    cases["post_norm"] = [*settings(fairseq_files.write(folder / "post.pt", post_norm_document())), halves]
    parts = fairseq_files.write_parts(own / "parts", fairseq_files.CFG_STYLE, zipped=False)
    cases["parts"] = [*settings(parts), halves, "validate_at_start=true"]
    for name, (words, ranks) in FROM_SCRATCH.items():
        briefly = ["max_update=2", "update_freq=1", "batch_size=2", "disable_validation=true", "no_save=true"]
        cases[name] = [*words, *briefly, f"data={folder / 'long'}", write_plan(folder / f"{name}.yaml", ranks)]
    devices = "devices=" + ",".join(f"{device}@1GiB" for device in hardware[:2])
    cases = {name: Case([devices, *words], watch=name not in FROM_SCRATCH) for name, words in cases.items()}
    return run_cases(own / "runs", 2, cases)


def mean_loss(logits_of, path):
    tokens = torch.tensor(np.fromfile(path, np.uint16).astype(np.int64))
    logits = torch.cat([logits_of(row[None])[0] for row in tokens[:-1].split(LENGTH)])
    return F.cross_entropy(logits, tokens[1:])


def loss_in_transformers(model, path):
    return mean_loss(lambda ids: model(ids).logits, path)


@cache
def train_reference(folder, name):
    model, losses, gradients = families.load_reference(folder / name), [], []
    groups = [{"params": [p], "weight_decay": DECAY * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, LR, eps=EPS)
    for _ in range(UPDATES):
        optimizer.zero_grad()
        (loss := loss_in_transformers(model, folder / "data" / "train.bin")).backward()
        losses.append(loss.item())
        gradients.append(families.in_mpipe_layout({name: p.grad.clone() for name, p in model.named_parameters()}))
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    return losses, gradients, families.in_mpipe_layout(dict(model.named_parameters()))


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", MODELS)
def test_losses_gradients_and_weights_match_transformers(runs, folder, name, plan):
    losses, gradients, weights = train_reference(folder, name)
    run = runs[f"{name}-{plan}"]
    assert run.losses == pytest.approx(losses, rel=TOLERANCE)
    for update, expected in enumerate(gradients):
        assert worst_error(run.gradients(update), expected) < TOLERANCE
    assert worst_error(oracle.stored_tensors(run.folder), weights) < TOLERANCE
    assert plan == "one_worker" or nccl_rules.check(run.calls) > 0


def test_bf16_follows_fp32(runs):
    assert runs["bf16"].losses == pytest.approx(runs["qwen2_yarn-one_worker"].losses, rel=5e-3)


def test_post_norm_matches_torchs_own_layers(runs, folder):
    model = fairseq_files.TorchDecoder(post_norm_document(), pre_norm=False, final_norm=False)
    (loss := mean_loss(model, folder / "data" / "train.bin")).backward()
    names = {"embed.tokens": "embed_tokens.weight", "embed.positions": "embed_positions.weight"}
    names |= {"attn.0.norm_weight": "layers.0.self_attn_layer_norm.weight", "mlp.0.in_weight": "layers.0.fc1.weight"}
    names |= {"mlp.1.norm_bias": "layers.1.final_layer_norm.bias", "mlp.1.out_bias": "layers.1.fc2.bias"}
    expected = {name: model.weights[f"decoder.{key}"].grad for name, key in names.items()}
    gradients = runs["post_norm"].gradients(0)
    assert runs["post_norm"].losses[0] == pytest.approx(loss.item(), rel=TOLERANCE)
    assert worst_error({name: gradients[name] for name in names}, expected) < TOLERANCE


def test_parts_train_as_the_model_that_they_were_cut_from(runs, folder):
    whole = families.load(fairseq_files.FOLDER / fairseq_files.CFG_STYLE)
    expected = mean_loss(lambda ids: families.logits(whole, ids), folder / "data" / "val.bin")
    assert runs["parts"].lines[0]["valid_loss"] == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize("name", [*(f"{model}-unequal_shares" for model in MODELS), "parts", "lora"])
def test_the_export_of_a_run_has_its_last_validation_loss(runs, folder, tmp_path, name):
    export(str(runs[name].folder), tmp_path / "out", print)
    loss = loss_in_transformers(families.load_reference(tmp_path / "out"), folder / "data" / "val.bin")
    assert loss.item() == pytest.approx(runs[name].lines[-1]["valid_loss"], rel=1e-6)


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_recipes_train_from_scratch_within_their_predicted_peaks(runs, name):
    run = runs[name]
    assert run.losses[0] == pytest.approx(np.log(128), rel=0.05)
    for index, planned in enumerate(run.plan["ranks"]):
        assert 0.95 <= max(line["peak_bytes"][index] for line in run.updates) / planned["peak_bytes"] <= 1
