"""Quality control per array, and the search for repeated subjects at biobank scale."""

import shutil
import time
import tracemalloc

import numpy as np

import gpumeth
from bench.timing import BenchmarkContext, print_row
from gpumeth.engine.executor import Engine
from gpumeth.methods.quality_control.identity import find_first_subject_rows

_SAMPLE_COUNT, _DUPLICATE_COUNT = 100_000, 1_000
_SINGLE_CORE = {"device": "cpu", "workers": 1}


def _benchmark_identity_search() -> None:
    genotypes = np.random.default_rng(1).binomial(2, 0.5, (_SAMPLE_COUNT, 65)).astype(np.uint8)
    genotypes[-_DUPLICATE_COUNT:, 3:] = genotypes[:_DUPLICATE_COUNT, 3:]
    first_indices, engine = np.full(_SAMPLE_COUNT, -1), Engine(**_SINGLE_CORE)
    for label in (f"Identity, {_SAMPLE_COUNT:,} samples", "Identity, one sample more"):
        tracemalloc.start()
        start = time.perf_counter()
        first_indices = find_first_subject_rows(genotypes, first_indices, engine)
        elapsed, peak_bytes = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        duplicate_count = np.count_nonzero(first_indices != np.arange(_SAMPLE_COUNT))
        repeat_text = f"{duplicate_count:,} of {_DUPLICATE_COUNT:,} repeats"
        print_row(label, f"{elapsed:.2f} s, {peak_bytes / 1e6:.0f} MB, {repeat_text}")
        first_indices[-1] = -1


def benchmark_qc(context: BenchmarkContext) -> None:
    store = context.work_directory / "quality.zarr"
    for _ in range(2):  # the first warms up
        shutil.rmtree(store, ignore_errors=True)
        gpumeth.import_arrays(context.idat_directory, store=store, manifest=context.manifest)
        start = time.perf_counter()
        array_count = len(gpumeth.qc(store, **_SINGLE_CORE))
        elapsed = time.perf_counter() - start
    shutil.rmtree(store)
    print_row(f"qc, {array_count:,} arrays", f"{1000 * elapsed / array_count:.1f} ms an array")
    _benchmark_identity_search()
