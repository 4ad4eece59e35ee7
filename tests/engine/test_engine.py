import threading
import time
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import gpumeth
from gpumeth.engine import devices, resources
from gpumeth.engine.executor import Engine


@pytest.mark.parametrize(
    ("text", "expected_bytes"),
    [("4GB", 4 * 10**9), ("1.5 GiB", 3 * 2**29), ("8g", 2**33), (500, 500)],
)
def test_parse_memory_converts_units(text, expected_bytes):
    assert resources.parse_memory(text) == expected_bytes


def test_engine_respects_cgroup_and_slurm_limits(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("900000000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    assert Engine("cpu").memory_budget == 450_000_000
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "200")
    engine = Engine("cpu")
    assert (engine.worker_count, engine.memory_budget) == (1, 100 * 2**20)


def test_engine_limits_concurrency_and_blas_threads():
    running_tasks, results, lock = set(), [], threading.Lock()
    barrier = threading.Barrier(3, timeout=30)  # the budget fits exactly three partitions

    def run_task(partition):
        with lock:
            running_tasks.add(partition[0])
            concurrency = len(running_tasks)
        barrier.wait()
        time.sleep(0.01)
        running_tasks.remove(partition[0])
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        return concurrency, {pool["num_threads"] for pool in pools}

    Engine("cpu", memory=300, workers=8).run_tasks(
        "", run_task, [[n] for n in range(21)], partition_bytes=100, on_result=results.append
    )
    assert len(results) == 21 and max(concurrency for concurrency, _ in results) == 3
    assert set().union(*(blas_thread_counts for _, blas_thread_counts in results)) == {1}


def test_engine_waits_for_running_tasks_on_failure():
    started_tasks, finished_tasks = [], []

    def run_task(partition):
        started_tasks.append(partition)
        if len(started_tasks) == 2:
            raise ValueError("injected")
        time.sleep(0.05)
        finished_tasks.append(partition)

    with pytest.raises(ValueError, match="injected"):
        Engine("cpu", workers=3).run_tasks(
            "", run_task, [[n] for n in range(50)], partition_bytes=1, on_result=lambda _: None
        )
    assert len(finished_tasks) == len(started_tasks) - 1 < 10


@pytest.mark.slow
def test_peak_memory_is_independent_of_sample_count(tmp_path):
    peak_bytes = []
    for sample_count in (16, 16, 96):  # the first loads the kernels
        store = tmp_path / str(len(peak_bytes))
        gpumeth.simulate(samples=sample_count, probes=70_000, store=store)
        tracemalloc.start()
        gpumeth.normalize(store, workers=1, device="cpu")
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.2 * peak_bytes[1]


def test_device_without_gpu_falls_back_or_raises(monkeypatch):
    monkeypatch.setattr(devices, "is_driver_installed", lambda: False)
    selected_device = devices.select_device("auto")
    assert selected_device.xp is np and "no NVIDIA driver" in selected_device.name
    with pytest.raises(gpumeth.GpumethError, match="needs a working GPU"):
        devices.select_device("gpu")


def test_device_auto_selects_available_gpu(fake_cupy):
    assert devices.select_device("auto").name == "the GPU (fake-cupy)"


def test_ordered_pass_starts_next_partition_without_barrier():
    third_started, results = threading.Event(), []

    def run_task(partition):
        if partition == [2]:
            third_started.set()
        return partition[0], partition != [1] or third_started.wait(timeout=30)

    partitions = [[n] for n in range(4)]
    Engine("cpu", workers=2).run_tasks(
        "", run_task, partitions, partition_bytes=1, on_result=results.append, in_order=True
    )
    assert results == [(n, True) for n in range(4)]
