"""Sample filters based on a store's status columns, for stores and for data read from them."""

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.store.qc_status import match_qc_status
from gpumeth.store.schema import FAILED, OK, PENDING
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import as_text

log = get_logger(__name__)


def omit_samples(
    ids: pd.Index, is_selected: np.ndarray, mask: np.ndarray, reason: str
) -> np.ndarray:
    """Return `is_selected` without the samples in `mask`, and log their ids with `reason`."""
    if (is_omitted := is_selected & mask).any():
        count_text = format_count(int(is_omitted.sum()), "sample")
        log.warning(f"Leaving out {count_text} {reason}: {format_list(ids[is_omitted])}.")
    return is_selected & ~mask


def omit_rejected_samples(
    table: pd.DataFrame, is_selected: np.ndarray, source: object, *, include_failed: bool
) -> np.ndarray:
    """Return `is_selected` without the samples that are excluded, or failed import or QC."""
    flags = table["excluded"]
    is_excluded = np.array(flags if flags.dtype == bool else as_text(flags).str.lower() == "true")
    is_selected = omit_samples(table.index, is_selected, is_excluded, "marked as excluded")
    is_failed = (table["import_status"] == FAILED).to_numpy()
    is_selected = omit_samples(table.index, is_selected, is_failed, "that could not be imported")
    if include_failed:
        return is_selected
    if (is_outdated := is_selected & match_qc_status(table, PENDING)).any():
        raise GpumethError(
            f"The quality control of {source} is stale: a sheet has changed the sex or "
            f"subject of {format_list(table.index[is_outdated])}. Run `gpumeth qc` on it again."
        )
    reason = "that failed quality control, which --include-failed would add"
    return omit_samples(table.index, is_selected, match_qc_status(table, FAILED), reason)


def omit_unusable_samples(
    table: pd.DataFrame, is_selected: np.ndarray, layer: str | None, *, include_failed: bool
) -> np.ndarray:
    """Apply the store's filters to in-memory betas from `layer`, if `table` came from a store."""
    if not {"import_status", "excluded"} <= set(table.columns):
        return is_selected
    is_selected = omit_rejected_samples(
        table, is_selected, "the store", include_failed=include_failed
    )
    for column in table.columns.intersection(["import_status", f"{layer}_status"]):
        is_incomplete = (table[column] != OK).to_numpy()
        reason = f"whose {column} is not ok"
        is_selected = omit_samples(table.index, is_selected, is_incomplete, reason)
    if not is_selected.any():
        raise GpumethError("No usable sample is left among these betas.")
    return is_selected
