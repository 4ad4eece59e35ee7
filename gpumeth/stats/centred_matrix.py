"""M-values for decompositions: centred by probe, with missing values at the probe's mean."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from gpumeth.cohort.matrix import BetaMatrix, SumAccumulator
from gpumeth.engine.context import enter_step_context
from gpumeth.engine.residency import PartitionCache, WorkerCaches, get_worker_cache
from gpumeth.errors import GpumethError
from gpumeth_kernels.arrays import Array, to_host
from gpumeth_kernels.centring import centre_probes
from gpumeth_kernels.skinny_products import combine_rows

Result = TypeVar("Result")

_MIN_VARIANCE = 1e-10


class CentredMatrix:
    """A tile is a whole partition, which stays in memory between passes if it fits.

    One process keeps all partitions or none. On a cluster, each worker keeps as many as it can.
    """

    has_close_eigenvalues = False  # whether block Krylov iteration has cost more than it saved

    def __init__(
        self,
        matrix: BetaMatrix,
        transform: Callable[[slice, Array], Array] | None = None,
        output_arrays: Sequence[np.ndarray] = (),
    ) -> None:
        """`transform` replaces the conversion to M-values, and may write to `output_arrays`."""
        self.matrix, (self.n_samples, self.n_probes) = matrix, matrix.shape
        self._transform, engine = transform, matrix.engine
        self.means, self.sum_of_squares = np.zeros(self.n_probes), np.zeros(self.n_probes)
        self._output_arrays = [self.means, self.sum_of_squares, *output_arrays]
        self._partitions = matrix.get_partitions()
        self._cached_gram: np.ndarray | None = None
        self._is_resident = False
        memory = max(engine.device.get_available_memory(0), engine.memory_budget)
        # False on a cluster, so that the sequence of passes does not depend on its workers.
        self.is_cached = 4 * self.n_samples * self.n_probes <= memory // 2 and not engine.cluster
        self._cache = PartitionCache(engine.memory_budget // 2) if self.is_cached else None
        self._worker_caches = (
            WorkerCaches(self._partitions, engine.task_memory // 2) if engine.cluster else None
        )
        if cache := self._cache or self._worker_caches:
            # The memory is released with this object, and at the latest when the command ends.
            (cleanup := ExitStack()).callback(weakref.finalize(self, cache.release_arrays))
            enter_step_context(cleanup, lambda: cleanup)

    def get_worker_state(self) -> dict[str, Any]:
        return vars(self) | {"_cached_gram": None, "_worker_caches": None}

    @property
    def xp(self) -> Any:
        return self.matrix.xp

    @property
    def non_constant_mask(self) -> np.ndarray:
        """A mask of the probes that are not constant. It is valid after the first pass."""
        if not (mask := self.sum_of_squares > _MIN_VARIANCE * self.n_samples).any():
            raise GpumethError("No probe varies between these samples.")
        return mask

    def _read_partition(self, partition: range) -> Array:
        xp, tiles = self.xp, []
        # Centring alone needs no working memory, so it runs in the partition's read buffer.
        width = self.matrix.tile_width if self._transform else len(partition)
        for probe_slice, values in self.matrix.read_tiles(partition, width):
            if self._transform:
                values = xp.ascontiguousarray(self._transform(probe_slice, values), np.float32)
            moments = to_host(centre_probes(values, is_beta=not self._transform))
            self.means[probe_slice], self.sum_of_squares[probe_slice] = moments
            tiles.append(values)
        return xp.concatenate(tiles, axis=1) if len(tiles) > 1 else tiles[0]

    def map_tiles(
        self,
        label: str,
        tile_function: Callable[[slice, Array], Result],
        on_result: Callable[[Result], None] = lambda _: None,
    ) -> None:
        """Apply `tile_function`, which must not modify its tile, to each tile."""
        engine, read_flags = self.matrix.engine, []

        def run_task(partition: range) -> tuple[Result, bool]:
            device, cache = self.matrix.engine.device, self._cache or get_worker_cache()
            tile = cache.get_array(device, partition.start) if cache else None
            if was_read := tile is None:
                tile = self._read_partition(partition)
                if cache:
                    cache.add_array(device, partition.start, tile)
            return tile_function(slice(partition.start, partition.stop), tile), was_read

        def handle_result(task_output: tuple[Result, bool]) -> None:
            on_result(task_output[0])
            read_flags.append(task_output[1])

        with ExitStack() as stack:
            if engine.cluster:
                engine.cluster.worker_caches = self._worker_caches
                stack.callback(setattr, engine.cluster, "worker_caches", None)
            self.matrix.map_partitions(
                "" if self._is_resident else label,
                run_task,
                handle_result,
                self._partitions,
                output_arrays=self._output_arrays,
            )
        self.matrix.pass_count += any(read_flags)
        # Reading again writes the same outputs.
        self._output_arrays, self._is_resident = [], self.is_cached

    def sum_tiles(self, label: str, tile_function: Callable[[slice, Array], Array]) -> np.ndarray:
        """Return the sum of `tile_function` over all tiles, in float64."""
        total = SumAccumulator()
        self.map_tiles(label, tile_function, total.add)
        return to_host(total.value)

    def compute_gram(self) -> np.ndarray:
        """Return the Gram matrix of the samples. It is cached if the tiles are."""
        if self._cached_gram is not None:
            return self._cached_gram.copy()
        gram = self.sum_tiles("Decomposing", lambda _, tile: tile @ tile.T)
        self._cached_gram = gram.copy() if self._cache or self._worker_caches else None
        return gram

    def project_onto(self, basis: np.ndarray) -> np.ndarray:
        """Return each probe's product with each column of `basis`, as (columns, probes)."""
        basis_t = self.matrix.to_device(basis.T.astype(np.float32))
        projections: list[np.ndarray] = []
        self.map_tiles(
            "Projecting", lambda _, tile: to_host(combine_rows(basis_t, tile)), projections.append
        )
        return np.hstack(projections)
