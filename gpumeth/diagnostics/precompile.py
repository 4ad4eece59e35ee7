"""Ahead-of-time compilation of CPU kernels, with the argument types that the methods use."""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.diagnostics.environment import find_writable_directory
from gpumeth.diagnostics.smoke_cases import SmokeTestSuite
from gpumeth.engine.progress import suppress_logging
from gpumeth.errors import GpumethError, format_list
from gpumeth.registry import get_command
from gpumeth.utils.identifiers import find_duplicates
from gpumeth_kernels import cache
from gpumeth_kernels.skinny_products import combine_rows, dot_rows
from gpumeth_kernels.vlen_strings import split_strings

# These launch no gpumeth kernel, and umap-learn recompiles its kernels in every process.
_THIRD_PARTY_CASES = ("embed tsne", "embed umap")
_LARGE_ID_COUNT, _LARGE_ROW_COUNT = 10_000, 256


def _run_large_input_kernels(suite: SmokeTestSuite) -> None:
    """Run the CPU kernels that the smoke cases do not reach, with their small data in memory."""
    get_command("correct").function(suite.store_path, batch="slide", keep="case", device="cpu")
    split_strings(np.frombuffer(bytes(4), np.uint8), 0)
    find_duplicates(pd.RangeIndex(_LARGE_ID_COUNT).astype("str"))
    matrix = np.ones((_LARGE_ROW_COUNT, _LARGE_ROW_COUNT), np.float32)
    dot_rows(combine_rows(matrix[:2], matrix), matrix)


def _run_smoke_tests() -> None:
    log_level = cache.log.level
    cache.log.setLevel(cache.log.getEffectiveLevel())  # exempt from `suppress_logging`
    try:
        with tempfile.TemporaryDirectory() as scratch_directory, suppress_logging():
            suite = SmokeTestSuite(Path(scratch_directory))
            for name, run_case in (suite.build_array_cases() | suite.build_cohort_cases()).items():
                if name not in _THIRD_PARTY_CASES:
                    run_case(device="cpu", workers=1)
            _run_large_input_kernels(suite)
    finally:
        cache.log.setLevel(log_level)


def compile_kernels(*, portable: bool) -> None:
    if not find_writable_directory(cache.get_cache_directories()):
        raise GpumethError(
            f"Compiled kernels cannot be saved in {format_list(cache.get_cache_directories())}. "
            "Set NUMBA_CACHE_DIR to a writable directory."
        )
    cpu_levels = cache.get_host_cpu_levels() if portable else []
    if not cpu_levels:
        _run_smoke_tests()
    for cpu_level in cpu_levels:
        # Numba reads its target once at startup, so each level needs a new process.
        target_environment = {"NUMBA_CPU_NAME": cpu_level, "NUMBA_CPU_FEATURES": ""}
        if subprocess.call([sys.executable, "-m", __name__], env=os.environ | target_environment):
            raise GpumethError(f"Compiling for {cpu_level} failed, for the reason above.")


if __name__ == "__main__":
    logging.basicConfig(format=f"{os.environ['NUMBA_CPU_NAME']}: %(message)s")
    cache.log.setLevel(logging.INFO)
    _run_smoke_tests()
