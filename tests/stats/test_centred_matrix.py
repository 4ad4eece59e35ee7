"""Resident partitions: what is read, uploaded and synchronized, and when memory is released."""

import gc
import weakref
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.engine import serialization
from gpumeth.engine.devices import Device, Gpu, select_device
from gpumeth.engine.residency import PartitionCache
from gpumeth.stats.eigensolver import compute_largest_eigenpairs
from gpumeth_kernels.arrays import to_host
from gpumeth_kernels.centring import centre_probes
from support import to_betas

SAMPLE_COUNT, PROBE_COUNT, PARTITION_WIDTH = 150, 2048, 256
PARTITION_BYTES = 4 * SAMPLE_COUNT * PARTITION_WIDTH
PARTITION_COUNT = PROBE_COUNT // PARTITION_WIDTH


@pytest.fixture
def run_sva(monkeypatch):
    rng = np.random.default_rng(0)
    samples = pd.DataFrame({"case": np.arange(SAMPLE_COUNT) % 2}).rename(index="s{}".format)
    m = rng.normal(size=(PROBE_COUNT, 2)) @ rng.normal(size=(2, SAMPLE_COUNT))
    betas = pd.DataFrame(to_betas(0.5 * (m + rng.normal(size=m.shape))), columns=samples.index)
    partitions = [range(i, i + PARTITION_WIDTH) for i in range(0, PROBE_COUNT, PARTITION_WIDTH)]
    monkeypatch.setattr(BetaMatrix, "get_partitions", lambda _: partitions)
    return lambda **options: gpumeth.factors(
        betas, samples=samples, test="case", k=2, workers=1, **options
    )


@pytest.fixture
def read_counts(monkeypatch):
    counts, read_tiles = Counter(), BetaMatrix.read_tiles

    def count_read(matrix, partition, *options):
        counts[partition.start] += 1
        return read_tiles(matrix, partition, *options)

    monkeypatch.setattr(BetaMatrix, "read_tiles", count_read)
    return counts


@pytest.mark.parametrize(
    ("free_bytes", "memory", "location"),
    [(2**30, "1MB", "device"), (2**18, "1GB", "host"), (2**18, "1MB", "store")],
)
def test_sva_keeps_matrix_in_fastest_memory(
    free_bytes, memory, location, run_sva, read_counts, fake_cupy, monkeypatch
):
    expected, synchronizations, run_task = run_sva(device="cpu"), [], Gpu.run_task

    def count_synchronizations(*arguments):
        start_count = fake_cupy.operation_counts["synchronizations"]
        result = run_task(*arguments)
        # The executor adds one after it receives the result.
        synchronizations.append(fake_cupy.operation_counts["synchronizations"] - start_count + 1)
        return result

    monkeypatch.setattr(Gpu, "run_task", count_synchronizations)
    read_counts.clear()
    fake_cupy.free_bytes = free_bytes
    actual = run_sva(device="gpu", memory=memory)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    pass_count = len(synchronizations) // PARTITION_COUNT
    assert pass_count > 10
    expected_reads = pass_count if location == "store" else 1
    assert set(read_counts.values()) == {expected_reads} == {actual.attrs["passes"]}
    upload_count = sum(size == PARTITION_BYTES for size, *_ in fake_cupy.uploads)
    assert upload_count == PARTITION_COUNT * (1 if location == "device" else pass_count)
    assert max(synchronizations) <= 4


@pytest.mark.slow
@pytest.mark.cluster
def test_gpu_worker_uploads_each_partition_once(run_sva, fake_cupy, monkeypatch):
    from distributed import Client

    monkeypatch.setattr(serialization, "_get_worker_device", select_device)
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with Client(processes=False, host="127.0.0.1", protocol="tcp://", **options) as client:
        actual = run_sva(device="gpu", scheduler=client)
    assert actual.attrs["passes"] == 1
    assert sum(size == PARTITION_BYTES for size, *_ in fake_cupy.uploads) == PARTITION_COUNT
    pd.testing.assert_frame_equal(actual, run_sva(device="cpu"), atol=1e-5)


def test_partitions_are_released_when_command_fails(run_sva, monkeypatch):
    references, add_array = [], PartitionCache.add_array

    def record_array(cache, device, key, array):
        if len(references) == 3:
            raise gpumeth.GpumethError("injected")
        references.append(weakref.ref(array))
        add_array(cache, device, key, array)

    monkeypatch.setattr(PartitionCache, "add_array", record_array)
    with pytest.raises(gpumeth.GpumethError, match="injected") as error_info:
        run_sva(device="cpu")
    gc.collect()
    assert error_info.traceback  # which still refers to the matrix
    assert [reference() for reference in references] == [None] * 3


def test_cache_fills_device_then_host(fake_cupy):
    device, cache, fake_cupy.free_bytes = Gpu(fake_cupy), PartitionCache(100), 400
    for key in range(4):
        cache.add_array(device, key, fake_cupy.full(10, float(key)))
    fake_cupy.uploads.clear()
    assert [to_host(cache.get_array(device, key))[0] for key in range(3)] == [0, 1, 2]
    assert len(fake_cupy.uploads) == 1 and cache.get_array(device, 3) is None


def test_cache_leaves_memory_on_shared_gpu(fake_cupy):
    device, cache = Gpu(fake_cupy), PartitionCache(0)
    for key, fake_cupy.free_bytes in enumerate([4000, 900]):
        cache.add_array(device, key, fake_cupy.zeros(10))
    assert cache.get_array(device, 0) is not None and cache.get_array(Device(), 1) is None


@pytest.mark.parametrize("is_beta", [True, False])
def test_centre_probes_matches_numpy(is_beta, xp):
    rng = np.random.default_rng(0)
    betas = rng.uniform(0.01, 0.99, (7, 300)).astype(np.float32)
    betas[rng.random(betas.shape) < 0.2], betas[:, 0] = np.nan, np.nan
    m = np.ma.masked_invalid(np.log2(betas / (1 - betas.astype(float))) if is_beta else betas)
    expected = (m - m.mean(axis=0)).filled(0)
    means, sums_of_squares = to_host(centre_probes(values := xp.asarray(betas), is_beta=is_beta))
    np.testing.assert_allclose(to_host(values), expected, atol=2e-6)
    np.testing.assert_allclose(means, m.mean(axis=0).filled(0), atol=1e-6)
    np.testing.assert_allclose(sums_of_squares, (expected**2).sum(axis=0), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("count", [1, 9, 30])
def test_largest_eigenpairs_match_svd(count):
    values = np.random.default_rng(0).normal(size=(40, 60))
    expected_vectors, singular_values, _ = np.linalg.svd(values)
    eigenvalues, vectors = compute_largest_eigenpairs(values @ values.T, count)
    np.testing.assert_allclose(eigenvalues[::-1], singular_values[:count] ** 2)
    np.testing.assert_allclose(abs(vectors[:, ::-1]), abs(expected_vectors[:, :count]), atol=1e-10)
