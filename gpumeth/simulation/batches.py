"""Two batches, an exposure, a covariate and two hidden factors (Wang 2015, chapter III)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from gpumeth.errors import validate_choice
from gpumeth.simulation.base import (
    METHYLATION_STATES,
    SimulatedStudy,
    SimulationDesign,
    build_beta_study,
    generate_betas,
    generate_logits,
    generate_sample_ids,
)


class BatchScenario(NamedTuple):
    """Mean effects on beta, and the exposure's correlations."""

    exposure_effect: float = 0.05
    batch_effect: float = 0.05
    covariate_correlation: float = 0.0
    batch_correlation: float = 0.0


SCENARIOS = {
    "0": BatchScenario(exposure_effect=0),
    "1": BatchScenario(),
    "2": BatchScenario(exposure_effect=0.1),
    "3": BatchScenario(exposure_effect=0.025),
    "4": BatchScenario(batch_effect=0.1),
    "5": BatchScenario(batch_effect=0.2),
    "1a": BatchScenario(covariate_correlation=0.2),
    "1b": BatchScenario(covariate_correlation=0.5),
    "1c": BatchScenario(covariate_correlation=0.9),
    "1d": BatchScenario(batch_correlation=0.2),
    "1e": BatchScenario(batch_correlation=0.5),
    "1f": BatchScenario(batch_correlation=0.9),
}

_PARTLY_METHYLATED = 1
_MEAN_LIMITS = (0.001, 0.999)
_EXPOSED_FRACTION, _EXPOSURE_SD = 0.25, 0.025  # of the partly methylated probes
_COVARIATE_FRACTION, _COVARIATE_MEAN, _COVARIATE_SD = 0.1, 0.1, 0.1
_BATCH_SD, _BIOLOGICAL_SD = 0.1, 0.008
_FACTOR_SDS, _RESIDUAL_SD = (0.25, 0.01), 0.25  # of the logit


@dataclass(frozen=True, kw_only=True)
class BatchDesign(SimulationDesign):
    scenario: str = "1"
    batch_effect: bool = True

    def _simulate_truth(self, scenario: BatchScenario) -> dict[str, np.ndarray]:
        """Return the probe effects. All scenarios consume the same random numbers."""
        rng, probe_count = self.create_shared_rng(), self.probes
        states, logits = generate_logits(rng, probe_count)
        direction = -np.sign(logits - METHYLATION_STATES[states, 1])
        direction *= scenario.exposure_effect != 0
        is_variable = states == _PARTLY_METHYLATED
        is_exposed = is_variable & (rng.random(probe_count) < _EXPOSED_FRACTION)
        exposure_sizes = rng.normal(scenario.exposure_effect, _EXPOSURE_SD, probe_count)
        exposure_effect = direction * is_exposed * exposure_sizes
        has_covariate_effect = rng.random(probe_count) < _COVARIATE_FRACTION
        covariate_sizes = rng.normal(_COVARIATE_MEAN, _COVARIATE_SD, probe_count)
        covariate_effect = direction * has_covariate_effect * covariate_sizes
        batch_sizes = rng.normal(scenario.batch_effect, _BATCH_SD, probe_count)
        return {
            "informative": exposure_effect != 0,
            "negative_control": ~is_variable & (covariate_effect == 0),
            "true_beta": expit(logits),
            "exposure_effect": exposure_effect,
            "covariate_effect": covariate_effect,
            "batch_effect": self.batch_effect * batch_sizes,
        }

    def simulate_study(self) -> SimulatedStudy:
        scenario = SCENARIOS[validate_choice("--scenario", str(self.scenario), SCENARIOS)]
        truth, rng = self._simulate_truth(scenario), self.create_dataset_rng()
        exposure, *noise_terms = rng.uniform(-0.5, 0.5, (3, self.samples))
        correlations = scenario.covariate_correlation, scenario.batch_correlation
        centred_covariate, batch_score = (
            r * exposure + np.sqrt(1 - r**2) * noise
            for r, noise in zip(correlations, noise_terms, strict=True)
        )
        covariate = 0.25 + centred_covariate / 2
        is_second_batch = batch_score > np.median(batch_score)
        terms = {"exposure": exposure, "covariate": covariate, "batch": is_second_batch}
        means = truth["true_beta"][:, None] + sum(
            np.outer(truth[f"{name}_effect"], values) for name, values in terms.items()
        )
        means = means.clip(*_MEAN_LIMITS)
        precision = ((means * (1 - means)).mean(axis=1) / _BIOLOGICAL_SD**2 - 1).clip(1)
        factors = rng.standard_normal((len(_FACTOR_SDS), self.samples))
        errors = rng.normal(0, _FACTOR_SDS, (self.probes, len(_FACTOR_SDS))) @ factors
        errors += rng.normal(0, _RESIDUAL_SD, means.shape)
        betas = expit(logit(generate_betas(rng, means, precision[:, None])) + errors)
        columns = {
            "exposure": exposure,
            "covariate": covariate,
            "batch": np.where(is_second_batch, "b", "a"),
            **{f"true_factor{number}": values for number, values in enumerate(factors, 1)},
        }
        return build_beta_study(
            betas, truth, pd.DataFrame(columns, generate_sample_ids(self.samples))
        )
