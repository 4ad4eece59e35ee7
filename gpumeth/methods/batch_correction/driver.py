"""`correct`: a corrected layer of a store, or corrected betas in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpumeth.cohort.loading import CohortSelection, load_store_matrix
from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.engine.checkpoint import compute_call_digest
from gpumeth.engine.executor import Engine
from gpumeth.methods.batch_correction import METHODS
from gpumeth.methods.batch_correction.batch_design import MIN_BATCH_SIZE
from gpumeth.methods.batch_correction.dispatch import BatchCorrection, CorrectionFit
from gpumeth.methods.batch_correction.quantile import QUANTILE_BYTES, split_samples
from gpumeth.store.backends import list_directory, remove_path
from gpumeth.store.derived_layers import add_derived_layer
from gpumeth.store.metadata import mask_to_ranges
from gpumeth.store.positional_shards import PositionalShards, supports_positional_writes
from gpumeth.store.reader import Store
from gpumeth.store.rechunk import RechunkBuffer
from gpumeth.store.schema import OK, PROBE, SKIPPED, STAGED_PREFIX
from gpumeth.store.staging import PartitionResult, PendingFiles, StagedShard
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.filesystem import fsync_path, is_s3_path
from gpumeth_kernels.arrays import Array, get_namespace, is_on_host, to_host

# Maps the store columns of one shard to their values.
ShardReader: TypeAlias = Callable[[np.ndarray], np.ndarray]

_FILES_PER_TASK = 64
# A rerun with another scheduler must not mistake an unfinished positional shard for a complete one.
_COMPLETE_SUFFIX = ".complete"


def correct_in_memory(
    matrix: BetaMatrix, correction: BatchCorrection
) -> tuple[Array, CorrectionFit | None]:
    """Return the corrected samples by probes, on the same device as the input, and the fit."""
    first_probe = matrix.read(slice(1))
    corrected = get_namespace(first_probe).empty(matrix.shape, np.float32)
    if (spec := METHODS[correction.options.method]).is_per_sample:
        normalize_rows = spec.load()(matrix, correction)

        def normalize_partition(rows: np.ndarray) -> None:
            values = normalize_rows(rows)
            corrected[rows[0] : rows[-1] + 1] = to_host(values) if is_on_host(corrected) else values

        partitions, partition_bytes = split_samples(matrix)
        matrix.engine.run_tasks(
            "Correcting",
            normalize_partition,
            partitions,
            partition_bytes=partition_bytes,
            on_result=lambda _: None,
        )
        return corrected, None
    fit = correction.fit_matrix(matrix)

    def adjust_tile(probe_slice: slice, betas: Array) -> None:
        fit.adjust_tile(probe_slice, betas)
        matrix.engine.device.copy_into(corrected[:, probe_slice], betas)

    matrix.map_tiles("Correcting", adjust_tile)
    return corrected, fit


def get_sample_groups(store: Store, name: str) -> list[np.ndarray]:
    """Return the columns that were corrected together: first the fit's, then each `--apply`'s."""
    layer = store.metadata.layers[name]
    groups = layer.provenance["correction"].get("groups", [layer.covered_ranges])
    return [
        np.flatnonzero(replace(layer, covered_ranges=g).get_coverage(len(store.samples)))
        for g in groups
    ]


def _create_quantile_reader(
    matrix: BetaMatrix,
    correction: BatchCorrection,
    columns: np.ndarray,
    rows: np.ndarray,
    probe_count: int,
) -> ShardReader:
    normalize_rows = METHODS[correction.options.method].load()(matrix, correction)

    def read_shard(shard_columns: np.ndarray) -> np.ndarray:
        values = np.full((len(shard_columns), probe_count), np.nan, np.float32)
        values[:, rows] = to_host(normalize_rows(np.searchsorted(columns, shard_columns)))
        return values

    return read_shard


def _write_adjusted_partitions(
    matrix: BetaMatrix,
    fit: CorrectionFit,
    target: PositionalShards | RechunkBuffer,
    partitions: list[range],
) -> None:
    adjust_tile = fit.adjust_tile

    def adjust_partition(partition: range) -> None:
        if target.has_partition(partition):
            return
        tiles = []
        for probe_slice, tile in matrix.read_tiles(partition):
            adjust_tile(probe_slice, tile)
            tiles.append(tile)
        target.write_partition(partition, matrix.engine.device.download_arrays(*tiles))

    matrix.checkpoint_log = None  # the files of `target` already record the completed partitions
    matrix.pass_count += 1
    matrix.map_partitions("Correcting", adjust_partition, lambda _: None, partitions)


def _apply_to_files(function: Callable[[Path], None], paths: list[Path], engine: Engine) -> None:
    engine.local.run_tasks(
        "",
        lambda task_paths: list(map(function, task_paths)),
        [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)],
        partition_bytes=0,
        on_result=lambda _: None,
    )


def _open_pending_files(writer: StoreWriter, columns: np.ndarray) -> PendingFiles:
    """Return the pending files for `columns`, including any from an interrupted identical call."""
    pending_files = writer.get_pending_files(
        f"correct-{compute_call_digest(writer.metadata.commit, columns)}"
    )
    for entry in list_directory(pending_files.directory.parent):
        if entry.name.startswith("correct-") and entry != pending_files.directory:
            remove_path(entry)
    pending_files.create_directory()
    return pending_files


def _check_disk_space(writer: StoreWriter, columns: np.ndarray, *, uses_buffer: bool) -> None:
    files = list_directory(_open_pending_files(writer, columns).directory)
    # Allocated blocks, because an unfinished shard is a sparse file.
    written_bytes = sum(512 * file.stat().st_blocks for file in files if not is_s3_path(file))
    sample_bytes = 4 * writer.n_probes
    buffer_bytes = sample_bytes * len(columns) if uses_buffer else 0
    writer.check_disk_space(sample_bytes, columns, extra_bytes=buffer_bytes - written_bytes)


def _write_shards(
    writer: StoreWriter,
    shards: list[StagedShard],
    read_shard: ShardReader,
    pending_files: PendingFiles,
    engine: Engine,
) -> None:
    """Write the file of each of `shards`, unless an interrupted call has written it."""
    layer, shard_width = shards[0].layer, writer.shard_width
    completed_names = pending_files.list_names()

    def write_shard(columns: np.ndarray) -> None:
        values, is_valid = read_shard(columns), np.ones(len(columns), bool)
        staged = writer.stage_shard(layer, columns, values, is_valid)
        pending_files.add_file(staged.path, str(staged.shard) + _COMPLETE_SUFFIX)

    engine.run_tasks(
        "Writing",
        write_shard,
        [shard.columns for shard in shards if shard.path.name not in completed_names],
        partition_bytes=QUANTILE_BYTES * shard_width * writer.n_probes,
        on_result=lambda _: None,
    )


class FittedGroup(NamedTuple):
    columns: np.ndarray
    matrix: BetaMatrix
    fit: CorrectionFit | None  # None for a per-sample method
    correction: BatchCorrection


@dataclass(frozen=True)
class CorrectionWriter:
    """A writer of corrected shards, for groups of samples of the layer `source`."""

    writer: StoreWriter
    engine: Engine
    source: str
    selection: CohortSelection

    @property
    def _uses_positional_writes(self) -> bool:
        cluster = self.engine.cluster
        return supports_positional_writes(self.writer) and (not cluster or cluster.is_single_host)

    def fit_group(self, correction: BatchCorrection, columns: np.ndarray) -> FittedGroup:
        writer, options = self.writer, correction.options
        is_per_sample = METHODS[options.method].is_per_sample
        formula = (
            str(options.batch) if correction.saved_model else f"{options.batch} {options.keep}"
        )
        matrix = load_store_matrix(
            writer,
            self.source,
            self.selection,
            self.engine,
            columns,
            include_all_probes=not is_per_sample,
            required_columns=formula,
        )
        _check_disk_space(
            writer, columns, uses_buffer=not (is_per_sample or self._uses_positional_writes)
        )
        fit = None if is_per_sample else correction.fit_matrix(matrix)
        return FittedGroup(columns, matrix, fit, correction)

    def skip_samples(self, layer: str, columns: np.ndarray) -> None:
        self.writer.set_column_values(f"{layer}_status", columns, SKIPPED)
        self.writer.set_column_values(
            f"{layer}_reason", columns, "It was not among the samples to correct."
        )

    def start_layer(self, name: str, provenance: dict[str, Any]) -> str:
        """Return the name to write to. An earlier layer stays until the new one is complete."""
        writer = self.writer
        layer = STAGED_PREFIX + name if name in writer.metadata.layers else name
        provenance = provenance | {"correction": provenance["correction"] | {"groups": []}}
        add_derived_layer(writer, layer, provenance, ["status", "reason"])
        self.skip_samples(layer, np.flatnonzero(writer.samples["import_status"] == OK))
        return layer

    def add_group(self, name: str, group: FittedGroup) -> None:
        """Write `group` to the layer `name`, and add it to the provenance in the same commit."""
        writer, layer = self.writer, self.writer.metadata.layers[name]
        provenance = dict(layer.provenance)
        groups = provenance["correction"].get("groups", [layer.covered_ranges])
        is_member = np.isin(np.arange(len(writer.samples)), group.columns)
        provenance["correction"] = provenance["correction"] | {
            "groups": [*groups, mask_to_ranges(is_member)]
        }
        if groups and group.fit:
            # The model is fixed now. Recording the new samples' outcomes must not force a refit.
            provenance["inputs"] = provenance["inputs"] | {"columns": group.fit.columns}
        writer.set_layer(name, replace(layer, provenance=provenance))
        self.write_group(name, group, group.columns)

    def _stage_shards(
        self, name: str, group: FittedGroup, target_columns: np.ndarray
    ) -> list[StagedShard]:
        """Stage all shards without a commit, since each sample's values depend on all others."""
        writer, (columns, matrix, fit, correction) = self.writer, group
        pending_files = _open_pending_files(writer, columns)
        directory, shards = pending_files.directory, []
        suffix = "" if fit and self._uses_positional_writes else _COMPLETE_SUFFIX
        for shard_columns in writer.partition_by_shard(target_columns):
            number = int(shard_columns[0]) // writer.shard_width
            shards.append(StagedShard(name, number, directory / f"{number}{suffix}", shard_columns))
        if not fit:
            probes = writer.read_axis(PROBE, []).index.get_indexer(matrix.probes.index)
            read_shard = _create_quantile_reader(
                matrix, correction, columns, probes, writer.n_probes
            )
            _write_shards(writer, shards, read_shard, pending_files, self.engine)
        elif self._uses_positional_writes:
            rows, paths = np.searchsorted(columns, target_columns), [s.path for s in shards]
            target = PositionalShards(writer, name, directory, target_columns, rows)
            _apply_to_files(target.create_file, paths, self.engine)
            partitions = target.split_probes(len(matrix.get_partitions()[0]))
            _write_adjusted_partitions(matrix, fit, target, partitions)
            # Before any is published, since a rerun repeats the pass if one file is missing.
            _apply_to_files(fsync_path, paths, self.engine)
        else:
            partitions = matrix.get_partitions()
            buffer = RechunkBuffer(writer, pending_files, columns, partitions)
            _write_adjusted_partitions(matrix, fit, buffer, partitions)
            _write_shards(writer, shards, buffer.read_shard, pending_files, self.engine)
        return shards

    def write_group(self, name: str, group: FittedGroup, target_columns: np.ndarray) -> None:
        """Commit `target_columns`, which are all of the group's columns in some of its shards."""
        writer, (columns, matrix, fit, _) = self.writer, group
        staged = self._stage_shards(name, group, target_columns)
        reasons = np.full(len(columns), "", object)
        if fit:
            reasons[matrix.samples.index.isin(fit.uncorrected_ids)] = (
                f"Unchanged: its batch has under {MIN_BATCH_SIZE} samples."
            )
        column_values = {
            f"{name}_status": np.full(len(target_columns), OK, object),
            f"{name}_reason": reasons[np.isin(columns, target_columns)],
        }
        writer.add_result(PartitionResult(target_columns, column_values, staged))
        writer.commit()
