"""Estimators of the number of factors in the residuals."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gpumeth.cohort.matrix import hash_ids
from gpumeth.methods.latent_factors.base import FactorInputs
from gpumeth.stats.decomposition import GramOperator, project_out
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.shuffle import MODULUS, MULTIPLIER, shuffle_columns

# A component is significant at 0.1 if at most 2 of 20 permutations reach its variance fraction.
_PERMUTATION_COUNT, _MAX_EXCEEDANCE_COUNT = 20, 2
_BYTES_PER_PRODUCT = 64  # per element of a Gram matrix, including its copies in tasks
# Below this many operations per Gram matrix, the test stops only when its result is certain.
_MIN_OPERATIONS_FOR_MARGINS = 2e9
_MARGIN_SDS = 3


def _compute_variance_fractions(gram: np.ndarray, basis: np.ndarray) -> np.ndarray:
    eigenvalues = np.linalg.eigvalsh(project_out(basis, project_out(basis, gram).T))[::-1]
    return eigenvalues / eigenvalues.sum()


def _iter_null_fractions(inputs: FactorInputs) -> Iterator[np.ndarray]:
    """Yield the variance fractions of each permutation of the residuals."""
    data, matrix, xp = inputs.data, inputs.data.matrix, inputs.data.xp
    basis = matrix.to_device(inputs.full_basis.astype(np.float32))
    order = matrix.to_device(np.argsort(hash_ids(matrix.samples.index, inputs.seed)))
    probe_keys = hash_ids(matrix.probes.index, inputs.seed) % np.uint64(MODULUS - 1)
    initial_states = matrix.to_device(probe_keys.astype(np.int64) + 1)
    max_per_pass = matrix.engine.task_memory // (2 * _BYTES_PER_PRODUCT * data.n_samples**2)
    permutations_per_pass = 1 if data.is_cached else max(max_per_pass, 1)
    # The first permutation has its own pass, because it may be the only one needed.
    starts = [0, *range(1, _PERMUTATION_COUNT, permutations_per_pass), _PERMUTATION_COUNT]
    for start, stop in pairwise(starts):
        count = stop - start

        def compute_null_grams(
            probe_slice: slice, tile: Array, start: int = start, count: int = count
        ) -> Array:
            # A worker's changes to the states are lost, so each pass skips the earlier draws.
            multiplier = pow(MULTIPLIER, start * (len(tile) - 1), MODULUS)
            rng_states = initial_states[probe_slice] * multiplier % MODULUS
            coefficients, shuffled = basis.T @ tile, xp.empty_like(tile)
            grams = xp.empty((count, len(tile), len(tile)), np.float32)
            for index in range(count):
                # Shuffling accesses rows at random, so it works on blocks that fit in the cache.
                for first in range(0, tile.shape[1], matrix.tile_width):
                    block = slice(first, first + matrix.tile_width)
                    residuals = tile[:, block] - basis @ coefficients[:, block]
                    shuffle_columns(residuals, order, rng_states[block])
                    shuffled[:, block] = residuals
                grams[index] = shuffled @ shuffled.T
            return grams

        yield from [
            _compute_variance_fractions(gram, inputs.full_basis)
            for gram in data.sum_tiles("Permuting", compute_null_grams)
        ]


def _compute_max_probe_influence(inputs: FactorInputs) -> float:
    """Return the largest norm of a probe's squared residuals, over the total sum of squares."""
    basis = inputs.data.matrix.to_device(inputs.full_basis.astype(np.float32))

    def summarize_tile(_: slice, tile: Array) -> tuple[float, float]:
        squares = basis @ (basis.T @ tile)
        squares -= tile
        squares *= squares
        total = float(squares.sum())
        squares *= squares
        return float(squares.sum(axis=0).max()), total

    summaries: list[tuple[float, float]] = []
    inputs.data.map_tiles("Permuting", summarize_tile, summaries.append)
    fourth_power_sums, sums_of_squares = zip(*summaries, strict=True)
    return max(fourth_power_sums) ** 0.5 / max(sum(sums_of_squares), 1e-300)


def _estimate_null_sds(null_fractions: np.ndarray, rank: int, probe_influence: float) -> np.ndarray:
    """Return an upper estimate of the SD of each of `null_fractions` between permutations.

    The largest eigenvalue of noise varies on the Tracy-Widom scale, which is its distance from the
    mean eigenvalue times `rank` ** (-2 / 3). An outlying value or a probe of high variance adds up
    to `probe_influence`. Later eigenvalues vary less, because their neighbours are closer.
    """
    tracy_widom_scale = (null_fractions[0] - 1 / rank) * rank ** (-2 / 3)
    component_numbers = np.arange(1, len(null_fractions) + 1)
    return np.hypot(tracy_widom_scale, probe_influence) * component_numbers**-0.25


def estimate_rank_by_permutation(inputs: FactorInputs, max_rank: int) -> int:
    """Count components with more variance than in permuted data (Buja and Eyuboglu 1992).

    The test stops as soon as the remaining permutations cannot change the count.
    """
    data = inputs.data
    gram = data.compute_gram()
    probe_count = int(np.count_nonzero(data.non_constant_mask))
    rank = min(data.n_samples, probe_count) - inputs.full_basis.shape[1]
    if (max_rank := min(max_rank, rank)) < 1:
        return 0
    observed = _compute_variance_fractions(gram, inputs.full_basis)[:max_rank]
    uses_margins = gram.size * probe_count >= _MIN_OPERATIONS_FOR_MARGINS
    # An infinite influence makes the margins infinite.
    probe_influence = _compute_max_probe_influence(inputs) if uses_margins else np.inf
    null = np.empty((0, max_rank))
    for fractions in _iter_null_fractions(inputs):
        null = np.vstack([null, fractions[:max_rank]])
        null_mean, exceedance_counts = null.mean(axis=0), (null >= observed).sum(axis=0)
        z = (observed - null_mean) / _estimate_null_sds(null_mean, rank, probe_influence)
        # The remaining permutations are assumed to stay within `_MARGIN_SDS` of `null_mean`.
        remaining_count = _PERMUTATION_COUNT - len(null)
        max_counts = exceedance_counts + remaining_count * (z < _MARGIN_SDS)
        min_counts = exceedance_counts + remaining_count * (z < -_MARGIN_SDS)
        lower_bound, upper_bound = (
            int(np.cumprod(counts <= _MAX_EXCEEDANCE_COUNT).sum())
            for counts in (max_counts, min_counts)
        )
        if lower_bound == upper_bound:
            break
    return lower_bound


def estimate_rank_by_rmt(inputs: FactorInputs, max_rank: int) -> int:
    """Count the sample correlation eigenvalues above the Marchenko-Pastur upper bound."""
    data, sample_count = inputs.data, inputs.data.n_samples
    gram = GramOperator(data, removed_basis=inputs.full_basis).compute_gram()
    probe_count = np.count_nonzero(data.non_constant_mask)
    sample_sums = project_out(
        inputs.full_basis, data.sum_tiles("Decomposing", lambda _, tile: tile.sum(axis=1))
    )
    gram -= np.outer(sample_sums, sample_sums) / probe_count
    sd = np.sqrt(np.diag(gram).clip(1e-300))
    upper_bound = (1 + np.sqrt(sample_count / probe_count)) ** 2
    eigenvalues = np.linalg.eigvalsh(gram / np.outer(sd, sd))
    return min(int(np.count_nonzero(eigenvalues > upper_bound)), max_rank)
