"""A correction's effect on each probe, and association tests of clusters (Ross et al. 2022)."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.methods.batch_correction.multimodality import count_clusters, find_cluster_thresholds
from gpumeth.methods.batch_correction.protection import is_on_sex_chromosome
from gpumeth.stats.least_squares import stack_group_codes
from gpumeth.stats.multiple_testing import adjust_benjamini_hochberg
from gpumeth.utils.identifiers import as_slice
from gpumeth_kernels.arrays import Array, get_namespace, to_host
from gpumeth_kernels.changes import ChangeSummary, summarize_changes
from gpumeth_kernels.moments import compute_moments

SUSCEPTIBLE, ERRONEOUS, NEITHER = "batch-susceptible", "erroneously corrected", "neither"
LVR_LIMIT, SHIFT_LIMIT, _FDR = 0.584, 0.01, 0.001
_LOW_CORRECTION_LIMIT, _HIGH_CORRECTION_LIMIT = 0.01, 0.1
_MIN_SUM_OF_SQUARES = 1e-12

AuditColumns = dict[str, np.ndarray]


def compute_max_differences(change: Array) -> np.ndarray:
    """Return the range of `change` for each probe, or NaN for a probe with no values."""
    xp = get_namespace(change)
    is_missing = xp.isnan(change)
    max_changes = xp.where(is_missing, -np.inf, change).max(axis=0)
    max_differences = max_changes - xp.where(is_missing, np.inf, change).min(axis=0)
    return to_host(xp.where(max_differences >= 0, max_differences, np.nan))


def compute_correction_levels(max_differences: np.ndarray) -> dict[str, float]:
    """Return the fractions of probes with low, moderate and high correction."""
    probe_count = max(np.count_nonzero(~np.isnan(max_differences)), 1)
    low = (max_differences < _LOW_CORRECTION_LIMIT).sum() / probe_count
    high = (max_differences > _HIGH_CORRECTION_LIMIT).sum() / probe_count
    return {"low": low, "moderate": 1 - low - high, "high": high}


def compute_hardy_weinberg_p(sizes: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return Hardy-Weinberg p-values from `sizes` and `centres`, both clusters by probes.

    Of two clusters, the one whose centre is nearer 0.5 is taken as heterozygous.
    """
    cluster_count = (sizes > 0).sum(axis=0)
    is_first_heterozygous = (cluster_count == 2) & (
        np.abs(centres[0] - 0.5) < np.abs(centres[1] - 0.5)
    )
    low, heterozygous, high = np.where(is_first_heterozygous, sizes[[2, 0, 1]], sizes[:3])
    allele_product = (2 * low + heterozygous) * (2 * high + heterozygous)
    excess = (4 * low * high - heterozygous**2) / np.maximum(allele_product, 1)
    p = special.chdtrc(1, (low + heterozygous + high) * excess**2)
    return np.where((cluster_count == 2) | (cluster_count == 3), p, np.nan)


def _test_independence(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Pearson's chi-square p-value and Cramer's V, from counts by cluster, group, probe."""
    row_totals, column_totals = table.sum(axis=1, keepdims=True), table.sum(axis=0, keepdims=True)
    phi_squared = (
        (table**2 / np.maximum(row_totals * column_totals, 1e-9)).sum(axis=(0, 1)) - 1
    ).clip(0)
    row_df = (row_totals[:, 0] > 0.5).sum(axis=0) - 1
    column_df = (column_totals[0] > 0.5).sum(axis=0) - 1
    is_testable = (row_df > 0) & (column_df > 0)
    p = special.chdtrc(np.maximum(row_df * column_df, 1), phi_squared * table.sum(axis=(0, 1)))
    v = np.sqrt(phi_squared / np.maximum(np.minimum(row_df, column_df), 1))
    return np.where(is_testable, p, np.nan), np.where(is_testable, v, np.nan)


def _test_cell_fractions(betas: Array, thresholds: Array, fractions: Array) -> np.ndarray:
    """Return the smallest ANOVA p-value over the cell types, with a Bonferroni correction."""
    xp = get_namespace(fractions)
    terms = xp.concatenate([xp.ones((len(fractions), 1)), fractions, fractions**2], axis=1)
    # The sums over the values above each threshold, whose differences are those of the clusters.
    upper_sums = [
        to_host((betas > limit).astype(np.float64) @ terms).T
        for limit in (-np.inf, *thresholds.T[..., None])
    ]
    cluster_sums = -np.diff(upper_sums, axis=0, append=0)
    sizes, (sums, squares) = cluster_sums[:, 0], np.split(cluster_sums[:, 1:], 2, axis=1)
    sum_of_squares = squares.sum(axis=0)
    count, cluster_count = sizes.sum(axis=0), (sizes > 0).sum(axis=0)
    within_ss = sum_of_squares - (sums**2 / np.maximum(sizes, 1)[:, None]).sum(axis=0)
    total_ss = sum_of_squares - sums.sum(axis=0) ** 2 / count
    within_fraction = np.where(
        total_ss > _MIN_SUM_OF_SQUARES, within_ss / total_ss.clip(_MIN_SUM_OF_SQUARES), 1
    ).clip(0, 1)
    p = special.betainc(
        (count - cluster_count) / 2, np.maximum(cluster_count - 1, 1) / 2, within_fraction
    )
    return (p.min(axis=0) * len(p)).clip(max=1)


@dataclass
class CorrectionAudit:
    before: BetaMatrix
    after: BetaMatrix
    groupings: dict[str, np.ndarray]  # each sample's batch and sex, as codes; -1 is unknown
    is_included: np.ndarray  # the samples that determine the number of clusters
    fractions: np.ndarray | None

    def __post_init__(self) -> None:
        matrix = self.before
        codes, self._group_starts = stack_group_codes(list(self.groupings.values()))
        self._codes = matrix.to_device(codes)
        self._included_samples = as_slice(np.flatnonzero(self.is_included))
        self._fractions = None if self.fractions is None else matrix.to_device(self.fractions)

    def _audit_clustered_probes(
        self, before: Array, after: Array, counts: np.ndarray
    ) -> AuditColumns:
        thresholds = find_cluster_thresholds(before, counts)
        fields, tables = self.before.engine.device.download_arrays(
            *summarize_changes(before, after, thresholds, self._codes, int(self._group_starts[-1]))
        )
        summary = ChangeSummary(*fields)
        columns = {"before": summary.before.sum(axis=0), "after": summary.after.sum(axis=0)}
        columns["hwe_p"] = compute_hardy_weinberg_p(summary.size, summary.mean_before)
        for name, (start, stop) in zip(self.groupings, pairwise(self._group_starts), strict=True):
            table = tables[..., start:stop].transpose(1, 2, 0)
            columns[f"{name}_p"], columns[f"{name}_v"] = _test_independence(table)
        if self._fractions is not None:
            columns["cells_p"] = _test_cell_fractions(before, thresholds, self._fractions)
        return columns

    def _read_probe_rows(self, matrix: BetaMatrix, partition: range) -> Array:
        """Return the betas of `partition`, as probes by samples."""
        rows = matrix.xp.empty((len(partition), len(self.is_included)), np.float32)
        for probe_slice, tile in matrix.read_tiles(partition):
            rows[probe_slice.start - partition.start :][: tile.shape[1]] = tile.T
        return rows

    def _audit_partition(self, partition: range) -> AuditColumns:
        before, after = (self._read_probe_rows(m, partition) for m in (self.before, self.after))
        no_thresholds = self.before.xp.empty((len(partition), 0), np.float32)
        fields, _ = summarize_changes(before, after, no_thresholds, self._codes[:0], 0)
        columns = ChangeSummary(*to_host(fields)[:, 0])._asdict()
        columns["clusters"] = counts = count_clusters(before[:, self._included_samples])
        if len(probes := np.flatnonzero(counts > 1)):
            before, after = before[probes], after[probes]
            for name, values in self._audit_clustered_probes(before, after, counts[probes]).items():
                columns.setdefault(name, np.full(len(counts), np.nan))[probes] = values
        return columns

    def audit_probes(self) -> pd.DataFrame:
        matrix = self.before
        parts: list[AuditColumns] = []
        matrix.pass_count += 1
        matrix.map_partitions("Auditing", self._audit_partition, parts.append, copy_count=2)
        tests = list(self.groupings) if self.fractions is None else [*self.groupings, "cells"]
        names = [*ChangeSummary._fields, "clusters", "hwe_p", "batch_v", *(f"{t}_p" for t in tests)]
        columns = {
            name: np.concatenate([part.get(name, part["size"] * np.nan) for part in parts])
            for name in names
        }
        columns["n"] = columns["size"].astype(int)
        columns["max_difference"] = columns["max_difference"].astype(np.float32)
        table = pd.DataFrame(columns, matrix.probes.index.rename("probe_id"))
        table["hwe_p"] = table["hwe_p"].mask(is_on_sex_chromosome(matrix.probes))
        return _build_audit_table(table[table["n"] > 0], tests)


def _classify_probes(before: np.ndarray, after: np.ndarray, shift: np.ndarray) -> dict[str, Any]:
    """Classify probes by their sums of squares about the probe mean or the cluster means."""
    lvr = np.log2(after.clip(_MIN_SUM_OF_SQUARES) / before.clip(_MIN_SUM_OF_SQUARES))
    is_shifted = shift >= SHIFT_LIMIT
    conditions = [is_shifted & (lvr <= -LVR_LIMIT), is_shifted & (lvr >= LVR_LIMIT)]
    labels = pd.array([NEITHER, SUSCEPTIBLE, ERRONEOUS], dtype="str")
    return {"lvr": lvr, "verdict": labels.take(np.select(conditions, [1, 2]))}


def compute_probe_changes(before: np.ndarray, after: np.ndarray) -> pd.DataFrame:
    """Audit host arrays of samples by probes, treating every probe as unimodal."""
    change = after - before
    before_moments, after_moments, shift_moments = (
        compute_moments(np.ascontiguousarray((x + 0 * change).T))
        for x in (before, after, np.abs(change))
    )
    columns = {"shift": shift_moments.mean, "max_difference": compute_max_differences(change)}
    return pd.DataFrame(
        columns
        | _classify_probes(before_moments.variance, after_moments.variance, shift_moments.mean)
    )


def _build_audit_table(table: pd.DataFrame, tests: list[str]) -> pd.DataFrame:
    columns = _classify_probes(*table[["before", "after", "shift"]].to_numpy().T)
    result = table[["shift", "max_difference", "clusters"]].assign(verdict=columns["verdict"])
    result.insert(0, "lvr", columns["lvr"])
    result["n"], result["hwe_p"] = table["n"], table["hwe_p"]
    result["in_hwe"] = adjust_benjamini_hochberg(table["hwe_p"].to_numpy()) >= _FDR
    for name in tests:
        result[f"{name}_p"] = table[f"{name}_p"]
        result[f"follows_{name}"] = adjust_benjamini_hochberg(table[f"{name}_p"].to_numpy()) < _FDR
    return result.assign(batch_v=table["batch_v"])
