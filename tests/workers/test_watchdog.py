"""No silent hang: a rank that dies, freezes or stands still ends the job by name, and slow work does not."""

import gc
import json
import os
import re
import signal
import sys
import time
from unittest import mock

import pytest

from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.world import RankInfo
from mpipe.workers.watchdog import PeerState, Status, Watchdog, find_failure
from tests.support import oracle
from tests.support.commands import MPIPE, faulty_workers, free_port, launched, run, torchrun
from tests.support.plans import rank, units, write_plan
from tests.support.workers import ROOT, Run

U = units(oracle.LAYERS)
TWO = "devices=cpu@24MiB,cpu@11MiB"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watchdog")
    model, data = oracle.make_model(folder / "model"), oracle.make_data(folder / "data")
    plan = write_plan(folder / "plan.yaml", [rank(U[:4]), rank(U[4:])])
    return [*oracle.settings(model, data, updates=8), "save_dir=run", TWO, plan], oracle.train_reference(
        model, data, updates=8
    )


def peer(rank, idle=0.0, may_wait=False, has_left=False, **found):
    about = {"name": f"Rank {rank}", "action": f"place {rank}", "tick": 1, "machine": 0, "pid": 1, "cause": None}
    return PeerState(Status(idle_seconds=idle, may_wait=may_wait, has_left=has_left, **about), **found)


@pytest.mark.parametrize(
    ("other", "failure"),
    [
        (peer(1), None),
        (peer(1, 9, True), None),
        (peer(1, 10), "Rank 1 has made no progress for 10 s, in place 1"),
        (peer(1, 10, True), "a link or a card has stalled.*\n  Rank 0: place 0\n  Rank 1: place 1"),
        (peer(1, silent_seconds=10), "Rank 1 has not answered"),
        (peer(1, is_dead=True), "Rank 1 has died. It was last seen in place 1"),
    ],
)
def test_a_rank_that_waits_is_never_blamed_for_the_one_that_it_waits_for(other, failure):
    found = find_failure({0: peer(0, 9999, may_wait=True), 1: other}, 10, 10)
    assert found is None if failure is None else re.search(failure, found)


def test_a_rank_that_has_finished_is_not_missed():
    assert find_failure({0: peer(0), 1: peer(1, has_left=True, is_dead=True, silent_seconds=99)}, 10, 10) is None


@pytest.mark.parametrize(("idle", "looks"), [(0.0, 0), (200.0, 1)])
def test_the_main_threads_stack_is_read_only_when_it_has_stood_still_and_with_no_collector_running(idle, looks):
    """Reading it while it runs has crashed Python 3.11."""
    dog = Watchdog(mock.Mock(exchange=lambda own: [own]), Heartbeat(), RankInfo(), "cpu", 300)
    with dog._lock, mock.patch.object(sys, "_current_frames") as frames:
        frames.side_effect = lambda: pytest.fail("it may collect") if gc.isenabled() else {}
        dog._idle_seconds = idle
        dog._poll()
        dog.close()
    assert (frames.call_count, gc.isenabled()) == (looks, True)


@pytest.mark.slow
def test_a_frozen_worker_is_named_and_ended_and_all_sockets_are_on_loopback(tmp_path, job):
    with launched([*MPIPE, "train", *job[0], "max_update=1000000", "stall_seconds=3"], tmp_path) as started:
        started.wait_for("update 60/")
        addresses = {link.laddr.ip for member in started.alive() for link in member.net_connections("inet")}
        assert addresses and addresses <= {"127.0.0.1", "::1"}
        frozen = started.workers()[1]
        started.process.send_signal(signal.SIGSTOP)  # Or the launcher would end it, once its own grace was over.
        frozen.send_signal(signal.SIGSTOP)
        started.wait_until(lambda: frozen not in started.alive())
        started.process.send_signal(signal.SIGCONT)
        assert started.finish() == 1
    (message,) = re.findall("mpipe: .*", started.output)
    assert re.match(r"mpipe: Rank 1 \(cpu@11MiB\) has not answered for 3 s. It was last seen in update \d+", message)


@pytest.mark.slow
def test_a_stuck_worker_is_named_with_its_action(tmp_path, job):
    with launched([*faulty_workers(("stuck", 1, 3, 3600, False)), *job[0], "stall_seconds=3"], tmp_path) as started:
        assert started.finish() != 0
    (message,) = re.findall("mpipe: .*", started.output)
    assert "Rank 1 (cpu@11MiB) has made no progress for 3 s, in update 3, the forward pass of mlp.2." in message


@pytest.mark.slow
def test_a_long_pass_a_long_save_a_compilation_and_a_suspension_are_not_stalls(tmp_path, job):
    # The suspension falls in the first long pass and uses up most of it, so there is a second.
    passes = [("stuck", 1, update, 5, True) for update in (2, 4)]
    command = faulty_workers(*passes, ("slow_disk", 1.2), ("compiling", 1, 5))
    with launched([*command, *job[0], "stall_seconds=3"], tmp_path) as started:
        started.wait_for("update 1/")
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for worker in started.workers():
                worker.send_signal(number)
            time.sleep(4 * (number == signal.SIGSTOP))
        assert started.finish() == 0, started.output
    assert Run(tmp_path / "run", []).losses == pytest.approx(job[1].losses, rel=1e-4)


@pytest.mark.slow
def test_torchrun_recovers_from_a_kill_at_each_phase_of_a_save(tmp_path, job):
    kills = ("killed_in_save", 0, ["write_slices", "finish", "prune"])
    command = faulty_workers(kills, ("slow_to_leave",), options=["--max-restarts=3"])
    with launched([*command, *job[0], "save_interval_updates=1", "keep_interval_updates=1"], tmp_path) as started:
        assert started.finish() == 0, started.output
    assert re.findall(r"Resuming from .*(\d)\.", started.output) == ["1", "3", "5"]
    assert len(re.findall(r"mpipe: Rank 0 \(cpu@24MiB\) has died. It was last seen in", started.output)) == 3
    assert Run(tmp_path / "run", []).losses == pytest.approx(job[1].losses, rel=1e-4)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["update-00000008"]


@pytest.mark.slow
def test_a_save_that_outlasts_torchruns_grace_leaves_the_previous_checkpoint_whole(tmp_path, job):
    words = [*job[0], "max_update=1000000", "save_interval_updates=2", "keep_interval_updates=1"]
    environment = os.environ | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
    with launched([*faulty_workers(("slow_disk", 0.7)), *words], tmp_path, environment) as started:
        started.wait_for("update 4/")
        for _ in range(2):
            started.process.send_signal(signal.SIGINT)
            time.sleep(0.2)
        started.finish()
    resumed = run([*MPIPE, "train", *job[0]], tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    # Starting afresh, or falling back from a half-written checkpoint, would give the same losses.
    assert "Resuming from" in resumed.stdout and "damaged" not in resumed.stdout + resumed.stderr
    assert Run(tmp_path / "run", []).losses == pytest.approx(job[1].losses, rel=1e-4)


@pytest.mark.slow
def test_every_machine_names_a_worker_that_died_on_another(tmp_path, job):
    port, environment = free_port(), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    words = [*job[0], "devices=cpu", "max_update=1000000"]
    first, second = ([*torchrun("--nnodes=2", f"--node-rank={n}", port=port), *words] for n in range(2))
    with launched(first, tmp_path, environment) as one, launched(second, tmp_path, environment) as other:
        one.wait_for("update 90/")
        other.wait_until(lambda: len(other.alive()) > 1)
        other.workers()[0].kill()
        assert one.finish() != 0 != other.finish()
    (message,) = re.findall("mpipe: .*", one.output)
    assert re.match(r"mpipe: Rank 1 \(cpu on machine 1\) has not answered .* last seen in update", message)


@pytest.mark.slow
def test_a_link_that_stalls_fails_and_corrupts_falls_back_each_time(tmp_path, job):
    with launched([*faulty_workers(("broken_nccl",)), *job[0]], tmp_path) as started:
        assert started.finish() == 0, started.output
    assert re.findall("Warning: The link between ranks 0 and 1 (.*)", started.output) == [
        "stalled for 3 s. Going on without peer-to-peer transfers (NCCL_P2P_DISABLE=1).",
        "failed (ncclRemoteError: remote process exited or a network error). "
        "Going on without NCCL's cuMem allocations (NCCL_CUMEM_ENABLE=0).",
        "corrupts what is sent. Going on without NCCL, by gloo through host memory (MPIPE_LINKS=host).",
    ]
    assert Run(tmp_path / "run", []).losses == pytest.approx(job[1].losses, rel=1e-4)


@pytest.mark.slow
def test_an_error_exit_never_waits_for_nccl(tmp_path, job):
    with launched([*faulty_workers(("fails_with_nccl_pending", 1)), *job[0]], tmp_path) as started:
        assert started.finish() != 0
    assert "ValueError: a bug\nmpipe: this was rank 1" in started.output
    assert "SIGKILL" not in started.output


@pytest.mark.slow
def test_a_short_soak_ends_with_the_losses_of_an_unbroken_run(tmp_path, monkeypatch, capsys):
    from benchmarks.soak import soak

    monkeypatch.chdir(ROOT)
    soak(tmp_path, signals=4, seed=3)
    assert "2 SIGKILL" in capsys.readouterr().out


@pytest.mark.slow
def test_memory_is_flat_over_2000_updates_with_saves_and_validation(tmp_path, job):
    words = [*job[0], "finetune_from_model=null", "arch=gpt2", "decoder_layers=1", "decoder_embed_dim=8", "plan=null"]
    words += ["decoder_attention_heads=1", "vocab_size=101", "batch_size=1", "stages=2", "max_update=2000"]
    words += ["validate_interval_updates=50", "save_interval_updates=50", "keep_interval_updates=2", "log_interval=500"]
    # torch remembers its last 2,000 collectives, and filling that ring would pass for a leak.
    assert run([*MPIPE, "train", *words], tmp_path, os.environ | {"TORCH_FR_BUFFER_SIZE": "0"}).returncode == 0
    lines = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    updates = [line for line in lines if "loss" in line]
    early, late = updates[100:200], updates[-100:]
    for index in range(2):
        assert max(line["peak_bytes"][index] for line in late) == max(line["peak_bytes"][index] for line in early)
        assert late[-1]["host_peak_bytes"][index] - early[-1]["host_peak_bytes"][index] < 2**21
