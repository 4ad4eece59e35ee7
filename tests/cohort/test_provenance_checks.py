"""Data from `gpumeth.open` gets the store's checks, and stale results are detected."""

import shutil

import numpy as np
import pandas as pd
import pytest

import gpumeth

OPTIONS = {"model": "age", "test": "case"}


def assert_same_results(actual, expected):
    pd.testing.assert_frame_equal(actual[["effect", "p", "n"]], expected[["effect", "p", "n"]])


def test_opened_betas_omit_excluded_samples(cohort, cohort_store):
    gpumeth.samples(cohort_store, exclude=list(cohort.samples.index[:5]))
    expected, betas = gpumeth.ewas(cohort_store, **OPTIONS), gpumeth.open(cohort_store)["beta_raw"]
    assert expected.attrs["samples"] == 55
    assert_same_results(gpumeth.ewas(betas, **OPTIONS), expected)
    assert_same_results(gpumeth.ewas(betas, samples=cohort.samples, **OPTIONS), expected)
    table = gpumeth.samples(cohort_store)
    assert_same_results(gpumeth.ewas(betas.to_pandas(), samples=table, **OPTIONS), expected)
    assert gpumeth.embed(betas, k=2).index.equals(gpumeth.embed(cohort_store, k=2).index)


def test_opened_betas_omit_qc_failures(cohort, tmp_path):
    betas, store = cohort.betas.copy(), tmp_path / "store"
    betas.iloc[100:, 3] = np.nan
    betas.to_csv(tmp_path / "betas.csv")
    gpumeth.import_arrays(tmp_path / "betas.csv", store=store, samples=cohort.samples)
    gpumeth.qc(store, ignore="distribution,profile")
    opened_betas = gpumeth.open(store)["beta_raw"]
    assert gpumeth.ewas(opened_betas, **OPTIONS).attrs["samples"] == 59
    assert gpumeth.ewas(opened_betas, include_failed=True, **OPTIONS).attrs["samples"] == 60


def test_ewas_on_opened_corrected_layer_matches_store(cohort, cohort_store):
    gpumeth.correct(cohort_store, batch="slide", keep="case")
    gpumeth.correct(cohort_store, layer="beta_combat", method="quantile")
    expected = gpumeth.ewas(cohort_store, batch="slide", **OPTIONS)
    for layer in ("beta_combat", "beta_quantile"):
        betas = gpumeth.open(cohort_store)[layer]
        assert_same_results(gpumeth.ewas(betas, **OPTIONS), expected)
        samples = cohort.samples[["case", "age"]]
        assert_same_results(gpumeth.ewas(betas.T, samples=samples, **OPTIONS), expected)
        with pytest.raises(gpumeth.GpumethError, match="corrected for batches"):
            gpumeth.ewas(betas.copy(data=betas.to_numpy() * 0.9), **OPTIONS)
    betas = betas.load()
    shutil.rmtree(cohort_store)
    with pytest.raises(gpumeth.GpumethError, match="corrected for batches"):
        gpumeth.ewas(betas, **OPTIONS)


def test_in_memory_quantile_keeps_correction_provenance(cohort):
    corrected = gpumeth.correct(cohort.betas, samples=cohort.samples, batch="slide", keep="case")
    normalized = gpumeth.correct(corrected, method="quantile")
    with pytest.raises(gpumeth.GpumethError, match="corrected for batches"):
        gpumeth.ewas(normalized, samples=cohort.samples, **OPTIONS)


def test_ewas_on_opened_betas_rejects_stale_factors(cohort, cohort_store):
    factors = gpumeth.factors(cohort_store, k=2, **OPTIONS)
    gpumeth.samples(cohort_store, update=cohort.samples[["age"]] + 1)
    with pytest.raises(gpumeth.GpumethError, match="is stale"):
        gpumeth.ewas(gpumeth.open(cohort_store)["beta_raw"], factors=factors, **OPTIONS)


def test_ewas_marks_factors_without_sidecar_unchecked(cohort_store, tmp_path, caplog):
    gpumeth.factors(cohort_store, k=2, out=tmp_path / "factors.csv", **OPTIONS)
    result_with_sidecar = gpumeth.ewas(cohort_store, factors=tmp_path / "factors.csv", **OPTIONS)
    assert "unchecked_tables" not in result_with_sidecar.attrs
    copy_path = shutil.copy(tmp_path / "factors.csv", tmp_path / "copy.csv")
    actual = gpumeth.ewas(cohort_store, factors=copy_path, **OPTIONS)
    assert actual.attrs["unchecked_tables"] == [str(copy_path)]
    assert f"{copy_path} is unchecked" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("change", ["none", "sheet", "exclusion", "other store", "no sidecar"])
def test_report_marks_stale_and_unchecked_results(change, cohort, cohort_store, tmp_path):
    results = [tmp_path / f"{name}.csv" for name in ("hits", "factors", "coordinates")]
    gpumeth.ewas(cohort_store, out=results[0], **OPTIONS)
    gpumeth.factors(cohort_store, k=2, out=results[1], **OPTIONS)
    gpumeth.embed(cohort_store, k=2, out=results[2])
    store = cohort_store
    if change == "sheet":
        gpumeth.samples(store, update=cohort.samples[["age"]] + 1)
    elif change == "exclusion":
        gpumeth.samples(store, exclude=[cohort.samples.index[0]])
    elif change == "other store":
        (1 - cohort.betas).to_csv(tmp_path / "other.csv")
        store = tmp_path / "other"
        gpumeth.import_arrays(tmp_path / "other.csv", store=store, samples=cohort.samples)
    elif change == "no sidecar":
        (tmp_path / "hits.csv.json").unlink()
    html = gpumeth.report(store, results=results, out=tmp_path / "report.html").read_text()
    stale_count = {"sheet": 2, "exclusion": 2, "other store": 3}.get(change, 0)
    assert html.count("This table is stale") == stale_count
    assert html.count("This table is unchecked") == (change == "no sidecar")


@pytest.mark.slow
def test_report_marks_result_stale_after_layer_rebuild(cohort_store, tmp_path):
    gpumeth.correct(cohort_store, batch="slide", keep="case", out="adjusted")
    hits = gpumeth.ewas(cohort_store, layer="adjusted", **OPTIONS)
    gpumeth.correct(cohort_store, method="quantile", out="adjusted", overwrite=True)
    html = gpumeth.report(cohort_store, results=hits, out=tmp_path / "report.html").read_text()
    assert "This table is stale" in html
