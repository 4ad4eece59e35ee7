"""Elementwise operations on methylated and unmethylated signals."""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    block_count,
    block_index,
    block_min,
    f64,
    kernel,
    min_num,
    thread_count,
    thread_index,
)


@kernel(splits_rows=True)
def _compute_beta_values(meth: Array, unmeth: Array, out: Array) -> None:
    for row in range(block_index(), meth.shape[0], block_count()):
        for j in range(thread_index(), meth.shape[1], thread_count()):
            m = meth[row, j]
            u = unmeth[row, j]
            m = m - m if m < 0.0 else m
            u = u - u if u < 0.0 else u
            out[row, j] = m / (m + u)


def compute_beta_values(meth: Array, unmeth: Array, out: Array = None) -> Array:
    """Return M / (M + U), with a negative signal counted as 0."""
    if out is None:
        out = get_namespace(meth).empty(meth.shape, np.float32)
    _compute_beta_values(meth, unmeth, out)
    return out


@kernel(splits_rows=True)
def _find_undetected(
    meth: Array,
    unmeth: Array,
    meth_is_red: Array,
    unmeth_is_red: Array,
    limits: Array,
    by_total: bool,
    out: Array,
) -> None:
    for row in range(block_index(), meth.shape[0], block_count()):
        green_limit = limits[row, 0]
        red_limit = limits[row, 1]
        for j in range(thread_index(), meth.shape[1], thread_count()):
            meth_excess = meth[row, j] - (red_limit if meth_is_red[j] else green_limit)
            unmeth_excess = unmeth[row, j] - (red_limit if unmeth_is_red[j] else green_limit)
            are_both_low = (meth_excess <= 0.0) & (unmeth_excess <= 0.0)
            out[row, j] = meth_excess + unmeth_excess <= 0.0 if by_total else are_both_low


def flag_undetected(
    meth: Array,
    unmeth: Array,
    meth_is_red: Array,
    unmeth_is_red: Array,
    limits: Array,
    *,
    by_total: bool = False,
) -> Array:
    """Return True where neither signal exceeds the limit of its channel.

    `limits` has shape (rows, 2): green, red. With `by_total`, M + U is compared with the sum of the
    two limits. A missing signal or limit gives False.
    """
    xp = get_namespace(meth)
    out = xp.empty(meth.shape, np.bool_)
    limits = xp.ascontiguousarray(limits, np.float32 if by_total else np.float64)
    _find_undetected(meth, unmeth, meth_is_red, unmeth_is_red, limits, by_total, out)
    return out


@kernel(block_size=1024)
def _floor_at_min_positive(values: Array, is_ignored: Array) -> None:
    for row in range(block_index(), values.shape[0], block_count()):
        target = values[row]
        min_positive = INF
        for j in range(thread_index(), values.shape[1], thread_count()):
            x = f64(target[j])
            min_positive = min_num(min_positive, INF if is_ignored[j] | (not x > 0.0) else x)
        min_positive = block_min(min_positive)
        for j in range(thread_index(), values.shape[1], thread_count()):
            x = f64(target[j])
            target[j] = min_positive if x <= 0.0 else x


def floor_at_min_positive(values: Array, is_ignored: Array) -> None:
    """Replace values <= 0 in place by the row's smallest positive value outside `is_ignored`."""
    _floor_at_min_positive(values, is_ignored)
