"""ComBat, Harman and quantile normalization against R, and corrected layers of a store."""

import shlex

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import gpumeth
from fault_injection import kill_at_rename
from gpumeth.cohort import matrix
from gpumeth.engine.executor import Engine
from gpumeth.methods.batch_correction import priors
from gpumeth.stats.formula import FormulaModel
from gpumeth_kernels.arrays import to_host
from support import assert_same_values, read_layer, read_table, to_betas, to_m_values

UNPROTECTED_OPTIONS = {"batch": "slide", "keep": "case + age", "protect": False}
REFERENCE_OPTIONS = {
    "combat_plain": {"keep": "none"},
    "combat_keep_case_age": {},
    "combat_ref_slide1": {"reference": "slide1"},
    "combat_nonparametric": {"prior": "nonparametric"},
    "combat_mean_only_true_n": {"mean_only": True},
}


def correct_cohort(cohort, betas=None, **options):
    betas = cohort.betas if betas is None else betas
    return gpumeth.correct(betas, **{"samples": cohort.samples} | UNPROTECTED_OPTIONS | options)


@pytest.mark.parametrize("name", REFERENCE_OPTIONS)
def test_combat_matches_sva(name, cohort, device):
    result = correct_cohort(cohort, device=device, **REFERENCE_OPTIONS[name])
    np.testing.assert_allclose(
        to_m_values(result), cohort.read_reference_output(name), rtol=0, atol=2e-4
    )


def test_combat_with_missing_values_approximates_sva(cohort, data_directory, expected_directory):
    expected_betas = to_betas(cohort.read_reference_output("combat_nan_keep_case_age"))
    np.testing.assert_allclose(
        correct_cohort(cohort, cohort.betas_nan), expected_betas, rtol=0, atol=0.005
    )
    directory = data_directory / "matrices/HNSCC_blood_HM27"
    options = UNPROTECTED_OPTIONS | {
        "keep": "case + age_z",
        "samples": directory / "samples.csv.gz",
    }
    result = gpumeth.correct(read_table(directory / "betas.csv.gz"), **options)
    expected_betas = to_betas(read_table(expected_directory / "real/HNSCC_combat.csv.gz"))
    np.testing.assert_allclose(result.loc[expected_betas.index], expected_betas, rtol=0, atol=0.005)


def run_reference_combat(m, batch, covariates):
    """Run ComBat as in Johnson et al., one probe at a time, omitting missing values."""
    names, sizes = np.unique(batch, return_counts=True)
    design = np.column_stack([batch[:, None] == names, covariates]).astype(float)
    covariate_effects, sd = np.empty_like(m), np.empty((len(m), 1))
    for row, y in enumerate(m):
        is_present = ~np.isnan(y)
        fit = np.linalg.lstsq(design[is_present], y[is_present])[0]
        batch_weights = sizes * design[is_present, : len(names)].any(axis=0)
        covariate_effects[row] = (
            fit[: len(names)] @ batch_weights / batch_weights.sum() + covariates @ fit[len(names) :]
        )
        sd[row] = np.sqrt(np.mean((y - design @ fit)[is_present] ** 2))
    z = pd.DataFrame((m - covariate_effects) / sd)
    for name in names:
        batch_values = z.loc[:, batch == name]
        n, mean = batch_values.count(axis=1), batch_values.mean(axis=1)
        variance = batch_values.var(axis=1)
        a = 2 + variance.mean() ** 2 / variance.var()
        b, scale = variance.mean() * (a - 1), variance.fillna(1)
        for _ in range(300):
            shift = (mean.var() * n * mean + scale * mean.mean()) / (mean.var() * n + scale)
            scale = ((batch_values.sub(shift, axis=0) ** 2).sum(axis=1) / 2 + b) / (n / 2 + a - 1)
        z.loc[:, batch == name] = batch_values.sub(shift, axis=0).div(np.sqrt(scale), axis=0)
    return z.to_numpy() * sd + covariate_effects


@pytest.mark.slow
def test_combat_with_missing_values_matches_reference(cohort):
    betas, slide = cohort.betas_nan.iloc[:300].copy(), cohort.samples["slide"].to_numpy()
    betas.iloc[0, slide == "slide2"] = np.nan
    betas.iloc[1, np.flatnonzero(slide == "slide3")[1:]] = np.nan
    betas.iloc[2, slide == "slide4"] = 0.4
    expected = run_reference_combat(
        to_m_values(betas).to_numpy(), slide, cohort.samples[["case", "age"]].to_numpy()
    )
    np.testing.assert_allclose(
        to_m_values(correct_cohort(cohort, betas)), expected, rtol=0, atol=1e-4
    )


def test_correct_handles_degenerate_probes(cohort, tmp_path):
    betas = cohort.betas.astype("float32")
    betas.iloc[0], betas.iloc[1], betas.iloc[2] = 0.3, np.nan, 0
    betas.iloc[3, 1:], betas.iloc[4, :3], betas.iloc[5, :3] = np.nan, 0, 1
    for options in (
        {},
        {"protect": True},
        {"prior": "nonparametric"},
        {"method": "harman", "keep": "case"},
    ):
        result = correct_cohort(cohort, betas, report=tmp_path / "r.csv", **options)
        assert (result.isna() == betas.isna()).all(axis=None)
        assert_same_values(result, betas.iloc[:4])
        assert result.stack().dropna().between(0, 1).all()
        assert read_table(tmp_path / "r.csv")["action"].value_counts()["left constant"] == 3


def test_correct_handles_single_sample_batches(data_directory, caplog):
    directory = data_directory / "matrices/GSE199057_colon_EPICv1"
    betas = read_table(directory / "betas.csv.gz").iloc[:2000].astype("float32")
    samples = read_table(directory / "samples.csv.gz")
    sizes = samples["slide"].map(samples["slide"].value_counts())
    protected = gpumeth.correct(betas, samples=samples, batch="slide", keep="sex")
    assert str(samples["slide"][sizes == 1].iloc[0]) in caplog.text
    assert_same_values(protected, betas[sizes.index[sizes < 3]])
    subset_result = gpumeth.correct(
        betas[sizes.index[sizes >= 3]], samples=samples, batch="slide", keep="sex"
    )
    np.testing.assert_allclose(protected[subset_result.columns], subset_result, atol=1e-6)
    unprotected = gpumeth.correct(betas, samples=samples, batch="slide", keep="sex", protect=False)
    assert (unprotected.isna() == betas.isna()).all(axis=None)
    assert (unprotected - betas)[sizes.index[sizes == 1]].abs().mean().min() > 0.001


def test_sampled_nonparametric_prior_approximates_full(cohort, monkeypatch):
    monkeypatch.setattr(priors, "_RANDOM_PROBE_COUNT", 300)
    monkeypatch.setattr(priors, "_EXTREME_PROBE_COUNT", 150)
    monkeypatch.setattr(matrix, "_VALUES_PER_TILE", {True: 1})
    result = to_m_values(correct_cohort(cohort, prior="nonparametric"))
    nonparametric, parametric = map(
        cohort.read_reference_output, ("combat_nonparametric", "combat_keep_case_age")
    )
    error = (result - nonparametric).abs().mean(axis=None)
    assert error < 0.5 * (parametric - nonparametric).abs().mean(axis=None)


def test_harman_matches_r(cohort, cohort_store, device):
    gpumeth.correct(
        cohort_store, **UNPROTECTED_OPTIONS | {"keep": "case"}, method="harman", device=device
    )
    actual = to_m_values(read_layer(cohort_store, "beta_harman"))
    error = (actual - cohort.read_reference_output("harman")).abs()
    assert error.mean(axis=None) < 0.003 and error.max(axis=None) < 0.05
    correction_factors = gpumeth.info(cohort_store)["layers"]["beta_harman"]["correction"]["kept"]
    # R's last component is rounding noise.
    expected_factors = cohort.read_reference_output("harman_components")["correction"][:59]
    np.testing.assert_allclose(correction_factors, expected_factors, atol=0.02)


def test_quantile_normalization_matches_limma(cohort, cohort_store, device):
    gpumeth.correct(cohort_store, method="quantile", device=device)
    result = to_m_values(read_layer(cohort_store, "beta_quantile"))
    np.testing.assert_allclose(result, cohort.read_reference_output("quantile"), rtol=0, atol=2e-5)
    result = to_m_values(gpumeth.correct(cohort.betas_nan, method="quantile", device=device))
    np.testing.assert_allclose(
        result[:500], cohort.read_reference_output("quantile_nan"), rtol=0, atol=2e-5
    )


def test_factor_removal_matches_regression(cohort, device):
    factors = cohort.read_reference_output("sva_irw_k3")
    result = gpumeth.correct(
        cohort.betas_nan, samples=cohort.samples, factors=factors[::-1], keep="case", device=device
    )
    design = np.column_stack([np.ones(60), cohort.samples["case"], factors - factors.mean()])
    for probe, y in to_m_values(cohort.betas_nan[:40]).iterrows():
        fit = np.linalg.lstsq(design[y.notna()], y.dropna())[0]
        np.testing.assert_allclose(
            to_m_values(result.loc[probe]), y - design[:, 2:] @ fit[2:], atol=1e-4
        )


@pytest.mark.parametrize("options", [{}, {"prior": "nonparametric"}, {"method": "harman"}], ids=str)
def test_correct_is_invariant_to_order_tiles_and_threads(options, cohort, monkeypatch):
    options = options | {"protect": True, "keep": "case"}
    expected = correct_cohort(cohort, cohort.betas_nan, **options)
    monkeypatch.setattr(matrix, "_VALUES_PER_TILE", {True: 1})
    shuffled = cohort.betas_nan.sample(frac=1, random_state=1).sample(
        frac=1, axis=1, random_state=2
    )
    result = correct_cohort(cohort, shuffled, workers=3, memory="500kB", **options)
    np.testing.assert_allclose(result.reindex_like(expected), expected, rtol=0, atol=2e-6)


def test_default_correction_meets_synchronization_limit(cohort_store, fake_cupy, monkeypatch):
    counts, run_tasks = {}, Engine.run_tasks

    def count_synchronizations(engine, label, task_function, partitions, **options):
        fake_cupy.operation_counts.clear()
        run_tasks(engine, label, task_function, partitions, **options)
        # One precedes the pass.
        counts[label] = (fake_cupy.operation_counts["synchronizations"] - 1) / len(partitions)

    monkeypatch.setattr(Engine, "run_tasks", count_synchronizations)
    gpumeth.correct(cohort_store, batch="slide", keep="case + age", device="gpu", workers=1)
    assert 0 < counts["Fitting"] <= 4 and 0 < counts["Correcting"] <= 4


def test_correct_preserves_array_type(cohort, device, xp):
    expected = correct_cohort(cohort)
    array = xp.asarray(cohort.betas.to_numpy(np.float32))
    result = correct_cohort(cohort, array, device=device)
    assert type(result) is type(array)
    np.testing.assert_allclose(to_host(result), expected, atol=1e-6)
    np.testing.assert_array_equal(to_host(array), cohort.betas.to_numpy(np.float32))
    columns = {name: ("sample", values) for name, values in cohort.samples.items()}
    labelled = xr.DataArray(
        cohort.betas.rename_axis(index="probe", columns="sample")
    ).assign_coords(columns)
    result = gpumeth.correct(labelled.T, **UNPROTECTED_OPTIONS)
    np.testing.assert_array_equal(result.to_pandas(), expected)


@pytest.mark.slow
def test_correct_on_store_matches_in_memory(study, cli, tmp_path):
    store, runs = study.normalized_store, pd.DataFrame({"run": list("aab" * 5)[:14]}, study.ids)
    gpumeth.samples(store, update=runs, exclude=study.ids[0])
    result = cli("correct", store, "--batch", "run", "--keep", "age", "--memory", "1MB")
    assert result.code == 0
    assert "beta_combat has 13 samples" in result.out and "layer beta " in result.err
    expected = gpumeth.correct(
        read_layer(store)[study.ids[1:]],
        samples=gpumeth.samples(store),
        annotation=gpumeth.open(store)["probe_chromosome"].to_pandas().to_frame("chromosome"),
        batch="run",
        keep="age",
    )
    actual = xr.open_zarr(store)["beta_combat"].to_pandas()
    np.testing.assert_allclose(actual[study.ids[1:]], expected, atol=1e-6)
    assert actual[study.ids[0]].isna().all() and gpumeth.verify(store).empty
    assert "taken" in cli("normalize", store, "--out", "beta_combat").err
    assert "taken" in cli("correct", store, "--method", "quantile", "--out", "beta").err
    gpumeth.normalize(store, map="published", overwrite=True)
    result = cli("export", store, "--layer", "beta_combat", "--out", tmp_path / "o.csv")
    assert "is stale" in result.err


@pytest.mark.slow
def test_sheet_update_makes_layer_stale_until_rebuilt(cohort, cohort_store, cli, tmp_path):
    gpumeth.correct(cohort_store, **UNPROTECTED_OPTIONS, mean_only=True)
    export_command = ("export", cohort_store, "--layer", "beta_combat", "--out", tmp_path / "o.csv")
    gpumeth.samples(cohort_store, update=pd.DataFrame({"group": ["c"]}, ["S01"]), remove="S60")
    assert cli(*export_command).code == 0
    updated_case = 1 - cohort.samples["case"].shift(fill_value=0)
    updated_samples = cohort.samples.assign(case=updated_case)[:59]
    gpumeth.samples(cohort_store, update=updated_samples)
    gpumeth.samples(cohort_store, remove="S59")
    failed_export = cli(*export_command)
    assert failed_export.code == 2 and "is stale" in failed_export.err
    assert read_layer(cohort_store, "beta_raw").shape == (1500, 58)
    with pytest.raises(gpumeth.GpumethError, match="is stale"):
        read_layer(cohort_store, "beta_combat")
    assert cli(*shlex.split(failed_export.err.split("`")[-2])[1:]).code == 0
    assert cli(*export_command).code == 0
    expected = correct_cohort(
        cohort, cohort.betas.iloc[:, :58], samples=updated_samples, mean_only=True
    )
    np.testing.assert_allclose(read_table(tmp_path / "o.csv"), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("method", ["combat", "quantile"])
def test_correct_is_atomic_when_killed(method, cohort_store):
    options = UNPROTECTED_OPTIONS | {"mean_only": False} if method == "combat" else {}
    options |= {"method": method, "overwrite": True}
    gpumeth.correct(cohort_store, **options, out="fixed")
    new_layer = read_layer(cohort_store, "fixed")
    gpumeth.correct(
        cohort_store,
        **UNPROTECTED_OPTIONS,
        method="combat",
        mean_only=True,
        out="fixed",
        overwrite=True,
    )
    old_layer = read_layer(cohort_store, "fixed")
    for step in range(100):
        was_killed = kill_at_rename(
            step, lambda: gpumeth.correct(cohort_store, **options, out="fixed", device="cpu")
        )
        actual = read_layer(cohort_store, "fixed")
        assert actual.equals(old_layer) or actual.equals(new_layer)
        if not was_killed:
            break
    assert step > 3
    assert read_layer(cohort_store, "fixed").equals(new_layer)
    assert gpumeth.verify(cohort_store).empty


@pytest.mark.slow
def test_saved_model_corrects_only_new_batch(cohort, cli, tmp_path):
    is_new, store = cohort.samples["slide"] == "slide2", tmp_path / "s"
    shifted = to_betas(to_m_values(cohort.betas.loc[:, is_new]) + 1)
    for name, betas in {"old": cohort.betas.loc[:, ~is_new], "new": shifted}.items():
        betas.to_csv(tmp_path / f"{name}.csv")
    gpumeth.import_arrays(tmp_path / "old.csv", store=store, samples=cohort.samples)
    gpumeth.correct(store, batch="slide", keep="case + age", save=tmp_path / "m.npz")
    before = read_layer(store, "beta_combat")
    gpumeth.import_arrays(tmp_path / "new.csv", store=store, samples=cohort.samples)
    error_output = cli("export", store, "--layer", "beta_combat", "--out", tmp_path / "o.csv").err
    assert "unfinished" in error_output and "--apply" in error_output
    assert cli(*shlex.split(error_output.split("`")[1])[1:]).code == 0
    after = read_layer(store, "beta_combat")
    assert_same_values(after, before)
    assert gpumeth.verify(store).empty
    assert cli("correct", store, "--apply", tmp_path / "m.npz").code == 0
    is_non_genotype = cohort.truth["is_genotype"] == 0
    difference = (
        to_m_values(after[shifted.columns]).mean(axis=1) - to_m_values(before).mean(axis=1)
    )[is_non_genotype]
    assert abs(difference.mean()) < 0.02 and difference.abs().mean() < 0.15
    assert (after[shifted.columns][~is_non_genotype].std(axis=1) > 0.15).all()

    in_memory = gpumeth.correct(shifted[::-1], samples=cohort.samples, apply=tmp_path / "m.npz")
    np.testing.assert_allclose(in_memory[::-1], after[shifted.columns], atol=1e-6)
    assert (
        "saved model" in cli("correct", store, "--apply", tmp_path / "m.npz", "--keep", "none").err
    )
    assert "not a valid model" in cli("correct", store, "--apply", tmp_path / "old.csv").err
    gpumeth.correct(store, batch="slide", keep="none", overwrite=True)
    assert "made with another model" in cli("correct", store, "--apply", tmp_path / "m.npz").err


def test_confounded_batch_raises_with_crosstab(cohort):
    samples = cohort.samples.assign(
        site=np.where(cohort.samples["slide"] < "slide3", "north", "south")
    )
    with pytest.raises(
        gpumeth.GpumethError, match=r"(?s)confounded with site.*north +south.*slide6 +0 +\d"
    ):
        correct_cohort(cohort, samples=samples, keep="age + site")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--batch slide", "--keep none"),
        ("--keep case", "--batch slide"),
        ("--batch slied --keep case", "Did you mean slide?"),
        ("--batch slide --keep Age", "Did you mean age?"),
        ("--batch slide --keep 'case +'", "not a formula"),
        ("--batch slide --keep '__import__(\"os\")'", "not a formula"),
        ("--batch slide --keep 'age + months'", "months is collinear with age"),
        ("--batch slide --keep mixed", "differ only in case"),
        ("--batch slide --keep none --where 'slide == \"slide1\"'", "2 or more batches"),
        ("--batch 'slide + sex' --keep none", "must be one column"),
        ("--batch slide --keep none --reference slide9", "not among the batches"),
        ("--batch slide --keep age --method harman", "keeps only categories"),
        ("--batch slide --keep case --method harman --mean-only", "does not apply to harman"),
        ("--batch slide --keep case --method harman --limit 95", "--limit cannot be"),
        ("--batch slide --keep none --layer flags", "does not hold betas"),
        ("--keep none --method factors", "must be given together"),
    ],
)
def test_correct_command_rejects_invalid_input(
    arguments, expected_message, cohort, cohort_store, cli
):
    samples = cohort.samples
    extra_columns = {
        "months": 12 * samples["age"],
        "incomplete": samples["group"].drop("S02"),
        "mixed": samples["sex"].mask(samples["case"] == 1, "f"),
    }
    gpumeth.samples(cohort_store, update=pd.DataFrame(extra_columns))
    result = cli("correct", cohort_store, *shlex.split(arguments))
    assert result.code == 2 and expected_message in result.err
    assert list(gpumeth.info(cohort_store)["layers"]) == ["beta_raw", "flags"]


@pytest.mark.slow
@given(
    formula=st.sampled_from(
        ["g", "g + x", "g * x", "g:x", "g:h", "g * h", "C(n) + x:n", "~ 1 + x + x"]
    ),
    seed=st.integers(0, 100),
)
def test_formula_design_spans_its_terms(formula, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "g": list("abc") * 20,
            "h": list("uv") * 30,
            "x": rng.normal(5, 2, 60),
            "n": np.arange(60) // 15,
        }
    )
    g, h, n = (pd.get_dummies(table[name]).to_numpy(float) for name in "ghn")
    x, interaction = table[["x"]].to_numpy(), (g[:, :, None] * h[:, None]).reshape(60, 6)
    x = x - x.mean()
    spans = {
        "g": [g],
        "g + x": [g, x],
        "g * x": [g, g * x],
        "g:x": [g * x],
        "g:h": [interaction],
        "g * h": [interaction],
    }
    spans |= {"C(n) + x:n": [n, n * x], "~ 1 + x + x": [x]}
    expected = np.hstack([np.ones((60, 1)), *spans[formula]])
    design = np.hstack(
        [np.ones((60, 1)), FormulaModel.fit(formula, table, "").build_design(table)[0]]
    )
    rank = np.linalg.matrix_rank
    assert design.shape[1] == rank(design) == rank(expected) == rank(np.hstack([design, expected]))
