"""The mixed model's precision, `scale * C - W W'`, in which C centres within strata."""

from itertools import pairwise

import numpy as np

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.stats.decomposition import MAX_GRAM_SAMPLES
from gpumeth_kernels.arrays import Array, get_namespace

# With a larger eigenvalue, float32 would lose precision along the small eigenvalues.
_MAX_FLOAT32_EIGENVALUE = 20
_BAND_COUNT = 4


def _build_centring_matrix(strata: Array, inverse_sizes: Array, rows: Array) -> Array:
    """Return the submatrix of C for the observations on the last axis of `rows`."""
    row_strata = strata[rows]
    is_same_stratum = row_strata[..., None, :] == row_strata[..., None]
    identity = rows[..., None, :] == rows[..., None]
    return identity - is_same_stratum * inverse_sizes[rows][..., None]


def _dot_columns(first: Array, second: Array) -> Array:
    return get_namespace(first).einsum("ij,ij->j", first, second)


class LowRankPrecision:
    dtype: type = np.float64

    def __init__(
        self, weights: np.ndarray, scale: float, strata: np.ndarray, matrix: BetaMatrix
    ) -> None:
        self._weights, self._scale, self.rank = matrix.to_device(weights), scale, weights.shape[1]
        self._strata = matrix.to_device(strata), matrix.to_device(1 / np.bincount(strata)[strata])

    def compute_quadratic_forms(
        self, centred: Array, sum_of_squares: Array, *, has_missing: bool
    ) -> tuple[Array, Array]:
        """Return each probe's quadratic form, and the `projection` for `select_missing`."""
        loadings = self._weights.T @ centred
        return sum_of_squares * self._scale - _dot_columns(loadings, loadings), loadings

    def select_missing(
        self, missing_rows: Array, probes: Array, projection: Array
    ) -> tuple[Array, Array]:
        """Return the precision and its product with each probe, at that probe's `missing_rows`."""
        weights = self._weights[missing_rows]
        centring = _build_centring_matrix(*self._strata, missing_rows)
        block = centring * self._scale - weights @ weights.transpose(0, 2, 1)
        return block, -(weights @ projection[:, probes].T[..., None])[..., 0]


class DensePrecision:
    """The alternative to `LowRankPrecision` for a high rank and few observations."""

    dtype: type = np.float32
    rank = 0

    def __init__(
        self, weights: np.ndarray, scale: float, strata: np.ndarray, matrix: BetaMatrix
    ) -> None:
        centring = _build_centring_matrix(
            strata, 1 / np.bincount(strata)[strata], np.arange(len(strata))
        )
        precision = centring * scale - weights @ weights.T
        self._precision = matrix.to_device(precision)
        self._precision_float32 = matrix.to_device(precision.astype(np.float32))
        # A quadratic form needs only the lower triangle, which row bands cover with little waste.
        triangle = (np.tril(precision) + np.tril(precision, -1)).astype(np.float32)
        edges = np.unique(np.linspace(0, len(precision), _BAND_COUNT + 1).astype(int))
        self._bands = [
            (a, b, matrix.to_device(triangle[a:b, :b])) for a, b in pairwise(edges.tolist())
        ]

    def compute_quadratic_forms(
        self, centred: Array, sum_of_squares: Array, *, has_missing: bool
    ) -> tuple[Array, Array]:
        if has_missing:
            projection = self._precision_float32 @ centred
            return _dot_columns(projection, centred), projection
        parts = (_dot_columns(band @ centred[:b], centred[a:b]) for a, b, band in self._bands)
        return sum(parts), None

    def select_missing(
        self, missing_rows: Array, probes: Array, projection: Array
    ) -> tuple[Array, Array]:
        block = self._precision[missing_rows[:, None], missing_rows[..., None]]
        return block, projection[missing_rows, probes[:, None]]


def create_precision(
    weights: np.ndarray, scale: float, max_eigenvalue: float, strata: np.ndarray, matrix: BetaMatrix
) -> LowRankPrecision | DensePrecision:
    """Return the faster representation that is accurate for `max_eigenvalue`."""
    is_small = len(weights) <= min(MAX_GRAM_SAMPLES, 6 * weights.shape[1])
    if is_small and max_eigenvalue <= _MAX_FLOAT32_EIGENVALUE:
        return DensePrecision(weights, scale, strata, matrix)
    return LowRankPrecision(weights, scale, strata, matrix)
