"""Detection of swapped methylated and unmethylated signals, from known methylation patterns."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gpumeth.io.manifest.model import Manifest, ProbeCode

# In ordinary tissue, islands have a mean beta near 0.2 and open sea near 0.7. A fully methylated
# control has no contrast, so it passes.
_HIGH_BETA, _MIN_BETA_DIFFERENCE = 0.55, 0.12
_MAX_PROBE_COUNT = 4000


class _MarkerSet(NamedTuple):
    name: str
    low_probes: np.ndarray  # probes that are mostly unmethylated
    high_probes: np.ndarray | None  # those that are more methylated, if the array has any
    min_count: int


_marker_cache: WeakKeyDictionary[Manifest, list[_MarkerSet]] = WeakKeyDictionary()


def _get_marker_sets(manifest: Manifest) -> list[_MarkerSet]:
    """Return the marker sets of `manifest`, most reliable first."""
    if manifest not in _marker_cache:
        probes, marker_sets = manifest.probes, []
        if "probe_island" in probes:
            island_relations = probes["probe_island"].str.lower()
            islands = np.flatnonzero(island_relations == "island")
            open_sea = np.flatnonzero(island_relations.isin(["", "opensea"]))
            marker_sets.append(_MarkerSet("CpG islands", islands, open_sea, 30))
        if manifest.has_design and manifest.platform not in ("MSA", "Mammal40"):
            type2 = np.flatnonzero(manifest.codes & ProbeCode.TYPE_II)
            name = "type I probes, which are mostly in CpG islands,"
            marker_sets.append(_MarkerSet(name, manifest.type1, type2 if len(type2) else None, 100))
        non_cpg = np.flatnonzero(probes.index.str.startswith("ch."))
        _marker_cache[manifest] = [*marker_sets, _MarkerSet("non-CpG sites", non_cpg, None, 30)]
    return _marker_cache[manifest]


def _compute_mean_beta(
    meth: np.ndarray, unmeth: np.ndarray, probes: np.ndarray, min_count: int
) -> float:
    subset = probes[:: max(len(probes) // _MAX_PROBE_COUNT, 1)]
    if np.count_nonzero(meth[subset] > 0) < _MAX_PROBE_COUNT // 8:  # the table lists few of them
        subset = probes
    m, u = meth[subset].clip(0), unmeth[subset].clip(0)
    has_signal = m + u > 0
    if has_signal.sum() < min_count:
        return np.nan
    return float(np.mean(m[has_signal] / (m + u)[has_signal]))


def detect_signal_swap(manifest: Manifest, arrays: Sequence[Sequence[np.ndarray]]) -> str:
    """Return the evidence that most (meth, unmeth) `arrays` are swapped, or an empty string."""
    for name, low_probes, high_probes, min_count in _get_marker_sets(manifest):
        # Without `high_probes` for contrast, one or two methylated arrays may be controls.
        if high_probes is None and len(arrays) < 3:
            continue
        low_means = np.array([_compute_mean_beta(m, u, low_probes, min_count) for m, u in arrays])
        high_means = [
            _HIGH_BETA if high_probes is None else _compute_mean_beta(m, u, high_probes, min_count)
            for m, u in arrays
        ]
        is_evaluated = ~np.isnan(low_means - high_means)
        if is_evaluated.any():
            is_swapped = (low_means > _HIGH_BETA) & (low_means - high_means > _MIN_BETA_DIFFERENCE)
            if 2 * is_swapped.sum() <= is_evaluated.sum():
                return ""
            return f"{name} appear methylated (mean beta {low_means[is_swapped].mean():.2f})"
    return ""


def format_swap_message(label: str, evidence: str) -> str:
    return (
        f"The methylated and unmethylated signals of {label} seem to be swapped: {evidence}. "
        "--on-swap exchange swaps them back, and --on-swap keep imports them as labelled."
    )
