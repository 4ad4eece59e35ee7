"""Run a command, then print its seconds and peak resident megabytes."""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(time.perf_counter() - start, peak_bytes / 1e6)
