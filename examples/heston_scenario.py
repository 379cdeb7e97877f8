"""A Heston scenario: spots and a vol surface on every path and date, as a lazy xarray Dataset."""

import sys

import numpy as np

import simcal as sc

paths = 2_000 if "--small" in sys.argv else 100_000
model = sc.Heston(v0=0.04, kappa=1.5, theta=0.06, sigma=0.6, rho=-0.7)
market = sc.Market(spot=100, rate=0.03, dividend=0.01)
run = sc.simulate(model, times=[0.25, 0.5, 1, 2], paths=paths, seed=1, market=market)

# Nothing is computed until now, and only what is selected is kept.
nodes = run[["spot", "forward"]].assign(atm_vol=run.implied_vol.sel(expiry=0.3, z=0, drop=True)).compute()

growth = nodes.spot / nodes.forward
table = nodes.atm_vol.quantile([0.05, 0.5, 0.95], "path").T.to_pandas().add_prefix("ATM vol ")
table["spot / forward"], table["error"] = growth.mean("path"), growth.std("path") / np.sqrt(paths)
print(table.round(4))

put = float(np.maximum(1 - growth.sel(time=1), 0).mean())
print(
    f"One-year ATM put, per unit of forward: {put:.4f} from paths, {model.price(1, 1, call=False):.4f} exact"
)
