"""Two fuzzy clusters by FANNY (Kaufman and Rousseeuw 1990), to initialize an RPMM split."""

import numpy as np

from gpumeth.stats.decomposition import compute_top_eigenpairs

# As in R's RPMM, the exponent decreases until memberships no longer converge to 0.5.
_EXPONENTS = 2 * 0.875 ** np.arange(6)
_MAX_ITERATIONS, _TOLERANCE = 200, 1e-4


def _update_memberships(
    distances: np.ndarray, subset: np.ndarray, memberships: np.ndarray, exponent: float
) -> np.ndarray:
    """Return each row's membership of the first cluster, given the columns' `memberships`.

    `subset` holds the row index of each column of `distances`.
    """
    weights = np.column_stack([memberships, 1 - memberships]) ** exponent
    weights /= weights.sum(axis=0)
    mean_distances = distances @ weights
    dissimilarity = np.maximum(
        mean_distances - (weights * mean_distances[subset]).sum(axis=0) / 2, 1e-100
    )
    log_odds = np.log(dissimilarity[:, 0] / dissimilarity[:, 1]) / (exponent - 1)
    return 1 / (1 + np.exp(log_odds.clip(-500, 500)))


def compute_fuzzy_split(distances: np.ndarray, subset: np.ndarray) -> np.ndarray:
    """Return each sample's membership of the first cluster, from its `distances` to `subset`."""
    subset_distances, indices = distances[subset], np.arange(len(subset))
    means = subset_distances.mean(axis=0)
    scale = 1 / np.sqrt(np.maximum(means - means.mean() / 2, 1e-100))
    centred = means + means[:, None] - subset_distances - means.mean()
    # Near 0.5, an iteration scales this direction by eigenvalue * exponent / (exponent - 1).
    eigenvectors, eigenvalues = compute_top_eigenpairs(
        centred * scale * scale[:, None] / len(subset), 1
    )
    viable_exponents = _EXPONENTS[eigenvalues[0] * _EXPONENTS > _EXPONENTS - 1]
    exponent, direction = viable_exponents.max(initial=_EXPONENTS[-1]), eigenvectors[:, 0] * scale
    memberships = 0.5 + 0.4 * direction / np.abs(direction).max()
    for _ in range(_MAX_ITERATIONS if len(viable_exponents) else 0):
        previous = memberships
        memberships = _update_memberships(subset_distances, indices, previous, exponent)
        if np.abs(memberships - previous).max() < _TOLERANCE:
            break
    return _update_memberships(distances, subset, memberships, exponent)
