"""The figures for Bates, rough Heston and local vol in docs/validation.md and docs/models.md.

    python examples/benchmarks/model_accuracy.py [PART ...] [--scale S] [--spx QUOTES.csv]

The parts are surrogates, paths and nets. `--scale` multiplies the sample sizes. With `--spx`,
the nets are also tried on the scenario that is anchored to those quotes.
"""

import argparse
import functools
import math
import time
from pathlib import Path

import numpy as np
from accuracy import GRID, nodes_of
from printing import print_table
from scipy.stats import norm, qmc

import simcal as sc
from simcal.calibration.monitor import excess_errors
from simcal.calibration.objective import Objective
from simcal.calibration.quote_fit import fit_quotes
from simcal.kernels.black import implied_vol
from simcal.kernels.simd import LANES
from simcal.models.family import Family

Z = np.linspace(-2.5, 1.5, 9)
WIDE = sc.Grid(np.array([7, 30, 91, 365, 730, 1825]) / 365, z=Z)
BATES = sc.Bates(0.04, 1.5, 0.04, 0.5, -0.7, 0.5, -0.1, 0.15)
ROUGH = [
    sc.RoughHeston(0.04, 0.3, -0.7, 0.1),
    sc.RoughHeston(0.04, 0.5, -0.9, 0.03, 1),
    sc.RoughHeston(0.04, 0.5, -0.7, 0.45, 2),
]


def timed(work, repeats=3):
    """The result, and the least CPU time in seconds."""
    times = []
    for _ in range(repeats):
        start, result = time.process_time(), work()
        times.append(time.process_time() - start)
    return result, min(times)


def surrogates(scale, _arguments, random):
    def report(label, found, exact):
        gaps = (
            (found.reshape(exact.shape) - exact)
            * 1e4
            * np.minimum(1, 0.2 / exact[:, :, 5].mean(axis=1))[:, None, None]
        )
        each = np.sqrt(np.mean(gaps**2, axis=(1, 2)))
        overall = np.sqrt(np.nanmean(each**2))
        rows.append((label, f"{overall:.2f} bp", f"{np.nanmax(each):.1f} bp", f"{np.isnan(each).mean():.1%}"))

    rows = []
    for family in (Family(sc.Bates), Family(sc.RoughHeston, extra=("kappa",))):
        low, high = np.array([each.typical for each in family.parameters]).T
        params = random.uniform(low, high, (math.ceil(200 * scale), len(low)))
        report(
            f"{family.model.name}, typical ranges",
            family.surrogate_surfaces(params, WIDE),
            family.reference_surfaces(params, WIDE),
        )
    found, exact = [], []
    for seed in range(math.ceil(10 * scale)):
        world = Family(sc.RoughHeston).random_world(random)
        for step in sc.Scenario(world, [0.1, 1, 5], seed=seed).steps(4):
            found += list(step.implied_vol)
            exact += [step["underlying"].model(row).surface() for row in range(4)]
    report("rough-heston, nodes", np.array(found), np.array(exact))
    print_table(["Surfaces", "RMS error", "Worst surface", "Outside the domain"], rows)


def paths(scale, _arguments, _random):
    """The worst gap over z between a model's vols and those of its inner paths, on Sobol points."""
    count, rows = 2 ** round(16 + np.log2(scale)), []
    for model in [BATES, *ROUGH, sc.LocalVol(0.04, 1.2, -0.7, 0.45), sc.LocalVol(0.04, 1.8, -0.78, 0.48)]:
        family = Family.of(type(model), "flat", named=["kappa"])
        params, gaps = np.tile([getattr(model, name) for name in family.names], (count, 1)), []
        for expiry, steps in ((1 / 12, 21), (1, 250), (1 / 12, 5), (1, 52)):
            normals, logs = sobol_normals(count, steps), []
            # Jumps are pseudo-random, and differ from one date to the next.
            for start in range(12 if isinstance(model, sc.Bates) else 1):
                (dynamics, state), times = family.dynamics(params), np.linspace(0, expiry, steps + 1)
                dynamics.advance(state, start + times, normals, np.empty_like(normals[0]))
                logs.append(state[:, 0].ravel())
            strikes = np.exp(Z * model.implied_vol(expiry, 1) * np.sqrt(expiry))
            spots = np.exp(np.concatenate(logs), dtype=float)
            prices = np.maximum(
                (spots[:, None] / spots.mean() - strikes) * np.where(strikes < 1, -1, 1), 0
            ).mean(axis=0)
            gaps.append(
                1e4
                * abs(
                    implied_vol(prices, 1, strikes, expiry, strikes >= 1) - model.implied_vol(expiry, strikes)
                ).max()
            )
        rows.append((f"`{model}`", *(f"{gap:.0f} bp" for gap in gaps)))
    print_table(["Model", "Daily steps: a month", "A year", "Weekly steps: a month", "A year"], rows)


@functools.cache
def sobol_normals(count, steps):
    """(driver, tile, step, LANES), with the first coordinates on the paths' principal components."""
    points = norm.ppf(qmc.Sobol(2 * steps, seed=0).random(count) + 2.0**-31).astype(np.float32)
    waves = np.cos(np.pi * np.outer(np.arange(steps), np.arange(steps) + 0.5) / steps)
    waves = (waves / np.linalg.norm(waves, axis=1, keepdims=True)).astype(np.float32)
    normals = np.array([points[:, driver::2] @ waves for driver in range(2)])
    return np.ascontiguousarray(normals.reshape(2, -1, LANES, steps).swapaxes(2, 3))


def anchored_nodes(file, count):
    fit = fit_quotes(sc.read_quotes(file), sc.RoughBergomi)
    scenario = sc.Scenario(fit.model, [0.1, 0.5, 1, 2, 3, 5], market=fit.market, seed=1)
    return np.concatenate([step.implied_vol for step in scenario.steps(count)])


def nets(scale, arguments, random):
    sets = {"rough Bergomi nodes": nodes_of(sc.RoughBergomi, GRID, math.ceil(100 * scale), random)}
    if arguments.spx:
        sets["anchored SPX nodes"] = anchored_nodes(arguments.spx, round(800 * scale))
    for label, vols in sets.items():
        sample = random.choice(len(vols), math.ceil(60 * scale), replace=False)
        for model, curve in [
            (sc.Heston, None),
            (sc.Bates, None),
            (sc.RoughHeston, None),
            (sc.RoughHeston, "piecewise"),
            (sc.LocalVol, None),
            (sc.RoughBergomi, None),
            (sc.RoughBergomi, "piecewise"),
        ]:
            net = sc.DirectNet(model, curve=curve)
            fit, seconds = timed(lambda: net.fit(vols, GRID))  # noqa: B023
            figures = excess_errors(
                net, vols[sample], GRID, fit.params[sample], exact=model is not sc.RoughBergomi
            )
            print(
                f"{label}, {model.name} {curve or ''}: best fit {figures['best_error'].mean():.1f} bp "
                f"(the net's, on all: {Objective.on_grid(vols, GRID).in_bp(fit.fit_error).mean():.1f}), "
                f"excess {figures['excess_error'].mean():.2f} bp, {1e6 * seconds / len(vols):.2f} us a node, "
                f"{(fit.status == sc.Status.REPAIRED).mean():.2%} repaired"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (surrogates, paths, nets)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--spx", type=Path)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.scale, arguments, np.random.default_rng(1))
