"""Quality control of samples imported as betas: real ones pass, and corrupted ones fail."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumeth
from gpumeth.methods.quality_control.betas import correlate_rows
from gpumeth.methods.quality_control.reference_probes import find_profile_probes, parse_cpg_numbers
from support import read_layer, read_table

BETA_TABLES = {
    "27k": "Horvath_example55_HM27_betas.csv.gz",
    "chr18 and chr21": "GSE199057_colon_EPICv1/betas.csv.gz",
    "3000 probes": "GSE42861_RA_HM450/betas.csv.gz",
    "1000 probes": "HNSCC_blood_HM27/betas.csv.gz",
    "melon": "melon_HM450/betas.csv.gz",
}


def run_qc_on_betas(betas, directory, device="cpu", **options):
    betas.rename_axis("probe_id").to_parquet(directory / "betas.parquet")
    gpumeth.import_arrays(directory / "betas.parquet", store=directory / "s", **options)
    return gpumeth.qc(directory / "s", device=device)


def add_corrupted_samples(betas):
    rng, first_sample = np.random.default_rng(1), betas.iloc[:, 0].to_numpy()
    return betas.copy().assign(
        shuffled=rng.permutation(first_sample),
        uniform=rng.random(len(first_sample)),
        normal=rng.normal(0.5, 0.1, len(first_sample)).clip(0, 1),
        incomplete=np.where(rng.random(len(first_sample)) < 0.9, np.nan, first_sample),
        constant=0.5,
    )


def assert_only_corrupted_samples_fail(table):
    reasons = table["reasons"][~table["passed"]]
    assert set(reasons.index) == {"shuffled", "uniform", "normal", "incomplete", "constant"}
    assert reasons[["shuffled", "uniform", "normal"]].str.contains("atypical").all()
    assert reasons["incomplete"].startswith("many values are missing")
    assert reasons["constant"] == "betas are constant (0.50)"


def read_idat_betas(idats, manifest, directory):
    gpumeth.import_arrays(idats, store=directory / "idat", manifest=manifest)
    return read_layer(directory / "idat", "beta_raw")


@pytest.fixture(scope="module")
def placenta_blood_signals(data_directory):
    directory = data_directory / "matrices/funtoonorm_HM450"
    meth, unmeth = (read_table(directory / f"{n}.csv.gz") for n in ("methylated", "unmethylated"))
    return meth, unmeth, read_table(directory / "samples.csv.gz")["tissue"] == "placenta"


@pytest.mark.slow
@pytest.mark.parametrize("name", BETA_TABLES)
def test_qc_fails_only_corrupted_betas(name, data_directory, tmp_path):
    betas = add_corrupted_samples(read_table(data_directory / "matrices" / BETA_TABLES[name]))
    assert_only_corrupted_samples_fail(run_qc_on_betas(betas, tmp_path))


@pytest.mark.slow
def test_beta_metrics_match_numpy(data_directory, tmp_path, device):
    betas = read_table(data_directory / "matrices" / BETA_TABLES["27k"])
    table = run_qc_on_betas(betas, tmp_path, device)
    median_profile = read_table(data_directory / "references/sesame_450k_median.csv.gz")["median"]
    np.testing.assert_allclose(
        table["profile_correlation"], betas.corrwith(median_profile), atol=0.02
    )
    np.testing.assert_allclose(table["missing"], betas.isna().mean(), atol=1e-12)
    np.testing.assert_allclose(table["beta_mean"], betas.mean(), atol=0.01)
    np.testing.assert_allclose(table["beta_sd"], betas.std(), atol=0.01)
    cohort_correlation = betas.corrwith(betas.mean(axis=1))
    np.testing.assert_allclose(table["cohort_correlation"], cohort_correlation, atol=0.02)
    bimodality = (betas < 0.1).mean() / (((betas >= 0.35) & (betas < 0.65)).mean() / 3)
    np.testing.assert_allclose(table["bimodality"], bimodality, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["HM450", "EPIC", "EPICv2"])
def test_qc_calls_sex_from_betas_of_real_arrays(platform, data_directory, tmp_path):
    thinned_directory = data_directory / "real/thinned"
    manifest = thinned_directory / f"{platform}.thinned_manifest.csv.gz"
    betas = read_idat_betas(thinned_directory / platform, manifest, tmp_path)
    samples = read_table(data_directory / "real/samples.csv")
    recorded_sex = samples["sex"].reindex(betas.columns).dropna()
    sheet = recorded_sex.copy()
    sheet.iloc[0] = {"F": "M", "M": "F"}[sheet.iloc[0]]
    options = {"manifest": manifest} if platform == "EPICv2" else {}
    sheet = sheet.rename_axis("sample_id").reset_index()
    table = run_qc_on_betas(betas, tmp_path, samples=sheet, **options)
    assert table["sex"][recorded_sex.index].to_dict() == recorded_sex.to_dict()
    assert list(table.index[~table["passed"]]) == [recorded_sex.index[0]]


@pytest.mark.slow
def test_qc_sex_from_placental_betas_matches_signals(
    placenta_blood_signals, data_directory, tmp_path
):
    meth, unmeth, _ = placenta_blood_signals
    design = read_table(data_directory / "manifests/HM450.design.csv.gz")
    chromosome = design["chr_hg19"].reindex(meth.index)
    x, y = ((meth + unmeth)[chromosome.str.endswith(c, na=False)].median() for c in "XY")
    table = run_qc_on_betas(meth / (meth + unmeth), tmp_path)
    assert table["passed"].all()
    is_called = table["sex"] != "unclear"
    assert is_called.sum() >= 68
    assert (table["sex"] == np.where(y > 0.5 * x, "M", "F"))[is_called].all()


def test_qc_passes_tissue_specific_probe_subset(placenta_blood_signals, tmp_path):
    meth, unmeth, is_placenta = placenta_blood_signals
    betas = meth / (meth + unmeth)
    betas = betas.loc[betas.var(axis=1).nlargest(1000).index]
    table = run_qc_on_betas(add_corrupted_samples(betas), tmp_path)
    assert (table["profile_correlation"][is_placenta.index[is_placenta]] < 0.25).any()
    assert_only_corrupted_samples_fail(table)


def test_qc_notes_tissue_outlier_without_failing(placenta_blood_signals, tmp_path):
    meth, unmeth, is_placenta = placenta_blood_signals
    placenta = is_placenta.idxmax()
    ids = [placenta, *is_placenta.index[~is_placenta][:12]]
    table = run_qc_on_betas((meth / (meth + unmeth))[ids], tmp_path)
    assert table["passed"].all()
    assert list(table.index[table["notes"].str.contains("outlier")]) == [placenta]


def test_qc_passes_titrations_and_notes_standards(data_directory, hm27_manifest, tmp_path):
    betas = read_idat_betas(data_directory / "idat/HM27_titration", hm27_manifest, tmp_path)
    methylated = np.random.default_rng(1).beta(18, 2, len(betas))
    betas = betas.assign(methylated=methylated, unmethylated=1 - methylated)
    table = run_qc_on_betas(betas, tmp_path)
    assert table["passed"].all()
    is_standard = table["notes"].str.contains("methylation standard")
    assert list(table.index[is_standard]) == ["methylated", "unmethylated"]
    assert set(table["sex"]) == {"M", ""}


@pytest.mark.slow
def test_qc_checks_mouse_betas_by_replicate_probes(data_directory, tmp_path):
    manifest = data_directory / "manifests/MM285.ordering.tsv.gz"
    betas = read_idat_betas(data_directory / "real/idat/MM285", manifest, tmp_path)
    table = run_qc_on_betas(add_corrupted_samples(betas), tmp_path)
    assert_only_corrupted_samples_fail(table)
    assert table["reasons"][["uniform", "normal"]].str.contains("not bimodal").all()
    assert table["sex"].iloc[0] == ""


def test_qc_counts_missing_values_within_each_table(data_directory, tmp_path):
    full_table = read_table(data_directory / "matrices" / BETA_TABLES["27k"]).iloc[:, :2]
    subset = read_table(data_directory / "matrices" / BETA_TABLES["1000 probes"]).iloc[:, :2]
    subset["incomplete"] = subset.iloc[:, 0].where(np.arange(1000) % 10 == 0)
    for name, table in {"full": full_table, "subset": subset}.items():
        table.rename_axis("probe_id").to_csv(tmp_path / f"{name}.csv")
    gpumeth.import_arrays([tmp_path / "full.csv", tmp_path / "subset.csv"], store=tmp_path / "s")
    table = gpumeth.qc(tmp_path / "s")
    failures = table["reasons"][~table["passed"]].to_dict()
    assert failures == {"incomplete": "many values are missing (90.0% of probes)"}
    assert table["notes"][subset.columns[:2]].str.contains("few of the store's probes").all()


def test_qc_fails_shuffled_signals(placenta_blood_signals, tmp_path):
    order = np.random.default_rng(1).permutation(20_000)
    for name, signals in zip(("meth", "unmeth"), placenta_blood_signals, strict=False):
        table = signals.iloc[:, :3].assign(shuffled=signals.iloc[order, 0].to_numpy())
        table.to_csv(tmp_path / f"{name}.csv")
    tables = {name: tmp_path / f"{name}.csv" for name in ("meth", "unmeth")}
    gpumeth.import_arrays(store=tmp_path / "s", **tables)
    table = gpumeth.qc(tmp_path / "s")
    assert list(table.index[table["reasons"].str.contains("atypical")]) == ["shuffled"]
    assert gpumeth.qc(tmp_path / "s", ignore="profile")["passed"].all()


def test_run_reports_skipped_qc_checks(data_directory, enabled_reports, cli, tmp_path):
    path = data_directory / "matrices" / BETA_TABLES["27k"]
    result = cli("run", path, "--store", tmp_path / "s.zarr")
    expected_message = (
        "Not checked in 16 samples: detection (no detection p-values), beads (no bead counts)"
    )
    assert expected_message in result.err
    assert "sex (no recorded sex was found to compare)" in result.err
    report_html = (tmp_path / "s.report.html").read_text()
    assert expected_message in report_html
    assert (
        "checked in every sample: missing values, the distribution of betas, agreement"
        in report_html
    )
    assert (
        "not checked: detection, bead counts, intensity, dye bias, bisulphite conversion"
        in report_html
    )
    skipped_checks = "detection, beads, intensity, dye, conversion, specificity, sex, identity"
    assert (gpumeth.samples(tmp_path / "s.zarr")["qc_not_checked"] == skipped_checks).all()


def test_profile_matches_published_medians(data_directory):
    expected = read_table(data_directory / "references/sesame_450k_median.csv.gz")["median"]
    rows, betas = find_profile_probes(parse_cpg_numbers(expected.index))
    assert len(rows) > 60_000
    np.testing.assert_allclose(betas, expected.iloc[rows], atol=0.0501)


def test_parse_cpg_numbers_ignores_other_ids():
    ids = ["cg00000029", "cg25324105_BC11", "rs10033147", "ch.1.2F", "cg", "cgé1234567", "", "cg-1"]
    assert parse_cpg_numbers(pd.Index(ids)).tolist() == [29, 25324105, *[-1] * 6]


@given(seed=st.integers(0, 2**16), missing_fraction=st.floats(0, 0.7))
def test_correlate_rows_matches_pandas(seed, missing_fraction):
    rng = np.random.default_rng(seed)
    values = (rng.random((4, 200)) + rng.random(200)).astype(np.float32)
    values[rng.random(values.shape) < missing_fraction] = np.nan
    expected = pd.DataFrame(values.T).corr(min_periods=50)[0]
    np.testing.assert_allclose(correlate_rows(values, values[0]), expected, atol=1e-5)
