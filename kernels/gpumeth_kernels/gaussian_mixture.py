"""Two-component Gaussian mixtures, one per row: EM on a histogram, and maps to a reference."""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    NAN,
    accumulate,
    block_count,
    block_index,
    block_sum,
    device_function,
    erfc,
    exp,
    f64,
    fabs,
    get_block_count,
    isnan,
    kernel,
    log,
    max_num,
    min_num,
    sqrt,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.histogram import find_bin_above, sum_bins

# The columns of a fit. The weight is that of the low component.
WEIGHT, LOW_MEAN, LOW_SD, HIGH_MEAN, HIGH_SD = range(5)

_MAX_ITERATIONS = 5000
_TOLERANCE = 1e-9
# A component with less than this fraction of the total variance has collapsed to one value.
_MIN_VARIANCE_RATIO = 1e-8
# Above this z-score, R's normal CDF rounds to 1 and the GMQN package keeps the raw signal.
_MAX_FINITE_Z = 8.2924
_SQRT_HALF = 0.7071067811865476
_NORMAL_PEAK = 0.3989422804014327


@device_function
def _compute_mean_variance(
    count: float, total: float, sum_of_squares: float
) -> tuple[float, float]:
    mean = total / count
    return mean, sum_of_squares / count - mean * mean


@kernel()
def _fit_gaussians(binned: Array, fixed_low: Array, scratch: Array, out: Array) -> None:
    bin_count = binned.shape[2]
    centres = scratch[block_index()]
    for row in range(block_index(), binned.shape[0], block_count()):
        counts = binned[row, 0]
        sums = binned[row, 1]
        square_sums = binned[row, 2]
        n = sum_bins(counts, 0, bin_count)
        split_bin = find_bin_above(counts, 0.5 * n - 0.25)
        total = 0.0
        total_square_sum = 0.0
        n_low = 0.0
        sum_low = 0.0
        square_sum_low = 0.0
        for j in range(thread_index(), bin_count, thread_count()):
            responsibility = 1.0 if j <= split_bin else 0.0
            centres[j] = sums[j] / max_num(counts[j], 1.0)
            total += sums[j]
            total_square_sum += square_sums[j]
            n_low += responsibility * counts[j]
            sum_low += responsibility * sums[j]
            square_sum_low += responsibility * square_sums[j]
        total = block_sum(total)
        total_square_sum = block_sum(total_square_sum)
        _total_mean, total_variance = _compute_mean_variance(n, total, total_square_sum)
        weight = NAN
        m1 = NAN
        v1 = NAN
        m2 = NAN
        v2 = NAN
        for _iteration in range(_MAX_ITERATIONS):
            n_low = block_sum(n_low)
            sum_low = block_sum(sum_low)
            square_sum_low = block_sum(square_sum_low)
            last_weight = weight
            last_m1 = m1
            last_v1 = v1
            weight = n_low / n
            m1, v1 = _compute_mean_variance(n_low, sum_low, square_sum_low)
            m2, v2 = _compute_mean_variance(
                n - n_low, total - sum_low, total_square_sum - square_sum_low
            )
            if not isnan(fixed_low[row, 0]):
                m1 = fixed_low[row, 0]
                v1 = fixed_low[row, 1] * fixed_low[row, 1]
            if not (
                v1 > _MIN_VARIANCE_RATIO * total_variance
                and v2 > _MIN_VARIANCE_RATIO * total_variance
                and total_variance > 0.0
            ):
                weight = NAN
                break
            change = fabs(weight - last_weight) + fabs(m1 - last_m1) / sqrt(v1)
            if change + fabs(v1 - last_v1) / v1 < _TOLERANCE:
                break
            log_odds = log((1.0 - weight) / max_num(weight, 1e-300)) + 0.5 * log(v1 / v2)
            h1 = 0.5 / v1
            h2 = 0.5 / v2
            n_low = 0.0
            sum_low = 0.0
            square_sum_low = 0.0
            for j in range(thread_index(), bin_count, thread_count()):
                x = centres[j]
                high_log_odds = log_odds + h1 * (x - m1) * (x - m1) - h2 * (x - m2) * (x - m2)
                responsibility = 1.0 / (
                    1.0 + exp(high_log_odds if high_log_odds < 100.0 else 100.0)
                )
                n_low = accumulate(n_low, responsibility * counts[j])
                sum_low = accumulate(sum_low, responsibility * sums[j])
                square_sum_low = accumulate(square_sum_low, responsibility * square_sums[j])
        if thread_index() == 0:
            nan_if_failed = 0.0 * weight  # NaN for a failed fit
            is_ordered = m1 <= m2
            out[row, WEIGHT] = weight if is_ordered else 1.0 - weight
            out[row, LOW_MEAN] = (m1 if is_ordered else m2) + nan_if_failed
            out[row, LOW_SD] = sqrt(v1 if is_ordered else v2) + nan_if_failed
            out[row, HIGH_MEAN] = (m2 if is_ordered else m1) + nan_if_failed
            out[row, HIGH_SD] = sqrt(v2 if is_ordered else v1) + nan_if_failed


def fit_gaussians(binned: Array, fixed_low: Array | None = None) -> Array:
    """Fit to convergence from a split at the median. `binned` is a histogram with three powers.

    `fixed_low` fixes a row's low component at (mean, SD), unless that is NaN. The result has shape
    (rows, 5). A row with zero variance, or whose fit collapses to one value, is NaN.
    """
    xp = get_namespace(binned)
    if fixed_low is None:
        fixed_low = xp.full((len(binned), 2), np.nan, np.float64)
    out = xp.empty((len(binned), 5), np.float64)
    scratch = xp.empty((get_block_count(binned), binned.shape[2]))
    _fit_gaussians(binned, xp.ascontiguousarray(fixed_low), scratch, out)
    return out


@device_function
def _compute_tail_probability(weight: float, z1: float, z2: float, side: float) -> float:
    """Return the mixture's upper tail for `side` 1, and its lower tail for -1."""
    low_tail = erfc(side * z1 * _SQRT_HALF)
    return 0.5 * (weight * low_tail + (1.0 - weight) * erfc(side * z2 * _SQRT_HALF))


@kernel(splits_rows=True)
def _match_quantiles(points: Array, fits: Array, reference: Array, out: Array) -> None:
    m1 = reference[0]
    s1 = reference[1]
    m2 = reference[2]
    s2 = reference[3]
    for row in range(block_index(), points.shape[0], block_count()):
        weight = fits[row, WEIGHT]
        for j in range(thread_index(), points.shape[1], thread_count()):
            z1 = (points[row, j] - fits[row, LOW_MEAN]) / fits[row, LOW_SD]
            z2 = (points[row, j] - fits[row, HIGH_MEAN]) / fits[row, HIGH_SD]
            side = 1.0 if z2 > 0.0 else -1.0
            target_tail = _compute_tail_probability(weight, z1, z2, side)
            # Both mixtures have the same weights, so the two linear maps bracket the root.
            low_line = m1 + s1 * z1
            high_line = m2 + s2 * z2
            low = min_num(low_line, high_line)
            high = max_num(low_line, high_line)
            y = low_line if fabs(z1) < 2.0 else high_line
            max_iterations = 100 if target_tail > 1e-290 else 0
            for _iteration in range(max_iterations):
                r1 = (y - m1) / s1
                r2 = (y - m2) / s2
                residual = side * (_compute_tail_probability(weight, r1, r2, side) - target_tail)
                if residual > 0.0:
                    low = y
                else:
                    high = y
                density = weight * exp(-0.5 * r1 * r1) / s1
                density += (1.0 - weight) * exp(-0.5 * r2 * r2) / s2
                step = residual / (_NORMAL_PEAK * density)
                if fabs(step) < 1e-5 * s1:
                    y += step
                    break
                y = y + step if y + step > low and y + step < high else 0.5 * (low + high)
            out[row, j] = y


def match_quantiles(points: Array, fits: Array, reference: Array) -> Array:
    """Return G^-1(F(x)) at `points`.

    F is the row's fitted mixture. G has the `reference` components (low mean and SD, high mean and
    SD) with the row's weights.
    """
    out = get_namespace(points).empty(points.shape, np.float64)
    _match_quantiles(points, fits, reference, out)
    return out


@kernel(splits_rows=True)
def _map_by_class(values: Array, columns: Array, fits: Array, reference: Array) -> None:
    for row in range(block_index(), values.shape[0], block_count()):
        target = values[row]
        weight = fits[row, WEIGHT]
        m1 = fits[row, LOW_MEAN]
        m2 = fits[row, HIGH_MEAN]
        inverse_sd1 = 1.0 / fits[row, LOW_SD]
        inverse_sd2 = 1.0 / fits[row, HIGH_SD]
        threshold = 2.0 * log(weight * inverse_sd1 / ((1.0 - weight) * inverse_sd2))
        for j in range(thread_index(), columns.shape[0], thread_count()):
            x = f64(target[u64(columns[j])])
            z1 = (x - m1) * inverse_sd1
            z2 = (x - m2) * inverse_sd2
            mapped_low = reference[0] + reference[1] * z1
            mapped_high = x if z2 > _MAX_FINITE_Z else reference[2] + reference[3] * z2
            target[u64(columns[j])] = mapped_low if z1 * z1 - z2 * z2 <= threshold else mapped_high


def map_by_class(values: Array, columns: Array, fits: Array, reference: Array) -> None:
    """Map `values[:, columns]` in place from their more likely component to the reference's."""
    _map_by_class(values, columns, fits, reference)
