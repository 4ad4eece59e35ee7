"""The counts that detection and its summaries need, each in one pass over an array.

`columns` holds the probe index of each column of `oob_meth` and `oob_unmeth`.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    atomic_add,
    block_count,
    block_index,
    block_sum,
    device_function,
    f32,
    f64,
    i64,
    isnan,
    kernel,
    thread_count,
    thread_index,
    u64,
)

_SCANNER_LEVEL_COUNT = 2**16
_MAX_LEVEL = float(_SCANNER_LEVEL_COUNT - 1)


@device_function
def _count_signal(counts: Array, offset: int, signal: float) -> None:
    if not isnan(signal):
        level = f64(signal) + 0.5
        level = level if level > 0.0 else 0.0
        level = level if level < _MAX_LEVEL else _MAX_LEVEL
        atomic_add(counts, u64(offset + i64(level)), 1.0)


@kernel(splits_rows=True)
def _count_background_levels(
    oob_meth: Array,
    oob_unmeth: Array,
    meth: Array,
    unmeth: Array,
    columns: Array,
    is_red: Array,
    out: Array,
    oob_peaks: Array,
) -> None:
    for row in range(block_index(), oob_meth.shape[0], block_count()):
        counts = out[row]
        for j in range(thread_index(), columns.shape[0], thread_count()):
            column = u64(columns[j])
            m = meth[row, column]
            u = unmeth[row, column]
            oob_m = oob_meth[row, j]
            oob_u = oob_unmeth[row, j]
            offset = (1 - i64(is_red[column])) * _SCANNER_LEVEL_COUNT
            _count_signal(counts, offset, oob_m)
            _count_signal(counts, offset, oob_u)
            peak = oob_m if oob_m > oob_u else oob_u
            is_stronger = (peak > m) & (peak > u) & (not isnan(oob_m))
            oob_peaks[row, j] = peak if is_stronger else f32(0.0)
            _count_signal(counts, 2 * _SCANNER_LEVEL_COUNT, m if is_stronger else oob_m)
            _count_signal(counts, 2 * _SCANNER_LEVEL_COUNT, u if is_stronger else oob_u)


def count_background_levels(
    oob_meth: Array, oob_unmeth: Array, meth: Array, unmeth: Array, columns: Array, is_red: Array
) -> tuple[Array, Array]:
    """Return counts of type I signals by their nearest integer, and each probe's out-of-band peak.

    The counts have shape (rows, 3, scanner levels): the green and the red out-of-band signals, and
    the signals in each probe's weaker channel. The peak is the larger out-of-band signal where it
    exceeds both in-band signals, else 0. `is_red` is each probe's in-band colour.
    """
    xp = get_namespace(meth)
    counts = xp.zeros((len(meth), 3 * _SCANNER_LEVEL_COUNT), np.float64)
    peaks = xp.empty(oob_meth.shape, np.float32)
    _count_background_levels(oob_meth, oob_unmeth, meth, unmeth, columns, is_red, counts, peaks)
    return counts.reshape(len(meth), 3, _SCANNER_LEVEL_COUNT), peaks


@kernel(splits_rows=True)
def flag_switched_probes(
    oob_meth: Array,
    oob_unmeth: Array,
    oob_peaks: Array,
    columns: Array,
    is_red: Array,
    min_peaks: Array,
    limits: Array,
    flag: np.uint8,
    flags: Array,
) -> None:
    # A switched probe has a peak of at least its row's `min_peaks`, and a mean out-of-band signal
    # above its row's `limits` (green, red). Its flags become `flag`.
    for row in range(block_index(), oob_meth.shape[0], block_count()):
        min_peak = min_peaks[row]
        for j in range(thread_index(), columns.shape[0], thread_count()):
            if oob_peaks[row, j] >= min_peak:
                column = u64(columns[j])
                limit = limits[row, 1 - i64(is_red[column])]
                if oob_meth[row, j] + oob_unmeth[row, j] > 2.0 * limit:
                    flags[row, column] = flag


@kernel(block_size=1024)
def _count_probe_states(
    betas: Array, flags: Array, first_bit: np.uint8, second_bit: np.uint8, out: Array
) -> None:
    probe_count = betas.shape[1]
    for row in range(block_index(), betas.shape[0], block_count()):
        source = betas[row]
        row_flags = flags[row]
        pivot_index = i64(0)
        while pivot_index < probe_count - 1 and isnan(source[u64(pivot_index)]):
            pivot_index += 1
        pivot = source[u64(pivot_index)]
        missing_count = 0
        differing_count = 0
        first_count = 0
        second_count = 0
        for j in range(thread_index(), probe_count, thread_count()):
            x = source[j]
            missing_count += 1 if isnan(x) else 0
            differing_count += 1 if (x < pivot) | (x > pivot) else 0
            first_count += 1 if (row_flags[j] & first_bit) > 0 else 0
            second_count += 1 if (row_flags[j] & second_bit) > 0 else 0
        present_total = probe_count - block_sum(f64(missing_count))
        differing_total = block_sum(f64(differing_count))
        first_total = block_sum(f64(first_count))
        second_total = block_sum(f64(second_count))
        if thread_index() == 0:
            out[0, row] = present_total
            out[1, row] = differing_total
            out[2, row] = first_total
            out[3, row] = second_total


def count_probe_states(betas: Array, flags: Array, first_bit: int, second_bit: int) -> Array:
    """Return four counts for each row, with shape (4, rows).

    They are of the betas that are present, those that differ from the first present one, and the
    `flags` with each of the two bits.
    """
    out = get_namespace(betas).empty((4, len(betas)), np.float64)
    _count_probe_states(betas, flags, np.uint8(first_bit), np.uint8(second_bit), out)
    return out


@kernel(block_size=1024)
def _compute_fraction_above(
    meth: Array, unmeth: Array, groups: Array, limits: Array, out: Array
) -> None:
    for row in range(block_index(), meth.shape[0], block_count()):
        first_limit = limits[row, 0]
        second_limit = limits[row, 1]
        third_limit = limits[row, 2]
        present_count = 0
        low_count = 0
        for j in range(thread_index(), meth.shape[1], thread_count()):
            total = f32(meth[row, j] + unmeth[row, j])
            group = groups[j]
            limit = first_limit if group == 1 else second_limit
            limit = third_limit if group == 3 else limit
            present_count += 1 if (group > 0) & (not isnan(total)) else 0
            low_count += 1 if (group > 0) & (total <= limit) else 0
        present_total = block_sum(f64(present_count))
        low_total = block_sum(f64(low_count))
        if thread_index() == 0:
            out[row] = 1.0 - low_total / (present_total if present_total > 0.0 else 1.0)


def compute_fraction_above(meth: Array, unmeth: Array, groups: Array, limits: Array) -> Array:
    """Return each row's fraction of present M + U that exceed the limit of their probe's group.

    `limits` has a column for each of `groups` 1, 2 and 3. Group 0 is not counted.
    """
    out = get_namespace(meth).empty(len(meth), np.float64)
    _compute_fraction_above(meth, unmeth, groups, limits, out)
    return out
