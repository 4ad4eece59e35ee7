"""Figures of an association study."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from gpumeth.cohort.matrix import BetaMatrix, hash_ids
from gpumeth.io.manifest.annotation import sort_chromosomes
from gpumeth.methods.association.base import AssociationResult
from gpumeth.methods.association.design import AssociationDesign
from gpumeth.methods.association.mixed import SimilarityMatrix
from gpumeth.reporting.plots.common import (
    BLUE,
    GREY,
    RED,
    compute_leaf_order,
    create_axes,
    escape_mathtext,
    label_axes,
    map_to_colours,
    save_figure,
)
from gpumeth.stats.multiple_testing import compute_genomic_inflation
from gpumeth.utils.identifiers import find_indices

_FDR = 0.05
_LOG_P_LABEL = "-log10 p"
_MAX_SAMPLES, _MAX_REGIONS, _FLANKING_PROBE_COUNT = 1000, 6, 10
_GRID_SIZE = 1500  # along each axis; one point is drawn for each grid cell


def _plot_points(
    axes: Axes, x: np.ndarray, y: np.ndarray, colour: str, label: str | None = None
) -> None:
    if len(x):
        x_bins, y_bins = (np.rint(_GRID_SIZE * (v - v.min()) / (np.ptp(v) or 1)) for v in (x, y))
        is_unique = ~pd.Index(x_bins * (_GRID_SIZE + 1) + y_bins).duplicated()
        axes.plot(x[is_unique], y[is_unique], ".", color=colour, markersize=4, label=label)


def manhattan(table: pd.DataFrame, title: str = "") -> Figure:
    """Plot each probe's p-value along the genome. Probes without a position come last.

    Parameters
    ----------
    table : pandas.DataFrame
        One test's results from `gpumeth.ewas`, with the columns `p`, `log10_p` and `fdr`, and
        optionally `chromosome` and `position`.
    title : str, optional
        The title of the plot.

    Returns
    -------
    Figure
        The matplotlib figure.
    """
    figure, axes = create_axes(11, 4, title, "chromosome", _LOG_P_LABEL)
    tested_rows = table.dropna(subset="p")
    points = tested_rows.reindex(columns=["chromosome", "position", "log10_p"])
    has_position = points.notna().all(axis=1).to_numpy()
    genome_length = points[has_position].groupby("chromosome")["position"].agg(np.ptp).sum() or 1
    points = points.assign(
        chromosome=points["chromosome"].astype("str").where(has_position, "chrunplaced"),
        position=np.where(
            has_position,
            points["position"],
            np.cumsum(~has_position) * genome_length / len(has_position),
        ),
    )
    start, ticks, groups = 0.0, {}, points.groupby("chromosome")
    for index, name in enumerate(sort_chromosomes(points["chromosome"])):
        rows = groups.get_group(name)
        position = rows["position"].to_numpy(float) - rows["position"].min()
        colour = GREY if index % 2 else BLUE
        _plot_points(axes, start + position, -rows["log10_p"].to_numpy(), colour)
        ticks[start + position.max() / 2] = escape_mathtext(name[3:])
        start += position.max() + genome_length / 400
    axes.set_xticks(list(ticks), list(ticks.values()), fontsize=8)
    axes.axhline(np.log10(len(tested_rows) / _FDR), color=RED, linewidth=1, label="Bonferroni 5%")
    if len(significant_log_p := tested_rows["log10_p"][tested_rows["fdr"] <= _FDR]):
        axes.axhline(
            -significant_log_p.max(), color=RED, linewidth=1, linestyle=":", label="FDR 5%"
        )
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def qq(table: pd.DataFrame, title: str = "") -> Figure:
    """Plot observed against expected p-values, with a 95% band and the inflation factor lambda.

    Parameters
    ----------
    table : pandas.DataFrame
        One test's results from `gpumeth.ewas`, with the column `log10_p`.
    title : str, optional
        The title of the plot, to which lambda is appended.

    Returns
    -------
    Figure
        The matplotlib figure.
    """
    log_p = np.sort(table["log10_p"].dropna().to_numpy())
    test_count = len(log_p)
    title = f"{title} lambda {compute_genomic_inflation(log_p * np.log(10)):.3f}".strip()
    figure, axes = create_axes(5, 5, title, f"expected {_LOG_P_LABEL}", f"observed {_LOG_P_LABEL}")
    ranks = np.unique(np.geomspace(1, test_count, 200).round())
    band = (-np.log10(special.betaincinv(ranks, test_count + 1 - ranks, q)) for q in (0.025, 0.975))
    axes.fill_between(
        -np.log10(ranks / (test_count + 1)), *band, color=GREY, alpha=0.4, linewidth=0
    )
    axes.axline((0, 0), slope=1, color=GREY, linewidth=1)
    _plot_points(axes, -np.log10(np.arange(1, test_count + 1) / (test_count + 1)), -log_p, BLUE)
    return figure


def volcano(table: pd.DataFrame, title: str = "") -> Figure:
    """Plot each probe's p-value against its effect on the beta scale.

    Parameters
    ----------
    table : pandas.DataFrame
        One test's results from `gpumeth.ewas`, with the columns `p`, `log10_p`, `fdr` and
        `effect_beta`.
    title : str, optional
        The title of the plot.

    Returns
    -------
    Figure
        The matplotlib figure.
    """
    figure, axes = create_axes(6, 5, title, "effect in beta", _LOG_P_LABEL)
    tested_rows = table.dropna(subset=["p", "effect_beta"])
    is_significant = tested_rows["fdr"] <= _FDR
    for rows, colour, label in (
        (tested_rows[~is_significant], GREY, "others"),
        (tested_rows[is_significant], RED, "FDR 5%"),
    ):
        label = f"{label}: {len(rows):,}"
        _plot_points(
            axes, rows["effect_beta"].to_numpy(), -rows["log10_p"].to_numpy(), colour, label
        )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _select_samples(design: AssociationDesign) -> np.ndarray:
    return np.argsort(hash_ids(design.ids, 0))[:_MAX_SAMPLES]


def plot_similarity_heatmap(design: AssociationDesign, source: SimilarityMatrix) -> Figure:
    """Plot the clustered similarity matrix below a colour strip of the phenotype."""
    indices = _select_samples(design)
    indices = indices[compute_leaf_order(source.get_submatrix(indices))]
    similarity, figure = source.get_submatrix(indices), Figure((7, 6.4), layout="constrained")
    strip, axes = figure.subplots(2, height_ratios=[1, 30], sharex=True)
    strip.imshow(map_to_colours(design.terms.tested[indices, 0])[None], aspect="auto")
    strip.set(title=escape_mathtext(f"Similarity, under {design.terms.labels[0]}"), yticks=[])
    limit = np.quantile(np.abs(similarity[~np.eye(len(indices), dtype=bool)]), 0.99)
    image = axes.imshow(similarity, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    axes.set(xticks=[], yticks=[], xlabel=f"{len(indices):,} samples, clustered")
    figure.colorbar(image, ax=[strip, axes])
    return figure


def save_association_plots(
    directory: Path, table: pd.DataFrame, results: list[AssociationResult]
) -> None:
    for number, result in enumerate(results, 1):
        name, has_multiple_tests = result.design.name, len(results) > 1
        test_rows = table[table["test"] == name] if has_multiple_tests else table
        slug = re.sub("[^A-Za-z0-9]+", "_", name)[:60]
        prefix = f"{number}_{slug}_" if has_multiple_tests else ""
        for plot_function in (manhattan, qq, volcano):
            save_figure(
                plot_function(test_rows, name), directory / f"{prefix}{plot_function.__name__}.png"
            )
        if result.similarity is not None and result.similarity.values.size:
            heatmap = plot_similarity_heatmap(result.design, result.similarity)
            save_figure(heatmap, directory / f"{prefix}similarity.png")


def _draw_region(
    axes: Axes, position: np.ndarray, betas: np.ndarray, design: AssociationDesign
) -> None:
    phenotype, indices = design.terms.tested[:, 0], _select_samples(design)
    levels = np.unique(phenotype)
    is_upper = phenotype > np.median(levels if len(levels) == 2 else phenotype)
    is_upper = is_upper if is_upper.any() else phenotype == levels[-1]
    for mask, colour, label in ((~is_upper, BLUE, "lower"), (is_upper, RED, "higher")):
        group_betas = betas[indices][mask[indices]]
        x = np.tile(position, len(group_betas))
        axes.plot(x, group_betas.ravel(), ".", color=colour, alpha=0.25, ms=3)
        means = pd.DataFrame(betas[mask]).mean()
        axes.plot(position, means, "o-", color=colour, markersize=4, label=label)


def plot_regions(
    observations: BetaMatrix, design: AssociationDesign, regions: pd.DataFrame, probes: pd.DataFrame
) -> Figure:
    """Plot the betas in the top regions, with means for the lower and higher phenotype groups."""
    top_regions, region_numbers = regions.head(_MAX_REGIONS), probes["region"].fillna(0).to_numpy()
    windows = []
    for number in top_regions.index:
        member_indices = np.flatnonzero(region_numbers == number)
        start = max(member_indices[0] - _FLANKING_PROBE_COUNT, 0)
        window = probes.iloc[start : member_indices[-1] + _FLANKING_PROBE_COUNT + 1]
        windows.append(window[window["cluster"] == probes["cluster"].iloc[member_indices[0]]])
    ids = pd.concat(windows).index.unique()
    betas = pd.DataFrame(
        observations.read_probes(find_indices(observations.probes.index, ids)), columns=ids
    )
    row_count = -(-len(top_regions) // 2)
    figure = Figure((11, 3.2 * row_count), layout="constrained")
    for index, (window, (_, region)) in enumerate(
        zip(windows, top_regions.iterrows(), strict=True)
    ):
        title = "{chromosome}:{start:,}-{end:,}, FWER {fwer:.2g}".format_map(region)
        axes = label_axes(figure.add_subplot(row_count, 2, index + 1), title, "", "beta")
        axes.axvspan(region["start"] - 1, region["end"] + 1, color=GREY, alpha=0.25)
        _draw_region(
            axes, window["position"].to_numpy(float), betas[window.index].to_numpy(), design
        )
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params("x", nbins=4)
    handles = figure.axes[0].get_legend_handles_labels()[0]
    title = escape_mathtext(design.terms.labels[0])
    figure.legend(handles=handles, title=title, loc="outside upper center", ncols=2, frameon=False)
    return figure
