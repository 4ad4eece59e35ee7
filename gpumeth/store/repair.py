"""Finding the corrupt shards of a derived layer, and marking their samples for recomputation."""

from dataclasses import replace

import numpy as np

from gpumeth.engine.executor import Engine
from gpumeth.errors import format_count
from gpumeth.store.metadata import mask_to_ranges
from gpumeth.store.reader import Store
from gpumeth.store.schema import PENDING
from gpumeth.store.shards import ChunkBuffer, CorruptFileError, check_shard
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

# A rerun verifies the checksums of this many bytes of a layer, which takes a fraction of a second.
MAX_VERIFIED_BYTES = 2**28
_SHARDS_PER_TASK = 16


def find_corrupt_columns(
    store: Store, name: str, engine: Engine, *, verify_all: bool = False
) -> np.ndarray:
    """Return the columns of the samples whose shard of layer `name` is missing or corrupt.

    Every shard's size and index are checked. Checksums are verified for the most recently
    modified shards up to `MAX_VERIFIED_BYTES`, or with `verify_all` for all of them.
    """
    layer, columns = store.metadata.layers[name], np.flatnonzero(store.get_coverage(name))
    shards = np.unique(columns // layer.shard_width).tolist()
    paths = {shard: store.path / layer.get_shard_key(shard) for shard in shards}
    modification_times: dict[int, float] = {}
    corrupt_shards: list[int] = []

    def check_index(shard: int) -> None:
        ChunkBuffer(layer).read_chunk_offsets(paths[shard])
        modification_times[shard] = paths[shard].stat().st_mtime

    def check_shards(shards: list[int], *, verify_chunks: bool) -> None:
        def find_corrupt_shards(task_shards: list[int]) -> list[int]:
            failed_shards = []
            for shard in task_shards:
                try:
                    check_shard(paths[shard], layer) if verify_chunks else check_index(shard)
                except CorruptFileError:
                    failed_shards.append(shard)
            return failed_shards

        step = _SHARDS_PER_TASK
        tasks = [shards[start : start + step] for start in range(0, len(shards), step)]
        label = "Checking files" if verify_all and verify_chunks else ""
        engine.local.run_tasks(
            label,
            find_corrupt_shards,
            tasks,
            partition_bytes=2**20,
            on_result=corrupt_shards.extend,
        )

    check_shards(shards, verify_chunks=False)
    shards_by_recency = sorted(modification_times, key=modification_times.__getitem__, reverse=True)
    shard_bytes = layer.shard_width * layer.length * np.dtype(layer.dtype).itemsize
    shard_limit = None if verify_all else MAX_VERIFIED_BYTES // shard_bytes
    check_shards(shards_by_recency[:shard_limit], verify_chunks=True)
    return columns[np.isin(columns // layer.shard_width, corrupt_shards)]


def reset_columns(writer: StoreWriter, name: str, columns: np.ndarray) -> None:
    """Mark `columns` as pending in layer `name`, so that their shards are rewritten."""
    if not len(columns):
        return
    layer = writer.metadata.layers[name]
    log.warning(
        f"Layer {layer.key} has missing or corrupt shards. "
        f"Rebuilding {format_count(len(columns), 'sample')} from its inputs."
    )
    is_covered = writer.get_coverage(name)
    is_covered[columns] = False
    writer.set_layer(name, replace(layer, covered_ranges=mask_to_ranges(is_covered)))
    writer.set_column_values(f"{name}_status", columns, PENDING)
