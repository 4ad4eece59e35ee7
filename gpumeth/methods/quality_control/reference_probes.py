"""Human CpGs whose typical methylation is known, by the number in their id."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

_DATA_DIRECTORY = Path(__file__).parent / "data"
_PROFILE_STRIDE = 7  # the profile has the CpGs whose number is a multiple of this


def parse_cpg_numbers(ids: pd.Index) -> np.ndarray:
    """Return 29 for cg00000029 and for cg00000029_TC21, and -1 for an id of another form."""
    text = pa.array(ids, pa.large_string())
    digits = compute.utf8_slice_codeunits(text, 2, 10)
    is_cpg = compute.and_(compute.starts_with(text, "cg"), compute.ascii_is_decimal(digits))
    return np.asarray(compute.if_else(is_cpg, digits, "-1").cast(pa.int32()))


@cache
def _load_profile() -> pd.Series:
    table = pd.read_csv(_DATA_DIRECTORY / "profile.csv.gz")
    betas = (table["decile"].to_numpy(np.float32) + 0.5) / 10
    return pd.Series(betas, table["step"].cumsum() * _PROFILE_STRIDE)


@cache
def _load_sex_probes() -> pd.Series:
    return pd.read_csv(_DATA_DIRECTORY / "sex_probes.csv.gz", index_col="cpg")["group"]


def find_profile_probes(cpg_numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `cpg_numbers` of the profile's CpGs, and their typical betas."""
    rows = np.flatnonzero(cpg_numbers % _PROFILE_STRIDE == 0)
    betas = _load_profile().reindex(cpg_numbers[rows]).to_numpy()
    return rows[~np.isnan(betas)], betas[~np.isnan(betas)]


def find_sex_probes(cpg_numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Return the indices in `cpg_numbers` of each group of sex_probes.csv.gz."""
    groups = _load_sex_probes()
    indices = groups.index.get_indexer(pd.Index(cpg_numbers))
    rows = np.flatnonzero(indices >= 0)
    names = groups.to_numpy()[indices[rows]]
    return {name: rows[names == name] for name in groups.unique()}
