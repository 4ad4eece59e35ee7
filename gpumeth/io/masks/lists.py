"""Published lists of masked probes: bundled in `data/`, or downloaded.

A list is a DataFrame of booleans, indexed by probe id, with a column for each mask that it
covers. A probe of its platform that it omits is in none of those masks.
"""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet

from gpumeth.errors import GpumethError
from gpumeth.io.compression import open_input
from gpumeth.io.manifest.annotation_cache import AnnotationTable, load_derived_table
from gpumeth.io.manifest.platforms import find_platform_by_probe_ids, get_platform
from gpumeth.io.manifest.published_files import PublishedFile
from gpumeth.store.selection import REPLICATE_SUFFIX
from gpumeth.utils.identifiers import is_in

SHARED_DESIGN_LIST = "HM450_EPIC"  # these two arrays have the same probe for a shared CpG
_BUNDLED_LISTS = {
    "HM450": SHARED_DESIGN_LIST,
    "EPIC": SHARED_DESIGN_LIST,
    "EPICv2": "EPICv2",
    "MM285": "MM285",
}
_SESAME_URL = "https://github.com/zhou-lab/InfiniumAnnotationData/raw/v8.1/Anno/"
_SESAME_SHA256 = {
    "HM27": "6299edecb62b0c9cd52cb11bc60db9a20adb552a4553a001fc2b12203d2bfe3a",
    "EPICv2": "c19947ba0fb264ddf696a88d3be30a0df46858c5342c5b376521e5b00d1d587c",
    "MSA": "25084b90ee25f504fd472c271ad4d943ef500e5d094efadc5865bb3a92be51dc",
    "MM285": "f44027423a715966f1e5ca38a8fe3afa6a47f4555c13060e88eda65ff06a6175",
    "Mammal40": "1f481fe40c377d75fe3f111c9e444aef75c6a3b3a44d0146d71160a237ff19e3",
}
# A mouse SNP tag names a strain. Wild-derived strains (EiJ, PhJ) would mask a quarter of the array.
_HUMAN_SNP_TAG = r"SNPcommon_1pt$"
_MOUSE_SNP_TAG = r"^M_(?!mapping$|nonuniq$|.*(?:EiJ|PhJ)$)"
# Cached lists are keyed by this. Increment it whenever the result of parsing changes.
_PARSER_VERSION = 1

# `platform_sample.parquet` has each platform's CpGs whose number is a multiple of this.
_SAMPLE_MODULUS = 31
_MAX_IDS_EXAMINED, _MIN_SAMPLED_IDS = 10_000, 2
_MIN_PLATFORM_FRACTION = 0.99
# A fifth of Mammal40's CpGs are on EPIC; 4% of arbitrary ids in the same range would be.
_MIN_HUMAN_FRACTION = 0.15


@functools.cache
def _read_bundled_table(name: str) -> pa.Table:
    return parquet.ParquetFile(Path(__file__).with_name("data") / f"{name}.parquet").read()


@functools.cache
def load_bundled_list(name: str) -> pd.DataFrame:
    """Load a bundled list. Files store `cg00000029_TC21` as 29 and `_TC21`, for compression."""
    table = _read_bundled_table(name)
    digits = compute.ascii_lpad(table["cg_number"].cast(pa.string()), 8, "0")
    prefixes = compute.binary_join_element_wise("cg", digits, "").fill_null("")
    ids = compute.binary_join_element_wise(prefixes, table["suffix"], "")
    return (
        table.drop_columns(["cg_number", "suffix"]).to_pandas().set_axis(pd.Index(ids.to_pandas()))
    )


def get_bundled_list_name(platform: str) -> str | None:
    return _BUNDLED_LISTS.get(platform)


def _parse_sesame_masks(path: Path, snp_tag: str) -> pd.DataFrame:
    try:
        with open_input(path) as file:
            table = pd.read_csv(file, sep="\t", usecols=["Probe_ID", "maskUniq"], dtype="str")
    except ValueError as error:
        raise GpumethError(f"{path} must have the columns Probe_ID and maskUniq.") from error
    tags = table["maskUniq"].str.split(",").explode().astype(object)
    flags = {
        "snp": tags.str.contains(snp_tag, na=False),
        "cross_reactive": tags == "M_nonuniq",
        "poor_mapping": tags.isin(["M_mapping", "M_nonuniq"]),
    }
    masks = pd.DataFrame(flags).groupby(level=0).any()
    return masks.assign(probe_id=table["Probe_ID"])[masks.any(axis=1)].reset_index(drop=True)


def get_sesame_table(platform: str) -> AnnotationTable | None:
    """Return SeSAMe's mask table, or None for a platform whose bundled list covers every mask."""
    if platform not in _SESAME_SHA256:
        return None
    url = f"{_SESAME_URL}{platform}/{platform}.{get_platform(platform).sesame_genome}.mask.tsv.gz"
    snp_tag = _MOUSE_SNP_TAG if platform == "MM285" else _HUMAN_SNP_TAG
    return AnnotationTable(
        PublishedFile(url, (_SESAME_SHA256[platform],)),
        functools.partial(_parse_sesame_masks, snp_tag=snp_tag),
    )


def load_sesame_list(table: AnnotationTable, *, retry_now: bool) -> pd.DataFrame:
    path = table.ensure_installed(retry_now=retry_now)
    key = f"{table.file.sha256_digests}{_PARSER_VERSION}".encode()
    return load_derived_table(key, lambda: table.parse(path)).set_index("probe_id")


def _sample_ids(ids: pd.Index) -> pd.Index:
    return ids[:: max(len(ids) // _MAX_IDS_EXAMINED, 1)]


def has_suffixes(ids: pd.Index) -> bool:
    return bool(ids[:: max(len(ids) // 100, 1)].str.contains(REPLICATE_SUFFIX).mean() > 0.5)


def _strip_suffixes(ids: pd.Index) -> pd.Index:
    parts = compute.split_pattern(pa.array(ids), "_", max_splits=1)
    return pd.Index(compute.list_element(parts, 0).to_pandas())


def look_up_probes(probe_list: pd.DataFrame, ids: pd.Index) -> dict[str, np.ndarray]:
    """Return each mask over `ids`. A CpG without a suffix is masked if any of its replicates is."""
    if has_suffixes(ids) and not has_suffixes(probe_list.index):
        ids = _strip_suffixes(ids)
    elif has_suffixes(probe_list.index) and not has_suffixes(ids):
        probe_list = probe_list.groupby(_strip_suffixes(probe_list.index), sort=False).any()
    if len(ids) < len(probe_list):  # hash the smaller side
        probe_list = probe_list[is_in(probe_list.index, ids)]
    matches = compute.index_in(pa.array(ids), pa.array(probe_list.index))
    indices = np.asarray(matches.fill_null(-1))
    return {str(name): np.append(flags, False)[indices] for name, flags in probe_list.items()}


@functools.cache
def _load_platform_sample() -> pd.DataFrame:
    sample = _read_bundled_table("platform_sample").drop_columns("suffix")
    return sample.to_pandas().set_index("cg_number")


def _get_platform_fractions(ids: pd.Index) -> pd.Series:
    """Estimate the fraction of these CpGs that each bundled human list's platform has."""
    sampled_ids = _sample_ids(ids)
    digits = sampled_ids[sampled_ids.str.match(r"cg[0-9]{8}(_|$)")].str.slice(2, 10)
    numbers = np.asarray(pa.array(digits).cast(pa.int64()))
    numbers = numbers[numbers % _SAMPLE_MODULUS == 0]
    fractions = _load_platform_sample().reindex(numbers, fill_value=False).mean()
    return fractions if len(numbers) >= _MIN_SAMPLED_IDS else fractions.iloc[:0]


def infer_platform(ids: pd.Index) -> str | None:
    """Return a platform whose masks cover `ids`, which may be any subset of a human array."""
    fractions = _get_platform_fractions(ids)
    if fractions.get(SHARED_DESIGN_LIST, 0) >= _MIN_PLATFORM_FRACTION and not has_suffixes(ids):
        return "EPIC"
    if fractions.get("EPICv2", 0) >= _MIN_PLATFORM_FRACTION:
        return "EPICv2"
    return platform.name if (platform := find_platform_by_probe_ids(ids)) else None


def shares_human_cpgs(ids: pd.Index) -> bool:
    """Return whether more of `ids` are CpGs of 450K or EPIC than chance explains."""
    return bool(_get_platform_fractions(ids).get(SHARED_DESIGN_LIST, 0) >= _MIN_HUMAN_FRACTION)
