"""Sums over groups of samples. Here rows are samples and columns are probes, as in a store.

Each block processes a tile of probes and each thread one probe, so threads are independent.
"""

from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    NAN,
    block_count,
    block_index,
    device_function,
    f32,
    f64,
    isnan,
    kernel,
    thread_count,
    thread_index,
    u64,
)

TILE_WIDTH = 256
# A power-of-two row stride would cause CPU cache conflicts.
SCRATCH_WIDTH = TILE_WIDTH + 8


class SampleGroups(NamedTuple):
    """Group g is the samples `order[starts[g]:starts[g + 1]]`. Other samples are excluded."""

    order: Array
    starts: Array


def get_tile_starts(values: Array) -> Array:
    return get_namespace(values).arange(0, values.shape[1], TILE_WIDTH)


@device_function
def get_tile_length(tile_start: int, width: int) -> int:
    return TILE_WIDTH if tile_start + TILE_WIDTH < width else width - tile_start


@device_function
def clamp_row(index: int, end: int) -> tuple[int, float]:
    """Return `index` and weight 1, or `end - 1` and weight NaN if `index` is out of range."""
    return u64(index if index < end else end - 1), f32(1.0 if index < end else NAN)


@device_function
def _get_member_row(order: Array, index: int, end: int) -> tuple[int, float]:
    clamped_index, weight = clamp_row(index, end)
    return u64(order[clamped_index]), weight


@device_function
def _count_if_present(x: float) -> tuple[float, float]:
    return (0.0 if isnan(x) else 1.0), (0.0 if isnan(x) else f64(x))


@kernel()
def _compute_group_moments(
    tile_starts: Array, values: Array, order: Array, starts: Array, out: Array
) -> None:
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        length = get_tile_length(tile_start, values.shape[1])
        for group in range(starts.shape[0] - 1):
            count = out[0, group]
            total = out[1, group]
            sum_of_squares = out[2, group]
            end = starts[group + 1]
            # Unrolled by four samples, since loading and storing the sums costs more than adding.
            for member in range(starts[group], end, 4):
                row_a, weight_a = _get_member_row(order, member, end)
                row_b, weight_b = _get_member_row(order, member + 1, end)
                row_c, weight_c = _get_member_row(order, member + 2, end)
                row_d, weight_d = _get_member_row(order, member + 3, end)
                for j in range(thread_index(), length, thread_count()):
                    column = u64(tile_start + j)
                    has_a, a = _count_if_present(values[row_a, column] * weight_a)
                    has_b, b = _count_if_present(values[row_b, column] * weight_b)
                    has_c, c = _count_if_present(values[row_c, column] * weight_c)
                    has_d, d = _count_if_present(values[row_d, column] * weight_d)
                    count[column] += has_a + has_b + has_c + has_d
                    total[column] += a + b + c + d
                    sum_of_squares[column] += a * a + b * b + c * c + d * d
            for j in range(thread_index(), length, thread_count()):
                column = u64(tile_start + j)
                mean = total[column] / count[column] if count[column] > 0.0 else 0.0
                centred_ss = sum_of_squares[column] - mean * total[column]
                sum_of_squares[column] = centred_ss if centred_ss > 0.0 else 0.0
                total[column] = mean


def compute_group_moments(values: Array, groups: SampleGroups) -> Array:
    """Return the count, mean and centred sum of squares, with shape (3, groups, probes).

    All three are 0 for a group with no values.
    """
    out = get_namespace(values).zeros((3, len(groups.starts) - 1, values.shape[1]), np.float64)
    _compute_group_moments(get_tile_starts(values), values, groups.order, groups.starts, out)
    return out


@kernel(splits_rows=True)
def _subtract_means(values: Array, means: Array) -> None:
    for row in range(block_index(), values.shape[0], block_count()):
        target = values[row]
        for j in range(thread_index(), values.shape[1], thread_count()):
            deviation = target[j] - means[j]
            target[j] = 0.0 if isnan(deviation) else deviation


def centre_columns(values: Array, all_samples: SampleGroups) -> Array:
    """Centre each probe in place, with 0 for NaN. Return the means and the sums of squares."""
    moments = compute_group_moments(values, all_samples)[1:, 0]
    _subtract_means(values, moments[0])
    return moments
