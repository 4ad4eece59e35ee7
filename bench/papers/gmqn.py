"""The four measures of GMQN (Xiong et al. 2022)"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import gpumeth
from bench.papers.display import COLOURS, create_grid, print_table, save_figure
from bench.papers.scores import SINGLE_CORE

REPEATS = 10
METHODS = {
    "raw": {"method": "raw"},
    "BMIQ": {"method": "bmiq"},
    "SWAN": {"method": "swan"},
    **{
        f"GMQN{step.upper()}{label}": {"method": f"gmqn{step}", "map": map_name}
        for map_name, label in (
            ("affine", ""),
            ("monotone", ", monotone"),
            ("published", ", published"),
        )
        for step in ("", "+bmiq", "+swan")
    },
    "GMQN+BMIQ, own reference": {"method": "gmqn+bmiq", "reference": "own"},
}
_COLUMN_LABELS = {
    "replicate_sd": "SD between replicates",
    "case_auc": "AUC for cases",
    "age_probes": "probes for age",
    "age_correlation": "correlation with age",
    "adjacent_difference": "adjacent CpGs",
    "adjacent_share": "adjacent / random",
    "bias": "distance from the truth",
}
SIMULATED, PLATES, TISSUES = "simulated", "27K mixtures on two plates", "450K placenta, cord blood"
PAPER_CLAIMS = {
    SIMULATED: (
        "every method lowers the variance between replicates, GMQN+BMIQ most and GMQN+SWAN next. "
        "For cases, GMQN+BMIQ is best, and raw and SWAN are poor. For age, GMQN+SWAN is best."
    ),
    PLATES: "every method lowers the variance between replicates.",
    TISSUES: (
        "adjacent CpGs differ about 0.13 as much as random ones: least with GMQN+BMIQ, then BMIQ, "
        "GMQN+SWAN and SWAN, and most when raw."
    ),
}


def compare_methods(store: Path, methods: dict[str, dict], **compare_options: str) -> pd.DataFrame:
    """Compare `methods` with no masking, so that none gains by excluding more values."""
    layers = [f"beta_{index}" for index in range(len(methods))]
    for layer, options in zip(layers, methods.values(), strict=True):
        if "reference" in options:
            options = options | {"reference": gpumeth.fit_reference(store, **SINGLE_CORE)}
        gpumeth.normalize(store, out=layer, mask=False, **options, **SINGLE_CORE)
    table = gpumeth.compare(store, layers=layers, **compare_options, **SINGLE_CORE)
    if "replicate_variance" in table:
        table["replicate_sd"] = np.sqrt(table["replicate_variance"])
    if "adjacent_difference" in table:
        table["adjacent_share"] = table["adjacent_difference"] / table["random_difference"]
    return table.reset_index().assign(method=list(methods))


def score_simulated_arrays(store: Path, **design: int) -> pd.DataFrame:
    """Compare replicates on all arrays, and phenotypes on one array of each subject."""
    study = gpumeth.simulate("replicates", store=store, **design, **SINGLE_CORE)
    table = compare_methods(store, METHODS, replicates="person")
    subjects = gpumeth.samples(store)["person"]
    gpumeth.samples(store, update=(~subjects.duplicated()).astype(int).to_frame("first"))
    phenotypes = gpumeth.compare(
        store,
        layers=list(table["layer"]),
        case="case",
        age="age",
        where="first == 1",
        **SINGLE_CORE,
    )
    is_null = (study["probe_case_effect"] == 0) & (study["probe_age_effect"] == 0)
    is_null &= study["probe"].str.startswith("cg")
    is_null &= ~study["probe_chromosome"].isin(["chrX", "chrY"])
    data = gpumeth.open(store)
    errors = (data[name].mean("sample") - study["probe_true_beta"] for name in table["layer"])
    table["bias"] = [float(np.sqrt((error[is_null.to_numpy()] ** 2).mean())) for error in errors]
    return table.join(phenotypes.filter(regex="^(case|age)_"), on="layer")


def score_plates(store: Path, data_directory: Path) -> pd.DataFrame:
    """Score the 27K plates. All probes are type I, so BMIQ and SWAN do not apply."""
    directory = data_directory / "idat/HM27_titration"
    sheet = pd.read_csv(directory / "samples.csv", index_col="barcode").rename_axis("sample_id")
    manifest = data_directory / "manifests/HM27.illumina_layout.csv.gz"
    mixtures = sheet["SssI"].map("{:.0%}".format).to_frame("mixture")
    idats = sorted(directory.glob("*.idat.gz"))
    gpumeth.import_arrays(idats, store=store, manifest=manifest, samples=mixtures, **SINGLE_CORE)
    methods = {name: METHODS[name] for name in ("raw", "GMQN", "GMQN, published")}
    return compare_methods(store, methods, replicates="mixture")[["method", "replicate_sd"]]


def score_tissues(store: Path, data_directory: Path) -> pd.DataFrame:
    """Score the 450K tissues, which have no replicates or ages and are on separate slides."""
    signals = {
        n: data_directory / f"matrices/funtoonorm_HM450/{n}ylated.csv.gz"
        for n in ("meth", "unmeth")
    }
    probes, counts = (
        pd.read_csv(data_directory / f"manifests/{name}.csv.gz", index_col=0, dtype=str)
        for name in ("HM450.design", "HM450_HM27.cpg_count")
    )
    probes = probes.loc[pd.read_csv(signals["meth"], usecols=[0]).iloc[:, 0]]
    # SWAN counts CpGs in probe sequences. Synthesize those from counts, which include the site.
    cpg_counts = counts["cpg_count"].reindex(probes.index).fillna("1").str[0].astype(int).clip(1)
    probes["AlleleA_ProbeSeq"] = ["R" * (n - 1) for n in cpg_counts]
    probes["AlleleB_ProbeSeq"] = ["CG" * n for n in cpg_counts]
    probes.to_csv(manifest := store.with_name("manifest.csv"))
    gpumeth.import_arrays(store=store, manifest=manifest, **signals, **SINGLE_CORE)
    return compare_methods(store, METHODS)


def run_simulations(repeat_count: int, data_directory: Path) -> pd.DataFrame:
    tables = []
    for seed in range(1, repeat_count + 1):
        with tempfile.TemporaryDirectory() as directory:
            scores = score_simulated_arrays(
                Path(directory) / "store", probes=50_000, samples=144, seed=seed
            )
        tables.append(scores.assign(data=SIMULATED))
    for name, score_dataset in ((PLATES, score_plates), (TISSUES, score_tissues)):
        with tempfile.TemporaryDirectory() as directory:
            tables.append(
                score_dataset(Path(directory) / "store", data_directory).assign(data=name)
            )
    return pd.concat(tables, ignore_index=True)


def _plot_scores(scores: pd.DataFrame, path: Path) -> None:
    figure, [panels] = create_grid(1, 4, sharey=True)
    metrics = ("replicate_sd", "case_auc", "age_probes", "adjacent_difference")
    for axes, name in zip(panels, metrics, strict=True):
        axes.plot(scores[name], scores["method"], "o", color=COLOURS[0], alpha=0.4, markersize=4)
        axes.set_xlabel(_COLUMN_LABELS[name])
    panels[0].invert_yaxis()
    save_figure(figure, path)


def report_results(scores: pd.DataFrame, output_directory: Path) -> None:
    for name, group in scores.groupby("data", sort=False):
        table = group.groupby("method", sort=False)[list(_COLUMN_LABELS)].mean()
        table = table.dropna(axis=1, how="all")
        print_table(
            f"Arrays: {name}", table.rename(columns=_COLUMN_LABELS), PAPER_CLAIMS[name], digits=4
        )
    _plot_scores(scores[scores["data"] == SIMULATED], output_directory / "gmqn.png")
