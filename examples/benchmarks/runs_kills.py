"""`simcal run`, killed at random moments and resumed, must store the same bytes as an unbroken run."""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCENARIO = """
paths = {paths}
chunk_size = 256
times = {{ every = "1M", until = "2Y" }}
model = {{ name = "heston", v0 = 0.04, kappa = 1.5, theta = 0.06, sigma = 0.6, rho = -0.7 }}
market = {{ rate = 0.02 }}
calibrator = {{ name = "{calibrator}" }}
[portfolio]
trades = [{{ id = "put", type = "put", expiry = 2, strike = 100 }}]
netting_sets.default.counterparty = {{ hazard = 0.02, recovery = 0.4 }}
"""


def results(store):
    """Every file, but for the timings and the list that has their checksum."""
    files = (f for f in store.rglob("*") if f.is_file() and f.name not in ("costs.json", "checksums.json"))
    return {str(file.relative_to(store)): file.read_bytes() for file in files}


def blocks_done(store):
    return len(list(store.glob("blocks/*.zst")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--workers", help="use a local cluster of this many processes")
    options = parser.parse_args()
    kills, paths, calibrator = (2, 4096, "frozen") if options.small else (20, 40_960, "direct")
    draw = random.Random(1)
    with tempfile.TemporaryDirectory() as name:
        scenario, whole, broken = (
            Path(name) / each for each in ("scenario.toml", "whole.zarr", "broken.zarr")
        )
        scenario.write_text(SCENARIO.format(paths=paths, calibrator=calibrator))
        command = [sys.executable, "-m", "simcal", "run", scenario]
        command += ["--workers", options.workers] if options.workers else []
        subprocess.run([*command, "--out", whole], check=True, capture_output=True)

        # Each kill waits for a random block, so that it falls in the work and not in the start-up.
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        targets, survived = sorted(draw.sample(range(paths // 256 * 3 // 4), kills)), []
        for target in targets:
            with subprocess.Popen([*command, "--out", broken], start_new_session=True, **quiet) as process:
                target = max(target, blocks_done(broken) + 1)
                while process.poll() is None and blocks_done(broken) < target:
                    time.sleep(0.002)
                time.sleep(draw.uniform(0, 0.01))
                if process.poll() is not None or (broken / "zarr.json").exists():
                    sys.exit("the run ended before it could be killed")
                os.killpg(process.pid, signal.SIGKILL)
            survived.append(blocks_done(broken))
        subprocess.run([*command, "--out", broken], check=True, capture_output=True)
        expected, found = results(whole), results(broken)
    print(f"{kills} kills, with these of {paths // 256} blocks done: {survived}")
    if different := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        sys.exit(f"these files differ: {different}")
    print(f"All {len(expected):,} files are identical to the unbroken run's.")


if __name__ == "__main__":
    main()
