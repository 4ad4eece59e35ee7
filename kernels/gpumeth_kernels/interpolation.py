"""Piecewise-linear functions with non-uniform knots, such as an array's distinct signals."""

from collections.abc import Mapping

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    NAN,
    block_count,
    block_index,
    device_function,
    f64,
    i64,
    isnan,
    kernel,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grids import Grid, find_bin, locate_on_grid
from gpumeth_kernels.histogram import compute_histogram

_MAX_BUCKETS = 2**16
_BELOW_FLOAT32_RANGE = -1e300


@kernel(splits_rows=True)
def _interpolate_columns(
    matrix: Array, columns: Array, buckets: Array, padded_knots: Array, padded_values: Array
) -> None:
    bucket_count = buckets.shape[1] - 1
    for row in range(block_index(), matrix.shape[0], block_count()):
        values = matrix[row]
        bucket_starts = buckets[row]
        knots = padded_knots[row]
        knot_values = padded_values[row]
        last_knot = i64(bucket_starts[bucket_count]) - 1
        if last_knot > 0:
            start = f64(knots[0])
            inverse_width = 1.0 / (f64(knots[last_knot]) - start)
            for j in range(thread_index(), columns.shape[0], thread_count()):
                column = u64(columns[j])
                x = f64(values[column])
                bucket = find_bin(locate_on_grid(x, start, inverse_width, True), bucket_count)
                low = i64(bucket_starts[u64(bucket)])
                high = i64(bucket_starts[u64(bucket + 1)])
                while high - low > 1:
                    middle = (low + high) >> 1
                    is_at_or_above = f64(knots[u64(middle)]) <= x
                    low = middle if is_at_or_above else low
                    high = high if is_at_or_above else middle
                if f64(knots[u64(low)]) == x:
                    values[column] = knot_values[u64(low)]
                elif not isnan(x):
                    low = low - 1 if (f64(knots[u64(low)]) > x) | (low == last_knot) else low
                    low = low if low > 0 else low - low
                    left_knot = f64(knots[u64(low)])
                    fraction = locate_on_grid(
                        x, left_knot, 1.0 / (f64(knots[u64(low + 1)]) - left_knot), False
                    )
                    left_value = f64(knot_values[u64(low)])
                    values[column] = left_value + fraction * (
                        f64(knot_values[u64(low + 1)]) - left_value
                    )


def interpolate_columns(
    matrix: Array, columns: Array, functions: Mapping[int, tuple[np.ndarray, np.ndarray]]
) -> None:
    """Map `matrix[row, columns]` in place, as `numpy.interp` would. `columns` must be unique.

    `functions` holds the knots and their values, on the host, of each row to map. There must be at
    least two knots, all distinct. A histogram of them narrows each binary search.
    """
    if not functions:
        return
    xp, width = get_namespace(matrix), max(len(knots) for knots, _ in functions.values())
    padded, bounds = (
        np.full((2, len(matrix), width), np.nan, np.float32),
        np.zeros((2, len(matrix))),
    )
    for row, (knots, knot_values) in functions.items():
        padded[0, row, : len(knots)], padded[1, row, : len(knots)] = knots, knot_values
        bounds[:, row] = padded[0, row, [0, len(knots) - 1]]
    padded_knots, padded_values = xp.asarray(padded)
    low, high = xp.asarray(bounds)
    grid = Grid(low, high, min(8 * width, _MAX_BUCKETS), is_sqrt_scale=True)
    buckets = xp.zeros((len(matrix), grid.bin_count + 1), np.int32)
    knot_counts = compute_histogram(padded_knots, grid)[:, 0].astype(np.int32)
    buckets[:, 1:] = xp.cumsum(knot_counts, axis=1, dtype=np.int32)
    _interpolate_columns(matrix, columns, buckets, padded_knots, padded_values)


@device_function
def _count_below(sorted_values: Array, limit: float) -> int:
    low = i64(0)
    high = i64(sorted_values.shape[0])
    while low < high:
        middle = (low + high) >> 1
        if sorted_values[middle] < limit:
            low = middle + 1
        else:
            high = middle
    return low


@kernel(splits_rows=True)
def _write_quantiles(sorted_rows: Array, offset: int, out: Array) -> None:
    width = sorted_rows.shape[1]
    for row in range(block_index(), sorted_rows.shape[0], block_count()):
        source = sorted_rows[row]
        target = out[row]
        first = _count_below(source, _BELOW_FLOAT32_RANGE)
        last = _count_below(source, INF) - 1
        if last - first == width - 1:
            for j in range(thread_index(), width, thread_count()):
                target[u64(offset + j)] = source[j]
        else:
            for j in range(thread_index(), width, thread_count()):
                quantile = NAN
                if last >= first:
                    position = first + (last - first) * (j / (width - 1.0))
                    lower = i64(position)
                    left = f64(source[u64(lower)])
                    right = f64(source[u64(lower + 1 if lower < last else last)])
                    quantile = left + (position - lower) * (right - left)
                target[u64(offset + j)] = quantile


def write_quantiles(sorted_rows: Array, out: Array, offset: int) -> None:
    """Write evenly spaced quantiles of each row's finite values to `out[:, offset:]`.

    There is one for each column of the float32 `sorted_rows`, in which NaN is last.
    """
    _write_quantiles(sorted_rows, offset, out)
