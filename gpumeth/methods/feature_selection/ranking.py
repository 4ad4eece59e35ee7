"""Probe scores and ranks for `select`, computed in one pass."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.errors import GpumethError, format_count
from gpumeth.io.masks.flags import is_methylation_probe
from gpumeth.methods.batch_correction.protection import is_on_sex_chromosome
from gpumeth.methods.feature_selection import (
    ALL_RANKINGS,
    DEFAULT_MIN_PRESENT_FRACTION,
    FILTERS,
    METHODS,
    RANK_SUMMARIES,
    MethodOptions,
)
from gpumeth.methods.feature_selection.filters import TileStatistics
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.dip import MAX_DIP_VALUES
from gpumeth_kernels.sorting import argsort_stable

log = get_logger(__name__)

_MIN_VALUE_COUNT = 3


@dataclass(frozen=True)
class EligibilityCriteria:
    autosomes_only: bool = False
    masked_ids: Sequence[str] = ()
    drop_outliers: bool = False
    min_present_fraction: float = DEFAULT_MIN_PRESENT_FRACTION

    def compute_mask(self, matrix: BetaMatrix) -> np.ndarray:
        """Return the mask of probes that are eligible by id and annotation alone."""
        if not 0 <= self.min_present_fraction <= 1:
            raise GpumethError("--least-present must be a fraction of the samples, from 0 to 1.")
        if self.autosomes_only and "probe_chromosome" not in matrix.probes:
            raise GpumethError(
                "--autosomes needs the probes' chromosomes. Import with a manifest that has them, "
                "or give --annotation."
            )
        is_excluded = ~is_methylation_probe(matrix.probes.index)
        is_excluded |= is_on_sex_chromosome(matrix.probes) if self.autosomes_only else False
        is_excluded |= matrix.match_probes(self.masked_ids) if len(self.masked_ids) else False
        return ~is_excluded


def _compute_scores(
    matrix: BetaMatrix, names: Sequence[str], criteria: EligibilityCriteria, options: MethodOptions
) -> dict[str, np.ndarray]:
    is_eligible, sample_count = criteria.compute_mask(matrix), len(matrix.samples)
    if not _MIN_VALUE_COUNT <= sample_count <= MAX_DIP_VALUES:
        raise GpumethError(
            f"Ranking probes needs {_MIN_VALUE_COUNT} to {MAX_DIP_VALUES:,} samples, "
            f"not {sample_count:,}."
        )
    min_count = max(criteria.min_present_fraction * sample_count, _MIN_VALUE_COUNT)
    scores = {name: np.empty((FILTERS[name].statistic_count, len(is_eligible))) for name in names}
    functions = [FILTERS[name].load() for name in scores]
    requires_sorting = criteria.drop_outliers or any(
        FILTERS[name].requires_sorting for name in names
    )

    def score_tile(probe_slice: slice, betas: Array) -> None:
        with np.errstate(divide="ignore", invalid="ignore"):
            tile = TileStatistics(betas, options, sort=requires_sorting)
            is_usable = (tile.counts >= min_count) & (tile.moments.maximum > tile.moments.minimum)
            if criteria.drop_outliers:
                is_usable &= ~tile.has_outliers()
            is_usable, *tile_scores = matrix.engine.device.download_arrays(
                is_usable, *(function(tile) for function in functions)
            )
        is_eligible[probe_slice] &= is_usable
        for all_scores, values in zip(scores.values(), tile_scores, strict=True):
            all_scores[:, probe_slice] = values.reshape(betas.shape[1], -1).T

    is_streaming = not criteria.drop_outliers and all(
        FILTERS[name].uses_only_moments for name in names
    )
    matrix.map_tiles(
        "Scoring probes",
        score_tile,
        output_arrays=[is_eligible, *scores.values()],
        tile_width=matrix.streaming_width if is_streaming else matrix.tile_width,
    )
    if not is_eligible.any():
        raise GpumethError(
            "No probe is left to rank: each is constant, excluded, or has too many missing values."
        )
    log.info(f"Ranking {is_eligible.sum():,} of {format_count(len(is_eligible), 'probe')}.")
    for values in scores.values():
        values[:, ~is_eligible] = np.nan
    return {
        name: pkgutil.resolve_name(reducer)(values.T) if reducer else values[0]
        for name, values in scores.items()
        for reducer in [FILTERS[name].reducer]
    }


def _compute_ranks(keys: np.ndarray, ids: pd.Index) -> np.ndarray:
    """Return ranks from 1 for the smallest key. NaN ranks last, and `ids` break ties."""
    keys = np.where(np.isnan(keys), np.inf, keys)
    order = argsort_stable(keys)
    is_new_key = (sorted_keys := keys[order])[1:] != sorted_keys[:-1]
    if not is_new_key.all():
        tied_indices = np.flatnonzero(~(np.append(True, is_new_key) & np.append(is_new_key, True)))
        # Row order is nearly id order, which makes the sort by id fast.
        rows = np.flatnonzero(np.bincount(order[tied_indices]))
        rows_by_id = rows[ids[rows].argsort()]
        order[tied_indices] = rows_by_id[argsort_stable(keys[rows_by_id])]
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(1, len(keys) + 1)
    return ranks


def _find_top_candidates(scores: np.ndarray, top: int) -> np.ndarray:
    """Return the indices of the `top` highest scores, including ties."""
    return np.flatnonzero(scores >= np.partition(np.fmax(scores, -np.inf), -top)[-top])


def _validate_top(top: int | None) -> None:
    if top is not None and top < 1:
        raise GpumethError(f"--top cannot be {top}. Give 1 or more.")


def find_top_variance_probes(
    matrix: BetaMatrix, criteria: EligibilityCriteria, top: int
) -> np.ndarray:
    """Return the indices of the `top` probes by sd-b, as `rank_probes` ranks them."""
    _validate_top(top)
    options = METHODS.resolve_options("sd-b", {})
    scores = _compute_scores(matrix, ["sd-b"], criteria, options)["sd-b"]
    candidates = _find_top_candidates(scores, min(top, len(scores)))
    return candidates[_compute_ranks(-scores[candidates], matrix.probes.index[candidates]) <= top]


def rank_probes(
    matrix: BetaMatrix,
    by: str,
    options: MethodOptions,
    criteria: EligibilityCriteria,
    top: int | None,
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the table of scores and ranks, and the index in `matrix` of each of its probes."""
    _validate_top(top)
    summaries = [name for name in RANK_SUMMARIES if by in (name, ALL_RANKINGS)]
    ids = matrix.probes.index.rename("probe_id")
    scores = _compute_scores(matrix, METHODS[by].filters or [by], criteria, options)
    candidates = np.arange(len(ids))
    if not summaries and top is not None and top < len(ids):
        candidates = _find_top_candidates(scores[by], top)
        ids, scores[by] = ids[candidates], scores[by][candidates]
    ranks = {name: _compute_ranks(-values, ids) for name, values in scores.items()}
    sorted_ranks: dict[Sequence[str], np.ndarray] = {}
    for name in summaries:
        filters, weights = RANK_SUMMARIES[name].filters, RANK_SUMMARIES[name].weights
        if filters not in sorted_ranks:
            filter_ranks = [
                np.where(np.isnan(scores[filter_name]), np.nan, ranks[filter_name])
                for filter_name in filters
            ]
            sorted_ranks[filters] = np.sort(np.column_stack(filter_ranks), axis=1)
        scores[name] = sorted_ranks[filters][:, : len(weights)] @ np.array(weights) / sum(weights)
        ranks[name] = _compute_ranks(scores[name], ids)
    output_names = list(scores) if by == ALL_RANKINGS else [by]
    best_ranks = np.min(
        [np.where(np.isnan(scores[name]), np.inf, ranks[name]) for name in output_names], 0
    )
    if by == ALL_RANKINGS:
        columns = {
            f"{name}{suffix}": arrays[name]
            for name in output_names
            for suffix, arrays in (("", scores), ("_rank", ranks))
        }
    else:
        columns = {"score": scores[by], "rank": ranks[by]}
    order = np.empty(len(ids), np.int64)
    order[ranks["br" if by == ALL_RANKINGS else by] - 1] = np.arange(len(ids))
    order = order if top is None else order[best_ranks[order] <= top]
    table = pd.DataFrame({n: c[order] for n, c in columns.items()}, ids[order], copy=False)
    return table, candidates[order]
