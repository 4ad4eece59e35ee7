"""Decoding of Zarr's vlen-utf8 codec to Arrow's layout, without a Python object for each string."""

import numpy as np

from gpumeth_kernels.dsl import cpu_kernel, i64, u64

_LENGTH_BYTES = 4


@cpu_kernel
def _split_strings(encoded: np.ndarray, offsets: np.ndarray, content: np.ndarray) -> bool:
    position = _LENGTH_BYTES
    for index in range(len(offsets) - 1):
        length = 0
        for byte in range(_LENGTH_BYTES):
            length += i64(encoded[min(position + byte, len(encoded) - 1)]) << 8 * byte
        position += _LENGTH_BYTES
        if position + length > len(encoded):
            return False
        start = offsets[index]
        for byte in range(length):
            content[u64(start + byte)] = encoded[u64(position + byte)]
        offsets[index + 1] = start + length
        position += length
    return position == len(encoded)


def split_strings(encoded: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the offsets and the bytes of `count` strings, or None if `encoded` has others."""
    offsets, content = np.zeros(count + 1, np.int64), np.empty(len(encoded), np.uint8)
    is_valid = len(encoded) >= _LENGTH_BYTES and _split_strings(encoded, offsets, content)
    return (offsets, content[: offsets[-1]]) if is_valid else None
