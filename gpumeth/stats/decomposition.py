"""Top principal components of the samples, with probe weights and residuals applied per tile."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpumeth.cohort.matrix import hash_ids
from gpumeth.stats.centred_matrix import CentredMatrix
from gpumeth.stats.eigensolver import compute_largest_eigenpairs
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.skinny_products import combine_rows, dot_rows

log = get_logger(__name__)

# A Gram matrix takes one pass, whose cost per value grows with the sample count.
MAX_GRAM_SAMPLES = 2048
_ALWAYS_GRAM_SAMPLES = 128
_OVERSAMPLING, _MAX_PASSES, _GRAM_FALLBACK_PASSES = 8, 20, 3
_INITIAL_PROBES_PER_SAMPLE = 12
# Costs per value, in the units in which a Gram matrix costs the sample count.
_GATHER_COST, _KRYLOV_COST_PER_VECTOR = 100, 6
# Angles, in radians. A cosine of 0.99999 is 0.004.
FINE_TOLERANCE, COARSE_TOLERANCE = 1e-3, 1e-2


class Eigenpairs(NamedTuple):
    """Eigenpairs in descending order. Any beyond the requested count are less accurate."""

    vectors: np.ndarray  # (samples, components), of unit length
    eigenvalues: np.ndarray  # the sum of squares along each


def compute_orthonormal_basis(*designs: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis whose columns span an intercept, then each of `designs`."""
    return np.linalg.qr(np.column_stack([np.ones(len(designs[0])), *designs]))[0]


def project_out(basis: np.ndarray | None, vectors: np.ndarray) -> np.ndarray:
    return vectors if basis is None else vectors - basis @ (basis.T @ vectors)


@dataclass(frozen=True)
class GramOperator:
    """The Gram matrix of `data`, scaled by probe `weights`, with `removed_basis` projected out."""

    data: CentredMatrix
    weights: np.ndarray | None = None
    removed_basis: np.ndarray | None = None
    include_means: bool = False  # adds each probe's mean back
    offset: np.ndarray | None = None  # its outer product is subtracted from the Gram matrix

    def _to_device(self, probe_values: np.ndarray) -> Array:
        return self.data.matrix.to_device(probe_values.astype(np.float32, copy=False))

    def compute_gram(self, stride: int = 1) -> np.ndarray:
        """Return the Gram matrix of the samples, from the first 1 / `stride` of each tile."""
        xp = self.data.xp

        def compute_tile_gram(probe_slice: slice, tile: Array) -> Array:
            tile = tile[:, : -(-tile.shape[1] // stride)]
            probe_slice = slice(probe_slice.start, probe_slice.start + tile.shape[1])
            if self.include_means:
                tile = tile + self._to_device(self.data.means[probe_slice])
            if self.weights is not None:
                weights = self.weights[probe_slice]
                indices = np.flatnonzero(weights)
                if _GATHER_COST * len(indices) < len(tile) * (len(weights) - len(indices)):
                    tile = xp.take(tile, xp.asarray(indices), axis=1)
                    tile *= self._to_device(weights[indices])
                else:
                    tile = tile * self._to_device(weights)
            return tile @ tile.T

        if self.weights is None and not self.include_means and stride == 1:
            gram = self.data.compute_gram()
        else:
            gram = self.data.sum_tiles("Decomposing", compute_tile_gram)
        gram = project_out(self.removed_basis, project_out(self.removed_basis, gram).T)
        return gram if self.offset is None else gram - np.outer(self.offset, self.offset) / stride

    def multiply_vectors(
        self, vectors: np.ndarray, loadings: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `compute_gram() @ vectors` without the Gram matrix. `loadings` halve the cost."""
        vectors_t = self._to_device(project_out(self.removed_basis, vectors).T)
        sums = vectors_t.sum(axis=1, keepdims=True)

        def multiply_tile(probe_slice: slice, tile: Array) -> Array:
            tile_loadings = (
                combine_rows(vectors_t, tile)
                if loadings is None
                else self._to_device(loadings[:, probe_slice])
            )
            # The means are added to the products, which are far smaller than the tile.
            means = self._to_device(self.data.means[probe_slice]) if self.include_means else None
            if means is not None:
                tile_loadings = tile_loadings + sums * means
            if self.weights is not None:
                tile_loadings = tile_loadings * self._to_device(self.weights[probe_slice] ** 2)
            tile_product = dot_rows(tile_loadings, tile).T
            return tile_product if means is None else tile_product + tile_loadings @ means

        product = project_out(self.removed_basis, self.data.sum_tiles("Decomposing", multiply_tile))
        if self.offset is not None:
            product -= np.outer(self.offset, self.offset @ vectors)
        return product


def _normalize_signs(vectors: np.ndarray) -> np.ndarray:
    largest = vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])]
    return vectors * np.where(largest < 0, -1, 1)


def compute_top_eigenpairs(gram: np.ndarray, component_count: int) -> Eigenpairs:
    eigenvalues, vectors = compute_largest_eigenpairs(gram, component_count)
    return Eigenpairs(_normalize_signs(vectors[:, ::-1]), eigenvalues[::-1].clip(0))


def _run_block_krylov(
    operator: GramOperator,
    component_count: int,
    basis: np.ndarray,
    loadings: np.ndarray | None,
    tolerance: float,
) -> Eigenpairs:
    """Extend `basis` with the Ritz residuals in each pass (Musco and Musco 2015)."""
    sample_count, block_size = basis.shape
    images, previous_error = operator.multiply_vectors(basis, loadings), np.inf
    for pass_count in range(1, _MAX_PASSES + 1):
        projected_gram = basis.T @ images
        symmetric_gram = (projected_gram + projected_gram.T) / 2
        rotation, eigenvalues = compute_top_eigenpairs(symmetric_gram, block_size)
        eigenvalues = eigenvalues.clip(max(1e-9 * eigenvalues[0], 1e-300))
        ritz_images = images @ rotation
        residuals = ritz_images - basis @ rotation * eigenvalues
        # `ritz_images` is one power iteration ahead, which reduces the error by the eigengap.
        top_values, next_value = eigenvalues[:component_count], eigenvalues[component_count]
        gain = 2 * next_value / np.maximum(top_values - next_value, 2 * next_value)
        error = (np.linalg.norm(residuals[:, :component_count], axis=0) / top_values * gain).max()
        if error <= tolerance or basis.shape[1] + block_size > sample_count:
            break
        # At the last pass's rate of convergence, would a Gram matrix finish sooner?
        gram_passes = sample_count / (_KRYLOV_COST_PER_VECTOR * block_size)
        is_slow = error * min(error / previous_error, 1) ** gram_passes > tolerance
        previous_error = error
        if is_slow and pass_count >= _GRAM_FALLBACK_PASSES and sample_count <= MAX_GRAM_SAMPLES:
            operator.data.has_close_eigenvalues = pass_count >= gram_passes / 2
            return compute_top_eigenpairs(operator.compute_gram(), block_size)
        if pass_count == _MAX_PASSES:
            log.warning(
                f"The weakest components did not converge in {_MAX_PASSES} passes, because their "
                f"eigenvalues are close. The estimated error is {error:.1%}."
            )
            break
        new_block = np.linalg.qr(project_out(basis, residuals))[0]
        new_block = np.linalg.qr(project_out(basis, new_block))[0]
        basis = np.hstack([basis, new_block])
        images = np.hstack([images, operator.multiply_vectors(new_block)])
    scaled_images = ritz_images / np.sqrt(eigenvalues)
    vectors, singular_values, _ = np.linalg.svd(scaled_images, full_matrices=False)
    return Eigenpairs(_normalize_signs(vectors), singular_values**2)


def compute_top_components(
    operator: GramOperator,
    component_count: int,
    seed: int,
    initial_basis: np.ndarray | None = None,
    loadings: np.ndarray | None = None,
    tolerance: float = FINE_TOLERANCE,
) -> Eigenpairs:
    """Return at least `component_count` top eigenpairs of `operator`.

    `initial_basis` is the oversampled orthonormal result for a similar operator, from which one or
    two passes suffice. `loadings` are its products with the probes.
    """
    data, sample_count = operator.data, operator.data.n_samples
    block_size = min(component_count + _OVERSAMPLING, sample_count)
    # Per value, a Gram matrix costs 1 operation per sample, and a Krylov pass 4 per vector. Many
    # components are seldom well separated, and then need five passes or more.
    max_gram_samples = min(20 * component_count, MAX_GRAM_SAMPLES)
    if data.has_close_eigenvalues:
        max_gram_samples = MAX_GRAM_SAMPLES
    if sample_count <= max(_ALWAYS_GRAM_SAMPLES, 10 * block_size, max_gram_samples):
        return compute_top_eigenpairs(operator.compute_gram(), block_size)
    if initial_basis is None and sample_count <= MAX_GRAM_SAMPLES:
        stride = data.n_probes // (_INITIAL_PROBES_PER_SAMPLE * sample_count)
        if stride < 4 or not data.is_cached:
            return compute_top_eigenpairs(operator.compute_gram(), block_size)
        initial_basis = compute_top_eigenpairs(operator.compute_gram(stride), block_size).vectors
    if initial_basis is None:
        order = np.argsort(hash_ids(data.matrix.samples.index, seed))
        initial_basis = np.empty((sample_count, block_size))
        noise = np.random.default_rng(seed).standard_normal(initial_basis.shape)
        initial_basis[order] = np.linalg.qr(noise)[0]
    return _run_block_krylov(operator, component_count, initial_basis, loadings, tolerance)
