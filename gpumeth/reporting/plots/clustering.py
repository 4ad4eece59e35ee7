"""Figures of clusters and embeddings."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gpumeth.cohort.matrix import hash_ids
from gpumeth.reporting.plots.common import BLUE, compute_leaf_order, create_axes, escape_mathtext
from gpumeth.utils.type_inference import as_text

_MAX_HEATMAP_SIZE = 1000
_MAX_LEGEND_ENTRIES = 12
_MISSING_COLOUR = (0.85, 0.85, 0.85, 1.0)


def _assign_colours(values: pd.Series) -> tuple[np.ndarray, list[Patch]]:
    """Return an RGBA colour for each of `values`, and the legend handles."""
    if values.dtype.kind in "fiu" and values.nunique() > _MAX_LEGEND_ENTRIES:
        low, high = values.min(), values.max()
        colours = colormaps["viridis"]((values.to_numpy(float) - low) / (high - low))
        legend_colours = {
            f"{low + s * (high - low):.3g}": colormaps["viridis"](s) for s in (0.0, 0.5, 1.0)
        }
    else:
        codes, names = pd.factorize(as_text(values), sort=True)
        palette = np.array(
            [colormaps["tab20"](2 * (n % 10) + n // 10 % 2) for n in range(len(names))]
        )
        colours, legend_colours = palette[codes], dict(zip(names, palette, strict=True))
    colours[(as_text(values) == "").to_numpy()] = _MISSING_COLOUR
    legend = [
        Patch(color=colour, label=escape_mathtext(name)[:30])
        for name, colour in legend_colours.items()
        if name
    ]
    if len(legend) > _MAX_LEGEND_ENTRIES:
        legend[_MAX_LEGEND_ENTRIES:] = [
            Patch(alpha=0, label=f"and {len(legend) - _MAX_LEGEND_ENTRIES} more")
        ]
    return colours, legend


def plot_cluster_heatmap(betas: pd.DataFrame, annotations: pd.DataFrame) -> Figure:
    """Plot `betas` (samples by probes), grouped by the cluster in column 0 of `annotations`."""
    betas = betas.iloc[np.argsort(hash_ids(betas.index, 0))[:_MAX_HEATMAP_SIZE]]
    betas = betas[betas.std().nlargest(_MAX_HEATMAP_SIZE).index].dropna(axis=1, how="all")
    imputed_betas, annotations = betas.fillna(betas.mean()).to_numpy(), annotations.loc[betas.index]
    codes = pd.factorize(annotations.iloc[:, 0], sort=True)[0]
    cluster_rows = (np.flatnonzero(codes == code) for code in range(codes.max() + 1))
    order = np.concatenate([rows[compute_leaf_order(imputed_betas[rows])] for rows in cluster_rows])
    figure = Figure((11, 7 + 0.25 * annotations.shape[1]), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=[6, 1])
    heatmap_panel, legend_panel = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    *strips, axes = heatmap_panel.subplots(
        annotations.shape[1] + 1, height_ratios=[*[1] * annotations.shape[1], 28]
    )
    handles = []
    for strip, (name, values) in zip(strips, annotations.items(), strict=True):
        colours, legend = _assign_colours(values)
        strip.imshow(colours[order][None], aspect="auto", interpolation="nearest")
        strip.set(xticks=[], yticks=[0], yticklabels=[escape_mathtext(name)])
        handles += [Patch(alpha=0, label=f"{escape_mathtext(name)}:"), *legend]
    sorted_betas = betas.to_numpy()[order][:, compute_leaf_order(imputed_betas.T)].T
    image = axes.imshow(sorted_betas, "RdYlBu_r", vmin=0, vmax=1, aspect="auto")
    axes.set(
        xticks=[],
        yticks=[],
        xlabel=f"{len(order):,} samples",
        ylabel=f"{len(sorted_betas):,} probes",
    )
    heatmap_panel.colorbar(image, ax=[*strips, axes], label="beta", shrink=0.4)
    legend_panel.legend(handles=handles, loc="upper left", frameon=False, fontsize=8)
    return figure


def plot_embedding(table: pd.DataFrame, values: pd.Series | None) -> Figure:
    variance_ratios = table.attrs.get("variance_explained")
    x_label, y_label = (
        f"{name} ({variance_ratios[n]:.1%})" if variance_ratios else name
        for n, name in enumerate(table.columns[:2])
    )
    figure, axes = create_axes(7, 5.5, "", x_label, y_label)
    colours, legend = (None, []) if values is None else _assign_colours(values)
    marker_size = np.clip(5000 / len(table), 3, 30)
    x, y = table.iloc[:, 0], table.iloc[:, 1]
    axes.scatter(x, y, marker_size, BLUE if colours is None else colours, linewidths=0)
    if values is not None:
        title = escape_mathtext(values.name)
        figure.legend(handles=legend, title=title, loc="outside right upper", frameon=False)
    return figure
