"""Each probe's effects of covariates and of its own clusters, estimated within groups of samples.

A probe's terms are the columns of a design, and then for each of its ascending cuts whether a
value exceeds it. An absent cut is infinite.
"""

from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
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
from gpumeth_kernels.grouped import (
    SCRATCH_WIDTH,
    SampleGroups,
    clamp_row,
    get_tile_length,
    get_tile_starts,
)
from gpumeth_kernels.modes import MAX_CUTS
from gpumeth_kernels.regression import add_outer_product, factorize_system

# The float32 rows of `loaded`: four samples' values with 0 for NaN, and then these.
_SIGN, _STATE, _LOADED_ROWS = range(4, 7)
# A probe's state: it has sums to apply at the end of the group, or samples to add to them.
_HAS_SUMS, _HAS_IRREGULAR_SAMPLES = 1.0, 2.0
_SPAN = 8  # the states are scanned once for this many samples
_SAMPLING_STEP = 7  # coprime to the sizes of slides


class GroupedDesign(NamedTuple):
    groups: SampleGroups
    padded: Array  # samples by columns, centred within each group, from `pad_design`
    gram: Array  # the cross-products of the centred columns, over the samples in groups
    common_count: int  # the leading columns, which apply to every probe


@device_function
def _load_samples(
    values: Array,
    order: Array,
    first: int,
    end: int,
    cuts: Array,
    tile_start: int,
    loaded: Array,
) -> None:
    """Load four samples from `first`, and mark the probes for which `_add_sample` needs any."""
    row_a = u64(order[first])
    row_b = u64(order[clamp_row(first + 1, end)[0]])
    row_c = u64(order[clamp_row(first + 2, end)[0]])
    row_d = u64(order[clamp_row(first + 3, end)[0]])
    for j in range(thread_index(), get_tile_length(tile_start, values.shape[1]), thread_count()):
        column = u64(tile_start + j)
        a = values[row_a, column]
        b = values[row_b, column]
        c = values[row_c, column]
        d = values[row_d, column]
        cut = cuts[0, column]
        is_all_low = (a <= cut) & (b <= cut) & (c <= cut) & (d <= cut)
        is_all_missing = isnan(a) & isnan(b) & isnan(c) & isnan(d)
        is_regular = is_all_low if loaded[_SIGN, j] < f32(0.0) else is_all_missing
        loaded[_STATE, j] += f32(0.0) if is_regular else f32(_HAS_IRREGULAR_SAMPLES)
        loaded[0, j] = f32(0.0) if isnan(a) else a
        loaded[1, j] = f32(0.0) if isnan(b) else b
        loaded[2, j] = f32(0.0) if isnan(c) else c
        loaded[3, j] = f32(0.0) if isnan(d) else d


@device_function
def _get_weights(
    design: Array, order: Array, first: int, end: int, term: int
) -> tuple[float, float, float, float]:
    """Return a column of `design` for four samples from `first`, with 0 from `end` on."""
    return (
        design[u64(order[first]), term],
        design[u64(order[first + 1]), term] if first + 1 < end else 0.0,
        design[u64(order[first + 2]), term] if first + 2 < end else 0.0,
        design[u64(order[first + 3]), term] if first + 3 < end else 0.0,
    )


@device_function
def _add_products(
    loaded: Array, length: int, design: Array, order: Array, first: int, end: int, products: Array
) -> None:
    """Add the loaded samples' products with each column of `design`, three columns at a time.

    The three are a third of `products` apart, since adjacent rows would fail LLVM's alias check.
    """
    third = i64(design.shape[1] / 3)
    for term in range(third):
        xa, xb, xc, xd = _get_weights(design, order, first, end, term)
        ya, yb, yc, yd = _get_weights(design, order, first, end, term + third)
        za, zb, zc, zd = _get_weights(design, order, first, end, term + 2 * third)
        x_products = products[u64(term)]
        y_products = products[u64(term + third)]
        z_products = products[u64(term + 2 * third)]
        for j in range(thread_index(), length, thread_count()):
            a = f64(loaded[0, j])
            b = f64(loaded[1, j])
            c = f64(loaded[2, j])
            d = f64(loaded[3, j])
            x_products[j] = x_products[j] + xa * a + xb * b + xc * c + xd * d
            y_products[j] = y_products[j] + ya * a + yb * b + yc * c + yd * d
            z_products[j] = z_products[j] + za * a + zb * b + zc * c + zd * d


@device_function
def _add_sample(
    system: Array, sums: Array, terms: Array, value: float, sign: float, cuts: Array, column: int
) -> None:
    """Add what the design's products leave out: a sample's presence, and its clusters' terms.

    `sums` has each term's total in this group, then space for the values' total, then the count.
    """
    response = system.shape[0] - 1
    width = response - MAX_CUTS
    if isnan(value) == (sign < 0.0):
        add_outer_product(system, terms, width, sign)
        for a in range(width):
            sums[a] += sign * terms[a]
        sums[u64(response + 1)] += sign
    k = 0
    while k < MAX_CUTS and value > cuts[u64(k), column]:
        row = u64(width + k)
        for a in range(width):
            system[row, a] += terms[a]
        for a in range(k + 1):
            system[row, u64(width + a)] += 1.0
        system[u64(response), row] += value
        sums[row] += 1.0
        k += 1


@kernel()
def _fit_effects(
    tile_starts: Array,
    values: Array,
    order: Array,
    starts: Array,
    design: Array,
    gram: Array,
    common_count: int,
    has_all_columns: Array,
    cuts: Array,
    tile_values: Array,
    tile_products: Array,
    sums: Array,
    systems: Array,
    out: Array,
) -> None:
    width = gram.shape[0]
    term_count = out.shape[0]
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        loaded = tile_values[tile]
        tile_start = tile_starts[tile]
        length = get_tile_length(tile_start, values.shape[1])
        # A probe's system is `gram` minus its missing samples (sign -1), or if those seem to be
        # the majority, the sum of its other samples (sign 1).
        for member in range(0, order.shape[0], _SAMPLING_STEP):
            i = u64(order[member])
            for j in range(thread_index(), length, thread_count()):
                is_missing = isnan(values[i, u64(tile_start + j)])
                loaded[_SIGN, j] += f32(1.0) if is_missing else f32(-1.0)
        for j in range(thread_index(), length, thread_count()):
            loaded[_SIGN, j] = f32(1.0) if loaded[_SIGN, j] > f32(0.0) else f32(-1.0)
    for group in range(starts.shape[0] - 1):
        end = starts[group + 1]
        for span_start in range(starts[group], end, _SPAN):
            span_end = span_start + _SPAN if span_start + _SPAN < end else end
            # Tiles are the inner loop, so that a CPU reads each row of `values` in order.
            for tile in range(block_index(), tile_starts.shape[0], block_count()):
                loaded = tile_values[tile]
                products = tile_products[tile]
                tile_start = tile_starts[tile]
                length = get_tile_length(tile_start, values.shape[1])
                totals = products[width]
                for first in range(span_start, span_end, 4):
                    _load_samples(values, order, first, end, cuts, tile_start, loaded)
                    _add_products(loaded, length, design, order, first, end, products)
                min_state = f32(_HAS_SUMS if span_end == end else _HAS_IRREGULAR_SAMPLES)
                for j in range(thread_index(), length, thread_count()):
                    if loaded[_STATE, j] >= min_state:
                        column = u64(tile_start + j)
                        system = systems[column]
                        probe_sums = sums[column]
                        sign = f64(loaded[_SIGN, j])
                        for member in range(span_start, span_end):
                            i = u64(order[u64(member)])
                            value = f64(values[i, column])
                            _add_sample(system, probe_sums, design[i], value, sign, cuts, column)
                        loaded[_STATE, j] = f32(0.0 if span_end == end else _HAS_SUMS)
                        if span_end == end:  # centre the terms over the non-missing samples
                            count = probe_sums[term_count + 1]
                            count += end - starts[group] if sign < 0.0 else 0
                            probe_sums[term_count] = totals[j]
                            weight = -1.0 / count if count > 0.0 else 0.0
                            add_outer_product(system, probe_sums, term_count + 1, weight)
                            for term in range(term_count + 2):
                                probe_sums[term] = 0.0
                for j in range(thread_index(), length if span_end == end else 0, thread_count()):
                    totals[j] = 0.0
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        loaded = tile_values[tile]
        products = tile_products[tile]
        tile_start = tile_starts[tile]
        length = get_tile_length(tile_start, values.shape[1])
        for j in range(thread_index(), length, thread_count()):
            column = u64(tile_start + j)
            system = systems[column]
            for term in range(width):
                system[term_count, term] += products[term, j]
                for row in range(term, width if loaded[_SIGN, j] < f32(0.0) else term):
                    system[row, term] += gram[row, term]
            for row in range(term_count + 1):
                for term in range(row + 1):
                    system[row, term] *= 1.0 / order.shape[0]
            for term in range(width if has_all_columns[column] else common_count, width):
                system[term, term] = 0.0  # it then counts as dependent
            factorize_system(system, term_count)
            for step in range(term_count):
                term = term_count - 1 - step
                effect = system[term_count, term]
                for row in range(term + 1, term_count):
                    effect -= system[row, term] * out[row, column]
                out[term, column] = effect


def pad_design(centred: np.ndarray) -> np.ndarray:
    """Append columns of ones up to a multiple of three. The first gives the values' totals."""
    return np.hstack([centred, np.ones((len(centred), 3 - centred.shape[1] % 3))])


def fit_effects(values: Array, design: GroupedDesign, has_all_columns: Array, cuts: Array) -> Array:
    """Return the least-squares effects, as terms by probes, from the non-missing float32 `values`.

    The cross-products of the design are shared by all probes, so only missing values and values
    above a cut cost more than one product with each column.

    The effect is 0 for a term that is collinear with the groups and the preceding terms, and for a
    column from `design.common_count` on unless the probe `has_all_columns`.
    """
    xp, tile_starts = get_namespace(values), get_tile_starts(values)
    size, probe_count = len(design.gram) + MAX_CUTS + 1, values.shape[1]
    accumulators = (
        xp.zeros((len(tile_starts), _LOADED_ROWS, SCRATCH_WIDTH), np.float32),
        xp.zeros((len(tile_starts), design.padded.shape[1], SCRATCH_WIDTH)),
        xp.zeros((probe_count, size + 1)),
        xp.zeros((probe_count, size, size)),
    )
    out = xp.empty((size - 1, probe_count))
    inputs = (values, *design.groups, *design[1:], has_all_columns, cuts)
    _fit_effects(tile_starts, *inputs, *accumulators, out)
    return out
