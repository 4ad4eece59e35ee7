"""The kernel DSL and its CPU implementation. `cuda.py` implements it for the GPU.

A kernel distributes the rows of its first argument over blocks, and a row's values over the threads
of a block. The CPU is one block of one thread. See docs/development/kernels.md.
"""

from collections.abc import Callable
from math import erfc, fabs, isnan, lgamma, log1p, sqrt
from typing import Any, TypeVar, cast

import numba
import numpy as np

from gpumeth_kernels.arrays import Array, is_on_host
from gpumeth_kernels.cache import enable_caching
from gpumeth_kernels.cpu_math import (
    COMPILER_OPTIONS,
    accumulate,
    compile_inline,
    exp,
    float32_from_bits,
    float32_to_bits,
    fma32,
    log,
    max_num,
    min_num,
)

__all__ = [
    "INF",
    "KERNELS",
    "NAN",
    "Kernel",
    "accumulate",
    "atomic_add",
    "block_count",
    "block_index",
    "block_max",
    "block_min",
    "block_sum",
    "cpu_kernel",
    "device_function",
    "erfc",
    "exp",
    "f32",
    "f64",
    "fabs",
    "float32_from_bits",
    "float32_to_bits",
    "fma32",
    "get_block_count",
    "get_total_thread_count",
    "i32",
    "i64",
    "isnan",
    "kernel",
    "lgamma",
    "log",
    "log1p",
    "max_num",
    "min_num",
    "sqrt",
    "thread_count",
    "thread_index",
    "u64",
]

Function = TypeVar("Function", bound=Callable[..., Any])

NAN = float("nan")
INF = float("inf")
f32: Any = np.float32
f64: Any = np.float64
i32: Any = np.int32
i64: Any = np.int64
# An unsigned index avoids Numba's negative-index check, which would prevent vectorization.
u64: Any = np.uint64

_MAX_BLOCKS = 4096


def cpu_kernel(source: Function) -> Function:
    """Compile for the CPU, without the GIL, and cache the result."""
    compiled = numba.njit(nogil=True, **COMPILER_OPTIONS)(source)
    enable_caching(compiled, source)
    return cast(Function, compiled)


class Kernel:
    """A function that runs on the device of its first argument."""

    def __init__(self, source: Callable[..., None], block_size: int, splits_rows: bool) -> None:
        self.source = source
        self.name = source.__name__
        self.block_size, self.splits_rows = block_size, splits_rows
        self.cpu_function = cpu_kernel(source)

    def __call__(self, *arguments: Any) -> None:
        if arguments[0].shape[0] == 0:
            return
        if is_on_host(arguments[0]):
            self.cpu_function(*arguments)
        else:
            from gpumeth_kernels import cuda

            cuda.launch_kernel(self, get_block_count(arguments[0]), arguments)


KERNELS: dict[str, Kernel] = {}


def kernel(
    block_size: int = 256, *, splits_rows: bool = False
) -> Callable[[Callable[..., None]], Kernel]:
    """Register a kernel. `block_size` is the threads per CUDA block, a multiple of 32.

    With `splits_rows`, several blocks may process one row, so that a few long rows saturate a GPU.
    The kernel must then use no barrier, and only scratch space with a column for each value.
    """

    def register(source: Callable[..., None]) -> Kernel:
        KERNELS[source.__name__] = Kernel(source, block_size, splits_rows)
        return KERNELS[source.__name__]

    return register


def device_function(source: Function) -> Function:
    """Mark a function that kernels call."""
    return compile_inline(source)


def get_block_count(rows: Array) -> int:
    """Return the number of blocks in a launch over `rows`, for sizing scratch space."""
    return 1 if is_on_host(rows) else min(rows.shape[0], _MAX_BLOCKS)


def get_total_thread_count(target_kernel: Kernel, rows: Array) -> int:
    """Return the number of threads in all blocks of a launch over `rows`."""
    return 1 if is_on_host(rows) else get_block_count(rows) * target_kernel.block_size


def _compile_primitive(source: Function) -> Function:
    return cast(Function, numba.njit(inline="always")(source))


@_compile_primitive
def thread_index() -> int:
    return 0


@_compile_primitive
def thread_count() -> int:
    return 1


@_compile_primitive
def block_index() -> int:
    return 0


@_compile_primitive
def block_count() -> int:
    return 1


@_compile_primitive
def block_sum(value: float) -> float:
    """Return the sum over the block's threads. All must call it, and all get the result."""
    return value


@_compile_primitive
def block_min(value: float) -> float:
    return value


@_compile_primitive
def block_max(value: float) -> float:
    return value


@_compile_primitive
def atomic_add(row: Array, index: int, value: float) -> None:
    row[index] += value
