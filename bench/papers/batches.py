"""Batch correction in 22 scenarios (Wang 2015, chapter III)"""

from collections.abc import Iterator
from functools import partial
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
from bench.papers.scores import (
    FDR,
    SINGLE_CORE,
    compute_ranking_auc,
    get_informative_mask,
    get_sample_table,
)

REPEATS = 100
_SCENARIO_NAMES = ("0", "1", "2", "3", "4", "5", "1a", "1b", "1c", "1d", "1e", "1f")
SCENARIOS = [(name, True) for name in _SCENARIO_NAMES]
SCENARIOS += [(name, False) for name in _SCENARIO_NAMES if name not in ("4", "5")]
_FDR_LEVELS = np.linspace(0, 1, 21).round(2)
_RUV_FACTOR_COUNT = 4
# Table 3.4: the exposure's correlation with the covariate (a to c) or the batch (d to f).
PAPER_CORRELATIONS = {"1a": 0.19, "1b": 0.50, "1c": 0.90, "1d": 0.13, "1e": 0.33, "1f": 0.80}


def run_analyses(study: xr.Dataset) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the analyses of the thesis's figure 3.3, and three variants of them."""
    samples = get_sample_table(study)
    samples["high"] = (samples["exposure"] > samples["exposure"].median()).astype(int)
    betas = gpumeth.correct(study["beta_raw"].to_pandas(), method="quantile", **SINGLE_CORE)
    options = {"samples": samples, **SINGLE_CORE}

    ewas = partial(gpumeth.ewas, test="exposure", standard_error="model", **options)

    def fit_regression(values: pd.DataFrame, **terms: object) -> pd.DataFrame:
        return ewas(values, method="linear", scale="beta", **terms)

    def adjust_for_factors(factors: pd.DataFrame) -> pd.DataFrame:
        return fit_regression(betas, factors=factors if factors.shape[1] else None)

    yield "none", fit_regression(betas, model="covariate")
    yield "batch term", fit_regression(betas, model="covariate", batch="batch")
    combat = gpumeth.correct(
        betas, batch="batch", keep="high + covariate", protect=False, **options
    )
    combat.attrs = {}  # `ewas` rejects betas whose attributes record a correction
    yield "ComBat", fit_regression(combat, model="covariate")
    # The model that `ewas` fits for a store's ComBat layer.
    default_result = ewas(betas, model="covariate", batch="batch")
    yield "ComBat, default", default_result
    for name in ("SVA", "ISVA"):
        factors = gpumeth.factors(betas, method=name, test="high", **options)
        associations = gpumeth.factor_associations(factors, samples[["exposure"]])
        yield (
            name,
            adjust_for_factors(factors.drop(columns=associations.index[associations["p"] < 0.05])),
        )
        yield f"{name}, all kept", adjust_for_factors(factors)
    known_controls = betas.index[study["probe_negative_control"].to_numpy()]
    for version in (2, 4):
        for suffix, controls in (("", known_controls), (", low variance", "low-variance")):
            factors = gpumeth.factors(
                betas,
                method=f"ruv{version}",
                test="high",
                k=_RUV_FACTOR_COUNT,
                controls=controls,
                **options,
            )
            yield f"RUV-{version}{suffix}", adjust_for_factors(factors)


def score_result(result: pd.DataFrame, truth: pd.Series) -> dict[str, float]:
    """Return the metrics, with the ROC curve over FDR levels as in the thesis."""
    is_true = truth.to_numpy()
    is_significant = result["fdr"].fillna(1).to_numpy()[:, None] <= _FDR_LEVELS
    metrics = {
        "auc": compute_ranking_auc(result["log10_p"], truth),
        "false_positives": (result["p"].to_numpy()[~is_true] <= 0.05).mean(),
    }
    sensitivity = is_significant[is_true].mean(axis=0) if is_true.any() else np.nan * _FDR_LEVELS
    for name, curve in (
        ("sensitivity", sensitivity),
        ("specificity", 1 - is_significant[~is_true].mean(0)),
    ):
        metrics |= {
            f"{name} at {level}": value for level, value in zip(_FDR_LEVELS, curve, strict=True)
        }
        metrics[name] = metrics[f"{name} at {FDR}"]
    return metrics


def compute_correlation(study: xr.Dataset, scenario: str) -> float:
    confounder = study["batch"] == "b" if scenario[-1] in "def" else study["covariate"]
    return np.corrcoef(study["exposure"], confounder)[0, 1]


def score_scenarios(
    scenarios: list, repeat_count: int, analyze=run_analyses, **size_options: int
) -> pd.DataFrame:
    rows = []
    for scenario, batch_effect in scenarios:
        for replicate in range(1, repeat_count + 1):
            study = gpumeth.simulate(
                "batches",
                scenario=scenario,
                batch_effect=batch_effect,
                draw=replicate,
                **size_options,
            )
            metadata = {
                "scenario": scenario if batch_effect else f"{scenario} without",
                "correlation": compute_correlation(study, scenario),
            }
            truth = get_informative_mask(study)
            rows += [
                metadata | {"method": method} | score_result(result, truth)
                for method, result in analyze(study)
            ]
    return pd.DataFrame(rows)


def run_simulations(repeat_count: int, data_directory: Path) -> pd.DataFrame:
    return score_scenarios(SCENARIOS, repeat_count)


def print_scores(scores: pd.DataFrame, paper_claim: str = "", paper_null_claim: str = "") -> None:
    is_null = scores["scenario"].str.startswith("0")
    sensitivity, specificity, auc = (
        pivot_means(scores[~is_null], name, "scenario", "method")
        for name in ("sensitivity", "specificity", "auc")
    )
    print_table(
        "Sensitivity / specificity at an FDR of 5%. 'Without' means with no batch effect.",
        combine_tables(sensitivity, specificity, "{:.2f} / {:.3f}"),
        paper_claim,
    )
    print_table("Area under the ROC curve", auc, digits=3)
    by_method = scores[is_null].groupby(["method", "scenario"], sort=False)["false_positives"]
    rates = combine_tables(by_method.mean().unstack(), by_method.std().unstack(), "{:.3f} ± {:.3f}")
    print_table(
        "The fraction of p-values under 0.05 under the null, with its SD", rates, paper_null_claim
    )


def _plot_curves(scores: pd.DataFrame, path: Path) -> None:
    scenarios = ["1", "2", "3", "5", "1 without", "1c", "1d", "1e", "1f", "1f without"]
    figure, panels = create_grid(2, 5, sharex=True, sharey=True)
    families = list(dict.fromkeys(name.split(",")[0] for name in scores["method"]))
    curves = scores.groupby(["scenario", "method"], sort=False).mean()
    for axes, scenario in zip(panels.flat, scenarios, strict=True):
        for method, row in curves.loc[scenario].iterrows():
            axes.plot(
                1 - row.filter(like="specificity at").to_numpy(),
                row.filter(like="sensitivity at").to_numpy(),
                "--" if "," in method else "-",
                color=COLOURS[families.index(method.split(",")[0])],
                label=method,
                linewidth=1.2,
            )
        axes.set_title(f"Scenario {scenario}")
    figure.supxlabel("1 - specificity")
    figure.supylabel("sensitivity")
    save_figure(figure, path)


def report_results(scores: pd.DataFrame, output_directory: Path) -> None:
    correlations = scores.groupby("scenario")["correlation"].mean()
    table = pd.DataFrame({"gpumeth": correlations, "paper": PAPER_CORRELATIONS}).dropna()
    print_table(
        "The exposure's correlation with the covariate or batch", table.rename_axis("scenario")
    )
    print_scores(
        scores,
        "RUV-4 is best overall. SVA and RUV-2 with known controls equal it while the exposure is "
        "independent, and ComBat equals a batch term. ISVA fails from 1d, and SVA from 1e.",
        "about 0.05 for all methods, and 0.06 for RUV-4 with a batch effect. The SD is larger for "
        "none, the batch term and ComBat.",
    )
    _plot_curves(scores, output_directory / "batches.png")
