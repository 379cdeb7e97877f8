"""Draw the manual's pictures into docs/: python docs/site/pictures.py [spx_factors_1996_2012.csv.gz].

The back-test's picture needs that file, which examples/benchmarks/history.py describes.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import simcal as sc

DOCS = Path(__file__).resolve().parents[1]
WORLD = sc.RoughBergomi(xi=0.04, eta=1.9, rho=-0.9, hurst=0.07)


def margin_period(figure):
    """A bought call, without collateral and with it."""
    sets = {
        "No collateral": None,
        "Margin period of 14 days": sc.Collateral(),
        "The same, with a threshold of 5": sc.Collateral(threshold=5),
    }
    calls = [sc.European(name, netting_set=name, expiry=2, strike=100, option="call") for name in sets]
    book = sc.Portfolio(calls, [sc.NettingSet(name, collateral=terms) for name, terms in sets.items()])
    run = sc.simulate(WORLD, np.arange(1, 25) / 12, 4096, market=sc.Market(rate=0.03), portfolio=book)
    run = run[run.attrs["exposure_variables"].split()].compute()
    for name, ax in zip(sets, figure.subplots(1, 3, sharey=True), strict=True):
        sc.plot_exposure(run, ax, netting_set=name).set_title(name, pad=22)


def smiles(figure):
    run = sc.simulate(WORLD, [0.25, 1, 2], 3, seed=1)
    for path, ax in enumerate(figure.subplots(1, 3, sharey=True)):
        sc.plot_smiles(run, ax, path=path, expiry=0.3).set_title(f"Path {path}", pad=22)


def back_test(figure):
    sys.path.insert(0, str(DOCS.parent / "examples" / "benchmarks"))
    from history import spx_history

    result = sc.backtest_history(spx_history(sys.argv[1]), fit_until="2004-12-31", smiles="recalibrated")
    sc.plot_forecasts(result, figure.subplots())


if __name__ == "__main__":
    for draw in [margin_period, smiles, *[back_test] * bool(sys.argv[1:])]:
        figure = Figure(figsize=(13, 3.6), layout="constrained")
        draw(figure)
        figure.savefig(DOCS / f"{draw.__name__.replace('_', '-')}.png", dpi=90)
