"""Cases and controls, with independent or correlated probes (Li et al. 2015)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from gpumeth.simulation.base import (
    SimulatedStudy,
    SimulationDesign,
    build_beta_study,
    check_option_range,
    generate_sample_ids,
)

_EFFECT_RANGE = (0.1, 0.4)
_FACTOR_SDS, _RESIDUAL_SD = (0.55, 0.35, 0.07, 0.03), 0.25  # of the logit
# The paper gives no positions, and bump hunting needs them.
_CLUSTER_SIZE, _PROBE_SPACING, _CLUSTER_SPACING = 10, 100, 5000


@dataclass(frozen=True, kw_only=True)
class GroupDesign(SimulationDesign):
    probes: int = 1000
    samples: int = 24
    informative: float = 0.1
    correlated: bool = False

    def _simulate_null_betas(self) -> np.ndarray:
        rng, shape = self.create_dataset_rng(), (self.probes, self.samples)
        if not self.correlated:
            return 0.1 * rng.beta(0.5, 5, shape) + 0.9 * rng.beta(5, 0.5, shape)
        loadings = rng.normal(0, _FACTOR_SDS, (self.probes, len(_FACTOR_SDS)))
        errors = loadings @ rng.standard_normal((len(_FACTOR_SDS), self.samples))
        return expit(logit(rng.beta(0.1, 0.1, shape)) + errors + rng.normal(0, _RESIDUAL_SD, shape))

    def simulate_study(self) -> SimulatedStudy:
        check_option_range("--informative", self.informative, 0, 1)
        informative_count, indices = round(self.informative * self.probes), np.arange(self.probes)
        effect = np.pad(
            np.linspace(*_EFFECT_RANGE, informative_count), (0, self.probes - informative_count)
        )
        case = np.arange(self.samples) % 2
        positions = 1 + _PROBE_SPACING * indices + _CLUSTER_SPACING * (indices // _CLUSTER_SIZE)
        truth = {
            "informative": effect != 0,
            "case_effect": effect,
            "chromosome": np.full(self.probes, "chr1"),
            "position": positions,
        }
        samples = pd.DataFrame({"case": case}, generate_sample_ids(self.samples))
        return build_beta_study(
            self._simulate_null_betas() - np.outer(effect, 1 - case), truth, samples
        )
