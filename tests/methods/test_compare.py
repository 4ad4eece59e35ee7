"""`compare` against reference implementations of its metrics."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import gpumeth
from gpumeth.methods.evaluation import ComparisonOptions, _is_training
from support import read_layer, read_table


@pytest.mark.slow
def test_compare_metrics_match_reference(cohort, device, tmp_path):
    store, samples, betas = tmp_path / "s", cohort.samples.copy(), cohort.betas_nan
    samples["subject"] = [f"p{n // 3}" if n < 30 else "" for n in range(60)]
    gpumeth.import_arrays(cohort.directory / "betas_nan.csv.gz", store=store, samples=samples)
    gpumeth.correct(store, batch="slide", keep="case + age", protect=False)
    annotation = pd.DataFrame({"chr": 1, "pos": np.cumsum([500, 4, 10] * 500)}, betas.index)
    options = {"replicates": "subject", "case": "case", "age": "age", "annotation": annotation}
    table = gpumeth.compare(store, batch="slide", keep="case + age", device=device, **options)
    assert list(table.index) == ["beta_raw", "beta_combat"]
    actual, betas = table.loc["beta_raw"], betas[samples.index]

    variance = betas.iloc[:, :30].T.groupby(samples["subject"]).var().mean().mean()
    assert actual["replicate_variance"] == pytest.approx(variance, 1e-5)
    differences = np.abs(betas[::3].to_numpy() - betas[1::3].to_numpy())
    mean_difference = np.nanmean(differences, axis=0).mean()
    assert actual["adjacent_difference"] == pytest.approx(mean_difference, 1e-5)

    fits = [stats.pearsonr(x.dropna(), samples["age"][x.notna()]) for _, x in betas.iterrows()]
    r, p = np.array(fits).T
    assert actual["age_probes"] == (stats.false_discovery_control(p) <= 0.05).sum()
    assert actual["age_correlation"] == pytest.approx(np.sort(np.abs(r))[-15:].mean(), 1e-5)

    is_training = _is_training(samples, ComparisonOptions(case="case"))
    is_case = samples["case"].to_numpy() == 1
    assert abs(is_training[is_case].mean() - 2 / 3) < 0.02
    assert (pd.Series(is_training).groupby(samples["slide"].to_numpy()).nunique() > 1).sum() <= 2
    training_p, test_p = (
        stats.ttest_ind(
            betas.loc[:, is_in_split & is_case],
            betas.loc[:, is_in_split & ~is_case],
            axis=1,
            nan_policy="omit",
        )[1]
        for is_in_split in (is_training, ~is_training)
    )
    hits = (stats.false_discovery_control(training_p) <= 0.05) | (stats.rankdata(training_p) <= 15)
    assert actual["case_auc"] == pytest.approx(roc_auc_score(hits, -test_p), 1e-5)

    change = read_layer(store, "beta_combat") - read_layer(store, "beta_raw")
    ranges = change.max(axis=1) - change.min(axis=1)
    assert actual["batch_difference"] == pytest.approx(ranges.median(), 1e-4)
    assert actual["batch_high"] == pytest.approx((ranges > 0.1).mean(), abs=1e-3)
    assert table.loc["beta_combat", "batch_difference"] < actual["batch_difference"]


def test_compare_command_reports_reduced_slide_effect(study, cli, tmp_path):
    command = ("compare", study.normalized_store, "--out", tmp_path / "layers.csv")
    assert "give --keep none" in cli(*command, "--batch", "slide").err
    assert "two groups of 6 or more" in cli(*command, "--case", "position").err
    assert "occurs in two or more samples" in cli(*command, "--replicates", "import_file").err
    assert "batch_high" in cli(*command, "--batch", "slide", "--keep", "none").out
    batch_differences = read_table(tmp_path / "layers.csv")["batch_difference"]
    assert batch_differences["beta"] < batch_differences["beta_raw"]
