"""The kernels of batch correction, against direct computations for one probe at a time."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats.contingency import association

from gpumeth.methods.batch_correction.protection import build_groupings
from gpumeth.stats.least_squares import build_grouped_design, build_groups
from gpumeth_kernels.arrays import to_host
from gpumeth_kernels.cluster_merging import merge_technical_clusters
from gpumeth_kernels.effects import fit_effects
from gpumeth_kernels.residuals import TileModel, compute_residual_moments, compute_residuals

SAMPLE_COUNT, PROBE_COUNT = 90, 270


def create_matrix_stub(xp):
    return SimpleNamespace(to_device=lambda array: xp.asarray(np.ascontiguousarray(array)))


def simulate_tile(column_count):
    """Return groups of 1 to 41 samples, and probes with up to 3 cuts and 0 to 100% NaN."""
    rng = np.random.default_rng(column_count)
    codes = rng.permutation(np.repeat(np.arange(-1, 6), [4, 1, 3, 8, 13, 20, 41]))
    values = rng.normal(2, 1, (SAMPLE_COUNT, PROBE_COUNT)).astype(np.float32)
    values[rng.random(values.shape) < np.resize([0, 0.02, 0.3, 0.6, 1], PROBE_COUNT)] = np.nan
    values[codes == 3, ::7] = np.nan
    has_cut = np.arange(3)[:, None] < np.arange(PROBE_COUNT) % 4
    cuts = np.where(has_cut, [[1.3], [2], [2.6]], np.inf).astype(np.float32)
    return codes, values, rng.normal(size=(SAMPLE_COUNT, column_count)), cuts


@pytest.mark.parametrize("column_count", [0, 2, 3, 7])
def test_effects_match_least_squares(column_count, xp):
    codes, values, design, cuts = simulate_tile(column_count)
    common_count, has_all_columns = max(column_count - 1, 0), np.arange(PROBE_COUNT) % 3 == 0
    grouped = build_grouped_design(design, codes, create_matrix_stub(xp), common_count)
    effects = fit_effects(
        xp.asarray(values), grouped, xp.asarray(has_all_columns), xp.asarray(cuts)
    )
    for probe, actual in enumerate(to_host(effects).T):
        y = values[:, probe]
        is_used = has_all_columns[probe] | (np.arange(column_count) < common_count)
        terms = [design * is_used, y[:, None] > cuts[:, probe], codes[:, None] == np.arange(6)]
        rows = (codes >= 0) & ~np.isnan(y)
        expected = np.linalg.lstsq(np.hstack(terms)[rows], y[rows].astype(float))[0]
        np.testing.assert_allclose(actual, expected[: column_count + 3], atol=1e-9)


def test_collinear_term_has_no_effect(xp):
    codes, values, design, cuts = simulate_tile(2)
    redundant = np.column_stack([codes, design[:, 0], 2 * design[:, 0] + codes, design[:, 1]])
    actual, expected = (
        to_host(
            fit_effects(
                xp.asarray(values),
                build_grouped_design(columns, codes, create_matrix_stub(xp), columns.shape[1]),
                xp.ones(PROBE_COUNT, bool),
                xp.asarray(cuts),
            )
        )
        for columns in (redundant, design)
    )
    assert not actual[[0, 2]].any()
    np.testing.assert_allclose(np.delete(actual, [0, 2], axis=0), expected, atol=1e-9)


@pytest.mark.parametrize("column_count", [0, 3])
def test_residuals_and_their_moments_match_pandas(column_count, xp):
    codes, m, design, cuts = simulate_tile(column_count)
    effects = np.random.default_rng(0).normal(size=(column_count + 3, PROBE_COUNT))
    model = TileModel(*(xp.asarray(array, np.float32) for array in (design, effects, cuts)))
    steps = ((m[:, None] > cuts) * effects[column_count:]).sum(axis=1)
    expected = m - design @ effects[:column_count] - steps
    np.testing.assert_allclose(
        to_host(compute_residuals(xp.asarray(m), model)), expected, atol=1e-5
    )
    by_group = pd.DataFrame(expected[codes >= 0]).groupby(codes[codes >= 0])
    moments = [by_group.count(), by_group.mean(), by_group.var(ddof=0) * by_group.count()]
    groups = build_groups(codes, create_matrix_stub(xp))
    for values, is_beta in ((m, False), (1 / (1 + 2**-m), True)):
        actual = compute_residual_moments(xp.asarray(values), model, groups, is_beta=is_beta)
        np.testing.assert_allclose(to_host(actual), np.nan_to_num(moments), 1e-5, 2e-5)


def test_only_technical_clusters_are_merged(xp):
    batch, random_split = np.arange(40) // 10, np.random.default_rng(0).random(40) < 0.5
    sex, slide = batch // 2, np.arange(40) % 5
    columns = {
        "unimodal": (0 * batch, []),
        "biological": (4 * random_split, [2]),
        "follows a batch": (4 * (batch == 1), [2]),
        "follows a slide": (4 * (slide == 1), [2]),
        "nearer to the upper cluster": (np.where(batch == 1, 6, 8 * random_split), [3, 7]),
        "nearer to the lower cluster": (np.where(batch == 1, 2, 8 * random_split), [1, 5]),
        "follows sex": (4 * sex, [2]),
    }
    m = np.column_stack([values for values, _ in columns.values()]).astype(np.float32)
    m[0] = np.nan
    cuts = np.array([[*cuts, *[np.inf] * 3][:3] for _, cuts in columns.values()], np.float32)
    cuts = xp.asarray(cuts.T.copy())
    groupings = build_groupings([sex, batch, slide], create_matrix_stub(xp))
    max_v, is_confounded = map(to_host, merge_technical_clusters(xp.asarray(m), groupings, cuts))
    assert to_host(cuts)[0].tolist() == [np.inf, 2, np.inf, np.inf, 3, 5, 2]
    assert np.isinf(to_host(cuts)[1:]).all()
    assert np.flatnonzero(is_confounded).tolist() == [6]

    def compute_max_v(probe, cluster_values):
        memberships = (m[1:, probe] == value for value in cluster_values)
        return max(
            association(pd.crosstab(is_member, codes[1:]).to_numpy())
            for is_member in memberships
            for codes in (batch, slide)
        )

    outer_v = compute_max_v(4, [0, 8])
    np.testing.assert_allclose(max_v, [np.nan, compute_max_v(1, [4]), 1, 1, outer_v, outer_v, 1])
