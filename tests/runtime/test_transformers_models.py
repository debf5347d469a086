"""Models that run on the blocks of `transformers` get every feature, on every split, beside one plain process."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from mpipe.commands.export import export, export_adapter
from mpipe.jobs.pretrained import pretrained_architecture
from tests.support import any_model, conversations, layouts, nccl_rules, oracle
from tests.support.any_model import by_transformers_names, gradient_error, worst_error
from tests.support.chat_templates import chat_tokenizer
from tests.support.plans import rank, write_plan
from tests.support.tiny_models import save_tiny_model
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
U = ["embed", "block.0", "block.1", "block.2", "block.3", "head"]
REPLICAS = [{"samples": 3, "micro_batch_size": 2, "state_share": 0.4}, {"samples": 1, "state_share": 0.6}]
PLANS = {
    "stages": ([rank(U[:3], recompute=U[1:2]), rank(U[3:], deferred=1)], {"overlap": True}),
    "offloading": ([rank(U[:2], offload_optimizer=U[:2]), rank(U[2:], stream=U[2:-1])], {"group_size": 2}),
    "replicas": ([rank(U, replica=0), rank(U, replica=1)], {"replicas": REPLICAS}),
}
# A tied model with an image tower; experts, sinks and biases; a convolution, which rules out packing.
MODELS = ["gemma3", "gpt_oss", "lfm2"]
CHAT_MODELS = {"gemma2": "packed", "qwen3_moe": "packed", "lfm2": "padded"}
TARGETS = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
PROMPT = "<|im_start|>user\nthe red otter"


def wrapped(folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(any_model.load(folder / "gemma3_text"), folder / "adapter", is_trainable=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tests.support.adapters import make_adapter

    root, tokenizer = tmp_path_factory.mktemp("transformers"), chat_tokenizer("chatml")
    any_model.make_data(root / "data")
    conversations.make_data(root / "chats")
    for name in [*MODELS, "gemma3_text", "jetmoe"]:
        save_tiny_model(root / name, name)
    # Any rounding can send a token to another expert, which changes gradients far more than rounding itself does.
    save_tiny_model(root / "all_experts", "gpt_oss", num_local_experts=4, num_experts_per_tok=4)
    for name in CHAT_MODELS:
        save_tiny_model(root / f"chat-{name}", name, tokens=len(tokenizer))
        tokenizer.save_pretrained(root / f"chat-{name}")
    overflowing = save_tiny_model(root / "overflowing", "gemma2", tokens=len(tokenizer))
    overflowing.get_input_embeddings().weight.data.fill_(3e4)
    for each in (overflowing, tokenizer):
        each.save_pretrained(root / "overflowing")
    make_adapter(root / "adapter", root / "gemma3_text", target_modules=TARGETS)
    return root


@pytest.fixture(scope="module")
def runs(hardware, folder, tmp_path_factory):
    own, cases = tmp_path_factory.mktemp("runs"), {}
    devices = "devices=" + ",".join(f"{device}@1GiB" for device in hardware[:2])
    plans = {name: write_plan(own / f"{name}.yaml", ranks, **more) for name, (ranks, more) in PLANS.items()}

    def add(name, model, *words, **options):
        cases[name] = Case([devices, *any_model.settings(folder / model, folder / "data"), *words], **options)

    for model in MODELS:
        for name, plan in plans.items():
            add(f"{model}-{name}", model, plan, watch=True)
    staged, resumed = plans["stages"], f"save_dir={own / 'resumed'}"
    saving = {"recompute": U[2:-1], "offload_activations": U[2:-1], "disk_weights": U[2:-2], "disk_optimizer": U[-1:]}
    frugal = write_plan(own / "frugal.yaml", [rank(U[:2], disk_optimizer=U[:2]), rank(U[2:], **saving)])
    add("frugal", "gpt_oss", frugal, f"offload_dir={own}", "offload_space=64MiB", watch=True)
    add("searched", "gemma3", watch=True)
    add("last_layers", "gemma3", staged, "train_layers=3", watch=True)
    add("bf16", "all_experts", plans["offloading"], "precision=bf16", watch=True)
    add("fp16", "gemma3", staged, "precision=fp16", "fp16_init_scale=16", watch=True)
    add("router_loss", "gpt_oss", staged, "router_aux_loss_coef=0.5", watch=True)
    add("own_experts", "jetmoe", staged, watch=True)
    add("begun", "gpt_oss", plans["replicas"], resumed, "max_update=1")
    add("resumed", "gpt_oss", staged, resumed)
    add("shares", "gemma3", "tensor_parallel=2")
    lora = ["lora_rank=3", "lora_alpha=5", f"lora_targets={','.join(TARGETS)}"]
    add("lora", "adapter", staged, *lora, watch=True)
    add("fresh_lora", "gemma3", plans["offloading"], "lora_rank=2", "lora_dropout=0.1")
    for name, plan in (("dropout", staged), ("dropout_kept", write_plan(own / "p.yaml", [rank(U[:3]), rank(U[3:])]))):
        add(name, "gemma3", plan, "attention_dropout=0.3")
    for model in CHAT_MODELS:
        words = conversations.settings(folder / f"chat-{model}", folder / "chats", updates=1)
        for name in ("stages", "replicas"):
            cases[f"chat-{model}-{name}"] = Case([devices, *words, plans[name]], watch=True)
        greedy = [f"prompt={PROMPT}", "temperature=0", "max_new_tokens=12", "stages=2"]
        words = [devices, f"checkpoint={folder / f'chat-{model}'}", *greedy, "raw_prompt=true"]
        cases[f"generate-{model}"] = Case(words, command="generate")
    words = [devices, f"checkpoint={folder / 'overflowing'}", *greedy, "precision=fp16"]
    cases["overflow"] = Case(words, command="generate")
    cases["eval"] = Case([devices, f"checkpoint={own / 'gpt_oss-stages'}", "stages=2"], command="eval")
    return run_cases(own, 2, cases)


@cache
def reference(folder, model):
    return any_model.train_reference(any_model.load(folder / model), folder / "data")


def architecture(folder, model):
    return pretrained_architecture(str(folder / model))


def said(run):
    assert run.error is None, run.error
    return "".join(run.ranks[0].said)


@pytest.mark.parametrize("name", [f"{model}-{plan}" for model in MODELS for plan in PLANS])
def test_losses_and_gradients_are_those_of_the_whole_model_within_the_planned_memory(runs, folder, name):
    run, model = runs[name], name.partition("-")[0]
    assert worst_error(run, architecture(folder, model), reference(folder, model)) < TOLERANCE
    assert run.lines[-1]["valid_loss"] == pytest.approx(reference(folder, model).valid_loss, rel=TOLERANCE)
    assert nccl_rules.check(run.calls) > 0
    for index, planned in enumerate(run.plan["ranks"]):
        assert 0.95 <= max(line["peak_bytes"][index] for line in run.updates) / planned["peak_bytes"] <= 1


def test_the_planner_splits_it_by_itself_and_says_what_runs(runs, folder):
    assert worst_error(runs["searched"], architecture(folder, "gemma3"), reference(folder, "gemma3")) < TOLERANCE
    assert runs["searched"].plan["implementation"] == "transformers"
    assert "run by transformers' own gemma3 blocks" in said(runs["searched"])
    assert "tensor_parallel" in runs["shares"].error


def test_blocks_stream_from_the_disk_and_offload_their_inputs(runs, folder):
    run = runs["frugal"]
    assert worst_error(run, architecture(folder, "gpt_oss"), reference(folder, "gpt_oss")) < TOLERANCE
    assert run.plan["ranks"][1]["disk_bytes"]  # Plain SGD leaves the other rank no state to put there.
    for index, planned in enumerate(run.plan["ranks"]):
        assert 0.95 <= max(line["peak_bytes"][index] for line in run.updates) / planned["peak_bytes"] <= 1


def test_experts_with_a_loop_of_their_own_stay_within_the_plan(runs, folder):
    run = runs["own_experts"]
    assert worst_error(run, architecture(folder, "jetmoe"), reference(folder, "jetmoe")) < TOLERANCE
    for index, planned in enumerate(run.plan["ranks"]):
        assert max(line["peak_bytes"][index] for line in run.updates) <= planned["peak_bytes"]


def test_only_the_last_layers_learn(runs, folder):
    model = any_model.load(folder / "gemma3").requires_grad_(False)
    model.get_decoder().layers[1:].requires_grad_(True)
    expected = any_model.train_reference(model, folder / "data")
    assert worst_error(runs["last_layers"], architecture(folder, "gemma3"), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "model", "dtype"), [("bf16", "all_experts", "bfloat16"), ("fp16", "gemma3", "float16")]
)
def test_mixed_precision_is_as_near_to_fp32_as_in_transformers(runs, folder, name, model, dtype):
    exact, narrow = reference(folder, model), any_model.load(folder / model, dtype=dtype)
    theirs = any_model.train_reference(narrow, folder / "data", updates=1).gradients[0]
    ours = by_transformers_names(architecture(folder, model), runs[name].gradients(0))
    assert gradient_error(ours, exact.gradients[0]) < 1.5 * gradient_error(theirs, exact.gradients[0])
    assert runs[name].losses == pytest.approx(exact.losses, rel=5e-3)
    assert ("known to overflow in fp16" in said(runs[name])) == (model == "gemma3")


def test_the_router_loss_is_that_of_transformers_for_each_sequence(runs, folder):
    def with_router_loss(model, row):
        routed = model(input_ids=row[None, :-1], output_router_logits=True).aux_loss
        return any_model.summed_loss(model, row) + 0.5 * routed * (len(row) - 1)

    expected = any_model.train_reference(any_model.load(folder / "gpt_oss"), folder / "data", loss_of=with_router_loss)
    assert worst_error(runs["router_loss"], architecture(folder, "gpt_oss"), expected) < TOLERANCE
    assert runs["router_loss"].lines[-1]["valid_loss"] == pytest.approx(expected.valid_loss, rel=TOLERANCE)


def test_recomputing_draws_the_same_dropout(runs, folder):
    assert runs["dropout"].losses == pytest.approx(runs["dropout_kept"].losses, rel=1e-6)
    assert runs["dropout"].losses[0] != pytest.approx(reference(folder, "gemma3").losses[0], rel=1e-4)


def test_a_run_resumes_on_another_split_and_is_scored(runs, folder):
    expected = reference(folder, "gpt_oss")
    assert runs["resumed"].losses == pytest.approx(expected.losses, rel=TOLERANCE)
    assert said(runs["eval"]) and json.loads(runs["eval"].ranks[0].said[-1])["loss"] == pytest.approx(
        expected.valid_loss, rel=TOLERANCE
    )


@pytest.mark.parametrize("model", MODELS)
def test_an_export_has_the_trained_weights_and_the_other_towers(runs, folder, tmp_path, model):
    export(str(runs[f"{model}-replicas"].folder), tmp_path / "out", len)
    exported = dict(any_model.load(tmp_path / "out").named_parameters())
    torch.testing.assert_close(exported, reference(folder, model).weights)
    keys = [load_file(each / "model.safetensors").keys() for each in (tmp_path / "out", folder / model)]
    assert keys[0] == keys[1]


def test_an_adapter_goes_on_learning_as_in_peft_and_is_exported_both_ways(runs, folder, tmp_path):
    from peft import PeftModel

    run, ids = runs["lora"], torch.arange(4, 20)[None]
    expected = any_model.train_reference(model := wrapped(folder).eval(), folder / "data")
    assert run.losses == pytest.approx(expected.losses, rel=TOLERANCE)
    for update, theirs in enumerate(expected.gradients):
        norms = [sorted(each.norm().item() for each in both.values()) for both in (run.gradients(update), theirs)]
        assert norms[0] == pytest.approx(norms[1], rel=TOLERANCE)
    export(str(run.folder), tmp_path / "merged", len)
    export_adapter(str(run.folder), tmp_path / "adapter", len)
    again = PeftModel.from_pretrained(any_model.load(folder / "gemma3_text"), tmp_path / "adapter")
    for each in (again, any_model.load(tmp_path / "merged")):
        torch.testing.assert_close(each(ids).logits, model(ids).logits, rtol=TOLERANCE, atol=TOLERANCE)


def test_fresh_adapters_leave_the_image_tower_and_the_frozen_weights_to_the_base(runs, folder, tmp_path):
    from peft import PeftModel

    run, ids = runs["fresh_lora"], torch.arange(4, 20)[None]
    assert run.losses[0] == pytest.approx(reference(folder, "gemma3").losses[0], rel=TOLERANCE)
    assert len(stored := oracle.stored_tensors(run.folder)) == 4 * 7 * 2 and all("lora" in name for name in stored)
    export(str(run.folder), tmp_path / "merged", len)
    export_adapter(str(run.folder), tmp_path / "adapter", len)
    adapted = PeftModel.from_pretrained(any_model.load(folder / "gemma3"), tmp_path / "adapter")
    assert not any("vision" in name for name, _ in adapted.named_parameters() if "lora" in name)
    logits = adapted(input_ids=ids).logits
    torch.testing.assert_close(any_model.load(tmp_path / "merged")(input_ids=ids).logits, logits)
    assert not torch.allclose(any_model.load(folder / "gemma3")(input_ids=ids).logits, logits)


@pytest.mark.parametrize("model", CHAT_MODELS)
def test_conversations_train_as_in_a_plain_loop(runs, folder, model):
    expected = conversations.train_reference(folder / f"chat-{model}", folder / "chats", updates=1)
    for run in (runs[f"chat-{model}-{plan}"] for plan in ("stages", "replicas")):
        assert worst_error(run, architecture(folder, f"chat-{model}"), expected) < TOLERANCE
        assert f"{CHAT_MODELS[model]} tokens" in said(run)


@pytest.mark.parametrize("model", CHAT_MODELS)
def test_greedy_text_is_that_of_transformers(runs, folder, model):
    tokenizer = layouts.auto_tokenizer(folder / f"chat-{model}")
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    whole = any_model.load(folder / f"chat-{model}").generate(ids, max_new_tokens=12, do_sample=False)
    assert len(expected := tokenizer.decode(whole[0, ids.shape[1] :], skip_special_tokens=True)) > 8
    assert said(runs[f"generate-{model}"]).endswith(expected)


def test_logits_that_overflow_give_an_error_and_no_text(runs):
    assert "logits are not finite" in runs["overflow"].error
