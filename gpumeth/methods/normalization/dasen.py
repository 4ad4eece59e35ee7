"""dasen (Pidsley et al. 2013): shift type I background to type II's, then normalize quantiles.

An array's shift changes none of its ranks, so only the mean shift affects the result. wateRmelon's
regression of the shifts on slide row and column preserves that mean, and so is omitted.
"""

import numpy as np

from gpumeth.methods.normalization import quantile
from gpumeth.methods.normalization.distribution import Distributions, sort_signals
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.scans import Scans
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.interpolation import write_quantiles

Fitter = quantile.Fitter
get_summary_length = quantile.get_summary_length
correct_signals = quantile.correct_signals

_BACKGROUND_RANGE = (0.0, 5000.0)


def compute_summary(scans: Scans, layout: PlatformLayout, summaries: Array) -> None:
    strata, distributions = [], []
    for signals, probes, stratum in quantile.iter_strata(scans, layout):
        sorted_signals = sort_signals((signals, probes.fitted))
        write_quantiles(sorted_signals, summaries, stratum.start)
        strata.append(stratum)
        distributions.append(Distributions.from_sorted(sorted_signals))

    def find_modes(row: int) -> np.ndarray:
        return np.array([d[row].find_mode(*_BACKGROUND_RANGE)[0] for d in distributions])

    shifts = np.zeros((2, len(summaries), 1), np.float32)
    for row, modes in scans.fit_arrays(find_modes).items():
        shifts[:, row, 0] = modes[::2] - modes[1::2]
    for type1_stratum, shift in zip(
        strata[::2], get_namespace(summaries).asarray(shifts), strict=True
    ):
        summaries[:, type1_stratum] -= shift
