"""Print mepylome's seconds per array from IDAT files to noob betas, at its best batch size."""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

if not find_spec("mepylome"):
    print("absent")
    sys.exit()

from mepylome import Manifest, MethylData, RawData

idat_directory, manifest_file = map(Path, sys.argv[1:])
manifest = Manifest(raw_path=manifest_file, proc_path=manifest_file.with_name("mepylome.csv.gz"))
files = sorted(idat_directory.rglob("*_Grn.idat*"))[:32]  # its time is linear in the arrays


def measure_seconds_per_array(batch_size: int, file_count: int = len(files)) -> float:
    start = time.perf_counter()
    for offset in range(0, file_count, batch_size):
        raw = RawData(files[offset : offset + batch_size], manifest=manifest)
        assert len(MethylData(raw, prep="noob").betas) > 480_000
    return (time.perf_counter() - start) / file_count


measure_seconds_per_array(2, 2)
print(min(map(measure_seconds_per_array, (1, 8, 32))))
