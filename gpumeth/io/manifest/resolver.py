"""Resolution of the manifest for an IDAT file or a table, with no nearest-match fallback."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.manifest.bead_map import get_bead_map
from gpumeth.io.manifest.cache import (
    ensure_manifest,
    is_fallback_installed,
    list_installed_manifests,
    load_manifest,
)
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.manifest.platforms import PLATFORM_NAMES, PLATFORMS, Platform, get_platform
from gpumeth.io.virtual_files import SourceFile
from gpumeth.store.selection import REPLICATE_SUFFIX
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


class NoManifestError(GpumethError):
    """The failure to find or download a compatible manifest."""


class ManifestResolver:
    """A manifest search: the store's manifest, the user's, the cache, and then a download."""

    def __init__(
        self,
        files: Sequence[Path] = (),
        platform: str | None = None,
        store_manifest: Manifest | None = None,
    ) -> None:
        self._store_manifest = store_manifest
        self.user_manifests = [load_manifest(file) for file in files]
        if platform is not None:
            retry_illumina = False if store_manifest else None
            manifest = ensure_manifest(get_platform(platform), retry_illumina=retry_illumina)
            self.user_manifests.append(manifest)
        self._unused_manifests = [
            m
            for m in self.user_manifests
            if not store_manifest or m.source != store_manifest.source
        ]
        self._mismatches: list[str] = []
        self._downloaded_manifests: dict[str, Manifest] = {}  # by platform

    def resolve_addresses(self, addresses: np.ndarray, file: SourceFile) -> Manifest:
        def is_compatible(manifest: Manifest, is_explicit: bool) -> bool:
            if not manifest.has_design:
                return False
            mapping = get_bead_map(manifest, addresses)
            is_match = mapping.is_compatible(is_explicit=is_explicit)
            if is_explicit and not is_match:
                overlap = f"{mapping.matched_count:,} of the {len(addresses):,} addresses in {file}"
                self._record_mismatch(manifest, overlap)
            return is_match

        platforms = [p for p in PLATFORMS if len(addresses) in p.address_counts]
        return self._find_manifest(
            is_compatible, platforms, f"{file} has {len(addresses):,} bead addresses"
        )

    def resolve_probe_ids(self, ids: pd.Index, file: SourceFile | str) -> Manifest:
        def is_compatible(manifest: Manifest, is_explicit: bool) -> bool:
            is_match = manifest.has_design and manifest.matches_ids(ids, is_explicit=is_explicit)
            if is_explicit and not is_match:
                fraction = manifest.compute_match_fraction(ids)
                self._record_mismatch(manifest, f"{fraction:.0%} of the probes in {file}")
            return is_match

        has_suffixes = pd.Series(ids[:1000]).str.contains(REPLICATE_SUFFIX).mean() > 0.5
        platforms = [
            platform
            for platform in PLATFORMS
            if ("_" in platform.marker_probe_id) == has_suffixes
            and len(ids) < 1.05 * platform.probe_count
        ]
        if not ids[:: max(len(ids) // 1000, 1)].str.startswith("cg").any():
            platforms = []
        # The probe count identifies a complete array. A subset is most likely from a common one.
        platforms.sort(key=lambda p: (len(ids) < 0.7 * p.probe_count, p.probe_count < 100_000))
        description = f"{file} has {len(ids):,} probes ({format_list(ids[:2])}, ...)"
        return self._find_manifest(is_compatible, platforms, description)

    def get_probe_codes(self, ids: pd.Index, file: SourceFile | str) -> np.ndarray:
        """Return the `probe_code` of each of `ids`, or 0 if it is not in the manifest."""
        return self.build_subset_manifest(ids, file).codes

    def build_subset_manifest(self, ids: pd.Index, file: SourceFile | str) -> Manifest:
        """Return a manifest that has only `ids`, in their order."""
        manifest = self.resolve_probe_ids(ids, file)
        self.check_all_used()
        indices = manifest.find_probe_indices(ids)
        if missing_count := int((indices < 0).sum()):
            log.warning(
                f"{manifest.format_label()} is missing {missing_count:,} of the probes; "
                "they become NaN."
            )
        probes = manifest.probes.filter(["probe_island"]).iloc[indices].set_axis(ids)
        codes = manifest.codes[indices] * (indices >= 0)
        return Manifest(manifest.platform, probes.assign(probe_code=codes))

    def check_all_used(self) -> None:
        """Raise `GpumethError` if a user manifest matches no input, even if another one does."""
        if self._unused_manifests and self._mismatches:
            raise GpumethError(
                f"Wrong manifest: {'; '.join(self._mismatches[:3])}. "
                "Pass the manifest of that array."
            )

    def _record_mismatch(self, manifest: Manifest, overlap_text: str) -> None:
        if manifest in self._unused_manifests:
            self._mismatches.append(f"{manifest.format_label()} has only {overlap_text}")

    def _find_manifest(
        self,
        is_compatible: Callable[[Manifest, bool], bool],
        platforms: list[Platform],
        description: str,
    ) -> Manifest:
        mismatch_count = len(self._mismatches)
        matches = [manifest for manifest in self.user_manifests if is_compatible(manifest, True)]
        if matches:
            del self._mismatches[mismatch_count:]  # the others may be meant for other files
        newly_used = [manifest for manifest in self._unused_manifests if manifest in matches]
        self._unused_manifests = [
            manifest for manifest in self._unused_manifests if manifest not in matches
        ]
        if self._store_manifest and is_compatible(self._store_manifest, True):
            genome = self._store_manifest.genome
            for manifest in newly_used:
                if genome and manifest.genome not in ("", genome):
                    log.warning(
                        f"The store keeps its own manifest, with positions in {genome}. "
                        f"Those of {manifest.format_label()}, in {manifest.genome}, are not used."
                    )
            return self._store_manifest
        if matches:
            return matches[0]
        for manifest in self._iter_candidates(platforms, description):
            if is_compatible(manifest, False):
                preferred = self._replace_fallback(manifest)
                return preferred if is_compatible(preferred, False) else manifest
        has_mismatch = self._unused_manifests and self._mismatches
        mismatch_text = f" Wrong manifest: {self._mismatches[-1]}." if has_mismatch else ""
        raise NoManifestError(
            f"{description}, which match no available manifest.{mismatch_text} If it is one of the "
            f"known platforms ({PLATFORM_NAMES}), name it with --platform; otherwise pass "
            "--manifest FILE."
        )

    def _replace_fallback(self, manifest: Manifest) -> Manifest:
        """Retry Illumina's manifest if this one is the fallback; at most once for each platform."""
        name = manifest.platform
        if (
            name not in self._downloaded_manifests
            and not self.user_manifests
            and is_fallback_installed(name)
        ):
            self._downloaded_manifests[name] = ensure_manifest(get_platform(name))
        return self._downloaded_manifests.get(name, manifest)

    def _iter_candidates(self, platforms: list[Platform], description: str) -> Iterator[Manifest]:
        installed_paths = list_installed_manifests()
        names = [platform.name for platform in platforms]
        for name in sorted(installed_paths, key=[*names, *installed_paths].index):
            yield load_manifest(installed_paths[name])
        download_errors = []
        # An explicit manifest disables downloads.
        for platform in [] if self.user_manifests else platforms:
            if platform.name not in installed_paths:
                try:
                    self._downloaded_manifests[platform.name] = ensure_manifest(platform)
                    yield self._downloaded_manifests[platform.name]
                except GpumethError as error:
                    download_errors.append(error)
        if download_errors:
            raise NoManifestError(f"{description}. {download_errors[0]}")
