"""The append-only log of GEO series results. The last line for each series applies."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd

from gpumeth.store.backends import sync_if_local
from gpumeth.store.schema import INTERNAL_DIRECTORY, SAMPLE_ACCESSION
from gpumeth.utils.filesystem import open_atomic, translate_write_errors
from gpumeth.utils.json_objects import JsonObject

PARTIAL = "partial"


@dataclass(frozen=True)
class SeriesLogEntry(JsonObject):
    series: str
    scope: str = ""  # the platforms or samples that were requested; empty for all
    status: str = ""
    platforms: str = ""
    source: str = ""
    sample_count: int = 0
    imported_count: int = 0
    other_series_count: int = 0  # taken from another series
    failed_count: int = 0
    matched_by: str = ""
    subseries: str = ""
    arrays: str = ""  # the platforms of the stores that contain it
    reason: str = ""

    JSON_KEYS: ClassVar = {
        "series": "series",
        "scope": "scope",
        "status": "status",
        "platforms": "platforms",
        "source": "source",
        "samples": "sample_count",
        "imported": "imported_count",
        "elsewhere": "other_series_count",
        "failed": "failed_count",
        "matched_by": "matched_by",
        "subseries": "subseries",
        "arrays": "arrays",
        "reason": "reason",
    }


def _get_log_path(store_path: Path) -> Path:
    return store_path / INTERNAL_DIRECTORY / "ledger.jsonl"


def _read_log_bytes(store_path: Path) -> bytes:
    path = _get_log_path(store_path)
    return path.read_bytes() if path.exists() else b""


def read_series_log(store_path: Path) -> dict[tuple[str, str], SeriesLogEntry]:
    entries = {}
    for line in _read_log_bytes(store_path).splitlines():
        with suppress(ValueError):  # a line truncated by a kill; its series is imported again
            entry = SeriesLogEntry.from_json(json.loads(line))
            entries[entry.series, entry.scope] = entry
    return entries


def append_entries(store_path: Path, entries: Iterable[SeriesLogEntry]) -> None:
    """Append `entries` and sync the log. Requires the store's lease."""
    with translate_write_errors(store_path):
        with _get_log_path(store_path).open("ab") as file:
            file.write("".join(f"\n{json.dumps(entry.to_json())}" for entry in entries).encode())
        sync_if_local(_get_log_path(store_path))


def entries_to_table(entries: Iterable[SeriesLogEntry]) -> pd.DataFrame:
    rows = [entry.to_json() for entry in entries]
    return pd.DataFrame(rows, columns=list(SeriesLogEntry.JSON_KEYS)).set_index("series")


def erase_accessions(
    store_path: Path, find_removed: Callable[[list[str]], Collection[str]]
) -> None:
    """Erase the GSM accessions that `find_removed` selects. Requires the store's lease."""
    content = _read_log_bytes(store_path).decode("latin-1")
    if removed_accessions := find_removed(re.findall(SAMPLE_ACCESSION, content)):
        content = re.sub(
            SAMPLE_ACCESSION, lambda m: "(removed)" if m[0] in removed_accessions else m[0], content
        )
        with open_atomic(_get_log_path(store_path)) as file:
            file.write(content.encode("latin-1"))
        sync_if_local(_get_log_path(store_path).parent)
