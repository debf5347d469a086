"""A model's files give what `transformers` computes from them, or a message that names what is in the way."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mpipe
from mpipe.cli import main
from mpipe.commands.export import export
from mpipe.config.recipe import load_recipe
from mpipe.errors import UserError
from mpipe.jobs.pretrained import pretrained_architecture, pretrained_tokenizer
from mpipe.utils.hub import Repository
from tests.interop.test_families import edited
from tests.support import families, layouts, oracle
from tests.support.commands import MPIPE, run
from tests.support.data import FIXTURES, job_for
from tests.support.families import CONFIGS, load_reference, random_ids

IDS = random_ids(2, 18)
# What is declared for these types and changes nothing that a causal model computes, or is read under another name.
NO_MATHEMATICS = {"initializer_range", "use_cache", "pretraining_tp", "reorder_and_upcast_attn", "classifier_dropout"}
NO_MATHEMATICS |= {"bos_token_id", "eos_token_id", "pad_token_id", "attention_types"}
NO_MATHEMATICS |= {"use_sliding_window", "max_window_layers"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("model_files")
    return {name: families.make_model(root / name, name) for name in CONFIGS}


def assert_same_logits(folder):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    torch.testing.assert_close(mpipe.load(folder)(IDS), expected, atol=1e-4, rtol=0)
    return expected


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral_yarn", {"original_max_position_embeddings": 16}),
        ("llama3_tied_wide_heads", {"original_max_position_embeddings": 16}),
        ("gpt2", {"num_attention_heads": 2}),
        ("gpt_neo", {"num_attention_heads": 2}),
        ("gpt_neo", {"attention_layers": ["global", "local"]}),
    ],
)
def test_an_option_means_what_it_does_to_transformers_however_it_is_spelt(folders, tmp_path, name, changes):
    logits = assert_same_logits(edited(folders[name], tmp_path / "model", **changes))
    assert not torch.allclose(logits, load_reference(folders[name])(IDS).logits, atol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "changes", [{"is_causal": False}, {"attention_chunk_size": 4}, {"per_layer_config": {"1": {"vocab_size": 7}}}]
)
def test_an_option_that_mpipe_lacks_is_refused_by_name(folders, tmp_path, name, changes):
    with pytest.raises(UserError, match=next(iter(changes))):
        mpipe.load(edited(folders[name], tmp_path / "model", **changes))


def test_every_option_that_transformers_declares_is_read_or_known_to_change_nothing():
    from mpipe.interop.hf.configs import FAMILIES

    shared = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    for model_type, family in FAMILIES.items():
        declared = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])} - shared
        assert {key for key in declared - NO_MATHEMATICS if "summary" not in key} <= family.model_fields.keys()


@pytest.mark.slow
def test_an_embedding_dropout_of_its_own_is_not_dropped(folders, tmp_path):
    words = [oracle.make_data(tmp_path / "data"), "tokens_per_sample=16"]
    words.append(f"finetune_from_model={edited(folders['gpt2'], tmp_path / 'model', embd_pdrop=0.2)}")
    with pytest.raises(UserError, match=r"embd_pdrop=0\.2 .* as in dropout=0\.0"):
        job_for(*words, "dropout=null").with_base_files(len)
    assert job_for(*words, "dropout=0.0").with_base_files(len).architecture.dropout == 0
    training = [*map(str, words), "recipe=tiny", "devices=cpu", "max_update=1", f"save_dir={tmp_path / 'run'}"]
    assert run([*MPIPE, "train", *training], tmp_path).returncode == 0
    assert job_for(*words, f"finetune_from_model={tmp_path / 'run'}", "dropout=null").with_base_files(len).base.config


def with_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | change(tensors), folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_stored_head_is_used_whatever_the_config_says_unless_it_is_the_embedding(folders, tmp_path):
    folder = edited(folders["llama"], tmp_path / "model", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="lm_head.weight of its own"):
        assert_same_logits(folder)
    export(str(folder), tmp_path / "out", len)
    assert load_reference(tmp_path / "out")(IDS).logits.equal(load_reference(folders["llama"])(IDS).logits)
    with_tensors(folder, lambda tensors: {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert pretrained_architecture(str(folder)).tied


def test_a_tensor_that_the_config_has_no_place_for_is_named(folders, tmp_path):
    extra = {"model.layers.0.self_attn.q_proj.bias": torch.ones(48), "model.rotary_emb.inv_freq": torch.ones(4)}
    with pytest.warns(UserWarning, match=r"1 of its tensors: model.layers.0.self_attn.q_proj.bias\.$"):
        assert_same_logits(with_tensors(edited(folders["llama"], tmp_path / "model"), lambda _: extra))


def test_weights_in_the_file_that_the_config_names_are_the_ones_read(folders, tmp_path):
    folder = edited(folders["llama"], tmp_path / "model", transformers_weights="tuned.safetensors")
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    assert_same_logits(with_tensors(folder, lambda tensors: {"lm_head.weight": -tensors["lm_head.weight"]}))


@pytest.mark.parametrize("has_base", [True, False])
def test_a_peft_adapter_is_not_passed_over(folders, tmp_path, has_base):
    folder = edited(folders["llama"], tmp_path / "model") if has_base else tmp_path
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UserError, match="holds a peft adapter .* separate folders" if has_base else "has no weights"):
        mpipe.load(folder)


@pytest.mark.parametrize(("length", "warnings"), [(256, 0), (257, 1)])
def test_samples_beyond_the_context_length_get_a_warning(folders, tmp_path, length, warnings):
    data, said = oracle.make_data(tmp_path / "data", length=300), []
    job_for(data, f"finetune_from_model={folders['llama']}", f"tokens_per_sample={length}", say=said.append)
    assert sum("beyond the context length" in text for text in said) == warnings


def test_offline_a_file_that_is_known_not_to_exist_is_absent(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached, revision = tmp_path / "models--someone--model", "0" * 40
    snapshot = layouts.make_base(cached / "snapshots" / revision, "smollm2")
    for name, text in {"refs/main": revision, f".no_exist/{revision}/generation_config.json": ""}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    (snapshot / "generation_config.json").unlink()
    assert Repository("someone/model").file("generation_config.json") is None
    export("someone/model", tmp_path / "out", len)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 2
    (snapshot / "tokenizer_config.json").unlink()  # That one is not known to be absent.
    with pytest.warns(UserWarning, match=r"tokenizer_config\.json of someone/model is out of reach"):
        assert pretrained_tokenizer("someone/model").end_id == 2


def test_a_generation_config_that_transformers_would_not_save_again_is_exported(folders, tmp_path):
    folder = edited(folders["llama"], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(options := {"temperature": 0.6, "eos_token_id": [1, 2]}))
    export(str(folder), tmp_path / "out", len)
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text()).items() >= options.items()


def test_a_run_folder_that_was_renamed_is_not_taken_for_a_model_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "runs" / "new")
    for name in ("runs/old", tmp_path / "runs" / "old"):
        with pytest.raises(UserError, match=r"old does not exist\. If it was moved or renamed.* holds new"):
            mpipe.load(name)
    assert "add save_dir=runs/new to resume" in load_recipe("runs/new/recipe.yaml", {}).notes(1)[0]
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="is a run folder, but has no checkpoint"):
        mpipe.load(run)


def test_control_characters_from_files_reach_the_terminal_spelt_out(folders, tmp_path, capsys):
    folder = edited(folders["llama"], tmp_path / "model", model_type="\x1b[2J\x9b")
    assert main(["export", f"checkpoint={folder}", f"out={tmp_path / 'out'}"]) == 2
    (tmp_path / "data").mkdir()
    for name in ("a.txt", "\x1b]0;title\x07.png"):
        (tmp_path / "data" / name).write_text("the otter sleeps\n" * 9)
    assert main(["prepare", f"data={tmp_path / 'data'}", f"out={tmp_path / 'ids'}"]) == 0
    out, err = capsys.readouterr()
    assert r"\x1b[2J\x9b" in err and r"\x1b]0;title\x07.png" in out and (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"eos_token": "a",}', r"tokenizer_config\.json is not valid JSON"),
        ("generation_config.json", '{"eos_token_id": "2"}', "eos_token_id must be an id or a list of ids"),
    ],
)
def test_a_file_that_was_edited_badly_is_named(tmp_path, name, content, message):
    (layouts.make_base(tmp_path / "base", "smollm2") / name).write_text(content)
    with pytest.raises(UserError, match=message):
        export(str(tmp_path / "base"), tmp_path / "out", len)


def test_a_hub_that_does_not_answer_is_asked_for_one_file_only(tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub import constants, errors

    def unanswered(name, filename, revision):
        asked.append(filename)
        raise errors.LocalEntryNotFoundError(filename) from ConnectionError()

    asked, cached = [], tmp_path / "models--someone--cached"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unanswered)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    layouts.make_base(cached / "snapshots" / ("0" * 40), "smollm2")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    export("someone/cached", tmp_path / "out", len)
    assert len(asked) == 1 and layouts.auto_tokenizer(tmp_path / "out").chat_template["default"] == layouts.TEMPLATE
