"""The arithmetic: attention on packed rows, and RoPE. Nothing here knows of sequences.

`simd` is a small language for vector code, and `compiler` turns it into machine code with numba.
Kernels check no bounds: their callers pass arrays whose shapes they have checked.
"""
