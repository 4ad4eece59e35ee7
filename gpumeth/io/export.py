"""`export`: writing a layer, a subset of it, or one of a store's tables to a file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count, validate_choice
from gpumeth.io.manifest.annotation import get_probe_annotation
from gpumeth.io.manifest.gene_annotation import add_gene_annotation
from gpumeth.io.masks.exclusion import ProbeExclusion
from gpumeth.io.masks.store_flags import create_flag_loader
from gpumeth.io.tables.bed import GenomicRegion, find_probes_in_regions, read_probe_positions
from gpumeth.io.tables.writer import BED, BED_GRAPH, TableFile, resolve_table_file
from gpumeth.io.virtual_files import ScratchFile
from gpumeth.store import phenotypes, series_log
from gpumeth.store.metadata import StoreNotFoundError
from gpumeth.store.reader import Store
from gpumeth.store.schema import (
    CONTROL,
    FAILED_DETECTION,
    IMPORTED_LAYERS,
    LOW_BEAD_COUNT,
    PROBE,
    SWITCHED_CHANNEL,
)
from gpumeth.store.selection import (
    ProbeSelection,
    build_sample_view,
    match_samples,
    select_probes,
    select_samples,
)
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_MASK_BITS = {"detection": FAILED_DETECTION | SWITCHED_CHANNEL, "beads": LOW_BEAD_COUNT}
_BYTES_PER_TEXT_VALUE = 48  # the number, its text, and the writer's copies of that
_BYTES_PER_BINARY_VALUE = 16
# The Parquet writer retains metadata per column and row group, so few large row groups are
# preferable to parallel encoding.
_ROW_GROUP_SIZE = 8192
_DESIGN_COLUMNS = ["probe_design", "probe_channel", "probe_cpg_count"]
_BED_POSITION_COLUMNS = ["chromosome", "position"]


@dataclass(frozen=True)
class ExportSelection:
    """The layer, samples, probes and transformations to export."""

    layer: str | None = None
    where: str | None = None
    samples: np.ndarray | None = None
    probes: Sequence[str] | None = None
    regions: list[GenomicRegion] = field(default_factory=list)
    masks: Sequence[str] = ()
    include_betas: bool = False
    include_failed: bool = False
    exclusion: ProbeExclusion | None = None
    as_m_values: bool = False
    annotate: bool = False


@dataclass(frozen=True)
class _ExportMatrix:
    store: Store
    layer_name: str
    columns: np.ndarray
    masked_bits: int
    as_m_values: bool
    annotate: bool

    @property
    def dtype(self) -> str:
        return self.store.metadata.layers[self.layer_name].dtype

    def read_values(self, columns: np.ndarray, probes: ProbeSelection) -> np.ndarray:
        """Return an array of shape (samples, probes)."""
        store, rows = self.store, probes.rows
        values = store.read_layer(self.layer_name, columns, rows)
        if (uses_raw_betas := ~store.get_coverage(self.layer_name)[columns]).any():
            raw_columns = columns[uses_raw_betas]
            betas = store.read_layer("beta_raw", raw_columns, rows)
            if store.metadata.layers[self.layer_name].provenance["options"].get("mask"):
                flags = store.read_layer("flags", raw_columns, rows)
                betas[(flags & FAILED_DETECTION) > 0] = np.nan
            values[uses_raw_betas] = betas
        if self.masked_bits:
            values[(store.read_layer("flags", columns, rows) & self.masked_bits) > 0] = np.nan
        values = probes.collapse_replicates(values)
        if not self.as_m_values:
            return values
        from gpumeth_kernels.m_values import to_m_values  # Numba is slow to import

        return to_m_values(np.ascontiguousarray(values))

    def stream_by_samples(
        self, label: str, probes: ProbeSelection, engine: Engine, on_result: Any
    ) -> None:
        """Call `on_result` with the values of each partition of samples, in order."""
        byte_count = _BYTES_PER_BINARY_VALUE * len(probes.rows)
        shard_width = self.store.metadata.layers[self.layer_name].shard_width
        partitions = engine.split_partitions(self.columns, byte_count, shard_width)
        byte_count *= len(partitions[0])
        engine.local.run_tasks(
            label,
            lambda columns: self.read_values(columns, probes),
            partitions,
            partition_bytes=byte_count,
            on_result=on_result,
            in_order=True,
        )


@contextmanager
def _open_probe_reader(
    matrix: _ExportMatrix,
    probes: ProbeSelection,
    directory: Path,
    engine: Engine,
    *,
    is_scattered: bool,
) -> Iterator[Callable[[slice], np.ndarray]]:
    """Yield a function that reads a slice of `probes` for all selected samples.

    With `is_scattered`, each slice would scan the entire layer, so the values are first copied to a
    scratch file in `directory`.
    """
    if not is_scattered:
        yield lambda probe_slice: matrix.read_values(matrix.columns, probes[probe_slice])
        return
    with ScratchFile(directory) as scratch:
        blocks: list[tuple[int, int]] = []

        def spill_block(values: np.ndarray) -> None:
            blocks.append((scratch.append_bytes(np.ascontiguousarray(values.T)), len(values)))

        def read_probes(probe_slice: slice) -> np.ndarray:
            probe_count = probe_slice.stop - probe_slice.start
            chunks = [np.empty((probe_count, width), matrix.dtype) for _, width in blocks]
            for chunk, (offset, _) in zip(chunks, blocks, strict=True):
                scratch.read_into(chunk, offset + probe_slice.start * chunk.strides[0])
            return np.ascontiguousarray(np.concatenate(chunks, axis=1).T)

        matrix.stream_by_samples("Sorting", probes, engine, spill_block)
        yield read_probes


def _sort_by_position(store: Store, probes: ProbeSelection) -> tuple[ProbeSelection, pd.DataFrame]:
    """Return `probes` in the order of `sort -k1,1 -k2,2n`, and their first three BED columns."""
    positions = (
        read_probe_positions(store).iloc[probes.rows[probes.starts[:-1]]].reset_index(drop=True)
    )
    if unmapped_count := int((positions["probe_position"] == 0).sum()):
        log.warning(f"Omitting {format_count(unmapped_count, 'probe')} with no position.")
    positions = positions[positions["probe_position"] > 0]
    if positions.empty:
        raise GpumethError("None of these probes has a position.")
    positions = positions.sort_values(["probe_chromosome", "probe_position"], kind="stable")
    end = positions["probe_position"]
    bed = pd.DataFrame({"#chrom": positions["probe_chromosome"], "start": end - 1, "end": end})
    return probes.take(positions.index.to_numpy()), bed


def _load_probe_table(store: Store, probes: ProbeSelection, *, download: bool) -> pd.DataFrame:
    """Return the stored columns, genes and islands. Replicates use the first one's row."""
    table = add_gene_annotation(store.read_axis(PROBE), store.metadata.genome, download=download)
    return table.iloc[probes.rows[probes.starts[:-1]]].set_axis(probes.ids.rename("probe_id"))


def _append_flags(table: pd.DataFrame, store: Store, probes: ProbeSelection) -> pd.DataFrame:
    flags = create_flag_loader(store, probes.rows[probes.starts[:-1]])(None)
    return replace(flags, table=flags.table.set_axis(table.index)).append_to(table)


def _load_annotation(store: Store, probes: ProbeSelection) -> pd.DataFrame:
    """Return the columns that an EWAS result has for each probe, and the probe's design."""
    stored = _load_probe_table(store, probes, download=True)
    design = stored.filter(_DESIGN_COLUMNS).rename(columns=lambda name: name.removeprefix("probe_"))
    table = pd.concat([get_probe_annotation(stored), design.mask(design.isin([""]))], axis=1)
    return _append_flags(table, store, probes)


def _export_annotation(file: TableFile, store: Store, probes: ProbeSelection) -> None:
    if file.layout:
        probes, bed = _sort_by_position(store, probes)
    table = _load_annotation(store, probes)
    if file.layout:
        columns = table.drop(columns=_BED_POSITION_COLUMNS).reset_index()
        table = bed.reset_index(drop=True).join(columns).set_index("#chrom")
    file.write_frame(table)
    log.info(f"Wrote the annotation of {format_count(len(table), 'probe')} to {file.path}.")


def _write_table(
    file: TableFile, matrix: _ExportMatrix, probes: ProbeSelection, engine: Engine
) -> int:
    store, sample_ids = matrix.store, list(matrix.store.samples.index[matrix.columns])
    if file.layout == BED_GRAPH and len(sample_ids) > 1:
        raise GpumethError(
            f"A bedGraph file holds one sample, not {len(sample_ids):,}. Select it with "
            "--samples, or write a .bed file."
        )
    key_frame = pd.DataFrame({"probe_id": probes.ids})
    if file.layout:
        base_probes = probes.strip_suffixes() if file.layout == BED_GRAPH else probes
        probes, key_frame = _sort_by_position(store, base_probes)
        if file.layout == BED:
            key_frame = key_frame.assign(probe_id=probes.ids.to_numpy())
    if matrix.annotate:
        annotation = _load_annotation(store, probes).set_axis(key_frame.index)
        redundant_columns = _BED_POSITION_COLUMNS if file.layout else []
        key_frame = key_frame.join(annotation.drop(columns=redundant_columns))
    key_table = pa.Table.from_pandas(key_frame, preserve_index=False)
    fields = [
        (f.name, pa.string() if f.type == "large_string" else f.type) for f in key_table.schema
    ]
    key_table = key_table.cast(pa.schema(fields))
    value_type = pa.from_numpy_dtype(np.dtype(matrix.dtype))
    schema = pa.schema([*key_table.schema, *((name, value_type) for name in sample_ids)])
    chunk_height = store.metadata.layers[matrix.layer_name].chunk_height
    if file.separator:
        byte_count = _BYTES_PER_TEXT_VALUE * len(sample_ids)
        partitions = engine.split_partitions(range(len(probes)), byte_count, chunk_height)
    else:
        engine, byte_count = engine.local, _BYTES_PER_BINARY_VALUE * len(sample_ids)
        partitions = engine.split_partitions(
            range(len(probes)), byte_count, max(chunk_height, _ROW_GROUP_SIZE), engine.memory_budget
        )
    is_scattered = bool(file.layout) and len(partitions) > 1
    with (
        file.open_writer(schema) as write,
        _open_probe_reader(
            matrix, probes, file.path.parent, engine, is_scattered=is_scattered
        ) as read_probes,
    ):

        def encode_partition(partition: range) -> Any:
            probe_slice = slice(partition.start, partition.stop)
            return file.encode_matrix(schema, key_table[probe_slice], read_probes(probe_slice))

        byte_count *= len(partitions[0])
        (engine.local if is_scattered else engine).run_tasks(
            "Exporting",
            encode_partition,
            partitions,
            partition_bytes=byte_count,
            on_result=write,
            in_order=True,
        )
    return len(probes)


def _write_anndata(
    path: Path, matrix: _ExportMatrix, probes: ProbeSelection, engine: Engine
) -> int:
    from gpumeth.io.h5ad import open_anndata_writer

    store, axis = matrix.store, matrix.store.metadata.layers[matrix.layer_name].axis
    if axis == PROBE:
        annotation = _load_probe_table(store, probes, download=matrix.annotate)
        annotation = _append_flags(annotation, store, probes) if matrix.annotate else annotation
    else:
        annotation = store.read_axis(axis).iloc[probes.rows[probes.starts[:-1]]]
        annotation = annotation.set_axis(probes.ids.rename("probe_id"))
    lineage = filter(None, map(store.metadata.layers.get, store.get_lineage(matrix.layer_name)))
    methods = {layer.provenance["method"] for layer in lineage if layer.is_corrected}
    correction = "+".join(sorted(methods - {"quantile"}))
    samples = build_sample_view(store, column_subset=matrix.columns)
    with open_anndata_writer(path, samples, annotation, matrix.dtype, correction) as dataset:
        written_count = 0

        def write_rows(values: np.ndarray) -> None:
            nonlocal written_count
            dataset[written_count : written_count + len(values)] = values
            written_count += len(values)

        matrix.stream_by_samples("Exporting", probes, engine, write_rows)
    return len(probes)


def _export_frame(path: Path, frame: pd.DataFrame, description: str) -> None:
    file = resolve_table_file(path)
    if file.layout:
        raise GpumethError(f"The {description} has no positions. Write it as CSV, TSV or Parquet.")
    file.write_frame(frame)
    log.info(f"Wrote the {description} to {path}.")


def _exclude_probes(
    store: Store, axis: str, probes: ProbeSelection, exclusion: ProbeExclusion
) -> ProbeSelection:
    if axis == CONTROL:
        raise GpumethError("--exclude-probes does not apply to a layer of control beads.")
    ids = store.read_axis(axis, []).index[probes.rows]
    rows = probes.rows if axis == PROBE else store.read_axis(PROBE, []).index.get_indexer(ids)
    return probes.filter_rows(~exclusion.find_probes(ids, create_flag_loader(store, rows)))


def _select_export_probes(store: Store, axis: str, selection: ExportSelection) -> ProbeSelection:
    probes = select_probes(store, axis, selection.probes)
    if selection.regions:
        inside = find_probes_in_regions(store, selection.regions)[probes.rows[probes.starts[:-1]]]
        if not inside.any():
            raise GpumethError("None of the imported or listed probes is in that region.")
        probes = probes.take(np.flatnonzero(inside))
    if selection.exclusion:
        probes = _exclude_probes(store, axis, probes, selection.exclusion)
    return probes


def export_series_log(store: Path, path: Path) -> None:
    """Write the GEO series log, which exists even if no series has created the store yet."""
    if not (entries := series_log.read_series_log(store)):
        raise StoreNotFoundError(f"{store} has no series log. Only `gpumeth geo` writes one.")
    _export_frame(path, series_log.entries_to_table(entries.values()), "series log")


def parse_mask_bits(masks: Sequence[str]) -> int:
    return sum({_MASK_BITS[validate_choice("--mask", mask, _MASK_BITS)] for mask in masks})


def export_layer(store: Store, path: Path, selection: ExportSelection, engine: Engine) -> None:
    name = selection.layer or store.default_layer
    is_derived = name in store.layer_names and name not in IMPORTED_LAYERS
    if selection.as_m_values and not (is_derived or name == "beta_raw"):
        raise GpumethError(f"--scale m needs a layer of betas, and {name} is not one.")
    if name == "probes" and not is_derived:
        if (table := resolve_table_file(path)).layout == BED_GRAPH:
            raise GpumethError("A bedGraph file has no annotation columns. Write a .bed file.")
        _export_annotation(table, store, _select_export_probes(store, PROBE, selection))
        return
    if selection.annotate and (
        name not in store.layer_names or store.get_valid_layer(name).axis != PROBE
    ):
        raise GpumethError(f"--annotate needs a layer of all probes, and {name} is not one.")
    if name == "samples":
        samples = build_sample_view(store, selection.where, selection.samples)
        _export_frame(path, samples, "sample table")
        return
    if name == "phenotypes" and name not in store.layer_names:
        rows = phenotypes.read_phenotype_table(store).rename_axis("sample_id")
        selected_ids = store.samples.index[match_samples(store, selection.where, selection.samples)]
        rows = rows[rows.index.isin(selected_ids)].set_axis(["key", "value"], axis=1)
        _export_frame(path, rows, "phenotype table")
        return
    file = None if path.suffix.lower() == ".h5ad" else resolve_table_file(path)
    if selection.annotate and file and file.layout == BED_GRAPH:
        raise GpumethError("A bedGraph file has no columns for --annotate. Write a .bed file.")
    layer = store.get_valid_layer(name)
    mask_bits = parse_mask_bits(selection.masks)
    if mask_bits and (layer.axis != PROBE or name == "flags"):
        raise GpumethError(f"--mask does not apply to layer {name}.")
    if layer.axis != PROBE and (selection.regions or (file and file.layout)):
        raise GpumethError(f"Layer {name} has no positions in the genome.")
    columns = select_samples(
        store,
        name,
        selection.where,
        column_subset=selection.samples,
        include_betas=selection.include_betas,
        include_failed=selection.include_failed,
    )
    probes = _select_export_probes(store, layer.axis, selection)
    matrix = _ExportMatrix(
        store, name, columns, mask_bits, selection.as_m_values, selection.annotate
    )
    if file:
        probe_count = _write_table(file, matrix, probes, engine)
    else:
        probe_count = _write_anndata(path, matrix, probes, engine)
    shape = f"{format_count(probe_count, 'probe')} by {format_count(len(columns), 'sample')}"
    log.info(f"Wrote layer {name} to {path}: {shape}.")
