"""Batch discovery from the Gaussians that GMQN fits to each array (Xiong et al. 2022, fig. 2E)."""

import shlex

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.store.reader import Store
from gpumeth.store.schema import COLOURS, MIXTURE_PARAMETERS
from gpumeth.store.selection import select_samples

PARAMETERS = [f"{colour}_{name}" for colour in COLOURS for name in MIXTURE_PARAMETERS[1:]]

_MAX_LINKAGE_POINTS = 4000
_MIN_MEAN_BATCH_SIZE = 3
# The minimum within-batch SD of a parameter, as a fraction of its value.
_MIN_RELATIVE_SD = 0.01
_MAX_ITERATIONS = 10


def _fit_whitening(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the batch centres, and the matrix that whitens the within-batch covariance."""
    centres = pd.DataFrame(points).groupby(labels).mean().to_numpy()
    residuals = points - centres[labels]
    covariance = residuals.T @ residuals / max(len(points) - len(centres), 1)
    covariance += _MIN_RELATIVE_SD**2 * np.eye(residuals.shape[1])
    return centres, np.linalg.inv(np.linalg.cholesky(covariance)).T


def _compute_bic(points: np.ndarray, labels: np.ndarray) -> float:
    """Return the BIC of Gaussians with a common covariance, including the labels' entropy."""
    point_count, dimension_count = points.shape
    fractions = np.bincount(labels) / point_count
    log_volume = -np.log(np.diag(_fit_whitening(points, labels)[1])).sum()
    deviance = 2 * point_count * (log_volume - fractions @ np.log(fractions))
    return deviance + len(fractions) * (dimension_count + 1) * np.log(point_count)


def cluster_points(points: np.ndarray, cluster_count: int | None = None) -> np.ndarray:
    """Return labels by Ward's method, cut at the minimum BIC and iteratively re-whitened."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.cluster.vq import vq

    if len(points) < 2:
        return np.zeros(len(points), int)
    subset_size = min(len(points), _MAX_LINKAGE_POINTS)
    subset = points[np.linspace(0, len(points) - 1, subset_size).astype(int)]
    max_count = max(len(subset) // _MIN_MEAN_BATCH_SIZE, 1)
    candidate_counts = (
        [cluster_count] if cluster_count else np.unique(np.geomspace(1, max_count, 150).round())
    )
    whitening = np.diag(1 / np.maximum(subset.std(axis=0), _MIN_RELATIVE_SD))
    best_labels, best_bic = np.zeros(len(subset), int), np.inf
    for _ in range(_MAX_ITERATIONS):
        tree = linkage(subset @ whitening, "ward")
        labelings = [fcluster(tree, count, "maxclust") - 1 for count in candidate_counts]
        bics = [_compute_bic(subset, labels) for labels in labelings]
        if min(bics) >= best_bic:
            break
        best_labels, best_bic = labelings[int(np.argmin(bics))], min(bics)
        whitening = _fit_whitening(subset, best_labels)[1]
    if len(subset) == len(points):
        return best_labels
    centres, whitening = _fit_whitening(subset, best_labels)
    return vq(points @ whitening, centres @ whitening)[0]


def find_batches(
    store: Store, layer: str, where: str | None, batch_count: int | None, include_failed: bool
) -> pd.DataFrame:
    names = [f"{layer}_{name}" for name in PARAMETERS]
    if names[0] not in store.samples:
        raise GpumethError(
            f"{store.path} has no GMQN fits for layer {layer}. Run `gpumeth normalize "
            f"{shlex.quote(str(store.path))} --out beta_gmqn`, then use --layer beta_gmqn."
        )
    columns = select_samples(store, layer, where, include_failed=include_failed)
    table = store.samples.iloc[columns][names]
    if batch_count is not None and not 1 <= batch_count <= min(len(table), _MAX_LINKAGE_POINTS):
        raise GpumethError(f"-k must be from 1 to {min(len(table), _MAX_LINKAGE_POINTS):,}.")
    sorted_table = table.set_axis(PARAMETERS, axis=1).sort_index()
    # A change of gain multiplies the parameters. The low mean can be zero or negative.
    labels = cluster_points(np.arcsinh(sorted_table.to_numpy() / 20), batch_count)
    sorted_table.insert(0, "batch", [f"batch{code + 1}" for code in pd.factorize(labels)[0]])
    return sorted_table.loc[table.index]
