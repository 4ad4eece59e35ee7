"""Subset-quantile within-array normalization (Maksimovic et al. 2012), as minfi runs it."""

import numpy as np

from gpumeth.methods.normalization.distribution import Distribution, Distributions
from gpumeth.methods.normalization.failure_codes import FailureCode, NormalizationError
from gpumeth.methods.normalization.platform_layout import GREEN, RED, PlatformLayout
from gpumeth.methods.normalization.scans import Scans
from gpumeth_kernels.arrays import count_true, get_namespace, to_host
from gpumeth_kernels.interpolation import interpolate_columns
from gpumeth_kernels.lookup import take_columns


def _read_candidates(scans: Scans, layout: PlatformLayout) -> list[np.ndarray]:
    """Return the (arrays, signal, probes) that a subset can include, for each CpG count group."""
    xp, groups = get_namespace(scans.meth), layout.cpg_count_groups
    missing_counts = to_host(count_true(xp.isnan(scans.meth) | xp.isnan(scans.unmeth)))
    max_length = min(map(len, groups)) + int(
        missing_counts[scans.failure_codes == 0].max(initial=0)
    )
    groups = [group[:max_length] for group in groups]
    columns = xp.concatenate(groups)
    signals = to_host(take_columns(columns, *scans.signals)).reshape(
        len(scans.meth), 2, len(columns)
    )
    return np.split(signals, np.cumsum([len(group) for group in groups[:-1]]), axis=2)


def _select_subsets(groups: list[np.ndarray]) -> np.ndarray:
    """Return sorted (signal, probe type, probes), with equally many of one, two and three CpGs."""
    masks = (np.isnan(meth) | np.isnan(unmeth) for meth, unmeth in groups)
    groups = [
        group.compress(~is_missing, axis=1) if is_missing.any() else group
        for group, is_missing in zip(groups, masks, strict=True)
    ]
    size = min(group.shape[1] for group in groups)
    subsets = np.hstack([group[:, :size] for group in groups]).reshape(2, 2, 3 * size)
    if not size or np.isinf(subsets).any():
        raise NormalizationError(FailureCode.NO_SUBSET)
    return np.sort(subsets).astype(np.float64)


def _estimate_background(scans: Scans, layout: PlatformLayout, row: int) -> float:
    """Return the replacement for signals that are mapped to zero or below."""
    negatives = [
        scans.get_control_values(row, colour, layout.negative_controls) for colour in (GREEN, RED)
    ]
    return float(np.mean([np.median(x) for x in negatives])) if all(map(len, negatives)) else 1.0


def _match_subset(
    observed: Distribution, subset: np.ndarray, target: np.ndarray, background: float
) -> tuple[np.ndarray, np.ndarray]:
    fractions = observed.rank_fractions
    mapped = np.interp(fractions, np.interp(subset, observed.values, fractions), target)
    # A signal outside the subset's range keeps its distance from the nearer endpoint.
    mapped += observed.values - observed.values.clip(subset[0], subset[-1])
    return observed.values, np.where(mapped > 0, mapped, background)


def correct_signals(scans: Scans, layout: PlatformLayout) -> None:
    candidates, probe_types = (
        _read_candidates(scans, layout),
        (layout.design.type1, layout.design.type2),
    )
    strata = [(signals, probes) for signals in scans.signals for probes in probe_types]
    observed = [Distributions.from_signals((signals, probes.fitted)) for signals, probes in strata]

    def fit_array(row: int) -> list[tuple[np.ndarray, np.ndarray]]:
        subsets = _select_subsets([group[row] for group in candidates])
        targets, background = subsets.mean(axis=1), _estimate_background(scans, layout, row)
        return [
            _match_subset(distributions[row], subsets[index], targets[index[0]], background)
            for distributions, index in zip(observed, np.ndindex(2, 2), strict=True)
        ]

    fits = scans.fit_arrays(fit_array)
    for index, (signals, probes) in enumerate(strata):
        interpolate_columns(signals, probes.columns, {row: fit[index] for row, fit in fits.items()})
