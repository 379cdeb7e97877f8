"""How well anchored scenarios meet a quote file, and how fast vanillas are valued."""

import time
from pathlib import Path

import numpy as np
from portfolio_book import parser

import simcal as sc
from simcal.calibration.quote_fit import fit_quotes
from simcal.pricing.analytic.vanillas import VanillaValuer
from simcal.pricing.valuer import Sheet
from simcal.state.market import Timeline
from simcal.state.scenario_source import ScenarioSource

BP = 1e4
EXAMPLE_QUOTES = Path(sc.__file__).parent / "cli/templates/example_quotes.csv"


def seconds(work):
    times = []
    for _ in range(4):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def prepared(trades, scenario):
    source = ScenarioSource(scenario)
    trades = [trade.dated(None) for trade in trades]
    return VanillaValuer(trades, range(len(trades)), source.today()), lambda step: source.state(
        step, Timeline.of_outputs(scenario.times)
    )


def drifts(trades, scenario, paths):
    """Day-0 values, and (date, trade): mean value plus payments over those, less 1."""
    (valuer, state_of), market = prepared(trades, scenario), scenario.markets["underlying"]
    totals, size = np.zeros((len(scenario.times), len(trades))), min(paths, 4096)
    for first in range(0, paths, size):
        block = valuer.block(range(first, first + size))
        for step in scenario.steps(range(first, first + size)):
            values = np.zeros((len(trades), size), np.float32)
            for flow in block.step(state_of(step), Sheet(values, values == 0)):
                totals[step.index :, flow.trade] += flow.amount.sum() * market.discount(flow.time)
            totals[step.index] += values.sum(axis=1, dtype=float) * step.discount
    return valuer.day0, totals / paths / valuer.day0 - 1


def rms(errors):
    return BP * np.sqrt(np.mean(np.square(errors)))


def report_fits(quotes, fit, paths):
    surface, near = fit.market.surface, quotes.select(z=(-2.5, 1.5))
    spent = seconds(lambda: sc.VolSurface.fit(quotes))
    print(f"{surface}, {rms(surface.fitted - quotes.vol):.1f} bp RMS, in {spent:.2f} s")
    errors = fit.model.implied_vol(near.expiry, near.strike / near.forward) - near.vol
    for low, high in (0, 0.08), (0.08, 2.1), (2.1, 50):
        if (chosen := (near.expiry > low) & (near.expiry <= high)).any():
            print(f"Unanchored, {low} to {high} years: {rms(errors[chosen]):.1f} bp RMS")
    vols = next(sc.Scenario(fit.model, [5]).steps(paths // 32)).implied_vol[:, 3, 5]
    print(f"0.9-year ATM vol at year 5; 5%, 50%, 95%: {np.quantile(vols, [0.05, 0.5, 0.95]).round(3)}")


def report_values(quotes, fit, paths):
    calls, market = quotes.strike > quotes.forward, fit.market
    trades = [
        sc.European(str(i), expiry=expiry, strike=strike, option="call" if call else "put")
        for i, (expiry, strike, call) in enumerate(zip(quotes.expiry, quotes.strike, calls, strict=True))
    ]
    today, drift = drifts(trades, sc.Scenario(fit.model, [1 / 365], market=market), paths // 16)
    vols = sc.implied_vol(
        today / market.discount(quotes.expiry), quotes.forward, quotes.strike, quotes.expiry, calls
    )
    inside = np.mean((quotes.bid <= vols) & (vols <= quotes.ask))
    spreads = f", {inside:.2%} inside their spreads" * bool(np.isfinite(quotes.bid).any())
    print(f"Day 0: {rms(vols - quotes.vol):.1f} bp RMS{spreads}")
    lasting, sizes, z = quotes.expiry > 0.08, abs(drift[0]), quotes.z
    print(f"A day later, from a month on: {np.mean(sizes[lasting] < 0.005):.1%} within 0.5% of their premium")
    for low, high in (-99, -8), (-8, -4), (-4, 1), (1, 2), (2, 99):
        if (chosen := lasting & (z > low) & (z <= high)).any():
            worst = sizes[chosen].max(), (sizes * today)[chosen].max() / market.spot * BP
            print(
                f"  z {low} to {high}: up to {worst[0]:.2%} of the premium and {worst[1]:.3f} bp of the spot"
            )
    expiries = quotes.expiries[quotes.expiries > 0.08]
    puts = [
        sc.European(str(each), expiry=each, strike=float(market.forward(each)), option="put")
        for each in expiries
    ]
    scenario = sc.Scenario(fit.model, np.geomspace(0.03, expiries[-1], 10), market=market)
    print(f"ATM puts drift by at most {abs(drifts(puts, scenario, paths)[1]).max():.2%} up to their expiry")


def report_nodes(fit, paths):
    scenario = sc.Scenario(fit.model, np.arange(1, 61) / 12, market=fit.market)
    vols, grid = np.concatenate([step.implied_vol for step in scenario.steps(paths // 1024)]), scenario.grid
    arbitrage, direct = (
        np.any(sc.check_arbitrage(vols, grid), axis=(0, 2, 3)),
        sc.DirectNet(sc.Heston).fit(vols, grid),
    )
    sample, params = vols[::31], direct.params[::31]
    excess = (
        sc.measure_fit(sc.Heston, params, sample, grid).fit_error
        - sc.Solver(sc.Heston, starts=3).fit(sample, grid, params).fit_error
    )
    print(
        f"{len(vols):,} anchored surfaces: {arbitrage.mean():.3%} with arbitrage. The direct net repairs "
        f"{np.mean(direct.status == sc.Status.REPAIRED):.2%}, "
        f"with a mean excess error of {BP * excess.mean():.2f} bp"
    )


def report_speed(fit, cases):
    scenario, random = sc.Scenario(fit.model, [0.1], market=fit.market), np.random.default_rng(0)
    for count, paths, dates in [(1000, 1024, 60), (1000, 1024, 1800), (100_000, 256, 1800)][:cases]:
        expiries, strikes = (
            random.integers(1, dates, count) * 5 / dates + 0.1,
            random.uniform(0.8, 1.2, count),
        )
        trades = [
            sc.European(str(i), expiry=expiry, strike=strike * fit.market.spot, option="call")
            for i, (expiry, strike) in enumerate(zip(expiries, strikes, strict=True))
        ]
        valuer, state_of = prepared(trades, scenario)
        given = (
            state_of(next(scenario.steps(paths))),
            Sheet(np.zeros((count, paths)), np.ones((count, paths), bool)),
        )
        spent = seconds(lambda: valuer.block(range(paths)).step(*given))  # noqa: B023
        print(
            f"{count:,} calls, {len(set(expiries)):,} expiries: {spent / count / paths * 1e9:.1f} ns a cell"
        )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("quotes", nargs="?", default=EXAMPLE_QUOTES)
    given = options.parse_args()
    chain, most_paths = sc.read_quotes(given.quotes), 1024 if given.small else 2**18
    fitted = fit_quotes(chain, sc.RoughBergomi)
    report_fits(chain, fitted, most_paths)
    report_values(chain, fitted, most_paths)
    report_nodes(fitted, most_paths)
    report_speed(fitted, 1 if given.small else None)
