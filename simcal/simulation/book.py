"""A portfolio laid out for a run: its dates, the underlyings that it needs, and the day-0 fits."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from simcal.calibration.protocol import Calibrator, Recalibration
from simcal.errors import InputError, one_of
from simcal.lazy import lazy
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.pricing.denominations import Denominations
from simcal.pricing.valuer import MarketState
from simcal.risk.exposure.dates import SetDates, set_dates
from simcal.risk.exposure.events import Booked
from simcal.risk.exposure.netting import Netting, asked
from simcal.risk.exposure.wrong_way import WrongWay
from simcal.risk.greeks import Bumps
from simcal.risk.margin.initial_margin import Margins
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.state.fits import Calibration, OutputRecalibration, surfaces_on
from simcal.state.pilot import Need, Pilot
from simcal.state.source import Source
from simcal.trades.portfolio import Portfolio
from simcal.trades.trades import Trade
from simcal.trades.vanillas import Pricer


class Book(abc.ABC):
    """A checked portfolio with its dates, its markets and its day-0 fits."""

    hosted = False
    scatters_pilot = False
    """Whether the regressions must also hold for surfaces that no node has."""
    every_date = True
    """Whether a trade is valued on close-out dates that only other netting sets have."""
    unvalued: Collection[str] = ()
    """The ids of the trades that only give the book its dates, since their values come from a store."""
    correlations: Any = None
    return_correlations: Mapping[tuple[Any, Any], float]
    """By pair of underlyings or rates."""

    def __init__(
        self,
        portfolio: Portfolio,
        markets: Mapping[str, Market],
        currencies: Currencies,
        outputs: np.ndarray,
        extra_times: np.ndarray,
        grid: Grid,
        calibrator: Calibrator | None,
        seed: int,
        scrambles: int = 1,
    ) -> None:
        if not isinstance(portfolio, Portfolio):
            raise InputError(f"portfolio must be a Portfolio, not {portfolio!r}")
        if outputs[-1] <= SAME_TIME:
            raise InputError("a portfolio needs an output date after day 0")
        self.markets, self.grid, self.calibrator, self.seed = dict(markets), grid, calibrator, seed
        self.currencies, date = currencies, next((m.date for m in markets.values() if m.date), None)
        self.booked = portfolio
        """As it was given."""
        self.base_market = base = Market(rate=currencies[currencies.base].rate, date=date)
        portfolio = portfolio.dated(date).with_hazards(base)
        self.underlyings = [self._names_of(trade) for trade in portfolio.trades]
        self.denominations = Denominations(portfolio, self.underlyings, markets, currencies)
        self.portfolio = portfolio = self.denominations.portfolio
        self.underlyings = [self._names_of(trade) for trade in portfolio.trades]  # with composites' FX rates
        self.profile_times = np.append(0, outputs[outputs > SAME_TIME])
        """Day 0 and the output dates."""
        defaults = self.profile_times
        if portfolio.integration != "end-of-period":
            defaults = merged(defaults, extra_times[extra_times < defaults[-1]])
            needed = np.append(0, defaults[:-1]) < portfolio.last_payments.max() - SAME_TIME
            defaults = np.union1d(self.profile_times, defaults[needed])
        self.netting = Netting(
            portfolio,
            defaults,
            self.profile_times,
            base.discount(defaults),
            set_dates=self._set_dates(defaults),
            scrambles=scrambles,
            today=date,
        )
        self.times = self.netting.dates[int(outputs[0] > SAME_TIME) :]
        """The dates to step through: the output dates, those that integrals add, and the close-out dates."""
        self.outputs = self.times.searchsorted(outputs - SAME_TIME)
        self.wrong_way = WrongWay(self.netting, markets, currencies)
        fixings = defaultdict(list, {name: [np.empty(0)] for name in self.wrong_way.names})
        fixings |= {name: list(times) for name, times in self.denominations.fixing_times.items()}
        for trade, names in zip(portfolio.trades, self.underlyings, strict=True):
            for name in names if trade.id not in self.unvalued else ():
                fixings[name].append(trade.fixing_times)
        fixing_times = {name: np.unique(np.concatenate(times)) for name, times in fixings.items()}
        self.source = Source(self.markets, grid, self.netting.dates, fixing_times, currencies)
        self.names = tuple(name for name in markets if name in fixings) or tuple(markets)[:1]
        """The underlyings that the book needs, and at least one."""
        self._check_xva()
        self.margins = Margins(portfolio, self.reads, calibrator is not None, currencies)

    @property
    def trades_to_value(self) -> list[tuple[int, Trade]]:
        """With their rows."""
        return [each for each in enumerate(self.portfolio.trades) if each[1].id not in self.unvalued]

    @property
    def reads(self) -> list[tuple[str, ...]]:
        """The underlyings that each trade's value may depend on: its own, and FX rates that convert it."""
        abroad = zip(self.portfolio.trades, self.denominations.trades, self.underlyings, strict=True)
        pairs = tuple(name for name in self.names if name in self.currencies.pairs)
        return [names + pairs * bool(trade.currency or currency) for trade, currency, names in abroad]

    @lazy
    def bumps(self) -> Bumps:
        on_equity = np.array([bool(set(names) - self.currencies.pairs.keys()) for names in self.underlyings])
        fits = self.calibrator is not None, self.calibration.vanillas_read_model
        return Bumps(self.portfolio, list(self.markets), self.reads, on_equity, *fits, self.grid.times)

    def keeps_parameters(self, row: int) -> bool:
        """Whether the nodes' fits for a trade differ in their state alone, as in the model's own world."""
        return False

    def has_times(self, times: np.ndarray) -> np.ndarray:
        """Which of some further times the scenarios can be stepped to."""
        return np.full(len(times), not self.hosted)

    def _set_dates(self, shared: np.ndarray) -> list[SetDates]:
        """Each netting set's default dates. ORE's sums are on the shared ones alone."""
        portfolio = self.portfolio
        if portfolio.integration == "end-of-period":
            return []
        base = self.currencies.base
        currencies = [each or base for each in self.denominations.trades]
        booked = list(map(Booked, portfolio.trades, self.underlyings, currencies))
        return [
            set_dates(terms, [booked[i] for i in members], base, shared, self.has_times)
            for terms, members in zip(portfolio.netting_sets, portfolio.members, strict=True)
        ]

    def _names_of(self, trade: Any) -> tuple[str, ...]:
        if not trade.on_underlying:
            return ()
        names: Any = trade.underlyings or (next(iter(self.markets)) if len(self.markets) == 1 else None,)
        for name in names:
            if name not in self.markets:
                one_of(f"the underlying of trade {trade.id!r}", name, self.markets)
        return names

    def _markets_of(self, rows: np.ndarray) -> list[str]:
        """Those that some trades' values come from: their underlyings, FX rates and, for swaps, curves."""
        names = {name for i in rows for name in self.underlyings[i]}
        for trade, currency in ((self.portfolio.trades[i], self.denominations.trades[i]) for i in rows):
            for each in (currency, getattr(trade, "foreign", None)):
                names |= {pair for pair, _ in self.currencies[each or self.currencies.base].route}
        return [name for name in self.markets if name in names] or list(self.markets)[:1]

    def _check_xva(self) -> None:
        portfolio = self.portfolio
        for terms, members in zip(portfolio.netting_sets, portfolio.members, strict=True):
            if not asked(portfolio, terms):
                continue
            for name in self._markets_of(members):
                if self.markets[name].drift is not None:
                    raise InputError(
                        f"XVA is a price, so it is refused on the real-world drift of {name}: "
                        "leave out the drift, or for PFE alone the credit and funding inputs"
                    )
                if not self.markets[name].has_rate:
                    raise InputError(
                        f"XVA needs an explicit discount curve: give the market of {name!r} a rate"
                        " (`rate` under [market] in a scenario file)"
                    )
            if (maturity := portfolio.last_payments[members].max()) > self.profile_times[-1] + SAME_TIME:
                raise InputError(
                    f"XVA needs a horizon that covers the trades, but netting set {terms.id!r} runs to "
                    f"{maturity:.10g} years and the last date is at {self.profile_times[-1]:.10g}"
                )

    @abc.abstractmethod
    def observed_today(self) -> MarketState:
        """Day 0 as its source gives it, without models."""

    @abc.abstractmethod
    def pilot(self, needs: set[Need], shifted: bool = False) -> Pilot:
        """A sample of the nodes that trades with these needs, all on one underlying, will meet.

        With `shifted` it also has their models under shifted vols.
        """

    @lazy
    def is_shared(self) -> np.ndarray:
        """Which valuation dates every book has."""
        return np.isin(self.netting.dates, self.netting.times)

    def _calibrate(self, long_grid: Grid) -> None:
        """Fit day 0 on each grid that the trades need."""
        observed, calibrator = self.observed_today().underlyings, self.calibrator
        today = {name: each.surfaces()[0] for name, each in observed.items()}
        from_model = self.portfolio.pricing.vanillas == "model" and calibrator is not None
        alone = Calibration.alone(calibrator, self.grid, self.times[self.outputs], today)
        starts, until = dict(alone.starts), defaultdict[Any, float](float)
        self.calibration = replace(
            alone, long_grid=long_grid, starts=starts, until=until, vanillas_read_model=from_model
        )
        for trade, names in zip(self.portfolio.trades, self.underlyings, strict=True):
            if not names or trade.id in self.unvalued:
                continue
            modelled = trade.needs_model or from_model or isinstance(trade, Pricer)
            grid = self.calibration.grid_for(trade.end)
            reads_grid = trade.needs_vols if self.hosted else trade.needs_model and calibrator is not None
            if reads_grid and trade.end > grid.expiries[-1] + SAME_TIME:
                raise InputError(
                    f"trade {trade.id!r} runs for {trade.end:g} years, but the grid's longest expiry is "
                    f"{grid.expiries[-1]:g}: use a grid that covers it ('long' reaches 10 years)"
                )
            for name in names if calibrator is not None and trade.needs_vols else ():
                if (key := (name, grid)) not in starts:
                    starts[key] = Recalibration(calibrator, grid, surfaces_on(grid, observed[name])[0])
                if modelled:
                    until[key] = max(until[key], trade.end)
        for key in until:
            if not np.isfinite(starts[key].day0.params).all():  # type: ignore[union-attr]
                raise InputError(f"the calibration of {key[0]} failed on day 0, so its trades have no model")

    def today(self, grid: Grid | None = None, from_model: bool = False) -> MarketState:
        return self.calibration.on_day_0(self.observed_today()).market(grid, from_model)

    def recalibration(self, name: str) -> Recalibration:
        """A fresh one for a block that steps through `times`. It starts from the day-0 fit."""
        if self.calibrator is None:
            raise InputError("a recalibration needs a calibrator")
        start = self.calibration.starts[one_of("underlying", name, self.markets), self.grid]
        return OutputRecalibration(start, map(self.calibration.is_output, self.times))
