"""Well-separated clusters of any size among each probe's M-values.

A histogram is split at its valleys, and adjacent segments are merged until all are well separated.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    block_count,
    block_index,
    device_function,
    f32,
    f64,
    fma32,
    get_block_count,
    i32,
    i64,
    kernel,
    max_num,
    min_num,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import SCRATCH_WIDTH, get_tile_length, get_tile_starts
from gpumeth_kernels.m_values import to_beta

MAX_CUTS = 3
MIN_BETA_SEPARATION = 0.1

_BIN_COUNT, _BINS_PER_UNIT, _MIN_M_VALUE = 80, 4.0, -10.0
_MAX_SEGMENTS = _BIN_COUNT // 2
# A histogram has an empty bin on either side, and then one for NaN.
_MISSING_BIN, _HISTOGRAM_LENGTH = _BIN_COUNT + 2, _BIN_COUNT + 3
_ZERO_POSITION = 1 - _MIN_M_VALUE * _BINS_PER_UNIT
_ROWS_PER_STEP = 16
# The scratch rows: four statistics per segment.
_COUNTS, _SUMS, _SQUARE_SUMS, _ENDS, _SCRATCH_ROWS = (n * _MAX_SEGMENTS for n in range(5))
# The halves of a normal distribution are 2.7 SD apart, and those of a uniform one 3.5.
_MIN_SEPARATION, _SMALL_SAMPLE_PENALTY = 4.0, 24.0


@device_function
def _to_m_value(position: float) -> float:
    return _MIN_M_VALUE + (position - 0.5) / _BINS_PER_UNIT


@kernel()
def _find_cuts(
    tile_starts: Array,
    values: Array,
    samples: Array,
    scratch: Array,
    scratch_bins: Array,
    histograms: Array,
    cuts: Array,
) -> None:
    tile_bins = scratch_bins[block_index()]
    # Tiles are the inner loop, so that a CPU reads each row of `values` in order.
    for first in range(0, samples.shape[0], _ROWS_PER_STEP):
        remaining = samples.shape[0] - first
        row_count = _ROWS_PER_STEP if remaining > _ROWS_PER_STEP else remaining
        for tile in range(block_index(), tile_starts.shape[0], block_count()):
            tile_start = tile_starts[tile]
            length = get_tile_length(tile_start, values.shape[1])
            # Separate loops find the bins, because only those can be vectorized.
            for row in range(row_count):
                i = u64(samples[first + row])
                for j in range(thread_index(), length, thread_count()):
                    x = values[i, u64(tile_start + j)]
                    position = fma32(f32(x), f32(_BINS_PER_UNIT), f32(_ZERO_POSITION))
                    position = f32(1.0) if position < f32(1.0) else position
                    position = f32(_BIN_COUNT) if position > f32(_BIN_COUNT) else position
                    tile_bins[row, j] = i32(position if x == x else f32(_MISSING_BIN))
            for row in range(row_count):
                for j in range(thread_index(), length, thread_count()):
                    histograms[u64(tile_start + j), u64(tile_bins[row, j])] += i32(1)
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        workspace = scratch[block_index()]
        tile_start = tile_starts[tile]
        length = get_tile_length(tile_start, values.shape[1])
        for row in range(_SCRATCH_ROWS):
            for j in range(thread_index(), length, thread_count()):
                workspace[row, j] = 0.0
        for j in range(thread_index(), length, thread_count()):
            histogram = histograms[u64(tile_start + j)]
            cut_count = 0
            peak = 0.0
            valley = 0.0
            valley_start = 0
            valley_end = 0
            for k in range(1, _BIN_COUNT + 1):
                height = f64(histogram[u64(k - 1)] + 2.0 * histogram[k] + histogram[u64(k + 1)])
                if (
                    height > valley
                    and height >= 2.0 * valley
                    and peak >= 2.0 * valley
                    and peak > 0.0
                ):
                    workspace[_ENDS + cut_count, j] = 0.5 * (valley_start + valley_end)
                    cut_count += 1 if cut_count < _MAX_SEGMENTS - 1 else 0
                    peak = 0.0
                if height > peak or height < valley:
                    peak = max_num(peak, height)
                    valley = height
                    valley_start = k
                valley_end = k if height == valley else valley_end
            workspace[_ENDS + cut_count, j] = _BIN_COUNT
            segment = 0
            for k in range(1, _BIN_COUNT + 1 if cut_count > 0 else 1):
                segment += 1 if k > workspace[_ENDS + segment, j] else 0
                workspace[_COUNTS + segment, j] += f64(histogram[k])
                workspace[_SUMS + segment, j] += f64(histogram[k]) * k
                workspace[_SQUARE_SUMS + segment, j] += f64(histogram[k]) * k * k
            is_merging = cut_count > 0
            while is_merging:
                count = 0.0
                within_ss = 0.0
                for p in range(cut_count + 1):
                    size = max_num(f64(workspace[_COUNTS + p, j]), 1e-9)
                    count += size
                    within_ss += (
                        workspace[_SQUARE_SUMS + p, j]
                        - workspace[_SUMS + p, j] * workspace[_SUMS + p, j] / size
                    )
                min_score = INF
                weakest_cut = 0
                for p in range(cut_count):
                    left_count = max_num(f64(workspace[_COUNTS + p, j]), 1e-9)
                    right_count = max_num(f64(workspace[_COUNTS + p + 1, j]), 1e-9)
                    left_mean = workspace[_SUMS + p, j] / left_count
                    right_mean = workspace[_SUMS + p + 1, j] / right_count
                    pair_variance = (
                        workspace[_SQUARE_SUMS + p, j] + workspace[_SQUARE_SUMS + p + 1, j]
                    )
                    pair_variance = (
                        pair_variance
                        - left_count * left_mean * left_mean
                        - right_count * right_mean * right_mean
                    ) / (left_count + right_count)
                    score = (
                        (right_mean - left_mean)
                        * (right_mean - left_mean)
                        / max_num(max_num(pair_variance, within_ss / count), 0.1)
                    )
                    beta_distance = to_beta(_to_m_value(right_mean)) - to_beta(
                        _to_m_value(left_mean)
                    )
                    score = (
                        score
                        if beta_distance >= MIN_BETA_SEPARATION
                        and left_count > 0.5
                        and right_count > 0.5
                        else 0.0
                    )
                    weakest_cut = p if score < min_score else weakest_cut
                    min_score = min_num(min_score, score)
                threshold = _MIN_SEPARATION + _SMALL_SAMPLE_PENALTY / count
                is_merging = min_score < threshold * threshold or cut_count > MAX_CUTS
                if is_merging:
                    for p in range(weakest_cut, cut_count):
                        merge_weight = 1.0 if p == weakest_cut else 0.0
                        for start in range(_COUNTS, _ENDS, _MAX_SEGMENTS):
                            workspace[start + p, j] = (
                                merge_weight * workspace[start + p, j] + workspace[start + p + 1, j]
                            )
                        workspace[_ENDS + p, j] = workspace[_ENDS + p + 1, j]
                    cut_count -= 1
                    is_merging = cut_count > 0
            for p in range(MAX_CUTS):
                edge = _to_m_value(i64(workspace[_ENDS + p, j]) + 0.5)
                cuts[p, u64(tile_start + j)] = edge if p < cut_count else INF


def find_cuts(m: Array, samples: Array) -> Array:
    """Return the ascending M-values between clusters, padded with infinity to `MAX_CUTS` rows."""
    xp, tile_starts = get_namespace(m), get_tile_starts(m)
    cuts = xp.empty((MAX_CUTS, m.shape[1]), np.float32)
    scratch = xp.empty((get_block_count(tile_starts), _SCRATCH_ROWS, SCRATCH_WIDTH), np.float64)
    bins = xp.empty((get_block_count(tile_starts), _ROWS_PER_STEP, SCRATCH_WIDTH), np.int32)
    histograms = xp.zeros((m.shape[1], _HISTOGRAM_LENGTH), np.int32)
    _find_cuts(tile_starts, m, samples, scratch, bins, histograms, cuts)
    return cuts
