"""GEO tables and series: speed against pandas, memory by width, and overhead by store size."""

import os
import shutil
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa
from isal import igzip
from pyarrow import csv

import gpumeth
from bench.timing import (
    GPUMETH_COMMAND,
    BenchmarkContext,
    measure_command,
    measure_seconds,
    print_row,
)
from gpumeth.io.manifest.cache import load_manifest
from tests.helpers.fake_geo import FakeGeoSite, SimulatedArrays

_PROBE_COUNT, _BLOCK_ROW_COUNT = 485_000, 5000


def _write_signals(path: Path, manifest: Path, column_count: int) -> None:
    """Write GEO's template: unmethylated, methylated and a p-value for each sample."""
    ids, rng = load_manifest(manifest).probes.index[:_PROBE_COUNT], np.random.default_rng(1)
    sample_count = -(-column_count // 3)
    suffixes = ("Unmethylated Signal", "Methylated Signal", "Detection Pval")
    names = [
        "ID_REF",
        *(f"S{index} {suffix}" for index in range(sample_count) for suffix in suffixes),
    ]
    with igzip.open(path, "wb", 2) as file:
        for start in range(0, len(ids), _BLOCK_ROW_COUNT):
            shape = (sample_count, len(ids[start : start + _BLOCK_ROW_COUNT]))
            beta, total = np.sin(rng.random(shape) * np.pi / 2) ** 2, rng.gamma(5, 2000, shape)
            p_values = np.where(rng.random(shape) < 0.003, rng.random(shape).round(5), 0)
            signals = ((total * fraction + 200).astype(np.int32) for fraction in (1 - beta, beta))
            values = (row for rows in zip(*signals, p_values, strict=True) for row in rows)
            table = pa.table([pa.array(ids[start : start + shape[1]]), *values], names)
            options = csv.WriteOptions(
                include_header=not start, delimiter="\t", quoting_style="none"
            )
            csv.write_csv(table, file, options)


def benchmark_signal_table(context: BenchmarkContext) -> None:
    table_path = context.work_directory / "signals.txt.gz"
    store = context.work_directory / "signal_table.zarr"
    _write_signals(table_path, context.manifest, 500)
    cores = os.sched_getaffinity(0)
    for allowed_cores in (cores, {min(cores)}):
        for thread_id in os.listdir("/proc/self/task"):  # noqa: PTH208
            os.sched_setaffinity(int(thread_id), allowed_cores)
        pa.set_cpu_count(len(allowed_cores))
        options = {"store": store, "manifest": context.manifest, "workers": len(allowed_cores)}
        run_import = partial(gpumeth.import_arrays, table_path, **options)
        gpumeth_seconds = measure_seconds(run_import, cleanup_path=store)
        read_csv = partial(pd.read_csv, table_path, sep="\t")
        baseline_seconds = {
            engine: measure_seconds(partial(read_csv, engine=engine), repeats)
            for engine, repeats in (("pyarrow", 3), ("c", 1))
        }
        baseline_text = ", ".join(
            f"{engine} {elapsed:.1f} s" for engine, elapsed in baseline_seconds.items()
        )
        label = f"Gzipped {_PROBE_COUNT:,} x 501 signals to a store, {len(allowed_cores)} core(s)"
        print_row(
            label,
            f"{gpumeth_seconds:.2f} s",
            f"pandas read_csv: {baseline_text}",
            min(baseline_seconds.values()) / gpumeth_seconds,
        )
    for thread_id in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread_id), cores)
    shutil.rmtree(store)
    _benchmark_import_command(context, table_path, store, "... as a whole command")


def _benchmark_import_command(
    context: BenchmarkContext, table_path: Path, store: Path, label: str
) -> None:
    options = ("--store", store, "--manifest", context.manifest)
    elapsed, peak_mb = measure_command(*GPUMETH_COMMAND, "import", table_path, *options)
    print_row(label, f"{elapsed:.1f} s, {peak_mb:.0f} MB")
    shutil.rmtree(store)
    table_path.unlink()


def benchmark_wide_table(context: BenchmarkContext) -> None:
    table_path = context.work_directory / "wide.txt.gz"
    _write_signals(table_path, context.manifest, 5000)
    label = f"Gzipped {_PROBE_COUNT:,} x 5,001 signals, whole command"
    _benchmark_import_command(context, table_path, context.work_directory / "wide.zarr", label)


def benchmark_series_overhead(context: BenchmarkContext) -> None:
    """Import series of tiny arrays from a mirror, so that nearly all the time is overhead."""
    arrays = SimulatedArrays(context.work_directory / "tiny", 20, probes=2000)
    site = FakeGeoSite(context.work_directory / "mirror")
    store = context.work_directory / "collection.zarr"
    options = {"store": store, "mirror": site.root, "manifest": arrays.manifest}
    series_numbers = iter(range(1, 10**6))

    def measure_import(series_count: int) -> float:
        accessions = [f"GSE{next(series_numbers)}" for _ in range(series_count)]
        for accession in accessions:
            samples = site.create_samples(arrays, 20, scans=arrays.ids)
            for sample in samples:
                sample.characteristics += [f"{accession} score {key}: {key}" for key in range(5)]
            site.add_series(accession, samples, idats=samples, sample_files=False, betas=False)
        start = time.perf_counter()
        assert (gpumeth.geo(accessions, **options)["status"] == "ok").all()
        elapsed = time.perf_counter() - start
        shutil.rmtree(site.root / "series")
        return elapsed / series_count

    measure_import(1)
    first_seconds = None
    for series_count in (100, 100, 700, 100):
        stored_count = gpumeth.info(store)["samples"]
        series_seconds = measure_import(series_count)
        if series_count == 100:
            first_seconds = first_seconds or series_seconds
            label = f"A series of 20 tiny arrays, of 100 added to {stored_count:,} samples"
            print_row(label, f"{series_seconds * 1e3:.0f} ms", "", series_seconds / first_seconds)
    single_seconds = median(measure_import(1) for _ in range(3))
    print_row(
        f"One such series alone, added to {gpumeth.info(store)['samples']:,}",
        f"{single_seconds:.2f} s",
    )
