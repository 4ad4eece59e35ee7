"""Merging of the clusters that follow batches or slides, and so are technical."""

from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    NAN,
    block_index,
    device_function,
    f64,
    isnan,
    kernel,
    max_num,
    sqrt,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.modes import MAX_CUTS

TECHNICAL_CRAMERS_V = 0.8

_TOLERANCE = 1e-6
_CLUSTER_COUNT = MAX_CUTS + 1
# The rows of a probe's table, which has a column for each cluster.
_BATCH_V, _SEX_V, _CENTRES, _SIZES, _SQUARES, _TABLE_ROWS = range(6)


class Groupings(NamedTuple):
    """Several `SampleGroups`, concatenated. Grouping i has the groups `bounds[i]:bounds[i + 1]`."""

    order: Array
    starts: Array
    bounds: Array


@device_function
def _add_count(table: Array, cluster: int, count: int, weight: float) -> None:
    table[_SIZES, cluster] += count
    table[_SQUARES, cluster] += count * count * weight


@device_function
def _add_group(
    values: Array, cuts: Array, column: int, order: Array, start: int, end: int, table: Array
) -> None:
    """Add each cluster's count, and its square over the group's count."""
    count = 0
    above_first = 0
    above_second = 0
    above_third = 0
    for member in range(start, end):
        value = values[u64(order[u64(member)]), column]
        count += 0 if isnan(value) else 1
        above_first += 1 if value > cuts[0, column] else 0
        above_second += 1 if value > cuts[1, column] else 0
        above_third += 1 if value > cuts[2, column] else 0
    weight = 1.0 / max_num(f64(count), 1.0)
    _add_count(table, 0, count - above_first, weight)
    _add_count(table, 1, above_first - above_second, weight)
    _add_count(table, 2, above_second - above_third, weight)
    _add_count(table, 3, above_third, weight)


@device_function
def _find_centres(values: Array, cuts: Array, column: int, table: Array) -> None:
    for i in range(values.shape[0]):
        if not isnan(values[i, column]):
            cluster = 0
            for k in range(MAX_CUTS):
                cluster += 1 if values[i, column] > cuts[k, column] else 0
            table[_SIZES, cluster] += 1.0
            table[_CENTRES, cluster] += values[i, column]
    for k in range(_CLUSTER_COUNT):
        table[_CENTRES, k] /= max_num(table[_SIZES, k], 1.0)


@device_function
def _update_cramers_v(table: Array, row: int) -> None:
    """Raise `row` to each cluster's V against the groups that were added, and reset their sums."""
    total_count = 0.0
    for k in range(_CLUSTER_COUNT):
        total_count += table[_SIZES, k]
    # V squared is the fraction of the variance of membership that is between groups.
    for k in range(_CLUSTER_COUNT):
        correction = table[_SIZES, k] * table[_SIZES, k] / max_num(total_count, 1.0)
        between_ss = max_num(table[_SQUARES, k] - correction, 0.0)
        v = sqrt(between_ss / max_num(table[_SIZES, k] - correction, 1e-9))
        table[row, k] = max_num(table[row, k], v)
        table[_SIZES, k] = 0.0
        table[_SQUARES, k] = 0.0


@device_function
def _merge_clusters(
    values: Array, cuts: Array, column: int, table: Array, is_confounded: Array
) -> float:
    """Remove a probe's technical cuts, and return its highest V."""
    highest_v = 0.0
    for k in range(_CLUSTER_COUNT):
        highest_v = max_num(highest_v, table[_BATCH_V, k])
    if highest_v >= TECHNICAL_CRAMERS_V:  # otherwise no distance matters
        _find_centres(values, cuts, column, table)
    kept_count = 0
    highest_biological_v = 0.0
    lower_distance = INF
    is_merged_upward = False
    for k in range(_CLUSTER_COUNT):
        v = table[_BATCH_V, k]
        is_sex = table[_SEX_V, k] >= max_num(v, TECHNICAL_CRAMERS_V) - _TOLERANCE
        is_technical = v >= TECHNICAL_CRAMERS_V and not is_sex
        if is_sex and v > 1.0 - _TOLERANCE:
            is_confounded[column] = True
        highest_biological_v = max_num(highest_biological_v, 0.0 if is_technical else v)
        upper_distance = INF
        if k < MAX_CUTS and cuts[k, column] < INF:
            upper_distance = table[_CENTRES, k + 1] - table[_CENTRES, k]
        is_upper_nearer = upper_distance < lower_distance
        is_merged = is_merged_upward or (is_technical and not is_upper_nearer)
        if lower_distance < INF and not is_merged:
            cuts[kept_count, column] = cuts[k - 1, column]
            kept_count += 1
        is_merged_upward = is_technical and is_upper_nearer
        lower_distance = upper_distance
    for k in range(kept_count, MAX_CUTS):
        cuts[k, column] = INF
    return highest_biological_v if kept_count > 0 else highest_v


@kernel(splits_rows=True)
def _merge_technical_clusters(
    tiles: Array,
    order: Array,
    starts: Array,
    bounds: Array,
    tables: Array,
    cuts: Array,
    max_v: Array,
    is_confounded: Array,
) -> None:
    values = tiles[block_index()]  # there is one, so all threads share its probes
    width = values.shape[1]
    for grouping in range(bounds.shape[0] - 1):
        for group in range(bounds[grouping], bounds[grouping + 1]):
            start = starts[group]
            end = starts[group + 1]
            for column in range(thread_index(), width, thread_count()):
                if cuts[0, column] < INF:
                    _add_group(values, cuts, column, order, start, end, tables[column])
        for column in range(thread_index(), width, thread_count()):
            if cuts[0, column] < INF:
                _update_cramers_v(tables[column], _SEX_V if grouping == 0 else _BATCH_V)
    for column in range(thread_index(), width, thread_count()):
        max_v[column] = NAN
        if cuts[0, column] < INF:
            max_v[column] = _merge_clusters(values, cuts, column, tables[column], is_confounded)


def merge_technical_clusters(m: Array, groupings: Groupings, cuts: Array) -> tuple[Array, Array]:
    """Merge each technical cluster with its nearer neighbour, by removing a cut from `cuts`.

    The first grouping is sex, and may be empty. A cluster is technical if its Cramer's V against
    another grouping reaches `TECHNICAL_CRAMERS_V`, and exceeds that against sex.

    Return each probe's highest V, which excludes technical clusters if a cut remains, and is NaN if
    there was no cut; and whether a cluster follows both sex and another grouping exactly.
    """
    xp = get_namespace(m)
    max_v, is_confounded = xp.empty(m.shape[1]), xp.zeros(m.shape[1], np.bool_)
    tables = xp.zeros((m.shape[1], _TABLE_ROWS, _CLUSTER_COUNT))
    _merge_technical_clusters(m[None], *groupings, tables, cuts, max_v, is_confounded)
    return max_v, is_confounded
