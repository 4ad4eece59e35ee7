"""Cell mixtures: EWASher against uncorrected and reference-based tests (Zou et al. 2014)"""

from collections.abc import Iterator
from pathlib import Path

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
    score_discoveries,
)

REPEATS = 30
NOISE_LEVELS = (0.05, 0.1, 0.2, 0.3)
CELL_TYPE_COUNTS = (5, 10, 20)
_VARIABLE_BETA_RANGE = (0.2, 0.8)


def load_blood_profiles(data_directory: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the cell types' betas, and fractions of 100 subjects of the arthritis study."""
    profiles = pd.read_csv(
        data_directory / "matrices/GSE42861_RA_HM450/blood_reference.csv.gz", index_col=0
    )
    subjects = pd.read_csv(
        data_directory / "references/recountmethylation_GSE69852_GSE42861.csv.gz", index_col=0
    )
    subjects = subjects[subjects["gse"] == "GSE42861"]
    fractions = subjects.filter(like="predcell.").rename(columns=lambda name: name.split(".")[1])
    return profiles, fractions.assign(case=(subjects["disease"] != "normal").astype(int))


def run_analyses(study: xr.Dataset, panel: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each analysis on the probes that EWASher retains, so that all are comparable."""
    betas = study["beta_raw"]
    is_variable = betas.mean("sample").to_series().between(*_VARIABLE_BETA_RANGE)
    options = {"test": "case", "probes": is_variable.index[is_variable], **SINGLE_CORE}
    linear_options = options | {"method": "linear", "scale": "beta", "standard_error": "model"}
    yield "uncorrected", gpumeth.ewas(betas, **linear_options)
    cell_fractions = gpumeth.cells(betas, panel=panel, method="cp", **SINGLE_CORE)
    yield "reference", gpumeth.ewas(betas, cells=cell_fractions, **linear_options)
    yield "EWASher", gpumeth.ewas(betas, method="ewasher", **options)
    yield "EWASher, threshold 1", gpumeth.ewas(betas, method="ewasher", threshold=1, **options)
    yield "lmm", gpumeth.ewas(betas, method="lmm", **options)


def score_study(study: xr.Dataset, panel: pd.DataFrame) -> list[dict]:
    rows = []
    for name, result in run_analyses(study, panel):
        truth = get_informative_mask(study)[result.index]
        rows.append(
            {"method": name, "lambda": result.attrs["lambda"]}
            | {"auc": compute_ranking_auc(result["log10_p"], truth)}
            | score_discoveries((result["fdr"] <= FDR).to_numpy(), truth.to_numpy())
        )
    return rows


def run_simulations(repeat_count: int, data_directory: Path) -> pd.DataFrame:
    profiles, fractions = load_blood_profiles(data_directory)
    settings = {f"noise {sd}": {"fractions": fractions, "noise": sd} for sd in NOISE_LEVELS}
    settings["3 true probes"] = {"fractions": fractions, "informative": 3 / len(profiles)}
    settings["granulocytes only"] = {"fractions": fractions, "affected": "Gran"}
    settings |= {f"{n} cell types": {"cell_types": n, "samples": 500} for n in CELL_TYPE_COUNTS}
    rows = []
    for name, options in settings.items():
        for is_null in (True, False):
            for seed in range(1, repeat_count + 1):
                design = options | {"profiles": profiles, "effect": 0 if is_null else None}
                study = gpumeth.simulate("mixtures", seed=seed, **design)
                rows += [
                    {"setting": name, "null": is_null} | row for row in score_study(study, profiles)
                ]
    return pd.DataFrame(rows)


def _plot_scores(null: pd.DataFrame, signal: pd.DataFrame, path: Path) -> None:
    figure, [panels] = create_grid(1, 3, sharey=True)
    metrics = [
        (null, "lambda", "lambda under the null"),
        (signal, "power", "power"),
        (signal, "fdr", "false discovery rate"),
    ]
    for axes, (scores, name, label) in zip(panels, metrics, strict=True):
        table = pivot_means(scores, name, "setting", "method")
        for method, colour, marker in zip(table, COLOURS, "os^vx", strict=False):
            axes.plot(
                table[method], table.index, marker, color=colour, label=method, fillstyle="none"
            )
        axes.set_xlabel(label)
    panels[0].invert_yaxis()
    save_figure(figure, path)


def report_results(scores: pd.DataFrame, output_directory: Path) -> None:
    null, signal = scores[scores["null"]], scores[~scores["null"]]
    print_table(
        "Lambda under the null",
        pivot_means(null, "lambda", "setting", "method"),
        "EWASher controls inflation for noise from 0.05 to 0.3, and with more cell types.",
    )
    power, fdr, auc = (
        pivot_means(signal, name, "setting", "method") for name in ("power", "fdr", "auc")
    )
    print_table(
        "Power / FDR at a nominal 5%",
        combine_tables(power, fdr, "{:.2f} / {:.2f}"),
        "the noise does not change how EWASher compares with the reference-based test.",
    )
    print_table("Area under the ROC curve", auc, digits=3)
    _plot_scores(null, signal, output_directory / "ewasher.png")
