"""Harman (Oytam et al. 2016): shrink the batch means along each principal component.

The mean and SD of a batch mean under permutation have closed forms, so nothing is simulated.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.methods.batch_correction.batch_design import Batches
from gpumeth.methods.batch_correction.covariate_effects import CovariateEffects
from gpumeth.methods.batch_correction.dispatch import (
    BatchCorrection,
    CorrectionFit,
    prepare_batches,
)
from gpumeth.stats.centred_matrix import CentredMatrix
from gpumeth.stats.decomposition import MAX_GRAM_SAMPLES, GramOperator, compute_top_components
from gpumeth.stats.formula import FormulaModel
from gpumeth.stats.least_squares import build_groups
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array, to_host
from gpumeth_kernels.grouped import SampleGroups, centre_columns
from gpumeth_kernels.m_values import to_m_values, write_betas
from gpumeth_kernels.residuals import compute_residuals

log = get_logger(__name__)

_MAX_TREATMENT_LEVELS = 10
_TRUNCATED_COMPONENT_COUNT = 100
_BISECTION_STEPS = 7
_MIN_RELATIVE_EIGENVALUE = 1e-6  # relative to the largest eigenvalue


def _compute_group_means(scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return pd.DataFrame(scores).groupby(codes).mean().to_numpy()


def compute_batch_confidence(
    scores: np.ndarray, batch: np.ndarray, treatment: np.ndarray
) -> np.ndarray:
    """Return the confidence, for each column of `scores`, that its batch means exceed chance."""
    counts = np.zeros((batch.max() + 1, treatment.max() + 1))
    np.add.at(counts, (batch, treatment), 1)
    batch_sizes, treatment_sizes = counts.sum(axis=1, keepdims=True), counts.sum(axis=0)
    centres = _compute_group_means(scores, treatment)
    variances = _compute_group_means((scores - centres[treatment]) ** 2, treatment)
    weights = counts * (treatment_sizes - counts) / np.maximum(treatment_sizes - 1, 1)
    sd = np.sqrt(weights @ variances) / batch_sizes
    deviations = np.abs(_compute_group_means(scores, batch)) + counts @ centres / batch_sizes
    log_tails = np.log(2) + special.log_ndtr(-deviations / sd.clip(1e-12))
    leave_one_out_sum = special.logsumexp(log_tails.sum(axis=0) - log_tails, axis=0)
    return 1 - np.exp((leave_one_out_sum - np.log(len(log_tails))).clip(max=50))


def compute_shrinkage_factors(
    scores: np.ndarray, batch: np.ndarray, treatment: np.ndarray, limit: float
) -> np.ndarray:
    """Return the fraction of its batch means that each component retains."""
    factors = np.ones(scores.shape[1])
    exceeds_limit = compute_batch_confidence(scores, batch, treatment) > limit
    scores = scores[:, exceeds_limit]
    offsets = _compute_group_means(scores, batch)[batch]
    low, high = np.zeros(scores.shape[1]), np.ones(scores.shape[1])
    for _ in range(_BISECTION_STEPS if exceeds_limit.any() else 0):
        middle = (low + high) / 2
        is_below_limit = (
            compute_batch_confidence(scores - (1 - middle) * offsets, batch, treatment) < limit
        )
        low, high = np.where(is_below_limit, middle, low), np.where(is_below_limit, high, middle)
    factors[exceeds_limit] = (low + high) / 2
    return factors


def _match_svd_signs(
    data: CentredMatrix, vectors: np.ndarray, eigenvalues: np.ndarray
) -> np.ndarray:
    """Return `vectors` with the signs of LAPACK's SVD, on which R's Harman confidence depends.

    The signs depend only on the Gram matrix and the first probes, so a small matrix that matches
    both reproduces them. Samples and probes are sorted by id, so that input order has no effect.
    """
    sample_count, matrix = data.n_samples, data.matrix
    first_probes = matrix.probes.index.argsort()
    first_probes = first_probes[data.non_constant_mask[first_probes]][:sample_count]
    is_first = np.isin(np.arange(data.n_probes), first_probes)
    parts: list[np.ndarray] = []
    data.map_tiles(
        "Decomposing",
        lambda probe_slice, tile: to_host(tile[:, np.flatnonzero(is_first[probe_slice])]),
        parts.append,
    )
    column_order = np.searchsorted(np.flatnonzero(is_first), first_probes)
    first_columns = np.hstack(parts)[:, column_order].astype(float)
    order = matrix.samples.index.argsort()
    residual_gram = (vectors * eigenvalues) @ vectors.T - first_columns @ first_columns.T
    residual_eigenvalues, residual_vectors = np.linalg.eigh(residual_gram[np.ix_(order, order)])
    equivalent_matrix = np.hstack(
        [first_columns[order], residual_vectors * np.sqrt(residual_eigenvalues.clip(0))]
    )
    svd_vectors = np.linalg.svd(equivalent_matrix, full_matrices=False)[0][:, : vectors.shape[1]]
    return vectors * np.where((svd_vectors * vectors[order]).sum(axis=0) < 0, -1, 1)


class Harman:
    def __init__(
        self,
        covariate_effects: CovariateEffects,
        batches: Batches,
        treatment: np.ndarray,
        limit: float,
        seed: int,
    ) -> None:
        self.covariate_effects, self._batches = covariate_effects, batches
        self._matrix = covariate_effects.matrix
        self._treatment, self._limit, self._seed = treatment, limit, seed
        self._is_fitted = batches.codes >= 0
        self._row_mask = self._matrix.to_device(self._is_fitted)
        self._fitted_group: SampleGroups = build_groups(
            self._is_fitted.astype(int) - 1, self._matrix
        )
        self._is_prepared = np.zeros(len(self._matrix.probes), bool)

    def _remove_protected_effects(self, probe_slice: slice, m: Array) -> Array:
        """Return `m` minus the cluster and sex effects, with NaN for uncorrected samples."""
        if not self.covariate_effects.protection.groupings:
            return m.copy()
        model = self.covariate_effects.load_model(probe_slice, include_declared=False)
        residuals = compute_residuals(m, model)
        return self._matrix.xp.where(self._row_mask[:, None], residuals, np.float32("nan"))

    def fit_model(self) -> None:
        matrix, protection = self._matrix, self.covariate_effects.protection
        design = self.covariate_effects.group_design(self._batches.codes)
        output_arrays = self.covariate_effects.output_arrays

        def prepare_tile(probe_slice: slice, betas: Array) -> Array:
            m = to_m_values(betas)
            if protection.groupings and not self._is_prepared[probe_slice.start]:
                fitted = self.covariate_effects.fit_tile(probe_slice, m, design)
                outputs = matrix.engine.device.download_arrays(*fitted)
                for array, output in zip(output_arrays, outputs, strict=True):
                    array[..., probe_slice] = output
            self._is_prepared[probe_slice] = True
            return self._remove_protected_effects(probe_slice, m)

        data = CentredMatrix(matrix, prepare_tile, [self._is_prepared, *output_arrays])
        is_exact = len(self._is_fitted) <= MAX_GRAM_SAMPLES
        component_count = int(self._is_fitted.sum()) - 1 if is_exact else _TRUNCATED_COMPONENT_COUNT
        vectors, eigenvalues = compute_top_components(
            GramOperator(data), component_count, self._seed
        )
        component_indices = np.flatnonzero(
            eigenvalues[:component_count] > _MIN_RELATIVE_EIGENVALUE * eigenvalues[0]
        )
        vectors = vectors[:, component_indices]
        if is_exact:
            vectors = _match_svd_signs(data, vectors, eigenvalues[component_indices])
        self.is_corrected = data.non_constant_mask & ~protection.is_skipped
        self.has_values = data.non_constant_mask | (data.means != 0)
        scores, batch = vectors[self._is_fitted], self._batches.codes[self._is_fitted]
        treatment = pd.factorize(self._treatment[self._is_fitted])[0]
        self.shrinkage_factors = compute_shrinkage_factors(scores, batch, treatment, self._limit)
        is_shrunk = self.shrinkage_factors < 1
        batch_offsets = np.zeros((len(vectors), is_shrunk.sum()), np.float32)
        batch_offsets[self._is_fitted] = (
            _compute_group_means(scores, batch) * (1 - self.shrinkage_factors)
        )[:, is_shrunk][batch]
        self._batch_offsets = matrix.to_device(batch_offsets)
        self._components_t = matrix.to_device(vectors[:, is_shrunk].T.astype(np.float32))

    def adjust_tile(self, probe_slice: slice, betas: Array) -> None:
        m = to_m_values(betas)
        residuals = self._remove_protected_effects(probe_slice, m)
        centre_columns(residuals, self._fitted_group)
        m -= self._batch_offsets @ (self._components_t @ residuals)
        write_betas(
            m, self._row_mask, self._matrix.to_device(self.is_corrected[probe_slice]), betas
        )


def _encode_treatments(formula: FormulaModel, samples: pd.DataFrame) -> np.ndarray:
    if formula.transforms:
        raise GpumethError(
            f"Harman keeps only categories, not {format_list(formula.transforms)}. "
            "Use --method combat."
        )
    for name in formula.scales:
        if samples[name].nunique() > _MAX_TREATMENT_LEVELS:
            raise GpumethError(
                f"Harman keeps only categories, and {name} is a number with "
                f"{samples[name].nunique()} values. Group it, or use --method combat."
            )
    if not formula.variables:
        return np.zeros(len(samples), int)
    return samples.groupby(formula.variables).ngroup().to_numpy()


def fit_harman(matrix: BetaMatrix, correction: BatchCorrection) -> CorrectionFit:
    inputs, options = prepare_batches(matrix, correction), correction.options.values
    treatments = _encode_treatments(inputs.formula, matrix.samples)
    harman = Harman(
        inputs.covariate_effects, inputs.batches, treatments, options["limit"], options["seed"]
    )
    harman.fit_model()
    shrunk_count = int((harman.shrinkage_factors < 1).sum())
    log.info(f"Harman shrinks {format_count(shrunk_count, 'component')}.")
    fit = inputs.create_fit(harman.adjust_tile, harman.is_corrected, harman.has_values)
    return replace(fit, details={"kept": harman.shrinkage_factors.round(3).tolist()})
