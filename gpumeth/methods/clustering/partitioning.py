"""Hierarchical clustering, k-means and HDBSCAN, which give each sample one cluster."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import scipy

from gpumeth.cohort.matrix import hash_ids
from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError
from gpumeth.methods.clustering import ClusteringOptions
from gpumeth.methods.clustering.dispatch import ClusteringResult
from gpumeth.methods.clustering.estimators import EstimatorFactory
from gpumeth.methods.clustering.features import FeatureMatrix, compute_euclidean_distances
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import to_host

log = get_logger(__name__)

COMPONENT_COUNT = 50
NOISE_LABEL = "noise"
_MAX_AUTO_CLUSTERS, _MAX_SILHOUETTE_SAMPLES = 10, 2000
_MIN_CLUSTER_SIZE_LIMIT = 1024


def _select_by_silhouette(
    features: FeatureMatrix, cut: Callable[[int], np.ndarray], seed: int
) -> np.ndarray:
    from sklearn.metrics import silhouette_score

    subset = np.argsort(hash_ids(features.samples, seed))[:_MAX_SILHOUETTE_SAMPLES]
    betas = features.centred_betas
    distances = to_host(compute_euclidean_distances(betas[subset], betas[subset]))
    np.fill_diagonal(distances, 0)

    def compute_silhouette(labels: np.ndarray) -> float:
        if len(np.unique(labels[subset])) < 2:
            return -1.0
        return silhouette_score(distances, labels[subset], metric="precomputed")

    best_labels = max(
        map(cut, range(2, min(_MAX_AUTO_CLUSTERS + 1, len(subset)))), key=compute_silhouette
    )
    log.info(
        f"The highest mean silhouette is {compute_silhouette(best_labels):.2f}, "
        f"with {len(set(best_labels))} clusters."
    )
    return best_labels


def _compute_linkage(features: FeatureMatrix, linkage: str, engine: Engine) -> np.ndarray:
    max_samples = int(np.sqrt(engine.memory_budget / 12))
    if len(features.samples) > max_samples:
        raise GpumethError(
            f"--memory holds the distance matrix of {max_samples:,} samples, "
            f"not {len(features.samples):,}. Give more memory, or use another --method."
        )
    condensed = scipy.spatial.distance.squareform(
        to_host(compute_euclidean_distances(features.centred_betas, features.centred_betas)),
        checks=False,
    )
    return scipy.cluster.hierarchy.linkage(condensed, linkage)


def _name_clusters(codes: np.ndarray) -> np.ndarray:
    """Name the clusters c1, c2, ... by decreasing size. Negative `codes` are noise."""
    sizes = pd.Series(codes[codes >= 0]).value_counts(sort=False)
    sizes = sizes.sort_values(ascending=False, kind="stable")
    names = {code: f"c{rank}" for rank, code in enumerate(sizes.index, 1)}
    return np.array([names.get(code, NOISE_LABEL) for code in codes])


def _build_result(features: FeatureMatrix, codes: np.ndarray) -> ClusteringResult:
    return ClusteringResult(pd.DataFrame({"cluster": _name_clusters(codes)}, features.samples))


def _cut_clusters(
    features: FeatureMatrix, cut: Callable[[int], np.ndarray], options: ClusteringOptions
) -> ClusteringResult:
    codes = cut(k) if (k := options["k"]) else _select_by_silhouette(features, cut, options["seed"])
    return _build_result(features, codes)


def cluster_hierarchically(
    features: FeatureMatrix, options: ClusteringOptions, engine: Engine
) -> ClusteringResult:
    tree = _compute_linkage(features, options["linkage"], engine)
    cut = partial(scipy.cluster.hierarchy.fcluster, tree, criterion="maxclust")
    return _cut_clusters(features, cut, options)


def cluster_by_kmeans(
    features: FeatureMatrix, options: ClusteringOptions, engine: Engine
) -> ClusteringResult:
    factory = EstimatorFactory(engine, options["seed"])
    cut = partial(factory.fit_kmeans, features.compute_components(COMPONENT_COUNT)[0])
    return _cut_clusters(features, cut, options)


def cluster_by_hdbscan(
    features: FeatureMatrix, options: ClusteringOptions, engine: Engine
) -> ClusteringResult:
    sample_count = len(features.samples)
    size_limit = min(sample_count, _MIN_CLUSTER_SIZE_LIMIT)
    min_cluster_size = options["smallest"] or min(max(sample_count // 100, 5), size_limit)
    if min_cluster_size > size_limit:
        raise GpumethError(f"--smallest cannot be {min_cluster_size}. Give 2 to {size_limit:,}.")
    points = features.compute_components(COMPONENT_COUNT)[0]
    codes = EstimatorFactory(engine, options["seed"]).fit_hdbscan(points, min_cluster_size)
    return _build_result(features, codes)
