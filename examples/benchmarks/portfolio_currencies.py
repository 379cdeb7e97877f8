"""What three currencies with stochastic rates add to the time of the bank's book in portfolio_bank.py.

A third of the underlyings move to dollars and a third to yen, so the worst-ofs become quantos. Two FX rates
join them. The book and the paths are a tenth of the bank's, on the same 20 underlyings.
"""

import dataclasses
import tempfile
import time

import numpy as np
from portfolio_bank import KEEP, arguments
from portfolio_book import parser

import simcal as sc

RATES = {"EUR": 0.03, "USD": 0.04, "JPY": 0.01}
MODEL = sc.HullWhite(reversion=0.03, vol=0.01)


def in_three_currencies(given):
    homes = {name: list(RATES)[i % 3] for i, name in enumerate(given["model"])}
    markets = {
        name: dataclasses.replace(given["market"], currency=home, rate=RATES[home], rate_model=MODEL)
        for name, home in homes.items()
    }
    pairs = {
        f"{name}EUR": sc.Market(1, 0.03, RATES[name], currency="EUR", foreign=name) for name in ("USD", "JPY")
    }
    correlation = np.pad(given["correlation"], (0, 2), constant_values=-0.1)
    correlation[-2:, -2:] = [[1, 0.4], [0.4, 1]]
    return given | {
        "model": given["model"] | dict.fromkeys(pairs, sc.Heston(0.01, 1.5, 0.01, 0.15, 0.1)),
        "market": markets | pairs,
        "correlation": correlation,
        "rate_correlation": {("EUR", "USD"): 0.5, **{(home, name): 0.1 for name, home in homes.items()}},
    }


def seconds(paths, given):
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        sc.simulate(paths=paths, store=folder, keep=KEEP, **given)
        return time.process_time() - start


if __name__ == "__main__":
    paths, given = 16, arguments(3, 3, 1, 0, 2, years=1)
    if not parser(__doc__).parse_args().small:
        seconds(paths, in_three_currencies(arguments(3, 20, 4, 1, 2, years=1)))  # this compiles
        paths, given = 500, arguments(20, 950, 40, 10, 20)
    one, three = (seconds(paths, each) for each in (given, in_three_currencies(given)))
    print(f"one currency {one:.1f} s, three with stochastic rates {three:.1f} s: {three / one - 1:+.0%}")
