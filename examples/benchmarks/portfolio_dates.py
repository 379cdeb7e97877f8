"""CVA, EEPE and peak PFE from one output date and from monthly ones, against a run on every day.

The world is Black-Scholes. Each book is held under six agreements, and the table has the largest error.
"""

import dataclasses
import math

import numpy as np
from portfolio_book import BANK, MARKET, parser
from printing import print_table

import simcal as sc

AGREEMENTS = {
    "no collateral": None,
    "full": sc.Collateral(),
    "threshold": sc.Collateral(threshold=5),
    "paid flows": sc.Collateral(flows="paid"),
    "only they post": sc.Collateral(own_threshold=math.inf),
    "minimum transfer": sc.Collateral(minimum_transfer=3),
}


def trade(kind, days, quantity=1, **terms):
    return kind("trade", expiry=days / 365, quantity=quantity, **terms)


def forward(days, quantity=1):
    return trade(sc.Forward, days, quantity, strike=100)


def option(days, quantity=1, kind=sc.European, strike=100, option="call"):
    return trade(kind, days, quantity, strike=strike, option=option)


def options(count):
    """Bought and sold. No day matters much more than another, so this set gets no dates of its own."""
    random = np.random.default_rng(0)
    days, signs = random.choice(np.arange(30, 366), count, replace=False), random.choice([-1, 1], count)
    terms = zip(
        days, signs, random.uniform(80, 120, count), random.choice(["call", "put"], count), strict=True
    )
    return [option(day, sign / 3, strike=strike, option=str(side)) for day, sign, strike, side in terms]


NOTE = {"fixings": 4, "coupon": 0.02, "protection_level": 0.8}
BOOKS = {
    "forward, 5 days": [forward(5)],
    "forward, 40 days": [forward(40)],
    "forward, 1 year": [forward(365)],
    "call, 110 days": [option(110)],
    "digital, 200 days": [option(200, 20, sc.Digital)],
    "hedged call": [option(100, 2), forward(100, -1)],
    "calendar spread": [forward(50), forward(200, -1)],
    "four trades": [option(70), forward(130, -1), option(250, 2), forward(365)],
    "weekly reversals": [forward(7 * i + 3, (-1) ** i * (1 + i % 3) / 2) for i in range(50)],
    "40 options": options(40),
    "American put": [option(300, 1, sc.American, 105, "put")],
    "autocallable note": [trade(sc.Autocallable, 320, 100, **NOTE)],
    "autocallable swap, sold": [trade(sc.Autocallable, 320, -100, funding_spread=0.005, **NOTE)],
    "up-and-out call": [
        sc.Barrier("trade", expiry=200 / 365, strike=100, option="call", barrier=120, kind="up-and-out")
    ],
}


def figures(book, times, paths):
    trades = [
        dataclasses.replace(each, id=f"{name} {i}", netting_set=name)
        for name in AGREEMENTS
        for i, each in enumerate(book)
    ]
    sets = [sc.NettingSet(name, BANK, terms) for name, terms in AGREEMENTS.items()]
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), times, market=MARKET, steps_per_year=12)
    found = sc.Valuation(sc.Portfolio(trades, sets), scenario).run(paths)
    return np.array([found.cva, found.basel_eepe, found.peak_pfe])


def largest_errors(book, paths):
    last = math.ceil(max(each.expiry for each in book) * 365)
    daily = figures(book, np.arange(1, last + 1) / 365, paths)
    sparse = [figures(book, times, paths) for times in ([1], np.arange(1, 13) / 12)]
    return [" / ".join(f"{100 * x:.1f}" for x in row) for row in abs(sparse / daily - 1).max(axis=0).T]


if __name__ == "__main__":
    small = parser(__doc__).parse_args().small
    books, paths = (dict(list(BOOKS.items())[1:2]), 64) if small else (BOOKS, 32_768)
    print_table(["Book", *AGREEMENTS], ([name, *largest_errors(book, paths)] for name, book in books.items()))
