"""The SNP probes common to the human arrays, and their orientation on each platform."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.methods.quality_control.identity import MIN_SNP_COUNT
from gpumeth.store.reader import Store
from gpumeth.store.schema import PROBE, SNPS_ALIGNED
from gpumeth.store.selection import REPLICATE_SUFFIX


def _parse_ids(numbers: str) -> pd.Index:
    return pd.Index([f"rs{number}" for number in numbers.split()])


# The 450K array's, in the order of the digits of `qc_genotypes`.
SNP_PANEL = _parse_ids(
    """10033147 1019916 1040870 10457834 10774834 10796216 10846239 10882854 10936224 11034952
    11249206 13369115 133860 1414097 1416770 1467387 1484127 1495031 1510189 1510480 1520670 1941955
    1945975 2032088 2125573 213028 2208123 2235751 2385226 2468330 2521373 264581 2804694 2857639
    2959823 348937 3818562 3936238 4331560 472920 4742386 5926356 5931272 5936512 5987737 6426327
    6471533 654498 6546473 6626309 6982811 6991394 715359 739259 7660805 7746156 798149 845016
    877309 9292570 9363764 939290 951295 966367 9839873"""
)
# Type I probes whose bead A ends in T, where it ends in C on 450K and EPIC v1. Their beta is
# 1 minus that of those arrays. A type II probe reads C and G in green on every platform.
_REVERSED_ON_BOTH = """10796216 10882854 11034952 13369115 1414097 1520670 2208123 3936238 5926356
    5936512 715359 9292570 """
_REVERSED = {
    "EPICv2": _parse_ids(
        _REVERSED_ON_BOTH + "1040870 10774834 10936224 213028 2385226 5987737 6471533 654498"
    ),
    "MSA": _parse_ids(_REVERSED_ON_BOTH + "10033147 951295"),
}


@dataclass(frozen=True)
class SnpProbes:
    rows: np.ndarray  # of the probe axis, or -1 for a probe of `SNP_PANEL` that is not in the store
    ids: pd.Index  # without replicate suffixes
    platforms: np.ndarray  # by sample: the platform whose orientation its values have, or ""

    def find_reversed(self, columns: np.ndarray) -> np.ndarray:
        """Return a mask, samples by `ids`, of the betas that are 1 minus those of 450K."""
        is_reversed = np.zeros((len(columns), len(self.ids)), bool)
        for platform, ids in _REVERSED.items():
            is_reversed[self.platforms[columns] == platform] = self.ids.isin(ids)
        return is_reversed


def _identify_orientations(store: Store, panel_ids: pd.Index) -> np.ndarray:
    """Return each sample's platform from `panel_ids`; its name may be unknown to the store."""
    samples = store.samples
    if len(suffixed := panel_ids[panel_ids.str.contains(REPLICATE_SUFFIX)]):
        # 3 in 65 are labelled as the top strand on EPIC v2, and most on MSA.
        is_msa = suffixed.str.contains("_T").mean() > 0.25
        return np.full(len(samples), "MSA" if is_msa else "EPICv2", object)
    # An earlier release merged platforms without aligning them.
    merged = samples.reindex(columns=["import_platform", SNPS_ALIGNED], fill_value="")
    names = merged["import_platform"].str.removeprefix("custom-").to_numpy(object)
    return np.where(merged[SNPS_ALIGNED].astype(bool), "", names)


def find_snps(store: Store) -> SnpProbes:
    """Return the probes to genotype: `SNP_PANEL`, or up to as many other `rs` probes."""
    ids = store.read_axis(PROBE, []).index
    rows = np.flatnonzero(ids.str.startswith("rs"))
    base_ids = ids[rows].str.replace(REPLICATE_SUFFIX, "", regex=True)
    in_panel = base_ids.isin(SNP_PANEL)
    platforms = _identify_orientations(store, ids[rows[in_panel]])
    rows, base_ids = rows[~base_ids.duplicated()], base_ids.unique()
    if len(rows) < MIN_SNP_COUNT or base_ids.isin(SNP_PANEL).sum() >= MIN_SNP_COUNT:
        return SnpProbes(np.append(rows, -1)[base_ids.get_indexer(SNP_PANEL)], SNP_PANEL, platforms)
    count = min(len(rows), len(SNP_PANEL))
    selected = np.arange(count) * len(rows) // count
    return SnpProbes(rows[selected], base_ids[selected], platforms)
