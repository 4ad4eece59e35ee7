"""GenomeStudio's scaling by controls and background subtraction, as minfi describes them."""

import numpy as np

from gpumeth.methods.normalization.background import DyeSignals
from gpumeth.methods.normalization.base import MeanTargetFitter
from gpumeth.methods.normalization.failure_codes import FailureCode, NormalizationError
from gpumeth.methods.normalization.platform_layout import GREEN, RED, PlatformLayout
from gpumeth.methods.normalization.scans import Scans
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.interpolation import interpolate_columns

Fitter = MeanTargetFitter

# The 5th percentile on the 450K array. With few controls, this rank would be near the maximum.
_BACKGROUND_RANK, _MIN_NEGATIVE_COUNT = 30, 100
_SIGNAL_UPPER_BOUND = 2.0**24


def _fit_control_levels(scans: Scans, layout: PlatformLayout) -> dict[int, np.ndarray]:
    """Return each array's (colour, [level of the normalization controls, background])."""
    dye_signals = DyeSignals(scans, layout)

    def compute_levels(row: int, colour: int) -> tuple[float, float]:
        negatives = np.sort(scans.get_control_values(row, colour, layout.negative_controls))
        if not len(negatives):
            raise NormalizationError(FailureCode.NO_CONTROLS)
        rank = _BACKGROUND_RANK if len(negatives) >= _MIN_NEGATIVE_COUNT else len(negatives) // 20
        level = dye_signals.get_values(row, colour).mean()
        if not level > negatives[rank]:
            raise NormalizationError(FailureCode.NO_CONTROLS)
        return level, negatives[rank]

    return scans.fit_arrays(lambda row: np.array([compute_levels(row, c) for c in (GREEN, RED)]))


def get_summary_length(layout: PlatformLayout) -> int:
    return 1


def compute_summary(scans: Scans, layout: PlatformLayout, summaries: Array) -> None:
    means = np.zeros(summaries.shape, np.float32)
    for row, levels in _fit_control_levels(scans, layout).items():
        means[row] = levels[:, 0].mean()
    summaries[:] = get_namespace(summaries).asarray(means)


def correct_signals(scans: Scans, layout: PlatformLayout, target: np.ndarray) -> None:
    fits = _fit_control_levels(scans, layout)
    for colour in (GREEN, RED):
        lines = {}
        for row, levels in fits.items():
            level, background = levels[colour]
            endpoints = np.array([background, _SIGNAL_UPPER_BOUND])
            lines[row] = endpoints, (endpoints - background) * target[0] / level
        for signals, probes in scans.get_channel_signals(colour, layout.design):
            interpolate_columns(signals, probes.columns, lines)
