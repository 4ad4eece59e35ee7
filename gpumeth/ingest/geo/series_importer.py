"""Sequential import of series, while later ones are inventoried and prefetched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from gpumeth.errors import GpumethError, format_count
from gpumeth.ingest.driver import ImportJob
from gpumeth.ingest.geo.download_plan import (
    DownloadBatch,
    SeriesRequest,
    iter_expected_batches,
    plan_batches,
    rank_candidates,
)
from gpumeth.ingest.geo.downloads import DownloadManager, RemoteFile
from gpumeth.ingest.geo.inventory import (
    DATA_TYPES,
    DataSourceCandidate,
    InventoryBuilder,
    SeriesInventory,
)
from gpumeth.ingest.geo.series_queue import SeriesQueue
from gpumeth.ingest.geo.series_status import SeriesAttempt, build_log_entry
from gpumeth.ingest.geo.source_loader import LoadedSources, load_sources
from gpumeth.ingest.geo.store_group import StoreGroup
from gpumeth.io.geo_metadata import GeoSample, build_geo_column_values
from gpumeth.io.matrix.reader import TableContext
from gpumeth.io.sample_source import BETAS, SampleSource, UnavailableSource
from gpumeth.io.virtual_files import ScratchFile, VirtualFile
from gpumeth.store import series_log
from gpumeth.store.phenotypes import normalize_phenotypes
from gpumeth.store.schema import OK, SKIPPED
from gpumeth.store.series_log import SeriesLogEntry
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

# A commit rewrites the sample table. Batching series up to this fraction of the store keeps the
# amortized cost per sample constant.
_MIN_COMMIT_FRACTION = 1 / 50
_NO_DATA_MESSAGE = "No {} were found for it on GEO."


@dataclass
class PendingCommit:
    """The sources, downloads and series attempts of the next commit."""

    context: TableContext
    # By platform name.
    sources: dict[str, list[SampleSource]] = field(default_factory=lambda: defaultdict(list))
    files: list[RemoteFile] = field(default_factory=list)
    attempts: list[SeriesAttempt] = field(default_factory=list)

    @property
    def accessions(self) -> set[str]:
        return {source.sample_id for sources in self.sources.values() for source in sources}


def format_import_error(error: Exception) -> str:
    """Return the message for any exception, so that one unusual series cannot end the run."""
    if isinstance(error, GpumethError):
        return str(error)
    log.debug("Unexpected error", exc_info=error)
    return f"gpumeth failed unexpectedly ({type(error).__name__}: {error})."


class SeriesImporter:
    def __init__(
        self,
        queue: SeriesQueue,
        inventory_builder: InventoryBuilder,
        downloads: DownloadManager,
        stores: StoreGroup,
        data_types: Sequence[str],
        job: ImportJob,
    ) -> None:
        self._queue, self._inventory_builder, self._downloads = queue, inventory_builder, downloads
        self._stores, self._data_types, self._job = stores, data_types, job
        self._pending = self._create_pending_commit()
        self.entries: list[SeriesLogEntry] = []
        # The rank in `DATA_TYPES` and the error, by accession. A transient failure must not cause
        # a permanent fallback to a worse data type.
        self._transient_failures: dict[str, tuple[int, str]] = {}

    def _create_pending_commit(self) -> PendingCommit:
        scratch = ScratchFile(self._stores.path)
        parser_options = self._inventory_builder.parser_options
        thread_count = self._job.engine.worker_count
        return PendingCommit(
            TableContext(scratch, parser_options, thread_count, allow_custom_ids=False)
        )

    def import_series(
        self, request: SeriesRequest, inventory_future: Future[SeriesInventory]
    ) -> None:
        log.info(f"{request.series} ({len(self._queue):,} remaining)")
        try:
            inventory = inventory_future.result()
        except Exception as error:
            attempt = SeriesAttempt(request, series_error=format_import_error(error))
        else:
            platforms = dict.fromkeys(sample.platform for sample in inventory.series.samples)
            attempt = SeriesAttempt(
                request, request.select_samples(inventory), inventory.series.subseries, platforms
            )
            self._import_samples(attempt, inventory)
        self._pending.attempts.append(attempt)
        self._commit_if_due()

    def _import_samples(self, attempt: SeriesAttempt, inventory: SeriesInventory) -> None:
        request, stores, budget_bytes = attempt.request, self._stores, self._downloads.budget_bytes
        if not self._pending.accessions.isdisjoint(attempt.samples):
            self.commit()  # to learn whether an earlier series imported them
        missing_accessions = stores.find_missing(list(attempt.samples))
        missing_samples = {
            accession: sample
            for accession, sample in attempt.samples.items()
            if accession in missing_accessions
        }
        phenotypes = {
            accession: sample.get_phenotypes() for accession, sample in attempt.samples.items()
        }
        normalize_phenotypes(phenotypes, request.series)
        platforms_by_gpl = {}

        def enqueue_source(platform_name: str, source: SampleSource) -> None:
            sample = missing_samples.pop(source.sample_id)
            source.column_values = (
                build_geo_column_values(request.series, sample) | source.column_values
            )
            source.phenotypes = phenotypes[source.sample_id]
            self._pending.sources[platform_name].append(source)
            platforms_by_gpl[sample.platform] = platform_name

        for accession in attempt.samples.keys() - missing_accessions:
            stored = stores.stored_samples.get(accession)
            if stored and stored.is_imported and stored.series == request.series:
                platforms_by_gpl[attempt.samples[accession].platform] = stored.platform_name
                # Even with no new sources, a commit completes the work of a killed run.
                self._pending.sources.setdefault(stored.platform_name, [])
        parent_inventory = self._queue.get_parent_inventory(request)
        for candidate in rank_candidates(
            inventory, parent_inventory, missing_samples, self._data_types, budget_bytes
        ):
            rank = DATA_TYPES.index(candidate.data_type)
            eligible_accessions = [
                accession
                for accession in missing_samples
                if self._transient_failures.get(accession, (rank,))[0] >= rank
            ]
            queued_batches = plan_batches(candidate, eligible_accessions, budget_bytes)
            while queued_batches:
                batch = queued_batches.pop(0)
                batch_samples = {gsm: missing_samples[gsm] for gsm in batch.samples}
                loaded = self._load_batch(candidate, batch, batch_samples, queued_batches)
                for platform_name, sources in loaded.sources_by_platform.items():
                    for source in sources:
                        enqueue_source(platform_name, source)
                failure = (rank, loaded.ambiguity_reason)
                for accession in batch.samples:
                    if accession in missing_samples and loaded.ambiguity_reason:
                        self._transient_failures.setdefault(accession, failure)
                self._transient_failures |= {
                    accession: (rank, reason) for accession, reason in loaded.sample_errors.items()
                }
                if queued_batches:
                    self._commit_if_due()
        for accession, sample in list(missing_samples.items()):
            reason = self._format_failure_reason(accession, inventory)
            attempt.sample_errors[accession] = reason
            # A series with no imported sample is recorded only in the series log.
            if sample.platform in platforms_by_gpl:
                unavailable = UnavailableSource(sample_id=accession, error_message=reason)
                enqueue_source(platforms_by_gpl[sample.platform], unavailable)

    def _format_failure_reason(self, accession: str, inventory: SeriesInventory) -> str:
        rank, reason = self._transient_failures.get(accession, (0, ""))
        if not reason:
            return _NO_DATA_MESSAGE.format(
                " or ".join(self._data_types).replace("idat", "IDAT files")
            )
        has_betas = any(
            candidate.data_type == BETAS and accession in (candidate.covered_accessions or ())
            for candidate in inventory.candidates
        )
        if has_betas and DATA_TYPES[rank] != BETAS:
            return f"{reason} --source betas imports its betas instead."
        return reason

    def _load_batch(
        self,
        candidate: DataSourceCandidate,
        batch: DownloadBatch,
        requested_samples: dict[str, GeoSample],
        queued_batches: list[DownloadBatch],
    ) -> LoadedSources:
        if candidate.error_message:
            return LoadedSources(ambiguity_reason=candidate.error_message)
        downloads = self._downloads
        if not downloads.is_within_budget(batch.files):
            total_bytes = sum(file.size for file in batch.files)
            reason = (
                f"{batch.files[0].path} and its related files need {total_bytes:,} bytes, "
                f"and --disk allows {downloads.budget_bytes:,}."
            )
            return LoadedSources(ambiguity_reason=reason)
        if not downloads.is_within_budget([*self._pending.files, *batch.files]):
            self.commit()
        self._pending.files += batch.files
        downloads.prefetch_files(
            [
                self._pending.files,
                *(queued_batch.files for queued_batch in queued_batches),
                *self._iter_prefetch_batches(set(requested_samples)),
            ]
        )
        errors = {}
        try:
            files: list[VirtualFile] = []
            files_by_sample = candidate.files_by_sample or {}
            for accession in requested_samples if files_by_sample else ():
                try:
                    files += [downloads.wait_for_file(file) for file in files_by_sample[accession]]
                except GpumethError as error:
                    errors[accession] = str(error)
            files += map(downloads.wait_for_file, candidate.files)
            reference_matrices = [
                downloads.wait_for_file(file) for file in candidate.reference_matrices
            ]
            loaded = load_sources(
                candidate,
                files,
                reference_matrices,
                requested_samples,
                user_matches=self._inventory_builder.user_matches,
                context=self._pending.context,
                stores=self._stores,
            )
        except Exception as error:
            loaded = LoadedSources(ambiguity_reason=format_import_error(error))
        loaded.sample_errors |= errors
        return loaded

    def _iter_prefetch_batches(self, planned_accessions: set[str]) -> Iterator[list[RemoteFile]]:
        """Yield the batches of files that the next series are expected to need."""
        planned_accessions |= self._pending.accessions
        budget_bytes = self._downloads.budget_bytes
        for request, inventory in self._queue.iter_ready_inventories():
            selected_samples = request.select_samples(inventory)
            missing_accessions = self._stores.find_missing(list(selected_samples))
            missing_accessions -= planned_accessions
            accessions = [gsm for gsm in selected_samples if gsm in missing_accessions]
            parent_inventory = self._queue.get_parent_inventory(request)
            candidates = rank_candidates(
                inventory, parent_inventory, accessions, self._data_types, budget_bytes
            )
            for _, batch in iter_expected_batches(candidates, accessions, budget_bytes):
                yield batch.files
            planned_accessions |= missing_accessions

    def _commit_if_due(self) -> None:
        min_sample_count = _MIN_COMMIT_FRACTION * self._stores.sample_count
        if len(self._pending.accessions) >= min_sample_count or not self._pending.sources:
            self.commit()

    def commit(self) -> None:
        pending, self._pending = self._pending, self._create_pending_commit()
        with pending.context.scratch:
            for platform_name, sources in pending.sources.items():
                self._stores.import_sources(platform_name, sources, self._job)
        entries = [build_log_entry(attempt, self._stores) for attempt in pending.attempts]
        if entries:
            series_log.append_entries(self._stores.path, entries)
        for entry in entries:
            if entry.status not in (OK, SKIPPED):
                log.warning(f"{entry.series}: {entry.status}. {entry.reason}")
            elif entry.imported_count:
                log.info(
                    f"{entry.series}: {format_count(entry.imported_count, 'sample')} from "
                    f"{entry.source}."
                )
        self.entries += entries
