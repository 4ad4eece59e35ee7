"""Detection of signals above background, by the best rule that each array's data allow."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpumeth.engine.devices import RowArrays
from gpumeth.methods.normalization import POOBAH, PUBLISHED, TOTAL
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.normalization.levels import estimate_levels
from gpumeth.methods.normalization.mixture import is_low_component_signal
from gpumeth.methods.normalization.probe_groups import ProbeDesign
from gpumeth.store.schema import FAILED_DETECTION, LOW_BEAD_COUNT, SWITCHED_CHANNEL
from gpumeth_kernels.arrays import Array, count_true, get_namespace
from gpumeth_kernels.detection import (
    count_background_levels,
    count_probe_states,
    flag_switched_probes,
)
from gpumeth_kernels.gaussian_mixture import LOW_MEAN, LOW_SD
from gpumeth_kernels.histogram import find_quantile_bins
from gpumeth_kernels.signals import compute_beta_values, flag_undetected

# The values of `detection_rule`.
DETECTION_RULES = (
    "none",
    "dim component",
    "deposited",
    "out-of-band",
    "low-signal total",
    "out-of-band total",
)
_NONE, _LOW_COMPONENT, _DEPOSITED, _OUT_OF_BAND, _LOW_SIGNAL_TOTAL, _OUT_OF_BAND_TOTAL = range(6)
# For each value of --detection: its rule with out-of-band signals, and its rule without them.
_RULES_BY_METHOD = {
    TOTAL: (_OUT_OF_BAND_TOTAL, _LOW_SIGNAL_TOTAL),
    POOBAH: (_OUT_OF_BAND, _LOW_COMPONENT),
}

# At this quantile the masked values are those on which real replicates differ most.
_TOTAL_QUANTILE = 0.7
_POOBAH_QUANTILE = _SWITCH_QUANTILE = 0.95
_P_THRESHOLD = 0.01
_Z_THRESHOLD = 2.3263478740408408
_NORMAL_IQR = 1.3489795003921634
_MIN_OUT_OF_BAND_COUNT = 100


class DetectionResult(NamedTuple):
    flags: Array  # the bits FAILED_DETECTION and SWITCHED_CHANNEL
    rule: Array  # each array's index in DETECTION_RULES
    background: Array  # (arrays, colour, [median, SD]) of the out-of-band signals


def _compute_quantiles(counts: Array, fractions: tuple[float, ...]) -> Array:
    """Return shape (fractions, arrays, histograms); NaN for too few signals in `counts`."""
    histograms = counts.reshape(-1, counts.shape[2])
    totals = histograms.sum(axis=1)
    bins = find_quantile_bins(histograms, totals, fractions)
    quantiles = get_namespace(counts).where(totals >= _MIN_OUT_OF_BAND_COUNT, bins.T, np.nan)
    return quantiles.reshape(len(fractions), *counts.shape[:2])


def compute_low_component_limits(green: Array, red: Array) -> Array:
    """Return each colour's upper limit of the low component, from the two mixture fits."""
    limits = [fit[:, LOW_MEAN] + _Z_THRESHOLD * fit[:, LOW_SD] for fit in (green, red)]
    return get_namespace(green).stack(limits, axis=1)


def find_undetected(layers: RowArrays, design: ProbeDesign, limits: Array, method: str) -> Array:
    """Compare M + U (`TOTAL`) or each signal (`POOBAH`) with `limits`: (arrays, colour)."""
    colours = design.meth_is_red, design.unmeth_is_red
    return flag_undetected(
        layers["meth"], layers["unmeth"], *colours, limits, by_total=method == TOTAL
    )


def encode_rules(names: np.ndarray) -> np.ndarray:
    """Return the index in `DETECTION_RULES` of each `detection_rule` value; 0 if it is empty."""
    matches = [names == name for name in DETECTION_RULES]
    return np.select(matches, list(range(len(DETECTION_RULES))), _NONE)


def is_other_method(rule: Array, method: str) -> Array:
    """Return which arrays were flagged by a rule of the other --detection `method`."""
    with_oob, without_oob = _RULES_BY_METHOD[POOBAH if method == TOTAL else TOTAL]
    return (rule == with_oob) | (rule == without_oob)


def list_applied_rules(stored_rules: Iterable[object], config: NormalizationConfig) -> list[str]:
    """Return the rules by which `config` masks arrays that have these `detection_rule` values."""
    if config.gmqn_map == PUBLISHED:
        return [DETECTION_RULES[_LOW_COMPONENT]]
    applied = {_DEPOSITED: _DEPOSITED}
    for pair in _RULES_BY_METHOD.values():
        applied |= dict(zip(pair, _RULES_BY_METHOD[config.detection], strict=True))
    names = set(stored_rules)
    rules = {rule for stored, rule in applied.items() if DETECTION_RULES[stored] in names}
    return sorted(DETECTION_RULES[rule] for rule in rules)


def _estimate_limits_from_signals(layers: RowArrays, design: ProbeDesign, method: str) -> Array:
    """Return the detection limits; NaN for an array whose low signals are not background."""
    levels = estimate_levels(layers["meth"], layers["unmeth"], design)
    if method == TOTAL:
        return levels.detection_limits
    green, red = levels.green.fit, levels.red.fit
    is_signal = is_low_component_signal(green, red)[:, None]
    return get_namespace(green).where(is_signal, np.nan, compute_low_component_limits(green, red))


def _run_detection(
    layers: RowArrays, design: ProbeDesign, method: str, rule: Array
) -> DetectionResult:
    """Detect by out-of-band signals, or else by in-band signals where `rule` is `_NONE`."""
    xp, array_count = get_namespace(rule), len(rule)
    with_oob, without_oob = _RULES_BY_METHOD[method]
    background, oob_limits = xp.full((array_count, 2, 2), np.nan), xp.full((array_count, 2), np.nan)
    if "oob_meth" in layers:
        out_of_band = layers["oob_meth"], layers["oob_unmeth"]
        type1_design = design.oob_columns, design.meth_is_red
        counts, peaks = count_background_levels(
            *out_of_band, layers["meth"], layers["unmeth"], *type1_design
        )
        limit_fraction = _TOTAL_QUANTILE if method == TOTAL else _POOBAH_QUANTILE
        quantiles = _compute_quantiles(counts, (0.25, 0.5, 0.75, limit_fraction, _SWITCH_QUANTILE))
        lower, median, upper, threshold = quantiles[:4, :, :2]
        background[:, :, 0], background[:, :, 1] = median, (upper - lower) / _NORMAL_IQR
        oob_limits[:] = threshold - 1
        rule = xp.where(xp.isfinite(oob_limits).all(axis=1), with_oob, rule)
    limits = oob_limits
    if bool((rule == _NONE).any()):
        estimated = _estimate_limits_from_signals(layers, design, method)
        is_usable = xp.isfinite(estimated).all(axis=1)
        estimated = xp.where(is_usable[:, None], estimated, np.nan)
        limits = xp.where((rule == _NONE)[:, None], estimated, limits)
        rule = xp.where((rule == _NONE) & is_usable, without_oob, rule)
    flags = find_undetected(layers, design, limits, method).view(np.uint8)  # FAILED_DETECTION is 1
    if "oob_meth" in layers and method == TOTAL:
        # Type I probes that are detected in the opposite channel, inferred as in SeSAMe.
        min_peaks = xp.maximum(quantiles[4, :, 2], 1)
        flag = np.uint8(SWITCHED_CHANNEL)
        flag_switched_probes(*out_of_band, peaks, *type1_design, min_peaks, oob_limits, flag, flags)
    return DetectionResult(flags, rule, background)


def select_flags(layers: RowArrays, design: ProbeDesign, method: str) -> Array:
    """Return `flags`, recomputed for the arrays whose stored `rule` is of the other `method`.

    The stored flags are kept where the rule's input signals are missing from `layers`.
    """
    flags, rule = layers["flags"], layers["rule"]
    xp, is_outdated = get_namespace(flags), is_other_method(rule, method)
    if "meth" not in layers or not bool(is_outdated.any()):
        return flags
    detection = _run_detection(layers, design, method, xp.where(is_outdated, _NONE, _DEPOSITED))
    had_oob = (rule == _OUT_OF_BAND) | (rule == _OUT_OF_BAND_TOTAL)
    is_outdated &= ~had_oob | (detection.rule == _RULES_BY_METHOD[method][0])
    return xp.where(is_outdated[:, None], detection.flags, flags)


@np.errstate(invalid="ignore", divide="ignore")
def assess_detection(
    layers: RowArrays, design: ProbeDesign | None, method: str = TOTAL, *, beta_buffer: Array = None
) -> RowArrays:
    """Return `beta_raw`, `flags` and a summary of each array, from its imported `layers`.

    A layer is NaN in the rows of arrays without it. If `design` is None, only p-values are used.
    Betas from signals are computed in `beta_buffer`, if given.
    """
    flags = layers["flags"]
    xp, array_count = get_namespace(flags), len(flags)
    beta = layers.get("beta_raw")
    rule = xp.zeros(array_count, np.int64)
    background = xp.full((array_count, 2, 2), np.nan)
    if "detection_p" in layers:
        flags = flags | (layers["detection_p"] >= np.float32(_P_THRESHOLD)).view(np.uint8)
        has_p_values = count_true(xp.isnan(layers["detection_p"])) < flags.shape[1]
        rule = xp.where(has_p_values, _DEPOSITED, rule)
    if "meth" in layers:
        if design is not None:
            detection_flags, rule, background = _run_detection(layers, design, method, rule)
            flags = xp.bitwise_or(flags, detection_flags, out=detection_flags)
        computed = compute_beta_values(layers["meth"], layers["unmeth"], beta_buffer)
        beta = computed if beta is None else xp.where(xp.isnan(beta), computed, beta)
    present, differing, undetected, few_beads = count_probe_states(
        beta, flags, FAILED_DETECTION, LOW_BEAD_COUNT
    )
    return {
        "beta_raw": beta,
        "flags": flags,
        "rule": rule,
        "background": background.reshape(array_count, 4),
        "present": present,
        "varies": differing > 0,
        "undetected": undetected,
        "few_beads": few_beads,
    }
