"""A user's active Dask client: when it is used, and the state left on its workers."""

import pickle
import shutil

import pandas as pd
import pytest
from distributed import Client
from threadpoolctl import threadpool_info, threadpool_limits

import gpumeth
from gpumeth.engine import cluster_executor
from gpumeth.engine.serialization import serialize_task
from gpumeth.store.reader import Store

OPTIONS = {"by": "sd-b", "layer": "beta_raw", "device": "cpu"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("active") / "store"
    gpumeth.simulate(samples=12, probes=3000, store=path)
    return path


@pytest.fixture
def client():
    """Yield a client with one thread, so that a task that waits for another would deadlock."""
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(processes=False, host="127.0.0.1", protocol="tcp://", **options) as client:
        yield client


@pytest.fixture
def cluster_passes(monkeypatch):
    passes, original_function = [], cluster_executor.iter_cluster_results

    def record_pass(cluster, *arguments, **options):
        passes.append(cluster.client)
        return original_function(cluster, *arguments, **options)

    monkeypatch.setattr(cluster_executor, "iter_cluster_results", record_pass)
    return passes


def test_active_client_is_default_scheduler(store, client, cluster_passes):
    expected = gpumeth.select(store, scheduler="threads", **OPTIONS)
    gpumeth.select(store, workers=1, **OPTIONS)
    for chunks in (None, {}):
        actual = gpumeth.select(gpumeth.open(store, chunks=chunks), **OPTIONS)
        pd.testing.assert_frame_equal(actual, expected)
    persisted = gpumeth.open(store, chunks={})[["beta_raw"]].persist()
    pd.testing.assert_frame_equal(gpumeth.select(persisted, **OPTIONS), expected)
    assert not cluster_passes
    pd.testing.assert_frame_equal(gpumeth.select(store, **OPTIONS), expected)
    assert cluster_passes == [client]


def test_call_from_task_does_not_deadlock(store, client, cluster_passes):
    def select_probes(is_chunked):
        return gpumeth.select(gpumeth.open(store, chunks={}) if is_chunked else store, **OPTIONS)

    expected = gpumeth.select(store, scheduler="threads", **OPTIONS)
    for is_chunked in (False, True):
        actual = client.submit(select_probes, is_chunked).result(timeout=60)
        pd.testing.assert_frame_equal(actual, expected)
    assert not cluster_passes


def test_worker_reports_missing_store(store, tmp_path):
    opened = Store(shutil.copytree(store, tmp_path / "store"))
    payload = serialize_task(lambda _: opened.path)
    assert pickle.loads(payload)(None) == tmp_path / "store"
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(gpumeth.GpumethError, match="worker cannot see the store"):
        cluster_executor.run_partition("missing store", payload, [0])


def get_blas_thread_counts(_=None):
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_worker_restores_blas_thread_count():
    payload = serialize_task(get_blas_thread_counts)
    with threadpool_limits(2):
        task_thread_counts, _ = cluster_executor.run_partition("blas", payload, [0])
        assert (task_thread_counts, get_blas_thread_counts()) == ({1}, {2})
