"""Node Greeks against nested Monte Carlo, and their cost.

The world is rough Bergomi, and the direct net fits Heston. Nested Monte Carlo takes the same bumps.
"""

import dataclasses
import time

import numpy as np
from portfolio_book import BANK, MARKET, ROUGH, parser

import simcal as sc

CALL = {"expiry": 1.5, "strike": 100, "option": "call"}
TRADES = [
    sc.Autocallable("autocallable", expiry=2, fixings=4, coupon=0.04, protection_level=0.7, quantity=100),
    sc.Cliquet("cliquet", expiry=1.5, fixings=6, local_cap=0.05, global_floor=0, quantity=100),
    sc.Barrier("barrier", fixings=18, barrier=130, kind="up-and-out", **CALL),
    sc.Asian("Asian", fixings=6, **CALL),
]
TRADES = [dataclasses.replace(trade, netting_set=trade.id) for trade in TRADES]
NET = sc.DirectNet(sc.Heston)


def last_greeks(paths, pricing):
    book = sc.Portfolio(TRADES, integration="end-of-period", pricing=pricing)
    valuation = sc.Valuation(book, sc.Scenario(ROUGH, [0.1, 0.2, 0.3, 0.4], market=MARKET), NET)
    block = valuation.block(paths, vega=True)
    for step in valuation.scenario.steps(paths):
        block.step(step)
    greeks = block.greeks()
    return np.array([greeks.delta[:, 0], greeks.vega[:, 0].sum(axis=-1)])


def seconds(variables, paths):
    book = sc.Portfolio(TRADES, [sc.NettingSet(trade.id, BANK) for trade in TRADES])
    start = time.process_time()
    run = sc.simulate(ROUGH, np.arange(1, 25) / 12, paths, market=MARKET, calibrator=NET, portfolio=book)
    run[variables].compute(scheduler="sync")
    return time.process_time() - start


if __name__ == "__main__":
    small = parser(__doc__).parse_args().small
    nodes, paths = (4, 256) if small else (32, 4096)
    nested = last_greeks(nodes, sc.Pricing(pilot_paths=0, inner_paths=256 if small else 16_384))
    errors = np.sqrt(((last_greeks(nodes, sc.Pricing()) - nested) ** 2).mean(1) / (nested**2).mean(1))
    for trade, (delta, vega) in zip(TRADES, errors.T, strict=True):
        print(f"{trade.id}: RMS error of delta {delta:.1%}, of total vega {vega:.1%}")
    seconds(["cva", "vega"], 16)  # this compiles
    plain, spots, every = (seconds(["cva", *more], paths) for more in ([], ["delta"], ["delta", "vega"]))
    print(f"delta and gamma take {spots / plain:.1f} runs, and with vega {every / plain:.1f}")
