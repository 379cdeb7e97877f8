"""What the fixtures send to other processes. Pickle cannot find it in one of several conftest modules."""

import numpy as np

import simcal as sc


class KnownHeston:
    """An exact calibrator for the surfaces of one Heston world, in which only the variance moves."""

    model = sc.Heston

    def __init__(self, world):
        self.world, self._tables = world, {}

    def fit(self, vols, grid, start=None):
        variances = np.linspace(0, 2, 400) ** 2
        if grid not in self._tables:
            models = (sc.Heston(v, *self.world.params[1:]) for v in variances)
            self._tables[grid] = [model.implied_vol(grid.expiries[0], 1.0) ** 2 for model in models]
        params = np.tile(self.world.params, (len(vols), 1))
        params[:, 0] = np.interp(vols[:, 0, grid.strikes.index(0)] ** 2, self._tables[grid], variances)
        return sc.Fit(params, np.zeros(len(vols)), np.ones(len(vols)))


def lookback(spots):
    return spots.max(axis=1) - spots[:, -1]


def straddle_price(market):
    return market.option(100, 0.8, "call") + market.option(100, 0.8, "put")


def straddle_payoff(spot):
    return abs(spot - 100)
