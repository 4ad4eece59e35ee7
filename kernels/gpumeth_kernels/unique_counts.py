"""Counting of distinct signals in a hash table, which is faster than sorting them."""

from collections.abc import Sequence

import numpy as np

from gpumeth_kernels.dsl import cpu_kernel, f64, fabs, i64, min_num, u64
from gpumeth_kernels.sorting import EXPONENT_MASK, SIGN_MASK, argsort_stable

# Twice as many slots as the 16-bit intensities that a scanner can report.
_MAX_SLOT_BITS = 17
_HASH_MULTIPLIER = 0x9E3779B1


@cpu_kernel
def _count_unique(
    row: np.ndarray,
    bits: np.ndarray,
    columns: np.ndarray,
    shift: int,
    table: np.ndarray,
    used_slots: np.ndarray,
    unique_count: int,
) -> int:
    """Return how many of `used_slots` are in use, or -1 if they overflow."""
    for j in range(len(columns)):
        word = i64(bits[u64(columns[j])])
        if word & EXPONENT_MASK == EXPONENT_MASK:
            continue
        word = 0 if word == SIGN_MASK else word
        # An integer is its own slot index, so integers never collide and common ones are adjacent.
        integer = i64(min_num(fabs(f64(row[u64(columns[j])])), _HASH_MULTIPLIER))
        is_integer = integer == row[u64(columns[j])] and integer < len(table) // 2
        slot = integer if is_integer else ((word * _HASH_MULTIPLIER) & 0xFFFFFFFF) >> shift
        while table[u64(slot), 0] != word:
            if table[u64(slot), 1] == 0:
                if unique_count == len(used_slots):
                    return -1
                table[u64(slot), 0] = word
                used_slots[u64(unique_count)] = slot
                unique_count += 1
                break
            slot = (slot + 1) & (len(table) - 1)
        table[u64(slot), 1] += 1
    return unique_count


def count_unique(
    parts: Sequence[tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the sorted distinct finite values and their counts, over (float32 row, columns) pairs.

    Return None if there are more distinct values than a scanner can report.
    """
    slot_bits = min(sum(len(columns) for _, columns in parts).bit_length() + 1, _MAX_SLOT_BITS)
    table = np.tile(np.array([EXPONENT_MASK, 0], np.uint32), (2**slot_bits, 1))
    used_slots, unique_count = np.empty(len(table) // 2, np.int32), 0
    for row, columns in parts:
        unique_count = _count_unique(
            row, row.view(np.uint32), columns, 32 - slot_bits, table, used_slots, unique_count
        )
        if unique_count < 0:
            return None
    words, counts = table.take(used_slots[:unique_count], axis=0).T
    values = words.view(np.float32)
    order = argsort_stable(values)
    return values[order], counts[order]
