"""Finds all that would stop a run, without simulating or valuing anything."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from simcal.analyses.charge import last_payment
from simcal.calibration.protocol import Calibrator
from simcal.errors import InputError
from simcal.market.dates import time_text
from simcal.pricing.regression.batches import batches
from simcal.pricing.valuers import analytic_valuers, payment_currency_view, traced_contracts
from simcal.risk.exposure.netting import asked
from simcal.risk.simm import Simm
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.layout import lay_out
from simcal.state.scenario_source import ScenarioSource
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade

MOST_FAULTS = 100  # each takes another pass over the book
_NAMED = re.compile(r"(trade|swap|netting set) ('.*?'|\".*?\")")


class Fault(NamedTuple):
    reason: str
    trade: Trade | None = None
    """The trade without which the run would not have this fault, if there is one."""


def faults_of_run(
    scenario: Scenario, portfolio: Portfolio | None, calibrator: Calibrator | None
) -> list[Fault]:
    """List the faults. The trade or netting set that one names is left out of the next pass."""
    found = list(_beyond_the_horizon(scenario, portfolio)) if portfolio else []
    gone = {each.trade.id for each in found if each.trade}
    for _ in range(MOST_FAULTS):
        if portfolio and gone:
            if len(gone) == len(portfolio.trades):
                return found
            portfolio = portfolio.with_trades([each for each in portfolio.trades if each.id not in gone])
        try:
            return found + list(map(Fault, _try_to_prepare(scenario, portfolio, calibrator)))
        except InputError as error:
            reason = str(error)
        named = _NAMED.search(reason)
        field = "netting_set" if named and named[1] == "netting set" else "id"
        trades = (
            [t for t in portfolio.trades if repr(getattr(t, field)) == named[2]]
            if portfolio and named
            else []
        )
        found.append(Fault(reason, trades[0] if trades and field == "id" else None))
        if not (gone := {each.id for each in trades}):
            return found
    return [*found, Fault(f"the search stopped after {MOST_FAULTS} faults")]


def _beyond_the_horizon(scenario: Scenario, portfolio: Portfolio) -> Iterator[Fault]:
    """Yield the trades that outlast a run of their XVA. The run itself would name only their sets."""
    has_kva, horizon = portfolio.capital and portfolio.capital.cost, scenario.times[-1]
    priced = {each.id: each for each in portfolio.netting_sets if has_kva or asked(portfolio, each)}
    last = time_text(horizon, scenario.date)
    for trade in (each for each in portfolio.trades if each.netting_set in priced):
        try:
            is_beyond = last_payment([trade], priced[trade.netting_set], scenario) > horizon + SAME_TIME
        except InputError:  # the passes that follow tell this
            continue
        if is_beyond:
            reason = f"XVA needs a horizon that covers the trades, but this pays after the last date, {last}"
            yield Fault(f"trade {trade.id!r}: {reason}", trade)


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
