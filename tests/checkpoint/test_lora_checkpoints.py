"""LoRA runs: checkpoints that refer to their base, adapters that go on learning, and exports that peft loads."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mpipe
from mpipe.checkpoint.manifest import DamagedError, read_manifest
from mpipe.checkpoint.slices import StoredCheckpoint
from mpipe.commands.export import export, export_adapter
from mpipe.config.recipe import load_recipe
from mpipe.errors import UserError
from mpipe.jobs.adapting import referable
from mpipe.jobs.disk_space import checkpoint_bytes
from mpipe.jobs.text_job import TextJob
from tests.runtime.test_equivalence import TOLERANCE
from tests.support import families, layouts, oracle
from tests.support.adapters import load_adapter, make_adapter
from tests.support.commands import MPIPE, run
from tests.support.plans import rank, units, write_plan
from tests.support.workers import ROOT, Case, run_cases

pytestmark = pytest.mark.slow

IDS, U = families.random_ids(2, 12), units(families.LAYERS)
TIED, COMMIT, LATER = "llama3_tied_wide_heads", "a" * 40, "b" * 40
ALL = "all-linear,embed_tokens,lm_head"
MODULES = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")] + ["embed_tokens", "lm_head"]
# The base of each run whose export is compared with peft's.
EXPORTED = {"whole": TIED, "gpt2": "gpt2", "gpt2_qv": "gpt2", "neo": "gpt_neo", "second": TIED, "wider": TIED}
EXPORTED |= {"ends": TIED, "gpt2_again": "gpt2", "resumed_in_bf16": TIED}


def newest(folder):
    return max((folder / "checkpoints").iterdir())


def with_one_value_changed(folder):
    tensors = load_file(path := folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] += 1e-3
    save_file(tensors, path, {"format": "pt"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def runs(folder):
    bases = {name: families.make_model(folder / f"{name}-base", name) for name in set(EXPORTED.values())}
    base, data = bases[TIED], oracle.make_data(folder / "data", samples=5)
    shares = [((0, 1), (0, 9), (0, 70)), ((1, 3), (9, families.FFN), (70, oracle.VOCAB))]
    stages = write_plan(folder / "stages.yaml", [rank(U[:3]), rank(U[3:])])
    partners = write_plan(folder / "partners.yaml", [rank(U, share) for share in shares])
    common = [
        *oracle.settings(base, data, batch_size=5),
        "lora_rank=3",
        "lora_alpha=5",
        "lr=0.02",
        "devices=2xcpu",
        stages,
    ]
    make_adapter(folder / "peft", base, target_modules=MODULES)
    make_adapter(folder / "peft_gpt2", bases["gpt2"], target_modules="all-linear")
    make_adapter(folder / "peft_odd", base, use_rslora=True, rank_pattern={"v_proj": 2}, layers_to_transform=1)
    for name in ("movable", "changing", "trainers"):
        shutil.copytree(base, folder / f"{name}-base")
    (folder / "trainers-base" / "trainer_state.json").write_text("{}")
    hub = folder / "hub" / "models--someone--tiny"
    shutil.copytree(base, hub / "snapshots" / COMMIT)
    (hub / ".no_exist" / COMMIT).mkdir(parents=True)
    (hub / ".no_exist" / COMMIT / "tokenizer.json").touch()
    (hub / "refs").mkdir()
    (hub / "refs" / "main").write_text(COMMIT)

    def start(name):
        return [f"finetune_from_model={folder / name}", "validate_at_start=true"]

    cases = {
        "whole": [],
        "gpt2": start("gpt2-base"),
        "gpt2_qv": [*start("gpt2-base"), "lora_targets=q,v", "train_layers=1"],
        "neo": start("gpt_neo-base"),
        **{name: ["max_update=2"] for name in ("resumed", "resumed_in_bf16")},
        **{
            name: [*start(f"{name}-base"), "max_update=2", "save_interval=1"]
            for name in ("movable", "changing", "trainers")
        },
        "from_hub": ["finetune_from_model=someone/tiny", "max_update=2"],
        "scratch": ["finetune_from_model=null", "recipe=tiny", "decoder_layers=2", "max_update=1"],
        "full": ["lora_rank=0", "max_update=1"],
        "on_full": start("full"),
        "grown": ["vocab_size=104", "max_update=1"],
        "second": start("whole"),
        "narrower": [*start("whole"), "lora_rank=2", "lora_targets=q_proj"],
        "wider": [*start("peft_odd"), "lora_rank=4"],
        "ends": [*start("peft"), f"lora_targets={ALL}", partners],
        "gpt2_again": [*start("peft_gpt2"), partners],
    }
    environment = {"HF_HUB_CACHE": str(folder / "hub")}
    options = {"environments": {0: environment, 1: environment}, "timeout": 400}
    done = run_cases(folder, 2, {name: Case([*common, *words], watch=True) for name, words in cases.items()}, **options)

    (folder / "movable-base").rename(folder / "moved-base")
    with_one_value_changed(folder / "changing-base")
    shutil.rmtree(folder / "trainers-base")
    with_one_value_changed(shutil.copytree(base, hub / "snapshots" / LATER))
    (hub / "refs" / "main").write_text(LATER)
    shutil.copytree(folder / "movable", folder / "stranded")
    scoring = [f"checkpoint={folder / 'stranded'}", "devices=2xcpu"]
    again = {
        "resumed": Case([*common, partners]),
        "resumed_in_bf16": Case([*common, "precision=bf16", "lora_dropout=0.1"]),
        "lost": Case([*common, *start("movable-base"), f"save_dir={folder / 'movable'}"]),
        "movable": Case([*common, *start("moved-base")]),
        **{name: Case([*common, *start(f"{name}-base")]) for name in ("changing", "trainers")},
        "from_hub": Case([*common, "finetune_from_model=someone/tiny"]),
        "scored": Case([*scoring, f"finetune_from_model={folder / 'moved-base'}"], command="eval"),
    }
    return done | run_cases(folder, 2, again, **options)


def test_a_checkpoint_holds_only_the_adapters_and_their_state(runs):
    checkpoint = newest(runs["whole"].folder)
    keys = [key for path in checkpoint.glob("*.safetensors") for key in load_file(path)]
    assert len(keys) == families.LAYERS * 7 * 2 * 3 and all(".lora_" in key for key in keys)
    assert all(".lora_" in name for name in oracle.stored_tensors(runs["ends"].folder))


@pytest.mark.parametrize("name", ["resumed", "movable", "trainers", "from_hub"])
def test_resuming_gives_the_unbroken_run(runs, name):
    assert runs[name].losses == pytest.approx(runs["whole"].losses, rel=1e-5)
    assert not any("Warning" in line for line in runs[name].ranks[0].said)


def test_a_base_that_has_changed_or_gone_is_refused_and_no_checkpoint_is_blamed(runs, folder):
    assert "is not the model that they were trained on: its mlp.1.in_weight differs" in runs["changing"].error
    assert "does not exist" in runs["lost"].error and "finetune_from_model=" in runs["lost"].error
    assert not list(folder.glob("*/checkpoints/damaged*"))
    with pytest.raises(UserError, match="is not the model that they were trained on"):
        mpipe.load(folder / "stranded", finetune_from_model=folder / "changing-base")


def test_a_moved_base_is_named_again(runs, folder):
    expected = mpipe.load(folder / "movable" / "checkpoints" / "update-00000002")(IDS)
    assert mpipe.load(folder / "stranded", finetune_from_model=folder / "moved-base")(IDS).equal(expected)
    before = next(line for line in runs["movable"].lines if line["update"] == 2 and "valid_loss" in line)
    assert json.loads(runs["scored"].ranks[0].said[-1])["loss"] == pytest.approx(before["valid_loss"], rel=1e-5)


def test_a_run_finds_a_base_that_has_moved_with_it_in_other_shards(runs, folder, tmp_path):
    shutil.copytree(folder / "changing", tmp_path / "changing")
    families.load_reference(folder / f"{TIED}-base").save_pretrained(tmp_path / "changing-base", max_shard_size="20kB")
    expected = mpipe.load(folder / "stranded", finetune_from_model=folder / "moved-base")(IDS)
    assert mpipe.load(tmp_path / "changing")(IDS).equal(expected)


def test_what_no_lasting_base_has_is_stored(runs):
    def frozen(name):
        assert runs[name].error is None
        return {key for key in oracle.stored_tensors(runs[name].folder) if ".lora_" not in key}

    for name in ("scratch", "on_full", "trainers"):
        manifest = read_manifest(newest(runs[name].folder))
        assert manifest.reference is None and frozen(name) == manifest.decoder.plain.tensors.keys()
    assert frozen("grown") == {"embed.tokens"}
    assert frozen("second") == set()
    assert frozen("narrower") == {f"{unit}.{side}_weight" for unit in U[1:-1] for side in ("in", "out")}


@pytest.mark.parametrize(("name", "resuming"), [("whole", False), ("on_full", False), ("narrower", True)])
def test_the_room_that_is_asked_for_is_what_a_checkpoint_takes(runs, name, resuming):
    job = TextJob.draft(load_recipe(str(runs[name].folder / "recipe.yaml"), {}), resuming)
    tensors = (each for path in newest(runs[name].folder).glob("*.safetensors") for each in load_file(path).values())
    assert checkpoint_bytes(job, ["fp32"], referable(job)) == sum(tensor.nbytes for tensor in tensors)


def test_an_adapter_is_read_by_its_name_on_the_hub(runs, folder, monkeypatch):
    cached = folder / "hub" / "models--someone--adapter"
    export_adapter(str(runs["whole"].folder), snapshot := cached / "snapshots" / COMMIT, len)
    config = json.loads((snapshot / "adapter_config.json").read_text())
    pinned = {"base_model_name_or_path": "someone/tiny", "revision": COMMIT}
    (snapshot / "adapter_config.json").write_text(json.dumps(config | pinned))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.testing.assert_close(
        mpipe.load("someone/adapter")(IDS), mpipe.load(runs["whole"].folder)(IDS), rtol=0, atol=1e-5
    )


def test_damage_to_the_adapters_is_found(runs, tmp_path):
    checkpoint = shutil.copytree(newest(runs["whole"].folder), tmp_path / "copy")
    StoredCheckpoint.open(checkpoint).verify(0, 1)
    path = min(checkpoint.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(DamagedError):
        StoredCheckpoint.open(checkpoint).verify(0, 1)


def mean_loss(model, path):
    tokens = torch.from_numpy(np.fromfile(path, np.uint16).astype(np.int64))
    rows = [tokens[None, start : start + oracle.LENGTH + 1] for start in range(0, len(tokens) - 1, oracle.LENGTH)]
    return sum(families.summed_loss(model, row) for row in rows) / (len(tokens) - 1)


@pytest.mark.parametrize("name", EXPORTED)
@torch.no_grad()
def test_peft_computes_what_was_trained_from_the_export_and_the_original_base(runs, folder, tmp_path, name):
    export_adapter(str(runs[name].folder), tmp_path / "adapter", len)
    theirs = load_adapter(tmp_path / "adapter", folder / f"{EXPORTED[name]}-base")
    torch.testing.assert_close(mpipe.load(runs[name].folder)(IDS), theirs(IDS).logits, rtol=1e-4, atol=1e-4)
    if "bf16" not in name:
        loss = mean_loss(theirs, folder / "data" / "val.bin").item()
        assert runs[name].lines[-1]["valid_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", ["second", "narrower", "wider"])
def test_a_run_starts_where_the_earlier_adapter_ended(runs, folder, name):
    adapted = load_adapter(folder / "peft_odd", folder / f"{TIED}-base")
    expected = (
        mean_loss(adapted, folder / "data" / "val.bin").item()
        if name == "wider"
        else runs["whole"].lines[-1]["valid_loss"]
    )
    assert runs[name].lines[0]["valid_loss"] == pytest.approx(expected, rel=1e-5)
    assert any("cannot go on learning" in line for line in runs[name].ranks[0].said) == (name == "narrower")


@pytest.mark.parametrize(("name", "adapter"), [("ends", "peft"), ("gpt2_again", "peft_gpt2")])
def test_a_peft_adapter_goes_on_with_the_gradients_that_it_has_in_peft(runs, folder, name, adapter):
    model = load_adapter(folder / adapter, folder / f"{EXPORTED[name]}-base", is_trainable=True)
    mean_loss(model, folder / "data" / "train.bin").backward()
    ours, expected, found = runs[name].gradients(0), {}, {}
    names = {"o_proj": "out", "c_attn": "q k v", "c_fc": "up", "embed_tokens": "embed", "lm_head": "head"}
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            *path, module = key.partition(".lora_")[0].split(".")
            unit = f"{path[-1].removeprefix('self_')}.{path[-2]}" if path[-2].isdigit() else names[module]
            matrices = names.get(module, module.removesuffix("_proj")).split()
            matrices = ["down" if "mlp" in unit else "out"] if module == "c_proj" else matrices
            is_a, is_turned = "_A." in key, matrices[0] in ("out", "down", "embed")
            parts = [ours.pop(f"{unit}.lora_{each}_{'rows' if is_a == is_turned else 'columns'}") for each in matrices]
            joined = sum(parts) if is_a else torch.cat(parts)  # GPT-2's one A serves queries, keys and values.
            expected[key], found[key] = parameter.grad, joined.T if is_turned else joined
    assert not ours and oracle.worst_error(found, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("narrower", "an adapter for that base would be wrong"),
        ("full", "has no LoRA adapters"),
        ("scratch", "did not start from a model that transformers loads"),
        ("on_full", "did not start from a model that transformers loads"),
        ("trainers", "is out of reach"),
    ],
)
def test_an_adapter_that_would_be_wrong_is_not_exported(runs, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        export_adapter(str(runs[name].folder), tmp_path / "out", len)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "start"), [("on_full", "full"), ("narrower", "whole"), ("grown", None)])
@torch.no_grad()
def test_an_adapter_is_exported_for_the_model_that_it_really_started_from(runs, folder, tmp_path, name, start):
    base = tmp_path / "base" if start else folder / f"{TIED}-base"
    if start:
        export(str(runs[start].folder), base, len)
    export_adapter(str(runs[name].folder), tmp_path / "out", len, moved_base=str(base) if start else None)
    theirs = load_adapter(tmp_path / "out", base, None if start else 104)(IDS).logits
    torch.testing.assert_close(mpipe.load(runs[name].folder)(IDS), theirs, rtol=1e-4, atol=1e-4)


def test_the_command_exports_a_checkpoint_of_format_1_with_its_tokenizer(tmp_path):
    from peft import AutoPeftModelForCausalLM

    old = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1-runs", tmp_path / "old")
    done = run([*MPIPE, "export", "checkpoint=old/lora", "out=out", "adapter=true"], tmp_path)
    assert done.returncode == 0, done.stderr
    ids = layouts.auto_tokenizer(old / "base")("the otter sleeps", return_tensors="pt").input_ids
    assert layouts.auto_tokenizer(tmp_path / "out")("the otter sleeps").input_ids == ids[0].tolist()
    assert (tmp_path / "out" / "generation_config.json").is_file()
    theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    torch.testing.assert_close(mpipe.load(old / "lora")(ids), theirs, rtol=1e-4, atol=1e-4)
