"""`reference fit`: GMQN's two Gaussians for the median or mean array of a cohort."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpumeth.engine.devices import Device, RowArrays
from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, validate_choice
from gpumeth.io.manifest.model import ProbeCode, read_store_manifest
from gpumeth.methods.normalization.levels import estimate_levels
from gpumeth.methods.normalization.probe_groups import build_probe_design
from gpumeth.methods.normalization.reference import MixtureComponents, Reference
from gpumeth.store.reader import Store
from gpumeth.store.selection import select_samples
from gpumeth_kernels.arrays import Array, get_namespace, to_host
from gpumeth_kernels.gaussian_mixture import LOW_MEAN
from gpumeth_kernels.moments import compute_moments

_BYTES_PER_VALUE = 24


def _compute_medians(values: Array) -> Array:
    xp = get_namespace(values)
    sorted_values = xp.sort(values, axis=1)  # NaN sorts last
    count = compute_moments(values).n.astype(np.int64)[:, None]
    lower = xp.take_along_axis(sorted_values, xp.maximum(count - 1, 0) // 2, axis=1)
    upper = xp.take_along_axis(sorted_values, count // 2, axis=1)
    return (lower.astype(np.float64) + upper)[:, 0] / 2


_STATISTICS: dict[str, Callable[[Array], Array]] = {
    "median": _compute_medians,
    "mean": lambda values: compute_moments(values).mean,
}


class SignalSource(NamedTuple):
    read_layer: Callable[[str, np.ndarray], Array]  # a layer's rows, as (probes, samples)
    codes: np.ndarray
    sample_count: int


def create_store_signal_source(
    store: Store, where: str | None, include_failed: bool
) -> SignalSource:
    if "meth" not in store.layer_names:
        raise GpumethError(f"A reference is fitted to signals, and {store.path} has only betas.")
    columns = select_samples(store, "meth", where, include_failed=include_failed)

    def read_layer(layer: str, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(store.read_layer(layer, columns, rows).T)

    return SignalSource(read_layer, read_store_manifest(store).codes, len(columns))


def fit_reference(signals: SignalSource, statistic: str, engine: Engine) -> Reference:
    read_layer, codes, sample_count = signals
    engine.choose_device(sample_count, len(codes))
    summarize = _STATISTICS[validate_choice("--statistic", statistic, _STATISTICS)]
    type1_rows = np.flatnonzero(codes & ProbeCode.TYPE_I)
    summaries = {name: np.full((1, len(codes)), np.nan, np.float32) for name in ("meth", "unmeth")}

    def summarize_partition(rows: np.ndarray) -> tuple[np.ndarray, RowArrays]:
        partition = {name: read_layer(name, rows) for name in summaries}
        return rows, engine.device.apply_to_rows(
            lambda layers: {name: summarize(layers[name]) for name in layers}, partition
        )

    def on_result(result: tuple[np.ndarray, RowArrays]) -> None:
        for name, values in result[1].items():
            summaries[name][0, result[0]] = to_host(values)

    partitions = engine.split_partitions(type1_rows, _BYTES_PER_VALUE * sample_count)
    partition_bytes = _BYTES_PER_VALUE * sample_count * max(map(len, partitions), default=0)
    engine.run_tasks(
        "Summarizing probes",
        summarize_partition,
        partitions,
        partition_bytes=partition_bytes,
        on_result=on_result,
    )
    design = build_probe_design(codes, Device())
    with np.errstate(invalid="ignore", divide="ignore"):
        levels = estimate_levels(summaries["meth"], summaries["unmeth"], design)
    green, red = levels.green.fit, levels.red.fit
    if np.isnan(green).any() or np.isnan(red).any() or levels.is_uniform.any():
        raise GpumethError(
            "Cannot fit a reference: the type I signals of these samples do not separate into a "
            "background and a signal component. Select typical tissue samples with --where."
        )
    return Reference(*(MixtureComponents(*fit[0, LOW_MEAN:].tolist()) for fit in (green, red)))
