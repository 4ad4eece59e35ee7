"""ComBat's targets and posteriors, from each batch's count, mean and sum of squares.

`targets` has two rows: each probe's centre and SD. A probe with an SD of 0 is not corrected.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    accumulate,
    block_count,
    block_index,
    block_sum,
    device_function,
    exp,
    f64,
    fabs,
    get_block_count,
    kernel,
    max_num,
    sqrt,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import TILE_WIDTH, get_tile_length

_MAX_ITERATIONS, _TOLERANCE = 1000, 1e-7
_MIN_VARIANCE = 1e-10


@kernel(splits_rows=True)
def _standardize_moments(
    weights: Array, is_skipped: Array, moments: Array, sums: Array, out: Array
) -> None:
    length = moments.shape[2]
    for row in range(block_index(), weights.shape[0], block_count()):  # there is one row
        for batch in range(weights.shape[1]):
            weight = weights[row, batch]
            is_pooled = 1.0 if weight > 0.0 else 0.0
            for j in range(thread_index(), length, thread_count()):
                count = moments[0, batch, j]
                sums[0, j] += count
                sums[1, j] += weight if count > 0.0 else 0.0
                sums[2, j] += weight * moments[1, batch, j]
            for j in range(thread_index(), length, thread_count()):
                sums[3, j] += is_pooled * moments[0, batch, j]
                sums[4, j] += is_pooled * moments[2, batch, j]
        for j in range(thread_index(), length, thread_count()):
            if weights.shape[1] > 0:
                variance = sums[4, j] / max_num(sums[3, j], 1.0)
                is_corrected = variance > _MIN_VARIANCE and not is_skipped[j]
                out[0, j] = sums[2, j] / max_num(sums[1, j], 1.0)
                out[1, j] = sqrt(variance) if is_corrected else 0.0
            sums[1, j] = 1.0 / out[1, j] if out[1, j] > 0.0 else 0.0
        for batch in range(moments.shape[1]):
            for j in range(thread_index(), length, thread_count()):
                inverse_sd = sums[1, j]
                moments[0, batch, j] *= f64(inverse_sd > 0.0)
                moments[1, batch, j] = (moments[1, batch, j] - out[0, j]) * inverse_sd
                moments[2, batch, j] *= inverse_sd * inverse_sd


def fit_targets(moments: Array, weights: Array, is_skipped: Array, targets: Array) -> Array:
    """Fill `targets`, standardize `moments` to them in place, and return each probe's value count.

    The centre is the mean of the batches' means with `weights`, and the SD is pooled over the
    batches with a positive weight.
    """
    sums = get_namespace(moments).zeros((5, moments.shape[2]))
    _standardize_moments(weights[None], is_skipped, moments, sums, targets)
    return sums[0]


def standardize_moments(moments: Array, targets: Array) -> None:
    """Standardize `moments` to `targets`, in place. An uncorrected probe's moments become 0."""
    xp = get_namespace(moments)
    fit_targets(moments, xp.empty(0), xp.empty(0, np.bool_), targets)  # no weights, so no fit


@device_function
def _compute_shrinkage(prior_variance: float, count: float, variance: float) -> float:
    return variance / (prior_variance * count + variance + 1e-300)


@kernel()
def _compute_parametric_posterior(
    priors: Array, moments: Array, mean: Array, variance: Array
) -> None:
    for row in range(block_index(), priors.shape[0], block_count()):
        prior_mean = priors[row, 0]
        prior_variance = priors[row, 1]
        shape = priors[row, 2]
        scale = priors[row, 3]
        count = moments[0, row]
        observed_mean = moments[1, row]
        sum_of_squares = moments[2, row]
        means = mean[row]
        variances = variance[row]
        for j in range(thread_index(), count.shape[0], thread_count()):
            sample_variance = sum_of_squares[j] / max_num(count[j] - 1.0, 1.0)
            variances[j] = sample_variance + (0.0 if count[j] > 1.0 else 1.0)
            means[j] = 1.0 / (0.5 * count[j] + shape - 1.0)  # saves a division in each iteration
        for tile_start in range(0, count.shape[0], TILE_WIDTH):
            length = get_tile_length(tile_start, count.shape[0])
            iteration = 0
            unconverged = 1.0
            while unconverged > 0.0 and iteration < _MAX_ITERATIONS:
                unconverged = 0.0
                for offset in range(thread_index(), length, thread_count()):
                    column = u64(tile_start + offset)
                    old_variance = variances[column]
                    shrinkage = _compute_shrinkage(prior_variance, count[column], old_variance)
                    deviation = (observed_mean[column] - prior_mean) * shrinkage
                    residual_ss = sum_of_squares[column] + count[column] * deviation * deviation
                    new_variance = (0.5 * residual_ss + scale) * means[column]
                    has_changed = fabs(new_variance - old_variance) > _TOLERANCE * new_variance
                    unconverged = accumulate(unconverged, 1.0 if has_changed else 0.0)
                    variances[column] = new_variance
                unconverged = block_sum(unconverged)
                iteration += 1
        for j in range(thread_index(), count.shape[0], thread_count()):
            shrinkage = _compute_shrinkage(prior_variance, count[j], variances[j])
            means[j] = observed_mean[j] - (observed_mean[j] - prior_mean) * shrinkage


def compute_parametric_posterior(moments: Array, priors: Array) -> tuple[Array, Array]:
    """Return the posterior means and variances under a parametric prior.

    Each batch's row of `priors` is a normal mean and variance, and an inverse gamma shape and
    scale.
    """
    mean, variance = (get_namespace(moments).empty(moments.shape[1:], np.float64) for _ in range(2))
    _compute_parametric_posterior(priors, moments, mean, variance)
    return mean, variance


@kernel()
def _compute_nonparametric_posterior(
    points: Array, moments: Array, first_probe: int, scratch: Array, mean: Array, variance: Array
) -> None:
    for row in range(block_index(), points.shape[0], block_count()):
        count = moments[0, row]
        observed_mean = moments[1, row]
        sum_of_squares = moments[2, row]
        means = mean[row]
        variances = variance[row]
        max_log_likelihood = scratch[2 * block_index()]
        total = scratch[2 * block_index() + 1]
        for j in range(thread_index(), count.shape[0], thread_count()):
            max_log_likelihood[j] = -INF
            total[j] = 0.0
        # The first pass finds the largest log-likelihood, so that the second cannot underflow.
        for pass_index in range(2):
            for point in range(points.shape[1]):
                prior_mean = points[row, point, 0]
                prior_variance = points[row, point, 1]
                half_log = 0.5 * points[row, point, 2]
                log_weight = points[row, point, 3]
                point_probe = points[row, point, 4] - first_probe
                precision = 0.5 / prior_variance
                for j in range(thread_index(), count.shape[0], thread_count()):
                    deviation = observed_mean[j] - prior_mean
                    residual_ss = sum_of_squares[j] + count[j] * deviation * deviation
                    log_likelihood = log_weight - count[j] * half_log - residual_ss * precision
                    log_likelihood = -1e300 if point_probe == j else log_likelihood
                    if pass_index == 0:
                        max_log_likelihood[j] = (
                            log_likelihood
                            if log_likelihood > max_log_likelihood[j]
                            else max_log_likelihood[j]
                        )
                    else:
                        weight = exp(max_num(log_likelihood - max_log_likelihood[j], -200.0))
                        total[j] += weight
                        means[j] += weight * prior_mean
                        variances[j] += weight * prior_variance
        for j in range(thread_index(), count.shape[0], thread_count()):
            means[j] /= total[j]
            variances[j] /= total[j]


def compute_nonparametric_posterior(
    moments: Array, points: Array, first_probe: int
) -> tuple[Array, Array]:
    """Return the posterior means and variances, with other probes' estimates as the prior.

    `points` has shape (batches, points, 5): mean, variance, log variance, log weight and probe
    index. The probes of `moments` are indexed from `first_probe`, and each is excluded from its own
    prior.
    """
    xp = get_namespace(moments)
    mean, variance = (xp.zeros(moments.shape[1:], np.float64) for _ in range(2))
    scratch = xp.empty((2 * get_block_count(points), moments.shape[2]), np.float64)
    _compute_nonparametric_posterior(points, moments, first_probe, scratch, mean, variance)
    return mean, variance


@kernel()
def _compute_prior_sums(out: Array, moments: Array) -> None:
    for row in range(block_index(), out.shape[0], block_count()):
        count = moments[0, row]
        for moment in range(2):
            source = moments[moment + 1, row]
            valid_count = 0.0
            total = 0.0
            sum_of_squares = 0.0
            for j in range(thread_index(), count.shape[0], thread_count()):
                x = (
                    source[j] / (count[j] - 1.0 if moment == 1 else 1.0)
                    if count[j] > moment
                    else 0.0
                )
                valid_count = accumulate(valid_count, 1.0 if count[j] > moment else 0.0)
                total = accumulate(total, x)
                sum_of_squares = accumulate(sum_of_squares, x * x)
            valid_count = block_sum(valid_count)
            total = block_sum(total)
            sum_of_squares = block_sum(sum_of_squares)
            if thread_index() == 0:
                out[row, moment, 0] = valid_count
                out[row, moment, 1] = total
                out[row, moment, 2] = sum_of_squares


def compute_prior_sums(moments: Array) -> Array:
    """Return the count, sum and sum of squares of the probes' means and of their variances.

    The shape is (batches, 2, 3).
    """
    out = get_namespace(moments).empty((moments.shape[1], 2, 3), np.float64)
    _compute_prior_sums(out, moments)
    return out
