"""Kills at random times, signals, expired leases and a real full disk."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpumeth
from gpumeth.cohort import loading
from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.engine import checkpoint
from gpumeth.store import backends, lease, writer
from gpumeth.store.metadata import is_store
from support import assert_same_stores, assert_same_values, mark_exhaustive, read_layer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork")]

STEPS = ("import", "normalize", "correct")
SMALL_RESOURCES = {"device": "cpu", "memory": "20MB", "workers": 2}


@pytest.fixture(scope="module")
def pipeline_steps(tmp_path_factory):
    """Each step's function of a store, and the store before and after that step."""
    directory = tmp_path_factory.mktemp("steps")
    gpumeth.simulate(samples=40, probes=20_000, idat=(idat_directory := directory / "idat"))
    import_options = {
        "manifest": idat_directory / "manifest.csv",
        "samples": idat_directory / "samples.csv",
    }
    step_functions = {
        "import": lambda store: gpumeth.import_arrays(
            idat_directory, store=store, shard_samples=8, **import_options, **SMALL_RESOURCES
        ),
        "normalize": lambda store: gpumeth.normalize(store, **SMALL_RESOURCES),
        "correct": lambda store: gpumeth.correct(
            store, batch="slide", keep="case", **SMALL_RESOURCES
        ),
    }
    steps, previous_store = {}, None
    for name, call in step_functions.items():
        steps[name] = SimpleNamespace(call=call, before=previous_store, after=directory / name)
        call(reset_store(steps[name], directory / name))
        previous_store = directory / name
    return steps


@pytest.fixture(autouse=True)
def _frequent_commits(monkeypatch):
    monkeypatch.setattr(writer, "_COMMIT_INTERVAL_SECONDS", 0)


def reset_store(step, store):
    shutil.rmtree(store, ignore_errors=True)
    return shutil.copytree(step.before, store) if step.before else store


def time_in_subprocess(call, kill_after_seconds=None):
    """Return the seconds that `call` takes in a forked process, or None if it was killed."""
    start_time = time.monotonic()
    if not (pid := os.fork()):
        try:
            if kill_after_seconds is not None:
                threading.Timer(kill_after_seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
            call()
            os._exit(0)
        finally:
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return None if exit_code else time.monotonic() - start_time


def assert_committed_values_match(store, final_store):
    if not is_store(store):  # stopped before its first commit
        return
    dataset, table = gpumeth.open(store), gpumeth.samples(store)
    assert set(xr.open_zarr(store).data_vars) == set(dataset.data_vars)
    for name in dataset.data_vars:
        committed_ids = table.index[table.get(f"{name}_status", table["import_status"]) == "ok"]
        assert_same_values(dataset[name].to_pandas(), read_layer(final_store, name)[committed_ids])


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("total_kills", [4, *mark_exhaustive(67)])
def test_rerun_after_random_kill_matches_uninterrupted_run(
    name, total_kills, pipeline_steps, tmp_path
):
    step, store = pipeline_steps[name], tmp_path / "s"
    rng = np.random.default_rng(STEPS.index(name))
    reset_store(step, store)
    duration_seconds, kill_count = time_in_subprocess(lambda: step.call(store)), 0
    while kill_count < total_kills:
        reset_store(step, store)
        delay_seconds = rng.uniform(0, duration_seconds)
        if time_in_subprocess(lambda: step.call(store), delay_seconds):
            duration_seconds *= 0.98
            continue
        kill_count += 1
        assert_committed_values_match(store, step.after)
        step.call(store)
        assert_same_stores(store, step.after)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("requires permission to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_disk(disk, free_bytes):
    with (disk / "filler").open("wb") as filler_file:
        os.posix_fallocate(filler_file.fileno(), 0, shutil.disk_usage(disk).free - free_bytes)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("case_count", [1, *mark_exhaustive(19)])
def test_step_preserves_committed_data_on_full_disk(
    name, case_count, pipeline_steps, small_disk, monkeypatch
):
    step, store = pipeline_steps[name], small_disk / "s"
    rng = np.random.default_rng(STEPS.index(name))
    monkeypatch.setattr(writer, "check_disk_space", lambda *_: None)  # as if another job filled it
    sizes = [
        sum(f.stat().st_size for f in s.rglob("*")) if s else 0 for s in (step.before, step.after)
    ]
    for free_bytes in (0, *rng.integers(0.9 * (sizes[1] - sizes[0]), size=case_count)):
        reset_store(step, store)
        fill_disk(small_disk, free_bytes)
        with pytest.raises(gpumeth.GpumethError, match="No space left"):
            step.call(store)
        assert_committed_values_match(store, step.after)
        (small_disk / "filler").unlink()
        step.call(store)
        assert_same_stores(store, step.after)


@pytest.mark.parametrize("name", STEPS)
def test_step_rejects_insufficient_disk_space(name, pipeline_steps, tmp_path, monkeypatch):
    step = pipeline_steps[name]
    store = reset_store(step, tmp_path / "s")
    monkeypatch.setattr(backends.shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * 10**6))
    with pytest.raises(gpumeth.GpumethError, match=r"needs \d+ MB, and its disk has 3 MB free"):
        step.call(store)
    if step.before:
        assert gpumeth.info(store) == gpumeth.info(step.before) | {"path": str(store)}
    else:
        assert not is_store(store)


SLOW_WRITER_SCRIPT = """
import sys, time
from gpumeth.cli.main import main
from gpumeth.store.writer import StoreWriter
stage_shard, calls = StoreWriter.stage_shard, []
def stage_shard_slowly(*arguments):
    calls.append(print("staging", flush=True) if len(calls) == 2 else None)
    time.sleep(0.5)
    return stage_shard(*arguments)
StoreWriter.stage_shard = stage_shard_slowly
main(sys.argv[1:])
"""


def start_slow_normalize(store, *options):
    command = [sys.executable, "-c", SLOW_WRITER_SCRIPT, "normalize", store, *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_termination_signal_commits_completed_tasks(stop_signal, pipeline_steps, tmp_path):
    store = reset_store(pipeline_steps["normalize"], tmp_path / "s")
    with start_slow_normalize(store, "--workers", "1") as process:
        assert process.stdout.readline() == "staging\n"
        process.send_signal(stop_signal)
        stderr = process.stderr.read()
    assert process.returncode == 128 + stop_signal and f"Stopped by {stop_signal.name}" in stderr
    assert "Traceback" not in stderr
    assert 16 <= (gpumeth.normalize(store)["status"] == "present").sum() < 40
    assert_same_stores(store, pipeline_steps["normalize"].after)


@pytest.fixture
def partition_reads(monkeypatch):
    """A count of partition reads. Read number `interrupt_at` raises `KeyboardInterrupt`."""
    state, original_method = (
        SimpleNamespace(count=0, interrupt_at=None),
        BetaMatrix._iter_tile_slices,
    )

    def count_and_iter_tiles(*arguments):
        state.count += 1
        if state.count == state.interrupt_at:
            raise KeyboardInterrupt
        return original_method(*arguments)

    monkeypatch.setattr(BetaMatrix, "_iter_tile_slices", count_and_iter_tiles)
    monkeypatch.setattr(loading, "_MIN_CHECKPOINT_VALUES", 0)
    return state


TINY_RESOURCES = {"device": "cpu", "memory": "2MB", "workers": 1}
ANALYSES = {
    "correct": lambda s: gpumeth.correct(s, batch="slide", keep="case", **TINY_RESOURCES),
    "harman": lambda s: gpumeth.correct(
        s, batch="slide", keep="case", method="harman", **TINY_RESOURCES
    ),
    "factors": lambda s: gpumeth.factors(s, test="case", k=2, **TINY_RESOURCES),
    "ewas": lambda s: gpumeth.ewas(s, test="case", **TINY_RESOURCES),
    "select": lambda s: gpumeth.select(s, **TINY_RESOURCES),
}


@pytest.mark.parametrize("name", ANALYSES)
@pytest.mark.parametrize("fraction", [0.4, 0.8])
def test_analysis_resumes_from_checkpoint(
    name, fraction, pipeline_steps, partition_reads, tmp_path
):
    uninterrupted_store = reset_store(pipeline_steps["correct"], tmp_path / "a")
    store = reset_store(pipeline_steps["correct"], tmp_path / "b")
    expected, partition_count = ANALYSES[name](uninterrupted_store), partition_reads.count
    partition_reads.count, partition_reads.interrupt_at = 0, int(fraction * partition_count) + 1
    with pytest.raises(KeyboardInterrupt):
        ANALYSES[name](store)
    pd.testing.assert_frame_equal(ANALYSES[name](store), expected, check_exact=True)
    assert partition_reads.count == partition_count + 1
    assert_same_stores(store, uninterrupted_store)
    assert all(
        file.suffix == ".lock" for file in checkpoint.get_checkpoint_directory(store).iterdir()
    )


@pytest.mark.parametrize("change", ["sheet", "covariates", "torn write", "removal"])
def test_stale_or_corrupt_checkpoint_is_ignored(change, pipeline_steps, partition_reads, tmp_path):
    store = reset_store(pipeline_steps["correct"], tmp_path / "s")
    covariates_path = tmp_path / "covariates.csv"
    table = gpumeth.samples(store)
    table[["age"]].to_csv(covariates_path)

    def run_ewas():
        return gpumeth.ewas(store, test="case", factors=covariates_path, **TINY_RESOURCES)

    partition_reads.interrupt_at = 4
    with pytest.raises(KeyboardInterrupt):
        run_ewas()
    (checkpoint_path,) = (
        path for path in checkpoint.get_checkpoint_directory(store).iterdir() if not path.suffix
    )
    if change == "sheet":
        gpumeth.samples(store, update=table[["case"]].assign(case=np.arange(40) // 2 % 2))
    elif change == "covariates":
        (table[["age"]] ** 2).to_csv(covariates_path)
    elif change == "torn write":
        checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-9] + bytes(9 + 3))
    else:
        gpumeth.samples(store, remove=table.index[0])
        assert not checkpoint_path.exists()
    pd.testing.assert_frame_equal(run_ewas(), run_ewas(), check_exact=True)


def test_expired_lease_of_remote_host_is_acquired(study, monkeypatch, caplog):
    holder = {"host": "node17", "process": os.getpid(), "space": "elsewhere"}
    (study.normalized_store / ".gpumeth/leases/99").write_text(json.dumps(holder))
    monkeypatch.setattr(lease, "_LEASE_TTL_SECONDS", 0.3)
    with caplog.at_level(logging.WARNING):
        assert gpumeth.samples(study.normalized_store, exclude=study.ids[0])["excluded"].sum() == 1
    assert "on node17" in caplog.text


def test_suspended_writer_cannot_commit_after_lease_expiry(pipeline_steps, tmp_path, monkeypatch):
    store = reset_store(pipeline_steps["normalize"], tmp_path / "s")
    monkeypatch.setattr(lease, "_LEASE_TTL_SECONDS", 0.3)
    with start_slow_normalize(store, "--method", "noob") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        gpumeth.normalize(store, method="gmqn+bmiq", overwrite=True)
        process.send_signal(signal.SIGCONT)
        stderr = process.stderr.read()
    assert process.returncode == 2 and "another process acquired it" in stderr
    assert_same_stores(store, pipeline_steps["normalize"].after)


def test_lease_is_mutually_exclusive(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_POLL_INTERVAL_SECONDS", 0.001)
    holders, holder_counts = [], []

    def acquire_repeatedly():
        for _ in range(15):
            with lease.Lease(tmp_path):
                holders.append(1)
                time.sleep(0.001)
                holder_counts.append(len(holders))
                holders.pop()

    threads = [threading.Thread(target=acquire_repeatedly) for _ in range(6)]
    for thread_method in (threading.Thread.start, threading.Thread.join):
        list(map(thread_method, threads))
    assert holder_counts == [1] * 90


def test_readers_see_consistent_snapshots_during_write(pipeline_steps, tmp_path):
    step, committed_counts = pipeline_steps["normalize"], set()
    store, expected = reset_store(step, tmp_path / "s"), read_layer(step.after)
    frequent_commits = "from gpumeth.store import writer; writer._COMMIT_INTERVAL_SECONDS = 0"
    program = frequent_commits + SLOW_WRITER_SCRIPT
    command = [sys.executable, "-c", program, "normalize", store, "--workers", "1"]
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if "beta" in (dataset := gpumeth.open(store)):
                is_committed = (dataset["beta_status"] == "ok").to_numpy()
                assert_same_values(dataset["beta"].to_pandas(), expected.loc[:, is_committed])
                assert dataset["beta"][:, ~is_committed].isnull().all()
                committed_counts.add(is_committed.sum())
            time.sleep(0.05)
    assert process.returncode == 0 and len(committed_counts) > 1
