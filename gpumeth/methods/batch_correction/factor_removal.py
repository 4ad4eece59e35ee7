"""Removal of estimated factors from the values, for plots. Tests use them as covariates."""

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.errors import GpumethError
from gpumeth.methods.batch_correction.dispatch import BatchCorrection, CorrectionFit
from gpumeth.stats.formula import FormulaModel, build_full_rank_design, find_dependent_column
from gpumeth.stats.least_squares import build_grouped_design
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.effects import fit_effects
from gpumeth_kernels.m_values import to_m_values, write_betas
from gpumeth_kernels.modes import MAX_CUTS


class FactorRemoval:
    def __init__(self, matrix: BetaMatrix, covariates: np.ndarray, factors: np.ndarray) -> None:
        factors = (factors - factors.mean(axis=0)) / factors.std(axis=0)
        design, codes = np.hstack([covariates, factors]), np.zeros(len(factors), int)
        self._design = build_grouped_design(design, codes, matrix, design.shape[1])
        self._matrix, self._factors = matrix, matrix.to_device(factors.astype(np.float32))

    def adjust_tile(self, probe_slice: slice, betas: Array) -> None:
        xp, m = self._matrix.xp, to_m_values(betas)
        no_cuts = xp.full((MAX_CUTS, m.shape[1]), np.inf, np.float32)
        effects = fit_effects(m, self._design, xp.ones(m.shape[1], np.bool_), no_cuts)[:-MAX_CUTS]
        effects = effects[len(effects) - self._factors.shape[1] :].astype(np.float32)
        m -= self._factors @ effects
        write_betas(m, xp.ones(len(m), np.bool_), xp.abs(effects).max(axis=0) > 1e-7, betas)


def fit_factor_removal(matrix: BetaMatrix, correction: BatchCorrection) -> CorrectionFit:
    assert correction.factors
    factors = correction.factors.get_sample_values(matrix.samples.index)
    formula = FormulaModel.fit(correction.options.keep or "none", matrix.samples, "--keep")
    design, _ = build_full_rank_design(formula, matrix.samples)
    combined_design = np.hstack([design, factors / factors.std(axis=0).clip(1e-300)])
    if (column := find_dependent_column(combined_design, np.zeros(len(design)))) is not None:
        raise GpumethError(
            f"Factor {column - design.shape[1] + 1} is collinear with --keep and the factors "
            "before it, so it cannot be removed alone."
        )
    report = pd.DataFrame({"action": "corrected"}, matrix.probes.index.rename("probe_id"))
    return CorrectionFit(
        FactorRemoval(matrix, design, factors).adjust_tile, formula.variables, report
    )
