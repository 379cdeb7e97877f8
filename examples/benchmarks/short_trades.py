"""Short contracts under `DirectNet(Heston)` in rough worlds, one of which has earnings on day 30.

It prints day 0's values against what the paths pay, the largest drift of the nodes' values, a near-European's
vega against the European's, in CVA too, and the cost of a node's fit. `kinds` has the gaps to the world's own
prices for eight kinds of contract, up to a year.
"""

import dataclasses
import time

import numpy as np
from portfolio_book import lookback, parser

import simcal as sc

EARNINGS = sc.Curve([29 / 365, 30 / 365, 2], [0.09, 0.09 + 0.08**2 * 365, 0.09])  # a move of 8%
WORLDS = {
    "earnings": (sc.RoughBergomi(EARNINGS, 1.0, -0.5, 0.1), 0.35, (7, 28, 35, 60)),
    "steep": (sc.RoughBergomi(0.04, 2.0, -0.8, 0.08), 0.2, (2, 14, 45, 91)),
}
MARKET, NET = sc.Market(rate=0.03), sc.DirectNet(sc.Heston)
CREDIT = sc.Credit(hazard=0.02, recovery=0.4)


def book(trades):
    trades = [dataclasses.replace(each, netting_set=each.id) for each in trades]
    return sc.Portfolio(trades, [sc.NettingSet(each.id, CREDIT) for each in trades])


def valuation(trades, world, days):
    return sc.Valuation(
        book(trades), sc.Scenario(world, np.array([0.25, 0.5, 1]) * days / 365, market=MARKET), NET
    )


def contracts(vol, days):
    years, width = days / 365, 100 * vol * np.sqrt(days / 365)
    return [
        sc.Touch("no-touch", expiry=years, kind="double-out", barrier=100 - width, upper_barrier=100 + width),
        sc.Asian("Asian", expiry=years, fixings=7, strike=100, option="put"),
    ]


def values(paths, cases):
    for name, (world, vol, lives) in WORLDS.items():
        for days in lives[:cases]:
            run = valuation(contracts(vol, days), world, days)
            drift = run.run(paths).drift
            paid = run.day0.value + drift[:, -1]
            worst = abs(drift - drift[:, -1:]).max(axis=1) / paid
            gaps = (
                f"{a:+.1%} (nodes {b:.1%})" for a, b in zip(run.day0.value / paid - 1, worst, strict=True)
            )
            print("{} {} days: no-touch {}, Asian {}".format(name, days, *gaps))


def eight_kinds(vol, days):
    years, width = days / 365, 100 * vol * np.sqrt(days / 365)
    struck, local = {"expiry": years, "strike": 100}, {"local_cap": width / 400, "local_floor": -width / 400}
    return [
        *contracts(vol, days),
        sc.Barrier(
            "up-and-out", kind="up-and-out", barrier=100 + 1.5 * width, option="call", fixings=24, **struck
        ),
        sc.Barrier(
            "knock-in", kind="down-and-in", barrier=100 - 1.5 * width, option="put", fixings=12, **struck
        ),
        sc.Autocallable("note", expiry=years, fixings=4, coupon=0.02, protection_level=1 - width / 100),
        sc.Cliquet("cliquet", expiry=years, fixings=6, global_floor=0, **local),
        sc.ForwardStart("forward start", start=years / 2, expiry=years, option="call"),
        sc.Payoff("lookback", expiry=years, fixings=6, payoff=lookback),
    ]


def kinds(paths, cases):
    nested = sc.Pricing(pilot_paths=0, inner_paths=max(paths // 256, 32))
    for name, (world, vol, _) in list(WORLDS.items())[:cases]:
        for days in (96, 120, 182, 273, 365)[:cases]:
            trades, scenario = eight_kinds(vol, days), sc.Scenario(world, [days / 365], market=MARKET)
            fitted, own = (
                sc.Valuation(sc.Portfolio(trades, pricing=nested), scenario, each).day0.value
                for each in (NET, None)
            )
            gaps = (f"{each.id} {gap:+.1%}" for each, gap in zip(trades, fitted / own - 1, strict=True))
            print(f"{name} {days} days: {', '.join(gaps)}")


def vegas(paths, cases):
    early = sc.RoughBergomi(sc.Curve(np.array([4, 5, 730]) / 365, EARNINGS.values), 1.0, -0.5, 0.1)
    worlds = ("earnings on day 5", early, 7), *((name, each[0], 14) for name, each in WORLDS.items())
    for name, world, days in worlds[:cases]:
        put, years = {"expiry": days / 365, "strike": 100, "option": "put"}, days / 365
        trades = [sc.European("put", **put), sc.Asian("twin", fixings=[years - 1e-5, years], **put)]
        run = valuation(trades, world, days)
        nodes = sc.simulate(
            world, [years / 4, years], 256, market=MARKET, calibrator=NET, portfolio=book(trades)
        )
        vega = nodes.vega.isel(time=0).sum("expiry").squeeze().transpose("netting_set", ...).values
        error = np.sqrt(np.mean((vega[1] - vega[0]) ** 2) / np.mean(vega[0] ** 2))
        found = sc.cva_sensitivities(run, paths).vega[0]
        print(f"{name}, {days} days: node vega {error:.1%} RMS, CVA's vega {found[1] / found[0] - 1:+.1%}")


def cost(paths, _cases):
    world, seconds = WORLDS["earnings"][0], []
    for calibrator in (NET, NET, None):
        run = sc.Valuation(
            book(contracts(0.35, 35)[1:]), sc.Scenario(world, [0.05, 0.1], market=MARKET), calibrator
        )
        run.run(16)
        start = time.process_time()
        run.run(paths)
        seconds.append(time.process_time() - start)
    print(
        f"a node's surface and fit: {(seconds[1] - seconds[2]) / paths / (len(run.times) - 1) * 1e6:.1f} us"
    )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", choices=["values", "kinds", "vegas", "cost"])
    options.add_argument("--paths", type=int, default=16384)
    given = options.parse_args()
    for part, paths in ((values, given.paths), (kinds, given.paths), (vegas, 512), (cost, 4096)):
        if given.only in (None, part.__name__):
            part(*(64, 1) if given.small else (paths, None))
