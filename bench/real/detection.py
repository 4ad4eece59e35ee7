"""Detection rules, compared by the replicate error of the values that they mask."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

import gpumeth
from bench.real.arrays import find_autosomal_cpgs, has_code, select_signals
from bench.real.measures import compute_betas
from gpumeth.io.manifest.model import ProbeCode

_ERROR_THRESHOLD = 0.1


def _mask_by_gpumeth(data: xr.Dataset, detection: str) -> np.ndarray:
    betas = gpumeth.normalize(data, method="gmqn", detection=detection, device="cpu")["beta"]
    return (betas.isnull() & data["meth"].notnull() & data["unmeth"].notnull()).to_numpy()


def infer_switched_probes(data: xr.Dataset) -> np.ndarray:
    """Return SeSAMe's inference by its definition, as (type I probes, samples)."""
    is_type1 = has_code(data, ProbeCode.TYPE_I)
    in_band = np.stack([data[name].to_numpy()[is_type1] for name in ("meth", "unmeth")])
    out_of_band = np.stack([data[name].to_numpy() for name in ("oob_meth", "oob_unmeth")])
    is_stronger = out_of_band.max(axis=0) > in_band.max(axis=0)
    weaker = np.where(is_stronger, in_band, out_of_band)
    return is_stronger & (out_of_band.max(axis=0) >= np.nanquantile(weaker, 0.95, axis=(0, 1)))


def _mask_by_poobah_with_inference(data: xr.Dataset) -> np.ndarray:
    is_type1, is_switched = has_code(data, ProbeCode.TYPE_I), infer_switched_probes(data)
    signals = np.stack([data[name].to_numpy() for name in ("meth", "unmeth")])
    stored = np.stack([data[name].to_numpy() for name in ("oob_meth", "oob_unmeth")])
    out_of_band = np.where(is_switched, signals[:, is_type1], stored)
    signals[:, is_type1] = np.where(is_switched, stored, signals[:, is_type1])
    is_red = has_code(data, ProbeCode.RED)[is_type1, None] ^ is_switched
    green, red = (
        np.nanquantile(np.where(mask, out_of_band, np.nan), 0.95, axis=(0, 1))
        for mask in (is_red, ~is_red)
    )
    limits = np.stack([np.broadcast_to(limit, signals.shape[1:]) for limit in (green, red)])
    limits[:, is_type1] = np.where(is_red, red, green)
    return (signals < limits).all(axis=0)


def _mask_by_negative_controls(data: xr.Dataset) -> np.ndarray:
    """Return minfi's detection mask at p = 0.01."""
    is_negative, limits = data["control_type"].to_numpy() == "NEGATIVE", []
    for name in ("control_green", "control_red"):
        negatives = data[name].to_numpy()[is_negative]
        sd = stats.median_abs_deviation(negatives, scale="normal", nan_policy="omit")
        limits.append(np.nanmedian(negatives, axis=0) + stats.norm.isf(0.01) * sd)
    red_count = (2 * has_code(data, ProbeCode.RED) + has_code(data, ProbeCode.TYPE_II))[:, None]
    total = (data["meth"] + data["unmeth"]).to_numpy()
    return total <= red_count * limits[1] + (2 - red_count) * limits[0]


def compare_detection_rules(replicates: xr.Dataset) -> pd.DataFrame:
    """Return a row for each rule. An error is the distance from the other replicates' mean."""
    masks = {
        "total, IDAT files (default)": _mask_by_gpumeth(replicates, "total"),
        "total, signals alone (default)": _mask_by_gpumeth(select_signals(replicates), "total"),
        "pOOBAH": _mask_by_gpumeth(replicates, "poobah"),
        "pOOBAH, colours inferred": _mask_by_poobah_with_inference(replicates),
        "dim component": _mask_by_gpumeth(select_signals(replicates), "poobah"),
        "negative controls": _mask_by_negative_controls(replicates),
    }
    # noob does not shrink weak probes towards 0.5, which would make them seem to agree.
    betas = compute_betas(replicates, method="noob").to_numpy()
    errors = np.abs(betas - (betas.sum(axis=1, keepdims=True) - betas) / (betas.shape[1] - 1))
    is_compared = find_autosomal_cpgs(replicates) & np.isfinite(errors).all(axis=1)
    errors, is_on_y = errors[is_compared], replicates["probe_chromosome"].to_numpy() == "chrY"
    rows = {}
    for name, mask in masks.items():
        is_masked = mask[is_compared]
        rows[name] = {
            "masked": is_masked.mean(),
            "RMS error, masked": np.sqrt(np.mean(errors[is_masked] ** 2)),
            "RMS error, kept": np.sqrt(np.mean(errors[~is_masked] ** 2)),
            "masked with error over 0.1": np.mean(errors[is_masked] > _ERROR_THRESHOLD),
            "chrY masked": mask[is_on_y].mean(),
        }
    return pd.DataFrame(rows).T
