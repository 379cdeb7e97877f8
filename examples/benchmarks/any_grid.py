"""The direct net away from its own job: other grids, holes, weights, and worlds that are hard for it.

    python examples/benchmarks/any_grid.py [grids] [worlds]

Excess errors are against the exact solver with four starts, on a sample. Times are on one core.
"""

import sys
import time

import numpy as np

import simcal as sc
from simcal.calibration.monitor import excess_errors

ROUGH = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07)
DATES, PATHS, SAMPLE = [0.25, 0.5, 1, 2, 3, 5], 512, 300
GRIDS = {
    "z, 7 x 6": sc.Grid(["2W", "1M", "3M", "6M", "1Y", "2Y", "3Y"], z=[-2, -1.2, -0.5, 0, 0.6, 1.2]),
    "delta, 8 x 5": sc.Grid(
        ["1M", "2M", "3M", "6M", "9M", "1Y", "2Y", "5Y"], delta=[-0.1, -0.25, 0.5, 0.25, 0.1]
    ),
    "moneyness, 6 x 7": sc.Grid(
        ["1M", "3M", "6M", "1Y", "18M", "2Y"], moneyness=[0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.2]
    ),
}


def nodes(world, grid):
    return np.concatenate([s.implied_vol for s in sc.Scenario(world, DATES, seed=5, grid=grid).steps(PATHS)])


def show(label, calibrator, vols, grid):
    calibrator.fit(vols[:64], grid)
    costs = []
    for _ in range(2):
        start = time.process_time()
        fit = calibrator.fit(vols, grid)
        costs.append((time.process_time() - start) / len(vols))
    some = np.random.default_rng(0).choice(len(vols), SAMPLE, replace=False)
    exact = not calibrator.model.numerics.slow_reference
    excess = excess_errors(calibrator, vols[some], grid, fit.params[some], exact=exact)["excess_error"]
    shares = ", ".join(f"{s.name.lower()} {n:.1%}" for s in sc.Status if (n := (fit.status == s).mean()))
    print(
        f"{label}: {1e6 * min(costs):.1f} us; excess error mean {np.nanmean(excess):.2f}, "
        f"worst {np.nanmax(excess):.1f} bp; {shares}",
        flush=True,
    )


def grids():
    """Rough Bergomi nodes with 10% holes and vega weights, then other options on the default grid."""
    random, default = np.random.default_rng(0), sc.Grid.of("default")
    for label, grid in GRIDS.items():
        vols = nodes(ROUGH, grid)
        vols[random.random(vols.shape) < 0.1] = np.nan
        show(label, sc.DirectNet(sc.Heston, weights="vega"), vols, grid)
    vols = nodes(ROUGH, default)
    show("kappa fixed", sc.DirectNet(sc.Heston, fixed={"kappa": 2}), vols, default)
    short = (default.times <= 0.6)[:, None]
    show("expiries to 0.6 years", sc.DirectNet(sc.Heston, weights=short), vols, default)
    show(
        "rough Bergomi, piecewise",
        sc.DirectNet(sc.RoughBergomi, curve="piecewise", weights="vega"),
        vols,
        default,
    )
    vols[:, 2, 3] = np.nan
    show("one hole", sc.DirectNet(sc.Heston), vols, default)


def worlds():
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
            show(f"{world}, {name}", sc.DirectNet(sc.Heston), nodes(world, name), sc.Grid.of(name))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["grids", "worlds"]:
        {"grids": grids, "worlds": worlds}[part]()
