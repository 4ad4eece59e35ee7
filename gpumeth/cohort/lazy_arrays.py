"""Matrices that stay on disk or in a Dask graph, read block by block."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from gpumeth.cohort.matrix import Indexer
from gpumeth.errors import GpumethError
from gpumeth.store.schema import PROBE, SAMPLE
from gpumeth.store.shards import group_by_block
from gpumeth.store.xarray_backend import CHUNK_HEIGHT, OuterIndexedArray
from gpumeth.utils.identifiers import as_slice
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array, to_host

log = get_logger(__name__)

_BLOCK_SHAPE = 256, 4096  # samples by probes
_VALUES_PER_HDF5_CHUNK = 2**15
_MAX_BATCH_BYTES = 2**27


class _DiskArray(OuterIndexedArray):
    """An on-disk array that is read by slices, because HDF5 accepts only one sorted index list."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def read_outer(self, samples: np.ndarray, probes: np.ndarray) -> np.ndarray:
        out = np.empty((len(samples), len(probes)), self.dtype)
        groups = map(group_by_block, (samples, probes), _BLOCK_SHAPE)
        for (_, row_indices), (_, column_indices) in itertools.product(*groups):
            rows, columns = samples[row_indices], probes[column_indices]
            block = self._array[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            block = block[as_slice(rows - rows.min())][:, as_slice(columns - columns.min())]
            target: Any = as_slice(row_indices), as_slice(column_indices)
            if not isinstance(target[1], slice):
                target = np.ix_(row_indices, column_indices)
            out[target] = block
        return out


def wrap_disk_array(array: Any) -> xr.Variable:
    """Return an HDF5 or Zarr array of samples by probes as a lazy variable."""
    encoding = {CHUNK_HEIGHT: array.chunks[1] if array.chunks else 1}
    lazy = indexing.LazilyIndexedArray(_DiskArray(array))
    return xr.Variable((SAMPLE, PROBE), lazy, encoding=encoding)


def is_lazy(variable: xr.Variable) -> bool:
    """Return whether `variable.data` would read all values from a file."""
    return isinstance(variable._data, indexing.ExplicitlyIndexed) and not variable._in_memory


def read_block(variable: xr.Variable, probes: Indexer, samples: Indexer = slice(None)) -> Array:
    """Return samples by probes. Transposing a lazy variable would index it element by element."""
    values = variable.isel({PROBE: probes, SAMPLE: samples}).data
    return values.T if variable.dims[0] == PROBE else values


def _iter_blocks(chunks: Sequence[Sequence[int]]) -> Iterator[tuple[slice, ...]]:
    edges = (itertools.pairwise([0, *itertools.accumulate(sizes)]) for sizes in chunks)
    return itertools.product(*([slice(*pair) for pair in pairs] for pairs in edges))


def has_equal_values(first: xr.Variable, second: xr.Variable) -> bool:
    starts = map(range, (0, 0), (first.sizes[SAMPLE], first.sizes[PROBE]), _BLOCK_SHAPE)
    for sample, probe in itertools.product(*starts):
        block = slice(probe, probe + _BLOCK_SHAPE[1]), slice(sample, sample + _BLOCK_SHAPE[0])
        left, right = (to_host(read_block(variable, *block)) for variable in (first, second))
        if not np.array_equal(left, right, equal_nan=True):
            return False
    return True


def spill_dask_variable(variable: xr.Variable, memory: int) -> xr.Variable:
    """Compute a Dask-backed `variable` into a temporary file. Return any other unchanged.

    A chunk usually spans all probes, so computing each tile from the graph would compute every
    chunk once per tile. The graph runs from the calling thread, on Dask's current scheduler.
    """
    if variable.chunks is None or not variable.size:
        return variable
    import h5py
    from dask.array.core import normalize_chunks
    from dask.base import compute

    array, limit = variable.data, min(memory // 4, _MAX_BATCH_BYTES)
    shape = variable.sizes[SAMPLE], variable.sizes[PROBE]
    if array.nbytes > shutil.disk_usage(directory := tempfile.gettempdir()).free:
        raise GpumethError(
            f"A Dask array is computed into a temporary file, and {directory} has less than its "
            f"{array.nbytes / 1e6:,.0f} MB free. Set TMPDIR, or open the store without `chunks`."
        )
    chunks, chunk_bytes = array.chunks, int(np.prod(array.chunksize)) * array.itemsize
    if chunk_bytes > memory:
        log.warning(
            f"A Dask chunk takes {chunk_bytes / 1e6:,.0f} MB, which is more than `memory`. It is "
            "computed in slices, for which Dask may compute all of it. Use smaller chunks."
        )
        chunk_bytes = limit
        chunks = normalize_chunks("auto", array.shape, limit, array.dtype)
    width = min(max(chunks[variable.get_axis_num(SAMPLE)]), 32)
    layout = width, min(_VALUES_PER_HDF5_CHUNK // width, shape[1])
    with tempfile.NamedTemporaryFile() as file:  # the data lasts until `target` is released
        target = h5py.File(file.name, "w").create_dataset("X", shape, array.dtype, chunks=layout)
    blocks, order = _iter_blocks(chunks), variable.get_axis_num((SAMPLE, PROBE))
    while batch := list(itertools.islice(blocks, max(limit // chunk_bytes, 1))):
        for block, values in zip(batch, compute(*map(array.__getitem__, batch)), strict=True):
            target[block[order[0]], block[order[1]]] = to_host(values).transpose(order)
    spilled = wrap_disk_array(target)
    spilled.attrs, spilled.encoding = variable.attrs, variable.encoding | spilled.encoding
    return spilled
