"""Deduplication of inputs: one sample given twice, or different samples with one id."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.sample_source import BETAS, SampleSource
from gpumeth.store.reader import Store
from gpumeth.store.schema import FAILED, OK
from gpumeth.store.status_table import PRESENT
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.identifiers import is_in
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.chunk_io import compute_crc32c

log = get_logger(__name__)


def compute_fingerprint(source: SampleSource, rows: dict[str, np.ndarray]) -> str:
    layers = ["beta_raw"] if source.data_type == BETAS else ["meth", "unmeth"]
    return "-".join(f"{compute_crc32c(rows[layer]):08x}" for layer in layers)


def get_sample_rows(store: Store, sources: list[SampleSource]) -> pd.DataFrame:
    ids = pd.Index([source.sample_id for source in sources], dtype="str")
    return store.samples[is_in(store.samples.index, ids)]


def find_unchanged_sources(store: Store, sources: list[SampleSource]) -> set[SampleSource]:
    """Return the `sources` whose path and file signature are as they were at import."""
    imported_rows = get_sample_rows(store, sources)
    imported_rows = imported_rows[imported_rows["import_status"] == OK]
    imported_keys = set(
        imported_rows.reindex(columns=["import_file", "import_stamp"]).itertuples(name=None)
    )
    return {
        source
        for source in sources
        if (source.sample_id, str(source.file), source.file_signature) in imported_keys
    }


@dataclass
class DeduplicationResult:
    new_sources: list[SampleSource] = field(default_factory=list)
    status_rows: list[tuple[str, str, str]] = field(default_factory=list)  # id, status, reason


def _compute_fingerprints(
    sources: list[SampleSource], manifest: Manifest, engine: Engine
) -> dict[SampleSource, str]:
    """Return the fingerprint of each readable source, and set `error_message` on the others."""

    def fingerprint_partition(partition: list[SampleSource]) -> dict[SampleSource, str]:
        (source,) = partition
        rows = {
            name: manifest.allocate_rows(name, 1, np.empty)[0]
            for name in source.get_layer_names(manifest)
        }
        try:
            source.read_sample(manifest, rows)
        except GpumethError as error:
            source.error_message = str(error)
            return {}
        return {source: compute_fingerprint(source, rows)}

    fingerprints: dict[SampleSource, str] = {}
    partitions = [[source] for source in sources if not source.error_message]
    partition_bytes = 64 * len(manifest.probes)
    engine.local.run_tasks(
        "Comparing repeated ids",
        fingerprint_partition,
        partitions,
        partition_bytes=partition_bytes,
        on_result=fingerprints.update,
    )
    return fingerprints


def deduplicate_sources(
    writer: StoreWriter, sources: list[SampleSource], manifest: Manifest, engine: Engine
) -> DeduplicationResult:
    """Select one source for each sample id that the store has not imported."""
    table = get_sample_rows(writer, sources).reindex(
        columns=["import_status", "import_fingerprint", "excluded"]
    )
    stored_fingerprints = table.loc[table["import_status"] == OK, "import_fingerprint"].to_dict()
    excluded_ids = set(table.index[(table["import_status"] == FAILED) & table["excluded"].eq(True)])
    unchanged_sources = find_unchanged_sources(writer, sources) if stored_fingerprints else set()
    result = DeduplicationResult(
        status_rows=[
            (source.sample_id, PRESENT, "") for source in sources if source in unchanged_sources
        ]
    )
    sources_by_id: dict[str, list[SampleSource]] = defaultdict(list)
    for source in sources:
        if source not in unchanged_sources and source.sample_id not in excluded_ids:
            sources_by_id[source.sample_id].append(source)
    duplicate_candidates = [
        source
        for sample_id, group in sources_by_id.items()
        if sample_id in stored_fingerprints or len(group) > 1
        for source in group
    ]
    fingerprints = _compute_fingerprints(duplicate_candidates, manifest, engine)
    moved_sources, duplicate_ids = {}, []
    for sample_id, group in sources_by_id.items():
        readable_sources = [source for source in group if not source.error_message]
        if sample_id in stored_fingerprints:
            for source in group:
                if fingerprints.get(source) == stored_fingerprints[sample_id]:
                    moved_sources[sample_id] = source
                    result.status_rows.append((sample_id, PRESENT, ""))
                else:
                    conflict_message = (
                        f"Duplicate id: {writer.path} already has a different sample named "
                        f"{sample_id}, so the one in {source.file} was not imported. Give --prefix "
                        "to rename it."
                    )
                    result.status_rows.append(
                        (sample_id, FAILED, source.error_message or conflict_message)
                    )
            continue
        selected_source = (readable_sources or group)[0]
        if len({fingerprints.get(source) for source in readable_sources}) > 1:
            selected_source.error_message = (
                f"Duplicate id: {format_list(source.file for source in readable_sources)} hold "
                f"different samples named {sample_id}. Rename one, or import them separately with "
                "--prefix."
            )
        elif len(readable_sources) > 1:
            duplicate_ids.append(sample_id)
        result.new_sources.append(selected_source)
        result.status_rows += [
            (sample_id, FAILED, source.error_message)
            for source in group
            if source.error_message and source is not selected_source
        ]
    if duplicate_ids:
        log.warning(
            f"{format_count(len(duplicate_ids), 'sample')} given twice and imported once: "
            f"{format_list(duplicate_ids)}."
        )
    if moved_sources:
        record_source_files(writer, list(moved_sources.values()))
    return result


def record_source_files(writer: StoreWriter, sources: list[SampleSource]) -> np.ndarray:
    """Store the data type, path and file signature of `sources`, and return their columns."""
    columns = writer.samples.index.get_indexer([source.sample_id for source in sources])  # type: ignore[arg-type]
    values_by_name = {
        "import_kind": [source.data_type for source in sources],
        "import_file": [str(source.file) if source.data_type else "" for source in sources],
        "import_stamp": [source.file_signature for source in sources],
    }
    for name, values in values_by_name.items():
        writer.set_column_values(name, columns, np.array(values, object))
    return columns
