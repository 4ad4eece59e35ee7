"""The dip statistic of each sorted row: its distance from the nearest unimodal distribution.

After Hartigan and Hartigan (1985). The empirical distribution is bounded by its greatest convex
minorant and its least concave majorant. The mode is where these are furthest apart, so each
iteration narrows the interval to that region, and deviations outside it contribute to the dip.
Heights are counts of values.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    block_max,
    block_sum,
    device_function,
    f64,
    get_block_count,
    i64,
    kernel,
    max_num,
    thread_count,
    thread_index,
    u64,
)

_LOWER_SIDE, _UPPER_SIDE = -1.0, 1.0
MAX_DIP_VALUES = 2**20
_MANTISSA_SCALE = 2.0**52
# Adding this rounds to a multiple of `MAX_DIP_VALUES`.
_ROUNDING_OFFSET = 1.5 * _MANTISSA_SCALE * MAX_DIP_VALUES


@device_function
def _find_max_deviation(x: Array, first: int, last: int, side: float) -> float:
    """Return the largest deviation to `side` of the chord `first`-`last`, times its width."""
    start = f64(x[first])
    width = side * (x[last] - start)
    height = side * (last - first)
    max_deviation = 0.0
    for k in range(1 + thread_index(), last - first, thread_count()):
        max_deviation = max_num(max_deviation, k * width - (x[u64(first + k)] - start) * height)
    return block_max(max_deviation)


@device_function
def _find_hull_vertex(x: Array, first: int, last: int, side: float) -> int:
    """Return the point furthest to `side` of the chord from `first` to `last`, else `last`."""
    start = f64(x[first])
    width = side * (x[last] - start)
    height = side * (last - first)
    scale = _MANTISSA_SCALE / max_num(width * height, 1e-200)
    # One maximum finds both: the deviation in the upper bits, and the index in the lower bits.
    max_key = 0.0
    for k in range(1 + thread_index(), last - first, thread_count()):
        deviation = (k * width - (x[u64(first + k)] - start) * height) * scale
        max_key = max_num(max_key, ((deviation + _ROUNDING_OFFSET) - _ROUNDING_OFFSET) - k)
    max_key = block_max(max_key)
    return first + ((0 - i64(max_key)) & (MAX_DIP_VALUES - 1)) if max_key > 0.0 else last


@device_function
def _build_hull(x: Array, low: int, high: int, side: float, next_vertex: Array) -> None:
    """Link the hull's vertices in `next_vertex`, by splitting chords at their furthest point."""
    first = low
    if thread_index() == 0:
        next_vertex[low] = high
    while first < high:
        block_sum(0.0)
        last = i64(next_vertex[first])
        vertex = _find_hull_vertex(x, first, last, side)
        if thread_index() == 0 and vertex < last:
            next_vertex[vertex] = last
            next_vertex[first] = vertex
        first = first if vertex < last else last
    block_sum(0.0)


@device_function
def _interpolate_height(x: Array, first: int, last: int, point: int) -> float:
    width = f64(x[last]) - x[first]
    return (
        first + (f64(x[point]) - x[first]) * (last - first) / width if width > 0.0 else f64(point)
    )


@device_function
def _compute_hull_deviation(
    x: Array, first: int, end: int, side: float, next_vertex: Array, max_deviation: float
) -> float:
    """Return the largest deviation from the hull between two vertices, at least `max_deviation`."""
    while first < end:
        last = i64(next_vertex[first])
        width = f64(x[last]) - x[first]
        deviation = (
            _find_max_deviation(x, first, last, side) if last - first > max_deviation else 0.0
        )
        max_deviation = max_num(max_deviation, 1.0 + (deviation / width if width > 0.0 else 0.0))
        first = last
    return max_deviation


@kernel(block_size=64)
def _compute_dips(sorted_rows: Array, counts: Array, scratch: Array, out: Array) -> None:
    minorant = scratch[2 * block_index()]
    majorant = scratch[2 * block_index() + 1]
    for row in range(block_index(), sorted_rows.shape[0], block_count()):
        x = sorted_rows[row]
        low = 0
        high = counts[row] - 1
        dip = 1.0
        is_searching = high > 0 and x[high] > x[0]
        # Vertices within a narrower interval remain valid, so each hull changes at one end only.
        minorant_start = low
        majorant_end = high
        while is_searching:
            _build_hull(x, minorant_start, high, _LOWER_SIDE, minorant)
            _build_hull(x, low, majorant_end, _UPPER_SIDE, majorant)
            # Traverse both hulls, tracking the last vertex visited on each.
            lower_vertex = low
            upper_vertex = low
            max_distance = 1.0
            new_low = low
            new_high = high
            while minorant[lower_vertex] < high or majorant[upper_vertex] < high:
                if minorant[lower_vertex] < majorant[upper_vertex]:
                    lower_vertex = i64(minorant[lower_vertex])
                    distance = (
                        _interpolate_height(
                            x, upper_vertex, i64(majorant[upper_vertex]), lower_vertex
                        )
                        - lower_vertex
                        + 1.0
                    )
                else:
                    upper_vertex = i64(majorant[upper_vertex])
                    distance = (
                        upper_vertex
                        - _interpolate_height(
                            x, lower_vertex, i64(minorant[lower_vertex]), upper_vertex
                        )
                        + 1.0
                    )
                if distance >= max_distance:
                    max_distance = distance
                    new_low = lower_vertex
                    new_high = (
                        upper_vertex if upper_vertex > lower_vertex else i64(majorant[upper_vertex])
                    )
            is_searching = max_distance >= dip and (new_low > low or new_high < high)
            if is_searching:
                dip = _compute_hull_deviation(x, low, new_low, _UPPER_SIDE, minorant, dip)
                dip = _compute_hull_deviation(x, new_high, high, _LOWER_SIDE, majorant, dip)
                minorant_start = new_low
                while minorant[minorant_start] < new_high:
                    minorant_start = i64(minorant[minorant_start])
                majorant_end = low
                while majorant_end <= new_low:
                    majorant_end = i64(majorant[majorant_end])
                low = new_low
                high = new_high
            block_sum(0.0)
        if thread_index() == 0:
            out[row] = dip / (2.0 * counts[row])


def compute_dips(sorted_rows: Array, counts: Array) -> Array:
    """Return the dip of the first `counts` values of each row."""
    xp = get_namespace(sorted_rows)
    out = xp.empty(len(sorted_rows))
    scratch = xp.empty((2 * get_block_count(sorted_rows), sorted_rows.shape[1]), np.int32)
    _compute_dips(sorted_rows, counts, scratch, out)
    return out
