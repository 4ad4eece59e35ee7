"""GMQN's affine map: a linear function for each colour channel, then a smooth floor."""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    device_function,
    f32,
    i64,
    kernel,
    sqrt,
    thread_count,
    thread_index,
    u64,
)

# The columns of `coefficients`, which has a row for each array.
GREEN_SLOPE, RED_SLOPE, GREEN_BACKGROUND, RED_BACKGROUND, FLOOR_WIDTH, TYPE2_OFFSET = range(6)


@device_function
def _map_excess(excess: float, slope: float, floor_width: float) -> float:
    """Evaluate a hyperbola that tends to the line for a positive `excess`, and otherwise to 0."""
    half = f32(0.5) * slope * excess
    return half + sqrt(half * half + floor_width * floor_width)


@kernel(splits_rows=True)
def _map_affine(
    signals: Array, is_red: Array, is_type2: Array, coefficients: Array, out: Array
) -> None:
    for row in range(block_index(), signals.shape[0], block_count()):
        source = signals[row]
        target = out[row]
        green_slope = coefficients[row, GREEN_SLOPE]
        red_slope = coefficients[row, RED_SLOPE]
        green_background = coefficients[row, GREEN_BACKGROUND]
        red_background = coefficients[row, RED_BACKGROUND]
        floor_width = coefficients[row, FLOOR_WIDTH]
        type2_offset = coefficients[row, TYPE2_OFFSET]
        for j in range(thread_index(), signals.shape[1], thread_count()):
            slope = red_slope if is_red[j] else green_slope
            background = red_background if is_red[j] else green_background
            offset = type2_offset if is_type2[j] else f32(0.0)
            target[j] = _map_excess(source[j] - background, slope, floor_width) + offset


def map_affine(signals: Array, is_red: Array, is_type2: Array, coefficients: Array) -> Array:
    """Map `signals` (arrays, probes) by float32 `coefficients`. A missing signal stays NaN."""
    out = get_namespace(signals).empty(signals.shape, np.float32)
    _map_affine(signals, is_red, is_type2, coefficients, out)
    return out


@kernel(splits_rows=True)
def _compute_affine_betas(
    meth: Array,
    unmeth: Array,
    meth_is_red: Array,
    is_type2: Array,
    coefficients: Array,
    betas: Array,
    is_background: Array,
) -> None:
    for row in range(block_index(), meth.shape[0], block_count()):
        meth_row = meth[row]
        unmeth_row = unmeth[row]
        beta_row = betas[row]
        is_background_row = is_background[row]
        green_slope = coefficients[row, GREEN_SLOPE]
        red_slope = coefficients[row, RED_SLOPE]
        green_background = coefficients[row, GREEN_BACKGROUND]
        red_background = coefficients[row, RED_BACKGROUND]
        floor_width = coefficients[row, FLOOR_WIDTH]
        type2_offset = coefficients[row, TYPE2_OFFSET]
        for j in range(thread_index(), meth.shape[1], thread_count()):
            is_red = meth_is_red[j]
            meth_excess = meth_row[j] - (red_background if is_red else green_background)
            m = _map_excess(meth_excess, red_slope if is_red else green_slope, floor_width)
            is_red = is_red | is_type2[j]
            unmeth_excess = unmeth_row[j] - (red_background if is_red else green_background)
            u = _map_excess(unmeth_excess, red_slope if is_red else green_slope, floor_width)
            offset = type2_offset if is_type2[j] else f32(0.0)
            beta_row[j] = (m + offset) / ((m + offset) + (u + offset))
            is_background_row[j] = meth_excess + unmeth_excess <= f32(0.0)


def compute_affine_betas(
    meth: Array, unmeth: Array, meth_is_red: Array, is_type2: Array, coefficients: Array
) -> tuple[Array, Array]:
    """Return the betas of the mapped signals, and where M + U does not exceed the background."""
    xp = get_namespace(meth)
    outputs = xp.empty(meth.shape, np.float32), xp.empty(meth.shape, np.bool_)
    _compute_affine_betas(meth, unmeth, meth_is_red, is_type2, coefficients, *outputs)
    return outputs


@kernel(splits_rows=True)
def _write_switched_betas(
    oob_meth: Array,
    oob_unmeth: Array,
    columns: Array,
    flags: Array,
    switched_flag: int,
    is_red: Array,
    coefficients: Array,
    betas: Array,
    is_masked: Array,
) -> None:
    for row in range(block_index(), oob_meth.shape[0], block_count()):
        floor_width = coefficients[row, FLOOR_WIDTH]
        for j in range(thread_index(), columns.shape[0], thread_count()):
            column = u64(columns[j])
            if (i64(flags[row, column]) & switched_flag) != 0:
                channel = 0 if is_red[column] else 1
                slope = coefficients[row, GREEN_SLOPE + channel]
                background = coefficients[row, GREEN_BACKGROUND + channel]
                m = _map_excess(oob_meth[row, j] - background, slope, floor_width)
                u = _map_excess(oob_unmeth[row, j] - background, slope, floor_width)
                betas[row, column] = m / (m + u)
                is_masked[row, column] = False


def write_switched_betas(
    out_of_band: tuple[Array, Array],
    columns: Array,
    flags: Array,
    switched_flag: int,
    is_red: Array,
    coefficients: Array,
    betas: Array,
    is_masked: Array,
) -> None:
    """Where `flags` has `switched_flag`, write the mapped `out_of_band` beta and clear `is_masked`.

    `columns` holds the probe index of each column of `out_of_band`.
    """
    _write_switched_betas(
        *out_of_band, columns, flags, switched_flag, is_red, coefficients, betas, is_masked
    )
