"""Shards that are filled in place, one range of probes at a time."""

import shutil

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.io.manifest.model import Manifest, write_store_manifest
from gpumeth.methods.batch_correction import driver
from gpumeth.store.positional_shards import PositionalShards
from gpumeth.store.schema import OK, PROBE
from gpumeth.store.staging import PartitionResult
from gpumeth.store.writer import StorageOptions, open_writer
from support import assert_same_stores

SAMPLE_COUNT, PROBE_COUNT = 30, 9000
PARTITIONS = [range(4096), range(4096, 8192), range(8192, PROBE_COUNT)]
BETAS = np.random.default_rng(0).uniform(0.3, 0.4, (SAMPLE_COUNT, PROBE_COUNT)).astype(np.float32)
OPTIONS = {"batch": "slide", "keep": "none", "memory": "1MB", "workers": 1, "device": "cpu"}


def stage_shards(writer, name, columns):
    return [
        writer.stage_shard(name, part, BETAS[part], np.ones(len(part), bool))
        for part in writer.partition_by_shard(columns)
    ]


@pytest.fixture
def store(tmp_path):
    with open_writer(tmp_path / "s", create=True) as writer:
        writer.set_storage_options(StorageOptions(shard_samples=8))
        probes = pd.DataFrame(index=pd.Index(map("cg{:08}".format, range(PROBE_COUNT))))
        write_store_manifest(writer, Manifest("", probes), np.ones(PROBE_COUNT, bool))
        writer.add_layer("beta_raw", PROBE, "float32", {"method": "import"})
        columns = np.arange(SAMPLE_COUNT)
        writer.add_samples(list(map("S{}".format, columns)))
        writer.samples = writer.samples.assign(slide=(columns % 3).astype(str), import_status=OK)
        shards = stage_shards(writer, "beta_raw", columns)
        writer.commit_results([PartitionResult(columns, {}, shards)])
    return tmp_path / "s"


@pytest.mark.parametrize("covered", [[], [8, 10, 28], [3, 8, 28]])
def test_positional_shards_equal_sequential_shards(covered, store, tmp_path):
    columns, covered = np.array([0, 1, 2, 4, 5, 6, 7, 9, 15, 25, 29]), np.array(covered, int)
    with open_writer(store) as writer:
        writer.add_layer("new", PROBE, "float32", {"method": "test"})
        writer.commit_results([PartitionResult(covered, {}, stage_shards(writer, "new", covered))])
        target = PositionalShards(writer, "new", tmp_path, columns, columns)
        expected_shards = stage_shards(writer, "new", columns)
        for shard in expected_shards:
            target.create_file(tmp_path / str(shard.shard))
        for partition in (range(4096, PROBE_COUNT), range(4096)):
            assert not target.has_partition(partition)
            tiles = np.split(BETAS[:, partition.start : partition.stop], [300, 4000], axis=1)
            target.write_partition(partition, tiles)
            assert target.has_partition(partition)
        for shard in expected_shards:
            assert (tmp_path / str(shard.shard)).read_bytes() == shard.path.read_bytes()


def test_failed_write_names_its_cause(store, tmp_path):
    columns = np.arange(SAMPLE_COUNT)
    with open_writer(store) as writer:
        target = PositionalShards(writer, "beta_raw", tmp_path, columns, columns)
        target.create_file(tmp_path / "0")
        with pytest.raises(gpumeth.GpumethError, match=r"Cannot write.*No such file"):
            target.write_partition(PARTITIONS[0], [BETAS[:, :4096]])


def interrupt_before_commit(store, monkeypatch):
    """Run `correct` until it has written every chunk, and return the directory of its files."""

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(driver, "fsync_path", raise_interrupt)
        gpumeth.correct(store, **OPTIONS)
    (directory,) = store.glob(".gpumeth/shelves/*/correct-*")
    return directory


@pytest.mark.parametrize("is_positional", [True, False])
def test_rerun_rewrites_torn_chunk(is_positional, store, tmp_path, monkeypatch):
    gpumeth.correct(expected_store := shutil.copytree(store, tmp_path / "expected"), **OPTIONS)
    directory = interrupt_before_commit(store, monkeypatch)
    assert sorted(path.name for path in directory.iterdir()) == ["0", "1", "2", "3"]
    with (directory / "1").open("r+b") as file:
        file.seek(200_000)
        file.write(bytes(4096))
    read_partitions, read_tiles = [], BetaMatrix.read_tiles

    def record_partition(matrix, partition, *arguments):
        read_partitions.append(partition)
        return read_tiles(matrix, partition, *arguments)

    monkeypatch.setattr(BetaMatrix, "read_tiles", record_partition)
    monkeypatch.setattr(driver, "supports_positional_writes", lambda _: is_positional)
    gpumeth.correct(store, **OPTIONS)
    assert read_partitions == PARTITIONS + (PARTITIONS[1:2] if is_positional else PARTITIONS)
    assert_same_stores(store, expected_store)
    assert gpumeth.verify(store).empty


def test_input_layer_may_have_another_chunk_height(store, tmp_path, monkeypatch):
    gpumeth.correct(expected_store := shutil.copytree(store, tmp_path / "expected"), **OPTIONS)
    monkeypatch.setattr("gpumeth.store.writer.choose_chunk_height", lambda *_: 4097)
    gpumeth.correct(store, **OPTIONS)
    assert_same_stores(store, expected_store, atol=1e-7)
