"""The second phase of a removal: deleting the removed samples' bytes from the store's files."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpumeth.errors import format_list
from gpumeth.store.backends import get_report_path, remove_path
from gpumeth.store.metadata import Layer
from gpumeth.store.reader import Store
from gpumeth.store.schema import PADDING_PREFIX, PHENOTYPE, REMOVED, SAMPLE
from gpumeth.store.shards import (
    CHECKSUM_BYTES,
    ChunkBuffer,
    CorruptFileError,
    check_shard,
    encode_index,
)
from gpumeth.utils.filesystem import get_store_cache_directory
from gpumeth.utils.messages import get_logger

if TYPE_CHECKING:
    from gpumeth.store.writer import StoreWriter

log = get_logger(__name__)

_BLOSC_SIZE_FIELD = slice(12, 16)
_SCAN_THREADS = 8


class RemovedValueFinder:
    """A search for removed samples in shards, which may be misplaced or restored from a backup."""

    def __init__(self, store: Store) -> None:
        self._path = store.path
        self._removed_columns = np.flatnonzero(store.samples["import_status"] == REMOVED)
        self._labels = [layer.label for layer in store.metadata.layers.values() if layer.label]

    def find_in_shard(self, layer: Layer, shard: int) -> tuple[np.ndarray, bool]:
        """Return a mask of the samples to erase, and whether the last chunk has data for any."""
        columns = shard * layer.shard_width + np.arange(layer.shard_width)
        is_removed, chunk = np.isin(columns, self._removed_columns), ChunkBuffer(layer)
        may_hold_removed = is_removed.any() or (layer.label and len(self._removed_columns))
        path = self._path / layer.get_shard_key(shard)
        if not may_hold_removed or not chunk.load_last_chunk(path):
            return is_removed, False
        if layer.label:
            is_labelled = np.isin(chunk.labels[:, 0], self._labels)
            is_removed[is_labelled] = np.isin(chunk.labels[is_labelled, 1], self._removed_columns)
        values = chunk.values[is_removed]
        return is_removed, values.tobytes() != np.full_like(values, layer.fill_value).tobytes()


def _find_chunk_offsets(path: Path, layer: Layer, content: bytes) -> list[int]:
    chunk = ChunkBuffer(layer)
    if not layer.compressed:
        return chunk.uncompressed_offsets.tolist()
    try:
        return chunk.read_chunk_offsets(path).tolist()
    except CorruptFileError:  # each Blosc header also gives the size of its chunk
        offsets = [0]
        for _ in range(layer.chunks_per_shard):
            header = content[offsets[-1] : offsets[-1] + _BLOSC_SIZE_FIELD.stop]
            size = int.from_bytes(header[_BLOSC_SIZE_FIELD], "little") + CHECKSUM_BYTES
            offsets.append(min(offsets[-1] + size, len(content)))
        return offsets


def _write_erased_shard(
    target: Path, source: Path, layer: Layer, is_erased: np.ndarray, *, is_covered: bool
) -> None:
    """Copy the shard `source` to `target`, with the fill value for the samples in `is_erased`.

    An unreadable chunk may hold their values anywhere, so none of its bytes is copied. If the shard
    `is_covered`, that chunk gets an invalid checksum, so that it never reads as missing values.
    """
    chunk, content, sizes = ChunkBuffer(layer), source.read_bytes(), []
    offsets, buffer = _find_chunk_offsets(source, layer, content), BytesIO(content)
    with target.open("wb") as file:
        for start, stop in pairwise(offsets):
            buffer.seek(start)
            size = stop - start
            is_corrupt = size <= CHECKSUM_BYTES or bool(chunk.read_chunk(buffer, size))
            chunk.values[slice(None) if is_corrupt else is_erased] = layer.fill_value
            encoded = bytearray(chunk.to_bytes())
            if is_corrupt and is_covered:
                encoded[-1] ^= 0xFF
            sizes.append(file.write(encoded))
        file.write(encode_index(np.array(sizes)))


def _erase_from_layer(
    writer: StoreWriter, layer: Layer, finder: RemovedValueFinder
) -> dict[int, Path]:
    """Return the corrupt files, by shard, among those that held a removed sample."""
    planned_shards = {column // layer.shard_width for column in writer.metadata.columns_to_erase}
    shards, corrupt_files = range(-(-len(writer.samples) // layer.shard_width)), {}
    with ThreadPoolExecutor(_SCAN_THREADS) as pool:
        scan_results = list(pool.map(partial(finder.find_in_shard, layer), shards))
    for shard, (is_erased, has_values) in zip(shards, scan_results, strict=True):
        if shard not in planned_shards and not has_values:
            continue
        shard_key = layer.get_shard_key(shard)
        is_covered = bool(layer.get_shard_coverage(shard).any())
        path, staged_path = writer.path / shard_key, writer.create_staging_path()
        if path.is_file():
            _write_erased_shard(staged_path, path, layer, is_erased, is_covered=is_covered)
            writer.publish_file(staged_path, shard_key)
        try:
            if is_covered:
                check_shard(path, layer)
        except CorruptFileError:
            corrupt_files[shard] = path
    return corrupt_files


def _pad_last_shard(writer: StoreWriter) -> None:
    """Fill the last shard with empty columns, because a corrupt shard cannot be appended to."""
    sample_count = len(writer.samples)
    columns = np.arange(sample_count, sample_count + -sample_count % writer.shard_width)
    writer.add_samples([f"{PADDING_PREFIX}{column}" for column in columns])
    writer.set_column_values("import_status", columns, REMOVED)


def erase_removed_data(writer: StoreWriter) -> None:
    """Rewrite or delete every file that may hold a sample whose removal is committed."""
    finder = RemovedValueFinder(writer)
    corrupt_files: list[Path] = []
    corrupt_shards: set[int] = set()
    for layer in writer.metadata.layers.values():
        by_shard = _erase_from_layer(writer, layer, finder)
        corrupt_files += by_shard.values()
        corrupt_shards |= by_shard.keys()
    for vector in writer.corrupt_columns:
        if vector.axis in (SAMPLE, PHENOTYPE):
            writer.write_file(vector.chunk_key, b"")
            corrupt_files.append(writer.path / vector.chunk_key)
    # A corrupt column fixes the length of the sample axis.
    if len(writer.samples) // writer.shard_width in corrupt_shards and not writer.corrupt_columns:
        _pad_last_shard(writer)
    for purpose in ("journals", "geo"):
        remove_path(get_store_cache_directory(purpose, writer.path))
    for path in {writer.path, writer.path.resolve()}:
        get_report_path(path).unlink(missing_ok=True)
    writer.delete_orphaned_chunks(include_vectors=True)
    writer.update_metadata(columns_to_erase=[])
    writer.commit()
    if corrupt_files:
        log.warning(
            f"These files were and remain corrupt or missing: {format_list(corrupt_files)}. "
            "They no longer hold the removed samples. If you restore them from a backup, run "
            "`gpumeth samples --remove` again."
        )
