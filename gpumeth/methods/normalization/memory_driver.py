"""Normalizing values that are already in memory, on the host or on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gpumeth.cohort.containers import convert_anndata_layers
from gpumeth.cohort.lazy_arrays import is_lazy, read_block, spill_dask_variable
from gpumeth.engine.devices import RowArrays
from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.manifest.control_beads import complete_controls
from gpumeth.io.manifest.model import ProbeCode
from gpumeth.io.manifest.resolver import ManifestResolver
from gpumeth.io.matrix.validation import BETA_RANGE
from gpumeth.methods.normalization import CONTROL_LAYERS, OUT_OF_BAND_LAYERS
from gpumeth.methods.normalization.config import DETECTION_LAYERS, NormalizationConfig
from gpumeth.methods.normalization.detection import assess_detection, encode_rules, is_other_method
from gpumeth.methods.normalization.driver import read_probe_annotation
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.reference_driver import SignalSource
from gpumeth.methods.normalization.requirements import check_requirements
from gpumeth.methods.normalization.target_driver import NO_TARGET, TargetFittingPass
from gpumeth.methods.normalization.transform import (
    estimate_bytes_per_array,
    normalize_partition,
    summarize_results,
)
from gpumeth.store.schema import (
    BACKGROUND_COLUMNS,
    CONTROL,
    FAILED,
    IMPORTED_LAYERS,
    PROBE,
    SAMPLE,
    TYPE1_PROBE,
)
from gpumeth.store.shards import choose_shard_width
from gpumeth.utils.identifiers import find_duplicates
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array, get_namespace, is_on_host
from gpumeth_kernels.moments import compute_moments

log = get_logger(__name__)

_PROBE_LAYERS = [name for name, spec in IMPORTED_LAYERS.items() if spec.axis == PROBE]
_ARRAYS_PER_GPU_BATCH = 512


@dataclass(frozen=True)
class InMemoryLayers:
    layers: dict[str, xr.Variable]  # with probe and sample dimensions; possibly lazy
    probes: pd.Index
    codes: np.ndarray
    samples: pd.Index
    background: np.ndarray
    rules: np.ndarray  # see `encode_rules`
    get_annotation: Callable[[str], np.ndarray | None]
    controls: pd.DataFrame

    def read_layer(self, name: str, probes: slice | np.ndarray, samples: slice) -> Array:
        return read_block(self.layers[name], probes, samples).T

    def spill_layers(self, names: Sequence[str], engine: Engine) -> "InMemoryLayers":
        """Return a copy with only the layers `names`, and any Dask arrays computed."""
        layers = {
            name: spill_dask_variable(self.layers[name], engine.memory_budget) for name in names
        }
        return replace(self, layers=layers)

    def choose_device(self, engine: Engine) -> None:
        is_on_gpu = not all(is_lazy(v) or is_on_host(v.data) for v in self.layers.values())
        engine.choose_device(len(self.samples), len(self.probes), is_on_gpu=is_on_gpu)

    def get_namespace(self, engine: Engine) -> ModuleType:
        modules = {
            get_namespace(self.read_layer(name, slice(1), slice(1)))
            for name in self.layers
            if name in _PROBE_LAYERS
        }
        if modules != {np} and modules != {engine.device.xp}:
            raise GpumethError("CuPy arrays need the GPU, and cannot be mixed with host arrays.")
        return modules.pop()


def _to_data_array(name: str, values: Any, probes: Sequence[str] | None) -> xr.DataArray:
    if isinstance(values, pd.Series):
        values = values.to_frame()
    if isinstance(values, pd.DataFrame):
        if not all(pd.api.types.is_numeric_dtype(dtype) for dtype in set(values.dtypes)):
            raise GpumethError(
                f"{name} must contain only numbers, with the probe ids as its index."
            )
        labels = {PROBE: values.index.rename(PROBE), SAMPLE: values.columns.rename(SAMPLE)}
        values = xr.DataArray(values.to_numpy(np.float32), labels, (PROBE, SAMPLE))
    elif not isinstance(values, xr.DataArray):
        if probes is None or getattr(values, "ndim", 0) != 2 or len(values) != len(probes):
            raise GpumethError(f"{name} must be (probes, samples), with its row ids in `probes`.")
        values = xr.DataArray(values, {PROBE: pd.Index(probes, name=PROBE)}, (PROBE, SAMPLE))
    if values.dims == (PROBE,):
        values = values.expand_dims(SAMPLE)
    if set(values.dims) != {PROBE, SAMPLE} or PROBE not in values.indexes:
        raise GpumethError(f"{name} must have the dimensions probe, with its ids, and sample.")
    if not pd.api.types.is_string_dtype(values.indexes[PROBE].dtype):
        raise GpumethError(f"The rows of {name} must be labelled with probe ids.")
    for axis, ids in values.indexes.items():
        if len(duplicate_ids := find_duplicates(ids)):
            raise GpumethError(f"{name} repeats {axis} ids: {format_list(duplicate_ids)}.")
    return values


def _align_auxiliary_layers(
    data: Mapping[str, Any], type1_ids: pd.Index, samples: pd.Index
) -> tuple[dict[str, xr.Variable], pd.DataFrame]:
    """Return the out-of-band and control layers, aligned by label, and the table of controls."""
    layers, controls = {}, pd.DataFrame()
    for names, axis in ((OUT_OF_BAND_LAYERS, TYPE1_PROBE), (CONTROL_LAYERS, CONTROL)):
        if not all(isinstance(data.get(name), xr.DataArray) for name in names):
            continue
        for name in names:
            values = data[name] if SAMPLE in data[name].dims else data[name].expand_dims(SAMPLE)
            if set(values.dims) != {axis, SAMPLE}:
                raise GpumethError(f"{name} must have the dimensions {axis} and sample.")
            row_ids = type1_ids if axis == TYPE1_PROBE else data[names[0]].get_index(axis)
            for dimension, ids in ((axis, row_ids), (SAMPLE, samples)):
                if not values.get_index(dimension).equals(ids):
                    values = values.reindex({dimension: ids.rename(dimension)})
            layers[name] = values.rename({axis: PROBE}).variable
        if axis == CONTROL:
            columns = [name for name in ("control_type", "control_name") if name in values.coords]
            controls = pd.DataFrame({name: values[name].to_numpy() for name in columns}, row_ids)
    return layers, complete_controls(controls)


def to_in_memory_layers(
    data: Any,
    probes: Sequence[str] | None,
    resolver: ManifestResolver,
    config: NormalizationConfig | None = None,
) -> InMemoryLayers:
    data = convert_anndata_layers(data)
    if isinstance(data, tuple) and len(data) == 2:
        data = {"meth": data[0], "unmeth": data[1]}
    elif not isinstance(data, Mapping):
        data = {"beta_raw": data}
    arrays = {
        name: _to_data_array(name, data[name], probes) for name in _PROBE_LAYERS if name in data
    }
    if ("meth" in arrays) != ("unmeth" in arrays) or not {"meth", "beta_raw"} & arrays.keys():
        raise GpumethError("The data must contain meth and unmeth, or beta_raw.")
    try:
        aligned = xr.align(*arrays.values(), join="inner", copy=False)
    except ValueError as error:
        raise GpumethError(f"The matrices cannot be aligned: {error}") from error
    first = aligned[0]
    if not first.size or any(array.size != first.size for array in arrays.values()):
        raise GpumethError(
            f"{format_list(arrays)} must have the same probes and samples, and must not be empty."
        )
    ids = first.indexes[PROBE]
    has_probe_codes = "probe_code" in first.coords and not resolver.user_manifests
    if has_probe_codes:
        codes = first["probe_code"].to_numpy()
    else:
        codes = resolver.get_probe_codes(ids, "the data")

    def get_annotation(name: str) -> np.ndarray | None:
        if name in first.coords:
            return first[name].to_numpy()
        return None if has_probe_codes else read_probe_annotation(resolver, ids, name)

    samples = first.get_index(SAMPLE)
    background_columns = {
        name: first[name].to_numpy() for name in BACKGROUND_COLUMNS if name in first.coords
    }
    background = pd.DataFrame(background_columns, samples).reindex(columns=list(BACKGROUND_COLUMNS))
    layers = {name: array.variable for name, array in zip(arrays, aligned, strict=True)}
    rule_names = first.coords.get("detection_rule", np.full(len(samples), ""))
    rules = encode_rules(np.broadcast_to(np.asarray(rule_names, object), len(samples)))
    controls = pd.DataFrame()
    if config and any(name in data for name in (*OUT_OF_BAND_LAYERS, *CONTROL_LAYERS)):
        type1_ids = ids[(codes & ProbeCode.TYPE_I) > 0]
        auxiliary_layers, controls = _align_auxiliary_layers(data, type1_ids, samples)
        layers |= auxiliary_layers
    return InMemoryLayers(
        layers,
        ids,
        codes,
        samples,
        background.to_numpy(np.float64),
        rules,
        get_annotation,
        controls,
    )


def _to_contiguous(name: str, values: Array) -> Array:
    return get_namespace(values).ascontiguousarray(values, dtype=IMPORTED_LAYERS[name].dtype)


def create_memory_signal_source(data: InMemoryLayers, engine: Engine) -> SignalSource:
    if "meth" not in data.layers:
        raise GpumethError("A reference is fitted to signals: pass (meth, unmeth).")
    data.choose_device(engine)
    data = data.spill_layers(("meth", "unmeth"), engine)
    data.get_namespace(engine)

    def read_layer(layer: str, rows: np.ndarray) -> Array:
        return _to_contiguous(layer, data.read_layer(layer, rows, slice(None)))

    return SignalSource(read_layer, data.codes, len(data.samples))


def normalize_in_memory(
    data: InMemoryLayers, config: NormalizationConfig, engine: Engine
) -> xr.Dataset:
    if "gmqn" in config.steps and "meth" not in data.layers:
        raise GpumethError('GMQN needs signals: pass (meth, unmeth), or use method="bmiq".')
    data.choose_device(engine)
    layout = PlatformLayout(
        lambda: data.probes, data.codes, engine.device, data.get_annotation, data.controls
    )
    check_requirements(config, data.layers, layout, "the data")
    has_detection = set(config.input_layers) <= data.layers.keys()
    requires_redetection = is_other_method(data.rules, config.detection).any()
    readable_layers = {*config.readable_layers, *(DETECTION_LAYERS if requires_redetection else ())}
    names = [name for name in data.layers if name in readable_layers or not has_detection]
    data = data.spill_layers(names, engine)
    design, xp = layout.design, data.get_namespace(engine)
    shape = (len(data.samples), len(data.probes))
    beta = xp.empty(shape, np.float32)
    summaries: list[pd.DataFrame] = []

    def transform_layers(
        transform: Callable[[RowArrays], RowArrays], layers: RowArrays
    ) -> RowArrays:
        if "beta_raw" in layers and "meth" not in layers:
            extent = compute_moments(layers["beta_raw"])
            if bool(((extent.minimum < BETA_RANGE[0]) | (extent.maximum > BETA_RANGE[1])).any()):
                raise GpumethError("The data are not betas: they are not between 0 and 1.")
        if not has_detection:
            template = layers["meth" if "meth" in layers else "beta_raw"]
            zero_flags = {"flags": get_namespace(template).zeros(template.shape, np.uint8)}
            assessment = assess_detection(zero_flags | layers, design, config.detection)
            layers = assessment | layers
            if "flags" not in data.layers:
                layers["rule"] = assessment["rule"]
        return transform(layers)

    def transform_partition(
        transform: Callable[[RowArrays], RowArrays], samples: range
    ) -> RowArrays:
        rows = slice(samples.start, samples.stop)
        layers = {
            name: _to_contiguous(name, data.read_layer(name, slice(None), rows).T) for name in names
        }
        layers |= {"background": data.background[rows], "rule": data.rules[rows]}
        device_layers = {name: xp.asarray(values) for name, values in layers.items()}
        return engine.device.apply_to_rows(partial(transform_layers, transform), device_layers)

    width = choose_shard_width(shape[1]) if xp is np else _ARRAYS_PER_GPU_BATCH
    partitions = [range(start, min(start + width, shape[0])) for start in range(0, shape[0], width)]

    def run_tasks(
        label: str, task: Callable[[range], Any], on_result: Callable[[Any], None], in_order: bool
    ) -> None:
        if xp is np:
            partition_bytes = estimate_bytes_per_array(shape[1]) * len(partitions[0])
            engine.run_tasks(
                label,
                task,
                partitions,
                partition_bytes=partition_bytes,
                on_result=on_result,
                in_order=in_order,
            )
        else:  # on the caller's thread, and so on the caller's stream
            for partition in partitions:
                on_result(task(partition))

    target = NO_TARGET
    if config.between_array_step:
        target_pass = TargetFittingPass(config, layout)
        summarize = partial(transform_partition, target_pass.compute_summaries)
        run_tasks("Fitting the target", summarize, target_pass.add_summaries, in_order=True)
        target = target_pass.compute_target()

    def process_partition(samples: range) -> pd.DataFrame:
        results = transform_partition(
            partial(normalize_partition, layout=layout, config=config, target=target), samples
        )
        beta[samples.start : samples.stop] = results["beta"]
        return pd.DataFrame(summarize_results(results), samples)

    run_tasks("Normalizing", process_partition, summaries.append, in_order=False)
    summary = pd.concat(summaries).sort_index()
    if len(failed_ids := data.samples[summary["status"] == FAILED]):
        count_text = format_count(len(failed_ids), "sample")
        log.warning(f"{count_text} failed (see beta_reason): {format_list(failed_ids)}.")
    coordinates: dict[str, Any] = {
        PROBE: data.probes,
        SAMPLE: data.samples,
        **{f"beta_{name}": (SAMPLE, column.to_numpy()) for name, column in summary.items()},
    }
    return xr.Dataset({"beta": ((PROBE, SAMPLE), beta.T, config.to_json())}, coordinates)
