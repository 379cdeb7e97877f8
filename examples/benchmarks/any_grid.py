"""The direct net away from its own job: other grids, holes, weights, and worlds that are hard for it.

Excess errors are against the exact solver with four starts, on a tenth of the nodes. Times are on one core.
"""

import time

import numpy as np
from portfolio_book import parser
from printing import duration, print_table

import simcal as sc
from simcal.calibration.monitor import excess_errors

ROUGH = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
DATES = [0.25, 0.5, 1, 2, 3, 5]
GRIDS = {
    "z, 7 x 6": sc.Grid(["2W", "1M", "3M", "6M", "1Y", "2Y", "3Y"], z=[-2, -1.2, -0.5, 0, 0.6, 1.2]),
    "delta, 8 x 5": sc.Grid(
        ["1M", "2M", "3M", "6M", "9M", "1Y", "2Y", "5Y"], delta=[-0.1, -0.25, 0.5, 0.25, 0.1]
    ),
    "moneyness, 6 x 7": sc.Grid(
        ["1M", "3M", "6M", "1Y", "18M", "2Y"], moneyness=[0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.2]
    ),
}


def nodes(world, grid, paths):
    return np.concatenate([s.implied_vol for s in sc.Scenario(world, DATES, seed=5, grid=grid).steps(paths)])


def row(label, calibrator, vols, grid):
    calibrator.fit(vols[:64], grid)
    costs = []
    for _ in range(2):
        start = time.process_time()
        fit = calibrator.fit(vols, grid)
        costs.append((time.process_time() - start) / len(vols))
    some = np.random.default_rng(0).choice(len(vols), max(len(vols) // 10, 1), replace=False)
    exact = not calibrator.model.numerics.slow_reference
    excess = excess_errors(calibrator, vols[some], grid, fit.params[some], exact=exact)["excess_error"]
    errors = f"{np.nanmean(excess):.2f} bp", f"{np.nanmax(excess):.1f} bp"
    return label, duration(min(costs)), *errors, f"{np.mean(fit.status == sc.Status.REPAIRED):.1%}"


def grids(paths):
    """Rough Bergomi nodes with 10% holes and vega weights, then other options on the default grid."""
    random, default = np.random.default_rng(0), sc.Grid.of("default")
    for label, grid in GRIDS.items():
        vols = nodes(ROUGH, grid, paths)
        vols[random.random(vols.shape) < 0.1] = np.nan
        yield row(
            f"{label}, with 10% holes and vega weights", sc.DirectNet(sc.Heston, weights="vega"), vols, grid
        )
    vols = nodes(ROUGH, default, paths)
    yield row("kappa fixed", sc.DirectNet(sc.Heston, fixed={"kappa": 2}), vols, default)
    short = (default.times <= 0.6)[:, None]
    yield row("expiries to 0.6 years", sc.DirectNet(sc.Heston, weights=short), vols, default)
    yield row(
        "rough Bergomi's net, piecewise, with vega weights",
        sc.DirectNet(sc.RoughBergomi, curve="piecewise", weights="vega"),
        vols,
        default,
    )
    vols[:, 2, 3] = np.nan
    yield row("one hole", sc.DirectNet(sc.Heston), vols, default)


def worlds(paths):
    """`DirectNet(Heston)` on the default grid and the paper's."""
    for world in (
        ROUGH,
        sc.RoughBergomi(0.04, 3, -0.7, 0.1),
        sc.RoughBergomi(0.04, 5, -0.7, 0.1),
        sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7),
        sc.Heston(0.04, 0.5, 0.04, 1, -0.9),
    ):
        # From eta 3, many nodes have the paper's strikes hundreds of deviations away, and take milliseconds.
        for name in ("default", "paper")[: 1 if getattr(world, "eta", 0) >= 3 else 2]:
            yield row(
                f"`{world}`, {name} grid",
                sc.DirectNet(sc.Heston),
                nodes(world, name, paths),
                sc.Grid.of(name),
            )


if __name__ == "__main__":
    paths = 1 if parser(__doc__).parse_args().small else 512
    titles = ["`DirectNet(Heston)`", "Time a node", "Mean excess error", "Worst", "Repaired"]
    print_table(titles, (each for part in (grids, worlds) for each in part(paths)))
