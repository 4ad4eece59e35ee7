"""Import of one platform's samples into one store, with optional normalization in the same pass."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from gpumeth.engine.buffer_pool import BufferPool
from gpumeth.engine.devices import RowArrays
from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError
from gpumeth.ingest.duplicate_flags import compute_sketch
from gpumeth.ingest.duplicates import compute_fingerprint, record_source_files
from gpumeth.io.manifest.model import Manifest, write_store_manifest
from gpumeth.io.sample_source import BETAS, IDAT, SampleSource, parse_sentrix_id
from gpumeth.methods.normalization import TOTAL
from gpumeth.methods.normalization.detection import DETECTION_RULES, assess_detection
from gpumeth.methods.normalization.driver import Normalizer
from gpumeth.methods.normalization.probe_groups import ProbeDesign
from gpumeth.store.phenotype_edits import set_phenotypes
from gpumeth.store.schema import BACKGROUND_COLUMNS, FAILED, IMPORTED_LAYERS, OK, PENDING, PROBE
from gpumeth.store.staging import PartitionResult, StagedShard, StagingStore
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import is_on_host

log = get_logger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_INTERRUPTED_MESSAGE = "Its import was interrupted. Import its file again."
_REQUIRED_LAYERS = ("beta_raw", "flags")


def plan_import(writer: StoreWriter, manifest: Manifest, sources: list[SampleSource]) -> np.ndarray:
    """Add the layers and a column for every source, even a failed one. Return the columns."""
    readable_sources = [source for source in sources if not source.error_message]
    is_listed = np.zeros(len(manifest.probes), bool)
    for source in {(source.data_type, source.file): source for source in readable_sources}.values():
        is_listed[source.get_probe_indices(manifest)] = True
    if not writer.metadata.commit:
        write_store_manifest(writer, manifest, is_listed)
    elif (is_listed & ~(was_imported := writer.read_imported_probe_mask())).any():
        writer.write_axis(
            PROBE, writer.read_axis(PROBE).assign(probe_imported=is_listed | was_imported)
        )
    required_layers = {
        *_REQUIRED_LAYERS,
        *(layer for source in readable_sources for layer in source.get_layer_names(manifest)),
    }
    for name, layer_spec in IMPORTED_LAYERS.items():
        if name in required_layers and name not in writer.metadata.layers:
            provenance = {"method": "import", "meaning": layer_spec.description}
            writer.add_layer(name, layer_spec.axis, layer_spec.dtype, provenance)
    if len(writer.samples):
        is_planned = writer.samples.index.isin([source.sample_id for source in sources])
        interrupted_columns = np.flatnonzero(
            (writer.samples["import_status"] == PENDING) & ~is_planned
        )
        writer.set_column_values("import_status", interrupted_columns, FAILED)
        writer.set_column_values("import_reason", interrupted_columns, _INTERRUPTED_MESSAGE)
    ids = pd.Index([source.sample_id for source in sources], dtype="str")
    new_ids = ids[writer.samples.index.get_indexer(ids) < 0].tolist()
    previous_count = len(writer.samples)
    writer.add_samples(new_ids)
    sentrix_fields = np.array([parse_sentrix_id(name) for name in new_ids], object).reshape(-1, 2)
    for index, name in enumerate(("slide", "position")):
        writer.set_column_values(
            name, np.arange(previous_count, len(writer.samples)), sentrix_fields[:, index]
        )
    columns = record_source_files(writer, sources)
    for name in dict.fromkeys(name for source in sources for name in source.column_values):
        has_value = np.array([name in source.column_values for source in sources])
        values = [source.column_values[name] for source in sources if name in source.column_values]
        writer.set_column_values(name, columns[has_value], np.array(values, object))
    phenotypes = {source.sample_id: source.phenotypes for source in sources if source.phenotypes}
    if phenotypes:
        set_phenotypes(writer, phenotypes)
    return columns


@dataclass
class Importer:
    """The task function that imports the columns of one or more shards."""

    store: StagingStore
    manifest: Manifest
    design: ProbeDesign | None
    engine: Engine
    sources: dict[int, SampleSource]
    normalizer: Normalizer | None
    thread_pool: Executor | None = None  # reads and writes for tasks that are fewer than the cores

    def __post_init__(self) -> None:
        self._buffer_pools = {name: BufferPool() for name in IMPORTED_LAYERS}
        self._sentrix_columns = {
            name: self.store.samples[name].to_numpy(object) for name in ("slide", "position")
        }

    def __call__(self, columns: np.ndarray) -> PartitionResult:
        sources = [self.sources[column] for column in columns]
        layers, sample_metadata = self._read_sources(sources)
        computed = self.engine.device.apply_to_rows(
            self._compute_layers, self._select_device_layers(layers)
        )
        reasons = np.array([metadata.get("error", "") for metadata in sample_metadata], object)
        for row, source in enumerate(sources):
            if not reasons[row] and source.data_type != BETAS and not computed["varies"][row]:
                reasons[row] = (
                    f"{source.file} holds no usable signal for {source.sample_id}: all its values "
                    "are zero or equal. Scan or export the array again."
                )
        is_ok = reasons == ""
        result = PartitionResult(
            columns, self._build_column_values(columns, reasons, sample_metadata, computed)
        )
        layers |= {name: computed[name] for name in _REQUIRED_LAYERS}
        source_layers = [
            {*_REQUIRED_LAYERS, *source.get_layer_names(self.manifest)} for source in sources
        ]

        def stage_layer(name: str) -> list[StagedShard]:
            has_layer = is_ok & [name in names for names in source_layers]
            return self.store.stage_shards(name, columns, layers[name], has_layer)

        for shards in self._map_items(stage_layer, layers):
            result.shards += shards
        if self.normalizer and "beta" in computed:
            # Other samples stay pending, and `normalize_pending` reports them.
            requires_signals = "meth" in self.normalizer.config.input_layers
            is_ready = is_ok & [
                source.data_type != BETAS or not requires_signals for source in sources
            ]
            self.normalizer.stage_results(result, computed, is_ready)
            result.column_values[f"{self.normalizer.layer}_status"][is_ok & ~is_ready] = PENDING
        return result

    def _map_items(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        if not self.thread_pool:
            return list(map(function, items))
        futures = [self.thread_pool.submit(function, item) for item in items]
        wait(futures)  # so that none is still running if another one's error is raised
        return [future.result() for future in futures]

    def _acquire_rows(self, layer: str, sample_count: int) -> np.ndarray:
        allocate = partial(self._buffer_pools[layer].acquire_array, self.engine.device)
        return self.manifest.allocate_rows(layer, sample_count, allocate)

    def _read_sources(self, sources: list[SampleSource]) -> tuple[RowArrays, list[dict[str, str]]]:
        layer_names = {
            name
            for source in sources
            if not source.error_message
            for name in source.get_layer_names(self.manifest)
        }
        layers = {
            name: self._acquire_rows(name, len(sources))
            for name in {"flags", *(layer_names or ["beta_raw"])}
        }

        def read_source(row: int) -> dict[str, str]:
            source, rows = sources[row], {name: values[row] for name, values in layers.items()}
            try:
                if source.error_message:
                    raise GpumethError(source.error_message)
                metadata = source.read_sample(self.manifest, rows)
                metadata["import_fingerprint"] = compute_fingerprint(source, rows)
                metadata["import_sketch"] = compute_sketch(source, rows)
                filled_layers = source.get_layer_names(self.manifest)
            except GpumethError as error:
                metadata, filled_layers = {"error": str(error)}, []
            for name in rows.keys() - filled_layers:
                rows[name][:] = 0 if name == "flags" else np.nan
            return metadata

        return layers, self._map_items(read_source, range(len(sources)))

    @staticmethod
    def _select_device_layers(layers: RowArrays) -> RowArrays:
        return {name: values for name, values in layers.items() if not name.startswith("control")}

    def _compute_layers(self, layers: RowArrays) -> RowArrays:
        flags, beta_buffer = layers["flags"], None
        if is_on_host(flags) and "beta_raw" not in layers:
            beta_buffer = self._acquire_rows("beta_raw", len(flags))
        detection_results = assess_detection(layers, self.design, beta_buffer=beta_buffer)
        layers = layers | detection_results
        if self.normalizer and set(self.normalizer.config.input_layers) <= layers.keys():
            if self.normalizer.config.detection == TOTAL:
                del layers["rule"]  # checking it for another method would synchronize
            return detection_results | self.normalizer.normalize_imported(layers)
        return detection_results

    def _build_column_values(
        self,
        columns: np.ndarray,
        reasons: np.ndarray,
        sample_metadata: list[dict[str, str]],
        computed: RowArrays,
    ) -> dict[str, np.ndarray]:
        is_ok = reasons == ""
        text_columns = {
            name: np.array([metadata.get(name, "") for metadata in sample_metadata], object)
            for name in ("slide", "position", "scan_date", "import_fingerprint", "import_sketch")
        }
        # Values from the sample id or sample sheet take precedence over the IDAT header.
        for name, stored_values in self._sentrix_columns.items():
            text_columns[name] = np.where(
                stored_values[columns] != "", stored_values[columns], text_columns[name]
            )
        numeric_columns = {
            "probes_missing": len(self.manifest.probes) - computed["present"],
            "probes_undetected": computed["undetected"],
            "probes_few_beads": computed["few_beads"],
            **dict(zip(BACKGROUND_COLUMNS, computed["background"].T, strict=True)),
        }
        derived_layers = [
            name for name in self.store.metadata.layers if name not in IMPORTED_LAYERS
        ]
        return {
            "import_status": np.where(is_ok, OK, FAILED).astype(object),
            "import_reason": reasons,
            **text_columns,
            "detection_rule": np.where(
                is_ok, np.array(DETECTION_RULES, object)[computed["rule"]], ""
            ),
            **{name: np.where(is_ok, values, np.nan) for name, values in numeric_columns.items()},
            **{
                f"{name}_status": np.where(is_ok, PENDING, "").astype(object)
                for name in derived_layers
            },
        }


def is_portable(source: SampleSource) -> bool:
    """Return whether another process can read `source`.

    Tables and archive members are open only in the process that discovered them.
    """
    return source.data_type in (IDAT, "") and all(isinstance(file, Path) for file in source.files)


def log_missing_probes(samples: pd.DataFrame) -> None:
    """Log how many of the newly imported IDAT `samples` have missing probes."""
    idat_samples = samples[(samples["import_status"] == OK) & (samples["import_kind"] == IDAT)]
    if len(idat_samples) and (missing_counts := idat_samples["probes_missing"]).any():
        log.info(
            f"{int((missing_counts > 0).sum()):,} of the arrays have missing probes, stored as "
            f"NaN: at most {int(missing_counts.max()):,}, in {missing_counts.idxmax()}. See the "
            "column probes_missing."
        )
