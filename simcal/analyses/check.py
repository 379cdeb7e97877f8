"""Finds all that would stop a run, without simulating or valuing anything."""

from __future__ import annotations

import re
from dataclasses import replace

from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.pricing.regression.batches import batches
from simcal.pricing.valuers import analytic_valuers, payment_currency_view, traced_contracts
from simcal.risk.simm import Simm
from simcal.scenarios.scenario import Scenario
from simcal.simulation.layout import lay_out
from simcal.state.scenario_source import ScenarioSource
from simcal.trades.portfolio import Portfolio

MOST_FAULTS = 100  # each takes another pass over the book
_NAMED = re.compile(r"(trade|swap|netting set) ('.*?'|\".*?\")")


def faults_of_run(
    scenario: Scenario, portfolio: Portfolio | None, calibrator: Calibrator | None
) -> list[str]:
    """List the faults. The trade or netting set that one names is left out of the next pass."""
    found: list[str] = []
    while len(found) < MOST_FAULTS:
        try:
            return found + _try_to_prepare(scenario, portfolio, calibrator)
        except InputError as error:
            found.append(str(error))
        if portfolio is None or not (named := _NAMED.search(found[-1])):
            return found
        field = "netting_set" if named[1] == "netting set" else "id"
        rest = [each for each in portfolio.trades if repr(getattr(each, field)) != named[2]]
        if not 0 < len(rest) < len(portfolio.trades):
            return found
        portfolio = replace(portfolio, trades=rest)
    return [*found, f"the search stopped after {MOST_FAULTS} faults"]


def _try_to_prepare(
    scenario: Scenario, portfolio: Portfolio | None, calibrator: Calibrator | None
) -> list[str]:
    """Raise the first fault of a run's preparation, or return those that would show only on its paths."""
    layout = lay_out(ScenarioSource(scenario), portfolio, calibrator)
    setup, today, found = layout.setup, layout.setup.today(), []
    analytic_valuers(setup, setup.book.valued)
    for batch in batches(setup):
        traced_contracts(setup, batch, payment_currency_view(setup, batch)(today))
    for position, names in layout.exposure.margin.positions.items() if layout.exposure else ():
        if isinstance((terms := setup.book.portfolio.netting_sets[position]).initial_margin, Simm):
            known = terms.initial_margin.buckets.keys() | scenario.currencies.pairs.keys()
            found += [
                f"netting set {terms.id!r}: SIMM needs the bucket of {n!r}" for n in names if n not in known
            ]
    return found
