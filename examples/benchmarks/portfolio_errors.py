"""Whether reported standard errors can be believed: each figure's spread over seeds, over its reported error.

The trades are a half-year Asian put and an up-and-out call, each in a netting set with full collateral, and
the put once more without. The world is rough Bergomi, and the direct net fits Heston. With 20 seeds, chance
alone moves a ratio by about 0.16.
"""

import dataclasses

import numpy as np
from portfolio_book import BANK, MARKET, ROUGH, parser
from printing import print_table

import simcal as sc

TERMS = {"expiry": 0.5, "fixings": 6, "quantity": 1e5}
PUT = sc.Asian("put", netting_set="put", strike=95, option="put", **TERMS)
CALL = sc.Barrier(
    "call", netting_set="call", strike=100, option="call", barrier=120, kind="up-and-out", **TERMS
)
BOOK = sc.Portfolio(
    [PUT, CALL, dataclasses.replace(PUT, id="bare", netting_set="bare")],
    [*(sc.NettingSet(name, BANK, sc.Collateral()) for name in ("put", "call")), sc.NettingSet("bare", BANK)],
    pricing=sc.Pricing(pilot_paths=1024),
)


def exposure(scenario, paths):
    run = sc.Valuation(BOOK, scenario, sc.DirectNet(sc.Heston)).run(paths)
    found = {name: (getattr(run, name), run.errors[name]) for name in ("cva", "peak_pfe")}
    middle = abs(run.time - 0.25).argmin()
    return found | {
        f"{name} at 3M": (getattr(run, name)[:, middle], run.errors[name][:, middle])
        for name in ("epe", "pfe", "drift")
    }


def var(scenario, paths):
    run = sc.value_at_risk(scenario, 2 * paths, portfolio=BOOK, calibrator=sc.DirectNet(sc.Heston), days=1)
    return {f"one-day {name}": (run[name].values, run[f"{name}_error"].values) for name in ("var", "es")}


def sensitivities(scenario, paths):
    risk = sc.cva_sensitivities(sc.Valuation(BOOK, scenario, sc.DirectNet(sc.Heston)), paths)
    return {"CVA delta": (risk.delta[0], risk.delta_error[0]), "CVA vega": (risk.vega[0], risk.vega_error[0])}


def comparison(scenario, paths):
    row = sc.compare(scenario, paths, {"net": sc.DirectNet(sc.Heston)}, portfolio=BOOK).sel(calibrator="net")
    return {"CVA gap": (row["cva_gap"].values, row["cva_gap_error"].values)}


PARTS = {each.__name__: each for each in (exposure, var, sensitivities, comparison)}


def ratios(parts, seeds, paths):
    for part in parts:
        scenarios = (sc.Scenario(ROUGH, [0.25, 0.5], market=MARKET, seed=seed) for seed in range(seeds))
        runs = [PARTS[part](each, paths) for each in scenarios]
        for name in runs[0]:
            figures, errors = np.moveaxis([each[name] for each in runs], 1, 0)
            found = figures.std(axis=0, ddof=1) / np.sqrt((errors**2).mean(axis=0))
            yield name, *(f"{each:.2f}" for each in found)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_argument("--seeds", type=int, default=20)
    options.add_argument("--paths", type=int, default=2048)
    chosen = options.parse_args()
    seeds, paths = (3, 256) if chosen.small else (chosen.seeds, chosen.paths)
    print_table(
        ["Figure", *(f"`{each.id}`" for each in BOOK.netting_sets)], ratios(chosen.only, seeds, paths)
    )
