"""Usage: inmoose_combat.py VALUES.bin PROBES SAMPLES.csv. Prints the CPU seconds of a call."""

import importlib.util
import sys
import time

if not importlib.util.find_spec("inmoose"):
    print("absent")
    sys.exit()

import numpy as np
import pandas as pd
from inmoose.pycombat import pycombat_norm

samples = pd.read_csv(sys.argv[3])
values = np.fromfile(sys.argv[1]).reshape(-1, int(sys.argv[2])).T
durations = []
for _ in range(2):
    start = time.process_time()
    pycombat_norm(values, samples["slide"].to_numpy(), samples[["case", "age"]].astype(float))
    durations.append(time.process_time() - start)
print(min(durations))
