"""The sequential permutation test, compared with a direct test on all 20 permutations."""

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.cohort.matrix import hash_ids
from gpumeth.methods.latent_factors import rank_estimation
from gpumeth_kernels.shuffle import MODULUS, shuffle_columns
from support import to_betas, to_m_values

STRONG, WEAK = (200, 100, 50), (3, 2, 1.5, 1)


def simulate_betas(strengths, probe_count=900, sample_count=60, log_sd_spread=0, noise_df=1000):
    """A factor of strength 1 is at the detection threshold for equal probe variances."""
    rng, shape = np.random.default_rng(3), (probe_count, sample_count)
    scales = np.sqrt(np.array(strengths) / np.sqrt(probe_count * sample_count))
    loadings = rng.normal(size=(probe_count, len(scales))) * scales
    m = loadings @ rng.normal(size=(len(scales), sample_count)) + rng.standard_t(noise_df, shape)
    m *= 0.2 * rng.lognormal(0, log_sd_spread, (probe_count, 1))
    probe_ids = [f"cg{index}" for index in range(probe_count)]
    return pd.DataFrame(to_betas(m), probe_ids, [f"s{index}" for index in range(sample_count)])


def count_factors_directly(betas, seed):
    def compute_fractions(values):
        variances = np.linalg.svd(values - values.mean(axis=0), compute_uv=False) ** 2
        return variances / variances.sum()

    m = np.ascontiguousarray(to_m_values(betas).T, np.float32)
    order = np.argsort(hash_ids(betas.columns, seed))
    states = (hash_ids(betas.index, seed) % np.uint64(MODULUS - 1)).astype(np.int64) + 1
    null_fractions = []
    for _ in range(20):
        shuffle_columns(shuffled := m.copy(), order, states)
        null_fractions.append(compute_fractions(shuffled))
    p = (np.array(null_fractions) >= compute_fractions(m)).mean(axis=0)
    return np.count_nonzero(np.maximum.accumulate(p) <= 0.1)


@pytest.fixture
def consumed_permutations(monkeypatch):
    """The variance fractions of each permutation that the estimator has requested."""
    iter_null_fractions, consumed = rank_estimation._iter_null_fractions, []

    def record_fractions(inputs):
        for fractions in iter_null_fractions(inputs):
            consumed.append(fractions)
            yield fractions

    monkeypatch.setattr(rank_estimation, "_iter_null_fractions", record_fractions)
    return consumed


@pytest.mark.parametrize("min_operations", [0, np.inf])
@pytest.mark.parametrize(
    "options",
    [
        {"strengths": ()},
        {"strengths": WEAK},
        {"strengths": STRONG},
        {"strengths": STRONG + WEAK, "log_sd_spread": 0.6},
        {"strengths": STRONG + WEAK, "noise_df": 3},
        {"strengths": WEAK, "probe_count": 50, "sample_count": 90},
    ],
)
def test_sequential_test_matches_all_permutations(options, min_operations, monkeypatch, device):
    monkeypatch.setattr(rank_estimation, "_MIN_OPERATIONS_FOR_MARGINS", min_operations)
    betas = simulate_betas(**options)
    actual = gpumeth.factors(betas, method="pca", seed=4, device=device)
    assert actual.shape[1] == count_factors_directly(betas, seed=4)


@pytest.mark.parametrize(("min_operations", "expected_count"), [(0, 1), (np.inf, 18)])
def test_only_large_inputs_stop_after_one_permutation(
    min_operations, expected_count, consumed_permutations, monkeypatch
):
    monkeypatch.setattr(rank_estimation, "_MIN_OPERATIONS_FOR_MARGINS", min_operations)
    assert gpumeth.factors(simulate_betas(STRONG), method="pca").shape[1] == len(STRONG)
    assert len(consumed_permutations) == expected_count


def test_permutations_do_not_depend_on_order_or_memory(consumed_permutations):
    betas = simulate_betas(STRONG, probe_count=5000)
    gpumeth.factors(betas, method="pca", workers=1)
    expected = np.array(consumed_permutations)
    consumed_permutations.clear()
    streamed = gpumeth.factors(betas.iloc[::-1, ::-1], method="pca", memory="2MB", workers=1)
    assert streamed.attrs["passes"] > 2
    np.testing.assert_allclose(consumed_permutations, expected, atol=1e-7)
