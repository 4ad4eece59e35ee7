"""Selection of the samples and probes that a step processes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.store.phenotypes import join_phenotypes
from gpumeth.store.qc_status import has_qc_results
from gpumeth.store.query import evaluate_condition
from gpumeth.store.reader import Store
from gpumeth.store.sample_filters import omit_rejected_samples, omit_samples
from gpumeth.store.schema import (
    IMPORTED_LAYERS,
    PENDING,
    PROBE,
    QC_GENOTYPES,
    QC_SKETCH,
    REMOVED,
    SKIPPED,
)
from gpumeth.store.sheet_updates import REPLACED_VALUES
from gpumeth.utils.identifiers import is_in
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

# Strand, conversion, design and replicate number, as in cg25324105_BC11.
REPLICATE_SUFFIX = r"_[TBN][CON][12]\d+$"


def match_samples(
    store: Store, where: str | None, column_subset: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of the samples in `column_subset` that meet `where` and are not removed."""
    is_selected = (store.samples["import_status"] != REMOVED).to_numpy()
    if column_subset is not None:
        is_selected = is_selected & np.isin(np.arange(len(is_selected)), column_subset)
    if where is not None:
        table = join_phenotypes(store, store.get_sample_table(), where)[0]
        is_selected = is_selected & evaluate_condition(table, where)
        if not is_selected.any():
            raise GpumethError(f"No sample of {store.path} meets --where {where!r}.")
    return is_selected


def build_sample_view(
    store: Store,
    where: str | None = None,
    column_subset: np.ndarray | None = None,
    required_columns: str = "",
) -> pd.DataFrame:
    """Return the selected samples with their phenotypes, whose dtypes are inferred from them."""
    table = store.get_sample_table()[match_samples(store, where, column_subset)]
    table = table.drop(columns=REPLACED_VALUES, errors="ignore")
    if has_qc_results(table):  # genotypes identify a subject, and sample tables are often shared
        table = table.drop(columns=[QC_GENOTYPES, QC_SKETCH], errors="ignore")
    return join_phenotypes(store, table, required_columns, include_frequent=True)[0]


def select_samples(
    store: Store,
    layer: str,
    where: str | None = None,
    *,
    column_subset: np.ndarray | None = None,
    include_betas: bool = False,
    include_failed: bool = False,
) -> np.ndarray:
    """Return the columns to analyse in `layer`. Log omitted samples, and raise for pending ones.

    With `include_betas`, include the samples that `layer` skips because they have only betas.
    """
    store.get_valid_layer(layer)
    table = store.samples
    is_selected = match_samples(store, where, column_subset)
    status = table["import_status"].to_numpy()
    is_skipped = np.zeros(len(table), bool)

    def exclude_samples(mask: np.ndarray, reason: str) -> None:
        nonlocal is_selected
        is_selected = omit_samples(table.index, is_selected, mask, reason)

    if (is_selected & (status == PENDING)).any():
        if not store.metadata.settled_sample_count:
            raise GpumethError(
                f"{store.path} is unfinished: its first import was stopped or is still running. "
                "Run that command again, or select the imported samples with "
                "--where \"import_status == 'ok'\"."
            )
        is_unsettled = np.arange(len(table)) >= store.metadata.settled_sample_count
        exclude_samples(is_unsettled, "of an unfinished import")
    is_selected = omit_rejected_samples(
        table, is_selected, store.path, include_failed=include_failed
    )
    if layer not in IMPORTED_LAYERS:
        is_pending = is_selected & (table[f"{layer}_status"] == PENDING).to_numpy()
        if is_pending.any():
            command = store.format_rebuild_command(layer, missing_only=True)
            raise GpumethError(
                f"Layer {layer} of {store.path} is unfinished: it is missing "
                f"{format_count(int(is_pending.sum()), 'sample')}. Run `{command}`, "
                f"or select the others with --where \"{layer}_status == 'ok'\"."
            )
        is_normalized = not store.metadata.layers[layer].is_corrected
        is_skipped = (table[f"{layer}_status"] == SKIPPED).to_numpy() & is_normalized
        if not include_betas:
            exclude_samples(is_skipped, "that came only as betas, which --include-betas would add")
    exclude_samples(~store.get_coverage(layer) & ~is_skipped, f"with no values in layer {layer}")
    if not is_selected.any():
        raise GpumethError(f"No usable sample is left in layer {layer} of {store.path}.")
    return np.flatnonzero(is_selected)


def find_listed_probes(ids: pd.Index, listed_ids: Sequence[str]) -> np.ndarray:
    """Return a boolean array of the `ids` that are listed, or are replicates of a listed one."""
    listed_index = pd.Index(list(listed_ids), dtype="str")
    base_ids = ids.str.replace(REPLICATE_SUFFIX, "", regex=True)
    return is_in(ids, listed_index) | is_in(base_ids, listed_index)


@dataclass(frozen=True)
class ProbeSelection:
    """Output row i is made from `rows[starts[i]:starts[i + 1]]`: one probe, or its replicates."""

    ids: pd.Index
    rows: np.ndarray
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, probe_slice: slice) -> "ProbeSelection":
        starts = self.starts[probe_slice.start : probe_slice.stop + 1]
        return ProbeSelection(
            self.ids[probe_slice], self.rows[starts[0] : starts[-1]], starts - starts[0]
        )

    def take(self, indices: np.ndarray) -> "ProbeSelection":
        counts = np.diff(self.starts)[indices]
        starts = np.concatenate([[0], np.cumsum(counts)])
        row_indices = np.repeat(self.starts[indices] - starts[:-1], counts) + np.arange(starts[-1])
        return ProbeSelection(self.ids[indices], self.rows[row_indices], starts)

    def filter_rows(self, is_retained: np.ndarray) -> "ProbeSelection":
        """Return the `rows` where `is_retained`. An id with no remaining row is dropped."""
        counts = np.add.reduceat(is_retained, self.starts[:-1], dtype=np.int64)
        starts = np.concatenate([[0], np.cumsum(counts[counts > 0])])
        return ProbeSelection(self.ids[counts > 0], self.rows[is_retained], starts)

    def strip_suffixes(self) -> "ProbeSelection":
        """Return a selection that groups each probe's replicates under its base id."""
        base_ids = self.ids.str.replace(REPLICATE_SUFFIX, "", regex=True)
        return _group_replicates(base_ids.repeat(np.diff(self.starts)), self.rows)

    def collapse_replicates(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of each probe's non-missing replicates, or the bitwise AND of flags."""
        if len(self.rows) == len(self.ids):
            return values
        if values.dtype.kind != "f":
            return np.bitwise_and.reduceat(values, self.starts[:-1], axis=1)
        is_present = ~np.isnan(values)
        totals = np.add.reduceat(np.where(is_present, values, 0), self.starts[:-1], 1, np.float64)
        counts = np.add.reduceat(is_present, self.starts[:-1], 1, np.float64)
        return (totals / np.where(counts > 0, counts, np.nan)).astype(values.dtype)


def _group_replicates(ids: pd.Index, rows: np.ndarray) -> ProbeSelection:
    codes, unique_ids = pd.factorize(ids)
    starts = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    return ProbeSelection(unique_ids, rows[np.argsort(codes, kind="stable")], starts)


def select_probes(
    store: Store, axis: str, requested_ids: Sequence[str] | None = None
) -> ProbeSelection:
    """Return `requested_ids` in the store's order, or by default all imported probes."""
    ids = store.read_axis(axis, []).index
    if requested_ids is None:
        rows = (
            np.flatnonzero(store.read_imported_probe_mask())
            if axis == PROBE
            else np.arange(len(ids))
        )
        return ProbeSelection(ids[rows], rows, np.arange(len(rows) + 1))
    unique_ids = pd.Index(requested_ids).unique()
    base_ids = ids.str.replace(REPLICATE_SUFFIX, "", regex=True)
    exact_rows = np.flatnonzero(is_in(ids, unique_ids))
    replicate_rows = np.flatnonzero(is_in(base_ids, unique_ids[~is_in(unique_ids, ids)]))
    rows = np.concatenate([exact_rows, replicate_rows])
    order = np.argsort(rows, kind="stable")
    selection = _group_replicates(
        ids[exact_rows].append(base_ids[replicate_rows])[order], rows[order]
    )
    if not len(selection):
        raise GpumethError(
            f"None of the listed probes is in {store.path}: {format_list(unique_ids)}."
        )
    if len(unknown_ids := unique_ids[~is_in(unique_ids, selection.ids)]):
        log.warning(
            f"{store.path} is missing {format_count(len(unknown_ids), 'listed probe')}: "
            f"{format_list(unknown_ids)}."
        )
    return selection
