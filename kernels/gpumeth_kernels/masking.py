"""Masks over rows of values."""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    block_max,
    f64,
    i64,
    isnan,
    kernel,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grids import locate_on_grid

_GROUP_WIDTH = 32


@kernel()
def _find_empty_rows(values: Array, is_masked: Array, out: Array) -> None:
    for row in range(block_index(), values.shape[0], block_count()):
        has_value = 0.0
        for j in range(thread_index(), values.shape[1], thread_count()):
            if not (is_masked[row, j] or isnan(values[row, j])):
                has_value = 1.0
                break
        has_value = block_max(has_value)
        if thread_index() == 0:
            out[row] = has_value == 0.0


def find_empty_rows(values: Array, is_masked: Array) -> Array:
    """Return the rows in which every value is masked or NaN."""
    out = get_namespace(values).empty(len(values), np.bool_)
    _find_empty_rows(values, is_masked, out)
    return out


@kernel(splits_rows=True)
def _encode_masked_values(
    values: Array, is_masked: Array, is_cleared: Array, nan_bits: int, step_count: int, bits: Array
) -> None:
    width = i64(values.shape[1])
    for row in range(block_index(), values.shape[0], block_count()):
        mask = is_masked[row]
        target = bits[row]
        # Most groups have no masked value, and the test for that is vectorized.
        for start in range(thread_index() * _GROUP_WIDTH, width, thread_count() * _GROUP_WIDTH):
            stop = start + _GROUP_WIDTH if start + _GROUP_WIDTH < width else width
            has_masked = stop == width
            if not has_masked:
                for k in range(_GROUP_WIDTH):
                    has_masked = has_masked | mask[u64(start + k)]
            for j in range(start, stop if has_masked else start):
                if mask[u64(j)]:
                    x = f64(values[row, u64(j)])
                    step = i64(locate_on_grid(x, 0.0, 1.0, False) * step_count + 0.5)
                    target[u64(j)] = nan_bits + (0 if isnan(x) else step + 1)
            for j in range(start, stop if is_cleared[row] else start):
                target[u64(j)] = nan_bits


def encode_masked_values(
    values: Array, is_masked: Array, is_cleared: Array, nan_bits: int, step_count: int
) -> None:
    """Set the bits of masked float32 `values` to `nan_bits + 1 + round(value * step_count)`.

    A NaN, and every value of the rows in `is_cleared`, gets `nan_bits`.
    """
    _encode_masked_values(
        values, is_masked, is_cleared, nan_bits, step_count, values.view(np.int32)
    )
