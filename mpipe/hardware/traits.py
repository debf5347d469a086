"""How each sort of device is best used, as plain data that needs no device at hand."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpipe.config.settings import Precision, Settings
from mpipe.hardware.kernels import Kernels
from mpipe.sizes import MIB

# Outside torch's allocator, and not there yet when free memory is read: kernels load on first use.
LATE_DRIVER_BYTES = 384 * MIB


@dataclass(frozen=True)
class Traits:
    is_cpu: bool
    fastest: Precision
    native: tuple[Precision, ...]
    """The types that it multiplies at least as fast as fp32."""
    alignment: int
    """Each tensor's size is rounded up to a multiple of this."""
    chunk_elements: int
    """A good amount for an element-wise kernel."""
    onednn: bool = False

    def kernels(self, precision: Precision) -> Kernels:
        return Kernels(
            widen=precision not in self.native,
            widen_norm=self.is_cpu and precision != "fp32",
            onednn=self.onednn,
            head_rows=256 if self.is_cpu else 512,
            block_elements=2**20 if self.is_cpu else 2**24,
        )


def cpu_traits(has_bf16: bool, onednn: bool = False) -> Traits:
    # Without the instructions, torch multiplies 16-bit matrices up to 80 times slower than fp32 ones.
    native: tuple[Precision, ...] = ("fp32", "bf16") if has_bf16 else ("fp32",)
    return Traits(True, native[-1], native, 1, 2**18, onednn)


def card_traits(capability: tuple[int, int], has_fast_fp16: bool) -> Traits:
    # Below Ampere, `is_bf16_supported()` says yes, but bf16 is slower than fp32 and has no fused attention.
    if capability >= (8, 0):
        return Traits(False, "bf16", ("fp32", "fp16", "bf16"), 512, 2**23)
    return Traits(
        False, "fp16" if has_fast_fp16 else "fp32", ("fp32", "fp16") if has_fast_fp16 else ("fp32",), 512, 2**23
    )


def card_budget(allowance: int) -> int:
    """The allocator holds more than its tensors: whole 20 MiB segments, and gaps inside them."""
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
        # Partners need one type. Turing's fp16 suits newer cards too, while their bf16 does not suit it.
        common: Precision = "fp16" if "fp16" in chosen else "bf16"
        return [common if len(set(chosen)) > 1 else precision for precision in chosen]
    return chosen
