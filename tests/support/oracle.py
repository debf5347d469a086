"""`transformers`' GPT-2, trained in one plain process with torch's own optimizer and clipping."""

import json
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from mpipe.data.batching.order import Position, Shuffle
from mpipe.data.batching.samples import Samples

LAYERS, DIM, HEADS, VOCAB, LENGTH = 3, 40, 5, 101, 16
LR, CLIP, DECAY, EPS, SEED = 2e-3, 0.3, 0.1, 1e-5, 7


def make_model(folder, tied=True):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    shape = {"n_layer": LAYERS, "n_embd": DIM, "n_head": HEADS, "vocab_size": VOCAB, "n_positions": LENGTH + 3}
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**shape, **rates, tie_word_embeddings=tied, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        for parameter in model.parameters():  # No zero biases and no unit gains for a mistake to hide behind.
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def make_data(folder, samples=11, vocab=VOCAB, length=LENGTH):
    """nanoGPT's files. The last sample of each is short."""
    folder.mkdir()
    generator = np.random.default_rng(0)
    for name, count in (("train.bin", (samples - 1) * length + 6), ("val.bin", 2 * length + 4)):
        (generator.zipf(1.3, count) * 37 % vocab).astype(np.uint16).tofile(folder / name)
    return folder


def settings(model, data, batch_size=4, updates=4):
    return [
        *(f"finetune_from_model={model}", f"data={data}", f"tokens_per_sample={LENGTH}", f"batch_size={batch_size}"),
        *("optimizer=adamw", f"lr={LR}", f"clip_norm={CLIP}", f"weight_decay={DECAY}", f"adam_eps={EPS}"),
        *(f"max_update={updates}", f"seed={SEED}", "validate_interval=0", "save_interval=0"),
    ]


@dataclass
class Reference:
    losses: list
    norms: list
    tokens: list
    gradients: list
    weights: dict
    valid_loss: float


def train_reference(model_folder, data, batch_size=4, updates=4):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(model_folder, attn_implementation="eager")
    groups = [[p for p in model.parameters() if (p.dim() > 1) == decayed] for decayed in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": DECAY}, {"params": groups[1], "weight_decay": 0.0}], LR, eps=EPS
    )
    train, valid = (np.fromfile(data / name, np.uint16) for name in ("train.bin", "val.bin"))

    def mean_loss(tokens, indices):
        rows = [torch.tensor(tokens[i * LENGTH : (i + 1) * LENGTH + 1].astype(np.int64)) for i in indices]
        total = sum(F.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum") for row in rows)
        count = sum(len(row) - 1 for row in rows)
        return total / count, count

    # Which samples make up an update is mpipe's choice, and all that is taken from it.
    shuffle, position = Shuffle(Samples(train, LENGTH), SEED), Position()
    reference = Reference([], [], [], [], {}, 0.0)
    for _ in range(updates):
        batch, position = shuffle.take(position, batch_size)
        optimizer.zero_grad()
        loss, count = mean_loss(train, batch.indices)
        loss.backward()
        reference.gradients.append(in_mpipe_layout({name: p.grad.clone() for name, p in model.named_parameters()}))
        reference.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        reference.losses.append(loss.item())
        reference.tokens.append(count)
        optimizer.step()
    reference.weights = in_mpipe_layout({name: p.detach() for name, p in model.named_parameters()})
    reference.valid_loss = mean_loss(valid, range(3))[0].item()
    return reference


def interleave_heads(query, key, value, heads):
    return torch.cat([part for head in zip(*(t.chunk(heads) for t in (query, key, value))) for part in head])


def in_mpipe_layout(tensors):
    """The layout that docs/checkpoints.md describes, written out again here."""
    stored = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    ends = {"embed.tokens": "wte.weight", "embed.positions": "wpe.weight", "head.weight": "lm_head.weight"}
    ends |= {"head.norm_weight": "ln_f.weight", "head.norm_bias": "ln_f.bias"}
    ours = {name: stored[theirs] for name, theirs in ends.items() if theirs in stored}
    for layer in range(LAYERS):
        for part in ("weight", "bias"):
            block = {name: stored[f"h.{layer}.{name}.{part}"] for name in _BLOCK}
            ours[f"attn.{layer}.norm_{part}"], ours[f"mlp.{layer}.norm_{part}"] = block["ln_1"], block["ln_2"]
            ours[f"attn.{layer}.in_{part}"] = interleave_heads(*block["attn.c_attn"].t().chunk(3), HEADS)
            ours[f"mlp.{layer}.in_{part}"] = block["mlp.c_fc"].t()
            ours[f"attn.{layer}.out_{part}"], ours[f"mlp.{layer}.out_{part}"] = (
                block["attn.c_proj"],
                block["mlp.c_proj"],
            )
    return ours


_BLOCK = ("ln_1", "ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def stored_tensors(run_folder, part="weight"):
    """Reads the newest checkpoint with nothing but json and safetensors."""
    checkpoint = max((run_folder / "checkpoints").iterdir())
    tensors = {}
    for name, entry in json.loads((checkpoint / "manifest.json").read_text())["tensors"].items():
        slices = sorted(entry["slices"][part], key=lambda piece: piece["start"])
        tensors[name] = torch.cat([load_file(checkpoint / piece["file"])[piece["key"]] for piece in slices])
        assert list(tensors[name].shape) == entry["shape"]
    return tensors


def worst_error(actual, expected):
    """The largest relative error of any tensor."""
    assert actual.keys() == expected.keys()
    return max(((actual[name].float() - tensor).norm() / tensor.norm()).item() for name, tensor in expected.items())
