"""The processes' resident sizes, as the system reports them, against the plan's figure for the host."""

import sys

import pytest

from tests.support import oracle
from tests.support.commands import MPIPE, run
from tests.support.plans import rank, units, write_plan
from tests.support.workers import Run

pytestmark = pytest.mark.slow

DIM, LAYERS = 512, 10
U = units(LAYERS)
UNIT_BYTES = 16 * 8 * DIM**2


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host_memory")
    data = oracle.make_data(folder / "data", samples=8, vocab=512)
    words = [
        *("arch=gpt2", f"decoder_layers={LAYERS}", f"decoder_embed_dim={DIM}", "decoder_attention_heads=8"),
        *("vocab_size=512", "max_target_positions=16", "tokens_per_sample=16", "batch_size=2", "lr=1e-4"),
        *(f"data={data}", "devices=cpu@160MiB", "save_interval_updates=1", "keep_interval_updates=1", "save_dir=run"),
        write_plan(folder / "plan.yaml", [rank(U, stream=U[1:13], offload_optimizer=U[13:-1])]),
    ]
    launches = []
    for updates in (2, 5):
        done = run([*MPIPE, "train", *words, f"max_update={updates}"], folder)
        assert done.returncode == 0, done.stderr
        trained = Run(folder / "run", [])
        launches.append((trained.plan, [line["host_peak_bytes"][0] for line in trained.updates]))
    return launches


def test_the_resident_size_is_as_predicted(runs):
    plan, peaks = runs[0]
    (entry,) = plan["ranks"]
    tensors = entry["offloaded_bytes"] + entry["peak_bytes"]
    assert entry["offloaded_bytes"] > 400e6
    assert peaks[-1] == pytest.approx(plan["host_bytes"], abs=0.1 * tensors)


def test_resuming_and_saving_take_no_more_than_a_fresh_run_and_one_unit(runs):
    (_, (before_any_save, _)), (_, peaks) = runs
    assert len(peaks) == 5  # The fresh run's two updates, and three after resuming.
    assert max(peaks) <= before_any_save + UNIT_BYTES


def test_products_of_many_shapes_leave_little_behind(tmp_path):
    """oneDNN is what keeps something for each shape, so it multiplies here even if this processor would not use it."""
    script = """if True:
        from dataclasses import replace

        import torch
        from mpipe.hardware import devices
        from mpipe.hardware import host
        from mpipe.ops.products import matmul_nt

        traits = devices.open_device(devices.local_devices("cpu")[0], 1, None).traits
        kernels = replace(traits.kernels("fp32"), onednn=torch.backends.mkldnn.is_available())
        sizes = []
        for tokens in range(256, 556):
            matmul_nt(torch.ones(tokens, 256), torch.ones(512, 256), None, torch.float32, kernels)
            host.release_freed_memory()
            sizes.append(host.resident_bytes())
        print(sizes[-1] - sizes[100])
    """
    assert int(run([sys.executable, "-c", script], tmp_path).stdout) < 16 * 2**20
