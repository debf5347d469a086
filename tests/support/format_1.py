"""The inputs of the runs in `fixtures/format-1-runs`. Run as a script under release 0.1, it writes those again.

cd tests/fixtures/format-1-runs && PYTHONPATH=RELEASE python -P ../../support/format_1.py
"""

import json
import os
import shutil
from pathlib import Path

import torch
from torch import nn

import mpipe

WORDS = ["red", "green", "heron", "otter", "runs", "sleeps", "near", "the", "a", "pond", "mill", "▁gate"]
STOPPED_AT, UPDATES = 2, 4
_COMMON = {"devices": "cpu", "precision": "fp32", "batch_size": 4, "lr": 0.01, "tokens_per_sample": 16}
_SHAPE = {"decoder_layers": 1, "decoder_embed_dim": 8, "decoder_ffn_embed_dim": 8, "decoder_attention_heads": 1}
RUNS = {
    "full": {"recipe": "tiny", "data": "table.csv", "vocab_size": 280, **_SHAPE, **_COMMON},
    "lora": {"recipe": "smollm2_lora", "finetune_from_model": "base", "data": "texts", "lora_rank": 2, **_COMMON},
}


def lines(count, salt):
    def word(line, place):
        return WORDS[(line * line + 7 * place * (line + salt) + place) % 101 % len(WORDS)]

    return [" ".join(word(line, place) for place in range(3 + line % 6)) + "." for line in range(count)]


def write_texts(folder):
    """Each of these is read otherwise today: a long text, documents, a README, a table and a linked folder."""
    for name in ("texts", "elsewhere"):
        (folder / name).mkdir()
    table = "id,text\n" + "".join(f"{number},{line}\n" for number, line in enumerate(lines(200, 1)))
    files = {
        "table.csv": table,
        "texts/table.csv": table,
        "texts/README.md": "the pond",
        "texts/a-long.txt": "\n".join(lines(5000, 2)),
        "texts/b.jsonl": "".join(json.dumps({"text": line}) + "\n" for line in lines(300, 3)),
        "elsewhere/c.txt": "\n".join(lines(50, 4)),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "texts" / "linked").symlink_to("../elsewhere")


def fit(save_dir, updates):
    inputs = torch.arange(96.0).view(24, 4).sin()
    data = torch.utils.data.TensorDataset(inputs, inputs.flip(1))
    layers = [lambda: nn.Linear(4, 4), lambda: nn.BatchNorm1d(4), lambda: nn.Linear(4, 4)]
    return mpipe.fit(layers, nn.MSELoss(), data, devices="cpu", batch_size=4, max_update=updates, save_dir=save_dir)


def write_base():
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "<|endoftext|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=64, special_tokens=specials, initial_alphabet=["\n"])
    core.train_from_iterator(lines(100, 0), trainer)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    roles = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": "{{ messages }}"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **roles).save_pretrained("base")
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**shape, vocab_size=64, eos_token_id=3, initializer_range=0.5)
    transformers.LlamaForCausalLM(config).save_pretrained("base")


def _write_fixtures():
    from mpipe.cli import main

    write_texts(Path())
    write_base()
    unbroken = {}
    for name in (*RUNS, "fit"):
        for folder, updates in ((name, STOPPED_AT), ("unbroken", UPDATES)):
            fit(folder, updates) if name == "fit" else mpipe.train(**RUNS[name], max_update=updates, save_dir=folder)
        metrics = map(json.loads, Path("unbroken/metrics.jsonl").read_text().splitlines())
        unbroken[name] = [line.get("loss", line.get("valid_loss")) for line in metrics if line["update"] > STOPPED_AT]
        for surplus in ("unbroken", f"{name}/tensorboard"):
            shutil.rmtree(surplus)
        for surplus in ("report.html", ".lock"):
            os.remove(f"{name}/{surplus}")
    Path("unbroken-losses.json").write_text(json.dumps(unbroken))
    assert main(["prepare", "data=texts/b.jsonl", "tokenizer=base", "out=prepared"]) == 0
    for surplus in ("texts", "elsewhere"):
        shutil.rmtree(surplus)
    os.remove("table.csv")


if __name__ == "__main__":
    _write_fixtures()
