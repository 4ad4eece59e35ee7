"""The report's alerts about failed samples, invalid layers and batch effects."""

import re
from dataclasses import dataclass

import pandas as pd

from gpumeth.errors import format_count, format_list
from gpumeth.methods.batch_correction.audit import ERRONEOUS, SUSCEPTIBLE
from gpumeth.methods.latent_factors.associations import compute_factor_associations
from gpumeth.methods.quality_control.unchecked import describe_unchecked
from gpumeth.reporting.data import ReportData
from gpumeth.reporting.plots.batch_effects import compute_component_r_squared
from gpumeth.store.schema import (
    CATEGORY_COLUMNS,
    DUPLICATE_OF,
    FAILED,
    IMPORTED_LAYERS,
    PENDING,
    QC_NOT_CHECKED,
    QC_VERSION,
)
from gpumeth.utils.type_inference import as_text

_MAX_REASON_GROUPS = 8
_MIN_ALERT_FRACTION, _MIN_CONFOUNDED_R_SQUARED, _MIN_ERRONEOUS_FRACTION = 0.05, 0.5, 0.001


@dataclass(frozen=True)
class ReportAlert:
    text: str
    samples: str = ""
    is_serious: bool = False


def _create_reason_alerts(
    description: str, reasons: pd.Series, *, is_serious: bool
) -> list[ReportAlert]:
    """Return an alert for each group of `reasons` that differ only in numbers and paths."""
    messages = as_text(reasons).str.split("; ").explode()
    messages = messages[messages != ""]
    patterns = messages.map(lambda text: re.sub(r"\S*[\d/]\S*", "", text)).to_numpy()
    groups = sorted((group for _, group in messages.groupby(patterns)), key=len, reverse=True)
    alerts = []
    for group in groups[:_MAX_REASON_GROUPS]:
        text = f"{format_count(group.index.nunique(), 'sample')} {description}"
        if group.nunique() > 1:
            text += ", for example"
        text += f": {group.iloc[0].rstrip('.')}."
        alerts.append(ReportAlert(text, format_list(group.index.unique()), is_serious))
    return alerts


def _list_sample_alerts(data: ReportData) -> list[ReportAlert]:
    table, alerts = data.samples[~data.samples["excluded"]], []
    steps = {"import": "could not be imported"}
    steps |= {n: f"failed in layer {n}" for n in data.store.layer_names if n not in IMPORTED_LAYERS}
    for step, description in steps.items():
        status = table[f"{step}_status"]
        alerts += _create_reason_alerts(
            description, table[f"{step}_reason"][status == FAILED], is_serious=True
        )
        if len(pending_ids := table.index[status == PENDING]):
            text = f"The step {step} is unfinished for {format_count(len(pending_ids), 'sample')}."
            alerts.append(ReportAlert(text, format_list(pending_ids), True))
    if "qc_status" in table:
        alerts += _create_reason_alerts(
            "failed quality control", table["qc_reasons"], is_serious=True
        )
        alerts += _create_reason_alerts("should be reviewed", table["qc_notes"], is_serious=False)
    imported = data.imported_samples
    qc_status = imported.get("qc_status", pd.Series(index=imported.index))
    if len(unchecked_ids := imported.index[qc_status.isna()]):
        text = f"`gpumeth qc` has not checked {format_count(len(unchecked_ids), 'sample')}."
        alerts.append(ReportAlert(text, format_list(unchecked_ids)))
    if DUPLICATE_OF in table and len(duplicates := table[DUPLICATE_OF].dropna()):
        text = f"The values of {format_count(len(duplicates), 'sample')} duplicate another sample."
        alerts.append(
            ReportAlert(text, format_list(f"{a} of {b}" for a, b in duplicates.items()), True)
        )
    return alerts


def _list_batch_alerts(data: ReportData) -> list[ReportAlert]:
    alerts, r_squared, variables = [], compute_component_r_squared(data), data.variables
    for name in (name for name in CATEGORY_COLUMNS if name in r_squared.index):
        fraction = r_squared.loc[name].to_numpy(float) @ data.components.attrs["variance_explained"]  # type: ignore[union-attr]
        if fraction >= _MIN_ALERT_FRACTION:
            alerts.append(
                ReportAlert(
                    f"Samples differ by {name}: it explains {fraction:.0%} of the variation in the "
                    f"most variable probes of {data.layer}. Test with --batch {name}."
                )
            )
    covariates = variables.drop(columns=list(CATEGORY_COLUMNS), errors="ignore")
    binary_columns = [
        name
        for name in covariates
        if covariates[name].nunique() == 2 and covariates[name].notna().all()
    ]
    if binary_columns and (batch_columns := variables.filter(CATEGORY_COLUMNS)).shape[1]:
        confounded = compute_factor_associations(
            covariates[binary_columns].apply(lambda column: pd.factorize(column)[0]), batch_columns
        )
        confounded = confounded[
            (confounded["adjusted_r_squared"] >= _MIN_CONFOUNDED_R_SQUARED)
            & (confounded["p"] < 1e-3)
        ]
        for batch_column, rows in confounded.groupby("column"):
            alerts.append(
                ReportAlert(
                    f"The layout is unbalanced: {format_list(rows.index)} is confounded with "
                    f"{batch_column!s}, whose effects can then cause false positives."
                )
            )
    if (correction := data.correction) is None:
        return alerts
    fractions = correction.probe_metrics["verdict"].value_counts(normalize=True)
    if correction.is_trial:
        if (fraction := fractions.get(SUSCEPTIBLE, 0)) >= _MIN_ALERT_FRACTION:
            text = f"In {fraction:.0%} of probes, slide explains a third or more of the variance."
            alerts.append(ReportAlert(f"{text} Test with --batch slide."))
    elif (fraction := fractions.get(ERRONEOUS, 0)) >= _MIN_ERRONEOUS_FRACTION:
        text = f"From {correction.title}, {fraction:.1%} of probes became more variable."
        alerts.append(ReportAlert(f"{text} `gpumeth audit` lists them."))
    return alerts


def list_unchecked_alerts(data: ReportData) -> list[ReportAlert]:
    """Return an alert for each set of samples on which the same checks could not run."""
    table = data.samples[~data.samples["excluded"]]
    if QC_VERSION not in table:
        return []
    descriptions = describe_unchecked(table[QC_NOT_CHECKED], table["qc_sex"])
    return [ReportAlert(sentence, format_list(ids)) for sentence, ids in descriptions]


def list_alerts(data: ReportData) -> list[ReportAlert]:
    alerts = [ReportAlert(error_message, "", True) for error_message in data.layer_errors]
    alerts += _list_sample_alerts(data) + _list_batch_alerts(data)
    return sorted(alerts, key=lambda alert: not alert.is_serious)
