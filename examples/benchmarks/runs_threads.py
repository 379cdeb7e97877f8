"""How a stored run gains from a second thread, what holds it back, and an estimate for 16 threads.

The books are a tenth of the one in portfolio_bank.py, on all its paths, and the 120 trades of commands.py.
py-spy samples the GIL, and needs the right to read this process.
"""

import contextlib
import dataclasses
import math
import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import dask
from commands import write_files
from portfolio_bank import arguments, scenario_file, timed
from portfolio_book import parser
from printing import print_table

import simcal as sc

SAMPLES_A_SECOND, MANY = 100, 16


def seconds(file, threads):
    with dask.config.set(num_workers=threads):
        return timed(file.simulate, "run.zarr", overwrite=True)[1]


def on_one_thread(file, is_sampled):
    """Return the run's time, and the share of it in which the GIL is held, if that is sampled."""
    if not (program := is_sampled and shutil.which("py-spy", path=sysconfig.get_path("scripts"))):
        return seconds(file, 1), float("nan")
    options = f"record --gil --nonblocking -f raw -r {SAMPLES_A_SECOND} -o gil.txt --pid {os.getpid()}"
    with subprocess.Popen([program, *options.split()], stdout=subprocess.DEVNULL) as sampler:
        wall = seconds(file, 1)
        sampler.send_signal(signal.SIGINT)
    samples = sum(int(line.split()[-1]) for line in Path("gil.txt").read_text().splitlines() if line)
    return wall, samples / SAMPLES_A_SECOND / wall


def fixed_cost(file):
    """Return the time of a block of 16 paths. The regressions' size does not matter to it."""
    book = dataclasses.replace(file.portfolio, pricing=sc.Pricing(pilot_paths=256))
    valuation = sc.Valuation(book, file.scenario, file.calibrator)
    valuation.sums(16)
    start = time.process_time()
    valuation.sums(16)
    return time.process_time() - start


def row(title, file, is_sampled):
    (one, held), two, fixed = on_one_thread(file, is_sampled), seconds(file, 2), fixed_cost(file)
    # Each thread that pays its way takes a block, whose fixed cost is nearly all Python's.
    busy = min(MANY, max(math.isqrt(file.paths // 256), 1))
    estimate = one / (held * one + max(busy - 2, 0) * fixed + (1 - held) * one / busy)
    return title, f"{one:.1f} s", f"{one / two:.2f}", f"{held:.0%}", f"{fixed:.2f} s", f"{estimate:.1f}"


def bank(*sizes, paths, years=5):
    return scenario_file(Path("bank.zarr"), arguments(*sizes, years=years) | {"paths": paths})


def rows(small):
    if small:
        yield row("A small book", bank(1, 4, 0, 0, 1, paths=64, years=1), False)
        return
    seconds(bank(3, 20, 4, 1, 2, paths=64, years=1), 1)  # this compiles, as does the next run
    write_files(6, 64, 1)
    seconds(sc.read_scenario("book.toml"), 1)
    yield row("A tenth of the bank", bank(3, 950, 40, 10, 20, paths=5000), True)
    write_files(120, 2048, 2)
    yield row("120 trades", sc.read_scenario("book.toml"), True)


if __name__ == "__main__":
    titles = ["Book", "One thread", "Speed-up on two", "GIL held", "A block's fixed cost"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print_table([*titles, f"Estimate for {MANY}"], rows(parser(__doc__).parse_args().small))
