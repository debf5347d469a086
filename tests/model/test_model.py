import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.errors import UserError
from mpipe.hardware.cpu import CpuDevice
from mpipe.hardware.kernels import Kernels
from mpipe.hardware.specs import DeviceSpec
from mpipe.jobs.pretrained import pretrained_architecture
from mpipe.jobs.shape import model_settings, resolve_architecture
from mpipe.measure.bench import UnitBench
from mpipe.measure.trace import WorkCounter
from mpipe.model import KeyValueCache, ParallelGroup
from mpipe.model.decoder import positions
from mpipe.model.decoder.architecture import Architecture
from mpipe.model.decoder.lora import Merged, adapters_of
from mpipe.model.decoder.named import llama, named_architecture
from mpipe.model.decoder.options import Lora, Rotary
from mpipe.model.decoder.positions import sinusoids
from mpipe.model.decoder.weights import InitialWeights
from mpipe.model.decoder.whole import LanguageModel
from mpipe.ops import products
from mpipe.ops.interface import Ops
from mpipe.ops.loss import ChunkedLoss
from mpipe.planner.cost.workload import Workload
from mpipe.runtime.stage import StageRunner
from mpipe.runtime.state.parameters import Parameters
from tests.support import families
from tests.support.oracle import worst_error
from tests.support.units import formats, micro_batch_state

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = Architecture(2, 16, 48, 2, vocab_size=50)


def cpu():
    return CpuDevice(DeviceSpec("cpu", "cpu"))


def whole_model(architecture, source, device=None, dtype=torch.float32, kernels=None):
    share, kernels = architecture.whole, kernels or Kernels()
    units = [architecture.build_unit(name, share, kernels, ParallelGroup()) for name in architecture.units]
    parameters = Parameters(units, device or cpu(), formats(dtype))
    if source:
        parameters.fill(source)
    return units


@pytest.mark.parametrize(
    ("name", "vocabulary", "count"),
    [
        ("transformer_lm_big", 50264, 254_097_408),
        ("transformer_lm_gpt2_big", 50264, 1_636_406_400),
        ("transformer_lm_gpt3_2_7", 50264, 2_648_954_880),
        ("transformer_lm_megatron", 50264, 8_311_019_520),
        ("transformer_lm_megatron_11b", 51200, 11_032_246_272),
        ("gpt2", 50257, 124_439_808),
        ("gpt2_xl", 50257, 1_557_611_200),
        ("gpt_neo_125m", 50257, 125_198_592),
        ("gpt_neo_1_3b", 50257, 1_315_575_808),
        ("gpt_neo_2_7b", 50257, 2_651_307_520),
        ("smollm2_135m", 49152, 134_515_008),
        ("qwen2_5_7b", 152064, 7_615_616_512),
        ("qwen3_8b", 151936, 8_190_735_360),
    ],
)
def test_parameter_counts_are_the_published_ones(name, vocabulary, count):
    architecture = named_architecture(name)
    architecture = replace(architecture, max_positions=architecture.max_positions or 1024)
    assert (architecture.vocab_size, architecture.count_parameters()) == (vocabulary, count)


def test_position_tables_match_fairseq():
    for case in json.loads((FIXTURES / "fairseq-values.json").read_text())["sinusoidal"]:
        expected = torch.tensor(case["table_rows_from_0"])[2:]
        torch.testing.assert_close(
            sinusoids(torch.arange(2, 2 + len(expected)), case["dim"]), expected, atol=2e-6, rtol=0
        )


def test_the_chunked_loss_matches_cross_entropy():
    torch.manual_seed(0)
    x, weight = torch.randn(23, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    targets = torch.randint(11, (23,)).index_fill_(0, torch.tensor([0, 4, 5, 6, 7, 22]), -100)
    expected = F.cross_entropy(x @ weight.T, targets, reduction="sum")
    expected_gradients = torch.autograd.grad(32 * expected, (x, weight))
    loss = ChunkedLoss(weight, range(11), Kernels(loss_chunk=4), ParallelGroup())(x, targets, 32)
    loss.backward()
    torch.testing.assert_close((loss, x.grad, weight.grad), (expected, *expected_gradients), rtol=1e-5, atol=1e-4)


def test_the_head_never_holds_all_logits():
    device = CpuDevice(DeviceSpec("cpu", "cpu", cap=2**30))
    x, weight, targets = torch.randn(2048, 8, requires_grad=True), torch.randn(1000, 8), torch.randint(1000, (2048,))
    with device.enforcing():
        ChunkedLoss(weight, range(1000), Kernels(loss_chunk=128), ParallelGroup())(x, targets, 1.0).backward()
    assert device.take_peak_bytes() < 0.1 * (2048 * 1000 * 4)


def gradients(architecture, recompute=frozenset(), **options):
    units = whole_model(architecture, InitialWeights(architecture, 1), **options)
    runner = StageRunner(units, recompute, cpu())
    state = micro_batch_state(np.arange(30) * 7 % 50, 12, 3, seed=5)
    runner.forward([state], training=True)
    state.take()
    runner.backward([state])
    return {f"{unit.name}.{name}": parameter.grad for unit in units for name, parameter in unit.named_parameters()}


def test_recomputing_draws_the_same_dropout_masks():
    plain, recomputed = gradients(SMALL), gradients(SMALL, frozenset(list(SMALL.units)[1:-1]))
    assert all(plain[name].equal(recomputed[name]) for name in plain)
    assert worst_error(gradients(replace(SMALL, dropout=0, attention_dropout=0)), plain) > 0.1


@pytest.mark.parametrize("widen", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_products_in_blocks_follow_fp32(widen, dtype):
    architecture = replace(SMALL, dropout=0, attention_dropout=0)
    narrow = gradients(
        architecture, dtype=dtype, kernels=Kernels(widen, widen_norm=True, loss_chunk=7, block_elements=100)
    )
    assert worst_error(narrow, gradients(architecture)) < 4 * torch.finfo(dtype).eps


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_onednn_gives_the_same_gradients(monkeypatch):
    monkeypatch.setattr(products, "_WORTH_ONEDNN", 0)
    assert worst_error(gradients(SMALL, kernels=Kernels(onednn=True)), gradients(SMALL)) < 1e-5


def test_bf16_gradients_are_summed_over_tokens_in_fp32():
    x = torch.randn(4096, 8).bfloat16().requires_grad_()
    weight, bias, table = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in (8, 8, (3, 8)))
    ops = Ops(Kernels(widen_norm=True))
    ops.norm(x, weight, bias, 1e-5)[0].backward(torch.ones_like(x))
    ops.lookup(torch.ones(4096, dtype=torch.long), table).backward(torch.ones_like(x))
    assert bias.grad.tolist() == table.grad[1].tolist() == [4096] * 8  # Summed in bf16, it sticks at 256.


@pytest.mark.parametrize("name", ["transformer_lm_gpt", "gpt2", "gpt_neo_125m", "smollm2_135m"])
@pytest.mark.parametrize("widen", [False, True])
def test_no_tensor_is_made_on_the_wrong_device(name, widen):
    device = cpu()
    device.torch_device, device.upload = torch.device("meta"), lambda tensor: tensor.to("meta")
    named = named_architecture(name)
    architecture = replace(named, layers=2, windows=tuple(window and 4 for window in named.windows))
    units = whole_model(architecture, None, device, torch.bfloat16, Kernels(widen))
    runner = StageRunner(units, frozenset({"mlp.0"}), device)
    state = micro_batch_state(np.arange(30), 12, 3, seed=5)
    runner.forward([state], training=True)  # `meta` has no values, so a sync would raise too.
    assert state.take().is_meta
    runner.backward([state])
    cache = KeyValueCache(4)
    for tokens in (3, 1):
        x = torch.zeros(2, tokens, dtype=torch.long, device="meta")
        for unit in units:
            x = unit.decode(x, cache)
        cache.advance(tokens)
        assert (x.is_meta, x.shape, x.dtype) == (True, (2, architecture.vocab_size), torch.float32)


@pytest.mark.parametrize("name", ["gpt2", "qwen2_5_7b", "qwen3_8b"])
@pytest.mark.parametrize("kernels", [Kernels(), Kernels(widen_norm=True)], ids=["plain", "widened"])
def test_any_parameter_can_learn_alone(name, kernels):
    shape = {"layers": 1, "dim": 8, "ffn_dim": 12, "kv_heads": 2, "head_size": 4, "vocab_size": 9, "tied": False}
    architecture = replace(named_architecture(name), **shape, mlp_bias=True)
    units = families.build(architecture, InitialWeights(architecture, 1), kernels=kernels)
    expected = families.loss_and_gradients(units, ids := families.random_ids(2, 6, vocab=9))[1]
    for unit, spec in [(each, spec) for each in units for spec in each.spec.tensors]:
        units.zero_grad()
        units.requires_grad_(False)
        getattr(unit, spec.role).requires_grad_()
        torch.testing.assert_close(families.loss_and_gradients(units, ids)[1], {spec.name: expected[spec.name]})


@pytest.mark.parametrize("targets", [("q", "k", "v", "out", "gate", "up", "down"), ("k", "up"), ("q", "v", "down")])
@pytest.mark.parametrize("widen", [False, True])
def test_joined_adapters_get_the_gradients_of_the_merged_matrices(targets, widen):
    torch.manual_seed(0)
    plain = llama(1, 24, 10, 6, 2, Rotary(100.0, 64))
    plain, ids = replace(plain, vocab_size=9, qkv_bias=True), families.random_ids(2, 6, vocab=9)
    adapted = replace(plain, lora=Lora(3, 4.5, targets))
    drawn = {name: 0.3 * torch.randn(spec.shape) for name, spec in adapted.tensors.items()}
    source = SimpleNamespace(read=lambda spec, rows: drawn[spec.name][rows.start : rows.stop])
    loss, actual = families.loss_and_gradients(families.build(adapted, source, kernels=Kernels(widen)), ids)
    merged_loss, merged = families.loss_and_gradients(
        families.build(plain, Merged(source, adapted.lora, adapted.tensors)), ids
    )
    expected = {}
    for spec in plain.tensors.values():
        for matrix, rows, columns in adapters_of(adapted.lora, spec):
            grad = merged[spec.name].unflatten(0, (-1, spec.rows_each))[:, matrix.rows].flatten(0, 1)
            expected |= {rows.name: 1.5 * grad @ drawn[columns.name].T, columns.name: 1.5 * drawn[rows.name].T @ grad}
    assert loss == pytest.approx(merged_loss, rel=1e-6)
    assert worst_error(actual, expected) < 2e-5


def test_an_fp32_gradient_is_summed_within_the_product_where_the_device_can():
    grad, y, x = (torch.empty(shape, device="meta") for shape in ((64, 32), (5, 64), (5, 32)))
    y, x, kernels = y.bfloat16(), x.bfloat16(), Kernels(block_elements=100, fused=frozenset(["fp32_accumulation"]))
    with (counter := WorkCounter()).counting():
        products.accumulate(grad, y, x, kernels)
    assert [call.product_flops for call in counter.calls] == [2 * 5 * 64 * 32]


def test_the_vocabulary_is_padded_in_memory_only():
    device, architecture = cpu(), replace(SMALL, tied=True)
    device.traits = replace(device.traits, vocabulary_multiple=64)
    padded = gradients(architecture, device=device, kernels=device.traits.kernels("fp32"))
    assert worst_error(padded, gradients(architecture)) < 1e-5
    table = padded["embed.tokens"]
    assert (table.shape, table.untyped_storage().nbytes()) == ((50, 16), 64 * 16 * 4)
    assert not table.as_strided((64, 16), (16, 1))[50:].any()


def test_rotary_tables_are_made_once_for_all_layers_and_passes():
    architecture = replace(llama(3, 16, 8, 2, 2, Rotary(100.0, 64)), vocab_size=9)
    model = LanguageModel(architecture, InitialWeights(architecture, 1))
    with mock.patch.object(positions, "_frequencies", wraps=positions._frequencies) as frequencies:
        for length in (7, 7, 3):
            model(families.random_ids(1, length, vocab=9))
    assert frequencies.call_count == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "window"), [("gpt2", 3), ("smollm2_135m", None)])
def test_the_loaded_module_can_be_traced_and_exported(name, window):
    shape = {"layers": 1, "dim": 16, "ffn_dim": 8, "kv_heads": 2, "vocab_size": 9, "windows": (window,)}
    architecture = replace(named_architecture(name), **shape)
    model, ids = LanguageModel(architecture, InitialWeights(architecture, 1)).eval(), families.random_ids(2, 6, vocab=9)
    for frozen in (torch.jit.trace(model, ids, check_trace=False), torch.export.export(model, (ids,)).module()):
        torch.testing.assert_close(frozen(ids.flip(1)), model(ids.flip(1)))


def test_activation_dropout_drops_the_mlps_columns_in_training_only():
    architecture = replace(SMALL, activation_dropout=0.25)
    mlp, x = whole_model(architecture, None)[2], torch.ones(10, 100, 48)
    dropped = mlp.mix(x)
    assert dropped.unique().tolist() == pytest.approx([0, F.gelu(torch.tensor(1.0)).item() / 0.75])
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert mlp.eval().mix(x).equal(F.gelu(x))


def test_a_local_layer_holds_no_more_than_a_global_one_and_is_the_one_measured():
    def sizes(*windows):
        architecture = replace(SMALL, windows=windows, attention_dropout=0.0)
        device = CpuDevice(DeviceSpec("cpu", "cpu", cap=2**30))
        with device.enforcing():
            return (
                UnitBench(device, Workload(architecture, 512, 1), "fp32", architecture.units["attn.0"].cost_key, 2)
                .run(1)
                .sizes
            )

    (held, *peaks), (global_held, *global_peaks) = sizes(8, None), sizes(None)
    assert held == global_held < 512 * 512
    assert all(local > other for local, other in zip(peaks, global_peaks))


@pytest.mark.parametrize("train_layers", [None, 0, 1, 2])
@pytest.mark.parametrize("windows", [(None, 4), (4, None), (4, None, None, None)])
def test_units_share_a_cost_key_only_if_they_have_one_window_and_learn_alike(windows, train_layers):
    architecture = replace(SMALL, layers=4, windows=windows, train_layers=train_layers)

    def nature(spec):
        unit = architecture.build_unit(spec.name, architecture.whole, Kernels(), ParallelGroup())
        return type(unit), getattr(unit, "window", None), [each.requires_grad for each in unit.parameters()]

    units = architecture.units.values()
    assert all(nature(unit) == nature(architecture.examples[unit.cost_key]) for unit in units)
    assert len({str(nature(unit)) for unit in units}) == len(architecture.examples)


@pytest.mark.parametrize("name", ["transformer_lm_gpt3_small", "transformer_lm_megatron", "gpt2"])
def test_only_fairseqs_tables_start_with_a_zero_row_for_padding(name):
    architecture = replace(named_architecture(name), dim=8, vocab_size=600, max_positions=600)
    for spec in architecture.units["embed"].tensors:
        rows = torch.cat([InitialWeights(architecture, 1).read(spec, range(n, n + 300)) for n in (0, 300)])
        assert (~rows.any(1)).nonzero().flatten().tolist() == ([] if name == "gpt2" else [1])


def resolved(*words, pretrained=None):
    arguments, overrides = split_words(words, ["recipe"])
    return resolve_architecture(load_recipe(arguments.get("recipe"), overrides), pretrained, None)


@pytest.mark.parametrize("name", ["gpt_neo_2_7b", "smollm2_lora", "qwen2_5_7b_lora", "qwen3_lora"])
def test_a_recipe_has_the_same_shape_from_scratch(name):
    source = load_recipe(name, {}).settings.checkpoint.finetune_from_model
    assert resolved(f"recipe={name}", "finetune_from_model=null").plain == pretrained_architecture(source)


@pytest.mark.parametrize(("queries", "heads"), [(6, 2), (4, 4)])
def test_the_heads_that_a_user_counts_are_query_heads(queries, heads):
    small = resolved("arch=smollm2_135m", "decoder_embed_dim=48", f"decoder_attention_heads={queries}")
    assert (small.kv_heads, small.query_heads, small.head_dim, small.ffn_dim) == (heads, queries, 48 // queries, 128)
    assert model_settings(small)["decoder_attention_heads"] == queries
    with pytest.raises(UserError, match="odd size"):
        resolved("arch=smollm2_135m", "decoder_embed_dim=27")
    with pytest.raises(UserError, match="which has activation_fn=swiglu"):
        resolved("activation_fn=gelu", pretrained=small)


def test_fairseqs_norm_and_dropout_options_are_settings():
    post_norm = resolved("decoder_normalize_before=false", "activation_dropout=0.2")
    assert (post_norm.pre_norm, post_norm.final_norm, post_norm.activation_dropout) == (False, False, 0.2)
    bare = resolved("no_decoder_final_norm=true")
    assert (bare.pre_norm, bare.final_norm) == (True, False)
    assert resolved().count_parameters() - bare.count_parameters() == 2 * 512


def test_initial_weights_depend_on_the_seed_and_name_alone():
    architecture = replace(SMALL, vocab_size=700)
    specs = architecture.tensors
    whole = InitialWeights(architecture, 1).read(specs["embed.tokens"], range(700))
    assert (
        InitialWeights(replace(architecture, layers=9), 1)
        .read(specs["embed.tokens"], range(300, 601))
        .equal(whole[300:601])
    )
    assert not InitialWeights(architecture, 2).read(specs["embed.tokens"], range(700)).equal(whole)
    assert not InitialWeights(architecture, 1).read(specs["head.weight"], range(700)).equal(whole)
    assert not whole[:256].equal(whole[256:512])


@pytest.mark.parametrize(
    ("init", "name", "std"),
    [
        ("fairseq", "embed.tokens", 256**-0.5),
        ("fairseq", "attn.0.in_weight", (2 / 512) ** 0.5 / 2**0.5),
        ("fairseq", "attn.0.out_weight", (2 / 512) ** 0.5),
        ("fairseq", "attn.0.out_bias", 0),
        ("fairseq", "mlp.0.in_weight", (3 * 256) ** -0.5),
        ("fairseq", "mlp.0.out_weight", (3 * 1024) ** -0.5),
        ("megatron", "mlp.0.out_weight", (2 / 1280) ** 0.5 / 2**0.5),
        ("megatron", "attn.0.in_bias", 0),
        ("gpt2", "mlp.0.in_weight", 0.02),
        ("llama", "mlp.0.out_weight", 0.02),
        ("gpt2", "mlp.0.out_weight", 0.02 / 4),
    ],
)
def test_initial_weights_have_the_upstream_spread(init, name, std):
    architecture = Architecture(8, 256, 1024, 4, vocab_size=500, init=init)
    spec = architecture.tensors[name]
    assert InitialWeights(architecture, 1).read(spec, range(spec.shape[0])).std().item() == pytest.approx(std, rel=0.02)
