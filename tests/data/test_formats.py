"""Other programs' token files, against what those programs read from them."""

import random
import shutil

import numpy as np
import pytest

from mpipe.data.store import cache, streams
from mpipe.data.store.text import Text
from mpipe.data.store.tokens import locate_data, open_corpus
from mpipe.data.tokenize.tokenizer import find_tokenizer, load_tokenizer
from mpipe.errors import UserError
from tests.support import oracle
from tests.support.data import (
    DATA_BIN,
    FIXTURES,
    LEGACY_DATA_BIN,
    expected_items,
    ids_of,
    inputs_of,
    job_for,
    joined,
    targets_of,
    write_items,
    write_llm_c,
)

MEGATRON = FIXTURES / "megatron"
ITEMS = ["sample_break_mode=eos"]


@pytest.mark.parametrize("folder", [DATA_BIN, LEGACY_DATA_BIN])
@pytest.mark.parametrize("subset", ["train", "valid"])
def test_a_data_bin_holds_fairseqs_items(folder, subset):
    job, expected = job_for(folder, *ITEMS, "--gen-subset", subset, evaluating=True), expected_items(folder)
    assert targets_of(job.evaluation_batch()) == expected[subset]
    assert job.architecture.vocab_size == expected["vocab_size"]
    assert job.corpus.tokenizer == find_tokenizer(str(folder))


@pytest.mark.parametrize("name", ["text_document", "text_sentence"])
@pytest.mark.parametrize("suffix", ["", ".idx", ".bin"])
def test_a_megatron_prefix_holds_megatrons_items(name, suffix):
    first, *rest = expected_items(MEGATRON)[name]["items"]
    job = job_for(MEGATRON / f"{name}{suffix}", *ITEMS, evaluating=True)
    assert targets_of(job.evaluation_batch()) == [first[1:], *rest]
    assert job.evaluation_words() is None
    assert ids_of(job_for(MEGATRON / name).corpus.train) == joined([first, *rest])


@pytest.mark.parametrize(
    ("magic", "version", "dtype", "large"), [(20240520, 1, "<u2", 50256), (20240801, 7, "<u4", 99999)]
)
def test_llm_c_shards_are_one_stream_in_which_no_id_is_padding(tmp_path, magic, version, dtype, large):
    for name, ids in {"train_10": [7, 8], "train_9": [large, 1, 2, 1, 0], "val_0": [3, 1, 4]}.items():
        write_llm_c(tmp_path / f"fineweb_{name}.bin", ids, magic, version, dtype)
    batch = job_for(tmp_path, "tokens_per_sample=4", "gen_subset=train", evaluating=True).evaluation_batch()
    assert (inputs_of(batch), targets_of(batch)) == ([[large, 1, 2, 1], [0, 7]], [[1, 2, 1, 0], [7, 8]])
    assert targets_of(job_for(tmp_path).training.validation) == [[1, 4]]
    assert targets_of(job_for(tmp_path / "fineweb_train_10.bin", evaluating=True).evaluation_batch()) == [[8]]


def test_bare_32_bit_ids_are_not_read_in_halves(tmp_path):
    ids = [128000, 5, 70000, 9] * 20
    np.array(ids, "<u4").tofile(tmp_path / "train.bin")
    batch = job_for(
        tmp_path, "vocab_size=128256", "tokens_per_sample=100", "gen_subset=train", evaluating=True
    ).evaluation_batch()
    assert targets_of(batch) == [ids[1:]]


@pytest.mark.parametrize(
    "subsets",
    [
        {"train.jsonl": "train", "eval.jsonl": "valid"},
        {"corpus.txt": "train", "valid.txt": "valid"},
        {"training/test_tubes.txt": "train", "testing.txt": "test"},
        {"test-pilot.txt": "train", "other.txt": "train"},
    ],
)
def test_held_out_files_are_not_trained_on(tmp_path, subsets):
    for name in subsets:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = {str(path.relative_to(tmp_path)): name for name, paths in Text(tmp_path).files.items() for path in paths}
    assert found == subsets


def test_eval_needs_only_its_own_subset(tmp_path):
    write_items(tmp_path / "test", [[5, 6, 2]])
    assert targets_of(job_for(tmp_path, "gen_subset=test", evaluating=True).evaluation_batch()) == [[5, 6, 2]]
    with pytest.raises(UserError, match=r"no subset valid\. It has: test"):
        job_for(tmp_path, evaluating=True)
    with pytest.raises(UserError, match="no subset train"):
        job_for(tmp_path)
    job = job_for(tmp_path, "--train-subset", "test", "--valid-subset", "test,other")
    assert job.corpus.train.length == job.training.validation.target_count == 3


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-12])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train.bin", cut_short, r"train\.bin holds 225 tokens, but train\.idx lists 231"),
        ("valid.idx", cut_short, r"valid\.idx is damaged: its 86 bytes do not fit the 6 items"),
        ("train.bin", lambda path: path.unlink(), r"no train\.bin beside it"),
        ("train.idx", lambda path: path.unlink(), "no subset train"),
        ("dict.txt", lambda path: path.unlink(), r"no dict\.txt beside it"),
        ("dict.txt", lambda path: path.write_text("a 1\n"), r"holds token id 72, but the dict\.txt .* only 5 symbols"),
        ("dict.txt", lambda path: path.write_text("a 1\nb\n"), r"dict\.txt, line 2, should be a symbol and a count"),
        ("dict.txt", lambda path: path.write_text("a 1\na 1\n"), "line 2, repeats 'a'"),
        ("dict.txt", lambda path: path.write_bytes(b"a 1\n\xe9 1\n"), "line 2, is not UTF-8"),
    ],
)
def test_a_damaged_data_bin_is_named(tmp_path, name, damage, message):
    damage(shutil.copytree(DATA_BIN, tmp_path / "bin") / name)
    with pytest.raises(UserError, match=message):
        job_for(tmp_path / "bin")


@pytest.mark.parametrize("prefix", [DATA_BIN / "valid", LEGACY_DATA_BIN / "valid", MEGATRON / "text_sentence"])
def test_no_damage_to_an_index_crashes_or_changes_the_items(tmp_path, prefix):
    copy = shutil.copytree(prefix.parent, tmp_path / "data") / prefix.name
    path, draw = copy.with_suffix(".idx"), random.Random(0)

    def items():
        (stream,) = open_corpus(locate_data(str(copy))).train.shards
        return stream[:].tolist(), np.concatenate(list(stream.item_ends(0, None))).tolist()

    whole, clean, refused = path.read_bytes(), items(), 0
    for _ in range(300):
        at, width = draw.randrange(draw.choice([48, len(whole)])), draw.choice([1, 1, 4, 8])
        new = draw.choice([draw.randbytes(width), b"\xff" * width, b"\xff" * (width - 1) + b"\x7f"])
        path.write_bytes(
            draw.choice([whole[:at], whole[:at] + new + whole[at:], *[whole[:at] + new + whole[at + width :]] * 4])
        )
        try:
            assert items() == clean  # Some fields, such as Megatron's list of documents, are never used.
        except UserError as error:
            assert prefix.name in str(error)
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("line_end", [" \r\n", "\r"])
def test_a_dictionary_as_people_save_it(tmp_path, line_end):
    clean = (DATA_BIN / "dict.txt").read_text()
    (tmp_path / "dict.txt").write_bytes((clean.replace("\n", line_end) + "\r\n").encode("utf-8-sig"))
    assert load_tokenizer(str(tmp_path)).encoder().vocabulary == load_tokenizer(str(DATA_BIN)).encoder().vocabulary
    (tmp_path / "dict.txt").write_text("a b 3\n\u2028 2\n<unk> 1 #fairseq:overwrite\nun@@ 1\ndo 1\n")
    encoder = load_tokenizer(str(tmp_path)).encoder()
    assert [encoder.vocabulary[symbol] for symbol in ("a b", "\u2028", "<unk>")] == [4, 5, 6]
    assert (encoder.vocab_size, encoder.decode([7, 8, 8, 2])) == (9, "undo do\n")


def test_a_dictionary_must_be_the_pretrained_models(tmp_path):
    model = oracle.make_model(tmp_path / "model")
    words = [DATA_BIN, f"finetune_from_model={model}", "tokens_per_sample=8"]
    with pytest.raises(UserError, match=r"dict\.txt has 80 symbols.* a vocabulary of 101"):
        job_for(*words)
    lines = (DATA_BIN / "dict.txt").read_text().splitlines() + [f"w{number} 1" for number in range(21)]
    (model / "dict.txt").write_text("\n".join([lines[0], "other 1", *lines[2:]]))
    with pytest.raises(UserError, match=r"line 2 has '\.' in the data's and 'other' in the model's"):
        job_for(*words)


def test_a_large_file_is_scanned_again_only_when_it_changes(tmp_path, monkeypatch):
    scans, scan = [], streams._scan
    monkeypatch.setattr(cache, "WORTH_CACHING_BYTES", 0)
    monkeypatch.setattr(streams, "_scan", lambda *arguments: scans.append(1) or scan(*arguments))
    np.array([5, 6], "<u2").tofile(tmp_path / "train.bin")
    assert ([open_corpus(tmp_path).vocab_size for _ in range(2)], len(scans)) == ([7, 7], 1)
    np.array([5, 6, 9], "<u2").tofile(tmp_path / "train.bin")
    assert open_corpus(tmp_path).vocab_size == 10
