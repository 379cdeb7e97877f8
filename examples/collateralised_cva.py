"""CVA of a small book, without collateral and under two margin agreements, and its delta and vega."""

import sys

import numpy as np

import simcal as sc

small = "--small" in sys.argv
paths, dates = (128, 2) if small else (10_000, 12)
pricing = sc.Pricing(pilot_paths=128, inner_paths=32, inner_steps_per_year=12) if small else sc.Pricing()
world = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.8, hurst=0.1)
scenario = sc.Scenario(world, np.arange(1, dates + 1) / dates, market=sc.Market(spot=100, rate=0.03), seed=1)
trades = [
    sc.European("call", expiry=1, strike=105, option="call", quantity=1000),
    sc.European("sold put", expiry=0.7, strike=90, option="put", quantity=-1000),
    sc.Asian("Asian", expiry=1, fixings=12, strike=100, option="call", quantity=500),
    sc.Autocallable("note", expiry=1, fixings=4, coupon=0.02, protection_level=0.7, quantity=20_000),
]
agreements = {
    "no collateral": None,
    "full margin": sc.Collateral(margin_period_days=14),
    "threshold 10,000": sc.Collateral(threshold=10_000, minimum_transfer=1000, margin_period_days=14),
}

for name, collateral in agreements.items():
    terms = sc.NettingSet("default", sc.Credit(hazard=0.02, recovery=0.4), collateral)
    valuation = sc.Valuation(
        sc.Portfolio(trades, [terms], pricing=pricing), scenario, sc.DirectNet(sc.Heston)
    )
    found = valuation.run(paths)
    print(
        f"{name:17} CVA {found.cva[0]:6.1f} +- {found.errors['cva'][0]:.1f}, peak PFE {found.pfe.max():,.0f}"
    )

print("\nWith the threshold, by trade:")
print(found.to_dataset()[["trade_cva", "day0_gap", "outside_strikes"]].to_pandas().round(2))
risk = sc.cva_sensitivities(valuation, paths // 2)
print(f"CVA delta {risk.delta.item():.3f} +- {risk.delta_error.item():.3f} per unit of spot")
print(f"CVA vega {risk.vega.item() / 100:.3f} +- {risk.vega_error.item() / 100:.3f} per vol point")
