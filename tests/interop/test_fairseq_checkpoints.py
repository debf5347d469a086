"""Checkpoints that fairseq wrote, against the logits that fairseq computed."""

import shutil
import sys
from fractions import Fraction
from types import ModuleType

import pytest
import torch

from mpipe.errors import UserError
from mpipe.jobs.pretrained import pretrained_architecture, pretrained_tokenizer
from mpipe.model import Share
from tests.support import fairseq_files, families
from tests.support.fairseq_files import ARGS_STYLE, CFG_STYLE, EXPECTED, FOLDER, read, write, write_parts
from tests.support.threads import on_threads

BOTH = pytest.mark.parametrize("name", [CFG_STYLE, ARGS_STYLE])
UNEQUAL = [Share(range(1), range(45), range(7)), Share(range(1, 2), range(45, 64), range(7, 80))]


def assert_fairseqs_logits(path, name):
    """Whole, and on shares that straddle those of two parts."""
    ids = torch.tensor(EXPECTED[name]["input"])
    model = families.opened(path)

    def on_share(share, group):
        return families.logits(families.build(*model, share, group), ids)

    for logits in (families.logits(families.build(*model), ids), torch.cat(on_threads(UNEQUAL, on_share), 2)):
        for row, expected in zip(logits, EXPECTED[name]["logits"], strict=True):
            torch.testing.assert_close(row[: len(expected)], torch.tensor(expected), atol=1e-5, rtol=0)


@BOTH
def test_logits_match_fairseq(name):
    assert pretrained_architecture(str(FOLDER / name)).count_parameters() == EXPECTED[name]["num_parameters"]
    assert_fairseqs_logits(FOLDER / name, name)


def test_a_folder_of_checkpoints_means_the_last():
    assert_fairseqs_logits(FOLDER, CFG_STYLE)


@BOTH
@pytest.mark.parametrize("zipped", [False, True])
def test_parts_load_by_any_of_their_names(tmp_path, name, zipped):
    model = write_parts(tmp_path / "méga tron", name, zipped=zipped)
    for path in (model, model.with_name("model-model_part-1.pt"), model.parent):
        assert_fairseqs_logits(path, name)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_part_is_named(tmp_path, rank):
    model = write_parts(tmp_path / "parts", ARGS_STYLE)
    model.with_name(f"model-model_part-{rank}.pt").unlink()
    with pytest.raises(UserError, match=f"model-model_part-{rank}.pt is missing"):
        families.load(model)


@BOTH
def test_older_spellings_and_meters_load(tmp_path, monkeypatch, name):
    document, state = read(name), {}
    for key, tensor in document["model"].items():
        if "q_proj" in key:
            stacked = [document["model"][key.replace("q_proj", f"{matrix}_proj")] for matrix in "qkv"]
            state[key.replace("q_proj.", "in_proj_")] = torch.cat(stacked)
        elif "output_projection" in key:
            state |= {} if EXPECTED[name]["tied"] else {"decoder.embed_out": tensor}
        elif "k_proj" not in key and "v_proj" not in key:
            renamed = key.replace("self_attn_layer_norm", "layer_norms.0").replace("final_layer_norm", "layer_norms.2")
            state[renamed] = tensor
    with monkeypatch.context() as patch:
        meters = ModuleType("fairseq.meters")
        meters.AverageMeter = type("AverageMeter", (), {"__module__": meters.__name__})
        patch.setitem(sys.modules, "fairseq", ModuleType("fairseq"))
        patch.setitem(sys.modules, meters.__name__, meters)
        meter = meters.AverageMeter()
        meter.sum = 1.5
        path = write(tmp_path / "old.pt", document | {"model": state, "extra_state": {"loss": meter}}, zipped=False)
    assert_fairseqs_logits(path, name)


@pytest.mark.parametrize(
    ("options", "version", "pre_norm", "final_norm"),
    [
        ({}, 3.0, True, True),
        ({}, 2.0, True, False),
        ({"no_decoder_final_norm": True}, 3.0, True, False),
        ({"decoder_normalize_before": False}, 3.0, False, False),
    ],
)
def test_norms_go_where_the_file_says(tmp_path, options, version, pre_norm, final_norm):
    document = fairseq_files.with_learned_positions()
    vars(document["args"]).update(options)
    document["model"]["decoder.version"].fill_(version)
    ids = families.random_ids(2, 16, vocab=80)
    expected = fairseq_files.TorchDecoder(document, pre_norm, final_norm)(ids)
    logits = families.logits(families.load(write(tmp_path / "model.pt", document)), ids)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-5)


def test_options_come_from_the_file(tmp_path):
    options = {"activation_fn": "gelu_fast", "no_scale_embedding": True, "relu_dropout": 0.3, "dropout": 0.2}
    found = pretrained_architecture(str(write(tmp_path / "model.pt", read(CFG_STYLE, **options))))
    assert (found.activation, found.scale_embedding) == ("gelu_accurate", False)
    assert (found.activation_dropout, found.dropout, found.attention_dropout) == (0.3, 0.2, 0.1)


def test_padding_gives_its_row_no_gradient():
    units = families.load(FOLDER / CFG_STYLE)
    inputs, targets = torch.tensor([[2, 4, 23, 1, 1]]), torch.tensor([[4, 23, 2, -100, -100]])
    units[-1](families.hidden_states(units, inputs), targets).backward()
    assert units[0].tokens.grad.any(1).nonzero().flatten().tolist() == [2, 4, 23]


@BOTH
@pytest.mark.parametrize(
    "option",
    [
        {"adaptive_input": True},
        {"adaptive_softmax_cutoff": "20,60"},
        {"layernorm_embedding": True},
        {"no_token_positional_embeddings": True},
        {"decoder_output_dim": 8},
        {"activation_fn": "tanh"},
        {"arch": "roberta_base"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, name, option):
    with pytest.raises(UserError, match=f"{next(iter(option))}[=:]"):
        pretrained_architecture(str(write(tmp_path / "model.pt", read(name, **option))))


def test_other_files_are_refused_with_the_reason(tmp_path):
    document = read(CFG_STYLE)
    extra = document["model"] | {"decoder.layers.0.self_attn.bias_k": torch.ones(16)}
    for content, message in [
        (document | {"model": extra}, "has decoder.layers.0.self_attn.bias_k"),
        (document | {"extra_state": Fraction(1, 2)}, "holds a pickled fractions.Fraction"),
        (document["model"], "neither args nor cfg"),
        (read(CFG_STYLE, decoder_ffn_embed_dim=32), r"lacks decoder.layers.0.fc1.weight of shape \[32, 16\]"),
        (read(CFG_STYLE, decoder_attention_heads=3), "decoder_attention_heads"),
        ([1], "holds a list"),
    ]:
        with pytest.raises(UserError, match=message):
            families.load(write(tmp_path / "model.pt", content))
    with pytest.raises(UserError, match=r"other\.pt does not exist"):
        families.load(tmp_path / "other.pt")
    write(tmp_path / "other.pt", document)
    with pytest.raises(UserError, match="holds 2 checkpoints"):
        families.load(tmp_path)


def test_the_tokenizer_is_the_dictionary_beside_it(tmp_path):
    model = write_parts(tmp_path / "parts", ARGS_STYLE)
    assert pretrained_tokenizer(str(model)) is None
    shutil.copyfile(FOLDER / "dict.txt", model.with_name("dict.txt"))
    assert pretrained_tokenizer(str(model)).encoder().vocabulary["the"] == 4
