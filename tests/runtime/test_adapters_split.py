"""Adapters on the embedding and the head, and LoRA's dropout, on every kind of split against one worker."""

import pytest

from tests.support import families, nccl_rules, oracle
from tests.support.families import FFN, LAYERS
from tests.support.oracle import VOCAB, worst_error
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

U, SAMPLES, UPDATES, TOLERANCE = units(LAYERS), 4, 3, 1e-4
SHARES = [((0, 2), (0, 9), (0, 70)), ((2, 3), (9, FFN), (70, VOCAB))]
PLANS = {
    "one_worker": [rank(U), rank([])],
    "stages": [rank(U[:3], recompute=U[1:2], deferred=1), rank(U[3:], deferred=2)],
    "embedding_alone": [rank(U[:1]), rank(U[1:])],
    "offload": [rank(U[:2], offload_optimizer=U[:1]), rank(U[2:], stream=U[2:-1], offload_optimizer=U[-1:])],
    "shares": [rank(U, share, recompute=U[2:4]) for share in SHARES],
}
EVERYWHERE = "lora_targets=embed,q,k,v,out,gate,up,down,head"
# The inputs of `out` and `down` are divided among a stage's ranks, so their masks depend on the shares.
REPLICATED = "lora_targets=embed,q,k,v,gate,up,head"
VARIANTS = {
    "everywhere": [EVERYWHERE],
    "dropout": [REPLICATED, "lora_dropout=0.3"],
    "past_frozen_blocks": ["lora_targets=embed,v", "train_layers=1"],
    "head_alone": ["lora_targets=head"],
}
# With only the head learning, no block has weight gradients to defer.
PAIRS = [(name, plan) for name in VARIANTS for plan in PLANS if (name, plan) != ("head_alone", "stages")]
NARROW = {"bf16": ["precision=bf16"], "fp16": ["precision=fp16", "memory_efficient=true"]}


@pytest.fixture(scope="module")
def runs(hardware, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model, data = families.make_model(folder / "model", "qwen3"), oracle.make_data(folder / "data", 3 * SAMPLES)
    devices = "devices=" + ",".join(f"{device}@1GiB" for device in hardware[:2])
    base = [devices, *oracle.settings(model, data, SAMPLES, UPDATES), "lora_rank=2", "lr=0.01"]
    plans = {name: write_plan(folder / f"{name}.yaml", ranks, micro_batch_size=2) for name, ranks in PLANS.items()}
    cases = {f"{name}-{plan}": [plans[plan], *VARIANTS[name]] for name, plan in PAIRS}
    replicas = [rank(U, replica=index) for index in range(2)]
    cases["everywhere-replicas"] = [
        write_plan(folder / "replicas.yaml", replicas, [{"samples": 3}, {"samples": 1}]),
        EVERYWHERE,
    ]
    cases |= {name: [plans["shares"], *VARIANTS["dropout"], *words] for name, words in NARROW.items()}
    cases["no_dropout"] = [plans["one_worker"], REPLICATED]
    cases = {name: Case([*base, *words], watch=True) for name, words in cases.items()}
    noisy = [*base, plans["shares"], EVERYWHERE, "lora_dropout=0.3"]
    cases["other_card"] = Case(noisy, ("other_card",), watch=True)
    return run_cases(folder / "runs", 2, cases)


@pytest.mark.parametrize("name", [*(f"{x}-{plan}" for x, plan in PAIRS if plan != "one_worker"), "everywhere-replicas"])
def test_every_split_learns_as_one_worker_does(runs, name):
    run, alone = runs[name], runs[f"{name.partition('-')[0]}-one_worker"]
    assert run.losses == pytest.approx(alone.losses, rel=TOLERANCE)
    assert all(each.any() for each in alone.gradients(UPDATES - 1).values())
    assert worst_error(run.gradients(UPDATES - 1), alone.gradients(UPDATES - 1)) < TOLERANCE
    assert nccl_rules.check(run.calls) > 0
    for peak, planned in zip(run.updates[-1]["peak_bytes"], run.plan["ranks"]):
        assert peak <= planned["peak_bytes"]


def test_the_setting_turns_dropout_on(runs):
    assert worst_error(runs["dropout-one_worker"].gradients(1), runs["no_dropout"].gradients(1)) > 0.1


@pytest.mark.parametrize("name", NARROW)
def test_16_bit_types_follow_fp32(runs, name):
    assert runs[name].losses[0] == pytest.approx(runs["dropout-shares"].losses[0], rel=5e-3)
    assert len(runs[name].losses) == UPDATES


def test_ranks_that_draw_differently_hold_the_same_stream_and_adapters(runs):
    first, second = runs["other_card"].ranks
    assert first.stream_digest == second.stream_digest != ""
    assert first.shared_digests == second.shared_digests
