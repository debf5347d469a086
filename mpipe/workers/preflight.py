"""Checks devices, links and memory at the start of every run. `mpipe doctor` reports the same at length."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from mpipe.hardware import host
from mpipe.utils.sizes import GIB, format_bytes
from mpipe.workers.worker import Worker

_SHARED_MEMORY, _SHARED_MEMORY_FOR_NCCL = Path("/dev/shm"), GIB


class RankReport(NamedTuple):
    """Describes one rank's device and machine."""

    machine: int
    name: str
    free_bytes: int
    build: str
    ram_bytes: int
    shared_bytes: int | None


def preflight(worker: Worker, stream: str = "stdout") -> None:
    reports, devices, links = gather_reports(worker), worker.devices, worker.devices.links
    lines = [
        f"Rank {rank}: {label} ({each.name}), {format_bytes(each.free_bytes)} free, native {' '.join(traits.native)}."
        for rank, (each, label, traits) in enumerate(zip(reports, devices.labels, devices.traits))
    ]
    lines += kernel_lines(worker)
    if links:
        pair, link = min(links.items(), key=lambda entry: entry[1].bytes_per_second)
        rate = f"{link.bytes_per_second / 1e9:.2f} GB/s"
        lines.append(f"Links are intact. The slowest: {rate} by {backend_name(worker, pair)}.")
    worker.say("\n".join([*lines, *machine_lines(reports), *warnings(worker, reports)]), stream)


def kernel_lines(worker: Worker) -> Iterator[str]:
    """Yields a line for each rank that has tried fused kernels, or cannot."""
    for rank, (label, verdicts) in enumerate(zip(worker.devices.labels, worker.devices.verdicts)):
        if verdicts.obstacle:
            yield f"Rank {rank} ({label}) runs eagerly, without fused kernels: {verdicts.obstacle}."
        elif verdicts.trials:
            eager = [trial.kernel for trial in verdicts.trials if trial.kernel not in verdicts.kept]
            rest = f" Left eager: {', '.join(eager)}." if eager else ""
            yield f"Rank {rank} ({label}) uses {len(verdicts.kept)} of {len(verdicts.trials)} fused kernels.{rest}"


def gather_reports(worker: Worker) -> list[RankReport]:
    device = worker.device
    own = RankReport(
        worker.world.rank_info.machine,
        device.name,
        min(device.free_bytes(), device.spec.cap or 2**63),
        f"{torch.__version__}, which supports it",
        host.available_memory(),
        shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else None,
    )
    return worker.world.gather(own)


def backend_name(worker: Worker, pair: tuple[int, int]) -> str:
    return "NCCL" if worker.transport.uses_nccl(pair) else "gloo"


def machine_lines(reports: list[RankReport]) -> Iterator[str]:
    by_machine = {each.machine: each for each in reports}
    for machine, each in by_machine.items():
        shared = f" and {format_bytes(each.shared_bytes)} of shared memory" if each.shared_bytes is not None else ""
        name = f"Machine {machine}" if len(by_machine) > 1 else "The host"
        yield f"{name} has {format_bytes(each.ram_bytes)} of RAM{shared} free."


def warnings(worker: Worker, reports: list[RankReport]) -> Iterator[str]:
    on_nccl = (reports[rank] for pair in worker.devices.links if worker.transport.uses_nccl(pair) for rank in pair)
    if any((each.shared_bytes or 0) < _SHARED_MEMORY_FOR_NCCL // 2 for each in on_nccl):
        yield "Warning: NCCL may run out of shared memory. In Docker, use --shm-size=1g --ulimit memlock=-1."
    has_cards = any(not traits.is_cpu for traits in worker.devices.traits)
    if not has_cards and not torch.cuda.device_count() and Path("/proc/driver/nvidia").exists():
        cause = "the driver is too old for it, or the cards are hidden" if torch.version.cuda else "it has no CUDA"
        yield f"Warning: this machine has NVIDIA's driver, but torch {torch.__version__} sees no card: {cause}."
