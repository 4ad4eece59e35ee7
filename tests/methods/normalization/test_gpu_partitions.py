"""The size of a GPU's partitions, and their launches and synchronizations."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import gpumeth
from gpumeth.engine.devices import Gpu
from gpumeth.engine.executor import Engine
from gpumeth.methods.normalization.driver import plan_partitions
from gpumeth.methods.normalization.transform import estimate_bytes_per_array
from gpumeth.store.staging import StagingStore
from support import read_layer

EPIC_PROBE_COUNT = 866_000
EPIC_ARRAY_BYTES = estimate_bytes_per_array(EPIC_PROBE_COUNT)


class EpicStore(StagingStore):
    n_probes = EPIC_PROBE_COUNT

    def __init__(self):
        self.metadata = SimpleNamespace(shard_samples=8)


@pytest.mark.parametrize(
    ("array_count", "workers", "host_arrays", "device_arrays", "expected_size", "expected_tasks"),
    [
        (5000, 16, 2000, 1800, 128, 14),
        (5000, 16, 520, 1800, 64, 8),
        (5000, 16, 2000, 260, 32, 8),
        (5000, 16, 2000, 4, 8, 1),
        (512, 16, 2000, 2000, 32, 62),
        (100, 1, 2000, 2000, 100, 20),
    ],
)
def test_gpu_partitions_are_whole_shards_within_memory(
    array_count, workers, host_arrays, device_arrays, expected_size, expected_tasks, fake_cupy
):
    engine = Engine("gpu", workers=workers)
    engine.memory_budget = host_arrays * EPIC_ARRAY_BYTES
    fake_cupy.free_bytes = device_arrays * EPIC_ARRAY_BYTES
    columns = np.arange(array_count)
    partitions, partition_bytes = plan_partitions(EpicStore(), engine, columns, spans_shards=True)
    np.testing.assert_array_equal(np.concatenate(partitions), columns)
    assert [partition[0] for partition in partitions] == list(columns[::expected_size])
    assert engine.memory_budget // partition_bytes == expected_tasks


def test_cpu_partitions_are_single_shards():
    engine, columns = Engine("cpu", workers=1), np.arange(3, 20)
    partitions, _ = plan_partitions(EpicStore(), engine, columns, spans_shards=True)
    assert list(map(len, partitions)) == [5, 8, 4]


@pytest.fixture
def task_counts(fake_cupy, monkeypatch):
    """Each task's array count, launches and synchronizations."""
    counts, run_task = [], Gpu.run_task

    def run_counted_task(device, task_function, partition):
        before = Counter(fake_cupy.operation_counts)
        result = run_task(device, task_function, partition)
        counts.append(fake_cupy.operation_counts - before + Counter(arrays=len(partition)))
        return result

    monkeypatch.setattr(Gpu, "run_task", run_counted_task)
    return counts


@pytest.fixture
def sharded_store(study):
    gpumeth.import_arrays(
        study.idats, store=study.store, manifest=study.manifest, shard_samples=8, device="cpu"
    )
    return study.store


def test_default_normalization_launches_are_per_partition(study, sharded_store, task_counts):
    gpumeth.normalize(sharded_store, device="gpu", workers=1)
    gpumeth.normalize(sharded_store, out="by_shard", device="gpu", workers=2)
    assert [counts["arrays"] for counts in task_counts] == [14, 8, 6]
    (launch_count,) = {counts["launches"] for counts in task_counts}
    assert launch_count < 200  # under 2 for each of a full partition's 128 arrays
    # The executor adds one after each result.
    assert task_counts[0]["synchronizations"] + 1 <= 4
    for layer in ("beta", "by_shard"):
        expected = read_layer(study.normalized_store)
        np.testing.assert_allclose(read_layer(sharded_store, layer), expected, atol=1e-6)
