"""Compares bridged close-out dates with simulated ones, for a host that has its own surfaces.

Each netting set is under full collateral, so all of its exposure comes from the 14 days of the margin period.
The host has every default date, with and without its close-out date.
"""

import numpy as np
from portfolio_book import parser
from printing import print_table

import simcal as sc

PATHS = 128 if parser(__doc__).parse_args().small else 8192
DAYS = 8  # between the host's dates, so that no close-out date is among them
MODELS = {
    "Heston": sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7),
    "rough Bergomi": sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1),
}
MARKET, GRID = sc.Market(100, 0.03), sc.Grid([0.1, 0.25, 0.5, 1, 1.5], z=[-3, -2, -1, 0, 1, 2])
POSITIONS = {  # the quantities of a put, a call and a forward
    "forward": (0, 0, 1),
    "put": (1, 0, 0),
    "sold call": (0, -1, 0),
    "hedged put": (1, 0, 0.4),
    "sold straddle": (-1, -1, 0),
}
TRADES = []
for name, (puts, calls, forwards) in POSITIONS.items():
    terms = {"expiry": 1.5, "strike": 100, "netting_set": name}
    TRADES += [
        sc.European(f"{name}: {option}", option=option, quantity=quantity, **terms)
        for option, quantity in (("put", puts), ("call", calls))
        if quantity
    ]
    TRADES += [sc.Forward(f"{name}: forward", quantity=forwards, **terms)] * bool(forwards)
SETS = [sc.NettingSet(name, None, sc.Collateral(margin_period_days=14)) for name in POSITIONS]
BOOK = sc.Portfolio(TRADES, SETS, integration="end-of-period")


def gaps(world):
    """Return the gaps in each position's mean EPE and mean PFE."""
    dates = np.arange(13) * DAYS / 365
    times = np.union1d(dates, dates + 14 / 365)
    full = sc.simulate(world, times, PATHS, market=MARKET, grid=GRID)[["spot", "implied_vol"]].compute()
    true, bridged = (
        sc.evaluate(host, portfolio=BOOK, market=MARKET, times=dates[:-2])[["epe", "pfe"]].compute()
        for host in (full, full.sel(time=dates))
    )
    ratios = bridged.mean("exposure_time") / true.mean("exposure_time")
    return [[f"{each:+.1%}" for each in ratios[x].values - 1] for x in ("epe", "pfe")]


titles = [f"{name}: {figure}" for name in MODELS for figure in ("EPE", "PFE")]
columns = [column for world in MODELS.values() for column in gaps(world)]
print_table(["Position", *titles], zip(POSITIONS, *columns, strict=True))
