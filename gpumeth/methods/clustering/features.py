"""The feature matrix for clustering and embedding: the samples' betas on selected probes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix, SumAccumulator
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.methods.feature_selection.ranking import EligibilityCriteria, find_top_variance_probes
from gpumeth.stats.decomposition import compute_top_eigenpairs
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array, get_namespace, to_host
from gpumeth_kernels.grouped import SampleGroups
from gpumeth_kernels.regression import centre_within_groups

log = get_logger(__name__)

DEFAULT_PROBE_COUNT = 1000
_BYTES_PER_VALUE = 64
_MIN_PRESENT_FRACTION = 0.5
# With more samples than this, products are formed in float32, and summed in float64.
_ROWS_PER_PRODUCT = 4096


@dataclass(frozen=True)
class FeatureMatrix:
    """Betas with both axes sorted by id, so that results do not depend on the input order."""

    betas: Array  # samples by probes, on the device
    samples: pd.Index
    probes: pd.Index

    def _centre_betas(self, dtype: type) -> Array:
        xp, sample_count = get_namespace(self.betas), len(self.betas)
        single_group = SampleGroups(
            xp.arange(sample_count), xp.asarray(np.array([0, sample_count]))
        )
        return centre_within_groups(xp.ascontiguousarray(self.betas), single_group, dtype)[0]

    @cached_property
    def centred_betas(self) -> Array:
        """Betas minus their probe's mean, with 0 for missing values."""
        return self._centre_betas(np.float64)

    def compute_components(self, component_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return scores on up to `component_count` principal components, and variance ratios."""
        sample_count, probe_count = self.betas.shape
        is_wide = sample_count <= probe_count
        component_count = min(component_count, sample_count - 1, probe_count)
        is_small = sample_count <= _ROWS_PER_PRODUCT
        values = self.centred_betas if is_small else self._centre_betas(np.float32)
        tall_matrix, accumulator = values.T if is_wide else values, SumAccumulator()
        for start in range(0, len(tall_matrix), _ROWS_PER_PRODUCT):
            accumulator.add((block := tall_matrix[start : start + _ROWS_PER_PRODUCT]).T @ block)
        gram = to_host(accumulator.value)
        vectors, eigenvalues = compute_top_eigenpairs(gram, component_count)
        if is_wide:
            return vectors * np.sqrt(eigenvalues), eigenvalues / gram.trace()
        scores = to_host(values @ get_namespace(values).asarray(vectors, values.dtype))
        return scores.astype(np.float64), eigenvalues / gram.trace()


def compute_euclidean_distances(first: Array, second: Array) -> Array:
    """Return the distances between the rows of two centred matrices."""
    xp, squared = get_namespace(first), first @ second.T
    squared *= -2
    squared += (first * first).sum(axis=1)[:, None]
    squared += (second * second).sum(axis=1)
    return xp.sqrt(xp.maximum(squared, 0, out=squared), out=squared)


def load_features(matrix: BetaMatrix, top: int | None, *, has_probe_list: bool) -> FeatureMatrix:
    """Load the `top` most variable probes, or all if `has_probe_list` and `top` is None."""
    if len(matrix.samples) < 3:
        raise GpumethError(f"This needs 3 or more samples, and there are {len(matrix.samples)}.")
    indices = np.arange(len(matrix.probes))
    if top is not None or not has_probe_list:
        criteria = EligibilityCriteria(
            autosomes_only=not has_probe_list and "probe_chromosome" in matrix.probes
        )
        indices = find_top_variance_probes(
            matrix, criteria, DEFAULT_PROBE_COUNT if top is None else top
        )
        noun = "autosomal probes" if criteria.autosomes_only else "probes"
        log.info(f"Using the {len(indices):,} most variable {noun}.")
    max_probes = max(matrix.engine.memory_budget // (_BYTES_PER_VALUE * len(matrix.samples)), 1)
    if len(indices) > max_probes:
        raise GpumethError(
            f"With these samples, --memory holds {format_count(max_probes, 'probe')}, "
            f"not {len(indices):,}. Give more memory, or a smaller --top."
        )
    indices = indices[matrix.probes.index[indices].argsort()]
    probes, betas = matrix.probes.index[indices], matrix.read_probes(indices)
    missing_counts = np.isnan(betas).sum(axis=1, dtype=np.int32)
    is_usable = missing_counts <= (1 - _MIN_PRESENT_FRACTION) * len(probes)
    if not is_usable.all():
        log.warning(
            f"Omitting {format_count(int((~is_usable).sum()), 'sample')} with values for "
            f"under half of these probes: {format_list(matrix.samples.index[~is_usable])}."
        )
    order = matrix.samples.index.argsort()
    order = order[is_usable[order]]
    betas = betas[order]
    betas.clip(0, 1, out=betas)
    is_variable = np.fmax.reduce(betas, initial=0) > np.fmin.reduce(betas, initial=1)
    if len(order) < 3 or not is_variable.any():
        raise GpumethError("No probe varies among 3 or more samples that have these probes.")
    return FeatureMatrix(
        matrix.to_device(betas if is_variable.all() else betas[:, is_variable]),
        matrix.samples.index[order],
        probes[is_variable],
    )
