"""`geo`: import accessions, and report the status of each series."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.ingest.driver import ImportJob, get_scratch_directory
from gpumeth.ingest.geo.download_plan import SeriesRequest, iter_expected_batches, rank_candidates
from gpumeth.ingest.geo.downloads import DownloadManager
from gpumeth.ingest.geo.inventory import InventoryBuilder
from gpumeth.ingest.geo.repositories import GeoRepository
from gpumeth.ingest.geo.series_importer import SeriesImporter, format_import_error
from gpumeth.ingest.geo.series_queue import SeriesQueue
from gpumeth.ingest.geo.store_group import StoreGroup
from gpumeth.io.matrix.reader import ParserConfig
from gpumeth.store import series_log
from gpumeth.store.schema import FAILED, OK, SKIPPED
from gpumeth.store.series_log import SeriesLogEntry
from gpumeth.store.status_table import PRESENT
from gpumeth.store.writer import open_writer
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

MAX_CONNECTIONS = 8
_PLAN_COLUMNS = ["series", "status", "source", "samples", "files", "bytes", "reason"]


@dataclass(frozen=True)
class GeoImportOptions:
    """The parsed options of `geo`."""

    accessions: Sequence[str]
    platforms: Sequence[str]
    skipped_series: Sequence[str]
    data_types: Sequence[str]
    manifests: Sequence[Path]
    user_matches: Mapping[str, set[str]]
    parser_options: ParserConfig
    budget_bytes: int | None
    connection_count: int
    refresh: bool


def _build_requests(
    options: GeoImportOptions, repository: GeoRepository, stores: StoreGroup
) -> list[SeriesRequest]:
    """Return the series to import. `options.platforms` filters the accessions, if there are any."""
    platforms = tuple(options.platforms)
    series = [accession for accession in options.accessions if accession.startswith("GSE")]
    if not options.accessions:
        series = repository.find_series(platforms)
        log.info(f"{', '.join(platforms)}: {len(series):,} series.")
        if not series:
            raise GpumethError(f"No series was found for {', '.join(platforms)}.")
    requests = [SeriesRequest(accession, platforms) for accession in series]
    if removed_accessions := sorted(stores.find_removed(options.accessions)):
        log.warning(
            f"Skipping {format_count(len(removed_accessions), 'erased sample')}: "
            f"{format_list(removed_accessions)}."
        )
    sample_accessions = [gsm for gsm in options.accessions if gsm.startswith("GSM")]
    if missing_samples := stores.find_missing(sample_accessions):
        requests += [
            SeriesRequest(accession, platforms, frozenset(missing_samples))
            for accession in repository.find_series(sorted(missing_samples))
            if accession not in series
        ]
    return requests


def _build_plan_table(
    queue: SeriesQueue, options: GeoImportOptions, stores: StoreGroup, budget_bytes: int
) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    planned_accessions: set[str] = set()
    for request, future_or_entry in queue:
        if not isinstance(future_or_entry, Future):
            rows.append((request.series, PRESENT, future_or_entry.source, 0, "", 0, ""))
        elif error := future_or_entry.exception():
            assert isinstance(error, Exception)
            rows.append((request.series, FAILED, "", 0, "", 0, format_import_error(error)))
        else:
            inventory = future_or_entry.result()
            selected_samples = request.select_samples(inventory)
            missing_accessions = stores.find_missing(list(selected_samples)) - planned_accessions
            planned_accessions |= missing_accessions
            accessions = [gsm for gsm in selected_samples if gsm in missing_accessions]
            parent_inventory = queue.get_parent_inventory(request)
            candidates = rank_candidates(
                inventory, parent_inventory, accessions, options.data_types, budget_bytes
            )
            batches = list(iter_expected_batches(candidates, accessions, budget_bytes))
            files = list(dict.fromkeys(file for _, batch in batches for file in batch.files))
            filenames = [file.path.rpartition("/")[2] for file in files]
            files_label = (
                ", ".join(filenames) if len(filenames) < 4 else format_count(len(filenames), "file")
            )
            data_types = ", ".join(
                dict.fromkeys(candidate.data_type for candidate, batch in batches if batch.files)
            )
            errors = dict.fromkeys(candidate.error_message for candidate, _ in batches)
            reason = " ".join(filter(None, errors))
            if files:
                status = "new"
            elif accessions:
                status, reason = FAILED, reason or "No importable data was found on GEO."
            else:
                status = PRESENT if selected_samples else SKIPPED
            size = sum(file.size for file in files)
            rows.append(
                (request.series, status, data_types, len(accessions), files_label, size, reason)
            )
    return pd.DataFrame(rows, columns=_PLAN_COLUMNS).set_index("series")


def _build_result_table(entries: Sequence[SeriesLogEntry], stores: StoreGroup) -> pd.DataFrame:
    paths = [
        ", ".join(str(stores.get_store_path(name)) for name in entry.arrays.split())
        for entry in entries
    ]
    return series_log.entries_to_table(entries).assign(store=paths)


def import_geo_series(
    options: GeoImportOptions, repository: GeoRepository, path: Path, job: ImportJob | None
) -> pd.DataFrame:
    """Import the series and return their statuses. If `job` is None, only return the plan."""
    if not 1 <= options.connection_count <= MAX_CONNECTIONS:
        raise GpumethError(f"--connections must be from 1 to {MAX_CONNECTIONS}.")
    with ExitStack() as exit_stack:
        exit_stack.enter_context(closing(repository))
        main_writer = exit_stack.enter_context(open_writer(path, create=True)) if job else None
        stores = exit_stack.enter_context(StoreGroup(path, main_writer, options.manifests))
        logged_entries = {} if options.refresh else series_log.read_series_log(path)

        def find_final_entry(request: SeriesRequest) -> SeriesLogEntry | None:
            for scope in ("",) if request.samples else ("", request.scope):
                entry = logged_entries.get((request.series, scope))
                is_final = entry and (
                    entry.status == OK or (entry.status, scope) == (SKIPPED, request.scope)
                )
                if entry and is_final and all(map(stores.get_store_path, entry.arrays.split())):
                    return entry
            return None

        inventory_builder = InventoryBuilder(
            repository,
            get_scratch_directory(path),
            options.parser_options,
            options.user_matches,
            options.platforms,
        )
        requests = _build_requests(options, repository, stores)
        queue = SeriesQueue(requests, options.skipped_series, inventory_builder, find_final_entry)
        exit_stack.enter_context(closing(queue))
        downloads = DownloadManager(
            repository, path, options.budget_bytes, options.connection_count
        )
        if not job:
            return _build_plan_table(queue, options, stores, downloads.budget_bytes)
        importer = SeriesImporter(
            queue, inventory_builder, downloads, stores, options.data_types, job
        )
        earlier_entries, is_complete = [], False
        try:
            for request, future_or_entry in queue:
                if isinstance(future_or_entry, Future):
                    importer.import_series(request, future_or_entry)
                else:
                    status = PRESENT if future_or_entry.status == OK else SKIPPED
                    earlier_entries.append(replace(future_or_entry, status=status))
            importer.commit()
            is_complete = True
        finally:
            downloads.close(is_complete=is_complete)
            # The series log also covers the sibling stores, whose removals do not update it.
            series_log.erase_accessions(path, stores.find_removed)
        missing_accessions = stores.find_missing(
            [accession for accession in options.accessions if accession.startswith("GSM")]
        )
        reason = "It could not be imported from any series."
        failure_entries = [
            SeriesLogEntry(accession, status=FAILED, sample_count=1, failed_count=1, reason=reason)
            for accession in sorted(missing_accessions)
        ]
        return _build_result_table([*earlier_entries, *importer.entries, *failure_entries], stores)
