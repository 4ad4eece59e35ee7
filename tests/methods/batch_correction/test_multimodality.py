"""Screened cluster counts, compared with the rule applied to all ten clusterings of each probe."""

import numpy as np
import pytest

from gpumeth.methods.batch_correction.multimodality import count_clusters
from gpumeth_kernels.kmeans import fit_optimal_kmeans


def count_clusters_directly(sorted_values, bounds, bic):
    if np.isnan(bic).all() or np.nanargmax(bic) == 0:
        return 1
    increases = np.nan_to_num(np.diff(bic, prepend=0), nan=-np.inf)
    valid_counts = [1]
    for index in np.argsort(-increases, kind="stable")[:2]:
        clusters = np.split(sorted_values.astype(float), bounds[index, 1 : index + 2])[:-1]
        if np.isfinite(bic[index]) and min(map(len, clusters)) >= 5:
            separations = np.diff([cluster.mean() for cluster in clusters])
            valid_counts += [index + 1] if (separations >= 0.1).all() else []
    return min(max(valid_counts), 4)


@pytest.mark.parametrize("sample_count", [10, 23, 150])
def test_screening_does_not_change_cluster_counts(sample_count, xp):
    rng, shape = np.random.default_rng(sample_count), (600, sample_count)
    labels = rng.integers(rng.integers(1, 6, (600, 1)), size=shape)
    spacings, sds = rng.uniform(0.08, 0.16, (600, 1)), rng.uniform(0, 0.3, (600, 1)) ** 2
    betas = (0.2 + labels * spacings + rng.normal(0, sds, shape)).astype(np.float32)
    betas[::5] = betas[::5].round(2)
    betas[::3][rng.random(betas[::3].shape) < np.linspace(0, 1, 200)[:, None]] = np.nan
    full = fit_optimal_kmeans(betas, 10)
    expected = list(map(count_clusters_directly, full.sorted_rows, full.bounds, full.bic))
    assert max(expected) > 1
    np.testing.assert_array_equal(count_clusters(xp.asarray(betas)), expected)
