"""The cost of all CVA sensitivities in runs, and with --check their errors against central bumps.

The book is a small bank's: vanillas, single-name exotics and worst-ofs on rough Bergomi underlyings, in
four netting sets of which two have collateral. The direct net fits Heston. A run includes its regressions.
The check bumps the scenario and runs it again whole, which takes two runs a factor.
"""

import dataclasses
import time

import numpy as np
from portfolio_bank import arguments
from portfolio_book import parser
from printing import print_table

import simcal as sc
from simcal.analyses.paired import outcome, path_mean
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.valuation import source_of

SPOT, VOL, SPREAD, RATE, CORRELATION = 0.01, 0.005, 1e-4, 2e-3, 0.02
VOL_TENORS, TENORS = [0, 0.25, 0.5, 1, 2, 3, 5], [0, 1, 2, 3, 5]


def valued(underlyings, sizes, years):
    given = arguments(underlyings, *sizes, 4, years=years)
    book = dataclasses.replace(given.pop("portfolio"), own_credit=sc.Credit(hazard=0.01, recovery=0.4))
    calibrator = given.pop("calibrator")
    return sc.Valuation(book, sc.Scenario(**given), calibrator)


def cost(underlyings, sizes, years, paths):
    start = time.process_time()
    valuation = valued(underlyings, sizes, years)
    valuation.run(paths)
    middle = time.process_time()
    table = sc.cva_sensitivities(valuation, paths, factors=()).table
    run, seconds = middle - start, time.process_time() - middle
    return underlyings, table.factor.nunique(), f"{run:.1f} s", f"{seconds:.1f} s", f"{seconds / run:.1f}"


def stepped(level, tenors, rises):
    """A flat curve, with `rises` by the end of the period that they are added to."""
    return sc.Curve([*tenors[1:], 99], [level + rises.get(each, 0) for each in [*tenors[1:], 99]])


def bumped(valuation, row, sign, paths):
    """A whole run with the row's factor moved up or down, and the size of that move."""
    book, scenario, name, tenor = valuation.portfolio, source_of(valuation).scenario, row["name"], row.tenor
    models, markets, changes = dict(scenario.models), dict(scenario.markets), {}
    if row.kind == "vol":
        size = VOL
        models[name] = dataclasses.replace(models[name], xi=(models[name].xi ** 0.5 + sign * size) ** 2)
    elif row.kind == "vega":
        size, xi, at = VOL, models[name].xi, VOL_TENORS.index(tenor)
        more = ((xi**0.5 + sign * size) ** 2 - xi) * tenor
        rises = {tenor: more / (tenor - VOL_TENORS[at - 1])}
        if tenor < book.last_payments.max():
            rises[VOL_TENORS[at + 1]] = -more / (VOL_TENORS[at + 1] - tenor)
        else:
            rises = dict.fromkeys([*VOL_TENORS[at:], 99], rises[tenor])
        models[name] = dataclasses.replace(models[name], xi=stepped(xi, VOL_TENORS, rises))
    elif row.kind == "rate":
        size = RATE
        for key, each in markets.items():
            markets[key] = dataclasses.replace(each, rate=stepped(each.rate, TENORS, {tenor: sign * size}))
    elif row.kind == "correlation":
        size, (i, j) = CORRELATION, (scenario.names.index(each) for each in name.split("/"))
        changes["correlation"] = matrix = scenario.correlation.copy()
        matrix[i, j] = matrix[j, i] = matrix[i, j] + sign * size
    elif row.kind == "spot":
        size, stress = SPOT * markets[name].spot, sc.Stress(spot={name: sign * SPOT})
        stressed, book = stress.applied(scenario, book)
        markets = stressed.markets
    else:
        size, credit = SPREAD, book.netting_sets[0].counterparty
        wider = sc.Credit(hazard=stepped(credit.hazard, TENORS, {tenor: sign * size / 0.6}), recovery=0.4)
        sets = [dataclasses.replace(each, counterparty=wider) for each in book.netting_sets]
        book = dataclasses.replace(book, netting_sets=sets)
    job = ScenarioJob(
        scenario.varied(model=models, market=markets, **changes), paths, valuation.calibrator, book
    )
    return outcome(job, adjustments=("cva",)), size


def check(valuation, paths, one_of_each=False):
    """Each kind of factor against central bumps. Our own credit does not enter CVA."""
    table = sc.cva_sensitivities(valuation, paths, factors=()).table
    table, means, errors = table[table["name"] != "own"].copy(), [], []
    if one_of_each:
        table = table[table.factor.isin(table.groupby("kind").factor.first())].copy()
    for _, rows in table.groupby("factor", sort=False):
        (down, size), (up, _) = (bumped(valuation, rows.iloc[0], sign, paths) for sign in (-1, 1))
        slopes, noise = (
            (a - b)[0] / (2 * size) for a, b in ((up.by_path, down.by_path), (up.noise, down.noise))
        )
        for found, figure in zip(
            (means, errors), path_mean(slopes, sc.Scenario.scrambles, noise), strict=True
        ):
            found += figure.tolist()
    table["bumped_error"] = errors
    table["bumped"], table["joint"] = means, np.hypot(errors, table.cva_error)
    for kind, rows in table.groupby("kind", sort=False):
        gaps = abs(rows.cva - rows.bumped)
        near = [(gaps <= np.maximum(0.03 * abs(rows.bumped), n * rows.joint)).sum() for n in (1, 2, 3)]
        sizes = [np.linalg.norm(each) / np.linalg.norm(rows.bumped) for each in (gaps, rows.joint)]
        noise = np.linalg.norm(rows.cva_error) / np.linalg.norm(rows.bumped_error)
        yield f"`{kind}`", len(rows), *near, *(f"{each:.1%}" for each in sizes), f"{noise:.2f}"


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--check", action="store_true", help="compare with bumps, on a smaller book")
    options.add_argument("--underlyings", type=int, nargs="+", default=[5, 16, 50])
    options.add_argument("--paths", type=int, default=2048)
    chosen = options.parse_args()
    if chosen.check:
        case, paths = ((2, (8, 0, 0), 1), 32) if chosen.small else ((3, (40, 4, 1), 2), chosen.paths)
        titles = ["`kind`", "Figures", "Agree within one error", "Two", "Three", "RMS gap", "RMS joint error"]
        print_table([*titles, "Error over the bumps'"], check(valued(*case), paths, chosen.small))
    else:
        sc.cva_sensitivities(valued(5, (40, 1, 1), 1), 16, factors=["vol", "correlation"])  # this compiles
        cases = [(count, (200, 16, 4), 5, chosen.paths) for count in chosen.underlyings]
        rows = (cost(*each) for each in ([(3, (8, 1, 0), 1, 64)] if chosen.small else cases))
        print_table(["Underlyings", "Factors", "One run", "All sensitivities", "In runs"], rows)
