"""A saved model corrects new samples without reading their `--keep` columns."""

import numpy as np
import pandas as pd
import pytest

import gpumeth
from bench.saved_model import (
    compute_auc,
    compute_slide_offset,
    convert_to_m,
    load_blood,
    measure_split,
    select_held_out,
    simulate_labels,
)
from support import ROOT, assert_same_values, read_layer, to_betas, to_m_values

SAVED_OPTIONS = [
    {},
    {"protect": False},
    {"mean_only": True},
    {"prior": "nonparametric"},
    {"reference": "5299128006"},
]


@pytest.fixture(scope="module")
def blood_dataset(data_directory):
    """Betas, samples, and a mask of the samples on the last six slides."""
    betas, samples = load_blood(data_directory / "matrices")
    return betas, samples, samples["slide"].isin(sorted(samples["slide"].unique())[11:])


@pytest.mark.slow
@pytest.mark.parametrize("is_balanced", [True, False])
def test_random_labels_give_chance_auc_on_new_slides(is_balanced, blood_dataset, tmp_path):
    """Follow the reference tutorial, with the new samples' labels present in the store."""
    betas, samples, _ = blood_dataset
    aucs = []
    for seed in range(6):
        rng, directory = np.random.default_rng(seed), tmp_path / str(seed)
        labels = simulate_labels(samples["slide"], rng, is_balanced=is_balanced)
        sheet, is_new = samples.assign(case=labels), select_held_out(samples["slide"], rng)
        store, model_path = directory / "lab.zarr", directory / "model.npz"
        directory.mkdir()
        betas.loc[:, ~is_new].to_csv(directory / "first.csv")
        betas.loc[:, is_new].to_csv(directory / "new.csv")
        gpumeth.import_arrays(directory / "first.csv", store=store, samples=sheet)
        gpumeth.correct(store, batch="slide", keep="case + age_z", save=model_path)
        gpumeth.import_arrays(directory / "new.csv", store=store, samples=sheet)
        gpumeth.correct(store, apply=model_path)
        corrected = read_layer(store, "beta_combat")[betas.columns]
        aucs.append(compute_auc(corrected.loc[:, ~is_new], corrected.loc[:, is_new], sheet["case"]))
    assert abs(np.mean(aucs) - 0.5) < 0.08  # 2.5 standard errors of six splits


@pytest.mark.slow
@pytest.mark.parametrize("options", SAVED_OPTIONS, ids=str)
def test_apply_ignores_labels_and_removes_slide_effect(options, blood_dataset, tmp_path):
    betas, samples, is_new = blood_dataset
    model_path, new_betas = tmp_path / "m.npz", betas.loc[:, is_new]
    arguments = {"samples": samples, "batch": "slide", "keep": "case * age_z", "save": model_path}
    training = gpumeth.correct(betas.loc[:, ~is_new], **arguments, **options)
    codes, slides = pd.factorize(samples.loc[is_new, "slide"])
    shifts = np.random.default_rng(1).normal(0.2, 0.4, (len(betas), len(slides)))
    shifted = to_betas(convert_to_m(new_betas).T + shifts[:, codes])
    actual = gpumeth.correct(shifted, samples=samples[["slide"]], apply=model_path)
    for sheet in (samples, samples.assign(case="unknown", age_z=np.nan)):
        assert_same_values(gpumeth.correct(shifted, samples=sheet, apply=model_path), actual)
    before, after = (compute_slide_offset(training, v, samples) for v in (shifted, actual))
    assert after < 0.1 * before
    assert compute_auc(training, actual, samples["case"]) > 0.7


def test_apply_preserves_signal_in_any_batching(blood_dataset):
    betas, samples, is_new = blood_dataset
    metrics = measure_split(betas, samples, is_new)
    for name in ("by slide", "one by one", "cases and controls apart"):
        assert metrics["AUC", name] > metrics["AUC", "uncorrected"] - 0.05 > 0.65
        assert metrics["slide offset", name] < metrics["slide offset", "uncorrected"]


@pytest.mark.parametrize("protect", [True, False])
def test_apply_corrects_one_array_without_sample_columns(protect, blood_dataset, device, tmp_path):
    betas, samples, is_new = blood_dataset
    model_path, array = tmp_path / "m.npz", betas.loc[:, is_new].iloc[:, :1]
    options = {"batch": "slide", "keep": "case", "protect": protect, "save": model_path}
    training = gpumeth.correct(betas.loc[:, ~is_new], samples=samples, **options)
    expected = gpumeth.correct(array, apply=model_path, device="cpu")
    actual = gpumeth.correct(to_betas(to_m_values(array) + 0.5), apply=model_path, device=device)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    before, after = (
        (to_m_values(v).iloc[:, 0] - to_m_values(training).mean(axis=1)) for v in (array, actual)
    )
    assert before.corr(after) > 0.9 and after.std() > 0.8 * before.std()


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["sex", "case"])
def test_apply_preserves_sex_effect_without_sex_column(keep, blood_dataset, device, tmp_path):
    betas, samples, is_new = blood_dataset
    is_female, is_on_x = np.arange(len(samples)) % 2 == 0, np.arange(len(betas)) < 100
    effects = np.random.default_rng(1).normal(0, 1, len(betas)) * is_on_x
    betas = to_betas(convert_to_m(betas).T + np.outer(effects, is_female))
    samples = samples.assign(sex=np.where(is_female, "F", "M"))
    annotation = pd.DataFrame({"chr": np.where(is_on_x, "X", "1")}, betas.index)
    options = {"batch": "slide", "keep": keep, "annotation": annotation, "save": tmp_path / "m"}
    training = gpumeth.correct(betas.loc[:, ~is_new], samples=samples, **options)
    for is_selected in (is_female, ~is_female):  # new slides of one sex
        new_betas, options = betas.loc[:, is_new & is_selected], {"apply": tmp_path / "m"}
        actual = gpumeth.correct(new_betas, samples=samples[["slide"]], device=device, **options)
        with_sex = gpumeth.correct(new_betas, samples=samples, device=device, **options)
        assert_same_values(with_sex, actual)
        expected = to_m_values(training.loc[:, is_selected[~is_new]]).mean(axis=1)
        assert (to_m_values(actual).mean(axis=1) - expected)[is_on_x].abs().mean() < 0.05


def test_applied_values_ignore_later_label_updates(cohort, cohort_store, tmp_path):
    model_path, is_new = tmp_path / "m.npz", cohort.samples["slide"] == "slide2"
    gpumeth.correct(
        cohort_store, batch="slide", keep="case", where="slide != 'slide2'", save=model_path
    )
    gpumeth.correct(cohort_store, apply=model_path, where="slide == 'slide2'")
    expected = read_layer(cohort_store, "beta_combat")
    gpumeth.samples(cohort_store, update=1 - cohort.samples.loc[is_new, ["case"]])
    gpumeth.correct(cohort_store)
    assert_same_values(read_layer(cohort_store, "beta_combat"), expected)


@pytest.mark.slow
def test_stale_layer_refit_excludes_applied_samples(study, tmp_path):
    model_path, store, new_ids = tmp_path / "m.npz", study.normalized_store, study.ids[-3:]
    options = {"batch": "sex", "keep": "case", "where": f"sample_id not in {new_ids}"}
    gpumeth.correct(store, save=model_path, **options)
    gpumeth.correct(store, apply=model_path, where="age > 0")
    gpumeth.normalize(store, method="noob", overwrite=True)
    gpumeth.correct(store, save=model_path, overwrite=True)
    expected = gpumeth.correct(gpumeth.open(store)["beta"].sel(sample=new_ids), apply=model_path)
    np.testing.assert_allclose(read_layer(store, "beta_combat")[new_ids], expected, atol=1e-6)


def test_apply_supports_version_0_4_model(blood_dataset, tmp_path):
    betas, samples, is_new = blood_dataset
    betas, model_path = betas[:300], tmp_path / "m.npz"
    options = {"batch": "slide", "keep": "case + age_z", "save": model_path}
    gpumeth.correct(betas.loc[:, ~is_new], samples=samples, **options)
    actual, expected = (
        gpumeth.correct(betas.loc[:, is_new], samples=samples[["slide"]], apply=path)
        for path in (ROOT / "tests/stores/combat_model_0.4.npz", model_path)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
