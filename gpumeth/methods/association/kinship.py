"""Similarity matrices from all probes, listed probes, or probes that predict the phenotype."""

from typing import cast

import numpy as np

from gpumeth.cohort.matrix import BetaMatrix, hash_ids
from gpumeth.errors import GpumethError
from gpumeth.methods.association import MethodOptions
from gpumeth.methods.association.base import aggregate_by_subject
from gpumeth.methods.association.design import AssociationDesign
from gpumeth.methods.association.mixed import (
    AdjustedPhenotype,
    MixedModelTest,
    SimilarityMatrix,
    standardize_betas,
)
from gpumeth.stats.decomposition import MAX_GRAM_SAMPLES
from gpumeth_kernels.arrays import Array, get_namespace, to_host

SAMPLED_PROBE_COUNT = 1000
MAX_SELECTED_PROBES = 512
_CANDIDATE_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, MAX_SELECTED_PROBES)
_FOLD_COUNT = 10
_MIN_SAMPLE_COUNT = 2 * _FOLD_COUNT
_H2_GRID = np.array([0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97])
_NO_PROBES = np.empty(0, int)


def _read_standardized(
    observations: BetaMatrix, phenotype: AdjustedPhenotype, probes: np.ndarray
) -> np.ndarray:
    """Return the standardized betas of `probes`, as float32 observations by probes."""
    columns = np.empty((len(observations.samples), len(probes)), np.float32)
    values = observations.read_probes(probes)
    for probe_slice, tile in observations.iter_tiles(range(len(probes)), values):
        columns[:, probe_slice] = to_host(standardize_betas(tile, phenotype.fit.groups))
    observations.pass_count += 1
    return columns


def _build_similarity(
    columns: np.ndarray, probes: np.ndarray, *, leave_out: bool
) -> SimilarityMatrix:
    varies = columns.any(axis=0)
    scaled = columns[:, varies].astype(np.float64) / np.sqrt(max(varies.sum(), 1))
    return SimilarityMatrix(scaled, True, probes[varies] if leave_out else _NO_PROBES)


def compute_overall_similarity(
    observations: BetaMatrix, phenotype: AdjustedPhenotype, is_listed: np.ndarray | None, seed: int
) -> SimilarityMatrix:
    """Return the similarity over the `is_listed` probes, or over all probes if that is None.

    With more than `MAX_GRAM_SAMPLES` observations, `SAMPLED_PROBE_COUNT` random ones are used.
    """
    probes = np.arange(len(observations.probes)) if is_listed is None else np.flatnonzero(is_listed)
    if len(observations.samples) > MAX_GRAM_SAMPLES and len(probes) > SAMPLED_PROBE_COUNT:
        keys = hash_ids(observations.probes.index[probes], seed)
        probes = np.sort(probes[np.argsort(keys)[:SAMPLED_PROBE_COUNT]])
        columns = _read_standardized(observations, phenotype, probes)
        return _build_similarity(columns, probes, leave_out=True)
    if len(probes) <= SAMPLED_PROBE_COUNT:
        columns = _read_standardized(observations, phenotype, probes)
        return _build_similarity(columns, probes, leave_out=False)

    def compute_gram(probe_slice: slice, betas: Array) -> Array:
        values = standardize_betas(betas, phenotype.fit.groups)
        if is_listed is not None:
            values = values[:, observations.to_device(is_listed[probe_slice])]
        return values @ values.T

    gram = observations.sum_tiles("Comparing samples", compute_gram)
    return SimilarityMatrix(gram / max(gram.trace() / len(gram), 1e-9), False, _NO_PROBES)


def _assign_folds(phenotype: AdjustedPhenotype, seed: int) -> np.ndarray:
    """Return each observation's cross-validation fold.

    With enough strata, each is in one fold, since centring makes its observations dependent.
    """
    design = phenotype.design
    if len(design.ids) < _MIN_SAMPLE_COUNT:
        raise GpumethError(
            f"EWASher needs {_MIN_SAMPLE_COUNT} or more samples to cross-validate, and has "
            f"{len(design.ids)}. Use --method moderated."
        )
    if (stratum_count := design.strata.max() + 1) >= _FOLD_COUNT:
        rng = np.random.default_rng(seed % 2**32)
        return rng.permutation(stratum_count)[design.strata] % _FOLD_COUNT
    order = np.lexsort((hash_ids(design.ids, seed), design.terms.tested[:, 0]))
    return np.argsort(order) % _FOLD_COUNT


def _rank_probes(
    observations: BetaMatrix,
    phenotype: AdjustedPhenotype,
    is_training: np.ndarray,
    is_usable: np.ndarray,
) -> np.ndarray:
    """Return the probes most correlated with the phenotype, for each row of `is_training`."""
    scores = np.empty((len(is_training), len(observations.probes)), np.float32)
    training_mask, masked_phenotype, covariates = (
        observations.to_device(array.astype(np.float32))
        for array in (is_training, is_training * phenotype.values, phenotype.covariates)
    )

    def score_tile(probe_slice: slice, betas: Array) -> None:
        values = standardize_betas(betas, phenotype.fit.groups)
        if phenotype.covariates.size:
            values -= covariates @ (covariates.T @ values)
        cross_products = masked_phenotype @ values
        values *= values
        scores[:, probe_slice] = to_host(
            cross_products**2 / get_namespace(values).maximum(training_mask @ values, 1e-6)
        )

    observations.map_tiles("Ranking probes", score_tile, output_arrays=[scores])
    probes = np.flatnonzero(is_usable)
    scores, top_count = -scores[:, probes], min(MAX_SELECTED_PROBES, len(probes) - 1)
    top_indices = np.argpartition(scores, top_count, axis=1)[:, :top_count]
    return probes[
        np.take_along_axis(top_indices, np.take_along_axis(scores, top_indices, 1).argsort(), 1)
    ]


def _predict_held_out(
    columns: np.ndarray, y: np.ndarray, is_training: np.ndarray, sizes: list[int]
) -> np.ndarray:
    """Return the held-out errors and relative variances, for each of `sizes` and each h2."""
    training_columns, held_out_columns = columns[is_training], columns[~is_training]
    gram = training_columns.T @ training_columns
    cross_products = training_columns.T @ y[is_training]
    result = np.empty((2, len(sizes), len(_H2_GRID), len(held_out_columns)))
    for index, size in enumerate(sizes):
        eigenvalues, vectors = np.linalg.eigh(gram[:size, :size])
        shrinkage = 1 / (eigenvalues + (size * (1 - _H2_GRID) / _H2_GRID)[:, None])
        rotated_columns = held_out_columns[:, :size] @ vectors
        result[0, index] = (
            y[~is_training] - (shrinkage * (vectors.T @ cross_products[:size])) @ rotated_columns.T
        )
        result[1, index] = 1 + shrinkage @ (rotated_columns**2).T
    return result


def _compute_log_densities(errors: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return normal log densities, with each model's scale fitted to its errors (last axis)."""
    variances = variances * (errors**2 / variances).mean(axis=-1, keepdims=True)
    return -0.5 * (np.log(variances) + errors**2 / variances)


def compute_selected_similarity(
    observations: BetaMatrix, phenotype: AdjustedPhenotype, is_usable: np.ndarray, seed: int
) -> SimilarityMatrix:
    """Return the similarity over the top probes, whose number is chosen by cross-validation.

    Probes are ranked separately in each fold.
    """
    folds, y = _assign_folds(phenotype, seed), phenotype.values
    # The last row selects all observations.
    is_training = np.array([folds != fold for fold in range(_FOLD_COUNT + 1)])
    rankings = _rank_probes(observations, phenotype, is_training, is_usable)
    # More probes would overfit the phenotype, and deflate the other probes' statistics.
    sizes = [size for size in _CANDIDATE_SIZES if size <= min(phenotype.df, is_usable.sum() / 10)]
    predictions: list[np.ndarray] = []
    # Rankings overlap, so each pass reads the probes of as many folds as memory allows.
    folds_per_pass = max(observations.engine.memory_budget // (16 * len(y) * rankings.shape[1]), 1)
    for start in range(0, len(rankings), folds_per_pass):
        probes = np.unique(rankings[start : start + folds_per_pass])
        loaded_columns = _read_standardized(observations, phenotype, probes)
        for fold in range(start, min(start + folds_per_pass, len(rankings))):
            columns = loaded_columns[:, np.searchsorted(probes, rankings[fold])]
            if fold < _FOLD_COUNT:
                residuals = phenotype.compute_residuals(columns.astype(np.float64))
                predictions.append(_predict_held_out(residuals, y, is_training[fold], sizes))
    densities = _compute_log_densities(*np.concatenate(predictions, axis=-1))
    gains = densities - _compute_log_densities(y[np.argsort(folds, kind="stable")], np.ones(len(y)))
    best_index = np.unravel_index(gains.mean(axis=-1).argmax(), gains.shape[:2])
    # A gain below its standard error gives size 0, which is the linear model.
    is_significant = gains[best_index].mean() > gains[best_index].std() / np.sqrt(len(y))
    size = sizes[best_index[0]] if is_significant else 0
    return _build_similarity(columns[:, :size], rankings[-1, :size], leave_out=True)


def create_mixed_test(
    design: AssociationDesign, matrix: BetaMatrix, options: MethodOptions
) -> MixedModelTest:
    """Create the test. The caller must have resolved `similarity_probes` to ids or None."""
    observations = aggregate_by_subject(matrix, design)
    ids = cast(list[str] | None, options["similarity_probes"])
    phenotype = AdjustedPhenotype(design, observations)
    is_listed = None if ids is None else matrix.match_probes(ids)
    similarity = compute_overall_similarity(observations, phenotype, is_listed, options["seed"])
    return MixedModelTest(phenotype, similarity, observations)
