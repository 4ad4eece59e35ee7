"""Null resamples, as vectors over observations whose products with residuals are statistics."""

from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pandas as pd
from scipy import special

from gpumeth.cohort.matrix import BetaMatrix, hash_ids
from gpumeth.errors import GpumethError
from gpumeth.methods.association.design import AssociationDesign
from gpumeth.methods.association.linear import LeastSquares
from gpumeth.stats.least_squares import demean_by_group

_RESAMPLES_PER_CHUNK = 64


@dataclass(frozen=True)
class NullResamples:
    directions: np.ndarray  # tested columns by resamples by observations, as float32
    # If exhaustive: the observations that each permutation changes. The first changes none.
    change_mask: np.ndarray | None = None


def _list_distinct_permutations(labels: np.ndarray) -> np.ndarray:
    remaining_labels = labels[labels != labels[0]]
    if not len(remaining_labels):
        return labels[None]
    remaining_permutations, permutations = _list_distinct_permutations(remaining_labels), []
    for indices in combinations(range(len(labels)), len(remaining_labels)):
        permutations.append(np.full((len(remaining_permutations), len(labels)), labels[0]))
        permutations[-1][:, indices] = remaining_permutations
    return np.concatenate(permutations)


def _enumerate_permutations(
    labels: np.ndarray, strata: np.ndarray, max_count: int
) -> np.ndarray | None:
    label_counts = pd.DataFrame({"stratum": strata, "label": labels}).value_counts()
    log_count = (
        special.gammaln(np.bincount(strata) + 1).sum() - special.gammaln(label_counts + 1).sum()
    )
    if log_count > np.log(max_count + 0.5):
        return None
    stratum_indices = pd.Series(labels).groupby(strata).indices.values()
    mixed_indices = [indices for indices in stratum_indices if len(set(labels[indices])) > 1]
    permutations = np.tile(labels, (round(np.exp(log_count)), 1))
    permutations[:, np.concatenate(mixed_indices)] = [
        np.concatenate(parts)
        for parts in product(*(_list_distinct_permutations(labels[p]) for p in mixed_indices))
    ]
    return permutations[np.argsort((permutations != labels).any(axis=1), kind="stable")]


def _compute_directions(columns: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Orthonormalize each resample's `columns` against `covariates` and its earlier columns."""
    columns = columns - columns @ covariates @ covariates.T
    for index, column in enumerate(columns):
        for previous_column in columns[:index]:
            column -= previous_column * (previous_column * column).sum(axis=1, keepdims=True)
        norm = np.linalg.norm(column, axis=1, keepdims=True)
        column *= (norm > 1e-6) / np.maximum(norm, 1e-6)
    return columns


def _allocate_directions(
    design: AssociationDesign, matrix: BetaMatrix, resample_count: int
) -> np.ndarray:
    shape = (design.terms.tested.shape[1], resample_count, len(design.ids))
    max_count = max(matrix.engine.memory_budget // (16 * shape[0] * shape[2]), 1000)
    if not 1 <= resample_count <= max_count:
        raise GpumethError(
            f"--permutations cannot be {resample_count:,}. For these samples, --memory allows 1 to "
            f"{max_count:,}."
        )
    return np.empty(shape, np.float32)


def _create_order_and_rng(
    design: AssociationDesign, seed: int
) -> tuple[np.ndarray, np.random.Generator]:
    """Return the observations' order by stratum and hashed id, and a seeded generator."""
    order = np.lexsort((hash_ids(design.ids, seed), design.strata))
    return order, np.random.default_rng(seed % 2**32)


def generate_permutations(
    design: AssociationDesign, fit: LeastSquares, matrix: BetaMatrix, resample_count: int, seed: int
) -> NullResamples:
    """Permute the tested columns within strata, exhaustively if `resample_count` allows it."""
    directions = _allocate_directions(design, matrix, resample_count)
    covariates = fit.basis[:, : fit.covariate_count]
    tested = design.terms.tested
    norm = np.linalg.norm(demean_by_group(tested, design.strata), axis=0)
    unique_rows, labels = np.unique(tested, axis=0, return_inverse=True)
    permutations = _enumerate_permutations(labels.ravel(), design.strata, resample_count)
    if permutations is not None:
        centre = tested - demean_by_group(tested, design.strata)
        columns = ((unique_rows[permutations] - centre) / norm).transpose(2, 0, 1)
        change_mask = (permutations != labels.ravel()).astype(np.float32)
        return NullResamples(
            np.ascontiguousarray(_compute_directions(columns, covariates), np.float32), change_mask
        )
    order, rng = _create_order_and_rng(design, seed)
    columns = (demean_by_group(tested, design.strata) / norm)[order].T
    inverse_order = np.argsort(order)
    for start in range(0, resample_count, _RESAMPLES_PER_CHUNK):
        chunk = directions[:, start : start + _RESAMPLES_PER_CHUNK]
        indices = np.argsort(design.strata[order] + rng.random(chunk.shape[1:]), axis=1)
        chunk[:] = _compute_directions(columns[:, indices[:, inverse_order]], covariates)
    return NullResamples(directions)


def generate_bootstrap_samples(
    design: AssociationDesign, fit: LeastSquares, matrix: BetaMatrix, resample_count: int, seed: int
) -> NullResamples:
    """Bootstrap the full model's residuals within strata, scaled by their leverages."""
    directions = _allocate_directions(design, matrix, resample_count)
    order, rng = _create_order_and_rng(design, seed)
    sizes, strata = np.bincount(design.strata), design.strata[order]
    starts = (np.cumsum(sizes) - sizes)[strata]
    residual_fraction = 1 - 1 / sizes[design.strata] - (fit.basis**2).sum(axis=1)
    scale = (residual_fraction > 1e-9) / np.sqrt(np.maximum(residual_fraction, 1e-9))
    for direction in directions[0]:
        sampled_rows = order[starts + rng.integers(sizes[strata])]
        direction[:] = np.bincount(sampled_rows, fit.basis[order, -1], len(order)) * scale
    return NullResamples(directions)
