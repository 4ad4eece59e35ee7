"""The eight statistics by which Wang et al. (2014) rank probes, for a tile of them."""

from functools import cached_property

import numpy as np

from gpumeth.methods.feature_selection import MethodOptions
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dip import compute_dips
from gpumeth_kernels.incomplete_beta import (
    compute_beta_cdf,
    compute_beta_quantile,
    compute_cdf_sums,
)
from gpumeth_kernels.m_values import to_m_values
from gpumeth_kernels.moments import Moments, compute_beta_moments, compute_moments
from gpumeth_kernels.order_statistics import (
    compute_median_deviations,
    summarize_boundaries,
    transpose_betas,
)
from gpumeth_kernels.sorting import sort_rows

QUANTILES = (np.arange(25) + 0.5) / 25
# A smaller range is within array noise, so its distribution shape is meaningless.
MIN_BETA_RANGE = 1e-3
# A beta of exactly 0 or 1 is censored: it extends to the nearest other value, at most this far.
_MAX_EDGE_WIDTH = 0.01
_OUTLIER_IQR_FACTOR = 3  # interquartile ranges from the median


class TileStatistics:
    """Filter statistics of one tile. Shared intermediate results are computed lazily and cached."""

    def __init__(self, betas: Array, options: MethodOptions, *, sort: bool) -> None:
        self.options = options
        self.xp, self._betas, self._should_sort = get_namespace(betas), betas, sort
        self.moments: Moments = compute_beta_moments(betas)
        self.counts = self.moments.n.astype(np.int64)

    @cached_property
    def rows(self) -> Array:
        rows = transpose_betas(self._betas)
        if self._should_sort:
            sort_rows(rows)
        return rows

    @cached_property
    def _range_mask(self) -> Array:
        """1, or NaN for a probe whose range is below `MIN_BETA_RANGE`."""
        is_wide = self.moments.maximum - self.moments.minimum >= MIN_BETA_RANGE
        return self.xp.where(is_wide, 1.0, np.nan)

    @cached_property
    def _precision(self) -> Array:
        mean = self.moments.mean
        precision = mean * (1 - mean) / self.moments.variance - 1
        return self.xp.where(precision > 0, precision, np.nan)

    @cached_property
    def _shape_parameters(self) -> tuple[Array, Array]:
        precision = self._precision * self._range_mask
        return self.moments.mean * precision, (1 - self.moments.mean) * precision

    @cached_property
    def _has_edges(self) -> bool:
        return bool(((self.moments.minimum == 0) | (self.moments.maximum == 1)).any())

    @cached_property
    def _edges(self) -> Array:
        return summarize_boundaries(self.rows, _MAX_EDGE_WIDTH)

    @cached_property
    def _edge_statistics(self) -> tuple[Array, Array, Array, Array]:
        """The counts of 0 and of 1, and the fitted probability mass of each censored interval."""
        if not self._has_edges:
            zeros = self.xp.zeros(len(self.counts))
            return zeros, zeros, zeros, zeros
        counts, nearest = self._edges
        cdf = compute_beta_cdf(nearest, *self._shape_parameters)
        return counts[:, 0], counts[:, 1], cdf[:, 0], 1 - cdf[:, 1]

    def _find_neighbours(self, quantiles: np.ndarray) -> tuple[Array, Array, Array]:
        """Return the indices that bracket each quantile, their values, and the upper weight."""
        xp, last_index = self.xp, self.xp.maximum(self.counts - 1, 0)[:, None]
        positions = xp.asarray(quantiles) * last_index
        lower = positions.astype(np.int64)
        indices = xp.concatenate([lower, xp.minimum(lower + 1, last_index)], axis=1)
        starts = xp.arange(len(indices))[:, None] * self.rows.shape[1]
        return indices, self.rows.take(starts + indices).astype(np.float64), positions - lower

    @cached_property
    def _quantile_neighbours(self) -> tuple[Array, Array, Array]:
        return self._find_neighbours(QUANTILES)

    @staticmethod
    def _interpolate_quantiles(values: Array, weight: Array) -> Array:
        lower, upper = values[:, : weight.shape[1]], values[:, weight.shape[1] :]
        return lower + weight * (upper - lower)

    def has_outliers(self) -> Array:
        _, values, weight = self._find_neighbours(np.arange(1, 4) / 4)
        lower, median, upper = self._interpolate_quantiles(values, weight).T
        moments = self.moments
        max_deviation = self.xp.maximum(moments.maximum - median, median - moments.minimum)
        return max_deviation > _OUTLIER_IQR_FACTOR * (upper - lower)

    def compute_sd_b(self) -> Array:
        return self.xp.sqrt(self.moments.variance)

    def compute_sd_m(self) -> Array:
        xp, rows = self.xp, self.rows
        if self._has_edges:
            nearest = self._edges[1].clip(MIN_BETA_RANGE, 1 - MIN_BETA_RANGE).astype(np.float32)
            rows = xp.where(rows == 0, nearest[:, :1], xp.where(rows == 1, nearest[:, 1:], rows))
        return xp.sqrt(compute_moments(to_m_values(rows)).variance)

    def compute_mad(self) -> Array:
        return compute_median_deviations(self.rows, self.counts)

    def compute_dip(self) -> Array:
        return compute_dips(self.rows, self.counts) * self._range_mask

    def compute_inverse_precision(self) -> Array:
        return 1 / self._precision

    def compute_bq_gof(self) -> Array:
        xp, (_, values, weight) = self.xp, self._quantile_neighbours
        expected = compute_beta_quantile(
            xp.tile(xp.asarray(QUANTILES), (len(values), 1)), *self._shape_parameters
        )
        return xp.abs(self._interpolate_quantiles(values, weight) - expected).sum(axis=1)

    def compute_tm_gof(self) -> Array:
        """Return the mean and SD of the CDF-transformed values, for `compute_moment_distances`."""
        zero_counts, one_counts, low, high = self._edge_statistics
        total, sum_of_squares = compute_cdf_sums(self.rows, *self._shape_parameters)
        total = total + (zero_counts * low - one_counts * high) / 2 + 0 * self._shape_parameters[0]
        sum_of_squares = (
            sum_of_squares + zero_counts * low**2 / 3 - one_counts * (high - high**2 / 3)
        )
        mean = total / self.moments.n
        variance = self.xp.maximum(sum_of_squares - mean * total, 0) / (self.moments.n - 1)
        return self.xp.stack([mean, self.xp.sqrt(variance)], axis=1)

    def compute_tq_gof(self) -> Array:
        """Return TQ-GOF. The CDF is monotonic, so only values that bracket a quantile need it."""
        xp, (indices, values, weight) = self.xp, self._quantile_neighbours
        zero_counts, one_counts, low, high = (array[:, None] for array in self._edge_statistics)
        if self.rows.shape[1] < values.shape[1]:
            uniform = xp.take_along_axis(
                compute_beta_cdf(self.rows, *self._shape_parameters), indices, 1
            )
        else:
            uniform = compute_beta_cdf(values, *self._shape_parameters)
        if self._has_edges:
            reverse_ranks = self.counts[:, None] - indices - 0.5
            uniform = xp.where(values == 0, low * (indices + 0.5) / zero_counts, uniform)
            uniform = xp.where(values == 1, 1 - high * reverse_ranks / one_counts, uniform)
        quantiles = self._interpolate_quantiles(uniform, weight)
        return xp.abs(quantiles - xp.asarray(QUANTILES)).sum(axis=1)


def compute_moment_distances(transformed: np.ndarray) -> np.ndarray:
    """Return TM-GOF: the distance from the uniform's mean and SD, standardized across probes."""
    is_valid = ~np.isnan(transformed[:, 0] + transformed[:, 1])
    if is_valid.sum() < 2:
        return np.full(len(transformed), np.nan)
    mean, sd = (
        (values - expected) / max(values[is_valid].std(ddof=1), 1e-12)
        for values, expected in zip(transformed.T, (0.5, 12**-0.5), strict=True)
    )
    return np.sqrt(mean * mean + sd * sd)
