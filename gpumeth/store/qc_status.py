"""The QC columns of the sample table: name conflicts with sheets, and invalidation."""

from typing import Any

import numpy as np
import pandas as pd

from gpumeth.store.reader import Store
from gpumeth.store.recorded_sex import is_sex_column
from gpumeth.store.schema import (
    PENDING,
    QC_BETA_METRICS,
    QC_COLUMNS,
    QC_CONTROL_PREFIX,
    QC_MEASURED_FROM,
    QC_NOT_CHECKED,
    QC_SKETCH,
    QC_STATUS,
    QC_VERSION,
)
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import as_text

log = get_logger(__name__)


def is_qc_column(name: str) -> bool:
    return name in QC_COLUMNS or name.startswith(QC_CONTROL_PREFIX)


def has_qc_results(table: pd.DataFrame) -> bool:
    """Return whether QC has run. If not, a column such as `qc_status` came from a sheet."""
    return QC_MEASURED_FROM in table


def match_qc_status(table: pd.DataFrame, status: str) -> np.ndarray:
    if not has_qc_results(table):
        return np.zeros(len(table), bool)
    return (table[QC_STATUS] == status).to_numpy()


def get_last_qc_options(store: Store) -> dict[str, Any]:
    entries = (entry for entry in reversed(store.metadata.history) if entry["action"] == "qc")
    return next((entry["options"] for entry in entries), {})


def rename_conflicting_qc_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the prefix `sheet_` on sheet columns that have a QC column's name."""
    names = list(filter(is_qc_column, table.columns))
    if has_qc_results(table):  # without QC_VERSION, the results predate `newer_columns`
        newer_columns = () if QC_VERSION in table else (*QC_BETA_METRICS, QC_NOT_CHECKED, QC_SKETCH)
        names = [name for name in names if name in newer_columns]
    for name in names:
        new_name = f"sheet_{name}"
        while new_name in table:
            new_name = f"sheet_{new_name}"
        log.warning(
            f"gpumeth has its own column {name}; that of the sample sheet is now {new_name}."
        )
        table = table.rename(columns={name: new_name})
    return table


def invalidate_qc_status(writer: StoreWriter, previous_samples: pd.DataFrame) -> None:
    """Mark QC as pending where the recorded sex or subject differs from `previous_samples`."""
    if not has_qc_results(writer.samples):
        return
    subject = get_last_qc_options(writer).get("subject")
    for name, column in list(writer.samples.items()):
        if name == subject or is_sex_column(str(name)):
            previous_text = as_text(previous_samples[name]) if name in previous_samples else ""
            is_changed = as_text(column) != previous_text
            has_status = writer.samples[QC_STATUS] != ""
            writer.set_column_values(QC_STATUS, np.flatnonzero(is_changed & has_status), PENDING)
