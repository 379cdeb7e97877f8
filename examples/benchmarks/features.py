"""Each feature once, small and large, on one core; then the commands, with all cores.

python examples/benchmarks/features.py [PART ...] [--spx QUOTES.csv]
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import dask
import numpy as np
import pandas as pd
from portfolio_book import MARKET, ROUGH, path_dependent, vanillas

import simcal as sc
from simcal.formats.ore_cube import Cube, read_cube, write_cube

WORLDS = {
    "heston": sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7),
    "rough": ROUGH,
    "one-factor": sc.Bergomi(0.04, 2, -0.7, 4),
}
MONTHS = np.arange(1, 13) / 12


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(label, make, sizes, unit):
    """`make(size)` gives the work. The small size runs twice, since the first call may compile."""
    make(sizes[0])()
    small, large = (seconds(make(size)) for size in sizes)
    print(
        f"{label:48}{1e3 * small:8.1f} ms for {sizes[0]:<6,}{1e6 * large / sizes[1]:9.2f} us a {unit}",
        flush=True,
    )


def lazily(variable, model, nodes, **options):
    return lambda: sc.simulate(model, MONTHS, nodes // 12, **options)[variable].compute()


def surfaces(_folder, _spx):
    for (name, model), grid in itertools.product(WORLDS.items(), ("default", "long", "paper")):
        show(f"{name}, {grid} grid", partial(lazily, "implied_vol", model, grid=grid), (120, 120_000), "node")


def calibrators(_folder, _spx):
    targets = [
        (sc.Heston, "flat"),
        (sc.RoughBergomi, "flat"),
        (sc.RoughBergomi, "piecewise"),
        (sc.Bergomi, "piecewise"),
    ]
    for kind, (model, curve), grid in itertools.product(
        (sc.DirectNet, sc.Solver, sc.Frozen), targets, ("default", "long")
    ):
        work = partial(lazily, "params", ROUGH, calibrator=kind(model, curve=curve), grid=grid)
        show(
            f"{kind.__name__}({model.__name__}, {curve}), {grid} grid",
            work,
            (12, 3600 if kind is sc.Solver else 48_000),
            "node",
        )


def trades(_folder, _spx):
    book = [
        sc.Forward("forward", expiry=1, strike=100),
        sc.VarianceSwap("variance swap", expiry=1, strike=0.2),
    ]
    book += [sc.Digital("digital", expiry=1, strike=100, option="call"), *vanillas(1, 1), *path_dependent(1)]
    for trade in book:
        options = {
            "market": MARKET,
            "calibrator": sc.DirectNet(sc.Heston),
            "portfolio": sc.Portfolio([trade]),
        }
        show(trade.id, partial(lazily, "epe", ROUGH, **options), (120, 120_000), "node")


def files(folder, _spx):
    def quotes(suffix, rows):
        expiry, strike = np.meshgrid(np.linspace(0.1, 2, 20), np.linspace(70, 130, rows // 20))
        table = pd.DataFrame({"years": expiry.ravel(), "strike": strike.ravel(), "forward": 100, "vol": 0.2})
        (table.to_csv if suffix == "csv" else table.to_excel)(
            file := folder / f"quotes.{suffix}", index=False
        )
        return lambda: sc.read_quotes(file)

    def portfolio(rows):
        table = pd.DataFrame({"id": range(rows), "type": "call", "expiry": 1.5, "strike": 100})
        table.to_csv(folder / "trades.csv", index=False)
        return lambda: sc.read_portfolio(folder / "trades.csv")

    def cube(reading, values):
        book, market = sc.Portfolio(vanillas(10, 1)), sc.Market(rate=0.02, date="2025-01-02")
        made = Cube.of_run(
            sc.simulate(
                WORLDS["heston"], np.arange(1, 11) * 36 / 365, values // 100, market=market, portfolio=book
            )
        )
        write_cube(made, folder / "cube.csv")
        return (
            partial(read_cube, folder / "cube.csv")
            if reading
            else partial(write_cube, made, folder / "cube.csv")
        )

    def stored(nodes):
        options = {"store": folder / "run.zarr", "overwrite": True, "calibrator": sc.DirectNet(sc.Heston)}
        return lambda: sc.simulate(ROUGH, MONTHS, nodes // 12, **options)

    def after_storing(work, nodes):
        stored(nodes)()
        return work

    def arbitrage(nodes):
        return partial(sc.check_arbitrage, lazily("implied_vol", ROUGH, nodes)())

    for suffix in ("csv", "xlsx"):
        show(f"read quotes, {suffix}", partial(quotes, suffix), (100, 20_000), "row")
    show("read a portfolio", portfolio, (10, 20_000), "row")
    show("write a cube", partial(cube, False), (1000, 1_000_000), "value")
    show("read a cube", partial(cube, True), (1000, 1_000_000), "value")
    show("a stored run", stored, (120, 600_000), "node")
    for label, work in (
        ("open and verify it", sc.open_run),
        ("report on it", partial(sc.write_report, out=folder / "r.html")),
    ):
        show(label, partial(after_storing, partial(work, folder / "run.zarr")), (120, 600_000), "node")
    show("check arbitrage", arbitrage, (120, 60_000), "node")


def commands(folder, spx):
    def command(*words):
        environment = os.environ | {"SIMCAL_CACHE_DIR": str(folder / "cache")}
        line = [sys.executable, "-m", "simcal", *words]
        return seconds(
            lambda: subprocess.run(line, cwd=folder, env=environment, check=True, capture_output=True)
        )

    command("init", "book.toml")
    quotes = (spx or folder / "example_quotes.csv").resolve().as_posix()
    settings = (
        'paths = 10000\nseed = 1\ntimes = { every = "1M", until = "5Y" }\nmodel.name = "rough-bergomi"\n'
    )
    (folder / "main.toml").write_text(f"{settings}quotes.file = '{quotes}'\ncalibrator.name = 'direct'\n")
    for label, words in {
        "--help": "--help",
        "first run, which compiles": "run main.toml --paths 100",
        "small run": "run main.toml --paths 100",
        "10,000 paths x 60 dates": "run main.toml",
        "first run with a portfolio": "run book.toml",
        "the same again": "run book.toml",
    }.items():
        print(f"simcal {label}: {command(*words.split()):.2f} s", flush=True)
    chain = sc.read_quotes(quotes).select(expiries=(0.08, 2.1), z=(-2.5, 1.5))
    fit = partial(sc.Solver(sc.RoughBergomi, curve="piecewise").calibrate, chain)
    world, calibrator = sc.fitted_model(fit()), sc.DirectNet(sc.Heston)
    print(f"rough Bergomi fitted to {len(chain):,} quotes: {seconds(fit):.3f} s")
    run = sc.simulate(world, np.arange(1, 61) / 12, 10_000, seed=1, calibrator=calibrator)
    excess = sc.backtest(run, calibrator, nodes=50).excess_error.mean()
    print(
        f"its 600,000 nodes: {int(run.params.isnull().sum())} NaN, mean excess error {float(excess):.3f} bp"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (surfaces, calibrators, trades, files, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--spx", type=Path, help="quotes for the commands, in place of the generated ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, dask.config.set(scheduler="sync"):
        for name in arguments.parts:
            parts[name](Path(scratch), arguments.spx)
