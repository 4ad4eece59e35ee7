"""M-values minus the effects of `effects.py`, and ComBat's two uses of them.

Residuals are computed a row at a time, which is faster than writing and reading a tile of them.
The scratch rows have a column for each probe, so the blocks that split a row share them safely.
"""

from typing import NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    NAN,
    block_count,
    block_index,
    device_function,
    f32,
    f64,
    fma32,
    get_block_count,
    isnan,
    kernel,
    max_num,
    sqrt,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import SampleGroups
from gpumeth_kernels.m_values import to_float32_beta, to_m_value
from gpumeth_kernels.modes import MAX_CUTS

_SCRATCH_ROWS = 5
_ROW_PADDING = 8  # a power-of-two row stride would cause CPU cache conflicts


class TileModel(NamedTuple):
    """All arrays are float32."""

    design: Array  # samples by columns
    effects: Array  # the columns and then the cuts, by probes
    cuts: Array


def _allocate_scratch(rows: Array, probe_count: int) -> Array:
    shape = (get_block_count(rows), _SCRATCH_ROWS, probe_count + _ROW_PADDING)
    return get_namespace(rows).empty(shape, np.float32)


@device_function
def _get_negated_pair(design: Array, row: int, term: int) -> tuple[float, float]:
    return (
        -design[row, term] if term < design.shape[1] else f32(0.0),
        -design[row, term + 1] if term + 1 < design.shape[1] else f32(0.0),
    )


@device_function
def _subtract_row(
    m: Array, design: Array, row: int, effects: Array, cuts: Array, out: Array
) -> None:
    width = design.shape[1]
    # Columns are subtracted in pairs, and the first pair with the cuts, to store `out` less often.
    x, y = _get_negated_pair(design, row, 0)
    for j in range(thread_index(), cuts.shape[1], thread_count()):
        residual = fma32(y, effects[1, j], fma32(x, effects[0, j], m[j]))
        for k in range(MAX_CUTS):
            step = effects[u64(width + k), j]
            residual -= step if m[j] > cuts[k, j] else f32(0.0)
        out[j] = residual
    for term in range(2, width, 2):
        x, y = _get_negated_pair(design, row, term)
        for j in range(thread_index(), cuts.shape[1], thread_count()):
            out[j] = fma32(y, effects[u64(term + 1), j], fma32(x, effects[u64(term), j], out[j]))


@kernel(splits_rows=True)
def _compute_residuals(m: Array, design: Array, effects: Array, cuts: Array, out: Array) -> None:
    for row in range(block_index(), m.shape[0], block_count()):
        _subtract_row(m[row], design, row, effects, cuts, out[row])


def compute_residuals(m: Array, model: TileModel) -> Array:
    out = get_namespace(m).empty(m.shape, np.float32)
    _compute_residuals(m, *model, out)
    return out


@device_function
def _split_missing(x: float) -> tuple[float, float]:
    """Return 1 and `x` in float64, or zeros for NaN."""
    return (f32(0.0) if isnan(x) else f32(1.0)), f64(f32(0.0) if isnan(x) else x)


@kernel(splits_rows=True)
def _compute_residual_moments(
    group_starts: Array,
    group_ends: Array,
    order: Array,
    values: Array,
    is_beta: bool,
    design: Array,
    effects: Array,
    cuts: Array,
    scratch: Array,
    out: Array,
) -> None:
    rows = scratch[block_index()]
    m = rows[4]
    for group in range(block_index(), group_starts.shape[0], block_count()):
        count = out[0, group]
        total = out[1, group]
        sum_of_squares = out[2, group]
        for j in range(thread_index(), values.shape[1], thread_count()):
            count[j] = 0.0
            total[j] = 0.0
            sum_of_squares[j] = 0.0
        # Unrolled by four samples, since loading and storing the sums costs more than adding.
        for first in range(group_starts[group], group_ends[group], 4):
            for k in range(4):
                if first + k < group_ends[group]:
                    i = u64(order[first + k])
                    for j in range(thread_index(), values.shape[1], thread_count()):
                        m[j] = to_m_value(values[i, j]) if is_beta else values[i, j]
                    _subtract_row(m, design, i, effects, cuts, rows[k])
                else:
                    for j in range(thread_index(), values.shape[1], thread_count()):
                        rows[k, j] = f32(NAN)
            for j in range(thread_index(), values.shape[1], thread_count()):
                has_a, a = _split_missing(rows[0, j])
                has_b, b = _split_missing(rows[1, j])
                has_c, c = _split_missing(rows[2, j])
                has_d, d = _split_missing(rows[3, j])
                count[j] += has_a + has_b + has_c + has_d
                total[j] += a + b + c + d
                sum_of_squares[j] += a * a + b * b + c * c + d * d
        for j in range(thread_index(), values.shape[1], thread_count()):
            mean = total[j] / max_num(count[j], 1.0)
            sum_of_squares[j] = max_num(sum_of_squares[j] - mean * total[j], 0.0)
            total[j] = mean


def compute_residual_moments(
    values: Array, model: TileModel, groups: SampleGroups, *, is_beta: bool
) -> Array:
    """Return `compute_group_moments` of the residuals. `values` are betas, or else M-values."""
    starts, ends, probe_count = groups.starts[:-1], groups.starts[1:], values.shape[1]
    out = get_namespace(values).empty((3, len(starts), probe_count))
    scratch = _allocate_scratch(starts, probe_count)
    _compute_residual_moments(starts, ends, groups.order, values, is_beta, *model, scratch, out)
    return out


@kernel(splits_rows=True)
def _adjust_batches(
    batches: Array,
    order: Array,
    starts: Array,
    design: Array,
    effects: Array,
    cuts: Array,
    targets: Array,
    mean: Array,
    variance: Array,
    scratch: Array,
    betas: Array,
) -> None:
    shift = scratch[block_index(), 0]
    slope = scratch[block_index(), 1]
    m = scratch[block_index(), 2]
    residuals = scratch[block_index(), 3]
    # A copy, since storing back a value of `betas` would compile to a slow masked store.
    originals = scratch[block_index(), 4]
    for index in range(block_index(), batches.shape[0], block_count()):
        batch = batches[index]
        for j in range(thread_index(), betas.shape[1], thread_count()):
            scale = 1.0 / sqrt(variance[batch, j])
            offset = targets[0, j] - (targets[0, j] + mean[batch, j] * targets[1, j]) * scale
            shift[j] = offset + (0.0 if targets[1, j] > 0.0 else NAN)
            slope[j] = scale - 1.0
        for member in range(starts[batch], starts[batch + 1]):
            i = u64(order[member])
            for j in range(thread_index(), betas.shape[1], thread_count()):
                originals[j] = betas[i, j]
                m[j] = to_m_value(originals[j])
            _subtract_row(m, design, i, effects, cuts, residuals)
            for j in range(thread_index(), betas.shape[1], thread_count()):
                original = originals[j]
                beta = to_float32_beta(m[j] + fma32(residuals[j], slope[j], shift[j]))
                # No arithmetic on `original`, which on a GPU would erase a masked value's payload.
                betas[i, j] = original if isnan(beta) else beta


def adjust_batches(
    betas: Array,
    model: TileModel,
    groups: SampleGroups,
    batches: Array,
    targets: Array,
    posterior: tuple[Array, Array],
) -> None:
    """Shift and scale the residuals of the groups `batches`, in place in `betas`.

    `targets` and `posterior` are from `empirical_bayes.py`.
    """
    scratch = _allocate_scratch(batches, betas.shape[1])
    _adjust_batches(batches, *groups, *model, targets, *posterior, scratch, betas)
