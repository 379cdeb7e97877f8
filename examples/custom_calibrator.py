"""A calibrator of one's own: keep the day-0 shape, and move only v0 with the short ATM vol."""

import sys

import simcal as sc


class ShortVol(sc.Calibrator):
    model = sc.Heston

    def fit(self, vols, grid, start=None):
        if start is None:  # day 0
            return sc.Solver(self.model).fit(vols, grid)
        params = start.copy()
        params[:, 0] = vols[:, 0, grid.strikes.index(0)] ** 2
        return sc.measure_fit(self.model, params, vols, grid)


sc.check_calibrator(ShortVol())

world = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)
paths = 100 if "--small" in sys.argv else 10_000
for calibrator in (sc.Frozen(sc.Heston), ShortVol(), sc.DirectNet(sc.Heston)):
    run = sc.simulate(world, times=[0.5, 1, 2], paths=paths, seed=1, calibrator=calibrator)
    excess = sc.backtest(run, calibrator).excess_error.values
    print(f"{type(calibrator).__name__:10} excess error by date, in bp: {excess.round(2)}")
