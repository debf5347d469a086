"""Every Hugging Face model type against `transformers`, in one process."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import mpipe
from mpipe.errors import UserError
from mpipe.hardware.kernels import Kernels
from mpipe.jobs.pretrained import pretrained_weights
from mpipe.model import KeyValueCache, MicroBatch, Share
from mpipe.model.decoder.lora import Merged, WithFreshAdapters
from mpipe.model.decoder.options import Lora
from tests.support import families
from tests.support.families import CONFIGS, FFN, VOCAB, opened, random_ids
from tests.support.oracle import worst_error
from tests.support.threads import on_threads

TOLERANCE = 1e-4
IDS = random_ids(2, 18)
ALL_TARGETS = ("q", "k", "v", "out", "gate", "up", "down")
UNEQUAL = [Share(range(2), range(9), range(70)), Share(range(2, 3), range(9, FFN), range(70, VOCAB))]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("familles à tester")
    return {name: families.make_model(root / name, name) for name in CONFIGS}


def reference_gradients(model):
    loss = families.summed_loss(model, IDS)
    loss.backward()
    return loss.item(), families.in_mpipe_layout({name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize("name", CONFIGS)
def test_loss_and_gradients_match_transformers(folders, name):
    loss, gradients = families.loss_and_gradients(families.load(folders[name]), IDS)
    expected_loss, expected = reference_gradients(families.load_reference(folders[name]))
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert worst_error(gradients, expected) < TOLERANCE


@pytest.mark.parametrize("widen", [False, True])
@pytest.mark.parametrize("name", ["gpt_neo", "qwen2_yarn"])
def test_bf16_is_as_near_to_fp32_as_in_transformers(folders, name, widen):
    units = families.load(folders[name], dtype=torch.bfloat16, kernels=Kernels(widen, widen_norm=True))
    loss, gradients = families.loss_and_gradients(units, IDS)
    exact_loss, exact = reference_gradients(families.load_reference(folders[name]))
    _, theirs = reference_gradients(families.load_reference(folders[name]).bfloat16())
    assert loss == pytest.approx(exact_loss, rel=5e-3)
    assert worst_error(gradients, exact) < 1.5 * worst_error(theirs, exact)


class TrainedAdapters:
    """Neither factor is zero."""

    def __init__(self, base, architecture):
        generator, specs = torch.Generator().manual_seed(2), architecture.tensors.values()
        self.base = base
        self.adapters = {s.name: 0.2 * torch.randn(s.shape, generator=generator) for s in specs if "lora" in s.role}

    def read(self, spec, rows):
        return self.adapters[spec.name][rows.start : rows.stop] if "lora" in spec.role else self.base.read(spec, rows)


def with_adapters(folder, **options):
    plain, base = opened(folder)
    architecture = replace(plain, **{"lora": Lora(3, 5.0, ALL_TARGETS)} | options)
    return architecture, TrainedAdapters(base, architecture)


def merged_reference(folder, adapters):
    """`transformers`' own model, whose weights plain autograd derives from the adapters."""
    model = families.load_reference(folder).requires_grad_(False)
    weights, is_gpt2 = dict(model.named_parameters()), model.config.model_type == "gpt2"
    modules = {"out": ("o_proj", "out_proj", "attn.c_proj"), "up": ("up_proj", "c_fc")}
    modules["down"] = ("down_proj", "mlp.c_proj")
    for name in (name for name in adapters if name.endswith("_rows")):
        layer, matrix = name.split(".")[1], name.split("_")[1]
        change = 5 / 3 * adapters[name] @ adapters[name.replace("_rows", "_columns")]
        endings = tuple(f"{module}.weight" for module in modules.get(matrix, (f"{matrix}_proj", "c_attn")))
        (key,) = (key for key in weights if f".{layer}." in key and key.endswith(endings))
        if "c_attn" in key:
            change = torch.cat([change * (other == matrix) for other in "qkv"])
        weights[key] = weights[key] + (change.T if (matrix in ("out", "down")) != is_gpt2 else change)
    return lambda ids: torch.func.functional_call(model, weights, ids)


@pytest.mark.parametrize("name", CONFIGS)
def test_adapters_match_autograd_on_merged_weights(folders, name):
    architecture, source = with_adapters(folders[name])
    loss, gradients = families.loss_and_gradients(families.build(architecture, source), IDS)
    adapters = {name: values.clone().requires_grad_() for name, values in source.adapters.items()}
    expected = families.summed_loss(merged_reference(folders[name], adapters), IDS)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    assert worst_error(gradients, {name: values.grad for name, values in adapters.items()}) < TOLERANCE
    merged = families.build(architecture.plain, Merged(source, architecture.lora, architecture.tensors))
    assert families.loss_and_gradients(merged, IDS)[0] == pytest.approx(loss, rel=1e-6)


@pytest.mark.parametrize("name", ["gpt_neo", "qwen2_yarn"])
def test_only_the_last_blocks_or_their_adapters_learn(folders, name):
    plain, base = opened(folders[name])
    loss, whole = reference_gradients(families.load_reference(folders[name]))
    _, gradients = families.loss_and_gradients(families.build(replace(plain, train_layers=1), base), IDS)
    assert worst_error(gradients, {name: value for name, value in whole.items() if ".1." in name}) < TOLERANCE
    adapted = replace(plain, train_layers=1, lora=Lora(2, 4.0, ("k", "down")))
    fresh_loss, gradients = families.loss_and_gradients(families.build(adapted, WithFreshAdapters(base, 1)), IDS)
    assert fresh_loss == pytest.approx(loss, rel=1e-6)
    assert {name for name, values in gradients.items() if values.any()} == {
        "attn.1.lora_k_rows",
        "mlp.1.lora_down_columns",
    }


@torch.no_grad()
def greedy(units, gather=lambda logits: [logits], steps=12):
    """The prompt goes in as chunks on both sides of the window's size."""
    cache, ids, scores = KeyValueCache(IDS.shape[1] + steps), IDS, []

    def step(x):
        tokens = x.shape[1]
        for unit in units:
            x = unit.run(x, MicroBatch(None, 0, 0, decodes=True, cache=cache), None, training=False)
        cache.advance(tokens)
        return torch.cat(gather(x), 1)

    *_, logits = map(step, IDS.split([3, 1, 8, 6], 1))
    for _ in range(steps):
        scores.append(logits)
        ids = torch.cat([ids, logits.argmax(1, keepdim=True)], 1)
        logits = step(ids[:, -1:])
    return ids, torch.stack(scores, 1), cache


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_tokens_match_transformers(folders, name):
    model = families.load_reference(folders[name])
    expected = model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=12, do_sample=False)
    architecture, weights = opened(folders[name])
    units = families.build(replace(architecture, dropout=0.5, attention_dropout=0.5), weights).train()
    ids, scores, _ = greedy(units)
    assert ids.equal(expected)
    torch.testing.assert_close(scores, model(ids).logits[:, 17:-1], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", ["gpt_neo", "llama3_tied_wide_heads", "qwen2_yarn", "qwen3_biased_windowed"])
def test_decoding_with_adapters_on_unequal_shares(folders, name):
    architecture, source = with_adapters(folders[name])

    def on_share(share, group):
        return greedy(families.build(architecture, source, share, group), group.gather)

    for share, (ids, scores, cache) in zip(UNEQUAL, on_threads(UNEQUAL, on_share)):
        expected = merged_reference(folders[name], source.adapters)(ids).logits[:, 17:-1]
        torch.testing.assert_close(scores, expected, atol=TOLERANCE, rtol=0)
        assert cache._stored["attn.1"].nbytes == ids.numel() * 2 * len(share.kv_heads) * architecture.head_dim * 4


def test_decoding_in_16_bits_keeps_a_16_bit_cache(folders):
    units = families.load(folders["qwen2_yarn"], dtype=torch.float16, kernels=Kernels(widen=True))
    ids, scores, cache = greedy(units, steps=2)
    expected = families.load_reference(folders["qwen2_yarn"])(ids).logits[:, 17:-1]
    torch.testing.assert_close(scores, expected, atol=0.05, rtol=0)
    assert {stored.dtype for stored in cache._stored.values()} == {torch.float16}
    with pytest.raises(ValueError, match="do not fit"):
        units[1].decode(torch.zeros(2, 1, 48, dtype=torch.float16), cache)


@pytest.mark.parametrize("name", ["gpt2", "qwen2_yarn"])
def test_any_rows_can_be_read_and_merged(folders, name):
    architecture, source = with_adapters(folders[name])
    merged = Merged(source, architecture.lora, architecture.tensors)
    for spec in architecture.plain.tensors.values():
        assert merged.read(spec, range(7, 22)).allclose(merged.read(spec, range(spec.shape[0]))[7:22], atol=1e-6)


def edited(source, target, **changes):
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text()) | changes
    (target / "config.json").write_text(json.dumps(config))
    return target


def as_bin(folder, zipped, shards):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    names = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{n}.bin" for n in range(shards)]
    weight_map = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        own = {key: tensors[key] for key in tensors if weight_map[key] == name}
        # Three bytes leave the tensors after them unaligned in the old format.
        own |= {"flags": torch.ones(3, dtype=torch.bool), "empty": torch.ones(0)}
        torch.save(own, folder / name, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def tied_under_the_heads_name(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")


def in_the_older_rope_spelling(folder):
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    scaling["type"], config["rope_theta"] = scaling.pop("rope_type"), scaling.pop("rope_theta")
    (folder / "config.json").write_text("\ufeff" + json.dumps(config | {"rope_scaling": scaling}))


STORED = {
    "bin": lambda folder: as_bin(folder, True, 1),
    "sharded_bin": lambda folder: as_bin(folder, True, 3),
    "bin_before_torch_1_6": lambda folder: as_bin(folder, False, 2),
    "tied_under_the_heads_name": tied_under_the_heads_name,
    "older_rope_spelling": in_the_older_rope_spelling,
}


@pytest.mark.filterwarnings("ignore:.*has no place for 2 of its tensors")
@pytest.mark.parametrize("form", STORED)
def test_a_model_loads_however_it_was_stored(folders, tmp_path, form):
    original = folders["llama3_tied_wide_heads"]
    STORED[form](folder := edited(original, tmp_path / "model"))
    architecture, weights = opened(folder)
    sent = pickle.dumps(weights)  # As to the other ranks of a machine.
    assert len(sent) < 10_000
    units = families.build(architecture, pickle.loads(sent))
    assert families.logits(units, IDS).equal(families.logits(families.load(original), IDS))


@pytest.mark.filterwarnings("ignore:.*has no place for 2 of its tensors")
def test_a_sharded_model_loads_by_name_from_the_cache_when_offline(folders, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cached, revision = tmp_path / "models--someone--model", "0" * 40
    as_bin(edited(folders["llama"], cached / "snapshots" / revision), zipped=True, shards=2)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(revision)
    logits = families.logits(families.load("someone/model"), IDS)
    assert logits.equal(families.logits(families.load(folders["llama"]), IDS))


REFUSED = [
    ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type.*longrope"),
    ("llama", {"rope_parameters": {"rope_type": "linear"}}, "linear.*factor"),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "llama3.*low_freq_factor"),
    ("llama", {"quantization_config": {"bits": 4}}, "quantization_config: the weights are quantized"),
    ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map: .* its own code"),
    ("llama", {"num_key_value_heads": 4}, "num_key_value_heads: 6 is not a multiple of 4"),
    ("llama", {"head_dim": 7}, "head_dim.*7"),
    ("llama", {"num_key_value_heads": 2}, r"lacks layers.0.self_attn.k_proj.weight of shape \[16, 48\]"),
    ("llama", {"mlp_bias": True}, "lacks layers.0.mlp.gate_proj.bias"),
    ("gpt_neo", {"attention_layers": ["local"] * 3}, "attention_layers.* = 3"),
    ("gpt2", {"n_head": 5}, "n_head: 24 is not a multiple of 5"),
    ("qwen2_yarn", {"layer_types": ["linear_attention"] * 2}, "does not run.*linear_attention"),
    ("llama", {"model_type": "alpaca"}, "model_type alpaca.*has no causal language model of that type"),
]


@pytest.mark.parametrize(("name", "changes", "message"), REFUSED)
def test_what_is_not_supported_is_refused_by_name(folders, tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        opened(edited(folders[name], tmp_path / "model", **changes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"model_type": "gemma"}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}),
        ("llama", {"hidden_act": "gelu"}),
        ("gpt_neo", {"activation_function": "mish"}),
        ("gpt2", {"scale_attn_weights": False}),
    ],
)
@torch.no_grad()
def test_what_the_decoder_lacks_runs_on_the_blocks_of_transformers(folders, tmp_path, name, changes):
    folder = edited(folders[name], tmp_path / "model", **changes)
    assert opened(folder)[0].implementation == "transformers"
    torch.testing.assert_close(mpipe.load(folder)(IDS), families.load_reference(folder)(IDS).logits)


def test_weights_are_not_read_into_another_architecture_of_the_same_shapes(folders):
    architecture, _ = opened(folders["gpt_neo"])
    with pytest.raises(UserError, match="not the one that mpipe planned with"):
        pretrained_weights(str(folders["gpt_neo"]), replace(architecture, kv_heads=2))


def test_an_index_cannot_point_outside_its_folder(folders, tmp_path):
    folder = edited(folders["llama"], tmp_path / "model")
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    with pytest.raises(UserError, match="has no weights"):
        opened(folder)
    for name in ("../outside.safetensors", str(outside)):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
        with pytest.raises(UserError, match="not a file in it"):
            opened(folder)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_file_that_is_cut_short_is_named(folders, tmp_path, zipped):
    as_bin(folder := edited(folders["llama"], tmp_path / "model"), zipped, 1)
    content = (path := folder / "pytorch_model.bin").read_bytes()
    for size in (0, 300, len(content) - 100):
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=r"pytorch_model\.bin is cut short"):
            opened(folder)
