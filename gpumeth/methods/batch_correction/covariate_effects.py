"""Each probe's effects of the preserved covariates, estimated within batches."""

from typing import NamedTuple

import numpy as np

from gpumeth.methods.batch_correction.protection import Protection
from gpumeth.stats.least_squares import build_grouped_design
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.effects import GroupedDesign, fit_effects
from gpumeth_kernels.modes import MAX_CUTS
from gpumeth_kernels.residuals import TileModel


class TileEffects(NamedTuple):
    """A tile's part of each of `CovariateEffects.output_arrays`, on the device."""

    effects: Array
    cuts: Array
    max_cramers_v: Array
    is_skipped: Array


class CovariateEffects:
    """The `effects` of the `--keep` columns, then of sex on X and Y, then of each cluster cut."""

    def __init__(self, design: np.ndarray, protection: Protection) -> None:
        self.protection, self.matrix = protection, protection.matrix
        self.declared_count = design.shape[1]
        self._host_design = np.hstack([design, protection.sex_design])
        self._design = self.matrix.to_device(self._host_design.astype(np.float32))
        self.effects = np.zeros((self._design.shape[1] + MAX_CUTS, len(self.matrix.probes)))

    @property
    def output_arrays(self) -> list[np.ndarray]:
        """The arrays that hold the results of `fit_tile` for all probes."""
        protection = self.protection
        return [self.effects, protection.cuts, protection.max_cramers_v, protection.is_skipped]

    def group_design(self, batch_codes: np.ndarray) -> GroupedDesign:
        return build_grouped_design(
            self._host_design, batch_codes, self.matrix, self.declared_count
        )

    def fit_tile(self, probe_slice: slice, m: Array, design: GroupedDesign) -> TileEffects:
        cuts, *flags = self.protection.detect_clusters(probe_slice, m, design.groups)
        on_xy = self.matrix.to_device(self.protection.on_xy[probe_slice])
        return TileEffects(fit_effects(m, design, on_xy, cuts), cuts, *flags)

    def build_model(self, fitted: TileEffects) -> TileModel:
        return TileModel(self._design, fitted.effects.astype(np.float32), fitted.cuts)

    def load_model(self, probe_slice: slice, *, include_declared: bool = True) -> TileModel:
        """Return the tile's part of `effects` and of the cuts, on the device."""
        to_device, effects = self.matrix.to_device, self.effects[:, probe_slice].astype(np.float32)
        if not include_declared:
            effects[: self.declared_count] = 0
        cuts = self.protection.cuts[:, probe_slice]
        return TileModel(self._design, to_device(effects), to_device(cuts))
