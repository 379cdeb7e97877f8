"""Time and memory for 10,000 paths x 60 monthly dates with 100 vanillas and 10 path-dependent trades.

The world is rough Bergomi, and the direct net fits Heston at every node. A small run compiles first.
"""

import resource
import time

import numpy as np
from portfolio_book import BANK, MARKET, ROUGH, parser, path_dependent, vanillas

import simcal as sc


def cva(years, paths, collateral, pricing):
    trades, sets = vanillas(100, years) + path_dependent(years), [sc.NettingSet("default", BANK, collateral)]
    run = sc.simulate(
        ROUGH,
        times=np.arange(1, 12 * years + 1) / 12,
        paths=paths,
        seed=1,
        market=MARKET,
        calibrator=sc.DirectNet(sc.Heston),
        portfolio=sc.Portfolio(trades, sets, pricing=pricing),
    )
    return run[["cva", "cva_error"]].compute()


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--collateral", action="store_true", help="a margin period, which doubles the dates")
    arguments = options.parse_args()
    terms = sc.Collateral() if arguments.collateral else None
    small = 1, 200, terms, sc.Pricing(pilot_paths=128, inner_paths=32)
    cva(*small)
    wall, processor = time.perf_counter(), time.process_time()
    result = cva(*small if arguments.small else (5, 10_000, terms, sc.Pricing()))
    print(f"CVA {result.cva.item():.4f} +- {result.cva_error.item():.4f}")
    print(f"{time.perf_counter() - wall:.1f} s, {time.process_time() - processor:.1f} s of processor time")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB (on Linux)")
