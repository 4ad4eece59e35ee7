"""Each kernel against SciPy or a NumPy reference implementation, on every device."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from gpumeth_kernels.arrays import to_host
from gpumeth_kernels.beta_states import bin_betas, find_outer_modes, fit_beta_states
from gpumeth_kernels.gaussian_mixture import fit_gaussians, match_quantiles
from gpumeth_kernels.grids import Grid
from gpumeth_kernels.histogram import compute_histogram
from gpumeth_kernels.incomplete_beta import (
    compute_beta_cdf,
    compute_beta_quantile,
    compute_log_f_tail,
    match_beta_quantiles,
)
from gpumeth_kernels.levels import bin_signals
from gpumeth_kernels.lookup import apply_lookup_table, take_columns
from gpumeth_kernels.m_values import to_m_values, write_betas
from gpumeth_kernels.masking import find_empty_rows
from gpumeth_kernels.moments import compute_beta_moments, compute_moments
from gpumeth_kernels.signals import compute_beta_values


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def call_on_device(xp, function, *arrays):
    return to_host(function(*(xp.asarray(array) for array in arrays)))


def make_grid(xp, row_count, low, high, bin_count, is_sqrt_scale=False):
    bounds = (xp.full(row_count, float(bound)) for bound in (low, high))
    return Grid(*bounds, bin_count, is_sqrt_scale)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("low", "high"), [(0.5, 500), (0.01, 1e6)])
def test_beta_cdf_matches_scipy(xp, rng, dtype, low, high):
    a, b = np.exp(rng.uniform(np.log(low), np.log(high), (2, 300)))
    beta_variates = rng.beta(a[:, None], b[:, None], (300, 200)).clip(1e-300)
    x = np.hstack([beta_variates, rng.random((300, 57))]).astype(dtype)
    expected = special.betainc(a[:, None], b[:, None], x.astype(np.float64))
    actual = call_on_device(xp, compute_beta_cdf, x, a, b)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


def test_beta_cdf_handles_edge_cases(xp):
    x = np.tile([np.nan, -1, 0, 1, 2, 5e-324], (4, 1))
    result = call_on_device(
        xp, compute_beta_cdf, x, [0.01, 0.0, np.nan, 2.0], [1.0, 1.0, 1.0, -1.0]
    )
    np.testing.assert_allclose(result[0], [np.nan, 0, 0, 1, 1, 5e-324**0.01], rtol=1e-12)
    assert np.isnan(result[1:]).all()


@pytest.mark.parametrize(("low", "high"), [(0.5, 500), (0.01, 1e6)])
def test_beta_quantile_matches_scipy(xp, rng, low, high):
    a, b = np.exp(rng.uniform(np.log(low), np.log(high), (2, 300)))
    p = np.hstack(
        [rng.random((300, 30)), rng.random((300, 10)) ** 20, np.tile([0, 1, np.nan], (300, 1))]
    )
    expected = special.betaincinv(a[:, None], b[:, None], p)
    actual = call_on_device(xp, compute_beta_quantile, p, a, b)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


shape_parameters = st.floats(0.2, 1e4)


@given(shape_parameters, shape_parameters, st.floats(1e-6, 0.99))
def test_beta_quantile_inverts_cdf(a, b, p):
    a, b = np.array([a]), np.array([b])
    x = compute_beta_quantile(np.array([[p]]), a, b)
    lower_bound, upper_bound = (
        compute_beta_cdf(np.nextafter(x, direction), a, b)[0, 0] for direction in (0, 1)
    )
    assert lower_bound - 1e-10 <= p <= upper_bound + 1e-10


def test_log_f_tail_with_per_value_df_matches_scipy(xp, rng):
    numerator_df = rng.integers(1, 9, 700).astype(float)
    denominator_df = 10 ** rng.uniform(-1, 4.5, 700)
    f = 10 ** rng.uniform(-6, 1.7, 700)
    f[:3], denominator_df[3], numerator_df[4] = (0, np.nan, -1), 0, 0
    expected = np.where(f < 0, np.nan, stats.f.logsf(f, numerator_df, denominator_df))
    actual = call_on_device(xp, compute_log_f_tail, f, numerator_df, denominator_df)
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_beta_quantile_mapping_matches_scipy(xp):
    x = np.linspace(0, 1, 101)[None]
    source, target = stats.beta(4, 30), stats.beta(1.5, 45)
    expected = np.where(x < 0.1, target.ppf(source.cdf(x)), target.isf(source.sf(x)))
    actual = call_on_device(xp, match_beta_quantiles, x, [[4.0, 30.0]], [[1.5, 45.0]])
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_moments_with_missing_values_match_numpy(xp, rng):
    x = (1e6 + rng.normal(size=(6, 1001))).astype(np.float32)
    x[rng.random(x.shape) < 0.2] = np.nan
    x[0], x[1, 1:], x[1, 0] = np.nan, np.nan, 3
    x_float64 = x.astype(np.float64)
    expected = [np.isfinite(x).sum(1), np.nanmean(x_float64, 1), np.nanvar(x_float64, 1, ddof=1)]
    expected += [np.nanmin(x_float64, 1), np.nanmax(x_float64, 1)]
    np.testing.assert_allclose(
        [to_host(m) for m in compute_moments(xp.asarray(x))], expected, rtol=1e-12
    )


@pytest.mark.parametrize("is_sqrt_scale", [False, True])
def test_histogram_matches_numpy(xp, rng, is_sqrt_scale):
    x = rng.uniform(-5, 105, (3, 5000))
    x[:, ::9] = np.nan
    grid = make_grid(xp, 3, 0, 100, 37, is_sqrt_scale)
    histograms = to_host(compute_histogram(xp.asarray(x), grid, power_count=3))
    for row, edges, actual in zip(x, to_host(grid.get_edges()), histograms, strict=True):
        row = row[~np.isnan(row)]
        expected = [
            np.histogram(row.clip(0, 100), edges, weights=row**power)[0] for power in range(3)
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


def test_signal_histogram_matches_numpy(xp, rng):
    meth, unmeth = rng.gamma(2, 900, (2, 2, 3000)).astype(np.float32)
    meth[0, ::7], unmeth[1, 1], meth[1, 3] = np.nan, 1e5, np.nan
    columns, range_columns = np.arange(0, 3000, 2, dtype=np.int32), np.int32([1, 3])
    histogram = bin_signals(*map(xp.asarray, (meth, unmeth, columns, range_columns)))
    edges = to_host(histogram.grid.get_edges())
    assert edges[1, -1] == 1e5
    for row in range(2):
        x = np.append(meth[row, columns], unmeth[row, columns]).astype(float)
        x = x[~np.isnan(x)]
        expected = [np.histogram(x, edges[row], weights=x**power)[0] for power in range(3)]
        np.testing.assert_allclose(to_host(histogram.binned)[row], expected, rtol=1e-9)
        assert to_host(histogram.signal_count)[row] == len(x)


def bin_single_group(xp, betas):
    arguments = np.float32(betas), np.zeros(betas.shape, bool), np.zeros(betas.shape[1], np.uint8)
    return bin_betas(*map(xp.asarray, arguments))[0]


def test_beta_histograms_match_numpy(xp, rng):
    betas = rng.beta(0.3, 0.3, (2, 5000)).astype(np.float32)
    is_ignored, groups = rng.random(betas.shape) < 0.2, rng.integers(4, size=5000, dtype=np.uint8)
    betas[0, ::9], betas[1] = np.nan, betas[1].round(1)
    histograms = bin_betas(*map(xp.asarray, (betas, is_ignored, groups)))
    for row, group in np.ndindex(2, 2):
        x = betas[row, (groups == group) & ~is_ignored[row] & ~np.isnan(betas[row])].astype(float)
        counts, sums = (np.histogram(x, 4000, (0, 1), weights=w)[0] for w in (None, x))
        np.testing.assert_array_equal(to_host(histograms[group].counts)[row], counts)
        means = to_host(histograms[group].means)[row]
        np.testing.assert_allclose(means, sums / counts.clip(1), rtol=0, atol=1e-9)
    assert means[[0, -1]].tolist() == [0, 1]


def test_outer_modes_match_exact_gaussian_kde(xp, rng):
    # On bin centres, binning loses nothing.
    x = (np.floor(np.append(rng.beta(2, 18, 1001), rng.beta(9, 2, 1001)) * 4000) + 0.5) / 4000
    thresholds = np.array([np.sort(x)[[800, -802]] + [1e-5, -1e-5], [0, 1]])
    modes = find_outer_modes(bin_single_group(xp, np.stack([x, x])), xp.asarray(thresholds))
    expected = []
    for values in (x[x < thresholds[0, 0]], x[x > thresholds[0, 1]]):
        scale = min(values.std(ddof=1), stats.iqr(values, interpolation="nearest") / 1.34)
        bandwidth = 0.9 * scale * len(values) ** -0.2
        points = np.linspace(values.min() - 3 * bandwidth, values.max() + 3 * bandwidth, 512)
        density = stats.norm.pdf(points[:, None], values, bandwidth).sum(axis=1)
        expected.append(points[density.argmax()])
    np.testing.assert_allclose(to_host(modes), [expected, [np.nan, np.nan]], rtol=1e-6)


def test_empty_rows_have_only_masked_or_missing_values(xp):
    values, is_masked = np.full((3, 700), np.nan, np.float32), np.zeros((3, 700), bool)
    values[1:, -1], is_masked[1, -1] = 0.5, True
    assert call_on_device(xp, find_empty_rows, values, is_masked).tolist() == [True, True, False]


def test_lookup_and_take_columns_match_numpy(xp, rng):
    x = rng.uniform(-1, 11, (2, 400)).astype(np.float32)
    x[0, 2] = np.nan
    columns, table = np.arange(0, 400, 2, dtype=np.int32), rng.random((2, 21))
    values = xp.asarray(x.copy())
    apply_lookup_table(values, xp.asarray(columns), make_grid(xp, 2, 0, 10, 20), xp.asarray(table))
    expected = x.copy()
    for row in range(2):
        expected[row, columns] = np.interp(x[row, columns], np.linspace(0, 10, 21), table[row])
    np.testing.assert_allclose(to_host(values), expected, rtol=1e-6)
    selected = call_on_device(xp, take_columns, columns, x, expected)
    np.testing.assert_array_equal(selected, np.hstack([x[:, columns], expected[:, columns]]))


def test_beta_values_handle_invalid_signals(xp):
    meth = np.array([[3, 0, -2, 5, np.nan, 1]], np.float32)
    unmeth = np.array([[1, 0, 4, -1, 1, 1]], np.float32)
    beta = call_on_device(xp, compute_beta_values, meth, unmeth)
    np.testing.assert_array_equal(beta, [[0.75, np.nan, 0, 1, np.nan, 0.5]])


def fit_reference_gaussian_em(x, fixed_parameters=None):
    low_posterior = (x < np.median(x)).astype(float)
    for _ in range(2000):
        posteriors = np.array([low_posterior, 1 - low_posterior])
        means = posteriors @ x / posteriors.sum(1)
        sds = np.sqrt((posteriors * (x - means[:, None]) ** 2).sum(1) / posteriors.sum(1))
        if fixed_parameters:
            means[0], sds[0] = fixed_parameters
        density = posteriors.mean(1)[:, None] * stats.norm.pdf(x, means[:, None], sds[:, None])
        low_posterior = density[0] / density.sum(0)
    return [low_posterior.mean(), means[0], sds[0], means[1], sds[1]]


@pytest.mark.slow
def test_gaussian_mixture_matches_reference_em(xp, rng):
    x = np.concatenate([rng.gamma(4, 120, 1200), rng.gamma(4, 2000, 2000)])
    rows = np.stack([x, x, np.full_like(x, 7), np.full_like(x, np.nan), np.where(x < 2000, 0, x)])
    fixed_parameters = np.full((5, 2), np.nan)
    fixed_parameters[1] = 400, 150
    histograms = compute_histogram(
        xp.asarray(rows), make_grid(xp, 5, 0, x.max(), 2048, True), power_count=3
    )
    fits = to_host(fit_gaussians(histograms, xp.asarray(fixed_parameters)))
    np.testing.assert_allclose(fits[0], fit_reference_gaussian_em(x), rtol=1e-4)
    np.testing.assert_allclose(fits[1], fit_reference_gaussian_em(x, (400, 150)), rtol=1e-4)
    assert np.isnan(fits[2:]).all()


def test_mixture_quantile_mapping_matches_scipy(xp):
    fit, reference = [0.35, 450.0, 290.0, 10_600.0, 5600.0], [269.0, 204.0, 6885.0, 3682.0]

    def compute_upper_tail(x, m1, s1, m2, s2):
        return fit[0] * stats.norm.sf(x, m1, s1) + (1 - fit[0]) * stats.norm.sf(x, m2, s2)

    x = np.geomspace(1, 65_535, 60)
    expected = [
        optimize.brentq(
            lambda y, p: compute_upper_tail(y, *reference) / p - 1,
            -1e4,
            1e5,
            compute_upper_tail(v, *fit[1:]),
        )
        for v in x
    ]
    np.testing.assert_allclose(
        call_on_device(xp, match_quantiles, x[None], [fit], reference)[0], expected, atol=1e-4
    )


def test_beta_states_match_reference_em(xp, rng):
    betas = np.concatenate([rng.beta(1.2, 25, 500), rng.beta(4, 4, 300), rng.beta(20, 0.9, 400)])
    histogram = bin_single_group(xp, np.stack([betas, np.full(len(betas), 0.5)]))
    counts, x = (to_host(values)[0] for values in histogram)
    counts, x = counts[counts > 0], x[counts > 0]
    memberships = np.stack([x < 0.2, (x >= 0.2) & (x <= 0.75), x > 0.75]).astype(float)
    weights, previous_means = counts / (memberships @ counts @ memberships), np.inf
    for _ in range(5):
        expected = []
        for w in memberships * weights:
            mean_logs = np.array([w @ np.log(x), w @ np.log1p(-x)]) / w.sum()

            def compute_score(t, mean_logs=mean_logs):
                return special.digamma(np.exp(t)) - special.digamma(np.exp(t).sum()) - mean_logs

            shapes = np.exp(optimize.fsolve(compute_score, [1, 1], xtol=1e-12))
            expected.append([*shapes, w.sum() / weights.sum()])
        density = np.array([fraction * stats.beta.pdf(x, a, b) for a, b, fraction in expected])
        memberships, means = density / density.sum(0), [a / (a + b) for a, b, _ in expected]
        if np.abs(np.subtract(means, previous_means)).max() < 0.001:
            break
        previous_means = means
    low, middle, high = (x[memberships.argmax(0) == state] for state in range(3))

    fits, thresholds = map(to_host, fit_beta_states(histogram, xp.asarray([[0.2, 0.75]] * 2)))
    np.testing.assert_allclose(fits[0], expected, rtol=1e-8)
    expected_thresholds = (low.max() + middle.min()) / 2, (middle.max() + high.min()) / 2
    np.testing.assert_allclose(thresholds[0], expected_thresholds, rtol=1e-8)
    assert np.isnan(fits[1, :, :2]).all() and np.isnan(thresholds[1]).all()


@pytest.mark.parametrize("sample_count", [5, 6, 7, 8, 301])
def test_beta_moments_are_accurate_for_small_variance(sample_count, xp):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(sample_count, 300)) * np.logspace(-6, 0, 300)
    betas = (0.9 + noise).astype(np.float32)
    betas[:2, ::3] = betas[-1, ::5] = np.nan
    actual_moments = compute_beta_moments(xp.asarray(betas))
    clipped = betas.astype(float).clip(0, 1)
    numpy_moments = [
        f(clipped, 0) for f in (np.nanmean, partial(np.nanvar, ddof=1), np.nanmin, np.nanmax)
    ]
    for actual, expected in zip(
        actual_moments, [np.isfinite(clipped).sum(0), *numpy_moments], strict=True
    ):
        np.testing.assert_allclose(to_host(actual), expected, rtol=1e-12)


def test_m_values_have_float32_accuracy_and_invert(xp):
    exact = np.random.default_rng(0).uniform(-20, 20, (3, 5000))
    betas = (1 / (1 + 2**-exact)).astype(np.float32)
    expected = np.log2(betas.astype(float) / (1 - betas.astype(float)))
    limit = np.log2(1e-4 / (1 - 1e-4))
    betas[0, :3], expected[0, :3] = (0, -0.5, np.nan), (limit, limit, np.nan)
    m_values = to_m_values(xp.asarray(betas))
    np.testing.assert_allclose(to_host(m_values), expected, 3e-7, 2e-7)
    restored = xp.asarray(betas)
    write_betas(m_values, xp.ones(3, bool), xp.ones(5000, bool), restored)
    np.testing.assert_allclose(to_host(restored), 1 / (1 + 2**-expected), 3e-6)
