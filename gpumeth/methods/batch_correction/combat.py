"""ComBat (Johnson et al. 2007) in two passes: one for the priors, and one to adjust."""

from typing import Any

import numpy as np

from gpumeth.methods.batch_correction.batch_design import Batches
from gpumeth.methods.batch_correction.covariate_effects import CovariateEffects
from gpumeth.methods.batch_correction.priors import ParametricPriors, SampledPriors
from gpumeth_kernels.arrays import Array, to_host
from gpumeth_kernels.empirical_bayes import fit_targets, standardize_moments
from gpumeth_kernels.m_values import to_m_values
from gpumeth_kernels.residuals import TileModel, adjust_batches, compute_residual_moments


class ComBat:
    """A ComBat model. `targets` are each probe's centre and SD; an SD of 0 skips the probe."""

    def __init__(
        self,
        covariate_effects: CovariateEffects,
        batches: Batches,
        priors: ParametricPriors | SampledPriors,
        reference: int | None = None,
    ) -> None:
        self.covariate_effects, self._priors = covariate_effects, priors
        self._matrix = matrix = covariate_effects.matrix
        self._design = covariate_effects.group_design(batches.codes)
        is_reference = np.arange(len(batches.names)) == reference
        weights = batches.sizes if reference is None else is_reference
        self._batch_weights = matrix.to_device(weights.astype(float))
        self._adjusted_batches = matrix.to_device(np.flatnonzero(~is_reference))
        self.targets = np.zeros((2, len(matrix.probes)))
        self.has_values = np.zeros(len(matrix.probes), bool)

    @property
    def is_corrected(self) -> np.ndarray:
        return self.targets[1] > 0

    def fit_model(self) -> None:
        matrix, covariate_effects, priors = self._matrix, self.covariate_effects, self._priors
        output_arrays = [self.targets, self.has_values, *covariate_effects.output_arrays]

        def fit_tile(probe_slice: slice, betas: Array) -> Any:
            m, targets = to_m_values(betas), matrix.xp.empty((2, betas.shape[1]))
            fitted = covariate_effects.fit_tile(probe_slice, m, self._design)
            model = covariate_effects.build_model(fitted)
            moments = compute_residual_moments(m, model, self._design.groups, is_beta=False)
            counts = fit_targets(moments, self._batch_weights, fitted.is_skipped, targets)
            reduced, *outputs = matrix.engine.device.download_arrays(
                priors.reduce_moments(moments), targets, counts > 0, *fitted
            )
            for array, output in zip(output_arrays, outputs, strict=True):
                array[..., probe_slice] = output
            return priors.summarize_tile(probe_slice, reduced)

        matrix.map_tiles("Fitting", fit_tile, priors.add_summary, output_arrays)
        priors.finalize_priors()

    def _standardize_tile(self, probe_slice: slice, betas: Array) -> tuple[TileModel, Array, Array]:
        """Return the tile's model and targets, and the batches' standardized moments."""
        model = self.covariate_effects.load_model(probe_slice)
        targets = self._matrix.to_device(self.targets[:, probe_slice])
        moments = compute_residual_moments(betas, model, self._design.groups, is_beta=True)
        standardize_moments(moments, targets)
        return model, targets, moments

    def fit_priors(self) -> None:
        """Fit only the priors, for the effects and targets of an earlier fit."""
        priors = self._priors

        def summarize_tile(probe_slice: slice, betas: Array) -> Any:
            _, _, moments = self._standardize_tile(probe_slice, betas)
            return priors.summarize_tile(probe_slice, to_host(priors.reduce_moments(moments)))

        self._matrix.map_tiles("Fitting", summarize_tile, priors.add_summary)
        priors.finalize_priors()

    def adjust_tile(self, probe_slice: slice, betas: Array) -> None:
        model, targets, moments = self._standardize_tile(probe_slice, betas)
        posterior = self._priors.compute_posterior(probe_slice, moments)
        adjust_batches(
            betas, model, self._design.groups, self._adjusted_batches, targets, posterior
        )
