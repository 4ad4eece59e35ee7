"""Batch labels, and the check that batches are not confounded with the preserved covariates."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.stats.formula import (
    FormulaModel,
    build_full_rank_design,
    find_dependent_column,
    get_category_column,
)
from gpumeth.stats.formula_parser import list_columns, parse_formula
from gpumeth.stats.least_squares import encode_groups
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

MIN_BATCH_SIZE = 3
_MAX_DISPLAYED_LEVELS = 12


@dataclass(frozen=True)
class Batches:
    labels: pd.Series
    codes: np.ndarray  # -1 for a sample whose batch is too small to correct
    names: pd.Index

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0])


def parse_batch_columns(text: str) -> list[str]:
    terms, _ = parse_formula(text, "--batch")
    if len(terms) != 1:
        raise GpumethError(
            f"--batch {text!r} must be one column, or several joined with ':' for their "
            "combinations. To remove two in turn, correct the corrected layer."
        )
    return list(terms[0])


def build_batch_labels(samples: pd.DataFrame, text: str) -> pd.Series:
    columns = [get_category_column(samples, name, "--batch") for name in parse_batch_columns(text)]
    return reduce(lambda first, second: first + ":" + second, columns).rename(text)


def read_batches(
    samples: pd.DataFrame, text: str, *, protect: bool, min_batch_count: int = 2
) -> Batches:
    labels = build_batch_labels(samples, text)
    codes, names = encode_groups(labels, MIN_BATCH_SIZE if protect else 1)
    if len(names) < min_batch_count:
        has_enough_labels = labels.nunique() >= min_batch_count
        size_suffix = f" of {MIN_BATCH_SIZE} or more samples" if has_enough_labels else ""
        sizes = (f"{name} ({size})" for name, size in labels.value_counts().items())
        raise GpumethError(
            f"Correction needs {min_batch_count} or more batches{size_suffix}, and {text} gives "
            f"{len(names)}: {format_list(sizes)}."
        )
    if len(small_batch_labels := labels[codes < 0]):
        log.warning(
            f"Leaving {format_count(len(small_batch_labels), 'sample')} uncorrected, in batches of "
            f"under {MIN_BATCH_SIZE}: {format_list(small_batch_labels.unique())}."
        )
    elif len(singleton_batches := names[np.bincount(codes) == 1]):
        log.warning(
            "These batches have one sample, so only their mean is adjusted: "
            f"{format_list(singleton_batches)}."
        )
    return Batches(labels, codes, names)


def format_cross_table(labels: pd.Series, values: pd.Series) -> str:
    return pd.crosstab(labels, values).to_string(
        max_rows=_MAX_DISPLAYED_LEVELS, max_cols=_MAX_DISPLAYED_LEVELS
    )


def build_covariate_design(
    model: FormulaModel, samples: pd.DataFrame, batches: Batches
) -> np.ndarray:
    """Return the design of `model`. Raise `GpumethError` if a term is confounded with `batches`."""
    design, names = build_full_rank_design(model, samples)
    is_fitted = batches.codes >= 0
    column = find_dependent_column(design[is_fitted], batches.codes[is_fitted])
    if column is not None:
        term = next(term for term in model.terms if ":".join(term) == names[column])
        values = samples.loc[is_fitted, list_columns(term)[0]]
        raise GpumethError(
            f"{batches.labels.name} is confounded with {names[column]}: their effects cannot be "
            "separated. Samples by batch:\n"
            f"{format_cross_table(batches.labels[is_fitted], values)}\n"
            "Choose a batch variable that is not confounded, or exclude these samples."
        )
    if is_fitted.sum() <= len(batches.names) + design.shape[1]:
        raise GpumethError(
            f"{is_fitted.sum()} samples are too few for {len(batches.names)} batches and "
            f"{format_count(design.shape[1], 'covariate column')}."
        )
    return design
