"""Beta-mixture quantile normalization (Teschendorff et al. 2013), as the GMQN package runs it.

The package fits 10,000 random samples from each of three beta intervals. Here every value is
weighted by the inverse size of its interval instead, which gives the same fit deterministically.
"""

import numpy as np

from gpumeth.methods.normalization.probe_groups import ProbeDesign
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.beta_states import (
    METHYLATED,
    SHAPE_A,
    SHAPE_B,
    UNMETHYLATED,
    bin_betas,
    find_outer_modes,
    fit_beta_states,
)
from gpumeth_kernels.grids import create_uniform_grid
from gpumeth_kernels.incomplete_beta import match_beta_quantiles
from gpumeth_kernels.lookup import apply_lookup_table

_TYPE1_THRESHOLDS = (0.2, 0.75)
_TYPE2_MODE_THRESHOLDS = (0.4, 0.6)
_KNOT_COUNT = 2048


def apply_bmiq(
    beta: Array, is_ignored: Array, design: ProbeDesign, is_skipped: Array | None
) -> tuple[Array, Array]:
    """Map type II betas in place. Return the arrays whose type I, and type II, fits failed.

    The arrays in `is_skipped` are unchanged. They, and arrays without type II betas, do not fail.
    """
    xp = get_namespace(beta)
    type1_thresholds, type2_mode_thresholds = (
        xp.asarray(np.tile(thresholds, (len(beta), 1)))
        for thresholds in (_TYPE1_THRESHOLDS, _TYPE2_MODE_THRESHOLDS)
    )
    type1, type2 = bin_betas(beta, is_ignored, design.fitted_types)
    target, thresholds = fit_beta_states(type1, type1_thresholds)
    shifts = find_outer_modes(type2, type2_mode_thresholds) - find_outer_modes(type1, thresholds)
    source, thresholds = fit_beta_states(type2, thresholds + shifts)
    low, high = thresholds[:, :1], thresholds[:, 1:]

    # Unmethylated probes, and methylated ones above their mean, map by quantile. The interval
    # between them is interpolated linearly.
    a, b = source[:, METHYLATED, SHAPE_A, None], source[:, METHYLATED, SHAPE_B, None]
    high = xp.maximum(high, a / (a + b))
    grid = create_uniform_grid(beta, 0, 1, _KNOT_COUNT)
    x = grid.get_edges()
    low_curve, high_curve = (
        match_beta_quantiles(
            xp.concatenate([xp.where(in_state, x, 0.0), threshold], axis=1),
            source[:, state, :2],
            target[:, state, :2],
        )
        for state, in_state, threshold in (
            (UNMETHYLATED, x <= low, low),
            (METHYLATED, x >= high, high),
        )
    )
    start, end = low_curve[:, -1:], high_curve[:, -1:]
    line = start + (end - start) * (x - low) / (high - low)
    table = xp.where(x <= low, low_curve[:, :-1], xp.where(x >= high, high_curve[:, :-1], line))

    is_increasing = ((start < end) & (low < high))[:, 0] & xp.isfinite(table).all(axis=1)
    table = xp.where(is_increasing[:, None], table, np.nan)
    can_fail = type2.counts.any(axis=1)
    if is_skipped is not None:
        table, can_fail = xp.where(is_skipped[:, None], x, table), can_fail & ~is_skipped
    apply_lookup_table(beta, design.type2.columns, grid, table)
    return can_fail & xp.isnan(target).any(axis=(1, 2)), can_fail & ~is_increasing
