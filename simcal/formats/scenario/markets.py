"""The underlyings of a scenario file: each one's market, and its model, given or fitted to quotes."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import simcal
from simcal.calibration.quote_fit import QuoteFit, fit_quotes
from simcal.errors import InputError
from simcal.formats.faults import Faults, at
from simcal.formats.scenario import real_world, schema
from simcal.formats.scenario.values import built, by_maturity, file_in, level, rate_model
from simcal.market.curves import Market
from simcal.market.quotes import Quotes
from simcal.models.base import Model
from simcal.models.catalogue import find_model
from simcal.scenarios.scenario import DEFAULT_NAME

_OF_QUOTES = ("date", "spot", "rate", "dividend", "cash_dividends")


class Underlying(NamedTuple):
    model: Model | None
    """None where a history is the only scenario."""
    market: Market
    fit: QuoteFit | None
    quoted_name: str | None


def underlyings(top: schema.ScenarioSection, folder: Path) -> dict[str, Underlying]:
    if top.underlyings and (top.model or top.quotes or top.underlying):
        raise InputError("with [underlyings], each one has its own model and quotes: remove those at the top")
    found: dict[str, Underlying] = {}
    sections = top.underlyings or {top.underlying or "": top}
    faults = Faults()
    # Quotes come first, since they may bring the date and the rate that the others share.
    for name, section in sorted(sections.items(), key=lambda item: item[1].quotes is None):
        with faults.noting(f"underlyings.{name}" if top.underlyings else ""):
            if section.model is None and not real_world.has_history(top, name):
                raise InputError("needs a [model] with a name, and its parameters or [quotes] to fit them to")
            given = _market_keys(top, section.market, [each.market for each in found.values()])
            found[name] = _underlying(name, section, given, folder)
    faults.refuse()
    return {name or found[name].quoted_name or DEFAULT_NAME: found[name] for name in sections}


def _market_keys(
    top: schema.ScenarioSection, own: schema.MarketSection, earlier: list[Market]
) -> dict[str, Any]:
    """Merge a market's keys.

    Its own win, then its currencies', then the top [market]'s, then an earlier market's.
    """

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
    rate_models = {key: given.pop(key) for key in ("rate_model", "foreign_rate_model") if key in given}
    terms, model, fit, quoted_name = _market_terms(given, folder), None, None, None
    with at("market"):
        market = Market(
            **{key: value for key, value in terms.items() if not section.quotes or key != "cash_dividends"}
        )
    with at("model"):
        kind, params = (
            section.model and find_model(section.model.name),
            section.model and section.model.model_extra,
        )
        if kind and section.quotes is None:
            model = built(kind, params, folder)
        elif params:
            raise InputError(
                f"the quotes set the parameters: remove {', '.join(params)}, "
                "or hold some with fixed = { name = value } under [quotes]"
            )
    if section.quotes is not None:
        with at("quotes"):
            quotes, options = _quotes(name, section.quotes, terms, folder)
            fit = fit_quotes(quotes, kind, rate=terms.get("rate"), **options) if kind else None
            market = fit.market if fit else quotes.market(terms.get("rate"), anchor=section.quotes.anchor)
        own = {key: value for key, value in terms.items() if key not in _OF_QUOTES}
        model, market, quoted_name = fit and fit.model, dataclasses.replace(market, **own), quotes.underlying
        if "dividend" in terms:
            # A stated yield that gives the forwards also holds past the last expiry, as a foreign rate must.
            stated, times = dataclasses.replace(market, dividend=terms["dividend"]), quotes.expiries
            market = stated if np.allclose(stated.forward(times), market.forward(times), 1e-9, 0) else market
    for key, table in rate_models.items():
        with at(f"market.{key}"):
            curve = market.curve("rate" if key == "rate_model" else "dividend")
            rate_models[key] = rate_model(table, curve, folder)
    with at("market"):
        return Underlying(model, dataclasses.replace(market, **rate_models), fit, quoted_name)


def _quotes(
    name: str, section: schema.QuotesSection, terms: dict[str, Any], folder: Path
) -> tuple[Quotes, dict[str, Any]]:
    """Return the quotes, and the options of their fit."""
    options = section.model_dump(exclude_none=True)
    reading = {key: options.pop(key) for key in schema.ReadingSection.model_fields if key in options}
    reading |= {key: terms[key] for key in _OF_QUOTES if key in terms}
    quotes = simcal.read_quotes(file_in(folder, options.pop("file")), underlying=name or None, **reading)
    return quotes, options
