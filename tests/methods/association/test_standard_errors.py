"""The guarded and HC3 standard errors, on reference implementations and on real betas."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpumeth
from bench.null_phenotypes import load_cohorts, measure_false_positives, measure_power
from gpumeth.methods.association.sandwich import InfluenceEstimator
from support import to_betas, to_m_values


def simulate_study(missing_fraction=0.0, sample_count=40, probe_count=300, seed=0):
    """Simulate heavy-tailed probes, of which the first 30 depend on `dose` and `rare`."""
    generator = np.random.default_rng(seed)
    samples = pd.DataFrame(
        {
            "rare": (np.arange(sample_count) % 7 == 0) * 1,
            "half": np.arange(sample_count) % 2,
            "dose": generator.lognormal(size=sample_count),
            "age": generator.normal(size=sample_count),
            "group": generator.permutation(np.arange(sample_count) % 3).astype(str).astype(object)
            + "x",
            "chip": np.arange(sample_count) // 8,
        },
        pd.Index([f"s{index}" for index in range(sample_count)]),
    )
    m = 0.3 * generator.standard_t(4, (probe_count, sample_count))
    m[:30] += samples["rare"].to_numpy() + 0.4 * samples["dose"].to_numpy()
    ids = [f"p{index}" for index in range(probe_count)]
    betas = pd.DataFrame(to_betas(m), ids, samples.index, np.float32)
    return betas.mask(generator.random(m.shape) < missing_fraction), samples


def build_designs(samples, test, batch):
    null = np.c_[np.ones(len(samples)), samples["age"]]
    if batch != "none":
        null = np.c_[null, pd.get_dummies(samples[batch], drop_first=True)]
    tested = pd.get_dummies(samples[[test]], drop_first=True).to_numpy(float)
    return null.astype(float), tested


@pytest.mark.parametrize("test", ["rare", "dose", "group"])
@pytest.mark.parametrize("batch", ["none", "chip"])
def test_hc3_matches_sandwich_estimator(test, batch, device):
    betas, samples = simulate_study(missing_fraction=0.02, probe_count=40)
    options = {"samples": samples, "test": test, "model": "age", "batch": batch, "device": device}
    actual = gpumeth.ewas(betas, standard_error="hc3", **options)
    null, tested = build_designs(samples, test, batch)
    tested_column_count = tested.shape[1]
    for probe, values in to_m_values(betas).iterrows():
        design, y = np.c_[null, tested][values.notna()], values.dropna().to_numpy()
        inverse = np.linalg.pinv(design)
        effects, leverages = inverse @ y, np.diag(design @ inverse)
        scores = inverse[-tested_column_count:] * (y - design @ effects) / (1 - leverages)
        covariance = scores @ scores.T
        tested_effects = effects[-tested_column_count:]
        f = tested_effects @ np.linalg.solve(covariance, tested_effects) / tested_column_count
        expected = stats.f.sf(f, tested_column_count, len(y) - design.shape[1])
        assert actual.loc[probe, "p"] == pytest.approx(expected, rel=1e-4)
        if tested_column_count == 1:
            assert actual.loc[probe, "se"] == pytest.approx(covariance[0, 0] ** 0.5, rel=1e-5)


def compute_guarded_t(y, null, x):
    """Return t by the documented formula for `--method linear`, valid for |t| > 2.5."""
    basis = np.linalg.qr(np.c_[null, x])[0]
    weights, residuals = basis[:, -1], y - basis @ (basis.T @ y)
    variance = residuals @ residuals / (len(y) - basis.shape[1])
    squared_residuals = residuals**2 / (1 - (basis**2).sum(axis=1))
    t_squared = (weights @ y) ** 2 / max(variance, weights**2 @ squared_residuals)
    kurtosis = max((squared_residuals**2).mean() / squared_residuals.mean() ** 2 - 3, 0)
    exposure = max((weights**3).sum() ** 2, (weights**4).sum() - 3 / len(y))
    tail = exposure * (kurtosis + 0.6) / 12 * min(t_squared, 100)
    return np.sqrt(t_squared * np.log1p(tail) / tail)


@pytest.mark.parametrize("test", ["rare", "dose"])
@pytest.mark.parametrize(("batch", "missing_fraction"), [("none", 0), ("chip", 0), ("chip", 0.05)])
def test_guarded_standard_error_matches_formula(test, batch, missing_fraction, device):
    betas, samples = simulate_study(missing_fraction)
    options = {"samples": samples, "test": test, "batch": batch, "method": "linear"}
    options |= {"model": None if missing_fraction else "age", "device": device}
    actual = gpumeth.ewas(betas, **options)
    model_based = gpumeth.ewas(betas, standard_error="model", **options)
    null, tested = build_designs(samples, test, batch)
    null = np.delete(null, 1, axis=1) if missing_fraction else null
    significant_probes = betas.index[model_based["statistic"].abs() > 2.51]
    assert len(significant_probes) > 20
    for probe, values in to_m_values(betas).loc[significant_probes].iterrows():
        is_present = values.notna()
        expected = compute_guarded_t(
            values[is_present].to_numpy(), null[is_present], tested[is_present]
        )
        assert abs(actual.loc[probe, "statistic"]) == pytest.approx(expected, rel=1e-4)
    is_weak = model_based["statistic"].abs() < 1.99
    np.testing.assert_allclose(actual["p"][is_weak], model_based["p"][is_weak], rtol=1e-12)
    np.testing.assert_allclose(actual["effect"] / actual["se"], actual["statistic"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("test", ["rare", "dose", "group", "half"])
def test_guarded_p_is_conservative_and_exact_if_balanced(test, seed):
    betas, samples = simulate_study(missing_fraction=0.03, seed=seed)
    options = {"samples": samples, "test": test, "model": "age"}
    actual = gpumeth.ewas(betas, **options)
    model_based = gpumeth.ewas(betas, standard_error="model", **options)
    assert (actual["p"] >= model_based["p"] * (1 - 1e-12)).all()
    assert actual["p"].equals(model_based["p"]) == (test == "half")
    assert actual["effect"].equals(model_based["effect"])


@pytest.mark.parametrize("design", ["two groups", "three groups", "repeats"])
def test_guarded_standard_error_suppresses_outlier_hit(design, device):
    generator = np.random.default_rng(1)
    subjects = np.arange(120) // (2 if design == "repeats" else 1)
    common_groups = np.where(subjects % 2, "a", "b") if design == "three groups" else "a"
    samples = pd.DataFrame(
        {"group": np.where(subjects < 3, "rare", common_groups), "person": subjects}
    )
    m = 0.2 * generator.normal(size=(200, 120))
    m[0, subjects == 0] += 6
    m[1, subjects < 3] += 2
    options = {"samples": samples, "test": "group", "subject": "person", "device": device}
    model_based = gpumeth.ewas(to_betas(m), standard_error="model", **options)
    actual = gpumeth.ewas(to_betas(m), **options)
    assert model_based["p"].iloc[0] < 1e-5
    assert actual["p"].iloc[0] > 0.05
    assert actual["p"].iloc[1] < 5e-8


def test_ewas_skips_probes_with_too_few_values(device):
    betas, samples = simulate_study(probe_count=40)
    cases, controls = (np.flatnonzero(samples["half"] == level) for level in (1, 0))
    betas.iloc[0, cases[1:]] = np.nan
    betas.iloc[1, cases[2:]] = np.nan
    betas.iloc[2, np.r_[cases[3:], controls[3:]]] = np.nan
    betas.iloc[3, cases[3:]] = np.nan
    options = {"samples": samples, "test": "half", "device": device}
    for standard_error in ("auto", "hc3"):
        actual = gpumeth.ewas(betas, standard_error=standard_error, **options)
        assert actual["p"].isna().tolist() == [True] * 3 + [False] * 37
        assert (actual["note"][:3] == "constant, or too few values").all()
    assert gpumeth.ewas(betas, standard_error="model", **options)["p"].notna().all()


def test_standard_error_option_rejects_invalid_use():
    betas, samples = simulate_study(probe_count=40)
    for method, name, expected_message in [
        ("ks", "hc3", "does not apply"),
        ("linear", "hc9", "Choose"),
    ]:
        with pytest.raises(gpumeth.GpumethError, match=expected_message):
            gpumeth.ewas(betas, samples=samples, test="half", method=method, standard_error=name)


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, "age + smoker"])
@pytest.mark.parametrize("phenotype_type", ["3 cases", "log-normal"])
def test_guarded_standard_error_controls_false_positives(phenotype_type, model, data_directory):
    betas = load_cohorts()["blood, 100"]
    arguments = (betas, phenotype_type, 60, 0)
    assert measure_false_positives(*arguments, model=model, standard_error="model")[0] > 0.25
    assert measure_false_positives(*arguments, model=model)[0] <= 0.05
    model_power, guarded_power = measure_power(
        betas, phenotype_type, 3, 0, ("model", "auto"), model
    )
    assert guarded_power >= 0.8 * model_power > 0.75


@pytest.mark.parametrize("batch", ["none", "chip"])
@pytest.mark.parametrize("missing_fraction", [0.01, 0.1, 0.4])
def test_exempting_probes_from_guard_changes_no_result(batch, missing_fraction, monkeypatch):
    betas, samples = simulate_study(missing_fraction, sample_count=96, probe_count=600)
    samples["case"] = np.random.default_rng(1).permutation(samples["half"])
    betas = betas * (1 - 0.1 * samples["case"])
    options = {"samples": samples, "test": "case", "model": "age", "batch": batch}
    masks, find_exempt_probes = [], InfluenceEstimator.find_exempt_probes

    def record_and_exempt_none(estimator, fitted):
        masks.append(find_exempt_probes(estimator, fitted) & (fitted["n"] < len(samples)))
        return np.zeros_like(masks[-1])

    actual = gpumeth.ewas(betas, **options)
    monkeypatch.setattr(InfluenceEstimator, "find_exempt_probes", record_and_exempt_none)
    np.testing.assert_array_equal(actual["p"], gpumeth.ewas(betas, **options)["p"])
    assert masks[0].any() or missing_fraction > 0.01
