"""Print the seconds of FaST-LMM's single_snp on betas. Usage: VALUES.bin PROBES SAMPLES.csv."""

import sys
import time
from importlib.util import find_spec

if not find_spec("fastlmm"):
    print("absent")
    sys.exit()

import numpy as np
import pandas as pd
from fastlmm.association import single_snp
from pysnptools.snpreader import SnpData

samples = pd.read_csv(sys.argv[3])
values = np.fromfile(sys.argv[1]).reshape(len(samples), int(sys.argv[2]))
ids, positions = [[name, name] for name in samples["sample_id"]], np.arange(values.shape[1])
probes = SnpData(
    ids, positions.astype(str), values, np.c_[0 * positions + 1.0, positions, positions]
)
case, age = (SnpData(ids, [name], samples[[name]].to_numpy(float)) for name in ("case", "age"))
start = time.perf_counter()
single_snp(probes, case, K0=probes, covar=age, leave_out_one_chrom=False, count_A1=False)
print(time.perf_counter() - start)
