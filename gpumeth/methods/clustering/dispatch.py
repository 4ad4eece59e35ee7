"""Dispatch of `cluster` to a method, and the agreement of clusters with known labels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError
from gpumeth.methods.clustering import CLUSTERING_METHODS, ClusteringOptions
from gpumeth.methods.clustering.features import FeatureMatrix


@dataclass(frozen=True)
class ClusteringResult:
    table: pd.DataFrame
    memberships: pd.DataFrame | None = None
    tree: pd.DataFrame | None = None


def find_clusters(
    features: FeatureMatrix, method: str, options: ClusteringOptions, engine: Engine
) -> ClusteringResult:
    if (k := options.get("k")) and k >= len(features.samples):
        raise GpumethError(f"-k cannot be {k} with {len(features.samples)} samples.")
    return CLUSTERING_METHODS[method].load()(features, options, engine)


def _compute_misclassification(contingency: np.ndarray) -> float:
    matching = scipy.optimize.linear_sum_assignment(contingency, maximize=True)
    return float(1 - contingency[matching].sum() / contingency.sum())


def compute_agreement(clusters: pd.Series, labels: pd.Series, *, is_tree: bool) -> dict[str, float]:
    """Return the adjusted Rand index, and misclassification under the best one-to-one matching."""
    from sklearn.metrics import adjusted_rand_score

    pairs = pd.concat([clusters, labels], axis=1, ignore_index=True).dropna()
    scores = {
        "ari": float(adjusted_rand_score(*(pd.factorize(pairs[column])[0] for column in pairs))),
        "misclassification": _compute_misclassification(pd.crosstab(clusters, labels).to_numpy()),
    }
    if is_tree:
        first_split = pd.crosstab(clusters.str[:2], labels).to_numpy()
        scores["misclassification_of_first_split"] = _compute_misclassification(first_split)
    return scores
