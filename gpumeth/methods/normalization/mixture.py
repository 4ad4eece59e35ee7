"""Each colour's type I signals as a mixture of a low and a high Gaussian."""

from dataclasses import dataclass

import numpy as np

from gpumeth.methods.normalization.probe_groups import ProbeGroup
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.gaussian_mixture import HIGH_MEAN, LOW_MEAN, WEIGHT, fit_gaussians
from gpumeth_kernels.levels import SignalHistogram, bin_signals

MIN_SIGNAL_COUNT = 20
# The ratio of the low to the high mean is at most 0.12 on typical arrays, and at least 0.18 where
# most sites are partly methylated. Above this, the low component is signal and not background.
MAX_BACKGROUND_RATIO = 0.15


@dataclass(frozen=True)
class ChannelFit:
    histogram: SignalHistogram  # of the fitted probes; its grid spans all the colour's signals
    fit: Array  # (arrays, 5), NaN where it failed
    has_too_few_signals: Array


def fit_channel(meth: Array, unmeth: Array, probes: ProbeGroup) -> ChannelFit:
    xp = get_namespace(meth)
    histogram = bin_signals(meth, unmeth, probes.fitted, probes.genotypes)
    fit, count = fit_gaussians(histogram.binned), histogram.signal_count
    # A component with very few values describes outliers.
    weight = fit[:, WEIGHT]
    is_degenerate = xp.minimum(weight, 1 - weight) * count < xp.maximum(3, 0.005 * count)
    has_too_few_signals = count < MIN_SIGNAL_COUNT
    is_failed = has_too_few_signals | is_degenerate
    return ChannelFit(histogram, xp.where(is_failed[:, None], np.nan, fit), has_too_few_signals)


def is_low_component_signal(green: Array, red: Array) -> Array:
    """Return which arrays have, in either colour, a low component too high to be background."""
    green_high, red_high = (
        f[:, LOW_MEAN] > MAX_BACKGROUND_RATIO * f[:, HIGH_MEAN] for f in (green, red)
    )
    return green_high | red_high
