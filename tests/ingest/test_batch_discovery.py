"""Discovery of batches by `batches`."""

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.methods.normalization.batch_discovery import cluster_points
from support import read_table


@pytest.mark.slow
def test_batches_recovers_simulated_slides(cli, tmp_path):
    gpumeth.simulate(samples=72, probes=20_000, store=tmp_path / "s")
    assert (
        "Run `gpumeth normalize " in cli("batches", tmp_path / "s", "--out", tmp_path / "b.csv").err
    )
    gpumeth.normalize(tmp_path / "s")
    # With this seed, the simulated effects of the fourth slide nearly equal those of the first.
    result = cli(
        "batches", tmp_path / "s", "--out", tmp_path / "b.csv", "--where", "slide != 900000000004"
    )
    assert "60 samples in 5 batches" in result.out
    contingency_table = pd.crosstab(
        read_table(tmp_path / "b.csv")["batch"], gpumeth.samples(tmp_path / "s")["slide"]
    )
    assert sorted(contingency_table.to_numpy().ravel())[-6:] == [0] + [12] * 5
    assert gpumeth.batches(tmp_path / "s", k=2)["batch"].nunique() == 2


@pytest.mark.slow
@pytest.mark.parametrize("sample_count", [1, 2, 5, 12, 60, 500])
def test_batch_clustering_keeps_single_batch(sample_count):
    rng = np.random.default_rng(sample_count)
    points = 0.05 * rng.normal(size=(sample_count, 1)) + 0.02 * rng.normal(size=(sample_count, 8))
    assert set(cluster_points(points)) == {0}


@pytest.mark.slow
def test_batch_clustering_recovers_large_collection():
    rng = np.random.default_rng(1)
    true_labels = rng.integers(20, size=6000)
    points = 0.3 * rng.normal(size=(20, 8))[true_labels] + 0.02 * rng.normal(size=(6000, 8))
    assert (pd.crosstab(cluster_points(points, 20), true_labels) > 0).sum(axis=None) == 20
