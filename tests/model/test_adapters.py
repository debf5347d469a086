"""LoRA's dropout, and adapters on the embedding and the head, against peft."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from mpipe.hardware.kernels import Kernels
from mpipe.model.decoder.lora import Merged, WithFreshAdapters
from mpipe.model.decoder.options import Lora
from tests.support import families
from tests.support.oracle import worst_error
from tests.support.packing import gradients, packed_batch, run_packed

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings.*")

MODULES = {name: f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
MODULES |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")} | {"embed": "embed_tokens", "head": "lm_head"}
ALL, LENGTH = tuple(MODULES), 19


def adapted(folder, name, targets, dropout=0.0, **options):
    """Returns peft's model, and mpipe's architecture and weights, with the same random adapters."""
    config = peft.LoraConfig(r=3, lora_alpha=4.5, lora_dropout=dropout, target_modules=[MODULES[x] for x in targets])
    if "train_layers" in options:
        config.exclude_modules = r".*layers\.0\..*"
    reference = peft.get_peft_model(families.load_reference(families.make_model(folder, name)), config).train()
    architecture, base = families.opened(folder)
    architecture = replace(architecture, lora=Lora(3, 4.5, targets, dropout), **options)
    for parameter in reference.parameters():
        if parameter.requires_grad:
            parameter.detach().normal_(std=0.2)
    drawn = factors(reference, architecture, lambda parameter: parameter.detach())

    def read(spec, rows):
        return drawn[spec.name][rows.start : rows.stop] if spec.name in drawn else base.read(spec, rows)

    return reference, architecture, SimpleNamespace(read=read)


def layer_of(reference, unit, matrix):
    layer = unit.partition(".")[2]
    prefix = "" if matrix == "head" else "model." if matrix == "embed" else f"model.layers.{layer}."
    return reference.base_model.model.get_submodule(prefix + MODULES[matrix])


def factors(reference, architecture, take):
    found = {}
    for spec in architecture.tensors.values():
        if spec.trained:
            _, matrix, factor = spec.role.split("_")
            layer = layer_of(reference, spec.name.rpartition(".")[0], matrix)
            if matrix == "embed":
                pair = take(layer.lora_embedding_A.default).T, take(layer.lora_embedding_B.default).T
            else:
                first, second = take(layer.lora_A.default.weight), take(layer.lora_B.default.weight)
                pair = (first.T, second.T) if matrix in ("out", "down") else (second, first)
            found[spec.name] = pair[factor == "columns"]
    assert len(found) == sum(parameter.requires_grad for parameter in reference.parameters())
    return found


def assert_same_pass(reference, architecture, units, loss, batch):
    expected = F.cross_entropy(reference(batch.inputs()).logits[0], batch.targets()[0], reduction="sum")
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=2e-6)
    assert worst_error(gradients(units), factors(reference, architecture, lambda parameter: parameter.grad)) < 2e-5


@pytest.mark.parametrize("name", ["llama", "qwen3"], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("targets", "options"),
    [(ALL, {}), (("embed",), {}), (("head",), {}), (("embed", "v"), {"train_layers": 1})],
    ids=str,
)
def test_adapters_at_both_ends_learn_and_merge_as_in_peft(tmp_path, name, targets, options):
    reference, architecture, source = adapted(tmp_path, name, targets, **options)
    units, batch = families.build(architecture, source, kernels=Kernels(loss_chunk=4)), packed_batch([LENGTH], 0.4)
    assert_same_pass(reference, architecture, units, run_packed(units, batch), batch)
    merged = families.build(architecture.merged, Merged(source, architecture.lora, architecture.tensors))
    for each in (units, merged):
        torch.testing.assert_close(
            families.logits(each, batch.inputs()), reference(batch.inputs()).logits, rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("widen", [False, True])
@pytest.mark.parametrize("targets", [ALL, ("k", "up", "out")], ids=str)
def test_dropout_equals_pefts_with_the_same_masks(tmp_path, targets, widen):
    reference, architecture, source = adapted(tmp_path, "qwen3", targets, 0.3)
    units, batch, masks = families.build(architecture, source, kernels=Kernels(widen)), packed_batch([LENGTH]), []
    draw = torch.Tensor.bernoulli_

    def noted(kept, rate):
        masks.extend(draw(kept, rate).view(-1, *kept.shape[-2:]))

    with mock.patch.object(torch.Tensor, "bernoulli_", noted):
        loss = run_packed(units, batch)
    assert torch.cat([mask.flatten() for mask in masks]).float().mean().item() == pytest.approx(0.7, abs=0.03)
    assert len({mask.numpy().tobytes() for mask in masks}) == len(masks)
    # peft runs the adapters in the order in which mpipe draws for them.
    with mock.patch.object(F, "dropout", lambda x, p, *_, **__: x * masks.pop(0) / (1 - p) if p else x):
        assert_same_pass(reference, architecture, units, loss, batch)
    assert not masks
    torch.testing.assert_close(
        families.logits(units.eval(), batch.inputs()), reference.eval()(batch.inputs()).logits, rtol=1e-4, atol=1e-4
    )


def test_dropout_survives_recomputation_and_deferral(tmp_path):
    _, architecture, source = adapted(tmp_path, "qwen3", ALL, 0.3)

    def result(seed=0, **how):
        units = families.build(architecture, source)
        return run_packed(units, packed_batch([7, 12], 0.4, seed), **how), gradients(units)

    blocks = [name for name, unit in architecture.units.items() if unit.can_recompute]
    torch.testing.assert_close(result(recompute=blocks, defers=True), result(), rtol=0, atol=0)
    assert result(seed=1)[0] != result()[0]


def test_fresh_adapters_at_the_ends_start_as_pefts_do(tmp_path):
    architecture, base = families.opened(families.make_model(tmp_path, "qwen3"))
    tensors, fresh = replace(architecture, lora=Lora(32, 1.0, ("embed", "head"))).tensors, WithFreshAdapters(base, 0)
    config = peft.LoraConfig(r=32, target_modules=["embed_tokens", "lm_head"])
    reference = peft.get_peft_model(families.load_reference(tmp_path), config)
    for name, theirs in factors(reference, SimpleNamespace(tensors=tensors), torch.detach).items():
        ours = fresh.read(tensors[name], range(len(theirs)))
        assert (ours.shape, ours.std().item()) == (theirs.shape, pytest.approx(theirs.std().item(), rel=0.1))
