"""A scenario file: TOML that describes a whole run. Paths in it are relative to the file."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from simcal.analyses.check import faults_of_run
from simcal.calibration.protocol import FIT_OPTIONS, Calibrator
from simcal.calibration.quote_fit import QuoteFit
from simcal.calibration.timing import costs
from simcal.errors import InputError, number, whole_number
from simcal.files import user_path
from simcal.formats.bad_trades import BadTrade, TradeLog, described
from simcal.formats.cells import Spelling, years_of
from simcal.formats.faults import Faults, at
from simcal.formats.scenario import real_world, schema
from simcal.formats.scenario.book import Book, Filled
from simcal.formats.scenario.correlations import correlation_of
from simcal.formats.scenario.markets import underlyings
from simcal.formats.scenario.values import file_in, keywords
from simcal.lazy import lazy
from simcal.market.calendars import schedule
from simcal.market.curves import day0_of
from simcal.market.dates import calendar_dates, tenor
from simcal.models.catalogue import find_model
from simcal.scenarios.scenario import MAX_PATHS, Scenario
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.simulation.executor import Progress
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store.recipe import plain
from simcal.simulation.store.writing import save

if TYPE_CHECKING:
    from simcal.trades.netting import NettingSet
    from simcal.trades.portfolio import Portfolio
    from simcal.trades.trades import Trade

MAX_DATES = 25_000
_CORRELATIONS = "correlation", "driver_correlation", "vol_correlation"


@dataclass(frozen=True)
class ScenarioFile:
    """What a scenario file asks for. `fits` are the day-0 fits to quotes, by underlying."""

    scenario: Scenario
    paths: int
    calibrator: Calibrator | None
    portfolio: Portfolio | None
    fits: dict[str, QuoteFit]
    keep: list[str] | None
    monitor: int
    sections: schema.ScenarioSection = dataclasses.field(repr=False)
    events: dict[str, str] = dataclasses.field(default_factory=dict)
    """What past fixings did to trades, by id, such as "expired" or "knocked in"."""
    path: Path | None = None
    what_if: bool = True
    filled: Filled = dataclasses.field(default_factory=dict)
    """By underlying without a calendar: the weekdays without a close, which took the previous one."""
    trade_log: TradeLog = dataclasses.field(default_factory=TradeLog, repr=False, compare=False)
    given_path: str = dataclasses.field(default="", repr=False)
    """The path as it was written, for messages."""

    def __repr__(self) -> str:
        parts = (repr(each) for each in (self.calibrator, self.portfolio) if each)
        return f"ScenarioFile({'; '.join([f'{self.paths:,} paths of {list(self.scenario.names)}', *parts])})"

    @property
    def set_aside(self) -> list[BadTrade]:
        """The trades that cannot be valued, and that `portfolio` leaves out."""
        return self.trade_log.bad

    def checked(self, *, set_aside: bool = False) -> ScenarioFile:
        """Prepare a run without simulating, and refuse all its faults in one error.

        With `set_aside`, a fault of one trade is no error: the file that is returned leaves that trade out.
        """
        found = faults_of_run(self.scenario, self.portfolio, self.calibrator)
        if real := self.real_world:
            more = faults_of_run(real.scenario, real.portfolio, real.calibrator)
            known = {each.reason for each in found}
            found += [
                each._replace(reason=f"real_world: {each.reason}")
                for each in more
                if each.reason not in known
            ]
        bad = {each.trade.id: each for each in reversed(found) if each.trade}
        log, trades = (
            TradeLog(list(self.set_aside), self.trade_log.places),
            self.portfolio.trades if self.portfolio else (),
        )
        for trade in (each for each in trades if each.id in bad):
            log.reject(trade.id, trade.netting_set, bad[trade.id].reason)
        sound, others = (
            [each for each in trades if each.id not in bad],
            [each.reason for each in found if not each.trade],
        )
        if others or (log.bad and not (set_aside and sound)):
            lines = [*(f"portfolio: {each}" for each in described(log.bad)), *others]
            Faults(f"{self.given_path}: {each}" for each in lines).refuse()
        portfolio = self.portfolio.with_trades(sound) if self.portfolio and log.bad else self.portfolio
        return dataclasses.replace(self, portfolio=portfolio, trade_log=log)

    @property
    def notes(self) -> dict[str, str]:
        """Return what the roll did, by title. A stored run keeps this for its report."""
        notes = {f"Filled closes of {name}": ", ".join(map(str, days)) for name, days in self.filled.items()}
        if counts := Counter(self.events.values()):
            notes["Trades by day 0"] = ", ".join(f"{count:,} {event}" for event, count in counts.items())
        return notes

    @property
    def calibrator_name(self) -> str:
        return _calibrator_name((self.sections.calibrator or schema.CalibratorSection()).name)

    def rival(self, name: str) -> Calibrator:
        """Make the calibrator of that name, with the model, weights and bounds of the file's own."""
        from simcal.calibration.plugins import find_calibrator

        name, own = _calibrator_name(name), self.sections.calibrator or schema.CalibratorSection()
        if self.calibrator is not None and name == self.calibrator_name:
            return self.calibrator
        options = {key: value for key, value in (own.model_extra or {}).items() if key in FIT_OPTIONS}
        return find_calibrator(name, find_model(own.model), **options)

    def further_trades(self, path: str | os.PathLike[str]) -> tuple[list[Trade], dict[str, str]]:
        """Read and roll a file of trades as the book's own, and return the live ones and the `events`."""
        section = self.sections.portfolio or schema.PortfolioSection()
        return Book.in_scenario(section, self.folder, self.scenario).further_trades(path)

    def netting_sets(self) -> list[NettingSet]:
        """Return the terms of all the file's netting sets, those without trades too."""
        section = self.sections.portfolio or schema.PortfolioSection()
        return Book.in_scenario(section, self.folder, self.scenario).netting_sets()

    @property
    def folder(self) -> Path:
        """Return the folder that the file's paths are relative to."""
        return self.path.parent if self.path else Path()

    @lazy
    def real_world(self) -> ScenarioFile | None:
        """Return the run of [real_world], without XVA, if the file also has a risk-neutral scenario."""
        if self.scenario.real_world or not real_world.is_asked(self.sections):
            return None
        underlyings = {
            n: each.model_copy(update={"real_world": None}) for n, each in self.sections.underlyings.items()
        }
        return dataclasses.replace(
            self,
            scenario=real_world.real_scenario(self.sections, self.scenario, self.folder),
            portfolio=self.portfolio and self.portfolio.without_prices(),
            sections=self.sections.model_copy(update={"real_world": None, "underlyings": underlyings}),
            monitor=0,
        )

    def simulate(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> xr.Dataset:
        """Run the file as `simcal.simulate` would: lazily, or computed into `store`.

        With a `real_world` and a portfolio, it adds that run's PFE and initial margin as real_world_NAME.
        """
        if whole_number("monitor", self.monitor, 0, 10_000) and self.calibrator is None:
            raise InputError("the monitor tests a calibrator, and this scenario has none")
        named, chunk_size = bool(self.sections.underlyings), self.sections.chunk_size
        job = ScenarioJob(self.scenario, self.paths, self.calibrator, self.portfolio, named=named)
        real = self.real_world if self.portfolio else None
        left_out = (
            {"set_aside": json.dumps([each._asdict() for each in self.set_aside])} if self.set_aside else {}
        )
        if store is None:
            from simcal.simulation.graph import lazy_run  # a stored run does without dask's arrays

            parts = [lazy_run(job, chunk_size), self._quotes(), _limits(real)]
            return xr.merge(parts, combine_attrs="override").assign_attrs(left_out)

        def extras() -> xr.Dataset:
            timed = [self.calibrator_name, "solver"] if self.calibrator else []
            parts = [
                self._quotes(),
                _limits(real).compute(),
                costs(self.scenario, self.paths, {name: self.rival(name) for name in timed}),
            ]
            found = xr.merge(parts + ([job.monitored(self.monitor)] if self.monitor else []))
            counts = {
                f"Quotes of {name}": f"{len(fit.quotes):,} fitted, "
                f"{sum(fit.quotes.left_out.values()):,} left out"
                for name, fit in self.fits.items()
            }
            found = found.assign_attrs(left_out, notes=json.dumps(self.notes | counts))
            return found.assign_attrs(scenario_file=str(self.path)) if self.path and self.portfolio else found

        return save(
            job,
            store,
            extras,
            keep=self.keep,
            chunk_size=chunk_size,
            overwrite=overwrite,
            what_if=self.what_if,
            progress=progress,
            extras_recipe={"the trades set aside": [each.id for each in self.set_aside] or None}
            | ({"real world": plain([real.scenario.models, real.scenario.markets])} if real else {}),
        )

    def _quotes(self) -> xr.Dataset:
        """Tabulate the quotes with their day-0 fits, along the dimension `quote`."""
        tables = [
            xr.Dataset(
                {f"quote_{column}": ("quote", values) for column, values in each.columns().items()}
                | {"quote_underlying": ("quote", [name] * len(each.chain))}
            )
            for name, each in self.fits.items()
        ]
        return xr.concat(tables, "quote") if tables else xr.Dataset()


def _limits(real: ScenarioFile | None) -> xr.Dataset:
    """Return the lazy figures of a real world that limits are set on, under names of their own."""
    if real is None:
        return xr.Dataset()
    names = [name + end for name in ("pfe", "peak_pfe", "initial_margin") for end in ("", "_error")]
    run = real.simulate()
    names += [str(name) for name in run if {"bucket", "counterparty"} & {*run[name].dims}]
    run = run[names].reset_coords(drop=True)
    return run.rename({name: f"real_world_{name}" for name in names}).drop_attrs(deep=False)


def read_scenario(path: str | os.PathLike[str], *, set_aside: bool = False) -> ScenarioFile:
    """Read a scenario file with the quotes and trades that it names, and fit its models to the quotes.

    One error lists the faults of all these files. With `set_aside`, trades that cannot be read, rolled or
    valued are left out instead, and the result's `set_aside` lists them.

    `path` is the TOML file, whose keys docs/scenario-file.md lists. The result's `simulate` runs it.
    """
    file = from_sections(schema.read_sections(path), path)
    return file.checked(set_aside=set_aside) if set_aside or file.set_aside else file


def from_sections(top: schema.ScenarioSection, path: str | os.PathLike[str]) -> ScenarioFile:
    """Build what the file at `path` asks for. Trades that cannot be read or rolled are set aside."""
    folder, faults = user_path(path).parent, Faults()
    scenario, portfolio, events = None, None, dict[str, str]()
    filled: Filled = {}
    with faults.noting(str(path)):
        paths = whole_number("paths", top.paths, 1, MAX_PATHS)
    with faults.noting(str(path)):
        calibrator = _calibrator(top.calibrator, folder) if top.calibrator else None
    with faults.noting(str(path)):
        scenario, fits = _scenario(top, folder)
    log, of_book = TradeLog(), Faults()
    if top.portfolio:
        if scenario is None:
            book = Book(top.portfolio, folder, top.market.date, list(top.underlyings))
        else:
            book = Book.in_scenario(top.portfolio, folder, scenario)
        with of_book.noting(f"{path}: portfolio"):
            if scenario is None:
                book.check()
            else:
                portfolio, events, filled = book.portfolio()
        log = book.log
    if faults.found or portfolio is None:
        faults.found += [f"{path}: portfolio: {each}" for each in described(log.bad)] + of_book.found
    faults.refuse()
    assert scenario is not None
    return ScenarioFile(
        scenario,
        paths,
        calibrator,
        portfolio,
        fits,
        top.keep,
        top.monitor,
        top,
        events,
        user_path(path).absolute(),
        top.what_if,
        filled,
        log,
        str(path),
    )


def _scenario(top: schema.ScenarioSection, folder: Path) -> tuple[Scenario, dict[str, QuoteFit]]:
    found = underlyings(top, folder)
    markets = {name: each.market for name, each in found.items()}
    fits = {name: each.fit for name, each in found.items() if each.fit}
    for name in top.currencies.keys() - {code for m in markets.values() for code in (m.currency, m.foreign)}:
        raise InputError(f"currencies.{name}: no market has this `currency` or `foreign`")
    today = day0_of(markets)
    models = {name: each.model for name, each in found.items() if each.model}
    if not models:
        models = real_world.historical_models(top, markets, folder)
        markets = real_world.with_drifts(top, markets, folder)
    for name in markets.keys() - models.keys():
        raise InputError(f"underlyings.{name} needs a [model], since others have one")
    with at("times"):
        times = _times(top.times, today)
    build: Callable[..., Scenario] = functools.partial(
        Scenario,
        times=times,
        seed=top.seed,
        market=markets,
        **{key: correlation_of(key, getattr(top, key), list(models), folder) for key in _CORRELATIONS},
        currency=top.currency,
        rate_correlation={(a, b): x for a, row in top.rate_correlation.items() for b, x in row.items()}
        or None,
        steps_per_year=top.steps_per_year,
        grid=top.grid,
    )
    scenario = build(models)
    netted = [name for name in fits if name in scenario.rate_variances]
    for _ in range(2 if netted else 0):  # what rates add depends a little on the model
        for name in netted:
            with at(name):
                fits[name] = fits[name].net_of(scenario.rate_variances[name])
        scenario = build(scenario.models | {name: fits[name].model for name in netted})
    return scenario, fits


def _times(given: Any, today: datetime.date | None) -> list[float]:
    spelling = Spelling(
        [[each for each in given if isinstance(each, str)]] if isinstance(given, list) else []
    )

    def years(when: Any) -> float:
        if not isinstance(when, str | datetime.date):
            return number("each time, in years,", when, 0, MAX_HORIZON)
        if today is None and (isinstance(when, datetime.date) or spelling.date(when)):
            raise InputError(f"the date {when} needs day 0: give `date` under [market]")
        try:
            return years_of(str(when).strip(), spelling, today)
        except InputError as error:
            raise InputError(f"{when!r} {error}") from None

    if not isinstance(given, dict):
        return [years(each) for each in (given if isinstance(given, list) else [given])]
    table = keywords(schedule, given, "every", "until")
    every, until = table["every"], number("until", years(table["until"]), 0, MAX_HORIZON, above=True)
    gap = number("every", years(every), 0, above=True)
    if until / gap > MAX_DATES:
        raise InputError(f"these are {until / gap:,.0f} dates; the limit is {MAX_DATES:,}")
    if options := {key: value for key, value in table.items() if key not in ("every", "until")}:
        if today is None:
            raise InputError("a calendar needs day 0: give `date` under [market]")
        end = (
            table["until"] if tenor(table["until"]) else calendar_dates(today, until).astype("datetime64[D]")
        )
        return [years(day) for day in schedule(today, end, every, **options)]
    is_tenor, times = isinstance(every, str) and re.search("[dwmy]", every, re.I), [gap]
    while times[-1] < until - SAME_TIME:
        count = len(times) + 1
        # Months differ in length, so a tenor is multiplied before it becomes years.
        times.append(years(_multiple(every, count)) if is_tenor else gap * count)
    return [*times[:-1], until]


def _multiple(tenor: str, count: int) -> str:
    return re.sub(r"\d+", lambda digits: str(int(digits[0]) * count), tenor)


def _calibrator_name(name: str) -> str:
    """Put a built-in calibrator's name in lower case. An entry point keeps its own."""
    return name.lower() if name.lower() in ("direct", "solver", "frozen", "scipy") else name


def _calibrator(section: schema.CalibratorSection, folder: Path) -> Calibrator:
    from simcal.calibration.plugins import find_calibrator

    options = dict(section.model_extra or {})
    for key in ("net", "pricer"):
        if options.get(key) not in (None, "exact", "surrogate"):
            options[key] = file_in(folder, str(options[key]))
    with at("calibrator"):
        return find_calibrator(_calibrator_name(section.name), find_model(section.model), **options)
