"""Frozen blocks, LoRA and the other optimizers give one plain process's result on any split."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize

from mpipe.model import TensorSpec
from mpipe.model.decoder.lora import WithFreshAdapters
from tests.runtime.test_equivalence import THREE_TWO, TOLERANCE, U, pair
from tests.support import nccl_rules, oracle
from tests.support.plans import rank, write_plan
from tests.support.workers import Case, run_cases

pytestmark = pytest.mark.slow

RANK, ALPHA, LR = 3, 5.0, 0.05
IDLE = rank([])
WHOLE_MATRICES = {
    "pipeline": ([rank(U[:2]), rank(U[2:6], recompute=U[2:6]), rank(U[6:])], [{"overlap": True}]),
    "offloaded": ([rank(U[:5], stream=U[1:5]), rank(U[5:], offload_optimizer=U[5:]), IDLE], [{"group_size": 2}]),
    "replicas": ([rank(U), IDLE, rank(U, replica=1)], [{"state_share": 0}, {"state_share": 1}]),
}
LAYOUTS = WHOLE_MATRICES | {"partners": ([*pair(U[:7], THREE_TWO, stream=U[4:7]), rank(U[7:])], [{}])}
SGD = ["optimizer=sgd", "momentum=0.9", "weight_decay=0"]
TUNINGS = {
    "train_layers": [*SGD, "train_layers=1"],
    "lora": [*SGD, f"lora_rank={RANK}", f"lora_alpha={ALPHA}", "train_layers=2", "lora_targets=q,v,out,up,down"],
    "nag": ["optimizer=nag", "momentum=0.9", "weight_decay=0"],
}
ADAFACTOR = ["optimizer=adafactor", "beta1=0.5", "lr=2e-3"]
# By LoRA's name: the module of `transformers`, and which third of its outputs.
MODULES = {"q": ("attn.c_attn", 0), "v": ("attn.c_attn", 2), "out": ("attn.c_proj", None)}
MODULES |= {"up": ("mlp.c_fc", None), "down": ("mlp.c_proj", None)}


class Adapter(torch.nn.Module):
    """For a weight of [inputs, outputs]. Only the first draw of the factors is taken from mpipe."""

    def __init__(self, unit, name, third, shape):
        super().__init__()
        self.is_inward, self.third = name in ("q", "v", "up"), third
        height = oracle.DIM if third is not None else shape[self.is_inward]
        source = WithFreshAdapters(None, oracle.SEED)
        self.names = [f"{unit}.lora_{name}_{factor}" for factor in ("rows", "columns")]
        specs = [TensorSpec(n, n.split(".")[-1], s) for n, s in zip(self.names, [(height, RANK), (RANK, oracle.DIM)])]
        self.factors = torch.nn.ParameterList(source.read(spec, range(spec.shape[0])) for spec in specs)

    def forward(self, weight):
        change = ALPHA / RANK * self.factors[0] @ self.factors[1]
        change = change.T if self.is_inward else change
        if self.third is not None:
            change = F.pad(change, (self.third * oracle.DIM, (2 - self.third) * oracle.DIM))
        return weight + change


def train_plainly(folder, data, tuning, batches):
    """Returns the loss and norm of each update, and the final weights or adapters."""
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(folder, attn_implementation="eager").requires_grad_(tuning == "nag")
    model.transformer.h[-1].requires_grad_(tuning != "lora")
    adapters = []
    for layer in (1, 2) if tuning == "lora" else ():
        for name, (path, third) in MODULES.items():
            module = model.transformer.h[layer].get_submodule(path)
            adapters.append(Adapter(f"{path.split('.')[0]}.{layer}", name, third, module.weight.shape))
            parametrize.register_parametrization(module, "weight", adapters[-1])
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.SGD(learning, LR, momentum=0.9, nesterov=tuning == "nag"), []
    tokens = torch.from_numpy(np.fromfile(data / "train.bin", np.uint16).astype(np.int64))
    for _ in range(batches):  # Every update takes the whole of the data, so the order does not matter.
        rows = [tokens[start : start + oracle.LENGTH + 1] for start in range(0, len(tokens) - 1, oracle.LENGTH)]
        total = sum(F.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum") for row in rows)
        optimizer.zero_grad()
        (total / (len(tokens) - 1)).backward()
        losses.append((total.item() / (len(tokens) - 1), torch.nn.utils.clip_grad_norm_(learning, oracle.CLIP).item()))
        optimizer.step()
    if tuning == "lora":
        return losses, {name: factor.detach() for each in adapters for name, factor in zip(each.names, each.factors)}
    return losses, oracle.in_mpipe_layout({name: parameter.detach() for name, parameter in model.named_parameters()})


@pytest.fixture(scope="module")
def results(hardware, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    model, data = oracle.make_model(folder / "model"), oracle.make_data(folder / "data", samples=5)
    base = [
        *oracle.settings(model, data, batch_size=5),
        f"lr={LR}",
        "devices=" + ",".join(f"{d}@1GiB" for d in hardware[:3]),
    ]
    plans = {name: write_plan(folder / f"{name}.yaml", *layout) for name, layout in LAYOUTS.items()}
    cases = {f"{tuning}_{name}": [*words, plan] for tuning, words in TUNINGS.items() for name, plan in plans.items()}
    cases |= {f"adafactor_{name}": [*ADAFACTOR, plan] for name, plan in plans.items()}
    cases["adafactor_alone"] = [*ADAFACTOR, "stages=1", "replicas=1"]
    for tuning, words in {"adafactor": ADAFACTOR, "lora": TUNINGS["lora"]}.items():
        stopped = [*words, f"save_dir={folder / f'{tuning}_resumed'}"]
        cases[f"{tuning}_stopped"] = [*stopped, plans["offloaded"], "max_update=2"]
        cases[f"{tuning}_resumed"] = [*stopped, plans["pipeline"]]
    cases["other_rank"] = [*cases["lora_resumed"], "lora_rank=4"]
    cases["other_optimizer"] = [*cases["adafactor_resumed"], "optimizer=adam"]
    cases["merged"] = [
        f"finetune_from_model={folder / 'lora_pipeline'}",
        "validate_at_start=true",
        "max_update=1",
        plans["partners"],
    ]
    runs = run_cases(folder, 3, {name: Case([*base, *words]) for name, words in cases.items()})
    return runs, {tuning: train_plainly(model, data, tuning, batches=4) for tuning in TUNINGS}


@pytest.mark.parametrize("name", [*(f"{tuning}-{layout}" for tuning in TUNINGS for layout in LAYOUTS), "lora-resumed"])
def test_losses_norms_and_weights_match_one_plain_process(results, name):
    run, (trace, weights) = results[0][name.replace("-", "_")], results[1][name.split("-")[0]]
    assert trace[-1][0] < trace[0][0] - 0.01
    for line, expected in zip(run.updates, trace, strict=True):
        assert (line["loss"], line["grad_norm"]) == pytest.approx(expected, rel=TOLERANCE)
    stored = oracle.stored_tensors(run.folder)
    assert oracle.worst_error({name: stored[name] for name in weights}, weights) < TOLERANCE
    assert nccl_rules.check(run.calls) > 0


@pytest.mark.parametrize("layout", [*WHOLE_MATRICES, "resumed"])
def test_adafactor_gives_the_same_result_under_any_split(results, layout):
    run, alone = results[0][f"adafactor_{layout}"], results[0]["adafactor_alone"]
    assert run.losses == pytest.approx(alone.losses, rel=1e-5)
    # The keys' bias has no gradient but rounding noise, which Adafactor scales up. It cannot affect the loss.
    ours, theirs = (oracle.stored_tensors(each.folder) for each in (run, alone))
    for tensors, layer in product((ours, theirs), range(oracle.LAYERS)):
        tensors[f"attn.{layer}.in_bias"].view(oracle.HEADS, 3, -1)[:, 1] = 0
    assert oracle.worst_error(ours, theirs) < TOLERANCE


def test_starting_from_a_lora_run_merges_its_adapters(results):
    merged, adapted = results[0]["merged"], results[0]["lora_pipeline"]
    assert merged.lines[0]["valid_loss"] == pytest.approx(adapted.lines[-1]["valid_loss"], rel=1e-5)
    assert not any("lora" in name for name in oracle.stored_tensors(merged.folder))


def test_stages_before_the_first_that_learns_get_no_gradients(results):
    def into_rank_0(name):
        return sum(call[:2] == ("transfer", (1, 0)) for call in results[0][name].calls[0])

    assert into_rank_0("nag_pipeline") - into_rank_0("train_layers_pipeline") == 4 * 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adafactor_partners", "optimizer=adafactor needs them whole"),
        ("other_rank", "lora_rank was 3 and is now 4"),
        ("other_optimizer", "the optimizer was adafactor and is now adam"),
    ],
)
def test_what_cannot_work_is_refused(results, name, message):
    assert message in results[0][name].error
