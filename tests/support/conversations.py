"""Made-up conversations, and a plain `transformers` loop that trains on them one at a time, for any causal model."""

import json
import random
import re
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from mpipe.data.batching.order import Position, Shuffle
from tests.support.chat_templates import TEMPLATES, chat_tokenizer
from tests.support.layouts import WORDS
from tests.support.oracle import CLIP, DECAY, EPS, LR, SEED

LIMIT = 96


def made_up(count, seed=0):
    """Of one to three exchanges. Some have a system turn, and some a reply that repeats its prompt."""
    pick, found = random.Random(seed), []

    def words(most):
        return " ".join(pick.choices(WORDS, k=pick.randint(1, most)))

    for _ in range(count):
        messages = [{"role": "system", "content": words(3)}] if pick.random() < 0.3 else []
        for _ in range(pick.choice([1, 1, 1, 2, 3])):
            prompt = words(4)
            reply = prompt if pick.random() < 0.2 else words(8)
            messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        found.append(messages)
    return found


def write(path, conversations):
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
    return path


def make_data(folder, train=23, valid=5):
    """Under `LIMIT`, some are cut and one is dropped."""
    folder.mkdir()
    wordy = [{"role": "user", "content": "red otter " * LIMIT}, {"role": "assistant", "content": "mill"}]
    write(folder / "train.jsonl", [wordy, *made_up(train)])
    write(folder / "valid.jsonl", made_up(valid, seed=1))
    return folder


def make_model(folder, template="chatml", **config):
    """A random model of any type with a chat tokenizer. `config` has its `model_type` and a tiny shape."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = chat_tokenizer(template)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"vocab_size": len(tokenizer)} | ids | config))
    with torch.no_grad():
        for parameter in model.parameters():  # No zero biases, unit gains or flat attention to hide a mistake.
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def settings(model, data, batch_size=8, updates=4):
    return [
        *(f"finetune_from_model={model}", f"data={data}", f"tokens_per_sample={LIMIT}", f"batch_size={batch_size}"),
        *("optimizer=adamw", f"lr={LR}", f"clip_norm={CLIP}", f"weight_decay={DECAY}", f"adam_eps={EPS}"),
        *(f"max_update={updates}", f"seed={SEED}", "validate_interval=0", "save_interval=0"),
    ]


def labelled(tokenizer, path, train_on="assistant", template="chatml", limit=LIMIT):
    """The ids and labels of each conversation that has something to learn. The template's marks give the labels."""
    samples = []
    for messages in (json.loads(line)["messages"] for line in path.read_text().splitlines()):
        text = tokenizer.apply_chat_template(messages, chat_template=TEMPLATES[template][0], tokenize=False)
        pieces = [tokenizer.encode(piece, add_special_tokens=False) for piece in re.split("[«»]", text)]
        ids = [token for piece in pieces for token in piece]
        assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
        first = {"assistant": 1, "last": len(pieces) - 2, "all": 0}[train_on]
        counted = range(first, len(pieces), 1 if train_on == "all" else 2)
        labels = [token if number in counted else -100 for number, piece in enumerate(pieces) for token in piece]
        if any(label >= 0 for label in labels[1 : limit + 1]):
            samples.append((torch.tensor(ids[: limit + 1]), torch.tensor(labels[: limit + 1])))
    return samples


def mean_loss(model, samples):
    """Also returns the tokens that count."""
    count = sum(int((labels[1:] >= 0).sum()) for _, labels in samples)
    losses = (F.cross_entropy(model(ids[None, :-1]).logits[0], labels[1:], reduction="sum") for ids, labels in samples)
    return sum(losses) / count, count


@dataclass
class Reference:
    losses: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    """For each update, by the names in `transformers`, as are the weights."""
    weights: dict = field(default_factory=dict)
    valid_loss: float = 0.0
    valid_tokens: int = 0


def train_reference(model_folder, data, batch_size=8, updates=4, train_on="assistant", template="chatml"):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation="eager")
    tokenizer, reference = AutoTokenizer.from_pretrained(model_folder), Reference()
    train, valid = (labelled(tokenizer, data / f"{name}.jsonl", train_on, template) for name in ("train", "valid"))
    groups = [{"params": [p], "weight_decay": DECAY * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, LR, eps=EPS)
    # Which conversations make up an update is mpipe's choice, and all that is taken from it.
    shuffle, position = Shuffle(train, SEED), Position()
    for _ in range(updates):
        batch, position = shuffle.take(position, batch_size)
        optimizer.zero_grad()
        loss, count = mean_loss(model, [train[index] for index in batch.indices])
        loss.backward()
        reference.gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})
        reference.losses.append(loss.item())
        reference.tokens.append(count)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    reference.weights = {name: p.detach() for name, p in model.named_parameters()}
    loss, reference.valid_tokens = mean_loss(model, valid)
    reference.valid_loss = loss.item()
    return reference
