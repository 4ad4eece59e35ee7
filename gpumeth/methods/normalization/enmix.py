"""ENmix (Xu et al. 2016) on out-of-band signals, with RELIC's dye correction (Xu et al. 2017).

The true signal is a mixture of an exponential and a normal, observed with a normal background.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gpumeth.methods.normalization.background import (
    MAX_SIGNAL,
    DyeSignals,
    compute_oob_distributions,
)
from gpumeth.methods.normalization.distribution import (
    Curve,
    Distribution,
    Distributions,
    apply_curves,
)
from gpumeth.methods.normalization.failure_codes import FailureCode, NormalizationError
from gpumeth.methods.normalization.platform_layout import GREEN, RED, PlatformLayout
from gpumeth.methods.normalization.scans import Scans

_BIN_COUNT = 384
_MAX_ITERATIONS, _TOLERANCE = 5000, 1e-7
_MIN_SIGNAL, _MIN_SD = 0.01, 0.1
_MIN_PAIR_COUNT, _MIN_CONTROL_SIGNAL = 50, 10
# Below this correlation, the regression slope would compress the green signals.
_MIN_CORRELATION = 0.4
_LOG_SQRT_2PI = 0.5 * np.log(2 * np.pi)


def _compute_truncated_normal(
    centre: np.ndarray, sd: float, upper_bound: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log of a normal's mass between 0 and `upper_bound`, and its mean there."""
    from scipy.special import log_ndtr

    low, high = -centre / sd, (upper_bound - centre) / sd
    # The lower tail is numerically precise, so reflect an interval that is in the upper tail.
    log_cdf_upper = log_ndtr(np.where(low > 0, -low, high))
    log_cdf_lower = log_ndtr(np.where(low > 0, -high, low))
    log_mass = log_cdf_upper + np.log1p(-np.exp(log_cdf_lower - log_cdf_upper))
    density_low, density_high = (
        np.exp(-0.5 * z * z - _LOG_SQRT_2PI - log_mass) for z in (low, high)
    )
    return log_mass, centre + sd * (density_low - density_high)


@dataclass(frozen=True)
class _Mixture:
    background_mean: float
    background_sd: float
    low_weight: float
    rate: float
    mean: float
    sd: float
    dye_factor: float = 1.0
    dye_power: float = 1.0

    def __call__(self, observed: np.ndarray) -> np.ndarray:
        """Return the expected true signal, between 0 and `observed`, after dye correction."""
        from scipy.special import expit, log_ndtr

        observed = np.maximum(observed, 1)
        excess, variance = observed - self.background_mean, self.sd**2 + self.background_sd**2
        shift = self.rate * self.background_sd**2
        log_low, low_mean = _compute_truncated_normal(excess - shift, self.background_sd, observed)
        log_low += np.log(self.low_weight * self.rate) + self.rate * (shift / 2 - excess)
        centre = (self.sd**2 * excess + self.background_sd**2 * self.mean) / variance
        log_high, high_mean = _compute_truncated_normal(
            centre, self.sd * self.background_sd / np.sqrt(variance), observed
        )
        log_high += np.log1p(-self.low_weight) - log_ndtr(self.mean / self.sd) - _LOG_SQRT_2PI
        log_high -= 0.5 * (np.log(variance) + (excess - self.mean) ** 2 / variance)
        expected = high_mean + expit(log_low - log_high) * (low_mean - high_mean)
        return self.dye_factor * np.maximum(expected, _MIN_SIGNAL) ** self.dye_power


def _subtract_background(observed: Distribution, background: float) -> Distribution:
    start = int(np.searchsorted(observed.values, background))
    if len(observed.values) - start < 3:
        raise NormalizationError(FailureCode.NO_ENMIX_FIT)
    return Distribution(observed.values[start:] - background, observed.counts[start:])


def _fit_mixture(excess: Distribution) -> tuple[float, float, float, float]:
    """Return the exponential's weight and rate, and the normal's mean and variance.

    EM starts from the initial values of the ENmix package.
    """
    minimum, maximum = excess.values[0], excess.values[-1]
    bins = (np.sqrt(excess.values / maximum) * _BIN_COUNT).astype(np.int64)
    sums = np.array([np.bincount(bins, excess.counts * excess.values**k) for k in range(3)])
    sums = sums[:, sums[0] > 0]
    totals, powers = sums.sum(axis=1), sums / sums[0]
    initial_rate = excess.find_mode(minimum, maximum)[1]
    fit = (0.5, initial_rate, (minimum + maximum) / 2, ((maximum - minimum) / 6) ** 2)
    for _ in range(_MAX_ITERATIONS):
        weight, rate, mean, variance = fit
        # The log odds of the normal component are quadratic in the signal.
        constant = np.log((1 - weight) / (weight * rate * np.sqrt(variance))) - _LOG_SQRT_2PI
        terms = (constant - mean**2 / (2 * variance), rate + mean / variance, -0.5 / variance)
        low_sums = sums @ (1 / (1 + np.exp(np.dot(terms, powers))))
        count, total, sum_of_squares = totals - low_sums
        mean = total / count
        variance = sum_of_squares / count - mean**2
        previous, fit = fit, (low_sums[0] / totals[0], low_sums[0] / low_sums[1], mean, variance)
        if not any(abs(new / old - 1) > _TOLERANCE for new, old in zip(fit, previous, strict=True)):
            break
    if not (np.isfinite(fit).all() and 0 < fit[0] < 1 and fit[3] > 0):
        raise NormalizationError(FailureCode.NO_ENMIX_FIT)
    return fit


def _fit_signal_model(
    observed: Distribution, background_mean: float, background_sd: float
) -> _Mixture:
    excess = _subtract_background(observed.clip_below(1), background_mean)
    weight, rate, mean, variance = _fit_mixture(excess)
    sd = np.sqrt(variance - background_sd**2) if variance > background_sd**2 else _MIN_SD
    low_weight = 1 - (1 - weight) * excess.size / observed.size
    return _Mixture(background_mean, background_sd, low_weight, rate, mean, sd)


@lru_cache(maxsize=1)
def _find_control_pairs(names: tuple[str, ...]) -> np.ndarray:
    """Return indices, shape (colour, pair), of controls that differ only in C/T or G/A."""
    indices = {name: index for index, name in enumerate(names)}
    pairs = [
        (index, indices.get(f"NORM{red}{name[5:]}", -1))
        for green, red in ("CT", "GA")
        for name, index in indices.items()
        if name.startswith(f"NORM{green}")
    ]
    return np.array([pair for pair in pairs if pair[1] >= 0], np.int64).reshape(-1, 2).T


def _fit_dye_correction(
    scans: Scans, layout: PlatformLayout, dye_signals: DyeSignals, row: int, curves: list[Curve]
) -> tuple[float, float]:
    """Return a factor and a power from RELIC's regression, or the ratio of unpaired controls."""
    pairs = _find_control_pairs(tuple(layout.control_names.tolist()))
    paired = np.array([curves[c](scans.controls[row, c, pairs[c]]) for c in (GREEN, RED)])
    logs = np.log(paired[:, (paired > _MIN_CONTROL_SIGNAL).all(axis=0)])
    has_pairs = logs.shape[1] >= _MIN_PAIR_COUNT and not dye_signals.has_unbound_controls(row)
    if has_pairs and np.corrcoef(logs)[0, 1] >= _MIN_CORRELATION:
        power, intercept = np.polyfit(logs[GREEN], logs[RED], 1)
        return np.exp(intercept), power
    green, red = (curves[c](dye_signals.get_values(row, c)).mean() for c in (GREEN, RED))
    return red / green, 1.0


def correct_signals(scans: Scans, layout: PlatformLayout) -> None:
    out_of_band, dye_signals = compute_oob_distributions(scans, layout), DyeSignals(scans, layout)
    channels = [
        [
            ((signals, probes.columns), Distributions.from_signals((signals, probes.fitted)))
            for signals, probes in scans.get_channel_signals(colour, layout.design)
            if len(probes.fitted)
        ]
        for colour in (GREEN, RED)
    ]

    def fit_channel(row: int, colour: int) -> list[_Mixture]:
        background = out_of_band[colour][row].estimate_huber(FailureCode.NO_BACKGROUND)
        return [_fit_signal_model(observed[row], *background) for _, observed in channels[colour]]

    def fit_array(row: int) -> list[_Mixture]:
        green, red = fit_channel(row, GREEN), fit_channel(row, RED)
        # The controls have one bead each, like the type II probes, which come last.
        factor, power = _fit_dye_correction(scans, layout, dye_signals, row, [green[-1], red[-1]])
        return [replace(fit, dye_factor=factor, dye_power=power) for fit in green] + red

    fits = scans.fit_arrays(fit_array)
    for index, (subset, _) in enumerate(channels[GREEN] + channels[RED]):
        apply_curves([subset], {row: (fit[index], MAX_SIGNAL) for row, fit in fits.items()})
