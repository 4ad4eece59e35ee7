"""One-dimensional k-means, compared with an exhaustive dynamic program and a float64 BIC."""

import numpy as np
import pytest
from scipy import special, stats

from gpumeth_kernels.kmeans import fit_optimal_kmeans

MAX_K = 10


def simulate_rows():
    rng, shape = np.random.default_rng(0), (5, 301)
    with_outlier = rng.normal(0.1, 0.002, shape)
    with_outlier[:, 0] = 0.9
    genotypes = rng.normal(0.1 + 0.4 * rng.binomial(2, 0.3, shape), 0.03)
    parts = [rng.beta(2, 8, shape), rng.random(shape), rng.random(shape).round(2)]
    return np.vstack([*parts, with_outlier, genotypes]).astype(np.float32)


def compute_min_costs(x):
    sums, squares = (np.append(0, np.cumsum(values)) for values in (x, x**2))
    sizes = np.arange(len(sums)) - np.arange(len(sums))[:, None]
    costs = squares - squares[:, None] - (sums - sums[:, None]) ** 2 / sizes.clip(1)
    costs[sizes < 1] = np.inf
    prefix_costs = [costs[0]]
    for _ in range(MAX_K - 1):
        prefix_costs.append((prefix_costs[-1][:, None] + costs).min(axis=0))
    return np.array(prefix_costs)[:, -1]


@pytest.fixture(scope="module")
def clusters_and_bic():
    result = fit_optimal_kmeans(simulate_rows(), MAX_K)
    return [
        ([np.split(x.astype(float), bounds[k, 1 : k + 1]) for k in range(MAX_K)], bic)
        for x, bounds, bic in zip(result.sorted_rows, result.bounds, result.bic, strict=True)
    ]


def test_clusterings_have_minimum_cost(clusters_and_bic):
    for clusterings, _ in clusters_and_bic:
        actual = [sum(part.var() * len(part) for part in parts) for parts in clusterings]
        np.testing.assert_allclose(actual, compute_min_costs(clusterings[0][0]), atol=1e-11)


def test_bic_matches_mixture_likelihood(clusters_and_bic):
    for clusterings, actual in clusters_and_bic:
        x = clusterings[0][0]
        # A constant cluster's variance comes from its neighbours; the test against R covers that.
        for parts in [parts for parts in clusterings if all(map(np.ptp, parts))]:
            terms = [
                stats.norm.logpdf(x, part.mean(), part.std(ddof=1)) + np.log(len(part) / len(x))
                for part in parts
            ]
            penalty = (3 * len(parts) - 1) * np.log(len(x))
            expected = 2 * special.logsumexp(terms, axis=0).sum() - penalty
            assert actual[len(parts) - 1] == pytest.approx(expected, abs=1e-4)
