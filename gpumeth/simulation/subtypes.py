"""Two subtypes, with a beta distribution for each at every probe (Wang 2015, chapter II)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.tables.probe_models import parse_numeric_column, read_probe_table
from gpumeth.simulation.base import (
    SimulatedStudy,
    SimulationDesign,
    build_beta_study,
    check_option_range,
    generate_betas,
    generate_logits,
    generate_random_mask,
    generate_sample_ids,
)

_MOMENT_COLUMNS = ["mean_a", "mean_b", "sd_a", "sd_b"]
# For simulated profiles: the SD of the subtypes' difference in logit, and log-normal precisions.
_EFFECT_SD, _PRECISION, _PRECISION_SD = 0.8, 30.0, 0.7
_PROFILES_PER_PROBE = 5


def _simulate_profiles(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    logits = generate_logits(rng, count)[1]
    means = expit(np.column_stack([logits, logits + rng.normal(0, _EFFECT_SD, count)]))
    return means, rng.lognormal(np.log(_PRECISION), _PRECISION_SD, means.shape)


def _estimate_profiles(profiles: Path | pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return means and precisions by the method of moments, omitting infeasible probes."""
    name = str(profiles) if isinstance(profiles, Path) else "The table of profiles"
    table = read_probe_table(profiles, name)
    if missing_columns := [
        column for column in _MOMENT_COLUMNS if list(table.columns).count(column) != 1
    ]:
        raise GpumethError(
            f"{name} needs one column each of {format_list(missing_columns)}: "
            "a subtype's mean beta, or its SD."
        )
    moments = np.column_stack(
        [
            parse_numeric_column(table[column], name, allow_missing=True)
            for column in _MOMENT_COLUMNS
        ]
    )
    means, sds = np.hsplit(moments, 2)
    is_valid = ((sds > 0) & (sds**2 < means * (1 - means))).all(axis=1)
    means, sds = means[is_valid], sds[is_valid]
    return means, means * (1 - means) / sds**2 - 1


@dataclass(frozen=True, kw_only=True)
class SubtypeDesign(SimulationDesign):
    share: float = 0.5
    informative: float = 0.1
    largest_effect: float = np.inf
    profiles: Path | pd.DataFrame | None = None

    def _generate_parameters(
        self, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the informative mask, and means and precisions as probes by subtypes."""
        shared_rng = self.create_shared_rng()
        is_informative = generate_random_mask(shared_rng, self.probes, self.informative)
        informative_count = int(is_informative.sum())
        means, precisions = (
            _simulate_profiles(shared_rng, _PROFILES_PER_PROBE * self.probes)
            if self.profiles is None
            else _estimate_profiles(self.profiles)
        )
        if len(means) < self.probes:
            raise GpumethError(
                f"Only {len(means):,} profiles are valid for a beta distribution, and "
                f"{self.probes:,} are needed. Lower --probes, or check that they describe betas."
            )
        null_rows, candidate_rows = np.split(
            shared_rng.permutation(len(means)), [self.probes - informative_count]
        )
        candidate_rows = candidate_rows[
            np.abs(np.diff(logit(means[candidate_rows]))[:, 0]) <= self.largest_effect
        ]
        if len(candidate_rows) < informative_count:
            raise GpumethError(
                f"{informative_count:,} informative probes are needed, but only "
                f"{len(candidate_rows):,} profiles are within --largest-effect "
                f"{self.largest_effect}. Raise it, or lower --informative."
            )
        rows = np.empty(self.probes, int)
        rows[~is_informative] = null_rows
        rows[is_informative] = rng.choice(candidate_rows, informative_count, replace=False)
        indices = rows[:, None], np.outer(is_informative, [0, 1])
        return is_informative, means[indices], precisions[indices]

    def simulate_study(self) -> SimulatedStudy:
        check_option_range("--informative", self.informative, 0, 1)
        check_option_range("--share", self.share, 0, 1)
        rng = self.create_dataset_rng()
        is_informative, means, precisions = self._generate_parameters(rng)
        subtype = generate_random_mask(rng, self.samples, self.share).astype(int)
        truth = {"informative": is_informative}
        for column, name in enumerate("ab"):
            truth[f"mean_{name}"] = means[:, column]
            truth[f"precision_{name}"] = precisions[:, column]
        samples = pd.DataFrame(
            {"subtype": np.where(subtype, "b", "a")}, generate_sample_ids(self.samples)
        )
        betas = generate_betas(rng, means[:, subtype], precisions[:, subtype])
        return build_beta_study(betas, truth, samples)
