"""Options, random number generators and the result type shared by all simulated studies."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from gpumeth.errors import GpumethError
from gpumeth.store.schema import PROBE, SAMPLE

# Fraction, mean and SD of the logit at unmethylated, partly and fully methylated sites (Wang 2015).
METHYLATION_STATES = np.array([(0.3, -2.8, 0.7), (0.2, -0.75, 1.4), (0.5, 1.5, 0.7)])
_BYTES_PER_VALUE = 64  # peak over all study types, including float64 temporaries


@dataclass(frozen=True)
class SimulatedStudy:
    """Layers as probes by samples, and ground-truth tables that use a store's column names."""

    layers: dict[str, np.ndarray]
    probes: pd.DataFrame
    samples: pd.DataFrame

    def to_dataset(self) -> xr.Dataset:
        coordinates = {}
        for axis, table in ((PROBE, self.probes), (SAMPLE, self.samples)):
            coordinates[axis] = (axis, table.index.to_numpy())
            coordinates |= {str(name): (axis, column.to_numpy()) for name, column in table.items()}
        layers = {name: ((PROBE, SAMPLE), values) for name, values in self.layers.items()}
        return xr.Dataset(layers, coordinates)


@dataclass(frozen=True, kw_only=True)
class SimulationDesign(ABC):
    """A study type, whose fields are its `simulate` options."""

    memory: int
    probes: int = 2000
    samples: int = 200
    seed: int = 1
    draw: int = 1

    def __post_init__(self) -> None:
        check_option_range("--probes", self.probes, 10, 2_000_000)
        check_option_range("--samples", self.samples, 4, 1_000_000)
        check_option_range("--seed", self.seed, 0, 2**32 - 1)
        check_option_range("--draw", self.draw, 1, 2**32 - 1)
        self.check_memory(self.probes, self.samples)

    def check_memory(self, probe_count: int, sample_count: int) -> None:
        if (required_bytes := _BYTES_PER_VALUE * probe_count * sample_count) > self.memory:
            raise GpumethError(
                f"A study is simulated in memory, and {probe_count:,} probes by {sample_count:,} "
                f"samples need {required_bytes / 1e6:,.0f} MB. "
                "Raise --memory, or use `simulate arrays`."
            )

    def create_shared_rng(self) -> np.random.Generator:
        """Return the generator for parameters that do not depend on `draw`."""
        return np.random.default_rng([self.seed, 0])

    def create_dataset_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.draw])

    @abstractmethod
    def simulate_study(self) -> SimulatedStudy: ...


def check_option_range(option: str, value: float, minimum: float, maximum: float) -> None:
    if not minimum <= value <= maximum:
        raise GpumethError(f"{option} cannot be {value}. Give {minimum:,} to {maximum:,}.")


def generate_sample_ids(count: int) -> pd.Index:
    return pd.Index([f"S{number:05}" for number in range(1, count + 1)], name="sample_id")


def generate_logits(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each probe's row of `METHYLATION_STATES`, and the logit of its beta."""
    states = rng.choice(len(METHYLATION_STATES), count, p=METHYLATION_STATES[:, 0])
    return states, rng.normal(METHYLATION_STATES[states, 1], METHYLATION_STATES[states, 2])


def generate_random_mask(rng: np.random.Generator, count: int, fraction: float) -> np.ndarray:
    return rng.permutation(count) < round(fraction * count)


def generate_betas(rng: np.random.Generator, mean: np.ndarray, precision: np.ndarray) -> np.ndarray:
    return rng.beta(mean * precision, (1 - mean) * precision)


def build_beta_study(
    betas: np.ndarray,
    truth: dict[str, np.ndarray],
    samples: pd.DataFrame,
    probe_ids: pd.Index | None = None,
) -> SimulatedStudy:
    """Build a study from `betas`. `probe_ids` default to cg9 ids, which no real probe uses."""
    if probe_ids is None:
        probe_ids = pd.Index([f"cg9{index:07}" for index in range(len(betas))])
    probes = pd.DataFrame(truth, probe_ids.rename("probe_id")).add_prefix("probe_")
    return SimulatedStudy({"beta_raw": betas.clip(0, 1).astype(np.float32)}, probes, samples)
