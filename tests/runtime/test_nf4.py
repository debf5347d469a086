"""QLoRA on every kind of split against peft on bitsandbytes, and what becomes of such a run."""

import json
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from mpipe.checkpoint.manifest import read_manifest
from mpipe.commands.export import export, export_adapter
from mpipe.config.keys import split_words
from mpipe.config.recipe import load_recipe
from mpipe.interop.hf.adapters import TrainedUpdates
from mpipe.interop.hf.models import translation_of
from mpipe.jobs.adapting import base_reference, referable
from mpipe.jobs.disk_space import checkpoint_bytes
from mpipe.jobs.text_job import TextJob
from tests.support import any_model, families, nccl_rules, nf4, oracle
from tests.support.adapters import make_adapter
from tests.support.chat_templates import chat_tokenizer
from tests.support.families import FFN, LAYERS
from tests.support.oracle import VOCAB
from tests.support.plans import rank, units, write_plan
from tests.support.tiny_models import save_tiny_model
from tests.support.workers import Case, run_cases

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.slow

TOLERANCE, RANK = 1e-4, 3
U, BLOCKS = units(LAYERS), ["embed", "block.0", "block.1", "head"]
SHARES = [((0, 2), (0, 9), (0, 70)), ((2, 3), (9, FFN), (70, VOCAB))]
MODELS = {"llama": U, "gpt2": U, "phi3": BLOCKS}
LORA = [f"lora_rank={RANK}", "lora_alpha=5"]
PROMPT = "the red otter"


def plans_of(held):
    half = len(held) // 2
    plans = {
        "alone": ([rank(held), rank([])], None),
        "stages": ([rank(held[:half], recompute=held[1:2], deferred=1), rank(held[half:], deferred=2)], None),
        "streamed": ([rank(held[:2]), rank(held[2:], stream=held[2:-1])], None),
        "replicas": ([rank(held, replica=index) for index in range(2)], [{"samples": 3}, {"samples": 1}]),
    }
    return plans | ({"shares": ([rank(U, share, stream=U[2:4]) for share in SHARES], None)} if held == U else {})


SPLITS = [("llama", plan) for plan in plans_of(U)] + [("gpt2", "alone"), ("gpt2", "shares")]
SPLITS += [("phi3", plan) for plan in ("alone", "stages", "streamed")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("qlora"), chat_tokenizer("chatml")
    any_model.make_data(root / "data")
    families.make_model(root / "dense-llama", "llama")
    families.make_model(root / "dense-gpt2", "gpt2")
    save_tiny_model(root / "dense-phi3", "phi3", layers=2, tokens=len(tokenizer))
    for name in MODELS:
        nf4.save(root / name, root / f"dense-{name}")
        adapter = make_adapter(root / f"adapter-{name}", root / f"dense-{name}", target_modules="all-linear")
        config = json.loads((adapter / "adapter_config.json").read_text())
        (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(root / name)}))
    tokenizer.save_pretrained(root / "phi3")
    return root


@pytest.fixture(scope="module")
def runs(hardware, folder, tmp_path_factory):
    own, cases = tmp_path_factory.mktemp("runs"), {}
    devices = "devices=" + ",".join(f"{device}@1GiB" for device in hardware[:2])
    plans = {
        (model, name): write_plan(own / f"{model}-{name}.yaml", *plan)
        for model, held in MODELS.items()
        for name, plan in plans_of(held).items()
    }

    def add(name, start, plan, *words):
        cases[name] = Case(
            [devices, *any_model.settings(folder / start, folder / "data"), plans[plan], *words], watch=True
        )

    def score(name, checkpoint, *words):
        data = [f"data={folder / 'data'}", f"tokens_per_sample={oracle.LENGTH}"]
        cases[f"eval-{name}"] = Case([devices, f"checkpoint={checkpoint}", *data, "stages=2", *words], command="eval")

    for model, plan in SPLITS:
        add(f"{model}-{plan}", f"adapter-{model}", (model, plan), *LORA)
    shares, stages = ("llama", "shares"), ("llama", "stages")
    at_loading, resumed = [*LORA, "quantize=nf4"], f"save_dir={own / 'resumed'}"
    add("fresh", "llama", stages, *LORA)
    add("at_loading", "dense-llama", shares, *at_loading)
    add("begun", "dense-llama", ("llama", "replicas"), *at_loading, resumed, "max_update=1")
    add("unquantized", "dense-llama", shares, *LORA, resumed)
    add("resumed", "dense-llama", shares, *at_loading, resumed)
    add("continued", own / "at_loading", stages, *LORA, "max_update=1")
    add("last_layer", "dense-llama", shares, "quantize=nf4", "train_layers=1")
    add("bf16", "adapter-llama", shares, *LORA, "precision=bf16", "lora_dropout=0.001")
    add("fp16", "adapter-phi3", ("phi3", "replicas"), *LORA, "precision=fp16", "fp16_init_scale=16")
    scratch = [
        "finetune_from_model=null",
        "arch=transformer_lm_gpt2_tiny",
        "decoder_embed_dim=24",
        f"vocab_size={VOCAB}",
    ]
    scratch += ["decoder_attention_heads=3", f"decoder_ffn_embed_dim={FFN}", *at_loading]
    add("scratch", "llama", shares, *scratch)
    for name in ("gpt2-shares", "phi3-stages", "at_loading", "last_layer", "scratch"):
        score(name, own / name)
    score("stored", folder / "llama")
    score("dense", folder / "dense-llama", "quantize=nf4")
    greedy = [f"prompt={PROMPT}", "temperature=0", "max_new_tokens=8", "raw_prompt=true", "stages=2"]
    cases["generate"] = Case([devices, f"checkpoint={folder / 'adapter-phi3'}", *greedy], command="generate")
    return run_cases(own, 2, cases)


def with_adapter(base, adapter, **options):
    from peft import PeftModel

    return PeftModel.from_pretrained(nf4.load(base), adapter, **options)


@cache
def reference(folder, model):
    adapted = with_adapter(folder / model, folder / f"adapter-{model}", is_trainable=True)
    return any_model.train_reference(adapted, folder / "data")


def valid_loss(model, folder):
    return any_model.train_reference(model, folder / "data", updates=0).valid_loss


def newest(run):
    return max((run.folder / "checkpoints").iterdir(), key=lambda each: read_manifest(each).update)


def scored(run):
    assert run.error is None, run.error
    return json.loads(run.ranks[0].said[-1])["loss"]


def in_pefts_names(run):
    """Returns the first update's gradients. A factor that peft shares among a module's parts has the sum of theirs."""

    class Gradients:
        def read(self, spec, rows):
            return run.gradients(0)[spec.name]

    updates, found = TrainedUpdates(translation_of(read_manifest(newest(run)).decoder).sites(), Gradients()), {}
    for module in updates.modules:
        a, b, _ = updates.read(module)
        found[f"base_model.model.{module}.lora_A.default.weight"] = a.unflatten(0, (-1, RANK)).sum(0)
        found[f"base_model.model.{module}.lora_B.default.weight"] = b.unflatten(1, (-1, RANK)).sum(1)
    return found


@pytest.mark.parametrize(("model", "plan"), SPLITS)
def test_the_loss_and_the_gradients_are_pefts(runs, folder, model, plan):
    run, expected = runs[f"{model}-{plan}"], reference(folder, model)
    assert run.losses[0] == pytest.approx(expected.losses[0], abs=TOLERANCE)
    assert any_model.gradient_error(in_pefts_names(run), expected.gradients[0]) < TOLERANCE
    assert run.losses == pytest.approx(runs[f"{model}-alone"].losses, abs=TOLERANCE)
    assert plan == "alone" or nccl_rules.check(run.calls) > 0


@pytest.mark.parametrize("name", [*(f"{model}-{plan}" for model, plan in SPLITS), "last_layer", "bf16", "fp16"])
def test_the_predicted_peak_is_within_3_percent_of_the_measured_one(runs, name):
    for index, planned in enumerate(runs[name].plan["ranks"]):
        if planned["units"]:
            assert 0.97 <= max(line["peak_bytes"][index] for line in runs[name].updates) / planned["peak_bytes"] <= 1


def test_quantising_at_loading_trains_as_the_saved_model_does(runs):
    assert runs["at_loading"].losses == pytest.approx(runs["fresh"].losses, abs=1e-5)
    assert oracle.worst_error(runs["at_loading"].gradients(1), runs["fresh"].gradients(1)) < TOLERANCE


@pytest.mark.parametrize(("name", "model"), [("bf16", "llama"), ("fp16", "phi3")])
def test_16_bit_types_follow_fp32(runs, name, model):
    assert runs[name].losses == pytest.approx(runs[f"{model}-alone"].losses, rel=5e-3)


def test_a_run_resumes_on_another_split_but_not_in_another_format(runs):
    assert runs["resumed"].losses == pytest.approx(runs["at_loading"].losses, abs=1e-5)
    assert "quantize was nf4 and is now none" in runs["unquantized"].error


@pytest.mark.parametrize("name", ["fresh", "at_loading", "continued", "phi3-stages"])
def test_checkpoints_hold_only_the_adapters(runs, name):
    manifest = read_manifest(checkpoint := newest(runs[name]))
    assert manifest.decoder.nf4 and all(spec.trained for spec in manifest.held)
    job = TextJob.draft(load_recipe(str(runs[name].folder / "recipe.yaml"), split_words([], [])[1]), resuming=True)
    stored = sum(each.nbytes for path in checkpoint.glob("*.safetensors") for each in load_file(path).values())
    assert checkpoint_bytes(job, ["fp32"], referable(job)) == stored


def test_going_on_from_a_run_finds_its_base_again_without_quantising_it(runs):
    def job_with(*words):
        words = [f"finetune_from_model={runs['at_loading'].folder}", f"tokens_per_sample={oracle.LENGTH}", *words]
        return TextJob.draft(load_recipe(None, split_words([*words, *LORA], [])[1]), resuming=False)

    start = (job := job_with()).weights(len)
    with mock.patch("mpipe.model.quantization.quantize", side_effect=AssertionError):
        found = base_reference(job, start, lambda: None)
    assert found.checksums == read_manifest(newest(runs["at_loading"])).reference.checksums
    job_with("quantize=none").weights((said := []).append)
    assert any("stay as NF4 has rounded them" in each for each in said)


@pytest.mark.parametrize("name", ["gpt2-shares", "phi3-stages", "at_loading", "last_layer", "scratch"])
def test_eval_and_the_export_have_the_values_that_the_run_trained_with(runs, folder, tmp_path, name):
    trained = runs[name].lines[-1]["valid_loss"]
    assert scored(runs[f"eval-{name}"]) == pytest.approx(trained, abs=1e-5)
    export(str(runs[name].folder), tmp_path / "out", len)
    assert "quantiz" not in (tmp_path / "out" / "config.json").read_text()
    assert valid_loss(any_model.load(tmp_path / "out"), folder) == pytest.approx(trained, abs=1e-5)


@pytest.mark.parametrize(("name", "model"), [("gpt2-shares", "gpt2"), ("phi3-stages", "phi3"), ("at_loading", "llama")])
def test_the_exported_adapter_loads_in_peft_on_the_quantised_base(runs, folder, tmp_path, name, model):
    export_adapter(str(runs[name].folder), tmp_path / "out", (said := []).append)
    loss = valid_loss(with_adapter(folder / model, tmp_path / "out"), folder)
    assert loss == pytest.approx(runs[name].lines[-1]["valid_loss"], abs=1e-5)
    assert any("BitsAndBytesConfig" in each for each in said) == (name == "at_loading")


def test_eval_gives_the_loss_of_bitsandbytes(runs, folder):
    expected = valid_loss(nf4.load(folder / "llama"), folder)
    assert [scored(runs["eval-stored"]), scored(runs["eval-dense"])] == pytest.approx([expected] * 2, abs=1e-5)
    assert abs(valid_loss(any_model.load(folder / "dense-llama"), folder) - expected) > 1e-3


def test_generate_continues_as_peft_does(runs, folder):
    tokenizer, model = chat_tokenizer("chatml"), with_adapter(folder / "phi3", folder / "adapter-phi3")
    ids = model.generate(input_ids=torch.tensor([tokenizer.encode(PROMPT)]), max_new_tokens=8, do_sample=False)
    assert runs["generate"].error is None, runs["generate"].error
    assert tokenizer.decode(ids[0]) in "".join(runs["generate"].ranks[0].said)
