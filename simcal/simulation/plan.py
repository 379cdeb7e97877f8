"""What is settled once for a run: the dates, the day-0 fits and the trades' valuers."""

from __future__ import annotations

import abc
import copy
import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simcal.calibration.protocol import Calibrator, Recalibration
from simcal.errors import InputError, one_of
from simcal.lazy import lazy
from simcal.market.currencies import Currencies
from simcal.market.curves import Market
from simcal.market.grid import Grid
from simcal.pricing.contracts import ContractValuer, simulated_day0
from simcal.pricing.conversion import ForeignSettlement, InBaseCurrency
from simcal.pricing.pilot import Need, Pilot
from simcal.pricing.quanto import Viewed, Viewpoint
from simcal.pricing.swaps import SwapValuer
from simcal.pricing.valuer import MarketState, Valuer
from simcal.pricing.vanillas import VanillaValuer
from simcal.risk.exposure import Exposure
from simcal.risk.netting import Netting, asked
from simcal.risk.summary import Day0, summarise
from simcal.risk.sums import Sums
from simcal.scenarios.scenario import Scenario
from simcal.scenarios.timeline import SAME_TIME, merged
from simcal.simulation.bookings import Bookings
from simcal.simulation.denominations import Denominations
from simcal.simulation.fits import Calibration, Fits, OutputRecalibration, surfaces_on
from simcal.simulation.greeks import CONTRACT_BUMPS, Bumps, Changes
from simcal.simulation.margins import Margins
from simcal.simulation.sources import Source
from simcal.simulation.wrong_way import WrongWay
from simcal.trades.portfolio import Portfolio
from simcal.trades.swaps import Legs
from simcal.trades.vanillas import Pricer

Arrays = dict[str, np.ndarray]
Run = Callable[[Callable[[Any, Any], Any], list[Any]], Iterable[Any]]
"""`run(task, items)` gives `task(plan, item)` for each item in order, wherever it computes them."""
_BATCH = 16  # trades that one task prepares


class Prepared(NamedTuple):
    valuers: list[tuple[Grid, Valuer]]
    """Each with the grid of the fits that its pricers and vanillas read."""
    bookings: Bookings


class Plan(abc.ABC):
    """A portfolio on its dates. `Valuation` and `Host` add where the scenarios come from."""

    every_date = True
    """Whether a trade is valued on close-out dates that only other netting sets have."""
    hosted = False
    held_gaps: np.ndarray | None = None
    """The gaps to the marks in another market, which a moved market keeps. Set it before any value is
    read."""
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
        options = {"scrambles": scrambles, "today": date}
        self.netting = Netting(portfolio, defaults, self.profile_times, base.discount(defaults), **options)  # type: ignore[arg-type]
        self.times = self.netting.dates[int(outputs[0] > SAME_TIME) :]
        """The dates to step through: the output dates, those that integrals add, and the close-out dates."""
        self.outputs = self.times.searchsorted(outputs - SAME_TIME)
        self.wrong_way = WrongWay(self.netting, markets, currencies)
        fixings = defaultdict(list, {name: [np.empty(0)] for name in self.wrong_way.names})
        fixings |= {name: list(times) for name, times in self.denominations.fixing_times.items()}
        for trade, names in zip(portfolio.trades, self.underlyings, strict=True):
            for name in names:
                fixings[name].append(trade.fixing_times)
        fixing_times = {name: np.unique(np.concatenate(times)) for name, times in fixings.items()}
        self.source = Source(self.markets, grid, self.netting.dates, fixing_times, currencies)
        self.names = tuple(name for name in markets if name in fixings) or tuple(markets)[:1]
        """The underlyings that the book needs, and at least one."""
        self._regressions: dict[tuple[int, ...], Arrays] | None = None
        self._check_xva()
        random_rates = any(each.rate_model or each.foreign_rate_model for each in markets.values())
        self.margins = Margins(
            portfolio, self.markets, self.reads, calibrator is not None, random_rates, self.currencies.base
        )

    @property
    def reads(self) -> list[tuple[str, ...]]:
        """The underlyings that each trade's value may depend on: its own, and FX rates that convert it."""
        abroad = zip(self.portfolio.trades, self.denominations.trades, self.underlyings, strict=True)
        pairs = tuple(name for name in self.names if name in self.currencies.pairs)
        return [names + pairs * bool(trade.currency or currency) for trade, currency, names in abroad]

    @lazy
    def bumps(self) -> Bumps:
        return Bumps(self.portfolio, list(self.markets), self.reads, self.calibrator is not None)

    def _names_of(self, trade: Any) -> tuple[str, ...]:
        if not trade.on_underlying:
            return ()
        names = trade.underlyings or (next(iter(self.markets)) if len(self.markets) == 1 else None,)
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
    def pilot(self, needs: set[Need]) -> Pilot:
        """A sample of the nodes that trades with these needs, all on one underlying, will meet."""

    @abc.abstractmethod
    def scenario_to(self, time: float) -> Scenario:
        """How the markets move from day 0, with `time` as the only date."""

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
            if not names:
                continue
            modelled = trade.needs_model or from_model or isinstance(trade, Pricer)
            grid = self.calibration.grid_for(trade.end)
            reads_grid = trade.needs_vols if self.hosted else trade.needs_model and calibrator is not None
            if reads_grid and trade.end > grid.expiries[-1] + SAME_TIME:
                raise InputError(
                    f"trade {trade.id!r} runs for {trade.end:g} years, but the grid's longest expiry is "
                    f"{grid.expiries[-1]:g}: use a grid that covers it (the one named 'long' reaches 10 years)"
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

    # Preparation

    @lazy
    def is_shared(self) -> np.ndarray:
        """Which valuation dates every book has."""
        return np.isin(self.netting.dates, self.netting.times)

    def _recorded(self, states: Iterator[MarketState], needs: set[Need]) -> Pilot:
        """From the pilot paths' observed `states` on the dates that every book has."""
        calibration = self.calibration
        until = {key: end for key, end in calibration.until.items() if key in {self._key(*n) for n in needs}}
        fits = Fits(replace(calibration, until=until))

        def fitted() -> Iterator[MarketState]:
            yield self.today()
            for observed in states if self.portfolio.pricing.pilot_paths else ():
                models = fits.step(observed)
                if observed.index:
                    yield models.market()

        return Pilot.record(fitted(), self.netting.dates, self.is_shared, needs)

    def _key(self, name: str, expiry: float) -> tuple[str, Grid]:
        return name, self.calibration.grid_for(expiry)

    def batches(self, workers: int = 1) -> list[tuple[int, ...]]:
        """The trades that need a model, in groups that share inner paths."""
        groups, shifts = defaultdict(list), self.calibration.shifts
        for i, trade in enumerate(self.portfolio.trades):
            if trade.needs_model and (not shifts or shifts.keys() & self.underlyings[i]):
                grid, currency = self.calibration.grid_for(trade.end), self.denominations.trades[i]
                groups[self.underlyings[i], grid, currency, trade.composite].append(i)
        size = min(_BATCH, math.ceil(sum(map(len, groups.values())) / workers))
        found = [
            part for each in groups.values() for part in np.array_split(each, math.ceil(len(each) / size))
        ]
        return sorted((tuple(part.tolist()) for part in found), key=len, reverse=True)

    def fit_regressions(self, map: Callable[..., Iterable[Any]] = map) -> None:
        """Prepare the trades that need a model. `map` may be that of a pool of threads."""
        self.prepare(lambda task, items: map(functools.partial(task, self), items))

    def prepare(self, run: Run, workers: int = 1, saved: MutableMapping[str, Arrays] | None = None) -> None:
        """Do the costly work through `run`, but for what is `saved` already. What is new is added to that."""
        saved = {} if saved is None else saved
        if self.margins.sets and not self.calibration.shifts:
            self.margins.draw(self.scenario_to)
            for i, twin in enumerate(self.twins):
                twin.prepare(functools.partial(_run_on_twin, run, i), workers, saved)
        keys = {batch: _digest(batch, self.calibration.shifts) for batch in self.batches(workers)}
        found = {batch: arrays for batch, key in keys.items() if (arrays := saved.get(key))}
        missing, needs = [batch for batch in keys if batch not in found], defaultdict[str, set[Need]](set)
        for i in (i for batch in missing for i in batch):
            for name in self.underlyings[i]:
                needs[name].add((name, self.portfolio.trades[i].end))
        pilots = dict(zip(needs, run(type(self).pilot, list(needs.values())), strict=True))
        tasks = [(batch, [pilots[name] for name in self.underlyings[batch[0]]]) for batch in missing]
        for batch, arrays in zip(missing, run(Plan._regressed, tasks), strict=True):
            found[batch] = saved[keys[batch]] = arrays
        self._regressions = {batch: found[batch] for batch in keys}

    @property
    def is_prepared(self) -> bool:
        return self._regressions is not None

    def adopt(self, other: Plan) -> None:
        """Take the regressions of a prepared plan that has the same trades, dates and markets."""
        self._regressions, self.margins = other._regressions, other.margins
        if self.margins.sets:
            self.twins = other.twins

    def _regressed(self, task: tuple[tuple[int, ...], list[Pilot]]) -> Arrays:
        (batch, pilots), pricing = task, self.portfolio.pricing
        trades, positions = [self.portfolio.trades[i] for i in batch], np.array(batch)
        tracks = {need: track for each in pilots for need, track in each.tracks.items()}
        pilot = replace(pilots[0], tracks=tracks)
        view = self._viewpoint(batch)
        shared = view(self.today()), self.netting.own_dates(positions), self.correlations, pricing, self.seed
        valuer = ContractValuer.prepare(trades, positions, pilot, *shared, every_date=self.every_date)
        true, observed = np.full((2, len(batch)), np.nan), self.observed_today()
        if self.calibrator is not None and not self.hosted and not self.calibration.shifts:
            world = replace(self.calibration, calibrator=None, starts={}).on_day_0(observed).market()
            true = simulated_day0(trades, view(world), self.correlations, pricing, self.seed)
        figures = valuer.day0, valuer.day0_error, valuer.day0 - true[0], np.hypot(valuer.day0_error, true[1])
        return valuer.to_arrays() | {"figures": np.array(figures)}

    @lazy
    def vanillas(self) -> list[tuple[Grid, Any]]:
        """The valuers of the trades that need no model, by the grid of the fits that they read."""
        calibration, groups = self.calibration, defaultdict(list)
        for i, trade in enumerate(self.portfolio.trades):
            if not trade.needs_model and not calibration.shifts:
                reads_fit = calibration.vanillas_read_model or isinstance(trade, Pricer)
                groups[calibration.grid_for(trade.end * reads_fit * trade.needs_vols), self._kind(i)].append(
                    i
                )
        return [(grid, self._vanillas(each, self.today(grid))) for (grid, _), each in groups.items()]

    def _kind(self, row: int) -> tuple[bool, str | None, str | None]:
        """Whether a trade is a swap, the FX rate in whose foreign currency it settles, and a quanto's
        currency."""
        abroad = row in self.denominations.settled_abroad
        trade = self.portfolio.trades[row]
        swap = isinstance(trade, Legs)
        return swap, self.underlyings[row][0] if abroad else None, None if swap else trade.currency

    def _viewpoint(self, rows: Sequence[int]) -> Viewpoint:
        """Of some trades in one currency."""
        names = tuple(dict.fromkeys(name for i in rows for name in self.underlyings[i]))
        currency = self.denominations.trades[rows[0]] or self.currencies.base
        until = max(self.portfolio.trades[i].end for i in rows)
        composite = bool(self.portfolio.trades[rows[0]].composite)
        return Viewpoint(currency, names, until, composite, self.currencies, self.return_correlations)

    def _vanillas(self, positions: list[int], today: MarketState) -> Any:
        """For trades of one kind, in their own currencies."""
        trades: list[Any] = [self.portfolio.trades[i] for i in positions]
        swaps, pair, quanto = self._kind(positions[0])
        if swaps:
            return SwapValuer(trades, positions, today, self.markets, self.netting.today)
        if quanto:
            view = self._viewpoint(positions)
            return Viewed(VanillaValuer(trades, positions, view(today), self.portfolio.pricing), view)
        usual = functools.partial(
            VanillaValuer, positions=positions, today=today, pricing=self.portfolio.pricing
        )
        return (
            ForeignSettlement(trades, pair, self.markets[pair].foreign, today, usual)
            if pair
            else usual(trades)
        )

    def _vanilla_gaps(self) -> np.ndarray:
        """Day-0 values from the calibrated models' vols, less those from the surfaces."""
        calibration, groups = self.calibration, defaultdict(list)
        gaps = np.full(len(self.portfolio.trades), np.nan)
        fitted = {key for key, each in calibration.starts.items() if np.isfinite(each.day0.params).all()}  # type: ignore[union-attr]
        for i, trade in enumerate(self.portfolio.trades if fitted and not calibration.shifts else ()):
            if isinstance(trade, Legs):
                gaps[i] = 0
            elif not trade.needs_model:
                key = self._key(self.underlyings[i][0], trade.end * trade.needs_vols)
                if key in fitted:
                    groups[key[1], self._kind(i)].append(i)
        models = replace(calibration, vanillas_read_model=False).on_day_0(self.observed_today())
        for (grid, _), each in groups.items():
            model, market = (self._vanillas(each, models.market(grid, flag)).day0 for flag in (True, False))
            gaps[each] = model - market
        return gaps

    @lazy
    def day0(self) -> Day0:
        return self._booked[1]

    @lazy
    def _booked(self) -> tuple[Bookings, Day0]:
        if not self.is_prepared:
            self.fit_regressions()
        figures = np.zeros((4, len(self.portfolio.trades)))
        figures[2] = self._vanilla_gaps()
        figures[3] = 0 * figures[2]
        for _, valuer in self.vanillas:
            figures[0, valuer.positions] = valuer.day0
        for batch, arrays in (self._regressions or {}).items():
            figures[:, batch] = arrays["figures"]
        today, currencies = self.today(), self.denominations.trades
        rates = {name: float(np.squeeze(today.fx(name))) for name in set(currencies)}
        figures *= [rates[name] for name in currencies]
        bookings = Bookings(self.portfolio.trades, figures[0], today, currencies, self.held_gaps)
        return bookings, Day0(bookings.day0, *figures[1:], bookings.gaps)  # type: ignore[call-arg]

    @lazy
    def prepared(self) -> Prepared:
        """Each process builds this for itself, from arrays."""
        bookings, valuers = self._booked[0], list(self.vanillas)
        rest = self.today(), self.correlations, self.portfolio.pricing, self.seed
        for batch, arrays in (self._regressions or {}).items():
            trades = [self.portfolio.trades[i] for i in batch]
            view = self._viewpoint(batch)
            valuer = ContractValuer.from_arrays(arrays, trades, batch, view(rest[0]), *rest[1:])
            valuers.append((self.grid, Viewed(valuer, view)))
        if any(currencies := self.denominations.trades):
            valuers = [(grid, InBaseCurrency(valuer, currencies, rest[0])) for grid, valuer in valuers]
        return Prepared(valuers, bookings)

    def changes_today(self) -> Changes:
        blocks = [(grid, valuer.block(range(1))) for grid, valuer in self.prepared.valuers]
        return Changes(
            self.calibration.on_day_0(self.observed_today()),
            blocks,
            (len(self.underlyings), 1),
            len(self.vanillas),
        )

    @lazy
    def twins(self) -> list[Plan]:
        """For each group of underlyings in `bumps`: its modelled trades, with vols lower and then higher."""
        twins, today = [], self.observed_today()
        modelled = {name for batch in self.batches() for name in self.underlyings[batch[0]]}
        for group, _ in self.bumps.groups if self.calibrator is not None else ():
            levels = {
                name: float(np.nanmedian(self.calibration.today[name])) for name in group if name in modelled
            }
            for share in CONTRACT_BUMPS if levels else ():
                twin = copy.copy(self)
                twin.__dict__.pop("_booked", None)
                shifts = {name: share * level for name, level in levels.items()}
                twin.calibration, twin._regressions = self.calibration.shifted(shifts, today), None
                twins.append(twin)
        return twins

    @lazy
    def links_today(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """`Values.jumps` and `Values.collateral_fx` on day 0, for one path."""
        links = self.wrong_way.links
        jumps = self.wrong_way.jumps(0, [1.0] * len(links), self.changes_today()) if links else None
        return jumps, self.denominations.collateral_fx(self.observed_today())

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in self.__dict__.items() if name not in ("prepared", "vanillas")}

    # Results

    @lazy
    def identity(self) -> str:
        """Sums merge only if this is the same."""
        portfolio, calibrator = self.portfolio, self.calibrator
        trades = [(each.id, each.netting_set, each.quantity, each.end) for each in portfolio.trades]
        terms = [getattr(portfolio, name) for name in portfolio.__dataclass_fields__ if name != "trades"]
        markets = [each.forward(self.times).tobytes() for each in self.markets.values()]
        numbers = self.times.tobytes(), self.profile_times.tobytes(), self.day0.value.astype("f4").tobytes()
        return _digest(
            trades, terms, markets, self.currencies, numbers, type(calibrator).__name__, self._describe()
        )

    def _describe(self) -> Any:
        """What else tells this run's scenarios from another's."""
        return self.seed

    def exposure(self, sums: Sums) -> Exposure:
        """The figures from the merged sums of all blocks."""
        if sums.run != self.identity:
            raise InputError("these sums are of another run: portfolio, dates, markets or models differ")
        return summarise(self.netting, sums, self.day0)


def by_pair(names: Sequence[str], matrix: Any) -> dict[tuple[Any, Any], float]:
    return {(a, b): float(matrix[i][j]) for i, a in enumerate(names) for j, b in enumerate(names)}


def _run_on_twin(run: Run, position: int, task: Callable[[Plan, Any], Any], items: list[Any]) -> Any:
    return run(functools.partial(_on_twin, position, task), items)


def _on_twin(position: int, task: Callable[[Plan, Any], Any], plan: Plan, item: Any) -> Any:
    return task(plan.twins[position], item)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
