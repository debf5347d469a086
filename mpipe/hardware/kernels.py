"""The choices in which devices differ, within a unit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernels:
    """How one device should compute. None of this changes the mathematics."""

    widen: bool = False
    """The 16-bit type is only for storage: the device multiplies it faster in fp32."""
    widen_norm: bool = False
    """torch's CPU LayerNorm sums its weight gradients in the input's type: 10% off for 2,048 bf16 rows."""
    onednn: bool = False
    """Large fp32 products go to oneDNN. MKL, torch's choice, leaves the AVX-512 of AMD's processors unused."""
    head_rows: int = 256
    """Tokens whose logits exist at once."""
    block_elements: int = 2**20
    """Weights taken at once by a product that has to convert between types, which bounds its temporaries."""
