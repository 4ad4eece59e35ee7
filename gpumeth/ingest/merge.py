"""`merge`: combine the samples of several stores on their shared probes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.ingest.duplicate_flags import flag_duplicate_arrays
from gpumeth.ingest.removal import propagate_removals
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.normalization.driver import run_partitions
from gpumeth.methods.quality_control.checks import QcThresholds
from gpumeth.methods.quality_control.driver import run_quality_control
from gpumeth.methods.quality_control.snps import SnpProbes, find_snps
from gpumeth.store.masked_values import mask_betas, unmask_betas
from gpumeth.store.metadata import Layer
from gpumeth.store.phenotype_edits import add_phenotypes
from gpumeth.store.phenotypes import read_phenotype_table
from gpumeth.store.qc_status import (
    get_last_qc_options,
    has_qc_results,
    rename_conflicting_qc_columns,
)
from gpumeth.store.reader import Store
from gpumeth.store.sample_removal import filter_removed_ids
from gpumeth.store.schema import (
    CONTROL,
    FAILED,
    IMPORTED_LAYERS,
    OK,
    PENDING,
    PROBE,
    QC_GENOTYPES,
    QC_MEASURED_FROM,
    QC_SUBJECT,
    SKIPPED,
    SNPS_ALIGNED,
    STAGED_PREFIX,
    TYPE1_PROBE,
)
from gpumeth.store.selection import ProbeSelection, select_probes
from gpumeth.store.staging import PartitionResult
from gpumeth.store.status_table import PRESENT, build_status_table
from gpumeth.store.writer import StorageOptions, StoreWriter, get_fill_value, open_writer
from gpumeth.utils.identifiers import find_indices, is_in
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import as_text, infer_column_dtype

log = get_logger(__name__)

# Signals and p-values depend on the array design, so only these layers merge across platforms.
_CROSS_PLATFORM_LAYERS = ("beta_raw", "flags")
_DESIGN_COLUMN_PATTERN = "probe_(code|design|channel|address_.|cpg_count|imported)"


@dataclass(frozen=True)
class _MergeInput:
    store: Store
    probes: ProbeSelection | None  # None if all stores have the same probe axis
    snps: SnpProbes | None = None  # its `rows` are those of the merged store

    def read_layer(self, layer: str, columns: np.ndarray) -> np.ndarray:
        if self.probes is None:
            return self.store.read_layer(layer, columns)
        replicates = self.store.read_layer(layer, columns).take(self.probes.rows, axis=1)
        values = self.probes.collapse_replicates(replicates)
        if layer not in IMPORTED_LAYERS and values is not replicates:  # a mean drops NaN payloads
            is_masked = np.isnan(values)
            values = np.where(
                is_masked, self.probes.collapse_replicates(unmask_betas(replicates)), values
            )
            mask_betas(values := np.ascontiguousarray(values), is_masked)
        if self.snps and layer != "flags":
            samples, snps = np.nonzero(self.snps.find_reversed(columns) & (self.snps.rows >= 0))
            values[samples, self.snps.rows[snps]] = 1 - values[samples, self.snps.rows[snps]]
        return values


def _locate_snps(store: Store, shared_ids: pd.Index) -> SnpProbes:
    snps = find_snps(store)
    return replace(snps, rows=find_indices(shared_ids, snps.ids))


def _create_merge_inputs(stores: Sequence[Store]) -> list[_MergeInput]:
    first_store = stores[0]
    # Compare the probe ids, the probe design and the other axes by checksum.
    axis_checksums = [
        {
            (vector.name, vector.checksum)
            for vector in store.metadata.vectors
            if vector.name in ("probe_id", "probe_code", f"{TYPE1_PROBE}_id", f"{CONTROL}_id")
        }
        for store in stores
    ]
    if all(checksums == axis_checksums[0] for checksums in axis_checksums):
        return [_MergeInput(store, None) for store in stores]
    selections = [select_probes(store, PROBE).strip_suffixes() for store in stores]
    shared_ids = reduce(
        lambda ids, other_ids: ids[is_in(ids, other_ids)],
        (selection.ids for selection in selections),
    )
    if shared_ids.empty:
        raise GpumethError(f"{format_list(store.path for store in stores)} share no probe.")
    log.info(
        f"{format_count(len(shared_ids), 'probe')} of {first_store.path}'s {len(selections[0]):,} "
        "are shared."
    )
    return [
        _MergeInput(
            store, probes.take(probes.ids.get_indexer(shared_ids)), _locate_snps(store, shared_ids)
        )
        for store, probes in zip(stores, selections, strict=True)
    ]


def _depends_on_cohort(layer: Layer) -> bool:
    return layer.is_corrected or "target" in layer.provenance.get("options", {})


def _get_normalization_config(store: Store, name: str) -> NormalizationConfig | None:
    provenance = store.get_valid_layer(name).provenance
    return None if name in IMPORTED_LAYERS else NormalizationConfig.from_json(provenance)


def _select_layers(inputs: Sequence[_MergeInput]) -> dict[str, Store]:
    """Return each layer to merge, mapped to the first store that has it."""
    stores_by_layer: dict[str, Store] = {}
    for store in (merge_input.store for merge_input in inputs):
        if (store.samples["import_status"] == PENDING).any():
            raise GpumethError(
                f"{store.path} has an incomplete import. Run its import again, then merge."
            )
        for name in store.layer_names:
            layer = store.metadata.layers[name]
            if _depends_on_cohort(layer):
                step = "correct" if layer.is_corrected else "normalize"
                log.warning(f"Skipping layer {name} of {store.path}: {step} after merging.")
                continue
            is_platform_specific = name in IMPORTED_LAYERS and name not in _CROSS_PLATFORM_LAYERS
            if is_platform_specific and inputs[0].probes is not None:
                continue
            first_store = stores_by_layer.setdefault(name, store)
            config = _get_normalization_config(store, name)
            if config != _get_normalization_config(first_store, name):
                raise GpumethError(
                    f"Layer {name} was computed with different options in {store.path} than in "
                    f"{first_store.path}. Normalize both with the same options, then merge."
                )
    for name in stores_by_layer.keys() - IMPORTED_LAYERS.keys():
        input_layer = stores_by_layer[name].get_valid_layer(name).provenance["inputs"]["layers"][0]
        for store in (merge_input.store for merge_input in inputs):
            status = store.samples.get(f"{name}_status")
            if (
                store.get_coverage(input_layer).any()
                if status is None
                else (status == PENDING).any()
            ):
                raise GpumethError(
                    f"{stores_by_layer[name].path} has the layer {name}, but it is missing or "
                    f"incomplete in {store.path}. Normalize both with the same options, then merge."
                )
    return stores_by_layer


def _initialize_axes(writer: StoreWriter, inputs: Sequence[_MergeInput]) -> None:
    """Write the axes of a new store, or validate those of an earlier merge."""
    inputs_with_positions = [
        candidate
        for candidate in inputs
        if any(vector.name == "probe_position" for vector in candidate.store.metadata.vectors)
    ]
    merge_input = (inputs_with_positions or inputs)[0]
    metadata, probes = merge_input.store.metadata, merge_input.store.read_axis(PROBE)
    if merge_input.probes is None:
        is_imported = np.logical_or.reduce(
            [candidate.store.read_imported_probe_mask() for candidate in inputs]
        )
    else:
        selection = merge_input.probes
        probes = probes.iloc[selection.rows[selection.starts[:-1]]].set_axis(selection.ids)
        probes = probes.loc[:, ~probes.columns.str.fullmatch(_DESIGN_COLUMN_PATTERN)]
        is_imported = np.ones(len(probes), bool)
    if writer.metadata.commit:
        is_merged_store = any(entry["action"] == "merge" for entry in writer.metadata.history)
        if not is_merged_store or not writer.read_axis(PROBE, []).index.equals(probes.index):
            raise GpumethError(
                f"{writer.path} is not an earlier merge on the same probes. Choose a new store."
            )
        is_imported |= writer.read_imported_probe_mask()
    else:
        platform_names = dict.fromkeys(
            candidate.store.metadata.platform or "unknown" for candidate in inputs
        )
        has_same_probes = merge_input.probes is None
        genomes = {candidate.store.metadata.genome for candidate in inputs_with_positions}
        if other_genomes := genomes - {metadata.genome}:
            log.warning(
                f"The merged store has the positions of {merge_input.store.path}, in "
                f"{metadata.genome}, also for the samples whose stores use "
                f"{format_list(sorted(other_genomes))}."
            )
        platform = metadata.platform if has_same_probes else "+".join(platform_names)
        manifest = metadata.manifest if has_same_probes else {}
        writer.update_metadata(platform=platform, genome=metadata.genome, manifest=manifest)
        for axis in (TYPE1_PROBE, CONTROL) if has_same_probes else ():
            if len(table := merge_input.store.read_axis(axis)):
                writer.write_axis(axis, table)
    writer.write_axis(PROBE, probes.assign(probe_imported=is_imported))


def _concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `tables`. A column that is numeric in one and text in another becomes text."""
    tables = [table for table in tables if len(table)]
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.columns):
        table_columns = [table[name] for table in tables if name in table]
        has_mixed_types = len(set(map(pd.api.types.is_numeric_dtype, table_columns))) > 1
        fill_value = "" if has_mixed_types else get_fill_value(table_columns[0])
        segments = (
            table[name] if name in table else pd.Series(fill_value, table.index) for table in tables
        )
        concatenated = pd.concat(
            [as_text(segment) if has_mixed_types else segment for segment in segments]
        )
        columns[name] = (
            infer_column_dtype(concatenated, f"Column {name}") if has_mixed_types else concatenated
        )
    return pd.DataFrame(columns).rename_axis("sample_id")


def _locate_samples(inputs: Sequence[_MergeInput], writer: StoreWriter) -> pd.DataFrame:
    """Return, for each sample to merge, its index in `inputs` and its column in that store."""
    tables = [
        pd.DataFrame(
            {
                "input": input_index,
                "column": np.arange(len(table)),
                "fingerprint": table.get("import_fingerprint"),
            }
        ).set_axis(table.index)[(table["import_status"] == OK).to_numpy()]
        for input_index, table in enumerate(merge_input.store.samples for merge_input in inputs)
    ]
    origins = pd.concat(tables)
    if origins.empty and not writer.metadata.commit:
        raise GpumethError("These stores have no imported sample.")
    origins = origins[~origins.index.isin(filter_removed_ids(writer, origins.index))]
    stored_fingerprints = writer.samples.reindex(columns=["import_fingerprint"]).iloc[:, 0]
    fingerprints = pd.concat([origins["fingerprint"], stored_fingerprints])
    fingerprint_counts = fingerprints.groupby(level=0).nunique()
    if len(conflicting_ids := fingerprint_counts.index[fingerprint_counts > 1]):
        raise GpumethError(
            f"The stores hold different samples under the same id: {format_list(conflicting_ids)}. "
            "Import one of them again with --prefix."
        )
    return origins[~origins.index.duplicated()]


def _reset_qc_columns(table: pd.DataFrame, *, has_same_probes: bool) -> pd.DataFrame:
    """Clear subject codes, which are per store, and genotypes unless `has_same_probes`."""
    table = rename_conflicting_qc_columns(table)
    if not has_qc_results(table):
        return table
    stale_columns = (
        [QC_SUBJECT] if has_same_probes else [QC_SUBJECT, QC_GENOTYPES, QC_MEASURED_FROM]
    )
    return table.assign(**dict.fromkeys(stale_columns, ""))


def _commit_merge_plan(
    writer: StoreWriter,
    inputs: Sequence[_MergeInput],
    layers: dict[str, Store],
    new_origins: pd.DataFrame,
) -> None:
    tables, phenotypes = [rename_conflicting_qc_columns(writer.samples)], []
    for input_index, columns in new_origins.groupby("input")["column"]:
        merge_input = inputs[int(input_index)]  # type: ignore[arg-type]
        store = merge_input.store
        table = store.samples.iloc[columns.to_numpy()]
        table = table.loc[:, ~table.columns.str.startswith(STAGED_PREFIX)].assign(
            import_status=PENDING
        )
        omitted_layers = filter(_depends_on_cohort, store.metadata.layers.values())
        table = table.drop(
            columns=[column for layer in omitted_layers for column in layer.sample_columns],
            errors="ignore",
        )
        table = _reset_qc_columns(table, has_same_probes=inputs[0].probes is None)
        if merge_input.snps and merge_input.snps.find_reversed(columns.to_numpy()).any():
            table = table.assign(**{SNPS_ALIGNED: True})
        if "import_platform" not in table:
            table = table.assign(import_platform=store.metadata.platform)
        for name in layers.keys() - IMPORTED_LAYERS.keys() - set(store.layer_names):
            table = table.assign(**{f"{name}_status": SKIPPED})
        phenotype_rows = read_phenotype_table(store)
        tables.append(table)
        phenotypes.append(phenotype_rows[is_in(phenotype_rows.index, table.index)])
    for name, store in layers.items():
        if name not in writer.metadata.layers:
            if len(writer.samples):
                raise GpumethError(f"{writer.path} has no layer {name}. Merge into a new store.")
            layer = store.get_valid_layer(name)
            writer.add_layer(name, layer.axis, layer.dtype, layer.provenance)
            new_layer = replace(writer.metadata.layers[name], sample_columns=layer.sample_columns)
            writer.set_layer(name, new_layer)
        elif _get_normalization_config(writer, name) != _get_normalization_config(store, name):
            raise GpumethError(
                f"Layer {name} has changed since {writer.path} was merged. Merge into a new store."
            )
    if len(new_origins):
        writer.samples = _concatenate_tables(tables)
        add_phenotypes(writer, pd.concat(phenotypes))
        writer.append_history("merge", stores=len(inputs), samples=len(new_origins))
    writer.commit()


def merge_stores(
    paths: Sequence[Path], output_path: Path, engine: Engine, storage_options: StorageOptions
) -> pd.DataFrame:
    resolved_paths = dict.fromkeys(path.resolve() for path in paths)
    if len(resolved_paths) < 2 or output_path.resolve() in resolved_paths:
        raise GpumethError("Give two or more stores to merge, and another one as --store.")
    inputs = _create_merge_inputs([Store(path) for path in dict.fromkeys(paths)])
    layers = _select_layers(inputs)
    with open_writer(output_path, create=True) as writer:
        writer.set_storage_options(storage_options)
        _initialize_axes(writer, inputs)
        propagate_removals(writer, [merge_input.store for merge_input in inputs])
        origins = _locate_samples(inputs, writer)
        _commit_merge_plan(
            writer, inputs, layers, origins[~is_in(origins.index, writer.samples.index)]
        )
        is_pending = (writer.samples["import_status"] == PENDING).to_numpy()
        aligned_origins = origins.reindex(writer.samples.index)
        input_indices, input_columns = (
            aligned_origins[name].fillna(-1).to_numpy(int) for name in ("input", "column")
        )
        orphaned_columns = np.flatnonzero(is_pending & (input_indices < 0))
        writer.set_column_values("import_status", orphaned_columns, FAILED)
        writer.set_column_values("import_reason", orphaned_columns, "Its merge was interrupted.")

        layer_names = list(layers)

        def merge_partition(columns: np.ndarray) -> PartitionResult:
            result = PartitionResult(columns, {"import_status": np.full(len(columns), OK, object)})
            for name in layer_names:
                layer = writer.metadata.layers[name]
                values = np.empty((len(columns), layer.length), layer.dtype)
                has_layer = np.zeros(len(columns), bool)
                for input_index in np.unique(input_indices[columns]):
                    merge_input, rows = inputs[input_index], input_indices[columns] == input_index
                    if name in merge_input.store.metadata.layers:
                        store_columns = input_columns[columns[rows]]
                        values[rows] = merge_input.read_layer(name, store_columns)
                        has_layer[rows] = merge_input.store.get_coverage(name)[store_columns]
                if has_layer.any():
                    result.shards.append(writer.stage_shard(name, columns, values, has_layer))
            return result

        pending_columns = np.flatnonzero(is_pending & (input_indices >= 0))
        writer.check_disk_space(writer.get_bytes_per_sample(layers), pending_columns)
        run_partitions("Merging", writer, engine, merge_partition, pending_columns)
        flag_duplicate_arrays(writer)
        if has_qc_results(writer.samples):
            stores = (writer, *(merge_input.store for merge_input in inputs))
            qc_options = next(filter(None, map(get_last_qc_options, stores)), {})
            run_quality_control(writer, engine, QcThresholds.from_json(qc_options))
        writer.commit()
        new_ids = set(writer.samples.index[is_pending])
        return build_status_table(
            output_path, ((name, OK if name in new_ids else PRESENT, "") for name in origins.index)
        )
