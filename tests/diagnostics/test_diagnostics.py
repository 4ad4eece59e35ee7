"""`doctor`, compiled kernels on disk, and the logic of `make gpu-check`."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import gpumeth
from bench import gpu_check
from gpumeth.diagnostics import environment
from gpumeth.diagnostics.smoke_cases import SmokeTestSuite
from gpumeth.engine import devices
from gpumeth_kernels import cache
from gpumeth_kernels.dsl import KERNELS
from support import ROOT


def _mock_environment(monkeypatch, driver_version, packages):
    monkeypatch.setattr(environment, "get_driver_cuda_version", lambda: driver_version)
    monkeypatch.setattr(
        environment, "_get_package_versions", lambda: dict.fromkeys(packages, "1.0")
    )
    monkeypatch.setattr(environment, "open_gpu", lambda: "no kernel ran")


@pytest.mark.parametrize(
    ("driver_version", "packages", "check_name", "expected_status", "expected_hint"),
    [
        (None, [], "driver", "absent", "install NVIDIA's driver"),
        (None, [], "dask-jobqueue", "absent", "gpumeth[cluster]"),
        (None, ["cupy-cuda13x"], "CUDA", "absent", ""),
        ((11, 8), [], "driver", "problem", "CUDA 12"),
        ((12, 4), [], "CuPy", "absent", "gpumeth[cuda12]"),
        ((14, 0), [], "CuPy", "absent", "gpumeth[cuda13]"),
        ((12, 4), ["cupy-cuda13x"], "CUDA", "problem", "gpumeth[cuda12]"),
        ((13, 0), ["cupy-cuda12x", "cupy-cuda13x"], "CuPy", "problem", "install one"),
        ((13, 0), ["cuml-cu13"], "cuML", "ok", ""),
    ],
)
def test_doctor_reports_status_and_install_hint(
    driver_version, packages, check_name, expected_status, expected_hint, monkeypatch
):
    _mock_environment(monkeypatch, driver_version, packages)
    row = gpumeth.doctor().loc[check_name]
    assert row["status"] == expected_status
    if expected_hint:
        assert expected_hint in row["advice"]
    else:
        assert row["advice"] == ""


def test_doctor_exits_nonzero_only_on_problem_status(cli, study, empty_cache, monkeypatch):
    _mock_environment(monkeypatch, None, [])
    assert cli("doctor").code == 0 and not empty_cache.exists()
    platform = gpumeth.add_manifest(study.manifest)
    assert gpumeth.doctor().loc["manifests", "found"] == platform
    next(empty_cache.rglob("manifest.csv")).unlink()
    assert "need attention: manifests" in cli("doctor").err
    monkeypatch.setenv("GPUMETH_CACHE", str(study.sheet / "below_a_file"))
    result = cli("doctor")
    assert result.code == 2 and "set GPUMETH_CACHE" in result.out
    assert "--compile as well" in cli("doctor", "--portable").err


@pytest.mark.slow
def test_portable_kernels_load_from_read_only_cache(tmp_path):
    if "x86-64-v3" not in cache.get_host_cpu_levels():
        pytest.skip("needs AVX2")
    package_directory = tmp_path / "gpumeth_kernels"
    shutil.copytree(
        ROOT / "kernels/gpumeth_kernels", package_directory, ignore=lambda *_: ["__pycache__"]
    )
    program = (
        "import logging, numpy; logging.basicConfig(level='INFO');"
        "from gpumeth_kernels.moments import compute_moments;"
        "assert compute_moments(numpy.float32([[1, 2, 6]])).mean == 3"
    )

    def triggers_compilation(setup_code="", **env_overrides):
        default_env = {"NUMBA_CACHE_DIR": "", "GPUMETH_CACHE": str(tmp_path / "user")}
        result = subprocess.run(
            [sys.executable, "-c", setup_code + program],
            cwd=tmp_path,
            env=os.environ | default_env | env_overrides,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return "Compiling the kernel moments._compute_moments" in result.stderr

    assert triggers_compilation(NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="")
    (cache_entry,) = package_directory.glob("__pycache__/kernels-*/*")
    for directory in (cache_entry.parent, *cache_entry.parents[1:3]):
        directory.chmod(0o555)
    assert not triggers_compilation()
    assert triggers_compilation(
        "from gpumeth_kernels import cache; cache.get_host_cpu_levels = list;"
    )
    for path in tmp_path.rglob("moments._compute_moments.*"):
        path.write_bytes(path.read_bytes()[:100])
    assert triggers_compilation()


def test_gpu_check_fails_without_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_driver_installed", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="needs a working GPU, but no NVIDIA driver"):
        gpu_check.main()


@pytest.mark.slow
def test_gpu_check_covers_kernels_and_detects_faults(fake_cupy, tmp_path, monkeypatch, capsys):
    from gpumeth_kernels import cuda

    suite = SmokeTestSuite(tmp_path, 1000, 24)
    calls = suite.build_array_cases() | suite.build_cohort_cases()
    del calls["embed umap"]  # umap-learn compiles for half a minute
    assert gpu_check.compare_devices(calls, "tiny", {}) == [], capsys.readouterr().out
    launched_kernels = {kernel.name for kernel, _ in fake_cupy.launches}
    # P-values are computed on the host.
    assert set(KERNELS) - launched_kernels == {"_compute_log_f_tail"}

    def launch_with_fault(kernel, block_count, arguments):
        assert kernel.name != "_pack_sort_keys", "injected"
        fake_cupy.launch(kernel, block_count, arguments)
        if kernel.name == "_compute_dips":
            arguments[-1][::20] *= 1.05

    monkeypatch.setattr(cuda, "launch_kernel", launch_with_fault)
    selected_calls = {name: calls[name] for name in ("ewas ks", "ewas t", "select all")}
    failed_cases = gpu_check.compare_devices(selected_calls, "tiny", selected_calls)
    assert failed_cases == ["ewas ks", "select all"]
    output = capsys.readouterr().out
    assert "FAILED (AssertionError: injected" in output and "DIFFER" in output


def test_gpu_check_compares_cuml_results_by_structure():
    rng = np.random.default_rng(0)
    points = pd.DataFrame(rng.normal(size=(80, 2)))
    assert gpu_check.compare_structure(points, -3 * points)[0]
    assert not gpu_check.compare_structure(points, points.sample(frac=1, random_state=0))[0]
    labels = pd.DataFrame({"cluster": np.arange(80) % 2})
    assert gpu_check.compare_structure(labels, 1 - labels)[0]
    assert not gpu_check.compare_structure(labels, labels.sort_values("cluster"))[0]
