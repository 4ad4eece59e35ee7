"""Probe filters and RPMM (Wang 2015, chapter II)"""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import gpumeth
from bench.papers.display import (
    COLOURS,
    combine_tables,
    create_grid,
    pivot_means,
    print_table,
    save_figure,
)
from bench.papers.scores import SINGLE_CORE, compute_ranking_auc, get_informative_mask

REPEATS = 100
SUBTYPE_FRACTIONS = {"9:1": 0.1, "1:1": 0.5, "1:9": 0.9}
# Supplemental table 2.1.
PAPER_AUC = pd.DataFrame(
    {
        "sd-b": (0.52, 0.54, 0.51),
        "sd-m": (0.52, 0.53, 0.48),
        "mad": (0.50, 0.50, 0.49),
        "dip": (0.49, 0.50, 0.51),
        "precision": (0.53, 0.54, 0.50),
        "bq-gof": (0.56, 0.63, 0.57),
        "tm-gof": (0.57, 0.70, 0.62),
        "tq-gof": (0.59, 0.73, 0.63),
        "br": (0.58, 0.69, 0.63),
        "ar": (0.58, 0.70, 0.64),
        "war": (0.57, 0.66, 0.61),
    },
    list(SUBTYPE_FRACTIONS),
).T
FILTERS = [*PAPER_AUC.index, "hybrid"]
# The filters and the four panels of figure 2.3, as a ratio and the largest effect.
CLUSTERING_FILTERS = ["sd-b", "sd-m", "precision", "bq-gof", "tm-gof", "tq-gof", "br", "hybrid"]
PANELS = [("9:1", 1.0), ("1:9", 1.0), ("1:1", 1.0), ("1:1", 0.5)]
TOP_COUNTS = (100, 200, 400)
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 41)
TISSUES, COLON = "cord blood and placenta", "colon, by ancestry"


def _compute_moments(betas: pd.DataFrame, is_group_b: pd.Series) -> pd.DataFrame:
    groups = {"a": betas.loc[:, ~is_group_b], "b": betas.loc[:, is_group_b]}
    columns = {f"mean_{name}": group.mean(axis=1) for name, group in groups.items()}
    return pd.DataFrame(
        columns | {f"sd_{name}": group.std(axis=1) for name, group in groups.items()}
    )


def load_profiles(data_directory: Path) -> dict[str, pd.DataFrame]:
    """Return substitutes for the thesis's tumours: a distant and a similar pair of groups."""

    def read_matrix(name: str) -> pd.DataFrame:
        return pd.read_csv(data_directory / "matrices" / f"{name}.csv.gz", index_col=0)

    meth, unmeth, samples = (
        read_matrix(f"funtoonorm_HM450/{name}")
        for name in ("methylated", "unmethylated", "samples")
    )
    colon, donors = (read_matrix(f"GSE199057_colon_EPICv1/{name}") for name in ("betas", "samples"))
    return {
        TISSUES: _compute_moments(meth / (meth + unmeth), samples["tissue"] == "placenta"),
        COLON: _compute_moments(colon, donors["race"] == "AA"),
    }


def rank_probes(study: xr.Dataset) -> pd.DataFrame:
    table = gpumeth.select(study["beta_raw"], by="all", **SINGLE_CORE)
    return table[[f"{name}_rank" for name in FILTERS]].set_axis(FILTERS, axis=1)


def compute_enrichment(ranks: pd.Series, truth: pd.Series) -> dict[str, float]:
    is_hit = truth[ranks.sort_values().index].to_numpy()
    curve = np.interp(
        _FALSE_POSITIVE_RATES,
        np.cumsum(~is_hit) / (~is_hit).sum(),
        np.cumsum(is_hit) / is_hit.sum(),
    )
    points = {f"roc {index}": value for index, value in enumerate(curve)}
    return {"auc": compute_ranking_auc(ranks, truth), "in_top_100": is_hit[:100].sum()} | points


def compute_misclassification(study: xr.Dataset, ranks: pd.Series, top_count: int) -> float:
    probes = ranks.nsmallest(top_count).index
    result = gpumeth.cluster(
        study["beta_raw"], probes=probes, depth=1, labels="subtype", **SINGLE_CORE
    )
    return result.attrs["misclassification"]


def _score_replicate(
    profiles: pd.DataFrame, ratio: str, max_effect: float, top_counts: tuple, replicate: int
) -> list[dict]:
    study = gpumeth.simulate(
        "subtypes",
        profiles=profiles,
        share=SUBTYPE_FRACTIONS[ratio],
        largest_effect=max_effect,
        draw=replicate,
    )
    metadata, truth = {"ratio": ratio, "limit": max_effect}, get_informative_mask(study)
    return [
        metadata
        | {"filter": name}
        | compute_enrichment(ranks, truth)
        | {
            f"top {n}": compute_misclassification(study, ranks, n)
            for n in top_counts
            if name in CLUSTERING_FILTERS
        }
        for name, ranks in rank_probes(study).items()
    ]


def run_simulations(repeat_count: int, data_directory: Path) -> pd.DataFrame:
    unlimited = [(ratio, np.inf, TOP_COUNTS[:1]) for ratio in SUBTYPE_FRACTIONS]
    limited = [(ratio, max_effect, TOP_COUNTS) for ratio, max_effect in PANELS]
    # The tissues differ so much that only the hardest panel distinguishes the filters.
    settings = {TISSUES: unlimited + limited[-1:], COLON: unlimited + limited}
    return pd.DataFrame(
        {"profiles": source} | row
        for source, profiles in load_profiles(data_directory).items()
        for setting in settings[source]
        for replicate in range(1, repeat_count + 1)
        for row in _score_replicate(profiles, *setting, replicate)
    )


def _plot_curves(scores: pd.DataFrame, path: Path) -> None:
    figure, panels = create_grid(2, len(SUBTYPE_FRACTIONS), sharex=True, sharey=True)
    groups = scores.groupby(["profiles", "ratio"], sort=False)
    for axes, ((source, ratio), group) in zip(panels.flat, groups, strict=True):
        curves = group.filter(like="roc ").groupby(group["filter"]).mean()
        for name, colour in zip(CLUSTERING_FILTERS, COLOURS, strict=False):
            axes.plot(
                _FALSE_POSITIVE_RATES, curves.loc[name], color=colour, label=name, linewidth=1.2
            )
        axes.set_title(f"{source}, {ratio}", fontsize=10)
    figure.supxlabel("1 - specificity")
    figure.supylabel("sensitivity")
    save_figure(figure, path)


def report_results(scores: pd.DataFrame, output_directory: Path) -> None:
    unlimited = scores[np.isinf(scores["limit"])]
    areas = pivot_means(unlimited, "auc", "filter", ["profiles", "ratio"])
    paper_areas = pd.concat({"paper": PAPER_AUC}, axis=1)
    print_table(
        "Area under the ROC curve", paper_areas.join(areas, how="right").rename_axis("filter")
    )
    errors, hits = (
        pivot_means(unlimited, name, "filter", ["profiles", "ratio"])
        for name in ("top 100", "in_top_100")
    )
    print_table(
        "With any effect size: RPMM's misclassification on the top 100 probes, and how many "
        "of those are informative",
        combine_tables(errors, hits.loc[errors.index], "{:.2f} ({:.0f})"),
        "nearly none for every filter.",
    )
    for source, group in scores[np.isfinite(scores["limit"])].groupby("profiles", sort=False):
        rates = group.groupby(["filter", "ratio", "limit"], sort=False)[
            [f"top {n}" for n in TOP_COUNTS]
        ]
        rate_texts = (
            rates.mean().dropna().apply(lambda row: " ".join(map("{:.2f}".format, row)), axis=1)
        )
        print_table(
            f"RPMM's misclassification on the top 100, 200 and 400 probes, by ratio and largest "
            f"effect: {source}",
            rate_texts.unstack(["ratio", "limit"], sort=False).loc[CLUSTERING_FILTERS],
            "lowest for tm-gof and tq-gof, with br near; highest for precision, sd-b and sd-m. "
            "It rises with the number of probes, to at most 0.1 at 9:1 and 1:9, and 0.5 at 1:1.",
        )
    _plot_curves(unlimited, output_directory / "filters.png")
