"""Runs ORE's wheel. This is a process of its own, since ORE has global state and its own copy of QuantLib.

    python wheel.py ORE.xml [REQUEST.json ANSWER.json]

A request asks for day 0's market, as ORE built it for its `npv` analytic. It imports nothing of simcal's.
"""

from __future__ import annotations

import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any


def main(ore_xml: str, request: str | None = None, answer: str | None = None) -> None:
    import ORE

    parameters = ORE.Parameters()
    parameters.fromFile(ore_xml)
    app = ORE.OREApp(parameters, False)
    app.run()
    if request and answer:
        wanted = json.loads(Path(request).read_text("utf-8"))
        market = app.getAnalytic("NPV").getMarket()
        ORE.Settings.instance().evaluationDate = market.asofDate()
        found = {
            name: _underlying(market, name, pair, wanted) for name, pair in wanted["underlyings"].items()
        }
        currencies = {code for each in found.values() for code in (each["currency"], each["foreign"]) if code}
        curves = {code: market.discountCurve(code, wanted["configuration"]) for code in currencies}
        discounts = {code: _on_days(curve, market, wanted["days"]) for code, curve in curves.items()}
        Path(answer).write_text(json.dumps({"underlyings": found, "discounts": discounts}), "utf-8")


def _on_days(curve: Any, market: Any, days: list[int]) -> list[float]:
    return [curve.discount(market.asofDate() + count, True) for count in days]


def _underlying(market: Any, name: str, pair: list[str] | None, wanted: dict[str, Any]) -> dict[str, Any]:
    """Return the spot, the forwards and, if there are any, the smiles of an equity or an FX rate."""
    use, days = wanted["configuration"], wanted["days"]
    if pair:
        foreign, currency = pair
        spot = market.fxRate(foreign + currency, use).value()  # for today, and not for the spot date
        growing, yielding = market.discountCurve(currency, use), market.discountCurve(foreign, use)
    else:
        foreign, currency = None, market.equityCurve(name, use).currency().code()
        spot = market.equitySpot(name, use).value()
        growing, yielding = market.equityForecastCurve(name, use), market.equityDividendCurve(name, use)

    def forwards(days: list[int]) -> list[float]:
        factors = zip(_on_days(yielding, market, days), _on_days(growing, market, days), strict=True)
        return [spot * kept / discount for kept, discount in factors]

    quotes, surface = [], None
    with contextlib.suppress(RuntimeError):  # the market has no vols of it
        surface = market.fxVol("".join(pair), use) if pair else market.equityVol(name, use)
    if surface is not None:
        for count, forward in zip(wanted["expiry_days"], forwards(wanted["expiry_days"]), strict=True):
            day, years = market.asofDate() + count, count / 365
            # Total variances carry over to simcal's day count, and vols do not.
            deviation = math.sqrt(surface.blackVariance(day, forward, True))
            for strike in (forward * math.exp(z * deviation) for z in wanted["z"]):
                quotes.append(
                    [years, strike, forward, math.sqrt(surface.blackVariance(day, strike, True) / years)]
                )
    return {
        "spot": spot,
        "currency": currency,
        "foreign": foreign,
        "forwards": forwards(days),
        "quotes": quotes,
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
