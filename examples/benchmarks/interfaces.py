"""Each analysis through Python on one core, the command line, and a dask cluster of two processes.

The market and the book are drawn at random, and nothing was tuned to them. Times are wall time. The command
uses all cores, and its time includes starting Python and reading the files.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
import numpy as np
import pandas as pd
from distributed import Client
from portfolio_book import parser

import simcal as sc

SIZES = {"small": (6, 256, 1), "large": (120, 4096, 3)}  # trades, paths and years
SCENARIO = """
paths = {paths}
seed = 7
times = {{ every = "1M", until = "{years}Y" }}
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


def write_files(count, paths, years):
    trades(count, years, 0).to_csv("trades.csv", index=False)
    trades(1, years, 1).to_csv("new.csv", index=False)
    margin = ", initial_margin = { quantile = 0.99 }"
    for name, text, rate, more in (
        ("fits", SCENARIO, 0.027, ""),
        ("book", SCENARIO + BOOK, 0.027, ""),
        ("later", SCENARIO + BOOK, 0.03, ""),
        ("margin", SCENARIO + BOOK, 0.027, margin),
    ):
        Path(f"{name}.toml").write_text(text.format(paths=paths, years=years, rate=rate, margin=more))


def stored(name, **options):
    return lambda: sc.read_scenario(f"{name}.toml").simulate("python.zarr", overwrite=True, **options)


def on_book(work):
    def timed():
        file = sc.read_scenario("book.toml")
        return work(file, {"portfolio": file.portfolio, "calibrator": file.calibrator})

    return timed


def greeks(file, book):
    run = sc.simulate(file.scenario.models, file.scenario.times, file.paths, **market_of(file), **book)
    return run[["cva", "delta", "gamma", "vega"]].compute()


def market_of(file):
    return {"market": file.scenario.markets, "correlation": file.scenario.correlation}


def what_if(file, book):
    new = sc.read_portfolio("new.csv").trades
    return sc.what_if(sc.open_run("run.zarr", verify=False), file.scenario, new, **book)


def risk(file, _):
    valuation = sc.Valuation(file.portfolio, file.scenario, file.calibrator, pilot=False)
    return sc.cva_sensitivities(valuation, file.paths, factors=()).table


def compare(file, _):
    rivals = {name: file.rival(name) for name in ("direct", "frozen")}
    return sc.compare(file.scenario, file.paths, rivals, portfolio=file.portfolio)


def stress(file, book):
    return sc.stress(file.scenario, file.paths, {"crash": sc.Stress(spot=-0.25, vol=0.1)}, **book)


# The work in Python, and the same as a command.
FEATURES = {
    "fits, stored": (stored("fits"), "run fits.toml --out other.zarr --overwrite"),
    "XVA, stored": (stored("book"), "run book.toml --out run.zarr --overwrite"),
    "with Greeks": (on_book(greeks), "run book.toml --out other.zarr --overwrite --keep delta,gamma,vega"),
    "with margin": (stored("margin"), "run margin.toml --out other.zarr --overwrite"),
    "compare": (on_book(compare), "compare book.toml --paths {paths} --calibrators direct,frozen"),
    "stress": (on_book(stress), "stress book.toml"),
    "var": (on_book(lambda file, book: sc.value_at_risk(file.scenario, file.paths, **book)), "var book.toml"),
    "risk": (on_book(risk), "risk book.toml"),
    "whatif": (on_book(what_if), "whatif run.zarr new.csv"),
    "explain": (
        on_book(lambda file, _: sc.explain(file, sc.read_scenario("later.toml"))),
        "explain book.toml later.toml",
    ),
    "report": (
        lambda: sc.write_report("run.zarr", "python.html"),
        "report run.zarr --out r.html",
    ),
}


def seconds(work, scheduler):
    start = time.perf_counter()
    with dask.config.set(scheduler=scheduler):
        work()
    return time.perf_counter() - start


def times(name, paths, client):
    work, words = FEATURES[name]
    line = [sys.executable, "-m", "simcal", *words.format(paths=paths).split()]
    command = seconds(lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL), None)
    return seconds(work, "sync"), command, seconds(work, client.get)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("features", nargs="*", default=list(FEATURES))
    chosen = options.parse_args()
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "set_as_default": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        Client(n_workers=2, **local) as client,
    ):
        for label, size in [("warm-up", SIZES["small"]), *SIZES.items()][: 2 if chosen.small else None]:
            write_files(*size)
            print(f"{label}: {size[0]} trades, {size[1]} paths x {12 * size[2]} dates")
            for name in chosen.features:
                found = times(name, size[1], client)
                print(
                    f"  {name:14} Python {{:6.2f}} s, command {{:6.2f}} s, cluster {{:6.2f}} s".format(*found)
                )
