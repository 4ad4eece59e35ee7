"""Pending shards that tasks fill in place, each with one range of probes of every shard.

An uncompressed chunk has a fixed offset, so the values are written only once. All tasks must run
on one host, since hosts of a network file system can overwrite each other's parts of a page.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpumeth.store import compiled_io
from gpumeth.store.shards import ChunkBuffer, CorruptFileError, encode_index, make_labels
from gpumeth.store.staging import StagingStore
from gpumeth.utils.filesystem import is_s3_path, translate_write_errors
from gpumeth_kernels.chunk_io import IS_SUPPORTED


def supports_positional_writes(store: StagingStore) -> bool:
    return IS_SUPPORTED and not (store.metadata.compress or is_s3_path(store.path))


class PositionalShards:
    """The next versions of the shards of `columns`, in files that are named by shard number.

    Sample `columns[i]` is row `rows[i]` of the tiles. A shard's covered samples are retained.
    """

    def __init__(
        self, store: StagingStore, name: str, directory: Path, columns: np.ndarray, rows: np.ndarray
    ) -> None:
        self._store, self._name, self._directory = store, name, directory
        self._layer = layer = store.metadata.layers[name]
        self._columns, self._rows = columns, rows
        self._shards = np.unique(columns // layer.shard_width).tolist()
        covered = np.setdiff1d(np.flatnonzero(store.get_coverage(name)), columns)
        self._retained = covered[np.isin(covered // layer.shard_width, self._shards)]
        self._is_mixed = np.isin(columns // layer.shard_width, self._retained // layer.shard_width)
        offsets = ChunkBuffer(layer).uncompressed_offsets
        self._index_offset, self._index = int(offsets[-1]), encode_index(np.diff(offsets))

    def split_probes(self, approximate_width: int) -> list[range]:
        """Return partitions of whole chunks. An older input layer may have another chunk height."""
        length, height = self._layer.length, self._layer.chunk_height
        width = max(round(approximate_width / height), 1) * height
        return [range(start, min(start + width, length)) for start in range(0, length, width)]

    def create_file(self, path: Path) -> None:
        """Write a shard's index. Any chunks that an interrupted call has written are kept."""
        with (
            translate_write_errors(self._store.path),
            os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file,
        ):
            file.seek(self._index_offset)
            file.write(self._index)

    def has_partition(self, partition: range) -> bool:
        """Return whether all its chunks are intact. An unwritten one fails its checksum too."""
        chunk, height = ChunkBuffer(self._layer), self._layer.chunk_height
        first, last = partition[0] // height, partition[-1] // height
        try:
            for shard in reversed(self._shards):
                with chunk.open_shard(self._directory / str(shard), first, last) as load_chunk:
                    for chunk_index in range(first, last + 1):
                        load_chunk(chunk_index)
        except CorruptFileError:
            return False
        return True

    def write_partition(self, partition: range, tiles: Sequence[np.ndarray]) -> None:
        """Write `tiles`, which are consecutive blocks of `partition`, a range of whole chunks."""
        is_mixed = self._is_mixed
        if not is_mixed.all():
            self._write_chunks(partition, self._columns[~is_mixed], self._rows[~is_mixed], tiles)
        if is_mixed.any():
            retained = self._store.read_layer(self._name, self._retained, np.array(partition))
            added = np.hstack([tile[self._rows[is_mixed]] for tile in tiles])
            columns = np.concatenate([self._retained, self._columns[is_mixed]])
            values = np.vstack([retained, added])
            self._write_chunks(partition, columns, np.arange(len(columns)), [values])

    def _write_chunks(
        self, partition: range, columns: np.ndarray, rows: np.ndarray, tiles: Sequence[np.ndarray]
    ) -> None:
        layer, chunk = self._layer, ChunkBuffer(self._layer)
        if partition.stop == layer.length and (count := -layer.length % layer.chunk_height):
            padding = np.full((len(tiles[0]), count), layer.fill_value, layer.dtype)
            if layer.label:
                labels = make_labels(layer, columns).view(np.uint8)
                padding.view(np.uint8)[rows, -labels.shape[1] :] = labels
            tiles = [*tiles, padding]
        chunk.values[:] = layer.fill_value
        with translate_write_errors(self._store.path):
            compiled_io.write_values(
                self._directory, layer, columns, rows, partition.start, tiles, chunk.buffer
            )
