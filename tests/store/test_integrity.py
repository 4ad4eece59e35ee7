"""Shards in the wrong position, and the files that a killed command leaves."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from test_erasure import IDS, create_store, write_betas

import gpumeth
from fault_injection import kill_at_rename
from gpumeth.store.reader import Store
from gpumeth.store.shards import choose_chunk_height
from gpumeth.utils.filesystem import open_atomic
from support import ROOT, assert_same_values, read_layer, snapshot_files


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
def test_misplaced_shard_fails_verify_reads_and_appends(compress, tmp_path):
    store, other_store = (
        create_store(tmp_path / name, IDS[:10], probe_count=8192, compress=compress)
        for name in ("s", "other")
    )
    path = store / "beta_raw/c/0/1"
    shutil.copy(path, outdated_shard := tmp_path / "outdated")
    gpumeth.import_arrays(write_betas(tmp_path / "b.csv", IDS[10:], 8192, 1), store=store)
    gpumeth.correct(store, method="quantile")
    assert gpumeth.verify(store).empty
    for source in (
        store / "beta_raw/c/0/0",
        store / "beta_quantile/c/0/1",
        store / "flags/c/0/1",
        other_store / "beta_raw/c/0/0",
        outdated_shard,
    ):
        shutil.copy(source, path)
        (error_message,) = gpumeth.verify(store)["problem"]
        assert str(path) in error_message
        for rows in (None, np.arange(5)):
            with pytest.raises(gpumeth.GpumethError, match="beta_raw/c/0/1"):
                Store(store).read_layer("beta_raw", np.arange(8, 12), rows)
    shutil.copy(store / "beta_raw/c/0/0", store / "flags/c/0/0")
    shutil.copy(store / "beta_raw/c/0/0", other_store / "beta_raw/c/0/0")
    assert "flags" in set(gpumeth.verify(store)["part"])
    assert list(gpumeth.verify(other_store)["part"]) == ["beta_raw"]
    with pytest.raises(gpumeth.GpumethError, match="belongs to another"):
        gpumeth.import_arrays(write_betas(tmp_path / "c.csv", ["Q001"], 8192, 2), store=store)


def test_verify_finds_misplaced_shards_without_labels(tmp_path):
    store = create_store(tmp_path / "s")
    gpumeth.correct(store, method="quantile")
    metadata = json.loads((store / "zarr.json").read_text())
    del metadata["attributes"]["gpumeth_extensions"]
    (store / "zarr.json").write_text(json.dumps(metadata))
    assert gpumeth.verify(store).empty
    for name in ("beta_raw", "beta_quantile"):
        shutil.copy(store / name / "c/0/0", store / name / "c/0/1")
    assert list(gpumeth.verify(store)["part"]) == ["beta_quantile", "beta_quantile", "beta_raw"]


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_remove_supports_each_store_format(version, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/stores/format{version}.tar.gz", tmp_path, filter="data")
    expected = read_layer(store := tmp_path / f"format{version}.zarr")
    gpumeth.samples(store, remove=(sample_id := expected.columns[0]))
    assert sample_id.encode() not in b"".join(snapshot_files(store).values())
    assert gpumeth.verify(store).empty
    assert_same_values(read_layer(store), expected.drop(columns=sample_id))


@pytest.mark.parametrize("length", [1, 7, 4090, 4096, 8192, 485_577])
def test_chunk_height_leaves_padding_for_labels(length):
    assert -length % choose_chunk_height(length, 8) >= 8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("name", ["b.csv", "b.parquet", "b.h5ad"])
def test_export_deletes_partial_file_of_killed_run(name, tmp_path):
    store, output = create_store(tmp_path / "s"), tmp_path / "output" / name
    assert kill_at_rename(0, lambda: gpumeth.export(store, output, device="cpu"))
    (partial_file,) = output.parent.iterdir()
    assert not partial_file.name.startswith(".")
    gpumeth.export(store, output)
    assert list(output.parent.iterdir()) == [output]


def test_open_atomic_keeps_concurrent_writer_file(tmp_path):
    program = (
        "import sys, pathlib; from gpumeth.utils.filesystem import open_atomic\n"
        "with open_atomic(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with open_atomic(tmp_path / "a") as first_file:
            first_file.write(b"first")
            with open_atomic(tmp_path / "a") as second_file:
                second_file.write(b"second")
        assert len(list(tmp_path.glob("*.partial"))) == 1
        process.send_signal(signal.SIGKILL)
    with open_atomic(tmp_path / "b"):
        assert (tmp_path / "a").read_bytes() == b"first"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
