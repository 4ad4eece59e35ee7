"""GMQN's default map: background and dye correction of both probe types."""

from dataclasses import dataclass

import numpy as np

from gpumeth.engine.devices import RowArrays
from gpumeth.methods.normalization.levels import ChannelLevels
from gpumeth.methods.normalization.probe_groups import ProbeDesign
from gpumeth.methods.normalization.reference import Reference
from gpumeth.store.schema import SWITCHED_CHANNEL
from gpumeth_kernels.affine import (
    FLOOR_WIDTH,
    GREEN_BACKGROUND,
    GREEN_SLOPE,
    RED_BACKGROUND,
    RED_SLOPE,
    TYPE2_OFFSET,
    compute_affine_betas,
    map_affine,
    write_switched_betas,
)
from gpumeth_kernels.arrays import Array, get_namespace

# In SDs of the reference's low component. Larger values lower the noise and shrink real effects.
_FLOOR_WIDTH_SDS, _TYPE2_OFFSET_SDS = 1.5, 1.0


@dataclass(frozen=True)
class AffineMap:
    coefficients: Array  # see `gpumeth_kernels.affine`
    design: ProbeDesign

    @classmethod
    def from_levels(
        cls, levels: ChannelLevels, design: ProbeDesign, reference: Reference, *, before_bmiq: bool
    ) -> "AffineMap":
        """Return the map that scales both colours to the reference's mean span.

        The mean avoids reproducing the reference's dye bias. An offset stabilizes weak type II
        signals but narrows their range, so it is added only `before_bmiq`, which restores it.
        """
        xp, targets = get_namespace(levels.span), (reference.green, reference.red)
        span = sum(target.bright_mean - target.dim_mean for target in targets) / 2
        background_sd = sum(target.dim_sd for target in targets) / 2
        offset = _TYPE2_OFFSET_SDS * background_sd if before_bmiq else 0.0
        coefficients = xp.empty((len(levels.span), 6), np.float32)
        coefficients[:, GREEN_SLOPE : RED_SLOPE + 1] = span / levels.span
        coefficients[:, GREEN_BACKGROUND : RED_BACKGROUND + 1] = levels.background
        coefficients[:, FLOOR_WIDTH] = _FLOOR_WIDTH_SDS * background_sd
        coefficients[:, TYPE2_OFFSET] = xp.where(levels.is_uniform, 0.0, offset)
        return cls(coefficients, design)

    def map_signals(self, layers: RowArrays) -> RowArrays:
        """Return new `meth` and `unmeth`."""
        design = self.design
        return {
            name: map_affine(layers[name], is_red, design.is_type2, self.coefficients)
            for name, is_red in (("meth", design.meth_is_red), ("unmeth", design.unmeth_is_red))
        }

    def compute_betas(self, layers: RowArrays) -> tuple[Array, Array]:
        """Return the betas of `map_signals`, and where M + U does not exceed the background."""
        probe_arrays = self.design.meth_is_red, self.design.is_type2
        signals = layers["meth"], layers["unmeth"]
        return compute_affine_betas(*signals, *probe_arrays, self.coefficients)

    def write_switched_betas(self, betas: Array, layers: RowArrays, is_masked: Array) -> None:
        """Give each probe with a switched channel its out-of-band beta, and clear `is_masked`."""
        write_switched_betas(
            (layers["oob_meth"], layers["oob_unmeth"]),
            self.design.oob_columns,
            layers["flags"],
            SWITCHED_CHANNEL,
            self.design.meth_is_red,
            self.coefficients,
            betas,
            is_masked,
        )
