"""CVA and peak PFE of path-dependent trades under the direct net and under the exact solver.

The world is rough Bergomi with a piecewise curve, fitted to a quote file if one is given. Both calibrators
see the same paths, and each has its own regressions.
"""

import dataclasses

import numpy as np
from portfolio_book import BANK, MARKET, ROUGH, parser, path_dependent
from printing import print_table

import simcal as sc
from simcal.calibration.labelled import fitted_model


def gaps(world, years, dates, paths, pricing, calibrators):
    """The first calibrator's CVA and peak PFE relative to the second's, (2, trade), and the trades' names."""
    trades = [dataclasses.replace(trade, netting_set=trade.id) for trade in path_dependent(years)]
    portfolio = sc.Portfolio(trades, [sc.NettingSet(trade.id, BANK) for trade in trades], pricing=pricing)
    scenario = sc.Scenario(world, np.linspace(0, years, dates + 1)[1:], market=MARKET, seed=1)
    first, second = (sc.Valuation(portfolio, scenario, each).run(paths) for each in calibrators)
    return np.array([first.cva / second.cva, first.pfe.max(axis=1) / second.pfe.max(axis=1)]) - 1, first.trade


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--quotes", help="a quote file, such as the SPX vols of 15 February 2023")
    options.add_argument("--years", type=int, default=2)
    arguments, world = options.parse_args(), ROUGH
    if arguments.quotes:
        world = fitted_model(
            sc.Solver(sc.RoughBergomi, curve="piecewise").calibrate(sc.read_quotes(arguments.quotes))
        )
    sizes = arguments.years, 12 * arguments.years, 4096, sc.Pricing()
    if arguments.small:
        sizes = 1, 1, 64, sc.Pricing(pilot_paths=128)
    table, names = gaps(world, *sizes, (sc.DirectNet(sc.Heston), sc.Solver(sc.Heston, pricer="exact")))
    rows = ((name, f"{cva:+.2%}", f"{pfe:+.2%}") for name, (cva, pfe) in zip(names, table.T, strict=True))
    print_table(["Trade", "CVA", "Peak PFE"], rows)
