"""mpipe against its peers on an equal pair, a pair twice apart in speed, and a pair with memory 24:11."""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.peers.arena import Arena, Entry
from benchmarks.peers.lineup import CEILING, Lineup
from benchmarks.peers.ours import recipe_for
from benchmarks.peers.rival import start_rivals
from benchmarks.peers.setting import CARD_SHAPES, CPU_SHAPES, Setting
from benchmarks.runs import print_header, print_row
from mpipe.distributed.heartbeat import Heartbeat
from mpipe.distributed.world import RankInfo, World
from mpipe.hardware.devices import local_devices, prepare_cuda_environment, take_cores
from mpipe.utils.sizes import format_bytes
from mpipe.workers.signals import StopRequest
from mpipe.workers.worker import Worker

CASES = ("equal", "unequal", "memory")
# Both budgets together, in bytes a parameter. Adam's state fits the pair but not the larger alone.
ROOM = {"fp32": 25, "bf16": 26}
_MOST_PARAMETERS_KEPT = 2 * 10**7
LOSS_TOLERANCE = {"fp32": 1e-5, "bf16": 5e-3}


def contest(setting: Setting, case: str, options: argparse.Namespace) -> None:
    """One of the two workers."""
    recipe, rank = recipe_for(setting), setting.rank
    spec = local_devices(recipe.settings.parallel.devices)[rank]
    take_cores(spec, rank, 2)
    if case == "unequal" and rank:
        start_rivals()
    world = World(RankInfo(rank, 2, 0, rank, 2), dist.FileStore(str(setting.folder / f"store-{case}"), 2), Heartbeat())
    worker = Worker.start(world, spec, recipe, StopRequest())
    backend = "nccl" if worker.transport.uses_nccl((0, 1)) else "gloo"
    groups = [dist.new_group([0, 1], backend=backend)]
    groups += [dist.new_group([1, 0], backend=backend, sort_ranks=False)] if case != "equal" else []
    arena = Arena(replace(setting, groups=groups), worker)
    lineup = Lineup(arena, options.breadth, case != "unequal")
    alone = [] if setting.budgets else lineup.alone()
    entries = [
        *alone,
        *lineup.ours(),
        *([] if options.only_mpipe else lineup.peers()),
    ]
    for entry in entries:
        entry.seconds, entry.idle = [], []
    keep = not setting.budgets and setting.shape.parameters < _MOST_PARAMETERS_KEPT
    for number in range(options.rounds):
        for entry in entries:
            if entry.seconds or not number:
                arena.run(entry, options.updates, case == "equal" and not number and "device 0" in entry.name, keep)
    if rank == 0:
        report(arena, entries, alone[:2])


def report(arena: Arena, entries: list[Entry], alone: list[Entry]) -> None:
    setting, tokens = arena.setting, arena.tokens
    both = sum(tokens / entry.typical for entry in alone)
    print()
    print_header("", "Split", "Tokens/s", "Fastest", "Spread", "Of the sum", "Idle", "Peaks")
    for entry in entries:
        detail, peaks = (
            entry.split,
            " + ".join(map(format_bytes, map(int, filter(None, entry.peaks)))),
        )
        if not entry.seconds:
            print_row(entry.name, detail, "does not fit", "", "", "", "", peaks)
            continue
        # On a card, a process's own time says nothing of the device's.
        idle = " + ".join(f"{median(of_rank):.0%}" for of_rank in zip(*entry.idle)) * (setting.devices[0] == "cpu")
        speeds = f"{tokens / entry.typical:,.0f}", f"{tokens / entry.fastest:,.0f}"
        spread, share = (
            f"{(max(entry.seconds) - entry.fastest) / entry.typical:.0%}",
            f"{tokens / entry.typical / both:.2f}" if both else "",
        )
        print_row(entry.name, detail, *speeds, spread, share, idle, peaks)
    print()
    print_header("Share of an update", "Rank 0 in passes", "Rank 1 in passes", "After the last pass")
    for entry in entries:
        if timed := entry.inside.shares[len(entry.inside.shares) - len(entry.seconds) :]:
            print_row(entry.name, *(f"{median(column):.0%}" for column in zip(*timed)))
    if profiled := [entry for entry in entries if entry.breakdown]:
        print()
        print_header("Seconds of one update", *profiled[0].breakdown)
        for entry in profiled:
            print_row(entry.name, *(f"{seconds:.2f}" for seconds in entry.breakdown.values()))
    first = entries[0].losses
    error = max(
        abs(loss / other - 1) for entry in entries if entry.name != CEILING for loss, other in zip(entry.losses, first)
    )
    print(f"\nThe loss falls from {first[0]:.4f} to {first[-1]:.4f}, and all agree to {error:.1e}.\n", flush=True)
    if error > LOSS_TOLERANCE[setting.shape.precision]:
        raise SystemExit("\n".join(f"{entry.name}: {entry.losses}" for entry in entries))


def run_case(setting: Setting, case: str, options: argparse.Namespace) -> None:
    shape = setting.shape
    if case == "memory":
        each = ROOM[shape.precision] * shape.parameters // 35 * (1 if setting.devices[0] == "cpu" else 4)
        setting = replace(setting, budgets=(24 * each, 11 * each))
    workers = []
    for rank in range(2):
        path = setting.folder / f"task-{rank}"
        path.write_bytes(pickle.dumps((replace(setting, rank=rank), case, options)))
        ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        workers.append(
            subprocess.Popen([sys.executable, "-m", "benchmarks.peers", "--worker", path], env=os.environ | ranks)
        )
    while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
        time.sleep(0.5)
    for worker in workers:
        worker.kill()
    if any(statuses):
        raise SystemExit(f"The workers ended with {statuses}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["small", "gpt2"], choices=CPU_SHAPES)
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--rounds", type=int, default=5, help="each runs every contender in turn")
    parser.add_argument("--updates", type=int, default=1, help="timed in each turn")
    parser.add_argument("--breadth", type=int, default=2, help="splits tried for each pipeline")
    parser.add_argument("--only-mpipe", action="store_true")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return contest(*pickle.loads(options.worker.read_bytes()))
    prepare_cuda_environment()
    cards = torch.cuda.device_count()
    devices = ("cuda:0", f"cuda:{min(cards - 1, 1)}") if cards else ("cpu", "cpu")
    # One card can stand for two only in memory, and no setting makes a card slower.
    cases = [case for case in options.cases if not cards or case == "memory" or (cards > 1 and case == "equal")]
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            shape = (CARD_SHAPES if cards else CPU_SHAPES)[model]
            if not cards and not torch.cpu._is_avx512_bf16_supported():  # The peers would crawl in bf16.
                shape = shape._replace(precision="fp32")
            setting = Setting(shape, Path(folder), devices, None)
            setting.write_files()
            for case in cases:
                print(f"{model}, {case}: {setting.shape} on {' and '.join(devices)}", flush=True)
                run_case(setting, case, options)


if __name__ == "__main__":
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # mpipe sets this for itself, so the peers get it too.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    main()
