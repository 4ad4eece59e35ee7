"""gpumeth against its baselines, on one core."""

import gzip
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

import gpumeth
from bench.real.arrays import ARRAY_SETS, DATA_DIRECTORY, copy_real_array
from bench.timing import (
    BASELINE_DIRECTORY,
    GPUMETH_COMMAND,
    RUN_WITHOUT_QC,
    BenchmarkContext,
    measure_baseline,
    measure_command,
    measure_seconds,
    print_row,
)
from gpumeth.engine.progress import suppress_logging
from gpumeth_kernels.incomplete_beta import compute_beta_cdf, compute_beta_quantile


def _print_comparison_ms(
    label: str, gpumeth_seconds: float, baseline_name: str, baseline_seconds: float | None
) -> None:
    baseline_text = (
        f"{baseline_name} {baseline_seconds * 1e3:,.0f} ms"
        if baseline_seconds
        else f"{baseline_name} is not installed"
    )
    print_row(
        label,
        f"{gpumeth_seconds * 1e3:.1f} ms",
        baseline_text,
        baseline_seconds / gpumeth_seconds if baseline_seconds else None,
    )


def _compare_idat_import(context: BenchmarkContext, label: str, directory: Path) -> None:
    """Time `run` on `directory`. mepylome reads manifest.csv in `context.idat_directory`."""
    store, array_count = context.work_directory / "rate.zarr", context.array_count
    environment = dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME"), str(context.work_directory))
    script = (
        BASELINE_DIRECTORY / "mepylome_noob.py",
        directory,
        context.idat_directory / "manifest.csv",
    )
    baseline_seconds = measure_baseline(context.baseline_python, *script, environment=environment)
    options = {"store": store, "manifest": context.manifest, "device": "cpu", "report": False}
    for row_label, qc, repeats in (
        (f"{label} to stored GMQN+BMIQ betas, an array of {array_count}", False, 3),
        ("... with quality control", True, 1),
    ):
        run = partial(gpumeth.run, directory, qc=qc, **options)
        gpumeth_seconds = measure_seconds(run, repeats, cleanup_path=store) / array_count
        _print_comparison_ms(row_label, gpumeth_seconds, "mepylome noob", baseline_seconds)
    shutil.rmtree(store)
    arguments = (*RUN_WITHOUT_QC, directory, "--store", store, "--manifest", context.manifest)
    command_seconds, _ = measure_command(*GPUMETH_COMMAND, *arguments)
    _print_comparison_ms(
        "... as a whole command without it, start-up included",
        command_seconds / array_count,
        "mepylome, warm,",
        baseline_seconds,
    )


def benchmark_real_idat_import(context: BenchmarkContext) -> None:
    """Time the import of copies of one real 450K IDAT pair."""
    directory, manifest = context.work_directory / "real", DATA_DIRECTORY / ARRAY_SETS["450K"][1]
    directory.mkdir()
    (directory / "manifest.csv").write_bytes(gzip.decompress(manifest.read_bytes()))
    context = replace(context, idat_directory=directory, manifest=manifest)
    for label, compressed in (("real 450K IDAT", False), ("gzipped real 450K IDAT", True)):
        copy_real_array("450K", directory / "idat", context.array_count, compressed=compressed)
        with suppress_logging():  # the copies are reported as duplicates
            _compare_idat_import(context, label, directory / "idat")
        shutil.rmtree(directory / "idat")


def benchmark_idat_import(context: BenchmarkContext) -> None:
    gzip_directory = context.work_directory / "gzipped"
    gzip_directory.mkdir()
    for file in sorted(context.idat_directory.rglob("*.idat")):
        (gzip_directory / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), 4))
    _compare_idat_import(context, "IDAT", context.idat_directory)
    _compare_idat_import(context, "gzipped IDAT", gzip_directory)
    shutil.rmtree(gzip_directory)


def benchmark_normalization(context: BenchmarkContext) -> None:
    store = context.work_directory / "signals.zarr"
    gpumeth.import_arrays(context.idat_directory, store=store, manifest=context.manifest)
    data = gpumeth.open(store)[["meth", "unmeth"]].load()
    data = data.sel(probe=~data.indexes["probe"].str.startswith("rs")).copy(deep=True)
    files = [context.work_directory / f"{name}.csv" for name in data]
    for name, file in zip(data, files, strict=True):
        data[name][:, :3].to_pandas().to_csv(file)
    baseline_seconds = measure_baseline("Rscript", BASELINE_DIRECTORY / "gmqn_bmiq.R", *files)
    for array_count in (context.array_count, 1):
        subset = data.isel(sample=slice(array_count))
        for name in ("affine", "monotone", "published"):
            normalize = partial(gpumeth.normalize, subset, map=name, device="cpu")
            gpumeth_seconds = measure_seconds(normalize) / array_count
            _print_comparison_ms(
                f"GMQN+BMIQ in memory, {name} map, an array of {array_count}",
                gpumeth_seconds,
                "R gmqn",
                baseline_seconds,
            )


def benchmark_incomplete_beta(_: BenchmarkContext) -> None:
    rng = np.random.default_rng(1)
    for low, high, row_count, column_count in (
        (0.5, 500, 4000, 500),
        (0.5, 500, 200, 10_000),
        (0.01, 1e6, 4000, 500),
    ):
        a, b = np.exp(rng.uniform(np.log(low), np.log(high), (2, row_count)))
        # SciPy's error is up to 1e-7 at subnormal numbers, which would count against gpumeth.
        values = rng.beta(a[:, None], b[:, None], (row_count, column_count)).clip(1e-300)
        cases = [("Incomplete beta", compute_beta_cdf, special.betainc, values)]
        if (high, column_count) == (500, 500):
            levels = rng.random((row_count, 100))
            cases.append(("Its inverse", compute_beta_quantile, special.betaincinv, levels))
        for label, kernel, scipy_function, x in cases:
            gpumeth_seconds = measure_seconds(partial(kernel, x, a, b)) / x.size
            run_scipy = partial(scipy_function, a[:, None], b[:, None], x)
            baseline_seconds = measure_seconds(run_scipy, repeats=1) / x.size
            error = np.abs(kernel(x, a, b) - run_scipy()).max()
            size_label = f"{len(x):,} x {x.shape[1]:,}"
            row_label = f"{label}, {size_label}, shapes {low:g} to {high:g} (error {error:.0e})"
            print_row(
                row_label,
                f"{gpumeth_seconds * 1e9:.1f} ns",
                f"SciPy {baseline_seconds * 1e9:.0f} ns",
                baseline_seconds / gpumeth_seconds,
            )


def benchmark_csv(context: BenchmarkContext) -> None:
    """Compare CSV export and import with pandas, which holds the table in memory."""
    store, csv_path = context.work_directory / "tables.zarr", context.work_directory / "betas.csv"
    gpumeth.run(context.idat_directory, store=store, manifest=context.manifest)
    where = "position in ['R01C01', 'R02C01', 'R03C01']"
    gpumeth_seconds = measure_seconds(
        lambda: gpumeth.export(store, csv_path, where=where), repeats=1
    )
    frame = pd.read_csv(csv_path, index_col=0).astype("float32")
    baseline_seconds = measure_seconds(
        lambda: frame.to_csv(context.work_directory / "pandas.csv"), repeats=1
    )
    shape_label = "{:,} x {:,}".format(*frame.shape)
    print_row(
        f"Export to CSV, {shape_label}",
        f"{gpumeth_seconds:.2f} s",
        f"pandas to_csv {baseline_seconds:.2f} s",
        baseline_seconds / gpumeth_seconds,
    )
    gpumeth_seconds = measure_seconds(
        lambda: gpumeth.import_arrays(csv_path, store=store), cleanup_path=store
    )

    def import_with_pandas() -> None:
        matrix = xr.DataArray(pd.read_csv(csv_path, index_col=0).astype("float32"), name="beta")
        matrix.to_zarr(store, consolidated=False, encoding={"beta": {"compressors": None}})

    baseline_seconds = measure_seconds(import_with_pandas, cleanup_path=store)
    print_row(
        f"CSV to store, {shape_label}",
        f"{gpumeth_seconds:.2f} s",
        f"pandas and xarray {baseline_seconds:.2f} s",
        baseline_seconds / gpumeth_seconds,
    )


def benchmark_startup(_: BenchmarkContext) -> None:
    print_row(
        "`gpumeth --help`",
        f"{min(measure_command(*GPUMETH_COMMAND, '--help')[0] for _ in range(5)):.2f} s",
    )
