"""The failure reasons and notes that the checks collect for each sample."""

from collections.abc import Collection

import numpy as np
import pandas as pd

MIN_COHORT_SIZE = 8

_MAD_TO_SD = 1.4826
_MIN_LOG_SD = 0.15


class QcResults:
    def __init__(self, table: pd.DataFrame, failing_checks: Collection[str]) -> None:
        self.table, self._failing_checks = table, failing_checks
        self.reasons, self.notes = np.full((2, len(table)), "", object)

    def get_metric(self, column: str) -> np.ndarray:
        """Return the values of `column`. Missing ones are NaN, which triggers no check."""
        return np.asarray(self.table.get(column, np.full(len(self.table), np.nan)), float)

    def add_message(self, check: str, mask: np.ndarray, template: str, *values: np.ndarray) -> None:
        """Add a reason if `check` is one that fails samples, and otherwise a note."""
        messages = self.reasons if check in self._failing_checks else self.notes
        for row in np.flatnonzero(mask):
            message = template.format(*(array[row] for array in values))
            messages[row] = f"{messages[row]}; {message}" if messages[row] else message


def compute_robust_scores(log_values: np.ndarray) -> np.ndarray:
    """Return each value's distance from the median in robust SDs; 0 in a small cohort."""
    if np.isfinite(log_values).sum() < MIN_COHORT_SIZE:
        return np.zeros(len(log_values))
    deviations = log_values - np.nanmedian(log_values)
    return deviations / max(_MAD_TO_SD * np.nanmedian(np.abs(deviations)), _MIN_LOG_SD)
