"""Batched solvers that fit each sample as a mixture of cell types, on its non-missing probes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.order_statistics import find_nth_smallest

# Huber's threshold, in median absolute residuals: 95% efficient for normal errors.
_HUBER_FACTOR = 1.345 / 0.6745
_MIN_HUBER_THRESHOLD = 1e-9  # an exact mixture has no residuals
_TOLERANCE = 1e-7
_MAX_ITERATIONS = 200
_EPSILON = 1e-12
_MAX_BLOCK_PIVOTS = 8
_MAX_PIVOTS = 2000


@dataclass(frozen=True)
class DeconvolutionDesign:
    """A probes-by-terms design matrix, with the column products for weighted Gram matrices."""

    columns: Array
    products: Array  # of each pair of columns
    pair_indices: Array  # terms by terms: the column of `products`

    @classmethod
    def from_columns(
        cls, columns: np.ndarray, to_device: Callable[[np.ndarray], Array]
    ) -> "DeconvolutionDesign":
        first, second = np.triu_indices(columns.shape[1])
        pair_indices = np.empty((columns.shape[1],) * 2, np.int64)
        pair_indices[first, second] = pair_indices[second, first] = np.arange(len(first))
        return cls(
            to_device(columns),
            to_device(columns[:, first] * columns[:, second]),
            to_device(pair_indices),
        )

    def compute_grams(self, weights: Array) -> Array:
        return (weights @ self.products)[:, self.pair_indices]


def _solve_gauss_jordan(matrices: Array, rhs: Array) -> Array:
    """Solve a batch of small systems. They are positive definite, so pivoting is unnecessary."""
    xp, size = get_namespace(matrices), matrices.shape[1]
    augmented = xp.ascontiguousarray(xp.concatenate([matrices, rhs], axis=2).transpose(1, 2, 0))
    for pivot in range(size):
        row = augmented[pivot, pivot + 1 :] / augmented[pivot, pivot]
        augmented[:, pivot + 1 :] -= augmented[:, pivot, None] * row
        augmented[pivot, pivot + 1 :] = row
    return augmented[:, size:].transpose(2, 0, 1)


def _solve_vectors(matrices: Array, vectors: Array) -> Array:
    return _solve_gauss_jordan(matrices, vectors[:, :, None])[:, :, 0]


def compute_residual_variances(grams: Array) -> Array:
    """Return each term's squared distance from the span of the other terms."""
    xp = get_namespace(grams)
    identities = xp.broadcast_to(xp.eye(grams.shape[1]), grams.shape)
    inverses = _solve_gauss_jordan(grams + _EPSILON * identities, identities)
    return 1 / xp.abs(inverses.diagonal(0, 1, 2))


def fit_huber_regression(design: DeconvolutionDesign, betas: Array, is_present: Array) -> Array:
    """Return Huber's M-estimate by IRLS, re-estimating the scale in each iteration.

    `betas` is 0 where not `is_present`. Converged samples are dropped from later iterations.
    """
    xp = get_namespace(betas)
    counts = is_present.sum(axis=1)
    median = xp.ones(len(betas))
    # An infinite residual sorts last and has no weight.
    target = xp.where(is_present, betas, np.inf)
    current = _solve_vectors(
        design.compute_grams(is_present.astype(np.float64)), betas @ design.columns
    )
    result, active = current.copy(), xp.arange(len(betas))
    for _ in range(_MAX_ITERATIONS):
        residuals = current @ design.columns.T
        residuals -= target
        xp.abs(residuals, out=residuals)
        lower, upper = find_nth_smallest(residuals, (counts - 1) // 2, median)
        median = xp.where(counts % 2 == 1, lower, (lower + upper) / 2)
        threshold = xp.maximum(_HUBER_FACTOR * median, _MIN_HUBER_THRESHOLD)[:, None]
        weights = xp.divide(
            threshold, xp.maximum(residuals, threshold, out=residuals), out=residuals
        )
        result[active] = updated = _solve_vectors(
            design.compute_grams(weights), (weights * betas) @ design.columns
        )
        is_unconverged = xp.abs(updated - current).max(axis=1) > _TOLERANCE
        current = updated
        if not is_unconverged.all():
            active, current, betas, target, counts, median = (
                array[is_unconverged] for array in (active, current, betas, target, counts, median)
            )
            if not len(active):
                break
    return result


def solve_constrained_projection(grams: Array, moments: Array, *, sum_to_one: bool) -> Array:
    """Solve non-negative least squares, with a sum of 1 if `sum_to_one`, or else of at most 1.

    Principal pivoting gives the exact solution. Terms that violate a KKT condition switch between
    free and zero: all at once for `_MAX_BLOCK_PIVOTS` iterations, then singly to prevent cycling.
    """
    xp = get_namespace(moments)
    sample_count, type_count = moments.shape
    # The inequality adds a slack term with no cost. The Lagrange multiplier comes last.
    term_count = type_count if sum_to_one else type_count + 1
    # The ones add the constraint to every row, which makes the terms' block definite.
    system = xp.ones((sample_count, term_count + 1, term_count + 1))
    rhs = xp.ones((sample_count, term_count + 1))
    system[:, :type_count, :type_count] += grams
    rhs[:, :type_count] += moments
    system[:, term_count, term_count] = 0
    is_free, identity = xp.ones((sample_count, term_count + 1), bool), xp.eye(term_count + 1)
    result, active = xp.full((sample_count, type_count), np.nan), xp.arange(sample_count)
    for iteration in range(_MAX_PIVOTS):
        solution = (
            _solve_vectors(xp.where(is_free[:, :, None], system, identity), rhs * is_free) * is_free
        )
        gradient = xp.einsum("nij,nj->ni", system, solution) - rhs
        is_violated = xp.where(is_free, solution, gradient) < -_EPSILON
        is_violated[:, term_count] = False
        is_unsolved = is_violated.any(axis=1)
        result[active[~is_unsolved]] = xp.maximum(solution[~is_unsolved, :type_count], 0)
        if iteration >= _MAX_BLOCK_PIVOTS:
            is_violated &= is_violated.cumsum(axis=1) == 1
        active, system, rhs, is_free = (
            array[is_unsolved] for array in (active, system, rhs, is_free ^ is_violated)
        )
        if not len(active):
            break
    return result
