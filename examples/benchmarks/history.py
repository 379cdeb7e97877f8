"""The figures of docs/history.md.

    python examples/benchmarks/history.py spx_factors_1996_2012.csv.gz [PART ...] [--scale S]

The file is from cpmendoza/DeepHedging_JIVR, and has the columns date, spot and beta_1 to beta_5 of the
surface model of Francois, Galarneau-Vincent, Gauthier and Godin (2022). The parts are backtest, moves,
nodes, nets, contracts, speed and reading. `--scale` multiplies the sample sizes.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from portfolio_nested import contracts, followed, relative_errors
from scenarios import MONTHS, ROUGH, sample, seconds

import simcal as sc
from simcal.calibration.direct import SHIPPED_GRIDS
from simcal.calibration.monitor import excess_errors
from simcal.report.backtest import backtest_tables, backtest_text
from simcal.simulation.layout import lay_out
from simcal.simulation.plan import make_plan
from simcal.state.scenario_source import ScenarioSource

GRID = sc.Grid([1 / 12, 1 / 6, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5], z=np.arange(-6, 5) / 2)
ATM, ONE_YEAR = GRID.strikes.index(0), GRID.expiries.index(1)
TRIAL = 0.01  # a smaller scale tries only the first net and the first contract, with no warm-up
NETS = [
    (sc.Heston, "flat"),
    *itertools.product((sc.RoughBergomi, sc.Bergomi, sc.RoughHeston), ("flat", "piecewise")),
    (sc.LocalVol, "piecewise"),
    (sc.Bates, "flat"),
]


def spx_vols(betas, expiries, log_strikes):
    b1, b2, b3, b4, b5 = betas.T[..., None, None]
    m, length = -log_strikes / np.sqrt(expiries), np.log(expiries / 5)
    calls = np.minimum(m, 0)
    vols = b1 + b2 * np.exp(-2 * np.sqrt(expiries)) + b3 * (np.maximum(m, 0) + np.tanh(calls))
    return np.maximum(vols - (b4 * np.expm1(-(m**2)) + b5 * np.expm1((3 * calls) ** 3)) * length, 0.01)


def spx_history(file, grid=GRID):
    table, expiries = pd.read_csv(file, parse_dates=["date"]), grid.times[:, None]
    betas = table.filter(like="beta").to_numpy()
    vols = spx_vols(betas, expiries, grid.log_strikes(spx_vols(betas, expiries, np.zeros(grid.shape))))
    variables = {"spot": ("date", table.spot), "implied_vol": (("date", "expiry", "z"), vols)}
    return xr.Dataset(variables, {"date": table.date, "expiry": grid.times, "z": list(grid.strikes)})


def backtest_sizes(scale):
    return {"every": min(max(round(5 / scale), 1), 20), "paths": max(sample(scale, 2048), 256)}


def backtest(file, scale):
    """Fitted to 1996-2004 and tested on 2005-2012."""
    result = sc.backtest_history(spx_history(file), fit_until="2004-12-31", **backtest_sizes(scale))
    print(backtest_text(result))
    for caption, columns in backtest_tables(result):
        print(caption, pd.DataFrame(columns).to_string(index=False), sep="\n")
    rates = 100 * result.rate.stack(method=["scenario", "smile"]).to_pandas()
    print("Exceeded, %", rates.round(1).to_string(), sep="\n")
    calm = spx_history(file).sel(date=slice("2005", "2009"))
    options = {"scenarios": "historical", "smiles": "recalibrated", **backtest_sizes(scale)}
    rate = sc.backtest_history(calm, **options).total_rate.item()
    print(f"Fitted yearly from 2005, and tested on 2007-2009: {rate:.1%}")
    ours, theirs = result.width.sel(smile="recalibrated").values
    print("Width over the risk-neutral", (ours / theirs).round(2), f"in sum {ours.sum() / theirs.sum():.2f}")


def describe(label, returns, changes):
    sizes = np.linalg.eigvalsh(np.cov(changes.reshape(len(changes), -1).T))[::-1]
    print(f"  {label}")
    print("    deviation, %", (100 * changes[..., ATM].std(axis=0)).round(1))
    print("    with the spot", np.corrcoef(returns, changes[..., ATM].T)[0, 1:].round(2))
    print("    components, %", (100 * sizes[:3] / sizes.sum()).round(1))


def moves(file, scale):
    """Fitted to the whole history: moves of log vols, at each expiry of GRID."""
    history = spx_history(file)
    world, spots, vols = (
        sc.Historical.fit(history),
        np.log(history.spot.values),
        np.log(history.implied_vol.values),
    )
    gap = max(round(10 / scale), 1)
    starts = world.started_from_each(lambda grid: history.implied_vol.values[::gap])
    for years, lag in ((14 / 365, 10), (1.0, 252)):
        print(f"Over {years:.3g} years")
        describe("history", spots[lag:] - spots[:-lag], vols[lag:] - vols[:-lag])
        for label, models in (("from the last date", [world]), (f"from one date in {gap}", starts)):
            returns, changes = [], []
            for seed, model in enumerate(models):
                scenario = sc.Scenario(model, [years], seed=seed, grid=GRID)
                step = next(scenario.steps(sample(scale, 2**15 // len(models))))
                returns.append(np.log(step.spot / 100))
                changes.append(np.log(step.implied_vol / scenario.today().implied_vol))
            describe(label, np.concatenate(returns), np.concatenate(changes))
    nodes = np.array(
        [step.implied_vol for step in sc.Scenario(world, [1, 5], grid=GRID).steps(sample(scale, 8192))]
    )
    print(f"One-year vols below 12% after five years: {np.mean(nodes[1, :, ONE_YEAR, ATM] < 0.12):.1%}")
    for label, surfaces in (("nodes", nodes), ("history's own surfaces", history.implied_vol.values)):
        found = np.any(sc.check_arbitrage(surfaces, GRID), axis=(0, -2, -1))
        print(f"Arbitrage in {label}: {found.mean():.2%}")


def nodes(file, scale):
    """Microseconds a node with its checked Heston fit, on 60 monthly dates, and the share of repairs."""
    net, grid, paths = sc.DirectNet(sc.Heston), sc.Grid.of("default"), sample(scale, 4096)

    def repaired(scenario):
        return np.mean(
            [net.fit(step.implied_vol, grid).status == sc.Status.REPAIRED for step in scenario.steps(paths)]
        )

    for model in (sc.Historical.fit(spx_history(file)), ROUGH):
        scenario = sc.Scenario(model, MONTHS)
        share = repaired(scenario)
        alone = seconds(lambda: [step.implied_vol.shape for step in scenario.steps(paths)])  # noqa: B023
        fitted = seconds(lambda: repaired(scenario))  # noqa: B023
        per_node = 1e6 / (paths * len(MONTHS))
        print(f"{model.name}: {alone * per_node:.2f}, fitted {fitted * per_node:.2f}; {share:.2%} repaired")


def nets(file, scale):
    """Each shipped net on the history's surfaces: the share sent to repair, excess error, and time.

    No year that divides by 3 had a part in the design of the training, so those are also shown apart.
    """
    cases = list(itertools.product(SHIPPED_GRIDS, NETS))
    for name, (model, curve) in cases[: 1 if scale < TRIAL else None]:
        grid, net = sc.Grid.of(name), sc.DirectNet(model, curve=curve)
        history = spx_history(file, grid)
        vols, unseen = history.implied_vol.values.astype(np.float32), history.date.dt.year.values % 3 == 0
        fit, unchecked = net.fit(vols, grid), sc.DirectNet(model, curve=curve, check=False).fit(vols, grid)
        sent = (fit.status == sc.Status.REPAIRED) | (fit.params != unchecked.params).any(axis=1)
        # A few crisis dates carry much of Bates's excess error, so a small sample would not tell its mean.
        some = slice(None, None, np.clip(round((2 if model is sc.Bates else 40) / scale), 1, 250))
        exact = not model.numerics.slow_reference and not model.numerics.slow_exact_fits
        excess = excess_errors(net, vols[some], grid, fit.params[some], exact=exact)["excess_error"]
        spent = seconds(lambda: net.fit(vols, grid))  # noqa: B023
        print(
            f"{name} {model.name} {curve}: {1e6 * spent / len(vols):.1f} us,",
            f"repaired {sent.mean():.2%} (unseen years {sent[unseen].mean():.2%}),",
            f"excess {excess.mean():.3f} bp ({excess[unseen[some]].mean():.3f}) on {len(excess):,}",
            flush=True,
        )


def contract_values(file, scale):
    """The largest error in % against nested Monte Carlo under each node's Heston fit, on two dates."""
    trades, dates = contracts(1)[: 1 if scale < TRIAL else 12], [0.25, 0.75]
    book = sc.Portfolio(trades, [sc.NettingSet("default", None, sc.Collateral())])
    scenario = sc.Scenario(
        {"A": sc.Historical.fit(spx_history(file))}, MONTHS[:12], market=sc.Market(rate=0.03)
    )
    plan = make_plan(lay_out(ScenarioSource(scenario), book, sc.DirectNet(sc.Heston), every_date=True))
    paths, errors, gaps, sizes = range(10_000, 10_000 + sample(scale, 256)), [], 0, 0
    for date in dates:
        ours, nested = (followed(plan, paths, date, inner) for inner in (0, 2048))
        errors.append(100 * relative_errors(ours, nested))
        halves = nested[0, 0]
        # The product of the gaps to two independent halves has none of their noise.
        gaps, sizes = (
            gaps + (ours[0, 0] - halves).prod(axis=0).sum(axis=1),
            sizes + halves.prod(axis=0).sum(axis=1),
        )
    worst = np.take_along_axis(np.array(errors), np.nan_to_num(np.abs(errors)).argmax(axis=0)[None], 0)[0]
    titles = ["EPE", "PFE", "collateralised EPE", "collateralised PFE"]
    table = pd.DataFrame(worst.T, [each.id for each in trades], titles)
    print(f"{len(paths)} nodes a date")
    print(table.assign(**{"values, RMS": 100 * np.sqrt(gaps.clip(0) / sizes)}).round(1).to_string())


def speed(file, scale):
    """Seconds of processor time for one method over the whole history, weekly."""
    history = spx_history(file)
    for scenario in ("historical", "risk-neutral"):
        options = {"scenarios": scenario, "smiles": "recalibrated"}
        if scale >= TRIAL:
            sc.backtest_history(history.isel(date=slice(600)), **options)  # this compiles
        start, result = time.process_time(), sc.backtest_history(history, **options, **backtest_sizes(scale))
        print(
            f"{scenario}: {time.process_time() - start:.1f} s for {result.sizes['date']} dates, "
            f"exceeded {result.total_rate.item():.2%}, at worst {result.rate.max().item():.1%}"
        )


def reading(file, scale):
    """Milliseconds a date to read 110 strikes: vols by z and by strike, and the prices of calls and puts."""
    history = spx_history(file).isel(date=slice(max(round(64 * scale), 3)))
    strikes = history.spot.values[:, None, None] * np.exp(GRID.log_strikes(history.implied_vol.values))
    table = history.assign(strike=history.implied_vol.copy(data=strikes)).to_dataframe().reset_index()
    for option in ("call", "put"):
        terms = table.implied_vol, table.spot, table.strike, table.expiry
        table[f"{option}_price"] = sc.black_price(*terms, option == "call")
    with tempfile.TemporaryDirectory() as folder:
        for columns in (
            ["z", "implied_vol"],
            ["strike", "implied_vol"],
            ["strike", "call_price", "put_price"],
        ):
            table[["date", "spot", "expiry", *columns]].to_csv(path := Path(folder) / "h.csv", index=False)
            spent = seconds(lambda: sc.read_history(path), 2)
            print(*columns, f"{1e3 * spent / history.sizes['date']:.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (backtest, moves, nodes, nets, speed, reading)} | {
        "contracts": contract_values
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    for chosen in arguments.parts:
        print(parts[chosen].__doc__)
        parts[chosen](arguments.file, arguments.scale)
