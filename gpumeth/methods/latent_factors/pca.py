"""Principal components of the residuals of the known terms."""

import numpy as np

from gpumeth.methods.latent_factors.base import FactorInputs
from gpumeth.stats.decomposition import GramOperator, compute_top_components


def estimate_pca(inputs: FactorInputs, factor_count: int) -> np.ndarray:
    gram = GramOperator(inputs.data, removed_basis=inputs.full_basis)
    vectors, eigenvalues = compute_top_components(gram, factor_count, inputs.seed)
    total_ss = inputs.data.sum_of_squares[inputs.data.non_constant_mask].sum()
    inputs.attributes["variance_explained"] = (eigenvalues[:factor_count] / total_ss).tolist()
    return (vectors * np.sqrt(eigenvalues))[:, :factor_count]
