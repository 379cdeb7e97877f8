"""Compares smiles on a lognormal host's paths with simcal's own scenarios, for collateralised exotics.

A gap is the largest of the three trades', between the host's figure and simcal's own. The drift is the
largest of any trade and date, in standard errors. The cost is in processor time.
"""

import itertools
import time

import numpy as np
import xarray as xr
from portfolio_book import parser
from printing import print_table

import simcal as sc

OPTIONS = parser(__doc__)
OPTIONS.add_argument(
    "--half", action="store_true", help="four of the eight hosts, with every pair of choices"
)
GIVEN = OPTIONS.parse_args()
PATHS = 256 if GIVEN.small else 16384
MODELS = {
    "Heston": sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7),
    "rough Bergomi": sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1),
}
RATE, REVERSION, RATE_VOL, HOST_VOL, TENORS = 0.03, 0.05, 0.012, 0.25, np.array([0.25, 1, 2, 5])
CORRELATION = np.array([[1, 0.6, 0.3], [0.6, 1, 0.2], [0.3, 0.2, 1]])  # of A, B and the rate
NOTE = {"expiry": 1, "fixings": 4, "coupon": 0.02, "protection_level": 0.7, "quantity": 1e6}
TRADES = [
    sc.Autocallable("autocallable", underlying="A", netting_set="autocallable", **NOTE),
    sc.Autocallable("worst-of", underlying=["A", "B"], basket="worst", netting_set="worst-of", **NOTE),
    sc.Barrier(
        "barrier",
        expiry=1,
        strike=100,
        option="put",
        barrier=80,
        kind="down-and-in",
        underlying="A",
        quantity=1e4,
        netting_set="barrier",
    ),
]
CREDIT = sc.Credit(hazard=0.02, recovery=0.4)
BOOK = sc.Portfolio(TRADES, [sc.NettingSet(each.id, CREDIT, sc.Collateral()) for each in TRADES])


def host(times, rate_vol):
    """Two lognormal shares under a Hull-White rate, with four steps between two dates."""
    random, root = np.random.default_rng(5), np.linalg.cholesky(CORRELATION)
    loadings = -np.expm1(-REVERSION * TENORS) / REVERSION
    logs, state, account, dates = np.zeros((PATHS, 2)), np.zeros(PATHS), np.zeros(PATHS), []
    for before, now in itertools.pairwise([0, *times]):
        step = (now - before) / 4
        for time_ in np.linspace(before, now, 5)[1:]:
            moves = np.sqrt(step) * random.standard_normal((PATHS, 3)) @ root.T
            variance = rate_vol**2 * -np.expm1(-2 * REVERSION * time_) / (2 * REVERSION)
            change = (variance - REVERSION * state) * step + rate_vol * moves[:, 2]
            account, state = account + (RATE + state + 0.5 * change) * step, state + change
            logs = logs + HOST_VOL * moves[:, :2] - 0.5 * HOST_VOL**2 * step
        bonds = np.exp(-RATE * TENORS - state[:, None] * loadings - 0.5 * variance * loadings**2)
        dates.append((100 * np.exp(logs + account[:, None]), np.exp(-account), bonds))
    spot, discount, bonds = (np.stack(each, axis=1) for each in zip(*dates, strict=True))
    found = xr.Dataset(
        {"spot": (("path", "time", "underlying"), spot)}, {"time": times, "underlying": ["A", "B"]}
    )
    if rate_vol:
        found["discount"], found["bonds"] = (("path", "time"), discount), (("path", "time", "tenor"), bonds)
        found.coords["tenor"] = TENORS
    return found


def timed(function, *arguments, **options):
    start, run = time.process_time(), function(*arguments, **options)
    names = [name + part for name in ("cva", "peak_pfe", "drift") for part in ("", "_error")]
    return run[names].compute(), time.process_time() - start


def compared(name, world, rate_vol, count):
    times, market = np.arange(1, count + 1) / count, sc.Market(100, RATE)
    shared = {"portfolio": BOOK, "calibrator": sc.DirectNet(sc.Heston)}
    known = {"market": market, "driver_correlation": CORRELATION[:2, :2]}
    if rate_vol:
        known["market"] = sc.Market(100, RATE, rate_model=sc.HullWhite(REVERSION, rate_vol))
        known["rate_correlation"] = {("rate", "A"): CORRELATION[2, 0], ("rate", "B"): CORRELATION[2, 1]}
    models = dict.fromkeys("AB", world)
    timed(sc.simulate, models, [1], 16, **known, **shared)  # this loads and compiles
    own, own_cost = timed(sc.simulate, models, times, PATHS, **known, **shared)
    driven, cost = timed(
        sc.evaluate, host(times, rate_vol), model=world, market=dict.fromkeys("AB", market), **shared
    )
    gaps = (f"{float(abs(driven[x] / own[x] - 1).max()):.1%}" for x in ("cva", "peak_pfe"))
    drifts = (
        f"{float(abs(x.drift / x.drift_error).isel(exposure_time=slice(1, None)).max()):.1f}"
        for x in (driven, own)
    )
    return name, count, f"{rate_vol:.1%}", *gaps, *drifts, f"{cost / own_cost:.2f}"


hosts = list(itertools.product(MODELS.items(), (0, RATE_VOL), (4 if GIVEN.small else 12, 52)))
chosen = [2] if GIVEN.small else [0, 3, 5, 6] if GIVEN.half else range(len(hosts))
titles = (
    "Model",
    "Dates a year",
    "Rate vol",
    "Gap in CVA",
    "In peak PFE",
    "Drift",
    "On simcal's own paths",
    "Cost",
)
print_table(titles, (compared(*hosts[i][0], *hosts[i][1:]) for i in chosen))
