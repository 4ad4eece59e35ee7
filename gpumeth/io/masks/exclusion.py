"""`--exclude-probes`: parsing its values, and finding the probes that they name."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.delimited import normalize_column_name
from gpumeth.io.masks import MASK_COLUMNS
from gpumeth.io.masks.flags import FlagLoader
from gpumeth.io.matrix.dialect import PROBE_ID
from gpumeth.io.tables.id_lists import read_probe_list
from gpumeth.store.selection import find_listed_probes
from gpumeth.utils.filesystem import PathLike
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

# Normalized: without case, punctuation, or a trailing "probes" or "s".
_MASK_ALIASES = {
    "snp": ("snp", "snpatcpg", "cpgsnp", "polymorphic"),
    "cross-reactive": ("crossreactive", "crossreacting", "crosshybridizing", "crosshybridising"),
    "poor-mapping": ("poormapping", "poorlymapped", "poorlymapping", "mapping"),
    "sex-chromosomes": ("sexchromosome", "sexchrom", "sexchr", "sex", "xy", "chrxy"),
}


def find_mask_name(value: PathLike) -> str | None:
    """A `Path`, or text with a directory or an extension, is never a mask's name."""
    if not isinstance(value, str) or {"/", "."} & set(value):
        return None
    normalized_name = normalize_column_name(value).removesuffix("s").removesuffix("probe")
    return next(
        (name for name, aliases in _MASK_ALIASES.items() if normalized_name in aliases), None
    )


def _is_file(value: PathLike) -> bool:
    return os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113 - Path raises if too long


def split_exclusion_values(values: Iterable[PathLike]) -> Iterator[PathLike]:
    """Split text at its commas, unless all of it names a file."""
    for value in values:
        if isinstance(value, str) and not ("," in value and _is_file(value)):
            yield from filter(None, map(str.strip, value.split(",")))
        else:
            yield value


def is_file_value(value: PathLike) -> bool:
    """Return whether an item of `split_exclusion_values` is neither a mask name nor a probe id."""
    is_probe_id = isinstance(value, str) and PROBE_ID.match(value) and not _is_file(value)
    return not (is_probe_id or find_mask_name(value))


@dataclass(frozen=True)
class ProbeExclusion:
    mask_names: list[str]
    files: list[str]
    probe_ids: list[str]  # from `files` and from literal ids

    def find_probes(self, ids: pd.Index, load_flags: FlagLoader) -> np.ndarray:
        """Return a boolean array over `ids`, which must align with the rows of `load_flags`."""
        is_excluded = (
            self._find_masked_probes(load_flags) if self.mask_names else np.zeros(len(ids), bool)
        )
        if self.probe_ids:
            is_listed = find_listed_probes(ids, self.probe_ids)
            if not is_listed.any():
                log.warning(
                    f"None of the ids of --exclude-probes is among these probes: "
                    f"{format_list(self.probe_ids, 4)}."
                )
            is_excluded |= is_listed
        if is_excluded.all():
            raise GpumethError(f"--exclude-probes excludes all {format_count(len(ids), 'probe')}.")
        log.info(f"Excluding {is_excluded.sum():,} of {format_count(len(ids), 'probe')}.")
        return is_excluded

    def _find_masked_probes(self, load_flags: FlagLoader) -> np.ndarray:
        flags = load_flags([MASK_COLUMNS[name] for name in self.mask_names])
        for name in self.mask_names:
            if (column := MASK_COLUMNS[name]) not in flags.table:
                raise GpumethError(
                    f"--exclude-probes {name}: this mask is unknown for these probes. {flags.hint}"
                )
            if unknown_count := int(flags.table[column].isna().sum()):
                log.warning(
                    f"--exclude-probes {name}: this mask is unknown for "
                    f"{format_count(unknown_count, 'probe')}, which are not excluded. {flags.hint}"
                )
        return np.logical_or.reduce(flags.table.to_numpy(bool, na_value=False), axis=1)


def parse_exclusion(values: Iterable[PathLike]) -> ProbeExclusion | None:
    """Parse mask names, files of probe ids and probe ids, each optionally comma-separated."""
    mask_names, files, probe_ids = set(), [], []
    for value in split_exclusion_values(values):
        if name := find_mask_name(value):
            mask_names.add(name)
        elif not is_file_value(value):
            probe_ids.append(str(value))
        elif _is_file(value):
            files.append(str(value))
            probe_ids += read_probe_list(Path(value).expanduser())
        else:
            raise GpumethError(
                f"--exclude-probes {str(value)!r} is neither an existing file nor a mask. The "
                f"masks are: {format_list(MASK_COLUMNS)}."
            )
    if not mask_names and not files and not probe_ids:
        return None
    return ProbeExclusion([name for name in MASK_COLUMNS if name in mask_names], files, probe_ids)
