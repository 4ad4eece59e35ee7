"""`select` against SciPy reference implementations and diptest."""

import diptest
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gpumeth
from gpumeth_kernels.dip import compute_dips
from support import read_table, to_m_values

SINGLE_FILTERS = ["sd-b", "sd-m", "mad", "dip", "precision", "bq-gof", "tm-gof", "tq-gof"]
COMBINED_FILTERS = ["br", "ar", "war", "hybrid"]
QUANTILE_LEVELS = (np.arange(25) + 0.5) / 25


def make_beta_frame(values):
    return pd.DataFrame(values, map("cg{:06}".format, range(len(values))), dtype=np.float32)


def simulate_subtypes(probe_count=200, sample_count=150, informative_count=20, seed=0):
    """Return betas whose first `informative_count` probes are higher in a fifth of the samples."""
    rng = np.random.default_rng(seed)
    mean = np.tile(rng.uniform(0.1, 0.9, (probe_count, 1)), sample_count)
    precision = np.exp(rng.uniform(2.5, 5, (probe_count, 1)))
    mean[:informative_count], precision[:informative_count] = 0.05, 200
    mean[:informative_count, : sample_count // 5] = 0.2
    return make_beta_frame(rng.beta(mean * precision, (1 - mean) * precision).clip(1e-6, 1 - 1e-6))


def compute_reference_scores(betas):
    rows = []
    for _, row in betas.astype(float).iterrows():
        x = row.dropna().to_numpy()
        precision = x.mean() * (1 - x.mean()) / x.var(ddof=1) - 1
        fitted = stats.beta(x.mean() * precision, (1 - x.mean()) * precision)
        y = fitted.cdf(x)
        dispersion_scores = (
            x.std(ddof=1),
            np.log2(x / (1 - x)).std(ddof=1),
            stats.median_abs_deviation(x),
        )
        quantile_error = np.abs(np.quantile(x, QUANTILE_LEVELS) - fitted.ppf(QUANTILE_LEVELS)).sum()
        shape_scores = diptest.dipstat(x, allow_zero=False), 1 / precision, quantile_error
        uniformity_scores = (
            np.abs(np.quantile(y, QUANTILE_LEVELS) - QUANTILE_LEVELS).sum(),
            y.mean(),
            y.std(ddof=1),
        )
        rows.append((*dispersion_scores, *shape_scores, *uniformity_scores))
    table = pd.DataFrame(rows, betas.index, [*SINGLE_FILTERS[:6], "tq-gof", "mean", "sd"])
    deviations = (table[["mean", "sd"]] - [0.5, np.sqrt(1 / 12)]) / table[["mean", "sd"]].std()
    table = table.assign(**{"tm-gof": np.sqrt((deviations**2).sum(axis=1))})[SINGLE_FILTERS]
    ranks = table.rank(ascending=False)
    sorted_ranks = np.sort(ranks, axis=1)
    return table.assign(
        br=sorted_ranks[:, 0],
        ar=sorted_ranks[:, :2].mean(axis=1),
        war=np.average(sorted_ranks[:, :4], axis=1, weights=[4, 3, 2, 1]),
        hybrid=ranks[["sd-b", "tm-gof"]].min(axis=1),
    )


@pytest.mark.slow
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_select_filters_match_reference(missing_fraction, device):
    betas = simulate_subtypes()
    betas = betas.mask(np.random.default_rng(1).random(betas.shape) < missing_fraction)
    actual = gpumeth.select(betas, by="all", device=device)
    expected = compute_reference_scores(betas)
    for name in expected:
        np.testing.assert_allclose(actual[name].sort_index(), expected[name], 1e-6, err_msg=name)
        single_result = gpumeth.select(betas.iloc[::-1, ::-1], by=name, top=30, device=device)
        assert single_result.index.tolist() == actual.nsmallest(30, f"{name}_rank").index.tolist()
        assert single_result["rank"].tolist() == list(range(1, 31))
        assert (
            single_result["score"] * (1 if name in COMBINED_FILTERS else -1)
        ).is_monotonic_increasing


@pytest.mark.slow
def test_dip_matches_r_on_real_data(data_directory, expected_directory, device):
    betas = read_table(data_directory / "matrices/GSE42861_RA_HM450/betas.csv.gz")
    expected_dips = read_table(expected_directory / "real/GSE42861_dip.csv.gz")["dip"]
    actual = gpumeth.select(betas, by="dip", device=device)["score"][betas.index]
    float32_betas = betas.to_numpy(np.float32).astype(float)
    np.testing.assert_allclose(actual, [diptest.dipstat(row) for row in float32_betas], atol=1e-12)
    sorted_betas = np.sort(betas.to_numpy(), axis=1).copy()
    np.testing.assert_allclose(
        compute_dips(sorted_betas, np.full(len(betas), 100)), expected_dips, atol=1e-8
    )


@given(st.lists(st.integers(0, 30) | st.floats(0, 30, width=16), min_size=4, max_size=80))
def test_dip_with_ties_matches_diptest(values):
    x = np.sort(np.array(values, np.float32))
    expected = diptest.dipstat(x.astype(float), allow_zero=False)
    assert compute_dips(x[None], np.array([len(x)]))[0] == pytest.approx(expected, abs=1e-12)


def test_gof_filters_detect_subtype_missed_by_sd():
    betas = simulate_subtypes(sample_count=400)
    selected_probes = {
        by: gpumeth.select(betas, by=by, top=20).index for by in ("tm-gof", "tq-gof", "sd-b")
    }
    assert set(selected_probes["tm-gof"]) == set(selected_probes["tq-gof"]) == set(betas.index[:20])
    assert selected_probes["sd-b"].intersection(betas.index[:20]).empty
    pooled = selected_probes["sd-b"][:10].union(selected_probes["tm-gof"][:10])
    assert set(gpumeth.select(betas, top=20).index) == set(pooled)


def test_select_scores_or_ranks_last_degenerate_probes(device):
    rng, betas = np.random.default_rng(2), simulate_subtypes(sample_count=400)
    edge_cases = {
        "constant": np.full(400, 0.3),
        "zeros": np.zeros(400),
        "absent": np.full(400, np.nan),
        "two values": np.r_[0.1, 0.9, np.full(398, np.nan)],
        "few values": np.r_[0.1, 0.9, 0.9, np.full(397, np.nan)],
        "rs123": rng.integers(3, size=400) / 2.2 + 0.05,
        "too wide": np.arange(400) % 2,
        "rounding": 0.5 + 6e-8 * (np.arange(400) % 2),
        "one outlier": np.r_[0.004, np.zeros(399)],
        "floored": np.maximum(rng.beta(2, 200, 400) - 0.002, 0),
    }
    shapes = (0.01, 0.1, 1, 1e3, 1e6)
    edge_cases |= {f"{a} {b}": rng.beta(a, b, 400) for a in shapes for b in shapes}
    all_betas = pd.concat([betas, pd.DataFrame(edge_cases, dtype=np.float32).T])
    actual = gpumeth.select(all_betas, by="all", device=device)
    assert not np.isinf(actual).any(axis=None)
    assert actual.loc[list(edge_cases)[:6], SINGLE_FILTERS + COMBINED_FILTERS].isna().all(axis=None)
    assert actual.loc["too wide", SINGLE_FILTERS[4:]].isna().all()
    assert actual.loc["rounding", ["dip", *SINGLE_FILTERS[5:]]].isna().all()
    for name in SINGLE_FILTERS + COMBINED_FILTERS:
        ranks, is_missing = actual[f"{name}_rank"], actual[name].isna()
        assert sorted(ranks) == list(range(1, len(all_betas) + 1))
        assert ranks[is_missing].min() > ranks[~is_missing].max()
    interior_probes = [
        name
        for name in list(edge_cases)[10:]
        if all_betas.loc[name].between(1e-30, 1, "neither").all()
    ]
    interior_betas = all_betas.loc[interior_probes]
    expected = compute_reference_scores(interior_betas)["tq-gof"]
    expected = expected[np.ptp(interior_betas, axis=1) >= 1e-3]
    np.testing.assert_allclose(actual.loc[expected.index, "tq-gof"], expected, 1e-6)
    # The method of moments estimates shapes below 1 poorly, which these statistics score as misfit.
    stable_scores = actual.drop([f"{a} {b}" for a in shapes for b in shapes if min(a, b) < 1])
    for name in ("tm-gof", "tq-gof"):
        assert set(stable_scores.nsmallest(20, f"{name}_rank").index) == set(betas.index[:20])
    assert actual.loc["one outlier", "sd-m"] == 0
    clipped_betas = all_betas.loc["floored"]
    assert actual.loc["floored", "sd-m"] < 1.2 * to_m_values(clipped_betas[clipped_betas > 0]).std()


@pytest.mark.slow
def test_select_command_filters_probes_and_writes_context(cli, tmp_path):
    betas = simulate_subtypes()
    annotation = pd.DataFrame({"chr": ["X", "Y", *["1"] * 198], "island": ""}, betas.index)
    island_relations = ["Island"] * 40 + ["N_Shore", "S_Shore", "", ""] * 40
    annotation["Relation_to_UCSC_CpG_Island"] = island_relations
    betas.to_csv(tmp_path / "betas.csv")
    annotation.to_csv(tmp_path / "notes.csv")
    (tmp_path / "mask.txt").write_text("x\ncg000002\n")
    gpumeth.import_arrays(tmp_path / "betas.csv", store=tmp_path / "s")
    command = ("select", tmp_path / "s", "--by", "tq-gof", "--out", tmp_path / "top.csv")
    assert "needs the probes' chromosomes" in cli(*command, "--autosomes").err
    assert "Choose from: sd-b" in cli(*command, "--by", "sd").err
    command += ("--annotation", tmp_path / "notes.csv", "--context", tmp_path / "where.csv")
    assert cli(*command, "--top", 17, "--autosomes", "--mask", tmp_path / "mask.txt").code == 0
    assert set(read_table(tmp_path / "top.csv").index) == set(betas.index[3:20])
    context = pd.read_csv(tmp_path / "where.csv", index_col="category")
    assert context.loc["Island", ["probes", "share", "enrichment"]].tolist() == [17, 1, 5]
    assert context["share_of_all"].to_dict() == {"Island": 0.2, "OpenSea": 0.4, "Shore": 0.4}

    lower, median, upper = np.quantile(betas, [0.25, 0.5, 0.75], axis=1)[..., None]
    has_outlier = (np.abs(betas - median) > 3 * (upper - lower)).any(axis=1)
    actual = gpumeth.select(betas, by="sd-b", drop_outliers=True)
    assert 0 < has_outlier.sum() < 200
    assert actual["score"].sort_index().isna().equals(has_outlier.rename_axis("probe_id"))
