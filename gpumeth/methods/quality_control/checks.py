"""The checks that turn each sample's metrics into failure reasons and notes.

Comparisons with the cohort produce only notes, so that adding arrays from another scanner or
tissue never fails existing samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, validate_choice
from gpumeth.io.manifest.control_beads import MAMMAL_CHIP
from gpumeth.methods.quality_control import DEFAULT_MIN_DETECTION, DEFAULT_MIN_INTENSITY
from gpumeth.methods.quality_control.beta_checks import (
    check_beta_outliers,
    check_betas,
    check_missing,
)
from gpumeth.methods.quality_control.controls import LIMITS
from gpumeth.methods.quality_control.findings import QcResults, compute_robust_scores
from gpumeth.methods.quality_control.sex import (
    FEMALE,
    MAX_MALE_X_METHYLATION,
    UNCLEAR,
    get_recorded_sex,
)
from gpumeth.store.schema import COLOURS, DEFAULT_LAYER, QC_CONTROL_PREFIX, QC_SUBJECT
from gpumeth.utils.json_objects import JsonObject
from gpumeth.utils.type_inference import as_text

CHECKS = (
    "detection",
    "beads",
    "intensity",
    "dye",
    "conversion",
    "specificity",
    "missing",
    "distribution",
    "profile",
    "sex",
    "identity",
)

_MIN_DETECTION_OVER_NEGATIVES = 0.95
# In any one species, about a fifth of Mammal40's probes have no target to detect.
_MAMMAL_USABLE_FRACTION = 0.8
_MAX_FEW_BEADS_FRACTION = 0.1
_MAX_DYE_BIAS = 8.0
_MAX_SNP_OUTLIER_FRACTION = 0.25
_CONVERSION_WARNING_RATIO = 2.0
_MIN_RELATIVE_INTENSITY = 0.5
_MIN_OUTLIER_SCORE = 5.0  # robust SDs
_CONTROL_MESSAGES = {
    "staining": "weak staining",
    "extension": "weak extension",
    "hybridization": "uneven hybridization",
    "target": "poor target removal",
    "conversion": "poor bisulphite conversion",
    "specificity": "poor specificity",
    "non": "weak non-polymorphic controls",
}


@dataclass(frozen=True)
class QcThresholds(JsonObject):
    subject: str | None = None  # the column that identifies each sample's subject
    min_detection: float = DEFAULT_MIN_DETECTION
    min_intensity: float = float(DEFAULT_MIN_INTENSITY)
    ignore: Sequence[str] = ()  # checks that give notes, not failures

    JSON_KEYS: ClassVar = {
        "subject": "subject",
        "min_detection": "min_detection",
        "min_intensity": "min_intensity",
        "ignore": "ignore",
    }

    def __post_init__(self) -> None:
        if not 0 <= self.min_detection <= 1:
            raise GpumethError(
                f"--min-detection cannot be {self.min_detection:g}. Use a fraction from 0 to 1."
            )
        if not 0 <= self.min_intensity < np.inf:
            raise GpumethError(f"--min-intensity cannot be {self.min_intensity:g}. Use 0 or more.")
        check_names = {validate_choice("--ignore", check.strip(), CHECKS) for check in self.ignore}
        object.__setattr__(self, "ignore", sorted(check_names))


def _check_signals(results: QcResults, thresholds: QcThresholds, usable_fraction: float) -> None:
    add = results.add_message
    rate, negative_rate, few_beads, intensity, dye_bias = (
        results.get_metric(f"qc_{name}")
        for name in ("detection", "detection_negative", "few_beads", "intensity", "dye_bias")
    )
    is_low = rate < thresholds.min_detection * usable_fraction
    add("detection", is_low, "low detection ({:.1%} of probes)", rate)
    is_low = negative_rate < _MIN_DETECTION_OVER_NEGATIVES * usable_fraction
    template = "low detection over the negative controls ({:.1%} of probes)"
    add("detection", is_low, template, negative_rate)
    add("beads", few_beads > _MAX_FEW_BEADS_FRACTION, "few beads ({:.1%} of probes)", few_beads)
    is_low = intensity < thresholds.min_intensity
    add("intensity", is_low, "dim (median intensity {:.0f})", intensity)
    is_biased = (dye_bias > _MAX_DYE_BIAS) | (dye_bias < 1 / _MAX_DYE_BIAS)
    add("dye", is_biased, "dye bias (red is {:.2f} times green)", dye_bias)


def _find_worst_control(results: QcResults, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's value and limit of the metric that is lowest relative to its limit."""
    values = np.array([results.get_metric(QC_CONTROL_PREFIX + name) for name in names])
    limits = np.array([LIMITS[name] for name in names])
    worst = np.nan_to_num(values / limits[:, None], nan=np.inf).argmin(axis=0)
    return values[worst, np.arange(len(worst))], limits[worst]


def _check_controls(results: QcResults) -> None:
    # These compare a signal with a fixed level, so a high scanner gain alone can fail them.
    background_names = [name for name in LIMITS if name.endswith("_background")]
    limit_suffix = " (control ratio {:.2f}, under {:g})"
    for check, message in _CONTROL_MESSAGES.items():
        names = [name for name in LIMITS if name.startswith(check) and name not in background_names]
        value, limit = _find_worst_control(results, names)
        results.add_message(check, value < limit, message + limit_suffix, value, limit)
        if check == "conversion":
            template = "bisulphite conversion may be incomplete (control ratio {:.2f})"
            is_marginal = (value >= limit) & (value < _CONVERSION_WARNING_RATIO)
            results.add_message("", is_marginal, template, value)
    value, limit = _find_worst_control(results, background_names)
    template = "conversion or specificity controls that should be dark are bright" + limit_suffix
    results.add_message("", value < limit, template, value, limit)


def _check_sex(results: QcResults) -> None:
    predicted = results.table["qc_sex"].to_numpy(object)
    recorded = get_recorded_sex(results.table, predicted)
    has_call = (predicted != "") & (predicted != UNCLEAR)
    is_mismatch = has_call & (recorded != "") & (recorded != predicted)
    x_methylation = results.get_metric("qc_x_methylation")
    may_have_lost_y = (predicted == FEMALE) & (x_methylation < MAX_MALE_X_METHYLATION)
    template = "sex is recorded as {} but looks {}"
    results.add_message("sex", is_mismatch & ~may_have_lost_y, template, recorded, predicted)
    template = "sex is recorded as M, and it has neither Y nor an inactive X, as after loss of Y"
    results.add_message("", is_mismatch & may_have_lost_y, template)
    results.add_message("", predicted == UNCLEAR, "sex is unclear from X and Y")


def _get_group_sizes(codes: np.ndarray) -> np.ndarray:
    """Return, for each element of `codes`, the number of elements that equal it."""
    return np.bincount(codes)[codes]


def _check_identity(results: QcResults, subject: str | None) -> None:
    table = results.table
    is_genotyped = ((table[QC_SUBJECT] != "") & ~table["excluded"]).to_numpy()
    labels, subject_codes = table[QC_SUBJECT].array, pd.factorize(table[QC_SUBJECT])[0]
    is_duplicate = is_genotyped & (np.bincount(subject_codes, is_genotyped)[subject_codes] > 1)
    if subject in table:
        recorded = as_text(table[subject]).str.strip()
        rows = np.flatnonzero(is_genotyped & (recorded != "").to_numpy())
        genetic_codes, recorded_codes = subject_codes[rows], pd.factorize(recorded)[0][rows]
        joint_sizes = _get_group_sizes(pd.factorize(genetic_codes * len(table) + recorded_codes)[0])
        for codes, template in (
            (genetic_codes, "same genotypes as a sample of another {}"),
            (recorded_codes, "genotypes differ from other samples of its {}"),
        ):
            # A strict majority is assumed to be labelled correctly. In a tie, all are flagged.
            is_minority = np.zeros(len(table), bool)
            is_minority[rows] = 2 * joint_sizes <= _get_group_sizes(codes)
            column_names = np.full(len(table), subject, object)
            results.add_message("identity", is_minority, template, column_names)
        is_duplicate[rows] = False
    results.add_message("", is_duplicate, "same genotypes as another sample ({})", labels)
    fraction = results.get_metric("qc_snp_outliers")
    template = "may be a mixture of DNA, or aneuploid ({:.0%} of SNPs lie between genotypes)"
    results.add_message("", fraction > _MAX_SNP_OUTLIER_FRACTION, template, fraction)


def _check_signal_outliers(results: QcResults) -> None:
    intensity = pd.Series(results.get_metric("qc_intensity"))
    slides = np.asarray(results.table.get("slide", np.full(len(intensity), "")), object)
    if intensity.notna().any():
        by_slide = intensity.groupby(np.where(slides == "", None, slides))  # type: ignore[call-overload]
        slide_ratio = (by_slide.transform("median") / by_slide.median().median()).to_numpy(float)
        sample_ratio = (intensity / intensity.median()).to_numpy()
        is_low_slide = slide_ratio < _MIN_RELATIVE_INTENSITY
        template = "its slide is dim ({:.0%} of the median slide)"
        results.add_message("", is_low_slide, template, slide_ratio)
        is_low_sample = ~is_low_slide & (sample_ratio < _MIN_RELATIVE_INTENSITY)
        template = "dimmer than the others ({:.0%} of the median)"
        results.add_message("", is_low_sample, template, sample_ratio)
    for colour in COLOURS:
        low_mean, high_mean = (
            results.get_metric(f"{DEFAULT_LAYER}_{colour}_{component}_mean")
            for component in ("dim", "bright")
        )
        contrast = np.log(np.maximum(high_mean, 1) / np.maximum(low_mean, 1))
        is_outlier = np.abs(compute_robust_scores(contrast)) > _MIN_OUTLIER_SCORE
        template = f"its {colour} signal mixture is an outlier (bright is {{:.1f}} times dim)"
        results.add_message("", is_outlier, template, np.exp(contrast))


def evaluate_checks(
    table: pd.DataFrame, thresholds: QcThresholds, chip: str = ""
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's failure reasons and notes, from the metrics in `table`."""
    results = QcResults(table, set(CHECKS) - set(thresholds.ignore))
    _check_signals(results, thresholds, _MAMMAL_USABLE_FRACTION if chip == MAMMAL_CHIP else 1.0)
    for check in (_check_controls, check_missing, check_betas, _check_sex):
        check(results)
    _check_identity(results, thresholds.subject)
    _check_signal_outliers(results)
    check_beta_outliers(results)
    return results.reasons, results.notes
