"""Removing unwanted variation by control probes: RUV-2 and RUV-4 (Gagnon-Bartsch et al.)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpumeth.errors import GpumethError, format_count
from gpumeth.methods.latent_factors import EMPIRICAL
from gpumeth.methods.latent_factors.base import FactorInputs
from gpumeth.stats.centred_matrix import CentredMatrix
from gpumeth.stats.decomposition import (
    GramOperator,
    compute_orthonormal_basis,
    compute_top_components,
    project_out,
)
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_LOW_VARIANCE_FRACTION, _EMPIRICAL_FRACTION, _EMPIRICAL_ITERATIONS = 0.1, 0.5, 3


class RuvControls(NamedTuple):
    """Probes that the tested terms do not affect."""

    data: CentredMatrix
    is_selected: np.ndarray


def _check_control_count(controls: RuvControls, factor_count: int) -> None:
    usable_count = np.count_nonzero(controls.is_selected & controls.data.non_constant_mask)
    if usable_count < factor_count:
        raise GpumethError(
            f"{factor_count} factors need as many controls that vary, and there are {usable_count}."
        )


def fit_ruv2(inputs: FactorInputs, factor_count: int, controls: RuvControls) -> np.ndarray:
    view = GramOperator(
        controls.data, controls.is_selected, compute_orthonormal_basis(inputs.covariates)
    )
    vectors = compute_top_components(view, factor_count, inputs.seed).vectors[:, :factor_count]
    _check_control_count(controls, factor_count)
    return vectors


def compute_residual_components(inputs: FactorInputs, factor_count: int) -> np.ndarray:
    gram = GramOperator(inputs.data, removed_basis=inputs.full_basis)
    return compute_top_components(gram, factor_count, inputs.seed).vectors[:, :factor_count]


def fit_ruv4(
    inputs: FactorInputs, residual_vectors: np.ndarray, controls: RuvControls
) -> np.ndarray:
    """Add to `residual_vectors` their part along the tested terms, estimated from `controls`."""
    tested = project_out(compute_orthonormal_basis(inputs.covariates), inputs.tested)
    projections = controls.data.project_onto(
        np.hstack([residual_vectors, np.linalg.pinv(tested).T])
    )
    _check_control_count(controls, residual_vectors.shape[1])
    loadings, effects = np.split(
        projections[:, controls.is_selected].astype(np.float64), [residual_vectors.shape[1]]
    )
    return residual_vectors + tested @ np.linalg.lstsq(loadings.T, effects.T)[0].T


def _select_lowest_scoring(
    inputs: FactorInputs, scores: np.ndarray, fraction: float
) -> RuvControls:
    return RuvControls(
        inputs.data, inputs.expand_to_all_probes(scores <= np.quantile(scores, fraction))
    )


def select_low_variance_controls(inputs: FactorInputs) -> RuvControls:
    data = inputs.data
    data.map_tiles("Reading", lambda *_: None)
    return _select_lowest_scoring(
        inputs, data.sum_of_squares[data.non_constant_mask], _LOW_VARIANCE_FRACTION
    )


def select_empirical_controls(inputs: FactorInputs, residual_vectors: np.ndarray) -> RuvControls:
    """Start from all probes, and iteratively select the half that is least significant in RUV-4."""
    controls = RuvControls(inputs.data, inputs.data.non_constant_mask)
    factor_count = residual_vectors.shape[1]
    for _ in range(_EMPIRICAL_ITERATIONS):
        factors = fit_ruv4(inputs, residual_vectors, controls)
        basis = inputs.build_factor_basis(factors, factor_count)
        _, p = inputs.compute_p_values(inputs.data.project_onto(basis), factor_count)
        controls = _select_lowest_scoring(inputs, -p, _EMPIRICAL_FRACTION)
    return controls


def _select_controls(inputs: FactorInputs, get_residual: Callable[[], np.ndarray]) -> RuvControls:
    source, data = inputs.controls or EMPIRICAL, inputs.data
    if callable(source):
        signals = source()
        controls = RuvControls(signals, np.ones(signals.n_probes, bool))
    elif not isinstance(source, str):
        controls = RuvControls(data, data.matrix.match_probes(source))
    elif source == EMPIRICAL:
        controls = select_empirical_controls(inputs, get_residual())
    else:
        controls = select_low_variance_controls(inputs)
    log.info(f"Using {format_count(int(controls.is_selected.sum()), 'control')}.")
    return controls


def estimate_ruv2(inputs: FactorInputs, factor_count: int) -> np.ndarray:
    controls = _select_controls(inputs, lambda: compute_residual_components(inputs, factor_count))
    return fit_ruv2(inputs, factor_count, controls)


def estimate_ruv4(inputs: FactorInputs, factor_count: int) -> np.ndarray:
    residual_vectors = compute_residual_components(inputs, factor_count)
    return fit_ruv4(inputs, residual_vectors, _select_controls(inputs, lambda: residual_vectors))
