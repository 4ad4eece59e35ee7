"""Comparing samples with one another by a stored sketch of their betas, without reading a layer.

A sketch is a checksum that identifies the probes, "_", and the first decimal of each probe's beta.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from gpumeth.methods.quality_control.betas import correlate_rows
from gpumeth.methods.quality_control.findings import MIN_COHORT_SIZE
from gpumeth.methods.quality_control.identity import parse_digits
from gpumeth.store.shards import compute_checksum

_MISSING_DIGIT = 10
_BETA_BY_DIGIT = np.append((np.arange(10) + 0.5) / 10, np.nan).astype(np.float32)
_KEY_LENGTH = 9
_ROWS_PER_BLOCK = 4096
_MAX_CANDIDATE_COUNT = 256


def encode_sketches(betas: np.ndarray, probe_ids: list[str]) -> np.ndarray:
    key = f"{compute_checksum(np.frombuffer(' '.join(probe_ids).encode(), np.uint8)):08x}_"
    digits = np.nan_to_num(np.minimum(betas * 10, 9), nan=_MISSING_DIGIT).astype(np.uint8)
    return np.array([key + row.tobytes().decode() for row in digits + ord("0")], object)


def _group_sketches(sketches: pd.Series) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and the digits of each group of samples that have the same probes."""
    codes, keys = pd.factorize(sketches.str[:_KEY_LENGTH])
    for code in np.flatnonzero(keys != ""):
        rows = np.flatnonzero(codes == code)
        yield rows, parse_digits(sketches.iloc[rows].str[_KEY_LENGTH:].tolist())


def correlate_with_cohort(sketches: pd.Series) -> np.ndarray:
    """Return each sample's correlation with the mean sample; NaN in a small cohort."""
    correlations = np.full(len(sketches), np.nan)
    for rows, digits in _group_sketches(sketches):
        if len(rows) >= MIN_COHORT_SIZE:
            missing_counts = (digits == _MISSING_DIGIT).sum(axis=0)
            totals = digits.sum(axis=0, dtype=float) - _MISSING_DIGIT * missing_counts
            mean = (totals / np.maximum(len(rows) - missing_counts, 1)).astype(np.float32)
            for start in range(0, len(rows), _ROWS_PER_BLOCK):
                block = slice(start, start + _ROWS_PER_BLOCK)
                correlations[rows[block]] = correlate_rows(_BETA_BY_DIGIT[digits[block]], mean)
    return correlations


def correlate_with_nearest(sketches: pd.Series, is_selected: np.ndarray) -> np.ndarray:
    """Return each selected sample's highest correlation with another one; NaN for the others.

    The candidates are the first `_MAX_CANDIDATE_COUNT` selected and unselected samples, so that
    the cost is bounded and samples that are added later displace none.
    """
    nearest = np.full(len(sketches), np.nan)
    for rows, digits in _group_sketches(sketches) if is_selected.any() else ():
        selected, remaining = np.flatnonzero(is_selected[rows]), np.flatnonzero(~is_selected[rows])
        candidates = np.r_[selected[:_MAX_CANDIDATE_COUNT], remaining[:_MAX_CANDIDATE_COUNT]]
        candidate_betas = _BETA_BY_DIGIT[digits[candidates]]
        for index in selected:
            correlations = correlate_rows(candidate_betas, _BETA_BY_DIGIT[digits[index]])
            nearest[rows[index]] = np.fmax.reduce(correlations[candidates != index], initial=np.nan)
    return nearest
