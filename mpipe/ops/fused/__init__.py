"""Holds the Triton kernels. Only `mpipe.ops.launch` imports them, when one first runs.

They compute in fp32 whatever they load, and address with 64-bit offsets. Counts of tokens are never specialised on,
so another batch size or length compiles nothing. An optional pointer is given as None, and the code that uses it
is then left out of the build.
"""
