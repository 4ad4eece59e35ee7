"""Markdown tables and small plots."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

COLOURS = colormaps["tab10"].colors


def _format_cell(value: object, digits: int) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.{digits}f}"
    return str(value)


def print_table(title: str, table: pd.DataFrame, paper_claim: str = "", digits: int = 2) -> None:
    header = [", ".join(filter(None, table.index.names)), *table.columns]
    print(f"{title}\n")
    for row in (header, ["---"] * len(header), *table.itertuples(name=None)):
        print("| " + " | ".join(_format_cell(value, digits) for value in row) + " |")
    print(f"\nThe paper: {paper_claim}\n" if paper_claim else "", flush=True)


def pivot_means(scores: pd.DataFrame, value: str, rows: object, columns: object) -> pd.DataFrame:
    """Return the means of `value`, with rows and columns in order of appearance."""
    return scores.pivot_table(value, rows, columns, sort=False)


def combine_tables(first: pd.DataFrame, second: pd.DataFrame, template: str) -> pd.DataFrame:
    """Return a table with each pair of values formatted by `template`."""
    combined = first.astype(object).combine(second, lambda a, b: a.combine(b, template.format))
    return combined[first.columns].loc[first.index]


def create_grid(
    row_count: int, column_count: int, **subplot_options: object
) -> tuple[Figure, np.ndarray]:
    figure = Figure((2.5 * column_count + 1.8, 2.2 * row_count + 0.4), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False, **subplot_options)
    for axes in panels.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def save_figure(figure: Figure, path: Path) -> None:
    """Save with the first panel's legend, in 256 colours to keep the documentation small."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside right center", frameon=False)
    figure.savefig(buffer := io.BytesIO(), dpi=90)
    image = Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    image.save(path, optimize=True)
    print(f"Plot: {path}\n")
