"""Flags for batch-prone and genotype-like probes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.errors import GpumethError
from gpumeth.methods.association.linear import ProbeColumns
from gpumeth.methods.batch_correction.audit import SUSCEPTIBLE
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.lookup import take_columns
from gpumeth_kernels.m_values import to_m_values
from gpumeth_kernels.modes import find_cuts

_TOP_PROBE_COUNT, _MAX_P_VALUE = 500, 1e-3
_MIN_STRENGTH = 6.0


def get_probe_flags(probes: pd.Index, audits: Sequence[pd.DataFrame]) -> pd.DataFrame:
    flags = pd.DataFrame({"batch_prone": False, "genotype_like": False}, probes)
    for audit in audits:
        if not {"verdict", "clusters"} & set(audit.columns):
            raise GpumethError("--audit needs a table from `gpumeth audit` or `gpumeth intersect`.")
        aligned_audit = audit.reindex(probes, columns=["verdict", "clusters"])
        classifications = aligned_audit["verdict"].astype("str").str.strip().str.lower()
        flags["batch_prone"] |= classifications == SUSCEPTIBLE
        flags["genotype_like"] |= pd.to_numeric(aligned_audit["clusters"], errors="coerce") > 1
    return flags


class TopProbeTracker:
    """Cluster detection in a test's strongest probes during its pass, which avoids a second pass.

    It runs within each of the tested `groups`, since a large effect also separates two clusters.
    """

    def __init__(self, matrix: BetaMatrix, groups: np.ndarray) -> None:
        self._group_rows = [
            matrix.to_device(np.flatnonzero(groups == code)) for code in np.unique(groups)
        ]
        self._to_device, self._device = matrix.to_device, matrix.engine.device
        self._top_strengths = np.full(_TOP_PROBE_COUNT, _MIN_STRENGTH)

    def detect_clusters(self, betas: Array, strength: np.ndarray) -> np.ndarray:
        """Return a mask of clustered probes, checking only those that may be top probes.

        The mask is valid when the task has ended.
        """
        is_candidate = strength >= self._top_strengths[0]
        if np.count_nonzero(is_candidate) > _TOP_PROBE_COUNT:
            is_candidate = strength >= np.sort(strength[is_candidate])[-_TOP_PROBE_COUNT]
        if not is_candidate.any():
            return is_candidate
        xp, candidates = self._device.xp, self._to_device(np.flatnonzero(is_candidate))
        values = to_m_values(take_columns(candidates, betas))
        is_clustered = xp.zeros(len(strength), np.bool_)
        for rows in self._group_rows:
            is_clustered[candidates] |= xp.isfinite(find_cuts(values, rows)[0])
        return self._device.start_download(is_clustered)

    def record_strengths(self, strength: np.ndarray) -> None:
        if len(new_strengths := strength[strength > self._top_strengths[0]]):
            strengths = np.sort(np.concatenate([self._top_strengths, new_strengths]))
            self._top_strengths = strengths[-_TOP_PROBE_COUNT:]

    def find_clustered_hits(self, fitted: ProbeColumns) -> np.ndarray:
        is_top = fitted["strength"] >= self._top_strengths[0]
        return fitted["clustered"] & is_top & (fitted["log_p"] < np.log(_MAX_P_VALUE))
