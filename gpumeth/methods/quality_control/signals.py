"""Signal metrics: intensity, dye bias, X and Y, and detection against negative controls."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.engine.devices import Device, RowArrays
from gpumeth.io.manifest.model import ProbeCode
from gpumeth_kernels.arrays import Array, count_true, get_namespace
from gpumeth_kernels.detection import compute_fraction_above
from gpumeth_kernels.lookup import take_columns

# The median of this many evenly spaced probes is within about 1% of the median of all.
_MAX_MEDIAN_COUNT = 4096
_MIN_MEDIAN_COUNTS = {"intensity": 20, "green": 20, "red": 20, "x": 20, "y": 3}
_MIN_NEGATIVE_COUNT = 10
_MAD_TO_SD = 1.4826
_Z_THRESHOLD = 2.3263478740408408


@dataclass(frozen=True)
class ProbeSets:
    median_columns: RowArrays  # the columns of each median that the store has enough probes for
    design_groups: Array | None  # 1 for type I green, 2 for type I red, 3 for type II; 0 on Y
    y_rows: np.ndarray  # absent in females, so excluded from the detection rate


def select_probe_sets(
    probes: pd.DataFrame, on_x: np.ndarray, on_y: np.ndarray, y_specific: np.ndarray, device: Device
) -> ProbeSets:
    """Return the probe sets. `y_specific` masks the probes that bind only chromosome Y."""
    codes = probes.reindex(columns=["probe_code"], fill_value=0)["probe_code"].to_numpy()
    green, red, type2 = (
        (codes & bit) > 0 for bit in (ProbeCode.GREEN, ProbeCode.RED, ProbeCode.TYPE_II)
    )
    masks = {"intensity": ~on_x & ~on_y, "green": green & ~on_x & ~on_y, "red": red & ~on_x & ~on_y}
    # The 27K array has no type II probes, and its few Y probes have equal signals in both sexes.
    if type2.any() and on_x.any():
        masks |= {"x": on_x, "y": y_specific}
    median_columns = {}
    for name, mask in masks.items():
        indices = np.flatnonzero(mask & probes["probe_imported"].to_numpy())
        if len(indices) >= _MIN_MEDIAN_COUNTS[name]:
            subsample = indices[:: -(-len(indices) // _MAX_MEDIAN_COUNT)]
            median_columns[name] = device.upload_constant(subsample.astype(np.int32))
    groups = (green * np.uint8(1) | red * np.uint8(2) | type2 * np.uint8(3)) * ~on_y
    design_groups = device.upload_constant(groups) if codes.any() else None
    return ProbeSets(median_columns, design_groups, np.flatnonzero(on_y))


def compute_medians(values: Array, min_count: int) -> Array:
    """Return the median of each row's values that are present; NaN with under `min_count`."""
    xp = get_namespace(values)
    is_missing = xp.isnan(values)
    sorted_values = xp.sort(xp.where(is_missing, np.float32(np.inf), values), axis=1)
    count, rows = values.shape[1] - count_true(is_missing), xp.arange(len(values))
    middle = sorted_values[rows, xp.maximum(count - 1, 0) // 2] + sorted_values[rows, count // 2]
    return xp.where(count >= min_count, middle.astype(np.float64) / 2, np.nan)


def compute_signal_metrics(meth: Array, unmeth: Array, probe_sets: ProbeSets) -> RowArrays:
    """Return the metrics of M + U, from signals of shape (arrays, probes)."""
    xp = get_namespace(meth)
    medians = {
        name: compute_medians(
            take_columns(columns, meth) + take_columns(columns, unmeth), _MIN_MEDIAN_COUNTS[name]
        )
        for name, columns in probe_sets.median_columns.items()
    }
    metrics: RowArrays = {
        name: medians[name] for name in ("intensity", "x", "y") if name in medians
    }
    if "red" in medians and "green" in medians:
        metrics["dye_bias"] = medians["red"] / xp.maximum(medians["green"], 1)
    return metrics


def compute_detection_rate(
    meth: Array, unmeth: Array, green: Array, red: Array, probe_sets: ProbeSets
) -> Array:
    """Return the fraction of probes with p < 0.01 against the negative controls `green`, `red`.

    As in minfi, M + U is compared with a normal whose mean and SD are the sums of the medians
    and of the MADs of the two signals' colours.
    """
    xp, limits = get_namespace(meth), []
    for negatives in (green, red):
        centre = compute_medians(negatives, _MIN_NEGATIVE_COUNT)
        deviations = xp.abs(negatives - centre.astype(np.float32)[:, None])
        sd = _MAD_TO_SD * compute_medians(deviations, _MIN_NEGATIVE_COUNT)
        limits.append((centre + _Z_THRESHOLD * sd).astype(np.float32))
    design_limits = xp.stack([2 * limits[0], 2 * limits[1], limits[0] + limits[1]], axis=1)
    rate = compute_fraction_above(meth, unmeth, probe_sets.design_groups, design_limits)
    return xp.where(xp.isnan(design_limits[:, 2]), np.nan, rate)
