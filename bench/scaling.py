"""Time and memory as a function of store size."""

import shutil
from pathlib import Path
from statistics import median

import numpy as np
import zarr

from bench.timing import (
    GPUMETH_COMMAND,
    RUN_WITHOUT_QC,
    BenchmarkContext,
    measure_command,
    measure_seconds,
    print_row,
)
from gpumeth.store.reader import Store
from gpumeth.store.shards import write_shard

_APPEND_COUNT = 8  # one for each sample offset in a shard


def _link_arrays(context: BenchmarkContext, directory: Path, indices: range) -> Path:
    """Symlink the simulated arrays under new names, so that they use no extra disk space."""
    directory.mkdir()
    green_paths = sorted(context.idat_directory.rglob("*_Grn.idat"))
    for index in indices:
        green_path = green_paths[index % len(green_paths)]
        for colour in ("Grn", "Red"):
            target = green_path.with_name(green_path.name.replace("Grn", colour))
            (directory / f"array{index:05}_{colour}.idat").symlink_to(target)
    return directory


def benchmark_store_growth(context: BenchmarkContext) -> None:
    peak_mb, stores = {}, {}
    for array_count in (10, 100, 1000):
        directory = _link_arrays(
            context, context.work_directory / f"first{array_count}", range(array_count)
        )
        stores[array_count] = context.work_directory / f"growth{array_count}.zarr"
        options = ("--store", stores[array_count], "--manifest", context.manifest)
        elapsed, peak_mb[array_count] = measure_command(
            *GPUMETH_COMMAND, *RUN_WITHOUT_QC, directory, *options
        )
        print_row(
            f"`gpumeth run` on {array_count:,} arrays",
            f"{elapsed:.1f} s, {peak_mb[array_count]:.0f} MB",
        )
    print_row("Peak memory, 1,000 arrays over 100", "", "", peak_mb[1000] / peak_mb[100])

    durations_by_count: dict[int, list[float]] = {10: [], 1000: []}
    for index in range(2000, 2000 + _APPEND_COUNT):
        directory = _link_arrays(
            context, context.work_directory / f"new{index}", range(index, index + 1)
        )
        for array_count, durations in durations_by_count.items():
            durations.append(
                measure_command(
                    *GPUMETH_COMMAND, *RUN_WITHOUT_QC, directory, "--store", stores[array_count]
                )[0]
            )
    small_seconds, large_seconds = median(durations_by_count[10]), median(durations_by_count[1000])
    timing_text = f"{large_seconds:.2f} s to 1,000; {small_seconds:.2f} s to 10"
    print_row("Adding one array, whole command", timing_text, "", large_seconds / small_seconds)
    _benchmark_layouts(context, Store(stores[1000]))
    for store in stores.values():
        shutil.rmtree(store)


def _benchmark_layouts(context: BenchmarkContext, store: Store) -> None:
    """Compare with a conventional layout: chunks of (8192, 64), through zarr-python."""
    samples, probes = np.arange(960), np.arange(32_768)
    shape = (store.n_probes, len(samples))
    baseline_array = zarr.create_array(
        context.work_directory / "baseline.zarr",
        shape=shape,
        chunks=(8192, 64),
        dtype="f4",
        compressors=None,
    )
    for start in range(0, len(samples), 64):
        block = slice(start, start + 64)
        baseline_array[:, block] = store.read_layer("beta", samples[block]).T
    column = store.read_layer("beta", samples[:1])[0]
    layer, new_shard = store.metadata.layers["beta"], context.work_directory / "shard"

    old_shard, keep_mask = store.path / layer.get_shard_key(0), np.ones(layer.shard_width, bool)
    cases = {
        "Read 64 samples": (
            lambda: store.read_layer("beta", samples[:64]),
            lambda: baseline_array[:, :64],
        ),
        "Read 32,768 probes of 960 samples": (
            lambda: store.read_layer("beta", samples, probes),
            lambda: baseline_array[: len(probes)],
        ),
        "Write one sample into a layer": (
            lambda: write_shard(new_shard, layer, samples[:1], column[None], old_shard, keep_mask),
            lambda: baseline_array.set_orthogonal_selection((slice(None), 5), column),
        ),
    }
    for label, calls in cases.items():
        gpumeth_seconds, baseline_seconds = map(measure_seconds, calls)
        print_row(
            label,
            f"{gpumeth_seconds * 1e3:.0f} ms",
            f"(8192, 64) chunks {baseline_seconds * 1e3:.0f} ms",
            baseline_seconds / gpumeth_seconds,
        )
