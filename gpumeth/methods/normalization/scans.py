"""The signals of a partition's arrays, as a normalization step receives them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from gpumeth.methods.normalization.failure_codes import NormalizationError
from gpumeth.methods.normalization.probe_groups import ProbeDesign, ProbeGroup
from gpumeth.registry import Arguments
from gpumeth_kernels.arrays import Array

Fit = TypeVar("Fit")


@dataclass(frozen=True)
class Scans:
    """One row for each array. The steps change `meth` and `unmeth` in place.

    A step summarizes all rows on the device, fits each on the host, and maps all on the device.
    """

    meth: Array
    unmeth: Array
    out_of_band: tuple[Array, ...]  # of the methylated and unmethylated beads
    controls: np.ndarray  # (arrays, colour, control), on the host
    failure_codes: np.ndarray  # on the host
    options: Arguments = field(default_factory=dict)  # the values of `StepOptions`

    @property
    def signals(self) -> tuple[Array, Array]:
        return self.meth, self.unmeth

    def get_channel_signals(
        self, colour: int, design: ProbeDesign
    ) -> list[tuple[Array, ProbeGroup]]:
        type1 = design.channels[colour]
        return [(self.meth, type1), (self.unmeth, type1), (self.signals[colour], design.type2)]

    def get_control_values(self, row: int, colour: int, indices: np.ndarray) -> np.ndarray:
        """Return the signals of the controls at `indices`, omitting NaN."""
        values = self.controls[row, colour, indices]
        return values[~np.isnan(values)]

    def fit_arrays(self, fit_row: Callable[[int], Fit]) -> dict[int, Fit]:
        """Return the fit of each row that has not failed. A `NormalizationError` fails its row."""
        fits = {}
        for row in np.flatnonzero(self.failure_codes == 0).tolist():
            try:
                fits[row] = fit_row(row)
            except NormalizationError as error:
                self.failure_codes[row] = error.failure.code
        return fits
