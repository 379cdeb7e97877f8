"""Swaps and FX trades under Hull-White rates: their errors, and their cost beside ORE's computation graph.

ORE runs through ../shared/ore_peer.py, and the exact profiles are in ../shared/data/exposure.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import simcal as sc

SHARED = Path(__file__).parents[3] / "shared"
EUR, USD = sc.HullWhite(0.03, 0.01), sc.HullWhite(0.05, 0.012)
FX = sc.Market(0.9, 0.03, 0.04, currency="EUR", rate_model=EUR, foreign="USD", foreign_rate_model=USD)
CORRELATIONS = {("EUR", "USD"): 0.5, ("EUR", "FX"): 0.2, ("USD", "FX"): -0.3}
BANK = [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))]
MONTHS = np.floor(np.arange(1, 121) * 365 / 12 + 0.5) / 365
TRADES = [
    sc.Swap("swap", expiry=10, fixings=10, fixed_rate=0.03, quantity=1e6),
    sc.Forward("fx_forward", expiry=10, strike=0.81, quantity=1e6),
    sc.CrossCurrencySwap(
        "xccy_swap", expiry=10, fixed_rate=0.03, quantity=9e5, foreign="USD", fx_rate=0.9, exchange="final"
    ),
]


def run(trades, times, paths, integration="end-of-period"):
    world = {"FX": sc.Heston(0.01, 1, 0.01, 0, 0)}
    scenario = sc.Scenario(world, times, market=FX, rate_correlation=CORRELATIONS, steps_per_year=12)
    return sc.Valuation(sc.Portfolio(trades, BANK, integration=integration), scenario).run(paths)


def against_exact():
    for trade in TRADES:
        found = run([trade], np.arange(1, 11), 65536)
        exact = pd.read_csv(SHARED / f"data/exposure/{trade.id}.csv")
        for name in ("epe", "ene"):
            wanted = exact[f"exact_{name}"]
            gap = abs(getattr(found, name)[0] - wanted).max() / wanted.max()
            print(f"{trade.id} {name}: within {gap:.3%} of the peak")


def between_resets(ore, paths=4096):
    """ORE fixes a period on its next date, so its dates are 5 days apart. Its errors are taken as ours."""
    theirs = pd.DataFrame(ore.run("refswap", "classic", 1, paths, step=5, years=10)["profile"])
    days = np.add.outer(np.arange(0, 3650, 365), [90, 180, 270, 360]).ravel()
    found = run(TRADES[:1], [*days / 365, 10], 65536)
    for name in ("epe", "ene"):
        ours = getattr(found, name)[0, 1:-1]
        gaps = ours - theirs[name.upper()].astype(float).values[days // 5]
        errors = found.errors[name][0, 1:-1] * np.sqrt(1 + 65536 / paths)
        print(
            f"between resets, {name}: within {abs(gaps).max() / ours.max():.2%} of the peak of ORE's,",
            end=" ",
        )
        print(f"or {abs(gaps / errors).max():.1f} standard errors")


def book(count, scattered):
    """ORE's, or one in which no two swaps share their dates."""
    terms = [
        {"fixed_rate": 0.025 + 0.0001 * (37 * i % 100), "quantity": 1e6 if i % 3 < 2 else -1e6}
        for i in range(count)
    ]
    for i, each in enumerate(terms if scattered else ()):
        each |= {"start": -(i % 364 + 1) / 365, "floating_fixings": 20, "current_rate": 0.03}
    return [
        sc.Swap(f"t{i}", expiry=10 + each.get("start", 0), fixings=10, **each) for i, each in enumerate(terms)
    ]


def seconds(*arguments):
    start = time.process_time()
    run(*arguments)
    return time.process_time() - start


def cost(ore, paths=2048, few=20, many=220):
    cells = 1e-6 * (many - few) * paths * len(MONTHS)
    theirs = [ore.run("swap", "cg", count, paths, years=10)["cpu"] for count in (few, many)]
    peer = (theirs[1] - theirs[0]) / cells
    print(f"a further swap in ORE's graph: {peer:.4f} us a cell")
    for scattered, integration in ((False, "end-of-period"), (False, "trapezoid"), (True, "trapezoid")):
        low, high = (
            min(seconds(book(count, scattered), MONTHS, paths, integration) for _ in range(2))
            for count in (few, many)
        )
        ours = (high - low) / cells
        print(
            f"  simcal, {integration}{', own dates' * scattered}: {ours:.4f} us, {ours / peer:.0%} of ORE's"
        )


if __name__ == "__main__":
    sys.path.append(str(SHARED))
    import ore_peer

    against_exact()
    between_resets(ore_peer)
    cost(ore_peer)
