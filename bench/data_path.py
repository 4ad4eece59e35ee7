"""Time public functions from a store: per value, with two workers, and against another checkout.

With py-spy installed, it also reports the fraction of time in which one worker holds the GIL.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gpumeth
from bench.batch_effects import SimulatedCohort
from bench.real.arrays import ARRAY_SETS, DATA_DIRECTORY, copy_real_array
from bench.timing import describe_hardware

ROOT = Path(__file__).parents[1]
_EPIC_PROBE_COUNT = 866_000
_WARMUP_SUFFIX, _WARMUP_SHAPE, _WARMUP_ARRAY_COUNT = ".warmup", (12_000, 160), 2
_CORRECTION = {"batch": "slide", "keep": "case + age"}
# The path is relative to the directory of the inputs, and is deleted with their copy.
_RUN = {"store": "real-idat.copy/out.zarr", "report": False}
_RUN |= {"manifest": str(DATA_DIRECTORY / ARRAY_SETS["EPIC v1"][1])}
# The store, function and options of each case.
CASES = {
    "select": ("large", "select", {"by": "sd-b"}),
    "ewas": ("large", "ewas", {"test": "case", "model": "age", "batch": "slide"}),
    "ewas-age": ("large", "ewas", {"test": "age", "model": "case"}),
    "sva": ("large", "factors", {"test": "case", "model": "age", "k": 5}),
    "correct": ("large", "correct", _CORRECTION),
    "factors": ("small", "factors", {"test": "case", "model": "age"}),
    "audit": ("corrected", "audit", {"after": "beta_combat", "batch": "slide"}),
    "normalize": ("arrays", "normalize", {}),
    "run": ("real-idat", "run", _RUN | {"qc": False}),
    "run-qc": ("real-idat", "run", _RUN),
}
# It uses only the public interface, so that it runs on any release. The first call is a warm-up.
_PROGRAM = """
import json, os, pathlib, shutil, sys, time
import gpumeth

def run_timed_call():
    getattr(gpumeth, name)(copy, device="cpu", **options)

warmup_store, store, name, options = json.loads(sys.argv[1])
copy = store + ".copy"
for is_timed in (False, True):
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(store if is_timed else warmup_store, copy, copy_function=os.link)
    for path in filter(pathlib.Path.is_file, pathlib.Path(copy).rglob("*")):
        path.read_bytes()  # into the page cache
    start = time.perf_counter()
    run_timed_call() if is_timed else getattr(gpumeth, name)(copy, device="cpu", **options)
print("seconds", time.perf_counter() - start)
shutil.rmtree(copy)
"""


def add_store_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", type=int, nargs=2, default=(200_000, 4000))
    parser.add_argument("--small-shape", type=int, nargs=2, default=(20_000, 1000))
    parser.add_argument("--arrays", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stores", type=Path, help="a directory that keeps the input stores")


def create_store(path: Path, options: argparse.Namespace) -> None:
    if path.exists():
        return
    kind, is_warmup = path.stem, path.suffix == _WARMUP_SUFFIX
    array_count = _WARMUP_ARRAY_COUNT if is_warmup else options.arrays
    if kind == "real-idat":
        copy_real_array("EPIC v1", path, array_count)
        return
    if kind == "arrays":
        idats = path.with_name("idat")
        gpumeth.simulate(samples=array_count, probes=_EPIC_PROBE_COUNT, idat=idats)
        gpumeth.import_arrays(idats, store=path, manifest=idats / "manifest.csv")
        shutil.rmtree(idats)
        return
    shape = options.shape if kind == "large" else options.small_shape
    SimulatedCohort(*_WARMUP_SHAPE if is_warmup else shape).write_store(path, 0.005)
    if kind == "corrected":
        gpumeth.correct(path, **_CORRECTION)


def measure_call(
    tree: Path, store: Path, case: str, workers: int, launcher: tuple[str, ...] = ()
) -> float:
    _, function_name, options = CASES[case]
    stores = str(store.with_suffix(_WARMUP_SUFFIX)), str(store)
    arguments = json.dumps([*stores, function_name, options | {"workers": workers}])
    output = subprocess.check_output(
        [*launcher, sys.executable, "-c", _PROGRAM, arguments],
        cwd=store.parent,
        env=os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'kernels'}"},
        text=True,
    )
    return float(output.partition("seconds ")[2].split()[0])


def measure_gil_fraction(store: Path, case: str) -> float:
    """Return the fraction of py-spy's samples of the call in which the GIL is held."""
    profile, rate = store.with_name("profile.txt"), 200
    launcher = ("py-spy", "record", "--gil", "--nonblocking", "-r", str(rate), "-f", "raw")
    seconds = measure_call(ROOT, store, case, 1, (*launcher, "-o", str(profile), "--"))
    stacks = [line for line in profile.read_text().splitlines() if "run_timed_call" in line]
    return sum(int(stack.split()[-1]) for stack in stacks) / rate / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--baseline", type=Path, help="another checkout, to time in the same run")
    add_store_options(parser)
    options = parser.parse_args()
    print(describe_hardware(), end="\n\n")
    print("| call | one worker | baseline | speed-up | two workers over one | GIL held |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for case in options.cases or CASES:
            store = (options.stores or Path(temporary_directory)).resolve() / CASES[case][0]
            for path in (store, store.with_suffix(_WARMUP_SUFFIX)):
                create_store(path, options)
            if store.name == "real-idat":
                scale, unit = 2e3 / len(list(store.iterdir())), "ms per array"
            elif case == "normalize":
                scale, unit = 1e3 / gpumeth.open(store).sizes["sample"], "ms per array"
            else:
                scale, unit = 1e9 / gpumeth.open(store)["beta_raw"].size, "ns per value"
            runs = [(ROOT, 1), (ROOT, 2), *([(options.baseline, 1)] if options.baseline else [])]
            # The runs alternate, because a shared machine's speed drifts.
            durations = [
                [measure_call(tree, store, case, workers) for tree, workers in runs]
                for _ in range(options.repeats)
            ]
            one, two, *baselines = map(min, zip(*durations, strict=True))
            cells = [case, f"{one * scale:.1f} {unit}", "", "", f"{one / two:.2f}x", ""]
            for baseline in baselines:
                cells[2:4] = f"{baseline * scale:.1f}", f"{baseline / one:.2f}x"
            if shutil.which("py-spy"):
                cells[5] = f"{measure_gil_fraction(store, case):.0%}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
