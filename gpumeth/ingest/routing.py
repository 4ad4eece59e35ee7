"""Routing of each sample to the store of its platform."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.idat.codec import read_address_count, read_idat
from gpumeth.io.idat.pairs import IdatPair
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.manifest.resolver import ManifestResolver, NoManifestError
from gpumeth.io.matrix.reader import MatrixTable, TableSample
from gpumeth.io.matrix.validation import check_not_swapped, validate_table_samples
from gpumeth.io.sample_source import BETAS, SampleSource
from gpumeth.store.reader import Store
from gpumeth.store.sample_removal import filter_removed_ids
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


@dataclass
class ImportRoute:
    store_path: Path
    manifest: Manifest
    sources: list[SampleSource] = field(default_factory=list)
    manifest_is_stored: bool = False


def _resolve_idat_manifests(
    pairs: list[IdatPair], resolver: ManifestResolver
) -> dict[SampleSource, Manifest]:
    """Return the manifest of each pair. Reads all headers, and one full file per address count."""
    pairs_by_address_count: dict[int, list[IdatPair]] = defaultdict(list)
    for pair in pairs:
        try:
            pairs_by_address_count[read_address_count(pair.file)].append(pair)
        except GpumethError as error:
            pair.error_message = str(error)
    manifests: dict[SampleSource, Manifest] = {}
    for group in pairs_by_address_count.values():
        for pair in group:
            try:
                addresses = read_idat(pair.file).addresses
            except GpumethError as error:
                pair.error_message = str(error)
                continue
            try:
                manifests |= dict.fromkeys(group, resolver.resolve_addresses(addresses, pair.file))
            except GpumethError as error:
                for failed_pair in group:
                    message = str(error).replace(str(pair.file), str(failed_pair.file))
                    failed_pair.error_message = failed_pair.error_message or message
            break
    return manifests


def _get_probe_only_manifest(
    tables: list[MatrixTable], store_manifest: Manifest | None, store_path: Path
) -> Manifest:
    """Return a manifest with only probe ids: that of the store, else the union of `tables`."""
    ids = tables[0].values.ids
    for table in tables[1:]:
        ids = ids.union(table.values.ids, sort=False)
    if store_manifest is None:
        return Manifest("", pd.DataFrame(index=ids))
    if len(new_ids := ids[store_manifest.find_probe_indices(ids) < 0]):
        raise GpumethError(
            f"{store_path} was created without a manifest, so its probe axis is fixed by its first "
            f"table. {format_list(table.file for table in tables)} adds {len(new_ids):,}: "
            f"{format_list(new_ids, 4)}. Import all the tables at once into a new store, or into "
            "one created with --platform."
        )
    return store_manifest


def _resolve_table_manifests(
    samples_by_table: dict[MatrixTable, list[TableSample]],
    store_path: Path,
    store_manifest: Manifest | None,
    resolver: ManifestResolver,
    *,
    has_manifest: bool,
    requires_design: bool,
) -> dict[SampleSource, Manifest]:
    manifests: dict[MatrixTable, Manifest] = {}
    for table, samples in samples_by_table.items():
        if all(sample.data_type == BETAS for sample in samples):
            continue
        try:
            manifests[table] = resolver.resolve_probe_ids(table.values.ids, table.file)
        except NoManifestError as error:
            if has_manifest or requires_design or manifests or resolver.user_manifests:
                raise
            log.warning(
                f"{error} Importing without one: `normalize` will need it, and the check for "
                "swapped signals is deferred until then."
            )
            break
    if remaining_tables := [table for table in samples_by_table if table not in manifests]:
        if has_manifest or (manifests and not store_manifest):
            manifests |= {
                table: resolver.resolve_probe_ids(table.values.ids, table.file)
                for table in remaining_tables
            }
        else:
            manifest = _get_probe_only_manifest(remaining_tables, store_manifest, store_path)
            manifests |= dict.fromkeys(remaining_tables, manifest)
    for table, samples in samples_by_table.items():
        check_not_swapped(samples, manifests[table])
    return {
        sample: manifests[table]
        for table, samples in samples_by_table.items()
        for sample in samples
    }


def _format_distinct_errors(sources: list[SampleSource]) -> str:
    """Format the errors of `sources`, grouping those that differ only in the file path."""
    messages_by_template: dict[str, dict[str, None]] = {}
    for source in sources:
        template = source.error_message.replace(str(source.file), "")
        messages_by_template.setdefault(template, {})[source.error_message] = None
    messages = [
        f"{first} The same error applies to {len(similar):,} more." if similar else first
        for first, *similar in messages_by_template.values()
    ]
    suffix = f"\n... and {len(messages) - 10:,} more." if len(messages) > 10 else ""
    return "\n".join(messages[:10]) + suffix


def route_sources(
    sources: list[SampleSource],
    store_path: Path,
    store_manifest: Manifest | None,
    resolver: ManifestResolver,
    *,
    requires_design: bool,
) -> list[ImportRoute]:
    """Return one route per platform. The first is for `store_path`, and has the failed sources."""
    readable_sources = [source for source in sources if not source.error_message]
    manifests = _resolve_idat_manifests(
        [source for source in readable_sources if isinstance(source, IdatPair)], resolver
    )
    has_manifest = (
        store_manifest.has_design if store_manifest else bool(resolver.user_manifests or manifests)
    )
    manifests |= _resolve_table_manifests(
        validate_table_samples(readable_sources),
        store_path,
        store_manifest,
        resolver,
        has_manifest=has_manifest,
        requires_design=requires_design,
    )
    resolver.check_all_used()

    if store_manifest and any(manifest is not store_manifest for manifest in manifests.values()):
        # A sample erased from this store must not be imported into a sibling.
        removed_ids = filter_removed_ids(
            Store(store_path), (source.sample_id for source in manifests)
        )
        manifests = {
            source: store_manifest if source.sample_id in removed_ids else manifest
            for source, manifest in manifests.items()
        }
    routes: dict[str, ImportRoute] = {}
    if store_manifest:
        routes[""] = ImportRoute(store_path, store_manifest, manifest_is_stored=True)
    for source in sources:
        if manifest := manifests.get(source):
            key = "" if manifest is store_manifest else manifest.platform
            routes.setdefault(key, ImportRoute(store_path, manifest)).sources.append(source)
    if not routes:
        raise GpumethError("No sample can be imported.\n" + _format_distinct_errors(sources))
    main_route, *sibling_routes = sorted(
        routes.values(),
        key=lambda route: (route.manifest is not store_manifest, -len(route.sources)),
    )
    sibling_sources = {source for route in sibling_routes for source in route.sources}
    main_route.sources = [source for source in sources if source not in sibling_sources]
    for route in sibling_routes:
        route.store_path = get_sibling_store_path(store_path, route.manifest.platform)
        log.warning(
            f"{store_path} is for {main_route.manifest.platform or 'tables without a manifest'}, "
            f"so importing {format_count(len(route.sources), 'sample')} of another platform into "
            f"{route.store_path}."
        )
    return [main_route, *sibling_routes]


def get_sibling_store_path(store_path: Path, platform: str) -> Path:
    store_path = store_path.resolve() if store_path.name in ("", "..") else store_path
    return store_path.with_name(f"{store_path.name.removesuffix('.zarr')}.{platform}.zarr")
