"""The fast path for uncompressed shards on a local file system, which releases the GIL.

If it fails, `shards.py` repeats the operation in Python to find the cause.
"""

import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpumeth.store.metadata import Layer
from gpumeth.utils.filesystem import is_s3_path

# Importing Numba takes as long as reading this many values in Python.
_MIN_VALUES_TO_IMPORT = 2**27
# Writes of this size cost the file system a fifth less than single chunks, and still fit in cache.
_WRITE_BYTES = 600_000


def can_use_compiled_io(path: Path, layer: Layer, arrays: Sequence[np.ndarray]) -> bool:
    """Return whether the fast path can copy between shards under `path` and `arrays`."""
    if layer.compressed or is_s3_path(path):
        return False
    if any(a.dtype != layer.dtype or a.strides[1] != a.itemsize for a in arrays):
        return False
    if "numba" not in sys.modules and sum(a.size for a in arrays) < _MIN_VALUES_TO_IMPORT:
        return False
    from gpumeth_kernels.chunk_io import IS_SUPPORTED

    return IS_SUPPORTED


def _get_row_bytes(layer: Layer) -> int:
    return layer.chunk_height * np.dtype(layer.dtype).itemsize


def _find_runs(layer: Layer, rows: np.ndarray | range, outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the runs of `rows` that are consecutive in one chunk and one output, by chunk."""
    output_starts = np.cumsum([0, *(output.shape[1] for output in outputs)])
    assert output_starts[-1] == len(rows)  # the kernel does not check addresses
    if isinstance(rows, range):  # all rows
        starts = first_rows = np.union1d(output_starts[:-1], rows[:: layer.chunk_height])
    else:
        is_start = (rows % layer.chunk_height == 0) | (np.diff(rows, prepend=rows[0]) != 1)
        is_start[output_starts[:-1]] = True
        starts = np.flatnonzero(is_start)
        first_rows = rows[starts]
    chunks, offsets = np.divmod(first_rows, layer.chunk_height)
    output_indices = np.searchsorted(output_starts, starts, "right") - 1
    addresses, strides = np.array([(a.ctypes.data, a.strides[0]) for a in outputs]).T
    item_bytes = outputs[0].itemsize
    runs = np.column_stack(
        [
            chunks,
            offsets * item_bytes,
            np.diff(starts, append=len(rows)) * item_bytes,
            addresses[output_indices] + (starts - output_starts[output_indices]) * item_bytes,
            strides[output_indices],
        ]
    )
    return runs[np.argsort(runs[:, 0], kind="stable")].astype(np.int64)


def _group_by_file(
    prefix: bytes, layer: Layer, columns: np.ndarray, array_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a kernel's `paths`, which end in shard numbers, `sample_starts` and `sample_rows`."""
    order = np.argsort(columns, kind="stable")
    shards, chunk_rows = np.divmod(columns[order].astype(np.int64), layer.shard_width)
    starts = np.flatnonzero(np.diff(shards, prepend=-1))
    paths = np.strings.add(prefix, shards[starts].astype("S20")).astype(f"S{len(prefix) + 21}")
    return (
        paths.view(np.uint8).reshape(len(paths), -1),
        np.append(starts, len(columns)),
        np.column_stack([chunk_rows, array_rows[order]]),
    )


def read_values(
    store_path: Path,
    layer: Layer,
    columns: np.ndarray,
    output_rows: np.ndarray,
    rows: np.ndarray | range,
    outputs: Sequence[np.ndarray],
    chunk: np.ndarray,
) -> bool:
    """Read `rows` of `columns` into `output_rows` of `outputs`, and return whether it succeeded.

    `outputs` are consecutive blocks of `rows`, and `chunk` is a buffer for one encoded chunk.
    """
    from gpumeth_kernels.chunk_io import read_chunks

    if not len(columns) or not len(rows):
        return True
    assert all(len(output) > output_rows.max() for output in outputs)
    prefix = os.fsencode(store_path / layer.get_shard_key(0)).removesuffix(b"0")
    return read_chunks(
        *_group_by_file(prefix, layer, columns, output_rows),
        _find_runs(layer, rows if isinstance(rows, range) else rows.astype(np.int64), outputs),
        np.empty((layer.shard_width + 1, 2), np.int64),
        chunk,
        chunk[-4:].view(np.uint32),
        _get_row_bytes(layer),
    )


def write_leading_chunks(
    descriptor: int, layer: Layer, indices: np.ndarray, values: np.ndarray, chunk: np.ndarray
) -> bool:
    """Write all chunks but the last, with `values` at `indices`. Return whether it succeeded."""
    from gpumeth_kernels.chunk_io import write_chunks

    assert values.shape == (len(indices), layer.length)  # the kernel does not check addresses
    addresses = values.ctypes.data + np.arange(len(values)) * values.strides[0]
    sample_rows = np.arange(layer.shard_width)[indices]
    chunk_count = layer.chunks_per_shard - 1
    batch = np.tile(chunk, (max(min(_WRITE_BYTES // len(chunk), chunk_count), 1), 1))
    row_bytes = _get_row_bytes(layer)
    return write_chunks(descriptor, chunk_count, addresses, sample_rows, batch, row_bytes)


def write_values(
    directory: Path,
    layer: Layer,
    columns: np.ndarray,
    input_rows: np.ndarray,
    first_row: int,
    inputs: Sequence[np.ndarray],
    chunk: np.ndarray,
) -> None:
    """Write `input_rows` of `inputs` as `columns` of the existing shard files in `directory`.

    `inputs` are consecutive blocks of whole chunks, from `first_row` on. Other samples get the
    values that `chunk` has.
    """
    from gpumeth_kernels.chunk_io import overwrite_chunks

    rows = first_row + np.arange(sum(block.shape[1] for block in inputs))
    assert first_row % layer.chunk_height == len(rows) % layer.chunk_height == 0
    assert can_use_compiled_io(directory, layer, inputs)
    assert min(map(len, inputs)) > input_rows.max()  # the kernel does not check addresses
    prefix = os.fsencode(directory) + b"/"
    paths, starts, sample_rows = _group_by_file(prefix, layer, columns, input_rows)
    buffers = chunk.copy(), chunk, chunk[-4:].view(np.uint32), _get_row_bytes(layer)
    runs = _find_runs(layer, rows, inputs)
    file_index, chunk_index = overwrite_chunks(paths, starts, sample_rows, runs, *buffers)
    if file_index >= 0:
        # The repeated write raises the cause, unless that was transient.
        path = Path(os.fsdecode(paths[file_index].tobytes().rstrip(b"\0")))
        with path.open("r+b") as file:
            file.seek(chunk_index * len(chunk))
            file.write(chunk.data)
        raise OSError(errno.EIO, os.strerror(errno.EIO))
