"""A figure of your own: how often a netting set is worth more than a limit, and its value on those paths."""

import simcal as sc


class OverLimit(sc.Measure):
    def __init__(self, limit):
        self.limit = limit

    def at(self, date):
        over = date.net_values > self.limit  # (netting set, path)
        return {
            "breach": over,
            "excess": date.discount * (date.net_values - self.limit) * over,
            "vol_of_vol": date.fit().params[:, 3],  # of the Heston model that was fitted at each node
        }


world = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)
book = sc.Portfolio([sc.European("put", expiry=1, strike=95, option="put", quantity=1000)])
options = {"calibrator": sc.DirectNet(sc.Heston), "portfolio": book, "measures": [OverLimit(10_000)]}

if __name__ == "__main__":
    run = sc.simulate(world, [0.25, 0.5, 0.75], 4096, **options)
    print(run[["breach", "breach_error", "excess", "vol_of_vol"]].compute().to_dataframe())
