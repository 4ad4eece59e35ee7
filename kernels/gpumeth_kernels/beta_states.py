"""BMIQ's three methylation states, and their modes, from a histogram of each row's betas."""

import math
from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.beta_mixture import estimate_shapes
from gpumeth_kernels.dsl import (
    INF,
    NAN,
    accumulate,
    atomic_add,
    block_count,
    block_index,
    block_max,
    block_min,
    block_sum,
    device_function,
    exp,
    f64,
    fabs,
    get_block_count,
    i64,
    isnan,
    kernel,
    lgamma,
    log,
    max_num,
    min_num,
    sqrt,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grids import i32, locate_on_grid
from gpumeth_kernels.histogram import find_bin_above, sum_bins

# The last two axes of a fit.
UNMETHYLATED, HEMIMETHYLATED, METHYLATED = range(3)
SHAPE_A, SHAPE_B, MIXING_WEIGHT = range(3)

_BIN_COUNT = 4000  # so that BMIQ's fixed thresholds are bin edges
_GROUP_COUNT = 2
_TILE_WIDTH = 2048
# One 64-bit word holds a bin's count, above the sum of its values' fixed-point offsets within it.
_OFFSET_BITS, _COUNT_SHIFT = 19, 41
_OFFSET_SCALE, _COUNT_UNIT = 2**_OFFSET_BITS, 2**_COUNT_SHIFT
# Early stopping is part of the method: more EM iterations give different results.
_MAX_ITERATIONS, _TOLERANCE = 5, 0.001
_MIN_STATE_SIZE = 3
_MIN_LOG_RATIO = -200.0
# The median fraction of an interval's values beyond the most extreme of 10,000 samples.
_TAIL_FRACTION = math.log(2) / 10_000
_DENSITY_POINT_COUNT = 512
_KERNEL_RADIUS = 5.0  # bandwidths
# The rows of a fit's scratch space. The first three are each state's posterior probabilities.
_WEIGHTS, _VALUES, _LOGS, _COMPLEMENT_LOGS, _SCRATCH_ROWS = range(3, 8)


class BetaHistogram(NamedTuple):
    """Equal bins on [0, 1]. Both fields have shape (rows, bins)."""

    counts: Array
    means: Array  # 0 for an empty bin


@kernel()
def _bin_betas(scratch: Array, betas: Array, is_ignored: Array, groups: Array, out: Array) -> None:
    bins = scratch[block_index(), 0]
    offsets = scratch[block_index(), 1]
    tile_count = i64((betas.shape[1] + _TILE_WIDTH - 1.0) / _TILE_WIDTH)
    for task in range(block_index(), betas.shape[0] * tile_count, block_count()):
        row = i64(f64(task) / tile_count)
        start = (task - row * tile_count) * _TILE_WIDTH
        size = _TILE_WIDTH if betas.shape[1] - start > _TILE_WIDTH else betas.shape[1] - start
        source = betas[row]
        is_ignored_row = is_ignored[row]
        target = out[row]
        for j in range(thread_index(), size, thread_count()):
            x = source[u64(start + j)]
            group = groups[u64(start + j)]
            fixed = i32(locate_on_grid(f64(x), 0.0, 1.0, False) * (_BIN_COUNT * _OFFSET_SCALE))
            bin_index = i32(fixed >> _OFFSET_BITS)
            bin_index = bin_index if bin_index < i32(_BIN_COUNT) else i32(_BIN_COUNT - 1)
            offsets[j] = i32(fixed - bin_index * _OFFSET_SCALE)
            is_skipped = isnan(x) | is_ignored_row[u64(start + j)] | (group >= _GROUP_COUNT)
            bins[j] = i32(-1) if is_skipped else i32(i64(group) * _BIN_COUNT + bin_index)
        for j in range(thread_index(), size, thread_count()):
            if bins[j] >= 0:
                atomic_add(target, u64(bins[j]), u64(_COUNT_UNIT + offsets[j]))


def bin_betas(betas: Array, is_ignored: Array, groups: Array) -> list[BetaHistogram]:
    """Return the histograms of the columns whose value in `groups` is 0, and 1."""
    xp = get_namespace(betas)
    out = xp.zeros((len(betas), _GROUP_COUNT * _BIN_COUNT), np.uint64)
    scratch = xp.empty(
        (get_block_count(betas.reshape(-1)[::_TILE_WIDTH]), 2, _TILE_WIDTH), np.int32
    )
    _bin_betas(scratch, betas, is_ignored, groups, out)
    words = xp.ascontiguousarray(out.reshape(-1, _GROUP_COUNT, _BIN_COUNT).transpose(1, 0, 2))
    counts = (words >> np.uint64(_COUNT_SHIFT)).astype(np.float64)
    offsets = (words & np.uint64(_COUNT_UNIT - 1)) / _OFFSET_SCALE
    means = (counts * xp.arange(_BIN_COUNT) + offsets) / (xp.maximum(counts, 1.0) * _BIN_COUNT)
    return list(map(BetaHistogram, counts, means))


@device_function
def _find_density_peak(
    counts: Array, means: Array, low: float, high: float, bandwidth: float
) -> float:
    """Return the first of the points from `low` to `high` with the highest kernel density."""
    radius = _KERNEL_RADIUS * bandwidth
    exponent_scale = -0.5 / (bandwidth * bandwidth)
    peak = NAN
    max_density = -INF
    for j in range(thread_index(), _DENSITY_POINT_COUNT, thread_count()):
        x = low + (high - low) * (j / (_DENSITY_POINT_COUNT - 1.0))
        start = i64(locate_on_grid(x - radius, 0.0, 1.0, False) * _BIN_COUNT)
        stop = i64(locate_on_grid(x + radius, 0.0, 1.0, False) * (_BIN_COUNT - 1)) + 1
        density = 0.0
        for k in range(start, stop):
            distance = means[u64(k)] - x
            density = accumulate(
                density, counts[u64(k)] * exp(exponent_scale * distance * distance)
            )
        if density > max_density:
            max_density = density
            peak = x
    is_highest = max_density == block_max(max_density)
    return block_min(peak if is_highest else NAN)


@kernel(block_size=128)
def _find_outer_modes(
    counts: Array, means: Array, thresholds: Array, scratch: Array, out: Array
) -> None:
    selected = scratch[block_index()]
    for task in range(block_index(), 2 * counts.shape[0], block_count()):
        row = task >> 1
        side = task & 1
        x = means[row]
        threshold = thresholds[row, side]
        n = 0.0
        total = 0.0
        sum_of_squares = 0.0
        for j in range(thread_index(), _BIN_COUNT, thread_count()):
            is_selected = x[j] > threshold if side == 1 else x[j] < threshold
            count = counts[row, j] if is_selected else 0.0
            selected[j] = count
            n = accumulate(n, count)
            total = accumulate(total, count * x[j])
            sum_of_squares = accumulate(sum_of_squares, count * x[j] * x[j])
        n = block_sum(n)
        mean = block_sum(total) / n
        sd = sqrt((block_sum(sum_of_squares) - n * mean * mean) / (n - 1.0)) if n > 1.0 else NAN
        minimum = x[find_bin_above(selected, 0.5)]
        lower = x[find_bin_above(selected, 0.25 * (n - 1.0) + 0.5)]
        upper = x[find_bin_above(selected, 0.75 * (n - 1.0) + 0.5)]
        maximum = x[find_bin_above(selected, n - 0.5)]
        scale = min_num(sd, (upper - lower) / 1.34) if upper > lower else sd
        bandwidth = max_num(0.9 * scale * exp(-0.2 * log(max_num(n, 1.0))), 0.5 / _BIN_COUNT)
        margin = 3.0 * bandwidth if n > 1.0 else NAN
        mode = _find_density_peak(selected, x, minimum - margin, maximum + margin, bandwidth)
        if thread_index() == 0:
            out[row, side] = mode


def find_outer_modes(histogram: BetaHistogram, thresholds: Array) -> Array:
    """Return the modes below `thresholds[:, 0]` and above `thresholds[:, 1]`.

    Each is that of R's `density` with its default bandwidth, or NaN with fewer than two values.
    """
    xp = get_namespace(thresholds)
    out = xp.empty(thresholds.shape)
    scratch = xp.empty((get_block_count(thresholds), _BIN_COUNT))
    _find_outer_modes(*histogram, thresholds, scratch, out)
    return out


@device_function
def _initialize_states(
    counts: Array, means: Array, low: float, high: float, workspace: Array
) -> None:
    """Assign each bin to a state, and weight it by the inverse of that state's size."""
    low_size = 0.0
    middle_size = 0.0
    high_size = 0.0
    min_positive = 1.0
    max_below_one = 0.0
    for j in range(thread_index(), _BIN_COUNT, thread_count()):
        x = means[j]
        workspace[UNMETHYLATED, j] = 0.0 if x >= low else 1.0
        workspace[HEMIMETHYLATED, j] = 1.0 if (x >= low) & (not x > high) else 0.0
        workspace[METHYLATED, j] = 1.0 if x > high else 0.0
        low_size += workspace[UNMETHYLATED, j] * counts[j]
        middle_size += workspace[HEMIMETHYLATED, j] * counts[j]
        high_size += workspace[METHYLATED, j] * counts[j]
        min_positive = min_num(min_positive, x if x > 0.0 else 1.0)
        max_below_one = max_num(max_below_one, x if x < 1.0 else 0.0)
    low_size = block_sum(low_size)
    middle_size = block_sum(middle_size)
    high_size = block_sum(high_size)
    is_valid = min_num(min_num(low_size, middle_size), high_size) >= _MIN_STATE_SIZE
    # Exact zeros and ones move halfway to the nearest other value, for the fit only.
    min_value = 0.5 * block_min(min_positive)
    max_value = 0.5 * (1.0 + block_max(max_below_one))
    for j in range(thread_index(), _BIN_COUNT, thread_count()):
        x = means[j]
        size = high_size if x > high else (middle_size if x >= low else low_size)
        workspace[_WEIGHTS, j] = counts[j] / size if is_valid else NAN
        x = min_num(max_num(x, min_value), max_value)
        workspace[_VALUES, j] = x
        workspace[_LOGS, j] = log(x)
        workspace[_COMPLEMENT_LOGS, j] = log(1.0 - x)


@device_function
def _update_state(workspace: Array, state: int, fit: Array, is_first: bool) -> float:
    """Run the M step, and replace the state's posteriors by its weighted log density.

    Return the change in its mean in thread 0, and 0 in the other threads.
    """
    posterior = workspace[state]
    x = workspace[_VALUES]
    log_x = workspace[_LOGS]
    log_y = workspace[_COMPLEMENT_LOGS]
    n = 0.0
    total = 0.0
    sum_of_squares = 0.0
    total_log = 0.0
    total_log_y = 0.0
    for j in range(thread_index(), _BIN_COUNT, thread_count()):
        w = workspace[_WEIGHTS, j] * posterior[j]
        n = accumulate(n, w)
        total = accumulate(total, w * x[j])
        sum_of_squares = accumulate(sum_of_squares, w * x[j] * x[j])
        total_log = accumulate(total_log, w * log_x[j])
        total_log_y = accumulate(total_log_y, w * log_y[j])
    n = block_sum(n)
    mean = block_sum(total) / n
    variance = block_sum(sum_of_squares) / n - mean * mean
    total_log = block_sum(total_log)
    total_log_y = block_sum(total_log_y)
    a, b = estimate_shapes(mean, variance, total_log / n, total_log_y / n)
    change = 0.0
    if thread_index() == 0:
        previous = NAN if is_first else fit[SHAPE_A] / (fit[SHAPE_A] + fit[SHAPE_B])
        change = fabs(a / (a + b) - previous)
        fit[SHAPE_A] = a
        fit[SHAPE_B] = b
        fit[MIXING_WEIGHT] = n / 3.0  # each initial state has a total weight of 1
    offset = log(n / 3.0) + lgamma(a + b) - lgamma(a) - lgamma(b)
    for j in range(thread_index(), _BIN_COUNT, thread_count()):
        posterior[j] = offset + (a - 1.0) * log_x[j] + (b - 1.0) * log_y[j]
    return INF if isnan(change) else change


@device_function
def _exponentiate(log_ratio: float) -> float:
    return 0.0 if log_ratio < _MIN_LOG_RATIO else exp(log_ratio)


@device_function
def _normalize_posteriors(workspace: Array) -> None:
    for j in range(thread_index(), _BIN_COUNT, thread_count()):
        u = workspace[UNMETHYLATED, j]
        h = workspace[HEMIMETHYLATED, j]
        m = workspace[METHYLATED, j]
        max_log = h if h > u else u
        max_log = m if m > max_log else max_log
        u = _exponentiate(u - max_log)
        h = _exponentiate(h - max_log)
        m = _exponentiate(m - max_log)
        scale = 1.0 / (u + h + m)
        workspace[UNMETHYLATED, j] = u * scale
        workspace[HEMIMETHYLATED, j] = h * scale
        workspace[METHYLATED, j] = m * scale


@device_function
def _find_extreme(weights: Array, means: Array, is_maximum: bool) -> float:
    """Return the typical minimum or maximum of the GMQN package's random samples."""
    total = sum_bins(weights, 0, _BIN_COUNT)
    bin_index = find_bin_above(weights, total - _TAIL_FRACTION if is_maximum else _TAIL_FRACTION)
    return means[bin_index] if total > _TAIL_FRACTION else NAN


@device_function
def _compute_thresholds(means: Array, workspace: Array) -> tuple[float, float]:
    """Assign each bin to its most probable state, and return the two points between the states."""
    m_total = 0.0
    for j in range(thread_index(), _BIN_COUNT, thread_count()):
        u = workspace[UNMETHYLATED, j]
        h = workspace[HEMIMETHYLATED, j]
        m = workspace[METHYLATED, j]
        is_unmethylated = (u >= h) & (u >= m)
        weight = workspace[_WEIGHTS, j]
        workspace[UNMETHYLATED, j] = weight if is_unmethylated else 0.0
        weight = 0.0 if is_unmethylated else weight
        workspace[HEMIMETHYLATED, j] = weight if h >= m else 0.0
        workspace[METHYLATED, j] = 0.0 if h >= m else weight
        m_total = accumulate(m_total, workspace[METHYLATED, j] * means[j])
    m_total = block_sum(m_total)
    m_mean = m_total / sum_bins(workspace[METHYLATED], 0, _BIN_COUNT)
    u_max = _find_extreme(workspace[UNMETHYLATED], means, True)
    h_min = _find_extreme(workspace[HEMIMETHYLATED], means, False)
    h_max = _find_extreme(workspace[HEMIMETHYLATED], means, True)
    m_min = _find_extreme(workspace[METHYLATED], means, False)
    lower = 0.5 * (u_max + (m_mean if isnan(h_min) else h_min))
    upper = (u_max + 2.0 * m_mean) / 3.0 if isnan(h_min) else 0.5 * (h_max + m_min)
    return lower, upper


@kernel()
def _fit_beta_states(
    counts: Array,
    means: Array,
    thresholds: Array,
    max_iterations: int,
    scratch: Array,
    fits: Array,
    out: Array,
) -> None:
    workspace = scratch[block_index()]
    for row in range(block_index(), counts.shape[0], block_count()):
        _initialize_states(
            counts[row], means[row], thresholds[row, 0], thresholds[row, 1], workspace
        )
        for iteration in range(max_iterations):
            max_change = 0.0
            for state in range(fits.shape[1]):  # NVRTC would unroll a constant count
                change = _update_state(workspace, state, fits[row, state], iteration == 0)
                max_change = max_num(max_change, change)
            _normalize_posteriors(workspace)
            if block_max(max_change) < _TOLERANCE:
                break
        lower, upper = _compute_thresholds(means[row], workspace)
        if thread_index() == 0:
            out[row, 0] = lower
            out[row, 1] = upper


def fit_beta_states(histogram: BetaHistogram, thresholds: Array) -> tuple[Array, Array]:
    """Fit three beta distributions by EM, from the intervals between `thresholds` (rows, 2).

    Return the fits, with shape (rows, states, 3), and the thresholds between the fitted states.
    A row with a state of fewer than three values, or of zero variance, is NaN.
    """
    xp = get_namespace(thresholds)
    outputs = xp.zeros((len(thresholds), 3, 3)), xp.empty(thresholds.shape)
    scratch = xp.empty((get_block_count(thresholds), _SCRATCH_ROWS, _BIN_COUNT))
    _fit_beta_states(*histogram, thresholds, _MAX_ITERATIONS, scratch, *outputs)
    return outputs
