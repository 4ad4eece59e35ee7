"""Figures of batch effects (Ross et al. 2022). Each returns None if its data are unavailable."""

import pandas as pd
from matplotlib.figure import Figure

from gpumeth.io.manifest.model import ProbeCode
from gpumeth.methods.batch_correction.audit import (
    ERRONEOUS,
    LVR_LIMIT,
    NEITHER,
    SHIFT_LIMIT,
    SUSCEPTIBLE,
    compute_correction_levels,
)
from gpumeth.methods.latent_factors.associations import compute_factor_associations
from gpumeth.reporting.data import ReportData
from gpumeth.reporting.plots.clustering import plot_embedding
from gpumeth.reporting.plots.common import (
    BLUE,
    GREY,
    RED,
    create_subplots,
    escape_mathtext,
    label_axes,
    plot_by_group,
    set_group_ticks,
)
from gpumeth.stats.formula import find_missing_in_column

_DEFAULT_PROBE_COUNT = 3
_SIGNIFICANCE_LEVEL = 1e-3


def pca(data: ReportData, colour: str | None = None) -> Figure | None:
    """Plot the samples on the first two principal components of the most variable probes."""
    if colour:
        find_missing_in_column(data.plotted_samples, colour, "colour")
    if data.components is None:
        return None
    return plot_embedding(data.components, data.plotted_samples[colour] if colour else None)


def compute_component_r_squared(data: ReportData) -> pd.DataFrame:
    """Return adjusted R squared as sample columns by components, with 0 where not significant."""
    if data.components is None or data.variables.empty:
        return pd.DataFrame()
    statistics = compute_factor_associations(data.components, data.variables)
    is_significant = statistics["p"] < _SIGNIFICANCE_LEVEL
    statistics["explained"] = statistics["adjusted_r_squared"].where(is_significant, 0)
    table = statistics.reset_index().pivot(index="column", columns="factor", values="explained")
    return table.reindex([name for name in data.variables if name in table.index])


def components_against_variables(data: ReportData) -> Figure | None:
    """Plot the fraction of each principal component's variance that each sample column explains."""
    if (r_squared := compute_component_r_squared(data)).empty or data.components is None:
        return None
    figure, (axes,) = create_subplots(1, 1, 1.1 + 0.26 * len(r_squared), left=2.0)
    image = axes.imshow(r_squared.to_numpy(float), "Reds", vmin=0, vmax=1, aspect="auto")
    variance_ratios = data.components.attrs["variance_explained"]
    axes.set_xticks(
        range(len(variance_ratios)),
        [f"{n}\n{s:.0%}" for n, s in zip(r_squared.columns, variance_ratios, strict=True)],
    )
    axes.set_yticks(range(len(r_squared)), [escape_mathtext(name)[:24] for name in r_squared.index])
    figure.colorbar(image, label="adjusted R²", fraction=0.04, pad=0.02, aspect=8)
    return figure


def correction_shares(data: ReportData) -> Figure | None:
    """Plot the fractions of probes whose maximum correction difference is low, moderate or high."""
    if data.correction is None or data.correction.probe_metrics.empty:
        return None
    differences = data.correction.probe_metrics["max_difference"]
    codes = data.probes.get("probe_code")
    groups = {"all probes": differences}
    for name, bit in (("type I", ProbeCode.TYPE_I), ("type II", ProbeCode.TYPE_II)):
        if codes is not None and (mask := codes.loc[differences.index].to_numpy() & bit > 0).any():
            groups[name] = differences[mask]
    fractions = pd.DataFrame(
        {name: compute_correction_levels(values.to_numpy()) for name, values in groups.items()}
    )
    figure, (axes,) = create_subplots(1, 1, 1.3 + 0.35 * len(groups), left=1.1)
    starts = (fractions.cumsum() - fractions).to_numpy()
    colours = (GREY, BLUE, RED)
    for (level, values), start, colour in zip(fractions.iterrows(), starts, colours, strict=True):
        bars = axes.barh(fractions.columns, values, left=start, color=colour, label=level)
        labels = [f"{value:.0%}" if value > 0.03 else "" for value in values]
        axes.bar_label(bars, labels, label_type="center", color="white")
    axes.set(xlim=(0, 1), xlabel="fraction of probes")
    axes.invert_yaxis()
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return figure


def variance_against_shift(data: ReportData) -> Figure | None:
    """Plot each probe's mean shift against its log-variance ratio, with the audit's thresholds."""
    if data.correction is None or (probes := data.correction.probe_metrics).empty:
        return None
    figure, (axes,) = create_subplots(1, 1, 4)
    for classification, colour in ((NEITHER, GREY), (SUSCEPTIBLE, BLUE), (ERRONEOUS, RED)):
        rows = probes[probes["verdict"] == classification]
        label = f"{classification}: {len(rows) / len(probes):.1%}"
        axes.plot(
            rows["lvr"].clip(-6, 6), rows["shift"], ".", color=colour, markersize=2, label=label
        )
    for limit in (-LVR_LIMIT, LVR_LIMIT):
        axes.axvline(limit, color="black", linewidth=0.6)
    axes.axhline(SHIFT_LIMIT, color="black", linewidth=0.6)
    label_axes(axes, "", "log2 of the variance ratio, after / before", "mean shift in beta")
    axes.legend(loc="upper right", markerscale=5)
    return figure


def probes_by_slide(data: ReportData) -> Figure | None:
    """Plot probes' betas by batch, before and after correction; by default, the most shifted."""
    if (correction := data.correction) is None or correction.probe_metrics.empty:
        return None
    before, after = correction.before, correction.after
    probes = list(data.requested_probes) or list(
        correction.probe_metrics["shift"].nlargest(_DEFAULT_PROBE_COUNT).index
    )
    figure, subplots = create_subplots(len(probes), 2, 1.0 + 1.5 * len(probes), bottom=1.0)
    for row, probe in enumerate(probes):
        subplots[2 * row + 1].sharey(subplots[2 * row])
        for axes, table, stage in zip(
            subplots[2 * row :], (before, after), ("before", "after"), strict=False
        ):
            names = plot_by_group(axes, correction.batches, table[probe], BLUE)
            label_axes(axes, f"{probe}, {stage}", "", "").set_xticks([])
            if row == len(probes) - 1:
                set_group_ticks(axes, names, str(correction.batches.name))
    return figure
