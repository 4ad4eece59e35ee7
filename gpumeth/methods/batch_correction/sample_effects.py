"""Each new sample's covariate effects, estimated from its values so that no phenotype is read.

A sample's deviations from the model's centres are regressed, across probes, on the saved effects
and on a trend in the probes' mean beta. The coefficients of the effects replace its row of the
design, and the trend is its technical deviation.
"""

import numpy as np

from gpumeth.cohort.matrix import SumAccumulator
from gpumeth.methods.batch_correction.covariate_effects import CovariateEffects
from gpumeth_kernels.arrays import Array, to_host
from gpumeth_kernels.m_values import to_m_values, write_betas
from gpumeth_kernels.modes import MAX_CUTS
from gpumeth_kernels.residuals import compute_residuals

_TREND_DEGREE = 3
_MAX_EFFECT_COMPONENTS = 16  # memory and time grow with its square
_MIN_RELATIVE_DEVIATION = 0.25  # of the median SD, so that nearly constant probes do not dominate


class SampleEffects:
    """`cluster_effects` has the saved effects and a zero design, so it predicts only clusters."""

    def __init__(
        self, cluster_effects: CovariateEffects, centre: np.ndarray, sd: np.ndarray
    ) -> None:
        self._cluster_effects, self._centre = cluster_effects, centre
        self._matrix = cluster_effects.matrix
        self.is_corrected = sd > 0
        median_sd = np.median(sd[self.is_corrected]) if self.is_corrected.any() else 1
        self._weights = self.is_corrected / np.maximum(sd, _MIN_RELATIVE_DEVIATION * median_sd)
        effects = cluster_effects.effects[:-MAX_CUTS]
        weighted_effects = effects * self._weights
        eigenvectors = np.linalg.eigh(weighted_effects @ weighted_effects.T)[1]
        self._rotation = eigenvectors[:, -_MAX_EFFECT_COMPONENTS:]
        # On other probes, `centre` is that of one cluster or sex, not the sample's expected value.
        protection = cluster_effects.protection
        is_unimodal = np.isinf(protection.cuts[0]) & ~protection.on_xy
        trend = np.polynomial.legendre.legvander(2 / (1 + 2.0**-centre) - 1, _TREND_DEGREE).T
        trend[1:] *= is_unimodal
        self._basis = np.vstack([trend, self._rotation.T @ effects])
        self.has_values = np.zeros(len(centre), bool)

    def estimate_design(self) -> np.ndarray:
        """Return the estimated design, as samples by the declared columns and sex."""
        matrix, total = self._matrix, SumAccumulator()

        def compute_normal_equations(probe_slice: slice, betas: Array) -> np.ndarray:
            xp, m = matrix.xp, to_m_values(betas)
            is_present, weights = ~xp.isnan(m), self._weights[probe_slice]
            self.has_values[probe_slice] = to_host(is_present.any(axis=0))
            m = compute_residuals(m, self._cluster_effects.load_model(probe_slice))
            deviations = xp.where(is_present, m - matrix.to_device(self._centre[probe_slice]), 0)
            basis = matrix.to_device(self._basis[:, probe_slice] * weights)
            rows = [(is_present * row) @ basis.T for row in basis]
            rows.append((deviations * matrix.to_device(weights)) @ basis.T)
            return to_host(xp.stack(rows, axis=1))

        matrix.map_tiles(
            "Estimating effects", compute_normal_equations, total.add, [self.has_values]
        )
        # Design columns have about unit variance, so a unit ridge is their prior.
        gram = total.value[:, :-1] + np.eye(len(self._basis))
        coefficients = np.linalg.solve(gram, total.value[:, -1, :, None])[:, :, 0]
        self._trends = coefficients[:, : _TREND_DEGREE + 1]
        return coefficients[:, _TREND_DEGREE + 1 :] @ self._rotation.T

    def remove_trend(self, probe_slice: slice, betas: Array, is_selected: np.ndarray) -> None:
        """Subtract in place the trend of the samples for which `is_selected` is true."""
        to_device, m = self._matrix.to_device, to_m_values(betas)
        trend = to_device(self._trends) @ to_device(self._basis[: _TREND_DEGREE + 1, probe_slice])
        m -= trend.astype(np.float32)
        write_betas(m, to_device(is_selected), to_device(self.is_corrected[probe_slice]), betas)
