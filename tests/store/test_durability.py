"""The order of syncs and renames that makes a commit survive a power failure.

conftest.py disables `os.fsync` for the session, so only these tests detect a missing sync.
"""

import os
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

import gpumeth
from gpumeth.store import writer
from gpumeth.store.metadata import METADATA_FILE
from gpumeth.store.schema import INTERNAL_DIRECTORY

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")


class FileEvent(NamedTuple):
    path: Path
    target: Path | None = None  # None for a sync; the new name for a rename or link


@pytest.fixture
def file_events(study, monkeypatch):
    """The syncs, renames and links of this process, in order."""
    events = []

    def record_sync(descriptor):
        events.append(FileEvent(Path(f"/proc/self/fd/{descriptor}").readlink()))

    def wrap_rename(function):
        def record_rename(source, target, **options):
            function(source, target, **options)
            events.append(FileEvent(Path(source).resolve(), Path(target).resolve()))

        return record_rename

    monkeypatch.setattr(os, "fsync", record_sync)
    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, wrap_rename(getattr(os, name)))
    monkeypatch.setattr(writer, "_COMMIT_INTERVAL_SECONDS", 0)
    return events


def assert_commit_order(events, store):
    """Check `events` against the commit protocol, and return the keys of the data files."""
    store, data_keys = store.resolve(), set()
    synced_files, unsynced_directories = set(), set()
    is_commit_unsynced = is_data_uncommitted = False
    for path, target in events:
        if target is None:
            synced_files.add(path)
            unsynced_directories.discard(path)
            is_commit_unsynced &= path != store
            continue
        is_synced = path in synced_files
        synced_files.difference_update([path, target])
        if is_synced:
            synced_files.add(target)
        if not target.is_relative_to(store) or target.is_relative_to(store / INTERNAL_DIRECTORY):
            continue
        key = target.relative_to(store)
        assert not is_commit_unsynced, f"the root directory was not synced before writing {key}"
        if key == Path(METADATA_FILE):
            assert is_synced, "the root metadata was not synced before its rename"
            assert not unsynced_directories, f"{unsynced_directories} not synced before the commit"
            is_commit_unsynced, is_data_uncommitted = True, False
        elif key.name != METADATA_FILE:  # the next writer regenerates an array's own metadata
            assert is_synced, f"data file {key} was not synced before its rename"
            unsynced_directories.update(store / parent for parent in key.parents)
            data_keys.add(key)
            is_data_uncommitted = True
    assert not is_commit_unsynced, "the root directory was not synced after the last commit"
    assert not is_data_uncommitted, "no commit followed the last data file"
    return data_keys


def list_data_files(store):
    """Return the inode of each chunk file, by key."""
    return {
        key: path.stat().st_ino
        for path in store.rglob("*")
        if (key := path.relative_to(store)).parts[0] != INTERNAL_DIRECTORY
        and path.is_file()
        and path.name != METADATA_FILE
    }


def import_arrays(study):
    for inputs in (study.get_idat_path(0), study.idats):  # the second replaces a partial shard
        gpumeth.import_arrays(inputs, store=study.store, manifest=study.manifest, shard_samples=8)


def normalize_store(study):
    gpumeth.normalize(study.normalized_store, method="raw", overwrite=True, device="cpu")


def update_samples(study):
    gpumeth.samples(study.normalized_store, update=pd.DataFrame({"age": [101]}, study.ids[:1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write_store", "store_name", "array_key"),
    [
        (import_arrays, "store", "meth"),
        (normalize_store, "normalized_store", "beta"),
        (update_samples, "normalized_store", "age"),
    ],
)
def test_commit_syncs_in_protocol_order(write_store, store_name, array_key, study, file_events):
    store = getattr(study, store_name)
    previous_files = list_data_files(store)
    write_store(study)
    checked_keys = assert_commit_order(file_events, store)
    written_keys = {key for key, _ in list_data_files(store).items() - previous_files.items()}
    assert array_key in {key.parts[0] for key in written_keys}
    assert written_keys <= checked_keys


def test_removal_syncs_deletions_before_its_last_commit(study, file_events, monkeypatch):
    """Otherwise a power failure could restore an erased sample's old chunks."""
    store, deletions, remove_path = study.normalized_store.resolve(), [], writer.remove_path

    def record_deletion(path):
        if not path.is_relative_to(store / INTERNAL_DIRECTORY):
            deletions.append((len(file_events), path))
        remove_path(path)

    monkeypatch.setattr(writer, "remove_path", record_deletion)
    gpumeth.samples(store, remove=[study.ids[3]])
    assert_commit_order(file_events, store)
    commits = [i for i, event in enumerate(file_events) if event.target == store / METADATA_FILE]
    assert deletions
    for index, path in deletions:
        directory = next(parent for parent in path.parents if parent.exists())
        assert FileEvent(directory) in file_events[index : commits[-1]]
