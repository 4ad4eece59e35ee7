"""The preprocessing methods against their baselines, on one core."""

from functools import partial

import numpy as np

import gpumeth
from bench.timing import (
    BASELINE_DIRECTORY,
    BenchmarkContext,
    measure_baseline,
    measure_cpu_seconds,
    measure_seconds,
    print_comparison,
)

_R_PACKAGES = {
    "noob": "minfi",
    "swan": "minfi",
    "dasen": "wateRmelon",
    "funnorm": "minfi",
    "enmix": "ENmix",
    "bmiq": "wateRmelon",
    "illumina": "minfi",
    "quantile": "ENmix",
}


def benchmark_noob_import(context: BenchmarkContext) -> None:
    store, array_count = context.work_directory / "noob.zarr", context.array_count
    options = {"store": store, "manifest": context.manifest, "method": "noob", "device": "cpu"}
    options |= {"qc": False, "report": False}
    run = partial(gpumeth.run, context.idat_directory, **options)
    gpumeth_seconds = measure_seconds(run, cleanup_path=store) / array_count
    environment = {
        "TMPDIR": str(context.work_directory),
        "XDG_CACHE_HOME": str(context.work_directory),
    }
    script = (
        BASELINE_DIRECTORY / "mepylome_noob.py",
        context.idat_directory,
        context.idat_directory / "manifest.csv",
    )
    baseline_seconds = measure_baseline(context.baseline_python, *script, environment=environment)
    print_comparison(
        f"IDAT to stored noob betas, an array of {array_count}",
        gpumeth_seconds,
        "mepylome noob",
        baseline_seconds,
    )


def benchmark_preprocessing(context: BenchmarkContext) -> None:
    """Time in-memory signals to betas, including both passes of a between-array method."""
    store = context.work_directory / "preprocessing.zarr"
    gpumeth.import_arrays(context.idat_directory, store=store, manifest=context.manifest)
    data = gpumeth.open(store).load()
    if "probe_cpg_count" not in data.coords:  # the manifest has no sequences
        cpg_counts = np.random.default_rng(1).poisson(np.where(data["probe_code"] & 1, 4.2, 1.2))
        data = data.assign_coords(probe_cpg_count=("probe", cpg_counts))
    for method, package in _R_PACKAGES.items():
        normalize = partial(gpumeth.normalize, data, method=method, device="cpu")
        gpumeth_seconds = measure_cpu_seconds(normalize) / context.array_count
        baseline_seconds = measure_baseline(
            "Rscript", BASELINE_DIRECTORY / "preprocess.R", method, package, context.idat_directory
        )
        print_comparison(
            f"{method} in memory, an array of {context.array_count}",
            gpumeth_seconds,
            f"R {package}",
            baseline_seconds,
        )
