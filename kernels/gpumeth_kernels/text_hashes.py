"""Hashes of the strings in an Arrow array, so that duplicates can be found by sorting."""

import numpy as np

from gpumeth_kernels.dsl import cpu_kernel, u64

_FNV_PRIME = np.uint64(0x100000001B3)


@cpu_kernel
def _hash_strings(content: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        hash_value = u64(0)
        for position in range(offsets[row], offsets[row + 1]):
            hash_value = (hash_value ^ u64(content[u64(position)])) * _FNV_PRIME
        out[row] = hash_value


def hash_strings(content: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a hash of each string. String i is `content[offsets[i]:offsets[i + 1]]`."""
    out = np.empty(len(offsets) - 1, np.uint64)
    _hash_strings(content, offsets, out)
    return out
