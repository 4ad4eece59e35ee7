"""Measure the host's part of the GPU path without a GPU, beside a plain loop that reads the store.

The tests' fake CuPy counts launches and synchronizations. The time inside it is subtracted, since a
GPU would do that work. A real launch's overhead, some tens of microseconds, is not included.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pytest

import gpumeth
from bench.data_path import CASES, ROOT, add_store_options, create_store
from bench.timing import describe_hardware
from gpumeth.engine.devices import Gpu
from gpumeth.engine.progress import suppress_logging
from gpumeth.store.reader import Store

sys.path.append(str(ROOT / "tests/helpers"))
from gpu_emulation import fake_cupy

_DEVICE_FUNCTIONS = {
    fake_cupy: ["_call_on_host"],
    fake_cupy.FakeCupy: ["launch", "asarray", "_allocate_pinned"],
    fake_cupy.DeviceArray: ["get", "__getitem__", "__setitem__"],
}


class DeviceTimer:
    seconds = 0.0
    _depth = 0

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            start, self._depth = time.perf_counter(), self._depth + 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.perf_counter() - start

        return call_timed


def measure_plain_read(store: Path, layer_names: list[str]) -> float:
    """Return the seconds for one `preadv` and one checksum of each shard, into a reused buffer."""
    layers = Store(store).metadata.layers
    directories = [(store / layers[name].get_shard_key(0)).parent for name in layer_names]
    paths = [path for directory in directories for path in directory.iterdir()]
    buffer = np.ones(max(path.stat().st_size for path in paths), np.uint8)
    start = time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            google_crc32c.value(buffer[: os.preadv(file.fileno(), [buffer], 0)])
    return time.perf_counter() - start


def measure_host(store: Path, case: str) -> tuple[float, float, float]:
    """Return the host's seconds, and the launches and synchronizations per partition."""
    _, function_name, options = CASES[case]
    copy, timer, partitions = store.with_name("copy"), DeviceTimer(), []
    shutil.copytree(store, copy, copy_function=os.link)
    with pytest.MonkeyPatch.context() as patch:
        for owner, names in _DEVICE_FUNCTIONS.items():
            for name in names:
                patch.setattr(owner, name, timer.wrap_function(getattr(owner, name)))
        run_task = Gpu.run_task
        patch.setattr(Gpu, "run_task", lambda *args: partitions.append(0) or run_task(*args))
        cupy = fake_cupy.install_fake_cupy(patch, records_launches=False)
        start = time.perf_counter()
        getattr(gpumeth, function_name)(copy, device="gpu", workers=1, **options)
        seconds = time.perf_counter() - start - timer.seconds
    shutil.rmtree(copy)
    counts = cupy.operation_counts
    return seconds, *(counts[name] / len(partitions) for name in ("launches", "synchronizations"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["select", "ewas", "sva", "normalize"])
    add_store_options(parser)
    options = parser.parse_args()
    print(describe_hardware(), end="\n\n")
    print("| call | host, ns per value | plain loop | ratio | launches | synchronizations |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory, suppress_logging():
        for case in options.cases:
            store = (options.stores or Path(temporary_directory)).resolve() / CASES[case][0]
            create_store(store, options)
            sizes = gpumeth.open(store).sizes
            scale = 1e9 / (sizes["probe"] * sizes["sample"])
            names = ["meth", "unmeth", "flags"] if case == "normalize" else ["beta_raw"]
            runs = [
                (measure_plain_read(store, names), *measure_host(store, case))
                for _ in range(options.repeats)
            ]
            plain, host, launches, synchronizations = map(min, zip(*runs, strict=True))
            print(
                f"| {case} | {host * scale:.2f} | {plain * scale:.2f} | {host / plain:.2f}x | "
                f"{launches:.1f} | {synchronizations:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
