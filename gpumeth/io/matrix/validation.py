"""Validation of a table's values against the roles of its columns."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.matrix.column_roles import (
    BETA,
    DETECTION,
    INTENSITY_THRESHOLD,
    METH,
    SIGNAL_ROLES,
    UNMETH,
)
from gpumeth.io.matrix.reader import (
    ON_SWAP_KEEP,
    ON_SWAP_STOP,
    SCALE_M_VALUES,
    SCALE_PERCENT,
    MatrixTable,
    TableSample,
)
from gpumeth.io.matrix.signal_swap import detect_signal_swap, format_swap_message
from gpumeth.io.sample_source import BETAS, SIGNALS, SampleSource
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

# Batch-corrected betas slightly exceed [0, 1]. M-values and percentages exceed it by far.
BETA_RANGE = (-0.25, 1.25)
_MAX_MEAN_P_VALUE, _MIN_P_VALUE_COUNT = 0.01, 100
_MAX_P_VALUE_BOUND = 0.01  # the detection threshold for deposited p-values
_SWAP_CHECK_SAMPLE_COUNT = 5
_HINTS = {
    SCALE_M_VALUES: "They look like M-values; if they are, --values m-values converts them.",
    SCALE_PERCENT: "They look like percentages; if they are, --values percent converts them.",
    SIGNALS: "They look like signals, but none is labelled as methylated. Give two files as "
    "--meth and --unmeth, or each sample's order of columns, as in --columns unmeth,meth,p.",
    DETECTION: "They look like detection p-values. Give the file as --detection-p, or add "
    "--values betas if they are betas.",
}


def _infer_scale(low: float, high: float) -> str:
    if low >= BETA_RANGE[0] and high <= BETA_RANGE[1]:
        return BETAS
    if INTENSITY_THRESHOLD < high < np.inf:
        return SIGNALS
    return (
        SCALE_M_VALUES if (low < BETA_RANGE[0] and high < 40) or high == np.inf else SCALE_PERCENT
    )


def _find_range_error(sample: TableSample, majority_scale: str) -> str:
    for role, (table, column) in sample.role_columns.items():
        low, high, _ = table.get_column_summary(column)
        label = f"Column {column.name} of {table.file}"
        range_text = f"{label} ranges from {low:g} to {high:g}"
        bound = table.get_largest_bound(column)
        if role != DETECTION and not np.isnan(bound):
            return f"{label} holds <{bound:g}. Only detection p-values may be upper bounds."
        if bound > _MAX_P_VALUE_BOUND:
            return (
                f"{label} holds <{bound:g}, which does not say whether the p-value is under "
                f"{_MAX_P_VALUE_BOUND:g}. Write the p-values as numbers, or 0 for those detected."
            )
        if role == DETECTION and (low < 0 or high > 1):
            return f"{range_text}, so it does not hold p-values."
        if np.isnan(low) and role in (BETA, *SIGNAL_ROLES):
            return f"{label} has no values."
        if role in SIGNAL_ROLES and low < high and not 100 <= high - low < np.inf:
            hint = "Give them without scaling or log transformation."
            return f"{range_text}, so it does not hold raw signals. {hint}"
        if role == BETA:
            scale = _infer_scale(low, high)
            if sample.scale in (SCALE_M_VALUES, SCALE_PERCENT):
                is_mismatched = sample.scale == SCALE_PERCENT and scale == SCALE_M_VALUES
                if scale == SIGNALS or is_mismatched or majority_scale == BETAS:
                    return f"{range_text}, so it does not hold {sample.scale}. Check --values."
            elif scale != BETAS:
                return f"{range_text}, so it does not hold betas. {_HINTS[scale]}"
            elif majority_scale != BETAS and not sample.scale:
                hint = _HINTS[majority_scale]
                return f"{table.file} does not hold betas, according to its values. {hint}"
    return ""


def _check_ranges(samples: Sequence[TableSample]) -> None:
    summaries = [
        table.get_column_summary(column)
        for table, column in (s.role_columns[BETA] for s in samples if BETA in s.role_columns)
    ]
    summaries = [summary for summary in summaries if not np.isnan(summary[0])]
    scale_counts = Counter(_infer_scale(low, high) for low, high, _ in summaries)
    majority_scale = next(
        (scale for scale, count in scale_counts.items() if 2 * count > len(summaries)), BETAS
    )
    has_enough_probes = len(samples[0].table.values.ids) >= _MIN_P_VALUE_COUNT
    if (
        summaries
        and majority_scale == BETAS
        and has_enough_probes
        and max(summary[2] for summary in summaries) < _MAX_MEAN_P_VALUE
    ):
        majority_scale = DETECTION
    for sample in samples:
        sample.error_message = _find_range_error(sample, majority_scale)


def validate_table_samples(sources: Sequence[SampleSource]) -> dict[MatrixTable, list[TableSample]]:
    """Read the tables and return their valid samples. Set `error_message` on invalid ones."""
    samples_by_table: dict[MatrixTable, list[TableSample]] = defaultdict(list)
    for source in sources:
        if isinstance(source, TableSample) and not source.error_message:
            samples_by_table[source.table].append(source)
    for samples in samples_by_table.values():
        _check_ranges(samples)
    valid_samples = {
        table: [s for s in samples if not s.error_message]
        for table, samples in samples_by_table.items()
    }
    return {table: samples for table, samples in valid_samples.items() if samples}


def check_not_swapped(samples: Sequence[TableSample], manifest: Manifest) -> None:
    """Apply `on_swap` if most of one table's `samples` are swapped.

    A single swapped sample fails later, in `read_sample`.
    """
    table = samples[0].table
    on_swap = table.options.on_swap
    samples = [sample for sample in samples if sample.data_type == SIGNALS]
    if not samples or on_swap == ON_SWAP_KEEP or (on_swap == ON_SWAP_STOP and len(samples) == 1):
        return
    subset = samples[:: max(len(samples) // _SWAP_CHECK_SAMPLE_COUNT, 1)]
    evidence = detect_signal_swap(manifest, [sample.read_signals(manifest) for sample in subset])
    if evidence and on_swap == ON_SWAP_STOP:
        raise GpumethError(format_swap_message(str(table.file), evidence))
    if evidence:
        log.warning(f"Exchanging the signals of {table.file}: as labelled, {evidence}.")
        for sample in samples:
            columns = sample.role_columns
            columns[METH], columns[UNMETH] = columns[UNMETH], columns[METH]
            sample.column_values["import_note"] = "signals exchanged"
