"""Checks of the environment, each with a suggested fix."""

import os
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gpumeth.engine.devices import Gpu, get_driver_cuda_version, open_gpu
from gpumeth.engine.resources import get_core_limit, get_memory_limit
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.manifest.cache import list_installed_manifests, load_manifest
from gpumeth.utils.filesystem import get_cache_directory
from gpumeth_kernels import cache

OK, ABSENT, PROBLEM = "ok", "absent", "problem"
_MIN_CUDA_VERSION, _MAX_CUDA_VERSION = 12, 13


class DiagnosticResult(NamedTuple):
    status: str
    found: str
    advice: str = ""


def find_writable_directory(directories: Iterable[Path]) -> Path | None:
    """Return the first writable directory, or None, without creating any.

    A directory that does not exist counts as writable if its nearest existing ancestor is.
    """
    for directory in directories:
        ancestors = (directory, *directory.absolute().parents)
        existing_path = next(filter(os.path.exists, ancestors))
        if existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK):
            return directory
    return None


def _get_package_versions() -> dict[str, str]:
    """Return the installed versions from package metadata, since importing would take seconds."""
    all_metadata = (package.metadata for package in distributions())
    return {
        package["Name"].lower().replace("_", "-"): package["Version"]
        for package in all_metadata
        if package
    }


def _format_install_command(name: str) -> str:
    return f"pip install 'gpumeth[{name}]'"


def _check_package(versions: dict[str, str], name: str, hint: str) -> DiagnosticResult:
    """Check that exactly one build of `name` is installed, such as cuml-cu13 for cuml."""
    builds = [build for build in versions if build == name or build.startswith(f"{name}-cu")]
    if not builds:
        return DiagnosticResult(ABSENT, "not installed", hint)
    description = format_list(f"{build} {versions[build]}" for build in builds)
    if len(builds) > 1:
        hint = "These overwrite each other. Remove all, and install one."
        return DiagnosticResult(PROBLEM, description, hint)
    return DiagnosticResult(OK, description)


def _check_gpu(versions: dict[str, str]) -> dict[str, DiagnosticResult]:
    driver_version = get_driver_cuda_version()
    major_version = (
        min(driver_version[0], _MAX_CUDA_VERSION) if driver_version else _MAX_CUDA_VERSION
    )
    if driver_version is None:
        hint = "For a GPU, install NVIDIA's driver. In a container, pass --gpus all or --nv."
        driver_result = DiagnosticResult(ABSENT, "no NVIDIA driver", hint)
    else:
        driver_result = DiagnosticResult(OK, "supports CUDA up to {}.{}".format(*driver_version))
        if major_version < _MIN_CUDA_VERSION:
            hint = f"Update it to one for CUDA {_MIN_CUDA_VERSION}."
            driver_result = DiagnosticResult(PROBLEM, driver_result.found, hint)
    install_command = _format_install_command(f"cuda{max(major_version, _MIN_CUDA_VERSION)}")
    cupy_result = _check_package(versions, "cupy", f"For a GPU: {install_command}")
    gpu = open_gpu()
    if isinstance(gpu, Gpu):
        runtime = gpu.xp.cuda.runtime
        version, free_gb = runtime.runtimeGetVersion(), gpu.get_available_memory(0) / 1e9
        gpus = format_count(runtime.getDeviceCount(), "GPU")
        cuda_result = DiagnosticResult(
            OK,
            f"{version // 1000}.{version % 1000 // 10}; {gpus}; a kernel ran on {gpu.name}, "
            f"which has {free_gb:,.1f} GB free",
        )
    elif driver_version and cupy_result.status != ABSENT:
        hint = f"Check that this job has a GPU, and that CuPy matches the driver: {install_command}"
        cuda_result = DiagnosticResult(PROBLEM, gpu, hint)
    else:
        cuda_result = DiagnosticResult(ABSENT, f"{gpu}, so commands use the CPU")
    cuml_command = (
        _format_install_command("cuml")
        if major_version == _MAX_CUDA_VERSION
        else f"pip install cuml-cu{_MIN_CUDA_VERSION}"
    )
    return {
        "driver": driver_result,
        "CuPy": cupy_result,
        "CUDA": cuda_result,
        "cuML": _check_package(
            versions, "cuml", f"For k-means, HDBSCAN, t-SNE, UMAP on a GPU: {cuml_command}"
        ),
    }


def _check_cache_directory() -> DiagnosticResult:
    if find_writable_directory([get_cache_directory()]):
        return DiagnosticResult(OK, f"{get_cache_directory()} is writable")
    hint = "To download or add manifests, set GPUMETH_CACHE to a writable directory."
    status = OK if list_installed_manifests() else PROBLEM
    return DiagnosticResult(status, f"{get_cache_directory()} is not writable", hint)


def _check_kernels() -> DiagnosticResult:
    compiled_count = len({file.name.rsplit(".", 2)[0] for file in cache.list_compatible_files()})
    prefix = f"{compiled_count} compiled for this processor; "
    if directory := find_writable_directory(cache.get_cache_directories()):
        description = f"{prefix}new ones are saved in {directory.parent}"
        if compiled_count:
            return DiagnosticResult(OK, description)
        hint = "Each compiles at first use, or now: gpumeth doctor --compile"
        return DiagnosticResult(ABSENT, description, hint)
    hint = "Uncached kernels compile in every command. Set NUMBA_CACHE_DIR to a writable directory."
    status = OK if compiled_count else PROBLEM
    return DiagnosticResult(status, f"{prefix}no cache directory is writable", hint)


def _check_manifests() -> DiagnosticResult:
    manifest_paths = list_installed_manifests()
    for platform, path in manifest_paths.items():
        try:
            load_manifest(path)
        except (GpumethError, OSError) as error:
            hint = f"Add the {platform} manifest again: gpumeth manifest add FILE"
            return DiagnosticResult(PROBLEM, str(error), hint)
    if manifest_paths:
        return DiagnosticResult(OK, format_list(manifest_paths, len(manifest_paths)))
    hint = "Each is downloaded at first use. For offline nodes: gpumeth manifest add PLATFORM"
    return DiagnosticResult(ABSENT, "none installed", hint)


def run_diagnostics() -> pd.DataFrame:
    versions = _get_package_versions()
    optional_packages = {
        "distributed": f"For several processes or nodes: {_format_install_command('cluster')}",
        "dask-jobqueue": f"For SLURM, PBS, SGE and LSF: {_format_install_command('cluster')}",
        "dask-cuda": f"For several GPUs: {_format_install_command('multi-gpu')}",
        "s3fs": f"For stores on object storage: {_format_install_command('s3')}",
    }
    results = {
        "cores": DiagnosticResult(OK, f"{get_core_limit()} of this machine's {os.cpu_count()}"),
        "memory": DiagnosticResult(OK, f"{get_memory_limit() / 1e9:,.1f} GB"),
        **_check_gpu(versions),
        **{name: _check_package(versions, name, hint) for name, hint in optional_packages.items()},
        "cache": _check_cache_directory(),
        "kernels": _check_kernels(),
        "manifests": _check_manifests(),
    }
    return pd.DataFrame(list(results.values()), pd.Index(list(results), name="check"))
