"""The one-pass normal equations, against centring each probe's non-missing samples."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpumeth.stats.least_squares import demean_by_group
from gpumeth_kernels.grouped import SampleGroups
from gpumeth_kernels.m_values import to_m_values
from gpumeth_kernels.normal_equations import build_systems, sort_design


@given(st.integers(1, 9), st.integers(1, 5), st.floats(0, 0.7), st.booleans(), st.integers(0, 999))
def test_systems_match_direct_centring(group_count, term_count, missing_fraction, is_m, seed):
    rng, sample_count = np.random.default_rng(seed), 53
    codes = np.unique(rng.integers(group_count, size=sample_count), return_inverse=True)[1]
    groups = SampleGroups(np.argsort(codes, kind="stable"), np.r_[0, np.bincount(codes).cumsum()])
    design = np.linalg.qr(demean_by_group(rng.normal(size=(sample_count, term_count)), codes))[0]
    betas = rng.random((sample_count, 6), np.float32)
    betas[:, 0] = (codes + 1) / 11  # constant within groups
    betas[rng.random(betas.shape) < missing_fraction] = np.nan
    systems, totals = build_systems(betas, groups, sort_design(design, codes), on_m_values=is_m)
    responses = to_m_values(betas) if is_m else betas
    for probe, system in enumerate(systems):
        rows = np.flatnonzero(~np.isnan(betas[:, probe]))
        columns = np.column_stack([design, responses[:, probe], betas[:, probe]])[rows]
        present_groups, present_codes = np.unique(codes[rows], return_inverse=True)
        centred = demean_by_group(columns, present_codes)
        expected = np.tril(centred.T @ centred)
        np.testing.assert_allclose(system[:-1], expected[:-1], 1e-9, 1e-11)
        np.testing.assert_allclose(system[-1, :-2], expected[-1, :-2], 0, 1e-6)
        counts, tested_ss = [len(rows), len(present_groups)], (design[rows, -1] ** 2).sum()
        np.testing.assert_allclose(
            totals[:, probe], [*counts, expected[-2, -2], tested_ss], 1e-9, 1e-12
        )
    assert totals[2, 0] == 0
