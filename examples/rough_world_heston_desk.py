"""The market moves as rough Bergomi, and the desk recalibrates Heston on every path and date."""

import sys

import numpy as np

import simcal as sc

paths = 500 if "--small" in sys.argv else 10_000
world = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)
run = sc.simulate(world, times=np.arange(1, 61) / 12, paths=paths, seed=1, calibrator=sc.DirectNet(sc.Heston))
fits = run[["params", "fit_error", "status"]].compute()

print("On day 0:", run.day0_params.to_series().round(3).to_dict())
yearly = fits.sel(time=[1, 2, 3, 4, 5])
table = yearly.params.median("path").to_pandas()
table["fit error, bp"] = 1e4 * yearly.fit_error.median("path")
print("Medians over paths:", table.round(3), sep="\n")
for status in sc.Status:
    if count := int((fits.status == status).sum()):
        print(f"{status.name}: {count:,} nodes")
