"""Runs an ORE project with smiles: ORE's scenarios drive simcal's models, and each values its own trades."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from simcal.calibration.plugins import find_calibrator
from simcal.calibration.protocol import Calibrator
from simcal.calibration.quote_fit import fit_quotes
from simcal.errors import InputError, one_of
from simcal.formats.fixings import under_names
from simcal.formats.ore.booking import usual_pair
from simcal.formats.ore.comparison import check_means
from simcal.formats.ore.portfolio import read_ore_trades
from simcal.formats.ore.project import OreRun, Project, TodaysMarket
from simcal.formats.ore_cube import Cube
from simcal.market.curves import Market
from simcal.market.dates import DAYS_PER_YEAR, years
from simcal.market.grid import Grid
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.models.bergomi.model import Bergomi
from simcal.models.family import Family
from simcal.models.rough_heston.model import RoughHeston
from simcal.scenarios.scenario import Scenario
from simcal.simulation.hosted import dataset_job, driven_scenario, stored
from simcal.simulation.sizes import check_memory
from simcal.trades.portfolio import Portfolio
from simcal.trades.roll import has_past, roll
from simcal.trades.trades import Trade

_FLAT = 1e-5  # in vol: a smile that varies by less than this is only ORE's rounding
_LONGEST = Grid.of("long").expiries[-1]  # years; no model is fitted further out
_LOGNORMAL = {"eta": 0.0, "rho": 0.0, "beta": 0.0}


class Split(NamedTuple):
    """Who values each of the project's live trades."""

    ours: dict[str, list[Trade]]
    """By ORE's id: the trade's parts."""
    reasons: dict[str, str]
    """By id: why a trade is left to ORE."""
    without_vols: set[str]
    """The ids of those that are left since they need no vols."""


def chosen_calibrator(name: str, model: type[Model]) -> Calibrator:
    """Return the calibrator of that name, for a `model` that must also be able to make paths."""
    if model.is_built_in() and model.process is Model.process:
        raise InputError(f"{model.name} only prices, and cannot move the smiles: choose another --model")
    # A curve follows ORE's vols by expiry, but rough Heston has no paths under one that is fitted.
    has_curve = Family.of(model).has_curve and not issubclass(model, RoughHeston)
    return find_calibrator(name, model, **{"curve": "piecewise"} if has_curve else {})


class SmiledProject:
    """A project on the scenarios of ORE's run `alone`, with the smiles of the `calibrator`'s model.

    The trades in `leave` stay ORE's, on the new spots. The netting sets in `leave_sets` keep ORE's spots too.
    """

    def __init__(
        self,
        project: Project,
        alone: OreRun,
        calibrator: Calibrator,
        leave: Collection[str],
        leave_sets: Collection[str],
        tell: Callable[[str], None],
    ) -> None:
        self._project, self._alone, self._tell = project, alone, tell
        scenarios, pairs = _with_usual_pairs(alone.scenarios)
        names = scenarios.underlying.values.tolist() if "spot" in scenarios else []
        today = project.todays_market([name for name in names if name not in pairs], pairs)
        self._left_sets = [
            one_of("each netting set to leave to ORE", id, dict.fromkeys(project.netting_sets.values()))
            for id in leave_sets
        ]
        self.ours, self.reasons, self._without_vols = _split(
            project, alone.cube, today, leave, self._left_sets
        )
        self.models: dict[str, Model] = {}
        if not self.ours:
            return
        # Only ORE nets whole sets, so the names keep a reader of the store from taking these for those.
        trades = [
            dataclasses.replace(trade, netting_set=f"{trade.netting_set}: simcal's trades")
            for parts in self.ours.values()
            for trade in parts
        ]
        markets = _markets_of(trades, today.markets, project.currency)
        codes = sorted({code for each in markets.values() for code in (each.currency, each.foreign) if code})
        self._host = scenarios[["spot", "discount", "bonds"]].sel(underlying=list(markets), currency=codes)
        tell("simcal fits a model to ORE's surfaces")
        options = _options_reach(trades, project, alone.cube)
        quotes = {name: _up_to(today.quotes[name], reach) for name, reach in options.items()}
        markets |= {
            name: dataclasses.replace(markets[name], surface=each.surface) for name, each in quotes.items()
        }
        build = functools.partial(driven_scenario, self._host, market=markets, currency=project.currency)
        self.models = _fitted(quotes, calibrator.model, build)
        self._job = dataset_job(
            self._host,
            model=self.models,
            market=markets,
            currency=project.currency,
            portfolio=Portfolio(trades, integration="end-of-period"),
            calibrator=_if_needed(calibrator, trades, quotes, project),
        )

    def store(
        self, folder: Path, overwrite: bool, conclude: Callable[[xr.Dataset], xr.Dataset]
    ) -> xr.Dataset:
        """Value simcal's trades into a store, which also keeps what `conclude` draws from them."""
        job, alone = self._job, self._alone
        self._tell(f"simcal values {len(self.ours):,} of the {len(self.ours) + len(self.reasons):,} trades")
        needed = 4 * job.paths * job.bytes_per_path(["value"])
        check_memory(needed, "simcal's part of the cube", "use fewer samples or dates")
        figures = hashlib.sha256((alone.folder / "xva.csv").read_bytes()).hexdigest()
        options: dict[str, Any] = {"keep": ["all"], "overwrite": overwrite, "conclusions": conclude}
        return stored(job, self._host, folder, {"ORE's own figures": figures}, **options)

    def completed(self, run: xr.Dataset) -> tuple[Cube, OreRun]:
        """Return the cube of all trades, and the run in which ORE values its own on the `run`'s spots."""
        run = run[["spot", "value", "discount", "trade_value"]].compute()
        alone = self._alone.cube
        theirs = [id for id in self.reasons if alone.trades[id] not in self._left_sets]
        self._tell(f"ORE values {len(theirs):,} others on the new spots")
        scenarios = _with_spots(self._alone.scenarios, run.spot.sel(underlying=list(self.models)))
        # ORE needs a trade even where it values none, to record the new FX rates that collateral follows.
        again = self._project.revalue(scenarios, theirs or list(self.ours)[:1])
        merged = _merged(self._project, alone, again.cube, self.ours, run)
        # The mean of a trade that needs no vols moves by noise alone.
        check_means(alone, merged, {id: self.reasons[id] for id in theirs if id not in self._without_vols})
        return merged, again


def _with_usual_pairs(scenarios: xr.Dataset) -> tuple[xr.Dataset, list[str]]:
    """Return ORE's scenarios with each FX rate as the market quotes it, and the names of those."""
    if "spot" not in scenarios:
        return scenarios, []
    names, is_fx = (
        scenarios.underlying.values.tolist(),
        np.char.startswith(scenarios.ore_key.values, "FXSpot/"),
    )
    usual = np.array(
        [
            "".join(usual_pair(name[:3], name[3:])) if fx else name
            for name, fx in zip(names, is_fx, strict=True)
        ]
    )
    spots = scenarios.spot ** xr.DataArray(np.where(usual == names, 1, -1), dims="underlying")
    return scenarios.assign(spot=spots).assign_coords(underlying=usual).drop_vars("ore_key"), usual[
        is_fx
    ].tolist()


def _with_spots(scenarios: xr.Dataset, new: xr.DataArray) -> xr.Dataset:
    """Return ORE's scenarios with some `new` spots, in ORE's own directions."""
    spots, names = scenarios.spot.values.copy(), scenarios.underlying.values.tolist()
    for name in new.underlying.values.tolist():
        values = new.sel(underlying=name).values
        own = name if name in names else name[3:] + name[:3]
        spots[..., names.index(own)] = values if own == name else 1 / values
    return scenarios.assign(spot=scenarios.spot.copy(data=spots))


def _split(
    project: Project, cube: Cube, today: TodaysMarket, leave: Collection[str], leave_sets: Collection[str]
) -> Split:
    """Take the options that simcal can value. Trades that have matured are not in the `cube`."""
    found, split = read_ore_trades(project.portfolio_file, market=today.markets), Split({}, {}, set())
    for id in leave:
        one_of("each trade to leave to ORE", id, project.netting_sets)
    closes = functools.cache(lambda: under_names(project.fixings(), today.markets))
    for id in cube.trades:
        try:
            if cube.trades[id] in leave_sets:
                raise InputError("its netting set keeps ORE's own scenarios, as --leave-set asked")
            if id in leave or id in found.left_to_ore:
                raise InputError(found.left_to_ore.get(id, "it was asked for with --leave"))
            parts = found.read[id]
            if any(has_past(each.dated(project.date), today.markets) for each in parts):
                parts, events = roll(parts, closes(), today.markets, currency=project.currency)
                if not parts:
                    raise InputError(f"by the past fixings, it is {events[id]}")
            dated = (each.dated(project.date) for each in parts)
            if not (options := [each for each in dated if each.needs.vols]):
                split.without_vols.add(id)
                raise InputError("it needs no vols")
            _check_options(options, today)
            split.ours[id] = parts
        except InputError as error:
            split.reasons[id] = str(error).removeprefix(f"trade {id!r}: ")
    return split


def _check_options(options: list[Trade], today: TodaysMarket) -> None:
    for trade in options:
        for name in (name for name in trade.underlyings if name not in today.quotes):
            raise InputError(f"ORE's market has no vols of {name}")
        if trade.needs.model and trade.end > _LONGEST:
            raise InputError(f"it is path-dependent, and runs for more than {_LONGEST:g} years")


def _markets_of(trades: list[Trade], markets: Mapping[str, Market], base: str) -> dict[str, Market]:
    """Return those of the trades' underlyings, and of the FX rates that convert their currencies."""
    names = {name for trade in trades for name in trade.underlyings}
    currencies = {trade.currency for trade in trades} | {markets[name].currency for name in names}
    converting = {
        name
        for name, each in markets.items()
        if each.foreign and ({each.foreign, each.currency} - {base}) & currencies
    }
    return {name: each for name, each in markets.items() if name in names | converting}


def _options_reach(trades: list[Trade], project: Project, cube: Cube) -> dict[str, float]:
    """Return, for each underlying of an option, the years over which its model must fit ORE's vols.

    The trades that ORE keeps are valued on that model's spots too, so their lives count, up to ten years.
    """
    last = np.flatnonzero(cube.values.any(axis=(0, 2))).max(initial=0)
    least, reaches = min(float(years("dates", cube.dates[last], project.date)), _LONGEST), dict[str, float]()
    for trade in (each.dated(project.date) for each in trades):
        for name in trade.underlyings if trade.needs.vols else ():
            reaches[name] = max(reaches.get(name, least), trade.end)
    return reaches


def _up_to(quotes: Quotes, reach: float) -> Quotes:
    """Return the quotes up to the first expiry that covers `reach` years, and of at least a year."""
    expiries = quotes.expiries
    return quotes.select(
        expiries=(0, expiries[min(int(expiries.searchsorted(max(reach, 1))), len(expiries) - 1)])
    )


def _is_flat(quotes: Quotes) -> bool:
    return all(np.ptp(quotes.vol[rows]) < _FLAT for rows in quotes.smiles())


def _fitted(
    quotes: Mapping[str, Quotes], model: type[Model], build: Callable[[dict[str, Model]], Scenario]
) -> dict[str, Model]:
    """Fit each underlying's model, net of what ORE's rates add. Vols without a smile stay lognormal."""
    quotes = {name: each.select(expiries=(0, _LONGEST)) for name, each in quotes.items()}
    fit = functools.partial(fit_quotes, anchor=False)  # the markets have their surfaces already
    fits = {
        name: fit(each, Bergomi, fixed=_LOGNORMAL) if _is_flat(each) else fit(each, model)
        for name, each in quotes.items()
    }
    for _ in range(2):  # what rates add depends a little on the model
        with_rates = build({name: each.model for name, each in fits.items()}).rate_variances
        fits |= {name: each.net_of(with_rates[name]) for name, each in fits.items() if name in with_rates}
    return {name: each.model for name, each in fits.items()}


def _if_needed(
    calibrator: Calibrator, trades: list[Trade], quotes: Mapping[str, Quotes], project: Project
) -> Calibrator | None:
    """Return none if no trade is valued under a model with a smile: a lognormal one needs no fit.

    A frozen calibrator's model values the vanillas too.
    """
    is_frozen = getattr(calibrator, "keeps_start", False)
    modelled = (trade for trade in trades if is_frozen or trade.dated(project.date).needs.model)
    names = {name for trade in modelled for name in trade.underlyings}
    return None if all(_is_flat(quotes[name]) for name in names & quotes.keys()) else calibrator


def _merged(
    project: Project, alone: Cube, theirs: Cube, ours: Mapping[str, list[Trade]], run: xr.Dataset
) -> Cube:
    """Return the cube `alone`, with any values of ORE's second run and of simcal's `run` in its place."""
    values, close_outs = alone.values.copy(), None if alone.close_outs is None else alone.close_outs.copy()
    days = np.datetime64(project.date) + np.rint(run.time.values * DAYS_PER_YEAR).astype(int)
    defaults, later = (
        days.searchsorted(alone.dates[1:]),
        days.searchsorted(project.close_outs(alone.dates[1:])),
    )
    places = {id: place for place, id in enumerate(theirs.trades)}
    for row, id in enumerate(alone.trades):
        if id in ours:
            parts = run.sel(trade=[each.id for each in ours[id]])
            total = parts.value.sum("trade").values.T
            values[row, 0] = parts.trade_value.values[:, 0].sum()
            values[row, 1:] = (total * run.discount.values.T)[defaults]
            late = np.vstack([values[row, :1], total[later]])
        elif id in places:
            values[row] = theirs.values[places[id]]
            late = values[row] if theirs.close_outs is None else theirs.close_outs[places[id]]
        else:
            continue
        if close_outs is not None:
            close_outs[row] = late
    return Cube(values, alone.dates, alone.trades, close_outs)
