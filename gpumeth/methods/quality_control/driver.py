"""`qc`: measure the new samples, then evaluate the checks for all from the sample table."""

import numpy as np
import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.manifest.control_beads import identify_chip
from gpumeth.methods.quality_control import identity
from gpumeth.methods.quality_control.checks import QcThresholds, evaluate_checks
from gpumeth.methods.quality_control.cohort import correlate_with_cohort
from gpumeth.methods.quality_control.controls import LIMITS
from gpumeth.methods.quality_control.sample_metrics import SampleMeasurer
from gpumeth.methods.quality_control.sex import predict_sex
from gpumeth.methods.quality_control.unchecked import describe_unchecked, find_unchecked
from gpumeth.store.phenotypes import join_phenotypes
from gpumeth.store.qc_status import (
    get_last_qc_options,
    has_qc_results,
    match_qc_status,
    rename_conflicting_qc_columns,
)
from gpumeth.store.reader import Store
from gpumeth.store.schema import (
    CONTROL,
    FAILED,
    OK,
    QC_CONTROL_PREFIX,
    QC_GENOTYPES,
    QC_MEASURED_FROM,
    QC_METRICS,
    QC_NOT_CHECKED,
    QC_SKETCH,
    QC_STATUS,
    QC_SUBJECT,
    QC_TEXT_COLUMNS,
    QC_VERSION,
    REMOVED,
)
from gpumeth.store.staging import PartitionResult
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

# Increment this whenever a metric's definition changes, so that stored samples are measured again.
METRICS_VERSION = 2

_METRIC_COLUMNS = (*QC_METRICS, *(QC_CONTROL_PREFIX + name for name in LIMITS))
_BYTES_PER_VALUE = 16


def _get_merged_metrics(store: Store, *, is_merged: bool) -> pd.DataFrame:
    """Return the metrics to keep because a merge across platforms has dropped their layers."""
    table = store.samples
    metrics = table[list(_METRIC_COLUMNS)].copy()
    metrics.loc[store.get_coverage("meth") | (not is_merged)] = np.nan
    # In unversioned metrics, `qc_y` is wrong on EPIC v2. Sex is predicted from the betas instead.
    metrics.loc[table[QC_VERSION].isna(), ["qc_x", "qc_y"]] = np.nan
    return metrics


def _measure_samples(writer: StoreWriter, columns: np.ndarray, engine: Engine) -> None:
    engine.choose_device(len(columns), writer.n_probes)
    measurer = SampleMeasurer(writer, engine.device)
    fingerprints = writer.samples["import_fingerprint"].to_numpy(object)
    merged_metrics = _get_merged_metrics(writer, is_merged=measurer.is_merged).to_numpy(float)

    def measure_partition(partition: np.ndarray) -> PartitionResult:
        empty_texts = np.full(len(partition), "", object)
        values = dict.fromkeys((QC_SUBJECT, QC_GENOTYPES, QC_SKETCH), empty_texts)
        values |= measurer.measure_samples(partition)
        for name, merged in zip(_METRIC_COLUMNS, merged_metrics[partition].T, strict=True):
            values[name] = np.where(np.isnan(merged), values.get(name, np.nan), merged)
        version = np.full(len(partition), float(METRICS_VERSION))
        return PartitionResult(
            partition, values | {QC_MEASURED_FROM: fingerprints[partition], QC_VERSION: version}
        )

    partitions = writer.partition_by_shard(columns)
    partition_bytes = _BYTES_PER_VALUE * writer.n_probes * max(map(len, partitions))
    with writer.commit_in_background() as on_result:
        engine.run_tasks(
            "Checking quality",
            measure_partition,
            partitions,
            partition_bytes=partition_bytes,
            on_result=on_result,
        )


def _assign_subjects(writer: StoreWriter, engine: Engine) -> None:
    """Label each subject by its first column number, since sample ids may have to be erased."""
    columns = np.flatnonzero(writer.samples[QC_GENOTYPES] != "")
    labels = writer.samples[QC_SUBJECT].iloc[columns]
    if (labels == "").any():
        calls = identity.parse_digits(writer.samples[QC_GENOTYPES].iloc[columns].tolist())
        known_codes = pd.factorize(labels.mask(labels == ""))[0]
        first_columns = columns[identity.find_first_subject_rows(calls, known_codes, engine)]
        new_labels = [f"person-{column + 1}" for column in first_columns.tolist()]
        writer.set_column_values(QC_SUBJECT, columns, new_labels)


def _join_phenotypes(store: Store, thresholds: QcThresholds) -> pd.DataFrame:
    return join_phenotypes(store, store.samples, thresholds.subject or "", include_sex=True)[0]


def _is_measured(table: pd.DataFrame) -> np.ndarray:
    return ((table["import_status"] == OK) & (table[QC_MEASURED_FROM] != "")).to_numpy()


def update_qc_status(writer: StoreWriter, thresholds: QcThresholds | None = None) -> None:
    """Re-evaluate any QC results from the sample table, without reading a layer or committing."""
    if not has_qc_results(writer.samples):
        return
    thresholds = thresholds or QcThresholds.from_json(get_last_qc_options(writer))
    if not len(columns := np.flatnonzero(_is_measured(writer.samples))):
        return
    _add_columns(writer)
    table = writer.samples.iloc[columns]
    sex_metrics = (table[f"qc_{n}"].to_numpy() for n in ("x", "y", "x_methylation", "y_contrast"))
    writer.set_column_values("qc_sex", columns, predict_sex(*sex_metrics))
    correlations = correlate_with_cohort(table[QC_SKETCH])
    writer.set_column_values("qc_cohort_correlation", columns, correlations)
    table = _join_phenotypes(writer, thresholds).iloc[columns]
    chip = identify_chip(writer.read_axis(CONTROL)) or writer.metadata.platform
    reasons, notes = evaluate_checks(table, thresholds, chip)
    writer.set_column_values(QC_NOT_CHECKED, columns, find_unchecked(table, thresholds))
    writer.set_column_values(QC_STATUS, columns, np.where(reasons == "", OK, FAILED).astype(object))
    writer.set_column_values("qc_reasons", columns, reasons)
    writer.set_column_values("qc_notes", columns, notes)


def _add_columns(writer: StoreWriter) -> None:
    if "qc" in writer.metadata.layers:
        raise GpumethError(
            f"{writer.path} has a layer named qc, whose sample columns quality control needs. "
            "Import the samples into a new store, and give that layer another name."
        )
    table = rename_conflicting_qc_columns(writer.samples)
    fill_values: dict[str, str | float] = dict.fromkeys(QC_TEXT_COLUMNS, "")
    fill_values |= dict.fromkeys((*_METRIC_COLUMNS, QC_VERSION), np.nan)
    if missing_columns := {name: value for name, value in fill_values.items() if name not in table}:
        writer.samples = pd.concat([table, pd.DataFrame(missing_columns, table.index)], axis=1)


def run_quality_control(
    writer: StoreWriter, engine: Engine, thresholds: QcThresholds | None = None
) -> None:
    """Compute and commit the metrics and QC statuses. `thresholds` defaults to those last used."""
    if (
        thresholds
        and thresholds.subject
        and thresholds.subject not in _join_phenotypes(writer, thresholds)
    ):
        raise GpumethError(
            f"--subject names {thresholds.subject}, but {writer.path} has no such sample column. "
            f"`gpumeth info {writer.path}` lists them."
        )
    thresholds = thresholds or QcThresholds.from_json(get_last_qc_options(writer))
    is_imported = (writer.samples["import_status"] == OK).to_numpy()
    if not is_imported.any():
        return
    _add_columns(writer)
    is_current = (writer.samples[QC_VERSION] >= METRICS_VERSION).to_numpy()
    pending_columns = np.flatnonzero(is_imported & ~(_is_measured(writer.samples) & is_current))
    if len(pending_columns) or thresholds.to_json() != get_last_qc_options(writer):
        writer.append_history("qc", samples=len(pending_columns), options=thresholds.to_json())
    if len(pending_columns):
        _measure_samples(writer, pending_columns, engine)
    _assign_subjects(writer, engine)
    update_qc_status(writer, thresholds)
    writer.commit()
    for message, _ in describe_unchecked(writer.samples[QC_NOT_CHECKED], writer.samples["qc_sex"]):
        log.warning(message)
    if len(failed_ids := writer.samples.index[match_qc_status(writer.samples, FAILED)]):
        log.warning(
            f"{format_count(len(failed_ids), 'sample')} failed quality control: "
            f"{format_list(failed_ids)}. Later steps exclude them, unless given --include-failed."
        )


def build_qc_table(store: Store) -> pd.DataFrame:
    """Return a row for each sample. Samples that were not imported count as failed."""
    table = store.samples[store.samples["import_status"] != REMOVED]
    if not has_qc_results(table):
        raise GpumethError(f"{store.path} has no imported sample to check.")
    result = table[
        ["qc_reasons", "qc_notes", QC_NOT_CHECKED, "qc_sex", QC_SUBJECT, *_METRIC_COLUMNS]
    ]
    result = result.rename(columns=lambda name: name.removeprefix("qc_"))
    import_reason = table["import_reason"].replace("", "its import is unfinished")
    result["reasons"] = result["reasons"].where(
        table["import_status"] == OK, "not imported: " + import_reason
    )
    result.insert(0, "passed", match_qc_status(table, OK))
    return result
