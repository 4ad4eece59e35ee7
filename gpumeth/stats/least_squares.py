"""Linear models with absorbed groups. Each probe is fitted exactly on its non-missing samples."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth_kernels.effects import GroupedDesign, pad_design
from gpumeth_kernels.grouped import SampleGroups
from gpumeth_kernels.regression import factorize_systems


def build_groups(codes: np.ndarray, matrix: BetaMatrix) -> SampleGroups:
    """Return the groups for `codes`, which are zero-based. A sample with -1 is in no group."""
    order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    starts = np.concatenate([[0], np.cumsum(np.bincount(codes[codes >= 0]))])
    return SampleGroups(matrix.to_device(order), matrix.to_device(starts))


def build_single_group(n_samples: int, matrix: BetaMatrix) -> SampleGroups:
    return build_groups(np.zeros(n_samples, int), matrix)


def stack_group_codes(group_codes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Number the groups of all `group_codes` consecutively, and keep -1.

    Return a row of codes for each grouping, and the bounds of the groupings' ranges of codes.
    """
    codes = np.array(group_codes, np.int64)
    bounds = np.cumsum([0, *codes.max(axis=1) + 1])
    return np.where(codes < 0, -1, codes + bounds[:-1, None]), bounds


def encode_groups(labels: pd.Series, min_size: int = 1) -> tuple[np.ndarray, pd.Index]:
    """Return group codes and names. Empty labels and groups below `min_size` get the code -1."""
    valid_labels = labels.where((labels.map(labels.value_counts()) >= min_size) & (labels != ""))
    return pd.factorize(valid_labels, sort=True)


def demean_by_group(columns: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Subtract the group means from `columns`. `codes` are consecutive integers from 0."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    sums = np.add.reduceat(columns[order], np.cumsum(sizes) - sizes, dtype=np.float64)
    return columns - (sums / sizes[:, None])[codes]


def find_independent_columns(columns: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are independent of the groups and preceding columns."""
    residuals = demean_by_group(columns, codes) / np.sqrt(np.maximum((columns**2).sum(axis=0), 1))
    if not residuals.size:
        return np.zeros(0, bool)
    system = (residuals.T @ residuals)[None]
    factorize_systems(system, columns.shape[1])
    return system[0].diagonal() > 0


def build_grouped_design(
    design: np.ndarray, codes: np.ndarray, matrix: BetaMatrix, common_count: int
) -> GroupedDesign:
    """Prepare `design` for fits within the groups `codes`. A sample with -1 is excluded."""
    centred = np.zeros(design.shape)
    centred[codes >= 0] = demean_by_group(design[codes >= 0], codes[codes >= 0])
    groups, gram = build_groups(codes, matrix), matrix.to_device(centred.T @ centred)
    return GroupedDesign(groups, matrix.to_device(pad_design(centred)), gram, common_count)
