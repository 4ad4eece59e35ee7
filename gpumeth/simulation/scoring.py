"""Measurement of the simulated slide effect that remains in a layer."""

import numpy as np
import pandas as pd


def compute_slide_shift(beta: pd.DataFrame, slides: pd.Series) -> float:
    """Return the standard deviation of beta that slides explain, as an RMS over probes.

    It is the between-slide variance component of a one-way analysis of variance, so noise within
    slides does not count towards it.
    """
    by_slide = beta.T.astype(np.float64).groupby(slides[beta.columns].to_numpy())
    between_variance = by_slide.mean().var() - (by_slide.var() / by_slide.count()).mean()
    return float(np.sqrt(max(between_variance.mean(), 0.0)))
