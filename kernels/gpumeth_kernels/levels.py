"""Histograms of each colour's type I signals, and the background and signal levels in them."""

from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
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
    f32,
    f64,
    get_block_count,
    i64,
    isnan,
    kernel,
    max_num,
    min_num,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.gaussian_mixture import HIGH_MEAN, LOW_MEAN, WEIGHT
from gpumeth_kernels.grids import Grid, find_bin, locate_on_grid
from gpumeth_kernels.histogram import find_bin_above

_BIN_COUNT = 2048
_TILE_WIDTH = 2048
# The rows of `SignalHistogram.summary`.
_MINIMUM, _MAXIMUM, _SIGNAL_COUNT, _METHYLATED_COUNT, _UNMETHYLATED_COUNT = range(5)
# The first axis of the levels.
_BACKGROUND, _SPAN, _DETECTION_LIMIT = range(3)

# The baseline, which is the level of probes that bind nothing, and two points within the
# background. In a typical array about a third of the type I signals are background.
_BASELINE_QUANTILE, _LOWER_QUANTILE, _MIDDLE_QUANTILE = 0.01, 0.05, 0.16
# In multiples of the distance between the last two. It masks about as many values as the rule on
# out-of-band signals does.
_DETECTION_MARGIN = 2.0
# The quantile of the low component that equals its mean, since the component is skewed.
_BACKGROUND_QUANTILE = 0.6
# The height of the low component above the baseline, as a fraction of the high component's. In the
# cleaner colour it is at most 0.06 on real tissues, tumours and FFPE, and 0.12 or more on mixtures
# with 10% to 85% methylated DNA. Blending across the interval keeps the estimates continuous.
_MAX_BACKGROUND_CONTRAST, _MIN_SIGNAL_CONTRAST = 0.07, 0.12
_TYPICAL_BACKGROUND_CONTRAST, _TYPICAL_HIGH_WEIGHT = 0.03, 0.68
# A tissue has a tenth or more of its type I probes beyond a raw beta of 0.3, and of 0.7.
_STATE_ODDS, _MIN_STATE_FRACTION = 7 / 3, 0.03


class SignalHistogram(NamedTuple):
    """One colour's M and U signals, pooled."""

    binned: Array  # (arrays, 3 powers, bins)
    summary: Array

    @property
    def grid(self) -> Grid:
        return Grid(self.summary[_MINIMUM], self.summary[_MAXIMUM], _BIN_COUNT, is_sqrt_scale=True)

    @property
    def signal_count(self) -> Array:
        return self.summary[_SIGNAL_COUNT]


@device_function
def _add_to_histogram(signals: Array, low: float, high: float, bins: Array, binned: Array) -> None:
    """Add `signals` to `binned`, in which the three powers of each bin are adjacent."""
    inverse_width = 1.0 / (high - low)
    for start in range(0, signals.shape[0], _TILE_WIDTH):
        size = _TILE_WIDTH if signals.shape[0] - start > _TILE_WIDTH else signals.shape[0] - start
        # In a separate loop, the square roots are vectorized.
        for j in range(thread_index(), size, thread_count()):
            position = locate_on_grid(f64(signals[u64(start + j)]), low, inverse_width, True)
            bins[j] = find_bin(position, _BIN_COUNT)
        for j in range(thread_index(), size, thread_count()):
            x = f64(signals[u64(start + j)])
            if not isnan(x):
                index = 3 * i64(bins[j])
                atomic_add(binned, u64(index), 1.0)
                atomic_add(binned, u64(index + 1), x)
                atomic_add(binned, u64(index + 2), x * x)


@kernel(block_size=512)
def _bin_signals(
    meth: Array,
    unmeth: Array,
    columns: Array,
    range_columns: Array,
    scratch: Array,
    scratch_bins: Array,
    binned: Array,
    summary: Array,
) -> None:
    signals = scratch[block_index()]
    probe_count = columns.shape[0]
    for row in range(block_index(), meth.shape[0], block_count()):
        meth_row = meth[row]
        unmeth_row = unmeth[row]
        for j in range(thread_index(), probe_count, thread_count()):
            signals[j] = meth_row[u64(columns[j])]
            signals[u64(probe_count + j)] = unmeth_row[u64(columns[j])]
        missing_count = 0
        methylated_count = 0
        unmethylated_count = 0
        for j in range(thread_index(), probe_count, thread_count()):
            m = signals[j]
            u = signals[u64(probe_count + j)]
            missing_count += (1 if isnan(m) else 0) + (1 if isnan(u) else 0)
            methylated_count += 1 if m > f32(_STATE_ODDS) * u else 0
            unmethylated_count += 1 if u > f32(_STATE_ODDS) * m else 0
        signal_count = 2.0 * probe_count - block_sum(f64(missing_count))
        total_methylated = block_sum(f64(methylated_count))
        total_unmethylated = block_sum(f64(unmethylated_count))
        low = INF
        high = -INF
        for j in range(thread_index(), signals.shape[0], thread_count()):
            x = f64(signals[j])
            low = min_num(low, INF if isnan(x) else x)
            high = max_num(high, -INF if isnan(x) else x)
        for j in range(thread_index(), range_columns.shape[0], thread_count()):
            m = meth_row[u64(range_columns[j])]
            u = unmeth_row[u64(range_columns[j])]
            low = min_num(low, min_num(f64(m), f64(u)))
            high = max_num(high, max_num(f64(m), f64(u)))
        low = block_min(low)
        high = block_max(high)
        _add_to_histogram(signals, low, high, scratch_bins[block_index()], binned[row])
        block_sum(0.0)  # the next row overwrites `signals`
        if thread_index() == 0:
            summary[_MINIMUM, row] = low
            summary[_MAXIMUM, row] = high
            summary[_SIGNAL_COUNT, row] = signal_count
            summary[_METHYLATED_COUNT, row] = total_methylated
            summary[_UNMETHYLATED_COUNT, row] = total_unmethylated


def bin_signals(
    meth: Array, unmeth: Array, columns: Array, range_columns: Array
) -> SignalHistogram:
    """Return the histogram of `columns`, on a grid that also spans `range_columns`."""
    xp = get_namespace(meth)
    binned, summary = xp.zeros((len(meth), _BIN_COUNT * 3)), xp.empty((5, len(meth)))
    scratch = xp.empty((get_block_count(meth), 2 * len(columns)), np.float32)
    scratch_bins = xp.empty((len(scratch), _TILE_WIDTH), np.int32)
    _bin_signals(meth, unmeth, columns, range_columns, scratch, scratch_bins, binned, summary)
    by_power = binned.reshape(-1, _BIN_COUNT, 3).transpose(0, 2, 1)
    return SignalHistogram(xp.ascontiguousarray(by_power), summary)


@device_function
def _find_quantile(binned: Array, summary: Array, row: int, fraction: float) -> float:
    """Return a quantile, to the nearest bin."""
    bin_index = find_bin_above(binned[row, 0], fraction * summary[_SIGNAL_COUNT, row])
    centre = (bin_index + 0.5) / _BIN_COUNT
    low = summary[_MINIMUM, row]
    return low + (summary[_MAXIMUM, row] - low) * (centre * centre)


@device_function
def _compute_contrast(binned: Array, summary: Array, fits: Array, row: int) -> float:
    baseline = _find_quantile(binned, summary, row, _BASELINE_QUANTILE)
    middle = _find_quantile(binned, summary, row, _MIDDLE_QUANTILE)
    return (max_num(fits[row, LOW_MEAN], middle) - baseline) / (fits[row, HIGH_MEAN] - baseline)


@device_function
def _write_levels(
    binned: Array,
    summary: Array,
    fits: Array,
    row: int,
    weight: float,
    blend: float,
    is_background_low: bool,
    colour: int,
    out: Array,
) -> None:
    baseline = _find_quantile(binned, summary, row, _BASELINE_QUANTILE)
    lower = _find_quantile(binned, summary, row, _LOWER_QUANTILE)
    middle = _find_quantile(binned, summary, row, _MIDDLE_QUANTILE)
    low = _find_quantile(binned, summary, row, _BACKGROUND_QUANTILE * weight)
    boundary = _find_quantile(binned, summary, row, weight)
    excess = 0.0
    for j in range(thread_index(), _BIN_COUNT, thread_count()):
        excess = accumulate(excess, max_num(binned[row, 1, j] - binned[row, 0, j] * boundary, 0.0))
    high = boundary + block_sum(excess) / summary[_SIGNAL_COUNT, row] / (1.0 - weight)
    background = low + blend * (baseline + _TYPICAL_BACKGROUND_CONTRAST * (high - baseline) - low)
    # The mean of M and U does not depend on methylation, unlike the mean of the high signals.
    low_weight = fits[row, WEIGHT]
    mean = low_weight * fits[row, LOW_MEAN] + (1.0 - low_weight) * fits[row, HIGH_MEAN]
    mean_span = (mean - background) / _TYPICAL_HIGH_WEIGHT
    limit = middle + _DETECTION_MARGIN * (middle - lower)
    if thread_index() == 0:
        out[_BACKGROUND, row, colour] = background
        out[_SPAN, row, colour] = (1.0 - blend) * (high - background) + blend * mean_span
        out[_DETECTION_LIMIT, row, colour] = limit if is_background_low else NAN


@kernel(block_size=32)
def _compute_levels(
    green: Array,
    green_summary: Array,
    green_fits: Array,
    red: Array,
    red_summary: Array,
    red_fits: Array,
    out: Array,
    is_uniform: Array,
) -> None:
    for row in range(block_index(), green.shape[0], block_count()):
        # With one weight for both colours, the levels are taken at matching quantiles. A scanner
        # that distorts the low signals of one colour then leaves their ratio unchanged.
        weight = 0.5 * (green_fits[row, WEIGHT] + red_fits[row, WEIGHT])
        # Partial methylation raises the low component in both colours; poor DNA, mostly in red.
        green_contrast = _compute_contrast(green, green_summary, green_fits, row)
        red_contrast = _compute_contrast(red, red_summary, red_fits, row)
        contrast = NAN if isnan(weight) else min_num(green_contrast, red_contrast)
        blend_width = _MIN_SIGNAL_CONTRAST - _MAX_BACKGROUND_CONTRAST
        blend = (contrast - _MAX_BACKGROUND_CONTRAST) / blend_width
        is_background_low = blend < 0.5
        state_count = min_num(
            green_summary[_METHYLATED_COUNT, row] + red_summary[_METHYLATED_COUNT, row],
            green_summary[_UNMETHYLATED_COUNT, row] + red_summary[_UNMETHYLATED_COUNT, row],
        )
        probe_count = 0.5 * (green_summary[_SIGNAL_COUNT, row] + red_summary[_SIGNAL_COUNT, row])
        min_blend = 1.0 if state_count < _MIN_STATE_FRACTION * probe_count else 0.0
        blend = blend if isnan(blend) else min_num(max_num(blend, min_blend), 1.0)
        _write_levels(
            green, green_summary, green_fits, row, weight, blend, is_background_low, 0, out
        )
        _write_levels(red, red_summary, red_fits, row, weight, blend, is_background_low, 1, out)
        if thread_index() == 0:
            is_uniform[row] = blend >= 0.5


def compute_levels(
    green: SignalHistogram, green_fits: Array, red: SignalHistogram, red_fits: Array
) -> tuple[Array, Array, Array, Array]:
    """Return which arrays are uniformly methylated, and the background, span and detection limit.

    The last three have shape (arrays, colour), and are NaN where either Gaussian fit is.
    """
    xp, array_count = get_namespace(green_fits), len(green_fits)
    out, is_uniform = xp.empty((3, array_count, 2)), xp.empty(array_count, np.bool_)
    _compute_levels(*green, green_fits, *red, red_fits, out, is_uniform)
    return is_uniform, out[_BACKGROUND], out[_SPAN], out[_DETECTION_LIMIT]
