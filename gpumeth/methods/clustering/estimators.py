"""k-means, HDBSCAN, t-SNE and UMAP, from cuML on a GPU or from scikit-learn and umap-learn."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpumeth.engine.executor import Engine
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_ESTIMATOR_MODULES = {
    "KMeans": "sklearn.cluster",
    "TSNE": "sklearn.manifold",
    "UMAP": "umap",
}


class EstimatorFactory:
    def __init__(self, engine: Engine, seed: int) -> None:
        self._seed, self._worker_count = seed % 2**32, engine.worker_count
        on_gpu = engine.device.xp is not np
        self._has_cuml = on_gpu and find_spec("cuml") is not None
        if on_gpu and not self._has_cuml:
            log.info("cuML is not installed, so this method runs on the CPU.")

    def _create_estimator(
        self,
        class_name: str,
        common_options: dict[str, Any],
        cuml_options: dict[str, Any],
        cpu_options: dict[str, Any],
    ) -> Any:
        if self._has_cuml:
            return getattr(import_module("cuml"), class_name)(
                output_type="numpy", **common_options, **cuml_options
            )
        return getattr(import_module(_ESTIMATOR_MODULES[class_name]), class_name)(
            **common_options, **cpu_options
        )

    def fit_kmeans(self, points: np.ndarray, cluster_count: int) -> np.ndarray:
        common_options = {"n_clusters": cluster_count, "n_init": 10, "random_state": self._seed}
        estimator = self._create_estimator("KMeans", common_options, {}, {})
        return estimator.fit_predict(points.astype(np.float32))

    def fit_hdbscan(self, points: np.ndarray, min_cluster_size: int) -> np.ndarray:
        """Return each point's cluster label, or -1 for noise."""
        if not self._has_cuml:
            from gpumeth.methods.clustering.hdbscan import fit_hdbscan_on_cpu

            return fit_hdbscan_on_cpu(points, min_cluster_size)
        # cuML does not count a point among its own neighbours.
        options = {"min_cluster_size": min_cluster_size, "min_samples": min_cluster_size - 1}
        estimator = self._create_estimator("HDBSCAN", options, {}, {})
        return estimator.fit_predict(points.astype(np.float32))

    def fit_tsne(self, points: np.ndarray, perplexity: float) -> np.ndarray:
        common_options = {"perplexity": perplexity, "init": "pca", "random_state": self._seed}
        # cuML's adaptive mode would override `perplexity`. The learning rate is scikit-learn's.
        cuml_options = {
            "learning_rate_method": "none",
            "learning_rate": max(len(points) / 12, 200.0),
            "n_neighbors": min(int(3 * perplexity + 1), len(points) - 1),
        }
        estimator = self._create_estimator(
            "TSNE", common_options, cuml_options, {"n_jobs": self._worker_count}
        )
        return estimator.fit_transform(points.astype(np.float32))

    def fit_umap(self, points: np.ndarray, neighbour_count: int) -> np.ndarray:
        common_options = {"n_neighbors": neighbour_count, "random_state": self._seed}
        cpu_options = {"n_jobs": 1, "compatibility_layout": False}
        estimator = self._create_estimator("UMAP", common_options, {}, cpu_options)
        return estimator.fit_transform(points.astype(np.float32))
