"""What one time step of recalibration costs, by calibrator, and how well each fits the same nodes."""

import sys

import numpy as np

import simcal as sc

paths, dates = (64, 4) if "--small" in sys.argv else (2_000, 24)
world = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)
calibrators = {
    "direct net": sc.DirectNet(sc.Heston),
    "solver, surrogate": sc.Solver(sc.Heston, pricer="surrogate"),
    "solver, exact": sc.Solver(sc.Heston, pricer="exact"),
    "frozen at day 0": sc.Frozen(sc.Heston),
}
table = sc.compare(sc.Scenario(world, np.arange(1, dates + 1) / 12, seed=1), paths, calibrators).to_pandas()
shown = table[["seconds_per_node", "seconds_per_step", "fit_error"]] * [1e6, 1e3, 1e4]
print(shown.set_axis(["us per node", f"ms per step of {paths:,} paths", "fit error, bp"], axis=1).round(2))
