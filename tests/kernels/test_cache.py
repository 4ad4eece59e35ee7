"""The directories of compiled kernels, and the fallback for an untested Numba."""

import os
import subprocess
import sys
import time

import numba
import numpy as np
import pytest

from gpumeth_kernels import cache
from gpumeth_kernels.dsl import cpu_kernel

DAY_SECONDS = 24 * 3600


def fill_ones(values):
    for index in range(len(values)):
        values[index] = 1


def test_cache_environment_variable_overrides_directory(empty_cache):
    assert cache.get_cache_directories.__wrapped__()[-1].parent == empty_cache


def test_cache_prunes_directories_unused_for_30_days(tmp_path, monkeypatch):
    def create_directory(name, days_since_write, days_since_read):
        (directory := tmp_path / name).mkdir()
        (directory / "kernel").touch()
        times = [time.time() - days * DAY_SECONDS for days in (days_since_read, days_since_write)]
        for path in (directory / "kernel", directory):
            os.utime(path, tuple(times))
        return directory

    create_directory("kernels-" + "a" * 16, 31, 31)
    expected = {
        create_directory("kernels-" + "b" * 16, 29, 29),
        create_directory("kernels-" + "c" * 16, 90, 1),
        create_directory("kernels-backup", 90, 90),
        current_directory := create_directory("kernels-" + "d" * 16, 90, 90),
    }
    monkeypatch.setattr(cache, "get_cache_directories", lambda: [current_directory])
    cpu_kernel(fill_ones)(np.zeros(2))
    assert set(tmp_path.iterdir()) == expected

    os.utime(current_directory, (0, 0))
    cpu_kernel(fill_ones)(np.zeros(2))
    assert current_directory.stat().st_mtime > time.time() - DAY_SECONDS  # loading counts as use


@pytest.mark.slow
def test_cache_falls_back_for_untested_numba_version(tmp_path):
    program = (
        "import numba, numpy;"
        "numba.version_info = numba.version_info._replace(short=(9, 0));"
        "from gpumeth_kernels import cache, moments;"
        "assert moments.compute_moments(numpy.float32([[1, 2, 6]])).mean == 3;"
        "assert cache.list_compatible_files();"
        "print(len(moments._compute_moments.cpu_function.stats.cache_hits))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    hit_counts = [
        int(subprocess.check_output([sys.executable, "-c", program], env=environment))
        for _ in range(2)
    ]
    assert hit_counts == [0, 1]
    assert not list(tmp_path.glob("kernels-*"))


def test_cache_is_skipped_without_writable_directory(monkeypatch):
    def raise_no_locator(dispatcher):
        raise RuntimeError("no locator available")

    monkeypatch.setattr(cache, "_IS_TESTED_NUMBA", False)
    monkeypatch.setattr(numba.core.dispatcher.Dispatcher, "enable_caching", raise_no_locator)
    cpu_kernel(fill_ones)(values := np.zeros(2))
    assert values.tolist() == [1, 1]
