"""Draw the README's picture, as overview.png, with the report's plot functions."""

import sys

import numpy as np
from matplotlib.figure import Figure

import simcal as sc

world = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)
settings = {"times": np.arange(1, 61) / 12, "paths": 100 if "--small" in sys.argv else 4000, "seed": 1}
fitted, frozen = (
    sc.simulate(world, calibrator=kind(sc.Heston), **settings).compute() for kind in (sc.DirectNet, sc.Frozen)
)

figure = Figure(figsize=(13, 3.6), layout="constrained")
vols, sigmas, errors = figure.subplots(1, 3)
sc.plot_atm_vol(fitted, ax=vols).set_title("A rough Bergomi world", pad=22)
sc.plot_param(fitted, ax=sigmas, param="sigma").set_title("Heston, recalibrated at every node", pad=22)
for label, run in (("frozen on day 0", frozen), ("direct net", fitted)):
    errors.plot(run.time, 1e4 * run.fit_error.mean("path"), label=label)
errors.set_title("What freezing costs", pad=22)
errors.set(xlabel="years from day 0", ylabel="mean fit error (bp of vol)", ylim=0)
errors.legend(frameon=False)
figure.savefig("overview.png", dpi=90)
print("Wrote overview.png")
