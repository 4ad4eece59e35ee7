"""Inner loops, each written once and compiled by Numba for the CPU and by CuPy for the GPU.

Every public function takes C-contiguous NumPy or CuPy arrays whose rows are independent problems,
and returns arrays on the same device. NaN is a missing value throughout.
"""
