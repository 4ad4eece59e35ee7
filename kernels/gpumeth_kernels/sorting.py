"""Sorting long rows. Without AVX2, NumPy takes ten times as long as a radix sort."""

import numpy as np

from gpumeth_kernels.arrays import Array, is_on_host
from gpumeth_kernels.cache import get_host_cpu_levels
from gpumeth_kernels.dsl import cpu_kernel, device_function, i64, u64

SIGN_MASK, EXPONENT_MASK, _WORD_MASK = 0x80000000, 0x7F800000, 0xFFFFFFFF
_QUIET_NAN_KEY = 0xFFC00000
_DIGIT_BITS, _DIGIT_MASK = 11, 0x7FF
_MAX_NUMPY_LENGTH = 1024
_HAS_AVX2 = bool(get_host_cpu_levels())


@device_function
def _convert_to_offsets(counts: Array) -> None:
    start = 0
    for digit in range(len(counts)):
        start, counts[digit] = start + counts[digit], start


@cpu_kernel
def _radix_sort_rows(rows: Array, is_float: bool, scratch: Array, counts: Array) -> None:
    """Sort rows of 32-bit words in three passes, with NaN last."""
    for row in rows:
        counts[:] = 0
        for j in range(len(row)):
            key = i64(row[j])
            if is_float:
                is_nan = (key & ~SIGN_MASK) > EXPONENT_MASK
                key = (
                    _QUIET_NAN_KEY
                    if is_nan
                    else key ^ (_WORD_MASK if key & SIGN_MASK else SIGN_MASK)
                )
            scratch[j] = key
            for digit in range(3):
                counts[digit, u64((key >> (_DIGIT_BITS * digit)) & _DIGIT_MASK)] += 1
        source, target = scratch, row
        for digit in range(3):
            offsets = counts[digit]
            _convert_to_offsets(offsets)
            for j in range(len(row)):
                bucket = u64((source[j] >> (_DIGIT_BITS * digit)) & _DIGIT_MASK)
                target[offsets[bucket]] = source[j]
                offsets[bucket] += 1
            source, target = target, source
        for j in range(len(row) if is_float else 0):
            row[j] ^= SIGN_MASK if row[j] & SIGN_MASK else _WORD_MASK


def sort_rows(rows: Array) -> None:
    """Sort each row in place, with NaN last."""
    is_long = rows.shape[1] > _MAX_NUMPY_LENGTH and rows.dtype in (np.float32, np.uint32)
    if is_long and is_on_host(rows) and rows.flags.c_contiguous and not _HAS_AVX2:
        scratch = np.empty(rows.shape[1], np.uint32)
        counts = np.empty((3, _DIGIT_MASK + 1), np.uint32)
        _radix_sort_rows(rows.view(np.uint32), rows.dtype == np.float32, scratch, counts)
    else:
        rows.sort(axis=1)


@cpu_kernel
def _radix_argsort(keys: Array, packed: Array, counts: Array) -> None:
    """Sort by each 32-bit half of `keys` in turn, packed into one word with its row index."""
    source, target = packed[0], packed[1]
    for half in range(2):
        counts[:] = 0
        for j in range(len(keys)):
            row = source[j] & _WORD_MASK if half else j
            word = (keys[u64(row)] >> (32 * half)) & _WORD_MASK
            source[j] = (word << 32) | row
            for digit in range(3):
                counts[digit, u64((word >> (_DIGIT_BITS * digit)) & _DIGIT_MASK)] += 1
        for digit in range(3):
            offsets = counts[digit]
            _convert_to_offsets(offsets)
            for j in range(len(keys)):
                bucket = (u64(source[j]) >> u64(32 + _DIGIT_BITS * digit)) & u64(_DIGIT_MASK)
                target[offsets[bucket]] = source[j]
                offsets[bucket] += 1
            source, target = target, source
    for j in range(len(keys)):
        source[j] &= _WORD_MASK


def argsort_stable(values: np.ndarray) -> np.ndarray:
    """Return the stable `argsort` of a host vector, with NaN last.

    For 900,000 random doubles it takes 200 ms, and NumPy's stable `argsort` 270 ms.
    """
    if len(values) <= _MAX_NUMPY_LENGTH:
        return np.argsort(values, kind="stable")
    keys = np.add(values, 0.0, dtype=np.float64).view(np.int64)  # adding 0.0 turns -0 into 0
    keys ^= (keys >> 63) | np.iinfo(np.int64).min
    keys[np.isnan(values)] = -1
    packed = np.empty((2, len(keys)), np.int64)
    _radix_argsort(keys, packed, np.empty((3, _DIGIT_MASK + 1), np.uint32))
    return packed[0]
