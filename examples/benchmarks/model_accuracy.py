"""The figures for Bates, rough Heston and local vol in docs/validation.md and docs/models.md.

    python examples/benchmarks/model_accuracy.py [PART ...] [--scale S] [--spx QUOTES.csv]

The parts are pricers, surrogates, paths, nodes and nets. `--scale` multiplies the sample sizes. With `--spx`,
the nets are also tried on the scenario that is anchored to those quotes. It needs QuantLib.
"""

import argparse
import functools
import time
from pathlib import Path

import numpy as np
import QuantLib as ql
from accuracy import GRID, nodes_of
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


def quantlib_vols(model, expiries, strikes, steps=256, tolerance=1e-10):
    """By adaptive integration, or with no `tolerance` by the engine's default rule."""
    today = ql.Settings.instance().evaluationDate
    flat = ql.YieldTermStructureHandle(ql.FlatForward(today, 0.0, ql.Actual365Fixed()))
    market = flat, flat, ql.QuoteHandle(ql.SimpleQuote(1.0))
    if isinstance(model, sc.Bates):
        engine = ql.BatesEngine(ql.BatesModel(ql.BatesProcess(*market, *model.params)), tolerance, 10**6)
    else:
        process = ql.HestonProcess(
            *market, model.xi, max(model.kappa, 1e-9), model.xi, model.sigma, model.rho
        )
        engine = ql.AnalyticRoughHestonEngine(ql.RoughHestonModel(process, model.hurst), tolerance, steps)
    prices = np.empty(strikes.shape)
    for at, strike in np.ndenumerate(strikes):
        payoff = ql.PlainVanillaPayoff(ql.Option.Call if strike >= 1 else ql.Option.Put, strike)
        option = ql.VanillaOption(payoff, ql.EuropeanExercise(today + round(365 * expiries[at[0]])))
        option.setPricingEngine(engine)
        prices[at] = option.NPV()
    return implied_vol(prices, 1, strikes, np.array(expiries)[:, None], strikes >= 1)


def pricers(scale, _arguments, random):
    def points(model):
        vols = model.surface(WIDE)
        return vols, (WIDE.expiries, np.exp(WIDE.log_strikes(vols)))

    low, high = np.array([each.typical for each in Family(sc.Bates).parameters]).T
    gaps = []
    for _ in range(round(20 * scale)):
        vols, at = points(model := sc.Bates(*random.uniform(low, high)))
        gaps.append(1e4 * abs(vols - quantlib_vols(model, *at, tolerance=1e-11)).max())
    print(f"Bates against QuantLib, {len(gaps)} models: worst {max(gaps):.5f} bp")
    for model in [sc.RoughHeston(0.04, 0.3, -0.7, 0.03), ROUGH[0], sc.RoughHeston(0.06, 0.4, -0.6, 0.3, 1)]:
        vols, at = points(model)
        ours = timed(lambda: model.implied_vol(WIDE.arrays[0][:, None], at[1]), 30)[1]  # noqa: B023
        converged = quantlib_vols(model, *at, 1024, 192)
        for steps in (16, 32, 64, 128, 256, 512):
            found, theirs = timed(lambda: quantlib_vols(model, *at, steps, 128))  # noqa: B023
            if abs(found - converged).max() < 0.5e-4:
                break
        print(
            f"{model}: worst {1e4 * abs(vols - converged).max():.3f} bp in {1e3 * ours:.2f} ms. Adams is "
            f"{1e4 * abs(found - converged).max():.2f} bp off at {steps} steps, "
            f"in {theirs / ours:.1f} times as long"
        )


def surrogates(scale, _arguments, random):
    def report(label, found, exact):
        gaps = (
            (found.reshape(exact.shape) - exact)
            * 1e4
            * np.minimum(1, 0.2 / exact[:, :, 5].mean(axis=1))[:, None, None]
        )
        each = np.sqrt(np.mean(gaps**2, axis=(1, 2)))
        print(
            f"{label}: {np.sqrt(np.nanmean(each**2)):.2f} bp RMS, worst surface {np.nanmax(each):.1f}, "
            f"{np.isnan(each).mean():.1%} outside"
        )

    for family in (Family(sc.Bates), Family(sc.RoughHeston, extra=("kappa",))):
        low, high = np.array([each.typical for each in family.parameters]).T
        params = random.uniform(low, high, (round(200 * scale), len(low)))
        report(
            f"{family.model.name}, typical ranges",
            family.surrogate_surfaces(params, WIDE),
            family.reference_surfaces(params, WIDE),
        )
    found, exact = [], []
    for seed in range(round(10 * scale)):
        world = Family(sc.RoughHeston).random_world(random)
        for step in sc.Scenario(world, [0.1, 1, 5], seed=seed).steps(4):
            found += list(step.implied_vol)
            exact += [step["underlying"].model(row).surface() for row in range(4)]
    report("rough-heston, nodes", np.array(found), np.array(exact))


def paths(scale, _arguments, _random):
    """The worst gap over z between a model's vols and those of its inner paths, on Sobol points."""
    count = 2 ** round(16 + np.log2(scale))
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
        print(
            model, "daily steps: {:.0f} bp at a month, {:.0f} at a year; weekly: {:.0f}, {:.0f}".format(*gaps)
        )


@functools.cache
def sobol_normals(count, steps):
    """(driver, tile, step, LANES), with the first coordinates on the paths' principal components."""
    points = norm.ppf(qmc.Sobol(2 * steps, seed=0).random(count) + 2.0**-31).astype(np.float32)
    waves = np.cos(np.pi * np.outer(np.arange(steps), np.arange(steps) + 0.5) / steps)
    waves = (waves / np.linalg.norm(waves, axis=1, keepdims=True)).astype(np.float32)
    normals = np.array([points[:, driver::2] @ waves for driver in range(2)])
    return np.ascontiguousarray(normals.reshape(2, -1, LANES, steps).swapaxes(2, 3))


def nodes(scale, _arguments, _random):
    """Options of 1.5 years, valued on the nodes' surfaces at one year, against their day-0 vols."""
    grid = sc.Grid(
        [0.5],
        z=np.sinh(np.linspace(-3, 2.5, 45)).round(9).tolist()[:24]
        + np.sinh(np.linspace(0, 2.5, 21)).tolist(),
    )
    for model in [BATES, *ROUGH]:
        strikes, sums = np.array([0.8, 1, 1.15]), []
        step = next(sc.Scenario(model, [1.0], seed=1, grid=grid).steps(round(100_000 * scale)))
        spots, vols = step.spot / step.spot.mean(), step.implied_vol[:, 0]
        atm, z = vols[:, grid.strikes.index(0)], np.array(grid.strikes)
        for strike in strikes:
            # Beyond the grid an option has almost no time value.
            place = np.interp(np.log(strike / spots) / (atm * np.sqrt(0.5)), z, np.arange(len(z) * 1.0))
            left = np.minimum(place.astype(int), len(z) - 2)
            near = np.take_along_axis(vols, left[:, None] + np.arange(2), axis=1)
            vol = near[:, 0] + (place - left) * (near[:, 1] - near[:, 0])
            values = sc.black_price(vol, spots, strike, 0.5)
            values -= np.cov(values, spots)[0, 1] / spots.var() * (spots - 1)
            sums.append([values.mean(), values.mean() + values.std() / np.sqrt(len(values))])
        found = 1e4 * implied_vol(np.transpose(sums), 1, strikes, 1.5)
        gaps = found[0] - 1e4 * model.implied_vol(1.5, strikes)
        print(model, "off by", gaps.round(1), "bp, standard errors", (found[1] - found[0]).round(1))


def anchored_nodes(file, count):
    fit = fit_quotes(sc.read_quotes(file), sc.RoughBergomi)
    scenario = sc.Scenario(fit.model, [0.1, 0.5, 1, 2, 3, 5], market=fit.market, seed=1)
    return np.concatenate([step.implied_vol for step in scenario.steps(count)])


def nets(scale, arguments, random):
    sets = {"rough Bergomi nodes": nodes_of(sc.RoughBergomi, GRID, round(100 * scale), random)}
    if arguments.spx:
        sets["anchored SPX nodes"] = anchored_nodes(arguments.spx, round(800 * scale))
    for label, vols in sets.items():
        sample = random.choice(len(vols), round(60 * scale), replace=False)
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
    parts = {part.__name__: part for part in (pricers, surrogates, paths, nodes, nets)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--spx", type=Path)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.scale, arguments, np.random.default_rng(1))
