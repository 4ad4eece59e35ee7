"""Detection of probes with clustered methylation, by the rule of Ross et al. (2022)."""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace, to_host
from gpumeth_kernels.kmeans import fit_optimal_kmeans
from gpumeth_kernels.modes import MIN_BETA_SEPARATION

MAX_CLUSTER_COUNT, MIN_CLUSTER_SIZE = 4, 5
_MAX_CANDIDATE_K = 10


def count_clusters(betas: Array) -> np.ndarray:
    """Return the number of clusters in each row of `betas`, which is probes by samples."""
    clusterings = fit_optimal_kmeans(betas, _MAX_CANDIDATE_K, MIN_CLUSTER_SIZE, MIN_BETA_SEPARATION)
    return np.minimum(to_host(clusterings.selected_k), MAX_CLUSTER_COUNT)


def find_cluster_thresholds(betas: Array, counts: np.ndarray) -> Array:
    """Return the maximum of each cluster but the last, given `counts` clusters per probe.

    An absent cluster repeats the probe's maximum.
    """
    xp = get_namespace(betas)
    clusterings = fit_optimal_kmeans(betas, MAX_CLUSTER_COUNT)
    starts = clusterings.bounds[xp.arange(len(betas)), xp.asarray(counts - 1), 1:-1]
    return xp.ascontiguousarray(xp.take_along_axis(clusterings.sorted_rows, starts - 1, axis=1))
