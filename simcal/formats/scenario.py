"""A scenario file: TOML that describes a whole run. Paths in it are relative to the file."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

import simcal
from simcal.calibration.protocol import FIT_OPTIONS, Calibrator
from simcal.errors import InputError, number, whole_number
from simcal.formats import scenario_schema as schema
from simcal.formats.cells import Spelling
from simcal.formats.quote_axes import years_of
from simcal.formats.scenario_fit import QuoteFit, fit_quotes, model_class
from simcal.formats.scenario_values import built, file_in, keywords, level
from simcal.market.calendars import schedule
from simcal.market.curves import Market
from simcal.market.dates import calendar_dates, tenor
from simcal.models.base import Model
from simcal.scenarios.scenario import DEFAULT_NAME, MAX_PATHS, Scenario
from simcal.scenarios.timeline import MAX_HORIZON, SAME_TIME
from simcal.simulation.comparison import costs
from simcal.simulation.graph import lazy_run
from simcal.simulation.simulated import ScenarioJob
from simcal.simulation.store import save
from simcal.simulation.workers import Progress

if TYPE_CHECKING:
    from simcal.trades.portfolio import Portfolio

MAX_DATES = 25_000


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

    @property
    def calibrator_name(self) -> str:
        return _calibrator_name((self.sections.calibrator or schema.CalibratorSection()).name)

    def rival(self, name: str) -> Calibrator:
        """The calibrator of that name, with the model, weights and bounds of the file's own."""
        from simcal.calibration.plugins import find_calibrator

        name, own = _calibrator_name(name), self.sections.calibrator or schema.CalibratorSection()
        if self.calibrator is not None and name == self.calibrator_name:
            return self.calibrator
        options = {key: value for key, value in (own.model_extra or {}).items() if key in FIT_OPTIONS}
        return find_calibrator(name, model_class(own.model), **options)

    def simulate(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> xr.Dataset:
        """As `simcal.simulate`: lazy, or computed into `store`."""
        if whole_number("monitor", self.monitor, 0, 10_000) and self.calibrator is None:
            raise InputError("the monitor tests a calibrator, and this scenario has none")
        named, chunk_size = bool(self.sections.underlyings), self.sections.chunk_size
        job = ScenarioJob(self.scenario, self.paths, self.calibrator, self.portfolio, named=named)
        if store is None:
            return lazy_run(job, chunk_size).merge(self._quotes(), combine_attrs="override")

        def extras() -> xr.Dataset:
            timed = [self.calibrator_name, "solver"] if self.calibrator else []
            parts = [
                self._quotes(),
                costs(job, {name: self.rival(name) for name in timed}),
            ]
            return xr.merge(parts + ([job.monitored(self.monitor)] if self.monitor else []))

        return save(
            job, store, extras, keep=self.keep, chunk_size=chunk_size, overwrite=overwrite, progress=progress
        )

    def _quotes(self) -> xr.Dataset:
        """The quotes with their day-0 fits, along the dimension `quote`."""
        tables = [
            xr.Dataset(
                {f"quote_{column}": ("quote", values) for column, values in each.columns().items()}
                | {"quote_underlying": ("quote", [name] * len(each.chain))}
            )
            for name, each in self.fits.items()
        ]
        return xr.concat(tables, "quote") if tables else xr.Dataset()


def read_scenario(path: str | os.PathLike[str]) -> ScenarioFile:
    """Read a scenario file with the quotes and trades that it names, and fit its models to the quotes."""
    top, folder = schema.read_sections(path), Path(path).parent
    with _at(str(path)):
        if top.underlyings and (top.model or top.quotes or top.underlying):
            raise InputError(
                "with [underlyings], each one has its own model and quotes: remove those at the top"
            )
        paths = whole_number("paths", top.paths, 1, MAX_PATHS)
        calibrator = _calibrator(top.calibrator, folder) if top.calibrator else None
        models, markets, fits = {}, {}, dict[str, QuoteFit]()
        for given, section in (top.underlyings or {top.underlying or "": top}).items():
            with _at(f"underlyings.{given}" if top.underlyings else ""):
                model, market, fit = _underlying(given, section, top.market, folder)
            name = given or (fit and fit.quotes.underlying) or DEFAULT_NAME
            models[name], markets[name] = model, market
            fits |= {name: fit} if fit else {}
        today = next((market.date for market in markets.values() if market.date), None)
        with _at("times"):
            times = _times(top.times, today)
        scenario = Scenario(
            models,
            times,
            seed=top.seed,
            market=markets,
            correlation=top.correlation,
            driver_correlation=top.driver_correlation,
            vol_correlation=top.vol_correlation,
            steps_per_year=top.steps_per_year,
            grid=top.grid,
        )
        with _at("portfolio"):
            portfolio = _portfolio(top.portfolio, scenario, folder) if top.portfolio else None
    return ScenarioFile(scenario, paths, calibrator, portfolio, fits, top.keep, top.monitor, top)


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from None


def _underlying(
    name: str, section: schema.UnderlyingSection, common: schema.MarketSection, folder: Path
) -> tuple[Model, Market, QuoteFit | None]:
    if section.model is None:
        raise InputError("needs a [model] with a name, and its parameters or [quotes] to fit them to")
    given = {key: value for each in (common, section.market) for key, value in each if value is not None}
    for key in given.keys() & {"rate", "dividend", "drift"}:
        with _at(f"market.{key}"):
            given[key] = level(given[key], folder, given.get("date"))
    with _at("market"):
        market = Market(**given)
    with _at("model"):
        kind, params = model_class(section.model.name), section.model.model_extra
        if section.quotes is None:
            return built(kind, params, folder), market, None
        if params:
            raise InputError(
                f"the quotes set the parameters: remove {', '.join(params)}, "
                "or hold some with fixed = { name = value } under [quotes]"
            )
    with _at("quotes"):
        options, drift = section.quotes.model_dump(exclude_none=True), given.pop("drift", None)
        reading = {key: options.pop(key) for key in schema.ReadingSection.model_fields if key in options}
        file = file_in(folder, options.pop("file"))
        quotes = simcal.read_quotes(file, underlying=name or None, **reading, **given)
        fit = fit_quotes(quotes, kind, rate=given.get("rate"), **options)
    return fit.model, dataclasses.replace(fit.market, drift=drift), fit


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
    """Entry points keep their letter case."""
    return name.lower() if name.lower() in ("direct", "solver", "frozen", "scipy") else name


def _calibrator(section: schema.CalibratorSection, folder: Path) -> Calibrator:
    from simcal.calibration.plugins import find_calibrator

    options = dict(section.model_extra or {})
    for key in ("net", "pricer"):
        if options.get(key) not in (None, "exact", "surrogate"):
            options[key] = file_in(folder, str(options[key]))
    with _at("calibrator"):
        return find_calibrator(_calibrator_name(section.name), model_class(section.model), **options)


def _portfolio(section: schema.PortfolioSection, scenario: Scenario, folder: Path) -> Portfolio:
    from simcal.formats.portfolio import read_trades, trades_from_rows

    sets = [
        simcal.NettingSet(id, each.counterparty, each.collateral) for id, each in section.netting_sets.items()
    ]
    context: dict[str, Any] = {
        "today": scenario.date,
        "underlyings": scenario.names,
        "netting_sets": list(section.netting_sets),
    }
    trades = (
        read_trades(file_in(folder, section.file), sheet=section.sheet, **context) if section.file else []
    )
    trades += trades_from_rows(section.trades, **context)
    if not trades:
        raise InputError("needs a file of trades, or [[portfolio.trades]]")
    names = ("own_credit", "funding", "pricing", "quantile", "integration")
    return simcal.Portfolio(trades, sets, **{n: v for n, v in section if n in names and v is not None})
