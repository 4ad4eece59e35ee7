"""Metrics that need only a sample's betas: their distribution, the typical profile, X and Y."""

from dataclasses import dataclass

import numpy as np

from gpumeth.engine.devices import Device, RowArrays
from gpumeth.methods.quality_control.signals import compute_medians
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.grids import create_uniform_grid
from gpumeth_kernels.histogram import compute_histogram
from gpumeth_kernels.lookup import take_columns
from gpumeth_kernels.moments import compute_moments

SKETCH_LENGTH = 256
MIN_CORRELATION_COUNT = 50

_MAX_PROBE_COUNT, _MAX_MEDIAN_COUNT = 8192, 512
# A smaller table often holds probes that were selected for their variance, and are not bimodal.
_MIN_DISTRIBUTION_COUNT = 5000
_MIN_MEDIAN_COUNTS = {
    "low": 10,
    "high": 10,
    "x_inactivated": 8,
    "y_methylated": 3,
    "y_unmethylated": 3,
}
_DEFAULT_LEVELS = {"low": 0.05, "high": 0.85}
# Between the low and high autosomal CpGs. Below this, X and Y betas are uninformative about sex.
_MIN_CONTRAST = 0.3


@dataclass(frozen=True)
class BetaProbes:
    rows: np.ndarray  # of the probe axis: all that the metrics read
    groups: RowArrays  # indices in `rows`
    typical_betas: Array  # of the group "profile"
    sketch_rows: np.ndarray


def _select_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    count = min(len(values), max_count)
    return values[np.arange(count) * len(values) // max(count, 1)]


def find_replicates(cpg_numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Return the indices of pairs of probes that read one CpG, as two groups."""
    order = np.argsort(cpg_numbers, kind="stable")
    sorted_numbers = cpg_numbers[order]
    pairs = np.flatnonzero((sorted_numbers[1:] == sorted_numbers[:-1]) & (sorted_numbers[1:] >= 0))
    return {"first_replicate": order[pairs], "second_replicate": order[pairs + 1]}


def select_beta_probes(
    autosomal_rows: np.ndarray,
    profile: np.ndarray,
    typical: np.ndarray,
    extra_groups: dict[str, np.ndarray],
    device: Device,
) -> BetaProbes:
    """Return the probes that the metrics read. `find_profile_probes` gives `profile`, `typical`."""
    profile, typical = (_select_evenly(values, _MAX_PROBE_COUNT) for values in (profile, typical))
    median_groups = {"low": profile[typical < 0.1], "high": profile[typical > 0.8]}
    groups = {
        "profile": profile,
        "distribution": _select_evenly(autosomal_rows, _MAX_PROBE_COUNT),
        "sketch": _select_evenly(autosomal_rows, SKETCH_LENGTH),
        **{
            name: _select_evenly(rows, _MAX_MEDIAN_COUNT)
            for name, rows in (median_groups | extra_groups).items()
        },
    }
    rows = np.unique(np.concatenate(list(groups.values())))
    indices = {
        name: device.upload_constant(np.searchsorted(rows, group).astype(np.int32))
        for name, group in groups.items()
        if len(group)
    }
    return BetaProbes(rows, indices, device.upload_constant(typical), groups["sketch"])


def correlate_rows(values: Array, reference: Array) -> Array:
    """Return each row's Pearson correlation with `reference`, over the values that both have."""
    xp = get_namespace(values)
    product = values * reference
    first, second, joint = map(
        compute_moments, (values + 0 * product, reference + 0 * product, product)
    )
    covariance = (joint.mean - first.mean * second.mean) * joint.n / xp.maximum(joint.n - 1, 1)
    correlation = covariance / xp.sqrt(xp.maximum(first.variance * second.variance, 1e-12))
    return xp.where(joint.n >= MIN_CORRELATION_COUNT, correlation.clip(-1, 1), np.nan)


def _measure_distribution(betas: Array) -> RowArrays:
    """Return the mean, SD and bimodality.

    Bimodality is the peak density below 0.35 or above 0.65, divided by the mean density between.
    """
    xp, summary = get_namespace(betas), compute_moments(betas)
    counts = compute_histogram(betas, create_uniform_grid(betas, 0, 1, 20))[:, 0]
    windows = counts[:, 1:] + counts[:, :-1]  # each 0.1 wide
    peak = xp.maximum(windows[:, :6].max(axis=1), windows[:, 13:].max(axis=1))
    bimodality = 3 * peak / xp.maximum(counts[:, 7:13].sum(axis=1), 1)
    return {
        "beta_mean": summary.mean,
        "beta_sd": xp.sqrt(summary.variance),
        "bimodality": xp.where(summary.n >= _MIN_DISTRIBUTION_COUNT, bimodality, np.nan),
    }


def _measure_sex_chromosomes(groups: RowArrays) -> RowArrays:
    """Return X and Y metrics, scaled so that autosomal CpGs are 0 if low and 1 if high."""
    first_group = next(iter(groups.values()))
    xp = get_namespace(first_group)
    medians = {
        name: compute_medians(groups[name], min_count)
        if name in groups
        else xp.full(len(first_group), np.nan)
        for name, min_count in _MIN_MEDIAN_COUNTS.items()
    }
    low, high = (xp.where(xp.isnan(medians[k]), v, medians[k]) for k, v in _DEFAULT_LEVELS.items())
    contrast = xp.where(high - low >= _MIN_CONTRAST, high - low, np.nan)
    return {
        "x_methylation": (medians["x_inactivated"] - low) / contrast,
        "y_contrast": (medians["y_methylated"] - medians["y_unmethylated"]) / contrast,
    }


def measure_betas(betas: Array, probes: BetaProbes) -> RowArrays:
    """Return the metrics and the groups "sketch" and "snps". `betas` is (samples, probes.rows)."""
    betas = betas.clip(0, 1)
    groups = {name: take_columns(indices, betas) for name, indices in probes.groups.items()}
    metrics: RowArrays = {name: groups[name] for name in ("sketch", "snps") if name in groups}
    if "distribution" in groups:
        metrics |= _measure_distribution(groups["distribution"])
    if "first_replicate" in groups:
        pairs = groups["first_replicate"], groups["second_replicate"]
        metrics["profile_correlation"] = correlate_rows(*pairs)
    elif "profile" in groups:
        metrics["profile_correlation"] = correlate_rows(groups["profile"], probes.typical_betas)
    return metrics | _measure_sex_chromosomes(groups)
