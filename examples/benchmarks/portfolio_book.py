"""The trades that the portfolio benchmarks share. Strikes are for a spot of 100."""

import argparse

import numpy as np

import simcal as sc

ROUGH = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1)
MARKET = sc.Market(spot=100, rate=0.03, dividend=0.01)
BANK = sc.Credit(hazard=0.02, recovery=0.4)


def lookback(spots):
    return spots.max(axis=1) - spots[:, -1]


def path_dependent(years, scale=1.0):
    """Ten bought trades. The up-and-out call is watched daily, and runs for at most two years."""
    months, weeks, call, put = 12 * years, 48 * years, {"option": "call"}, {"option": "put"}
    limits = {"local_floor": -0.02, "local_cap": 0.02, "global_floor": 0}
    note = {"coupon": 0.04, "call_level": 1.05, "coupon_level": 0.8, "protection_level": 0.7, "memory": True}
    terms = {"expiry": years, "strike": 100 * scale}
    return [
        sc.ForwardStart("forward start", start=0.75 * years, expiry=years, **call),
        sc.Cliquet("monthly cliquet", expiry=years, fixings=months, quantity=100, **limits),
        sc.Cliquet(
            "quarterly cliquet", expiry=years, fixings=4 * years, local_cap=0.05, global_floor=0, quantity=100
        ),
        sc.Barrier("down-and-in put", kind="down-and-in", barrier=75 * scale, fixings=weeks, **terms, **put),
        sc.Barrier(
            "down-and-out call", kind="down-and-out", barrier=85 * scale, fixings=weeks, **terms, **call
        ),
        sc.Barrier(
            "up-and-out call",
            kind="up-and-out",
            barrier=130 * scale,
            **terms | {"expiry": min(years, 2)},
            **call,
        ),
        sc.Asian("Asian call", fixings=months, **terms, **call),
        sc.Asian("geometric Asian put", fixings=months, average="geometric", **terms, **put),
        sc.Autocallable("autocallable", expiry=years, fixings=2 * years, quantity=100, **note),
        sc.Payoff("lookback put", expiry=years, fixings=4 * years, payoff=lookback),
    ]


def vanillas(count, years):
    """Bought and sold calls and puts, each with an expiry of its own."""
    random = np.random.default_rng(0)
    return [
        sc.European(
            f"vanilla {i}",
            expiry=random.uniform(0.25, years),
            strike=random.uniform(70, 130),
            option=("call", "put")[i % 2],
            quantity=random.choice([-1, 1]),
        )
        for i in range(count)
    ]


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--small", action="store_true", help="a few seconds, and less exact")
    return options
