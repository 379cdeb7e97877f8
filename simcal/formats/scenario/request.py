"""Reads what a what-if on a stored run needs: new trades, and only the part of the book that they touch."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import NamedTuple

import xarray as xr

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.bad_trades import BadTrade, TradeLog, described
from simcal.formats.faults import Faults, at
from simcal.formats.scenario import schema
from simcal.formats.scenario.book import Book, Events
from simcal.formats.scenario.reader import ScenarioFile, from_sections
from simcal.trades.netting import NettingSet
from simcal.trades.trades import Trade


class Request(NamedTuple):
    file: ScenarioFile
    """Its portfolio has the netting sets that change, and the others of their groups."""
    trades: list[Trade]
    netting_sets: list[NettingSet]
    """The terms of the sets that the new trades name."""
    unwind: list[str]
    """This includes the run's trades that are replaced by ones that have ended."""
    events: Events
    set_aside: list[BadTrade]
    """What the run left out, and the new trades do not mend."""


def read_request(run: xr.Dataset, path: PathLike, trades: PathLike | None, unwind: Sequence[str]) -> Request:
    """Read a file of `trades` for a `run`, whose scenario file is at `path`."""
    if (top := schema.read_sections(path)).portfolio is None:
        raise InputError(f"{path} needs a [portfolio]")
    if "exposure_time" not in run.dims:
        raise InputError("this run has no portfolio, and so no exposure")
    file = dataclasses.replace(from_sections(top.model_copy(update={"portfolio": None}), path), sections=top)
    book = Book.in_scenario(top.portfolio, file.folder, file.scenario)
    with at(f"{path}: portfolio"):
        terms = {each.id: each for each in book.netting_sets()}
    book = dataclasses.replace(book, terms=list(terms.values()))
    new, events = book.further_trades(trades) if trades else ([], {})
    held = dict(zip(run["trade"].values.tolist(), run["trade_netting_set"].values.tolist(), strict=True))
    living, homes = {each.id for each in new}, dict.fromkeys(each.netting_set for each in new)
    unwind = [*unwind, *(id for id in events if id in held and id not in living)]

    sets = {*homes, *(held[id] for id in (*unwind, *living) if id in held)}
    heads = {each.head for each in terms.values() if each.id in sets} - {None}
    sets |= {each.id for each in terms.values() if each.head in heads}
    if sets.isdisjoint(held.values()):  # a portfolio needs a trade
        sets.add(next(iter(held.values())))
    book = dataclasses.replace(book, log=TradeLog(), only=sets)
    left_out = [BadTrade(**each) for each in json.loads(run.attrs.get("set_aside", "[]"))]
    known = {each.id for each in left_out}
    with at(f"{path}: portfolio"):
        portfolio, *_ = book.portfolio()
        Faults(described(each for each in book.log.bad if each.id not in known)).refuse()
    if portfolio and known:
        portfolio = portfolio.with_trades([t for t in portfolio.trades if t.id in held or t.id not in known])
    return Request(
        dataclasses.replace(file, portfolio=portfolio),
        new,
        [terms.get(id) or NettingSet(id) for id in homes],
        unwind,
        events,
        [each for each in left_out if each.id not in living],
    )
