"""Ranking probes by how well they may separate subtypes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from gpumeth.registry import MethodSpec, MethodTable

ALL_RANKINGS = "all"
DEFAULT_MIN_PRESENT_FRACTION = 0.5
_CITATION = "Wang et al. 2014, BMC Bioinformatics 15:199"


class MethodOptions(TypedDict, total=False):
    """A filter reads these from `TileStatistics.options`."""


@dataclass(frozen=True)
class RankingSpec(MethodSpec):
    """A filter's entry point takes `filters.TileStatistics`, and returns each probe's score."""

    requires_sorting: bool = False
    uses_only_moments: bool = False
    # For a filter that returns several statistics: their count, and the function that reduces the
    # statistics of all probes to scores.
    statistic_count: int = 1
    reducer: str = ""
    # For a summary, which has no entry point: its filters, and the weights of their best ranks.
    filters: Sequence[str] = ()
    weights: Sequence[int] = ()


_TILE = f"{__name__}.filters:TileStatistics"
FILTERS = {
    "sd-b": RankingSpec(f"{_TILE}.compute_sd_b", citation=_CITATION, uses_only_moments=True),
    "sd-m": RankingSpec(f"{_TILE}.compute_sd_m", citation=_CITATION),
    "mad": RankingSpec(f"{_TILE}.compute_mad", citation=_CITATION, requires_sorting=True),
    "dip": RankingSpec(f"{_TILE}.compute_dip", citation=_CITATION, requires_sorting=True),
    "precision": RankingSpec(
        f"{_TILE}.compute_inverse_precision", citation=_CITATION, uses_only_moments=True
    ),
    "bq-gof": RankingSpec(f"{_TILE}.compute_bq_gof", citation=_CITATION, requires_sorting=True),
    "tm-gof": RankingSpec(
        f"{_TILE}.compute_tm_gof",
        citation=_CITATION,
        statistic_count=2,
        reducer=f"{__name__}.filters:compute_moment_distances",
    ),
    "tq-gof": RankingSpec(f"{_TILE}.compute_tq_gof", citation=_CITATION, requires_sorting=True),
}


def _declare_summary(weights: Sequence[int], filters: Sequence[str] = (*FILTERS,)) -> RankingSpec:
    options = {option for name in filters for option in FILTERS[name].options}
    return RankingSpec("", options, citation=_CITATION, filters=filters, weights=weights)


RANK_SUMMARIES = {
    "br": _declare_summary([1]),
    "ar": _declare_summary([1, 1]),
    "war": _declare_summary([4, 3, 2, 1]),
    "hybrid": _declare_summary([1], ("sd-b", "tm-gof")),
}
METHODS = MethodTable(
    MethodOptions, {**FILTERS, **RANK_SUMMARIES, ALL_RANKINGS: _declare_summary([])}
)
