"""Products of a large float32 matrix with a few vectors.

BLAS first copies the matrix into blocks, which takes longer than the arithmetic. These CPU loops
read it in place, and prefetch the next rows while they compute. LLVM does not block registers by
itself, so the inner loop is written in its IR.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpumeth_kernels.arrays import Array, is_on_host
from gpumeth_kernels.cache import get_host_cpu_levels
from gpumeth_kernels.dsl import cpu_kernel

# The inner loop keeps 3 x 4 sums in AVX2's 16 registers, which hold 8 values each.
_A_COUNT, _B_COUNT, _LANES = 3, 4, 8
_STRIP_WIDTH, _STRIP_HEIGHT = _A_COUNT * _LANES, 16
_MAX_VECTORS, _MIN_ROWS = 16, 128  # otherwise BLAS is as fast
_HAS_AVX2 = bool(get_host_cpu_levels())


def _create_inner_loop(*, broadcasts_b: bool) -> Callable[..., None]:
    """Return a function that adds to `out[i, j]` the sum of `a[i, t] * b[j, t]` for t < `length`.

    An operand is a byte address and two strides, and each element is a SIMD vector. With
    `broadcasts_b`, an element of `b` is one value. Each step prefetches `upcoming[0, t]`.
    """
    vector, word = ir.VectorType(ir.FloatType(), _LANES), ir.IntType(32)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, out, upcoming, length = arguments

        def get_pointer(operand: Any, i: Any, j: Any, element_type: Any = vector) -> Any:
            address, *strides = cgutils.unpack_tuple(builder, operand)
            for index, stride in zip((i, j), strides, strict=True):
                index_value = stride.type(index) if isinstance(index, int) else index
                address = builder.add(address, builder.mul(stride, index_value))
            return builder.inttoptr(address, element_type.as_pointer())

        def load_b(j: int, t: Any) -> Any:
            if not broadcasts_b:
                return builder.load(get_pointer(b, j, t), align=4)
            value = builder.load(get_pointer(b, j, t, vector.element))
            first_lane = builder.insert_element(vector(None), value, word(0))
            return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(word, _LANES)(None))

        def add_to(pointer: Any, value: Any) -> None:
            total = builder.fadd(builder.load(pointer, align=4), value, flags=("contract",))
            builder.store(total, pointer, align=4)

        pairs = list(product(range(_A_COUNT), range(_B_COUNT)))
        sums = {pair: cgutils.alloca_once_value(builder, vector(None)) for pair in pairs}
        with cgutils.for_range(builder, length) as loop:
            pointer = get_pointer(upcoming, 0, loop.index, ir.IntType(8))
            prefetch_type = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
            prefetch = cgutils.get_or_insert_function(
                builder.module, prefetch_type, "llvm.prefetch.p0"
            )
            builder.call(prefetch, [pointer, word(0), word(2), word(1)])  # read, to L2, data
            a_values = [
                builder.load(get_pointer(a, i, loop.index), align=4) for i in range(_A_COUNT)
            ]
            for j in range(_B_COUNT):
                b_value = load_b(j, loop.index)
                for i, a_value in enumerate(a_values):
                    add_to(sums[i, j], builder.fmul(a_value, b_value, flags=("contract",)))
        for i, j in pairs:
            add_to(get_pointer(out, i, j), builder.load(sums[i, j]))

    def declare(context: Any, a: Any, b: Any, out: Any, upcoming: Any, length: Any) -> Any:
        return types.void(*[types.UniTuple(types.int64, 3)] * 4, types.int64), emit

    inner_loop: Callable[..., None] = intrinsic(declare)
    return inner_loop


_add_scaled_rows = _create_inner_loop(broadcasts_b=True)
_add_row_products = _create_inner_loop(broadcasts_b=False)


@cpu_kernel
def _combine_rows(vectors: Array, matrix: Array, out: Array) -> None:
    (height, width), stride = matrix.shape, matrix.strides[0]
    step = 4 * _STRIP_WIDTH * _B_COUNT // len(vectors)  # one strip's prefetches cover the next
    for row in range(0, height, _STRIP_HEIGHT):
        length = min(_STRIP_HEIGHT, height - row)
        start = np.int64(matrix.ctypes.data) + row * stride
        upcoming = start + length * stride
        for column in range(0, width + 1 - _STRIP_WIDTH, _STRIP_WIDTH):
            for k in range(0, len(vectors), _B_COUNT):
                _add_scaled_rows(
                    (start + 4 * column, 4 * _LANES, stride),
                    (np.int64(vectors.ctypes.data) + 4 * (k * height + row), 4 * height, 4),
                    (np.int64(out.ctypes.data) + k * stride + 4 * column, 4 * _LANES, stride),
                    (upcoming, 0, step),
                    length,
                )
                upcoming += length * step


@cpu_kernel
def _dot_rows(vectors: Array, matrix: Array, lane_sums: Array, out: Array) -> None:
    (height, width), stride = matrix.shape, matrix.strides[0]
    length, step = width // _LANES, 4 * _LANES * _A_COUNT * _B_COUNT // len(vectors)
    for first_row in range(0, height, _A_COUNT):
        row = min(first_row, height - _A_COUNT)
        start = np.int64(matrix.ctypes.data) + row * stride
        for k in range(0, len(vectors), _B_COUNT):
            lane_sums[:] = 0
            _add_row_products(
                (start, stride, 4 * _LANES),
                (np.int64(vectors.ctypes.data) + k * stride, stride, 4 * _LANES),
                (np.int64(lane_sums.ctypes.data), lane_sums.strides[0], lane_sums.strides[1]),
                (start + _A_COUNT * stride + k // _B_COUNT * length * step, 0, step),
                length,
            )
            for i in range(_A_COUNT):
                for j in range(_B_COUNT):
                    total = np.float32(0)
                    for lane in range(_LANES):
                        total += lane_sums[i, j, lane]
                    out[k + j, row + i] = total


def _pad_vectors(vectors: Array, matrix: Array) -> np.ndarray | None:
    """Return `vectors` with zeros up to a multiple of `_B_COUNT`, or None if BLAS should run."""
    is_skinny = 1 < len(vectors) <= _MAX_VECTORS and len(matrix) >= _MIN_ROWS
    is_supported = _HAS_AVX2 and is_on_host(matrix) and matrix.flags.c_contiguous
    if not (is_skinny and is_supported and matrix.dtype == np.float32):
        return None
    padded = np.zeros((len(vectors) + -len(vectors) % _B_COUNT, vectors.shape[1]), np.float32)
    padded[: len(vectors)] = vectors
    return padded


def combine_rows(vectors: Array, matrix: Array) -> Array:
    """Return `vectors @ matrix`."""
    if (padded := _pad_vectors(vectors, matrix)) is None:
        return vectors @ matrix
    end = matrix.shape[1] - matrix.shape[1] % _STRIP_WIDTH
    out = np.zeros((len(padded), matrix.shape[1]), np.float32)
    out[:, end:] = padded @ matrix[:, end:]  # which also checks the shapes
    _combine_rows(padded, matrix, out)
    return out[: len(vectors)]


def dot_rows(vectors: Array, matrix: Array) -> Array:
    """Return `vectors @ matrix.T`."""
    if (padded := _pad_vectors(vectors, matrix)) is None:
        return vectors @ matrix.T
    end = matrix.shape[1] - matrix.shape[1] % _LANES
    remainder = padded[:, end:] @ matrix[:, end:].T
    out = np.empty_like(remainder)
    _dot_rows(padded, matrix, np.empty((_A_COUNT, _B_COUNT, _LANES), np.float32), out)
    return (out + remainder)[: len(vectors)]
