"""The wall time of each command on all cores, for a small book and a larger one.

The books are drawn at random, and nothing was tuned to them. The commands run in this process, so their times
leave out the start-up, which has a row of its own.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from portfolio_book import parser
from printing import print_table

from simcal.cli.main import app

SIZES = (6, 256, 1), (120, 2048, 2)  # trades, paths and years
COMMANDS = {
    "`run`, fits alone": "run fits.toml --out other.zarr --overwrite",
    "`run`, with XVA": "run book.toml --out run.zarr --overwrite",
    "`run`, with Greeks too": "run book.toml --out other.zarr --overwrite --keep delta,gamma,vega",
    "`run`, with `VarMargin`": "run margin.toml --out other.zarr --overwrite",
    "`compare`": "compare book.toml --paths {paths} --calibrators direct,frozen",
    "`stress`": "stress book.toml",
    "`var`": "var book.toml",
    "`risk`": "risk book.toml",
    "`whatif`": "whatif run.zarr new.csv",
    "`explain`": "explain book.toml later.toml",
    "`report`": "report run.zarr --out report.html",
}
SCENARIO = """
paths = {paths}
seed = 7
times = {{ every = "{gap}M", until = "{years}Y" }}
correlation = [[1, 0.35], [0.35, 1]]
calibrator = {{ name = "direct", model = "heston" }}
stresses.crash = {{ spot = -0.25, vol = 0.1 }}
market = {{ date = 2026-03-02, rate = {rate}, currency = "EUR" }}
underlyings.A.model = {{ name = "rough-bergomi", xi = 0.055, eta = 1.4, rho = -0.65, hurst = 0.16 }}
underlyings.B.model = {{ name = "heston", v0 = 0.07, kappa = 2.2, theta = 0.05, sigma = 0.6, rho = -0.55 }}
"""
BOOK = """
[portfolio]
file = "trades.csv"
funding = {{ borrowing = 0.006, lending = 0.002 }}
netting_sets.Fund.counterparty = {{ hazard = 0.025, recovery = 0.35 }}
netting_sets.Bank.counterparty = {{ hazard = 0.01, recovery = 0.4 }}
netting_sets.Bank.collateral = {{ threshold = 0{margin} }}
"""


def trades(count, years, seed):
    """One in twelve is an autocallable, from the first on, and as many are barriers."""
    random, rows = np.random.default_rng(seed), []
    for i in range(count):
        months = int(random.integers(6, 12 * years + 1))
        row = {"id": f"{seed}-{i}", "expiry": f"{months}M", "quantity": random.choice([-1, 1])}
        row |= {"underlying": random.choice(["A", "B"]), "netting_set": ("Bank", "Fund")[i // 3 % 2]}
        option = {"option": random.choice(["call", "put"]), "strike": random.uniform(75, 125)}
        note = {"coupon": 0.015, "protection_level": 0.7, "quantity": 100 * row["quantity"]}
        terms = {
            0: {"type": "autocallable", "fixings": months // 3, **note},
            3: {"type": "barrier", "kind": "down-and-out", "barrier": 70, "fixings": months, **option},
        }
        rows.append(row | terms.get(i % 12, {"type": "european", **option}))
    return pd.DataFrame(rows)


def write_files(count, paths, years, first=0, gap=1):
    trades(count, years, 0)[first:].to_csv("trades.csv", index=False)
    trades(1, years, 1).to_csv("new.csv", index=False)
    margin = ", initial_margin = { quantile = 0.99 }"
    for name, text, rate, more in (
        ("fits", SCENARIO, 0.027, ""),
        ("book", SCENARIO + BOOK, 0.027, ""),
        ("later", SCENARIO + BOOK, 0.03, ""),
        ("margin", SCENARIO + BOOK, 0.027, margin),
    ):
        Path(f"{name}.toml").write_text(
            text.format(paths=paths, years=years, gap=gap, rate=rate, margin=more)
        )


def seconds(command):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if status := app(command.split(), standalone_mode=False):
            sys.exit(f"simcal {command} ended with status {status}")
    return time.perf_counter() - start


def start_up():
    """Return how much longer a run takes in a new process."""
    command, start = COMMANDS["`run`, with XVA"], time.perf_counter()
    subprocess.run([sys.executable, "-m", "simcal", *command.split()], check=True, capture_output=True)
    return time.perf_counter() - start - seconds(command)


def times(count, paths, years, first=0, gap=1):
    write_files(count, paths, years, first, gap)
    return [f"{seconds(command.format(paths=paths)):.1f} s" for command in COMMANDS.values()]


if __name__ == "__main__":
    small = parser(__doc__).parse_args().small
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sizes, gap = ([(2, 100, 1)], 6) if small else (SIZES, 1)  # and the months between dates
        columns, more = [times(*sizes[0], int(small), gap)], []  # the first trade is the costly one
        if not small:  # that first round was to compile
            more = [["Start-up, to add to each", *[f"{start_up():.1f} s"] * len(sizes)]]
            columns = [times(*size) for size in sizes]
    titles = [f"{count} trades, {paths:,} paths x {12 * years // gap} dates" for count, paths, years in sizes]
    print_table(["Command", *titles], [*zip(COMMANDS, *columns, strict=True), *more])
