"""Whether the paths of an anchored scenario pay today's prices, and whether mean values stay at them.

python anchored_paths.py [QUOTES.csv]

The expiries are not those to which the leverage function is fitted. Each figure has the noise of its paths,
which is printed beside it: with the default number, that is about 1.5% of the premium of the furthest call.
"""

import dataclasses
import time

import numpy as np
from anchoring import BP, EXAMPLE_QUOTES, prepared, seconds
from portfolio_book import parser

import simcal as sc
from simcal.pricing.valuer import Sheet

EXPIRIES = np.array([1 / 12, 0.3, 0.7, 1.1, 2.2, 5])
Z = np.array([-2.5, -1.5, -0.7, 0, 0.5, 1, 1.5])
BLOCK = 8192


def options(market):
    deviations = np.sqrt(market.surface.total_variance(EXPIRIES, 0.0))[:, None]
    strikes = market.forward(EXPIRIES)[:, None] * np.exp(Z * deviations)
    return [
        sc.European(f"{expiry} {z}", expiry=expiry, strike=strike, option="call" if z > 0 else "put")
        for expiry, row in zip(EXPIRIES, strikes, strict=True)
        for z, strike in zip(Z, row, strict=True)
    ]


def means(trades, scenario, paths):
    """Return the day-0 values, and by (scramble, date, trade) the mean of the value plus the payments."""
    (valuer, state_of), market = prepared(trades, scenario), scenario.markets["underlying"]
    totals = np.zeros((scenario.scrambles, len(scenario.times), len(trades)))
    size = min(paths, BLOCK)
    for first in range(0, paths, size):
        block = valuer.block(range(first, first + size))
        for step in scenario.steps(range(first, first + size)):
            values = np.zeros((len(trades), size), np.float32)
            for flow in block.step(state_of(step), Sheet(values, values == 0)):
                paid = flow.amount.reshape(-1, len(totals)).sum(axis=0) * market.discount(flow.time)
                totals[:, step.index :, flow.trade] += paid[:, None]
            sums = values.reshape(len(trades), -1, len(totals)).sum(axis=1, dtype=float)
            totals[:, step.index] += sums.T * step.discount
    return valuer.day0, totals * len(totals) / paths


def drifts(trades, scenario, paths):
    """Return the day-0 values, and by (date, trade) the drift and its error as shares of those."""
    today, found = means(trades, scenario, paths)
    return today, found.mean(axis=0) / today - 1, found.std(axis=0, ddof=1) / len(found) ** 0.5 / today


def worst(drift):
    return drift[abs(drift).argmax(axis=0), np.arange(drift.shape[1])]


def show(title, values, errors, digits):
    print(title)
    for expiry, row, noise in zip(
        EXPIRIES, *(x.reshape(len(EXPIRIES), -1) for x in (values, errors)), strict=True
    ):
        cells = (f"{x:+7.{digits}f} ({e:3.{digits}f})" for x, e in zip(row, noise, strict=True))
        print(f"{expiry:5.2f}", *cells)
    print(f"RMS {np.sqrt(np.mean(values**2)):.1f}, worst {abs(values).max():.1f}")


def report_options(scenario, paths):
    market = scenario.markets["underlying"]
    trades = options(market)
    today, drift, error = drifts(trades, scenario, paths)
    expiries, strikes = np.array([(each.expiry, each.strike) for each in trades]).T
    forwards, calls = market.forward(expiries), np.tile(Z > 0, len(EXPIRIES))

    def vols(change):
        return BP * sc.implied_vol(
            today * (1 + change) / market.discount(expiries), forwards, strikes, expiries, calls
        )

    show(
        f"Paid vol less the surface's, bp, at z = {Z}",
        vols(drift[-1]) - vols(0),
        vols(error[-1]) - vols(0),
        0,
    )
    show("Worst drift of the mean value on any date, %", 100 * worst(drift), 100 * error.max(axis=0), 1)


def report_swaps(scenario, paths):
    _, drift, error = drifts([sc.VarianceSwap(str(t), expiry=t, strike=0) for t in EXPIRIES], scenario, paths)
    both, noise = np.column_stack([drift[-1], worst(drift)]), np.column_stack([error[-1], error.max(axis=0)])
    show("Daily variance swaps: paid less the price, and the worst drift, %", 100 * both, 100 * noise, 1)


def report_speed(scenario, sizes):
    start = time.process_time()
    list(scenario.steps(16))
    print(f"Fitting the leverage to {scenario.times[-1]:g} years: {time.process_time() - start:.2f} s")
    plain = sc.Scenario(
        scenario.models,
        scenario.times,
        market=dataclasses.replace(scenario.markets["underlying"], surface=None),
    )
    for paths in sizes:
        spent = [seconds(lambda: list(each.steps(paths))) for each in (scenario, plain) * 2]  # noqa: B023
        print(f"{paths:,} paths cost {min(spent[::2]) / min(spent[1::2]) - 1:+.0%} for the leverage")


def scenario_of(model, market, **options):
    times = np.union1d(EXPIRIES, [0.05, 0.2, 0.5, 0.9, 1.7, 3.6])
    return sc.Scenario(model, times, market=market, seed=5, **options)


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("quotes", nargs="?", default=EXAMPLE_QUOTES)
    command.add_argument("--paths", type=int, default=2**19, help="for options; swaps take a quarter")
    given = command.parse_args()
    fit = sc.fit_quotes(sc.read_quotes(given.quotes))
    list(sc.Scenario(fit.model, [0.1], market=fit.market, steps_per_year=50).steps(16))  # loads the kernels
    anchored = scenario_of(fit.model, fit.market, **{"steps_per_year": 12} if given.small else {})
    report_speed(anchored, [16] if given.small else [1024, 8192])
    paths = 256 if given.small else given.paths
    report_options(anchored, paths)
    report_swaps(anchored, paths // 4)
