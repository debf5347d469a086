"""Prepared ids against the tokenizer's own, and the checks that ids mean what the model takes them to mean."""

import json
import pickle
import random
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

from mpipe.data.batching.order import Position
from mpipe.data.store import text as text_module
from mpipe.data.store.text import Text
from mpipe.data.tokenize.encode_text import encode_subset
from mpipe.data.tokenize.tokenizer import load_tokenizer
from mpipe.data.tokenize.train_tokenizer import sample_and_train
from mpipe.errors import UserError
from mpipe.jobs.text_job import prepare
from tests.config.test_config import recipe
from tests.support import layouts, oracle
from tests.support.data import ids_of, inputs_of, job_for, joined, targets_of
from tests.support.layouts import LAYOUTS, WORDS, auto_tokenizer, prose, write_documents

ODDITIES = ["\n", "\n\n", " ", "  ", "\t", ".", "'s", "▁", "e\u0301", "漢字", "😀", "\u2028", "\xa0", "<", "|>"]
SHORT = "tokens_per_sample=16"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return {name: layouts.make_base(root / name, name) for name in LAYOUTS}


def random_text(pick, specials=()):
    """Words, odd characters, special tokens, and runs that are longer than any passage."""
    parts, separator = ["the"], pick.choice([" ", " ", ""])
    for _ in range(pick.randint(1, 900)):
        part = pick.choice(pick.choice([WORDS, WORDS, ODDITIES, [*specials, "a"]]))
        parts.append(
            pick.choice(["a", "a ", " ", "\n", "1", "漢"]) * pick.randint(2, 1500) if pick.random() < 0.004 else part
        )
    return separator.join(parts) + "mill"


def prepared(path, tokenizer):
    encode_subset(Text(path), "train", tokenizer, path.with_name("ids"), "<u2", lambda _: None)
    return np.fromfile(path.with_name("ids"), "<u2").tolist()


def trials(monkeypatch, name, specials=()):
    for seed in range(20):
        pick = random.Random(f"{name} {seed}")
        monkeypatch.setattr(text_module, "PASSAGE_CHARACTERS", pick.choice([1, 2, 7, 100, 513, pick.randint(1, 3000)]))
        yield [random_text(pick, specials) for _ in range(2)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_text_in_any_chunks_gets_the_tokenizers_own_ids(bases, tmp_path, monkeypatch, layout):
    theirs, ours = auto_tokenizer(bases[layout]), load_tokenizer(str(bases[layout]))
    specials = [token for token in theirs.get_added_vocab() if not token.startswith("<0x")]
    for texts in trials(monkeypatch, layout, specials):
        (tmp_path / "a.txt").write_text(texts[0])
        assert prepared(tmp_path / "a.txt", ours) == theirs(texts[0]).input_ids
        expected = joined([*theirs(text).input_ids, theirs.eos_token_id] for text in texts)
        assert prepared(write_documents(tmp_path / "a.jsonl", texts), ours) == expected


@pytest.mark.parametrize("options", [{"model_type": "bpe"}, {"model_type": "bpe", "add_dummy_prefix": False}, {}])
def test_so_it_does_under_sentencepiece_line_by_line(tmp_path, monkeypatch, options):
    (tmp_path / "a.model").write_bytes(model := layouts.sentencepiece_model(vocab_size=90, **options))
    theirs, ours = sentencepiece.SentencePieceProcessor(model_proto=model), load_tokenizer(str(tmp_path / "a.model"))
    for text, _ in trials(monkeypatch, options):
        (tmp_path / "a.txt").write_text(text)
        expected = joined([*ids, theirs.eos_id()] for ids in theirs.encode(text.split("\n")))[:-1]
        assert prepared(tmp_path / "a.txt", ours) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_special_tokens_that_a_text_spells_out_are_not_added_again(bases, tmp_path, layout):
    theirs, ours = auto_tokenizer(bases[layout]), load_tokenizer(str(bases[layout]))
    start = theirs.decode(theirs("").input_ids)
    for document in (f"{start}the otter{theirs.eos_token}", f"{start}the otter{theirs.eos_token}\n"):
        expected = theirs(document, add_special_tokens=False).input_ids
        assert prepared(write_documents(tmp_path / "a.jsonl", [document] * 2), ours) == expected * 2
        assert ours.encoder().encode_prompt(document) == expected
    assert ours.encoder().encode_prompt("the otter") == theirs("the otter").input_ids


@pytest.mark.parametrize("option", ["add_eos_token", "split_special_tokens"])
def test_a_tokenizers_own_options_hold(tmp_path, option):
    theirs = transformers.LlamaTokenizer(
        **layouts._pieces("<unk>", "<s>", "</s>"), add_bos_token=True, **{option: True}
    )
    theirs.save_pretrained(tmp_path)
    ours, ids = load_tokenizer(str(tmp_path)), auto_tokenizer(tmp_path)(text := "the </s> otter").input_ids
    (tmp_path / "a.txt").write_text(text)
    assert prepared(tmp_path / "a.txt", ours) == ids
    assert prepared(write_documents(tmp_path / "a.jsonl", [text]), ours) == ids + [2] * (option != "add_eos_token")


def test_a_llama_with_only_its_sentencepiece_file_is_read_as_transformers_does(bases, tmp_path):
    shutil.copy(bases["llama_2"] / "config.json", tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(layouts.sentencepiece_model(model_type="bpe", byte_fallback=True))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    (tmp_path / "a.txt").write_text(text := "\n".join(prose(5)))
    assert prepared(tmp_path / "a.txt", load_tokenizer(str(tmp_path))) == auto_tokenizer(tmp_path)(text).input_ids


def test_the_end_token_is_the_one_named_by_the_tokenizer_or_the_model_and_never_a_guess(bases, tmp_path):
    folder, said = shutil.copytree(bases["smollm2"], tmp_path / "base"), []
    (settings := folder / "tokenizer_config.json").write_bytes(settings.read_text().encode("utf-8-sig"))
    assert load_tokenizer(str(folder / "tokenizer.json")).encoder().end_id == 2
    settings.unlink()
    assert load_tokenizer(str(folder)).encoder().end_id == 2
    (folder / "config.json").unlink()
    job = job_for(write_documents(tmp_path / "a.jsonl", prose(50)), f"tokenizer={folder}", say=said.append)
    assert min(ids_of(job.corpus.train)) > 2 and "names no end token" in " ".join(said)


def test_a_whole_document_starts_its_sample_with_the_start_token(bases, tmp_path):
    theirs, documents = auto_tokenizer(bases["llama_3"]), prose(5)
    words = [write_documents(tmp_path / "a.jsonl", documents), f"finetune_from_model={bases['llama_3']}"]
    batch = job_for(*words, "sample_break_mode=eos", evaluating=True).evaluation_batch()
    assert inputs_of(batch) == theirs(documents).input_ids
    assert targets_of(batch) == [[*ids[1:], theirs.eos_token_id] for ids in theirs(documents).input_ids]


@pytest.mark.parametrize("layout", ["llama_3", "smollm2"])
def test_a_conversation_is_one_item_though_the_end_token_ends_each_turn(bases, tmp_path, layout):
    theirs = auto_tokenizer(bases[layout])
    end, start = theirs.eos_token, theirs("").input_ids
    chats = [f"{question}{end}\n{answer}{end}" for question, answer in zip(prose(90, 1), prose(90, 2))]
    (data := tmp_path / "data").mkdir()
    write_documents(data / "a.jsonl", chats[:50])
    (data / "b.txt").write_text("".join(f"story {line}{end}" for line in prose(90, 3)))
    write_documents(data / "c.jsonl", chats[50:])
    job = job_for(data, f"finetune_from_model={bases[layout]}", "sample_break_mode=eos")
    found = []
    for samples in (job.training.take(Position())[0].samples, job.training.validation.samples):
        found.append([samples.targets(index).tolist() for index in range(len(samples))])
        if not start:  # A subset's first token is only an input.
            found[-1][0].insert(0, samples.inputs(0)[0])
        assert all(ids[-1] == theirs.eos_token_id for ids in found[-1])
    stories, rest = ([ids for ids in joined(found) if ids.count(ids[-1]) == count] for count in (1, 2))
    expected = [ids[len(start) :] for ids in theirs(chats).input_ids]
    assert sorted(rest) == sorted(expected)
    assert sum(len(ids) > 1 for ids in stories) == 90 and any(ids in expected for ids in found[1])


def test_item_ends_that_are_gone_or_damaged_are_refused_or_made_again(bases, tmp_path):
    words = [data := write_documents(tmp_path / "a.jsonl", prose(50, 9)), f"tokenizer={bases['smollm2']}"]
    (cached := job_for(*words).corpus.train.files[0].ends.path).unlink()
    assert job_for(*words).corpus.train.files[0].ends.path == cached
    prepare(recipe(f"data={data}", words[1]), str(tmp_path / "ids"), len)
    (path := tmp_path / "ids" / "train.ends").write_bytes(path.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"train\.ends is damaged"):
        job_for(tmp_path / "ids")
    path.unlink()
    with pytest.raises(UserError, match=r"train\.ends has gone"):
        job_for(tmp_path / "ids")


def test_a_run_with_another_chat_template_leaves_a_running_ones_tokens_alone(bases, tmp_path):
    plain, data = (
        shutil.copytree(bases["qwen"], tmp_path / "plain"),
        write_documents(tmp_path / "a.jsonl", prose(50, 8)),
    )
    (plain / "chat_template.jinja").unlink()
    first, second = (job_for(data, f"tokenizer={folder}") for folder in (plain, bases["qwen"]))
    assert ids_of(first.corpus.train) == ids_of(second.corpus.train)
    assert "chat_template.jinja" in dict(second.tokenizer.companions)


def test_data_prepared_with_a_llamas_bare_sentencepiece_file_is_refused(bases, tmp_path):
    (base := tmp_path / "base").mkdir()
    (base / "tokenizer.model").write_bytes(layouts.sentencepiece_model(model_type="bpe", byte_fallback=True))
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    shutil.copy(bases["llama_2"] / "config.json", base)
    data = write_documents(tmp_path / "a.jsonl", prose(50))
    prepare(recipe(f"data={data}", f"tokenizer={base / 'tokenizer.model'}"), str(tmp_path / "ids"), len)
    with pytest.raises(UserError, match="bare SentencePiece model"):
        job_for(tmp_path / "ids", f"finetune_from_model={base}", SHORT)


def test_a_model_without_a_tokenizer_grows_only_when_told_to(bases, tmp_path):
    data = write_documents(tmp_path / "a.jsonl", prose(50))
    prepare(recipe(f"data={data}", f"tokenizer={bases['qwen']}"), str(tmp_path / "ids"), len)
    words = [tmp_path / "ids", f"finetune_from_model={oracle.make_model(tmp_path / 'bare')}", SHORT]
    with pytest.raises(UserError, match="beyond the model's vocabulary of 101"):
        job_for(*words)
    assert job_for(*words, "vocab_size=512").architecture.vocab_size == 512


def test_a_tokenizer_trained_on_the_spot_keeps_the_character_that_marks_its_spaces(tmp_path):
    (tmp_path / "a.txt").write_text(text := "levels ▁▂▃ and▁ ▁▁ spaces\n" * 50)
    first, second = (sample_and_train(Text(tmp_path / "a.txt"), 300, lambda _: None) for _ in range(2))
    assert first.encoder().decode(prepared(tmp_path / "a.txt", first)) == text
    assert first == second


def test_ids_of_nanogpts_characters_are_refused_and_unknown_ones_are_shown(bases, tmp_path):
    theirs, said = auto_tokenizer(bases["smollm2"]), []
    np.array(theirs("the otter sleeps near the mill").input_ids, "<u2").tofile(tmp_path / "train.bin")
    words = [tmp_path, f"finetune_from_model={bases['smollm2']}", SHORT]
    job_for(*words, say=said.append)
    assert "reads its start as 'the otter sleeps" in said[0]
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 2, "itos": {0: "\n", 1: " "}}))
    with pytest.raises(UserError, match=r"another vocabulary.* id 0 is '\\n' in its meta.pkl"):
        job_for(*words)
    assert job_for(tmp_path, SHORT).corpus.tokenizer is None
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": shutil.which}))
    with pytest.raises(UserError, match=r"cannot be read \(it holds a shutil.which"):
        job_for(*words)


def test_another_models_tokenizer_is_refused_and_one_that_renames_a_reserved_token_is_not(bases, tmp_path):
    words = [write_documents(tmp_path / "a.jsonl", prose(50)), f"finetune_from_model={bases['llama_3']}", SHORT]
    with pytest.raises(UserError, match="is another vocabulary than that of"):
        job_for(*words, f"tokenizer={bases['smollm2']}")
    (tmp_path / "renamed.json").write_text((bases["llama_3"] / "tokenizer.json").read_text().replace("reserved_0", "x"))
    job, theirs = job_for(*words, f"tokenizer={tmp_path / 'renamed.json'}"), auto_tokenizer(bases["llama_3"])
    assert job.encoder().encode_prompt("<|x|>") == theirs("<|reserved_0|>").input_ids
    assert ids_of(job.corpus.train)[-1] == theirs.eos_token_id


def test_data_prepared_with_another_end_token_is_named(bases, tmp_path):
    other, said = auto_tokenizer(bases["smollm2"]), []
    other.eos_token = "<|endoftext|>"
    other.save_pretrained(tmp_path / "other")
    data = write_documents(tmp_path / "a.jsonl", prose(50))
    prepare(recipe(f"data={data}", f"tokenizer={tmp_path / 'other'}"), str(tmp_path / "ids"), len)
    job = job_for(tmp_path / "ids", f"finetune_from_model={bases['smollm2']}", SHORT, say=said.append)
    assert "end with '<|endoftext|>', and the model's with '<|im_end|>'" in said[0]
    assert job.with_base_files(len).stop_ids == [2, 0]


def test_new_tokens_that_could_not_be_learnt_are_refused_with_advice_that_works(bases, tmp_path):
    larger = auto_tokenizer(bases["smollm2"])
    larger.add_tokens(["<think>"])
    larger.save_pretrained(tmp_path / "larger")
    data = write_documents(tmp_path / "a.jsonl", [f"<think>{line}" for line in prose(50)])
    words = [data, f"finetune_from_model={bases['smollm2']}", f"tokenizer={tmp_path / 'larger'}", SHORT, "lora_rank=2"]
    with pytest.raises(UserError, match=r"cannot learn them\. Set lora_rank=0,"):
        job_for(*words)
    assert job_for(*words, "lora_rank=0").architecture.vocab_size == len(larger)
    assert job_for(*words, "lora_rank=0", "vocab_size=512").architecture.vocab_size == 512


def test_a_tokenizer_with_code_of_its_own_is_refused_unrun(tmp_path):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="custom code"):
        load_tokenizer(str(tmp_path))
    assert not (tmp_path / "ran").exists()
