"""Genotypes from the SNP probes, and which samples come from the same subject."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpumeth.engine.devices import RowArrays
from gpumeth.engine.executor import Engine
from gpumeth_kernels.arrays import Array, count_true, get_namespace, to_host

NO_CALL = 3
MIN_SNP_COUNT = 45
# Unrelated subjects agree at about 40% of SNPs, and siblings at 60%. A tumour can lose 10%.
MIN_CONCORDANCE = 0.85

_HOMOZYGOUS_MARGIN = 0.28  # of a beta of 0 or 1
_AMBIGUOUS_RANGE = (0.2, 0.33)
# Inbred animals have no heterozygous calls, and an empty array has only those. Such samples would
# all match one another.
_HETEROZYGOSITY_RANGE = (0.2, 0.8)
# Triangle vertices: two calls have a dot product of 1 if equal, -1/2 if not, 0 if one is missing.
_CALL_EMBEDDINGS = np.array([(1, 0), (-0.5, 0.75**0.5), (-0.5, -(0.75**0.5)), (0, 0)], np.float32)
_MIN_SCORE = MIN_SNP_COUNT * (1.5 * MIN_CONCORDANCE - 0.5) - 0.25
_TILE_SIZE = 1024


def call_genotypes(betas: Array) -> RowArrays:
    """Return `calls` of 0, 1, 2 or `NO_CALL`, and the fraction of betas between two genotypes."""
    xp = get_namespace(betas)
    is_missing = xp.isnan(betas)
    calls = (betas > _HOMOZYGOUS_MARGIN).astype(np.uint8) + (betas > 1 - _HOMOZYGOUS_MARGIN)
    margin = xp.minimum(betas, 1 - betas)
    ambiguous_count = count_true((margin > _AMBIGUOUS_RANGE[0]) & (margin < _AMBIGUOUS_RANGE[1]))
    present_count = betas.shape[1] - count_true(is_missing)
    return {
        "calls": xp.where(is_missing, np.uint8(NO_CALL), calls),
        "snp_outliers": xp.where(
            present_count >= MIN_SNP_COUNT, ambiguous_count / xp.maximum(present_count, 1), np.nan
        ),
    }


def encode_genotypes(calls: np.ndarray) -> np.ndarray:
    """Return a digit string for each sample; "" if its calls cannot identify a subject."""
    call_count, heterozygous_count = (calls != NO_CALL).sum(axis=1), (calls == 1).sum(axis=1)
    min_fraction, max_fraction = _HETEROZYGOSITY_RANGE
    is_usable = (
        (call_count >= MIN_SNP_COUNT)
        & (heterozygous_count >= min_fraction * call_count)
        & (heterozygous_count <= max_fraction * call_count)
    )
    texts = [(row + ord("0")).astype(np.uint8).tobytes().decode() for row in calls]
    return np.where(is_usable, np.array(texts, object), "")


def parse_digits(texts: Sequence[str]) -> np.ndarray:
    return np.frombuffer("".join(texts).encode(), np.uint8).reshape(len(texts), -1) - ord("0")


def _is_concordant(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    is_shared = (first != NO_CALL) & (second != NO_CALL)
    shared_count, equal_count = is_shared.sum(axis=1), (is_shared & (first == second)).sum(axis=1)
    return (shared_count >= MIN_SNP_COUNT) & (equal_count >= MIN_CONCORDANCE * shared_count)


def find_matching_pairs(calls: np.ndarray, known_count: int, engine: Engine) -> np.ndarray:
    """Return concordant rows, shape (2, pairs), except pairs within the first `known_count`."""
    xp = engine.device.xp

    def embed_calls(start: int, stop: int) -> Array:
        return xp.asarray(_CALL_EMBEDDINGS[calls[start:stop]].reshape(stop - start, -1))

    all_embeddings = None
    if len(calls) - known_count > _TILE_SIZE:
        all_embeddings = engine.device.upload_constant(embed_calls(0, len(calls)))
    matches = [np.empty((2, 0), np.int64)]

    def get_tile(start: int, stop: int) -> Array:
        return embed_calls(start, stop) if all_embeddings is None else all_embeddings[start:stop]

    def search_partition(rows: range) -> list[np.ndarray]:
        query_tile, pairs = get_tile(rows.start, rows.stop), []
        for start in range(0, rows.stop, _TILE_SIZE):
            scores = query_tile @ get_tile(start, min(start + _TILE_SIZE, rows.stop)).T
            candidates = to_host(xp.flatnonzero(scores >= np.float32(_MIN_SCORE)))
            offsets = np.array([[rows.start], [start]])
            pair = np.array(np.divmod(candidates, scores.shape[1])) + offsets
            pair = pair[:, pair[0] > pair[1]]
            pairs.append(pair[:, _is_concordant(calls[pair[0]], calls[pair[1]])])
        return pairs

    partitions = [
        range(n, min(n + _TILE_SIZE, len(calls)))
        for n in range(known_count, len(calls), _TILE_SIZE)
    ]
    partition_bytes = 8 * _TILE_SIZE * min(_TILE_SIZE, len(calls) - known_count)
    engine.local.run_tasks(
        "Comparing genotypes",
        search_partition,
        partitions,
        partition_bytes=partition_bytes,
        on_result=matches.extend,
    )
    return np.concatenate(matches, axis=1)


def find_first_subject_rows(
    calls: np.ndarray, known_codes: np.ndarray, engine: Engine
) -> np.ndarray:
    """Return, for each row of `calls`, the first row of the same subject.

    Rows with equal `known_codes` are already grouped. Only rows with the code -1 are searched for.
    """
    order = np.argsort(known_codes < 0, kind="stable")
    known_rows = order[: np.count_nonzero(known_codes >= 0)]
    first_rows = np.arange(len(calls))
    first_rows[known_rows] = pd.Series(known_rows).groupby(known_codes[known_rows]).transform("min")
    later, earlier = order[find_matching_pairs(calls[order], len(known_rows), engine)]
    while (first_rows[later] != first_rows[earlier]).any():
        roots = first_rows[later], first_rows[earlier]
        np.minimum.at(first_rows, np.maximum(*roots), np.minimum(*roots))
        while (first_rows[first_rows] != first_rows).any():
            first_rows = first_rows[first_rows]
    return first_rows
