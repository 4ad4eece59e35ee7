"""Figures of betas, signals and controls. Each returns None if its data are unavailable."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from gpumeth.io.manifest.model import ProbeCode
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.quality_control.controls import LIMITS
from gpumeth.reporting.data import ReportData
from gpumeth.reporting.plots.common import (
    BLUE,
    GREEN,
    RED,
    create_subplots,
    label_axes,
    plot_by_group,
    set_group_ticks,
)
from gpumeth.store.schema import COLOURS, MIXTURE_PARAMETERS
from gpumeth.utils.type_inference import as_text
from gpumeth_kernels.grids import create_uniform_grid
from gpumeth_kernels.histogram import compute_histogram
from gpumeth_kernels.moments import compute_moments

_MAX_CURVES, _BIN_COUNT = 100, 50
_SIGNAL_LAYERS = ("meth", "unmeth")
_CHANNEL_COLOURS = {"green": GREEN, "red": RED}


def _plot_curves(axes: Axes, x: np.ndarray, rows: np.ndarray, colour: str, label: str) -> None:
    lines = np.stack(np.broadcast_arrays(x, rows), axis=-1)
    alpha = float(np.clip(6 / max(len(rows), 1), 0.15, 0.7))
    axes.add_collection(LineCollection(list(lines), colors=colour, linewidths=0.8, alpha=alpha))
    axes.plot([], [], color=colour, label=label)
    axes.autoscale_view()


def _get_curve_slice(sample_count: int) -> slice:
    return slice(None, None, -(-max(sample_count, 1) // _MAX_CURVES))


def beta_densities(data: ReportData) -> Figure | None:
    """Plot a beta density for each array and probe type, before and after normalization."""
    if not len(data.columns):
        return None
    layer_names = list(dict.fromkeys(["beta_raw", data.layer]))
    codes = data.probes.get("probe_code")
    probe_types = [("all probes", BLUE, np.ones(len(data.probes), bool))]
    if codes is not None:
        bits = ("type I", BLUE, ProbeCode.TYPE_I), ("type II", RED, ProbeCode.TYPE_II)
        probe_types = [(name, colour, codes.to_numpy() & bit > 0) for name, colour, bit in bits]
    figure, subplots = create_subplots(1, len(layer_names), 3.2)
    for axes, name in zip(subplots, layer_names, strict=True):
        betas = data.read_values(name)[_get_curve_slice(len(data.columns))]
        grid = create_uniform_grid(betas, 0, 1, _BIN_COUNT)
        for label, colour, mask in probe_types:
            if not mask.any():
                continue
            counts = compute_histogram(np.ascontiguousarray(betas[:, mask].clip(0, 1)), grid)[:, 0]
            density = _BIN_COUNT * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
            _plot_curves(axes, (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT, density, colour, label)
        label_axes(axes, name, "beta", "density").legend(loc="upper center", frameon=False)
    return figure


def _compute_mixture_density(sqrt_signal: np.ndarray, fits: np.ndarray) -> np.ndarray:
    """Return the mixture density on the square-root scale, where both components are visible."""
    weight, low_mean, low_sd, high_mean, high_sd = fits.T[..., None]
    components = (weight, low_mean, low_sd), (1 - weight, high_mean, high_sd)
    density = sum(
        w / sd * np.exp(-0.5 * ((sqrt_signal**2 - mean) / sd) ** 2) for w, mean, sd in components
    )
    return density * 2 * sqrt_signal / np.sqrt(2 * np.pi)


def signal_mixtures(data: ReportData) -> Figure | None:
    """Plot the mixture that GMQN fitted to each array's type I signals, and the reference."""
    gmqn_layers = [
        name for name in data.store.get_lineage(data.layer) if f"{name}_map" in data.samples
    ]
    if not gmqn_layers:
        return None
    provenance = data.store.metadata.layers[gmqn_layers[0]].provenance
    reference = NormalizationConfig.from_json(provenance).reference
    figure, subplots = create_subplots(1, 2, 3.2)
    for axes, colour in zip(subplots, COLOURS, strict=True):
        names = [f"{gmqn_layers[0]}_{colour}_{name}" for name in MIXTURE_PARAMETERS]
        fits = data.samples[names].dropna().to_numpy(float)
        if not len(fits):
            return None
        ranks = np.unique(np.linspace(0, len(fits) - 1, _MAX_CURVES).astype(int))
        fits = fits[np.argsort(fits[:, 3])][ranks]
        reference_fit = np.array([[fits[:, 0].mean(), *vars(getattr(reference, colour)).values()]])
        all_fits = np.vstack([fits, reference_fit])
        sqrt_signal = np.linspace(0, np.sqrt((all_fits[:, 3] + 3 * all_fits[:, 4]).max()), 200)
        densities = _compute_mixture_density(sqrt_signal, all_fits)
        _plot_curves(axes, sqrt_signal, densities[:-1], _CHANNEL_COLOURS[colour], "arrays")
        axes.plot(sqrt_signal, densities[-1], "k--", linewidth=1.2, label="reference")
        label_axes(axes, colour, "square root of the signal", "density")
        axes.legend(loc="upper right", frameon=False)
    return figure


def _get_slides(table: pd.DataFrame) -> pd.Series:
    return as_text(table["slide"]) if "slide" in table else pd.Series("", table.index, name="slide")


def controls_by_slide(data: ReportData) -> Figure | None:
    """Plot the ratio of each control metric to its limit, as the minimum over each slide."""
    table = data.imported_samples
    ratios = pd.DataFrame(
        {name: table.get(f"qc_control_{name}", np.nan) / limit for name, limit in LIMITS.items()},
        table.index,
    )
    min_ratios = ratios.dropna(axis=1, how="all").groupby(_get_slides(table)).min()
    if min_ratios.empty:
        return None
    figure, (axes,) = create_subplots(1, 1, 1.5 + 0.2 * min_ratios.shape[1], left=2.3, bottom=1.0)
    log_ratios = np.log2(min_ratios.to_numpy(float).clip(1e-3)).T
    norm = TwoSlopeNorm(0, -1, 10)
    image = axes.imshow(log_ratios, "RdBu", norm, aspect="auto", interpolation="nearest")
    axes.set_yticks(
        range(len(log_ratios)), [name.replace("_", " ") for name in min_ratios.columns], fontsize=8
    )
    set_group_ticks(axes, min_ratios.index, "slide")
    figure.colorbar(image, label="log2 of the metric over its limit", fraction=0.04, pad=0.02)
    return figure


def signals_by_place(data: ReportData) -> Figure | None:
    """Plot each array's mean green and red signal by slide, row and column."""
    table, codes = data.plotted_samples, data.probes.get("probe_code")
    if codes is None or not data.store.get_coverage("meth")[data.columns].any():
        return None
    signals = {}
    for colour, bit, type_ii_layer in zip(
        COLOURS, (ProbeCode.GREEN, ProbeCode.RED), _SIGNAL_LAYERS, strict=True
    ):
        # A type II probe has its methylated signal in green, and the other in red.
        bits_by_layer = {
            name: bit | ProbeCode.TYPE_II if name == type_ii_layer else bit
            for name in _SIGNAL_LAYERS
        }
        parts = [
            data.read_values(name)[:, codes.to_numpy() & bits > 0]
            for name, bits in bits_by_layer.items()
        ]
        signals[colour] = pd.Series(
            compute_moments(np.ascontiguousarray(np.hstack(parts))).mean, table.index
        )
    position = as_text(table["position"]) if "position" in table else pd.Series("", table.index)
    coordinates = position.str.extract(r"^(?P<row>R\d\d|[A-L]$)(?P<column>C\d\d)?")
    coordinates = coordinates.dropna(axis=1, how="all")
    groupings = {"slide": _get_slides(table), **dict(coordinates.fillna("").items())}
    figure, subplots = create_subplots(
        1, len(groupings), 3.8, bottom=1.1, width_ratios=[6, 2, 1][: len(groupings)]
    )
    for axes, (name, groups) in zip(subplots, groupings.items(), strict=True):
        for offset, (colour, values) in zip((-0.18, 0.18), signals.items(), strict=True):
            names = plot_by_group(axes, groups, values, _CHANNEL_COLOURS[colour], offset)
        label_axes(axes, "", "", "mean signal" if name == "slide" else "")
        set_group_ticks(axes, names, str(name))
        axes.set_ylim(0, subplots[0].get_ylim()[1])
        axes.tick_params(labelleft=name == "slide")
    return figure
