"""Each probe's masks, from its manifest's columns and its platform's published lists."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.manifest.model import is_genotype
from gpumeth.io.manifest.platforms import PLATFORM_NAMES, find_platform
from gpumeth.io.masks import MASK_COLUMNS, lists
from gpumeth.utils.identifiers import is_in
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

MANIFEST_COLUMNS = ("probe_chromosome", "probe_mapping_quality", "probe_snp_frequency")
_MIN_MAPPING_QUALITY = 10  # SeSAMe's limit for a unique alignment
_MIN_SNP_FREQUENCY = np.float32(0.01)
_SEX, _MANIFEST = "sex_chromosome", "manifest"


def is_methylation_probe(ids: pd.Index) -> np.ndarray:
    """Return False for the probes that measure a variant, and for control beads."""
    return ~(is_genotype(ids) | np.asarray(ids.str.startswith(("ctl_", "ctl-"))))


@dataclass
class _Mask:
    is_flagged: np.ndarray
    is_known: np.ndarray
    sources: list[str] = field(default_factory=list)

    def add_source(self, source: str, is_flagged: np.ndarray, *, is_complete: bool = True) -> None:
        """Merge a source's flags. Unless `is_complete`, unflagged probes remain unknown."""
        self.is_flagged |= is_flagged
        self.is_known |= is_flagged | is_complete
        self.sources.append(source if is_complete else f"{source} (incomplete)")


def _add_manifest_columns(masks: dict[str, _Mask], probes: pd.DataFrame) -> None:
    if "probe_snp_frequency" in probes:
        frequency = probes["probe_snp_frequency"].to_numpy()
        masks["snp"] = _Mask(frequency >= _MIN_SNP_FREQUENCY, ~np.isnan(frequency), [_MANIFEST])
    if "probe_chromosome" not in probes:
        return
    codes, names = pd.factorize(probes["probe_chromosome"])
    names = names.astype("str").str.upper().str.removeprefix("CHR").str.removesuffix(".0")
    is_mapped = np.append(~names.isin(["", "0"]), False)[codes]
    if not is_mapped.any():
        return
    is_sex_linked = np.append(names.isin(["X", "Y"]), False)[codes]
    masks[_SEX] = _Mask(is_sex_linked, is_mapped, [_MANIFEST])
    is_unmapped = ~is_mapped & (codes >= 0)
    if "probe_mapping_quality" in probes:
        is_ambiguous = probes["probe_mapping_quality"].to_numpy() < _MIN_MAPPING_QUALITY
        masks["cross_reactive"].add_source(_MANIFEST, is_ambiguous & is_mapped)
        masks["poor_mapping"].add_source(_MANIFEST, is_ambiguous | is_unmapped)
    elif (is_unmapped := is_unmapped & is_methylation_probe(probes.index)).any():
        masks["poor_mapping"].add_source(_MANIFEST, is_unmapped, is_complete=False)


def _add_list(
    masks: dict[str, _Mask], source: str, flags: dict[str, np.ndarray], *, is_complete: bool = True
) -> None:
    for name in masks.keys() & flags.keys():
        # The chromosome that results show takes precedence over a list from another genome build.
        is_flagged = flags[name] & ~masks[name].is_known if name == _SEX else flags[name]
        masks[name].add_source(source, is_flagged, is_complete=is_complete)


def _iter_platforms(ids: pd.Index, platform: str, genome: str) -> Iterator[str]:
    """Yield the platforms in `platform` (several if merged), or those inferred from `ids`."""
    named_platforms = [find_platform(name) for name in platform.split("+")]
    yield from (entry.name for entry in named_platforms if entry)
    if None in named_platforms:
        is_mouse = genome.startswith(("mm", "GRCm")) and lists.has_suffixes(ids)
        if inferred_name := "MM285" if is_mouse else lists.infer_platform(ids):
            yield inferred_name


@dataclass(frozen=True)
class ProbeFlags:
    """Mask flags. `table` has a nullable boolean column for each mask known for any probe."""

    table: pd.DataFrame
    sources: dict[str, list[str]]  # by column; empty for a mask that is unknown
    download_error: str = ""

    @property
    def hint(self) -> str:
        """The suggested fix for an unknown mask."""
        return self.download_error or (
            f"The masks are those of {PLATFORM_NAMES}, and sex-chromosomes needs the probes' "
            "chromosomes. Import with --platform or --manifest, or give a file of probe ids."
        )

    def select_rows(self, indices: np.ndarray | slice) -> "ProbeFlags":
        return ProbeFlags(self.table.iloc[indices], self.sources, self.download_error)

    def append_to(self, results: pd.DataFrame) -> pd.DataFrame:
        """Return `results`, which is indexed by probe id, with the flags as its last columns."""
        if self.download_error:
            incomplete = [n for n in self.sources if n not in self.table or self.table[n].hasnans]
            log.warning(f"The flags for {format_list(incomplete)} are incomplete. {self.hint}")
        table = self.table.drop(columns=results.columns, errors="ignore")  # keep user columns
        if table.shape[1] and not table.index.equals(results.index):
            table = table[is_in(table.index, results.index)].reindex(results.index)
        results = results.assign(**{str(name): flags.array for name, flags in table.items()})
        results.attrs["probe_masks"] = self.sources
        return results


# Takes the `required` argument of `compute_probe_flags`.
FlagLoader: TypeAlias = Callable[[Collection[str] | None], ProbeFlags]


def compute_probe_flags(
    probes: pd.DataFrame,
    platform: str = "",
    genome: str = "",
    required: Collection[str] | None = None,
) -> ProbeFlags:
    """Flag `probes`, which are indexed by id and may have any of `MANIFEST_COLUMNS`.

    With `required`, only those columns are computed, and a failed download is retried at once.
    """
    ids, download_error = probes.index, ""
    masks = {name: _Mask(*np.zeros((2, len(ids)), bool)) for name in MASK_COLUMNS.values()}
    _add_manifest_columns(masks, probes)
    masks = {name: mask for name, mask in masks.items() if required is None or name in required}

    def get_incomplete_masks() -> dict[str, _Mask]:
        return {name: mask for name, mask in masks.items() if not mask.is_known.all()}

    platforms = list(_iter_platforms(ids, platform, genome))
    for name in dict.fromkeys(filter(None, map(lists.get_bundled_list_name, platforms))):
        _add_list(masks, name, lists.look_up_probes(lists.load_bundled_list(name), ids))
    for table in filter(None, map(lists.get_sesame_table, platforms)):
        if get_incomplete_masks().keys() - {_SEX}:
            try:
                probe_list = lists.load_sesame_list(table, retry_now=required is not None)
            except GpumethError as error:
                download_error = str(error)
            else:
                flags = lists.look_up_probes(probe_list, ids)
                _add_list(get_incomplete_masks(), table.file.name, flags)
    if get_incomplete_masks() and lists.shares_human_cpgs(ids):
        flags = lists.look_up_probes(lists.load_bundled_list(lists.SHARED_DESIGN_LIST), ids)
        _add_list(get_incomplete_masks(), lists.SHARED_DESIGN_LIST, flags, is_complete=False)
    columns = {
        name: pd.arrays.BooleanArray(mask.is_flagged, ~mask.is_known)
        for name, mask in masks.items()
        if mask.is_known.any()
    }
    sources = {name: mask.sources if name in columns else [] for name, mask in masks.items()}
    return ProbeFlags(pd.DataFrame(columns, ids), sources, download_error)
