"""peft's folders and names, read and written again, beside peft itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import mpipe
from mpipe.commands.export import export, export_adapter
from mpipe.errors import UserError
from mpipe.interop.hf.models import translation_of
from mpipe.jobs.pretrained import pretrained_architecture
from mpipe.jobs.shape import resolve_architecture
from tests.config.test_config import recipe
from tests.support import families
from tests.support.adapters import load_adapter, make_adapter
from tests.support.oracle import VOCAB

IDS = families.random_ids(2, 12)
TIED = "llama3_tied_wide_heads"
QV = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "default": ("llama", {}),
    "all_linear": ("qwen2_yarn", {"target_modules": "all-linear", "lora_dropout": 0.1}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
    "gpt_neo": ("gpt_neo", {"target_modules": "all-linear"}),
    "pickled": ("llama", {"saving": {"safe_serialization": False}}),
    "patterns": ("llama", QV | {"rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {"v_proj": 1.5}}),
    "rslora": ("llama", QV | {"use_rslora": True, "rank_pattern": {"v_proj": 2}}),
    "one_layer": ("llama", QV | {"layers_to_transform": [0]}),
    "regex": ("llama", {"target_modules": r".*\.1\.mlp\.(up|down)_proj", "exclude_modules": ["up_proj"]}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "gpt2_ends": ("gpt2", {"target_modules": ["wte", "lm_head"]}),
    "tied_ends": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied_embedding": (TIED, {"target_modules": ["embed_tokens", "k_proj"]}),
    "tied_ends_kept_tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved_norms": ("gpt2", {"modules_to_save": ["ln_1", "ln_f", "wpe"]}),
    "saved_head": (TIED, QV | {"modules_to_save": ["lm_head"]}),
    "saved_embedding": (TIED, QV | {"modules_to_save": ["embed_tokens"]}),
    "saved_kept_tied": (TIED, QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "grown": (TIED, QV | {"rows": VOCAB + 3}),
    "grown_saved": (TIED, QV | {"rows": VOCAB + 3, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "grown_adapted": (TIED, {"rows": VOCAB + 3, "target_modules": ["embed_tokens", "lm_head"]}),
    "biases": ("qwen2_yarn", QV | {"bias": "all"}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {name: families.make_model(folder / name, name) for name in {name for name, _ in ADAPTERS.values()}}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
@torch.no_grad()
def test_an_adapter_computes_what_it_does_in_peft_and_can_be_written_again(bases, tmp_path, name):
    base, options = bases[ADAPTERS[name][0]], ADAPTERS[name][1]
    folder, rows = make_adapter(tmp_path / "adapter", base, **options), options.get("rows")
    expected = load_adapter(folder, base, rows)(IDS).logits
    assert (expected[..., :VOCAB] - families.load_reference(base)(IDS).logits).abs().max() > 0.05
    assert_close(mpipe.load(folder)(IDS), expected)
    export(str(folder), tmp_path / "merged", len)
    assert_close(families.load_reference(tmp_path / "merged")(IDS).logits, expected)
    if name == "biases":
        with pytest.raises(UserError, match=r"frozen attn\.0\.in_bias .* is not that of"):
            export_adapter(str(folder), tmp_path / "again", len)
    else:
        export_adapter(str(folder), tmp_path / "again", len)
        assert_close(load_adapter(tmp_path / "again", base, rows)(IDS).logits, expected)
        assert_close(mpipe.load(tmp_path / "again")(IDS), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "it sets use_dora"),
        ({"lora_bias": True}, "it sets lora_bias"),
        ({"trainable_token_indices": [1, 2]}, "it sets trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "it sets layer_replication"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"peft_type": "IA3"}, "peft_type: it is IA3"),
        ({"task_type": "SEQ_CLS"}, "task_type: it is SEQ_CLS"),
        ({"r": 4}, "lacks two factors of rank 4"),
        ({"target_modules": ["q_proj"]}, r"v_proj, which its adapter_config\.json does not target"),
        ({"layers_to_transform": 1}, r"layers\.0\..* does not target"),
        ({"target_modules": "(q"}, "is not a regular expression"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "does not exist.* Set base_model_name_or_path"),
        ({"base_model_name_or_path": "gpt2"}, r"adapts model\.layers\.0.* where mpipe has no adapter"),
        ({"base_model_name_or_path": TIED}, "was made for another model"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(bases, tmp_path, options, message):
    path = make_adapter(tmp_path, bases["llama"], **QV) / "adapter_config.json"
    options = {key: str(bases.get(value, value)) if isinstance(value, str) else value for key, value in options.items()}
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    with pytest.raises(UserError, match=message):
        mpipe.load(tmp_path)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.layers.0.self_attn.q_proj.lora_magnitude_vector", "no part of plain LoRA"),
        ("score.weight", "has no place for"),
        ("model.norm.weight", r"lacks norm\.weight of shape"),
    ],
)
def test_no_tensor_is_dropped(bases, tmp_path, key, message):
    path = make_adapter(tmp_path, bases["llama"]) / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{key}": torch.ones(3)}, path)
    with pytest.raises(UserError, match=message):
        mpipe.load(tmp_path)


def test_a_relative_base_is_found_from_another_folder(bases, tmp_path, monkeypatch):
    shutil.copytree(bases["llama"], tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    expected = mpipe.load(make_adapter(tmp_path / "out" / "adapter", "base"))(IDS)
    monkeypatch.chdir(bases["llama"])
    assert mpipe.load(tmp_path / "out" / "adapter")(IDS).equal(expected)


def test_dtype_rounds_an_adapter(bases, tmp_path):
    exact = load_file(make_adapter(tmp_path / "a", bases["llama"]) / "adapter_model.safetensors")
    export_adapter(str(tmp_path / "a"), tmp_path / "b", len, dtype=torch.bfloat16)
    rounded = load_file(tmp_path / "b" / "adapter_model.safetensors")
    torch.testing.assert_close(rounded, {key: value.bfloat16() for key, value in exact.items()}, rtol=0, atol=0)


def tuned(base, *words):
    return resolve_architecture(
        recipe("lora_rank=2", "tokens_per_sample=8", *words), pretrained_architecture(str(base)), None
    )


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        *((model, "all-linear") for model in ("llama", "gpt2", "gpt_neo")),
        ("llama", "q_proj,self_attn.o_proj,mlp.down_proj,embed_tokens,lm_head"),
        ("llama", r".*\.(k|gate)_proj"),
        ("gpt2", "c_proj,wte"),
        ("gpt2", "c_attn,mlp.c_proj"),
        ("gpt_neo", "c_proj,out_proj"),
    ],
)
def test_targets_are_the_modules_that_peft_chooses(bases, tmp_path, model, targets):
    names = targets.split(",") if "," in targets else targets
    theirs = load_adapter(make_adapter(tmp_path, bases[model], target_modules=names), bases[model]).base_model
    assert {site.module for site in translation_of(tuned(bases[model], f"lora_targets={targets}")).sites()} == set(
        theirs.targeted_module_names
    )


@pytest.mark.parametrize(
    ("model", "targets", "message"),
    [
        ("llama", "q_proj,c_attn", "no matrix that lora_targets=c_attn names"),
        ("llama", "qproj", "Did you mean q_proj"),
        ("llama", "proj", "lora_targets=proj"),
        ("llama", "layers.0.mlp.up_proj", r"leaves out model\.layers\.1\.mlp\.up_proj"),
        ("gpt2", "q,gate", "lora_targets=gate"),
    ],
)
def test_a_target_that_matches_nothing_is_refused(bases, tmp_path, model, targets, message):
    with pytest.raises(UserError, match=message):
        tuned(bases[model], f"lora_targets={targets}", f"save_dir={tmp_path}")


def test_a_gate_that_the_model_lacks_stays_in_the_usual_list_and_in_a_resumed_run(bases, tmp_path):
    assert tuned(bases["gpt2"]).lora.targets == ("down", "gate", "k", "out", "q", "up", "v")
    (tmp_path / "checkpoints" / "update-00000001").mkdir(parents=True)
    assert tuned(bases["gpt2"], "lora_targets=q,gate", f"save_dir={tmp_path}").lora.targets == ("gate", "q")
