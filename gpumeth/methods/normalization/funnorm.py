"""Functional normalization (Fortin et al. 2014): regress control summaries out of quantiles."""

import tempfile
from dataclasses import dataclass

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.methods.normalization.background import compute_oob_distributions
from gpumeth.methods.normalization.control_summary import (
    count_control_summaries,
    summarize_controls,
)
from gpumeth.methods.normalization.distribution import (
    Distribution,
    Distributions,
    interpolate_quantiles,
)
from gpumeth.methods.normalization.failure_codes import NormalizationError
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.scans import Scans
from gpumeth_kernels.arrays import Array, get_namespace, to_host
from gpumeth_kernels.interpolation import interpolate_columns
from gpumeth_kernels.lookup import take_columns

_COMPONENT_COUNT = 2
_FRACTIONS = np.linspace(0, 1, 500)
_MAX_QUANTILE_OFFSET = 1000  # the maximum signal is too noisy to fit
_MAX_Z_SCORE = 3
# Indices in `PlatformLayout.chromosome_groups`.
_X, _Y = 3, 4
_QUANTILE_SHAPE = (_Y + 1, 2, len(_FRACTIONS))
_MIN_X_COUNT_PER_SEX, _MIN_Y_COUNT_PER_SEX = 11, 2
_MIN_MALE_LOG2_Y_OVER_X = -2


@dataclass(frozen=True)
class _Model:
    """Views into a flat target. The sex axis is female, then male."""

    mean: np.ndarray  # of each control summary
    sd: np.ndarray
    centres: np.ndarray  # (sex, group, summary), once standardized and clipped
    loadings: np.ndarray  # (sex, group, summary, component)
    slopes: np.ndarray  # (sex, group, component, signal, quantile)
    y_quantiles: np.ndarray  # (sex, signal, quantile); NaN leaves Y unchanged

    @staticmethod
    def get_shapes(summary_count: int) -> list[tuple[int, ...]]:
        regression = [
            (summary_count,),
            (summary_count, _COMPONENT_COUNT),
            (_COMPONENT_COUNT, *_QUANTILE_SHAPE[1:]),
        ]
        return [
            (summary_count,),
            (summary_count,),
            *((2, _Y, *shape) for shape in regression),
            (2, *_QUANTILE_SHAPE[1:]),
        ]

    @classmethod
    def from_target(cls, target: np.ndarray, summary_count: int) -> "_Model":
        shapes = cls.get_shapes(summary_count)
        if sum(np.prod(shape) for shape in shapes) != len(target):
            raise GpumethError(
                "This layer's funnorm target was fitted by an earlier release, with different "
                "control beads. Run `gpumeth normalize` with --refit."
            )
        parts = np.split(target, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        return cls(*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)))

    def standardize_controls(self, controls: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num((controls - self.mean) / self.sd, posinf=0, neginf=0)
        return scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)


@dataclass(frozen=True)
class _Observations:
    is_male: bool
    controls: np.ndarray
    distributions: dict[tuple[int, int], Distribution]  # by group and signal; X or Y may be absent


def _compute_log_median(signals: np.ndarray) -> float:
    """Return the median of log2(M + U), from M followed by U."""
    total = np.add(*np.split(signals, 2))
    total = total[total > 0]
    return np.median(np.log2(total)) if len(total) else np.nan


def _observe_arrays(scans: Scans, layout: PlatformLayout) -> dict[int, _Observations]:
    groups, out_of_band = layout.chromosome_groups, compute_oob_distributions(scans, layout)
    x, y = (to_host(take_columns(probes.fitted, *scans.signals)) for probes in groups[_X:])
    strata = {
        (group, signal): Distributions.from_signals((scans.signals[signal], groups[group].fitted))
        for group, signal in np.ndindex(_QUANTILE_SHAPE[:2])
        if len(groups[group].fitted)
    }

    def observe_array(row: int) -> _Observations:
        distributions = {}
        for (group, signal), stratum in strata.items():
            try:
                distributions[group, signal] = stratum[row]
            except NormalizationError:
                if group < _X:
                    raise
        log2_y_over_x = _compute_log_median(y[row]) - _compute_log_median(x[row])
        controls = summarize_controls(scans, layout, out_of_band, row)
        return _Observations(log2_y_over_x > _MIN_MALE_LOG2_Y_OVER_X, controls, distributions)

    return scans.fit_arrays(observe_array)


def _compute_quantiles(observed: Distribution, group: int) -> np.ndarray:
    quantiles = observed.compute_quantiles(_FRACTIONS)
    if group != _Y:
        quantiles[0], quantiles[-1] = 0, quantiles[-2] + _MAX_QUANTILE_OFFSET
    return quantiles


def get_summary_length(layout: PlatformLayout) -> int:
    return 1 + count_control_summaries(layout) + int(np.prod(_QUANTILE_SHAPE))


def compute_summary(scans: Scans, layout: PlatformLayout, summaries: Array) -> None:
    rows = np.zeros(summaries.shape, np.float32)
    for row, array in _observe_arrays(scans, layout).items():
        quantiles = np.full(_QUANTILE_SHAPE, np.nan)
        for (group, signal), observed in array.distributions.items():
            quantiles[group, signal] = _compute_quantiles(observed, group)
        rows[row] = np.concatenate([np.array([array.is_male]), array.controls, quantiles.ravel()])
    summaries[:] = get_namespace(summaries).asarray(rows)


class Fitter:
    """A fitter that spills the quantiles to a temporary file until all controls are known."""

    min_array_count = _COMPONENT_COUNT + 2

    def __init__(self, layout: PlatformLayout) -> None:
        self._summary_count = count_control_summaries(layout)
        self._rows: list[np.ndarray] = []
        self._has_quantiles: list[np.ndarray] = []
        self._file = tempfile.SpooledTemporaryFile(2**24)  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def add_summary(self, summary: np.ndarray) -> None:
        quantiles = summary[1 + self._summary_count :].reshape(_QUANTILE_SHAPE)
        self._rows.append(summary[: 1 + self._summary_count].astype(np.float64))
        self._has_quantiles.append(~np.isnan(quantiles).any(axis=(1, 2)))
        self._file.write(np.nan_to_num(quantiles).tobytes())

    def compute_target(self) -> np.ndarray:
        rows, has_quantiles = np.array(self._rows), np.array(self._has_quantiles)
        is_male, controls = rows[:, 0] > 0, rows[:, 1:]
        target = np.zeros(sum(np.prod(shape) for shape in _Model.get_shapes(self._summary_count)))
        model = _Model.from_target(target, self._summary_count)
        model.mean[:] = np.nansum(controls, axis=0) / np.maximum((~np.isnan(controls)).sum(0), 1)
        model.sd[:] = np.where(np.isnan(controls), model.mean, controls).std(axis=0, ddof=1)
        # A summary that varies only by rounding error must not be scaled to unit variance.
        model.sd[model.sd <= 1e-6 * np.abs(model.mean)] = np.inf
        scores = model.standardize_controls(controls)
        sd = scores.std(axis=0, ddof=1)
        scale = 1 / np.where(sd > 0, sd, np.inf)

        # Slopes and means are weighted sums of the arrays' quantiles.
        weights = np.zeros((len(rows), 2, _Y, _COMPONENT_COUNT))
        y_weights = np.zeros((len(rows), 2))
        x_counts = np.bincount(is_male[has_quantiles[:, _X]], minlength=2)
        x_by_sex = x_counts.min() >= _MIN_X_COUNT_PER_SEX
        for sex, group in np.ndindex(2, _Y):
            selected = has_quantiles[:, group] & ((is_male == sex) | (group != _X or not x_by_sex))
            if selected.sum() < self.min_array_count:
                continue
            model.centres[sex, group] = scores[selected].mean(axis=0)
            centred = (scores[selected] - model.centres[sex, group]) * scale
            axes = np.linalg.eigh(centred.T @ centred)[1][:, -_COMPONENT_COUNT:]
            model.loadings[sex, group] = scale[:, None] * axes
            weights[selected, sex, group] = np.linalg.pinv(centred @ axes, 1e-8).T
        for sex in range(2):
            selected = has_quantiles[:, _Y] & (is_male == sex)
            count = selected.sum()
            y_weights[:, sex] = selected / count if count >= _MIN_Y_COUNT_PER_SEX else np.nan
        self._file.seek(0)
        for weight, y_weight in zip(weights, y_weights, strict=True):
            content = self._file.read(4 * int(np.prod(_QUANTILE_SHAPE)))
            quantiles = np.frombuffer(content, np.float32).reshape(_QUANTILE_SHAPE)
            model.slopes[:] += weight[..., None, None] * quantiles[:_Y, None]
            model.y_quantiles[:] += y_weight[:, None, None] * quantiles[_Y]
        return target


def correct_signals(scans: Scans, layout: PlatformLayout, target: np.ndarray) -> None:
    model = _Model.from_target(target, count_control_summaries(layout))
    arrays = _observe_arrays(scans, layout)
    for group, signal in np.ndindex(_QUANTILE_SHAPE[:2]):
        functions = {}
        for row, array in arrays.items():
            if not (observed := array.distributions.get((group, signal))):
                continue
            sex = int(array.is_male)
            if group == _Y:
                target_quantiles = model.y_quantiles[sex, signal]
            else:
                scores = model.standardize_controls(array.controls)
                components = (scores - model.centres[sex, group]) @ model.loadings[sex, group]
                explained = components @ model.slopes[sex, group, :, signal]
                residuals = _compute_quantiles(observed, group) - explained
                target_quantiles = np.maximum.accumulate(np.maximum(residuals, 0))
            if not np.isnan(target_quantiles[0]):
                mapped = interpolate_quantiles(target_quantiles, observed.rank_fractions)
                functions[row] = observed.values, mapped
        columns = layout.chromosome_groups[group].columns
        interpolate_columns(scans.signals[signal], columns, functions)
