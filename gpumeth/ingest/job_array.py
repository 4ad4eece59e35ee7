"""Job arrays: tasks write pending shards without the lease, and one writer commits them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count
from gpumeth.ingest.importer import Importer
from gpumeth.io.idat.pairs import IdatPair
from gpumeth.io.manifest.model import read_store_manifest
from gpumeth.io.sample_source import IDAT, SampleSource
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.normalization.driver import (
    Normalizer,
    estimate_partition_bytes,
    load_platform_layout,
)
from gpumeth.methods.normalization.target_driver import NO_TARGET
from gpumeth.store.backends import create_directory, remove_path
from gpumeth.store.metadata import read_metadata
from gpumeth.store.schema import OK, PENDING, STAGED_PREFIX
from gpumeth.store.staging import PartitionResult, PendingFiles, StagedShard, StagingStore
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.filesystem import open_atomic, translate_write_errors
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_PENDING_FILES_NAME, _TASK_LIST_FILE, _TASK_COUNT_FILE = "parts", "arrays.json", "part-count"


def write_task_list(writer: StoreWriter, sources: dict[int, SampleSource]) -> None:
    """Write the file paths of `sources`, so that tasks do not search the inputs again."""
    task_list = {
        column: [str(source.file), str(source.files[-1]), source.error_message]
        for column, source in sources.items()
    }
    pending_files = writer.get_pending_files(_PENDING_FILES_NAME)
    pending_files.create_directory()
    with open_atomic(pending_files.directory / _TASK_LIST_FILE) as file:
        file.write(json.dumps(task_list).encode())


class JobArrayPlan:
    """The partitions that a committed store has yet to import or normalize."""

    def __init__(self, store: StagingStore, layer: str | None) -> None:
        self._store = store
        self.pending_files = PendingFiles(store.path, store.metadata, _PENDING_FILES_NAME)
        table, layers = store.samples, store.metadata.layers
        self._layer = next(
            (name for name in (f"{STAGED_PREFIX}{layer}", layer) if name and name in layers), None
        )
        self._config = (
            NormalizationConfig.from_json(layers[self._layer].provenance) if self._layer else None
        )
        self._import_mask = (table["import_status"] == PENDING).to_numpy()
        self._normalization_mask = np.zeros(len(table), bool)
        if self._config and not self._config.between_array_step:  # which needs all arrays
            has_inputs = np.all(
                [store.get_coverage(name) for name in self._config.input_layers], axis=0
            )
            statuses = table[f"{self._layer}_status"]
            is_pending = (table["import_status"] == OK) & (statuses == PENDING)
            # Only one task may write a shard, so skip the shards with pending imports.
            shards = np.arange(len(table)) // store.shard_width
            self._normalization_mask = is_pending.to_numpy() & has_inputs
            self._normalization_mask &= ~np.isin(shards, shards[self._import_mask])
        self.partitions = store.partition_by_shard(
            np.flatnonzero(self._import_mask | self._normalization_mask)
        )

    def get_result_filename(self, partition: np.ndarray) -> str:
        return f"{partition[0] // self._store.shard_width}.json"

    def get_task_partitions(self, task_number: int, task_count: int) -> list[np.ndarray]:
        return self.partitions[task_number - 1 :: task_count]

    def get_missing_partitions(self, partitions: list[np.ndarray]) -> list[np.ndarray]:
        filenames = self.pending_files.list_names()
        return [
            partition
            for partition in partitions
            if self.get_result_filename(partition) not in filenames
        ]

    def check_task_list(self) -> None:
        if self._import_mask.any() and _TASK_LIST_FILE not in self.pending_files.list_names():
            raise GpumethError(
                f"{self._store.path} has no job plan, or has changed since it was planned. Run "
                "`gpumeth jobs plan` first."
            )

    def _load_sources(self, partitions: list[np.ndarray]) -> dict[int, SampleSource]:
        all_columns = (column for partition in partitions for column in partition.tolist())
        if not (columns := [column for column in all_columns if self._import_mask[column]]):
            return {}
        self.check_task_list()
        task_list = json.loads((self.pending_files.directory / _TASK_LIST_FILE).read_bytes())
        return {
            column: IdatPair(
                sample_id=self._store.samples.index[column],
                data_type=IDAT,
                file=Path(green_path),
                red_file=Path(red_path),
                file_signature="",
                error_message=error_message,
            )
            for column in columns
            for green_path, red_path, error_message in [task_list[str(column)]]
        }

    def create_task_function(
        self, partitions: list[np.ndarray], engine: Engine
    ) -> Callable[[np.ndarray], PartitionResult]:
        store, manifest = self._store, read_store_manifest(self._store)
        engine.choose_device(sum(map(len, partitions)), store.n_probes)
        layout = (
            load_platform_layout(store, manifest, engine.device) if manifest.has_design else None
        )
        normalizer = None
        if layout and self._layer and self._config:
            normalizer = Normalizer(store, self._layer, self._config, layout)
        design, import_mask = layout.design if layout else None, self._import_mask
        importer = Importer(
            store, manifest, design, engine, self._load_sources(partitions), normalizer
        )
        normalize_stored = normalizer.create_task(NO_TARGET) if normalizer else None
        return lambda partition: (
            importer(partition)
            if import_mask[partition[0]] or not normalize_stored
            else normalize_stored(partition)
        )


def _save_result(
    result: PartitionResult, pending_files: PendingFiles, result_filename: str, staging_path: Path
) -> None:
    """Save the shards of `result`, then its JSON file, which marks the partition as complete."""
    for shard in result.shards:
        pending_files.add_file(shard.path, f"{shard.shard}.{shard.layer}.shard")
    content = {
        "columns": result.columns.tolist(),
        "cells": {
            name: [values.dtype.str, values.tolist()]
            for name, values in result.column_values.items()
        },
        "shards": [[shard.layer, shard.shard, shard.columns.tolist()] for shard in result.shards],
    }
    staging_path.write_bytes(json.dumps(content).encode())
    pending_files.add_file(staging_path, result_filename)


def _load_result(pending_files: PendingFiles, result_filename: str) -> PartitionResult:
    content: dict[str, Any] = json.loads((pending_files.directory / result_filename).read_bytes())
    column_values = {
        name: np.array(values, dtype) for name, (dtype, values) in content["cells"].items()
    }
    result = PartitionResult(np.array(content["columns"]), column_values)
    for layer, shard, columns in content["shards"]:
        file = pending_files.directory / f"{shard}.{layer}.shard"
        result.shards.append(StagedShard(layer, shard, file, np.array(columns)))
    return result


def run_array_task(
    path: Path, layer: str | None, task_number: int, task_count: int, engine: Engine
) -> int:
    """Process the incomplete partitions of task `task_number`, and return their sample count."""
    store = StagingStore(path)
    plan = JobArrayPlan(store, layer)
    partitions = plan.get_missing_partitions(plan.get_task_partitions(task_number, task_count))
    if not partitions:
        return 0
    task_function, pending_files = plan.create_task_function(partitions, engine), plan.pending_files
    result_filenames = {
        int(partition[0]): plan.get_result_filename(partition) for partition in partitions
    }
    store.staging_directory = pending_files.directory / f"staging-{task_number}-of-{task_count}"

    def process_partition(partition: np.ndarray) -> None:
        with translate_write_errors(path):
            result, filename = task_function(partition), result_filenames[int(partition[0])]
            _save_result(result, pending_files, filename, store.create_staging_path())

    try:
        with translate_write_errors(path):
            remove_path(store.staging_directory)
            create_directory(store.staging_directory)
            (count_path := store.create_staging_path()).write_bytes(str(task_count).encode())
            pending_files.add_file(count_path, _TASK_COUNT_FILE)
        partition_bytes = estimate_partition_bytes(store, partitions)
        engine.run_tasks(
            f"Part {task_number} of {task_count}",
            process_partition,
            partitions,
            partition_bytes=partition_bytes,
            on_result=lambda _: None,
        )
    finally:
        remove_path(store.staging_directory)
        current_files = PendingFiles(path, read_metadata(path), _PENDING_FILES_NAME)
        if current_files.directory != pending_files.directory:
            remove_path(pending_files.directory)  # it may hold a sample that has been erased since
            raise GpumethError(f"{path} changed while this part ran. Plan and run the parts again.")
    return sum(map(len, partitions))


def build_task_status_table(path: Path, layer: str | None, task_count: int | None) -> pd.DataFrame:
    """Return a row for each task. `task_count` defaults to that of the last task that started."""
    plan = JobArrayPlan(StagingStore(path), layer)
    plan.check_task_list()
    if not plan.partitions:
        task_count = 0
    elif task_count is None:
        if _TASK_COUNT_FILE not in plan.pending_files.list_names():
            raise GpumethError("No part has started, so the number of parts is unknown. Give --of.")
        task_count = int((plan.pending_files.directory / _TASK_COUNT_FILE).read_bytes())
    missing_starts = {partition[0] for partition in plan.get_missing_partitions(plan.partitions)}
    rows = []
    for task_number in range(1, task_count + 1):
        partitions = plan.get_task_partitions(task_number, task_count)
        remaining_count = sum(len(p) for p in partitions if p[0] in missing_starts)
        status = "incomplete" if remaining_count else "complete"
        rows.append((task_number, status, sum(map(len, partitions)), remaining_count))
    return pd.DataFrame(rows, columns=["part", "status", "samples", "remaining"]).set_index("part")


def commit_array_tasks(writer: StoreWriter, layer: str | None) -> None:
    """Commit the results of all tasks at once, since any commit invalidates the pending files."""
    plan = JobArrayPlan(writer, layer)
    if missing_partitions := plan.get_missing_partitions(plan.partitions):
        raise GpumethError(
            "The parts have not processed "
            f"{format_count(sum(map(len, missing_partitions)), 'sample')}, such as "
            f"{writer.samples.index[missing_partitions[0][0]]}. Run them again; each skips its "
            "completed shards."
        )
    results, filenames = [], plan.pending_files.list_names()
    for partition in plan.partitions:
        result = _load_result(plan.pending_files, plan.get_result_filename(partition))
        # If a killed command moved the shards, the samples stay pending for the later steps.
        if all(shard.path.name in filenames for shard in result.shards):
            results.append(result)
    if sample_count := sum(len(result.columns) for result in results):
        writer.append_history("finalise", samples=sample_count)
        writer.commit_results(results)
    log.info(f"Committed {format_count(sample_count, 'sample')} from the parts.")
