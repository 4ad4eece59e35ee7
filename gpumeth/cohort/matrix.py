"""A cohort's betas, in a store or in memory, and passes over them in tiles of probes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from gpumeth.cohort.store_reader import StoreReader
from gpumeth.engine.buffer_pool import BufferPool
from gpumeth.engine.checkpoint import CheckpointLog
from gpumeth.engine.executor import Engine
from gpumeth.engine.serialization import SizedPlaceholder
from gpumeth.errors import GpumethError, format_list
from gpumeth.io.masks.flags import FlagLoader, ProbeFlags, compute_probe_flags
from gpumeth.store.selection import find_listed_probes
from gpumeth.utils.identifiers import as_slice
from gpumeth_kernels.arrays import Array, to_host

Result = TypeVar("Result")
Indexer: TypeAlias = slice | np.ndarray


class MatrixReader(Protocol):
    def __call__(self, probes: Indexer, samples: Indexer = ..., /) -> Array:
        """Return samples by probes, on the host or the device; possibly a view of user data."""


# Keyed by whether the device is a CPU: a tile fits in the CPU cache, or saturates a GPU.
_VALUES_PER_TILE = {True: 2**18, False: 2**26}
_MIN_TILE_WIDTH = 256
_WIDE_TILE_FACTOR, _MAX_WIDE_TILE_WIDTH = 32, 2048
_MALLOC_WARMUP_BYTES = 30 * 2**20
_WORKING_BYTES_PER_VALUE = 64  # for each value of a tile
_STREAMING_BYTES_PER_VALUE = 16


def hash_ids(ids: pd.Index, seed: int) -> np.ndarray:
    """Return a seeded 64-bit hash of each id, so that random choices do not depend on order."""
    hashes = pd.util.hash_array(ids.astype(str).to_numpy(object), categorize=False)
    return pd.util.hash_array(hashes + np.uint64(seed % 2**32))


@dataclass
class BetaMatrix:
    probes: pd.DataFrame  # with any available annotation
    samples: pd.DataFrame
    read: MatrixReader
    engine: Engine
    probe_alignment: int = 1  # reads are fastest in multiples of this many probes
    sample_alignment: int = 8
    checkpoint_log: CheckpointLog | None = None
    flag_loader: FlagLoader | None = None  # for flags that `probes` alone does not determine
    pass_count: int = field(default=0, init=False)
    _buffer_pool: BufferPool = field(default_factory=BufferPool, init=False, repr=False)

    def get_worker_state(self) -> dict[str, Any]:
        tables = {
            "probes": SizedPlaceholder(len(self.probes)),
            "samples": SizedPlaceholder(len(self.samples)),
        }
        return vars(self) | tables | {"checkpoint_log": None, "flag_loader": None}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.samples), len(self.probes)

    @property
    def xp(self) -> Any:
        return self.engine.device.xp

    def to_device(self, array: np.ndarray) -> Array:
        """Return `array` on the device, for the calling task or for passes that start later."""
        return self.xp.asarray(np.ascontiguousarray(array))

    def read_probes(self, probes: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(to_host(self.read(probes)), np.float32)

    def load_flags(self, required: Collection[str] | None = None) -> ProbeFlags:
        """Return the probes' masks: all of them, or the `required` ones."""
        if self.flag_loader:
            return self.flag_loader(required)
        return compute_probe_flags(self.probes, required=required)

    def take_subset(self, probes: np.ndarray, samples: np.ndarray) -> "BetaMatrix":
        def read_subset(probe_indexer: Indexer, sample_indexer: Indexer = slice(None)) -> Array:
            return self.read(as_slice(probes[probe_indexer]), as_slice(samples[sample_indexer]))

        store_reader = self.read if isinstance(self.read, StoreReader) else None
        return replace(
            self,
            probes=self.probes.iloc[as_slice(probes)],
            samples=self.samples.iloc[samples],
            read=store_reader.take_subset(probes, samples) if store_reader else read_subset,
            flag_loader=lambda required: self.load_flags(required).select_rows(as_slice(probes)),
        )

    def filter_probes(self, is_retained: np.ndarray) -> "BetaMatrix":
        if is_retained.all():
            return self
        return self.take_subset(np.flatnonzero(is_retained), np.arange(len(self.samples)))

    def take_samples(self, rows: np.ndarray) -> "BetaMatrix":
        if len(rows) == len(self.samples):
            return self
        return self.take_subset(np.arange(len(self.probes)), rows)

    def match_probes(self, requested_ids: Sequence[str]) -> np.ndarray:
        """Return a mask of the probes in `requested_ids`, and of their replicates."""
        is_listed = find_listed_probes(self.probes.index, requested_ids)
        if len(requested_ids) and not is_listed.any():
            raise GpumethError(
                f"None of the listed probes is in the data: {format_list(requested_ids)}."
            )
        return is_listed

    def _get_max_width(self, bytes_per_value: int) -> int:
        """Return the number of probes that fit in a task's share of host and device memory."""
        max_bytes = min(self.engine.task_memory, self.engine.task_device_memory)
        return max_bytes // (bytes_per_value * len(self.samples))

    @cached_property
    def tile_width(self) -> int:
        width = min(
            _VALUES_PER_TILE[self.xp is np] // len(self.samples),
            self._get_max_width(4 * _WORKING_BYTES_PER_VALUE),
        )
        return max(width // _MIN_TILE_WIDTH, 1) * _MIN_TILE_WIDTH

    def widen_tiles(self) -> None:
        """Spend less time in Python, for kernels that need no tile to fit in the CPU's cache."""
        width = min(
            _WIDE_TILE_FACTOR * _VALUES_PER_TILE[True] // len(self.samples),
            _MAX_WIDE_TILE_WIDTH,
            self._get_max_width(4 * _WORKING_BYTES_PER_VALUE),
        )
        self.tile_width = max(width - width % _MIN_TILE_WIDTH, self.tile_width)

    @cached_property
    def streaming_width(self) -> int:
        """The tile width for a function that reads a tile once, and makes no copy of it.

        A store's partition is then one tile, which the file system fills directly.
        """
        if not isinstance(self.read, StoreReader):
            return self.tile_width
        width = min(self._partition_width, self._get_max_width(_STREAMING_BYTES_PER_VALUE))
        return max(width, self.tile_width)

    @cached_property
    def _partition_width(self) -> int:
        """A width that fits a task's memory. On a GPU it is one tile, if the alignment allows."""
        alignment = self.probe_alignment
        if self.xp is not np:
            return max(self.tile_width // alignment, 1) * alignment
        width = min(
            max(4 * self.tile_width, 2 * alignment),
            self.engine.task_memory // (_STREAMING_BYTES_PER_VALUE * len(self.samples)),
        )
        return -(-max(width, 1) // alignment) * alignment

    def get_partitions(self) -> list[range]:
        """Return consecutive probe ranges. No two of them read the same chunk of a store."""
        probe_count, width = len(self.probes), self._partition_width
        rows = self.read.rows if isinstance(self.read, StoreReader) else np.arange(probe_count)
        chunks = rows // self.probe_alignment
        starts = [0]
        while (start := starts[-1]) + width < probe_count:
            is_complete = chunks[start : start + width] != chunks[start + width]
            starts.append(start + (int(np.count_nonzero(is_complete)) or width))
        return list(map(range, starts, [*starts[1:], probe_count]))

    def _iter_tile_slices(self, partition: range, width: int) -> Iterator[slice]:
        for start in partition[::width]:
            if self.engine.is_stopping:
                raise CancelledError
            yield slice(start, min(start + width, partition.stop))

    def iter_tiles(
        self, partition: range, values: Array, width: int = 0
    ) -> Iterator[tuple[slice, Array]]:
        """Yield each tile's slice of the probe axis, and a new copy of it on the device."""
        for probe_slice in self._iter_tile_slices(partition, width or self.tile_width):
            tile = values[
                :, probe_slice.start - partition.start : probe_slice.stop - partition.start
            ]
            yield probe_slice, self.engine.device.copy_array(tile)

    def map_partitions(
        self,
        label: str,
        task_function: Callable[[range], Result],
        on_result: Callable[[Result], None],
        partitions: Sequence[range] | None = None,
        copy_count: int = 1,
        output_arrays: Sequence[np.ndarray] = (),
    ) -> None:
        """Run `task_function` on each partition, and call `on_result` in probe order.

        A task may run in another process, or be replayed from a checkpoint. It must therefore
        modify only its partition's slice of `output_arrays`, whose last axis is the probes.
        """
        partitions = self.get_partitions() if partitions is None else partitions
        # After freeing a block this large, glibc reuses the tiles' memory and avoids page faults.
        np.empty(_MALLOC_WARMUP_BYTES, np.uint8)
        bytes_per_sample = (
            4 * max(map(len, partitions)) + _WORKING_BYTES_PER_VALUE * self.tile_width
        )
        partition_bytes = copy_count * len(self.samples) * bytes_per_sample
        checkpoint_log = self.checkpoint_log or CheckpointLog(None)

        def run_task(partition: range) -> tuple[Result, slice, list[np.ndarray]]:
            result, probe_slice = task_function(partition), slice(partition.start, partition.stop)
            return result, probe_slice, [array[..., probe_slice] for array in output_arrays]

        def apply_output(task_output: tuple[Result, slice, list[np.ndarray]]) -> None:
            result, probe_slice, output_slices = task_output
            for array, output_slice in zip(output_arrays, output_slices, strict=True):
                array[..., probe_slice] = output_slice
            on_result(result)

        def checkpoint_and_apply(task_output: tuple[Result, slice, list[np.ndarray]]) -> None:
            checkpoint_log.append_result(task_output)
            apply_output(task_output)

        remaining_partitions = partitions
        for task_output in checkpoint_log.replay_results(len(partitions)):
            apply_output(task_output)
            remaining_partitions = remaining_partitions[1:]
        self.engine.run_tasks(
            label,
            run_task,
            remaining_partitions,
            partition_bytes=partition_bytes,
            on_result=checkpoint_and_apply,
            in_order=True,
        )
        self._buffer_pool.release_idle_buffers()

    def read_tiles(self, partition: range, width: int = 0) -> Iterator[tuple[slice, Array]]:
        """Like `iter_tiles`. A store is read directly into the tiles, which avoids a copy."""
        probes, device = slice(partition.start, partition.stop), self.engine.device
        width = width or self.tile_width
        if not isinstance(self.read, StoreReader):
            yield from self.iter_tiles(partition, self.read(probes), width)
            return
        sample_count = len(self.samples)
        buffer = self._buffer_pool.acquire_buffer(device, sample_count * len(partition))
        tile_size = sample_count * width
        tiles = [
            buffer[start : start + tile_size].reshape(sample_count, -1)
            for start in range(0, len(buffer), tile_size)
        ]
        self.read.fill_tiles(probes, tiles)
        for probe_slice, tile in zip(self._iter_tile_slices(partition, width), tiles, strict=True):
            yield probe_slice, self.to_device(tile)

    def map_tiles(
        self,
        label: str,
        tile_function: Callable[[slice, Array], Result],
        on_result: Callable[[Result], None] = lambda _: None,
        output_arrays: Sequence[np.ndarray] = (),
        tile_width: int = 0,
    ) -> None:
        """Apply `tile_function` to each tile in one pass, and call `on_result` with each result."""

        def run_task(partition: range) -> list[Result]:
            return list(starmap(tile_function, self.read_tiles(partition, tile_width)))

        self.pass_count += 1
        self.map_partitions(
            label, run_task, make_list_callback(on_result), output_arrays=output_arrays
        )

    def sum_tiles(self, label: str, tile_function: Callable[[slice, Array], Array]) -> np.ndarray:
        """Return the sum of `tile_function` over all tiles, in float64."""
        total = SumAccumulator()
        self.pass_count += 1
        self.map_partitions(
            label,
            lambda partition: SumAccumulator.sum_tiles(tile_function, self.read_tiles(partition)),
            total.add,
        )
        return to_host(total.value)


def make_list_callback(on_result: Callable[[Result], None]) -> Callable[[list[Result]], None]:
    def on_results(results: list[Result]) -> None:
        for result in results:
            on_result(result)

    return on_results


class SumAccumulator:
    """A float64 sum, on the device of its summands."""

    value: Array = None

    def add(self, summand: Array) -> None:
        if self.value is None:
            self.value = summand.astype(np.float64)
        else:
            self.value += summand

    @classmethod
    def sum_tiles(
        cls, tile_function: Callable[[slice, Array], Array], tiles: Iterable[tuple[slice, Array]]
    ) -> Array:
        total = cls()
        for probe_slice, tile in tiles:
            total.add(tile_function(probe_slice, tile))
        return total.value
