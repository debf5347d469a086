"""The Python interface as a user calls it."""

import copy
import json
import re
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mpipe
from mpipe.hardware.cpu import CpuDevice
from tests.support import families, oracle, own_layers
from tests.support.commands import run, torchrun
from tests.support.own_layers import Apply
from tests.support.workers import ROOT, Run

DATA = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randn(8, 4))
IN_CHECKOUT = ["env", f"PYTHONPATH={ROOT}"]


def test_importing_mpipe_and_asking_for_help_load_no_torch(tmp_path):
    code = "import sys, mpipe, mpipe.cli; mpipe.cli.main(['train', '--help']); sys.exit('torch' in sys.modules)"
    assert run([*IN_CHECKOUT, sys.executable, "-c", code], tmp_path).returncode == 0


@pytest.mark.slow
def test_the_example_learns_under_torchrun_and_carries_on_under_python(tmp_path):
    script = ROOT / "launch" / "own_layers.py"
    first = run([*IN_CHECKOUT, *torchrun()[:-1], script, "devices=cpu,cpu", "stages=2", "max_update=30"], tmp_path)
    assert first.returncode == 0, first.stderr
    assert first.stdout.count("Accuracy") == 1 and "samples/s" in first.stdout and "ppl" not in first.stdout
    second = run([*IN_CHECKOUT, sys.executable, script, "devices=cpu"], tmp_path)
    assert int(re.search(r"Accuracy: (\d+)", second.stdout)[1]) > 80, second.stderr
    assert [line["update"] for line in Run(tmp_path / "runs" / "chirps", []).updates] == list(range(1, 61))


@pytest.mark.slow
def test_a_script_may_train_twice_even_if_started_by_one_that_has_trained(tmp_path):
    data = torch.utils.data.TensorDataset(torch.ones(2, 4), torch.ones(2, 4))
    layers, own = torch.nn.Sequential(torch.nn.Linear(4, 4)), tmp_path / "own"
    mpipe.fit(layers, torch.nn.MSELoss(), data, devices="cpu", batch_size=2, max_update=1, save_dir=own)
    (tmp_path / "twice.py").write_text(
        "import os, torch, mpipe\n"
        "data = torch.utils.data.TensorDataset(torch.ones(8, 4), torch.ones(8, 4))\n"
        "for n in (1, 2):\n"
        "    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))\n"
        "    mpipe.fit(layers, torch.nn.MSELoss(), data, devices='cpu,cpu', replicas=2, batch_size=2, update_freq=2,\n"
        "              max_update=n, save_dir=f'run{n}-{os.getpid()}')\n"
        "print('the end')\n"
    )
    done = run([*IN_CHECKOUT, sys.executable, "twice.py"], tmp_path)
    assert (done.returncode, done.stdout.count("the end")) == (0, 1), done.stderr
    assert [len(Run(folder, []).updates) for folder in sorted(tmp_path.glob("run*"))] == [1, 2]


def test_one_device_trains_in_this_process_and_leaves_it_as_it_was(tmp_path):
    given, settings = own_layers.oddities(), dict(word.split("=") for word in own_layers.SETTINGS)
    before = copy.deepcopy(given.layers.state_dict()), signal.getsignal(signal.SIGINT), torch.get_rng_state()
    folder = mpipe.fit(*given[:3], collate=given.collate, shuffle=False, devices="cpu", save_dir=tmp_path, **settings)
    assert all(torch.equal(tensor, before[0][name]) for name, tensor in given.layers.state_dict().items())
    assert signal.getsignal(signal.SIGINT) == before[1] and torch.equal(torch.get_rng_state(), before[2])
    assert Run(folder, []).losses == pytest.approx(own_layers.train_reference(given).losses, rel=1e-4)
    loaded = mpipe.load(folder, given.layers)
    assert loaded[0].weight is loaded[9].weight
    with pytest.raises(mpipe.UserError, match="own layers"):
        mpipe.load(folder)


def _by_closure():
    inner = nn.Linear(4, 4)
    return Apply(lambda _, x: inner(x), inner=inner)


def _learning_loss():
    temperature = nn.Parameter(torch.ones(()))
    return lambda output, targets: F.mse_loss(output * temperature, targets)


def test_data_with_a_generator_of_its_own_keeps_its_targets_and_drop_last_spares_batch_norm(tmp_path):
    generator = torch.Generator()

    def fresh(rows):
        inputs = torch.randn(len(rows), 4, generator=generator)
        return inputs, inputs[:, :1]

    arguments = ([nn.Linear(4, 1), nn.BatchNorm1d(1)], F.mse_loss, range(129), range(8))
    settings = {"collate": fresh, "batch_size": 64, "lr": 0.1, "max_update": 40, "devices": "cpu", "save_dir": tmp_path}
    with pytest.raises(ValueError, match="more than 1 value") as caught:
        mpipe.fit(*arguments, **settings)
    assert "layer.1 (BatchNorm1d)" in caught.value.__notes__[0]
    mpipe.fit(*arguments, **settings, drop_last=True, validate_interval=0, save_interval=0, save_interval_updates=40)
    assert Run(tmp_path, []).losses[-1] < 0.1 and {line["tokens"] for line in Run(tmp_path, []).updates} == {64}
    assert mpipe.load(tmp_path / "best", arguments[0])[1].num_batches_tracked == 40


def _shared_norm():
    norm = nn.BatchNorm1d(4)
    return [norm, nn.Linear(4, 4), norm]


@pytest.mark.parametrize(
    ("layers", "changes", "message"),
    [
        (nn.Linear(4, 4), {}, "Linear has a forward of its own"),
        ([nn.Linear(4, 4), "relu"], {}, "layer.1 is a str"),
        ([nn.LazyLinear(4)], {}, r"weight of layer.0 \(LazyLinear\) has no shape"),
        ([nn.Linear(4, 4).half()], {}, r"layer.0 \(Linear\) is torch.float16"),
        ([nn.Linear(4, 4, device="meta")], {}, "meta device"),
        ([nn.Embedding(4, 4, sparse=True)], {}, "layer.0 has sparse gradients"),
        ([nn.ReLU()], {}, "No layer has a parameter"),
        ([Apply(lambda _, x: {"x": x}), nn.Linear(4, 4)], {}, r"layer.0 \(Apply\) returns a dict"),
        ([nn.Linear(4, 4), nn.LSTM(4, 4), nn.ReLU()], {}, r"layer.1 \(LSTM\) returns a tuple"),
        ([nn.Linear(4, 4), _by_closure()], {}, r"layer.1 \(Apply\) or the loss uses a weight"),
        ([nn.Linear(4, 4)], {"loss": _learning_loss()}, "or the loss uses a weight"),
        (_shared_norm(), {}, r"layer.0 \(BatchNorm1d\) changes buffers that layer.2"),
        ([nn.Linear(4, 4)], {"loss": nn.MSELoss(reduction="none")}, "must be one number"),
        ([nn.Linear(4, 4)], {"data": iter([])}, "cannot be resumed"),
        ([nn.Linear(4, 4)], {"collate": torch.tensor([0]).add, "data": [1], "batch_size": None}, "Set batch_size"),
        ([nn.Linear(4, 4)], {"collate": lambda rows: {"x": rows}}, r"must be \(inputs, targets\)"),
        ([nn.Linear(4, 4)], {"lora_rank": 4}, "lora_rank is a setting of mpipe's own decoder"),
        ([nn.Linear(4, 4)], {"learning_rat": 4}, "Unknown setting"),
    ],
)
def test_what_cannot_work_is_refused_naming_the_layer(tmp_path, layers, changes, message):
    arguments = {"loss": F.mse_loss, "data": DATA, "batch_size": 4, "max_update": 1, "devices": "cpu"} | changes
    with pytest.raises(mpipe.UserError, match=message):
        mpipe.fit(layers, save_dir=tmp_path, **arguments)


def test_a_layers_own_error_says_which_layer_it_was(tmp_path):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        mpipe.fit(
            [nn.Linear(4, 5), nn.Linear(4, 4), nn.ReLU()],
            F.mse_loss,
            DATA,
            batch_size=4,
            devices="cpu",
            save_dir=tmp_path,
        )
    assert "layer.1 (Linear)" in caught.value.__notes__[0]


@pytest.mark.slow
def test_training_planning_and_loading_are_one_call_each(tmp_path, capsys):
    model, data = oracle.make_model(tmp_path / "model"), oracle.make_data(tmp_path / "data")
    settings = dict(word.split("=") for word in oracle.settings(model, data))
    folder = mpipe.train(**settings, devices=["cpu"], save_dir=tmp_path / "run")
    assert "update 4/4" in capsys.readouterr().out
    ids = torch.from_numpy(oracle.np.fromfile(data / "val.bin", "uint16").astype("int64"))
    loaded, rows = mpipe.load(folder), [ids[start : start + oracle.LENGTH + 1] for start in range(0, 35, oracle.LENGTH)]
    total = sum(F.cross_entropy(loaded(row[None, :-1])[0], row[1:], reduction="sum") for row in rows)
    assert total.item() / 35 == pytest.approx(
        json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]
    )
    assert mpipe.plan("gpt2", devices="rtx-3090")["parameters"] == 124_439_808
    with pytest.raises(mpipe.UserError, match=r"missing.txt does not exist"):
        mpipe.train("tiny", data="missing.txt")


def test_a_loaded_model_has_the_logits_and_gradients_of_transformers(tmp_path):
    folder, ids = families.make_model(tmp_path, "llama3_tied_wide_heads"), families.random_ids(2, 9)
    ours, theirs = mpipe.load(folder), families.load_reference(folder)
    for logits in (ours(ids), theirs(ids).logits):
        logits.square().mean().backward()
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.units[0].tokens.grad, theirs.model.embed_tokens.weight.grad, atol=1e-5, rtol=1e-4)


def equal_layers(count=10):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(count)))


@pytest.mark.parametrize(("devices", "counts"), [("cpu@8MiB,cpu@4MiB", [7, 3]), (["cpu@4MiB", "cpu@8MiB"], [3, 7])])
def test_the_balance_respects_unequal_budgets_in_the_order_given(devices, counts):
    assert mpipe.balance(equal_layers(), torch.randn(4, 256), devices) == counts


@pytest.fixture
def clock(monkeypatch):
    """Each element that a module puts out takes a microsecond, whatever else the machine is doing."""
    clock = SimpleNamespace(seconds=0.0)

    def tick(module, inputs, output):
        clock.seconds += 1e-6 * output.numel()

    monkeypatch.setattr(CpuDevice, "mark_time", lambda device: clock.seconds)
    with nn.modules.module.register_module_forward_hook(tick):
        yield clock


def test_the_balance_follows_time_where_there_is_room(clock):
    def slow(self, x):
        clock.seconds += 1
        return x + 1

    model = nn.Sequential(*equal_layers(3), Apply(slow), Apply(slow))
    assert mpipe.balance(model, torch.randn(4, 256), [torch.device("cpu")] * 2) == [4, 1]


def test_no_stage_begins_by_writing_to_its_input_and_the_last_has_room_for_a_loss(clock):
    model = nn.Sequential(nn.Linear(16, 16), nn.Identity(), nn.ReLU(inplace=True), nn.Linear(16, 4096))
    assert mpipe.balance(model, torch.randn(64, 16), "cpu,cpu") == [3, 1]
    with pytest.raises(mpipe.UserError, match="No balance fits"):
        mpipe.balance(model, torch.randn(64, 16), "cpu@1MiB,cpu@13MiB", chunks=8)
    with pytest.raises(mpipe.UserError, match=r"layer.2 \(Identity\) appears twice"):
        mpipe.balance(nn.Sequential(model[0], model[1], model[1]), torch.randn(64, 16), "cpu,cpu")


def test_a_balance_that_cannot_be_is_refused():
    sample, tied = torch.randn(4, 256), equal_layers(3)
    tied[2][0].weight = tied[0][0].weight
    with pytest.raises(mpipe.UserError, match=r"The nearest, \[7, 3\], needs"):
        mpipe.balance(equal_layers(), sample, "cpu@4MiB,cpu@2MiB")
    assert sum(mpipe.balance(equal_layers(), sample, "cpu@4MiB,cpu@2MiB", bytes_per_parameter=8)) == 10
    with pytest.raises(mpipe.UserError, match=r"layer.0 \(Sequential\) shares weights"):
        mpipe.balance(tied, sample, "cpu,cpu")
    with pytest.raises(mpipe.UserError, match="1 layers for 2 devices"):
        mpipe.balance(equal_layers(1), sample, "cpu,cpu")


def test_a_pipe_with_that_balance_matches_plain_pytorch(hardware):
    inputs, plain = torch.randn(16, 256), equal_layers()
    devices = [f"{device}@{size + 60 * (device != 'cpu')}MiB" for device, size in zip(hardware, (8, 4))]
    pipe = mpipe.pipe(copy.deepcopy(plain), inputs[:4], devices, chunks=4)
    losses = []
    for model, device in ((plain, "cpu"), (pipe, hardware[0])):
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-5)
        for _ in range(4):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(inputs.to(device)).cpu(), inputs)).backward()
            optimizer.step()
            losses.append(loss.item())
    assert len(pipe.balance) == 2 and losses[4:] == pytest.approx(losses[:4], rel=1e-5)
    weights = [{index: each.detach().cpu() for index, each in enumerate(model.parameters())} for model in (pipe, plain)]
    assert oracle.worst_error(*weights) < 1e-4


def test_the_fairscale_example_runs(capsys):
    from launch import fairscale_pipe

    fairscale_pipe.main("cpu@9600KiB,cpu@4400KiB")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert re.match(r"balance: \[[6-8], [2-4]\]", output) and losses[-1] < losses[0] / 2


def _experiment(**changes):
    inputs = torch.arange(64.0).view(16, 4).sin()
    data = torch.utils.data.TensorDataset(inputs, changes.pop("targets", lambda x: x)(inputs))
    layers = [nn.Sequential(nn.Linear(4, 4), changes.pop("activation", nn.ReLU)())]
    return {"layers": layers, "loss": F.mse_loss, "data": data, "batch_size": 4, "devices": "cpu"} | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": lambda x: x.flip(0)}, "the data has other values"),
        ({"activation": nn.Tanh}, "layer.0 was Sequential Linear ReLU and is now Sequential Linear Tanh"),
        ({"loss": F.l1_loss}, "the loss was mse_loss and is now l1_loss"),
    ],
)
def test_another_experiment_of_the_same_sizes_does_not_resume_a_run(tmp_path, changes, message):
    mpipe.fit(**_experiment(), max_update=1, save_dir=tmp_path)
    with pytest.raises(mpipe.UserError, match=f"holds a different run: {message}"):
        mpipe.fit(**_experiment(**changes), max_update=2, save_dir=tmp_path)
    mpipe.fit(**_experiment(batch_size=2), max_update=2, save_dir=tmp_path)  # Its initial weights are others.
    assert len(Run(tmp_path, []).updates) == 2


def test_data_with_a_generator_of_its_own_still_resumes(tmp_path):
    generator = torch.Generator()

    def noisy(rows):
        inputs, targets = torch.utils.data.default_collate(rows)
        return inputs + torch.randn(inputs.shape, generator=generator), targets

    for updates in (1, 2):
        mpipe.fit(**_experiment(collate=noisy), max_update=updates, save_dir=tmp_path)
    assert len(Run(tmp_path, []).updates) == 2


@pytest.mark.timeout(120)
def test_with_no_rate_and_no_end_it_takes_one_epoch_at_a_usual_rate_and_says_so(tmp_path, capsys):
    mpipe.fit(**_experiment(), save_dir=tmp_path)
    assert [line["lr"] for line in Run(tmp_path, []).updates] == [1e-3] * 4
    said = capsys.readouterr().out
    assert "No lr was given" in said and "ends after one epoch" in said


def test_layers_that_start_with_nan_are_not_said_to_have_diverged(tmp_path):
    given = _experiment()
    given["layers"][0][0].bias.data[0] = torch.nan
    with pytest.raises(mpipe.UserError, match=r"lr is not the cause\. Check the data and the starting model"):
        mpipe.fit(**given, max_update=1, save_dir=tmp_path)
