"""CVA, EEPE and peak PFE from one output date and from monthly ones, against a run on every day.

The world is Black-Scholes. Each book is held under five agreements, and the table has the largest error.
"""

import math

import numpy as np
from portfolio_book import BANK, MARKET, parser

import simcal as sc

AGREEMENTS = {
    "no collateral": None,
    "full": sc.Collateral(),
    "threshold": sc.Collateral(threshold=5),
    "paid flows": sc.Collateral(flows="paid"),
    "only they post": sc.Collateral(own_threshold=math.inf),
}
# Rows of days to expiry, quantity and type.
BOOKS = {
    "forward, 5 days": [(5, 1, sc.Forward)],
    "forward, 40 days": [(40, 1, sc.Forward)],
    "forward, 1 year": [(365, 1, sc.Forward)],
    "call, 110 days": [(110, 1, sc.European)],
    "digital, 200 days": [(200, 20, sc.Digital)],
    "hedged call": [(100, 2, sc.European), (100, -1, sc.Forward)],
    "calendar spread": [(50, 1, sc.Forward), (200, -1, sc.Forward)],
    "four trades": [(70, 1, sc.European), (130, -1, sc.Forward), (250, 2, sc.European), (365, 1, sc.Forward)],
    "weekly reversals": [(7 * i + 3, (-1) ** i * (1 + i % 3) / 2, sc.Forward) for i in range(50)],
}


def figures(times, paths):
    trades, sets = [], []
    for book, rows in BOOKS.items():
        for name, terms in AGREEMENTS.items():
            sets.append(sc.NettingSet(f"{book}, {name}", BANK, terms))
            for i, (days, quantity, kind) in enumerate(rows):
                fields = {
                    "expiry": days / 365,
                    "strike": 100,
                    "quantity": quantity,
                    "netting_set": sets[-1].id,
                }
                trades.append(
                    kind(f"{sets[-1].id} {i}", **fields, **{} if kind is sc.Forward else {"option": "call"})
                )
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), times, market=MARKET, steps_per_year=12)
    found = sc.Valuation(sc.Portfolio(trades, sets), scenario).run(paths)
    return np.reshape([found.cva, found.basel_eepe, found.peak_pfe], (3, len(BOOKS), -1))


if __name__ == "__main__":
    paths = 512 if parser(__doc__).parse_args().small else 32_768
    daily = figures(np.arange(1, 366) / 365, paths)
    errors = np.max(
        [abs(figures(times, paths) / daily - 1) for times in ([1], np.arange(1, 13) / 12)], axis=0
    )
    print(f"{'CVA / EEPE / peak PFE, %':25}", *(f"{name:>18}" for name in AGREEMENTS))
    for book, rows in zip(BOOKS, errors.transpose(1, 2, 0), strict=True):
        print(f"{book:25}", *(f"{' / '.join(f'{100 * x:.1f}' for x in row):>18}" for row in rows))
