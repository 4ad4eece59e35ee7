"""Reading and writing of uncompressed, checksummed chunks, without the GIL.

`chunk` is a buffer for one chunk, which stays in the CPU cache: a row of `row_bytes` for each
sample, and then their CRC32C. These functions report any failure without its cause.
"""

import ctypes
import os
import sys

import llvmlite.binding as llvm
import numpy as np
from google_crc32c import value as crc32c_value
from numba import types

from gpumeth_kernels.dsl import cpu_kernel, device_function

_CHECKSUM_BYTES = 4
# Shorter rows are faster to read into `chunk` and copy from there.
_MIN_DIRECT_ROW_BYTES = 4096
_READ_FLAGS = os.O_RDONLY | os.O_CLOEXEC
_WRITE_FLAGS = os.O_WRONLY | os.O_CLOEXEC


def _link_checksum_function() -> bool:
    """Register the C function of google-crc32c, whose Python wrapper holds the GIL."""
    try:
        from google_crc32c import _crc32c

        function = ctypes.CDLL(_crc32c.__file__).crc32c_extend
    except (ImportError, AttributeError):  # a pure-Python or statically linked build
        return False
    llvm.add_symbol("crc32c_extend", ctypes.cast(function, ctypes.c_void_p).value)
    return True


IS_SUPPORTED = sys.maxsize > 2**32 and sys.byteorder == "little" and _link_checksum_function()

_int, _word = types.int32, types.int64  # a word is a pointer, a size or an offset
_open = types.ExternalFunction("open", _int(_word, _int))
_close = types.ExternalFunction("close", _int(_int))
_preadv = types.ExternalFunction("preadv", _word(_int, _word, _int, _word))
_write = types.ExternalFunction("write", _word(_int, _word, _word))
_pwrite = types.ExternalFunction("pwrite", _word(_int, _word, _word, _word))
_memmove = types.ExternalFunction("memmove", _word(_word, _word, _word))
_crc32c = types.ExternalFunction("crc32c_extend", types.uint32(types.uint32, _word, _word))


@device_function
def _read_verified(
    descriptor: int, offset: int, segments: np.ndarray, size: int, checksum: np.ndarray
) -> bool:
    """Read `size` bytes into `segments`, the last of which is `checksum`, and verify them."""
    if _preadv(descriptor, segments.ctypes.data, len(segments), offset) != size:
        return False
    computed = np.uint32(0)
    for i in range(len(segments) - 1):
        computed = _crc32c(computed, segments[i, 0], segments[i, 1])
    return computed == checksum[0]


@cpu_kernel
def read_chunks(
    paths: np.ndarray,
    sample_starts: np.ndarray,
    sample_rows: np.ndarray,
    runs: np.ndarray,
    segments: np.ndarray,
    chunk: np.ndarray,
    checksum: np.ndarray,
    row_bytes: int,
) -> bool:
    """Verify chunks, and copy `runs` of each sample's values from them.

    File `paths[i]`, a NUL-terminated row of bytes, holds the samples from `sample_starts[i]` to
    `sample_starts[i + 1]`. Each row of `sample_rows` is a sample's row in a chunk and in the
    output. Each run is a chunk index, the offset and size within a chunk's row, and the address
    and row stride in the output. `checksum` is the end of `chunk`, as one uint32. `segments` is
    scratch space for a `struct iovec` per row of a chunk, and one more.

    A run that is a chunk's whole row is read straight into the output.
    """
    address, payload_bytes = np.int64(chunk.ctypes.data), len(chunk) - _CHECKSUM_BYTES
    segments[-1, 0], segments[-1, 1] = address + payload_bytes, _CHECKSUM_BYTES
    for shard in range(len(paths)):
        descriptor = _open(paths[shard].ctypes.data, _READ_FLAGS)
        if descriptor < 0:
            return False
        samples = sample_rows[sample_starts[shard] : sample_starts[shard + 1]]
        is_direct = False
        for run in range(len(runs)):
            index, offset, size = runs[run, 0], runs[run, 1], runs[run, 2]
            target, stride = runs[run, 3], runs[run, 4]
            if run == 0 or index != runs[run - 1, 0]:
                is_direct = size == row_bytes and size >= _MIN_DIRECT_ROW_BYTES
                if is_direct:
                    for row in range(len(segments) - 1):
                        segments[row, 0], segments[row, 1] = address + row * size, size
                    for i in range(len(samples)):
                        segments[samples[i, 0], 0] = target + samples[i, 1] * stride
                else:
                    segments[-2, 0], segments[-2, 1] = address, payload_bytes
                used = segments[0 if is_direct else -2 :]
                if not _read_verified(descriptor, index * len(chunk), used, len(chunk), checksum):
                    _close(descriptor)
                    return False
            for i in range(len(samples)):
                row = samples[i, 0]
                source = (segments[row, 0] if is_direct else address + row * row_bytes) + offset
                if source != target + samples[i, 1] * stride:
                    _memmove(target + samples[i, 1] * stride, source, size)
        _close(descriptor)
    return True


@cpu_kernel
def write_chunks(
    descriptor: int,
    chunk_count: int,
    source_addresses: np.ndarray,
    sample_rows: np.ndarray,
    batch: np.ndarray,
    row_bytes: int,
) -> bool:
    """Write `chunk_count` chunks, whose row `sample_rows[i]` comes from `source_addresses[i]`.

    Each row of `batch` is a buffer for one chunk, and supplies the values of the other samples.
    """
    chunk_bytes = batch.shape[1]
    payload_bytes = chunk_bytes - _CHECKSUM_BYTES
    for start in range(0, chunk_count, len(batch)):
        batch_length = min(len(batch), chunk_count - start)
        for k in range(batch_length):
            address = np.int64(batch[k].ctypes.data)
            for i in range(len(sample_rows)):
                source = source_addresses[i] + (start + k) * row_bytes
                _memmove(address + sample_rows[i] * row_bytes, source, row_bytes)
            checksum = _crc32c(0, address, payload_bytes)
            for byte in range(_CHECKSUM_BYTES):
                batch[k, payload_bytes + byte] = checksum >> 8 * byte
        size = batch_length * chunk_bytes
        if _write(descriptor, batch.ctypes.data, size) != size:
            return False
    return True


@cpu_kernel
def overwrite_chunks(
    paths: np.ndarray,
    sample_starts: np.ndarray,
    sample_rows: np.ndarray,
    runs: np.ndarray,
    empty_chunk: np.ndarray,
    chunk: np.ndarray,
    checksum: np.ndarray,
    row_bytes: int,
) -> tuple[int, int]:
    """Write chunks into existing files, as the inverse of `read_chunks`.

    `runs` must cover whole chunks. A row that no sample has is copied from `empty_chunk`. Return
    the indices of the file and the chunk that failed, which is then in `chunk`, or else -1 twice.
    """
    address = np.int64(chunk.ctypes.data)
    for shard in range(len(paths)):
        first, stop = sample_starts[shard], sample_starts[shard + 1]
        if (stop - first) * row_bytes + _CHECKSUM_BYTES < len(chunk):
            _memmove(address, empty_chunk.ctypes.data, len(chunk))
        descriptor = _open(paths[shard].ctypes.data, _WRITE_FLAGS)  # if it fails, so does `pwrite`
        for run in range(len(runs)):
            for i in range(first, stop):
                target = address + sample_rows[i, 0] * row_bytes + runs[run, 1]
                _memmove(target, runs[run, 3] + sample_rows[i, 1] * runs[run, 4], runs[run, 2])
            if runs[run, 1] + runs[run, 2] == row_bytes:
                checksum[0] = _crc32c(0, address, len(chunk) - _CHECKSUM_BYTES)
                size = _pwrite(descriptor, address, len(chunk), runs[run, 0] * len(chunk))
                if size != len(chunk):
                    _close(descriptor)
                    return shard, runs[run, 0]
        if _close(descriptor) != 0:
            return shard, runs[-1, 0]
    return -1, -1


@cpu_kernel
def _compute_crc32c(address: int, size: int) -> int:
    return _crc32c(0, address, size)


def compute_crc32c(values: np.ndarray) -> int:
    """Return the CRC32C of a vector's bytes, without the GIL where `IS_SUPPORTED`."""
    data = values.view(np.uint8)
    return _compute_crc32c(data.ctypes.data, len(data)) if IS_SUPPORTED else crc32c_value(data)
