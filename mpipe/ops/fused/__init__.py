"""The fused forms: Triton kernels, and the torch operators that launch them."""
