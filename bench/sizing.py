"""Resource requirements: the full pipeline at scale, two workers, and storage options."""

import json
import shutil
import time
from functools import partial
from pathlib import Path

import gpumeth
from bench.timing import (
    GPUMETH_COMMAND,
    BenchmarkContext,
    measure_command,
    measure_seconds,
    print_row,
)

# Probes and samples. The largest need 55 GB of scratch space.
_SHAPES = ((450_000, 200), (450_000, 2_000), (20_000, 5_000), (20_000, 50_000))
_COMMON_TOML = 'store = "s.zarr"\n[resources]\nmemory = "4GB"\n'
_IMPORT_TOML = """[import]
inputs = "idat"
samples = "idat/samples.csv"
manifest = "idat/manifest.csv"
[normalize]
[qc]
"""
_ANALYSIS_TOML = """[correct]
batch = "slide"
keep = "case + age"
[factors]
model = "case + age"
test = "case"
k = 5
out = "factors.csv"
[ewas]
model = "case + age"
test = "case"
batch = "slide"
factors = "factors.csv"
out = "hits.parquet"
[report]
results = ["hits.parquet"]
"""


def _measure_disk_usage(directory: Path) -> tuple[int, int]:
    sizes = [file.stat().st_size for file in directory.rglob("*") if file.is_file()]
    return sum(sizes), len(sizes)


def benchmark_pipeline(
    context: BenchmarkContext, shapes: tuple[tuple[int, int], ...] = _SHAPES
) -> None:
    for probe_count, sample_count in shapes:
        directory = context.work_directory / "pipeline"
        shape_label = f"{probe_count:,} x {sample_count:,}"
        gpumeth.simulate(samples=sample_count, probes=probe_count, idat=directory / "idat")
        metrics = []
        for text in (_IMPORT_TOML, _ANALYSIS_TOML):
            (directory / "p.toml").write_text(_COMMON_TOML + text)
            metrics.append(
                measure_command(
                    *GPUMETH_COMMAND, "run", directory / "p.toml", "--summary", directory / "s.json"
                )
            )
            shutil.rmtree(directory / "idat", ignore_errors=True)  # frees disk for the analysis
            for step in json.loads((directory / "s.json").read_text())["steps"][:-1]:
                metrics_text = f"{step['seconds']:.1f} s, {step['peak_memory'] / 1e6:,.0f} MB"
                print_row(f"{shape_label}: {step['step']}", metrics_text)
        size_bytes, file_count = _measure_disk_usage(directory / "s.zarr")
        durations, peaks = zip(*metrics, strict=True)
        storage_text = f"{size_bytes / 1e9:.1f} GB in {file_count:,} files"
        print_row(
            f"{shape_label}: all", f"{sum(durations):.0f} s, {max(peaks):,.0f} MB", storage_text
        )
        shutil.rmtree(directory)


def benchmark_two_workers(context: BenchmarkContext, store: Path | None = None) -> None:
    """Time each call once on one and two workers, after a warm-up on a small store."""
    from distributed import Client, LocalCluster

    small_store = context.work_directory / "small.zarr"
    large_store = store or context.work_directory / "large.zarr"
    gpumeth.simulate(samples=48, probes=70_000, store=small_store)
    if not store:
        gpumeth.simulate(samples=2_000, probes=450_000, store=large_store)
    for store_path in (small_store, large_store):
        gpumeth.normalize(store_path)
    layer_names = (f"again_{index}" for index in range(100))
    calls = {
        "normalize": lambda source, **kwargs: gpumeth.normalize(
            source, out=next(layer_names), **kwargs
        ),
        "correct": lambda source, **kwargs: gpumeth.correct(
            source, batch="slide", keep="case", out=next(layer_names), **kwargs
        ),
        "ewas, permutation": partial(gpumeth.ewas, test="case", method="permutation"),
    }
    for name, call in calls.items():
        durations = []
        for worker_count in (1, 2):
            options = {"threads_per_worker": 1, "dashboard_address": None}
            with (
                LocalCluster(n_workers=worker_count, **options) as cluster,
                Client(cluster) as client,
            ):
                call(small_store, scheduler=client)
                start = time.perf_counter()
                call(large_store, scheduler=client)
                durations.append(time.perf_counter() - start)
        one_worker_seconds, two_worker_seconds = durations
        print_row(
            f"{name}, 450,000 x 2,000, two workers",
            f"{two_worker_seconds:.1f} s",
            f"one {one_worker_seconds:.1f} s",
            one_worker_seconds / two_worker_seconds,
        )
    for store_path in (small_store, large_store):
        shutil.rmtree(store_path)


def benchmark_storage_options(context: BenchmarkContext) -> None:
    store = context.work_directory / "storage.zarr"
    run_options = {"manifest": context.manifest, "workers": 1}
    for options in ({}, {"compress": True}, {"shard_samples": 64}):
        run = partial(
            gpumeth.run, context.idat_directory, store=store, qc=False, report=False, **options
        )
        write_seconds = measure_seconds(partial(run, **run_options), 1, cleanup_path=store)
        read_seconds = measure_seconds(lambda: gpumeth.select(store, by="sd-b", workers=1), 1)
        size_text = f"{_measure_disk_usage(store)[0] / context.array_count / 1e6:.1f} MB an array"
        print_row(
            f"A store with {options or 'defaults'}",
            f"run {write_seconds:.1f} s, select {read_seconds:.1f} s",
            size_text,
        )
    shutil.rmtree(store)
