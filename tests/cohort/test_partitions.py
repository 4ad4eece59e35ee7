"""Partitions and tiles of a store, and the host's work for each on a GPU."""

from itertools import chain

import numpy as np
import pandas as pd
import pytest

import gpumeth
from bench.batch_effects import SimulatedCohort
from gpumeth.cohort.loading import CohortSelection, load_store_matrix
from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.engine.executor import Engine
from gpumeth.store.reader import Store

CALLS = {
    "sd-b": lambda source, **options: gpumeth.select(source, by="sd-b", **options),
    "filters": lambda source, **options: gpumeth.select(source, by="all", **options),
    "ewas": lambda source, **options: gpumeth.ewas(source, test="age", batch="slide", **options),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("partitions") / "store"
    SimulatedCohort(4500, 40).write_store(path, missing_fraction=0.02)
    return path


def test_partitions_of_probe_subset_share_no_chunk(store):
    rows = np.flatnonzero(np.random.default_rng(0).random(4500) < 0.9)
    selection = CohortSelection(probes=[f"cg{row:08}" for row in rows])
    matrix = load_store_matrix(Store(store), "beta_raw", selection, Engine("cpu", "1MB", 2))
    partitions = matrix.get_partitions()
    assert list(chain(*partitions)) == list(range(len(rows))) and len(partitions) > 3
    chunks = [set(rows[partition] // matrix.probe_alignment) for partition in partitions]
    assert sum(map(len, chunks)) == len(set().union(*chunks))


@pytest.mark.parametrize("name", ["sd-b", "ewas"])
def test_streaming_tiles_give_same_results_as_memory(name, store):
    betas = gpumeth.open(store)["beta_raw"].load()
    expected = CALLS[name](betas.to_pandas(), samples=gpumeth.samples(store), device="cpu")
    for memory in ("1MB", "1GB"):
        actual = CALLS[name](store, memory=memory, workers=2, device="cpu")
        pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-9)


@pytest.mark.parametrize("name", CALLS)
def test_gpu_pass_meets_synchronization_limit(name, store, fake_cupy, monkeypatch):
    counts = []
    for partitions in ([range(4500)], [range(start, start + 1500) for start in (0, 1500, 3000)]):
        monkeypatch.setattr(BetaMatrix, "get_partitions", lambda _, ranges=partitions: ranges)
        fake_cupy.operation_counts.clear()
        CALLS[name](store, device="gpu", workers=1)
        counts.append(fake_cupy.operation_counts["synchronizations"])
    assert 0 < counts[1] - counts[0] <= 2 * 4
