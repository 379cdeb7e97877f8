"""The terms of a run's netting sets and models as text, from its recipe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from simcal.report.limits import Columns
from simcal.report.numbers import amount

Recipe = Mapping[str, Any]
_BP = 1e-4


def as_constructor(settings: Recipe) -> str:
    """Write an object of a recipe as text, such as Heston(v0=0.04, ...)."""
    shown = {float: amount, dict: lambda _: "curve", list: lambda _: "array"}
    values = (f"{n}={shown.get(type(v), str)(v)}" for n, v in settings.items() if n != "class")
    return f"{settings.get('class')}({', '.join(values)})"


def terms_tables(portfolio: Recipe, order: Sequence[str]) -> Iterator[tuple[str, Columns]]:
    """Yield the credit and the margin terms of the netting sets in `order`, as captions and columns."""
    by_id = {each["id"]: each for each in portfolio["netting_sets"]}
    credits, margins = [], []
    for terms in (by_id[id] for id in order):
        named = {"netting set": terms["id"]}
        firm = {"counterparty": (terms.get("firm") or {}).get("name")}
        credits += [named | firm | _credit(terms["counterparty"])] if terms["counterparty"] else []
        own = {**(terms["collateral"] or {}), "break_date": terms.get("break_date")}
        margins += [named | own] if any(own.values()) else []
    if portfolio.get("own_credit"):
        credits.append({"counterparty": "our own"} | _credit(portfolio["own_credit"]))
    for caption, rows in (("Credit", credits), ("Margin terms and breaks", margins)):
        used = (name for row in rows for name, value in row.items() if value or name == "threshold")
        if names := [name for name in dict.fromkeys(used) if name != "class"]:
            yield caption, {name.replace("_", " "): [_term(row.get(name)) for row in rows] for name in names}


def _credit(credit: Recipe) -> dict[str, Any]:
    """Return a credit's terms, with its quotes or its curve written out."""
    found = dict(credit)
    if pairs := found.pop("cds", None):
        found["CDS spreads, bp"] = ", ".join(f"{_tenor(when)}: {spread / _BP:,.6g}" for when, spread in pairs)
    return found


def _tenor(when: float | str) -> str:
    return when if isinstance(when, str) else f"{when:.4g}Y"


def _term(value: Any) -> str:
    if isinstance(value, dict) and value.get("class") == "Curve":
        pairs = zip(value["times"], value["values"], strict=True)
        return ", ".join(f"to {_tenor(time)}: {each:.4g}" for time, each in pairs)
    if isinstance(value, dict):
        shown = {name: each for name, each in value.items() if name in ("class", "quantile", "threshold")}
        return as_constructor(shown)
    return "-" if value is None else f"{value:,.10g}" if isinstance(value, int | float) else str(value)
