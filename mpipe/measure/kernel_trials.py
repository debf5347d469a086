"""Runs each kernel beside its eager form on a real device, and keeps those that agree and are faster."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import CalledProcessError
from typing import NamedTuple

import torch
from torch import Tensor

from mpipe import ops
from mpipe.config.settings import KernelChoice, Precision
from mpipe.data.store.cache import cache_entry
from mpipe.distributed.world import World
from mpipe.errors import UserError
from mpipe.hardware.device import DTYPES, Device
from mpipe.hardware.kernels import TRITON_KERNELS, Kernel, Kernels
from mpipe.measure.kernel_cases import FULL, INTERPRETED, QUARTER, Case, Cases
from mpipe.ops.launch import add_partial_sums_
from mpipe.utils.files import building_folder
from mpipe.utils.sizes import GIB

# Where cuDNN cannot run, torch falls back in silence, and noise alone would decide.
_LEAST_SPEED_UP: dict[Kernel, float] = {"cudnn_attention": 1.05}
_TIMED_RUNS, _BACKLOG_WIDTH = 5, 4096
_LEAST_TOLERANCE = 2e-5
# The full sizes take up to 830 MiB.
_ROOM_FOR_FULL_SIZES = 1.5 * GIB


class Trial(NamedTuple):
    kernel: Kernel
    fault: str | None = None
    """Why it cannot be used."""
    speed_up: float | None = None
    """None if it was not timed."""


class Verdicts(NamedTuple):
    """What one device found for one type."""

    precision: Precision
    trials: tuple[Trial, ...] = ()
    kept: frozenset[Kernel] = frozenset()
    obstacle: str | None = None
    """Why no Triton kernel can run there."""


def choose_on_every_rank(world: World, device: Device, precision: Precision, choice: KernelChoice) -> list[Verdicts]:
    """Has one rank of each card go first, and the rest find its answers. Together they would time each other."""
    cards = world.gather((world.rank_info.machine, device.card))
    is_first = device.card is None or cards.index(cards[world.rank]) == world.rank
    first = world.each(lambda: choose_kernels(device, precision, choice) if is_first else None)[world.rank]
    return world.each(lambda: first or choose_kernels(device, precision, choice))


def choose_kernels(device: Device, precision: Precision, choice: KernelChoice) -> Verdicts:
    if choice == "eager" or (choice == "auto" and device.traits.is_cpu):
        return Verdicts(precision)
    obstacle = _obstacle(device, choice)
    if obstacle and choice == "fused":
        raise UserError(f"kernels=fused cannot run on {device.spec.label}: {obstacle}. Use kernels=auto.")
    eager = replace(device.traits.kernels(precision), fused=frozenset())
    trials = tuple(_remembered(device, precision, kernel, eager) for kernel in _candidates(device, precision, obstacle))
    required = TRITON_KERNELS if choice == "fused" else ()
    for kernel, fault, _ in trials:
        if fault and kernel in required:
            raise UserError(f"kernels=fused cannot run on {device.spec.label}: {kernel} {fault}. Use kernels=auto.")
    kept = (
        kernel
        for kernel, fault, speed_up in trials
        if kernel in required or (not fault and (speed_up or 0) > _LEAST_SPEED_UP.get(kernel, 1))
    )
    return Verdicts(precision, trials, frozenset(kept), obstacle)


def _obstacle(device: Device, choice: KernelChoice) -> str | None:
    """Looks for one at every start, since a compiler may have come or gone."""
    if device.traits.triton_obstacle:
        return device.traits.triton_obstacle
    try:
        if _is_interpreted() and choice == "auto":
            return "TRITON_INTERPRET=1 is for tests, with kernels=fused"
        if not _is_interpreted() and device.traits.is_cpu:
            return "a CPU runs Triton only in its interpreter, with TRITON_INTERPRET=1"
        add_partial_sums_(*(torch.zeros(1, 16, device=device.torch_device) for _ in range(2)))
    except ImportError as error:
        return f"Triton cannot be imported ({_first_line(error)})"
    except Exception as error:  # Its errors have no common type.
        is_of_the_compiler = isinstance(error, CalledProcessError) or "compiler" in str(error)
        what = "needs a C compiler and Python.h" if is_of_the_compiler else "cannot run a kernel"
        return f"Triton {what} ({_first_line(error)})"
    return None


def _is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def _candidates(device: Device, precision: Precision, obstacle: str | None) -> Iterator[Kernel]:
    kernels = device.traits.kernels(precision)
    if not obstacle:
        yield from TRITON_KERNELS
    if not device.traits.is_cpu and precision != "fp32" and not kernels.widen:
        yield "fp32_accumulation"
    if kernels.flash:
        yield from ("flash_window", "cudnn_attention", "flash_varlen")
    elif not device.traits.is_cpu:
        yield "efficient_varlen"


def _remembered(device: Device, precision: Precision, kernel: Kernel, eager: Kernels) -> Trial:
    """Caches a trial. An error is not remembered, since its cause, such as a full card, may pass."""
    is_interpreted = kernel in TRITON_KERNELS and _is_interpreted()
    identity = (device.name, device.build, _source_digest(), precision, eager, kernel, is_interpreted)
    file = cache_entry("kernel", *identity, _triton_version(kernel)) / "trial.json"
    with suppress(OSError, ValueError, TypeError):
        return Trial(*json.loads(file.read_text()))
    is_roomy = min(device.free_bytes(), device.spec.cap or 2**62) >= _ROOM_FOR_FULL_SIZES
    cases = Cases(
        device.torch_device, DTYPES[precision], INTERPRETED if is_interpreted else FULL if is_roomy else QUARTER
    )
    try:
        trial = _try(device, kernel, cases.of(kernel), eager, DTYPES[precision], is_timed=not is_interpreted)
    except Exception as error:
        _check_context(device, kernel)
        return Trial(kernel, f"fails ({_first_line(error)})")
    with suppress(OSError), building_folder(file.parent) as building:
        (building / file.name).write_text(json.dumps(trial))
    return trial


def _try(device: Device, kernel: Kernel, case: Case, eager: Kernels, dtype: torch.dtype, is_timed: bool) -> Trial:
    fused = replace(eager, fused=frozenset([kernel]))
    expected, actual = case(eager), case(fused)
    # The ranks of a tensor-parallel stage hold one residual stream, whichever form each of them uses.
    is_exact = kernel != "residual" or torch.equal(actual[0], expected[0])
    # Adam's fp32 state owes nothing to the 16-bit type. Any other result does, through the eager form's roundings.
    pairs = zip(actual, expected, strict=True)
    if not is_exact or not all(_agrees(one, other, one.dtype if kernel == "adam" else dtype) for one, other in pairs):
        return Trial(kernel, "disagrees with its eager form")
    del expected, actual
    return Trial(kernel, None, _seconds(device, case, eager) / _seconds(device, case, fused) if is_timed else None)


def _agrees(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Compares them both as a whole and in the worst element. Neither holds for a NaN."""
    error, tolerance = actual.float() - expected.float(), max(2 * torch.finfo(dtype).eps, _LEAST_TOLERANCE)
    is_near = error.norm() <= tolerance * expected.float().norm()
    return bool(is_near and error.abs().max() <= 2 * tolerance * expected.abs().max().float())


def _seconds(device: Device, case: Case, kernels: Kernels) -> float:
    """Counts the card's time alone. As in training, the host launches while the card is busy with a product."""
    backlog, times = torch.ones(_BACKLOG_WIDTH, _BACKLOG_WIDTH, device=device.torch_device), []
    for _ in range(_TIMED_RUNS):
        for _ in range(2):
            torch.mm(backlog, backlog)
        start = device.mark_time()
        case(kernels)
        times.append(device.seconds_between(start, device.mark_time()))
    return min(times)


def _check_context(device: Device, kernel: Kernel) -> None:
    """Stops after an illegal access, when nothing more runs in this process."""
    try:
        device.synchronize()
    except RuntimeError as error:
        raise UserError(
            f"The {kernel} kernel crashed on {device.spec.label} ({_first_line(error)}). Use kernels=eager."
        ) from None


def _source_digest() -> str:
    sources = sorted(Path(ops.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _triton_version(kernel: Kernel) -> str | None:
    if kernel not in TRITON_KERNELS:
        return None
    import triton

    return triton.__version__


def _first_line(error: BaseException) -> str:
    while error.__cause__:  # Triton wraps the reason in an error that quotes the kernel's source.
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160].rstrip(".")
