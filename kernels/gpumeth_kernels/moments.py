"""Count, mean, variance and range of each row, over its non-missing values."""

from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    NAN,
    accumulate,
    block_count,
    block_index,
    block_max,
    block_min,
    block_sum,
    device_function,
    f32,
    f64,
    get_block_count,
    isnan,
    kernel,
    max_num,
    min_num,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import clamp_row
from gpumeth_kernels.streaming import (
    BLOCK_SIZE,
    find_first_value,
    limit_length,
    pad_width,
    split_columns,
)

_SUMS_PER_PROBE = 2


class Moments(NamedTuple):
    """One value per row. The variance divides by n - 1, and undefined statistics are NaN."""

    n: Array
    mean: Array
    variance: Array
    minimum: Array
    maximum: Array


@kernel()
def _compute_moments(values: Array, out: Array) -> None:
    for row in range(block_index(), values.shape[0], block_count()):
        source = values[row]
        missing_count = 0
        total = 0.0
        minimum = INF
        maximum = -INF
        for j in range(thread_index(), values.shape[1], thread_count()):
            x = f64(source[j])
            missing_count += 1 if isnan(x) else 0
            total = accumulate(total, 0.0 if isnan(x) else x)
        # LLVM vectorizes sums and extremes, but not both in one loop.
        for j in range(thread_index(), values.shape[1], thread_count()):
            x = f64(source[j])
            minimum = min_num(minimum, INF if isnan(x) else x)
            maximum = max_num(maximum, -INF if isnan(x) else x)
        count = values.shape[1] - block_sum(f64(missing_count))
        mean = block_sum(total) / count
        minimum = block_min(minimum)
        maximum = block_max(maximum)
        sum_of_squares = 0.0
        for j in range(thread_index(), values.shape[1], thread_count()):
            x = f64(source[j])
            sum_of_squares = accumulate(
                sum_of_squares, 0.0 if isnan(x) else (x - mean) * (x - mean)
            )
        sum_of_squares = block_sum(sum_of_squares)
        if thread_index() == 0:
            out[0, row] = count
            out[1, row] = mean
            out[2, row] = sum_of_squares / (count - 1.0) if count > 1.0 else NAN
            out[3, row] = minimum if count > 0.0 else NAN
            out[4, row] = maximum if count > 0.0 else NAN


def compute_moments(values: Array) -> Moments:
    out = get_namespace(values).empty((5, values.shape[0]), np.float64)
    _compute_moments(values, out)
    return Moments(out[0], out[1], out[2], out[3], out[4])


@device_function
def _clip_beta(beta: float) -> float:
    low = f32(0.0) if beta < f32(0.0) else beta
    return f32(1.0) if low > f32(1.0) else low


@device_function
def _count_deviation(x: float, pivot: float) -> tuple[float, float]:
    return f32(0.0) if isnan(x) else f32(1.0), 0.0 if isnan(x) else f64(x) - pivot


@device_function
def _extend_range(minimum: float, maximum: float, x: float) -> tuple[float, float]:
    return x if x < minimum else minimum, x if x > maximum else maximum


@kernel(block_size=BLOCK_SIZE)
def _compute_beta_moments(
    tile_starts: Array, tile_width: int, betas: Array, scratch: Array, out: Array
) -> None:
    row_count = betas.shape[0]
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        length = limit_length(tile_start, tile_width, betas.shape[1])
        counts = scratch[block_index(), 0]
        minima = scratch[block_index(), 1]
        maxima = scratch[block_index(), 2]
        totals = out[1]
        sum_of_squares = out[2]
        # Sums are shifted by a probe's first value, so that the one-pass variance is accurate.
        pivots = out[0]
        for j in range(thread_index(), length, thread_count()):
            pivots[u64(tile_start + j)] = _clip_beta(find_first_value(betas, tile_start + j))
            totals[u64(tile_start + j)] = 0.0
            sum_of_squares[u64(tile_start + j)] = 0.0
            counts[j] = 0.0
            minima[j] = INF
            maxima[j] = -INF
        for i in range(0, row_count, 4):
            row_a, weight_a = clamp_row(i, row_count)
            row_b, weight_b = clamp_row(i + 1, row_count)
            row_c, weight_c = clamp_row(i + 2, row_count)
            row_d, weight_d = clamp_row(i + 3, row_count)
            for j in range(thread_index(), length, thread_count()):
                probe = u64(tile_start + j)
                a = _clip_beta(betas[row_a, probe] * weight_a)
                b = _clip_beta(betas[row_b, probe] * weight_b)
                c = _clip_beta(betas[row_c, probe] * weight_c)
                d = _clip_beta(betas[row_d, probe] * weight_d)
                low, high = _extend_range(minima[j], maxima[j], a)
                low, high = _extend_range(low, high, b)
                low, high = _extend_range(low, high, c)
                low, high = _extend_range(low, high, d)
                minima[j] = low
                maxima[j] = high
                has_a, delta_a = _count_deviation(a, pivots[probe])
                has_b, delta_b = _count_deviation(b, pivots[probe])
                has_c, delta_c = _count_deviation(c, pivots[probe])
                has_d, delta_d = _count_deviation(d, pivots[probe])
                counts[j] += has_a + has_b + has_c + has_d
                totals[probe] += delta_a + delta_b + delta_c + delta_d
                sum_of_squares[probe] += (
                    delta_a * delta_a + delta_b * delta_b + delta_c * delta_c + delta_d * delta_d
                )
        for j in range(thread_index(), length, thread_count()):
            probe = u64(tile_start + j)
            count = f64(counts[j])
            shift = totals[probe] / count
            centred_ss = sum_of_squares[probe] - shift * totals[probe]
            out[1, probe] = pivots[probe] + shift
            out[0, probe] = count
            out[2, probe] = centred_ss / (count - 1.0) if count > 1.0 else NAN
            out[3, probe] = f64(minima[j]) if count > 0.0 else NAN
            out[4, probe] = f64(maxima[j]) if count > 0.0 else NAN


def compute_beta_moments(betas: Array) -> Moments:
    """Return the moments of each column of `betas` (samples by probes), clipped to [0, 1]."""
    xp, (tile_starts, width) = get_namespace(betas), split_columns(betas, _SUMS_PER_PROBE)
    out = xp.empty((5, betas.shape[1]))
    scratch = xp.empty((get_block_count(tile_starts), 3, pad_width(width)), np.float32)
    _compute_beta_moments(tile_starts, width, betas, scratch, out)
    return Moments(out[0], out[1], out[2], out[3], out[4])
