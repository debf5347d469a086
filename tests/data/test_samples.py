"""Samples, batches and their order, against fairseq's blocks and plain in-memory versions of its rules."""

import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from mpipe.data.batching import blocks
from mpipe.data.batching.order import Position, Shuffle
from mpipe.data.batching.permutation import permuted
from mpipe.data.batching.samples import Samples, TokenBatch
from mpipe.data.store import arrays, indexed, streams
from mpipe.errors import UserError
from tests.support.data import (
    DATA_BIN,
    FIXTURES,
    LEGACY_DATA_BIN,
    expected_items,
    inputs_of,
    job_for,
    joined,
    targets_of,
    write_indexed,
    write_items,
)
from tests.support.workers import ROOT

BLOCKS = json.loads((FIXTURES / "fairseq-blocks.json").read_text())["blocks"]
each_of_fairseqs = pytest.mark.parametrize("case", BLOCKS, ids=lambda case: f"{case['split']}-{case['mode']}")


def evaluation(case, *words, folder=DATA_BIN):
    words = [folder, f"gen_subset={case['split']}", f"sample_break_mode={case['mode']}", *words]
    return job_for(*words, evaluating=True)


def epoch_of(job, epoch=1):
    position, updates = Position(epoch), []
    while position.epoch == epoch:
        batch, position = job.training.take(position)
        updates.append(batch)
    return updates


@each_of_fairseqs
@pytest.mark.parametrize(("folder", "chunk"), [(DATA_BIN, 2**17), (LEGACY_DATA_BIN, 6)], ids=["mmap", "legacy"])
def test_sources_and_targets_are_fairseqs(case, folder, chunk, monkeypatch):
    for module in (arrays, blocks, indexed, streams):
        monkeypatch.setattr(module, "CHUNK", chunk)
    batch = evaluation(case, "tokens_per_sample=16", "max_target_positions=99", folder=folder).evaluation_batch()
    assert (inputs_of(batch), targets_of(batch)) == (case["source"], case["target"])


@each_of_fairseqs
@pytest.mark.parametrize(("window", "limit"), [(1, 99), (7, 17), (40, 99)])
def test_context_is_the_earlier_sources_and_is_not_scored(case, window, limit):
    total = 16 + window
    job = evaluation(case, f"tokens_per_sample={total}", f"context_window={window}", f"max_target_positions={limit}")
    kept = [(source, target) for source, target in zip(case["source"], case["target"]) if len(source) <= limit]
    seen, batch = [], job.evaluation_batch()
    for (source, target), inputs, targets in zip(kept, inputs_of(batch), batch.targets().tolist(), strict=True):
        context = seen[::-1][: max(min(window, total - len(source)), 0)][::-1]
        assert inputs == context + source
        assert targets == ([-100] * len(context) + target + [-100] * 99)[: len(targets)]
        seen += source
    assert batch.target_count == len(seen)
    assert (job.workload.samples, job.workload.tokens_per_sample) == batch.shape


def test_the_workload_is_what_the_data_holds_unless_the_data_is_set_aside():
    job = job_for(DATA_BIN, "tokens_per_sample=500")
    assert (job.workload.tokens_per_sample, job.workload.samples) == (231, 1)
    full = job.without_data().workload
    assert (full.tokens_per_sample, full.samples, full.model) == (500, 16, job.architecture)


def test_context_in_plain_token_files(tmp_path):
    np.arange(8, dtype="<u2").tofile(tmp_path / "some.bin")
    batch = job_for(
        tmp_path / "some.bin", "tokens_per_sample=5", "context_window=3", evaluating=True
    ).evaluation_batch()
    assert inputs_of(batch) == [[0, 1], [0, 1, 2, 3], [1, 2, 3, 4, 5], [3, 4, 5, 6]]
    assert (targets_of(batch), batch.target_count) == ([[1, 2], [3, 4], [5, 6], [7]], 7)
    with pytest.raises(UserError, match="leaves nothing to score"):
        job_for(tmp_path / "some.bin", "tokens_per_sample=5", "context_window=5", evaluating=True)


def test_padding_is_no_target_and_an_item_always_starts_after_eos(tmp_path):
    write_items(tmp_path / "valid", [[5, 1, 6], [7, 8, 9, 10]])
    batch = job_for(tmp_path, "tokens_per_sample=3", evaluating=True).evaluation_batch()
    assert inputs_of(batch) == [[2, 5, 1], [2, 7, 8], [9]]
    assert (targets_of(batch), batch.target_count) == ([[5, 6], [7, 8, 9], [10]], 6)


def test_bos_is_a_target_in_training_and_not_in_eval(tmp_path):
    words = [write_items(tmp_path / "train", [[5, 6, 2]]), "--add-bos-token", "tokens_per_sample=3", "gen_subset=train"]
    training, scored = job_for(*words), job_for(*words, evaluating=True).evaluation_batch()
    (batch,) = epoch_of(training)
    assert (inputs_of(batch), targets_of(batch), batch.target_count) == ([[0, 2, 5, 6]], [[0, 5, 6, 2]], 4)
    assert (inputs_of(scored), targets_of(scored), scored.target_count) == ([[0, 2, 5, 6]], [[5, 6, 2]], 3)
    assert training.workload.tokens_per_sample == 4
    with pytest.raises(UserError, match="max_target_positions"):
        job_for(*words, "--decoder-learned-pos")


def test_over_long_samples_are_dropped_in_training_and_an_error_in_validation():
    words, said = [DATA_BIN, "sample_break_mode=eos", "tokens_per_sample=17", "max_tokens=12"], []
    with pytest.raises(UserError, match=r"valid\.bin has 1 of 6 samples over 17 tokens \(up to 18\)"):
        job_for(*words)
    job = job_for(*words, "--skip-invalid-size-inputs-valid-test", say=said.append)
    train, valid = (expected_items()[name] for name in ("train", "valid"))
    assert sorted(joined(map(targets_of, epoch_of(job)))) == sorted(item for item in train if len(item) <= 12)
    assert targets_of(job.training.validation) == [item for item in valid if len(item) <= 17]
    assert "leaves out 3 of 34 samples over 12 tokens" in said[0]
    assert job_for(*words, "tokens_per_sample=18").workload.tokens_per_sample == 18  # That of a validation sample.


@pytest.mark.parametrize("mode", ["none", "complete"])
def test_numbered_files_follow_each_other_and_shards_take_turns(tmp_path, mode):
    for name, token in {"a/train": 5, "a/train1": 6, "a/train3": 7, "b/train": 8, "a/valid": 9, "b/valid": 10}.items():
        write_items(tmp_path / name, [[token, token, 2]])
    job = job_for(f"{tmp_path}/a:{tmp_path}/b", f"sample_break_mode={mode}", "batch_size=1", "update_freq=2,1")
    epochs = [sorted(joined(map(targets_of, epoch_of(job, epoch)))) for epoch in (1, 2, 3)]
    assert epochs == [[[5, 5, 2], [6, 6, 2]], [[8, 8, 2]], [[5, 5, 2], [6, 6, 2]]]
    assert targets_of(job.training.validation) == [[9, 9, 2]]
    assert [job.training.updates_left(Position(), last) for last in range(1, 6)] == [1, 2, 4, 5, 7]


def batch_by_size(lengths, max_tokens, batch_size, multiple):
    """The rule, one sample at a time."""
    batches, current = [], []
    for length in sorted(lengths):
        while len(current) == batch_size or (len(current) + 1) * length > max_tokens:
            size = len(current)
            size -= size % multiple if multiple <= size != batch_size else 0
            batches.append(current[:size])
            current = current[size:]
        current.append(length)
    return [*batches, current]


@pytest.mark.parametrize(
    ("max_tokens", "batch_size", "multiple"), [(60, None, 8), (200, 11, 4), (45, None, 1), (None, 5, 8)]
)
def test_batches_are_cut_by_length_once_and_shuffled_each_epoch(
    tmp_path, monkeypatch, max_tokens, batch_size, multiple
):
    for module in (arrays, blocks, indexed, streams):
        monkeypatch.setattr(module, "CHUNK", 64)
    draw = random.Random(max_tokens or 0)
    items = [[*draw.choices(range(4, 80), k=min(int(draw.expovariate(0.15)), 39)), 2] for _ in range(400)]
    words = [write_items(tmp_path / "train", items), "sample_break_mode=eos", f"max_tokens={max_tokens}"]
    words += [f"batch_size={batch_size}", f"required_batch_size_multiple={multiple}"]

    def batches(job, epoch=1):
        return [sorted(batch.indices) for batch in epoch_of(job, epoch)]

    job = job_for(*words)
    first, second, expected = (
        batches(job),
        batches(job, 2),
        batch_by_size(map(len, items), max_tokens or 1e9, batch_size, multiple),
    )
    assert sorted(sorted(len(items[index]) for index in batch) for batch in first) == sorted(expected)
    assert sorted(joined(first)) == list(range(400))
    assert first != second and sorted(first) == sorted(second) != sorted(batches(job_for(*words, "seed=2")))

    threes = job_for(*words, "update_freq=3")
    assert batches(threes)[0] == sorted(joined(first[:3]))
    assert threes.workload.samples == sum(sorted(map(len, expected))[-3:])
    assert threes.workload.tokens_per_sample == max(map(len, items))


def test_micro_batches_waste_little_and_stay_within_the_planned_memory(tmp_path):
    sizes = np.random.default_rng(0).geometric(0.01, 3000)
    write_indexed(tmp_path / "train", sizes, np.full(sizes.sum(), 5))
    job = job_for(
        tmp_path,
        "sample_break_mode=eos",
        "tokens_per_sample=512",
        "max_tokens=1024",
        "batch_size=null",
        "update_freq=40",
    )
    update = job.training.take(Position())[0]
    micro_batches = update.cut(2)
    assert sorted(joined(each.indices for each in micro_batches)) == sorted(update.indices)
    shapes = [each.shape for each in micro_batches]
    assert (
        max(rows * min(-(-length // 128) * 128, job.workload.tokens_per_sample) for rows, length in shapes)
        <= 2 * job.workload.tokens_per_sample
    )
    assert sum(rows * length for rows, length in shapes) < 1.05 * update.target_count
    assert len(shapes) < len(update.indices) / 4
    a_replicas_third = TokenBatch(update.samples, update.indices[: len(update.indices) // 3])
    assert a_replicas_third.target_count == pytest.approx(update.target_count / 3, rel=0.05)


def test_sample_i_is_tokens_it_to_it_plus_t():
    samples = Samples(np.arange(11), 4)
    batch = TokenBatch(samples, [2, 0])
    assert (len(samples), batch.target_count, len(Samples(np.arange(9), 4))) == (3, 6, 2)
    assert batch.inputs().tolist() == [[8, 9, 0, 0], [0, 1, 2, 3]]
    assert batch.targets().tolist() == [[9, 10, -100, -100], [1, 2, 3, 4]]
    assert [micro.shape for micro in batch.cut(1)] == [(1, 4), (1, 2)]


def test_each_epoch_takes_every_sample_once_in_an_order_fixed_by_the_seed():
    def two_epochs(seed, count):
        shuffle, position, taken = Shuffle(Samples(np.arange(41), 4), seed), Position(), []
        while position.epoch < 3:
            batch, position = shuffle.take(position, count)
            taken += batch.indices
        return taken

    order = two_epochs(1, 4)
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
    assert order == two_epochs(1, 3) != two_epochs(2, 4)


@pytest.mark.parametrize("size", [2**14 + 1, 2**16, 100_003])
def test_a_large_order_is_a_permutation_with_no_pattern(size):
    order = permuted(range(size), size, seed=3)
    assert sorted(order) == list(range(size))
    assert permuted(range(500, 510), size, seed=3) == order[500:510] != permuted(range(500, 510), size, seed=4)
    for before in (range(size - 1), order[:-1]):
        cells = Counter((10 * one // size, 10 * other // size) for one, other in zip(before, order[1:]))
        chi_squared = sum((count - size / 100) ** 2 / (size / 100) for count in cells.values())
        assert len(cells) == 100 and chi_squared < 137  # One chance in 10,000, at 81 degrees of freedom.


def test_the_order_that_resumed_runs_rely_on_never_changes():
    assert permuted(range(3), 10**12, seed=1) == [271245253384, 309129628732, 384625835776]


_READ_WIDELY = """
import sys
from mpipe.data.batching.order import Position
from mpipe.hardware.host import peak_resident_bytes
from tests.support.data import job_for

for folder in sys.argv[1:]:
    for mode in ("none", "eos"):
        job, position = job_for(folder, f"sample_break_mode={mode}", "tokens_per_sample=8"), Position()
        for _ in range(100):
            batch, position = job.training.take(position)
            batch.inputs(), batch.targets()
    print(peak_resident_bytes())
"""


@pytest.mark.slow
def test_ten_times_the_data_takes_no_more_memory(tmp_path):
    folders = [
        write_indexed(tmp_path / f"{n}" / "train", np.full(n, 8), np.tile(np.uint16([5] * 7 + [2]), n))
        for n in (300_000, 3_000_000)
    ]
    done = subprocess.run([sys.executable, "-c", _READ_WIDELY, *folders], cwd=ROOT, capture_output=True, timeout=120)
    small, large = map(int, done.stdout.split())
    assert large - small < 2 * 2**20  # The tokens are 46 MiB, and a list of the samples would be 23 MiB.


_TOKENISE = """
import resource, sys
from pathlib import Path
from mpipe.data.tokenize.prepare import prepare_cached
from mpipe.data.store.text import Text
from mpipe.data.tokenize.tokenizer import load_tokenizer
from mpipe.hardware.host import peak_resident_bytes

for path in sys.argv[2:]:
    prepare_cached(Text(Path(path)), load_tokenizer(sys.argv[1]), len)
    print(peak_resident_bytes(), 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.slow
def test_ten_times_the_text_takes_no_more_memory_to_tokenise(tmp_path):
    for name, times in (("small", 1500), ("large", 15_000)):
        (tmp_path / name).write_text((DATA_BIN / "train.txt").read_text() * times)
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    command = [sys.executable, "-c", one_core + _TOKENISE, DATA_BIN, tmp_path / "small", tmp_path / "large"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=120)
    own, child, own_after_large, child_after_large = map(int, done.stdout.split())
    assert own_after_large - own < 2**20 and child_after_large - child < 4 * 2**20
