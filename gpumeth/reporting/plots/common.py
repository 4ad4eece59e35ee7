"""Colours and helpers shared by all figures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.cluster import hierarchy

from gpumeth.utils.filesystem import open_atomic

BLUE, GREEN, GREY, RED = "#33608c", "#2e8555", "#9aa5b1", "#c8452d"
_MAX_CATEGORIES, _MAX_TICK_LABELS = 10, 30
_WIDTH_INCHES, _MARGIN_INCHES = 10, 0.4


def escape_mathtext(text: object) -> str:
    """Escape `$`, so that matplotlib does not parse `text` as mathtext."""
    return str(text).replace("$", r"\$")


def create_axes(
    width: float, height: float, title: str, x_label: str, y_label: str
) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, label_axes(figure.subplots(), title, x_label, y_label)


def create_subplots(
    row_count: int,
    column_count: int,
    height: float,
    *,
    left: float = 0.8,
    bottom: float = 0.6,
    width_ratios: Sequence[float] | None = None,
) -> tuple[Figure, list[Axes]]:
    """Create a grid with fixed margins in inches. Automatic layout would double the render time."""
    figure = Figure((_WIDTH_INCHES, height))
    margins = {"left": left / _WIDTH_INCHES, "right": 0.95, "bottom": bottom / height}
    grid = figure.add_gridspec(
        row_count,
        column_count,
        top=1 - _MARGIN_INCHES / height,
        hspace=0.4,
        width_ratios=width_ratios,
        **margins,
    )
    return figure, [figure.add_subplot(grid[index]) for index in range(row_count * column_count)]


def plot_by_group(
    axes: Axes, groups: pd.Series, values: pd.Series, colour: str, offset: float = 0
) -> pd.Index:
    """Plot `values` and their median for each group, and return the sorted group names."""
    codes, names = pd.factorize(groups, sort=True)
    dot_size, dash_size = 4 if len(codes) < 600 else 1.5, min(300 / len(names), 12)
    axes.plot(codes + offset, values, ".", color=colour, alpha=0.5, markersize=dot_size)
    medians = values.groupby(codes).median()
    axes.plot(np.arange(len(names)) + offset, medians, "_", color=colour, markersize=dash_size)
    axes.set_xlim(-0.6, len(names) - 0.4)
    return names


def set_group_ticks(axes: Axes, names: pd.Index, x_label: str) -> None:
    """Label the x axis with up to `_MAX_TICK_LABELS` evenly spaced `names`."""
    ticks = range(0, len(names), -(-len(names) // _MAX_TICK_LABELS))
    labels = [escape_mathtext(names[index])[-12:] for index in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize=7)
    axes.set_xlabel(escape_mathtext(x_label), labelpad=2)


def label_axes(axes: Axes, title: str, x_label: str, y_label: str) -> Axes:
    axes.set(
        title=escape_mathtext(title),
        xlabel=escape_mathtext(x_label),
        ylabel=escape_mathtext(y_label),
    )
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def map_to_colours(values: np.ndarray) -> np.ndarray:
    """Return categorical colours for up to `_MAX_CATEGORIES` distinct values, else a gradient."""
    unique_values, codes = np.unique(values, return_inverse=True)
    if len(unique_values) <= _MAX_CATEGORIES:
        return colormaps["tab10"](codes)
    return colormaps["viridis"](codes / (len(unique_values) - 1))


def compute_leaf_order(rows: np.ndarray) -> np.ndarray:
    if len(rows) < 2:
        return np.arange(1)
    return hierarchy.leaves_list(hierarchy.linkage(rows, "average"))


def save_figure(figure: Figure, path: Path) -> None:
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
