"""What is prepared once for a run: the trades' regressions, their valuers and day 0."""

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

from simcal.errors import InputError
from simcal.lazy import lazy
from simcal.market.grid import Grid
from simcal.pricing.contracts import ContractValuer, simulated_day0
from simcal.pricing.conversion import ForeignSettlement, InBaseCurrency
from simcal.pricing.pilot import Need, Pilot
from simcal.pricing.quanto import Viewed, Viewpoint
from simcal.pricing.swaps import SwapValuer
from simcal.pricing.valuer import MarketState, Valuer
from simcal.pricing.vanillas import VanillaValuer
from simcal.risk.exposure import Exposure
from simcal.risk.summary import Day0, summarise
from simcal.risk.sums import Sums
from simcal.scenarios.scenario import Scenario
from simcal.simulation.book import Book
from simcal.simulation.bookings import Bookings
from simcal.simulation.fits import Fits
from simcal.simulation.greeks import CONTRACT_BUMPS, Changes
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


class Plan(Book):
    """A book with its valuers. `Valuation` and `Host` add where the scenarios come from."""

    every_date = True
    """Whether a trade is valued on close-out dates that only other netting sets have."""
    held_gaps: np.ndarray | None = None
    """The gaps to the marks in another market, which a moved market keeps. Set it before any value is
    read."""
    correlations: Any = None
    return_correlations: Mapping[tuple[Any, Any], float]
    """By pair of underlyings or rates."""
    _regressions: dict[tuple[int, ...], Arrays] | None = None

    @abc.abstractmethod
    def pilot(self, needs: set[Need]) -> Pilot:
        """A sample of the nodes that trades with these needs, all on one underlying, will meet."""

    @abc.abstractmethod
    def scenario_to(self, time: float) -> Scenario:
        """How the markets move from day 0, with `time` as the only date."""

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
