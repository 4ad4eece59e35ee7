"""HDBSCAN on the CPU, from a precomputed spanning tree: k-d trees are slow in 50 dimensions."""

import numpy as np
from scipy import sparse
from sklearn.cluster import HDBSCAN

from gpumeth_kernels.order_statistics import find_nth_smallest
from gpumeth_kernels.spanning_tree import build_reachability_tree

_BLOCK_ROWS = 64


def _compute_core_distances(points: np.ndarray, neighbour_count: int) -> np.ndarray:
    """Return each point's distance to its `neighbour_count`-th neighbour, counting itself."""
    squared_norms = (points * points).sum(axis=1, keepdims=True)
    ones = np.ones_like(squared_norms)
    rows = np.hstack([-2 * points, squared_norms, ones])
    columns = np.hstack([points, ones, squared_norms]).T
    columns = np.ascontiguousarray(columns)
    results: list[np.ndarray] = []
    for start in range(0, len(points), _BLOCK_ROWS):
        squared_distances = rows[start : start + _BLOCK_ROWS] @ columns
        ranks = np.full(len(squared_distances), neighbour_count - 1)
        estimates = np.full(len(squared_distances), results[-1].mean() if results else 1.0)
        results.append(find_nth_smallest(squared_distances, ranks, estimates)[0])
    return np.sqrt(np.concatenate(results))


def fit_hdbscan_on_cpu(points: np.ndarray, min_cluster_size: int) -> np.ndarray:
    """Return each point's cluster label, or -1 for noise."""
    sources, targets, lengths = build_reachability_tree(
        points, _compute_core_distances(points, min_cluster_size)
    )
    # A sparse matrix would drop edges of length 0.
    edges = (lengths.clip(1e-30), (sources, targets))
    tree = sparse.csr_matrix(edges, (len(points), len(points)))
    estimator = HDBSCAN(min_cluster_size, min_samples=1, metric="precomputed", copy=False)
    return estimator.fit_predict(tree + tree.T)
