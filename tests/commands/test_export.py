"""What `export` writes, as `transformers` reads it."""

import io
import json
import shutil
import weakref
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from mpipe.checkpoint.directory import CheckpointDirectory
from mpipe.cli import main
from mpipe.commands import export as exporting
from mpipe.commands.export import export
from mpipe.data.store.text import Text
from mpipe.data.tokenize.tokenizer import Tokenizer, find_tokenizer
from mpipe.errors import UserError
from mpipe.interop.hf.shards import write_shards
from mpipe.interop.hf.tokenizer_export import convert
from mpipe.jobs.pretrained import pretrained_architecture
from mpipe.jobs.text_job import prepare
from tests.config.test_config import recipe
from tests.support import fairseq_files, families
from tests.support.data import ids_of, job_for
from tests.support.fairseq_files import ARGS_STYLE, CFG_STYLE, EXPECTED, FOLDER
from tests.support.families import CONFIGS, load_reference, random_ids

IDS = random_ids(2, 16, vocab=80)
OLD_RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "run"
PROSE = "".join(Text(None).passages())[:4000]
TEXT = f"\n  the miller .  and  \t ünknown 🙂\n\n ﬁne \n{PROSE}at the end "
SMALLEST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def exported(source, tmp_path):
    said = []
    export(str(source), tmp_path / "out", said.append)
    return tmp_path / "out", " ".join(said)


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_type_survives_a_round_trip_in_shards(tmp_path, monkeypatch, name):
    monkeypatch.setattr(exporting, "_SHARD_BYTES", 20_000)
    source = families.make_model(tmp_path / "model", name)
    out, said = exported(source, tmp_path)
    before, after = load_reference(source), load_reference(out)
    assert type(after) is type(before)
    assert after(IDS).logits.equal(before(IDS).logits)
    assert pretrained_architecture(str(out)) == pretrained_architecture(str(source))
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 1
    assert "has no tokenizer" in said


def test_16_bit_weights_stay_as_they_are(tmp_path):
    source = families.make_model(tmp_path / "model", "llama")
    narrow = {key: value.bfloat16() for key, value in load_file(source / "model.safetensors").items()}
    save_file(narrow, source / "model.safetensors")
    out, _ = exported(source, tmp_path)
    torch.testing.assert_close(load_reference(out).state_dict(), narrow, atol=0, rtol=0)


@pytest.mark.parametrize("name", [CFG_STYLE, ARGS_STYLE])
def test_a_fairseq_model_becomes_a_gpt2_with_fairseqs_logits(tmp_path, name):
    out, _ = exported(shutil.copyfile(FOLDER / name, tmp_path / name), tmp_path)
    model = load_reference(out)
    assert model.config.tie_word_embeddings == EXPECTED[name]["tied"]
    for row, expected in zip(model(torch.tensor(EXPECTED[name]["input"])).logits, EXPECTED[name]["logits"]):
        torch.testing.assert_close(row[: len(expected)], torch.tensor(expected), atol=1e-5, rtol=0)


def test_learned_positions_lose_their_padding_rows(tmp_path):
    document = fairseq_files.with_learned_positions()
    out, _ = exported(fairseq_files.write(tmp_path / "model.pt", document), tmp_path)
    expected = fairseq_files.TorchDecoder(document, pre_norm=True, final_norm=True)(IDS)
    torch.testing.assert_close(load_reference(out)(IDS).logits, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("option", [{"decoder_normalize_before": False}, {"no_decoder_final_norm": True}])
def test_a_model_without_an_equivalent_is_refused_by_name(tmp_path, option):
    source = fairseq_files.write(tmp_path / "model.pt", fairseq_files.read(CFG_STYLE, **option))
    with pytest.raises(UserError, match=f"cannot be exported: .*{next(iter(option))}"):
        exported(source, tmp_path)
    assert list(tmp_path.iterdir()) == [source]


def test_an_old_run_exports_with_its_sentencepiece_model(tmp_path):
    out, _ = exported(OLD_RUN, tmp_path)
    model, tokenizer = load_reference(out), auto_tokenizer(out)
    torch.testing.assert_close(model(IDS).logits, families.logits(families.load(OLD_RUN), IDS), atol=1e-5, rtol=0)
    ids = tokenizer(TEXT).input_ids
    assert ids == find_tokenizer(str(CheckpointDirectory(OLD_RUN).newest())).encoder().encode_each([TEXT])[0]
    assert tokenizer.decode(ids) == TEXT
    assert (tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id) == (0, 1, 2)
    assert (model.config.eos_token_id, len(tokenizer)) == (2, 300)


def with_sentencepiece(folder, **options):
    model = io.BytesIO()
    lines = iter(PROSE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=400, hard_vocab_limit=False, minloglevel=2, **options
    )
    (families.make_model(folder, "llama") / "sentencepiece.model").write_bytes(model.getvalue())
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "bpe"},
        {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False},
    ],
)
def test_a_users_own_sentencepiece_model_is_converted(tmp_path, options):
    out, _ = exported(source := with_sentencepiece(tmp_path / "model", **options), tmp_path)
    assert auto_tokenizer(out)(TEXT).input_ids == find_tokenizer(str(source)).encoder().encode_each([TEXT])[0]


@pytest.mark.parametrize("options", [{"model_type": "word"}, {"model_type": "bpe", "treat_whitespace_as_suffix": True}])
def test_a_tokenizer_that_would_encode_otherwise_is_copied_with_a_note(tmp_path, options):
    out, said = exported(source := with_sentencepiece(tmp_path / "model", **options), tmp_path)
    assert "sentencepiece.model has no exact equivalent" in said
    assert find_tokenizer(str(out)) == find_tokenizer(str(source))


def test_a_dictionary_becomes_a_tokenizer_with_fairseqs_ids(tmp_path):
    out, _ = exported(FOLDER / CFG_STYLE, tmp_path)
    tokenizer = auto_tokenizer(out)
    assert tokenizer("the miller  .\n\nzebra <unk> at\n").input_ids == [4, 8, 5, 2, 2, 3, 3, 7, 2]
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, len(tokenizer)) == (1, 2, 3, 80)


def test_a_dictionary_of_another_tokenizers_ids_is_not_passed_off_as_one_of_words():
    assert convert(Tokenizer("dict.txt", "".join(f"{number} 1\n" for number in range(50)).encode())) is None


def test_only_one_shard_is_held_at_a_time(tmp_path):
    alive, most = weakref.WeakSet(), []

    def tensors():
        for index in range(12):
            alive.add(tensor := torch.ones(25))
            most.append(len(alive))
            yield str(index), tensor

    write_shards(tmp_path, tensors(), 300)
    assert (max(most), len(list(tmp_path.glob("*-of-00004.safetensors")))) == (4, 4)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "mine").write_text("keep")
    for taken in (out, out / "mine"):
        with pytest.raises(UserError, match="already exists"):
            export(str(OLD_RUN), taken, print)
    with pytest.raises(UserError, match="Cannot write"):
        export(str(OLD_RUN), out / "mine" / "inside", print)
    assert (out / "mine").read_text() == "keep"
    (out / "mine").unlink()
    damaged = shutil.copytree(CheckpointDirectory(OLD_RUN).newest(), tmp_path / "damaged")
    (damaged / "head-0.safetensors").unlink()
    with pytest.raises(UserError, match="is damaged"):
        export(str(damaged), out, print)
    assert (sorted(tmp_path.iterdir()), list(out.iterdir())) == ([damaged, out], [])
    export(str(OLD_RUN), out, print)
    assert (out / "config.json").is_file()


def test_a_line_break_is_the_same_piece_to_a_program_that_reads_only_the_pieces(tmp_path):
    """llama.cpp does so. It looks each character up among the pieces, and knows nothing of tokenizer.json."""
    out, _ = exported(OLD_RUN, tmp_path)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(out / "tokenizer.model"))
    assert pieces.piece_to_id("\n") == auto_tokenizer(out).get_vocab()["\n"] == 2
    settings = json.loads((out / "tokenizer_config.json").read_text())
    assert (settings["add_prefix_space"], settings["add_bos_token"]) == (False, False)


def test_a_tokenizer_trained_on_the_spot_is_exported_whole_and_fits_its_prepared_data(tmp_path):
    (tmp_path / "a.txt").write_text(text := f"{TEXT}▁▂▃ a▁b")
    prepare(recipe(f"data={tmp_path / 'a.txt'}", "vocab_size=300"), str(ids := tmp_path / "ids"), len)
    AutoModelForCausalLM.from_config(LlamaConfig(**SMALLEST, vocab_size=300)).save_pretrained(
        source := tmp_path / "model"
    )
    shutil.copy(ids / "sentencepiece.model", source)
    tokenizer = auto_tokenizer(out := exported(source, tmp_path)[0])
    corpus = job_for(ids, f"finetune_from_model={out}").corpus
    assert tokenizer(text).input_ids == ids_of(corpus.train) + ids_of(corpus.valid)
    assert tokenizer.decode(tokenizer(text).input_ids) == text


@pytest.mark.parametrize(("word", "dtype"), [("precision=bf16", torch.bfloat16), ("dtype=fp16", torch.float16)])
def test_the_type_that_is_asked_for_is_written(tmp_path, word, dtype, capsys):
    source = families.make_model(tmp_path / "model", "llama")
    assert main(["export", f"checkpoint={source}", f"out={tmp_path / 'out'}", word, "lr=1"]) == 0
    rounded = {key: value.to(dtype) for key, value in load_file(source / "model.safetensors").items()}
    torch.testing.assert_close(load_reference(tmp_path / "out").state_dict(), rounded, atol=0, rtol=0)
    assert "no use for lr" in capsys.readouterr().out


def test_a_weight_that_the_type_cannot_hold_is_refused(tmp_path):
    weights = load_file(path := families.make_model(tmp_path / "model", "llama") / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 1e6}, path)
    with pytest.raises(UserError, match=r"norm\.weight holds .* too large for torch\.float16"):
        export(str(path.parent), tmp_path / "out", len, dtype=torch.float16)


def test_the_config_keeps_its_type_and_the_spellings_that_earlier_releases_need(tmp_path):
    source = families.make_model(tmp_path / "model", "mistral_yarn")
    (path := source / "config.json").write_text(json.dumps(json.loads(path.read_text()) | {"sliding_window": None}))
    config = json.loads((exported(source, tmp_path)[0] / "config.json").read_text())
    assert (config["model_type"], config["torch_dtype"]) == ("mistral", "float32")
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (100.0, 4.0)


def test_a_tokenizer_that_the_models_type_would_rebuild_is_named(tmp_path):
    source = families.make_model(tmp_path / "model", "qwen2_yarn")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "line": 1}, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.save(str(source / "tokenizer.json"))
    assert "gives other ids than training" in exported(source, tmp_path)[1]
