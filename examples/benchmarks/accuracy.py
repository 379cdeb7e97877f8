"""The accuracy figures of docs/validation.md.

    python examples/benchmarks/accuracy.py [PART ...] [--scale S] [--data DIR]

The parts are pricer, nodes, heston-net, shipped, hostile and paper-heston. `--scale` multiplies the sample
sizes. `--data` is a folder with market/ and paper/ files, which the SPX smile and paper-heston need.
"""

import argparse
import contextlib
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from printing import print_table

import simcal as sc
from simcal.calibration.monitor import excess_errors
from simcal.calibration.objective import Objective
from simcal.calibration.repricing import reference_vols
from simcal.models.family import Family

GRID = sc.Grid.of("default")
FAMILIES = [(sc.Heston, "flat"), *itertools.product((sc.RoughBergomi, sc.Bergomi), ("flat", "piecewise"))]


def world(kind, random):
    xi, rho = random.uniform(0.02, 0.09), random.uniform(-0.95, -0.5)
    if kind is sc.Heston:
        return sc.Heston(xi, random.uniform(1, 5), random.uniform(0.02, 0.09), random.uniform(0.3, 1), rho)
    if kind is sc.Bergomi:
        return sc.Bergomi(xi, random.uniform(1, 3.5), rho, random.uniform(1, 8))
    return sc.RoughBergomi(xi, random.uniform(1, 2.5), rho, random.uniform(0.05, 0.3))


def nodes_of(kind, grid, worlds, random):
    scenarios = (
        sc.Scenario(world(kind, random), [0.1, 0.5, 1, 2, 3, 5], seed=i, grid=grid) for i in range(worlds)
    )
    return np.concatenate([step.implied_vol for scenario in scenarios for step in scenario.steps(8)])


def spread(values):
    """Return cells for the mean, the 99th percentile and the worst of some errors in bp."""
    return f"{np.mean(values):.3f} bp", f"{np.percentile(values, 99):.2f} bp", f"{np.max(values):.2f} bp"


def pricer(scale, _data, _random):
    """The Monte Carlo pricer as its steps shrink, in the case of McCrickerd and Pakkanen's table."""
    model, logs = sc.RoughBergomi(0.235**2, 1.9, -0.9, 0.07), [-0.1787, 0, 0.1041]
    strikes = np.exp(logs)
    rows = {"Published, 312 steps": [0.2961, 0.2061, 0.1576], "Surrogate": model.implied_vol(0.25, strikes)}
    for steps in (128, 256, 1024):
        vols, errors = model.monte_carlo(0.25, strikes, steps=steps, paths=max(int(scale * 2**18), 1024))
        rows[f"Pricer, {steps:,} steps, with errors up to {errors.max():.4f}"] = vols
    spots = next(sc.Scenario(model, [0.25]).steps(int(scale * 4e6))).spot / 100
    prices = np.maximum((spots[:, None] - strikes) * [-1, 1, 1], 0).mean(axis=0)
    rows["Paths, at the default step"] = sc.implied_vol(prices, 1, strikes, 0.25, [0, 1, 1])
    cells = ([title, *(f"{vol:.4f}" for vol in vols)] for title, vols in rows.items())
    print_table(["ln(moneyness)", *map(str, logs)], cells)


def nodes(scale, _data, random):
    """Node surfaces against the Monte Carlo pricer on each node's own curve, at dates to 10 years."""
    grid, gaps, noise = sc.Grid([0.1, 0.6, 2], z=GRID.strikes), [], []
    for i in range(int(100 * scale) + 1):
        model = world((sc.RoughBergomi, sc.RoughBergomi, sc.Bergomi)[i % 3], random)
        step = next(sc.Scenario(model, [random.uniform(0.1, 10)], seed=i, grid=grid).steps(1))
        vols = step.implied_vol[0]
        points = np.array(grid.expiries)[:, None], np.exp(grid.log_strikes(vols))
        exact, errors = step["underlying"].model(0).monte_carlo(*points, paths=2**17, seed=i // 25)
        unit = 1e4 * min(1, 0.2 / vols[:, 5].mean())
        gaps.append(unit * np.sqrt(np.mean((vols - exact) ** 2)))
        noise.append(unit * np.sqrt(np.mean(errors**2)))
    rms, own = np.sqrt(np.mean(np.square([gaps, noise]), axis=1))
    titles = ["Nodes", "RMS error", "The pricer's own noise", "Worst node"]
    print_table(titles, [[len(gaps), f"{rms:.2f} bp", f"{own:.2f} bp", f"{max(gaps):.1f} bp"]])


def heston_net(scale, _data, random, net=None, grid=GRID):
    """The direct Heston net on rough nodes, clean and with noise of 0.5% of each vol."""
    vols, calibrator = (
        nodes_of(sc.RoughBergomi, grid, int(400 * scale) + 1, random),
        sc.DirectNet(sc.Heston, net=net),
    )
    objective, best = Objective.on_grid(vols, grid), sc.Solver(sc.Heston, starts=2).fit(vols, grid)
    points, atm = (objective.expiries, objective.log_strikes), grid.arrays[2]
    rows = []
    for name, seen in (("Clean", vols), ("Noisy", vols * (1 + 0.005 * random.standard_normal(vols.shape)))):
        fit = calibrator.fit(seen, grid)
        found = reference_vols(Family(sc.Heston), fit.params, *points)
        excess = objective.in_bp(objective.fit_error(found) - best.fit_error)
        solved = (fit.params != sc.DirectNet(sc.Heston, net=net, check=False).fit(seen, grid).params).any(
            axis=1
        )
        signed = (found - reference_vols(Family(sc.Heston), best.params, *points))[..., atm]
        bias = abs(objective.in_bp(signed.T).mean(axis=1)).max()
        rows.append([name, *spread(excess), f"{solved.mean():.2%}", f"{bias:.2f} bp"])
    titles = ["Mean excess error", "99th percentile", "Worst", "Sent to the solver", "Largest ATM bias"]
    print_table([f"{len(vols):,} nodes", *titles], rows)


def spx_surface(data, grid):
    """The quotes interpolated in z and in total variance, or None if they do not cover the grid."""
    quotes = sc.read_quotes(data / "market/spx_implied_vol_20230215.csv")
    smiles = np.array([np.interp(grid.strikes, quotes.z[rows], quotes.vol[rows]) for rows in quotes.smiles()])
    # Past the last quote, at 4.8 years, each vol stays flat.
    return np.sqrt([np.interp(grid.expiries, quotes.expiries, column**2) for column in smiles.T]).T[None]


def shipped(scale, data, random):
    """Each shipped net's mean excess error in bp, and the share of surfaces that it sent to the solver."""
    rows = []
    for name in ("default", "long"):
        grid, count = sc.Grid.of(name), max(int(500 * scale), 4)
        sets = {
            f"{kind.name} nodes": nodes_of(kind, grid, count // 48 + 1, random)
            for kind in (sc.Heston, sc.RoughBergomi, sc.Bergomi)
        }
        sets |= {"SPX": spx_surface(data, grid)} if data else {}
        for model, curve in FAMILIES:
            family, calibrator = Family.of(model, curve, grid.expiries), sc.DirectNet(model, curve=curve)
            params = np.column_stack([random.uniform(*each.typical, count) for each in family.parameters])
            own, cells = family.surrogate_surfaces(params, grid).reshape(-1, *grid.shape), []
            for vols in (own[np.isfinite(own).all(axis=(1, 2))], *sets.values()):
                fit = calibrator.fit(vols, grid)
                excess = excess_errors(calibrator, vols, grid, fit.params, exact=model is sc.Heston)[
                    "excess_error"
                ]
                solved = (
                    fit.params != sc.DirectNet(model, curve=curve, check=False).fit(vols, grid).params
                ).any(axis=1)
                cells.append(f"{excess.mean():.2f} ({solved.mean():.1%})")
            rows.append([name, f"{model.name}, {curve}", *cells])
    print_table(["Grid", "Net", "Own surfaces", *sets], rows)


def hostile_surfaces(count, random):
    base = random.choice(nodes_of(sc.RoughBergomi, GRID, 40, random), (8, count // 8)).astype(float)
    shape, level = base.shape[1:], base.mean(axis=(2, 3), keepdims=True)

    def some(share):
        return random.random(shape) < share * random.random((shape[0], 1, 1))

    return {
        "flat": np.broadcast_to(level[0], shape),
        "inverted skew": base[1][..., ::-1],
        "spikes": base[2] * np.where(some(0.08), np.exp(random.normal(0, 0.5, shape)), 1),
        "holes": np.where(some(0.9), np.nan, base[3]),
        "arbitrage": base[4] * np.exp(random.normal(0, 0.2, (*shape[:2], 1)) + random.normal(0, 0.03, shape)),
        "0.1% and 500%": base[5] / level[5] * random.choice([0.001, 5], (shape[0], 1, 1)),
        "in percent": 100 * base[6],
        "all NaN": np.nan * base[7],
    }


def hostile(scale, _data, random):
    """The direct Heston net against a solver with 16 starts. With vega weights it takes its other route."""
    cases, rows = hostile_surfaces(int(100_000 * scale), random), {}
    for weights, (name, vols) in itertools.product((None, "vega"), cases.items()):
        fit = sc.DirectNet(sc.Heston, weights=weights).fit(vols, GRID)
        best = sc.Solver(sc.Heston, starts=16, weights=weights).fit(vols, GRID)
        objective, answered = Objective.on_grid(vols, GRID, weights), fit.status != sc.Status.FAILED
        true = objective.fit_error(
            reference_vols(Family(sc.Heston), fit.params, objective.expiries, objective.log_strikes)
        )
        worse, invalid = ~(objective.in_bp(true - best.fit_error) <= 10) & answered, 0
        for params in fit.params[answered]:
            invalid += 1
            with contextlib.suppress(sc.InputError):
                invalid -= bool(sc.Heston(*params))
        good = np.isin(fit.status, [sc.Status.GOOD, sc.Status.REPAIRED])
        tallies = {
            "Fits": len(vols),
            "Good or repaired": good.sum(),
            "Of those, over 10 bp worse": (worse & good).sum(),
            "At a bound, and over 10 bp worse": (worse & ~good).sum(),
            "Inadmissible": invalid,
            "Failed where the solver fits": ((best.status != sc.Status.FAILED) & ~answered).sum(),
        }
        rows[name] = np.add(rows.get(name, 0), list(tallies.values()))
    print_table(["With equal and with vega weights", *tallies], ([name, *row] for name, row in rows.items()))


def paper_heston(scale, data, _random):
    """The solver on the paper's Heston set, whose column "strike x" holds strike 1 / x at whole days."""
    params, vols = (
        pd.read_csv(data / f"paper/Heston_{part}.csv.gz").to_numpy() for part in ("parameter", "volatilities")
    )
    params, vols, paper = params[:, [0, 4, 3, 2, 1]], vols.reshape(-1, 8, 11)[..., ::-1], sc.Grid.of("paper")
    grid = sc.Grid(
        np.floor(365 * np.array(paper.expiries)) / 365, moneyness=1 / np.array(paper.strikes[::-1])
    )
    z = grid.log_strikes(vols) / (vols[..., 5:6] * np.sqrt(grid.expiries)[:, None])
    fit = sc.Solver(sc.Heston).fit(np.where(abs(z) > 4, np.nan, vols), grid)
    errors = (
        100 * (fit.params - params) / np.ptp([each.typical for each in Family(sc.Heston).parameters], axis=1)
    )
    print(
        f"{len(errors)} rows: RMS {np.sqrt(np.mean(errors**2)):.5f}% of range, worst {abs(errors).max():.4f}%"
    )


if __name__ == "__main__":
    parts = {
        f.__name__.replace("_", "-"): f for f in (pricer, nodes, heston_net, shipped, hostile, paper_heston)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts)[:-1])
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    for part in arguments.parts:
        if len(arguments.parts) > 1:
            print(f"\n{part}: {parts[part].__doc__}", flush=True)
        parts[part](arguments.scale, arguments.data, np.random.default_rng(2027))
