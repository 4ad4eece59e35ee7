"""The interface of a between-array method, which is a module that runs in two passes."""

from typing import Protocol

import numpy as np

from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.scans import Scans
from gpumeth_kernels.arrays import Array


class TargetFitter(Protocol):
    min_array_count: int  # with fewer arrays, the target would expose one array's values

    def add_summary(self, summary: np.ndarray) -> None: ...
    def compute_target(self) -> np.ndarray: ...


class BetweenArrayMethod(Protocol):
    def Fitter(self, layout: PlatformLayout) -> TargetFitter: ...
    def get_summary_length(self, layout: PlatformLayout) -> int: ...
    def compute_summary(self, scans: Scans, layout: PlatformLayout, summaries: Array) -> None: ...
    def correct_signals(self, scans: Scans, layout: PlatformLayout, target: np.ndarray) -> None: ...


class MeanTargetFitter:
    """A fitter whose target is the mean of the arrays' summaries."""

    min_array_count = 2

    def __init__(self, layout: PlatformLayout) -> None:
        self._total, self._array_count = np.zeros(0), 0

    def add_summary(self, summary: np.ndarray) -> None:
        if not self._array_count:
            self._total = np.zeros(len(summary))
        self._total += summary
        self._array_count += 1

    def compute_target(self) -> np.ndarray:
        return self._total / self._array_count
