"""Says how each kind of device is best used, as plain data that needs no device at hand."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpipe.config.settings import Precision, Settings
from mpipe.hardware.kernels import Kernel, Kernels
from mpipe.utils.sizes import MIB

# Outside torch's allocator, and not there yet when free memory is read: kernels load on first use.
LATE_DRIVER_BYTES = 384 * MIB


@dataclass(frozen=True)
class Traits:
    is_cpu: bool
    fastest: Precision
    native: tuple[Precision, ...]
    """It multiplies these types at least as fast as fp32."""
    alignment: int
    """Each tensor's size is rounded up to a multiple of this."""
    chunk_elements: int
    """This many elements suit an element-wise kernel."""
    vocabulary_multiple: int
    loss_chunks: tuple[int, ...]
    """The head may take so many tokens at once. The search counts on the first, and a plan with room takes more."""
    onednn: bool = False
    has_flash: bool = False
    triton_obstacle: str | None = None
    fused: frozenset[Kernel] = frozenset()
    """It uses these kernels in the run's type: by trial or, for a card from the catalogue, by its generation."""

    def kernels(self, precision: Precision, loss_chunk: int | None = None) -> Kernels:
        return Kernels(
            widen=precision not in self.native,
            widen_norm=self.is_cpu and precision != "fp32",
            onednn=self.onednn,
            loss_chunk=loss_chunk or self.loss_chunks[0],
            block_elements=2**20 if self.is_cpu else 2**24,
            flash=self.has_flash and precision != "fp32",
            vocabulary_multiple=self.vocabulary_multiple,
            fused=self.fused,
        )


def cpu_traits(has_bf16: bool, onednn: bool = False) -> Traits:
    # Without the instructions, torch multiplies 16-bit matrices up to 80 times slower than fp32 ones.
    native: tuple[Precision, ...] = ("fp32", "bf16") if has_bf16 else ("fp32",)
    return Traits(True, native[-1], native, 1, 2**18, vocabulary_multiple=8, loss_chunks=(256,), onednn=onednn)


def card_traits(capability: tuple[int, int], has_fast_fp16: bool) -> Traits:
    # Below Ampere, `is_bf16_supported()` says yes, but bf16 is slower than fp32 and has no fused attention.
    native: tuple[Precision, ...] = ("fp32", "fp16") if has_fast_fp16 else ("fp32",)
    if capability >= (8, 0):
        native = ("fp32", "fp16", "bf16")
    return Traits(
        False,
        native[-1],
        native,
        alignment=512,
        chunk_elements=2**23,
        vocabulary_multiple=64,
        loss_chunks=(512, 1024, 2048, 4096, 8192),
        has_flash=(8, 0) <= capability <= (12, 1),
        triton_obstacle="Triton needs compute capability 7.0" if capability < (7, 0) else None,
    )


def card_budget(allowance: int) -> int:
    """Returns the bytes left for tensors. The allocator holds more: whole 20 MiB segments, and gaps inside them."""
    return max(allowance - max(int(0.04 * allowance), 48 * MIB), 0)


def choose_precisions(devices: Sequence[Traits], settings: Settings) -> list[Precision]:
    if settings.common.precision != "auto":
        return [settings.common.precision] * len(devices)
    chosen = [device.fastest for device in devices]
    if settings.common.memory_efficient:
        # A device that only stores 16 bits computes in fp32 either way, and bf16 needs no loss scale.
        chosen = ["bf16" if precision == "fp32" else precision for precision in chosen]
    width = settings.parallel.tensor_parallel
    if width != "auto" and any(chosen.count(precision) % width for precision in chosen):
        # A tensor-parallel group needs one type. Turing's fp16 suits newer cards, but their bf16 does not suit it.
        common: Precision = "fp16" if "fp16" in chosen else "bf16"
        return [common if len(set(chosen)) > 1 else precision for precision in chosen]
    return chosen
