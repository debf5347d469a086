"""`mpipe doctor`, and the short form of it that opens every run. The links were tried when the workers met."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from mpipe.config.recipe import Recipe
from mpipe.hardware import host
from mpipe.job import Job
from mpipe.measure.kernel_trials import choose_on_every_rank
from mpipe.report.plan_table import table
from mpipe.run_folder import RunFolder
from mpipe.sizes import GIB, format_bytes
from mpipe.worker import Worker

_SHARED_MEMORY, _SHARED_MEMORY_FOR_NCCL = Path("/dev/shm"), GIB


class _Findings(NamedTuple):
    """One rank's."""

    machine: int
    name: str
    free_bytes: int
    build: str
    ram_bytes: int
    shared_bytes: int | None


def doctor(worker: Worker, recipe: Recipe) -> int:
    findings, devices, links = _examine(worker), worker.devices, worker.devices.links
    rows = [["rank", "device", "name", "free", "native types", "torch"]]
    for rank, (found, label, traits) in enumerate(zip(findings, devices.labels, devices.traits)):
        rows.append(
            [str(rank), label, found.name, format_bytes(found.free_bytes), " ".join(traits.native), found.build]
        )
    lines = [*table(rows), ""]
    lines += _kernel_table(worker, recipe)
    if links:
        rows = [["link", "by", "latency", "rate", "values"]]
        for pair, link in links.items():
            figures = f"{link.latency_seconds * 1e6:,.0f} us", f"{link.bytes_per_second / 1e9:.2f} GB/s"
            rows.append(["{} - {}".format(*pair), _carrier(worker, pair), *figures, "intact"])
        lines += [*table(rows), ""]
    problems = list(_warnings(worker, findings))
    free = worker.world.once(lambda: RunFolder(recipe.save_dir, worker.world).free_bytes())
    lines += [*_machines(findings), f"The disk of {recipe.save_dir} has {format_bytes(free)} free."]
    if recipe.settings.samples_per_batch and not recipe.settings.checkpoint.no_save:
        workload = worker.world.once(lambda: Job.draft(recipe, resuming=False).workload)
        size = max(map(workload.checkpoint_bytes, set(devices.precisions)))
        lines[-1] += f" A checkpoint takes {format_bytes(size)}."
        problems += ["Warning: there is no room for a checkpoint beside the one that it replaces."] * (free < 2 * size)
    worker.say("\n".join([*lines, *(problems or ["No problems found."])]))
    return 0


def check_up(worker: Worker, stream: str = "stdout") -> None:
    findings, devices, links = _examine(worker), worker.devices, worker.devices.links
    lines = [
        f"Rank {rank}: {label} ({found.name}), {format_bytes(found.free_bytes)} free, native {' '.join(traits.native)}."
        for rank, (found, label, traits) in enumerate(zip(findings, devices.labels, devices.traits))
    ]
    lines += _kernel_lines(worker)
    if links:
        pair, link = min(links.items(), key=lambda entry: entry[1].bytes_per_second)
        lines.append(
            f"Links are intact. The slowest: {link.bytes_per_second / 1e9:.2f} GB/s by {_carrier(worker, pair)}."
        )
    worker.say("\n".join([*lines, *_machines(findings), *_warnings(worker, findings)]), stream)


def _kernel_lines(worker: Worker) -> Iterator[str]:
    """Yields a line for each rank that has tried any."""
    for rank, (label, verdicts) in enumerate(zip(worker.devices.labels, worker.devices.verdicts)):
        if verdicts.obstacle:
            yield f"Rank {rank} ({label}) runs eagerly, without fused kernels: {verdicts.obstacle}."
        elif verdicts.trials:
            eager = [trial.kernel for trial in verdicts.trials if trial.kernel not in verdicts.kept]
            rest = f" Left eager: {', '.join(eager)}." if eager else ""
            yield f"Rank {rank} ({label}) uses {len(verdicts.kept)} of {len(verdicts.trials)} fused kernels.{rest}"


def _kernel_table(worker: Worker, recipe: Recipe) -> list[str]:
    """Lists the trials in the recipe's type, and in each device's fastest."""
    device, devices, choice = worker.device, worker.devices, recipe.settings.common.kernels
    fastest = choose_on_every_rank(worker.world, device, device.traits.fastest, choice)
    rows = [["rank", "type", "kernel", "used", "against its eager form"]]
    for rank, both in enumerate(zip(devices.verdicts, fastest)):
        for precision, trials, kept, _ in {each.precision: each for each in both}.values():
            for kernel, fault, speed_up in trials:
                finding = fault or (f"agrees, {speed_up:.2f} times as fast" if speed_up else "agrees")
                rows.append([str(rank), precision, kernel, "yes" if kernel in kept else "no", finding])
    lines = [*(table(rows) if len(rows) > 1 else ()), *_kernel_lines(worker)]
    return [*lines, ""] if lines else []


def _examine(worker: Worker) -> list[_Findings]:
    device = worker.device
    own = _Findings(
        worker.world.seat.machine,
        device.name,
        min(device.free_bytes(), device.spec.cap or 2**63),
        f"{torch.__version__}, which supports it",
        host.available_memory(),
        shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else None,
    )
    return worker.world.gather(own)


def _carrier(worker: Worker, pair: tuple[int, int]) -> str:
    return "NCCL" if worker.transport.uses_nccl(pair) else "gloo"


def _machines(findings: list[_Findings]) -> Iterator[str]:
    by_machine = {found.machine: found for found in findings}
    for machine, found in by_machine.items():
        shared = f" and {format_bytes(found.shared_bytes)} of shared memory" if found.shared_bytes is not None else ""
        name = f"Machine {machine}" if len(by_machine) > 1 else "The host"
        yield f"{name} has {format_bytes(found.ram_bytes)} of RAM{shared} free."


def _warnings(worker: Worker, findings: list[_Findings]) -> Iterator[str]:
    on_nccl = (findings[rank] for pair in worker.devices.links if worker.transport.uses_nccl(pair) for rank in pair)
    if any((found.shared_bytes or 0) < _SHARED_MEMORY_FOR_NCCL // 2 for found in on_nccl):
        yield "Warning: NCCL may run out of shared memory. In Docker, use --shm-size=1g --ulimit memlock=-1."
    has_cards = any(not traits.is_cpu for traits in worker.devices.traits)
    if not has_cards and not torch.cuda.device_count() and Path("/proc/driver/nvidia").exists():
        cause = "the driver is too old for it, or the cards are hidden" if torch.version.cuda else "it has no CUDA"
        yield f"Warning: this machine has NVIDIA's driver, but torch {torch.__version__} sees no card: {cause}."
