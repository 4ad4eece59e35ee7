"""Matching of signal columns to GEO samples by correlation with the series matrix's betas."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpumeth.io.manifest.model import Manifest
from gpumeth.io.matrix.column_roles import BETA, SIGNAL_ROLES
from gpumeth.io.matrix.reader import TableSample

VALUES_RULE = "values"
MIN_SAMPLE_COUNT = 4

_READ_PROBE_COUNT, _COMPARED_PROBE_COUNT, _MIN_PROBE_COUNT = 10_000, 1000, 200
# A match needs this correlation r, and at most this fraction of the next candidate's 1 - r.
_MIN_CORRELATION, _MAX_DISTANCE_RATIO = 0.7, 0.4


def _read_betas(samples: Sequence[TableSample], manifest: Manifest) -> np.ndarray:
    rows = []
    for sample in samples:
        columns = [
            pair for role, pair in sample.role_columns.items() if role in (BETA, *SIGNAL_ROLES)
        ]
        first_values, *other_values = (
            table.read_probe_subset(column, manifest) for table, column in columns
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            rows.append(
                first_values.clip(0) / (first_values.clip(0) + other_values[0].clip(0))
                if other_values
                else first_values
            )
    return np.where(np.isfinite(rows), rows, np.nan)


def _compute_unit_deviations(betas: np.ndarray) -> np.ndarray:
    """Return each sample's deviation from the probe means, centred and scaled to unit length."""
    centred = np.nan_to_num(betas - np.nanmean(betas, axis=0))
    centred -= centred.mean(axis=1, keepdims=True)
    return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)


def match_by_values(
    columns: Sequence[TableSample], reference_samples: Sequence[TableSample]
) -> dict[TableSample, str]:
    """Return the id of the reference sample that each column matches. Replicates stay unmatched."""
    if min(len(columns), len(reference_samples)) < MIN_SAMPLE_COUNT:
        return {}
    ids = reference_samples[0].table.values.ids
    ids = ids[:: max(len(ids) // _READ_PROBE_COUNT, 1)]
    manifest = Manifest("", pd.DataFrame(index=ids))
    column_betas = _read_betas(columns, manifest)
    reference_betas = _read_betas(reference_samples, manifest)
    is_usable = np.isnan(column_betas).mean(axis=0) < 0.2
    is_usable &= np.isnan(reference_betas).mean(axis=0) < 0.2
    if is_usable.sum() < _MIN_PROBE_COUNT:
        return {}
    column_betas, reference_betas = column_betas[:, is_usable], reference_betas[:, is_usable]
    variable_probes = np.argsort(np.nanvar(reference_betas, axis=0))[-_COMPARED_PROBE_COUNT:]
    column_deviations = _compute_unit_deviations(column_betas[:, variable_probes])
    reference_deviations = _compute_unit_deviations(reference_betas[:, variable_probes])
    distances = 1 - column_deviations @ reference_deviations.T
    matches = {}
    for row, nearest in enumerate(distances.argmin(axis=1)):
        other_distances = np.concatenate(
            [np.delete(distances[row], nearest), np.delete(distances[:, nearest], row)]
        )
        max_distance = min(1 - _MIN_CORRELATION, _MAX_DISTANCE_RATIO * other_distances.min() - 1e-3)
        if distances[row, nearest] < max_distance:
            matches[columns[row]] = reference_samples[nearest].sample_id
    return matches
