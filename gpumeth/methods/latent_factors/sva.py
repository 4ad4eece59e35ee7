"""Surrogate variables: two-step (Leek and Storey 2007), reweighted (2008), and SmartSVA."""

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.methods.latent_factors.base import FactorInputs
from gpumeth.stats.decomposition import (
    COARSE_TOLERANCE,
    FINE_TOLERANCE,
    MAX_GRAM_SAMPLES,
    GramOperator,
    compute_top_components,
)
from gpumeth.stats.multiple_testing import compute_f_test_p, compute_local_fdr

_ITERATION_COUNT, _OVERSAMPLING = 5, 4
# Chen et al. 2017 temper the first iteration, and stop when the weights' ranks converge.
_SMART_MAX_ITERATIONS, _SMART_TEMPERING, _SMART_MIN_CORRELATION = 100, 0.25, 0.999
_TWO_STEP_FDR, _MIN_PROBE_COUNT = 0.1, 1000


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse]


def fit_reweighted_sva(
    inputs: FactorInputs, factor_count: int, *, is_smartsva: bool = False
) -> np.ndarray:
    """Weight probes by the probability of association with factors but not the tested terms."""
    data, previous_ranks = inputs.data, None
    max_iterations = _SMART_MAX_ITERATIONS if is_smartsva else _ITERATION_COUNT
    view = GramOperator(data, removed_basis=inputs.full_basis)
    vectors, _ = compute_top_components(view, factor_count, inputs.seed, tolerance=COARSE_TOLERANCE)
    for iteration in range(max_iterations):
        basis = inputs.build_factor_basis(vectors[:, : factor_count + _OVERSAMPLING], factor_count)
        loadings = data.project_onto(basis)
        factor_lfdr, tested_lfdr = map(
            compute_local_fdr, inputs.compute_p_values(loadings, factor_count)
        )
        exponent = _SMART_TEMPERING if is_smartsva and not iteration else 1
        weights = (1 - factor_lfdr) * tested_lfdr**exponent
        if np.count_nonzero(weights) <= factor_count:
            raise GpumethError(
                "SVA found no probes that are associated with latent factors but not with the "
                "tested terms. Use fewer factors, or --method pca."
            )
        is_last = iteration == max_iterations - 1
        if is_smartsva:
            ranks = _compute_ranks(weights)
            is_last |= ranks.min() == ranks.max() or (
                previous_ranks is not None
                and np.corrcoef(ranks, previous_ranks)[0, 1] >= _SMART_MIN_CORRELATION
            )
            previous_ranks = ranks
        view = GramOperator(data, inputs.expand_to_all_probes(weights / weights.max()))
        tolerance = FINE_TOLERANCE if is_last else COARSE_TOLERANCE
        vectors, _ = compute_top_components(
            view, factor_count, inputs.seed, basis, loadings, tolerance
        )
        if is_last:
            break
    return vectors[:, :factor_count]


def estimate_smartsva(inputs: FactorInputs, factor_count: int) -> np.ndarray:
    return fit_reweighted_sva(inputs, factor_count, is_smartsva=True)


def fit_two_step_sva(inputs: FactorInputs, factor_count: int) -> np.ndarray:
    """Re-estimate each residual component from its associated probes, if there are enough."""
    data, sample_count = inputs.data, inputs.data.n_samples
    residual_vectors = compute_top_components(
        GramOperator(data, removed_basis=inputs.full_basis), factor_count, inputs.seed
    ).vectors[:, :factor_count]
    explained_ss = (
        data.project_onto(residual_vectors).astype(np.float64)[:, data.non_constant_mask] ** 2
    )
    total_ss, factors = data.sum_of_squares[data.non_constant_mask], []
    for component, component_ss in zip(residual_vectors.T, explained_ss, strict=True):
        p = compute_f_test_p(total_ss, total_ss - component_ss, 1, sample_count - 2)
        is_associated = compute_local_fdr(p) < _TWO_STEP_FDR
        if is_associated.sum() >= min(sample_count, _MIN_PROBE_COUNT):
            candidate_count = (
                sample_count - 1 if sample_count <= MAX_GRAM_SAMPLES else 2 * factor_count
            )
            view = GramOperator(data, inputs.expand_to_all_probes(is_associated))
            vectors, _ = compute_top_components(view, candidate_count, inputs.seed)
            vectors = vectors[:, :candidate_count]
            factors.append(vectors[:, np.abs(component @ vectors).argmax()])
    return np.array(factors).reshape(-1, sample_count).T
