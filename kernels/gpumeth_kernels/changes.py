"""Sums that compare each row's values before and after a correction, within clusters."""

from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    NAN,
    accumulate,
    atomic_add,
    block_count,
    block_index,
    block_max,
    block_min,
    block_sum,
    f32,
    f64,
    fabs,
    kernel,
    max_num,
    min_num,
    thread_count,
    thread_index,
)


class ChangeSummary(NamedTuple):
    """Each array is clusters by rows."""

    size: Array
    mean_before: Array
    before: Array  # the sum of squares about the cluster's mean
    after: Array
    shift: Array  # the mean absolute change
    max_difference: Array  # the range of the change


@kernel(block_size=128)
def _summarize_changes(
    before: Array, after: Array, thresholds: Array, codes: Array, out: Array, tables: Array
) -> None:
    last_cluster = thresholds.shape[1]
    for row in range(block_index(), before.shape[0], block_count()):
        old_values = before[row]
        new_values = after[row]
        for j in range(thread_index(), before.shape[1], thread_count()):
            old_values[j] += f32(0.0) * (new_values[j] - old_values[j])
        for cluster in range(last_cluster + 1):
            low = f64(thresholds[row, cluster - 1]) if cluster > 0 else -INF
            high = f64(thresholds[row, cluster]) if cluster < last_cluster else INF
            count = 0.0
            old_sum = 0.0
            new_sum = 0.0
            old_squares = 0.0
            new_squares = 0.0
            shift = 0.0
            min_change = INF
            max_change = -INF
            for j in range(thread_index(), before.shape[1], thread_count()):
                old_value = f64(old_values[j])
                new_value = f64(new_values[j])
                is_member = (old_value > low) & (old_value <= high)
                min_change = min_num(min_change, new_value - old_value if is_member else INF)
                max_change = max_num(max_change, new_value - old_value if is_member else -INF)
                old_value = old_value if is_member else 0.0
                new_value = new_value if is_member else 0.0
                count = accumulate(count, 1.0 if is_member else 0.0)
                old_sum = accumulate(old_sum, old_value)
                new_sum = accumulate(new_sum, new_value)
                old_squares = accumulate(old_squares, old_value * old_value)
                new_squares = accumulate(new_squares, new_value * new_value)
                shift = accumulate(shift, fabs(new_value - old_value))
            count = block_sum(count)
            divisor = max_num(count, 1.0)
            old_sum = block_sum(old_sum)
            new_sum = block_sum(new_sum)
            old_squares = block_sum(old_squares) - old_sum * old_sum / divisor
            new_squares = block_sum(new_squares) - new_sum * new_sum / divisor
            shift = block_sum(shift)
            difference = block_max(max_change) - block_min(min_change)
            if thread_index() == 0:
                out[0, cluster, row] = count
                out[1, cluster, row] = old_sum / divisor
                out[2, cluster, row] = max_num(old_squares, 0.0)
                out[3, cluster, row] = max_num(new_squares, 0.0)
                out[4, cluster, row] = shift / divisor
                out[5, cluster, row] = difference if count > 0.0 else NAN
        for grouping in range(codes.shape[0]):
            for j in range(thread_index(), before.shape[1], thread_count()):
                label = 0
                for cluster in range(last_cluster):
                    label += 1 if old_values[j] > thresholds[row, cluster] else 0
                if codes[grouping, j] >= 0 and old_values[j] == old_values[j]:
                    atomic_add(tables[row, label], codes[grouping, j], 1.0)


def summarize_changes(
    before: Array, after: Array, thresholds: Array, codes: Array, group_count: int
) -> tuple[Array, Array]:
    """Return the stacked fields of a `ChangeSummary`, and counts by row, cluster and group.

    A row's clusters are split at its ascending `thresholds` of `before`. Each row of `codes` gives
    every column's group, or -1. `before` is set to NaN where the change is not finite.
    """
    xp, cluster_count = get_namespace(before), thresholds.shape[1] + 1
    out = xp.empty((len(ChangeSummary._fields), cluster_count, len(before)), np.float64)
    tables = xp.zeros((len(before), cluster_count, group_count), np.float64)
    _summarize_changes(before, after, thresholds, codes, out, tables)
    return out, tables
