"""Measures of a normalization. `options` are those of `gpumeth.normalize`."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import gpumeth
from bench.real.arrays import (
    DATA_DIRECTORY,
    attenuate_red_channel,
    find_autosomal_cpgs,
    has_code,
    read_samples,
)
from gpumeth.io.manifest.model import ProbeCode

_BETA_MARGIN, _NEIGHBOUR_DISTANCE = 1e-4, 50
_NULL_RUN_COUNT, _NULL_CASE_COUNT = 100, 5


def compute_betas(data: xr.Dataset, **options: Any) -> pd.DataFrame:
    """Normalize with no masking, so that every method is measured on the same values."""
    return gpumeth.normalize(data, mask=False, device="cpu", **options)["beta"].to_pandas()


def to_m_values(betas: pd.DataFrame) -> pd.DataFrame:
    clipped = betas.astype(float).clip(_BETA_MARGIN, 1 - _BETA_MARGIN)
    return np.log2(clipped / (1 - clipped))


def find_reliable_probes(data: xr.Dataset) -> np.ndarray:
    """Return the mask of autosomal cg probes that are not missing or flagged in any array."""
    is_flagged = (data["flags"] > 0) | data["beta_raw"].isnull()
    return find_autosomal_cpgs(data) & ~is_flagged.any("sample").to_numpy()


def measure_noise(betas: pd.DataFrame) -> dict[str, float]:
    """Return the RMS difference between replicates over the SD of all values, on both scales."""
    noise = {}
    for scale, table in (("beta", betas.astype(float)), ("M", to_m_values(betas))):
        mean_squares = [((table[a] - table[b]) ** 2).mean() for a, b in combinations(table, 2)]
        noise[scale] = float(np.sqrt(np.mean(mean_squares)) / table.to_numpy().std())
    return noise


def measure_type_difference(data: xr.Dataset, betas: pd.DataFrame) -> float:
    """Return the mean absolute difference of adjacent type I and type II probes."""
    probes = pd.DataFrame(
        {
            "chromosome": data["probe_chromosome"].to_numpy(),
            "position": data["probe_position"].to_numpy(),
            "is_type2": has_code(data, ProbeCode.TYPE_II),
        }
    )[find_reliable_probes(data)].sort_values(["chromosome", "position"])
    previous = probes.shift()
    is_pair = (
        (probes["chromosome"] == previous["chromosome"])
        & (probes["position"] - previous["position"] < _NEIGHBOUR_DISTANCE)
        & (probes["is_type2"] != previous["is_type2"])
    )
    differences = betas.iloc[probes.index].diff()[is_pair.to_numpy()]
    return float(differences.abs().mean(axis=None))


def measure_dye_shift(data: xr.Dataset, **options: Any) -> pd.Series:
    """Return each array's mean shift of type II betas in 0.3 to 0.7 with 40% less red gain.

    Both versions are normalized together, so that a between-array method has one target.
    """
    ids = data.indexes["sample"]
    attenuated = attenuate_red_channel(data).assign_coords(sample=(ids + " cut").to_numpy())
    combined = xr.concat(
        [data.drop_vars(set(data.coords) - set(attenuated.coords)), attenuated],
        "sample",
        data_vars="minimal",
        coords="minimal",
        compat="override",
    )
    betas = compute_betas(combined, **options)
    before, after = betas[ids], betas[ids + " cut"].set_axis(ids, axis=1)
    is_type2 = has_code(data, ProbeCode.TYPE_II)[:, None] & (data["flags"].to_numpy() == 0)
    return (after - before).where(is_type2 & (before > 0.3) & (before < 0.7)).mean()


def measure_tumour_effects(data: xr.Dataset, **options: Any) -> dict[str, float]:
    """Return the mean absolute effect in three pairs of tumour and normal colon, on both scales."""
    samples = read_samples()
    paired = samples[samples["what"].str.endswith("(minfiData)")]
    data = data.sel(sample=paired.index.to_numpy())
    is_tumour = paired["what"].str.startswith("cancer")
    betas = compute_betas(data, **options)[find_reliable_probes(data)]
    return {
        scale: float(
            (table.loc[:, is_tumour].mean(axis=1) - table.loc[:, ~is_tumour].mean(axis=1))
            .abs()
            .mean()
        )
        for scale, table in (("beta", betas), ("M", to_m_values(betas)))
    }


def count_tissue_hits(data: xr.Dataset, betas: pd.DataFrame) -> int:
    """Return how many probes differ between placenta and cord blood at an FDR of 5%."""
    samples = data["tissue"].to_pandas().to_frame("tissue")
    results = gpumeth.ewas(betas, samples=samples, test="tissue", standard_error="model")
    return int((results["fdr"] < 0.05).sum())


def count_false_positive_runs(data: xr.Dataset, betas: pd.DataFrame) -> int:
    """Return how many of 100 random groups of 5 cord bloods differ from the rest at any probe."""
    cord_bloods = betas.loc[:, data["tissue"].to_numpy() != "placenta"]
    rng = np.random.default_rng(1)
    is_case = (np.arange(cord_bloods.shape[1]) < _NULL_CASE_COUNT).astype(int)
    names = [f"null_{index}" for index in range(_NULL_RUN_COUNT)]
    samples = pd.DataFrame({name: rng.permutation(is_case) for name in names}, cord_bloods.columns)
    results = gpumeth.ewas(cord_bloods, samples=samples, test=names, standard_error="model")
    return int(results.loc[results["fdr"] < 0.05, "test"].nunique())


def measure_titration(betas: pd.DataFrame) -> tuple[pd.DataFrame, float]:
    """Return the range of the median betas of each mixture, and the larger RMS between plates."""
    sheet = pd.read_csv(DATA_DIRECTORY / "idat/HM27_titration/samples.csv", index_col=0)
    medians = betas.median().groupby(sheet["SssI"]).agg(["min", "max"])
    pairs = (ids for ids in sheet.groupby("SssI").groups.values() if len(ids) == 2)
    return medians, max(float(np.sqrt(((betas[a] - betas[b]) ** 2).mean())) for a, b in pairs)
