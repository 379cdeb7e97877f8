"""The market factors of a run, each as a weighted sum of small shifts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from simcal.analyses.correlation_pass import Turn
from simcal.analyses.shifts import (
    ALWAYS,
    CreditShift,
    PairShift,
    Period,
    RateShift,
    Shift,
    SpotShift,
    VolShift,
    acting_beyond_trades,
)
from simcal.market.curves import Curve
from simcal.models.parameters import forward_vols
from simcal.pricing.book import Book
from simcal.scenarios.correlation import driver_slopes
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME

KINDS = ("spot", "vol", "vega", "credit", "rate", "correlation")
_TENORS = np.array([0.25, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30, 60])
# Each is large beside float32's rounding of what it moves, and small beside that figure's curvature.
# examples/benchmarks/portfolio_sensitivities.py checks them against central bumps.
CREDIT_BUMP, _RATE_BUMP, _CORRELATION_BUMP = 1e-4, 2e-3, 0.03
# The correlation pass turns by this s^2, or by this share of the matrix's least eigenvalue. A smaller turn is
# noisier. tests/analyses/test_correlation_pass.py checks the bias.
_TURN, _TURN_SHARE = 0.08, 0.16
_PAIRS_PER_NAME = 2  # with fewer, a bump for each pair costs no more than the pass, and has less noise
_MOST_FALL = 0.5  # of the lowest forward vol, which must stay above 0
_USUAL_VOL = 0.2  # a lower vol gets a smaller bump, since a one-sided difference errs by its relative size


class Factor(NamedTuple):
    """Its sensitivity is the sum over `weights` of the weight times the change that the shift makes."""

    kind: str
    name: str
    tenor: float
    weights: Mapping[Shift, float | np.ndarray]
    """Each is a number, or a column by netting set."""
    turn: Turn | None = None
    """In place of weights, for a correlation that the one pass gives."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}" + (f" {self.tenor:g}y" if np.isfinite(self.tenor) else "")


def factors_of(scenario: Scenario, book: Book, spot_bump: float, vol_bump: float) -> list[Factor]:
    """List the factors. Curves are cut at `_TENORS`, up to the last payment."""
    tenors = _TENORS[: _TENORS.searchsorted(book.portfolio.last_payments.max() - SAME_TIME) + 1].tolist()
    periods = list(itertools.pairwise([0.0, *(tenors[2:] or tenors[-1:])]))
    return [
        *_spots(scenario, spot_bump),
        *_vols(scenario, vol_bump, tenors),
        *_credit(book, periods),
        *_rates(scenario, book, periods),
        *_correlations(scenario, book),
    ]


def _central(shift: Callable[[float], Shift], size: float, middle: float = 0.0) -> dict[Shift, float]:
    return {shift(middle - size): -0.5 / size, shift(middle + size): 0.5 / size}


def _spots(scenario: Scenario, share: float) -> Iterator[Factor]:
    for name, market in scenario.markets.items():
        weights = _central(functools.partial(SpotShift, name), share * market.spot, market.spot)
        yield Factor("spot", name, np.nan, weights)


def _vols(scenario: Scenario, size: float, tenors: list[float]) -> Iterator[Factor]:
    """Return the vol factors. Where a model has forward vols, each `vega` shift raises them in one period.

    The last shift raises them for good. The vols as a whole have two shifts of their own, since the sum of
    the others is twice as noisy for a note that can be called.

    With W(T) the integral of their square, a variance swap's vol is sqrt(W(T) / T). So a unit of it at T
    alone adds 2 sqrt(T W(T)) to W in the period before T, and takes that from the period after.
    """
    for name, model in scenario.models.items():
        if (vols := forward_vols(model)) is None:
            yield Factor("vol", name, np.nan, _central(functools.partial(VolShift, name), size))
            continue
        fall = min(size, _MOST_FALL * min(vols.values))
        whole = functools.partial(VolShift, name, period=ALWAYS)
        yield Factor("vol", name, np.nan, _central(whole, (size + fall) / 2, (size - fall) / 2))
        per_variance = list[tuple[Shift, float]]()
        for start, stop in itertools.pairwise([0.0, *tenors]):
            slope = 2 * float(vols.integral(stop) - vols.integral(start))
            rise = size * min(slope / (2 * (stop - start) * _USUAL_VOL), 1) or size
            shift = VolShift(name, rise, (start, stop if stop < tenors[-1] else math.inf))
            per_variance.append((shift, 1 / (slope * rise + rise**2 * (stop - start))))
        for i, tenor in enumerate(tenors):
            unit = 2 * math.sqrt(tenor * Curve(vols.times, np.square(vols.values)).integral(tenor))
            around = zip(per_variance[i : i + 2], (unit, -unit), strict=False)
            yield Factor("vega", name, tenor, {own: weight * more for (own, weight), more in around})


def _credit(book: Book, periods: list[Period]) -> Iterator[Factor]:
    """Return the credit factors. All counterparties move at once, since a set feels only its own.

    The last period has no end, so that the factors add up to a credit stress.
    """
    sets = frozenset(each.id for each in book.booked.netting_sets if each.counterparty)
    whose = [*[("counterparty", sets)] * bool(sets), *[("own", None)] * bool(book.booked.own_credit)]
    for (name, chosen), (start, stop) in itertools.product(whose, periods):
        shift = CreditShift(chosen, CREDIT_BUMP, (start, stop if stop < periods[-1][1] else math.inf))
        yield Factor("credit", name, stop, {shift: 1 / CREDIT_BUMP})


def _rates(scenario: Scenario, book: Book, periods: list[Period]) -> Iterator[Factor]:
    """Return the rate factors.

    A one-sided bump is small beside an equity's moves, but not beside those of rates or of an FX rate.
    """
    has_swaps = any(each.needs.bonds for each in book.trades)
    is_central = has_swaps or any(each.rate_model or each.foreign for each in scenario.markets.values())
    for currency, period in itertools.product(scenario.currencies, periods):
        shift: Callable[[float], Shift] = functools.partial(RateShift, currency, period=period)
        weights = _central(shift, _RATE_BUMP / 2) if is_central else {shift(_RATE_BUMP): 1 / _RATE_BUMP}
        yield Factor("rate", currency or "base", period[1], weights)


def _correlations(scenario: Scenario, book: Book) -> Iterator[Factor]:
    """Yield a factor for each pair that meets in a netting set.

    The pass serves where a correlation acts through the trades' values alone. So it does not serve for
    initial margin, for an FX rate, for wrong-way risk, or where the second drivers must offset the first.
    """
    order = {name: i for i, name in enumerate(scenario.names)}
    held = ({order[name] for i in rows for name in book.reads[i]} for rows in book.portfolio.members)
    if not (pairs := sorted({pair for each in held for pair in itertools.combinations(sorted(each), 2)})):
        return
    given = scenario.correlation, scenario.driver_correlation, scenario.vol_correlation
    slopes = driver_slopes(
        scenario.processes, scenario.steps_per_year, scenario.driver_correlations[0], *given
    )
    moving = zip(scenario.economy.matrices, abs(slopes[:, *np.transpose(pairs)]).max(axis=1), strict=True)
    rooms = [(np.linalg.eigvalsh(matrix)[0], slope) for matrix, slope in moving if slope]
    if (size := -min(_CORRELATION_BUMP, *(0.05 * room / slope for room, slope in rooms))) > -1e-4:
        return  # no shift keeps the matrices valid
    sets, apart = book.portfolio.netting_sets, acting_beyond_trades(scenario, book)
    is_whole = any(each.initial_margin or (each.counterparty and each.counterparty.jump) for each in sets)
    is_wide = len(pairs) >= _PAIRS_PER_NAME * len(np.unique(pairs))
    has_pass = is_wide and not is_whole and scenario.vol_correlation is None
    turn = min(_TURN, _TURN_SHARE * float(rooms[0][0]))
    for i, j in pairs:
        pair, (first, second) = (scenario.names[i], scenario.names[j]), slopes[:, i, j].tolist()
        label = "correlation", "/".join(pair), np.nan
        if has_pass and apart.isdisjoint(pair):
            yield Factor(*label, {}, Turn(pair, turn, (first, second)))
        else:
            yield Factor(*label, {PairShift(pair, (size * first, size * second)): 1 / size})
