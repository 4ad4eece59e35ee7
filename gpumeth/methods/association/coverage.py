"""Detection of probes that have too few values for a valid test."""

import numpy as np

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.methods.association.design import AssociationDesign
from gpumeth.methods.association.linear import ProbeColumns
from gpumeth.stats.least_squares import build_groups
from gpumeth_kernels.arrays import Array, to_host
from gpumeth_kernels.grouped import compute_group_moments

# In a small study, these minimums fall to half of its degrees of freedom and group sizes.
_MIN_RESIDUAL_DF = 8
_GROUP_SIZE_RANGE = (2, 3)


class CoverageRule:
    """Minimums for a probe's degrees of freedom, and for its values in two tested groups."""

    def __init__(self, design: AssociationDesign, matrix: BetaMatrix) -> None:
        self._to_device, self._observation_count = matrix.to_device, len(design.ids)
        df = design.residual_df
        if design.subject_codes is not None:
            df -= len(design.subject_codes) - (int(design.subject_codes.max()) + 1)
        self._min_df = min(_MIN_RESIDUAL_DF, df / 2)
        codes = design.terms.groups
        sizes = np.bincount(codes)
        self._groups = build_groups(codes, matrix)
        self._min_counts = np.minimum(np.ceil(sizes / 2).clip(*_GROUP_SIZE_RANGE), sizes)
        self._max_missing_count = np.sort(sizes - self._min_counts)[-2:].min()

    def find_sparse_probes(self, betas: Array, fitted: ProbeColumns) -> np.ndarray:
        is_sparse = fitted["df"] < self._min_df
        probes = np.flatnonzero(self._observation_count - fitted["n"] > self._max_missing_count)
        if len(probes) and len(self._min_counts) > 1:
            sparse_betas = betas.take(self._to_device(probes), axis=1)
            moments = compute_group_moments(sparse_betas, self._groups)
            is_sparse[probes] |= (to_host(moments[0]) >= self._min_counts[:, None]).sum(axis=0) < 2
        return is_sparse
