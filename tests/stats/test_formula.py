"""Formulas, against designs that are built by hand."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.interpolate import BSpline

import gpumeth
from gpumeth.errors import GpumethError
from gpumeth.methods.batch_correction.saved_model import load_saved_model
from gpumeth.stats.formula import FormulaModel, build_full_rank_design, list_variables
from gpumeth.stats.formula_parser import parse_formula

SAMPLE_COUNT = 60


@pytest.fixture
def samples():
    random = np.random.default_rng(0)
    columns = {
        "age": random.integers(20, 80, SAMPLE_COUNT).astype(float),
        "dose": random.uniform(0.5, 3, SAMPLE_COUNT),
        "case": np.tile(["control", "tumour"], SAMPLE_COUNT // 2),
        "lot": np.repeat(["a", "b", "c"], SAMPLE_COUNT // 3),
    }
    return pd.DataFrame(columns, [f"S{index}" for index in range(SAMPLE_COUNT)])


def build_design(formula, samples):
    return build_full_rank_design(FormulaModel.fit(formula, samples, "--model"), samples)[0]


def standardize(columns):
    columns = np.asarray(columns).reshape(len(columns), -1)
    return (columns - columns.mean(axis=0)) / columns.std(axis=0, ddof=1)


def build_natural_spline(values, knots):
    """Return the truncated power basis, which is linear outside the first and last knot."""
    cubes = np.maximum(np.asarray(values)[:, None] - knots, 0) ** 3
    differences = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.column_stack([values, differences[:, :-1] - differences[:, -1:]])


def compute_residuals(columns, values):
    design = np.column_stack([np.ones(len(values)), columns])
    return values - design @ np.linalg.lstsq(design, values)[0]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("~ 1 + a + b:a + a:b + a", "a,b:a"),
        ("none", ""),
        ("smoking status + age-years:1st/2nd", "smoking status,age-years:1st/2nd"),
        ("`weight (kg)` + factor( my site )", "weight (kg),my site"),
        ("z + a*b*c", "z,a,b,c,a:b,a:c,b:c,a:b:c"),
        ("a:b*c", "a:b,c,a:b:c"),
        ("(a + b)*c", "a,b,c,a:c,b:c"),
        ("c:(a + (b))", "c:a,c:b"),
        ("I( age^2 ) + I(age**2)", "I(age**2)"),
        ("log(`age`+1):ns(a.b,df = 3)", "log(age + 1):ns(a.b, df=3)"),
    ],
)
def test_parse_formula_expands_terms_in_order(formula, expected):
    assert ",".join(map(":".join, parse_formula(formula, "--model")[0])) == expected


def test_list_variables_includes_call_arguments():
    formula = "log(`dose (µg)`) + I(lambda / bmi.z) + `log(x)`"
    assert list_variables(formula) == ["dose (µg)", "lambda", "bmi.z", "log(x)"]


@pytest.mark.parametrize(
    ("formula", "compute_expected"),
    [
        ("log(age)", lambda table: np.log(table.age)),
        ("log2(age + 1)", lambda table: np.log2(table.age + 1)),
        ("log10(age)", lambda table: np.log10(table.age)),
        ("sqrt(age)", lambda table: table.age**0.5),
        ("exp(-dose)", lambda table: np.exp(-table.dose)),
        ("I(age / dose^2 - 1)", lambda table: table.age / table.dose**2),
        ("I(scale(age)**2)", lambda table: (table.age - table.age.mean()) ** 2),
        ("poly(age, 2, raw=TRUE)", lambda table: np.c_[table.age, table.age**2]),
    ],
)
def test_elementwise_transform_matches_numpy(formula, compute_expected, samples):
    expected = standardize(compute_expected(samples))
    np.testing.assert_allclose(build_design(formula, samples), expected, atol=1e-12)


def test_poly_matches_tabulated_orthogonal_polynomials():
    design = build_design("poly(x, 3)", pd.DataFrame({"x": [1.0, 2, 3, 4, 5]}))
    expected = np.transpose([[-2, -1, 0, 1, 2], [2, -1, -2, -1, 2], [-1, 2, 0, -2, 1]])
    np.testing.assert_allclose(design, standardize(expected), atol=1e-12)


def test_bs_matches_scipy(samples):
    knots = np.pad(np.quantile(samples.age, [0, 1 / 3, 2 / 3, 1]), 3, "edge")
    expected = BSpline.design_matrix(samples.age, knots, 3).toarray()[:, 1:]
    design = build_design("bs(age, df=5)", samples)
    np.testing.assert_allclose(design, standardize(expected), atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "compute_knots"),
    [
        ("ns(age, df=1)", lambda age: np.quantile(age, [0, 1])),
        ("ns(age, df=2)", lambda age: np.quantile(age, [0, 0.5, 1])),
        ("ns(age, df=3)", lambda age: np.quantile(age, np.linspace(0, 1, 4))),
        ("cr(age, df=4)", lambda age: np.quantile(age.unique(), np.linspace(0, 1, 5))),
        ("ns(age, knots=c(40, 60))", lambda age: np.array([age.min(), 40, 60, age.max()])),
    ],
)
def test_natural_splines_span_the_truncated_power_basis(formula, compute_knots, samples):
    model = FormulaModel.fit(formula, samples, "--model")
    ages = pd.DataFrame({"age": np.linspace(0, 100, 50)})
    design = model.build_design(ages)[0]
    expected = standardize(build_natural_spline(ages.age, compute_knots(samples.age)))
    assert design.shape == expected.shape
    np.testing.assert_allclose(compute_residuals(design, expected), 0, atol=1e-9)


@pytest.mark.parametrize(
    "term", ["poly(log(age), 3)", "bs(age, 4)", "ns(age, 3)", "cr(age, 3)", "exp(scale(age))"]
)
def test_model_json_round_trip_preserves_basis(term, samples):
    model = FormulaModel.fit(f"case * {term}", samples, "--keep")
    loaded = FormulaModel.from_json(json.loads(json.dumps(model.to_json())))
    assert loaded.variables == ["case", "age"]
    for row_count in (1, 7):
        np.testing.assert_allclose(
            loaded.build_design(samples[:row_count])[0],
            model.build_design(samples)[0][:row_count],
            atol=1e-12,
        )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("open('file')", "only columns, numbers"),
        ("I(age.sum())", "only columns, numbers"),
        ("I([x for x in age])", "not a formula"),
        ("I(age[0])", "only columns, numbers"),
        ("log(age, base=2)", "takes one argument"),
        ("log(poly(age, 2))", "inside another function"),
        ("poly(age, 10**9)", "integer from 1 to 20"),
        ("poly(age, 1000000000)", "integer from 1 to 20"),
        ("poly(age, 2, _state=1)", "takes a column, then degree, raw"),
        ("I(age * 9**9**9)", "too large"),
        ("I(3)", "names no column"),
        ("ns(age)", "either df or knots"),
        ("bs(age, df=2)", "at least its degree, 3"),
        ("ns(age, knots=[5])", "must be distinct and between"),
        ("poly(I(0 * age), 2)", "1 distinct value"),
        ("I(0 * age)", "same for all samples"),
        ("log(case)", "case is a category"),
        ("log(Age)", "Did you mean age"),
        ("(age + dose", "unbalanced"),
        ("age) + (dose", "unbalanced"),
        ("log(age", "not closed"),
        (":".join(["(age + dose)"] * 40), "more than 200 terms"),
    ],
    ids=lambda value: value[:25],
)
def test_build_design_rejects_invalid_formula(formula, message, samples):
    with pytest.raises(GpumethError, match=message):
        build_design(formula, samples)


def test_log_of_zero_names_the_column_and_samples(samples):
    samples.loc[["S3", "S8"], "dose"] = [0, -2]
    with pytest.raises(GpumethError, match=r"2 samples, where dose is 0.*-2: S3.*S8"):
        build_design("exp(log(dose))", samples)


@pytest.mark.slow
def test_parse_formula_skips_formulaic_import_for_sums():
    program = (
        "import sys; from gpumeth.stats.formula_parser import parse_formula;"
        "parse_formula('a + C(b):c + log(d)', '--model'); assert 'formulaic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def m_values(samples):
    values = np.random.default_rng(1).normal(size=(40, SAMPLE_COUNT))
    return pd.DataFrame(values, [f"p{index}" for index in range(40)], samples.index)


def run_ewas(m_values, samples, **options):
    betas = 1 / (1 + 2**-m_values)
    return gpumeth.ewas(
        betas, samples=samples, method="linear", standard_error="model", device="cpu", **options
    )


def test_ewas_reports_effect_per_unit_of_transform(m_values, samples):
    result = run_ewas(m_values, samples, test="log(age)", model="case + poly(dose, 2)")
    covariates = [np.ones(SAMPLE_COUNT), samples.case == "tumour", samples.dose, samples.dose**2]
    design = np.column_stack([np.log(samples.age), *covariates])
    np.testing.assert_allclose(
        result["effect"], np.linalg.lstsq(design, m_values.T)[0][0], atol=1e-5
    )
    assert result.attrs["model"] == "case + poly(dose, 2) + log(age)"


def test_ewas_uses_f_test_for_spline(m_values, samples):
    samples.loc["S0", "age"] = np.nan
    result = run_ewas(m_values, samples, test="ns(age,df=3)", model="case + ns(age, df = 3)")
    samples, values = samples[1:], m_values.to_numpy().T[1:]
    spline = build_natural_spline(samples.age, np.quantile(samples.age, np.linspace(0, 1, 4)))
    null, full = (
        (compute_residuals(columns, values) ** 2).sum(axis=0)
        for columns in (samples.case == "tumour", np.c_[samples.case == "tumour", spline])
    )
    residual_df = len(samples) - 5
    expected = stats.f.sf((null - full) / 3 / (full / residual_df), 3, residual_df)
    np.testing.assert_allclose(result["p"], expected, rtol=1e-4)


def test_correct_keeps_a_polynomial_and_saves_its_state(m_values, samples, tmp_path):
    betas, path = 1 / (1 + 2**-m_values), tmp_path / "model.npz"
    samples["squared"] = samples.age**2
    options = {"samples": samples, "batch": "lot", "device": "cpu"}
    corrected = gpumeth.correct(betas, keep="poly(age, 2)", save=path, **options)
    expected = gpumeth.correct(betas, keep="age + squared", **options)
    np.testing.assert_allclose(corrected, expected, atol=1e-5)
    design = FormulaModel.from_json(load_saved_model(path).formula).build_design(samples[:3])[0]
    np.testing.assert_allclose(design, build_design("poly(age, 2)", samples)[:3], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": "log(age)", "keep": "case"}, "batches are columns"),
        ({"batch": "lot", "keep": "log(age)", "method": "harman"}, "only categories, not log"),
        ({"batch": "lot", "keep": "log(volume)"}, r"lot is confounded with log\(volume\)"),
    ],
)
def test_correct_rejects_unusable_transforms(options, message, m_values, samples):
    samples["volume"] = samples.lot.map({"a": 1.5, "b": 2, "c": 4})
    with pytest.raises(GpumethError, match=message):
        gpumeth.correct(1 / (1 + 2**-m_values), samples=samples, device="cpu", **options)
