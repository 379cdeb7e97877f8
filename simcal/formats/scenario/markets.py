"""The underlyings of a scenario file: each one's market, and its model, given or fitted to quotes."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import simcal
from simcal.errors import InputError
from simcal.formats.faults import Faults, at
from simcal.formats.scenario import schema
from simcal.formats.scenario.fit import QuoteFit, fit_quotes
from simcal.formats.scenario.values import built, by_maturity, file_in, level, rate_model
from simcal.market.curves import Market
from simcal.models.base import Model
from simcal.models.catalogue import find_model
from simcal.scenarios.scenario import DEFAULT_NAME

_OF_QUOTES = ("date", "spot", "rate", "dividend", "cash_dividends")


class Underlying(NamedTuple):
    model: Model
    market: Market
    fit: QuoteFit | None


def underlyings(top: schema.ScenarioSection, folder: Path) -> dict[str, Underlying]:
    if top.underlyings and (top.model or top.quotes or top.underlying):
        raise InputError("with [underlyings], each one has its own model and quotes: remove those at the top")
    found: dict[str, Underlying] = {}
    sections = top.underlyings or {top.underlying or "": top}
    faults = Faults()
    # Quotes come first, since they may bring the date and the rate that the others share.
    for name, section in sorted(sections.items(), key=lambda item: item[1].quotes is None):
        with faults.noting(f"underlyings.{name}" if top.underlyings else ""):
            given = _market_keys(top, section.market, [each.market for each in found.values()])
            found[name] = _underlying(name, section, given, folder)
    faults.refuse()
    fits = {name: found[name].fit for name in sections}
    return {
        name or (fit and fit.quotes.underlying) or DEFAULT_NAME: found[name] for name, fit in fits.items()
    }


def _market_keys(
    top: schema.ScenarioSection, own: schema.MarketSection, earlier: list[Market]
) -> dict[str, Any]:
    """A market's keys: its own, then its currencies', then the top [market]'s, then an earlier market's."""

    def keys(section: schema.Section | None) -> dict[str, Any]:
        return {key: value for key, value in section or () if value is not None}

    common = keys(top.market)
    usual = common.get("currency") or top.currency
    currency, foreign = own.currency or usual, own.foreign or common.get("foreign")
    if usual and currency != usual:
        common = {key: value for key, value in common.items() if key not in ("rate", "rate_model")}
    abroad = keys(top.currencies.get(foreign or ""))
    given: dict[str, Any] = {}
    for market in earlier[::-1]:
        given |= {"date": market.date} if market.date else {}
        given |= {"rate": market.rate} if market.has_rate and market.currency == currency else {}
    given |= common | keys(top.currencies.get(currency or ""))
    given |= {"dividend" if key == "rate" else "foreign_rate_model": value for key, value in abroad.items()}
    return given | keys(own) | ({"currency": currency} if currency else {})


def _market_terms(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    terms, faults, today = dict(given), Faults(), given.get("date")
    for key in filter(given.__contains__, ("rate", "dividend", "drift", "cash_dividends")):
        with faults.noting(f"market.{key}"):
            is_cash = key == "cash_dividends"
            terms[key] = (
                by_maturity(given[key], "amount", folder, today)
                if is_cash
                else level(given[key], folder, today)
            )
    faults.refuse()
    return terms


def _underlying(
    name: str, section: schema.UnderlyingSection, given: dict[str, Any], folder: Path
) -> Underlying:
    if section.model is None:
        raise InputError("needs a [model] with a name, and its parameters or [quotes] to fit them to")
    rate_models = {key: given.pop(key) for key in ("rate_model", "foreign_rate_model") if key in given}
    terms, fit = _market_terms(given, folder), None
    with at("market"):
        market = Market(
            **{key: value for key, value in terms.items() if not section.quotes or key != "cash_dividends"}
        )
    with at("model"):
        kind, params = find_model(section.model.name), section.model.model_extra
        if section.quotes is None:
            model = built(kind, params, folder)
        elif params:
            raise InputError(
                f"the quotes set the parameters: remove {', '.join(params)}, "
                "or hold some with fixed = { name = value } under [quotes]"
            )
    if section.quotes is not None:
        with at("quotes"):
            fit = _fit(name, section.quotes, kind, terms, folder)
        own = {key: value for key, value in terms.items() if key not in _OF_QUOTES}
        model, market = fit.model, dataclasses.replace(fit.market, **own)
        if "dividend" in terms:
            # A stated yield that gives the forwards also holds past the last expiry, as a foreign rate must.
            stated, times = dataclasses.replace(market, dividend=terms["dividend"]), fit.chain.expiries
            market = stated if np.allclose(stated.forward(times), market.forward(times), 1e-9, 0) else market
    for key, table in rate_models.items():
        with at(f"market.{key}"):
            curve = market.curve("rate" if key == "rate_model" else "dividend")
            rate_models[key] = rate_model(table, curve, folder)
    with at("market"):
        return Underlying(model, dataclasses.replace(market, **rate_models), fit)


def _fit(
    name: str, section: schema.QuotesSection, kind: type[Model], terms: dict[str, Any], folder: Path
) -> QuoteFit:
    options = section.model_dump(exclude_none=True)
    reading = {key: options.pop(key) for key in schema.ReadingSection.model_fields if key in options}
    reading |= {key: terms[key] for key in _OF_QUOTES if key in terms}
    quotes = simcal.read_quotes(file_in(folder, options.pop("file")), underlying=name or None, **reading)
    return fit_quotes(quotes, kind, rate=terms.get("rate"), **options)
