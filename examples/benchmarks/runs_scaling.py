"""Time and peak memory of `simcal run` at 10,000 and 100,000 paths x 120 dates.

Surfaces and parameters are stored (4.2 GB in the temporary folder), and exposure is reduced.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCENARIO = """
paths = 1
chunk_size = 1024  # the same in both runs, since memory follows it
times = { every = "1M", until = "10Y" }
model = { name = "rough-bergomi", xi = 0.04, eta = 1.9, rho = -0.9, hurst = 0.07 }
market = { rate = 0.02 }
calibrator = { name = "direct", model = "heston" }
[portfolio]
netting_sets.default.counterparty = { hazard = 0.02, recovery = 0.4 }
trades = [
    { id = "put", type = "put", expiry = 2, strike = 100 },
    { id = "call", type = "call", expiry = 1, strike = 110, quantity = -1 },
    { id = "forward", type = "forward", expiry = 10, strike = 115 },
]
"""


def measured(paths):
    """Seconds, CPU seconds and peak MB of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "scenario.toml").write_text(SCENARIO)
        command = [
            sys.executable,
            "-m",
            "simcal",
            "run",
            "scenario.toml",
            f"--paths={paths}",
            "--out=run.zarr",
        ]
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the run failed")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


if __name__ == "__main__":
    few = 100 if "--small" in sys.argv else 10_000
    if few > 100:
        measured(16)  # compiles
    rows = {paths: measured(paths) for paths in (few, 10 * few)}
    for paths, (seconds, cpu, megabytes) in rows.items():
        print(f"{paths:>7,} paths: {seconds:6.1f} s, {cpu:6.1f} s of CPU, {megabytes:5.0f} MB at the peak")
    seconds, _, memory = (large / small for small, large in zip(*rows.values(), strict=True))
    print(f"Ten times the paths take {seconds:.1f} times the time and {memory:.2f} times the memory.")
