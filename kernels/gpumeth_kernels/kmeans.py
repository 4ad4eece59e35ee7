"""Optimal k-means of each row's values (Wang and Song 2011), and the choice of k by BIC.

A boundary is the index of a cluster's first sorted value. Clusters are added one at a time: the
boundaries of an optimum with k clusters interleave with those for k - 1, so each has a known range.
Lloyd's iteration narrows these ranges, and dynamic programming searches what remains.
"""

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
    fabs,
    float32_from_bits,
    float32_to_bits,
    fma32,
    get_block_count,
    i32,
    i64,
    kernel,
    log,
    max_num,
    min_num,
    sqrt,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.sorting import sort_rows

_LN2, _PI = 0.6931471805599453, 3.141592653589793
_MAX_LOG2_DECAY = 600.0 / _LN2  # of a normal density from its mode
_SEPARATION_TOLERANCE = 1e-6
# A least-squares fit of 2^x - 1 from -0.5 to 0.5, with a relative error of about 1e-7.
_C1, _C2, _C3, _C4, _C5 = 0.693146856, 0.24022238, 0.0555089295, 0.00967169794, 0.00132186725
# Adding this to a float32 leaves its nearest integer in the low bits of the mantissa.
_ROUNDING_OFFSET = 1.5 * 2.0**23


class KMeansClusterings(NamedTuple):
    """For k = 1, 2, ... along the second axis. BIC is NaN with too few distinct values."""

    sorted_rows: Array  # each row sorted, missing values last
    bounds: Array  # (rows, k, k + 1): each cluster's start in `sorted_rows`, then the count
    bic: Array
    selected_k: Array


@device_function
def _compute_mean(sums: Array, reciprocals: Array, start: int, end: int) -> float:
    return (sums[u64(end)] - sums[u64(start)]) * reciprocals[u64(end - start)]


@device_function
def _compute_boundary_span(
    x: Array, sums: Array, reciprocals: Array, n: int, min_size: int, separation: float
) -> float:
    """Return the width of the interval that holds the boundaries of every valid optimum.

    An optimal boundary is midway between two centres. It is therefore at least half of
    `separation` from the mean of all values below it, and from that of all values above it.
    """
    lowest = INF
    highest = -INF
    total = sums[u64(n)]
    for offset in range(thread_index(), n + 1 - 2 * min_size, thread_count()):
        i = u64(min_size + offset)
        low = sums[i] * reciprocals[i] + 0.5 * separation
        high = (total - sums[i]) * reciprocals[u64(n - min_size - offset)] - 0.5 * separation
        low = max_num(low, f64(x[u64(min_size + offset - 1)]))
        high = min_num(high, f64(x[i]))
        lowest = min_num(lowest, low if low <= high else INF)
        highest = max_num(highest, high if low <= high else -INF)
    return block_max(highest) - block_min(lowest)


@device_function
def _narrow_limits(
    x: Array, sums: Array, reciprocals: Array, k: int, is_upper: int, limits: Array
) -> None:
    """Move the lower or upper `limits` of the boundaries toward the optimum, by Lloyd's iteration.

    The iteration is monotonic, and the optimum is a fixed point, so it never passes the optimum.
    """
    step = 1 - 2 * is_upper
    tolerance = 1e-9 * (fabs(f64(x[0])) + fabs(f64(x[u64(limits[k] - 1)]))) + 1e-300
    distance = k
    while 2 * distance >= k:  # otherwise an iteration costs more than it saves
        distance = 0
        for j in range(1, k):
            boundary = i64(limits[j])
            midpoint = 0.0
            for cluster in range(j - 1, j + 1):
                start = i64(limits[u64(cluster)])
                end = i64(limits[u64(cluster + 1)])
                if end <= start:  # the optimal cluster has at least one value
                    start = end - 1 if is_upper > 0 else start
                    end = start + 1
                midpoint += 0.5 * _compute_mean(sums, reciprocals, start, end)
            while step * (midpoint - x[u64(boundary - is_upper)]) > tolerance:
                boundary += step
            distance += step * (boundary - limits[j])
            limits[j] = boundary


@device_function
def _search_boundaries(
    sums: Array, reciprocals: Array, n: int, k: int, gains: Array, indices: Array
) -> None:
    """Set `indices[cluster + 2, end]` to the best start of each cluster, for each possible end.

    Rows 0 and 1 of `indices` are the limits. Minimizing the within-cluster sum of squares maximizes
    the gain, which is the sum of total^2 / size.
    """
    min_start = 0
    max_start = 0
    for cluster in range(k):
        previous_gains = gains[u64(cluster & 1)]
        current_gains = gains[u64(1 - (cluster & 1))]
        starts = indices[u64(cluster + 2)]
        last_end = n - (k - 1 - cluster)
        min_end = i64(indices[0, cluster + 1])
        min_end = min_end if min_end > min_start else min_start + 1
        min_end = min_end if min_end < last_end else last_end
        max_end = i64(indices[1, cluster + 1])
        max_end = max_end if max_end > min_end else min_end
        max_end = max_end if max_end < last_end else last_end
        # The best start is monotonic in the end, so solved ends bound those between them.
        step = 1
        while 2 * step <= max_end - min_end + 1:
            step *= 2
        while step > 0:
            first_end = min_end + step - 1 + 2 * step * thread_index()
            for end in range(first_end, max_end + 1, 2 * step * thread_count()):
                low = i64(starts[u64(end - step)]) if end - step >= min_end else min_start
                high = i64(starts[u64(end + step)]) if end + step <= max_end else max_start
                high = high if high < end else end - 1
                best_gain = -1.0
                best_start = low
                for start in range(low, high + 1):
                    total = sums[u64(end)] - sums[u64(start)]
                    gain = previous_gains[u64(start)] if cluster > 0 else 0.0
                    gain += total * total * reciprocals[u64(end - start)]
                    best_start = start if gain > best_gain else best_start
                    best_gain = gain if gain > best_gain else best_gain
                current_gains[u64(end)] = best_gain
                starts[u64(end)] = best_start
            block_sum(0.0)
            step >>= 1
        min_start = min_end
        max_start = max_end


@device_function
def _compute_density_ratio(log2_distance: float) -> float:
    """Return 2^-`log2_distance` in float32, or a negligible value above a distance of 60."""
    x = log2_distance if log2_distance < f32(60.0) else f32(60.0)
    shifted = f32(_ROUNDING_OFFSET) - x
    x = (f32(_ROUNDING_OFFSET) - shifted) - x
    series = fma32(fma32(fma32(f32(_C5), x, f32(_C4)), x, f32(_C3)), x, f32(_C2))
    series = fma32(fma32(series, x, f32(_C1)), x, f32(1.0))
    exponent = float32_to_bits(shifted) & 0x1FF
    return float32_from_bits(i32(float32_to_bits(series) + (exponent << 23)))


@device_function
def _compute_bic(x: Array, n: int, k: int, bounds: Array, peaks: Array, ratios: Array) -> float:
    """Return the BIC of the normal mixture that has one component per cluster.

    A value's density is 2^`peaks` times `ratios`, which keeps it in the range of float32.
    """
    is_defined = n > 1
    score = 0.0
    quarter = (n + 3) >> 2
    for j in range(thread_index(), 4 * quarter, thread_count()):
        peaks[j] = -1e30 if j < n else 0.0
        ratios[j] = 1.0
    for cluster in range(k):
        start = i64(bounds[cluster])
        size = i64(bounds[cluster + 1]) - start
        pivot = x[start + (size >> 1)]
        total = 0.0
        sum_of_squares = 0.0
        for j in range(thread_index(), size, thread_count()):
            deviation = f64(x[u64(start + j)]) - pivot
            total = accumulate(total, deviation)
            sum_of_squares = accumulate(sum_of_squares, deviation * deviation)
        total = block_sum(total)
        variance = (block_sum(sum_of_squares) - total * total / size) / max_num(size - 1.0, 1.0)
        if x[start] == x[start + size - 1]:  # constant cluster: use the neighbours' distance
            distance = f64(pivot) - x[start - 1] if start > 0 else INF
            if start + size < n:
                distance = min_num(distance, f64(x[start + size]) - pivot)
            is_defined = is_defined and distance > 0.0 and distance < INF
            variance = distance * distance / (1.0 if size == 1 else 36.0) if is_defined else 1.0
        scale = f32(1.0 / sqrt(2.0 * _LN2 * max_num(variance, 1e-70)))
        offset = f32(total / size * scale)
        height = log(sqrt(_LN2 / _PI) * scale * size / n) / _LN2
        rounded_height = f32(height)
        min_term = f32(height - _MAX_LOG2_DECAY)
        # This rounding error is the same for all values, so it would grow with `size`.
        score += _LN2 * size * (height - rounded_height) / thread_count()
        for j in range(thread_index(), n, thread_count()):
            z = fma32(f32(x[j] - pivot), scale, -offset)
            term = fma32(-z, z, rounded_height)
            term = term if term > min_term else min_term
            peak = peaks[j]
            odds = _compute_density_ratio(fabs(term - peak))
            ratios[j] = fma32(
                ratios[j], odds if term > peak else f32(1.0), f32(1.0) if term > peak else odds
            )
            peaks[j] = term if term > peak else peak
    block_sum(0.0)
    for j in range(thread_index(), quarter, thread_count()):
        product = 1.0  # one logarithm serves four values
        peak_sum = 0.0
        for part in range(4):
            product *= ratios[u64(part * quarter + j)]
            peak_sum += peaks[u64(part * quarter + j)]
        score = accumulate(score, _LN2 * peak_sum + log(product))
    score = 2.0 * block_sum(score) - (3.0 * k - 1.0) * log(f64(n))
    return score if is_defined else NAN


@kernel(block_size=64)
def _fit_kmeans(
    sorted_rows: Array,
    reciprocals: Array,
    min_size: int,
    min_separation: float,
    scratch: Array,
    scratch_indices: Array,
    scratch_densities: Array,
    bounds: Array,
    bic: Array,
    selected_k: Array,
) -> None:
    max_k = bounds.shape[1]
    gains = scratch[block_index()]
    sums = gains[2]
    indices = scratch_indices[block_index()]
    densities = scratch_densities[block_index()]
    separation = min_separation - _SEPARATION_TOLERANCE
    for row in range(block_index(), sorted_rows.shape[0], block_count()):
        x = sorted_rows[row]
        row_bounds = bounds[row]
        n = i64(sorted_rows.shape[1])
        while n > 0 and x[u64(n - 1)] != x[u64(n - 1)]:
            n -= 1
        if thread_index() == 0:
            total = 0.0
            sums[0] = 0.0
            for j in range(n):
                total += x[j]
                sums[j + 1] = total
            for j in range(1, max_k + 1):
                row_bounds[0, j] = n
        block_sum(0.0)
        span = _compute_boundary_span(x, sums, reciprocals, n, min_size, separation)
        # BIC's two largest increases, and the k of each if it is valid, or else 1.
        first_increase = -INF
        second_increase = -INF
        first_k = 1
        second_k = 1
        k = 1
        scored_k = 0
        previous_bic = 0.0
        unimodal_bic = INF
        is_multimodal = False
        # A k whose boundaries cannot fit in `span` matters only if it can displace a valid one.
        while k < max_k and k < n and (first_k + second_k > 2 or (k - 1) * separation <= span):
            k += 1
            for side in range(thread_index(), 2, thread_count()):
                indices[side, 0] = 0
                for j in range(1, k):
                    indices[side, j] = row_bounds[k - 2, j - 1 + side]
                indices[side, k] = n
                _narrow_limits(x, sums, reciprocals, k, side, indices[side])
            block_sum(0.0)
            _search_boundaries(sums, reciprocals, n, k, gains, indices)
            is_valid = True
            end = n
            upper_centre = INF
            for reverse_index in range(max_k):
                cluster = max_k - 1 - reverse_index
                if thread_index() == 0:
                    row_bounds[k - 1, cluster + 1] = end
                if cluster < k:
                    start = i64(indices[cluster + 2, end])
                    centre = (sums[end] - sums[start]) / (end - start)
                    is_valid = is_valid and end - start >= min_size
                    is_valid = is_valid and upper_centre - centre >= min_separation
                    upper_centre = centre
                    end = start
            block_sum(0.0)
            while scored_k < k and (is_valid or first_k + second_k > 2):
                scored_k += 1
                score = _compute_bic(
                    x, n, scored_k, row_bounds[scored_k - 1], densities[0], densities[1]
                )
                if thread_index() == 0:
                    bic[row, scored_k - 1] = score
                unimodal_bic = score if scored_k == 1 else unimodal_bic
                is_multimodal = is_multimodal or score > unimodal_bic
                increase = score - previous_bic
                previous_bic = score
                candidate_k = k if is_valid and scored_k == k else 1
                if increase > first_increase:
                    second_increase = first_increase
                    second_k = first_k
                    first_increase = increase
                    first_k = candidate_k
                elif increase > second_increase:
                    second_increase = increase
                    second_k = candidate_k
        if thread_index() == 0:
            selected_k[row] = (first_k if first_k > second_k else second_k) if is_multimodal else 1
        block_sum(0.0)


def fit_optimal_kmeans(
    values: Array, max_clusters: int, min_size: int = 1, min_separation: float = -1.0
) -> KMeansClusterings:
    """Cluster each row, and select the higher valid k of BIC's two largest increases.

    A k is valid if its clusters have `min_size` values, and centres `min_separation` apart. The
    selection is 1 if neither k is valid, or if BIC is highest at 1. A k that cannot change the
    selection may be skipped, which leaves NaN in `bic`. With the defaults, every k is valid.
    """
    xp, (row_count, width) = get_namespace(values), values.shape
    sort_rows(sorted_rows := xp.array(values, order="C"))
    reciprocals = 1 / xp.maximum(xp.arange(width + 1, dtype=np.float64), 1)
    blocks = get_block_count(values)
    scratch_arrays = (
        xp.empty((blocks, 3, width + 1), np.float64),
        xp.empty((blocks, max_clusters + 2, width + 1), np.int32),
        xp.empty((blocks, 2, width + 3), np.float32),
    )
    outputs = (
        xp.zeros((row_count, max_clusters, max_clusters + 1), np.int32),
        xp.full((row_count, max_clusters), np.nan),
        xp.empty(row_count, np.int64),
    )
    _fit_kmeans(sorted_rows, reciprocals, min_size, min_separation, *scratch_arrays, *outputs)
    return KMeansClusterings(sorted_rows, *outputs)
