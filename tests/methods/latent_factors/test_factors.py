"""PCA, SVA, ISVA and RUV, compared with R and with NumPy reference implementations."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpumeth
from gpumeth.methods.latent_factors import dispatch, sva
from gpumeth.stats import decomposition, multiple_testing
from gpumeth.stats.ica import fit_unmixing_matrix
from gpumeth_kernels.shuffle import shuffle_columns
from support import compute_canonical_correlations, read_table, to_betas, to_m_values

# Each method's reference output, and the minimum canonical correlation with it.
REFERENCE_OUTPUTS = {
    "sva": ("sva_irw_k3", 0.9999),
    "sva-two-step": ("sva_twostep_k3", 0.999),
    "smartsva": ("smartsva_k3", 0.9999),
    "isva": ("isva_k3", 0.999),
    "ruv2": ("ruv2_k3_W", 0.99999),
    "ruv4": ("ruv4_k3_W", 0.99999),
}


def estimate_factors(cohort, method, betas=None, **options):
    defaults = {"samples": cohort.samples, "model": "case" if method == "isva" else "case + age"}
    if method.startswith("ruv"):
        defaults["controls"] = cohort.truth.index[cohort.truth["is_control"] == 1]
    betas = cohort.betas if betas is None else betas
    return gpumeth.factors(betas, method=method, **defaults | {"test": "case", "k": 3} | options)


@pytest.mark.parametrize("method", REFERENCE_OUTPUTS)
def test_factors_subspace_matches_r(method, cohort, device):
    name, min_correlation = REFERENCE_OUTPUTS[method]
    actual = estimate_factors(cohort, method, device=device)
    expected = cohort.read_reference_output(name)
    assert compute_canonical_correlations(actual, expected).min() > min_correlation


@pytest.fixture(scope="module")
def simulated_dataset():
    """300 samples with four latent factors, of which the first is correlated with `case`."""
    rng = np.random.default_rng(1)
    samples = pd.DataFrame({"case": np.arange(300) % 2, "age": rng.normal(50, 9, 300)})
    samples.index = [f"s{index}" for index in range(300)]
    true_factors = rng.normal(size=(300, 4)) + np.outer(samples["case"], [0.7, 0, 0, 0])
    loadings = rng.normal(0, 1, (3000, 4)) * (rng.random((3000, 4)) < 0.3) * [0.5, 0.4, 0.3, 0.2]
    m = rng.normal(0, 2, (3000, 1)) + loadings @ true_factors.T + rng.normal(0, 0.3, (3000, 300))
    m[:150] += 0.5 * samples["case"].to_numpy()
    betas = pd.DataFrame(to_betas(m), [f"cg{index}" for index in range(3000)], samples.index)
    return betas, {"samples": samples, "model": "case + age", "test": "case"}, true_factors


@pytest.mark.slow
@pytest.mark.parametrize("method", [*REFERENCE_OUTPUTS, "pca"])
def test_randomized_path_matches_gram_path(method, simulated_dataset, monkeypatch):
    betas, options, _ = simulated_dataset
    monkeypatch.setattr(decomposition, "_ALWAYS_GRAM_SAMPLES", 1000)
    exact = gpumeth.factors(betas, method=method, k=4, **options)
    monkeypatch.setattr(decomposition, "_ALWAYS_GRAM_SAMPLES", 0)
    for module in (decomposition, sva):
        monkeypatch.setattr(module, "MAX_GRAM_SAMPLES", 0)
    shuffled = betas.sample(frac=1, random_state=1).sample(frac=1, axis=1, random_state=2)
    streamed = gpumeth.factors(shuffled, method=method, k=4, memory="2MB", **options)
    assert compute_canonical_correlations(streamed.loc[exact.index], exact).min() > 0.9999
    assert exact.attrs["passes"] == 1 < streamed.attrs["passes"]


def test_pca_with_mean_imputation_matches_numpy_svd(cohort):
    actual = gpumeth.factors(cohort.betas_nan, method="pca", k=5)
    m = to_m_values(cohort.betas_nan).T
    left_vectors, singular_values, _ = np.linalg.svd((m - m.mean()).fillna(0), full_matrices=False)
    np.testing.assert_allclose(
        actual.abs(), np.abs(left_vectors[:, :5] * singular_values[:5]), atol=2e-3
    )
    variance_fractions = singular_values[:5] ** 2 / (singular_values**2).sum()
    np.testing.assert_allclose(actual.attrs["variance_explained"], variance_fractions, rtol=1e-5)


@pytest.mark.parametrize("method", ["ruv2", "ruv4"])
def test_ruv_effects_match_r(method, cohort):
    factors = estimate_factors(cohort, method)
    design = np.column_stack([cohort.samples[["case", "age"]], np.ones(60), factors])
    effects = np.linalg.lstsq(design, to_m_values(cohort.betas).T)[0][0]
    np.testing.assert_allclose(
        effects, cohort.read_reference_output(f"{method}_k3")["effect"], rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("method", ["ruv2", "ruv4"])
def test_empirical_controls_recover_true_factors(method, simulated_dataset):
    betas, options, true_factors = simulated_dataset
    actual = gpumeth.factors(betas, method=method, k=4, **options)
    age = options["samples"][["age"]]
    actual, expected = np.hstack([actual, age]), np.hstack([true_factors, age])
    assert compute_canonical_correlations(actual, expected).min() > 0.99


def test_low_variance_controls_are_lowest_decile(cohort):
    low_variance_probes = to_m_values(cohort.betas).var(axis=1).nsmallest(150).index
    actual, expected = (
        estimate_factors(cohort, "ruv4", controls=controls)
        for controls in ("low-variance", low_variance_probes)
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("controls", ["control-probes", "out-of-band"])
def test_idat_controls_recover_simulated_background(controls, study, cohort_store, cli, tmp_path):
    command = ("--method", "ruv2", "--test", "case", "-k", 2, "--controls", controls)
    command += ("--out", tmp_path / "f.csv")
    assert cli("factors", study.normalized_store, *command).code == 0
    samples = gpumeth.samples(study.normalized_store)
    level = np.log(samples["true_gain"] * samples["true_background"])
    actual = read_table(tmp_path / "f.csv").join(samples[["case"]])
    assert compute_canonical_correlations(actual, level.to_frame())[0] > 0.99
    assert "needs IDAT files" in cli("factors", cohort_store, *command).err


def test_factor_count_matches_r(cohort, device):
    scalars = json.loads((cohort.directory / "scalars.json").read_text())
    permutation_estimate = estimate_factors(cohort, "sva", k=None, device=device).shape[1]
    assert permutation_estimate == scalars["num_sv"]["be_seeds_1_to_5"][0]
    rmt_estimate = estimate_factors(cohort, "sva", k="rmt", device=device).shape[1]
    assert rmt_estimate == scalars["EstDimRMT"]["dim"]


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["permutation", "rmt"])
def test_factor_count_matches_simulation_and_noise(
    estimator, simulated_dataset, monkeypatch, caplog
):
    betas, options, _ = simulated_dataset
    monkeypatch.setattr(dispatch, "MAX_GRAM_SAMPLES", 100)
    assert gpumeth.factors(betas, k=estimator, **options).shape == (300, 4)
    noise = pd.DataFrame(np.random.default_rng(2).beta(5, 5, betas.shape), *betas.axes)
    assert gpumeth.factors(noise, k=estimator, **options).shape[1] <= (estimator == "rmt")


def test_shuffle_columns_is_uniform_per_probe():
    values = np.repeat(np.arange(4, dtype=np.float32)[:, None], 24_000, axis=1)
    shuffle_columns(values, np.arange(4), np.random.default_rng(0).integers(1, 2**31 - 1, 24_000))
    orders, counts = np.unique(values, axis=1, return_counts=True)
    assert orders.shape[1] == 24 and stats.chisquare(counts).pvalue > 0.001


def test_fastica_separates_mixed_sources():
    sources = np.random.default_rng(0).laplace(size=(3, 20_000)) / np.sqrt(2)
    mixed = (stats.ortho_group.rvs(3, random_state=1) @ sources).astype(np.float32)
    correlations = np.corrcoef(fit_unmixing_matrix(mixed, 1) @ mixed, sources)[:3, 3:]
    assert np.abs(correlations).max(axis=0).min() > 0.999


def test_false_discovery_rates_match_r(cohort):
    expected = cohort.read_reference_output("qvalue")
    p = cohort.read_reference_output("limma_case")["p"].to_numpy()
    np.testing.assert_allclose(multiple_testing.compute_q_values(p), expected["q"], atol=1e-3)
    np.testing.assert_allclose(
        multiple_testing.compute_local_fdr(p), expected["lfdr_sva"], atol=0.005
    )
    np.testing.assert_allclose(
        multiple_testing.adjust_benjamini_hochberg(p), stats.false_discovery_control(p)
    )


@pytest.mark.slow
def test_factors_command_writes_factors_and_associations(cohort, cohort_store, cli, tmp_path):
    factors_path = tmp_path / "f.csv"
    options = ("--model", "case + age", "--test", "case", "-k", 3)
    options += ("--associations", tmp_path / "a.csv", "--out", factors_path)
    assert "Passes over the store: 1." in cli("factors", cohort_store, *options).out
    factors = read_table(factors_path)
    assert factors.index.name == "sample_id"
    expected = cohort.read_reference_output("sva_irw_k3")
    assert compute_canonical_correlations(factors, expected).min() > 0.9999
    table = read_table(tmp_path / "a.csv").set_index("column", append=True).loc["sv2"]
    regression = stats.linregress(cohort.samples["age"], factors["sv2"])
    assert table.loc["age", ["r_squared", "p"]].tolist() == pytest.approx(
        [regression.rvalue**2, regression.pvalue]
    )
    slides = (values for _, values in factors["sv2"].groupby(cohort.samples["slide"]))
    assert table.loc["slide", "p"] == pytest.approx(stats.f_oneway(*slides).pvalue)

    correct_command = ("correct", cohort_store, "--factors", factors_path, "--keep", "case")
    assert cli(*correct_command).code == 0
    gpumeth.samples(cohort_store, update=pd.DataFrame({"age": [99]}, ["S01"]))
    error_output = cli(*correct_command).err
    assert "f.csv is stale" in error_output
    assert cli(*shlex.split(error_output.split("`")[-2])[1:]).code == 0
    assert (cli(*correct_command).code, cli(*correct_command, "--overwrite").code) == (2, 0)
    factors[:50].to_csv(tmp_path / "few.csv")
    result = cli(*correct_command[:3], tmp_path / "few.csv", *correct_command[4:], "--overwrite")
    assert "for other samples" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("method", [*REFERENCE_OUTPUTS, "pca"])
def test_factors_ignores_constant_and_empty_probes(method, cohort):
    degenerate_probes = pd.DataFrame(
        [[value] * 60 for value in (0, 0.5, 1, np.nan)], list("abcd"), cohort.betas.columns
    )
    actual = estimate_factors(cohort, method, pd.concat([degenerate_probes, cohort.betas]))
    assert compute_canonical_correlations(actual, estimate_factors(cohort, method)).min() > 0.999999


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--model case", "--test case"),
        ("--test case -k 58", "allow 1 to 57"),
        ("--test case -k 0", "allow 1 to 57"),
        ("--test case -k many", "permutation, rmt"),
        ("--test cases", "Did you mean case?"),
        ("--test case --method ica", "--method cannot be"),
        ("--test case --controls empirical", "does not apply to sva, only to ruv2, ruv4"),
        ("--test case --method ruv4 --controls quiet", "low-variance"),
        ("--test case --where 'case == 1'", "the same for all samples"),
    ],
)
def test_factors_command_rejects_invalid_input(
    arguments, expected_message, cohort_store, cli, tmp_path
):
    result = cli("factors", cohort_store, *shlex.split(arguments), "--out", tmp_path / "f.csv")
    assert result.code == 2 and expected_message in result.err and not (tmp_path / "f.csv").exists()


def test_factors_adds_tested_term_to_model(cohort):
    options = {"samples": cohort.samples, "test": "case", "k": 2}
    actual = gpumeth.factors(cohort.betas, model="age", **options)
    pd.testing.assert_frame_equal(
        actual, gpumeth.factors(cohort.betas, model="age + case", **options)
    )
