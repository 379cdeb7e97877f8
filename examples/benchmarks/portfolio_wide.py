"""How a run's time grows with the underlyings. Each has a Heston model of its own, and two options.

The correlations are those of a market factor and ten sectors.
"""

import time

import numpy as np
from portfolio_book import BANK, MARKET, parser

import simcal as sc

SECTORS, SETS = 10, 4


def seconds(count, paths):
    """The processor time to build the scenario, and to run it."""
    random, start = np.random.default_rng(0), time.process_time()
    names = [f"U{i}" for i in range(count)]
    models = {name: sc.Heston(random.uniform(0.03, 0.06), 1.5, 0.05, 0.5, -0.6) for name in names}
    sectors = np.eye(SECTORS)[np.arange(count) % SECTORS]
    loadings = np.column_stack([random.uniform(0.4, 0.6, count), 0.4 * sectors])
    trades = [
        sc.European(
            f"t{i}",
            underlying=names[i // 2],
            netting_set=f"set {i % SETS}",
            expiry=random.integers(100, 366) / 365,
            strike=random.uniform(85, 115),
            option=("call", "put")[i % 2],
            quantity=random.choice([-1.0, 1.0]),
        )
        for i in range(2 * count)
    ]
    sets = [sc.NettingSet(f"set {i}", BANK, sc.Collateral() if i % 2 else None) for i in range(SETS)]
    times, correlation = np.arange(1, 5) / 4, sc.FactorCorrelation(loadings)
    scenario = sc.Scenario(models, times, market=MARKET, correlation=correlation)
    middle = time.process_time()
    sc.Valuation(sc.Portfolio(trades, sets), scenario).run(paths)
    return middle - start, time.process_time() - middle


if __name__ == "__main__":
    small = parser(__doc__).parse_args().small
    seconds(4, 16)  # this compiles
    totals = []
    for count in (4, 40) if small else (200, 2000):
        built, run = seconds(count, 16 if small else 64)
        totals.append(built + run)
        print(f"{count:,} underlyings: {built:.1f} s for the scenario, and {run:.1f} s for the run")
    print(f"ten times the underlyings take {totals[1] / totals[0]:.1f} times as long")
