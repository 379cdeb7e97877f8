"""Node Greeks against nested Monte Carlo, and their cost.

The world is rough Bergomi, and the direct net fits Heston. The reference bumps each node's spot or surface,
fits the model again, and prices on inner paths, whose noise is taken out of the errors.
Each trade has a netting set of its own. A rate delta's error is a share of the gross of its two parts, from
discounting and from growth, since in a funded note these nearly cancel.
"""

import dataclasses
import time

import numpy as np
from portfolio_book import BANK, MARKET, ROUGH, parser, vanillas
from printing import print_table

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
DATE, RISE = 0.4, 0.005
ONE = {"model": ROUGH, "market": MARKET}
THREE = {"model": dict.fromkeys("ABC", ROUGH), "market": MARKET, "correlation": 0.5 + 0.5 * np.eye(3)}


def apart(trades):
    return [dataclasses.replace(trade, netting_set=trade.id) for trade in trades]


def stepped(trades, world, paths, pricing, seed, **options):
    """A block after 0.4 years, and its values (node, trade)."""
    book = sc.Portfolio(apart(trades), integration="end-of-period", pricing=pricing)
    valuation = sc.Valuation(book, sc.Scenario(times=[0.2, DATE], seed=seed, **world), NET)
    block = valuation.block(paths, **options)
    return block, [block.step(step) for step in valuation.scenario.steps(paths)][-1].values.T


def last_greeks(trades, world, paths, pricing, seed):
    """Delta, total vega and rate delta after 0.4 years. Each is (node, trade)."""
    greeks = stepped(trades, world, paths, pricing, seed, vega=True)[0].greeks(rates=True)
    found = greeks.delta, greeks.vega.sum(axis=-1), greeks.rate_delta.sum(axis=-1)
    return [each.reshape(-1, len(trades)) for each in found]


def discounting_part(trades, world, paths, seed):
    """The rate delta at fixed forwards. Dividends rise with the rate, so the nodes stay the same."""
    higher = dataclasses.replace(MARKET, rate=MARKET.rate + RISE, dividend=MARKET.dividend + RISE)
    before, after = (
        stepped(trades, world | {"market": each}, paths, sc.Pricing(), seed)[1] for each in (MARKET, higher)
    )
    return (after - before) / RISE


def relative_errors(found, nested, half, discounting):
    """(Greek, trade). The first half of the nested paths is as far from all as those are from the truth."""
    delta, vega, by_rate = nested
    sizes = delta, vega, abs(discounting) + abs(by_rate - discounting)
    squares = [
        ((own - exact) ** 2 - (noisy - exact) ** 2).sum(axis=0) / (size**2).sum(axis=0)
        for own, exact, noisy, size in zip(found, nested, half, sizes, strict=True)
    ]
    return np.sqrt(np.maximum(squares, 0))


def accuracy(books, nodes, inner_paths, seed):
    for trades, world in books:
        settings = (sc.Pricing(pilot_paths=0, inner_paths=inner_paths // share) for share in (1, 2))
        greeks = (last_greeks(trades, world, nodes, each, seed) for each in (sc.Pricing(), *settings))
        found = relative_errors(*greeks, discounting_part(trades, world, nodes, seed))
        for trade, errors in zip(trades, found.T, strict=True):
            yield trade.id, *(f"{each:.1%}" for each in errors)


def seconds(trades, world, variables, paths, dates):
    book = sc.Portfolio(trades, [sc.NettingSet("default", BANK)])
    start = time.process_time()
    times = 2 * np.arange(1, dates + 1) / dates
    run = sc.simulate(times=times, paths=paths, calibrator=NET, portfolio=book, **world)
    run[["cva", *variables]].compute(scheduler="sync")
    return time.process_time() - start


def costs(paths, count, dates):
    books = {
        "An autocallable, a cliquet, a barrier and an Asian": (SINGLES, ONE),
        "A worst-of autocallable": (WORST_OF, THREE),
        "100 options": (vanillas(100, 2), ONE),
    }
    for name, book in list(books.items())[-count:]:
        seconds(*book, ["vega"], 16, dates)  # this compiles
        plain, spots, every = (
            seconds(*book, more, paths, dates) for more in ([], ["delta"], ["delta", "vega"])
        )
        yield name, f"{spots / plain:.1f}", f"{every / plain:.1f}"


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", choices=("accuracy", "costs"))
    options.add_argument("--seed", type=int, default=11)
    options.add_argument("--nodes", type=int, default=48)
    options.add_argument("--inner-paths", type=int, default=2**16)
    given = options.parse_args()
    if given.only != "costs":
        books = [(SINGLES[-2:], ONE)] if given.small else [(SINGLES, ONE), (WORST_OF, THREE)]
        sizes = (2, 64) if given.small else (given.nodes, given.inner_paths)
        print_table(["Trade", "Delta", "Total vega", "Rate delta"], accuracy(books, *sizes, given.seed))
    if given.only != "accuracy":
        sizes = (16, 1, 2) if given.small else (4096, 3, 24)
        print_table(["Book", "Runs for delta and gamma", "With vega"], costs(*sizes))
