"""The market factors of a valuation, each as a weighted sum of small moves."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simcal.analyses.shifted import Move
from simcal.market.curves import Curve
from simcal.models.parameters import with_vol_shift
from simcal.scenarios.correlation import mixing_near
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME
from simcal.simulation.valuation import Valuation
from simcal.trades.netting import Credit
from simcal.trades.portfolio import Portfolio
from simcal.trades.swaps import Legs

KINDS = ("spot", "vol", "vega", "credit", "rate", "correlation")
_TENORS = np.array([0.25, 0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30, 60])
_CREDIT_BUMP, _RATE_BUMP, _CORRELATION_BUMP = 1e-4, 2e-3, 0.01
_USUAL_VOL = 0.2  # a lower vol gets a smaller bump, since a one-sided difference errs by its relative size
Period = tuple[float, float]


class Factor(NamedTuple):
    """Its sensitivity is the sum over `weights` of the weight times the change that the move makes."""

    kind: str
    name: str
    tenor: float
    weights: dict[Move, float]

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}" + (f" {self.tenor:g}y" if np.isfinite(self.tenor) else "")


def factors_of(base: Valuation, spot_bump: float, vol_bump: float) -> list[Factor]:
    """Curves are cut at `_TENORS`, up to the last payment."""
    tenors = _TENORS[: _TENORS.searchsorted(base.portfolio.last_payments.max() - SAME_TIME) + 1].tolist()
    periods = list(itertools.pairwise([0.0, *(tenors[2:] or tenors[-1:])]))
    return [
        *_spots(base.given, spot_bump),
        *_vols(base.given, vol_bump, tenors),
        *_credit(base, periods),
        *_rates(base, periods),
        *_correlations(base),
    ]


def _central(move: Callable[[float], Move], size: float) -> dict[Move, float]:
    return {move(-size): -0.5 / size, move(size): 0.5 / size}


def _varied(scenario: Scenario, **changes: Any) -> Callable[[], Scenario]:
    return functools.partial(scenario.varied, **changes)


def _following(scenario: Scenario, name: str) -> list[str]:
    """An underlying, and those whose drift depends on its vol."""
    return [each for each in scenario.names if name in scenario.economy.needed([each])]


def _spots(scenario: Scenario, share: float) -> Iterator[Factor]:
    def move(name: str, size: float) -> Move:
        market = scenario.markets[name]
        markets = scenario.markets | {name: replace(market, spot=market.spot + size)}
        return Move(_varied(scenario, market=markets), [name], spot_factor=1 + size / market.spot)

    for name, market in scenario.markets.items():
        yield Factor("spot", name, np.nan, _central(functools.partial(move, name), share * market.spot))


def _vols(scenario: Scenario, size: float, tenors: list[float]) -> Iterator[Factor]:
    """Where a model has a curve xi, each move raises its root in one period, and the last one for good.

    With W(T) the integral of xi, a variance swap's vol is sqrt(W(T) / T). So a unit of it at T alone adds
    2 sqrt(T W(T)) to W in the period before T, and takes that from the period after.
    """

    def move(name: str, model: Any, until: float) -> Move:
        varied = _varied(scenario, model=scenario.models | {name: model})
        return Move(varied, _following(scenario, name), model_until=until)

    def shifted(name: str, shift: float) -> Move:
        return move(name, with_vol_shift(scenario.models[name], shift), math.inf)

    models: dict[str, Any] = scenario.models
    for name, model in models.items():
        if not hasattr(model, "xi"):
            yield Factor("vol", name, np.nan, _central(functools.partial(shifted, name), size))
            continue
        curve, level, per_variance = Curve.of("xi", model.xi, 0, np.inf), {}, []
        roots = Curve(curve.times, np.sqrt(curve.values))
        for start, stop in itertools.pairwise([0.0, *tenors]):
            until = stop if stop < tenors[-1] else math.inf
            slope = 2 * float(roots.integral(stop) - roots.integral(start))
            rise = size * min(slope / (2 * (stop - start) * _USUAL_VOL), 1) or size
            raised = _raised(roots, (start, until), rise)
            own = move(name, replace(model, xi=Curve(raised.times, np.square(raised.values))), until)
            added = slope * rise + rise**2 * (stop - start)
            level[own] = slope / added
            per_variance.append((own, 1 / added))
        yield Factor("vol", name, np.nan, level)
        for i, tenor in enumerate(tenors):
            unit = 2 * math.sqrt(tenor * curve.integral(tenor))
            around = zip(per_variance[i : i + 2], (unit, -unit), strict=False)
            yield Factor("vega", name, tenor, {own: weight * more for (own, weight), more in around})


def _credit(base: Valuation, periods: list[Period]) -> Iterator[Factor]:
    """All counterparties move at once, since each netting set feels its own alone."""
    solved = base.booked.with_hazards(base.base_market)

    def wider(own: bool, period: Period) -> Portfolio:
        if own:
            return replace(solved, own_credit=_wider(solved.own_credit, period))
        sets = [replace(each, counterparty=_wider(each.counterparty, period)) for each in solved.netting_sets]
        return replace(solved, netting_sets=sets)

    given = any(each.counterparty for each in base.booked.netting_sets), base.booked.own_credit
    for name, period in itertools.product(itertools.compress(("counterparty", "own"), given), periods):
        move = Move(_varied(base.given), portfolio=functools.partial(wider, name == "own", period))
        yield Factor("credit", name, period[1], {move: 1 / _CREDIT_BUMP})


def _rates(base: Valuation, periods: list[Period]) -> Iterator[Factor]:
    """A one-sided bump is small beside an equity's moves, but not beside those of rates or of an FX rate."""
    scenario = base.given

    def move(currency: str | None, period: Period, size: float) -> Move:
        markets = {}
        for name, market in scenario.markets.items():
            fields = ["rate"] * (scenario.currencies.of[name] == currency)
            fields += ["dividend"] * (market.foreign is not None and market.foreign == currency)
            changes: dict[str, Any] = {key: _raised(market.curve(key), period, size) for key in fields}
            markets[name] = replace(market, **changes)
        return Move(_varied(scenario, market=markets), scenario.names, rates_until=period[1])

    has_legs = any(isinstance(each, Legs) for each in base.portfolio.trades)
    is_central = has_legs or any(each.rate_model or each.foreign for each in scenario.markets.values())
    for currency, period in itertools.product(scenario.currencies, periods):
        own = functools.partial(move, currency, period)
        weights = _central(own, _RATE_BUMP / 2) if is_central else {own(_RATE_BUMP): 1 / _RATE_BUMP}
        yield Factor("rate", currency or "base", period[1], weights)


def _correlations(base: Valuation) -> Iterator[Factor]:
    """Of the pairs that meet in a netting set, in the matrix that the scenario was given."""
    scenario, reads = base.given, base.reads
    key = "driver_correlation" if scenario.correlation is None else "correlation"
    given = scenario.driver_correlations[0] if scenario.correlation is None else scenario.correlation
    room = min(np.linalg.eigvalsh(each)[0] for each in (given, scenario.economy.matrices[0]))
    size = -min(_CORRELATION_BUMP, 0.05 * room)
    held = [{name for i in members for name in reads[i]} for members in base.portfolio.members]
    for (i, first), (j, second) in itertools.combinations(enumerate(scenario.names), 2):
        if size > -1e-4 or not any({first, second} <= each for each in held):  # no move keeps it valid
            continue
        matrix = np.array(given)
        matrix[i, j] = matrix[j, i] = matrix[i, j] + size
        changes: dict[str, Any] = {key: matrix, "vol_correlation": scenario.vol_correlation}
        if scenario.driver_correlation is not None and scenario.driver_correlation.ndim == 3:
            changes = {"driver_correlation": [matrix, scenario.driver_correlations[1]]}
        varied = functools.partial(_with_one_driver_moved, scenario, second, changes)
        move = Move(varied, _following(scenario, second), pair=(first, second))
        yield Factor("correlation", f"{first}/{second}", np.nan, {move: 1 / size})


def _with_one_driver_moved(scenario: Scenario, name: str, changes: dict[str, Any]) -> Scenario:
    varied, row = scenario.varied(**changes), scenario.economy.keys.index(name)
    pairs = zip(scenario.mixing, varied.economy.matrices, strict=True)
    varied.mixing = np.array([mixing_near(mixing, row, matrix[row]) for mixing, matrix in pairs])
    return varied


def _raised(curve: Curve, period: Period, size: float) -> Curve:
    times = np.union1d(curve.times, [time for time in period if 0 < time < math.inf])
    times = np.append(times, times[-1] + 1)
    return Curve(times, curve(times) + size * ((times > period[0]) & (times <= period[1])))


def _wider(credit: Credit | None, period: Period) -> Credit | None:
    if credit is None or credit.recovery == 1:
        return credit
    return replace(credit, hazard=_raised(credit.curve, period, _CREDIT_BUMP / (1 - credit.recovery)))
