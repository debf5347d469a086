"""Models that bitsandbytes has saved in NF4, and what `quantize=` makes of any model."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import mpipe
from mpipe.checkpoint.reference import checksum
from mpipe.commands.export import export
from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.errors import UserError
from mpipe.jobs.pretrained import pretrained_architecture, pretrained_weights
from mpipe.jobs.quantizing import format_notes
from mpipe.jobs.text_job import TextJob
from mpipe.model.decoder.weights import WithNewTokens
from mpipe.model.quantization import Nf4
from tests.support import any_model, families, nf4
from tests.support.one_process import IDS, last_logits
from tests.support.tiny_models import save_tiny_model

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.slow

UP = "model.layers.1.mlp.up_proj.weight"
# With a list of its own, bitsandbytes also quantises the head.
SKIPPING = {"llm_int8_skip_modules": ["model.layers.0.mlp", "layers.1.self_attn.k_proj"]}
SAVED = {
    **{name: (name, {}) for name in ("llama", "gpt2", "gpt_neo", "gpt2_blocks", "olmo", "phi3")},
    "plain_scales": ("llama", {"bnb_4bit_use_double_quant": False}),
    "wide_storage": ("llama", {"bnb_4bit_quant_storage": torch.bfloat16}),
    "skipping": ("llama", SKIPPING),
    "skipping_blocks": ("olmo", SKIPPING),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("nf4")
    for name, config in {"llama": "llama", "gpt2": "gpt2", "gpt_neo": "gpt_neo"}.items():
        families.make_model(root / f"dense-{name}", config)
    shutil.copytree(root / "dense-gpt2", root / "dense-gpt2_blocks")
    change_config(root / "dense-gpt2_blocks", scale_attn_by_inverse_layer_idx=True)
    for name in ("olmo", "phi3"):  # OLMo's blocks have nothing but linear layers, and Phi-3 joins its projections.
        save_tiny_model(root / f"dense-{name}", name, layers=2)
    for name, (original, options) in SAVED.items():
        nf4.save(root / name, root / f"dense-{original}", **options)
    return root


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def job_of(*words):
    arguments, overrides = split_words(["batch_size=1", "tokens_per_sample=8", *words], ["recipe"])
    return TextJob.draft(load_recipe(arguments.get("recipe"), overrides), resuming=False)


def packed_buffers(source, nf4_format=None):
    architecture, weights = families.opened(source)
    frozen = replace(architecture.for_inference, nf4=nf4_format or architecture.nf4)
    return {name: weights.read(spec, range(spec.shape[0])) for name, spec in frozen.tensors.items() if spec.packing}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_computes_what_bitsandbytes_does_and_exports_its_very_values(folder, tmp_path, name):
    reference, said = nf4.load(folder / name), []
    architecture = pretrained_architecture(str(folder / name))
    weights = pretrained_weights(str(folder / name), architecture, said.append)
    with torch.no_grad():
        expected = reference(IDS).logits[0, -1]
        torch.testing.assert_close(mpipe.load(folder / name)(IDS)[0, -1], expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(last_logits(architecture.for_inference, weights), expected, rtol=1e-4, atol=1e-4)
    assert said == []
    assert len(architecture.packable) - len(architecture.packings) == {"skipping": 3, "skipping_blocks": 4}.get(name, 0)
    assert architecture.for_inference.count_parameters() == reference.num_parameters()

    export(str(folder / name), tmp_path / "out", said.append)
    assert "quantiz" not in (tmp_path / "out" / "config.json").read_text()
    exported = dict(any_model.load(tmp_path / "out").named_parameters())
    assert all(exported[key].equal(values) for key, values in nf4.dequantized(reference).items())


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neo", "gpt2_blocks", "phi3"])
def test_quantising_at_loading_gives_the_bytes_of_the_saved_model(folder, name):
    ours, theirs = packed_buffers(folder / f"dense-{name}", Nf4()), packed_buffers(folder / name)
    assert ours.keys() == theirs.keys() != set()
    assert [key for key in ours if not ours[key].equal(theirs[key])] == []


@pytest.mark.parametrize("name", ["plain_scales", "skipping", "skipping_blocks"])
def test_the_config_alone_says_what_is_packed(folder, tmp_path, name):
    shutil.copy(folder / name / "config.json", tmp_path)
    assert pretrained_architecture(str(tmp_path)) == pretrained_architecture(str(folder / name))


def test_the_files_decide_where_the_config_disagrees(folder, tmp_path):
    shutil.copy(folder / "llama" / "config.json", tmp_path)
    planned = pretrained_architecture(str(tmp_path))
    shutil.copy(folder / "skipping" / "model.safetensors", tmp_path)
    with pytest.raises(UserError, match="run the command again"):
        pretrained_weights(str(tmp_path), planned)
    assert pretrained_architecture(str(tmp_path)) == pretrained_architecture(str(folder / "skipping"))


def with_state(**changes):
    def change(state):
        return torch.tensor(list(json.dumps(json.loads(bytes(state.tolist())) | changes).encode()), dtype=torch.uint8)

    return change


STATE = ".quant_state.bitsandbytes__nf4"
DAMAGE = [
    *((part, None, f"damaged or incomplete.*{UP}{part}") for part in ("", ".absmax", ".nested_absmax", STATE)),
    *((part, lambda x: x[:-1], f"damaged or incomplete.*{UP}{part}") for part in ("", ".absmax", ".nested_quant_map")),
    (".absmax", lambda x: x.float(), "absmax of .* bytes"),
    (".quant_map", lambda x: x.flip(0), "levels of NF4"),
    (".nested_absmax", lambda x: x * torch.nan, "NaN or infinite values in mlp.1.in_weight"),
    (STATE, lambda x: x[:-3], "cannot read .*quant_state"),
    (STATE, with_state(blocksize=128), "blocksize"),
    (STATE, with_state(quant_type="fp4"), "quant_type"),
    (STATE, with_state(nested_offset=None), "nested_offset"),
    (STATE, with_state(shape=[48, families.FFN]), "lacks layers.1.mlp.up_proj.weight of shape"),
]


@pytest.mark.parametrize(("part", "change", "message"), DAMAGE)
def test_damaged_files_are_refused_by_name(folder, tmp_path, part, change, message):
    shutil.copy(folder / "llama" / "config.json", tmp_path)
    tensors = load_file(folder / "llama" / "model.safetensors")
    whole = tensors.pop(UP + part)
    save_file(tensors | ({UP + part: change(whole).contiguous()} if change else {}), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        packed_buffers(tmp_path)


@pytest.mark.parametrize("name", ["llama", "phi3"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "bitsandbytes' fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "nf4"}, "8-bit"),
        ({"quant_method": "gptq", "bits": 4}, "quantized in gptq"),
        (None, "no quantization_config"),
    ],
)
def test_other_formats_are_refused_by_name(folder, tmp_path, name, options, message):
    change_config(shutil.copytree(folder / name, tmp_path / name), quantization_config=options)
    with pytest.raises(UserError, match=message):
        families.opened(tmp_path / name)


def test_training_with_nothing_frozen_is_refused_unless_it_dequantises(folder):
    stored = f"finetune_from_model={folder / 'llama'}"
    for words in (["quantize=nf4"], [stored, "quantize=nf4", f"train_layers={families.LAYERS}"]):
        with pytest.raises(UserError, match=r"quantize=nf4 is for frozen matrices.*lora_rank"):
            assert job_of(*words).architecture
    with pytest.raises(UserError, match=r"stored in NF4.*lora_rank.*quantize=none"):
        assert job_of(stored).architecture
    assert all(spec.trained for spec in job_of(stored, "quantize=none").architecture.tensors.values())


def test_stacked_experts_that_stay_unquantised_are_pointed_out(folder, tmp_path):
    save_tiny_model(tmp_path, "mixtral", layers=1)
    jobs = (
        job_of(f"finetune_from_model={each}", "quantize=nf4", "lora_rank=2") for each in (tmp_path, folder / "phi3")
    )
    assert [len(format_notes(job.architecture)) for job in jobs] == [1, 0]


def test_with_the_layers_that_are_named_as_unquantised_skipped_bitsandbytes_has_the_same_model(tmp_path):
    save_tiny_model(tmp_path / "dense", "mamba2", layers=1)
    ours = job_of(f"finetune_from_model={tmp_path / 'dense'}", "quantize=nf4", "lora_rank=2").architecture
    assert format_notes(ours) == ["Note: these layers of the blocks are not held in NF4: mixer.out_proj."]
    nf4.save(tmp_path / "saved", tmp_path / "dense", llm_int8_skip_modules=[*ours.unpackable_layers, "lm_head"])
    keys = load_file(tmp_path / "saved" / "model.safetensors")
    assert [key.split(".")[-3] for key in keys if key.endswith(".absmax")] == ["in_proj"] * len(ours.packings)


@pytest.mark.parametrize(("name", "count"), [("llama3_70b_qlora", 70_553_706_496), ("qwen3_32b_qlora", 32_762_123_264)])
def test_the_recipes_have_the_published_sizes(name, count):
    model = job_of(f"recipe={name}").architecture
    assert model.count_parameters() - model.count_parameters(trained_only=True) == count
    assert model.packings == model.packable


def test_a_large_table_is_read_in_spans_that_change_no_value_or_checksum(folder, monkeypatch):
    architecture, stored = families.opened(folder / "skipping")
    head = architecture.tensors["head.weight"]
    grown, weights = replace(head, shape=(head.shape[0] + 30, head.shape[1])), WithNewTokens(stored, head.shape[0])
    whole, before = weights.read(grown, rows := range(grown.shape[0])), checksum(weights, grown)
    monkeypatch.setattr("mpipe.model.spec._TABLE_ELEMENTS_READ", 20 * head.row_size)
    assert [len(span) for span in grown.spans_to_read(rows)] == [20] * 6 + [11]
    assert torch.cat([weights.read(grown, span) for span in grown.spans_to_read(rows)]).equal(whole)
    assert checksum(weights, grown) == before
    assert architecture.largest_read < head.elements
