"""`cluster` and `embed`."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.cluster import hierarchy
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, silhouette_score

import gpumeth
from gpumeth.reporting.plots import common as plot_utils
from support import mark_exhaustive, read_table


def simulate_subtypes(sizes=(30, 20, 10), probe_count=200, missing_fraction=0.0):
    rng, subtype = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    mean = np.tile(rng.uniform(0.2, 0.8, (probe_count, 1)), len(sizes))
    mean[: probe_count // 3] = rng.uniform(0.1, 0.9, (probe_count // 3, len(sizes)))
    values = rng.beta(40 * mean[:, subtype], 40 * (1 - mean[:, subtype]))
    samples = pd.DataFrame({"kind": subtype, "age": rng.uniform(20, 80, len(subtype))})
    samples = samples.set_axis(samples.index.map("s{:03}".format))
    betas = pd.DataFrame(
        values, map("cg{:06}".format, range(probe_count)), samples.index, np.float32
    )
    return betas.mask(rng.random(values.shape) < missing_fraction), samples


def test_rpmm_matches_r_example_classes(data_directory, expected_directory, device):
    table = read_table(data_directory / "matrices/RPMM_GoldenGate_tissues.csv.gz")
    expected_classes = read_table(expected_directory / "real/RPMM_classes.csv")["leaf"]
    options = {"samples": table[["tissue"]], "labels": "tissue", "device": device}
    actual = gpumeth.cluster(table.drop(columns="tissue").T, **options)
    assert adjusted_rand_score(expected_classes, actual["cluster"]) > 0.7
    assert actual.attrs["ari"] == pytest.approx(
        adjusted_rand_score(table["tissue"], actual["cluster"])
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.05])
def test_rpmm_tree_bic_matches_scipy(missing_fraction, device, tmp_path):
    betas, samples = simulate_subtypes(probe_count=30, missing_fraction=missing_fraction)
    output_paths = {name: tmp_path / f"{name}.csv" for name in ("tree", "memberships")}
    actual = gpumeth.cluster(betas, samples=samples, labels="kind", device=device, **output_paths)
    tree, memberships = map(read_table, output_paths.values())
    assert (actual.attrs["ari"], actual.attrs["misclassification"]) == (1, 0)
    assert actual.attrs["misclassification_of_first_split"] in (
        pytest.approx(1 / 6),
        pytest.approx(1 / 3),
    )
    assert list(memberships.columns) == list(tree.index[tree["leaf"]])
    np.testing.assert_allclose(memberships.sum(axis=1), 1, atol=1e-7)

    def compute_log_likelihood(members):
        rows = (row.dropna() for _, row in betas.loc[:, members].astype(float).iterrows())
        log_density = sum(
            stats.beta.logpdf(x, *stats.beta.fit(x, floc=0, fscale=1)).sum() for x in rows
        )
        return log_density + members.sum() * np.log(members.mean())

    is_left = actual["cluster"].str.startswith("rL").to_numpy()
    unsplit_likelihood = compute_log_likelihood(is_left | ~is_left)
    split_likelihood = compute_log_likelihood(is_left) + compute_log_likelihood(~is_left)
    expected = np.log(60) * 60 - 2 * unsplit_likelihood, np.log(60) * 121 - 2 * split_likelihood
    np.testing.assert_allclose(tree.loc["r", ["bic_one", "bic_two"]].astype(float), expected, 1e-5)


def test_rpmm_respects_stopping_criteria():
    assert set(gpumeth.cluster(simulate_subtypes([80])[0])["cluster"]) == {"r"}
    betas, samples = simulate_subtypes([400, 300, 40, 30], 60)
    betas.iloc[0], betas.iloc[1, ::2], betas.iloc[2, :400], betas.iloc[3] = 0.5, 1, 0, np.nan
    assert gpumeth.cluster(betas, k=3)["cluster"].nunique() == 3
    assert set(gpumeth.cluster(betas, depth=1)["cluster"]) == {"rL", "rR"}
    actual = gpumeth.cluster(betas.drop(betas.index[1]), samples=samples, labels="kind")
    assert actual.attrs["ari"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rpmm", "hierarchical", "kmeans", "hdbscan"])
def test_cluster_recovers_subtypes_in_any_order(method, device):
    betas, samples = simulate_subtypes(probe_count=1200, missing_fraction=0.02)
    options = {"samples": samples, "labels": "kind", "method": method, "device": device}
    actual = gpumeth.cluster(betas, **options)
    assert (actual.attrs["ari"], actual.attrs["probes"]) == (1, 1000)
    reversed_result = gpumeth.cluster(betas.iloc[::-1, ::-1], **options)
    assert reversed_result["cluster"][::-1].equals(actual["cluster"])


@pytest.mark.parametrize("linkage", ["ward", "average"])
def test_hierarchical_clustering_matches_scipy(linkage):
    betas, samples = simulate_subtypes()
    samples["kind"] = samples["kind"].mask(samples.index < "s005", 1).mask(samples.index > "s057")
    options = {"samples": samples, "labels": "kind", "method": "hierarchical", "linkage": linkage}
    expected = hierarchy.fcluster(hierarchy.linkage(betas.T, linkage), 9, "maxclust")
    assert adjusted_rand_score(gpumeth.cluster(betas, k=9, **options)["cluster"], expected) == 1
    scores = gpumeth.cluster(betas, k=3, **options).attrs
    assert scores["misclassification"] == pytest.approx(5 / 58)


@pytest.mark.parametrize("probe_count", [20, 200])
def test_pca_matches_sklearn(probe_count, device):
    betas, _ = simulate_subtypes(probe_count=probe_count)
    actual, sklearn_pca = gpumeth.embed(betas, k=4, device=device), PCA(4, svd_solver="full")
    np.testing.assert_allclose(
        actual.abs(), np.abs(sklearn_pca.fit_transform(betas.T.astype(float))), atol=1e-9
    )
    np.testing.assert_allclose(
        actual.attrs["variance_explained"], sklearn_pca.explained_variance_ratio_
    )


def test_pca_of_many_samples_matches_sklearn(device):
    rng = np.random.default_rng(0)
    low_rank_signal = rng.normal(size=(30, 3)) @ rng.normal(0, 0.02, (3, 9000))
    betas = pd.DataFrame(rng.normal(0.5 + low_rank_signal, 0.01).clip(0, 1).astype(np.float32))
    expected = PCA(3, svd_solver="full").fit_transform(betas.T.astype(float))
    actual = gpumeth.embed(betas, k=3, device=device)
    np.testing.assert_allclose(actual.abs(), np.abs(expected), atol=1e-5)


@pytest.mark.parametrize("method", ["tsne", *mark_exhaustive("umap")])
def test_embed_separates_subtypes(method):
    betas, samples = simulate_subtypes()
    actual = gpumeth.embed(betas, method=method)
    assert list(actual.columns) == [f"{method}1", f"{method}2"]
    assert silhouette_score(actual, samples["kind"]) > 0.7
    assert np.isfinite(gpumeth.embed(betas.iloc[:, ::12], method=method)).all(axis=None)


def test_gpu_device_uses_cuml_if_installed(fake_cupy, monkeypatch):
    calls = {}

    def make_fake_estimator_class(name):
        def create_estimator(**options):
            calls[name] = options
            return SimpleNamespace(
                fit_predict=lambda x: (x[:, 0] > 0) * 1, fit_transform=lambda x: x[:, :2]
            )

        return create_estimator

    estimator_classes = {
        name: make_fake_estimator_class(name) for name in ("KMeans", "HDBSCAN", "TSNE", "UMAP")
    }
    monkeypatch.setitem(
        sys.modules, "cuml", SimpleNamespace(__spec__=ModuleSpec("cuml", None), **estimator_classes)
    )
    betas, _ = simulate_subtypes()
    gpumeth.cluster(betas, method="kmeans", k=2, device="cpu")
    assert not calls
    gpumeth.cluster(betas, method="kmeans", k=2, device="gpu")
    gpumeth.cluster(betas, method="hdbscan", smallest=7, device="gpu")
    gpumeth.embed(betas, method="tsne", perplexity=5, device="gpu")
    gpumeth.embed(betas, method="umap", device="gpu")
    assert {options["output_type"] for options in calls.values()} == {"numpy"}
    assert (calls["HDBSCAN"]["min_cluster_size"], calls["HDBSCAN"]["min_samples"]) == (7, 6)
    assert (calls["TSNE"]["n_neighbors"], calls["TSNE"]["learning_rate_method"]) == (16, "none")
    assert (calls["KMeans"]["n_clusters"], calls["UMAP"]["n_neighbors"]) == (2, 15)


@pytest.mark.parametrize(
    ("function_name", "options", "expected_message"),
    [
        ("cluster", {"k": 60}, "`k` cannot be 60 with 60 samples"),
        ("cluster", {"method": "hdbscan", "k": 2}, "`k` does not apply to hdbscan"),
        ("cluster", {"method": "kmeans", "tree": "tree.csv"}, "`tree` does not apply to kmeans"),
        ("cluster", {"labels": "knd"}, "Did you mean kind"),
        ("cluster", {"memory": "100kB"}, "`memory` holds 26 probes, not 200"),
        ("cluster", {"where": "age < 0"}, "No sample meets"),
        ("embed", {"method": "tsne", "perplexity": 90}, "allow 1 to 59"),
        ("embed", {"plot": "plot.docx"}, "must end in .png"),
    ],
)
def test_cluster_and_embed_reject_invalid_input(function_name, options, expected_message):
    betas, samples = simulate_subtypes()
    with pytest.raises(gpumeth.GpumethError, match=expected_message):
        getattr(gpumeth, function_name)(betas, samples=samples, **options)


@pytest.mark.slow
def test_select_cluster_embed_command_pipeline(cli, monkeypatch, tmp_path):
    figures, save_figure = {}, plot_utils.save_figure

    def record_figure(figure, path):
        figures[path.name] = figure
        save_figure(figure, path)

    monkeypatch.setattr(plot_utils, "save_figure", record_figure)
    betas, samples = simulate_subtypes(missing_fraction=0.02)
    betas.iloc[10:, 0] = np.nan
    samples["site"] = ["$a^$", "<b>", ""] * 20
    betas.to_csv(tmp_path / "betas.csv")
    store, top_probes_path, output_path = tmp_path / "s", tmp_path / "top.csv", tmp_path / "out.csv"
    gpumeth.import_arrays(tmp_path / "betas.csv", store=store, samples=samples)
    cli("select", store, "--top", 80, "--out", top_probes_path)
    shared_arguments = ("--probes", top_probes_path, "--out", output_path)
    shared_arguments += ("--colour", "age", "--colour", "site")
    result = cli(
        "cluster", store, "--labels", "kind", *shared_arguments, "--plot", tmp_path / "heatmap.png"
    )
    assert (result.code, "under half of these probes: s000" in result.err) == (3, True)
    assert "3 clusters of 59 samples" in result.out
    assert "adjusted Rand index 1.000, misclassification 0.0%" in result.out
    clusters = read_table(output_path)["cluster"]
    assert clusters.isna().tolist() == [True] + [False] * 59
    # Rows and columns are reordered, so each heatmap column is matched to a sample by its values.
    heatmap = next(axes for axes in figures["heatmap.png"].axes if "probes" in axes.get_ylabel())
    plotted = np.sort(heatmap.images[0].get_array().filled(np.nan), axis=0)
    expected = np.sort(betas.loc[read_table(top_probes_path).index].iloc[:, 1:], axis=0)
    order = np.nansum(np.abs(plotted[:, :, None] - expected[:, None]), axis=0).argmin(axis=1)
    assert sorted(order) == list(range(59))
    np.testing.assert_allclose(plotted, expected[:, order], atol=1e-6)
    assert clusters.iloc[1:].iloc[order].is_monotonic_increasing

    cli("embed", store, *shared_arguments, "--plot", tmp_path / "pca.png")
    scores = read_table(output_path)
    assert scores.shape == (60, 10)
    points = figures["pca.png"].axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(points.filled(np.nan), scores[["pc1", "pc2"]], atol=1e-5)
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in figures)
