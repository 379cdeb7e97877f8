"""Changes of day 0's inputs. A stress is a list of them, and a factor a weighted sum."""

from __future__ import annotations

import abc
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from simcal.market.bootstrap import cds_maturities
from simcal.market.curves import Curve, Market
from simcal.models.base import Model
from simcal.models.parameters import forward_vols, with_forward_vols
from simcal.pricing.book import Book
from simcal.scenarios.mixing import mixing_near
from simcal.scenarios.scenario import Scenario
from simcal.trades.netting import Credit
from simcal.trades.portfolio import Portfolio

Period = tuple[float, float]
Pair = tuple[str, str]
ALWAYS: Period = 0.0, math.inf
_CDS_ROLL = 0.3  # years by which a standard CDS may outlast its tenor, and still count as that tenor


@dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments of a run's `Scenario` and `Portfolio`."""

    origin: Scenario
    """The scenario that they started from, whose anchors and correlations a shifted one keeps."""
    models: Mapping[str, Model]
    markets: Mapping[str, Market]
    book: Mapping[str, Any]
    """The arguments of `Portfolio`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments of `Scenario` that differ from the origin's."""
    moved_driver: str | None = None
    """The only underlying whose paths a shifted correlation may change."""

    @classmethod
    def of(cls, scenario: Scenario, portfolio: Portfolio) -> Inputs:
        book = {each.name: getattr(portfolio, each.name) for each in fields(portfolio)}
        return cls(scenario, scenario.models, scenario.markets, book)

    def shifted(self, shifts: Iterable[Shift]) -> Inputs:
        inputs = self
        for shift in shifts:
            inputs = shift.apply(inputs)
        return inputs

    def with_market(self, name: str, **changes: Any) -> Inputs:
        return replace(self, markets={**self.markets, name: replace(self.markets[name], **changes)})

    def with_model(self, name: str, model: Model) -> Inputs:
        return replace(self, models={**self.models, name: model})

    def with_book(self, **changes: Any) -> Inputs:
        return replace(self, book={**self.book, **changes})

    def scenario(self) -> Scenario:
        varied = self.origin.varied(model=self.models, market=self.markets, **self.settings)
        if self.moved_driver:
            row = self.origin.economy.keys.index(self.moved_driver)
            pairs = zip(self.origin.mixing, varied.economy.matrices, strict=True)
            varied.mixing = np.array([mixing_near(mixing, row, matrix[row]) for mixing, matrix in pairs])
        return varied

    def portfolio(self) -> Portfolio:
        return Portfolio(**self.book)


class Reach(NamedTuple):
    """How far a shift reaches, so that a run after it can borrow the rest from the base run."""

    names: Collection[str] = ()
    """The underlyings whose paths or curves change."""
    spot_factor: float = 1.0
    """If not 1, it multiplies one spot on all dates, and that is the whole shift."""
    model_until: float = 0.0
    """Before this time, the scenario model of one of `names` differs."""
    rates_until: float = 0.0
    """Before this time, a forward rate differs."""
    pair: Collection[str] = ()
    """The two underlyings whose correlation differs."""


class Shift(abc.ABC):
    @abc.abstractmethod
    def apply(self, inputs: Inputs) -> Inputs: ...

    def reach(self, scenario: Scenario) -> Reach:
        """Return what a small shift of this kind changes. By default that is every path and regression."""
        return Reach(scenario.names, model_until=math.inf, rates_until=math.inf)


def following(scenario: Scenario, name: str) -> list[str]:
    """Return an underlying, and those whose drift depends on its vol."""
    if name not in scenario.currencies.pairs:
        return [name]
    return [each for each in scenario.names if name in scenario.economy.needed([each])]


def acting_beyond_trades(scenario: Scenario, book: Book) -> set[str]:
    """Return the underlyings that may move exposure by other ways than the trades' values."""
    return {*scenario.currencies.pairs, *book.credit_underlyings.values()}


@dataclass(frozen=True)
class SpotShift(Shift):
    """An underlying's spot becomes `spot`."""

    name: str
    spot: float

    def apply(self, inputs: Inputs) -> Inputs:
        return inputs.with_market(self.name, spot=self.spot)

    def reach(self, scenario: Scenario) -> Reach:
        return Reach([self.name], spot_factor=self.spot / scenario.markets[self.name].spot)


@dataclass(frozen=True)
class VolShift(Shift):
    """`size` is added to the scenario model's vols or, in one `period`, to its `forward_vols`."""

    name: str
    size: float
    period: Period | None = None

    def apply(self, inputs: Inputs) -> Inputs:
        model = inputs.models[self.name]
        if self.period and (vols := forward_vols(model)):
            return inputs.with_model(
                self.name, with_forward_vols(model, raised(vols, self.size, self.period))
            )
        return inputs.with_model(self.name, model.with_vol_shift(self.size))

    def reach(self, scenario: Scenario) -> Reach:
        return Reach(following(scenario, self.name), model_until=(self.period or ALWAYS)[1])


@dataclass(frozen=True)
class SkewShift(Shift):
    name: str
    size: float

    def apply(self, inputs: Inputs) -> Inputs:
        return inputs.with_model(self.name, inputs.models[self.name].with_skew_shift(self.size))


@dataclass(frozen=True)
class RateShift(Shift):
    """`size` is added to a currency's forward rates in a `period`, in every market that holds its curve."""

    currency: str | None
    size: float
    period: Period = ALWAYS

    def apply(self, inputs: Inputs) -> Inputs:
        for name, market in inputs.markets.items():
            keys = ["rate"] * (inputs.origin.currencies.of[name] == self.currency)
            keys += ["dividend"] * (market.foreign is not None and market.foreign == self.currency)
            inputs = inputs.with_market(
                name, **{k: raised(market.curve(k), self.size, self.period) for k in keys}
            )
        return inputs

    def reach(self, scenario: Scenario) -> Reach:
        return Reach(scenario.names, rates_until=self.period[1])


@dataclass(frozen=True)
class CreditShift(Shift):
    """A spread widens by `size`: that of the counterparties of some netting `sets`, or else our own.

    Where credit is quoted, the par CDS spreads that mature in the `period` move. Where a hazard rate is
    given, it moves by size / (1 - recovery) in the period.
    """

    sets: frozenset[str] | None
    size: float
    period: Period = ALWAYS

    def apply(self, inputs: Inputs) -> Inputs:
        if self.sets is None:
            own = inputs.book["own_credit"]
            return inputs.with_book(own_credit=own and self.widened(own, inputs.origin))
        sets = [
            replace(each, counterparty=self.widened(each.counterparty, inputs.origin))
            if each.id in self.sets and each.counterparty
            else each
            for each in inputs.book["netting_sets"]
        ]
        return inputs.with_book(netting_sets=sets)

    def widened(self, credit: Credit, scenario: Scenario) -> Credit:
        if credit.recovery == 1:
            return credit
        if credit.cds is None:
            return replace(
                credit, hazard=raised(credit.curve, self.size / (1 - credit.recovery), self.period)
            )
        moved = self._moved(cds_maturities(credit.cds, scenario.date))
        return replace(credit, cds={key: quote + self.size * (key in moved) for key, quote in credit.cds})

    def _moved(self, years: Mapping[object, float]) -> list[object]:
        """Return the quotes that move, from all maturities in order."""
        start, stop = self.period[0] and self.period[0] + _CDS_ROLL, self.period[1] + _CDS_ROLL
        return [label for label, time in years.items() if start < time <= stop]

    def reach(self, scenario: Scenario) -> Reach:
        return Reach()


@dataclass(frozen=True)
class QuoteShift(CreditShift):
    """One CDS quote of each of these counterparties widens: that at this `place` among its maturities."""

    place: int = 0

    def _moved(self, years: Mapping[object, float]) -> list[object]:
        return list(years)[self.place : self.place + 1]


@dataclass(frozen=True)
class CorrelationShift(Shift):
    """`size` is added to the correlation of every pair of underlyings, as the scenario was given it."""

    size: float

    def apply(self, inputs: Inputs) -> Inputs:
        scenario = inputs.origin
        given = scenario.driver_correlations[0] if scenario.correlation is None else scenario.correlation
        matrix = given + self.size * (1 - np.eye(len(given)))
        key = "driver_correlation" if scenario.correlation is None else "correlation"
        changes = {key: matrix, "vol_correlation": scenario.vol_correlation}
        if scenario.driver_correlation is not None and scenario.driver_correlation.ndim == 3:
            changes = {key: np.array([matrix, scenario.driver_correlations[1]])}
        return replace(inputs, settings={**inputs.settings, **changes})


@dataclass(frozen=True)
class PairShift(Shift):
    """`sizes` are added to the correlations of a `pair`'s first drivers and of its second ones."""

    pair: Pair
    sizes: tuple[float, float]

    def apply(self, inputs: Inputs) -> Inputs:
        return replace(self._with_matrices(inputs), moved_driver=self.pair[1])

    def _with_matrices(self, inputs: Inputs) -> Inputs:
        matrices, (i, j) = (
            np.array(inputs.origin.driver_correlations),
            map(inputs.origin.names.index, self.pair),
        )
        matrices[:, i, j] = matrices[:, j, i] = matrices[:, i, j] + self.sizes
        return replace(inputs, settings={**inputs.settings, "driver_correlation": matrices})

    def reach(self, scenario: Scenario) -> Reach:
        return Reach(following(scenario, self.pair[1]), pair=self.pair)


class BasketShift(PairShift):
    """This reaches only the trades that read both of the pair. Their paths come from elsewhere."""

    def apply(self, inputs: Inputs) -> Inputs:
        return self._with_matrices(inputs)

    def reach(self, scenario: Scenario) -> Reach:
        return Reach(pair=self.pair)


@dataclass(frozen=True, eq=False)
class Replacement(Shift):
    """Some fields of every market, and perhaps the models, become those of `other` inputs."""

    other: Inputs
    market_fields: Collection[str]
    models: bool = False

    def apply(self, inputs: Inputs) -> Inputs:
        for name in inputs.markets:
            taken = {key: getattr(self.other.markets[name], key) for key in self.market_fields}
            inputs = inputs.with_market(name, **taken)
        return replace(inputs, models=self.other.models) if self.models else inputs


def raised(curve: Curve, size: float, period: Period) -> Curve:
    """Return a piecewise constant curve with `size` added in a `period`."""
    if period == ALWAYS:
        return Curve(curve.times, np.add(curve.values, size))
    times = np.union1d(curve.times, [time for time in period if 0 < time < math.inf])
    times = np.append(times, times[-1] + 1)
    return Curve(times, curve(times) + size * ((times > period[0]) & (times <= period[1])))
