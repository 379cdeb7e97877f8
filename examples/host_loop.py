"""A host engine keeps its own loop, spots, rates and surfaces, and asks simcal for fits and values."""

import sys

import numpy as np

import simcal as sc

paths, random = 500 if "--small" in sys.argv else 4000, np.random.default_rng(1)
grid = sc.Grid.of("default")
expiries, z = np.array(grid.expiries)[:, None], np.array(grid.strikes)


def surfaces(vol):
    """The host's own smile, (path, expiry, z): the level reverts to 20%, under a fixed skew."""
    atm = 0.2 * (vol[:, None, None] / 0.2) ** np.exp(-expiries)
    return atm * (1 - 0.15 * z + 0.015 * z**2)


trades = [
    sc.European("put", expiry=1, strike=95, option="put"),
    sc.Asian("Asian", expiry=1, fixings=12, strike=100, option="call"),
]
host = sc.Host(
    sc.Portfolio(trades, [sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4))]),
    times=np.arange(1, 13) / 12,
    market=sc.Market(spot=100, rate=0.03),
    today=surfaces(np.array([0.2]))[0],
    calibrator=sc.DirectNet(sc.Heston),
)

block = host.block(paths)
spot, vol, rate, discount = (np.full(paths, start) for start in (100, 0.2, 0.03, 1.0))
for time, length in zip(host.times, np.diff(host.times, prepend=0), strict=True):
    spot_move, vol_move, rate_move = np.sqrt(length) * random.standard_normal((3, paths))
    spot = spot * np.exp((rate - vol**2 / 2) * length + vol * spot_move)
    discount = discount * np.exp(-rate * length)
    vol = 0.2 * (vol / 0.2) ** np.exp(-length) * np.exp(0.4 * vol_move - 0.4 * spot_move)
    rate = rate + 0.01 * rate_move

    date = block.step(spot, surfaces(vol), discount=discount, bonds=np.exp(-np.outer(rate, expiries)))
    fit = block.fits["underlying"]
    print(
        f"{time:.2f}: mean values {date.values.mean(axis=1).round(2)}, "
        f"median v0 {np.median(fit.params[:, 0]):.4f}, fit error {1e4 * np.median(fit.fit_error):.0f} bp"
    )

print(host.exposure(block.sums()))
