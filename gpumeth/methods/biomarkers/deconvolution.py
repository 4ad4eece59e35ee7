"""Cell fractions by robust partial correlation or constrained projection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.engine.devices import RowArrays
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.methods.biomarkers import CELL_QC_COLUMNS, DECONVOLUTION_METHODS, MethodOptions
from gpumeth.methods.biomarkers.markers import find_markers, map_sample_partitions
from gpumeth.methods.biomarkers.solvers import (
    DeconvolutionDesign,
    compute_residual_variances,
    fit_huber_regression,
    solve_constrained_projection,
)
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array, get_namespace

log = get_logger(__name__)


_MIN_PROBES_PER_TYPE = 50  # the total is capped at half of the panel
_MIN_DISTANCE = 0.005  # RMS in beta, from any linear combination of the other cell types
_MIN_COEFFICIENT_SUM = 0.01  # before the coefficients are scaled to a sum of 1
# Blood has an rmse of 0.05 to 0.09 against a blood panel, and solid tissues 0.2 to 0.33.
_POOR_FIT_RMSE = 0.1


class Mixtures(NamedTuple):
    """A partition of samples on the panel's probes."""

    design: DeconvolutionDesign
    type_count: int
    betas: Array  # 0 where not `is_present`
    is_present: Array
    probe_counts: Array
    grams: Array  # for each sample, or one for all if no beta is missing
    is_usable: Array
    options: MethodOptions


def estimate_by_rpc(mixtures: Mixtures) -> Array:
    xp, rows = get_namespace(mixtures.betas), mixtures.is_usable
    fit = fit_huber_regression(mixtures.design, mixtures.betas[rows], mixtures.is_present[rows])
    coefficients = xp.maximum(fit[:, : mixtures.type_count], 0)
    total = coefficients.sum(axis=1, keepdims=True)
    return coefficients / xp.where(total < _MIN_COEFFICIENT_SUM, np.nan, total)


def estimate_by_projection(mixtures: Mixtures, *, sums_to_one: bool = False) -> Array:
    rows, grams = mixtures.is_usable, mixtures.grams
    moments = (mixtures.betas @ mixtures.design.columns)[rows] / mixtures.probe_counts[rows, None]
    return solve_constrained_projection(
        grams if len(grams) == 1 else grams[rows], moments, sum_to_one=sums_to_one
    )


def estimate_by_equality_projection(mixtures: Mixtures) -> Array:
    return estimate_by_projection(mixtures, sums_to_one=True)


@dataclass(frozen=True)
class _FractionEstimator:
    design: DeconvolutionDesign  # the cell types, then any intercept
    type_count: int
    estimate: Callable[[Mixtures], Array]
    options: MethodOptions
    min_probes: int

    def __call__(self, values: Array) -> RowArrays:
        xp, design, type_count = get_namespace(values), self.design, self.type_count
        is_present = xp.isfinite(values)
        betas = values.astype(np.float64)
        counts = xp.full(len(betas), betas.shape[1])
        if is_present.all():
            grams = design.compute_grams(xp.ones((1, betas.shape[1]))) / betas.shape[1]
        else:
            betas[~is_present], counts = 0, is_present.sum(axis=1)
            grams = design.compute_grams(is_present.astype(np.float64))
            grams /= xp.maximum(counts, 1)[:, None, None]
        min_variances = compute_residual_variances(grams)[:, :type_count].min(axis=1)
        is_usable = (min_variances >= _MIN_DISTANCE**2) & (counts >= self.min_probes)
        fractions = xp.full((len(betas), type_count), np.nan)
        if is_usable.any():
            fractions[is_usable] = self.estimate(
                Mixtures(
                    design, type_count, betas, is_present, counts, grams, is_usable, self.options
                )
            )
        # Expanding the sum of squares avoids allocating the residuals.
        gram_products = (grams[:, :type_count, :type_count] * fractions[:, None]).sum(axis=2)
        cross_terms = ((betas @ design.columns[:, :type_count]) * fractions).sum(axis=1)
        squared_error = (xp.einsum("ij,ij->i", betas, betas) - 2 * cross_terms) / xp.maximum(
            counts, 1
        )
        squared_error += (gram_products * fractions).sum(axis=1)
        rmse = xp.sqrt(xp.maximum(squared_error, 0))
        return {"fractions": fractions, "count": counts, "usable": is_usable, "rmse": rmse}


def _build_design_columns(panel: pd.DataFrame, name: str, method: str) -> np.ndarray:
    """Return the design matrix. Raise `GpumethError` if the cell types are not identifiable."""
    betas = panel.to_numpy()
    with_intercept = np.column_stack([betas, np.ones(len(betas))])
    if len(betas) <= with_intercept.shape[1]:
        raise GpumethError(
            f"{format_count(len(betas), 'probe')} cannot distinguish "
            f"{format_count(betas.shape[1], 'cell type')}. "
            f"Give {name} a row for each probe and a column for each cell type."
        )
    checks = [(betas, "each is nearly a linear combination of the others. Merge or remove some")]
    if DECONVOLUTION_METHODS[method].has_intercept:
        checks.append((with_intercept, "a combination of them is nearly constant. Use --method cp"))
    for columns, hint in checks:
        gram = columns.T @ columns / len(columns)
        distances = compute_residual_variances(gram[None])[0, : betas.shape[1]]
        if len(collinear_types := panel.columns[distances < _MIN_DISTANCE**2]):
            raise GpumethError(f"In {name}, {format_list(collinear_types)} are collinear: {hint}.")
    return columns


def _format_failure_reason(
    present_count: int, is_usable: bool, min_probes: int, probe_count: int
) -> str:
    if present_count < min_probes:
        return f"has {present_count} of the panel's {probe_count} probes and needs {min_probes}"
    return "does not resemble the panel" if is_usable else "cell types are collinear on its probes"


def estimate_cells(
    matrix: BetaMatrix,
    panel_name: str,
    panel: pd.DataFrame,
    method: str,
    options: MethodOptions,
    max_rmse: float,
) -> pd.DataFrame:
    columns = _build_design_columns(panel, panel_name, method)
    markers = find_markers(matrix.probes.index, panel.index)
    if not markers.is_present.any():
        raise GpumethError(
            f"The data have no probe of {panel_name}. Panel probes: {format_list(panel.index, 3)}. "
            f"Data probes: {format_list(matrix.probes.index, 3)}. Give a --panel for this array."
        )
    probe_count, type_count = panel.shape
    log.info(
        f"The data have {markers.is_present.sum():,} of the {probe_count:,} probes of {panel_name}."
    )
    min_probes = max(min(-(-probe_count // 2), _MIN_PROBES_PER_TYPE * type_count), type_count + 2)
    design = DeconvolutionDesign.from_columns(columns[markers.is_present], matrix.to_device)
    estimator = _FractionEstimator(
        design, type_count, DECONVOLUTION_METHODS[method].load(), options, min_probes
    )
    results = map_sample_partitions("Estimating cell fractions", matrix, markers, estimator)
    table = pd.DataFrame(results["fractions"], matrix.samples.index, panel.columns.rename(None))
    reasons = np.full(len(table), "", object)
    for row in np.flatnonzero(np.isnan(results["rmse"])):
        reasons[row] = _format_failure_reason(
            results["count"][row], results["usable"][row], min_probes, probe_count
        )
    exceeds_max_rmse = results["rmse"] > max_rmse
    for row in np.flatnonzero(exceeds_max_rmse | (results["rmse"] > _POOR_FIT_RMSE)):
        rmse = results["rmse"][row]
        reasons[row] = (
            f"the panel does not fit it (rmse {rmse:.2f}, over --max-rmse {max_rmse:g})"
            if exceeds_max_rmse[row]
            else f"the panel fits it poorly (rmse {rmse:.2f}, over {_POOR_FIT_RMSE})"
        )
    table.loc[exceeds_max_rmse] = np.nan
    qc_values = results["count"] / probe_count, results["rmse"], reasons
    return table.assign(**dict(zip(CELL_QC_COLUMNS, qc_values, strict=True)))
