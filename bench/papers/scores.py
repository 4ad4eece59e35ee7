"""Scores of a result against the simulated ground truth."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import mannwhitneyu

# These data sets are too small to gain from threads or a GPU.
SINGLE_CORE = {"device": "cpu", "workers": 1}
FDR = 0.05


def get_sample_table(study: xr.Dataset) -> pd.DataFrame:
    return study["sample"].coords.to_dataset().to_dataframe()


def get_informative_mask(study: xr.Dataset) -> pd.Series:
    return study["probe_informative"].to_series()


def compute_ranking_auc(ranking: pd.Series, truth: pd.Series) -> float:
    """Return the probability that an informative probe ranks before a null one. NaN ranks last."""
    values = ranking.astype(float).fillna(np.inf).reindex(truth.index).to_numpy()
    true_values, null_values = values[truth.to_numpy()], values[~truth.to_numpy()]
    if not len(true_values):
        return np.nan
    statistic = mannwhitneyu(null_values, true_values, method="asymptotic").statistic
    return statistic / (len(true_values) * len(null_values))


def score_discoveries(is_significant: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    return {
        "discoveries": is_significant.sum(),
        "fdr": (is_significant & ~truth).sum() / max(is_significant.sum(), 1),
        "power": is_significant[truth].mean() if truth.any() else np.nan,
    }
