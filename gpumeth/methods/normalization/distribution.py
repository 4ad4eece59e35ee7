"""A subset of each array's signals as unique values and their counts.

A scanner reports integers, so a million signals have about 20,000 unique values. The device
counts and maps the signals; the fits in between are small, and run on the host.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gpumeth.methods.normalization.failure_codes import FailureCode, NormalizationError
from gpumeth_kernels.arrays import Array, get_namespace, is_on_host, to_host
from gpumeth_kernels.grids import Grid
from gpumeth_kernels.lookup import apply_lookup_table, take_columns
from gpumeth_kernels.sorting import sort_rows
from gpumeth_kernels.unique_counts import count_unique

_MAD_TO_SD = 1.4826
_HUBER_K, _HUBER_TOLERANCE = 1.5, 1e-6
_STEPS_PER_BANDWIDTH = 32
_KERNEL_RADIUS = 5  # in bandwidths
_MAX_DENSITY_POINTS = 2**15
_CURVE_STEP_COUNT = 4096

# Signals with a row for each array, and the indices of the selected columns.
SignalSubset = tuple[Array, Array]
Curve = Callable[[np.ndarray], np.ndarray]


def interpolate_quantiles(sorted_values: Array, fractions: Array) -> Array:
    """Return the quantiles at `fractions`, treating `sorted_values` as evenly spaced ones."""
    position = fractions * (len(sorted_values) - 1)
    lower = position.astype(np.int64)
    upper = get_namespace(position).minimum(lower + 1, len(sorted_values) - 1)
    return sorted_values[lower] + (position - lower) * (sorted_values[upper] - sorted_values[lower])


def sort_signals(*subsets: SignalSubset) -> Array:
    """Return each array's signals of all `subsets`, sorted, with NaN last."""
    first_signals, start = subsets[0][0], 0
    shape = len(first_signals), sum(len(columns) for _, columns in subsets)
    pooled = get_namespace(first_signals).empty(shape, np.float32)
    for signals, columns in subsets:
        take_columns(columns, signals, out=pooled, offset=start)
        start += len(columns)
    if pooled.size:
        sort_rows(pooled)
    return pooled


def apply_curves(subsets: list[SignalSubset], curves: Mapping[int, tuple[Curve, float]]) -> None:
    """Apply each row's curve in place, tabulated from 1 to its maximum signal.

    Signals below 1 count as 1. Rows that are not in `curves` become NaN.
    """
    xp, row_count = get_namespace(subsets[0][0]), len(subsets[0][0])
    grid = Grid(np.ones(row_count), np.full(row_count, 2.0), _CURVE_STEP_COUNT, is_sqrt_scale=True)
    grid.high[list(curves)] = [max(max_signal, 2.0) for _, max_signal in curves.values()]
    edges = grid.get_edges()
    table = np.full(edges.shape, np.nan)
    for row, (curve, _) in curves.items():
        table[row] = curve(edges[row])
    grid, table = (
        grid._replace(low=xp.asarray(grid.low), high=xp.asarray(grid.high)),
        xp.asarray(table),
    )
    for signals, columns in subsets:
        apply_lookup_table(signals, columns, grid, table)


@dataclass(frozen=True)
class Distribution:
    values: np.ndarray  # increasing
    counts: np.ndarray

    @cached_property
    def _cumulative(self) -> np.ndarray:
        return np.cumsum(self.counts)

    @property
    def size(self) -> float:
        return float(self._cumulative[-1])

    @property
    def rank_fractions(self) -> np.ndarray:
        """Each value's mean rank, from 0 to 1."""
        return (self._cumulative - (self.counts + 1) / 2) / (self.size - 1)

    def clip_below(self, floor: float) -> "Distribution":
        return Distribution(np.maximum(self.values, floor), self.counts)

    def compute_quantiles(self, fractions: np.ndarray | float) -> np.ndarray:
        position = np.asarray(fractions) * (self.size - 1)
        lower, upper = (
            self.values[np.searchsorted(self._cumulative, rank, "right")]
            for rank in (np.floor(position), np.ceil(position))
        )
        return lower + (position - np.floor(position)) * (upper - lower)

    def estimate_huber(
        self, failure_code: FailureCode = FailureCode.NO_VARIANCE
    ) -> tuple[float, float]:
        """Return Huber's M-estimate of the mean, and the scaled MAD that it uses as the SD."""
        mean = float(self.compute_quantiles(0.5))
        deviations = np.abs(self.values - mean)
        order = np.argsort(deviations, kind="stable")
        mad = Distribution(deviations[order], self.counts[order]).compute_quantiles(0.5)
        sd = _MAD_TO_SD * float(mad)
        if not sd > 0:
            raise NormalizationError(failure_code)
        while True:
            clipped = self.values.clip(mean - _HUBER_K * sd, mean + _HUBER_K * sd)
            next_mean = float(clipped @ self.counts) / self.size
            if abs(next_mean - mean) < _HUBER_TOLERANCE * sd:
                return mean, sd
            mean = next_mean

    def find_mode(self, low: float, high: float) -> tuple[float, float]:
        """Return the location and height of the mode of R's `density` (default bandwidth)."""
        mean = self.values @ self.counts / self.size
        sd = np.sqrt((self.values - mean) ** 2 @ self.counts / (self.size - 1))
        lower, upper = self.compute_quantiles(np.array([0.25, 0.75]))
        bandwidth = 0.9 * (min(sd, (upper - lower) / 1.34) or sd) * self.size**-0.2
        step = max(bandwidth / _STEPS_PER_BANDWIDTH, (high - low) / _MAX_DENSITY_POINTS)
        radius = int(_KERNEL_RADIUS * bandwidth / step) + 1
        length = int((high - low) / step) + 2 * radius + 1
        positions = (self.values - low) / step + radius
        in_range = slice(*np.searchsorted(positions, [0, length - 1]))
        lower_bins = positions[in_range].astype(np.int64)
        upper_weights = self.counts[in_range] * (positions[in_range] - lower_bins)
        binned = np.bincount(lower_bins, self.counts[in_range] - upper_weights, length)
        binned += np.bincount(lower_bins + 1, upper_weights, length)
        gaussian_kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) * step / bandwidth) ** 2)
        density = np.convolve(binned, gaussian_kernel, "valid")
        density = density / (self.size * bandwidth * np.sqrt(2 * np.pi))
        peak_index, shift = int(density.argmax()), 0.0
        if 0 < peak_index < len(density) - 1:  # parabolic interpolation
            left, centre, right = density[peak_index - 1 : peak_index + 2]
            shift = (left - right) / (2 * (left - 2 * centre + right))
        return low + (peak_index + shift) * step, float(density[peak_index])


class Distributions:
    """The distribution of each array's finite signals, by row."""

    def __init__(self, rows: Iterable[tuple[np.ndarray, np.ndarray]], failure: FailureCode) -> None:
        self._rows, self._failure = list(rows), failure

    def __getitem__(self, row: int) -> Distribution:
        """Raise `NormalizationError` for an array with fewer than two distinct signals."""
        values, counts = self._rows[row]
        if len(values) < 2:
            raise NormalizationError(self._failure)
        return Distribution(values.astype(np.float64), counts.astype(np.float64))

    @classmethod
    def from_sorted(
        cls, sorted_rows: Array, failure: FailureCode = FailureCode.NO_VARIANCE
    ) -> "Distributions":
        xp, (row_count, width) = get_namespace(sorted_rows), sorted_rows.shape
        if not width:
            return cls([(np.zeros(0), np.zeros(0))] * row_count, failure)
        is_last = sorted_rows == sorted_rows  # NaN is in no run of equal values
        is_last[:, :-1] &= sorted_rows[:, 1:] != sorted_rows[:, :-1]
        indices = xp.flatnonzero(is_last)
        runs = indices, sorted_rows.reshape(-1)[indices]
        ends, values = to_host(xp.stack([array.astype(np.float64) for array in runs]))
        bounds, rows = np.searchsorted(ends, np.arange(row_count + 1) * width), []
        for row, (start, stop) in enumerate(pairwise(bounds)):
            counts = np.diff(ends[start:stop], prepend=row * width - 1)
            is_finite = np.isfinite(values[start:stop])
            rows.append((values[start:stop][is_finite], counts[is_finite]))
        return cls(rows, failure)

    @classmethod
    def from_signals(
        cls, *subsets: SignalSubset, failure: FailureCode = FailureCode.NO_VARIANCE
    ) -> "Distributions":
        first_signals, rows = subsets[0][0], []
        for row in range(len(first_signals)):
            counted = is_on_host(first_signals) and count_unique(
                [(signals[row], columns) for signals, columns in subsets]
            )
            if not counted:
                return cls.from_sorted(sort_signals(*subsets), failure)
            rows.append(counted)
        return cls(rows, failure)
