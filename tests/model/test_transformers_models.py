"""What one process can tell of the models that run on the blocks of `transformers`: plans, refusals and memory."""

import gc
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import mpipe
from mpipe.cli import main
from mpipe.commands.export import export
from mpipe.config.recipe import load_recipe
from mpipe.config.settings import Optimizer
from mpipe.errors import UserError
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.specs import DeviceSpec
from mpipe.interop.hf.blocks.reader import model_from_config
from mpipe.jobs.pretrained import pretrained_architecture, pretrained_weights
from mpipe.jobs.shape import resolve_architecture
from mpipe.measure.bench import UnitBench
from mpipe.model import ParallelGroup
from mpipe.model.transformers import attention
from mpipe.model.transformers.skeleton import build_skeleton, config_document
from mpipe.model.transformers.wiring import find_blocks
from mpipe.optim.rule import rule_for
from mpipe.optim.slot import Slot, Step
from mpipe.planner.cost.workload import Workload
from mpipe.planner.plan import Residency
from mpipe.runtime.state.parameters import Parameters
from tests.support import any_model
from tests.support.one_process import adapters_error, last_logits, with_all_adapters
from tests.support.tiny_models import save_tiny_model, tiny_model

IDS = torch.arange(4, 20)[None]


def described(model_type, **options):
    return model_from_config(config_document(tiny_model(model_type, layers=2, **options).config), model_type)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return folder, save_tiny_model(folder, "mixtral", layers=2)


def edited(saved, folder, weights=dict, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((saved[0] / "config.json").read_text()) | changes))
    save_file(weights(load_file(saved[0] / "model.safetensors")), folder / "model.safetensors")
    return folder


@torch.no_grad()
def test_experts_that_are_stored_apart_load_as_in_transformers(saved):
    assert any(".experts.7.w1." in key for key in load_file(saved[0] / "model.safetensors"))
    torch.testing.assert_close(mpipe.load(saved[0])(IDS), saved[1](IDS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "mxfp4"}}, "its weights are quantized"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"layerdrop": 0.1}, "Set layerdrop to 0"),
        ({"num_hidden_layers": 10**9}, "more than .* blocks"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"model_type": "vit"}, "has no causal language model of that type"),
        ({"intermediate_size": 24}, r"lacks model.layers.0.mlp.experts.gate_up_proj of shape \[8, 48,"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(saved, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        mpipe.load(edited(saved, tmp_path, **changes))


def test_no_tensor_is_missed_or_dropped_in_silence(saved, tmp_path):
    folder, said = edited(saved, tmp_path, lambda stored: stored | {"model.extra": torch.ones(1)}), []
    pretrained_weights(str(folder), pretrained_architecture(str(folder)), said.append)
    assert "has no place for 1 of its tensors: model.extra" in said[0]
    lost = "layers.1.block_sparse_moe.experts.3."
    edited(saved, tmp_path, lambda stored: {key: each for key, each in stored.items() if lost not in key})
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.experts"):
        mpipe.load(folder)


@torch.no_grad()
def test_code_that_comes_with_a_model_never_runs(saved, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    for changes in ({"model_type": "own"}, {"architectures": ["Model"]}):
        with pytest.raises(UserError, match="comes with its own code"):
            mpipe.load(edited(saved, tmp_path, **code, **changes))
    with pytest.warns(UserWarning, match="code of its own, which is not run"):
        torch.testing.assert_close(mpipe.load(edited(saved, tmp_path, **code))(IDS), saved[1](IDS).logits)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("bert", {"is_decoder": False}, "its tokens see later ones"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "between two blocks|more than the hidden states"),
        ("cpmant", {}, "hidden states of one shape"),
    ],
)
def test_a_model_that_is_no_causal_chain_is_refused_with_the_reason(model_type, options, message):
    with pytest.raises(UserError, match=f"model_type {model_type}.*({message})"):
        described(model_type, **options)


def test_a_copy_that_shrinking_has_left_a_part_out_of_is_not_what_is_checked():
    config = AutoConfig.for_model("electra", is_decoder=True, num_hidden_layers=1)
    model = model_from_config(config_document(config), "electra")
    assert "embed.electra.embeddings_project.weight" in model.tensors


@pytest.mark.parametrize("key", ["embed", "block", "head"])
def test_a_measured_unit_frees_its_tensors_without_a_collection(key):
    device, workload = CpuDevice(DeviceSpec("cpu", "cpu", cap=2**30)), Workload(described("gpt_oss"), 16, 2)
    gc.disable()
    try:
        with device.enforcing():
            assert min(UnitBench(device, workload, "fp32", key, 1).run(2).sizes[1:]) > 0
            assert device.allocated_bytes() == 0
    finally:
        gc.enable()


def test_a_streamed_block_keeps_the_types_of_its_buffers():
    model, device = described("deepseek_v3", first_k_dense_replace=0), CpuDevice(DeviceSpec("cpu", "cpu"))
    unit = model.build_unit("block.0", model.whole, Kernels(), ParallelGroup())
    formats, streamed = Workload(model, 16, 1).formats("bf16"), Residency(frozenset(), frozenset([unit.name]))
    found = {name: each.dtype for name, each in Parameters([unit], device, formats, streamed).by_name.items()}
    assert found.pop("block.0.mlp.gate.e_score_correction_bias") == torch.float32
    assert set(found.values()) == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "left_out"),
    [("jamba", "mamba.dt_proj"), ("bamba", "mamba.out_proj"), ("llama4_text", "router"), ("phimoe", "router")],
)
def test_no_adapter_goes_where_it_would_be_passed_over_or_misapplied(tmp_path, model_type, left_out):
    whole = save_tiny_model(tmp_path, model_type, layers=2)
    assert any(name.endswith(left_out) for name, _ in whole.named_modules())
    assert not any(each.path.endswith(left_out) for each in with_all_adapters(tmp_path)[0].adapted)
    assert adapters_error(tmp_path) < 1e-5


def test_a_linear_layer_with_a_plain_forward_of_its_own_takes_adapters(tmp_path):
    save_tiny_model(tmp_path, "falcon", layers=2)
    assert "self_attention.query_key_value" in with_all_adapters(tmp_path)[0].lora.targets
    assert adapters_error(tmp_path) < 1e-5


def test_what_transformers_keeps_in_fp32_is_not_rounded(tmp_path):
    save_tiny_model(base := tmp_path / "base", "ernie4_5_moe", layers=2)
    theirs = any_model.load(base, dtype="bfloat16").state_dict()
    model, weights = with_all_adapters(base)
    formats = Workload(model, 16, 1).formats("bf16")
    frozen = [spec for spec in model.tensors.values() if not spec.trained]
    found = {model.blueprint.path_of(spec): formats.storage(spec).weight.format.dtype for spec in frozen}
    assert found == {name: theirs[name].dtype for name in found} and torch.float32 in found.values()
    torch.testing.assert_close(last_logits(model, weights, "bf16"), last_logits(model, weights), rtol=0, atol=0.1)
    export(str(base), tmp_path / "out", len, dtype=torch.bfloat16)
    torch.testing.assert_close(any_model.load(tmp_path / "out").state_dict(), theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "rope", "longest"),
    [
        ("phi3", {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}, 32),
        ("llama", {"rope_type": "dynamic", "factor": 2.0}, 128),
    ],
)
def test_lengths_at_which_rotary_frequencies_depend_on_the_batch_are_refused(
    tmp_path, capsys, model_type, rope, longest
):
    lengths = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
    tiny_model(model_type, layers=2, rope_parameters=rope, **lengths).config.save_pretrained(tmp_path)
    words = [f"finetune_from_model={tmp_path}", "devices=rtx-3090", "batch_size=1", f"tokens_per_sample={longest + 1}"]
    assert main(["plan", *words]) == 2
    assert f"the {longest} positions beyond which a sample's rotary frequencies" in capsys.readouterr().err


def test_a_stored_causal_mask_is_not_drawn_at_random_for_the_trial():
    assert any(name.endswith("diagonal_decay") for name in described("minimax").tensors)


def test_the_blocks_are_never_those_of_a_tower_inside_the_decoder():
    skeleton = build_skeleton({"model_type": "phi4_multimodal", "num_hidden_layers": 1}, "eager", "eager")
    assert find_blocks(skeleton) == "model.layers"


@torch.no_grad()
def test_a_tower_that_text_passes_through_is_loaded_without_its_weights(tmp_path):
    whole, loaded = save_tiny_model(tmp_path, "phi4_multimodal", layers=2), mpipe.load(tmp_path)
    torch.testing.assert_close(loaded(IDS), whole(IDS).logits)
    assert not any("embed_tokens_extend" in name for name in loaded.state_dict())


def test_a_rate_that_the_config_does_not_take_is_refused_but_zero_is_taken(tmp_path):
    save_tiny_model(tmp_path, "mpt", layers=2)
    pretrained = pretrained_architecture(str(tmp_path))

    def resolved(rate):
        return resolve_architecture(
            load_recipe(None, {("model", "attention_dropout"): rate, ("task", "tokens_per_sample"): 8}),
            pretrained,
            None,
        )

    assert resolved(0).blueprint.skeleton.config.attn_config.attn_pdrop == 0
    with pytest.raises(UserError, match=r"cannot run with these settings.*attn_pdrop"):
        resolved(0.1)


def test_a_scan_in_groups_shrinks_with_its_heads():
    sizes = {"hidden_size": 4480, "num_attention_heads": 40, "mamba_num_heads": 128, "mamba_head_dim": 80}
    config = AutoConfig.for_model("nemotron_h", hybrid_override_pattern="M-M*", n_groups=8, **sizes)
    assert model_from_config(config_document(config), "nemotron_h").layers == 4


@pytest.mark.parametrize("window", [None, 3, 7])
def test_attention_with_sinks_is_the_same_a_chunk_at_a_time_and_keeps_no_scores(monkeypatch, window):
    module = tiny_model("gpt_oss", layers=2).model.layers[0].self_attn
    shapes = [(2, 13, len(module.sinks) // share, 8) for share in (1, *[module.num_key_value_groups] * 2)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    options, saved = {"scaling": 0.3, "sliding_window": window}, []
    expected = attention._attend_by_mask(module, *inputs, options)
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 5)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        found = attention._eager(module, *inputs, options)
    storages = {each.untyped_storage().data_ptr() for each in saved if each.numel()}
    assert storages == {each.data_ptr() for each in inputs}
    gradients = (torch.autograd.grad(each.square().sum(), [*inputs, module.sinks]) for each in (found, expected))
    torch.testing.assert_close((found, next(gradients)), (expected, next(gradients)))


@pytest.mark.slow
def test_a_model_that_transformers_loads_without_its_towers_is_said_to_be_the_text_part(tmp_path):
    from transformers import AutoModelForImageTextToText

    options = {"text_config": config_document(tiny_model("qwen3_5_text").config), "vision_config": {"depth": 1}}
    AutoModelForImageTextToText.from_config(AutoConfig.for_model("qwen3_5", **options)).save_pretrained(tmp_path / "in")
    export(str(tmp_path / "in"), tmp_path / "out", (said := []).append)
    assert "only the text part" in said[0] and "without its other towers" in said[1]
    assert any_model.load(tmp_path / "out").config.model_type == "qwen3_5_text"


def test_adamw_decays_stacked_matrices_but_not_stacked_biases():
    specs, kept = described("gpt_oss").tensors, {}
    for role in ("gate_up_proj", "gate_up_proj_bias"):
        spec = specs[f"block.0.mlp.experts.{role}"]
        weight, grad, *state = (torch.full(spec.shape, value) for value in (1.0, 0.0, 0.0, 0.0))
        slot = Slot(spec, weight, grad, weight, dict(zip(("exp_avg", "exp_avg_sq"), state)))
        rule_for(Optimizer(_name="adamw", weight_decay=0.5)).update([slot], Step(1, 1.0, 1.0, 0), 64)
        kept[role] = weight.unique().tolist()
    assert kept == {"gate_up_proj": [0.5], "gate_up_proj_bias": [1.0]}


@pytest.mark.slow
def test_the_gemma_recipe_plans_with_no_network_and_warns_of_fp16(capsys):
    words = ["recipe=gemma3_lora", "devices=titan-rtx", "batch_size=1", "tokens_per_sample=256", "host_memory=32GiB"]
    assert main(["plan", *words]) == 0
    shown = capsys.readouterr().out
    assert f"{3_880_263_168 + 29_802_496:,} parameters, of which 29,802,496 learn" in shown
    assert "known to overflow in fp16, which titan-rtx would compute in" in shown


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "status"), [("qwen3_moe", 0), ("gpt_oss", 0), ("dbrx", 2), ("jetmoe", 2)])
def test_a_plan_for_named_cards_needs_only_a_config_but_shapes_that_can_be_traced(tmp_path, capsys, model_type, status):
    tiny_model(model_type, layers=2).config.save_pretrained(tmp_path)
    words = [f"finetune_from_model={tmp_path}", "devices=rtx-3090", "batch_size=1", "tokens_per_sample=16"]
    assert main(["plan", *words]) == status
    assert ("depends on the values of its tensors" in capsys.readouterr().err) == bool(status)
