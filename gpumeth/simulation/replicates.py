"""Signals of subjects assayed on two slides each, for the metrics of Xiong et al. (2022)."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from gpumeth.io.manifest.bead_map import get_bead_map, get_idat_layers
from gpumeth.io.manifest.model import Manifest, is_genotype
from gpumeth.simulation.arrays import ARRAY_SHAPES, SimulatedCohort, simulate_manifest
from gpumeth.simulation.base import (
    SimulatedStudy,
    SimulationDesign,
    check_option_range,
    generate_random_mask,
)

_SHAPE = ARRAY_SHAPES["450k"]
_ARRAYS_PER_SLIDE = _SHAPE.row_count * _SHAPE.column_count
_AGE_EFFECT_FRACTION, _AGE_SD, _REFERENCE_AGE = 0.02, 0.005, 50  # the SD is in logits per year
_PAIRED_FRACTION, _PAIR_SPACING = 0.1, 4
_STATE_EDGES = (0.2, 0.8)


@dataclass(frozen=True, eq=False)
class _ReplicateCohort(SimulatedCohort):
    """A cohort in which every second slide repeats the subjects of the previous slide."""

    age_effect: np.ndarray
    site_indices: np.ndarray  # for each probe, the index of the probe whose site it measures
    first_index: int

    def _get_subject_index(self, index: int) -> int:
        slide_pair, offset = divmod(index - self.first_index, 2 * _ARRAYS_PER_SLIDE)
        return self.first_index + slide_pair * _ARRAYS_PER_SLIDE + offset % _ARRAYS_PER_SLIDE

    def simulate_sample_row(self, index: int) -> dict[str, str | float]:
        subject = self._get_subject_index(index)
        subject_row = super().simulate_sample_row(subject)
        phenotypes = {name: subject_row[name] for name in ("case", "age", "sex")}
        return super().simulate_sample_row(index) | phenotypes | {"person": f"P{subject + 1:05}"}

    def simulate_true_beta(self, index: int) -> np.ndarray:
        years = float(self.simulate_sample_row(index)["age"]) - _REFERENCE_AGE
        logits = logit(super().simulate_true_beta(self._get_subject_index(index)))
        logits = logits + years * self.age_effect
        return expit(logits[self.site_indices]).astype(np.float32)

    @property
    def site_truth(self) -> pd.DataFrame:
        probe_truth = self.truth[["true_beta", "case_effect"]].assign(age_effect=self.age_effect)
        table = probe_truth.iloc[self.site_indices].set_axis(probe_truth.index)
        return table.assign(informative=table["case_effect"] != 0).add_prefix("probe_")


def _pair_adjacent_probes(
    manifest: Manifest, rng: np.random.Generator
) -> tuple[Manifest, np.ndarray]:
    """Move some probes next to their predecessor. Return the manifest and the site indices."""
    probes = manifest.probes
    indices, chromosome = np.arange(len(probes)), probes["probe_chromosome"]
    is_moved = (indices % 2 == 1) & generate_random_mask(rng, len(indices), 2 * _PAIRED_FRACTION)
    is_snp = is_genotype(probes.index)
    is_moved &= (chromosome == chromosome.shift()).to_numpy() & ~is_snp & ~np.roll(is_snp, 1)
    site_indices = indices - is_moved
    position = probes["probe_position"].to_numpy()[site_indices] + _PAIR_SPACING * is_moved
    return replace(manifest, probes=probes.assign(probe_position=position)), site_indices


def _simulate_cpg_counts(probes: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """Return CpG counts such that both probe types match at 1 to 3 CpGs, as SWAN assumes."""
    state = np.digitize(probes["probe_true_beta"], _STATE_EDGES)
    is_type1 = (probes["probe_design"] == "I").to_numpy()
    ratio = np.bincount(state[~is_type1]) / np.bincount(state[is_type1])
    is_dense = is_type1 & (rng.random(len(probes)) > ratio[state] / ratio.max())
    return rng.integers(1, 4, len(probes)) + 3 * is_dense


@dataclass(frozen=True, kw_only=True)
class ReplicateDesign(SimulationDesign):
    probes: int = 20_000
    samples: int = 96

    def _build_cohort(self, rng: np.random.Generator) -> _ReplicateCohort:
        manifest, site_indices = _pair_adjacent_probes(
            simulate_manifest(_SHAPE, self.probes, self.seed), rng
        )
        has_age_effect = generate_random_mask(rng, self.probes, _AGE_EFFECT_FRACTION)
        has_age_effect &= ~is_genotype(manifest.probes.index)
        slopes = has_age_effect * rng.normal(0, _AGE_SD, self.probes)
        slide_count = -(-self.samples // _ARRAYS_PER_SLIDE)
        first_index = (self.draw - 1) * slide_count * _ARRAYS_PER_SLIDE
        return _ReplicateCohort(manifest, _SHAPE, self.seed, slopes, site_indices, first_index)

    def simulate_study(self) -> SimulatedStudy:
        """Return only the in-band signals, as in most public data sets."""
        check_option_range("--probes", self.probes, 1000, 2_000_000)
        rng = self.create_shared_rng().spawn(1)[0]  # independent of the cohort's streams
        cohort = self._build_cohort(rng)
        manifest = cohort.manifest
        indices = range(cohort.first_index, cohort.first_index + self.samples)
        layers = {name: np.empty((self.samples, self.probes), "f4") for name in ("meth", "unmeth")}
        rows = {
            name: manifest.allocate_rows(name, 1, np.empty)[0] for name in get_idat_layers(manifest)
        }
        for row, index in enumerate(indices):
            green, red = cohort.simulate_idats(index)
            get_bead_map(manifest, green.addresses).fill_rows(green, red, rows)
            for name, values in layers.items():
                values[row] = rows[name]
        samples = pd.DataFrame(map(cohort.simulate_sample_row, indices))
        samples = samples.rename(columns={"Sentrix_ID": "slide", "Sentrix_Position": "position"})
        samples.index = pd.Index(samples["slide"] + "_" + samples["position"], name="sample_id")
        signals = {name: values.T for name, values in layers.items()}
        probes = manifest.probes.join(cohort.site_truth)
        probes["probe_cpg_count"] = _simulate_cpg_counts(probes, rng)
        return SimulatedStudy(signals, probes, samples)
