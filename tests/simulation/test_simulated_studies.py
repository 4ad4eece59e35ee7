"""The simulated studies, and a small seeded run of each paper's comparison."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpumeth
from bench.papers import batches, ewasher, factors, filters, gmqn, six_tests
from bench.papers.scores import compute_ranking_auc, get_informative_mask, get_sample_table
from support import ROOT, read_table, snapshot_files

STUDY_TYPES = ("subtypes", "batches", "groups", "mixtures", "replicates")
SMALL_STUDY_OPTIONS = {"probes": 1000, "samples": 14}


def get_first_layer(study):
    return next(iter(study.values()))


@pytest.mark.slow
@pytest.mark.parametrize("study_type", STUDY_TYPES)
def test_simulate_writes_store_and_ground_truth(study_type, cli, tmp_path):
    store, study = tmp_path / "store", gpumeth.simulate(study_type, **SMALL_STUDY_OPTIONS)
    command = ("simulate", study_type, "--probes", 1000, "--samples", 14, "--store", store)
    for _ in range(2):
        result = cli(*command, "--truth", tmp_path / "truth.csv")
        assert result.code == 0 and "14 simulated arrays" in result.out
    dataset = gpumeth.open(store)
    for name in study.variables:
        np.testing.assert_array_equal(dataset[name], study[name], err_msg=name)
    is_informative = read_table(tmp_path / "truth.csv")["probe_informative"]
    assert (
        is_informative.any() and is_informative.to_dict() == get_informative_mask(study).to_dict()
    )
    snapshot, conflicting_result = snapshot_files(store), cli(*command, "--draw", 2)
    assert conflicting_result.code == 2 and "already holds other data" in conflicting_result.err
    assert snapshot_files(store) == snapshot


@pytest.mark.parametrize("study_type", STUDY_TYPES)
def test_simulate_is_deterministic_per_seed_and_draw(study_type):
    baseline, repeated, second_draw, reseeded = (
        gpumeth.simulate(study_type, **SMALL_STUDY_OPTIONS, **overrides)
        for overrides in ({}, {}, {"draw": 2}, {"seed": 2})
    )
    xr.testing.assert_identical(baseline, repeated)
    for variant in (second_draw, reseeded):
        assert (
            get_first_layer(baseline).to_numpy() != get_first_layer(variant).to_numpy()
        ).mean() > 0.5
    fixed_variables = {"batches": "probe_batch_effect", "mixtures": "probe_beta_type1"}
    fixed_variables |= {"replicates": "probe_age_effect", "subtypes": "probe_mean_a"}
    if study_type in fixed_variables:
        is_null = ~get_informative_mask(baseline)
        name = fixed_variables[study_type]
        assert baseline[name].to_series()[is_null].equals(second_draw[name].to_series()[is_null])


_PROFILES = pd.DataFrame({"x": [0.1, 0.9], "y": [0.8, 0.2]}, ["cg00000001", "cg00000002"])
_FRACTIONS = pd.DataFrame({"case": [0, 1], "x": [0.5, 0.2], "y": [0.5, 0.8]}, ["one", "two"])
_PROFILE_OPTIONS = {"profiles": _PROFILES}


@pytest.mark.parametrize(
    ("study_type", "options", "expected_message"),
    [
        ("tumours", {}, "KIND cannot be"),
        ("arrays", {"scenario": "1a"}, "`scenario` does not apply to arrays"),
        ("groups", {"idat": "idats"}, "`idat` does not apply to groups"),
        ("groups", {"samples": 3}, "`samples` cannot be 3"),
        ("groups", {"draw": 0}, "`draw` cannot be 0"),
        ("groups", {"informative": 10}, "`informative` cannot be 10"),
        ("groups", {"probes": 10**6, "samples": 10**4, "memory": "1GB"}, "Raise `memory`"),
        ("batches", {"scenario": "6"}, "`scenario` cannot be '6'"),
        ("subtypes", {"largest_effect": 0.001}, "within `largest_effect=0.001`"),
        ("subtypes", _PROFILE_OPTIONS, "needs one column each of mean_a"),
        ("mixtures", {"affected": "Gran"}, "Choose from: type1"),
        ("mixtures", {"noise": float("nan")}, "`noise` cannot be nan"),
        ("mixtures", {"profiles": 100 * _PROFILES}, "betas are in"),
        ("mixtures", _PROFILE_OPTIONS | {"probes": 50}, "`profiles` determines the probes"),
        ("mixtures", {"fractions": _FRACTIONS}, "Missing: type1"),
        ("mixtures", _PROFILE_OPTIONS | {"fractions": _FRACTIONS.assign(case=2)}, "both 0 and 1"),
        (
            "mixtures",
            _PROFILE_OPTIONS | {"fractions": _FRACTIONS.assign(x=-1)},
            "negative fraction",
        ),
        ("replicates", {"probes": 500}, "`probes` cannot be 500"),
    ],
)
def test_simulate_rejects_invalid_options(study_type, options, expected_message):
    with pytest.raises(gpumeth.GpumethError, match=re.escape(expected_message)):
        gpumeth.simulate(study_type, **options)


def test_simulate_cli_requires_store(cli):
    result = cli("simulate", "batches")
    assert result.code == 2 and "--store" in result.err


def test_simulation_docs_example_reports_power(capsys):
    page = (ROOT / "docs/guide/simulation.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(examples) == 1
    exec(examples[0], namespace := {})
    hits, truth = namespace["hits"], namespace["truth"]
    assert (len(hits), truth.sum()) == (1000, 50)
    power = (hits["fdr"][truth] <= 0.05).mean()
    assert power > 0.5 and capsys.readouterr().out == f"power {power}\n"


def test_subtypes_match_profile_moments():
    moments = {"mean_a": 0.3, "sd_a": 0.05, "mean_b": 0.6, "sd_b": 0.1}
    profiles = pd.DataFrame(moments, [f"cg{number:08}" for number in range(100)])
    study = gpumeth.simulate("subtypes", profiles=profiles, probes=100, samples=1000, share=0.3)
    is_subtype_b = study["subtype"] == "b"
    is_affected = (study["probe_informative"] & is_subtype_b).to_numpy()
    assert (is_subtype_b.sum(), get_informative_mask(study).sum()) == (300, 10)
    for name, mask in (("a", ~is_affected), ("b", is_affected)):
        values = study["beta_raw"].to_numpy()[mask]
        expected = moments[f"mean_{name}"], moments[f"sd_{name}"]
        assert (values.mean(), values.std()) == pytest.approx(expected, abs=0.005)


def test_gof_filters_outperform_sd_on_subtypes(data_directory):
    profiles = filters.load_profiles(data_directory)[filters.COLON]
    study = gpumeth.simulate("subtypes", profiles=profiles, largest_effect=1)
    ranks = filters.rank_probes(study)
    auc = ranks.apply(compute_ranking_auc, truth=get_informative_mask(study))
    # Under the null, the AUC has a standard error of 0.02.
    assert auc[["tm-gof", "tq-gof"]].min() > 0.58
    assert auc[["sd-b", "mad", "dip"]].between(0.44, 0.57).all()
    assert filters.compute_misclassification(study, ranks["tm-gof"], 100) < 0.05
    assert filters.compute_misclassification(study, ranks["sd-b"], 100) > 0.4


def test_batch_scenarios_match_published_correlations():
    assert len(batches.SCENARIOS) == 22
    for scenario, expected in batches.PAPER_CORRELATIONS.items():
        study = gpumeth.simulate("batches", scenario=scenario, probes=10, samples=20_000)
        assert batches.compute_correlation(study, scenario) == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_ruv_outperforms_sva_on_confounded_batch():
    scores = batches.score_scenarios([("0", True), ("1", True), ("1f", True)], 1)
    null, unconfounded, confounded = (
        scenario_scores.set_index("method") for _, scenario_scores in scores.groupby("scenario")
    )
    assert null.loc[["SVA", "ISVA", "RUV-2", "RUV-4"], "false_positives"].between(0.03, 0.07).all()
    assert (unconfounded["specificity"] > 0.97).all()
    sensitivity = unconfounded["sensitivity"]
    assert (
        sensitivity["none"]
        < sensitivity["batch term"]
        < min(sensitivity["SVA"], sensitivity["RUV-4"])
    )
    assert (confounded.loc[["none", "SVA", "ISVA"], "specificity"] < 0.3).all()
    assert (confounded.loc[["ComBat, default", "RUV-2", "RUV-4"], "specificity"] > 0.99).all()
    assert confounded.loc["ComBat", "specificity"] < 0.97
    default_scores = batches.score_scenarios([("1f", True)], 1, factors.run_analyses).set_index(
        "method"
    )
    assert (default_scores.loc[["RUV-4", "batch term and SVA"], "specificity"] > 0.99).all()


def test_benchmark_combat_matches_corrected_store(tmp_path):
    store = tmp_path / "store"
    study = gpumeth.simulate("batches", scenario="1e", probes=500, samples=60, store=store)
    gpumeth.correct(store, method="quantile")
    gpumeth.correct(store, layer="beta_quantile", batch="batch", keep="exposure + covariate")
    options = {"test": "exposure", "model": "covariate", "standard_error": "model"}
    expected = gpumeth.ewas(store, layer="beta_combat", **options)
    actual = next(
        result for name, result in batches.run_analyses(study) if name == "ComBat, default"
    )
    np.testing.assert_allclose(actual["p"], expected["p"], rtol=1e-3)


def compute_mean_scores(is_correlated, group_size, informative_fraction):
    replicate_scores = (
        six_tests.score_replicate(
            is_correlated, group_size, informative_fraction, replicate, ["beta"]
        )
        for replicate in (1, 2, 3)
    )
    table = pd.DataFrame(row for scores in replicate_scores for row in scores)
    return table.groupby("test").mean(numeric_only=True)


@pytest.mark.slow
def test_moderated_t_gains_power_only_in_small_groups():
    small_group_scores, large_group_scores = (
        compute_mean_scores(False, group_size, 0.25) for group_size in (3, 24)
    )
    assert (small_group_scores.loc[["wilcoxon", "ks", "permutation"], "discoveries"] == 0).all()
    assert small_group_scores.loc["moderated", "power"] > small_group_scores.loc["t", "power"] + 0.3
    assert (large_group_scores.drop(["bumps", "bumps, q"])["power"] > 0.95).all()
    assert max(small_group_scores["fdr"].max(), large_group_scores["fdr"].max()) < 0.07
    assert compute_mean_scores(True, 3, 0.01).loc["t", "fdr"] > 0.5


def test_mixtures_match_input_profiles_and_fractions():
    design = {"fractions": _FRACTIONS, "noise": 0, "informative": 1, "affected": "x"}
    betas = gpumeth.simulate("mixtures", **_PROFILE_OPTIONS, **design)["beta_raw"].to_pandas()
    expected = [[0.45, 0.2 * 0.2 + 0.8 * 0.8], [0.55, 0.2 * 0.8 + 0.8 * 0.2]]
    np.testing.assert_allclose(betas.loc[_PROFILES.index, ["one", "two"]], expected, rtol=1e-6)


@pytest.mark.slow
def test_ewasher_and_reference_remove_cell_type_inflation(data_directory):
    profiles, fractions = ewasher.load_blood_profiles(data_directory)
    design = {"profiles": profiles, "fractions": fractions, "noise": 0.05}
    null_scores, effect_scores = (
        pd.DataFrame(
            ewasher.score_study(
                gpumeth.simulate("mixtures", effect=effect_size, **design), profiles
            )
        )
        for effect_size in (0, 0.1)
    )
    inflation = null_scores.set_index("method")["lambda"]
    assert inflation["uncorrected"] > 1.5
    assert inflation[["reference", "EWASher"]].between(0.85, 1.15).all()
    method_scores = effect_scores.set_index("method")
    assert (
        method_scores.loc["uncorrected", "fdr"] > 0.5 > 0.2 > method_scores.loc["reference", "fdr"]
    )
    assert method_scores.loc["reference", "power"] > 0.8


def test_lmm_loses_power_with_causal_similarity_probes(data_directory):
    profiles, fractions = ewasher.load_blood_profiles(data_directory)
    study = gpumeth.simulate("mixtures", profiles=profiles, fractions=fractions)
    betas, is_informative = study["beta_raw"], get_informative_mask(study)
    p_values = gpumeth.ewas(betas, test="case", method="linear", scale="beta")["p"]
    with_causal, without_causal = (
        gpumeth.ewas(
            betas,
            test="case",
            method="lmm",
            similarity_probes=candidate_p_values.nsmallest(16).index,
        )
        for candidate_p_values in (p_values, p_values[~is_informative])
    )
    assert compute_ranking_auc(with_causal["p"], is_informative) < 0.9
    assert compute_ranking_auc(without_causal["p"], is_informative) > 0.97


def test_replicates_assign_each_subject_to_two_slides():
    samples = get_sample_table(gpumeth.simulate("replicates", probes=1000, samples=48, draw=2))
    counts = samples.groupby("person")[["slide", "true_gain", "age", "case", "sex"]].nunique()
    assert len(counts) == 24 and (counts == [2, 2, 1, 1, 1]).all(axis=None)


@pytest.mark.slow
def test_gmqn_bmiq_reduces_technical_variation(tmp_path):
    table = gmqn.score_simulated_arrays(tmp_path / "store", probes=10_000, samples=48)
    table = table.set_index("method")
    raw, gmqn_bmiq = table.loc["raw"], table.loc["GMQN+BMIQ"]
    for metric in ("replicate_sd", "adjacent_difference", "bias"):
        assert gmqn_bmiq[metric] < 0.8 * raw[metric]
    assert table.loc["GMQN+SWAN", "adjacent_difference"] < raw["adjacent_difference"]
    assert gmqn_bmiq["bias"] < table.loc["GMQN+BMIQ, published", "bias"]


@pytest.mark.slow
def test_published_map_increases_real_replicate_sd(data_directory, tmp_path):
    table = gmqn.score_plates(tmp_path / "store", data_directory)
    replicate_sd = table.set_index("method")["replicate_sd"]
    assert replicate_sd["GMQN"] < 1.1 * replicate_sd["raw"]
    assert replicate_sd["GMQN, published"] > 2 * replicate_sd["raw"]
