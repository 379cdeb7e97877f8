"""A 99% VarMargin: how often it is exceeded, its errors at jumps, closed forms, an example, and its cost.

The world is rough Bergomi, and the direct net fits Heston.
"""

import dataclasses
import time
from pathlib import Path

import numpy as np
from portfolio_book import BANK, MARKET, ROUGH, parser, vanillas
from printing import print_table
from scipy.stats import norm

import simcal as sc

NET, MARGINED = sc.DirectNet(sc.Heston), sc.Collateral(initial_margin=sc.VarMargin())
ROUNDING = 1e-4  # of float32 values near 100: where a call is certain, the gain equals the margin
HEDGED = {
    "hedged straddle": [sc.European(kind, expiry=2.5, strike=100, option=kind) for kind in ("call", "put")],
    "hedged 40 options": vanillas(40, 3),
}
NOTE = {"expiry": 2, "protection_level": 0.7, "quantity": 100}
NOTES = {
    "autocallable": [sc.Autocallable("half-yearly", fixings=4, coupon=0.04, **NOTE)],
    "memory autocallable": [
        sc.Autocallable(
            "quarterly", fixings=8, coupon=0.02, call_level=1.05, coupon_level=0.8, memory=True, **NOTE
        )
    ],
}
WORST = {"underlying": ["A", "B", "C"], "basket": "worst"}
WORST_PUT = sc.European("put", expiry=2.5, strike=1, option="put", quantity=100, **WORST)
WORST_NOTE = sc.Autocallable("note", fixings=4, coupon=0.04, **NOTE, **WORST)
CORRELATION = np.where(np.eye(3), 1, 0.7)
DATES = {
    "Monthly dates": np.arange(1, 24) / 12,
    "A week before each quarter's end": np.arange(1, 9) / 4 - 7 / 365,
}


def stepped(books, scenario, paths, terms):
    """The valuation, and each date's values with the block. Each of `books` is a netting set."""
    trades = [dataclasses.replace(each, netting_set=name) for name in books for each in books[name]]
    book = sc.Portfolio(
        trades, [sc.NettingSet(name, None, terms) for name in books], integration="end-of-period"
    )
    valuation = sc.Valuation(book, scenario, NET)
    block = valuation.block(paths)
    return valuation, ((block.step(step), block) for step in valuation.scenario.steps(paths))


def with_hedges(books, scenario, paths):
    """Each book with shares that undo its delta, on every path and date."""
    deltas = [block.greeks().delta for _, block in stepped(books, scenario, paths, None)[1]]

    def hedge(position, share):
        def price(market):
            date = scenario.times.searchsorted(market.time + 1e-9) - 1
            reinvested = np.exp(MARKET.dividend * (market.time - scenario.times[date]))
            return -deltas[date][market.paths, share, position] * market.spot * reinvested * (date >= 0)

        terms = {"underlying": scenario.names[share], "expiry": 2.5}
        return sc.Pricer(f"hedge {position} {share}", price=price, payoff=lambda spot: 0 * spot, **terms)

    shares = range(len(scenario.names))
    return {name: [*books[name], *(hedge(i, share) for share in shares)] for i, name in enumerate(books)}


def period_changes(valuation, dates):
    """On each output date: its values, and each trade's discounted change over the margin period."""
    for at in valuation.outputs:
        close_out = valuation.times.searchsorted(
            valuation.times[at] + MARGINED.margin_period_days / 365 - 1e-9
        )
        if close_out < len(dates):
            before, after = dates[at], dates[close_out]
            gains = after.values * after.discount - before.values * before.discount
            for flow in (flow for date in dates[at + 1 : close_out + 1] for flow in date.flows):
                gains[flow.trade] += flow.amount
            yield before, gains


def on_one_share(times, paths, seed):
    scenario = sc.Scenario(ROUGH, times, market=MARKET, seed=seed)
    return with_hedges(HEDGED, scenario, paths) | NOTES, scenario


def on_three_shares(times, paths, seed):
    world = dict.fromkeys(WORST["underlying"], ROUGH)
    scenario = sc.Scenario(world, times, market=MARKET, correlation=CORRELATION, seed=seed)
    hedged = with_hedges({"hedged worst-of put": [WORST_PUT]}, scenario, paths)
    return hedged | {"worst-of autocallable": [WORST_NOTE]}, scenario


def exceedances(books, scenario, paths):
    """By netting set, (date, side): the share of the live paths whose gain or loss is beyond the margin."""
    valuation, steps = stepped(books, scenario, paths, MARGINED)
    shares = {name: [] for name in books}
    for date, gains in period_changes(valuation, [values for values, _ in steps]):
        for i, (name, members) in enumerate(zip(books, valuation.portfolio.members, strict=True)):
            gain, alive = gains[members].sum(axis=0), date.values[members].any(axis=0)
            beyond = [gain, -gain] > date.initial_margin[:, i] * date.discount + ROUNDING
            shares[name].append(beyond[:, alive].mean(axis=1))
    return {name: np.array(each) for name, each in shares.items()}


def coverage(paths, seed, schedules):
    """Yield, for each book, the range of the shares on each schedule."""
    for case in on_one_share, on_three_shares:
        found = [exceedances(*case(times, paths, seed), paths) for times in schedules.values()]
        for name in found[0]:
            yield name, *(f"{each[name].min():.1%} to {each[name].max():.1%}" for each in found)


def near_jumps(count):
    """By kind: trades whose barrier, strike or call level lies up to three deviations from the spot."""
    early, put = {"expiry": 0.27, "fixings": [0.02, 0.27]}, {"option": "put", "strike": 110}
    note, daily = NOTE | early | {"coupon": 0.04}, {"expiry": 0.5, "fixings": 126, "quantity": 10}
    kinds = {
        "digital": lambda id, x: sc.Digital(id, expiry=0.02, strike=100 * x, option="call", quantity=10),
        "autocallable": lambda id, x: sc.Autocallable(id, call_level=x, **note),
        "knock-out put": lambda id, x: sc.Barrier(id, barrier=100 * x, kind="up-and-out", **early, **put),
        "daily no-touch": lambda id, x: sc.Touch(id, barrier=91 * x, kind="down-and-out", **daily),
        "worst-of autocallable": lambda id, x: sc.Autocallable(id, call_level=x, **note, **WORST),
    }
    levels = np.exp(np.linspace(-0.08, 0.08, count))
    return {kind: [make(f"{kind} {x:.3f}", x) for x in levels] for kind, make in kinds.items()}


def jump_errors(paths, kinds):
    """Yield the errors of day 0's margins against the quantiles of the paths' changes, over all levels."""
    for kind, trades in kinds.items():
        books, names = {each.id: [each] for each in trades}, trades[0].underlyings
        times, matrix = [0, MARGINED.margin_period_days / 365], CORRELATION if names else None
        world = dict.fromkeys(names, ROUGH) or ROUGH
        scenario = sc.Scenario(world, times, market=MARKET, correlation=matrix)
        margins = next(stepped(books, scenario, 1, MARGINED)[1])[0].initial_margin
        valuation, steps = stepped(books, scenario, paths, None)
        gains = next(period_changes(valuation, [values for values, _ in steps]))[1]
        exact = np.quantile([gains, -gains], 0.99, axis=2).clip(0)[..., None]
        beyond, least = (np.maximum([gains, -gains] - each, 0).sum() for each in (margins, exact))
        errors = (margins - exact).sum() / exact.sum(), abs(margins - exact).sum() / exact.sum()
        yield kind, f"{errors[0]:+.1%}", f"{errors[1]:.1%}", f"{beyond / least - 1:+.0%}"


def example_book(paths, most_trades, calibrators):
    """The example's netting set `Bank` with a VarMargin, against the scenario model's own changes."""
    file = sc.read_scenario(next((Path(sc.__file__).parent / "cli" / "templates").glob("*.toml")))
    trades = [each for each in file.portfolio.trades if each.netting_set == "Bank"][:most_trades]
    (bank,) = (each for each in file.portfolio.netting_sets if each.id == "Bank")

    def run(calibrator):
        margin = sc.VarMargin() if calibrator else None
        terms = dataclasses.replace(
            bank, collateral=dataclasses.replace(bank.collateral, initial_margin=margin)
        )
        # An engine that freezes its model has no surface at a node either.
        pricing = sc.Pricing(vanillas="model") if isinstance(calibrator, sc.Frozen) else sc.Pricing()
        book = dataclasses.replace(file.portfolio, trades=trades, netting_sets=[terms], pricing=pricing)
        valuation = sc.Valuation(book, file.scenario, calibrator)
        block = valuation.block(paths)
        dates = [block.step(step) for step in valuation.scenario.steps(paths)]
        return valuation.exposure(block.sums()), list(period_changes(valuation, dates))

    true = run(None)[1]
    for name in calibrators:
        found, own = run(file.rival(name))
        margins = ", ".join(f"{each:,.0f}" for each in found.initial_margin[0, [0, 6, 12]])
        print(f"{name}: margin received on day 0, in 6 and in 12 months {margins}")
        print(f"  MVA {found.mva[0]:,.0f} +- {found.errors['mva'][0]:,.0f}")
        for whose, changes in (("its own", own), ("the scenario model's", true)):
            beyond = [
                (np.outer([1, -1], gains.sum(axis=0)) > date.initial_margin[:, 0] * date.discount + 1)[
                    :, date.values.any(axis=0)
                ]
                for (date, _), (_, gains) in zip(own, changes, strict=True)
            ]
            rise, fall = np.hstack(beyond).mean(axis=1)
            print(f"  {whose} changes exceed the margin received on {rise:.1%}, and posted on {fall:.1%}")


def forward_errors(paths):
    """Of the margin received on day 0 and after half a year, and of MVA, under Black-Scholes."""
    funding, terms = sc.Funding(borrowing=0.01, lending=0), [sc.NettingSet("default", BANK, MARGINED)]
    book = sc.Portfolio([sc.Forward("forward", expiry=1, strike=100)], terms, funding=funding)
    scenario = sc.Scenario(sc.Heston(0.04, 1, 0.04, 0, 0), np.arange(1, 13) / 12, market=sc.Market(rate=0.03))
    found, size = sc.Valuation(book, scenario).run(paths), 0.2 * np.sqrt(14 / 365)
    up, down = (100 * np.expm1(side * norm.ppf(0.99) * size - size**2 / 2) for side in (1, -1))
    exact = up, up * np.exp(0.015), -down * 0.01 * -np.expm1(-0.02) / 0.02
    return np.divide([*found.initial_margin[0, [0, 6]], found.mva[0]], exact) - 1


def seconds(trades, variables, paths, terms=None, dates=24):
    book, start = sc.Portfolio(trades, [sc.NettingSet("default", BANK, terms)]), time.process_time()
    run = sc.simulate(
        ROUGH, 2 * np.arange(1, dates + 1) / dates, paths, market=MARKET, calibrator=NET, portfolio=book
    )
    run[["cva", *variables]].compute(scheduler="sync")
    return time.process_time() - start


def costs(paths, count, dates):
    """Yield the cost of the first `count` books' Greeks and margin, in runs."""
    swaps = [sc.Swap(f"swap {i}", expiry=2 - i / 200, fixings=4, fixed_rate=0.03) for i in range(200)]
    greeks, note = ["delta", "gamma", "vega", "rate_delta"], NOTES["autocallable"]
    books = {"10 options": vanillas(10, 2), "1,000 options": vanillas(1000, 2), "200 swaps": swaps}
    for name, trades in [*books.items(), ("An autocallable", note)][:count]:
        cases = ([], None), (greeks, None), ([], sc.Collateral()), ([], MARGINED)
        seconds(trades[:2], greeks, 16, MARGINED, dates)  # this compiles
        plain, every, collateral, margin = (
            seconds(trades, more, paths, terms, dates) for more, terms in cases
        )
        yield name, f"{every / plain:.1f}", f"{margin / collateral:.1f}"


if __name__ == "__main__":
    options, parts = parser(__doc__), ("coverage", "jumps", "forward", "example", "costs")
    options.add_argument("--only", choices=parts)
    options.add_argument("--seed", type=int, default=7, help="of the coverage")
    given = options.parse_args()
    parts, paths = [given.only] if given.only else parts, 16 if given.small else 2048
    if "coverage" in parts:
        schedules = {"once": np.array([0.25])} if given.small else DATES
        print_table(["Book", *schedules], coverage(8 * paths, given.seed, schedules))
    if "jumps" in parts:
        titles = [
            "Trade",
            "Error of the mean margin",
            "Mean absolute error",
            "Error of the mean loss beyond it",
        ]
        kinds = {"autocallable": near_jumps(1)["autocallable"]} if given.small else near_jumps(9)
        print_table(titles, jump_errors(8 * paths, kinds))
    if "forward" in parts:
        errors = ", ".join(f"{each:+.2%}" for each in forward_errors(2 * paths))
        print(f"a forward's margin on day 0, after half a year, and MVA: off by {errors}")
    if "example" in parts:
        example_book(paths, *(1, ["direct"]) if given.small else (None, ["direct", "frozen"]))
    if "costs" in parts:
        titles = ["Book", "Runs for all Greeks, with rate deltas", "Runs for `VarMargin`"]
        print_table(titles, costs(2 * paths, *(1, 2) if given.small else (None, 24)))
