"""The thresholds for the metrics in `betas.py`, and for missing values."""

import numpy as np

from gpumeth.io.sample_source import BETAS, IDAT
from gpumeth.methods.quality_control.cohort import correlate_with_nearest
from gpumeth.methods.quality_control.findings import QcResults, compute_robust_scores
from gpumeth.store.schema import QC_SKETCH

_MAX_MISSING = 0.5
# Real tissues, tumours and titrations have 0.45 or more, and shuffled values 0.
_MIN_PROFILE_CORRELATION = 0.25
# Real arrays with all their probes have 1.3 or more, and uniform noise about 1.05.
_MIN_BIMODALITY = 1.25
_MIN_BETA_SD = 0.005
# A fully methylated or unmethylated standard: a small SD, and a mean this far from 0.5.
_MAX_STANDARD_SD, _MIN_STANDARD_OFFSET = 0.2, 0.2
_MAX_SUBSET_SIZE = 25_000
_MIN_NEAREST_CORRELATION = 0.5
_MIN_OUTLIER_SCORE, _MAX_OUTLIER_CORRELATION = 3.5, 0.95


def check_missing(results: QcResults) -> None:
    """Check samples from tables. `beads` covers IDAT files, which may omit some probes."""
    table, store_fraction = results.table, results.get_metric("qc_missing")
    missing_fraction, from_table = store_fraction, (table["import_kind"] != IDAT).to_numpy()
    if table["import_file"].nunique() > 1:
        # A table may have a subset of the store's probes, so compare with its most complete sample.
        counts = table["qc_beta_count"].groupby(table["import_file"])
        file_fraction = 1 - table["qc_beta_count"] / counts.transform("max")
        missing_fraction = np.where(
            (counts.transform("size") > 1) & file_fraction.notna(), file_fraction, store_fraction
        )
    is_incomplete = from_table & (missing_fraction > _MAX_MISSING)
    template = "many values are missing ({:.1%} of probes)"
    results.add_message("missing", is_incomplete, template, missing_fraction)
    is_subset = from_table & ~is_incomplete & (store_fraction > _MAX_MISSING)
    template = "its table has few of the store's probes ({:.1%})"
    results.add_message("", is_subset, template, 1 - store_fraction)


def check_betas(results: QcResults) -> None:
    beta_count, mean, sd, bimodality, correlation = (
        results.get_metric(f"qc_{name}")
        for name in ("beta_count", "beta_mean", "beta_sd", "bimodality", "profile_correlation")
    )
    is_constant, has_low_sd = sd < _MIN_BETA_SD, sd < _MAX_STANDARD_SD
    results.add_message("distribution", is_constant, "betas are constant ({:.2f})", mean)

    is_typical = correlation >= _MIN_PROFILE_CORRELATION
    is_evaluated = ~np.isnan(correlation) | ~np.isnan(bimodality)
    is_suspect = is_evaluated & ~is_typical & ~is_constant  # a titration is typical without peaks
    is_standard = is_suspect & has_low_sd & (np.abs(mean - 0.5) > _MIN_STANDARD_OFFSET)
    template = "may be a methylation standard, or unconverted DNA (betas are {:.2f} +/- {:.2f})"
    results.add_message("", is_standard, template, mean, sd)
    is_atypical = is_suspect & ~is_standard & ~np.isnan(correlation)
    is_flat = is_suspect & ~is_standard & (bimodality < _MIN_BIMODALITY)

    # Addresses tie an IDAT file's values to their probes, and signals show whether DNA was bound.
    data_type = results.table["import_kind"].to_numpy(object)
    can_fail = (data_type == BETAS) | ((data_type != IDAT) & ~has_low_sd)
    # Probes that were selected to differ between tissues need not follow the profile. A sample
    # that resembles another is neither noise nor shuffled.
    is_subset = (beta_count < _MAX_SUBSET_SIZE) | np.isnan(correlation)
    is_inconclusive = (is_atypical | is_flat) & is_subset
    nearest = correlate_with_nearest(results.table[QC_SKETCH], is_inconclusive & can_fail)
    can_fail &= ~(nearest >= _MIN_NEAREST_CORRELATION)
    for check, mask, template, value in (
        ("distribution", is_flat, "betas are not bimodal (bimodality {:.2f})", bimodality),
        ("profile", is_atypical, "betas are atypical (profile correlation {:.2f})", correlation),
    ):
        results.add_message(check, mask & can_fail, template, value)
        results.add_message("", mask & ~can_fail, template, value)


def check_beta_outliers(results: QcResults) -> None:
    correlation = results.get_metric("qc_cohort_correlation")
    scores = compute_robust_scores(np.log(np.maximum(1 - correlation, 1e-3)))
    is_outlier = (scores > _MIN_OUTLIER_SCORE) & (correlation < _MAX_OUTLIER_CORRELATION)
    template = "betas are an outlier in the cohort (correlation {:.2f})"
    results.add_message("", is_outlier, template, correlation)
