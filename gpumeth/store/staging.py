"""Shards that tasks have written, and that are not yet part of the store."""

import hashlib
import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpumeth.store.backends import (
    create_directory,
    list_directory,
    move_file,
    remove_path,
    sync_if_local,
)
from gpumeth.store.metadata import StoreMetadata
from gpumeth.store.reader import Store
from gpumeth.store.schema import INTERNAL_DIRECTORY
from gpumeth.store.shards import choose_shard_width, group_by_block, write_shard
from gpumeth.utils.filesystem import translate_write_errors
from gpumeth.utils.identifiers import as_slice

# These columns and the layers determine a task's output.
_STATE_COLUMNS = ("sample_id", "import_status", "import_file", "import_stamp", "slide", "position")


@dataclass
class StagedShard:
    layer: str
    shard: int
    path: Path
    columns: np.ndarray  # the samples that it adds


@dataclass
class PartitionResult:
    """A task's output: its shards, and new values for the sample table."""

    columns: np.ndarray
    column_values: dict[str, np.ndarray]
    shards: list[StagedShard] = field(default_factory=list)


class StagingStore(Store):
    """The view of a store for tasks. It takes no lock, and writes only to `staging_directory`."""

    staging_directory: Path

    @property
    def shard_width(self) -> int:
        return self.metadata.shard_samples or choose_shard_width(self.n_probes)

    def partition_by_shard(self, columns: np.ndarray, shard_count: int = 1) -> list[np.ndarray]:
        """Split `columns` into groups of `shard_count` shards. Each shard then has one writer."""
        shards = [columns[indices] for _, indices in group_by_block(columns, self.shard_width)]
        starts = range(0, len(shards), shard_count)
        return [np.concatenate(shards[start : start + shard_count]) for start in starts]

    def create_staging_path(self) -> Path:
        return self.staging_directory / uuid.uuid4().hex

    def stage_shard(
        self, name: str, columns: np.ndarray, values: np.ndarray, is_valid: np.ndarray
    ) -> StagedShard:
        """Write the next version of a shard, adding the `is_valid` rows. This is thread-safe."""
        layer = self.metadata.layers[name]
        shard = int(columns[0]) // layer.shard_width
        is_retained = layer.get_shard_coverage(shard)
        if not is_valid.all():
            columns, values = columns[is_valid], values[is_valid]
        staged_path = self.create_staging_path()
        with translate_write_errors(self.path):
            previous_path = self.path / layer.get_shard_key(shard)
            indices = columns % layer.shard_width
            write_shard(staged_path, layer, indices, values, previous_path, is_retained)
        return StagedShard(name, shard, staged_path, columns)

    def stage_shards(
        self, name: str, columns: np.ndarray, values: np.ndarray, is_valid: np.ndarray
    ) -> list[StagedShard]:
        """Call `stage_shard` for each shard of `columns` that has a valid row."""
        shards = (as_slice(rows) for _, rows in group_by_block(columns, self.shard_width))
        return [
            self.stage_shard(name, columns[rows], values[rows], is_valid[rows])
            for rows in shards
            if is_valid[rows].any()
        ]


def _compute_state_digest(metadata: StoreMetadata) -> str:
    layers = {name: layer.to_json() for name, layer in metadata.layers.items()}
    columns = sorted((v.name, v.checksum) for v in metadata.vectors if v.name in _STATE_COLUMNS)
    return hashlib.sha256(json.dumps([layers, columns], sort_keys=True).encode()).hexdigest()[:24]


class PendingFiles:
    """Completed, uncommitted files. They are valid until the store's state digest changes."""

    def __init__(self, store_path: Path, metadata: StoreMetadata, name: str) -> None:
        state_digest = _compute_state_digest(metadata)
        self.directory = store_path / INTERNAL_DIRECTORY / "shelves" / state_digest / name

    def create_directory(self) -> None:
        create_directory(self.directory)

    def list_names(self) -> set[str]:
        return {file.name for file in list_directory(self.directory)}

    def add_file(self, source_path: Path, name: str) -> Path:
        sync_if_local(source_path)
        move_file(source_path, self.directory / name)
        return self.directory / name


def delete_stale_pending_files(store_path: Path, metadata: StoreMetadata) -> None:
    for directory in list_directory(store_path / INTERNAL_DIRECTORY / "shelves"):
        if directory.name != _compute_state_digest(metadata):
            remove_path(directory)
