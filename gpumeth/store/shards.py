"""Encoding of layers as Zarr shards of checksummed chunks.

Each sample's values are contiguous in a chunk, so partitions of shape (samples, probes) need no
transpose. Chunks are stored in order, so a range of probes is one byte range of each file.

The last chunk extends past the last probe. There each sample has a label, which names its layer
and column, so that a valid shard in the wrong position is detected.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from pathlib import Path
from typing import BinaryIO, TypeAlias

import google_crc32c
import numpy as np
from numcodecs import blosc

from gpumeth.engine.buffer_pool import PAGE_BYTES, align_for_copying
from gpumeth.errors import GpumethError
from gpumeth.store import compiled_io
from gpumeth.store.backends import open_byte_range, read_byte_range
from gpumeth.store.metadata import BLOSC_CONFIG, Layer
from gpumeth.utils.identifiers import as_slice

CHECKSUM_BYTES = 4
_LABEL_BYTES = 8
_BLOSC_VALUE_BYTES_FIELD = slice(4, 8)
_VALUES_PER_CHUNK = 2**15
_VALUES_PER_SHARD = 2**20
_MIN_SHARD_WIDTH, _MAX_SHARD_WIDTH = 8, 256
SHARD_WIDTHS = (8, 16, 32, 64, 128, 256)

blosc.use_threads = False  # tasks already run in parallel

Index: TypeAlias = slice | np.ndarray


class CorruptFileError(GpumethError):
    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), (self.path, self.reason)

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(
            f"{path} {reason}. Unless another command has just rebuilt it, the store is corrupt: "
            "`gpumeth verify` lists what to restore."
        )
        self.path, self.reason = path, reason


def compute_checksum(data: bytes | np.ndarray) -> int:
    return google_crc32c.value(data)


def append_checksum(*parts: bytes | np.ndarray) -> bytes:
    """Return `parts` followed by their CRC32C, like Zarr's crc32c codec. They are copied once."""
    checksum = reduce(google_crc32c.extend, parts, 0)
    buffers = (part if isinstance(part, bytes) else part.data for part in parts)
    return b"".join([*buffers, checksum.to_bytes(CHECKSUM_BYTES, "little")])


def choose_shard_width(n_probes: int) -> int:
    """Return a small width for many probes (cheap appends), a large one for few (fewer files)."""
    width = 1 << (_VALUES_PER_SHARD // n_probes or 1).bit_length() - 1
    return min(max(width, _MIN_SHARD_WIDTH), _MAX_SHARD_WIDTH)


def choose_chunk_height(length: int, width: int) -> int:
    """Return a height that leaves enough rows of padding for labels, even in a uint8 layer."""
    height = min(_VALUES_PER_CHUNK // width, length)
    while -length % height < _LABEL_BYTES:
        height += 1
    return height


def make_labels(layer: Layer, columns: np.ndarray) -> np.ndarray:
    """Return a row of (layer label, column) for each of `columns`."""
    return np.column_stack([np.full(len(columns), layer.label), columns]).astype("<u4")


def _parse_shard_number(path: Path) -> int:
    return int(re.split(r"\D", path.name)[-1])


def encode_index(sizes: np.ndarray) -> bytes:
    return append_checksum(
        np.column_stack([np.cumsum(sizes) - sizes, sizes]).astype("<u8").tobytes()
    )


class ChunkBuffer:
    """A buffer for one chunk, reused so that it stays in the CPU cache."""

    def __init__(self, layer: Layer) -> None:
        dtype = np.dtype(layer.dtype).newbyteorder("<")
        payload_bytes = layer.shard_width * layer.chunk_height * dtype.itemsize
        memory = align_for_copying(np.empty(payload_bytes + 2 * PAGE_BYTES, np.uint8))
        self._layer, self.buffer = layer, memory[: payload_bytes + CHECKSUM_BYTES]
        self._payload = self.buffer[:payload_bytes]
        self._trailer = self.buffer[payload_bytes:].view("<u4")
        self.values = self._payload.view(dtype).reshape(layer.shard_width, layer.chunk_height)
        self.uncompressed_offsets = np.arange(layer.chunks_per_shard + 1) * len(self.buffer)

    @property
    def labels(self) -> np.ndarray:
        """A view of each sample's label. Valid for the last chunk of a labelled layer."""
        return self.values.view(np.uint8)[:, -_LABEL_BYTES:].view("<u4")

    def check_labels(self, path: Path) -> None:
        """Raise unless this last chunk of `path` has the label of every covered sample."""
        layer, shard = self._layer, _parse_shard_number(path)
        if not layer.label:
            return
        indices = np.flatnonzero(layer.get_shard_coverage(shard))
        if (self.labels[indices] != make_labels(layer, shard * layer.shard_width + indices)).any():
            raise CorruptFileError(path, "belongs to another position, layer, store or commit")

    def to_bytes(self) -> bytes | memoryview:
        if self._layer.compressed:
            blosc_arguments = BLOSC_CONFIG["cname"].encode(), BLOSC_CONFIG["clevel"], blosc.SHUFFLE
            return append_checksum(blosc.compress(self.values, *blosc_arguments))
        self._trailer[0] = compute_checksum(self._payload)
        return self.buffer.data

    def read_chunk_offsets(self, path: Path) -> np.ndarray:
        """Return the start of each chunk and the end of the last, from the shard's index."""
        chunk_count = self._layer.chunks_per_shard
        index_bytes = 16 * chunk_count + CHECKSUM_BYTES
        with _translate_missing_file(path):
            if (start := path.stat().st_size - index_bytes) < 0:
                raise CorruptFileError(path, "is truncated")
            index = read_byte_range(path, start, index_bytes)
        sizes = np.frombuffer(index.ljust(index_bytes), "<u8", 2 * chunk_count)[1::2]
        if index != encode_index(sizes) or sizes.sum() != start:
            raise CorruptFileError(path, "has a corrupt index")
        return np.append(0, np.cumsum(sizes, dtype=np.int64))

    def read_chunk(self, file: BinaryIO, size: int) -> str:
        """Fill `values` from the next `size` bytes. Return an error message, or "" on success."""
        if not self._layer.compressed:
            if file.readinto(self.buffer) != size:  # type: ignore[attr-defined]
                return "is truncated"
            is_valid = compute_checksum(self._payload) == int(self._trailer[0])
            return "" if is_valid else "fails its checksum"
        if append_checksum((data := file.read(size))[:-CHECKSUM_BYTES]) != data:
            return "fails its checksum"
        if int.from_bytes(data[_BLOSC_VALUE_BYTES_FIELD], "little") != len(self._payload):
            return "belongs to another layer"
        blosc.decompress(data[:-CHECKSUM_BYTES], self._payload)
        return ""

    @contextmanager
    def open_shard(
        self, path: Path, first_chunk: int, last_chunk: int
    ) -> Iterator[Callable[[int], None]]:
        """Yield a function that loads one chunk, `first_chunk` to `last_chunk`, into `values`."""
        offsets = (
            self.read_chunk_offsets(path) if self._layer.compressed else self.uncompressed_offsets
        )
        start, stop = offsets[[first_chunk, last_chunk + 1]].tolist()
        with ExitStack() as exit_stack:
            with _translate_missing_file(path):
                file, base_offset = exit_stack.enter_context(open_byte_range(path, start, stop))

            def load_chunk(chunk_index: int) -> None:
                file.seek(offsets[chunk_index] - base_offset)
                if reason := self.read_chunk(file, offsets[chunk_index + 1] - offsets[chunk_index]):
                    raise CorruptFileError(path, reason)

            yield load_chunk

    def load_last_chunk(self, path: Path) -> bool:
        """Load the last chunk of `path`, and return whether it was readable."""
        last = self._layer.chunks_per_shard - 1
        with suppress(CorruptFileError), self.open_shard(path, last, last) as load_chunk:
            load_chunk(last)
            return True
        return False


@contextmanager
def _translate_missing_file(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise CorruptFileError(path, "is missing") from None


def group_by_block(indices: np.ndarray, block_size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct `indices // block_size`, with its positions in `indices`."""
    blocks = indices // block_size
    order = np.argsort(blocks, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
        if len(positions):
            yield int(blocks[positions[0]]), positions


def _list_chunk_selections(layer: Layer, rows: np.ndarray | None) -> list[tuple[int, Index, Index]]:
    """Return each chunk's index, the rows to read from it, and their rows in the output."""
    height = layer.chunk_height
    if rows is not None:
        return [
            (chunk, as_slice(rows[indices] % height), as_slice(indices))
            for chunk, indices in group_by_block(rows, height)
        ]
    return [
        (start // height, slice(min(height, layer.length - start)), slice(start, start + height))
        for start in range(0, layer.length, height)
    ]


def _read_compiled(
    store_path: Path,
    layer: Layer,
    columns: np.ndarray,
    rows: np.ndarray | range,
    is_covered: np.ndarray,
    blocks: Sequence[np.ndarray],
    checked_shards: set[int],
) -> bool:
    """Read by the fast path, and return whether all checksums and labels were valid."""
    if not is_covered.all():
        for block in blocks:
            block[~is_covered] = layer.fill_value
    buffer, covered_indices = ChunkBuffer(layer).buffer, np.flatnonzero(is_covered)
    read = partial(compiled_io.read_values, store_path, layer, chunk=buffer)
    if not read(columns[covered_indices], covered_indices, rows, blocks):
        return False
    shards = set(np.unique(columns[covered_indices] // layer.shard_width).tolist()) - checked_shards
    if not layer.label or not shards:
        return True
    # Every covered sample of these shards, whether or not it was requested.
    labelled = np.flatnonzero(layer.get_coverage((max(shards) + 1) * layer.shard_width))
    labelled = labelled[np.isin(labelled // layer.shard_width, list(shards))]
    labels = np.empty((len(labelled), _LABEL_BYTES), np.uint8).view(layer.dtype)
    label_rows = layer.chunks_per_shard * layer.chunk_height + np.arange(-labels.shape[1], 0)
    is_readable = read(labelled, np.arange(len(labelled)), label_rows, [labels])
    if not is_readable or (labels.view("<u4") != make_labels(layer, labelled)).any():
        return False
    checked_shards |= shards
    return True


def read_layer_values(
    store_path: Path,
    layer: Layer,
    columns: np.ndarray,
    rows: np.ndarray | None,
    is_covered: np.ndarray,
    blocks: Sequence[np.ndarray],
    checked_shards: set[int],
) -> None:
    """Fill row `i` of `blocks` with sample `columns[i]`, or the fill value unless `is_covered[i]`.

    `blocks` are consecutive blocks of `rows`. Labels are checked for each shard that is not in
    `checked_shards`, to which it is then added.
    """
    if compiled_io.can_use_compiled_io(store_path, layer, blocks):
        row_indices = range(layer.length) if rows is None else rows
        if _read_compiled(
            store_path, layer, columns, row_indices, is_covered, blocks, checked_shards
        ):
            return
    if len(blocks) == 1:
        _read_in_python(store_path, layer, columns, rows, is_covered, blocks[0], checked_shards)
        return
    stops = np.cumsum([block.shape[1] for block in blocks])
    out = np.empty((len(columns), stops[-1]), layer.dtype)
    _read_in_python(store_path, layer, columns, rows, is_covered, out, checked_shards)
    for block, values in zip(blocks, np.split(out, stops[:-1], axis=1), strict=True):
        block[...] = values


def _read_in_python(
    store_path: Path,
    layer: Layer,
    columns: np.ndarray,
    rows: np.ndarray | None,
    is_covered: np.ndarray,
    out: np.ndarray,
    checked_shards: set[int],
) -> None:
    out[~is_covered] = layer.fill_value
    covered_indices = np.flatnonzero(is_covered)
    chunk = ChunkBuffer(layer)
    if not (selections := _list_chunk_selections(layer, rows)):
        return
    for shard, indices in group_by_block(columns[covered_indices], layer.shard_width):
        source = as_slice(columns[covered_indices[indices]] % layer.shard_width)
        target = as_slice(covered_indices[indices])
        path = store_path / layer.get_shard_key(shard)
        with chunk.open_shard(path, selections[0][0], selections[-1][0]) as load_chunk:
            for chunk_index, chunk_rows, output_rows in selections:
                load_chunk(chunk_index)
                values = chunk.values[source][:, chunk_rows]
                if isinstance(target, slice) or isinstance(output_rows, slice):
                    out[target, output_rows] = values
                else:
                    out[np.ix_(target, output_rows)] = values
        if layer.label and shard not in checked_shards:
            if selections[-1][0] == layer.chunks_per_shard - 1 or chunk.load_last_chunk(path):
                chunk.check_labels(path)
            checked_shards.add(shard)


def write_shard(
    path: Path,
    layer: Layer,
    indices: np.ndarray,
    values: np.ndarray,
    previous_path: Path,
    is_retained: np.ndarray,
) -> None:
    """Write a shard with `values` at `indices`, and `is_retained` samples from `previous_path`."""
    chunk = ChunkBuffer(layer)
    target = as_slice(indices)
    is_empty = ~is_retained
    is_empty[indices] = False
    last_chunk = layer.chunks_per_shard - 1
    sizes: list[int] = []
    with ExitStack() as exit_stack:
        load_chunk = None
        if is_retained.any():
            load_chunk = exit_stack.enter_context(chunk.open_shard(previous_path, 0, last_chunk))
        file = exit_stack.enter_context(path.open("wb"))
        chunk.values[:] = layer.fill_value
        if not load_chunk and compiled_io.can_use_compiled_io(path, layer, [values]):
            if compiled_io.write_leading_chunks(
                file.fileno(), layer, indices, values, chunk.buffer
            ):
                sizes = [len(chunk.buffer)] * last_chunk
            else:
                os.lseek(file.fileno(), 0, os.SEEK_SET)
        for chunk_index in range(len(sizes), layer.chunks_per_shard):
            if load_chunk:
                load_chunk(chunk_index)
                if chunk_index == last_chunk:
                    chunk.check_labels(previous_path)
                chunk.values[is_empty] = layer.fill_value
            elif chunk_index == last_chunk:
                chunk.values[:] = layer.fill_value  # clears the previous chunk from the padding
            start = chunk_index * layer.chunk_height
            chunk_values = values[:, start : start + layer.chunk_height]
            chunk.values[target, : chunk_values.shape[1]] = chunk_values
            if chunk_index == last_chunk and layer.label:
                first_column = _parse_shard_number(previous_path) * layer.shard_width
                chunk.labels[indices] = make_labels(layer, first_column + indices)
            sizes.append(file.write(chunk.to_bytes()))
        file.write(encode_index(np.array(sizes)))


def check_shard(path: Path, layer: Layer) -> None:
    chunk = ChunkBuffer(layer)
    with chunk.open_shard(path, 0, layer.chunks_per_shard - 1) as load_chunk:
        for chunk_index in range(layer.chunks_per_shard):
            load_chunk(chunk_index)
    chunk.read_chunk_offsets(path)
    chunk.check_labels(path)
