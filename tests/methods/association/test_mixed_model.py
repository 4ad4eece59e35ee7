"""`--method lmm` and `--method ewasher`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpumeth
from gpumeth.methods.association import kinship
from gpumeth.reporting.plots import association as association_plots
from support import read_table

ARTHRITIS_OPTIONS = {"model": "disease + age + gender", "test": "disease"}


@pytest.fixture(scope="module")
def arthritis_dataset(data_directory):
    directory = data_directory / "matrices/GSE42861_RA_HM450"
    return read_table(directory / "betas.csv.gz"), read_table(directory / "samples.csv.gz")


def simulate_cell_mixtures(sample_count=200, probe_count=3000, seed=0):
    """Simulate five cell types whose fractions differ in cases, and ten true associations."""
    rng, case = np.random.default_rng(seed), np.arange(sample_count) % 2
    fractions = np.array([rng.dirichlet([12 + 8 * is_case, 8, 5, 5, 4]) for is_case in case])
    cell_profiles = rng.uniform(0.3, 0.7, (probe_count, 1)) + rng.normal(0, 0.15, (probe_count, 5))
    betas = cell_profiles @ fractions.T + rng.normal(0, 0.03, (probe_count, sample_count))
    betas[:10] += 0.03 * case
    samples = pd.DataFrame({"case": case}, map("s{}".format, range(sample_count)))
    return pd.DataFrame(betas.clip(0, 1), columns=samples.index).rename("p{}".format), samples


def fit_reference_gls(y, x, covariates, covariance):
    is_present = ~np.isnan(x)
    cholesky_factor = np.linalg.cholesky(covariance[np.ix_(is_present, is_present)])
    design, y = (np.linalg.solve(cholesky_factor, v[is_present]) for v in (np.c_[covariates, x], y))
    coefficients, sum_of_squares = np.linalg.lstsq(design, y)[:2]
    variance = (
        sum_of_squares[0] / (len(y) - design.shape[1]) * np.linalg.inv(design.T @ design)[-1, -1]
    )
    return coefficients[-1], np.sqrt(variance)


@pytest.mark.parametrize(("name", "probe_count"), [("lmm", None), ("lmm_kernel200", 200)])
def test_lmm_matches_fast_lmm(name, probe_count, arthritis_dataset, expected_directory, device):
    betas, samples = arthritis_dataset
    similarity_probes = probe_count and betas.index[:probe_count]
    actual = gpumeth.ewas(
        betas,
        samples=samples,
        method="lmm",
        similarity_probes=similarity_probes,
        device=device,
        **ARTHRITIS_OPTIONS,
    )
    fast_lmm_result = read_table(expected_directory / f"real/GSE42861_{name}.csv.gz")
    assert actual.attrs["h2"] == pytest.approx(fast_lmm_result["h2"].iloc[0], abs=1e-4)
    np.testing.assert_allclose(
        actual[["effect", "se"]], fast_lmm_result[["effect", "se"]], atol=1e-5
    )
    np.testing.assert_allclose(actual["log10_p"], np.log10(fast_lmm_result["p"]), atol=1e-3)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_lmm_with_missing_values_matches_reference_gls(is_sampled, device, monkeypatch):
    betas, samples = simulate_cell_mixtures(60, 40)
    rng, samples["slide"] = np.random.default_rng(1), np.arange(60) // 6
    samples["age"] = rng.normal(size=60)
    betas = betas.astype(np.float32).astype(float).mask(rng.random(betas.shape) < 0.1)
    betas.iloc[0, :6] = np.nan
    if is_sampled:  # as with thousands of samples, when a probe is excluded for its own test
        monkeypatch.setattr(kinship, "MAX_GRAM_SAMPLES", 10)
        monkeypatch.setattr(kinship, "SAMPLED_PROBE_COUNT", 25)
    options = {"model": "age + slide", "test": "case", "method": "lmm", "device": device}
    actual = gpumeth.ewas(betas, samples=samples, **options)
    centred = betas.T - betas.T.groupby(samples["slide"]).transform("mean")
    z, h2 = centred / centred.std(ddof=0), actual.attrs["h2"]
    kinship_probes = (
        z.columns[np.argsort(kinship.hash_ids(z.columns, 1))[:25]] if is_sampled else z.columns
    )
    assert 0.05 < h2 < 0.99
    slides = pd.get_dummies(samples["slide"]).to_numpy(float)
    for index, probe in enumerate(betas.index):
        other_probes = kinship_probes.drop(probe, errors="ignore") if is_sampled else kinship_probes
        values = z[other_probes].fillna(0).to_numpy()
        covariance = h2 * values @ values.T / len(kinship_probes) + (1 - h2) * np.eye(60)
        covariates = np.c_[slides[:, int(index == 0) :], samples["age"]]
        expected = fit_reference_gls(
            samples["case"].to_numpy(), z[probe].to_numpy(), covariates, covariance
        )
        assert tuple(actual.loc[probe, ["effect", "se"]]) == pytest.approx(expected, abs=1e-7)


def test_ewasher_calibrates_arthritis_dataset(arthritis_dataset, device):
    betas, samples = arthritis_dataset
    assert gpumeth.ewas(betas, samples=samples, **ARTHRITIS_OPTIONS).attrs["lambda"] > 1.3
    options = {"method": "ewasher", "device": device}
    actual = gpumeth.ewas(betas, samples=samples, **ARTHRITIS_OPTIONS, **options)
    assert 0.9 < actual.attrs["lambda"] <= 1.1
    is_constitutive = ~betas.mean(axis=1).between(0.2, 0.8)
    assert (actual["p"].isna() == is_constitutive).all()
    assert (actual["note"][is_constitutive] == "constitutive").all()


def test_similarity_plot_shows_selected_probes_and_phenotype(monkeypatch, tmp_path):
    plot_heatmap, calls = association_plots.plot_similarity_heatmap, []

    def record_heatmap(design, similarity):
        calls.append((similarity.leave_out_probes, figure := plot_heatmap(design, similarity)))
        return figure

    monkeypatch.setattr(association_plots, "plot_similarity_heatmap", record_heatmap)
    betas, samples = simulate_cell_mixtures()
    gpumeth.ewas(betas, samples=samples, test="case", method="ewasher", plots=tmp_path)
    [(probes, figure)] = calls
    strip, actual = (np.asarray(axes.images[0].get_array()) for axes in figure.axes[:2])
    z = stats.zscore(betas.to_numpy()[probes], axis=1)
    expected = z.T @ z / len(probes)
    # The plot orders samples by cluster, so identify each one by its diagonal element.
    order = np.argsort(expected.diagonal())[np.argsort(np.argsort(actual.diagonal()))]
    np.testing.assert_allclose(actual, expected[np.ix_(order, order)], atol=1e-4)
    case = samples["case"].to_numpy()[order]
    np.testing.assert_array_equal((strip[0] == strip[0, 0]).all(axis=1), case == case[0])
    assert (tmp_path / "similarity.png").read_bytes().startswith(b"\x89PNG")


def test_ewasher_corrects_cell_mixture_confounding(caplog):
    betas, samples = simulate_cell_mixtures()
    options = {"samples": samples, "test": "case"}
    assert gpumeth.ewas(betas, **options).attrs["lambda"] > 3
    actual = gpumeth.ewas(betas, method="ewasher", **options)
    assert 0.85 < actual.attrs["lambda"] <= 1.05
    assert set(actual.nsmallest(5, "p").index) <= set(betas.index[:10])
    gpumeth.ewas(betas, method="ewasher", threshold=0.1, most_components=1, **options)
    assert "never fell to 0.1 with up to 1 component" in caplog.text
