"""`ewas`, compared with limma, SciPy and reference implementations."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import gpumeth
from gpumeth.methods.association.terms import parse_contrast_weights
from gpumeth.stats.multiple_testing import compute_f_log_p
from support import read_table, to_betas, to_m_values

MODEL = "case + age + sex"


def simulate_betas(samples, probe_count=60, missing_fraction=0.0, seed=0, digits=None):
    """Return float32 betas, so that a reference implementation gets exactly the same values."""
    rng = np.random.default_rng(seed)
    m = rng.normal(size=(probe_count, len(samples))) * rng.uniform(0.2, 1, (probe_count, 1))
    m += rng.normal(size=(probe_count, 1))
    betas = to_betas(m) if digits is None else to_betas(m).round(digits)
    betas = pd.DataFrame(betas, map("p{}".format, range(probe_count)), samples.index, np.float32)
    return betas.mask(rng.random(m.shape) < missing_fraction)


def make_sample_sheet(**columns):
    table = pd.DataFrame(columns)
    return table.set_axis(table.index.map("s{}".format))


def make_two_group_sheet(control_count, case_count):
    return make_sample_sheet(case=[0] * control_count + [1] * case_count)


def split_by_group(betas, labels):
    return [[row[labels == g].dropna() for g in np.unique(labels)] for _, row in betas.iterrows()]


def fit_least_squares(y, design):
    """Return the coefficients, residual sum of squares and df, omitting NaN values of `y`."""
    is_present = ~np.isnan(y)
    coefficients, _, rank, _ = np.linalg.lstsq(design[is_present], y[is_present], rcond=1e-9)
    sum_of_squares = ((y[is_present] - design[is_present] @ coefficients) ** 2).sum()
    return coefficients, sum_of_squares, is_present.sum() - rank


def compute_reference_f_test(y, null, tested):
    (_, null_rss, df0), (coefficients, full_rss, df) = (
        fit_least_squares(y, x) for x in (null, np.c_[null, tested])
    )
    f = (null_rss - full_rss) / (df0 - df) / (full_rss / df)
    return coefficients[-1], f, stats.f.sf(f, df0 - df, df)


@pytest.mark.parametrize("name", ["limma_case", "limma_nan_case"])
def test_moderated_t_matches_limma(name, cohort, device):
    betas = cohort.betas_nan if "nan" in name else cohort.betas
    expected = cohort.read_reference_output(name)
    options = {"samples": cohort.samples, "model": MODEL, "test": "case", "device": device}
    options["standard_error"] = "model"
    actual = gpumeth.ewas(betas, **options)
    scalars = json.loads((cohort.directory / "scalars.json").read_text())
    np.testing.assert_allclose(actual["effect"], expected["effect"], atol=1e-5)
    np.testing.assert_allclose(actual["statistic"], expected["t"], atol=1e-4)
    np.testing.assert_allclose(actual["log10_p"], np.log10(expected["p"]), atol=1e-4)
    np.testing.assert_allclose(actual["fdr"], expected["p_bh"], rtol=1e-3)
    assert (actual["n"] == expected["df_residual"] + 4).all()
    assert actual.attrs["prior_df"] == pytest.approx(scalars[name]["df_prior"], 1e-5)
    unmoderated = gpumeth.ewas(betas, method="linear", **options)
    np.testing.assert_allclose(unmoderated["statistic"], expected["t_ordinary"], atol=1e-4)


def test_moderated_f_and_q_values_match_r(cohort, device):
    options = {"samples": cohort.samples, "device": device, "standard_error": "model"}
    actual = gpumeth.ewas(cohort.betas, model="group + age + sex", test="group", **options)
    expected = cohort.read_reference_output("limma_group_F")
    np.testing.assert_allclose(actual["statistic"], expected["F"], atol=1e-4)
    np.testing.assert_allclose(actual["log10_p"], np.log10(expected["p"]), atol=1e-4)
    np.testing.assert_allclose(actual["effect[group: c - a]"], expected["effect_c"], atol=1e-5)
    actual = gpumeth.ewas(cohort.betas, model=MODEL, test="case", **options)
    np.testing.assert_allclose(actual["q"], cohort.read_reference_output("qvalue")["q"], atol=1e-3)


def test_ewas_with_cell_fractions_matches_limma(data_directory, expected_directory):
    directory = data_directory / "matrices/GSE42861_RA_HM450"
    betas, samples = (read_table(directory / f"{name}.csv.gz") for name in ("betas", "samples"))
    options = {"samples": samples, "model": "disease + age + gender", "test": "disease"}
    fractions = gpumeth.cells(betas, panel=directory / "blood_reference.csv.gz")
    for name, cells, tolerance in (
        ("limma", None, 1e-4),
        ("limma_rpc", read_table(expected_directory / "real/GSE42861_epidish_rpc.csv"), 1e-4),
        ("limma_rpc", fractions, 1e-3),  # EpiDISH stops iterating early
    ):
        actual = gpumeth.ewas(betas, cells=cells, standard_error="model", **options)
        limma_result = read_table(expected_directory / f"real/GSE42861_{name}.csv.gz")
        np.testing.assert_allclose(actual["statistic"], limma_result["t"], atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("test", ["case", "dose", "group", "case:dose", "case + dose"])
@pytest.mark.parametrize("batch", [None, "slide", "slide + run"])
def test_linear_fit_with_missing_values_matches_reference(test, batch, device):
    rng, sample_count = np.random.default_rng(3), 48
    samples = make_sample_sheet(
        case=rng.integers(2, size=sample_count),
        dose=rng.normal(50, 9, sample_count),
        group=rng.choice(list("abc"), sample_count),
        slide=np.arange(sample_count) // 4,
        run=rng.choice(list("xyz"), sample_count),
    )
    betas = simulate_betas(samples, 25, 0.15)
    betas.iloc[0, :8] = np.nan
    columns = {name: samples[[name]].to_numpy(float) for name in ("case", "dose")}
    columns["group"] = pd.get_dummies(samples["group"]).to_numpy(float)[:, 1:]
    columns["case:dose"] = np.prod([x - x.mean() for x in (columns["case"], columns["dose"])], 0)
    null = [
        np.ones(sample_count),
        *(x for name, x in columns.items() if name not in test.split(" + ")),
    ]
    null += [pd.get_dummies(samples[name]) for name in batch.split(" + ")] if batch else []
    tested = np.column_stack([columns[name] for name in test.split(" + ")])
    options = {"samples": samples, "test": test, "batch": batch or "none", "device": device}
    options["standard_error"] = "model"
    actual = gpumeth.ewas(betas, model="case * dose + group", method="linear", **options)
    for values, column in ((to_m_values(betas), "effect"), (betas.astype(float), "effect_beta")):
        expected = np.array(
            [compute_reference_f_test(y, np.column_stack(null), tested) for y in values.to_numpy()]
        )
        last_effect = actual.filter(regex=rf"^{column}(\[|$)").iloc[:, -1]
        np.testing.assert_allclose(last_effect, expected[:, 0], rtol=1e-4, atol=1e-6)
        if column == "effect":
            np.testing.assert_allclose(actual["p"], expected[:, 2], rtol=1e-4)


def test_ewas_baseline_and_contrast_options(cohort):
    def run_ewas(**options):
        return gpumeth.ewas(cohort.betas[:50], samples=cohort.samples, test="group", **options)

    default_result, rebased_result = run_ewas(model="age"), run_ewas(model="age", baseline="C")
    b, c = default_result["effect[group: b - a]"], default_result["effect[group: c - a]"]
    np.testing.assert_allclose(rebased_result["effect[group: b - c]"], b - c, atol=1e-9)
    np.testing.assert_allclose(rebased_result["p"], default_result["p"])
    actual = run_ewas(model="age", contrast="(b + c)/2 - a", method="linear")
    np.testing.assert_allclose(actual["effect"], (b + c) / 2, atol=1e-9)
    design = np.c_[pd.get_dummies(cohort.samples["group"]), cohort.samples["age"]].astype(float)
    weights, y = np.array([-1, 0.5, 0.5, 0]), to_m_values(cohort.betas[:1])[cohort.samples.index]
    _, sum_of_squares, df = fit_least_squares(y.to_numpy()[0], design)
    variance = weights @ np.linalg.solve(design.T @ design, weights) * sum_of_squares / df
    assert actual["se"].iloc[0] == pytest.approx(np.sqrt(variance), 1e-5)
    assert list(parse_contrast_weights("2*`a-1` - 10 - B", "g", ["10", "a-1", "b"])) == [-1, 2, -1]


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("scale", ["m", "beta"])
def test_t_test_matches_scipy(pooled, scale, device):
    samples = make_two_group_sheet(7, 12)
    betas = simulate_betas(samples, missing_fraction=0.1)
    options = {"pooled": pooled, "scale": scale, "device": device}
    actual = gpumeth.ewas(betas, samples=samples, test="case", method="t", **options)
    groups = split_by_group(
        to_m_values(betas) if scale == "m" else betas.astype(float), samples["case"]
    )
    expected = np.array([stats.ttest_ind(b, a, equal_var=pooled)[:2] for a, b in groups])
    np.testing.assert_allclose(actual[["statistic", "p"]], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(3, 3), (6, 40), (9, 9), (70, 55)], ids=str)
@pytest.mark.parametrize("digits", [None, 1], ids=["distinct", "tied"])
@pytest.mark.parametrize("method", ["wilcoxon", "ks"])
def test_rank_tests_match_scipy(method, sizes, digits, device):
    samples = make_two_group_sheet(*sizes)
    betas = simulate_betas(samples, 40, 0.05, digits=digits)
    betas.iloc[:4, sizes[0] :] += 0.2
    betas.iloc[5] -= 0.2  # as betas from other pipelines may be
    betas = betas[betas.nunique(axis=1) > 1].clip(upper=1)
    actual = gpumeth.ewas(betas, samples=samples, test="case", method=method, device=device)
    scipy_test = stats.mannwhitneyu if method == "wilcoxon" else stats.ks_2samp
    expected = [
        scipy_test(b, a)[:2] for a, b in split_by_group(betas.astype(float), samples["case"])
    ]
    np.testing.assert_allclose(actual[["statistic", "p"]], expected, rtol=1e-9)


def test_asymptotic_ks_approximates_scipy():
    samples = make_two_group_sheet(1100, 1500)
    betas = simulate_betas(samples, 12)
    betas.iloc[:6, 1100:] *= 0.97
    actual = gpumeth.ewas(betas, samples=samples, test="case", method="ks")
    expected = [stats.ks_2samp(b, a).pvalue for a, b in split_by_group(betas, samples["case"])]
    np.testing.assert_allclose(actual["log10_p"], np.log10(expected), rtol=0.02, atol=0.005)


def test_wilcoxon_multigroup_stratified_and_paired(device):
    samples = make_sample_sheet(
        group=list("abcd") * 31,
        case=[0, 1] * 62,
        pair=np.arange(124) // 2,
        slide=np.arange(124) // 9,
    )
    options = {"samples": samples, "method": "wilcoxon", "device": device}
    tied_betas = simulate_betas(samples, 30, 0.1, digits=2)
    actual = gpumeth.ewas(tied_betas, test="group", **options)
    expected = [
        stats.kruskal(*(g.astype(float) for g in gs))
        for gs in split_by_group(tied_betas, samples.group)
    ]
    np.testing.assert_allclose(actual[["statistic", "p"]], expected, rtol=1e-6)

    actual = gpumeth.ewas(tied_betas, test="case", batch="slide", **options)
    ranks = tied_betas.T.groupby(samples["slide"]).rank()
    sizes = ranks.groupby(samples["slide"]).transform("count")
    scores = ranks / (sizes + 1) - 0.5
    cases = ranks.notna().mul(samples["case"], axis=0).groupby(samples["slide"]).transform("sum")
    variance = (scores**2 * cases * (sizes - cases) / (sizes * (sizes - 1))).sum()
    z = scores[samples["case"] == 1].sum() / np.sqrt(variance)
    np.testing.assert_allclose(actual["statistic"], z, atol=1e-9)

    for betas in (simulate_betas(samples, 20, 0.1), (tied_betas * 64).round() / 64):
        actual = gpumeth.ewas(betas, test="case", subject="pair", scale="beta", **options)
        differences = betas.to_numpy(float)[:, 1::2] - betas.to_numpy(float)[:, ::2]
        differences = [row[~np.isnan(row)] for row in differences]
        np.testing.assert_allclose(
            actual["p"], [stats.wilcoxon(d).pvalue for d in differences], 1e-9
        )
        positive_rank_sums = [
            stats.wilcoxon(d, alternative="greater").statistic for d in differences
        ]
        np.testing.assert_allclose(actual["statistic"], positive_rank_sums)


def test_exhaustive_permutation_matches_enumeration(device):
    samples = make_two_group_sheet(4, 6)
    betas = simulate_betas(samples, 30, 0.08)
    options = {"test": "case", "method": "permutation", "device": device}
    actual = gpumeth.ewas(betas, samples=samples, **options)
    assert actual.attrs["permutations"] == 210
    for (a, b), p in zip(
        split_by_group(to_m_values(betas), samples["case"]), actual["p"], strict=True
    ):
        values = np.r_[a, b] - np.r_[a, b].mean()
        null = np.abs([sum(subset) for subset in combinations(values, len(a))])
        assert p == pytest.approx((null >= null[0] - 1e-9).mean())
    pairs = make_sample_sheet(case=[0, 1] * 7, pair=np.arange(14) // 2)
    m = to_m_values(betas := simulate_betas(pairs, 10)).to_numpy()
    actual = gpumeth.ewas(betas, samples=pairs, subject="pair", **options)
    expected = stats.permutation_test(
        [m[:, 1::2] - m[:, ::2]], np.mean, permutation_type="samples", axis=1
    )
    np.testing.assert_allclose(actual["p"], expected.pvalue)


@pytest.mark.parametrize("test", ["case", "group"])
def test_permutation_test_converges_to_f_test(test, device):
    rng = np.random.default_rng(1)
    samples = make_sample_sheet(
        case=[0, 1] * 60, group=rng.choice(list("abc"), 120), slide=np.arange(120) // 12
    )
    samples["age"] = rng.normal(size=120) + samples["case"]
    betas = simulate_betas(samples, 80, 0.05)
    betas.iloc[:10, 1:80:2] = np.nan
    options = {"samples": samples, "model": "age + slide", "test": test, "device": device}
    actual = gpumeth.ewas(betas, method="permutation", permutations=20_000, **options)
    expected = gpumeth.ewas(betas, method="linear", standard_error="model", **options)
    np.testing.assert_allclose(actual["statistic"], expected["statistic"])
    np.testing.assert_allclose(actual["p"], expected["p"], atol=0.025)


def fit_reference_reml(y, design, subjects):
    is_present = ~np.isnan(y)
    y, design = y[is_present], design[is_present]
    is_same_subject = subjects[is_present, None] == subjects[is_present]

    def fit_at_ratio(ratio):
        cholesky_factor = np.linalg.cholesky(np.eye(len(y)) + ratio * is_same_subject)
        x, z = np.linalg.solve(cholesky_factor, design), np.linalg.solve(cholesky_factor, y)
        coefficients, sum_of_squares, df = fit_least_squares(z, x)
        deviance = df * np.log(sum_of_squares) + np.linalg.slogdet(x.T @ x)[1]
        t = coefficients[-1] / np.sqrt(np.linalg.inv(x.T @ x)[-1, -1] * sum_of_squares / df)
        return deviance + 2 * np.log(cholesky_factor.diagonal()).sum(), coefficients[-1], t

    optimum = optimize.minimize_scalar(
        lambda r: fit_at_ratio(r)[0], bounds=(-0.1, 100), method="bounded"
    )
    return fit_at_ratio(optimum.x)[1:]


def test_random_intercept_matches_reference_reml(device):
    rng = np.random.default_rng(5)
    subjects = np.repeat(np.arange(30), rng.integers(1, 5, 30))
    samples = make_sample_sheet(
        person=subjects, case=subjects % 2, slide=rng.integers(4, size=len(subjects))
    )
    samples["age"] = rng.normal(size=len(subjects))
    betas = to_betas(
        to_m_values(simulate_betas(samples, 20, 0.1)) + rng.normal(size=(20, 30))[:, subjects]
    )
    options = {"samples": samples, "test": "case", "subject": "person", "device": device}
    actual = gpumeth.ewas(betas, model="age + slide", method="linear", **options)
    design = np.c_[pd.get_dummies(samples["slide"]), samples[["age", "case"]]].astype(float)
    expected = [fit_reference_reml(y, design, subjects) for y in to_m_values(betas).to_numpy()]
    np.testing.assert_allclose(actual[["effect", "statistic"]], expected, rtol=1e-3, atol=1e-4)


def test_balanced_repeats_match_test_of_subject_means():
    samples = make_sample_sheet(person=np.arange(60) // 2, case=np.arange(60) // 30)
    subject_effects = np.random.default_rng(1).normal(size=(300, 30)).repeat(2, axis=1)
    m = to_m_values(simulate_betas(samples, 300)) + subject_effects
    actual = gpumeth.ewas(to_betas(m), samples=samples, test="case", subject="person")
    means = to_betas(m.T.groupby(samples["person"].to_numpy()).mean().T)
    expected = gpumeth.ewas(
        means.set_axis(samples.index[::2], axis=1), samples=samples, test="case"
    )
    np.testing.assert_allclose(actual["log10_p"], expected["log10_p"], atol=1e-3)


@given(st.floats(1e-6, 1e3), st.integers(1, 30), st.floats(1, 1e5))
def test_log_f_p_matches_scipy(f, numerator_df, df):
    expected = special.fdtrc(numerator_df, df, f)
    actual = compute_f_log_p(np.array([f]), numerator_df, df)[0]
    if expected > 1e-290:
        assert actual == pytest.approx(np.log(expected), 1e-8, 1e-10)
    else:
        assert actual < -660


def test_log_f_p_does_not_underflow():
    z = np.array([0, 40.0, 300])
    np.testing.assert_allclose(
        compute_f_log_p(z * z, 1, 1e10), special.log_ndtr(-z) + np.log(2), 1e-5
    )
    samples = make_two_group_sheet(400, 400)
    betas = simulate_betas(samples, 3) / 50 + 0.9 * samples["case"].astype(np.float32)
    actual = gpumeth.ewas(betas, samples=samples, test="case", scale="beta")
    assert (actual["p"] == 0).all()
    assert actual["log10_p"].between(-3000, -400).all()


@pytest.mark.parametrize("method", ["moderated", "t", "wilcoxon", "ks", "permutation", "lmm"])
def test_ewas_invariant_to_order_partitions_and_phenotypes(method):
    rng = np.random.default_rng(2)
    samples = make_sample_sheet(case=[0, 1] * 20, smokes=rng.choice(["no", "yes", None], 40))
    betas = simulate_betas(samples, 1200, 0.03)
    betas.iloc[0], betas.iloc[1], betas.iloc[2, 1::2] = 0.5, np.nan, np.nan
    options = {"samples": samples, "method": method, "device": "cpu"}
    combined_result = gpumeth.ewas(betas, test=["case", "smokes"], **options)
    assert combined_result["p"][:3].isna().all()
    assert (combined_result["note"][:3] != "").all()
    shuffled = betas.sample(frac=1, random_state=1).sample(frac=1, axis=1, random_state=1)
    for name, input_betas in (("case", shuffled), ("smokes", shuffled[samples.dropna().index])):
        actual = gpumeth.ewas(input_betas, test=name, memory="1MB", workers=2, **options)
        expected = combined_result[combined_result["test"] == name]
        for column in ("effect", "p", "n"):
            np.testing.assert_allclose(
                expected[column], actual.loc[betas.index, column], 1e-3, 1e-6
            )


@pytest.mark.parametrize(
    ("column_overrides", "options", "expected_message"),
    [
        ({}, {"model": "case + agee"}, "no sample column: agee. Did you mean age"),
        ({}, {"model": "case + age + months"}, "months is collinear with case, age"),
        ({}, {"model": "__import__('os').system('x')"}, "not a formula"),
        ({}, {"test": "group", "contrast": "__import__('os')"}, "has the values a, b, c"),
        ({}, {"test": "group", "contrast": "b * c - a"}, "sum to 0"),
        ({}, {"test": "group", "contrast": "b + a"}, "sum to 0"),
        ({}, {"test": "group", "baseline": "d"}, "has the values a, b, c"),
        ({"case": [1] + [0] * 23}, {}, "group of one: only s0"),
        ({"case": [np.nan] * 24}, {}, "No sample has a value for case"),
        ({"sex": ["M", "m", "male ", "F"] * 6}, {"model": "sex"}, "differ only in case: M, m"),
        ({"sex": ["M", "F", "male ", "F"] * 6}, {"model": "sex"}, "several ways: M, male"),
        ({"age": [*map(str, range(23)), "adult"]}, {"model": "age"}, "but also adult"),
        ({"slide": [0, 1] * 12}, {"batch": "slide"}, "slide is confounded with case"),
        ({}, {"factors": pd.DataFrame({"sv1": [1.0]}, ["x"])}, "for other samples"),
        ({}, {"factors": make_sample_sheet(sv1=[0, 1] * 12)}, "case is collinear with the table"),
        ({}, {"model": "age", "method": "wilcoxon"}, "cannot adjust for age"),
        ({}, {"test": "age", "method": "t"}, "compares two groups"),
        ({}, {"batch": "slide", "method": "ks"}, "cannot be stratified by slide"),
        ({}, {"test": "group", "method": "lmm"}, "one number or two groups"),
        ({}, {"method": "permutation", "permutations": 10**12}, "`permutations` cannot be"),
        ({}, {"pooled": True}, "`pooled=True` does not apply to moderated"),
        ({}, {"where": "age < 3", "model": "age"}, "group of one|too few"),
        ({}, {"genes": "genes.csv"}, "column named gene"),
        ({}, {"out": "hits.bed"}, "must end in"),
        ({"import_duplicate_of": ["s1"] + [None] * 23}, {}, "duplicates of other.*`subject`"),
    ],
)
def test_ewas_rejects_invalid_input(column_overrides, options, expected_message):
    ages = np.arange(24.0)
    samples = make_sample_sheet(case=[0, 1] * 12, group=list("abc") * 8, age=ages, slide=ages // 8)
    samples = samples.assign(months=12 * ages, **column_overrides)
    with pytest.raises(gpumeth.GpumethError, match=expected_message):
        gpumeth.ewas(simulate_betas(samples), samples=samples, **{"test": "case"} | options)


def test_ewas_command_writes_annotations_flags_and_plots(
    cohort, cohort_store, cli, tmp_path, saved_figures
):
    probes, output_path = cohort.betas.index, tmp_path / "hits.csv"
    annotation = pd.DataFrame(
        {"CHR": np.arange(1500) % 3 + 1, "MAPINFO": np.arange(1500) + 9}, probes
    )
    annotation["UCSC_RefGene_Name"] = [
        f"G{index % 40};=SUM(1);G{index % 40}" for index in range(1500)
    ]
    annotation[100:].to_csv(tmp_path / "notes.csv")
    audit = pd.DataFrame({"verdict": ["batch-susceptible", "neither"], "clusters": [1, 3]})
    audit.set_axis(probes[:2]).to_csv(tmp_path / "audit.csv")
    result = cli(
        *("ewas", cohort_store, "--model", MODEL, "--test", "case", "--out", output_path),
        *("--annotation", tmp_path / "notes.csv", "--audit", tmp_path / "audit.csv"),
        *("--plots", tmp_path / "plots", "--genes", tmp_path / "genes.tsv", "--top", 20),
    )
    actual, expected = read_table(output_path), cohort.read_reference_output("limma_case")
    assert f"case: {(expected['p_bh'] <= 0.05).sum()} of 1,500 probes" in result.out
    assert "no position for 100 probes" in result.err
    np.testing.assert_allclose(actual.loc[expected.index, "statistic"], expected["t"], atol=1e-4)
    assert actual.loc[probes[100], ["chromosome", "position"]].tolist() == ["chr2", 109]
    assert actual.loc[probes[:2], ["batch_prone", "genotype_like"]].eq(np.eye(2)).all(axis=None)
    chi2 = stats.chi2.isf(expected["p"].median(), 1) / stats.chi2.median(1)
    sidecar = json.loads((tmp_path / "hits.csv.json").read_text())
    assert sidecar["lambda"] == pytest.approx(chi2, 1e-3)
    genes = pd.read_csv(tmp_path / "genes.tsv", sep="\t", index_col=0)
    top_hits = actual.nsmallest(20, "p").dropna(subset="gene")
    gene_row = genes.loc["'=SUM(1)", ["probes", "probe_id"]]
    assert gene_row.tolist() == [len(top_hits), top_hits.index[0]]
    plot_names = {path.stem for path in (tmp_path / "plots").iterdir()}
    assert plot_names == {"manhattan", "qq", "volcano"}
    for figure in saved_figures:
        lines = [line for line in figure.axes[0].lines if line.get_marker() == "."]
        heights = np.concatenate([line.get_ydata() for line in lines])
        assert len(heights) > 300
        assert heights.max() == pytest.approx(-np.log10(expected["p"].min()), rel=1e-3)


def test_ewas_flags_genotype_like_probe():
    samples, rng = make_two_group_sheet(50, 50), np.random.default_rng(0)
    m = to_m_values(simulate_betas(samples, 2)) * 0.3 + samples["case"] * 0.5
    m.iloc[1] += 4 * (rng.binomial(2, 0.2 + 0.5 * samples["case"]) - 1)
    actual = gpumeth.ewas(to_betas(m), samples=samples, test="case")
    assert (actual["p"] < 1e-4).all()
    assert actual["genotype_like"].tolist() == [False, True]


def test_ewas_on_corrected_layer_uses_input_layer(cohort, cohort_store, cli, tmp_path):
    gpumeth.correct(cohort_store, batch="slide", keep="case")
    options = {"model": MODEL, "test": "case"}
    actual = gpumeth.ewas(cohort_store, layer="beta_combat", **options)
    expected = gpumeth.ewas(cohort_store, model=f"{MODEL} + slide", test="case")
    pd.testing.assert_frame_equal(actual, expected)
    assert (actual.attrs["layer"], actual.attrs["batches"]) == ("beta_raw", ["slide"])
    corrected_betas = gpumeth.correct(
        cohort.betas, samples=cohort.samples, batch="slide", keep="case"
    )
    with pytest.raises(gpumeth.GpumethError, match="corrected for batches"):
        gpumeth.ewas(corrected_betas, samples=cohort.samples, **options)

    factors_path = tmp_path / "factors.csv"
    latent_factors = gpumeth.factors(cohort_store, k=3, out=factors_path, **options)
    gpumeth.correct(cohort_store, factors=factors_path, keep="case")
    with pytest.raises(gpumeth.GpumethError, match="had factors removed"):
        gpumeth.ewas(cohort_store, layer="beta_factors", **options)
    actual = gpumeth.ewas(cohort_store, layer="beta_factors", factors=factors_path, **options)
    samples, model = cohort.samples.join(latent_factors), f"{MODEL} + sv1 + sv2 + sv3"
    expected = gpumeth.ewas(cohort.betas, samples=samples, model=model, test="case")
    np.testing.assert_allclose(actual["statistic"], expected["statistic"], atol=1e-6)
    gpumeth.samples(cohort_store, update=cohort.samples[["age"]] + 1)
    command = ("ewas", cohort_store, "--test", "case", "--factors", factors_path)
    result = cli(*command, "--out", tmp_path / "o.csv")
    assert (result.code, "is stale" in result.err) == (2, True)
