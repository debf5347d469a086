"""What CUDA, NCCL and torchrun need, as far as that shows without a card."""

import os
import platform
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mpipe.distributed import link_check, nccl
from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.link_check import LinkError, try_links
from mpipe.errors import PeerLostError
from mpipe.hardware.devices import prepare_cuda_environment, process_settings_restored
from mpipe.hardware.specs import DeviceSpec
from tests.support.commands import run, torchrun
from tests.support.workers import ROOT


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ, clear=True):
        yield os.environ


@pytest.mark.parametrize(
    ("release", "expands"), [("6.8.0-45-generic", True), ("5.15.167.4-microsoft-standard-WSL2", False)]
)
def test_the_defaults_suit_containers_and_wsl2(environment, monkeypatch, release, expands):
    monkeypatch.setattr(platform, "release", lambda: release)
    prepare_cuda_environment()
    assert (environment["NCCL_CUMEM_HOST_ENABLE"], "PYTORCH_CUDA_ALLOC_CONF" in environment) == ("0", expands)
    environment["NCCL_CUMEM_HOST_ENABLE"] = "1"
    prepare_cuda_environment()
    assert environment["NCCL_CUMEM_HOST_ENABLE"] == "1"


def test_ranks_on_one_card_pass_for_two_hosts_only_when_asked(environment):
    assert nccl.identify_card("card", 0) == nccl.identify_card("card", 1) and "NCCL_HOSTID" not in environment
    environment[nccl.ONE_CARD_VARIABLE] = "1"
    (one, host), (other, other_host) = ((nccl.identify_card("card", n), environment["NCCL_HOSTID"]) for n in (0, 1))
    assert (one != other, host != other_host, environment["NCCL_SOCKET_IFNAME"]) == (True, True, "lo")
    assert nccl.identify_card(None, 2) is None


def test_torch_is_kept_from_aborting_on_nccls_errors_whatever_torchrun_has_set(environment):
    environment[variable := "TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    with (
        mock.patch.object(dist, "new_group", lambda *_: environment[variable]),
        mock.patch.object(nccl, "has_been_used"),
    ):
        assert (nccl.new_group((0, 1)), environment[variable]) == ("0", "1")


def try_link(attempt, is_nccl=True):
    world = SimpleNamespace(rank=0, heartbeat=Heartbeat(), gather=lambda value: [value])
    return try_links(world, mock.Mock(), [(0, 1)], lambda _: attempt(world.heartbeat), lambda _: is_nccl)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (dist.DistBackendError("NCCL error in: x\nncclRemoteError: a remote process exited"), "ncclRemoteError"),
        (dist.DistNetworkError("Connection reset by peer"), "reset by peer"),
        (torch.AcceleratorError("CUDA error: peer mapping failed\nCompile with TORCH_USE_CUDA_DSA"), "peer mapping"),
    ],
)
def test_every_failure_of_nccl_leads_to_a_fallback(error, reason):
    def attempt(heartbeat):
        with heartbeat.waiting("sending"):
            raise error

    with pytest.raises(LinkError, match=f"failed .*{reason}") as caught:
        try_link(attempt)
    assert caught.value.over_nccl


def test_a_rank_that_gloo_has_lost_is_no_fault_of_the_link():
    with pytest.raises(PeerLostError):
        try_link(mock.Mock(side_effect=PeerLostError()), is_nccl=False)


@pytest.mark.slow
def test_a_cold_start_gets_longer_than_a_stalled_transfer(monkeypatch):
    monkeypatch.setattr(link_check, "DEADLINE_SECONDS", 1.0)
    monkeypatch.setattr(link_check, "_COLD_START_DEADLINES", 60)
    assert try_link(lambda heartbeat: time.sleep(1.5)) == {(0, 1): None}
    with pytest.raises(LinkError, match="stalled for 1 s"):
        try_link(lambda heartbeat: (heartbeat.beat(), time.sleep(30)))
    monkeypatch.setattr(link_check, "_COLD_START_DEADLINES", 2)
    with pytest.raises(LinkError, match="stalled for 2 s"):
        try_link(lambda heartbeat: time.sleep(30))


@pytest.mark.slow
def test_several_machines_get_time_to_save_even_where_torch_fixes_30_seconds(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch.distributed.run as run\n"
        "from torch.distributed.elastic.multiprocessing.api import PContext, SubprocessContext\n"
        "SubprocessContext._close = lambda self, death_sig, timeout: print(timeout)\n"
        "def main():\n"
        "    context = object.__new__(SubprocessContext)\n"
        "    context._tail_logs = []\n"
        "    context.filtered_stdout = context.filtered_stderr = context._stdout_tail = context._stderr_tail = None\n"
        "    context.close(15)  # As torch 2.11 calls it.\n"
        "run.main = main\n"
    )
    given = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "NNODES": "1", "NODE_RANK": "0"}
    environment = os.environ | given | {"MASTER_ADDR": "127.0.0.1"}
    assert subprocess.check_output([ROOT / "launch" / "multinode.sh"], env=environment, timeout=120) == b"1800\n"


def test_a_callers_card_is_uncapped_afterwards():
    cuda = mock.MagicMock()
    cuda.get_per_process_memory_fraction.return_value = 0.75
    with mock.patch.object(torch, "cuda", cuda), process_settings_restored(DeviceSpec("cuda:1", "cuda", 1)):
        torch.backends.cuda.enable_cudnn_sdp(False)
    cuda.set_per_process_memory_fraction.assert_called_once_with(0.75, 1)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_a_script_gets_its_threads_policy_back(tmp_path):
    (tmp_path / "script.py").write_text(
        "import contextlib, os, psutil, torch, mpipe\n"
        "data = [(torch.ones(2), torch.ones(2))] * 4\n"
        "options = dict(devices='cpu,cpu', batch_size=2, lr=0.1, max_update=1, no_save=True)\n"
        "mpipe.fit([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], torch.nn.MSELoss(), data, **options)\n"
        "policies = set()\n"
        "for thread in psutil.Process().threads():\n"
        "    with contextlib.suppress(ProcessLookupError):\n"
        "        policies.add(os.sched_getscheduler(thread.id))\n"
        "print(f'policies {policies}')\n"  # One write, since both workers share the pipe.
    )
    done = run([*torchrun("--nproc-per-node=2")[:-1], "script.py"], tmp_path)
    assert done.stdout.count(f"policies {{{os.sched_getscheduler(0)}}}") == 2, done.stdout + done.stderr
