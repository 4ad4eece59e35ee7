"""What quality control and the report add to `run`, and the report of a large store."""

import shutil

import numpy as np
import pandas as pd

import gpumeth
from bench.batch_effects import SimulatedCohort
from bench.timing import GPUMETH_COMMAND, BenchmarkContext, measure_command, print_row


def benchmark_report_overhead(context: BenchmarkContext) -> None:
    idat_directory, store = context.work_directory / "many", context.work_directory / "many.zarr"
    gpumeth.simulate(samples=500, manifest=context.manifest, idat=idat_directory)
    arguments = ("run", idat_directory, "--store", store, "--manifest", context.manifest)
    arguments += ("--device", "cpu", "--samples", idat_directory / "samples.csv")
    base_durations = []
    for _ in range(2):  # the first warms up
        shutil.rmtree(store, ignore_errors=True)
        base_durations.append(
            measure_command(*GPUMETH_COMMAND, *arguments, "--no-qc", "--no-report")[0]
        )
    # A rerun performs only QC and the report, so variation in import I/O does not affect it.
    noop_seconds, report_seconds = (
        measure_command(*GPUMETH_COMMAND, *arguments, *flags)[0]
        for flags in (("--no-qc", "--no-report"), ())
    )
    overhead, base_seconds = report_seconds - noop_seconds, min(base_durations)
    overhead_text = f"{overhead / base_seconds:.0%} of the {base_seconds:.1f} s without them"
    print_row("QC and the report in `run`, 500 arrays", f"{overhead:.1f} s", overhead_text)
    for directory in (idat_directory, store):
        shutil.rmtree(directory)


def benchmark_large_report(context: BenchmarkContext) -> None:
    store = context.work_directory / "large.zarr"
    report_path = context.work_directory / "large.html"
    cohort, table_path = SimulatedCohort(4000, 20_000), context.work_directory / "large.parquet"
    betas = cohort.generate_betas(np.arange(20_000)).T.astype(np.float32)
    pd.DataFrame(betas, cohort.probes, cohort.samples.index).to_parquet(table_path)
    gpumeth.import_arrays(table_path, store=store, samples=cohort.samples)
    gpumeth.qc(store)
    elapsed, peak_mb = measure_command(*GPUMETH_COMMAND, "report", store, "--out", report_path)
    size_text = f"a page of {report_path.stat().st_size / 1e6:.1f} MB"
    print_row("`report`, 20,000 samples", f"{elapsed:.1f} s, {peak_mb:.0f} MB", size_text)
    shutil.rmtree(store)
