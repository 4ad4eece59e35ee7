"""Smoothing of effects along the genome, and detection of runs that exceed a cutoff.

Rows are probes in genomic order. Columns are resamples of the effects.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    f64,
    fabs,
    kernel,
    thread_count,
    thread_index,
    u64,
)


@kernel()
def _smooth_effects(effects: Array, weights: Array, out: Array) -> None:
    half_width = weights.shape[1] >> 1
    for row in range(block_index(), effects.shape[0], block_count()):
        target = out[row]
        for k in range(weights.shape[1]):
            weight = f64(weights[row, k])
            if weight != 0.0:
                source = effects[row + k - half_width]
                for j in range(thread_index(), effects.shape[1], thread_count()):
                    target[j] = target[j] + weight * source[j]


def smooth_effects(effects: Array, weights: Array) -> Array:
    """Return weighted sums of `effects`. Each row of `weights` is a window centred on its probe.

    Weights beyond the first and last probe must be 0.
    """
    out = get_namespace(effects).zeros(effects.shape, np.float32)
    _smooth_effects(effects, weights, out)
    return out


@kernel()
def _find_runs(
    effects: Array, is_joined: Array, cutoff: float, areas: Array, lengths: Array
) -> None:
    probe_count = effects.shape[0]
    for row in range(block_index(), probe_count, block_count()):
        for j in range(thread_index(), effects.shape[1], thread_count()):
            if fabs(f64(effects[row, j])) >= cutoff:
                sign = 1.0 if effects[row, j] > 0.0 else -1.0
                if not (is_joined[row] and sign * effects[row - 1, j] >= cutoff):
                    area = f64(effects[row, j])
                    end = row + 1
                    while (
                        end < probe_count
                        and is_joined[end]
                        and sign * effects[u64(end), j] >= cutoff
                    ):
                        area += effects[u64(end), j]
                        end += 1
                    areas[row, j] = area
                    lengths[row, j] = end - row


def find_runs(effects: Array, is_joined: Array, cutoff: float) -> tuple[Array, Array]:
    """Return each run's sum of effects and its length at its first probe, and 0 elsewhere.

    `is_joined` marks the probes that are in the same cluster as the previous probe.
    """
    xp = get_namespace(effects)
    areas, lengths = xp.zeros(effects.shape, np.float32), xp.zeros(effects.shape, np.int32)
    _find_runs(effects, is_joined, cutoff, areas, lengths)
    return areas, lengths
