"""The recursively partitioned mixture model (Houseman et al. 2008).

A class has a beta distribution for each probe, and is split in two while that lowers the BIC.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import hash_ids
from gpumeth.engine.executor import Engine
from gpumeth.methods.clustering import ClusteringOptions
from gpumeth.methods.clustering.dispatch import ClusteringResult
from gpumeth.methods.clustering.fanny import compute_fuzzy_split
from gpumeth.methods.clustering.features import FeatureMatrix, compute_euclidean_distances
from gpumeth_kernels.arrays import Array, get_namespace, to_host
from gpumeth_kernels.beta_mixture import estimate_beta_shapes

ROOT_NAME = "r"
_MAX_ITERATIONS, _TOLERANCE = 25, 1e-6
_MIN_WEIGHT, _SPLIT_SIZE_THRESHOLD = 1e-8, 5
_MAX_INITIAL_SAMPLES = 256


@dataclass
class RpmmNode:
    name: str  # `ROOT_NAME`, then L or R for each split
    rows: np.ndarray
    weights: np.ndarray
    bic: tuple[float, float] = (np.nan, np.nan)  # as one class, and as two
    child_weights: np.ndarray | None = None  # set if splitting lowers the BIC

    @property
    def bic_gain(self) -> float:
        return -np.inf if self.child_weights is None else self.bic[0] - self.bic[1]


class RpmmModel:
    """A beta mixture whose E and M steps are matrix products with the log betas."""

    def __init__(self, features: FeatureMatrix, seed: int) -> None:
        xp, betas = get_namespace(features.betas), features.betas.astype(np.float64)
        self._features, self._sample_hashes = features, hash_ids(features.samples, seed)
        is_present = ~xp.isnan(betas)
        # The log density is not finite at 0 or 1, so move those halfway to the nearest other beta.
        low = xp.where(betas > 0, betas, 1).min() / 2
        high = (1 + xp.where(betas < 1, betas, 0).max()) / 2
        clipped = xp.where(
            is_present, xp.clip(betas, xp.minimum(low, 0.01), xp.maximum(high, 0.99)), 0.5
        )
        self._is_complete = bool(is_present.all())
        parts = [xp.log(clipped) * is_present, xp.log1p(-clipped) * is_present]
        self._logs = xp.concatenate(parts if self._is_complete else [*parts, is_present], axis=1)

    def _run_em_step(self, logs: Array, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit a class to each row of `weights`. Return class means and sample log densities."""
        xp, probe_count = get_namespace(logs), len(self._features.probes)
        sums = xp.asarray(weights) @ logs
        sums = sums.reshape(len(weights), -1, probe_count).transpose(1, 0, 2)
        sizes = xp.asarray(weights.sum(axis=1, keepdims=True)) if self._is_complete else sums[2]
        means = xp.ascontiguousarray(sums[:2] / xp.maximum(sizes, 1e-300))
        parameters = estimate_beta_shapes(means.reshape(2, -1))
        a, b, offset = parameters.reshape(3, len(weights), probe_count)
        parts = [a - 1, b - 1]
        terms = xp.concatenate(parts if self._is_complete else [*parts, offset], axis=1)
        log_densities = terms @ logs.T + offset.sum(axis=1, keepdims=True) * self._is_complete
        return to_host(a / (a + b)), to_host(log_densities)

    def _initialize_split(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        subset = np.lexsort((self._sample_hashes[rows], weights < 0.5))[:_MAX_INITIAL_SAMPLES]
        values = self._features.centred_betas[rows]
        return compute_fuzzy_split(
            to_host(compute_euclidean_distances(values, values[subset])), subset
        )

    def fit_node(
        self, name: str, weights: np.ndarray, rows: np.ndarray, *, may_split: bool
    ) -> RpmmNode:
        is_member = weights > _MIN_WEIGHT
        node = RpmmNode(name, rows := rows[is_member], weights := weights[is_member])
        if not may_split or (size := weights.sum()) <= _SPLIT_SIZE_THRESHOLD + 1e-6:
            return node
        logs, memberships = self._logs[rows], self._initialize_split(rows, weights)
        child_weights, previous_means = np.array([memberships, 1 - memberships]) * weights, np.inf
        for _ in range(_MAX_ITERATIONS):
            means, log_densities = self._run_em_step(logs, child_weights)
            log_densities += np.log(
                np.maximum(child_weights.sum(axis=1, keepdims=True) / size, 1e-300)
            )
            mixture_log_density = np.logaddexp(*log_densities)
            child_weights = np.exp(log_densities - mixture_log_density) * weights
            if np.abs(means - previous_means).max() < _TOLERANCE:
                break
            previous_means = means  # type: ignore[assignment]
        single_log_density = self._run_em_step(logs, weights[None])[1][0]
        parameter_count = 2 * means.shape[1]
        node.bic = (
            np.log(size) * parameter_count - 2 * weights @ single_log_density,
            np.log(size) * (2 * parameter_count + 1) - 2 * weights @ mixture_log_density,
        )
        if node.bic[1] < node.bic[0] and child_weights.sum(axis=1).min() >= 0.5:
            # The less methylated child is L.
            node.child_weights = child_weights[np.argsort(means.mean(axis=1))]
        return node


def fit_rpmm(
    features: FeatureMatrix, max_leaves: int | None, max_depth: int | None, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the leaf memberships and the tree. Nodes are split in order of BIC gain."""
    model, sample_count = RpmmModel(features, seed), len(features.samples)
    root = model.fit_node(ROOT_NAME, np.ones(sample_count), np.arange(sample_count), may_split=True)
    leaves, inner_nodes = [root], []
    while max_leaves is None or len(leaves) < max_leaves:
        best = max(leaves, key=lambda leaf: leaf.bic_gain)
        if best.child_weights is None:
            break
        leaves = [leaf for leaf in leaves if leaf is not best]
        inner_nodes.append(best)
        may_split = len(best.name) != max_depth and len(leaves) + 2 != max_leaves
        for side, weights in zip("LR", best.child_weights, strict=True):
            leaves.append(model.fit_node(best.name + side, weights, best.rows, may_split=may_split))
    leaves.sort(key=lambda leaf: leaf.name)
    memberships = np.zeros((sample_count, len(leaves)))
    for column, leaf in zip(memberships.T, leaves, strict=True):
        column[leaf.rows] = leaf.weights
    rows = [
        (node.name, node.name[:-1], node.weights.sum(), *node.bic, is_leaf)
        for nodes, is_leaf in ((inner_nodes, False), (leaves, True))
        for node in nodes
    ]
    tree = pd.DataFrame(rows, columns=["node", "parent", "size", "bic_one", "bic_two", "leaf"])
    names = [leaf.name for leaf in leaves]
    return pd.DataFrame(memberships, features.samples, names), tree.set_index("node").sort_index()


def cluster_by_rpmm(
    features: FeatureMatrix, options: ClusteringOptions, _: Engine
) -> ClusteringResult:
    memberships, tree = fit_rpmm(features, options["k"], options["depth"], options["seed"])
    columns = {"cluster": memberships.idxmax(axis=1), "membership": memberships.max(axis=1)}
    return ClusteringResult(pd.DataFrame(columns), memberships, tree)
