"""What a saved ComBat model does to held-out slides: `python -m bench.saved_model`."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

import gpumeth

MATRIX_DIRECTORY = Path(__file__).parents[2] / "shared/data/matrices"
_HELD_OUT_FRACTION = 0.35
_RIDGE_PENALTY = 1000
_REPEAT_COUNT = 40


def load_blood(directory: Path = MATRIX_DIRECTORY) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return betas and samples of 182 blood arrays on 17 slides, half of them cancer cases."""
    betas = pd.read_csv(directory / "HNSCC_blood_HM27/betas.csv.gz", index_col=0)
    path = directory / "HNSCC_blood_HM27/samples.csv.gz"
    return betas, pd.read_csv(path, index_col=0, dtype={"slide": str}).loc[betas.columns]


def load_placentas() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return raw betas and samples of 36 placenta arrays on three slides."""
    meth, unmeth, samples = (
        pd.read_csv(MATRIX_DIRECTORY / f"funtoonorm_HM450/{name}.csv.gz", index_col=0)
        for name in ("methylated", "unmethylated", "samples")
    )
    samples = samples[samples["tissue"] == "placenta"].astype({"slide": str})
    return (meth / (meth + unmeth + 100))[samples.index], samples


def convert_to_m(betas: pd.DataFrame) -> pd.DataFrame:
    """Return M-values as samples by probes."""
    clipped = betas.astype(float).clip(1e-4, 1 - 1e-4).T
    return pd.DataFrame(np.log2(clipped / (1 - clipped)))


def simulate_labels(
    slides: pd.Series, rng: np.random.Generator, *, is_balanced: bool
) -> np.ndarray:
    """Return random labels. Unbalanced slides have 20% or 80% cases."""
    codes, names = pd.factorize(slides)
    fractions = np.full(len(names), 0.5) if is_balanced else rng.choice([0.2, 0.8], len(names))
    return (rng.random(len(slides)) < fractions[codes]).astype(int)


def select_held_out(slides: pd.Series, rng: np.random.Generator) -> pd.Series:
    names = rng.permutation(slides.unique().tolist())
    return slides.isin(names[: round(_HELD_OUT_FRACTION * len(names))])


def compute_auc(training: pd.DataFrame, held_out: pd.DataFrame, labels: pd.Series) -> float:
    """Return the held-out AUC of a ridge classifier on standardized M-values."""
    training_m, held_out_m = convert_to_m(training), convert_to_m(held_out)
    training_m, held_out_m = (
        ((m - training_m.mean()) / training_m.std()).fillna(0) for m in (training_m, held_out_m)
    )
    classifier = RidgeClassifier(alpha=_RIDGE_PENALTY).fit(
        training_m.to_numpy(), labels[training_m.index]
    )
    scores = classifier.decision_function(held_out_m.to_numpy())
    return float(roc_auc_score(labels[held_out_m.index], scores))


def compute_slide_offset(
    training: pd.DataFrame, held_out: pd.DataFrame, samples: pd.DataFrame
) -> float:
    """Return the mean squared M by which held-out slides differ from training samples' means."""
    expected = convert_to_m(training).groupby(samples["case"]).mean()
    m = convert_to_m(held_out)
    residuals = m - expected.reindex(samples.loc[m.index, "case"]).to_numpy()
    return float((residuals.groupby(samples["slide"]).mean() ** 2).mean().mean())


def measure_split(
    betas: pd.DataFrame, samples: pd.DataFrame, is_held_out: pd.Series
) -> dict[tuple[str, str], float]:
    """Return both measures for each way in which the held-out samples can be batched."""
    held_out = betas.loc[:, is_held_out]
    batches = {
        "by slide": samples["slide"],
        "one by one": samples.index.to_series(),
        "cases and controls apart": samples["slide"] + ":" + samples["case"].astype(str),
    }
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory) / "model.npz"
        training = betas.loc[:, ~is_held_out]
        corrected = gpumeth.correct(
            training, samples=samples, batch="slide", keep="case", save=model
        )
        pairs = {"uncorrected": (training, held_out)}
        for name, labels in batches.items():
            applied = gpumeth.correct(held_out, samples=labels.to_frame("slide"), apply=model)
            pairs[name] = corrected, applied
    return {("AUC", name): compute_auc(*pair, samples["case"]) for name, pair in pairs.items()} | {
        ("slide offset", name): compute_slide_offset(*pair, samples) for name, pair in pairs.items()
    }


def print_metrics(title: str, rows: list[dict[tuple[str, str], float]]) -> None:
    print(title, pd.DataFrame(rows).agg(["mean", "sem"]).T.round(4), sep="\n", flush=True)


def main() -> None:
    logging.disable(logging.WARNING)
    betas, samples = load_blood()
    for title in ("random labels", "random labels, unbalanced slides", "cancer cases"):
        rows = []
        for seed in range(_REPEAT_COUNT):
            rng, labelled_samples = np.random.default_rng(seed), samples.copy()
            if title.startswith("random"):
                is_balanced = title == "random labels"
                labelled_samples["case"] = simulate_labels(
                    samples["slide"], rng, is_balanced=is_balanced
                )
            rows.append(
                measure_split(betas, labelled_samples, select_held_out(samples["slide"], rng))
            )
        print_metrics(title, rows)
    betas, samples = load_placentas()
    rows = []
    for seed, slide in enumerate(samples["slide"].unique()):
        labels = simulate_labels(samples["slide"], np.random.default_rng(seed), is_balanced=True)
        rows.append(measure_split(betas, samples.assign(case=labels), samples["slide"] == slide))
    print_metrics("raw placenta arrays, random labels", rows)


if __name__ == "__main__":
    main()
