"""Which checks could not run on each sample, and why."""

import numpy as np
import pandas as pd

from gpumeth.errors import format_count
from gpumeth.methods.quality_control.checks import CHECKS, QcThresholds
from gpumeth.methods.quality_control.sex import FEMALE, MALE, get_recorded_sex
from gpumeth.store.schema import QC_CONTROL_PREFIX, QC_SUBJECT
from gpumeth.utils.type_inference import as_text

_CONTROL_METRICS = ("1_green", "1_red", "2")
# A check has run if the sample has any of its metrics.
_METRICS = {
    "detection": ["qc_detection", "qc_detection_negative"],
    "beads": ["qc_few_beads"],
    "intensity": ["qc_intensity"],
    "dye": ["qc_dye_bias"],
    "conversion": [f"{QC_CONTROL_PREFIX}conversion_{name}" for name in _CONTROL_METRICS],
    "specificity": [f"{QC_CONTROL_PREFIX}specificity_{name}" for name in _CONTROL_METRICS],
    "missing": ["qc_beta_count"],
    "distribution": ["qc_bimodality"],
    "profile": ["qc_profile_correlation"],
}
_CAUSES = {
    "detection": "no detection p-values",
    "beads": "no bead counts",
    "intensity": "no signals",
    "dye": "no type I signals",
    "conversion": "no usable control beads",
    "specificity": "no usable control beads",
    "missing": "measured by an earlier release",
    "distribution": "too few probes",
    "profile": "too few reference CpGs",
    "identity": "no usable human genotypes, or no subject",
}
_NO_RECORDED_SEX = "no recorded sex was found to compare"
_NO_PREDICTED_SEX = "X and Y give no clear call"


def find_unchecked(table: pd.DataFrame, thresholds: QcThresholds) -> np.ndarray:
    """Return for each sample of `table` the names of the checks that could not run, as text."""
    is_unchecked = {check: table[names].isna().all(axis=1) for check, names in _METRICS.items()}
    predicted = table["qc_sex"].to_numpy(object)
    has_call = table["qc_sex"].isin([FEMALE, MALE])
    is_unchecked["sex"] = ~has_call | (get_recorded_sex(table, predicted) == "")
    is_unchecked["identity"] = table[QC_SUBJECT] == ""
    if thresholds.subject in table:
        is_unchecked["identity"] |= as_text(table[thresholds.subject]).str.strip() == ""
    bits = sum(is_unchecked[check].to_numpy(int) << bit for bit, check in enumerate(CHECKS))
    codes, patterns = pd.factorize(np.asarray(bits))
    texts = [
        ", ".join(check for bit, check in enumerate(CHECKS) if pattern >> bit & 1)
        for pattern in patterns
    ]
    return np.array(texts, object)[codes]


def mask_unchecked(not_checked: pd.Series) -> dict[str, np.ndarray]:
    """Return a mask of samples for each check, from the result of `find_unchecked`."""
    texts = as_text(not_checked)
    return {check: texts.str.contains(check).to_numpy() for check in CHECKS}


def describe_unchecked(not_checked: pd.Series, sex: pd.Series) -> list[tuple[str, pd.Index]]:
    """Return a message and the sample ids for each set of samples with the same skipped checks."""
    has_call = sex.isin([FEMALE, MALE]).to_numpy()
    masks = {}
    for check, mask in mask_unchecked(not_checked).items():
        if check == "sex":
            masks[f"sex ({_NO_RECORDED_SEX})"] = mask & has_call
            masks[f"sex ({_NO_PREDICTED_SEX})"] = mask & ~has_call
        else:
            masks[f"{check} ({_CAUSES[check]})"] = mask
    labels_by_samples: dict[bytes, list[str]] = {}
    for label, mask in masks.items():
        if mask.any():
            labels_by_samples.setdefault(mask.tobytes(), []).append(label)
    descriptions = []
    for labels in labels_by_samples.values():
        ids = not_checked.index[masks[labels[0]]]
        message = f"Not checked in {format_count(len(ids), 'sample')}: {', '.join(labels)}."
        descriptions.append((message, ids))
    return descriptions
