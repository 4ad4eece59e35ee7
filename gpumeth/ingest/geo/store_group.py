"""A store and its siblings: an index of their samples, and the routing of new ones."""

import glob
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.ingest.driver import ImportJob, add_sources
from gpumeth.ingest.duplicates import get_sample_rows
from gpumeth.ingest.routing import get_sibling_store_path
from gpumeth.io.idat.codec import read_address_count, read_idat
from gpumeth.io.idat.pairs import IdatPair
from gpumeth.io.manifest.bead_map import get_bead_map
from gpumeth.io.manifest.cache import ensure_manifest, load_manifest
from gpumeth.io.manifest.model import Manifest, has_design, read_store_manifest
from gpumeth.io.manifest.platforms import (
    Platform,
    find_platform,
    find_platform_by_address_count,
    find_platform_by_gpl,
    get_platform,
)
from gpumeth.io.matrix.reader import TableSample
from gpumeth.io.sample_source import SampleSource
from gpumeth.store.metadata import is_store
from gpumeth.store.reader import Store
from gpumeth.store.sample_removal import filter_removed_ids
from gpumeth.store.schema import DEFAULT_LAYER, FAILED, OK
from gpumeth.store.writer import StoreWriter, open_writer


class StoredSample(NamedTuple):
    platform_name: str
    is_imported: bool
    error_message: str
    is_excluded: bool
    series: str
    data_type: str
    match_rule: str


def matches_manifest(manifest: Manifest, source: SampleSource) -> bool:
    if isinstance(source, TableSample):
        return manifest.matches_ids(source.table.values.ids, is_explicit=True)
    try:
        addresses = read_idat(source.file).addresses if isinstance(source, IdatPair) else None
    except GpumethError:
        return False
    return addresses is not None and get_bead_map(manifest, addresses).is_compatible(
        is_explicit=True
    )


def identify_platform(gpl: str, source: SampleSource) -> Platform | None:
    """Return the platform by IDAT address count, else by `gpl`, which may be mixed or wrong."""
    platform = None
    if isinstance(source, IdatPair) and not source.error_message:
        with suppress(GpumethError):  # the import reports an unreadable file
            platform = find_platform_by_address_count(read_address_count(source.file))
    return platform or find_platform_by_gpl(gpl)


class StoreGroup(ExitStack):
    """Stores that are opened once, and leased from their first write until the group closes."""

    def __init__(
        self, path: Path, main_writer: StoreWriter | None, manifests: Sequence[Path]
    ) -> None:
        super().__init__()
        self.path = path
        self._user_manifests = {
            manifest.platform: manifest for manifest in map(load_manifest, manifests)
        }
        pattern = get_sibling_store_path(path, "*")
        sibling_paths = pattern.parent.glob(
            glob.escape(pattern.name).replace(".[*].zarr", ".*.zarr")
        )
        self._stores: dict[str, Store] = {}
        for store_path in (path, *sorted(sibling_paths, key=str)):
            if not is_store(store_path):
                continue
            store = main_writer if main_writer and store_path == path else Store(store_path)
            if (
                store_path == path
                or store_path.name == self._get_sibling_path(store.metadata.platform).name
            ):
                self._stores.setdefault(store.metadata.platform, store)
        self._manifests: dict[str, Manifest] = {}
        self._manifests_by_gpl: dict[tuple[str, Platform | None], Manifest] = {}
        self._manifest_errors: dict[str, GpumethError] = {}
        self._main_writer = main_writer
        self.stored_samples: dict[str, StoredSample] = {}
        for platform_name, store in self._stores.items():
            self._index_samples(platform_name, store.samples)

    def _get_sibling_path(self, platform_name: str) -> Path:
        return get_sibling_store_path(self.path, platform_name)

    def get_store_path(self, platform_name: str) -> Path | None:
        return self._stores[platform_name].path if platform_name in self._stores else None

    @property
    def sample_count(self) -> int:
        return sum(len(store.samples) for store in self._stores.values())

    def _index_samples(self, platform_name: str, samples: pd.DataFrame) -> None:
        column_names = ["import_status", "import_reason"]
        column_names += [f"{DEFAULT_LAYER}_status", f"{DEFAULT_LAYER}_reason"]
        column_names += ["excluded", "geo_series", "import_kind", "geo_match"]
        table = samples.reindex(columns=column_names, fill_value="").reset_index()
        rows = zip(*(column.to_numpy(object) for _, column in table.items()), strict=True)
        for sample_id, status, reason, layer_status, layer_reason, *remaining_fields in rows:
            # Samples from `import` of GEO's IDAT files have ids like GSM443811_4308918033_G.
            accession = sample_id.partition("_")[0]
            error_message = layer_reason if layer_status == FAILED else reason
            if accession.startswith("GSM") and (status == OK or not self.is_imported(accession)):
                self.stored_samples[accession] = StoredSample(
                    platform_name, status == OK, error_message, *remaining_fields
                )

    def is_imported(self, accession: str) -> bool:
        return accession in self.stored_samples and self.stored_samples[accession].is_imported

    def find_missing(self, accessions: Sequence[str]) -> set[str]:
        """Return the `accessions` that are not imported, excluded or erased."""
        stored = self.stored_samples
        new_accessions = [
            accession
            for accession in accessions
            if accession not in stored
            or not (stored[accession].is_imported or stored[accession].is_excluded)
        ]
        return set(new_accessions) - self.find_removed(new_accessions)

    def find_removed(self, accessions: Sequence[str]) -> set[str]:
        """Return the `accessions` that were erased from any of the stores."""
        return {
            accession
            for store in self._stores.values()
            for accession in filter_removed_ids(store, accessions)
        }

    def _get_manifest(self, platform_name: str) -> Manifest:
        if platform_name not in self._manifests:
            if platform_name in self._stores:
                self._manifests[platform_name] = read_store_manifest(
                    self._stores[platform_name], include_islands=True
                )
            else:
                user_manifest = self._user_manifests.get(platform_name)
                self._manifests[platform_name] = user_manifest or ensure_manifest(
                    get_platform(platform_name)
                )
        return self._manifests[platform_name]

    def resolve_manifest(
        self, gpl: str, platform: Platform | None, sources: Sequence[SampleSource]
    ) -> Manifest:
        """Return a custom manifest that matches `sources`, else the manifest of `platform`."""
        stored_names = [name for name, store in self._stores.items() if has_design(store)]
        platform_names = dict.fromkeys([*stored_names, *self._user_manifests])
        key = (gpl, platform)
        for platform_name in platform_names if key not in self._manifests_by_gpl else ():
            is_custom = not platform or not find_platform(platform_name)
            if is_custom and any(
                matches_manifest(self._get_manifest(platform_name), source)
                for source in sources[:3]
            ):
                return self._manifests_by_gpl.setdefault(key, self._get_manifest(platform_name))
        if key in self._manifests_by_gpl:
            return self._manifests_by_gpl[key]
        if not platform:
            raise GpumethError(f"gpumeth does not know the array of {gpl}. Give --manifest FILE.")
        if platform.name in self._manifest_errors:
            raise self._manifest_errors[platform.name]
        try:
            return self._get_manifest(platform.name)
        except GpumethError as error:
            self._manifest_errors[platform.name] = error
            raise

    def import_sources(
        self, platform_name: str, sources: list[SampleSource], job: ImportJob
    ) -> None:
        """Import `sources`. The first platform gets the main store, and each other a sibling."""
        assert self._main_writer
        manifest, writer = self._get_manifest(platform_name), self._stores.get(platform_name)
        if not isinstance(writer, StoreWriter):
            is_main = writer.path == self.path if writer else not self._main_writer.metadata.commit
            if is_main:
                writer = self._main_writer
            else:
                writer = self.enter_context(
                    open_writer(self._get_sibling_path(platform_name), create=True)
                )
            self._stores[platform_name] = writer
        add_sources(writer, manifest, sources, job)
        self._index_samples(platform_name, get_sample_rows(writer, sources))
