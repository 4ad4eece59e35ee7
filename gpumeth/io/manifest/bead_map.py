"""Mapping of an IDAT pair's bead intensities to the layers of one sample."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from gpumeth.io.manifest.model import Manifest, ProbeCode
from gpumeth.store.schema import LOW_BEAD_COUNT, MIN_BEAD_COUNT
from gpumeth_kernels.beads import BeadTable
from gpumeth_kernels.chunk_io import compute_crc32c

if TYPE_CHECKING:
    from gpumeth.io.idat.codec import Idat

_SIGNALS = ("meth", "unmeth")
# Scans of one platform differ by up to a tenth of their addresses; two platforms share a tenth.
_MIN_FRACTION_OF_LARGER = 0.85
_MIN_FRACTION_OF_SMALLER = 0.98
# Control beads are up to 4% of a file that has few probes.
_MIN_FRACTION_WITHOUT_CONTROLS = 0.95
_ABSENT_CONTROL_COUNT = 2  # manifests list two staining controls that no file has
_MAX_CACHED_MAPS = 8


class BeadMap:
    """The `BeadTable` entries of each probe and control, for files with these `addresses`."""

    def __init__(self, manifest: Manifest, addresses: np.ndarray) -> None:
        self._address_count = address_count = len(addresses)
        self._type1 = type1 = manifest.type1
        order = np.argsort(addresses, kind="stable")
        sorted_addresses = addresses[order]

        def find_beads(queries: np.ndarray) -> np.ndarray:
            query_order = np.argsort(queries)  # searching in order is several times faster
            queries = queries[query_order]
            nearest = np.searchsorted(sorted_addresses, queries).clip(max=address_count - 1)
            indices = np.empty(len(queries), np.int32)
            indices[query_order] = np.where(
                sorted_addresses[nearest] == queries, order[nearest], address_count
            )
            return indices

        bead_a = find_beads(manifest.probes["probe_address_a"].to_numpy())
        bead_b = find_beads(manifest.probes["probe_address_b"].to_numpy()[type1])
        controls = find_beads(
            manifest.controls.get("control_address", pd.Series(dtype=int)).to_numpy()
        )
        codes = manifest.codes[type1]
        is_red = (codes & ProbeCode.RED) > 0
        both_channels, type1_beads = np.array([[False], [True]]), np.stack([bead_b, bead_a[type1]])
        # The rows of entries are for M and U, or for green and red.
        self._probe_entries = BeadTable.get_entries(bead_a, both_channels)
        self._probe_entries[:, type1] = BeadTable.get_entries(type1_beads, is_red)
        self._oob_entries = BeadTable.get_entries(type1_beads, ~is_red)
        self._control_entries = BeadTable.get_entries(controls, both_channels)
        beads = [bead_a, bead_b, controls]
        self._unknown_channel = np.flatnonzero((codes & (ProbeCode.GREEN | ProbeCode.RED)) == 0)
        self._manifest_bead_count = sum(map(len, beads))
        self.matched_count = sum(int((indices < address_count).sum()) for indices in beads)

    def is_compatible(self, *, is_explicit: bool) -> bool:
        """Return whether enough addresses match. With `is_explicit`, either may be a subset."""
        smaller_count, larger_count = sorted((self._address_count, self._manifest_bead_count))
        min_fraction = (
            _MIN_FRACTION_OF_SMALLER
            if self._control_entries.size
            else _MIN_FRACTION_WITHOUT_CONTROLS
        )
        min_match_count = min_fraction * smaller_count - _ABSENT_CONTROL_COUNT
        if is_explicit and self.matched_count >= min_match_count:
            return self.matched_count > 0
        return self.matched_count >= _MIN_FRACTION_OF_LARGER * larger_count

    def fill_rows(self, green: Idat, red: Idat, rows: dict[str, np.ndarray]) -> None:
        """Fill one row per layer. A bead that is absent or has a bead count of 0 becomes NaN."""
        table = BeadTable(
            (green.means, red.means), (green.bead_counts, red.bead_counts), MIN_BEAD_COUNT
        )
        is_low_count = table.gather_signals(self._probe_entries, rows["meth"], rows["unmeth"])
        np.multiply(is_low_count.view(np.uint8), LOW_BEAD_COUNT, out=rows["flags"])
        if self._oob_entries.size:
            table.gather_signals(self._oob_entries, rows["oob_meth"], rows["oob_unmeth"])
        if self._control_entries.size:
            table.gather_signals(self._control_entries, rows["control_green"], rows["control_red"])
        if len(self._unknown_channel):
            self._infer_unknown_channels(rows)

    def _infer_unknown_channels(self, rows: dict[str, np.ndarray]) -> None:
        """Use the brighter channel for type I probes whose manifest states no channel."""
        probes, oob = self._type1[self._unknown_channel], self._unknown_channel
        green = rows["meth"][probes] + rows["unmeth"][probes]
        red = rows["oob_meth"][oob] + rows["oob_unmeth"][oob]
        for name in _SIGNALS:
            rows[name][probes] = np.where(red > green, rows[f"oob_{name}"][oob], rows[name][probes])
            rows[f"oob_{name}"][oob] = np.nan


_map_cache: WeakKeyDictionary[Manifest, dict[int, BeadMap]] = WeakKeyDictionary()
_cache_lock = threading.Lock()


def get_bead_map(manifest: Manifest, addresses: np.ndarray) -> BeadMap:
    """Return a cached `BeadMap`. Nearly all scans of a platform have the same `addresses`."""
    key = len(addresses) << 32 | compute_crc32c(addresses)
    with _cache_lock:
        maps = _map_cache.setdefault(manifest, {})
        if key not in maps:
            if len(maps) >= _MAX_CACHED_MAPS:
                del maps[next(iter(maps))]
            maps[key] = BeadMap(manifest, addresses)
        return maps[key]


def get_idat_layers(manifest: Manifest) -> list[str]:
    out_of_band = ["oob_meth", "oob_unmeth"] if len(manifest.type1) else []
    controls = ["control_green", "control_red"] if len(manifest.controls) else []
    return ["meth", "unmeth", "flags", *out_of_band, *controls]
