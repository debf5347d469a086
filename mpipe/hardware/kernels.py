"""Defines the choices in which devices differ, within a unit."""

from dataclasses import dataclass
from typing import Literal, get_args

TritonKernel = Literal["rms_norm", "layer_norm", "swiglu", "gelu", "rotary", "residual", "cross_entropy", "adam", "nf4"]
TorchKernel = Literal["fp32_accumulation", "flash_window", "cudnn_attention", "flash_varlen", "efficient_varlen"]
"""These come with torch, but only some cards and builds have them or gain from them."""
Kernel = TritonKernel | TorchKernel
TRITON_KERNELS: tuple[TritonKernel, ...] = get_args(TritonKernel)


@dataclass(frozen=True)
class Kernels:
    """Says how one device should compute. None of this changes the mathematics."""

    widen: bool = False
    """If true, the 16-bit type is only for storage: the device multiplies it faster in fp32."""
    widen_norm: bool = False
    """If true, norms run in fp32. torch's CPU LayerNorm sums weight gradients 10% off for 2,048 bf16 rows."""
    onednn: bool = False
    """If true, large fp32 products go to oneDNN. MKL, torch's choice, leaves AMD's AVX-512 unused."""
    loss_chunk: int = 256
    """The logits of this many tokens exist at once."""
    block_elements: int = 2**20
    """A product that converts between types takes this many weights at once, which bounds its temporaries."""
    flash: bool = False
    """If true, FlashAttention runs in this type, and reads grouped keys and values without repeating them."""
    vocabulary_multiple: int = 1
    """The rows of the token table and the head are padded in memory to a multiple of this."""
    fused: frozenset[Kernel] = frozenset()
    """These kernels take the place of their eager forms."""
