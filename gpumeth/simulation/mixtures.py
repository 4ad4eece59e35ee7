"""Mixtures of cell types whose fractions differ between cases and controls (Zou et al. 2014)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.tables.indexed import get_numeric_rows, read_sample_table
from gpumeth.io.tables.panels import read_panel
from gpumeth.simulation.base import (
    SimulatedStudy,
    SimulationDesign,
    build_beta_study,
    check_option_range,
    generate_logits,
    generate_random_mask,
    generate_sample_ids,
)

# For simulated profiles: the cell types' logits differ with this SD at this fraction of probes.
_CELL_TYPE_COUNT, _PROFILE_SD, _SPECIFIC_FRACTION = 5, 1.5, 0.5
# The paper's blocks are megabases, which hold about this many probes of a 450K array.
_BLOCK_SIZE = 150
# The paper does not give its Dirichlet distributions. Here, log fractions differ by `_CASE_SD`.
_CONCENTRATION, _MEAN_CONCENTRATION, _CASE_SD = 30.0, 3.0, 0.5


@dataclass(frozen=True, kw_only=True)
class MixtureDesign(SimulationDesign):
    informative: float = 0.01
    effect: float = 0.1
    affected: str | None = None
    noise: float = 0.1
    cell_types: int | None = None
    profiles: Path | pd.DataFrame | None = None
    fractions: Path | pd.DataFrame | None = None

    def _build_profiles(self, rng: np.random.Generator) -> pd.DataFrame:
        """Return the betas as probes by cell types."""
        if self.profiles is None:
            is_specific = generate_random_mask(rng, self.probes, _SPECIFIC_FRACTION)[:, None]
            cell_type_effects = is_specific * rng.normal(
                0, _PROFILE_SD, (self.probes, _CELL_TYPE_COUNT)
            )
            logits = generate_logits(rng, self.probes)[1][:, None] + cell_type_effects
            profiles = pd.DataFrame(
                expit(logits), columns=_generate_cell_type_names(_CELL_TYPE_COUNT)
            )
        else:
            name = str(self.profiles) if isinstance(self.profiles, Path) else "the profiles"
            profiles = read_panel(self.profiles, name)
        if self.cell_types is None:
            return profiles
        check_option_range("--cell-types", self.cell_types, 2, 100)
        block = np.arange(len(profiles)) // _BLOCK_SIZE
        parents = rng.integers(profiles.shape[1], size=(block[-1] + 1, self.cell_types))
        recombined_profiles = np.take_along_axis(profiles.to_numpy(), parents[block], axis=1)
        return pd.DataFrame(
            recombined_profiles, profiles.index, _generate_cell_type_names(self.cell_types)
        )

    def _build_cohort(
        self, shared_rng: np.random.Generator, rng: np.random.Generator, cell_types: pd.Index
    ) -> tuple[pd.Series, np.ndarray]:
        """Return the case indicator, and the fractions as samples by cell types."""
        if self.fractions is not None:
            return _read_cohort(self.fractions, cell_types)
        means = np.tile(shared_rng.dirichlet(np.full(len(cell_types), _MEAN_CONCENTRATION)), (2, 1))
        means[1] *= shared_rng.lognormal(0, _CASE_SD, len(cell_types))
        shapes = _CONCENTRATION * means / means.sum(axis=1, keepdims=True)
        case = np.arange(self.samples) % 2
        weights = rng.gamma(shapes[case])
        fractions = weights / weights.sum(axis=1)[:, None]
        return pd.Series(case, generate_sample_ids(self.samples)), fractions

    def simulate_study(self) -> SimulatedStudy:
        for name in ("informative", "noise"):
            check_option_range(f"--{name}", getattr(self, name), 0, 1)
        check_option_range("--effect", self.effect, 0, 0.5)
        shared_rng, rng = self.create_shared_rng(), self.create_dataset_rng()
        table = self._build_profiles(shared_rng)
        cell_types, profiles = table.columns, table.to_numpy()
        if self.affected is not None and self.affected not in cell_types:
            raise GpumethError(
                f"--affected cannot be {self.affected!r}. Choose from: {format_list(cell_types)}."
            )
        case, fractions = self._build_cohort(shared_rng, rng, cell_types)
        self.check_memory(len(profiles), len(case))
        is_informative = generate_random_mask(
            rng, len(profiles), self.informative * (self.effect > 0)
        )
        is_affected = (
            np.full(len(cell_types), True) if self.affected is None else cell_types == self.affected
        )
        # Effects point towards 0.5, so that few values are clipped.
        effect = is_informative * np.copysign(
            self.effect, 0.5 - profiles[:, is_affected].mean(axis=1)
        )
        case_profiles = (profiles + np.outer(effect, is_affected)).clip(0, 1)
        betas = np.where(case.to_numpy(), case_profiles @ fractions.T, profiles @ fractions.T)
        betas += rng.normal(0, self.noise, betas.shape)
        truth = {"informative": is_informative, "case_effect": effect}
        truth |= {
            f"beta_{name}": column for name, column in zip(cell_types, profiles.T, strict=True)
        }
        samples = pd.DataFrame(fractions, case.index.rename("sample_id"), cell_types)
        samples = samples.add_prefix("true_")
        probe_ids = None if self.profiles is None else table.index
        return build_beta_study(betas, truth, samples.assign(case=case), probe_ids)


def _generate_cell_type_names(count: int) -> list[str]:
    return [f"type{number}" for number in range(1, count + 1)]


def _read_cohort(
    path_or_table: Path | pd.DataFrame, cell_types: pd.Index
) -> tuple[pd.Series, np.ndarray]:
    name = str(path_or_table) if isinstance(path_or_table, Path) else "The table of fractions"
    table, columns = read_sample_table(path_or_table), ["case", *cell_types]
    if missing_columns := [column for column in columns if column not in table]:
        raise GpumethError(
            f"{name} needs a column for case and for each cell type. "
            f"Missing: {format_list(missing_columns)}."
        )
    values = get_numeric_rows(table[columns], table.index, name)
    case, weights = values[:, 0], values[:, 1:]
    if set(case) != {0, 1}:
        raise GpumethError(f"Column case of {name} must hold both 0 and 1, and nothing else.")
    if len(invalid_ids := table.index[(weights < 0).any(axis=1) | (weights.sum(axis=1) <= 0)]):
        raise GpumethError(
            f"{name} has a negative fraction, or only zeros, for {format_list(invalid_ids)}."
        )
    return pd.Series(case.astype(int), table.index), weights / weights.sum(axis=1)[:, None]
