"""Independent surrogate variables (Teschendorff et al. 2011)."""

from dataclasses import replace

import numpy as np
from scipy import special

from gpumeth.methods.latent_factors.base import FactorInputs
from gpumeth.stats.centred_matrix import CentredMatrix
from gpumeth.stats.decomposition import (
    GramOperator,
    compute_orthonormal_basis,
    compute_top_components,
    project_out,
)
from gpumeth.stats.ica import fit_unmixing_matrix
from gpumeth.stats.multiple_testing import compute_q_values
from gpumeth_kernels.arrays import Array

_FDR, _MIN_PROBE_COUNT = 0.05, 500


def _sum_over_probes(data: CentredMatrix, probe_masks: list[np.ndarray]) -> np.ndarray:
    """Return every sample's sum over each of `probe_masks`, computed in one pass."""
    device_masks = data.matrix.to_device(np.array(probe_masks, np.float32))

    def sum_tile(probe_slice: slice, tile: Array) -> Array:
        return device_masks[:, probe_slice] @ tile.T

    return data.sum_tiles("Decomposing", sum_tile)


def _compute_mixing_matrix(
    view: GramOperator,
    sample_sums: np.ndarray,
    factor_count: int,
    seed: int,
    initial_basis: np.ndarray,
) -> np.ndarray:
    """Return samples by independent components, for the probes that `view` gives weight to."""
    data, weights = view.data, view.weights
    assert weights is not None
    probes = np.flatnonzero(weights)
    sample_sums = sample_sums + view.include_means * data.means[probes].sum()
    view = replace(view, offset=project_out(view.removed_basis, sample_sums) / np.sqrt(len(probes)))
    vectors, eigenvalues = compute_top_components(view, factor_count, seed, initial_basis)
    vectors = vectors[:, :factor_count]
    sd = np.sqrt(eigenvalues[:factor_count] / len(probes)).clip(1e-12)
    scores = data.project_onto(vectors)[:, probes]
    scores += np.outer(view.include_means * vectors.sum(axis=0), data.means[probes])
    whitened = (scores - scores.mean(axis=1, keepdims=True)) / sd[:, None]
    unmixing_matrix = fit_unmixing_matrix(data.matrix.to_device(whitened.astype(np.float32)), seed)
    return (vectors * sd) @ unmixing_matrix.T


def _standardize_columns(vectors: np.ndarray) -> np.ndarray:
    centred = vectors - vectors.mean(axis=0)
    return centred / np.linalg.norm(centred, axis=0).clip(1e-300)


def fit_isva(inputs: FactorInputs, factor_count: int) -> np.ndarray:
    """Re-estimate each independent component of the residuals from its associated probes."""
    data, seed = inputs.data, inputs.seed
    principal_vectors = compute_top_components(GramOperator(data), factor_count, seed).vectors
    is_varying = data.non_constant_mask
    residuals = GramOperator(data, is_varying, inputs.full_basis)
    [sample_sums] = _sum_over_probes(data, [is_varying])
    candidates = _standardize_columns(
        _compute_mixing_matrix(residuals, sample_sums, factor_count, seed, principal_vectors)
    )
    norms = np.sqrt(data.sum_of_squares[is_varying])
    correlations = data.project_onto(candidates)[:, is_varying] / norms
    z_scores = np.arctanh(np.abs(correlations).clip(max=1 - 1e-12)) * np.sqrt(data.n_samples - 3)
    probe_masks = []
    for z in z_scores:
        probe_count = max(
            np.count_nonzero(compute_q_values(2 * special.ndtr(-z)) < _FDR), _MIN_PROBE_COUNT
        )
        probe_mask = np.zeros(len(z), bool)
        probe_mask[np.argsort(-z)[:probe_count]] = True
        probe_masks.append(inputs.expand_to_all_probes(probe_mask))
    initial_basis, factors = compute_orthonormal_basis(principal_vectors[:, :-1]), []
    for candidate, probe_mask, sample_sums in zip(
        candidates.T, probe_masks, _sum_over_probes(data, probe_masks), strict=True
    ):
        view = GramOperator(data, probe_mask, include_means=True)
        components = _standardize_columns(
            _compute_mixing_matrix(view, sample_sums, factor_count, seed, initial_basis)
        )
        similarities = candidate @ components
        best_index = np.abs(similarities).argmax()
        factors.append(components[:, best_index] * np.sign(similarities[best_index]))
    return np.array(factors).T
