"""Gaussian mixture quantile normalization (Xiong et al. 2022) of type I signals."""

from dataclasses import astuple, dataclass
from types import ModuleType

import numpy as np

from gpumeth.methods.normalization.mixture import ChannelFit, fit_channel, is_low_component_signal
from gpumeth.methods.normalization.probe_groups import ProbeDesign
from gpumeth.methods.normalization.reference import MixtureComponents, Reference
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.gaussian_mixture import (
    HIGH_MEAN,
    fit_gaussians,
    map_by_class,
    match_quantiles,
)
from gpumeth_kernels.lookup import apply_lookup_table
from gpumeth_kernels.signals import floor_at_min_positive

MAP_NAMES = ("monotone", "published", "line", "scale", "affine", "affine-uniform")


@dataclass(frozen=True)
class MappedSignals:
    meth: Array
    unmeth: Array
    green: ChannelFit
    red: ChannelFit
    map_index: Array  # each array's index in `MAP_NAMES`


def _to_array(xp: ModuleType, components: MixtureComponents) -> Array:
    return xp.asarray(np.array(astuple(components), np.float64))


def _compute_linear_map(
    channel: ChannelFit, background: Array, has_background: Array, target: MixtureComponents
) -> Array:
    """Return the fallback lookup table, for arrays whose low component is not background."""
    xp = get_namespace(background)
    signal = channel.histogram.grid.get_edges()
    scaled = signal * (target.bright_mean / channel.fit[:, HIGH_MEAN, None])
    baseline = background[:, :1]
    high_mean = fit_gaussians(channel.histogram.binned, background)[:, HIGH_MEAN, None]
    span = xp.where(high_mean > baseline, high_mean - baseline, np.nan)
    slope = (target.bright_mean - target.dim_mean) / span
    return xp.where(has_background[:, None], target.dim_mean + slope * (signal - baseline), scaled)


def apply_monotone_map(
    meth: Array, unmeth: Array, background: Array, design: ProbeDesign, reference: Reference
) -> MappedSignals:
    """Match quantiles. `background` is (arrays, colour, [median, SD]) of out-of-band signals."""
    xp = get_namespace(meth)
    green, red = (fit_channel(meth, unmeth, probes) for probes in design.channels)
    uses_fallback = is_low_component_signal(green.fit, red.fit)
    has_background = (background[:, :, 1] > 0).all(axis=1)
    has_fallback = bool(uses_fallback.any())
    meth, unmeth = meth.copy(), unmeth.copy()
    for colour, (channel, target) in enumerate(((green, reference.green), (red, reference.red))):
        grid = channel.histogram.grid
        table = match_quantiles(grid.get_edges(), channel.fit, _to_array(xp, target))
        if has_fallback:
            linear = _compute_linear_map(channel, background[:, colour], has_background, target)
            table = xp.where(uses_fallback[:, None], linear, table)
            channel.fit[:] = xp.where(xp.isnan(table[:, :1]), np.nan, channel.fit)
        table = xp.maximum(table, 1.0)
        for signals in (meth, unmeth):
            apply_lookup_table(signals, design.channels[colour].columns, grid, table)
    fallback_index = xp.where(has_background, MAP_NAMES.index("line"), MAP_NAMES.index("scale"))
    map_index = xp.where(uses_fallback, fallback_index, MAP_NAMES.index("monotone"))
    return MappedSignals(meth, unmeth, green, red, map_index)


def apply_published_map(
    meth: Array, unmeth: Array, design: ProbeDesign, reference: Reference
) -> MappedSignals:
    """Apply the R package's linear map for each signal class, then its floor and rounding."""
    xp = get_namespace(meth)
    green, red = (fit_channel(meth, unmeth, probes) for probes in design.channels)
    meth, unmeth = meth.copy(), unmeth.copy()
    for signals in (meth, unmeth):
        map_by_class(signals, design.green.columns, green.fit, _to_array(xp, reference.green))
        map_by_class(signals, design.red.columns, red.fit, _to_array(xp, reference.red))
        floor_at_min_positive(signals, design.is_genotype)
        xp.rint(signals, out=signals)
    return MappedSignals(meth, unmeth, green, red, xp.full(len(meth), MAP_NAMES.index("published")))
