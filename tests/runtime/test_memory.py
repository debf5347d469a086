"""If the plan says it fits, it fits, and by about the margin that it says."""

import pytest

from mpipe.utils.sizes import MIB
from tests.support import nccl_rules, oracle
from tests.support.plans import rank, stages_of, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

U = units(6)
NARROW = ["precision=bf16", "memory_efficient=true"]
# With so few tokens, the peak falls in the optimizer's step.
BRIEF_ADAFACTOR = ["optimizer=adafactor", "batch_size=1", "tokens_per_sample=2"]
VARIANTS = {
    "dropout": ["dropout=0.1", "attention_dropout=0.1", "stages=2"],
    "bf16": ["precision=bf16", "stages=2"],
    "fp16_memory_efficient": ["precision=fp16", "memory_efficient=true", "stages=2", "recompute=all"],
    "untied_fairseq": ["arch=transformer_lm_big", "share_decoder_input_output_embed=false", "stages=2"],
    "one_sample": ["batch_size=1", "stages=2"],
    "tensor_parallel": ["tensor_parallel=2", "dropout=0.1"],
    "tensor_parallel_bf16": ["tensor_parallel=2", "precision=bf16", "memory_efficient=true"],
    "fp32_gradients": ["precision=bf16", "memory_efficient=true", "fp32_gradients=true", "stages=2"],
    "replicas": ["replicas=2", "decoder_layers=2"],
    "optimizer_offloaded": ["offload=optimizer", "precision=bf16", "stages=2"],
    "streamed": ["offload=all", "precision=fp16", "memory_efficient=true", "stages=2"],
    "streamed_partners": ["offload=all", "tensor_parallel=2"],
    "offloading_replicas": ["offload=optimizer", "replicas=2"],
    "nag": ["optimizer=nag", "stages=2"],
    "adafactor": [*BRIEF_ADAFACTOR, *NARROW, "stages=2"],
    "train_layers": ["train_layers=2", "stages=2"],
    "lora": ["lora_rank=4", "precision=bf16", "stages=2"],
    "lora_partners_streamed": ["lora_rank=4", "train_layers=3", "tensor_parallel=2", "offload=all"],
}
# By name: what each of two stages defers, overlap, and settings.
DEFERRING = {
    "deferred": (0, 2, True, ["update_freq=2"]),
    "deferred_by_both": (2, 1, False, ["precision=bf16", "dropout=0.1"]),
    "deferred_to_the_end": (3, 9, True, []),
    "deferred_adapters": (1, 3, False, ["lora_rank=4", "train_layers=4"]),
}
# By name: the units at each end of a V, the options of their rank and of the replica, and settings.
FOLDED = {
    "folded": (5, 4, {"deferred": 2}, {"overlap": True}, ["update_freq=4"]),
    "folded_at_the_embedding": (1, 8, {"deferred": 1}, {"micro_batch_size": 2}, ["precision=bf16", "stages=2"]),
    "folded_frozen": (7, 2, {"recompute": U[5:7]}, {"overlap": True}, ["train_layers=2", "update_freq=2"]),
    "folded_around_frozen_units": (6, 4, {}, {"overlap": True, "micro_batch_size": 2}, ["train_layers=2"]),
    "adafactor_on_small_matrices": (1, 12, {}, {}, [*BRIEF_ADAFACTOR, *NARROW]),
    "adafactor_in_fp32": (2, 11, {}, {}, [*BRIEF_ADAFACTOR, "precision=fp32"]),
    "folded_in_groups": (4, 5, {"stream": U[1:4]}, {"group_size": 2}, ["update_freq=3"]),
}


@pytest.fixture(scope="module")
def runs(hardware, tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    # A card's workspaces and 20 MiB segments call for a model 64 times the size.
    scale = 1 if hardware[0] == "cpu" else 8
    large, small = (f"@{size * 0.7 * scale**2}MiB" for size in (24, 11))
    devices = f"devices={hardware[0]}{large},{hardware[1]}{small}"
    data = oracle.make_data(folder / "data", samples=80, vocab=512, length=32)
    model = [
        *("arch=gpt2", "decoder_layers=6", f"decoder_embed_dim={128 * scale}", f"decoder_ffn_embed_dim={512 * scale}"),
        *("decoder_attention_heads=8", "max_target_positions=32", "vocab_size=512", "dropout=0", "attention_dropout=0"),
        *(f"data={data}", "tokens_per_sample=32", "batch_size=4", "lr=1e-3", "max_update=3"),
        "validate_interval_updates=1",
        "save_interval_updates=2",
        "offload=none",
    ]
    roomy = f"devices={hardware[0]}@{40 * scale**2}MiB,{hardware[1]}@{20 * scale**2}MiB"
    even = write_plan(folder / "even.yaml", [rank(U[:7], recompute=U[1:7]), rank(U[7:], recompute=U[7:-1])])
    cases = {
        "large_first": [devices],
        "small_first": [f"devices={hardware[0]}{small},{hardware[1]}{large}"],
        "pipeline_only": [devices, "stages=2"],
        "alone": [devices, "stages=1", "tensor_parallel=1"],
        "even": [devices, even],
        "resumed": [devices, f"save_dir={folder / 'resumed'}", "max_update=2"],
        "resumed_again": [devices, f"save_dir={folder / 'resumed'}"],
    }
    for overlap in (False, True):
        plan = write_plan(folder / f"{overlap}.yaml", [rank(U[:9], recompute=U[1:4]), rank(U[9:])], overlap=overlap)
        cases |= {f"freq_{overlap}_{freq}": [roomy, plan, f"update_freq={freq}", "max_update=1"] for freq in (1, 16)}
    for name, (first, second, overlap, words) in DEFERRING.items():
        ranks = [rank(U[:7], recompute=U[1:3], deferred=first), rank(U[7:], recompute=U[8:10], deferred=second)]
        cases[name] = [roomy, write_plan(folder / f"{name}.yaml", ranks, overlap=overlap), *words]
    for name, (front, back, own, options, words) in FOLDED.items():
        ranks = [rank(U[:front] + U[-back:], **own), rank(U[front:-back])]
        cases[name] = [roomy, write_plan(folder / f"{name}.yaml", ranks, **options), "offload=auto", *words]
    for name, options in {"grouped": {"overlap": True}, "grouped_recomputed": {}}.items():
        ranks = [
            rank(held, stream=blocks, recompute=blocks * (not options))
            for held, blocks in ((U[:7], U[1:7]), (U[7:], U[7:-1]))
        ]
        cases[name] = [
            roomy,
            "offload=auto",
            "update_freq=4",
            write_plan(folder / f"{name}.yaml", ranks, group_size=3, **options),
        ]
    cramped = [f"devices={hardware[0]}@{2.88 * scale**2}MiB,{hardware[1]}@{1.32 * scale**2}MiB", "decoder_layers=8"]
    cases["five_times_too_large"] = [*cramped, "offload=auto"]
    cases["five_times_and_no_ram"] = [*cramped, "offload=auto", "host_memory=100MiB"]
    cases["plan_against_settings"] = [roomy, even, "stages=1"]
    crowded = [f"devices={hardware[0]}@{3 * scale**2}MiB,{hardware[1]}@{10 * scale**2}MiB", "vocab_size=null"]
    cases["hopeless"] = [*crowded, f"data={oracle.make_data(folder / 'wide', vocab=2000, length=32)}"]
    cases["hopeless_on_resume"] = [*cases["hopeless"][:1], f"save_dir={folder / 'resumed'}"]
    cases |= {name: [roomy, *words] for name, words in VARIANTS.items()}
    cases = {name: Case([*model, *words]) for name, words in cases.items()}
    squatter = ("squatter", 1, int(1.5 * MIB * scale**2))
    cases["replanned"] = Case([*model, devices, "offload=auto", "stages=2"], squatter)
    cases["replanned_partners"] = Case([*model, devices, "offload=auto", "tensor_parallel=2"], squatter)
    cases["no_room_for_the_given_plan"] = Case([*model, roomy, even], ("squatter", 1, 15 * MIB * scale**2))
    return run_cases(folder, 2, cases)


def assert_peaks_as_predicted(run):
    for index, planned in enumerate(run.plan["ranks"]):
        peak = max(line["peak_bytes"][index] for line in run.updates)
        assert peak <= planned["peak_bytes"] <= planned["budget_bytes"]
        assert peak == pytest.approx(planned["peak_bytes"], rel=0.05)


@pytest.mark.parametrize("name", ["large_first", "small_first", "pipeline_only", "resumed_again"])
def test_a_model_too_large_for_either_budget_trains_on_both(runs, name):
    run = runs[name]
    assert len(stages_of(run.plan)) == 2
    assert len(run.losses) == 3
    assert run.losses[-1] < run.losses[0]
    assert_peaks_as_predicted(run)
    small, large = sorted(run.plan["ranks"], key=lambda entry: entry["budget_bytes"])
    assert large["memory"]["weights"] > 1.5 * small["memory"]["weights"]


def test_it_fits_neither_budget_alone_nor_an_even_split(runs):
    assert "does not fit" in runs["alone"].error
    assert ["stages=auto"] in runs["alone"].ranks[0].details["suggestions"]
    assert "does not fit: rank 1" in runs["even"].error


@pytest.mark.parametrize(
    "name", [*VARIANTS, *DEFERRING, *FOLDED, "grouped", "grouped_recomputed", "five_times_too_large"]
)
def test_peaks_are_as_predicted(runs, name):
    assert_peaks_as_predicted(runs[name])


@pytest.mark.parametrize("overlap", [False, True])
def test_peaks_do_not_grow_with_update_freq(runs, overlap):
    few, many = runs[f"freq_{overlap}_1"], runs[f"freq_{overlap}_16"]
    assert many.updates[0]["tokens"] > 15 * few.updates[0]["tokens"]
    assert many.updates[0]["peak_bytes"] == few.updates[0]["peak_bytes"]
    assert min(many.updates[0]["peak_bytes"]) > MIB
    assert_peaks_as_predicted(many)


def test_a_state_five_times_the_budgets_trains_if_the_host_has_room(runs):
    run = runs["five_times_too_large"]
    assert 16 * run.plan["parameters"] > 5 * sum(entry["budget_bytes"] for entry in run.plan["ranks"])
    assert run.losses[-1] < run.losses[0]
    assert "does not fit" in runs["five_times_and_no_ram"].error


def test_what_does_not_learn_takes_no_memory_for_learning(runs):
    def total(name, *parts):
        return sum(entry["memory"][part] for entry in runs[name].plan["ranks"] for part in parts)

    assert total("train_layers", "gradients", "optimizer") < 0.34 * 3 * total("train_layers", "weights")
    assert total("lora", "gradients", "optimizer") < 0.4 * total("lora", "weights")


@pytest.mark.parametrize("name", ["replanned", "replanned_partners"])
def test_a_rehearsal_that_runs_out_of_memory_is_planned_again(runs, name):
    run = runs[name]
    assert any("ran out of memory in the rehearsal. Planning again" in text for text in run.ranks[0].said)
    assert run.losses == pytest.approx(runs["large_first"].losses, rel=1e-4)
    assert nccl_rules.check(run.calls) > 0


def test_a_given_plan_is_not_replaced_when_its_rehearsal_fails(runs):
    assert "Leave plan= out" in runs["no_room_for_the_given_plan"].error


def test_a_plan_file_that_the_settings_contradict_is_refused(runs):
    assert "disagrees with stages" in runs["plan_against_settings"].error


def test_a_refusal_counts_the_datas_vocabulary_and_suggests_only_what_can_run(runs, hardware):
    fresh, resumed = (runs[name].ranks[0].details for name in ("hopeless", "hopeless_on_resume"))
    dim = 128 if hardware[0] == "cpu" else 1024
    assert 1000 * dim < fresh["parameters"] - resumed["parameters"] < 1500 * dim
    assert ["offload=auto"] in fresh["suggestions"]
    assert not any("decoder_layers" in word or "tokens" in word for words in resumed["suggestions"] for word in words)
