"""Histograms that also keep each bin's sum and sum of squares, and their quantiles."""

from collections.abc import Sequence

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    accumulate,
    atomic_add,
    block_count,
    block_index,
    block_sum,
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


@kernel(splits_rows=True)
def _compute_histogram(
    values: Array, low: Array, high: Array, is_sqrt_scale: bool, out: Array
) -> None:
    power_count = out.shape[1]
    bin_count = out.shape[2]
    for row in range(block_index(), values.shape[0], block_count()):
        source = values[row]
        counts = out[row, 0]
        sums = out[row, 1 if power_count > 1 else 0]
        square_sums = out[row, power_count - 1]
        start = low[row]
        inverse_width = 1.0 / (high[row] - start)
        for j in range(thread_index(), values.shape[1], thread_count()):
            x = f64(source[j])
            if not isnan(x):
                position = locate_on_grid(x, start, inverse_width, is_sqrt_scale)
                bin_index = u64(find_bin(position, bin_count))
                atomic_add(counts, bin_index, 1.0)
                if power_count > 1:
                    atomic_add(sums, bin_index, x)
                if power_count > 2:
                    atomic_add(square_sums, bin_index, x * x)


def compute_histogram(values: Array, grid: Grid, power_count: int = 1) -> Array:
    """Return each bin's count, sum and sum of squares, with shape (rows, power_count, bins).

    Only the first `power_count` of these three are computed.
    """
    out = get_namespace(values).zeros((len(values), power_count, grid.bin_count), np.float64)
    _compute_histogram(values, grid.low, grid.high, grid.is_sqrt_scale, out)
    return out


@device_function
def sum_bins(weights: Array, start: int, stop: int) -> float:
    """Return the sum of `weights[start:stop]`. It is a barrier."""
    total = 0.0
    for j in range(start + thread_index(), stop, thread_count()):
        total = accumulate(total, weights[u64(j)])
    return block_sum(total)


@device_function
def find_bin_above(weights: Array, level: float) -> int:
    """Return the first bin whose cumulative weight exceeds `level`, or else the last bin.

    It is a barrier. Bisection reads each weight about once, and needs no cumulative sum.
    """
    start = i64(0)
    stop = i64(weights.shape[0])
    while stop - start > 1:
        middle = (start + stop) >> 1
        total = sum_bins(weights, start, middle)
        if total > level:
            stop = middle
        else:
            start = middle
            level -= total
    return start


@kernel(block_size=32)
def _find_quantile_bins(counts: Array, levels: Array, out: Array) -> None:
    for row in range(block_index(), counts.shape[0], block_count()):
        source = counts[row]
        for k in range(thread_index(), levels.shape[1], thread_count()):
            index = i64(0)
            total = source[0]
            while total <= levels[row, k] and index < counts.shape[1] - 1:
                index += 1
                total += source[u64(index)]
            out[row, k] = index


def find_quantile_bins(counts: Array, totals: Array, fractions: Sequence[float | Array]) -> Array:
    """Return the bin of each quantile, with shape (rows, fractions). A fraction may vary by row.

    `totals` are the row sums of `counts`. The search stops early, which suits low quantiles.
    """
    xp = get_namespace(counts)
    levels = xp.stack([fraction * totals for fraction in fractions], axis=1)
    out = xp.empty(levels.shape, np.int64)
    _find_quantile_bins(xp.ascontiguousarray(counts), levels, out)
    return out
