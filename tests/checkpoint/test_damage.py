"""Seeded damage to the files that mpipe reads gives their meaning or a clear error, and no traceback or hang."""

import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import yaml

from mpipe.checkpoint.directory import CheckpointDirectory
from mpipe.checkpoint.manifest import Manifest, read_manifest
from mpipe.checkpoint.retention import Saved, kept_updates
from mpipe.checkpoint.slices import StoredCheckpoint, write_slices
from mpipe.config.recipe import load_recipe
from mpipe.config.settings import Checkpoint
from mpipe.errors import UserError
from mpipe.jobs.pretrained import pretrained_architecture, pretrained_weights
from mpipe.jobs.text_job import TextJob, check_recipe
from mpipe.planner.ownership import pieces
from mpipe.planner.plan_file import read_plan
from tests.support import families
from tests.support.plans import rank, units, write_plan

RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "run"
STORED = RUN / "checkpoints" / "update-00000003"
ODD = [None, True, -1, 0, 1, 2**31, 10**30, 0.5, float("nan"), "", "x", "../../x", "\0", [], [[]], {}, {"a": 1}]


def scrambled(content, rng):
    at, other = (rng.randrange(len(content)) for _ in range(2))
    return rng.choice(
        [
            content[:at],
            content[:at] + bytes([rng.randrange(256)]) + content[at + 1 :],
            content[:at] + content[at + rng.randrange(40) :],
            content[:at] + content[other : other + 60] + content[at:],
        ]
    )


def with_an_odd_value(document, rng):
    parent = document = json.loads(json.dumps(document))
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9):
            parent[key] = rng.choice(ODD)
            return document
        parent = parent[key]


def damaged(path, count, dump):
    """Leaves each damaged form at the path in turn."""
    content, rng = path.read_bytes(), random.Random(0)
    document = json.loads(content) if dump is json.dumps else yaml.safe_load(content)
    for index in range(count):
        path.write_bytes(scrambled(content, rng) if index % 3 == 0 else dump(with_an_odd_value(document, rng)).encode())
        yield


def refusals(attempts, read):
    count = 0
    for _ in attempts:
        try:
            read()
        except UserError as error:
            assert 10 < len(str(error)) < 1000
            count += 1
    return count


@pytest.mark.slow
def test_recipes(tmp_path):
    path = Path(shutil.copy(RUN / "recipe.yaml", tmp_path))
    path.write_text(path.read_text().replace("data: ", "data: null # "))

    def read():
        check_recipe(recipe := load_recipe(str(path), {}))
        return TextJob.draft(recipe, resuming=False).workload.state_bytes("fp32")

    assert read()
    assert refusals(damaged(path, 300, yaml.safe_dump), read) > 100


@pytest.mark.slow
def test_plans(tmp_path):
    path, architecture = Path(shutil.copy(RUN / "plan.yaml", tmp_path)), read_manifest(STORED).architecture
    assert (
        refusals(damaged(path, 300, yaml.safe_dump), lambda: pieces(read_plan(path, architecture, 2)[0], architecture))
        > 100
    )


@pytest.mark.parametrize("has_checksum", [False, True])
def test_manifests(tmp_path, has_checksum):
    folder = shutil.copytree(STORED, tmp_path / "checkpoint")
    original = read_manifest(folder)
    if has_checksum:
        (folder / "manifest.json").write_text(original.to_json())

    def read():
        (stored := StoredCheckpoint.open(folder)).verify(0, 1)
        assert stored.manifest == original or not has_checksum

    assert refusals(damaged(folder / "manifest.json", 300, json.dumps), read) > 150


def test_tensor_files(tmp_path):
    folder, rng = shutil.copytree(STORED, tmp_path / "checkpoint"), random.Random(0)
    for path in sorted(folder.glob("*.safetensors")) * 8:
        content = path.read_bytes()
        path.write_bytes(scrambled(content, rng))
        if path.read_bytes() != content:
            with pytest.raises(UserError, match="is damaged"):
                StoredCheckpoint.open(folder).verify(0, 1)
        path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors.index.json", "config.json"])
def test_the_files_of_a_hub_model(tmp_path, name):
    folder = str(families.make_model(tmp_path / "model", "qwen2_yarn", max_shard_size="20KB"))

    def read():
        architecture = pretrained_architecture(folder)
        weights = pretrained_weights(folder, architecture)
        for spec in architecture.tensors.values():
            assert weights.read(spec, range(spec.shape[0])).shape == spec.shape

    assert refusals(damaged(Path(folder, name), 200, json.dumps), read) > 80


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)), "aliases"),
        ("lr: &loop [*loop]", "aliases"),
        ("lr: " + "[" * 10000, "nests deeper"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=["merges", "loop", "depth", "code", "size"],
)
def test_yaml_beyond_its_limits_is_refused_at_once(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(str(tmp_path / "recipe.yaml"), {})


def test_a_chain_of_recipes_has_a_limit(tmp_path):
    for index in range(40):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index + 1}.yaml")
    with pytest.raises(UserError, match="more than 16"):
        load_recipe(str(tmp_path / "0.yaml"), {})


def random_ranks(architecture, rng):
    def cuts(total, parts):
        edges = [0, *sorted(rng.sample(range(1, total), parts - 1)), total]
        return list(pairwise(edges))

    names, ranks, replicas = units(architecture.layers), [], rng.randint(1, 3)
    for replica in range(replicas):
        for start, stop in cuts(len(names), rng.randint(1, 3)):
            width = rng.randint(1, architecture.kv_heads)
            axes = (
                cuts(total, width) for total in (architecture.kv_heads, architecture.ffn_dim, architecture.vocab_size)
            )
            ranks += [rank(names[start:stop], share, replica=replica) for share in zip(*axes)]
    rng.shuffle(ranks)
    return ranks, [{"state_share": rng.choice([0.01, 0.5, 1, 3])} for _ in range(replicas)]


@pytest.mark.parametrize("seed", range(10))
def test_what_any_split_writes_any_other_reads(tmp_path, seed):
    rng, source = random.Random(seed), StoredCheckpoint.open(STORED)
    architecture, parts, directory = (
        source.manifest.architecture,
        ("weight", "exp_avg", "exp_avg_sq"),
        CheckpointDirectory(tmp_path),
    )

    def random_pieces():
        ranks, replicas = random_ranks(architecture, rng)
        write_plan(tmp_path / "plan.yaml", ranks, replicas)
        return pieces(read_plan(tmp_path / "plan.yaml", architecture, len(ranks))[0], architecture)

    building, tiles, written = directory.begin(3), random_pieces(), []
    for owner in {piece.owner for piece in tiles}:
        own = (piece for piece in tiles if piece.owner == owner)
        owned = {piece: {part: source.read(piece.spec, piece.rows, part).clone() for part in parts} for piece in own}
        written += write_slices(building, owned, owner, lambda _: None)
    manifest = Manifest(**dict(source.manifest) | {"tokenizer": None})
    copy = StoredCheckpoint.open(directory.finish(manifest, written, None))
    for piece in random_pieces():
        for part in parts:
            assert torch.equal(*(each.read(piece.spec, piece.rows, part) for each in (copy, source)))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, {10, 20, 25, 30, 40, 50, 53}),
        ({"keep_interval_updates": 1, "keep_last_epochs": 1}, {20, 50, 53}),
        ({"keep_interval_updates": 0, "no_epoch_checkpoints": True, "keep_best_checkpoints": 2}, {20, 40, 53}),
        ({"keep_interval_updates": 0, "keep_best_checkpoints": 0}, {25, 50, 53}),
    ],
)
def test_the_last_the_best_and_so_many_others_are_kept(options, kept):
    losses = {10: 3.0, 20: 2.0, 30: 2.5, 40: 2.4}
    saved = [Saved(n, n % 10 == 0, n % 25 == 0, losses.get(n)) for n in (10, 17, 20, 25, 30, 40, 50, 53)]
    assert kept_updates(saved, Checkpoint(**options)) == kept
