"""Dispatch between NumPy and CuPy by array type."""

from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

# A NumPy or CuPy array. CuPy ships no types, so a union would check nothing.
Array: TypeAlias = Any


@cache
def load_cupy() -> ModuleType:
    import cupy

    # Each reduction would take CUB's templates 5 to 10 s to compile.
    cupy._core.set_reduction_accelerators([])
    return cupy


def is_on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray)


def get_namespace(array: Array) -> ModuleType:
    return np if is_on_host(array) else load_cupy()


def to_host(array: Array) -> np.ndarray:
    return array if is_on_host(array) else array.get()


def count_true(mask: Array) -> Array:
    """Count True by row. NumPy counts a 1-D array 20 times faster than along an axis."""
    xp = get_namespace(mask)
    if xp is np:
        return np.array([np.count_nonzero(row) for row in mask], np.int64)
    return mask.sum(axis=1)
