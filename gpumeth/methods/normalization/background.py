"""The out-of-band background and the dye levels, which noob and ENmix both use."""

from functools import cached_property

import numpy as np

from gpumeth.methods.normalization.distribution import Distributions
from gpumeth.methods.normalization.failure_codes import FailureCode, NormalizationError
from gpumeth.methods.normalization.platform_layout import GREEN, RED, PlatformLayout
from gpumeth.methods.normalization.scans import Scans

# The maximum that a scanner reports.
MAX_SIGNAL = 65_535.0
# Bound normalization controls have 3 to 50 times the signal of the negative controls.
_MIN_CONTROL_RATIO = 2.0
# Lower quantiles depend on each colour's fraction of weak probes, which differs on the mouse array.
_HIGH_QUANTILES = np.linspace(0.8, 0.98, 19)


def compute_oob_distributions(scans: Scans, layout: PlatformLayout) -> list[Distributions]:
    """Return the distributions of the green and of the red out-of-band signals."""
    return [
        Distributions.from_signals(
            *((signals, columns) for signals in scans.out_of_band),
            failure=FailureCode.NO_BACKGROUND,
        )
        for columns in layout.oob_columns
    ]


class DyeSignals:
    """Signals that would be equal in both colours without dye bias. Use it before mapping any."""

    def __init__(self, scans: Scans, layout: PlatformLayout) -> None:
        self._scans, self._layout = scans, layout

    @cached_property
    def _type1_distributions(self) -> list[Distributions]:
        return [
            Distributions.from_signals(
                *((signals, probes.fitted) for signals in self._scans.signals)
            )
            for probes in self._layout.design.channels
        ]

    def _get_controls(self, row: int, colour: int) -> np.ndarray:
        indices = self._layout.normalization_controls[colour]
        return self._scans.get_control_values(row, colour, indices)

    def has_unbound_controls(self, row: int) -> bool:
        """Return whether normalization controls read background, as human ones do on mouse DNA."""
        for colour in (GREEN, RED):
            controls = self._get_controls(row, colour)
            negatives = self._scans.get_control_values(row, colour, self._layout.negative_controls)
            if not (len(controls) and len(negatives)):
                return False
            if np.median(controls) >= _MIN_CONTROL_RATIO * np.median(negatives):
                return False
        return True

    def get_values(self, row: int, colour: int) -> np.ndarray:
        """Return the normalization controls or, if those are unbound, upper type I quantiles."""
        if self.has_unbound_controls(row):
            return self._type1_distributions[colour][row].compute_quantiles(_HIGH_QUANTILES)
        values = self._get_controls(row, colour)
        if not values.sum() > 0:
            raise NormalizationError(FailureCode.NO_CONTROLS)
        return values
