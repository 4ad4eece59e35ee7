"""Phenotype codings, missing values, and batches that are confounded with a phenotype."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.cohort.phenotypes import MissingValues, is_label_name, order_levels
from gpumeth.utils.missing_values import find_missing
from support import SHARED_DIRECTORY, read_layer, read_table, to_betas

CASES_DIRECTORY = SHARED_DIRECTORY / "cases/defaults"


@pytest.fixture(scope="module")
def arthritis_store(data_directory, tmp_path_factory):
    store = tmp_path_factory.mktemp("arthritis") / "store"
    betas = data_directory / "matrices/GSE42861_RA_HM450/betas.csv.gz"
    gpumeth.import_arrays(betas, store=store, samples=CASES_DIRECTORY / "ra_codings.csv")
    return store


@pytest.fixture(scope="module")
def codings(data_directory):
    return pd.read_csv(
        CASES_DIRECTORY / "ra_codings.csv", index_col=0, dtype=str, keep_default_na=False
    )


def count_hits(table):
    return (table["fdr"] <= 0.05).sum()


def assert_same_statistics(actual, expected):
    for column in ("effect", "p", "n"):
        np.testing.assert_allclose(actual[column], expected[column], rtol=1e-6, atol=1e-12)


def format_nonmissing_condition(codings, column, missing_token):
    return f"sample_id not in {list(codings.index[codings[column] == missing_token])}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "code", "reference_column"), [("plink", -9, "disease"), ("age9", -999, "age")]
)
def test_ewas_rejects_undeclared_sentinel(
    column, code, reference_column, arthritis_store, codings, cli, tmp_path
):
    arguments = ("ewas", arthritis_store, "--test", column, "--out", tmp_path / "hits.csv")
    result = cli(*arguments)
    assert result.code == 2
    assert f"has {code} in 2 samples" in result.err
    assert cli(*arguments, "--missing-values", code).code == 0
    where = format_nonmissing_condition(codings, column, str(code))
    expected = gpumeth.ewas(arthritis_store, test=reference_column, where=where)
    np.testing.assert_allclose(read_table(tmp_path / "hits.csv")["p"], expected["p"], rtol=1e-5)
    assert count_hits(expected) >= 10
    assert gpumeth.ewas(arthritis_store, test=column, missing_values="none").attrs["samples"] == 100


@pytest.mark.parametrize(
    ("column", "missing_token", "reference_column", "contrast"),
    [
        ("dot", ".", "disease", "Yes - No"),
        ("ynu", "unknown", "disease", "Yes - No"),
        ("dot01", ".", "disease", "per unit of dot01"),
        ("ageu", "unknown", "age", "per unit of ageu"),
    ],
)
def test_ewas_omits_samples_with_missing_tokens(
    column, missing_token, reference_column, contrast, arthritis_store, codings
):
    actual = gpumeth.ewas(arthritis_store, test=column)
    where = format_nonmissing_condition(codings, column, missing_token)
    assert actual.attrs["samples"] < 100
    assert_same_statistics(
        actual, gpumeth.ewas(arthritis_store, test=reference_column, where=where)
    )
    assert set(actual["contrast"]) == {contrast}


def test_zero_padded_covariate_is_numeric(arthritis_store, codings):
    actual = gpumeth.ewas(arthritis_store, test="disease", model="age0")
    betas = gpumeth.open(arthritis_store)["beta_raw"].to_pandas()
    samples = codings[["disease", "age0"]].astype(float)
    assert_same_statistics(
        actual, gpumeth.ewas(betas, samples=samples, test="disease", model="age0")
    )
    assert count_hits(actual) >= 15


def test_covariate_table_ignores_row_numbers(arthritis_store):
    actual, expected = (
        gpumeth.ewas(
            arthritis_store, test="disease", factors=CASES_DIRECTORY / f"covariates_{name}.csv"
        )
        for name in ("from_r", "plain")
    )
    assert_same_statistics(actual, expected)
    assert actual.attrs["model"] == "disease + age"


def test_covariate_table_applies_missing_value_rules(arthritis_store, codings):
    options = {"test": "disease", "missing_values": -999}
    table = codings[["age9", "ageu"]].set_axis(["first", "second"], axis=1)
    for name, column in (("first", "age9"), ("second", "ageu")):
        actual = gpumeth.ewas(arthritis_store, factors=table[[name]], **options)
        assert_same_statistics(actual, gpumeth.ewas(arthritis_store, model=column, **options))
    with pytest.raises(gpumeth.GpumethError, match="first has -999"):
        gpumeth.ewas(arthritis_store, test="disease", factors=table)


def test_effect_is_case_minus_control(arthritis_store, codings):
    expected = gpumeth.ewas(arthritis_store, test="disease")
    actual = gpumeth.ewas(arthritis_store, test="cc")
    assert_same_statistics(actual, expected)
    assert set(actual["contrast"]) == {"case - control"}
    betas = gpumeth.open(arthritis_store)["beta_raw"].to_pandas()
    state = codings["cc"].map({"case": "active", "control": "quiet"})
    samples = state.astype(pd.CategoricalDtype(["quiet", "active"], ordered=True)).to_frame()
    assert_same_statistics(gpumeth.ewas(betas, samples=samples, test="cc"), expected)
    annotation = pd.DataFrame({"chromosome": 1, "position": 100 * np.arange(3000) + 1}, betas.index)
    regions = gpumeth.regions(arthritis_store, test="cc", annotation=annotation, permutations=20)
    assert set(regions["contrast"]) == {"case - control"}


@pytest.mark.parametrize(
    "expected",
    [
        ["Control", "Alzheimer", "Case"],
        ["healthy donor", "ALL"],
        ["Solid Tissue Normal", "Primary Tumor"],
        ["normal", "abnormal"],
        ["unaffected", "affected"],
        ["never", "current", "former"],
        ["non-smoker", "heavy smoker"],
        ["placebo", "drug"],
        ["untreated", "treated"],
        ["WT", "KO"],
        ["pre", "post"],
        ["CTRL", "AD"],
        ["control", "adjacent normal", "cancer"],
        ["-", "+"],
        ["F", "M"],
        ["2", "10"],
    ],
    ids="/".join,
)
def test_order_levels_puts_control_first(expected):
    assert order_levels(pd.Series(expected), expected[::-1]) == expected


def test_find_missing_keeps_category_levels():
    missing = ["", " ", ".", "?", "-", "NA", "n/a", "N.A.", "Unknown", "[Not Available]", "#N/A"]
    present = ["NK", "none", "no", "ND1", "unknown primary"]
    assert find_missing(pd.Series(missing + present)).tolist() == [True] * 11 + [False] * 5
    assert find_missing(pd.Series(["1.5", "2", "3", "None"])).tolist() == [False] * 3 + [True]
    assert not find_missing(pd.Series(["+", "-"])).any()


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ([0, 1, 0, 1, 9], "9"),
        ([22.1, 31.5, 27, 999], "999"),
        ([45, 60, 52, -1], "-1"),
        ([-2.1, 0.3, 1.9, -0.2, -9], "-9"),
        ([1, 2, 1, -9, -99], "-9,-99"),
        (["yes", "no", "-99"], "-99"),
        ([45, 88, 99, 62, 9], None),
        ([-1, 0, 1], None),
        ([-1, 1], None),
        ([-12, -9, -3, 0, 4, 11], None),
        ([0, 9], None),
    ],
)
def test_sentinel_detection_requires_outlying_code(values, code):
    table = pd.DataFrame({"x": values})
    if code is None:
        pd.testing.assert_frame_equal(MissingValues().mask_table(table, ["x"]), table)
        return
    with pytest.raises(gpumeth.GpumethError, match=f"x has {code} in"):
        MissingValues().mask_table(table, ["x"])
    masked = MissingValues.parse([code]).mask_table(table, ["x"])
    assert masked["x"].isna().sum() == len(code.split(","))


def test_missing_values_accept_per_column_code():
    table = pd.DataFrame({"smoker": [0, 1, 99], "age": [70, 40, 99]})
    masked = MissingValues.parse(["smoker=99"]).mask_table(table, ["smoker", "age"])
    assert masked.isna().sum().to_dict() == {"smoker": 1, "age": 0}


def test_is_label_name_detects_batch_and_subject_columns():
    labels = ["batch", "Batch2", "scan_batch", "Sentrix_ID", "plateNo", "chip", "site", "family_id"]
    assert all(map(is_label_name, labels))
    assert not any(map(is_label_name, ["age", "years_in_study", "batch_score", "platelets"]))


def test_main_effect_centers_interacting_covariate(arthritis_store, codings):
    actual = gpumeth.ewas(arthritis_store, model="cc * age", test="cc", scale="beta")
    age, is_case = codings["age"].astype(float), codings["cc"] == "case"
    betas = gpumeth.open(arthritis_store)["beta_raw"].to_pandas()[codings.index]
    case, control = (
        np.polyfit(age[rows] - age.mean(), betas.T[rows], 1)[1] for rows in (is_case, ~is_case)
    )
    np.testing.assert_allclose(actual["effect"], case - control, atol=1e-6)


def simulate_confounding(crossover_count=4, batch_column="slide"):
    """Null probes with slide effects. Case follows slide in all but `crossover_count` of 96."""
    generator = np.random.default_rng(0)
    slide = np.arange(96) // 12
    case = (slide >= 4) ^ np.isin(np.arange(96), [0, 12, 60, 72][:crossover_count])
    m_values = 0.3 * (
        generator.normal(size=(4000, 96)) + generator.normal(size=(4000, 8))[:, slide]
    )
    return to_betas(m_values), pd.DataFrame({"case": case * 1, batch_column: slide + 1})


@pytest.mark.parametrize("name", ["slide", "plate", "geo_series", "Sentrix_ID"])
def test_ewas_adjusts_for_confounded_batch(name, caplog):
    betas, samples = simulate_confounding(batch_column=name)
    actual = gpumeth.ewas(betas, samples=samples, test="case")
    assert count_hits(actual) == 0
    assert f"case is associated with {name}" in caplog.text
    assert (actual.attrs["batches"], actual.attrs["model"]) == ([name], f"case + {name}")
    assert_same_statistics(actual, gpumeth.ewas(betas, samples=samples, test="case", batch=name))
    assert count_hits(gpumeth.ewas(betas, samples=samples, test="case", batch="none")) > 1000


@pytest.mark.parametrize("method", ["linear", "t", "wilcoxon", "permutation"])
def test_ewas_methods_adjust_for_confounded_batch(method):
    betas, samples = simulate_confounding()
    assert count_hits(gpumeth.ewas(betas, samples=samples, test="case", method=method)) == 0


def test_ewas_keeps_samples_with_missing_slide():
    betas, samples = simulate_confounding()
    samples["slide"] = samples["slide"].mask(samples["slide"] == 1)
    actual = gpumeth.ewas(betas, samples=samples, test="case")
    assert (count_hits(actual), actual.attrs["samples"]) == (0, 96)


@pytest.mark.parametrize(("crossover_count", "method"), [(0, "moderated"), (4, "ks")])
def test_ewas_unadjustable_confounding_raises(crossover_count, method):
    betas, samples = simulate_confounding(crossover_count)
    with pytest.raises(gpumeth.GpumethError, match=r'(?s)by batch:\ncase +0 +1\n.*batch="none"'):
        gpumeth.ewas(betas, samples=samples, test="case", method=method)


@pytest.mark.parametrize("design", ["balanced", "one sample per slide", "one subject per slide"])
def test_ewas_ignores_unconfounded_slides(design):
    betas, samples = simulate_confounding()
    index, subject = np.arange(96), None
    if design == "balanced":
        samples["case"] = index % 2
    elif design == "one sample per slide":
        samples["slide"] = np.maximum(index, 1)
    else:
        samples["subject"], subject = index // 2, "subject"
        samples = samples.assign(slide=index // 2, case=index // 2 % 2)
    assert gpumeth.ewas(betas, samples=samples, test="case", subject=subject).attrs["batches"] == []


@pytest.mark.parametrize("name", ["batch", "Chip_ID", "site"])
def test_numeric_batch_column_is_categorical(name):
    betas, samples = simulate_confounding(batch_column=name)
    actual = gpumeth.ewas(betas, samples=samples, model=f"case + {name}", test="case")
    assert count_hits(actual) == 0
    assert_same_statistics(actual, gpumeth.ewas(betas, samples=samples, test="case", batch=name))


def test_genotype_flag_ignores_tissue_differences(data_directory):
    directory = data_directory / "matrices/funtoonorm_HM450"
    methylated, unmethylated, samples = (
        read_table(directory / f"{name}.csv.gz")
        for name in ("methylated", "unmethylated", "samples")
    )
    betas = methylated / (methylated + unmethylated + 100)
    table = gpumeth.ewas(betas, samples=samples, test="tissue", subject="individual", batch="none")
    assert table.nsmallest(100, "log10_p")["genotype_like"].sum() <= 10


def test_ewas_sidecar_records_complete_model(arthritis_store, data_directory, tmp_path):
    cells_path, factors_path, hits_path = (
        tmp_path / f"{name}.csv" for name in ("cells", "factors", "hits")
    )
    panel = data_directory / "matrices/GSE42861_RA_HM450/blood_reference.csv.gz"
    fractions = gpumeth.cells(arthritis_store, panel=panel, out=cells_path)
    cell_types = fractions.columns.drop(["rmse", "reason"])
    gpumeth.factors(arthritis_store, method="pca", k=2, out=factors_path)
    options = {"model": "age + C(gender)", "batch": "chip", "where": "age > 20"}
    gpumeth.ewas(
        arthritis_store, test="cc", cells=cells_path, factors=factors_path, out=hits_path, **options
    )
    sidecar = json.loads((tmp_path / "hits.csv.json").read_text())
    terms = sidecar["model"].split(" + ")
    assert terms[:5] == ["age", "C(gender)", "cc", "pc1", "pc2"]
    assert set(terms[5:-1]) == set(cell_types) - {"coverage"}
    assert terms[-1] == "chip"
    expected = {"cells": str(cells_path), "factors": str(factors_path), "where": "age > 20"}
    expected |= {"contrast": "case - control", "standard_error": "auto", "layer": "beta_raw"}
    assert {name: sidecar[name] for name in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize(("column", "missing_token"), [("ageu", "unknown"), ("age9", "-999")])
def test_correct_and_factors_omit_same_samples_as_ewas(
    column, missing_token, arthritis_store, codings, cli, tmp_path
):
    store = shutil.copytree(arthritis_store, tmp_path / "store")
    where = format_nonmissing_condition(codings, column, missing_token)
    arguments = ("correct", store, "--batch", "site", "--keep", column)
    if missing_token == "-999":
        assert "has -999 in 2 samples" in cli(*arguments).err
        with pytest.raises(gpumeth.GpumethError, match="has -999 in 2 samples"):
            gpumeth.factors(store, test=column, k=2)
    result = cli(*arguments, "--missing-values", "-999")
    assert (result.code, f"with no {column}" in result.err) == (0, True)
    assert cli(*arguments).code == 0  # the layer has recorded the code
    gpumeth.correct(store, batch="site", keep="age", where=where, out="expected")
    actual, expected = read_layer(store, "beta_combat"), read_layer(store, "expected")
    pd.testing.assert_frame_equal(actual, expected, atol=1e-6)
    options = {"test": column, "missing_values": -999}
    factors = gpumeth.factors(store, k=2, **options)
    pd.testing.assert_frame_equal(factors, gpumeth.factors(store, test="age", where=where, k=2))
    assert gpumeth.ewas(store, factors=factors, **options).attrs["samples"] == len(factors)


def test_correct_rejects_dropping_samples_without_ids():
    betas, samples = simulate_confounding()
    samples["age"] = [np.nan, *range(95)]
    options = {"samples": samples, "batch": "slide", "keep": "age"}
    assert gpumeth.correct(pd.DataFrame(betas[:50]), **options).shape == (50, 95)
    with pytest.raises(gpumeth.GpumethError, match="has no sample ids"):
        gpumeth.correct(betas[:50], **options)


def test_pipeline_corrects_new_samples_without_outcome(cohort, tmp_path):
    store, is_new = tmp_path / "store", cohort.samples["slide"] == cohort.samples["slide"].iloc[0]
    pipeline = tmp_path / "pipeline.toml"
    pipeline.write_text(
        'store = "store"\n[correct]\nbatch = "slide"\nkeep = "case"\nsave = "model.npz"\n'
        "missing_values = -9\n"
    )
    for name, samples in (
        ("first", cohort.samples[~is_new]),
        ("second", cohort.samples[is_new].assign(case=np.nan)),
    ):
        cohort.betas[samples.index].to_csv(tmp_path / f"{name}.csv")
        gpumeth.import_arrays(tmp_path / f"{name}.csv", store=store, samples=samples)
        gpumeth.run_pipeline(pipeline)
        assert set(gpumeth.samples(store)["beta_combat_status"]) == {"ok"}
