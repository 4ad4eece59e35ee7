"""Kills, full disks, read-only stores and concurrent writers."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr

import gpumeth
from fault_injection import kill_at_rename, run_in_child
from gpumeth.store import lease, shards, writer
from gpumeth.store.metadata import is_store
from support import assert_same_values, mark_exhaustive, read_layer, read_table, snapshot_files

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork")]


@pytest.fixture(autouse=True)
def _frequent_commits(monkeypatch):
    monkeypatch.setattr(shards, "_MIN_SHARD_WIDTH", 4)
    monkeypatch.setattr(shards, "_MAX_SHARD_WIDTH", 4)
    monkeypatch.setattr(writer, "_COMMIT_INTERVAL_SECONDS", 0)


def iter_kill_points(initial_store, store, action, stride):
    """Reset `store` to `initial_store`, kill `action` at every `stride`-th rename, and yield."""
    for step in itertools.count(0, stride):
        shutil.rmtree(store, ignore_errors=True)
        if initial_store:
            shutil.copytree(initial_store, store)
        if not kill_at_rename(step, action):
            assert step > 5 * stride
            return
        yield


@pytest.mark.parametrize("stride", [47, *mark_exhaustive(17)])
def test_run_resumes_after_kill(stride, study, tmp_path):
    expected = read_layer(study.normalized_store)

    def run_command():
        return gpumeth.run(study.idats, store=study.store, manifest=study.manifest, device="cpu")

    committed_counts = set()
    for _ in iter_kill_points(None, study.store, run_command, stride):
        committed_ids = []
        if is_store(study.store):
            table = gpumeth.samples(study.store)
            committed_ids = list(table.index[table["beta_status"] == "ok"])
            assert_same_values(read_layer(study.store), expected[committed_ids])
            assert_same_values(
                xr.open_zarr(study.store)["beta"].to_pandas(), expected[committed_ids]
            )
            if len(committed_ids) < 14:
                with pytest.raises(gpumeth.GpumethError, match="unfinished"):
                    gpumeth.export(study.store, tmp_path / "b.csv")
        assert (run_command()["status"] == "present").sum() == len(committed_ids)
        assert_same_values(read_layer(study.store), expected)
        assert gpumeth.verify(study.store).empty
        committed_counts.add(len(committed_ids))
    assert len(committed_counts) >= 4


@pytest.mark.parametrize("stride", [53, *mark_exhaustive(19)])
def test_append_is_atomic_for_export_after_kill(stride, study, tmp_path):
    initial_store, expected = tmp_path / "initial", read_layer(study.normalized_store)
    gpumeth.run(
        [study.get_idat_path(n) for n in range(6)], store=initial_store, manifest=study.manifest
    )

    def run_command():
        gpumeth.run(study.idats, store=study.store, device="cpu")

    for _ in iter_kill_points(initial_store, study.store, run_command, stride):
        gpumeth.export(study.store, tmp_path / "b.csv")
        exported = read_table(tmp_path / "b.csv")
        assert exported.shape[1] in (6, 14)
        assert_same_values(expected, exported)
        run_command()
        assert_same_values(read_layer(study.store), expected)


def test_interrupted_import_does_not_block_later_imports(study, tmp_path):
    options = {"store": study.store, "manifest": study.manifest, "device": "cpu"}
    step = next(
        step
        for step in itertools.count(10, 3)
        if kill_at_rename(step, lambda: gpumeth.run(study.get_idat_path(0), **options))
        and is_store(study.store)
    )
    assert list(gpumeth.samples(study.store)["import_status"]) == ["pending"], step
    gpumeth.run(study.get_idat_path(1), **options)
    assert "interrupted" in gpumeth.samples(study.store)["import_reason"].iloc[0]
    gpumeth.export(study.store, tmp_path / "b.csv")
    assert list(read_table(tmp_path / "b.csv")) == [study.ids[1]]


def test_layer_rebuild_is_atomic_after_kill(study, tmp_path):
    initial_store = tmp_path / "initial"
    gpumeth.run(study.idats, store=initial_store, manifest=study.manifest)
    gpumeth.normalize(study.normalized_store, map="published", overwrite=True)
    layers = {"affine": read_layer(initial_store), "published": read_layer(study.normalized_store)}

    def rebuild_layer():
        gpumeth.normalize(study.store, map="published", device="cpu", overwrite=True)

    kill_points = iter_kill_points(initial_store, study.store, rebuild_layer, stride=7)
    for index, _ in enumerate(kill_points):
        dataset = xr.open_zarr(study.store)
        (map_name,) = set(dataset["beta_map"].to_numpy())
        assert_same_values(dataset["beta"].to_pandas(), layers[map_name])
        map_name = "affine" if index % 2 else "published"  # revert or resume the rebuild
        gpumeth.normalize(study.store, map=map_name, overwrite=True)
        assert_same_values(read_layer(study.store), layers[map_name])


def test_remove_resumes_after_kill(study):
    sample_bytes = read_layer(study.normalized_store, "meth").iloc[:16, 2].to_numpy().tobytes()

    def remove_sample():
        gpumeth.samples(study.store, remove=study.ids[2])

    for _ in iter_kill_points(study.normalized_store, study.store, remove_sample, stride=9):
        assert_same_values(read_layer(study.normalized_store), read_layer(study.store))
        remove_sample()
        content = b"".join(snapshot_files(study.store).values())
        assert sample_bytes not in content and study.ids[2].encode() not in content


@pytest.mark.parametrize("max_file_count", [0, 30, 75, 140, 200])
def test_run_preserves_committed_data_on_enospc(max_file_count, study, cli, monkeypatch):
    gpumeth.run(
        [study.get_idat_path(n) for n in range(6)], store=study.store, manifest=study.manifest
    )
    counter, original_open = itertools.count(), Path.open

    def open_on_full_disk(path, mode="r", *args, **kwargs):
        if "w" in mode and next(counter) >= max_file_count:
            original_open(path, mode).close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original_open(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        result = cli(*study.run_arguments)
    assert result.code == 2 and f"Cannot write {study.store}: No space left" in result.err
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store).iloc[:, :6])
    assert cli(*study.run_arguments).code == 0
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store))


def test_read_only_store_allows_reads_and_rejects_writes(study, tmp_path):
    gpumeth.verify(study.normalized_store)  # so that the child has nothing left to import
    gpumeth.samples(study.normalized_store, exclude=[])
    for path in (study.normalized_store, *study.normalized_store.rglob("*")):
        path.chmod(0o555)
    tmp_path.chmod(0o755)

    def check_as_unprivileged_user():
        os.chdir(tmp_path)
        if os.geteuid() == 0:  # root ignores permissions
            os.setuid(65534)
        assert gpumeth.info("clean.zarr")["samples"] == 14
        with pytest.raises(
            gpumeth.GpumethError, match=r"Cannot write clean\.zarr: Permission denied"
        ):
            gpumeth.samples("clean.zarr", exclude=study.ids[0])

    assert run_in_child(check_as_unprivileged_user) == 0


def test_lease_rejects_second_writer_and_allows_readers(study, cli, monkeypatch):
    monkeypatch.setattr(lease, "_ACQUIRE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_HEARTBEAT_INTERVAL_SECONDS", 0.05)
    with writer.open_writer(study.normalized_store):
        result = cli("samples", study.normalized_store, "--exclude", study.ids[0])
        assert result.code == 2 and "Another command is writing" in result.err
        assert cli("verify", study.normalized_store).code == 0


def test_concurrent_runs_both_commit(study):
    options = ["--store", study.store, "--manifest", study.manifest]
    command = [sys.executable, "-m", "gpumeth", "run", *options]
    processes = [
        subprocess.Popen([*command, *map(study.get_idat_path, indices)])
        for indices in (range(9), range(5, 14))
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_layer(study.store).shape[1] == 14
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store))
