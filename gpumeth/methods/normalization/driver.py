"""Building a normalized layer of a store, or adding its missing samples."""

import shlex
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from gpumeth.engine.buffer_pool import BufferPool
from gpumeth.engine.devices import Device, Gpu, RowArrays
from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count
from gpumeth.io.manifest.control_beads import complete_controls
from gpumeth.io.manifest.model import Manifest, has_design
from gpumeth.io.manifest.resolver import ManifestResolver
from gpumeth.io.matrix.signal_swap import detect_signal_swap, format_swap_message
from gpumeth.methods.normalization import OUT_OF_BAND_LAYERS
from gpumeth.methods.normalization.config import (
    DETECTION_LAYERS,
    NormalizationConfig,
    NormalizationRequest,
    format_differences,
    format_rebuild_hint,
)
from gpumeth.methods.normalization.detection import assess_detection, encode_rules, is_other_method
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.requirements import check_requirements
from gpumeth.methods.normalization.target_driver import (
    NO_TARGET,
    TargetFittingPass,
    TooFewArraysError,
    drop_unused_targets,
    load_or_fit_target,
)
from gpumeth.methods.normalization.transform import (
    estimate_bytes_per_array,
    get_summary_names,
    normalize_partition,
    summarize_results,
)
from gpumeth.store.derived_layers import add_derived_layer, check_layer_name
from gpumeth.store.qc_status import match_qc_status
from gpumeth.store.reader import Store
from gpumeth.store.repair import find_corrupt_columns, reset_columns
from gpumeth.store.schema import (
    BACKGROUND_COLUMNS,
    CONTROL,
    FAILED,
    OK,
    PENDING,
    PROBE,
    SKIPPED,
    STAGED_PREFIX,
)
from gpumeth.store.staging import PartitionResult, StagingStore
from gpumeth.store.status_table import PRESENT, build_status_table
from gpumeth.store.vectors import read_vector
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_GPU_PARTITION_ARRAY_COUNT = 128
# Enough concurrent tasks to read and write while the GPU computes.
_GPU_TASK_COUNT = 8


def resolve_layer_config(
    store: Store, name: str, options: NormalizationRequest, *, overwrite: bool
) -> NormalizationConfig:
    """Return the layer's configuration with `options` applied. A change requires `overwrite`.

    An interrupted rebuild resumes without `overwrite`, and supplies the unspecified options.
    """
    layers = store.metadata.layers
    keys = [key for key in (STAGED_PREFIX + name, name) if key in layers]
    existing = [NormalizationConfig.from_json(layers[key].provenance) for key in keys]
    config = options.resolve_config(existing[0] if existing else None)
    if config in existing or overwrite or not store.get_coverage(name).any():
        return config
    if differences := format_differences(existing[-1], config):
        raise GpumethError(
            f"Layer {name} of {store.path} was made with {differences}, and these options would "
            "change all its values. Omit the options that differ to extend the layer, "
            "use --overwrite to replace it, or keep both with "
            f"`gpumeth normalize {shlex.quote(str(store.path))} --out NAME` and those options."
        )
    return existing[-1]


class Normalizer:
    """The task functions that compute a normalized layer."""

    def __init__(
        self, store: StagingStore, layer: str, config: NormalizationConfig, layout: PlatformLayout
    ) -> None:
        self._store, self.layer, self.config, self._layout = store, layer, config, layout
        self._design = layout.design

    def normalize_imported(self, layers: RowArrays) -> RowArrays:
        """Normalize during an import. Return {} if a target or a missing layer is required."""
        # The layers of an import include the out-of-band signals, if there are any.
        required_layers = set(self.config.readable_layers) - set(OUT_OF_BAND_LAYERS)
        if self.config.between_array_step or not required_layers <= layers.keys():
            return {}
        return normalize_partition(layers, self._layout, self.config, NO_TARGET)

    def stage_results(
        self, result: PartitionResult, computed: RowArrays, is_imported: np.ndarray
    ) -> None:
        """Stage the betas and summaries of the partition's `is_imported` rows."""
        summary = summarize_results(computed)
        is_ok = is_imported & (summary["status"] == OK)
        for name, values in summary.items():
            fill_value = "" if values.dtype == object else np.nan
            result.column_values[f"{self.layer}_{name}"] = np.where(is_imported, values, fill_value)
        result.shards += self._store.stage_shards(
            self.layer, result.columns, computed["beta"], is_ok
        )

    def _bind_stored_layers(
        self, transform: Callable[[RowArrays], RowArrays]
    ) -> Callable[[np.ndarray], RowArrays]:
        """Return a function that reads a partition's columns and applies `transform`."""
        store, device, stored_layers = self._store, self._layout.device, self._store.metadata.layers
        # Detection from signals needs the probe design, which an import without a manifest omits.
        requires_detection = "meth" in self.config.input_layers and not has_design(store)
        names = [*self.config.readable_layers, *(["detection_p"] if requires_detection else [])]
        summaries = store.samples.reindex(columns=[*BACKGROUND_COLUMNS, "detection_rule"])
        rules = encode_rules(summaries.pop("detection_rule").to_numpy(object))
        background, detection = summaries.to_numpy(np.float64), self.config.detection
        pools = {name: BufferPool() for name in stored_layers}

        def transform_layers(layers: RowArrays) -> RowArrays:
            if requires_detection:
                layers = layers | assess_detection(layers, self._design, detection)
            return transform(layers)

        def read_layer(name: str, columns: np.ndarray) -> np.ndarray:
            layer = stored_layers[name]
            buffer = pools[name].acquire_array(device, (len(columns), layer.length), layer.dtype)
            return store.read_layer(name, columns, out=buffer)

        def process_partition(columns: np.ndarray) -> RowArrays:
            layers, required_layers = {"background": background[columns]}, set(names)
            if is_other_method(rules[columns], detection).any():
                layers["rule"] = rules[columns]
                required_layers.update(DETECTION_LAYERS)
            for name in required_layers & stored_layers.keys():
                layers[name] = read_layer(name, columns)
            return device.apply_to_rows(transform_layers, layers)

        return process_partition

    def create_task(self, target: np.ndarray) -> Callable[[np.ndarray], PartitionResult]:
        """Return the task function that normalizes columns that are already imported."""
        normalize_columns = self._bind_stored_layers(
            partial(normalize_partition, layout=self._layout, config=self.config, target=target)
        )

        def process_partition(columns: np.ndarray) -> PartitionResult:
            result = PartitionResult(columns, {})
            self.stage_results(result, normalize_columns(columns), np.ones(len(columns), bool))
            return result

        return process_partition


class NormalizedLayerBuilder(Normalizer):
    """The builder of a layer. A rebuild is staged, and replaces the old layer once complete."""

    def __init__(
        self,
        writer: StoreWriter,
        name: str,
        config: NormalizationConfig,
        layout: PlatformLayout,
        *,
        refit: bool = False,
    ) -> None:
        self._writer, layers = writer, writer.metadata.layers
        has_same_config = {
            key: NormalizationConfig.from_json(layers[key].provenance) == config
            for key in (name, STAGED_PREFIX + name)
            if key in layers
        }
        if refit and name in has_same_config:
            has_same_config[name] = False
        if has_same_config.get(STAGED_PREFIX + name) is False:
            writer.drop_layer(STAGED_PREFIX + name)
            writer.commit()
            writer.delete_orphaned_chunks()
        self.name = name
        layer = name if has_same_config.get(name, True) else STAGED_PREFIX + name
        super().__init__(writer, layer, config, layout)
        if self.layer != name and not refit:
            log.warning(f"Layer {name} was made with other options, and will be replaced.")
        if self.layer not in writer.metadata.layers:
            self._add_layer()
        map_text = f", {config.gmqn_map} map" if config.gmqn_map else ""
        log.info(f"Layer {name}: {config.method}{map_text}")
        if hint := format_rebuild_hint(writer.path, name, config):
            log.warning(hint)

    def reset_corrupt_shards(self, engine: Engine, *, verify_all: bool = False) -> None:
        """Mark the samples of corrupt shards as pending, for `normalize_pending` to recompute."""
        writer = self._writer
        columns = find_corrupt_columns(writer, self.layer, engine, verify_all=verify_all)
        for name in self.config.input_layers:
            if not writer.get_coverage(name)[columns].all():  # as after merging two platforms
                raise GpumethError(
                    f"Layer {self.name} of {writer.path} has corrupt shards, and their input "
                    f"{name} is not in the store. Restore the files that `gpumeth verify` lists."
                )
        reset_columns(writer, self.layer, columns)

    def _add_layer(self) -> None:
        writer = self._writer
        provenance = self.config.to_json() | {
            "inputs": {"layers": self.config.input_layers, "columns": []},
            "command": f"gpumeth normalize STORE --out {self.name}",
        }
        add_derived_layer(writer, self.layer, provenance, get_summary_names(self.config))
        imported_columns = np.flatnonzero(writer.samples["import_status"] == OK)
        writer.set_column_values(f"{self.layer}_status", imported_columns, PENDING)

    def _skip_missing_inputs(self, is_requested: np.ndarray) -> np.ndarray:
        """Skip requested samples with missing input layers. Return the mask of complete ones."""
        writer, required_layers = self._writer, self.config.input_layers
        method = "GMQN" if "gmqn" in self.config.steps else self.config.method
        has_first = writer.get_coverage(required_layers[0])
        has_all = np.all([writer.get_coverage(name) for name in required_layers], axis=0)
        for is_missing, input_type, requirement in (
            (~has_first, "betas", "signals"),
            (has_first & ~has_all, "signal tables", "IDAT files"),
        ):
            if len(skipped := np.flatnonzero(is_requested & is_missing)):
                reason = f"It was imported as {input_type}, and {method} needs {requirement}."
                writer.set_column_values(f"{self.layer}_status", skipped, SKIPPED)
                writer.set_column_values(f"{self.layer}_reason", skipped, reason)
                log.warning(
                    f"{method} needs {requirement}, so layer {self.name} skips "
                    f"{format_count(len(skipped), 'sample')} imported as {input_type}. "
                    "Their values are in layer beta_raw."
                )
        writer.commit()
        return has_all

    def _fit_target(self, engine: Engine, has_inputs: np.ndarray) -> np.ndarray:
        writer, target_pass = self._writer, TargetFittingPass(self.config, self._layout)
        is_failed = match_qc_status(writer.samples, FAILED)
        is_excluded = writer.samples["excluded"].to_numpy() | is_failed
        columns = np.flatnonzero(has_inputs & ~is_excluded)
        partitions, partition_bytes = plan_partitions(writer, engine, columns, spans_shards=True)
        engine.run_tasks(
            "Fitting the target",
            self._bind_stored_layers(target_pass.compute_summaries),
            partitions,
            partition_bytes=partition_bytes,
            on_result=target_pass.add_summaries,
            in_order=True,
        )
        try:
            return target_pass.compute_target()
        except TooFewArraysError:
            writer.drop_layer(self.layer)  # other commands would otherwise read the empty layer
            writer.commit()
            raise

    def normalize_pending(self, engine: Engine, retry_mask: np.ndarray) -> np.ndarray:
        """Normalize pending samples, and failed ones in `retry_mask`. Return their columns."""
        writer, table = self._writer, self._writer.samples
        status = table[f"{self.layer}_status"]
        is_requested = (
            (status == PENDING) | ((status == FAILED) & retry_mask & ~table["excluded"])
        ).to_numpy()
        has_first_input = writer.get_coverage(self.config.input_layers[0])
        writer.check_disk_space(4 * writer.n_probes, np.flatnonzero(is_requested & has_first_input))
        has_inputs = self._skip_missing_inputs(is_requested)
        target = NO_TARGET
        if self.config.between_array_step and (is_requested & has_inputs).any():
            target = load_or_fit_target(
                writer, self.layer, partial(self._fit_target, engine, has_inputs)
            )
        columns = np.flatnonzero(is_requested & has_inputs)
        task_function = self.create_task(target)
        run_partitions("Normalizing", writer, engine, task_function, columns, spans_shards=True)
        if self.layer != self.name:
            writer.promote_layer(self.layer)
        drop_unused_targets(writer)
        if is_requested.any():
            details = self.config.to_json()
            writer.append_history(
                "normalize", layer=self.name, samples=int(is_requested.sum()), **details
            )
        writer.commit()
        return np.flatnonzero(is_requested)


def estimate_partition_bytes(store: StagingStore, partitions: list[np.ndarray]) -> int:
    return estimate_bytes_per_array(store.n_probes) * max(map(len, partitions), default=0)


def plan_partitions(
    store: StagingStore, engine: Engine, columns: np.ndarray, *, spans_shards: bool
) -> tuple[list[np.ndarray], int]:
    """Return the partitions of `columns`, and the bytes of `--memory` that each one reserves.

    A partition is one shard, or with `spans_shards` on a GPU, as many as amortize its launches.
    """
    shards = store.partition_by_shard(columns)
    shard_bytes = estimate_partition_bytes(store, shards)
    if not (spans_shards and shards and isinstance(engine.device, Gpu)):
        return shards, shard_bytes
    budget = min(engine.memory_budget, engine.device.get_available_memory(engine.memory_budget))
    task_count = min(engine.worker_count, _GPU_TASK_COUNT)
    task_bytes = engine.task_memory if engine.cluster else budget // task_count
    # The first partition runs alone, so there are two for each of the concurrent tasks.
    min_partition_count = 2 * task_count if task_count > 1 else 1
    limits = (
        _GPU_PARTITION_ARRAY_COUNT // store.shard_width,
        task_bytes // shard_bytes,
        len(shards) // min_partition_count,
    )
    partitions = store.partition_by_shard(columns, max(min(limits), 1))
    partition_bytes = estimate_partition_bytes(store, partitions)
    # A larger reservation limits the concurrent tasks to those that also fit on the device.
    reserved_bytes = engine.memory_budget // max(budget // partition_bytes, 1)
    return partitions, max(partition_bytes, reserved_bytes)


def run_partitions(
    label: str,
    writer: StoreWriter,
    engine: Engine,
    task_function: Callable[[np.ndarray], PartitionResult],
    columns: np.ndarray,
    *,
    spans_shards: bool = False,
) -> None:
    """Run and commit the tasks. With `spans_shards`, `task_function` must accept several shards."""
    partitions, partition_bytes = plan_partitions(
        writer, engine, columns, spans_shards=spans_shards
    )
    with writer.commit_in_background() as on_result:
        engine.run_tasks(
            label, task_function, partitions, partition_bytes=partition_bytes, on_result=on_result
        )


def log_linear_fallback(writer: StoreWriter, name: str, columns: np.ndarray) -> None:
    maps = writer.samples.iloc[columns].get(f"{name}_map")
    if maps is None:
        return
    if array_count := int(maps.isin(["line", "scale"]).sum()):
        log.warning(
            f"In {format_count(array_count, 'array')} the low signals are not background, as when "
            f"most sites are partly methylated. A linear map is used instead; see {name}_map."
        )
    if array_count := int((maps == "affine-uniform").sum()):
        log.warning(
            f"In {format_count(array_count, 'array')} all sites are methylated to a similar "
            f"degree, as in a titration standard. BMIQ does not apply to them; see {name}_map."
        )


def load_platform_layout(
    store: Store,
    manifest: Manifest | None,
    device: Device,
    resolver: ManifestResolver | None = None,
) -> PlatformLayout:
    """Return the layout of `manifest`, or if it is None, of the design in `store`.

    Annotation that is not in `store` is read through `resolver`.
    """

    def get_probe_ids() -> pd.Index:
        return store.read_axis(PROBE, []).index

    def get_annotation(name: str) -> np.ndarray | None:
        if any((vector.axis, vector.name) == (PROBE, name) for vector in store.metadata.vectors):
            return read_vector(store.path, store.metadata.get_vector(PROBE, name))
        if resolver and (resolver.user_manifests or not has_design(store)):
            return read_probe_annotation(resolver, get_probe_ids(), name)
        return None

    if manifest:
        codes, controls = manifest.codes, manifest.controls
    else:
        codes = read_vector(store.path, store.metadata.get_vector(PROBE, "probe_code"))
        controls = complete_controls(store.read_axis(CONTROL))
    return PlatformLayout(get_probe_ids, codes, device, get_annotation, controls)


def read_probe_annotation(
    resolver: ManifestResolver, ids: pd.Index, name: str
) -> np.ndarray | None:
    probes = resolver.resolve_probe_ids(ids, "the data").probes
    return probes[name].reindex(ids).to_numpy() if name in probes else None


def _resolve_design_manifest(writer: StoreWriter, resolver: ManifestResolver) -> Manifest:
    """Return the manifest for a store that was imported without one."""
    manifest = resolver.build_subset_manifest(writer.read_axis(PROBE, []).index, writer.path)
    # An import without a manifest cannot check for swapped M and U signals.
    signal_columns = np.flatnonzero(writer.get_coverage("meth"))
    files = writer.samples["import_file"].to_numpy()[signal_columns]
    for file, columns in pd.Series(signal_columns).groupby(files):
        subset = columns.to_numpy()[:: max(len(columns) // 5, 1)]
        meth, unmeth = (writer.read_layer(name, subset) for name in ("meth", "unmeth"))
        if evidence := detect_signal_swap(manifest, list(zip(meth, unmeth, strict=True))):
            hint = "Import it into a new store, with its manifest."
            raise GpumethError(f"{format_swap_message(str(file), evidence)} {hint}")
    return manifest


def plan_normalization(
    writer: StoreWriter,
    name: str,
    options: NormalizationRequest,
    resolver: ManifestResolver,
    engine: Engine,
    *,
    refit: bool = False,
    overwrite: bool = False,
    repair: bool = False,
    for_job_array: bool = False,
) -> NormalizedLayerBuilder:
    """Validate `options` and return the layer's builder.

    With `for_job_array`, the samples need not be imported yet.
    """
    check_layer_name(writer, name, corrected=False)
    config = resolve_layer_config(writer, name, options, overwrite=True)
    available_layers = [
        layer
        for layer in writer.metadata.layers
        if for_job_array or writer.get_coverage(layer).any()
    ]
    if "beta_raw" not in available_layers:
        raise GpumethError(
            f"{writer.path} has no imported sample. `gpumeth info` lists the causes."
        )
    if refit and not config.between_array_step:
        raise GpumethError(f"--refit fits a new target, and {config.method} has none.")
    if "gmqn" in config.steps and "meth" not in available_layers:
        raise GpumethError(
            f"GMQN needs methylated and unmethylated signals, and {writer.path} has only betas. "
            "Use --method bmiq, or import the IDAT files or signal tables."
        )
    manifest = None if has_design(writer) else _resolve_design_manifest(writer, resolver)
    is_done = writer.get_coverage(name) & (not (overwrite or refit))
    engine.choose_device(int((~is_done).sum()), writer.n_probes)
    layout = load_platform_layout(writer, manifest, engine.device, resolver)
    check_requirements(config, available_layers, layout, writer.path)
    # Checked last, so that the command that its error suggests will succeed.
    resolve_layer_config(writer, name, options, overwrite=overwrite)
    builder = NormalizedLayerBuilder(writer, name, config, layout, refit=refit)
    builder.reset_corrupt_shards(engine, verify_all=repair)
    return builder


def normalize_store(
    writer: StoreWriter, builder: NormalizedLayerBuilder, engine: Engine
) -> pd.DataFrame:
    name = builder.name
    columns = builder.normalize_pending(engine, retry_mask=np.ones(len(writer.samples), bool))
    log_linear_fallback(writer, name, columns)
    table = writer.samples
    status = table[f"{name}_status"].where(np.isin(np.arange(len(table)), columns), PRESENT)
    status = status.mask(table[f"{name}_status"] == SKIPPED, SKIPPED)
    rows = zip(table.index, status, table[f"{name}_reason"], strict=True)
    return build_status_table(writer.path, rows)[(table["import_status"] == OK).to_numpy()]
