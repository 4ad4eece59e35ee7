"""Each colour's background and signal levels, estimated from its type I signals alone."""

from dataclasses import dataclass

from gpumeth.methods.normalization.mixture import ChannelFit, fit_channel
from gpumeth.methods.normalization.probe_groups import ProbeDesign
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.levels import compute_levels


@dataclass(frozen=True)
class ChannelLevels:
    """Signal levels. The last three fields have shape (arrays, colour); NaN where a fit failed."""

    green: ChannelFit
    red: ChannelFit
    is_uniform: Array  # all sites are methylated to a similar degree, as in a titration standard
    background: Array
    span: Array  # from the background to the mean of the high signals
    detection_limits: Array  # also NaN where the low signals are not background


def estimate_levels(meth: Array, unmeth: Array, design: ProbeDesign) -> ChannelLevels:
    green, red = (fit_channel(meth, unmeth, probes) for probes in design.channels)
    levels = compute_levels(green.histogram, green.fit, red.histogram, red.fit)
    return ChannelLevels(green, red, *levels)
