"""Normal-exponential correction by out-of-band signals (Triche et al. 2013), as minfi runs it."""

from dataclasses import dataclass, replace

import numpy as np

from gpumeth.methods.normalization.background import (
    MAX_SIGNAL,
    DyeSignals,
    compute_oob_distributions,
)
from gpumeth.methods.normalization.distribution import Distributions, apply_curves
from gpumeth.methods.normalization.failure_codes import FailureCode
from gpumeth.methods.normalization.platform_layout import GREEN, RED, PlatformLayout
from gpumeth.methods.normalization.scans import Scans

_OFFSET = 15
_MIN_SIGNAL_MEAN = 10


@dataclass(frozen=True)
class _Convolution:
    """An exponential signal plus a normal background."""

    mean: float
    sd: float
    signal_mean: float
    max_signal: float
    gain: float = 1.0
    offset: float = _OFFSET

    def __call__(self, observed: np.ndarray) -> np.ndarray:
        """Return the expected true signal."""
        from scipy.special import erfcx

        z = (observed - self.mean) / self.sd - self.sd / self.signal_mean
        hazard = np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))
        return self.gain * (self.sd * (z + hazard) + self.offset)


def correct_signals(scans: Scans, layout: PlatformLayout) -> None:
    """Correct the background, then scale red to green by the controls (Fortin et al. 2017)."""
    channels = [scans.get_channel_signals(colour, layout.design) for colour in (GREEN, RED)]
    out_of_band, dye_signals = compute_oob_distributions(scans, layout), DyeSignals(scans, layout)
    in_band = [
        Distributions.from_signals(*((signals, probes.fitted) for signals, probes in channel))
        for channel in channels
    ]

    def fit_convolution(row: int, colour: int) -> _Convolution:
        mean, sd = out_of_band[colour][row].estimate_huber(FailureCode.NO_BACKGROUND)
        observed = in_band[colour][row].clip_below(1)
        signal_mean = max(observed.estimate_huber()[0] - mean, _MIN_SIGNAL_MEAN)
        return _Convolution(mean, sd, signal_mean, max(observed.values[-1], MAX_SIGNAL))

    def fit_array(row: int) -> tuple[_Convolution, _Convolution]:
        fits = [fit_convolution(row, colour) for colour in (GREEN, RED)]
        green, red = (fits[c](dye_signals.get_values(row, c)).mean() for c in (GREEN, RED))
        gain = green / red
        # With usable controls the offset is scaled as in minfi, although that biases weak probes.
        offset = _OFFSET / gain if dye_signals.has_unbound_controls(row) else _OFFSET
        return fits[GREEN], replace(fits[RED], gain=gain, offset=offset)

    fits = scans.fit_arrays(fit_array)
    for colour, channel in enumerate(channels):
        curves = {row: (fit[colour], fit[colour].max_signal) for row, fit in fits.items()}
        apply_curves([(signals, probes.columns) for signals, probes in channel], curves)
