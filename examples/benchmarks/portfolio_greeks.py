"""Node Greeks against nested Monte Carlo, and their cost.

The world is rough Bergomi, and the direct net fits Heston. The reference bumps each node's spot or surface,
fits the model again, and prices on inner paths, whose noise is taken out of the errors.
Each trade has a netting set of its own.
"""

import dataclasses
import time

import numpy as np
from portfolio_book import BANK, MARKET, ROUGH, parser, vanillas

import simcal as sc

NET, CALL = sc.DirectNet(sc.Heston), {"expiry": 1.5, "strike": 100, "option": "call"}
NOTE = {"expiry": 2, "fixings": 4, "coupon": 0.04, "protection_level": 0.7, "quantity": 100}
SINGLES = [
    sc.Autocallable("autocallable", **NOTE),
    sc.Cliquet("cliquet", expiry=1.5, fixings=6, local_cap=0.05, global_floor=0, quantity=100),
    sc.Barrier("barrier", fixings=18, barrier=130, kind="up-and-out", **CALL),
    sc.Asian("Asian", fixings=6, **CALL),
]
WORST_OF = [sc.Autocallable("worst-of", underlying=["A", "B", "C"], basket="worst", **NOTE)]
ONE = {"model": ROUGH, "market": MARKET}
THREE = {"model": dict.fromkeys("ABC", ROUGH), "market": MARKET, "correlation": 0.5 + 0.5 * np.eye(3)}


def apart(trades):
    return [dataclasses.replace(trade, netting_set=trade.id) for trade in trades]


def last_greeks(trades, world, paths, pricing, seed):
    """(delta or total vega, node and underlying, trade), after 0.4 years."""
    book = sc.Portfolio(apart(trades), integration="end-of-period", pricing=pricing)
    valuation = sc.Valuation(book, sc.Scenario(times=[0.2, 0.4], seed=seed, **world), NET)
    block = valuation.block(paths, vega=True)
    for step in valuation.scenario.steps(paths):
        block.step(step)
    greeks = block.greeks()
    return np.array([greeks.delta, greeks.vega.sum(axis=-1)]).reshape(2, -1, len(trades))


def accuracy(nodes, inner_paths, seed):
    for trades, world in (SINGLES, ONE), (WORST_OF, THREE):
        settings = (sc.Pricing(pilot_paths=0, inner_paths=inner_paths // share) for share in (1, 2))
        found, nested, half = (
            last_greeks(trades, world, nodes, each, seed) for each in (sc.Pricing(), *settings)
        )
        # The first half of the nested paths lies as far from all of them as those do from the truth.
        gaps, noise, sizes = ((each**2).sum(axis=1) for each in (found - nested, half - nested, nested))
        errors = np.sqrt((gaps - noise).clip(0) / sizes)
        for trade, (delta, vega) in zip(trades, errors.T, strict=True):
            print(f"{trade.id}: RMS error of delta {delta:.1%}, of total vega {vega:.1%}")


def seconds(trades, world, variables, paths):
    book = sc.Portfolio(trades, [sc.NettingSet("default", BANK)])
    start = time.process_time()
    run = sc.simulate(times=np.arange(1, 25) / 12, paths=paths, calibrator=NET, portfolio=book, **world)
    run[["cva", *variables]].compute(scheduler="sync")
    return time.process_time() - start


def costs(paths):
    books = {
        "the four trades on one underlying": (SINGLES, ONE),
        "the worst-of": (WORST_OF, THREE),
        "100 options": (vanillas(100, 2), ONE),
    }
    for name, book in books.items():
        seconds(*book, ["vega"], 16)  # this compiles
        plain, spots, every = (seconds(*book, more, paths) for more in ([], ["delta"], ["delta", "vega"]))
        print(f"{name}: delta and gamma take {spots / plain:.1f} runs, and with vega {every / plain:.1f}")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", choices=("accuracy", "costs"))
    options.add_argument("--seed", type=int, default=11)
    options.add_argument("--nodes", type=int, default=48)
    options.add_argument("--inner-paths", type=int, default=2**16)
    given = options.parse_args()
    if given.only != "costs":
        accuracy(*((4, 256) if given.small else (given.nodes, given.inner_paths)), given.seed)
    if given.only != "accuracy":
        costs(256 if given.small else 4096)
