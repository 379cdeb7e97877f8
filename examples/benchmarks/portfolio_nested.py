"""Contracts in a rough Bergomi world with Heston pricing: backward induction against nested Monte Carlo.

Both value the same nodes, which are not the pilot's. The nested paths run from each node to the expiry under
its own fitted model. Each seed gives the regressions other inner paths. The nested paths' noise adds to
an exposure in inverse proportion to their number, so two halves of them show how much to take off.
Later dates get more nodes, since they cost less and fewer trades are still alive.
"""

import dataclasses

import numpy as np
from portfolio_book import MARKET, ROUGH, lookback, parser
from printing import print_table

import simcal as sc
from simcal.pricing.regression.padded_market import PaddedMarket
from simcal.pricing.regression.prepared import part_count
from simcal.simulation.block import Block
from simcal.simulation.layout import lay_out
from simcal.simulation.plan import make_plan
from simcal.state.scenario_source import ScenarioSource

TAIL = np.linspace(0.96, 0.99, 31)  # one quantile of so few nodes would jump from node to node
MARGIN_PERIOD = 14 / 365


def contracts(years):
    months, weeks = 12 * years, 52 * years
    one = {"expiry": years, "underlying": "A"}
    call, put = (one | {"strike": 100, "option": option} for option in ("call", "put"))
    three = {"expiry": years, "underlying": ["A", "B", "C"], "basket": "worst"}
    note = {"fixings": 4 * years, "coupon": 0.02, "protection_level": 0.7}
    watched = list(np.arange(1, weeks + 1) / 52)
    return [
        sc.Autocallable("autocallable", **one, **note),
        sc.Autocallable(
            "memory, weekly knock-in", coupon_level=0.8, memory=True, knock_in=watched, **one, **note
        ),
        sc.Barrier("up-and-out call", barrier=130, kind="up-and-out", fixings=weeks, **call),
        sc.Barrier("down-and-in put", barrier=70, kind="down-and-in", fixings=weeks, **put),
        sc.Touch("double no-touch", barrier=75, upper_barrier=130, kind="double-out", fixings=weeks, **one),
        sc.Asian("Asian call", fixings=months, **call),
        sc.Cliquet("cliquet", fixings=4 * years, local_floor=-0.05, local_cap=0.05, global_floor=0, **one),
        sc.ForwardStart("forward start", start=years / 2, option="call", **one),
        sc.Payoff("lookback", fixings=months, payoff=lookback, **one),
        sc.VarianceSwap("capped variance swap", fixings=weeks, strike=0.1, cap=0.35, **one),
        sc.Accumulator("accumulator", fixings=months, strike=80, barrier=115, **one),
        sc.Tarf("TARF", fixings=months, strike=80, target=200, **one),
        sc.Autocallable("worst-of autocallable", **three, **note),
        sc.European("worst-of put", strike=0.9, option="put", **three),
    ]


def nested_values(date, paths, numbers):
    """(half, trade, node), from two independent halves of the paths, which the nodes' `numbers` draw."""
    market = dataclasses.replace(date.market, paths=numbers)
    values, nodes = np.zeros((2, *date.values.shape)), PaddedMarket(market)
    for row, state in (each for block in date._blocks() for each in block._own._states.items()):
        parts = np.zeros((2, part_count(state.program), nodes.count))
        going_on = np.flatnonzero(np.broadcast_to(state._goes_on(), nodes.count))
        parts[..., going_on] = state.simulated(nodes, going_on, paths // 2, rounds=2)
        values[:, row] = [state.value(nodes, each) for each in parts]
    return values


class Reseeded(ScenarioSource):
    """The same paths, with another seed for the regressions."""

    def __init__(self, scenario, seed):
        super().__init__(scenario)
        self.seed = seed


def followed(plan, paths, start, inner_paths=0):
    """On a date and at its close-out, each discounted value, and that plus the payments.

    The result is (2, date, [half,] trade, node).
    """
    paid, found = np.zeros((len(plan.day0.value), len(paths))), []
    if start == 0:
        today = plan.day0.value[:, None]
        if inner_paths:  # once for each node, so that it shares its noise with that node's close-out
            today = np.dstack([nested_values(plan.today(), inner_paths, range(i, i + 1)) for i in paths])
        found.append((today + paid, today + paid))
    for date in Block(plan, paths, []).dates():
        for flow in date.flows:
            paid[flow.trade] += flow.amount
        if np.isclose(date.time, [start, start + MARGIN_PERIOD]).any():
            values = nested_values(date, inner_paths, paths) if inner_paths else date.values
            found.append((values * date.discount, values * date.discount + paid))
        if len(found) == 2:
            return np.swapaxes(found, 0, 1)


def figures(values, gains):
    """EPE and PFE, without and with full collateral."""
    exposures = (np.maximum(each, 0) for each in (values[0], gains[1] - gains[0]))
    return np.array(
        [x for each in exposures for x in (each.mean(axis=1), np.quantile(each, TAIL, axis=1).mean(axis=0))]
    )


def relative_errors(found, nested):
    halves = np.mean([figures(*nested[:, :, half]) for half in range(2)], axis=0)
    return figures(*found) / (2 * figures(*nested.mean(axis=2)) - halves) - 1


def plan_of(trades, seed):
    book = sc.Portfolio(trades, [sc.NettingSet("default", None, sc.Collateral())])
    months = np.arange(1, round(12 * trades[0].expiry) + 1) / 12
    names = sorted({name for trade in trades for name in trade.underlyings})
    matrix = 0.5 + 0.5 * np.eye(len(names))
    scenario = sc.Scenario(dict.fromkeys(names, ROUGH), months, market=MARKET, correlation=matrix, seed=1)
    return make_plan(lay_out(Reseeded(scenario, seed), book, sc.DirectNet(sc.Heston), every_date=True))


def errors(trades, nodes_by_date, inner_paths, seeds):
    """Relative errors (figure, seed, date, trade), on some dates that are whole months."""
    samples = {date: range(10_000, 10_000 + nodes) for date, nodes in nodes_by_date.items()}
    nested, found = {}, []
    for seed in range(seeds):
        plan = plan_of(trades, seed)
        nested = nested or {date: followed(plan, paths, date, inner_paths) for date, paths in samples.items()}
        found.append([relative_errors(followed(plan, samples[date], date), nested[date]) for date in samples])
    return np.moveaxis(found, 2, 0)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--nodes", type=int, default=512, help="on day 0")
    arguments = options.parse_args()
    book = contracts(1 if arguments.small else 2)
    nodes = {date: arguments.nodes * times for date, times in ((0, 1), (0.25, 1), (11 / 12, 2), (1.75, 8))}
    sizes = ({0: 8, 0.75: 200}, 1024, 1) if arguments.small else (nodes, 2048, arguments.seeds)
    table = 100 * errors(book, *sizes)
    columns = {
        "EPE": table[0],
        "PFE": table[1],
        "Collateralised EPE, day 0": table[2, :, :1],
        "Collateralised EPE, later": table[2, :, 1:],
        "Collateralised PFE": table[3],
    }
    rows = (
        [trade.id, *(f"{max(each[..., i].flat, key=abs):.1f}" for each in columns.values())]
        for i, trade in enumerate(book)
    )
    print_table(["Trade", *columns], rows)
