"""Rechunking from partitions of probes to shards of samples, where `PositionalShards` cannot.

Each task writes one intermediate file, with a block for each shard. No file therefore has two
writers, even on different hosts, and a rerun reuses the completed files.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.store.backends import move_file, read_byte_range, remove_path
from gpumeth.store.shards import CHECKSUM_BYTES, group_by_block
from gpumeth.store.staging import PendingFiles, StagingStore
from gpumeth.utils.filesystem import translate_write_errors
from gpumeth_kernels.chunk_io import compute_crc32c


class RechunkBuffer:
    def __init__(
        self,
        store: StagingStore,
        pending_files: PendingFiles,
        columns: np.ndarray,
        partitions: Sequence[range],
    ) -> None:
        self._store, self._pending_files = store, pending_files
        self._columns, self._partitions = columns, partitions
        shards = group_by_block(columns, store.shard_width)
        self._shard_starts = [int(indices[0]) for _, indices in shards]

    @staticmethod
    def _get_file_name(partition: range) -> str:
        return f"probes-{partition.start}-{partition.stop}"

    def has_partition(self, partition: range) -> bool:
        return (self._pending_files.directory / self._get_file_name(partition)).exists()

    def write_partition(self, partition: range, tiles: Sequence[np.ndarray]) -> None:
        """Write `tiles`, which are consecutive blocks of `partition`, as its intermediate file."""
        staged_path = self._store.create_staging_path()
        with translate_write_errors(self._store.path):
            with staged_path.open("wb") as file:
                for start, stop in pairwise([*self._shard_starts, len(self._columns)]):
                    block = np.hstack([tile[start:stop] for tile in tiles], dtype="<f4")
                    raw_bytes = block.reshape(-1).view(np.uint8)
                    file.write(raw_bytes.data)
                    file.write(compute_crc32c(raw_bytes).to_bytes(CHECKSUM_BYTES, "little"))
            move_file(staged_path, self._pending_files.directory / self._get_file_name(partition))

    def read_shard(self, columns: np.ndarray) -> np.ndarray:
        """Return the values of all probes for `columns`, which are the samples of one shard."""
        first_index = int(np.searchsorted(self._columns, columns[0]))
        checksum_offset = CHECKSUM_BYTES * self._shard_starts.index(first_index)
        values = np.empty((len(columns), self._partitions[-1].stop), np.float32)
        for partition in self._partitions:
            path = self._pending_files.directory / self._get_file_name(partition)
            block_bytes = 4 * len(partition) * len(columns)
            offset = 4 * len(partition) * first_index + checksum_offset
            raw_bytes = read_byte_range(path, offset, block_bytes + CHECKSUM_BYTES)
            block = np.frombuffer(raw_bytes, np.uint8)[:block_bytes]
            stored_checksum = int.from_bytes(raw_bytes[block_bytes:], "little")
            if len(block) < block_bytes or compute_crc32c(block) != stored_checksum:
                remove_path(path)
                raise GpumethError(f"{path} was corrupt. Rerun the command to recompute it.")
            block_values = block.view("<f4").reshape(len(columns), -1)
            values[:, partition.start : partition.stop] = block_values
        return values
