"""Timing of calls and commands, and printing of the results table."""

import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from llvmlite.binding import get_host_cpu_name

import gpumeth
from gpumeth.engine.resources import get_core_limit, get_memory_limit
from gpumeth.errors import format_count

GPUMETH_COMMAND = [sys.executable, "-m", "gpumeth"]
RUN_WITHOUT_QC = ("run", "--no-qc", "--no-report")
BASELINE_DIRECTORY = Path(__file__).parent / "baselines"
_SINGLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class BenchmarkContext:
    work_directory: Path  # scratch space
    manifest: Path  # of the 450K array
    idat_directory: Path  # full-size arrays on that manifest
    array_count: int
    baseline_python: str
    row_pattern: str  # filters the rows of the command matrix


def describe_hardware() -> str:
    return (
        f"gpumeth {gpumeth.__version__}, Python {platform.python_version()}, "
        f"{format_count(get_core_limit(), 'core')} of {platform.machine()} "
        f"({get_host_cpu_name()}), {get_memory_limit() / 1e9:.0f} GB"
    )


def print_row(
    label: str, gpumeth_text: str, baseline_text: str = "", ratio: float | None = None
) -> None:
    ratio_text = "" if ratio is None else f"{ratio:,.{0 if ratio >= 20 else 2}f}x"
    print(f"| {label} | {gpumeth_text} | {baseline_text} | {ratio_text} |", flush=True)


def print_comparison(
    label: str, gpumeth_seconds: float, baseline_name: str, baseline_seconds: float | None
) -> None:
    baseline_text = (
        f"{baseline_name} {baseline_seconds:.2f} s"
        if baseline_seconds
        else f"{baseline_name} is not installed"
    )
    print_row(
        label,
        f"{gpumeth_seconds:.3f} s",
        baseline_text,
        baseline_seconds / gpumeth_seconds if baseline_seconds else None,
    )


def measure_seconds(
    function: Callable[[], object],
    repeats: int = 3,
    cleanup_path: Path | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Return the median of `repeats` calls after a warm-up. Delete `cleanup_path` before each."""
    durations = []
    for _ in range(repeats + 1):
        if cleanup_path:
            shutil.rmtree(cleanup_path, ignore_errors=True)
        start = clock()
        function()
        durations.append(clock() - start)
    return median(durations[1:])


# User and system time, which other work on the machine hardly changes.
measure_cpu_seconds = partial(measure_seconds, clock=time.process_time)


def measure_command(*arguments: object) -> tuple[float, float]:
    """Run a command, and return its wall seconds and peak resident megabytes."""
    # A child inherits its parent's peak RSS, so a small intermediate process launches the command.
    process = subprocess.run(
        [sys.executable, "-S", Path(__file__).with_name("peak_memory.py"), *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    elapsed, peak_mb = map(float, process.stdout.split()[-2:])
    return elapsed, peak_mb


def measure_baseline(*arguments: object, environment: dict[str, str] | None = None) -> float | None:
    """Return the last number that a baseline script prints, or None if it is not installed."""
    if not shutil.which(str(arguments[0])):
        return None
    process = subprocess.run(
        list(map(str, arguments)),
        capture_output=True,
        text=True,
        env=os.environ | _SINGLE_THREAD_ENVIRONMENT | (environment or {}),
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    last_token = process.stdout.split()[-1]
    return None if last_token == "absent" else float(last_token)
