"""The drivers of `audit` and `intersect`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.errors import GpumethError, format_list, validate_choice
from gpumeth.io.compression import FileType, detect_file_type
from gpumeth.io.delimited import read_rows
from gpumeth.io.matrix.dialect import PROBE_ID
from gpumeth.io.tables.id_lists import read_probe_list
from gpumeth.io.tables.indexed import read_annotation_table
from gpumeth.io.tables.sidecars import FactorTable
from gpumeth.methods.batch_correction.audit import ERRONEOUS, NEITHER, SUSCEPTIBLE, CorrectionAudit
from gpumeth.methods.batch_correction.batch_design import build_batch_labels
from gpumeth.methods.batch_correction.protection import read_recorded_sex
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

CLASSIFICATIONS = {"erroneous": ERRONEOUS, "susceptible": SUSCEPTIBLE}


def audit_matrices(
    before: BetaMatrix,
    after: BetaMatrix,
    batch: str,
    excluded_batches: Sequence[str],
    cell_fractions: FactorTable | None,
) -> pd.DataFrame:
    if not (
        before.probes.index.equals(after.probes.index)
        and before.samples.index.equals(after.samples.index)
    ):
        raise GpumethError("`before` and `after` must have the same probes and samples, in order.")
    labels = build_batch_labels(before.samples, batch)
    if unknown_batches := sorted(set(excluded_batches) - set(labels)):
        raise GpumethError(
            f"--set-aside names {format_list(unknown_batches)}, but the batches are "
            f"{format_list(labels.unique())}."
        )
    if labels.isin(excluded_batches).all():
        raise GpumethError("--set-aside excludes every sample.")
    groupings = {"batch": pd.factorize(labels)[0]}
    if len(np.unique((sex := pd.factorize(read_recorded_sex(before.samples))[0]).clip(0))) > 1:
        groupings["sex"] = sex
    fractions = (
        None if cell_fractions is None else cell_fractions.get_sample_values(before.samples.index)
    )
    is_included = ~labels.isin(excluded_batches).to_numpy()
    table = CorrectionAudit(before, after, groupings, is_included, fractions).audit_probes()
    counts = table["verdict"].value_counts()
    log.info(
        f"Of {len(table):,} probes, {(table['clusters'] > 1).sum():,} are clustered, "
        f"{counts.get(SUSCEPTIBLE, 0):,} {SUSCEPTIBLE} and "
        f"{counts.get(ERRONEOUS, 0):,} {ERRONEOUS}."
    )
    table = table.join(before.probes.drop(columns=table.columns, errors="ignore"))
    return before.load_flags().append_to(table)


def read_classified_probes(path_or_table: Path | pd.DataFrame, classification: str) -> pd.Index:
    """Return an audit table's probes that have `classification`, or all probes of an id list."""
    if isinstance(path_or_table, Path) and not _is_audit(path_or_table):
        return pd.Index(read_probe_list(path_or_table), dtype="str")
    table = read_annotation_table(path_or_table)
    if "verdict" not in table:
        return table.index
    classifications = table["verdict"].astype("str").str.strip().str.lower()
    invalid_values = classifications[~classifications.isin([*CLASSIFICATIONS.values(), NEITHER])]
    if len(invalid_values):
        raise GpumethError(
            f"{invalid_values.index[0]} has the invalid verdict {invalid_values.iloc[0]!r}. "
            f"Valid verdicts: {SUSCEPTIBLE}, {ERRONEOUS}, {NEITHER}."
        )
    return table.index[classifications == classification]


def _is_audit(path: Path) -> bool:
    return detect_file_type(path) is FileType.PARQUET or any(
        value.lower() == "verdict"
        for _, row in read_rows(path, is_id=PROBE_ID.match)[:10]
        for value in row
    )


def intersect_lists(
    lists: Sequence[Path | pd.DataFrame], classification: str, min_count: int | None
) -> pd.DataFrame:
    label = CLASSIFICATIONS[validate_choice("--verdict", classification, CLASSIFICATIONS)]
    if not 1 <= (min_count := len(lists) if min_count is None else min_count) <= len(lists):
        raise GpumethError(
            f"--least must be from 1 to the number of audits, which is {len(lists)}."
        )
    probe_lists = [read_classified_probes(path_or_table, label).unique() for path_or_table in lists]
    counts = probe_lists[0].append(probe_lists[1:]).value_counts().sort_index()
    table = counts[counts >= min_count].rename("audits").rename_axis("probe_id").to_frame()
    return table.assign(verdict=label)
