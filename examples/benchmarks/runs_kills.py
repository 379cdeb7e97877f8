"""`simcal run`, killed at random moments and resumed, must store the same bytes as an unbroken run.

With --s3 the store is in an S3 server that this starts on loopback, which needs the `test` extra.
"""

import argparse
import contextlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec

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


@contextlib.contextmanager
def bucket():
    """Start the server, and point this process and its children at it, with made-up keys."""
    os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"endpoint_url": address, "key": "a", "secret": "b", "use_listings_cache": False}
    fsspec.config.conf["s3"] = settings | {"client_kwargs": {"region_name": "eu-west-1"}}
    os.environ |= {"FSSPEC_S3": json.dumps(fsspec.config.conf["s3"]), "AWS_ENDPOINT_URL": address}
    os.environ |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    fsspec.filesystem("s3").mkdir("runs")
    yield "s3://runs"
    server.stop()


def results(store):
    """Every file, but for the lock, the timings and the list that has their checksum."""
    files = fsspec.get_mapper(store)
    return {name: files[name] for name in set(files) - {"lock", "costs.json", "checksums.json"}}


def blocks_done(store):
    system, path = fsspec.url_to_fs(store)
    return len(system.glob(f"{path}/blocks/[0-9]*.zst"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--workers", help="use a local cluster of this many processes")
    parser.add_argument("--s3", action="store_true")
    options = parser.parse_args()
    kills, paths, calibrator = (2, 4096, "frozen") if options.small else (20, 40_960, "direct")
    draw = random.Random(1)
    with (
        tempfile.TemporaryDirectory() as name,
        bucket() if options.s3 else contextlib.nullcontext(name) as home,
    ):
        scenario, whole, broken = Path(name) / "scenario.toml", f"{name}/whole.zarr", f"{home}/broken.zarr"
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
                    time.sleep(0.2 if options.s3 else 0.002)
                time.sleep(draw.uniform(0, 0.01))
                if process.poll() is not None or "zarr.json" in fsspec.get_mapper(broken):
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
