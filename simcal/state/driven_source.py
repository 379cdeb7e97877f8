"""Each date's market from simcal's models, whose spots are driven by a host's returns.

A smile needs the spot to move with the model's own variance. So the host's spots are not kept: its returns,
standardised, are the moves of the spots' Brownian motions from each of its dates to the next. All else is
drawn as on simcal's own paths, which have the same law and so serve as the pilot.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simcal.errors import InputError, increasing, one_of
from simcal.kernels.random import normals
from simcal.kernels.simd import LANES, blank_rows, padded
from simcal.market.currencies import Currencies
from simcal.market.curves import Curve, Market
from simcal.market.grid import Grid
from simcal.models.base import Model
from simcal.models.bergomi.model import Bergomi
from simcal.scenarios.rates import Economy, Rate
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.state.host_gaps import Gaps, GapsBetween, joined
from simcal.state.host_returns import (
    HostDate,
    HostLaw,
    HostMoves,
    NormalityCheck,
    is_random,
    measured_rate_model,
)
from simcal.state.host_source import SAME_SPOT, by_currency, check_bonds_reach, check_rates, pick, positive
from simcal.state.market import MarketState, Timeline
from simcal.state.recorded_source import RECORDED_TOLERANCE, RecordedDates, step_arguments
from simcal.state.scenario_source import ScenarioSource
from simcal.state.source import Arrays

Models = Model | Mapping[str, Model | None]
Grids = Grid | str | Mapping[str, Grid | str]
Vols = float | Curve | Mapping[str, float | Curve]
RateCorrelation = Mapping[tuple[str, str], float]

_STREAM = 2**29  # and upwards, for the second drivers: apart from the streams of `Drivers`
_LEAST_VARIANCE = 1e-8  # a model's lowest, which stands for a pegged rate's


@dataclasses.dataclass(frozen=True, eq=False)
class HostReader:
    """This checks a host's arrays, and takes their logarithms."""

    markets: Mapping[str, Market]
    currencies: Currencies
    tenors: np.ndarray
    """The years to maturity of the host's bonds."""

    def date(
        self,
        time: float,
        paths: int,
        spot: Any,
        discount: Any = None,
        bonds: Any = None,
        accounts: Any = None,
    ) -> HostDate:
        """Read the arguments of `DrivenBlock.step`."""
        check_rates(self.currencies, discount, bonds, accounts, needs_accounts=False)
        spots = {}
        for name, market in self.markets.items():
            given = positive("spot", pick("spot", spot, name, self.markets), (paths,))
            if (pure := given - market.dividends_ahead(time)).min() <= 0:
                raise InputError(f"each spot of {name} must be above the value of its cash dividends to come")
            if time <= SAME_TIME and abs(given / market.spot - 1).max() > SAME_SPOT:
                raise InputError(f"the market of {name} has the spot {market.spot:g}, and the host another")
            spots[name] = np.log(pure)
        if discount is not None:
            discount = np.log(positive("discount", discount, (paths,) if np.ndim(discount) else ()))
            discount = np.full(paths, discount)
        bonds, accounts = (
            {
                name: np.log(positive(what, each, shape)).T
                for name, each in by_currency(what, given, self.currencies).items()
            }
            for what, given, shape in (
                ("bonds", bonds, (paths, len(self.tenors))),
                ("accounts", accounts, (paths,)),
            )
        )
        return HostDate(time, spots, discount, self.tenors, bonds, accounts)


class DrivenSource(ScenarioSource):
    """The `model`'s paths through a host's `host_times`. The other arguments are those of `evaluate`.

    `first_paths` is a sample on which the host's vols, correlations and rate models are measured, where they
    are not given. It and a block's `inputs` are laid out as for `RecordedSource`, on all of `host_times`.
    Unless the source `adds_dates`, trades are valued on the host's dates alone.
    """

    def __init__(
        self,
        model: Models,
        markets: Mapping[str, Market],
        host_times: np.ndarray,
        outputs: np.ndarray,
        *,
        grid: Grids,
        seed: int = 0,
        host_vol: Vols | None = None,
        correlation: ArrayLike | None = None,
        rate_correlation: RateCorrelation | None = None,
        currency: str | None = None,
        bond_tenors: ArrayLike | None = None,
        first_paths: Arrays | None = None,
        currency_labels: Sequence[str] = (),
        adds_dates: bool = True,
    ) -> None:
        self.host_times, self._labels, times = host_times, currency_labels, host_times[host_times > SAME_TIME]
        if not len(times) or outputs[-1] > times[-1] + RECORDED_TOLERANCE:
            raise InputError(
                f"the host's dates must pass day 0, and reach the last output date, {outputs[-1]:g}"
            )
        models = _by_name(model, markets)
        self.without_vols = [name for name, each in models.items() if each is None]
        """The underlyings without a model, which keep the host's spots."""
        by_name = grid if isinstance(grid, Mapping) else {}
        modelled = [name for name in markets if name not in self.without_vols]
        self.own_grids = {
            one_of("each underlying with a grid, which needs a model too,", name, modelled): Grid.of(each)
            for name, each in by_name.items()
        }
        grid = Grid.of("default" if isinstance(grid, Mapping) else grid)
        tenors = (
            grid.times
            if bond_tenors is None
            else increasing("bond_tenors", bond_tenors, 0, MAX_HORIZON, above=True)
        )
        self.reader = HostReader(markets, Currencies(markets, currency, times[-1]), tenors)
        measured = None
        if first_paths:
            sample = [date for date in self._dates(first_paths) if date.time > SAME_TIME]
            markets = _with_rate_models(markets, self.reader.currencies, sample)
            self.reader = HostReader(markets, Currencies(markets, currency, times[-1]), tenors)
            is_stated = host_vol is not None and (correlation is not None or len(markets) == 1)
            if not is_stated or (rate_correlation is None and sample[0].bonds):
                measured = HostLaw.measured(sample, markets, self.reader.currencies)
        if measured and correlation is None:
            correlation = [[measured.correlations[a, b] for b in markets] for a in markets]
        if measured and rate_correlation is None:
            rate_correlation = _rate_correlation(measured)
        deviations = _deviations(host_vol, measured, times, markets)
        for name in (
            name for name in markets if name not in self.without_vols and deviations[name].min() <= 1e-12
        ):
            raise InputError(
                f"the host's spots of {name} are not random on every date, so they drive no model"
            )
        scenario = Scenario(
            {name: each or _lognormal(times, deviations[name]) for name, each in models.items()},
            times,
            seed=seed,
            market={
                name: dataclasses.replace(each, surface=None) if name in self.without_vols else each
                for name, each in markets.items()
            },
            driver_correlation=correlation,
            grid=grid,
            currency=currency,
            rate_correlation=rate_correlation or None,
        )
        super().__init__(scenario)
        self.outputs, self.scrambles = outputs, 1
        self._recorded = None if adds_dates else RecordedDates(host_times, outputs)
        self.law = (
            measured if measured and host_vol is None else _stated_law(times, deviations, scenario.economy)
        )
        self.unmixing = np.linalg.pinv(scenario.mixing[0], 1e-6).round(9)  # its last bits vary with threads
        """(independent motion, driver): the inverse of the scenario's `mixing`."""

    def _dates(self, inputs: Arrays) -> Iterator[HostDate]:
        for place, time in enumerate(self.host_times.tolist()):
            arrays = step_arguments(inputs, place, self.reader.markets, self._labels)
            yield self.reader.date(time, len(inputs["spot"]), **arrays)

    def states(
        self, timeline: Timeline, paths: range, names: Collection[str], inputs: Arrays
    ) -> Iterator[MarketState]:
        driven = DrivenPaths(self, timeline, paths, names)
        for date in self._dates(inputs):
            yield from driven.to(date)[1]
            if date.time >= timeline.dates[-1] - SAME_TIME:
                return
        yield from driven.beyond()

    def default_times(self, usual: np.ndarray, margin_periods: Collection[float]) -> np.ndarray:
        return self._recorded.default_times(usual, margin_periods) if self._recorded else usual

    def has_times(self, times: np.ndarray) -> np.ndarray:
        return self._recorded.has_times(times) if self._recorded else super().has_times(times)

    def payment_discounts(self, earlier: MarketState, market: MarketState, times: np.ndarray) -> np.ndarray:
        """Follow the bank account, and be exact on both dates, since a host may have another numeraire."""
        first, last = (
            np.log(each.discount) + each.currencies[None].log_account_at(np.array([each.time]))
            for each in (earlier, market)
        )
        shares = (times[:, None] - earlier.time) / (market.time - earlier.time)
        return super().payment_discounts(earlier, market, times) * np.exp(first + shares * (last - first))

    def describe(self) -> object:
        deviations = [np.round(each, 9).tobytes() for each in self.law.deviations.values()]
        return super().describe(), deviations, self.own_grids


class DrivenPaths:
    """One block of a `DrivenSource`'s paths, which takes the host's dates in turn."""

    def __init__(
        self, source: DrivenSource, timeline: Timeline, paths: range, names: Collection[str]
    ) -> None:
        self._source, self._timeline, self._paths, scenario = source, timeline, paths, source.scenario
        shape = padded(len(paths)) // LANES, 2 * scenario.mixing.shape[2], len(scenario.times)
        self._skeletons = blank_rows(math.prod(shape)).reshape(*shape, LANES)
        self._steps = scenario.pinned_steps(paths, timeline.steps, tuple(names), self._skeletons)
        self._moves = HostMoves(source.markets, source.currencies, len(paths))
        driving = [i for i, name in enumerate(scenario.names) if name not in source.without_vols]
        if paths == range(1):  # a store computes this path alone, and a quasi-random host's has no moves
            driving = []
        matrix = scenario.driver_correlations[0][np.ix_(driving, driving)]
        self._check = NormalityCheck([scenario.names[i] for i in driving], matrix)
        self._gaps, self._passed = Gaps(0.0, {}), list[MarketState]()
        self._next_time = iter(source.host_times.tolist())

    def to(self, date: HostDate) -> tuple[MarketState, list[MarketState]]:
        """Take the host's next date. Return its market, and those of the valuation dates up to it."""
        source, timeline = self._source, self._timeline
        self._check_rates(date)
        if date.time != next(self._next_time, None):
            raise InputError(
                "an earlier step of this block failed after its paths had moved: start a new block"
            )
        if date.time <= SAME_TIME:
            today = source.state(source.scenario.today(self._paths), timeline)
            return today, [source.state(next(self._steps), timeline)] if timeline.steps[
                0
            ] <= SAME_TIME else []
        self._pin(date)
        driven = []
        for step in self._steps:
            driven.append(source.state(step, timeline))
            if step.time >= date.time - SAME_TIME:
                break
        before, self._gaps = (
            self._gaps,
            Gaps.on(date, self._moves.accounts, driven[-1], source.curves, source.without_vols),
        )
        between = GapsBetween(before, self._gaps, date.tenors)
        markets = [between.closed(each, source.curves) if each.time > SAME_TIME else each for each in driven]
        return markets[-1], list(self._on_valuation_dates(markets))

    def beyond(self) -> Iterator[MarketState]:
        """Yield the markets of the close-out dates after the host's last, to which simcal's paths go on."""
        source, held = self._source, GapsBetween(self._gaps, self._gaps, self._source.reader.tenors)
        for step in self._steps:
            yield from self._on_valuation_dates(
                [held.closed(source.state(step, self._timeline), source.curves)]
            )

    def _on_valuation_dates(self, markets: Sequence[MarketState]) -> Iterator[MarketState]:
        for market in markets:
            self._passed.append(market)
            if self._timeline.has(market.time):
                market, self._passed = joined(self._passed), []
                yield market

    def _check_rates(self, date: HostDate) -> None:
        currencies = self._source.currencies
        if date.bonds:
            check_bonds_reach(date.time, self._timeline, date.tenors)
        # Beside bonds, the discount factor may be that of any numeraire.
        discount = (
            []
            if date.discount is None or currencies.base in date.bonds
            else [(currencies.base, date.discount)]
        )
        for name, logs in (*date.bonds.items(), *date.accounts.items(), *discount):
            if currencies[name].model is None and is_random(logs):
                raise InputError(
                    f"the host's rates{f' in {name}' if name else ''} are random, so a `model` needs their "
                    "`bonds` and, in a step loop, the market's `rate_model`"
                )

    def _pin(self, date: HostDate) -> None:
        """Set the motions' moves to this date: the host's for the first drivers, and new for the second."""
        source, times = self._source, self._source.scenario.times
        place = int(times.searchsorted(date.time - SAME_TIME))
        scores = source.law.scores(self._moves.to(date), place)
        self._check.add(date.time, scores, self._moves.density)
        keys, root = source.scenario.economy.keys, math.sqrt(date.time - self._gaps.time)
        motions = np.zeros((len(source.unmixing), len(self._skeletons) * LANES))
        for key, weights in zip(keys, source.unmixing.T, strict=True):  # a matrix product's bits would vary
            motions[:, : len(self._paths)] += weights[:, None] * scores[key]
        self._skeletons[:, ::2, place] = root * motions.reshape(len(motions), -1, LANES).swapaxes(0, 1)
        for i in range(len(motions)):
            drawn, row = normals(source.seed, _STREAM + i, self._paths, range(place, place + 1))
            self._skeletons[:, 2 * i + 1, place] = root * drawn[:, row]


def _by_name(model: Models, markets: Mapping[str, Market]) -> dict[str, Model | None]:
    for name in model if isinstance(model, Mapping) else ():
        one_of("each underlying of model", name, markets)
    models = {name: model.get(name) if isinstance(model, Mapping) else model for name in markets}
    for name, each in models.items():
        if not isinstance(each, Model | None) or (each and each.real_world):
            raise InputError(
                f"the model of {name} must be a risk-neutral one with its parameters, such as "
                f"sc.Heston(...), not {each!r:.80}"
            )
    return models


def _with_rate_models(
    markets: Mapping[str, Market], currencies: Currencies, sample: Sequence[HostDate]
) -> dict[str, Market]:
    """Give each currency that has random bonds and no rate model the one that is measured on them."""
    models = {name: each.model or measured_rate_model(sample, name) for name, each in currencies.items()}
    return {
        name: dataclasses.replace(
            market,
            rate_model=models[currencies.of[name]],
            foreign_rate_model=models[market.foreign] if market.foreign else None,
        )
        for name, market in markets.items()
    }


def _rate_correlation(law: HostLaw) -> dict[tuple[str, str], float]:
    """Return the measured correlations of the rates, under the names that a `Scenario` takes."""
    labels = {key: (key.currency or "rate") if isinstance(key, Rate) else key for key in law.means}
    return {
        (labels[a], labels[b]): x for (a, b), x in law.correlations.items() if isinstance(a, Rate) and a != b
    }


def _deviations(
    host_vol: Vols | None, measured: HostLaw | None, times: np.ndarray, names: Collection[str]
) -> dict[str, np.ndarray]:
    """Return the standard deviation of each underlying's log return to each of `times`."""
    if host_vol is None and measured:
        return {name: measured.deviations[name] for name in names}
    if host_vol is None:
        raise InputError("a host with a `model` needs `host_vol`: the vol that it simulates its spots with")
    found = {}
    for name in names:
        vols = Curve.of("host_vol (0.2 is 20%)", pick("host_vol", host_vol, name, names), 0, 5)
        found[name] = np.sqrt(np.diff(Curve(vols.times, np.square(vols.values)).integral(times), prepend=0))
    return found


def _stated_law(times: np.ndarray, deviations: Mapping[str, np.ndarray], economy: Economy) -> HostLaw:
    correlations: dict[tuple[str | Rate, str | Rate], float] = {
        (a, b): economy.correlation(a, b) for a in economy.keys for b in economy.currencies.pairs
    }
    return HostLaw.of_vols(times, deviations, economy.currencies, correlations)


def _lognormal(times: np.ndarray, deviations: np.ndarray) -> Model:
    """Return the host's own model. It fills in the spots between the host's dates."""
    variances = np.maximum(deviations**2 / np.diff(times, prepend=0), _LEAST_VARIANCE)
    return Bergomi(xi=Curve(times, variances), eta=0, rho=0, beta=0)
