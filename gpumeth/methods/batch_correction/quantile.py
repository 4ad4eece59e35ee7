"""Quantile normalization of M-values: every sample gets the mean of all samples' distributions."""

from collections.abc import Callable

import numpy as np

from gpumeth.cohort.matrix import BetaMatrix, SumAccumulator
from gpumeth.methods.batch_correction.dispatch import BatchCorrection
from gpumeth.methods.normalization.distribution import interpolate_quantiles
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.m_values import to_m_values, write_betas

QUANTILE_BYTES = 64  # working memory per value of a partition


def sum_quantiles(betas: Array) -> tuple[Array, int]:
    """Return one quantile per probe, summed over the non-empty samples, and their count."""
    xp, probe_count = get_namespace(betas), betas.shape[1]
    total, sample_count, probabilities = xp.zeros(probe_count), 0, xp.linspace(0, 1, probe_count)
    for row in xp.sort(to_m_values(betas), axis=1):
        if value_count := probe_count - int(xp.count_nonzero(xp.isnan(row))):
            total += (
                row
                if value_count == probe_count
                else interpolate_quantiles(row[:value_count].astype(np.float64), probabilities)
            )
            sample_count += 1
    return total, sample_count


def map_to_quantiles(betas: Array, target: Array) -> None:
    """Map each row of `betas` to the quantiles of `target`, in place. Ties get their mean rank."""
    xp, m = get_namespace(betas), to_m_values(betas)
    for row, beta_row in zip(m, betas, strict=True):
        order = xp.argsort(beta_row)[: len(row) - int(xp.count_nonzero(xp.isnan(row)))]
        sorted_betas = beta_row[order]
        ranks = (
            xp.searchsorted(sorted_betas, sorted_betas)
            + xp.searchsorted(sorted_betas, sorted_betas, "right")
            - 1
        )
        row[order] = interpolate_quantiles(
            target, ranks / max(2 * len(order) - 2, 1) + 0.5 * (len(order) == 1)
        )
    write_betas(m, xp.ones(len(m), np.bool_), xp.ones(m.shape[1], np.bool_), betas)


def split_samples(matrix: BetaMatrix) -> tuple[list[np.ndarray], int]:
    """Return partitions of sample rows, and the working memory of one partition in bytes."""
    sample_bytes, rows = QUANTILE_BYTES * len(matrix.probes), np.arange(len(matrix.samples))
    partitions = matrix.engine.split_partitions(rows, sample_bytes, matrix.sample_alignment)
    return partitions, sample_bytes * len(partitions[0])


def create_quantile_mapper(matrix: BetaMatrix, _: BatchCorrection) -> Callable[[np.ndarray], Array]:
    """Compute the target distribution, and return a function from sample rows to their values."""
    xp, total, counts = matrix.xp, SumAccumulator(), []
    matrix.pass_count += 2

    def read_rows(rows: np.ndarray) -> Array:
        return xp.array(xp.asarray(matrix.read(slice(None), rows)), np.float32, order="C")

    def add_quantiles(part: tuple[Array, int]) -> None:
        total.add(part[0])
        counts.append(part[1])

    partitions, partition_bytes = split_samples(matrix)
    matrix.engine.run_tasks(
        "Ranking",
        lambda rows: sum_quantiles(read_rows(rows)),
        partitions,
        partition_bytes=partition_bytes,
        on_result=add_quantiles,
        in_order=True,
    )
    target = total.value / max(sum(counts), 1)

    def normalize_rows(rows: np.ndarray) -> Array:
        map_to_quantiles(betas := read_rows(rows), target)
        return betas

    return normalize_rows
