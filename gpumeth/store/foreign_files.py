"""Files in a store's directory that are not part of the store, such as reports and exports."""

import gzip
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path

from gpumeth.errors import GpumethError, format_list
from gpumeth.store.backends import list_directory
from gpumeth.store.id_matching import compile_id_pattern, find_substring_matches
from gpumeth.store.metadata import METADATA_FILE, find_slot
from gpumeth.store.reader import Store
from gpumeth.store.schema import INTERNAL_DIRECTORY

_BUFFER_BYTES = 2**24
_HEADER_BYTES = _OVERLAP_BYTES = 2**12
_REPORT_TITLE = b": gpumeth report</title>"
_PARTIAL_FILE = re.compile(r"(\.|gpumeth-)[-0-9a-f]+\.partial")


def _iter_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not path.is_symlink():
        yield from (file for entry in list_directory(path) for file in _iter_files(entry))


def _iter_foreign_files(store: Store) -> Iterator[Path]:
    keys = {entry.name for entry in list_directory(store.path / INTERNAL_DIRECTORY / "folders")}
    keys |= {array.key for array in (*store.metadata.layers.values(), *store.metadata.vectors)}
    for entry in list_directory(store.path):
        if entry.name in keys:
            for child in list_directory(entry):
                if child.name != METADATA_FILE and find_slot(child.name) is None:
                    yield from _iter_files(child)
        elif entry.name not in (METADATA_FILE, INTERNAL_DIRECTORY):
            yield from _iter_files(entry)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _REPORT_TITLE in file.read(_HEADER_BYTES)


def _search_stream(stream: BufferedIOBase, ids: Collection[str], pattern: re.Pattern[str]) -> bool:
    tail, encoded_ids = b"", [name.encode() for name in ids]
    for block in iter(partial(stream.read, _BUFFER_BYTES), b""):
        block = tail + block
        # In a binary format, a neighbouring letter does not make a longer word.
        if any(name in block for name in encoded_ids) and (
            b"\0" in block or set(pattern.findall(block.decode(errors="replace"))) & set(ids)
        ):
            return True
        tail = block[-_OVERLAP_BYTES:]
    return False


def _contains_id(path: Path, ids: Collection[str], pattern: re.Pattern[str]) -> bool:
    with path.open("rb") as file:
        if path.suffix == ".gz":
            with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(file) as stream:
                return _search_stream(stream, ids, pattern)
            return True  # an unreadable file may contain the ids
        return _search_stream(file, ids, pattern)


def check_foreign_files(store: Store, ids: Collection[str]) -> list[Path]:
    """Return the reports and partial files to delete. Raise if another file has one of `ids`."""
    disposable_paths, blocking_paths = [], []
    longer_ids = store.samples.index[find_substring_matches(store.samples.index, ids)]
    pattern = compile_id_pattern({*ids, *longer_ids})
    for path in _iter_foreign_files(store) if ids else ():
        names = pattern.findall(str(path).removeprefix(str(store.path)))
        if _PARTIAL_FILE.fullmatch(path.name) or _is_report(path):
            disposable_paths.append(path)
        elif set(names) & set(ids) or _contains_id(path, ids, pattern):
            blocking_paths.append(path)
    if blocking_paths:
        raise GpumethError(
            f"Nothing was erased: {format_list(blocking_paths)} would keep an erased id inside "
            f"{store.path}. gpumeth does not delete your files. Move or delete them, then run the "
            "command again."
        )
    internal_paths = list_directory(store.path / INTERNAL_DIRECTORY)
    disposable_paths += [path for path in internal_paths if _PARTIAL_FILE.fullmatch(path.name)]
    return disposable_paths
