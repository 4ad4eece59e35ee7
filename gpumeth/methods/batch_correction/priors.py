"""ComBat's priors for each batch, accumulated over all probes in constant memory.

`moments` are standardized: (count, mean, sum of squares) by batch and probe, all 0 for no value.
`reduce_moments` runs on the device, and `summarize_tile` takes its result on the host.
"""

import numpy as np

from gpumeth.cohort.matrix import BetaMatrix, hash_ids
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.empirical_bayes import (
    compute_nonparametric_posterior,
    compute_parametric_posterior,
    compute_prior_sums,
)

# A nonparametric prior uses random probes, plus those with the batch's largest effects.
_RANDOM_PROBE_COUNT, _EXTREME_PROBE_COUNT = 1024, 512
_DEGENERATE_SHAPE = 1e9
_MIN_VARIANCE = 1e-12


class ParametricPriors:
    """A normal prior for means and an inverse gamma prior for variances, fitted by moments."""

    def __init__(self, matrix: BetaMatrix, batch_count: int, mean_only: bool) -> None:
        self._matrix, self._mean_only = matrix, mean_only
        self._sums = np.zeros((batch_count, 2, 3))

    def reduce_moments(self, moments: Array) -> Array:
        return compute_prior_sums(moments)

    def summarize_tile(self, probe_slice: slice, reduced: np.ndarray) -> np.ndarray:
        return reduced

    def add_summary(self, summary: np.ndarray) -> None:
        self._sums += summary

    def finalize_priors(self) -> None:
        count, total, sum_of_squares = self._sums.T
        mean = total / np.maximum(count, 1)
        variance = ((sum_of_squares - mean * total) / np.maximum(count - 1, 1)).clip(0)
        # If variances cannot be estimated, as in a batch of one, the prior fixes them at 1.
        has_variance = (count[1] > 1) & (mean[1] > 0) & (not self._mean_only)
        shape = np.where(
            has_variance,
            2 + mean[1] ** 2 / np.maximum(variance[1], 1 / _DEGENERATE_SHAPE),
            _DEGENERATE_SHAPE,
        )
        scale = np.where(has_variance, mean[1], 1) * (shape - 1)
        self._priors = self._matrix.to_device(np.column_stack([mean[0], variance[0], shape, scale]))

    def compute_posterior(self, probe_slice: slice, moments: Array) -> tuple[Array, Array]:
        return compute_parametric_posterior(moments, self._priors)


class SampledPriors:
    """A nonparametric prior: the estimates of a sample of probes, weighted to represent all."""

    def __init__(self, matrix: BetaMatrix, batch_count: int, mean_only: bool, seed: int) -> None:
        self._matrix, self._mean_only = matrix, mean_only
        self._keys = hash_ids(matrix.probes.index, seed).astype(np.float64)
        self._counts = np.zeros(batch_count)
        # By batch and point: mean, variance, probe, key. An infinite key marks an empty entry.
        self._points = np.empty((batch_count, 0, 4))

    def reduce_moments(self, moments: Array) -> Array:
        return moments

    def summarize_tile(
        self, probe_slice: slice, reduced: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        count, mean, sum_of_squares = reduced
        has_variance = (count > 1) & (not self._mean_only)
        variance = np.where(has_variance, sum_of_squares / np.maximum(count - 1, 1), 1)
        variance = variance.clip(_MIN_VARIANCE)
        probes = np.broadcast_to(np.arange(probe_slice.start, probe_slice.stop), mean.shape)
        keys = np.where(count > 0, self._keys[probe_slice], np.inf)
        return (count > 0).sum(axis=1), np.stack([mean, variance, probes, keys], axis=2)

    def add_summary(self, summary: tuple[np.ndarray, np.ndarray]) -> None:
        self._counts += summary[0]
        self._points = np.concatenate([self._points, summary[1]], axis=1)
        if self._points.shape[1] > 2 * (_RANDOM_PROBE_COUNT + _EXTREME_PROBE_COUNT):
            self._subsample_points()

    def _subsample_points(self) -> None:
        """Keep the extreme points, followed by the other points with the smallest keys."""
        points = self._points
        magnitudes = np.where(np.isfinite(points[:, :, 3]), np.abs(points[:, :, 0]), -1)
        keys = points[:, :, 3].copy()
        np.put_along_axis(
            keys, np.argsort(-magnitudes, axis=1)[:, :_EXTREME_PROBE_COUNT], -1, axis=1
        )
        retained_indices = np.argsort(keys, axis=1)[:, : _RANDOM_PROBE_COUNT + _EXTREME_PROBE_COUNT]
        self._points = np.take_along_axis(points, retained_indices[:, :, None], axis=1)

    def finalize_priors(self) -> None:
        self._subsample_points()
        mean, variance, probes, keys = np.moveaxis(self._points, 2, 0)
        weights = np.isfinite(keys).astype(float)
        extreme_count, random_count = (
            part.sum(axis=1) for part in np.split(weights, [_EXTREME_PROBE_COUNT], 1)
        )
        weights[:, _EXTREME_PROBE_COUNT:] *= (
            (self._counts - extreme_count) / np.maximum(random_count, 1)
        )[:, None]
        log_weights = np.where(weights > 0, np.log(weights.clip(1e-300)), -1e300)
        points = np.stack([mean, variance, np.log(variance), log_weights, probes], axis=2)
        self._prior = self._matrix.to_device(points)

    def compute_posterior(self, probe_slice: slice, moments: Array) -> tuple[Array, Array]:
        mean, variance = compute_nonparametric_posterior(moments, self._prior, probe_slice.start)
        return mean, get_namespace(mean).maximum(variance, _MIN_VARIANCE)
