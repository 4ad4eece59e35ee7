"""Helpers that several test modules share."""

import importlib.util
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.io.idat.codec import encode_idat, read_idat

ROOT = Path(__file__).parents[2]
SHARED_DIRECTORY = ROOT.parent / "shared"


def mark_exhaustive(*values):
    """Return test parameters that only `make test-exhaustive` runs."""
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def require_dependency(is_available, description):
    """Skip the test unless `is_available`. In CI, fail it instead."""
    if not is_available:
        if os.environ.get("CI"):
            pytest.fail(f"CI needs {description}")
        pytest.skip(f"needs {description}", allow_module_level=True)


def require_cupy():
    require_dependency(importlib.util.find_spec("cupy"), "CuPy (the nvrtc extra)")


def read_table(path):
    return pd.read_csv(path, index_col=0)


def read_layer(store, name="beta"):
    return gpumeth.open(store)[name].to_pandas()


def assert_same_values(actual, expected):
    """Assert exact equality in the rows and columns of `expected`."""
    aligned = actual.loc[expected.index, expected.columns]
    np.testing.assert_array_equal(aligned.to_numpy(np.float32), expected.to_numpy(np.float32))


def write_idat(path, idat):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_idat(idat, np.zeros(len(idat.means))))


def edit_idat(path, **changes):
    """Each change is a new value, or a function of the old one."""
    idat = read_idat(path)
    new_values = {
        name: change(getattr(idat, name)) if callable(change) else change
        for name, change in changes.items()
    }
    write_idat(path, replace(idat, **new_values))


def snapshot_files(directory):
    """Return each file's content, except for the lease, which every writer renews."""
    files = (
        path for path in directory.rglob("*") if path.is_file() and path.parent.name != "leases"
    )
    return {path: path.read_bytes() for path in files}


def assert_same_stores(actual, expected, atol=0):
    """Compare every layer and sample column."""
    actual_data, expected_data = gpumeth.open(actual), gpumeth.open(expected)
    assert set(actual_data.data_vars) == set(expected_data.data_vars)
    for name in expected_data.data_vars:
        np.testing.assert_allclose(
            actual_data[name], expected_data[name], rtol=0, atol=atol, err_msg=name
        )
    tables = [gpumeth.samples(store) for store in (actual, expected)]
    pd.testing.assert_frame_equal(*tables, check_like=True)
    assert gpumeth.verify(actual).empty


def to_m_values(betas):
    betas = betas.astype(float)
    return np.log2(betas / (1 - betas))


def to_betas(m):
    return 1 / (1 + 2.0**-m)


def compute_canonical_correlations(first, second):
    bases = (np.linalg.qr(np.asarray(x) - np.asarray(x).mean(axis=0))[0] for x in (first, second))
    return np.linalg.svd(next(bases).T @ next(bases))[1]


_SBATCH_SCRIPT = """#!/bin/bash
echo "$@" >> submitted
script=${@: -1}
for SLURM_ARRAY_TASK_ID in $(seq "$(sed -n 's/.*--array=1-//p' "$script" | grep . || echo 1)"); do
  SLURM_ARRAY_TASK_ID=$SLURM_ARRAY_TASK_ID bash "$script" >&2 || exit
done
echo "$(wc -l < submitted);cluster"
"""


def install_fake_sbatch(directory, monkeypatch):
    """Install an `sbatch` that runs each job immediately and logs its arguments to `submitted`."""
    (directory / "sbatch").write_text(_SBATCH_SCRIPT)
    (directory / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
