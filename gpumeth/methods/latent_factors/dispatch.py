"""Estimation of a table of factors, for a method name and a model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix, hash_ids
from gpumeth.errors import GpumethError, format_count
from gpumeth.methods.latent_factors import (
    METHODS,
    PERMUTATION_ESTIMATOR,
    RANDOM_MATRIX_ESTIMATOR,
    MethodOptions,
    rank_estimation,
)
from gpumeth.methods.latent_factors.base import ControlSource, FactorInputs
from gpumeth.stats.centred_matrix import CentredMatrix
from gpumeth.stats.decomposition import MAX_GRAM_SAMPLES
from gpumeth.stats.formula import FormulaModel, build_full_rank_design
from gpumeth.stats.formula_parser import parse_formula
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

RANK_ESTIMATORS = {
    PERMUTATION_ESTIMATOR: rank_estimation.estimate_rank_by_permutation,
    RANDOM_MATRIX_ESTIMATOR: rank_estimation.estimate_rank_by_rmt,
}
MAX_FACTOR_COUNT, _MAX_ESTIMATED_COUNT = 500, 50
_MAX_PERMUTED_PROBES = 50_000


@dataclass(frozen=True)
class FactorRequest:
    method: str
    model: str | None
    test: str | None
    factor_count: int | str | None  # or the name of an estimator
    controls: ControlSource
    options: MethodOptions


def _build_designs(request: FactorRequest, samples: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    requires_test = METHODS[request.method].requires_test
    if requires_test and not request.test:
        raise GpumethError(f"{request.method} needs the terms of interest, as in --test case.")
    tested, model_terms = (
        [set(term) for term in parse_formula(text or "none", option)[0]]
        for text, option in ((request.test, "--test"), (request.model, "--model"))
    )
    if requires_test and not tested:
        raise GpumethError("--test must name a term.")
    # As in `ewas`, --model does not have to include the tested terms.
    parts = [
        text for text, terms in ((request.model, model_terms), (request.test, tested)) if terms
    ]
    formula = " + ".join(str(text).strip().removeprefix("~") for text in parts)
    model = FormulaModel.fit(formula or "none", samples, "--model")
    design, names = build_full_rank_design(model, samples)
    tested_names = {":".join(term) for term in model.terms if set(term) in tested}
    is_tested = np.array([name in tested_names for name in names], bool)
    return design[:, ~is_tested], design[:, is_tested]


def _subsample_inputs(inputs: FactorInputs, max_probes: int | None) -> FactorInputs:
    """Subsample for rank estimation, which needs a full Gram matrix for each permutation."""
    matrix = inputs.data.matrix
    rows, probes = (
        np.sort(np.argsort(hash_ids(table.index, inputs.seed))[:max_count])
        if max_count and len(table) > max_count
        else np.arange(len(table))
        for table, max_count in ((matrix.samples, MAX_GRAM_SAMPLES), (matrix.probes, max_probes))
    )
    if (len(rows), len(probes)) == matrix.shape:
        return inputs
    matrix.pass_count += 1
    subset = CentredMatrix(matrix.take_subset(probes, rows))
    return FactorInputs(subset, inputs.covariates[rows], inputs.tested[rows], inputs.options)


def _resolve_factor_count(inputs: FactorInputs, request: FactorRequest) -> int:
    spec, requested_count = METHODS[request.method], request.factor_count
    max_count = min(inputs.residual_df - spec.requires_test, inputs.data.n_probes, MAX_FACTOR_COUNT)
    if max_count < 1 or inputs.data.n_samples < spec.min_sample_count:
        sample_text = format_count(inputs.data.n_samples, "sample")
        raise GpumethError(f"{sample_text} are too few for this model and a factor.")
    if requested_count is not None and str(requested_count).lstrip("-").isdecimal():
        if not 1 <= int(requested_count) <= max_count:
            raise GpumethError(
                f"-k cannot be {requested_count}. These samples and this model allow 1 to "
                f"{max_count}."
            )
        return int(requested_count)
    estimator = str(requested_count or spec.count_estimator).lower()
    max_probes = _MAX_PERMUTED_PROBES if estimator == PERMUTATION_ESTIMATOR else None
    limit = min(max_count, max(inputs.residual_df // 2, 1), _MAX_ESTIMATED_COUNT)
    estimated_count = RANK_ESTIMATORS[estimator](_subsample_inputs(inputs, max_probes), limit)
    suffix = ", which is the limit for these data" if estimated_count == limit else ""
    log.info(f"Factors by {estimator}: {estimated_count}{suffix}.")
    return estimated_count


def estimate_factors(matrix: BetaMatrix, request: FactorRequest) -> pd.DataFrame:
    spec, designs = METHODS[request.method], _build_designs(request, matrix.samples)
    inputs = FactorInputs(CentredMatrix(matrix), *designs, request.options, request.controls)
    factor_count = _resolve_factor_count(inputs, request)
    vectors = (
        spec.load()(inputs, factor_count) if factor_count else np.empty((len(matrix.samples), 0))
    )
    if vectors.shape[1] < max(factor_count, 1):
        log.warning(f"The data support {format_count(vectors.shape[1], 'factor')}.")
    names = [f"{spec.column_prefix}{index + 1}" for index in range(vectors.shape[1])]
    table = pd.DataFrame(vectors, matrix.samples.index.rename("sample_id"), names)
    table.attrs.update(inputs.attributes, method=request.method, passes=matrix.pass_count)
    return table
