"""FastICA (Hyvarinen 1999): all components at once, with the log-cosh contrast."""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace, to_host

_MAX_ITERATIONS, _TOLERANCE = 200, 1e-6


def _find_nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def fit_unmixing_matrix(whitened: Array, seed: int) -> np.ndarray:
    """Return the rotation that makes the rows of `whitened` most independent."""
    xp, (component_count, observation_count) = get_namespace(whitened), whitened.shape
    rng = np.random.default_rng(seed)
    rotation = _find_nearest_rotation(rng.standard_normal((component_count, component_count)))
    for _ in range(_MAX_ITERATIONS):
        contrast = xp.tanh(xp.asarray(rotation.astype(np.float32)) @ whitened)
        slope = 1 - to_host(xp.einsum("ij,ij->i", contrast, contrast)) / observation_count
        new_rotation = _find_nearest_rotation(
            to_host(contrast @ whitened.T) / observation_count - slope[:, None] * rotation
        )
        change = np.abs(np.abs((new_rotation * rotation).sum(axis=1)) - 1).max()
        rotation = new_rotation
        if change < _TOLERANCE:
            break
    return rotation
