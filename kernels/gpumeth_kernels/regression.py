"""The normal equations of every probe, over its non-missing samples.

A system is the lower triangle of the cross-products of a probe's terms, and then of its responses.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    device_function,
    f64,
    get_block_count,
    isnan,
    kernel,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import (
    SCRATCH_WIDTH,
    SampleGroups,
    get_tile_length,
    get_tile_starts,
)

# Terms are scaled to a sum of squares near 1, so a smaller pivot indicates linear dependence.
_MIN_PIVOT = 1e-9


@kernel()
def _centre_within_groups(
    tile_starts: Array,
    values: Array,
    order: Array,
    starts: Array,
    scratch: Array,
    out: Array,
    sums: Array,
) -> None:
    count = scratch[2 * block_index()]
    mean = scratch[2 * block_index() + 1]
    value_counts = sums[0]
    group_counts = sums[1]
    sum_of_squares = sums[2]
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        length = get_tile_length(tile_start, values.shape[1])
        for group in range(starts.shape[0] - 1):
            for j in range(thread_index(), length, thread_count()):
                count[j] = 0.0
                mean[j] = 0.0
            for member in range(starts[group], starts[group + 1]):
                i = u64(order[member])
                for j in range(thread_index(), length, thread_count()):
                    x = f64(values[i, u64(tile_start + j)])
                    count[j] += 0.0 if isnan(x) else 1.0
                    mean[j] += 0.0 if isnan(x) else x
            for j in range(thread_index(), length, thread_count()):
                mean[j] = mean[j] / count[j]
                value_counts[u64(tile_start + j)] += count[j]
                group_counts[u64(tile_start + j)] += 1.0 if count[j] > 0.0 else 0.0
            for member in range(starts[group], starts[group + 1]):
                i = u64(order[member])
                for j in range(thread_index(), length, thread_count()):
                    x = values[i, u64(tile_start + j)] - mean[j]
                    x = 0.0 if isnan(x) else x
                    out[i, u64(tile_start + j)] = x
                    sum_of_squares[u64(tile_start + j)] += x * x


def centre_within_groups(
    values: Array, groups: SampleGroups, dtype: type = np.float64
) -> tuple[Array, Array]:
    """Subtract each group's mean, with 0 for NaN. Every sample must be in a group.

    Return the centred values, and three rows: each probe's value count, non-empty group count and
    sum of squares.
    """
    xp, tile_starts = get_namespace(values), get_tile_starts(values)
    out, sums = xp.empty(values.shape, dtype), xp.zeros((3, values.shape[1]), np.float64)
    scratch = xp.empty((2 * get_block_count(tile_starts), SCRATCH_WIDTH), np.float64)
    _centre_within_groups(tile_starts, values, *groups, scratch, out, sums)
    return out, sums


@device_function
def add_outer_product(system: Array, terms: Array, size: int, weight: float) -> None:
    """Add `weight` times the outer product of the first `size` terms to `system`."""
    for a in range(size):
        factor = weight * terms[a]
        if factor != 0.0:
            for b in range(a + 1):
                system[a, u64(b)] += factor * terms[u64(b)]


@device_function
def factorize_system(system: Array, term_count: int) -> None:
    """Factorize the first `term_count` terms as LDL^T. A dependent term's pivot becomes 0.

    Below a pivot are the coefficients of later rows on that orthogonalized term. A response's
    diagonal becomes its residual sum of squares.
    """
    size = system.shape[0]
    for a in range(term_count):
        pivot = system[a, a] if system[a, a] > _MIN_PIVOT else 0.0
        inverse = 1.0 / pivot if pivot > 0.0 else 0.0
        system[a, a] = pivot
        for b in range(a + 1, size):
            system[a, b] = system[b, a]  # the upper triangle is free, and its rows are contiguous
            factor = system[b, a] * inverse
            system[b, a] = factor
            if factor != 0.0:
                for c in range(a + 1, b + 1):
                    system[b, u64(c)] -= factor * system[a, u64(c)]


@kernel(block_size=64)
def _factorize_systems(tile_starts: Array, term_count: int, systems: Array) -> None:
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        for j in range(
            thread_index(), get_tile_length(tile_start, systems.shape[0]), thread_count()
        ):
            factorize_system(systems[tile_start + j], term_count)


def factorize_systems(systems: Array, term_count: int) -> None:
    """Apply `factorize_system` to each of `systems`, in place."""
    _factorize_systems(get_tile_starts(systems[:, 0].T), term_count, systems)
