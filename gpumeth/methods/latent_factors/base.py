"""The inputs that all latent factor methods share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from gpumeth.methods.latent_factors import MethodOptions
from gpumeth.stats.centred_matrix import CentredMatrix
from gpumeth.stats.decomposition import compute_orthonormal_basis
from gpumeth.stats.multiple_testing import compute_f_test_p

# A rule, probe ids, or a function that loads signals.
ControlSource: TypeAlias = str | Sequence[str] | Callable[[], CentredMatrix] | None


@dataclass(frozen=True)
class FactorInputs:
    """A method's inputs. `covariates` and `tested` are samples by columns, with no intercept."""

    data: CentredMatrix
    covariates: np.ndarray
    tested: np.ndarray
    options: MethodOptions
    controls: ControlSource = None
    attributes: dict[str, Any] = field(default_factory=dict)  # a method's additions to the sidecar

    @property
    def seed(self) -> int:
        return self.options["seed"]

    @cached_property
    def full_basis(self) -> np.ndarray:
        return compute_orthonormal_basis(self.covariates, self.tested)

    @property
    def residual_df(self) -> int:
        return self.data.n_samples - self.full_basis.shape[1]

    def build_factor_basis(self, vectors: np.ndarray, factor_count: int) -> np.ndarray:
        """Orthonormalize the covariates, `factor_count` vectors, tested terms and other vectors."""
        return compute_orthonormal_basis(
            self.covariates, vectors[:, :factor_count], self.tested, vectors[:, factor_count:]
        )[:, 1:]

    def compute_p_values(
        self, loadings: np.ndarray, factor_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the varying probes' p-values for the factors, then for the tested terms.

        The second test adjusts for the factors. `loadings` are the probes' projections onto the
        result of `build_factor_basis`.
        """
        data = self.data
        is_varying, covariate_count = data.non_constant_mask, self.covariates.shape[1]
        parts = np.split(
            loadings[: self.full_basis.shape[1] - 1 + factor_count] ** 2,
            [covariate_count, covariate_count + factor_count],
        )
        sums = [part.sum(axis=0, dtype=np.float64)[is_varying] for part in parts]
        null_rss, factor_rss, full_rss = (
            data.sum_of_squares[is_varying] - np.cumsum(sums, axis=0)
        ).clip(0)
        factor_df = data.n_samples - 1 - covariate_count - factor_count
        full_df = self.residual_df - factor_count
        return (
            compute_f_test_p(null_rss, factor_rss, factor_count, factor_df),
            compute_f_test_p(factor_rss, full_rss, self.tested.shape[1], full_df),
        )

    def expand_to_all_probes(self, values: np.ndarray) -> np.ndarray:
        """Return `values` at the varying probes, and 0 at the constant ones."""
        all_values = np.zeros(self.data.n_probes, values.dtype)
        all_values[self.data.non_constant_mask] = values
        return all_values
