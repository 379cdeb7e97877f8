"""Exposure beside ORE on one core: 8,192 paths x 60 dates under Black-Scholes, with default settings.

ORE runs through ../shared/ore_peer.py, and the exact profiles are in ../shared/data/exposure.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from portfolio_book import BANK

import simcal as sc

SHARED = Path(__file__).parents[3] / "shared"
sys.path.insert(0, str(SHARED))
import ore_peer  # noqa: E402

PATHS, BLACK = 8192, sc.Heston(0.04, 1, 0.04, 0, 0)
MONTHS = np.array(ore_peer.months(60)) / 365
KINDS = ("autocall", "barrier", "asian")


def scripted(kind, i):
    """The trades of `ore_peer.scripted`."""
    call = {"expiry": 5, "fixings": list(MONTHS), "strike": 100 + 0.2 * i, "option": "call", "quantity": 1000}
    if kind == "barrier":
        return sc.Barrier(f"{kind} {i}", barrier=150, kind="up-and-out", **call)
    if kind == "asian":
        return sc.Asian(f"{kind} {i}", **call)
    note = {
        "fixings": list(MONTHS[2::3]),
        "coupon": 0.02,
        "protection_level": 0.7 + 0.002 * i,
        "quantity": 1e5,
    }
    basket = {"underlying": ["A", "B", "C"], "basket": "worst"} if kind == "worstof" else {}
    return sc.Autocallable(f"{kind} {i}", expiry=5, **note, **basket)


def book(name, count):
    if name == "european":
        return [
            sc.European(
                str(i), expiry=days / 365, strike=strike, option=("put", "call")[call], quantity=1000 * sign
            )
            for i, (days, strike, call, sign) in enumerate(ore_peer.europeans(count))
        ]
    kinds = KINDS if name == "paths" else [name]
    return [scripted(kinds[i % len(kinds)], i // len(kinds)) for i in range(count)]


def run(name, count, seed=0, **settings):
    names = "ABC" if name == "worstof" else "A"
    matrix = 0.5 + 0.5 * np.eye(len(names))
    market = sc.Market(rate=0.03)
    scenario = sc.Scenario(dict.fromkeys(names, BLACK), MONTHS, market=market, correlation=matrix, seed=seed)
    portfolio = sc.Portfolio(book(name, count), [sc.NettingSet("default", BANK)], **settings)
    return sc.Valuation(portfolio, scenario).run(PATHS)


def seconds(name, count):
    def once():
        start = time.process_time()
        run(name, count)
        return time.process_time() - start

    return min(once() for _ in range(3))


def speed():
    for name in (*KINDS, "worstof"):
        ours, theirs = seconds(name, 1), ore_peer.run(name, "amc", 1, PATHS)["cpu"]
        print(f"one {name}: {ours:.2f} s, ORE {theirs:.2f} s, {theirs / ours:.1f} times as fast")
    for name, engine, ours, theirs in (
        ("paths", "amc", (3, 15), (3, 9)),
        ("european", "classic", (100, 1100), (5, 25)),
    ):
        cells = 1e-6 * PATHS * len(MONTHS)
        our = np.diff([seconds(name, n) for n in ours])[0] / np.diff(ours)[0] / cells
        their = (
            np.diff([ore_peer.run(name, engine, n, PATHS)["cpu"] for n in theirs])[0]
            / np.diff(theirs)[0]
            / cells
        )
        print(f"a further {name} trade: {our:.4f} us a cell, ORE {their:.2f}, {their / our:.1f} times")


def accuracy(seeds=50):
    survival = BANK.survival(np.append(0, MONTHS))
    for name in ("european", *KINDS):
        exact = pd.read_csv(SHARED / f"data/exposure/equity_{name}.csv")
        found = run(name, 100 if name == "european" else 1, integration="end-of-period")
        cva = (1 - BANK.recovery) * -np.diff(survival) @ exact["exact_epe"][1:]
        gaps = found.pfe[0, 1:-1] / exact["exact_pfe"][1:-1] - 1
        print(f"{name}: CVA {found.cva[0] / cva - 1:+.2%}, PFE {np.sqrt(np.mean(gaps**2)):.2%} RMS")
    runs = [run("european", 100, seed, integration="end-of-period") for seed in range(seeds)]
    true, reported = (
        np.std([each.cva for each in runs], ddof=1),
        np.mean([each.errors["cva"] for each in runs]),
    )
    print(
        f"the Europeans' CVA over {seeds} seeds: standard deviation {true:.1f}, reported error {reported:.1f}"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("accuracy", "speed"):
        {"accuracy": accuracy, "speed": speed}[part]()
