"""`import` and `run`: validate the inputs, then write each store."""

import shlex
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.engine.devices import Gpu
from gpumeth.engine.executor import Engine
from gpumeth.engine.progress import suppress_logging
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.ingest.duplicate_flags import flag_duplicate_arrays
from gpumeth.ingest.duplicates import deduplicate_sources, find_unchanged_sources
from gpumeth.ingest.importer import Importer, is_portable, log_missing_probes, plan_import
from gpumeth.ingest.inputs import ImportInputs, find_sources
from gpumeth.ingest.job_array import write_task_list
from gpumeth.ingest.routing import ImportRoute, route_sources
from gpumeth.io.manifest.model import Manifest, has_design, read_store_manifest
from gpumeth.io.manifest.resolver import ManifestResolver
from gpumeth.io.sample_sheet.reader import SampleSheet, match_sheet_rows
from gpumeth.io.sample_sheet.update import apply_sheet
from gpumeth.io.sample_source import SIGNALS, SampleSource
from gpumeth.io.virtual_files import ScratchFile
from gpumeth.methods.normalization.config import NormalizationConfig, NormalizationRequest
from gpumeth.methods.normalization.driver import (
    NormalizedLayerBuilder,
    load_platform_layout,
    log_linear_fallback,
    resolve_layer_config,
    run_partitions,
)
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.requirements import check_requirements
from gpumeth.methods.quality_control.driver import run_quality_control
from gpumeth.store.metadata import is_store
from gpumeth.store.reader import Store
from gpumeth.store.repair import find_corrupt_columns
from gpumeth.store.sample_removal import filter_removed_ids
from gpumeth.store.schema import DEFAULT_LAYER, FAILED, OK, SKIPPED
from gpumeth.store.status_table import PRESENT, build_status_table
from gpumeth.store.writer import StorageOptions, StoreWriter, open_writer
from gpumeth.utils.filesystem import is_s3_path
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class ImportJob:
    engine: Engine
    sheet: SampleSheet | None = None
    normalize: bool = False
    normalization_request: NormalizationRequest = field(default_factory=NormalizationRequest)
    overwrite: bool = False
    expects_more_samples: bool = False  # later samples may have signals even if these do not
    checks_quality: bool = False
    storage_options: StorageOptions = field(default_factory=StorageOptions)
    # If set, it completes the plan, and the tasks of a job array import the samples.
    plan_job_array: Callable[[StoreWriter], None] | None = None


def get_scratch_directory(store: Path) -> Path:
    """Return a directory on the file system of `store`, or the temporary directory for S3."""
    if is_s3_path(store):
        return Path(tempfile.gettempdir())
    directories = [store] if is_store(store) else store.absolute().parents
    return next(directory for directory in directories if directory.is_dir())


def import_inputs(
    inputs: ImportInputs, path: Path, manifests: list[Path], platform: str | None, job: ImportJob
) -> pd.DataFrame:
    store = Store(path) if is_store(path) else None
    with ScratchFile(get_scratch_directory(path)) as scratch:
        sources = find_sources(inputs, scratch, job.engine.worker_count)
        requires_islands = any(source.data_type == SIGNALS for source in sources)
        store_manifest = (
            read_store_manifest(store, include_islands=requires_islands) if store else None
        )
        sheet_matches = (
            _match_sheet(job.sheet, store, sources, inputs.prefix) if job.sheet else None
        )
        unchanged_sources = find_unchanged_sources(store, sources) if store else set()
        new_sources = [source for source in sources if source not in unchanged_sources]
        resolver = ManifestResolver(manifests, platform, store_manifest)
        routes = route_sources(
            new_sources, path, store_manifest, resolver, requires_design=job.normalize
        )
        routes[0].sources += [source for source in sources if source in unchanged_sources]
        for source in new_sources:
            if source.error_message:
                log.warning(f"Cannot import {source.sample_id}: {source.error_message}")
        # Job-array tasks write only the main store, so other platforms are imported now.
        jobs = [job, *[replace(job, plan_job_array=None)] * (len(routes) - 1)]
        pairs = zip(routes, jobs, strict=True)
        return pd.concat([import_route(*pair, sheet_matches) for pair in pairs])


def _match_sheet(
    sheet: SampleSheet, store: Store | None, sources: list[SampleSource], prefix: str
) -> pd.Series:
    """Return sheet lines for `sources` only: a stored sample may be a different one by that id."""
    stored_samples = store.samples[["slide", "position"]] if store else pd.DataFrame()
    source_ids = pd.Index([source.sample_id for source in sources]).unique()
    # Include stored samples, so that a sheet of the full cohort has no unmatched rows.
    known_ids = source_ids if prefix else stored_samples.index.union(source_ids)
    sheet_matches = match_sheet_rows(
        sheet, stored_samples.reindex(known_ids, fill_value=""), prefix
    )
    unlisted_ids = source_ids.difference(sheet_matches.index).difference(stored_samples.index)
    if len(unlisted_ids):
        log.warning(
            f"{sheet.name} has no row for {format_count(len(unlisted_ids), 'sample')}: "
            f"{format_list(unlisted_ids)}."
        )
    return sheet_matches[sheet_matches.index.isin(source_ids)]


def _create_normalization(
    writer: StoreWriter, job: ImportJob, config: NormalizationConfig, layout: PlatformLayout | None
) -> NormalizedLayerBuilder | None:
    if layout and config.input_layers[0] in writer.metadata.layers:
        check_requirements(config, writer.metadata.layers, layout, "the input")
        normalization = NormalizedLayerBuilder(writer, DEFAULT_LAYER, config, layout)
        normalization.reset_corrupt_shards(job.engine)
        return normalization
    method = "GMQN" if "gmqn" in config.steps else config.method.replace("bmiq", "BMIQ")
    command = shlex.join(["gpumeth", "normalize", str(writer.path), "--method", "bmiq"])
    hint = f"Import them, then run `{command}` if they need it."
    if job.normalization_request and not job.expects_more_samples:
        requirement = "signals" if config.signal_steps else "--manifest or --platform"
        raise GpumethError(f"The inputs are betas, and {method} needs {requirement}. {hint}")
    log.warning(
        f"{method} needs signals, so these betas are not normalized; they are in layer beta_raw. "
        f"`{command}` can correct their type II probes."
    )
    return None


def import_route(
    route: ImportRoute, job: ImportJob, sheet_matches: pd.Series | None
) -> pd.DataFrame:
    with open_writer(route.store_path, create=True) as writer:
        manifest = route.manifest
        if writer.metadata.commit and not route.manifest_is_stored:
            manifest = read_store_manifest(writer)  # a sibling, or a store created since routing
        return add_sources(writer, manifest, route.sources, job, sheet_matches)


def _check_disk_space(
    writer: StoreWriter,
    manifest: Manifest,
    sources: dict[int, SampleSource],
    *,
    is_normalizing: bool,
) -> None:
    readable = {column: source for column, source in sources.items() if not source.error_message}
    layer_names = {
        name for source in readable.values() for name in source.get_layer_names(manifest)
    }
    sample_bytes = writer.get_bytes_per_sample({"beta_raw", "flags", *layer_names})
    writer.check_disk_space(
        sample_bytes + 4 * writer.n_probes * is_normalizing, np.array(list(readable), int)
    )


def add_sources(
    writer: StoreWriter,
    manifest: Manifest,
    sources: list[SampleSource],
    job: ImportJob,
    sheet_matches: pd.Series | None = None,
) -> pd.DataFrame:
    config = resolve_layer_config(
        writer, DEFAULT_LAYER, job.normalization_request, overwrite=job.overwrite
    )
    writer.set_storage_options(job.storage_options)
    removed_ids = filter_removed_ids(writer, [source.sample_id for source in sources])
    if removed_ids:
        log.warning(
            f"Skipping {format_count(len(removed_ids), 'sample')} removed from {writer.path}."
        )
    sources = [source for source in sources if source.sample_id not in removed_ids]
    deduplication = deduplicate_sources(writer, sources, manifest, job.engine)
    columns = plan_import(writer, manifest, deduplication.new_sources)
    if job.sheet and sheet_matches is not None:
        accepted_ids = [
            sample_id for sample_id, status, _ in deduplication.status_rows if status == PRESENT
        ]
        accepted_ids += [source.sample_id for source in deduplication.new_sources]
        apply_sheet(writer, job.sheet, sheet_matches[sheet_matches.index.isin(accepted_ids)])
    job.engine.choose_device(len(columns), writer.n_probes)
    layout = (
        load_platform_layout(writer, manifest, job.engine.device) if manifest.has_design else None
    )
    design = layout.design if layout else None
    normalization = _create_normalization(writer, job, config, layout) if job.normalize else None
    sources_by_column = dict(zip(columns.tolist(), deduplication.new_sources, strict=True))
    _check_disk_space(
        writer,
        manifest,
        sources_by_column,
        is_normalizing=bool(normalization or job.plan_job_array),
    )
    if len(columns):
        writer.append_history("import", samples=len(columns))
    writer.commit()

    def import_columns(
        engine: Engine, selected_columns: np.ndarray, normalizer: NormalizedLayerBuilder | None
    ) -> None:
        sources = {column: sources_by_column[column] for column in selected_columns.tolist()}
        label = "Importing and normalizing" if normalizer else "Importing"
        # A GPU has a few large tasks, which share one thread for each core.
        shares_threads = isinstance(engine.device, Gpu) and not engine.cluster
        with ThreadPoolExecutor(engine.worker_count) as pool:
            thread_pool = pool if shares_threads else None
            importer = Importer(writer, manifest, design, engine, sources, normalizer, thread_pool)
            sorted_columns = np.sort(selected_columns)
            run_partitions(label, writer, engine, importer, sorted_columns, spans_shards=True)

    remaining_columns = columns
    if job.engine.cluster or job.plan_job_array:
        # Only this process can read these sources. Workers normalize them afterwards.
        local_columns = [
            column for column, source in sources_by_column.items() if not is_portable(source)
        ]
        local_shards = np.array(local_columns, int) // writer.shard_width
        is_local = np.isin(columns // writer.shard_width, local_shards)
        import_columns(job.engine.local, columns[is_local], None)
        remaining_columns = columns[~is_local]
    if job.plan_job_array:
        job.plan_job_array(writer)
        writer.commit()
        write_task_list(
            writer, {column: sources_by_column[column] for column in remaining_columns.tolist()}
        )
        return build_status_table(writer.path, deduplication.status_rows)
    import_columns(job.engine, remaining_columns, normalization)
    new_samples = writer.samples.iloc[columns]
    log_missing_probes(new_samples)
    flag_duplicate_arrays(writer)
    rows = zip(
        new_samples.index, new_samples["import_status"], new_samples["import_reason"], strict=True
    )
    result = build_status_table(writer.path, [*rows, *deduplication.status_rows])
    if normalization:
        if job.checks_quality and normalization.config.between_array_step:
            with suppress_logging():  # exclude QC failures from the target
                run_quality_control(writer, job.engine)
        was_present = writer.samples.index.isin(result.index[result["status"] == PRESENT])
        normalized_columns = np.union1d(
            normalization.normalize_pending(job.engine, retry_mask=was_present), columns
        )
        log_linear_fallback(writer, DEFAULT_LAYER, normalized_columns)
        return _merge_normalization_status(result, writer, normalized_columns)
    writer.commit()
    return result


def complete_default_layer(path: Path, job: ImportJob) -> None:
    """Replace or repair `DEFAULT_LAYER` as `job` requires, even if no sample was added."""
    with open_writer(path) as writer:
        if DEFAULT_LAYER not in writer.metadata.layers or not has_design(writer):
            return
        config = resolve_layer_config(
            writer, DEFAULT_LAYER, job.normalization_request, overwrite=job.overwrite
        )
        is_unchanged = config == NormalizationConfig.from_json(
            writer.get_valid_layer(DEFAULT_LAYER).provenance
        )
        if is_unchanged and not len(find_corrupt_columns(writer, DEFAULT_LAYER, job.engine)):
            return
        job.engine.choose_device(len(writer.samples), writer.n_probes)
        layout = load_platform_layout(writer, read_store_manifest(writer), job.engine.device)
        if normalization := _create_normalization(writer, job, config, layout):
            normalization.normalize_pending(
                job.engine, retry_mask=np.zeros(len(writer.samples), bool)
            )


def _merge_normalization_status(
    import_statuses: pd.DataFrame, writer: StoreWriter, normalized_columns: np.ndarray
) -> pd.DataFrame:
    """Return `import_statuses` with the normalization status of each of `normalized_columns`."""
    table = writer.samples.iloc[normalized_columns]
    table = table[(table["import_status"] == OK) & (table[f"{DEFAULT_LAYER}_status"] != SKIPPED)]
    rows = zip(
        table.index, table[f"{DEFAULT_LAYER}_status"], table[f"{DEFAULT_LAYER}_reason"], strict=True
    )
    remaining_statuses = import_statuses[
        (import_statuses["status"] == FAILED) | ~import_statuses.index.isin(table.index)
    ]
    return pd.concat([build_status_table(writer.path, rows), remaining_statuses])
