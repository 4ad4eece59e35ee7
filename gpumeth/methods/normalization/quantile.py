"""Quantile normalization across arrays, separately for each signal and probe type."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gpumeth.methods.normalization.base import MeanTargetFitter
from gpumeth.methods.normalization.distribution import (
    Distributions,
    interpolate_quantiles,
    sort_signals,
)
from gpumeth.methods.normalization.failure_codes import FailureCode
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.probe_groups import ProbeGroup
from gpumeth.methods.normalization.scans import Scans
from gpumeth_kernels.arrays import Array, get_namespace, to_host
from gpumeth_kernels.interpolation import interpolate_columns, write_quantiles

Fitter = MeanTargetFitter


def iter_strata(scans: Scans, layout: PlatformLayout) -> Iterator[tuple[Array, ProbeGroup, slice]]:
    """Yield M of types I and II, then U; each with its slice of a summary or target."""
    start = 0
    for signals in scans.signals:
        for probes in (layout.design.type1, layout.design.type2):
            if length := len(probes.fitted):
                yield signals, probes, slice(start, start + length)
                start += length


def get_summary_length(layout: PlatformLayout) -> int:
    return 2 * (len(layout.design.type1.fitted) + len(layout.design.type2.fitted))


def compute_summary(scans: Scans, layout: PlatformLayout, summaries: Array) -> None:
    endpoints = []
    for signals, probes, stratum in iter_strata(scans, layout):
        write_quantiles(sort_signals((signals, probes.fitted)), summaries, stratum.start)
        endpoints += [summaries[:, stratum.start], summaries[:, stratum.stop - 1]]
    extremes = to_host(get_namespace(summaries).stack(endpoints))
    is_constant = ~(extremes[::2] < extremes[1::2]).all(axis=0)
    scans.failure_codes[is_constant & (scans.failure_codes == 0)] = FailureCode.NO_VARIANCE.code


def _match_ranks(
    distributions: Distributions, target: np.ndarray, row: int
) -> tuple[np.ndarray, np.ndarray]:
    observed = distributions[row]
    return observed.values, interpolate_quantiles(target, observed.rank_fractions)


def correct_signals(scans: Scans, layout: PlatformLayout, target: np.ndarray) -> None:
    for signals, probes, stratum in iter_strata(scans, layout):
        observed = Distributions.from_signals((signals, probes.fitted))
        functions = scans.fit_arrays(partial(_match_ranks, observed, target[stratum]))
        interpolate_columns(signals, probes.columns, functions)
