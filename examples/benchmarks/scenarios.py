"""The figures of docs/scenarios.md.

    python examples/benchmarks/scenarios.py [PART ...] [--scale S]

The parts are steps, sobol, correlation, speed, extremes and rates. `--scale` multiplies the sample sizes.
"""

import argparse
import time

import numpy as np
from printing import print_table

import simcal as sc

ROUGH, HESTON = sc.RoughBergomi(0.04, 1.9, -0.9, 0.07), sc.Heston(0.04, 1.5, 0.04, 0.5, -0.7)
BLACK, MONTHS = sc.Heston(0.04, 1, 0.04, 0, 0), np.arange(1, 61) / 12
Z = np.array([-2.5, -1.5, -0.5, 0, 0.5, 1, 1.5])


def sample(scale, paths):
    return max(int(scale * paths) // 16 * 16, 64)


def seconds(work, repeats=3):
    found = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        found.append(time.process_time() - start)
    return min(found)


def paid_vols(spots, bonds, strikes, expiry):
    """Of options on discounted `spots`, whose strikes are paid in `bonds`."""
    spots, bonds = spots / spots.mean(), bonds / np.mean(bonds)
    prices = [np.maximum((spots - k * bonds) * (1 if k >= 1 else -1), 0).mean() for k in strikes]
    return sc.implied_vol(np.array(prices), 1, strikes, expiry, strikes >= 1)


def steps(scale):
    """The vols that rough paths pay less the pricer's, in bp, for z from -2.5 to 1.5."""
    rows = []
    for name, expiry in (("a week", 7 / 365), ("a month", 1 / 12), ("3 months", 0.25), ("a year", 1)):
        strikes = np.exp(Z * ROUGH.implied_vol(expiry, 1) * expiry**0.5)
        exact = ROUGH.monte_carlo(expiry, strikes, paths=max(sample(scale, 2**18), 1024), steps=1024).vol
        spots = next(sc.Scenario(ROUGH, [expiry]).steps(sample(scale, 2**21))).spot
        gaps = 1e4 * (paid_vols(spots, 1, strikes, expiry) - exact)
        rows.append([name.capitalize(), *(f"{gap:z.0f}" for gap in gaps)])
    print_table(["Expiry, and the gap in bp", *(f"z = {z:g}" for z in Z)], rows)


def sobol(scale):
    """The CVA of 100 Europeans on 8,192 paths x 60 dates: its error over seeds, and that of plain paths."""
    i, levels = np.arange(100), np.geomspace(5, 2000, 1500)
    expiries, strikes, sizes = MONTHS[59 - 7 * i % 49], 80 + 13 * i % 41, np.where(i % 3 == 2, -1, 1)
    losses = []
    for date in MONTHS:
        left = np.maximum(expiries - date, 0)
        prices = sc.black_price(0.2, levels[:, None] * np.exp(0.03 * left), strikes, left, i % 2 == 0)
        value = (prices * np.exp(-0.03 * expiries) * (left > 0)) @ sizes
        losses.append(0.6 * np.maximum(value, 0) * np.exp(-0.02 * date) * np.expm1(0.02 / 12))
    found = []
    for seed in range(max(int(30 * scale), 2)):
        run = sc.Scenario(BLACK, MONTHS, market=sc.Market(rate=0.03), seed=seed).steps(
            sample(min(scale, 1), 8192)
        )
        cva = sum(np.interp(step.spot, levels, losses[step.index]) for step in run)
        groups = cva.reshape(-1, sc.Scenario.scrambles).mean(axis=0)
        found.append([cva.mean(), groups.var(ddof=1) / len(groups), cva.var() / len(cva)])
    mean, reported, plain = np.mean(found, axis=0)
    true = np.std(found, axis=0, ddof=1)[0]
    print(f"error {true / mean:.3%}, reported {reported**0.5 / mean:.3%}, plain {plain**0.5 / mean:.3%}")


def correlation(scale):
    """The mean sample correlation of a year's daily returns, and that of the drivers."""
    for model in (ROUGH, HESTON):
        for target in (0.3, 0.6, 0.85):
            matrix, days = [[1, target], [target, 1]], np.arange(253) / 252
            scenario = sc.Scenario(dict.fromkeys("ab", model), MONTHS[:12], correlation=matrix, seed=1)
            run = scenario.steps(sample(scale, 4096), at=days)
            returns = np.diff(np.log([[step[name].spot for name in "ab"] for step in run]), axis=0)
            found = np.mean([np.corrcoef(path)[0, 1] for path in returns.transpose(2, 1, 0)])
            print(f"{model.name} {target}: {found:.3f}, drivers {scenario.driver_correlations[0][0, 1]:.3f}")


def speed(scale):
    """Paths, fixings between steps, and node surfaces, on 8,192 paths x 60 dates."""
    paths, days = sample(scale, 8192), np.arange(1, 1826) / 365
    for model in (ROUGH, HESTON):
        scenario = sc.Scenario(model, MONTHS, fixings=days)

        def read(name, scenario=scenario):
            for step in scenario.steps(paths):
                getattr(step["underlying"], name)

        walk = seconds(lambda: read("spot"))
        fixings = seconds(lambda: read("fixings")) - walk
        surfaces = seconds(lambda: read("implied_vol")) - walk
        first = seconds(lambda: read("implied_vol", scenario.varied())) - walk - surfaces  # noqa: B023
        print(
            f"{model.name}: a step {walk / paths / 1260 * 1e9:.1f} ns, "
            f"a fixing {fixings / paths / 1825 * 1e9:.1f} ns, "
            f"a surface {surfaces / paths / 60 * 1e6:.2f} us after {first / 60 * 1e3:.1f} ms a date"
        )
    nodes = list(sc.Scenario(ROUGH, [1, 5]).steps(paths))[-1]["underlying"]
    exact = nodes.process.surrogate_surfaces(nodes.state, nodes.step, paths, nodes.scenario.grid)
    gaps = 2000 * np.sqrt(np.mean(np.log(nodes.implied_vol / exact) ** 2, axis=(1, 2)))
    print(
        f"polynomial at year 5: {np.sqrt(np.mean(gaps**2)):.2f} bp RMS, 99% {np.quantile(gaps, 0.99):.1f} bp"
    )


def extremes(scale):
    """Microseconds a node, with its path, on the default grid and the paper's: 2,048 paths to 10 years."""
    paths, times = sample(scale, 2048), [0.1, 1, 3, 5, 10]
    for shape in ((1.9, 0.019, 0), (3, 0.07, 0), (3, 0.3, 0), (5, 0.07, 0), (5, 0.2, 0), (5, 0.5, 0.3)):
        model, costs = sc.RoughBergomi(0.04, shape[0], -0.9, *shape[1:]), []
        for grid in ("default", "paper"):
            scenario = sc.Scenario(model, times, grid=grid)
            total = seconds(lambda run=scenario: [step.implied_vol for step in run.steps(paths)], 2)
            costs.append(f"{total / paths / len(times) * 1e6:.1f}")
        print("eta {}, hurst {}, beta {}:".format(*shape), *costs)


def rates(scale):
    """The vols that ten-year options pay under Hull-White rates less their day-0 vols, in bp, by z."""
    market = sc.Market(1, 0.0, rate_model=sc.HullWhite(0.03, 0.01))
    for model in (HESTON, ROUGH):
        for rho in (0.3, -0.3):
            grid, pairs = sc.Grid([10], z=Z), {("rate", "underlying"): rho}
            scenario = sc.Scenario(model, [10], market=market, rate_correlation=pairs, grid=grid)
            today, step = scenario.today().implied_vol[0], next(scenario.steps(sample(scale, 2**17)))
            paid = paid_vols(step.spot * step.discount, step.discount, np.exp(grid.log_strikes(today)[0]), 10)
            added = 1e4 * (today[0, 3] - model.implied_vol(10, 1))
            print(model.name, rho, (1e4 * (paid - today[0])).round().astype(int), f"of {added:.0f} added")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, sobol, correlation, speed, extremes, rates)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    for chosen in arguments.parts:
        if len(arguments.parts) > 1:
            print(parts[chosen].__doc__)
        parts[chosen](arguments.scale)
