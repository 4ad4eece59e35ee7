"""Discovery and validation of each array's pair of green and red IDAT files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.io.idat.codec import read_idat
from gpumeth.io.manifest.bead_map import get_bead_map, get_idat_layers
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.sample_source import IDAT, SampleSource, parse_sentrix_id
from gpumeth.io.virtual_files import SourceFile, get_combined_signature

_IDAT_NAME = re.compile(r"(.+?)(?:[_.-](grn|green|red))?\.idat(\.gz)?", re.IGNORECASE)


@dataclass(eq=False, kw_only=True)
class IdatPair(SampleSource):
    """The two IDAT files of one array. `file` is the green channel."""

    red_file: SourceFile

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return self.file, self.red_file

    def get_layer_names(self, manifest: Manifest) -> list[str]:
        return get_idat_layers(manifest)

    def get_probe_indices(self, manifest: Manifest) -> slice:
        return slice(None)

    def read_sample(self, manifest: Manifest, rows: dict[str, np.ndarray]) -> dict[str, str]:
        green, red = read_idat(self.file), read_idat(self.red_file)
        labels = [f"{idat.barcode}_{idat.position}" for idat in (green, red)]
        has_same_addresses = np.array_equal(green.addresses, red.addresses)
        if not has_same_addresses or labels[0] != labels[1]:
            detail = " and ".join(labels) if has_same_addresses else "their addresses differ"
            raise GpumethError(
                f"{self.file} and {self.red_file} are from two different arrays ({detail}). "
                "Restore the files' original names."
            )
        mapping = get_bead_map(manifest, green.addresses)
        if not mapping.is_compatible(is_explicit=True):
            raise GpumethError(
                f"The addresses in {self.file} are not those of {manifest.format_label()}. "
                "Import it into another store, with its own --manifest."
            )
        mapping.fill_rows(green, red, rows)
        if self._has_swapped_channels(manifest, rows):
            raise GpumethError(
                f"{self.file} and {self.red_file} appear to have swapped channels: type I probes "
                "are much brighter out of band. Swap the file names."
            )
        slide, position = parse_sentrix_id(self.sample_id)
        if not slide:
            slide, position = green.barcode, green.position
        return {"slide": slide, "position": position, "scan_date": green.scan_date}

    @staticmethod
    def _has_swapped_channels(manifest: Manifest, rows: dict[str, np.ndarray]) -> bool:
        if not len(manifest.type1):
            return False
        subset = slice(None, None, max(len(manifest.type1) // 1000, 1))
        probes = manifest.type1[subset]
        in_band = rows["meth"][probes] + rows["unmeth"][probes]
        out_of_band = rows["oob_meth"][subset] + rows["oob_unmeth"][subset]
        return bool((out_of_band > 2 * in_band).mean() > 0.75)


def is_idat_name(path: SourceFile) -> bool:
    return bool(_IDAT_NAME.fullmatch(path.name))


def iter_idat_files(directory: Path) -> Iterator[Path]:
    """Yield IDAT files recursively, following symlinks and skipping hidden files such as `._x`."""

    def raise_read_error(error: OSError) -> None:
        raise GpumethError(f"Cannot read {error.filename}: {error.strerror}.")

    visited = set()
    walk = os.walk(directory, followlinks=True, onerror=raise_read_error)
    for parent, subdirectories, files in walk:
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        names = (f for f in sorted(files) if _IDAT_NAME.fullmatch(f) and not f.startswith("."))
        yield from (Path(parent, name) for name in names)


def _parse_idat_name(file: SourceFile) -> tuple[str, str]:
    match = _IDAT_NAME.fullmatch(file.name)
    assert match
    return match[1], (match[2] or "").lower().replace("green", "grn")


def add_paired_files(files: list[Path]) -> list[Path]:
    """Return `files`, followed by the IDAT files of the same arrays in the same directories."""
    array_keys = {(file.parent, _parse_idat_name(file)[0]) for file in files}
    directories = {file.parent for file in files}
    siblings = (f for directory in directories for f in directory.glob("*") if is_idat_name(f))
    return files + [f for f in siblings if (f.parent, _parse_idat_name(f)[0]) in array_keys]


def pair_idat_files(files: Iterable[SourceFile]) -> list[IdatPair]:
    """Return one source per array, named by its file stem. An .idat is preferred to its .gz."""
    files_by_stem: dict[str, dict[Path, dict[str, SourceFile]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    unique_files = {Path(os.path.abspath(f)) if isinstance(f, Path) else f for f in files}  # noqa: PTH100
    for file in sorted(unique_files, key=lambda file: (file.parent, file.name), reverse=True):
        stem, channel = _parse_idat_name(file)
        files_by_stem[stem][file.parent][channel] = file
    pairs = []
    for stem, files_by_directory in sorted(files_by_stem.items()):
        groups = list(files_by_directory.values())[::-1]
        if sorted(channel for group in groups for channel in group) == ["grn", "red"]:
            groups = [groups[0] | groups[-1]]  # the channels may be in separate directories
        for group in groups:
            existing_file = next(iter(group.values()))
            green, red = group.get("grn", existing_file), group.get("red", existing_file)
            error_message = ""
            if missing_channels := [name.title() for name in ("grn", "red") if name not in group]:
                error_message = (
                    f"{existing_file} is unpaired: there is no {stem}_{missing_channels[0]}.idat. "
                    "An array needs a _Grn.idat and a _Red.idat file."
                )
            pairs.append(
                IdatPair(
                    sample_id=stem,
                    data_type=IDAT,
                    file=green,
                    red_file=red,
                    file_signature=get_combined_signature([green, red]),
                    error_message=error_message,
                )
            )
    return pairs
