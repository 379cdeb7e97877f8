"""ISDA's common risk interchange format (CRIF), for the risk types that `Simm` knows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.cells import MISSING, letters
from simcal.formats.layout import Layout, TableOptions, how_to_pick
from simcal.formats.table import Table, has_title, read_table, write_csv
from simcal.risk.simm import RISK_CLASSES, Sensitivity, Simm

if TYPE_CHECKING:
    from simcal.simulation.valuation import Valuation

_TITLES = ("ProductClass", "RiskType", "Qualifier", "Bucket", "Label1", "Label2", "Amount")
# Rows that differ in one of these belong to different margins.
_APART = ("portfolio_id", "im_model", "collect_regulations", "post_regulations")
_NAMES = (*Sensitivity._fields, "amount_currency", "amount_usd", *_APART)
_SPELLINGS = {letters(word): word for word in (*RISK_CLASSES, "RatesFX", "Equity", "Credit", "Commodity")}


def read_crif(
    path: PathLike, currency: str | None = None, **options: Unpack[TableOptions]
) -> list[Sensitivity]:
    """Read one netting set's sensitivities, as `Simm.margin` takes them. `row` picks one of several sets.

    `currency` is that of the margin. It may be left out if all amounts are in US dollars.
    """
    table = read_table(
        path,
        lambda row: has_title(row, "risk_type") + has_title(row, "qualifier"),
        f"the columns {', '.join(_TITLES)}",
        layout=Layout.of(options, _NAMES),
    )
    for column in filter(None, map(table.find, _APART)):
        if len({cell.casefold() for cell in column.cells}) > 1:
            raise InputError(f"{path} has rows of several margins: {how_to_pick([column])}")
    product, risk, qualifier = (table.need(name) for name in Sensitivity._fields[:3])
    for column in (product, risk):
        column.require(column.cells != "", "is missing")
    labels = [
        column.map(lambda cell: "" if cell.lower() in MISSING else cell.removesuffix(".0"))
        if column
        else [""] * len(table)
        for column in map(table.find, ("bucket", "label1", "label2"))
    ]
    kinds = [column.map(lambda cell: _SPELLINGS.get(letters(cell), cell)) for column in (product, risk)]
    rows = zip(*kinds, qualifier.cells, *labels, _amounts(table, currency).tolist(), strict=True)
    return [Sensitivity(*row) for row in rows]


def _amounts(table: Table, currency: str | None) -> np.ndarray:
    """Return each row's amount in `currency`. Those in another one count by their AmountUSD."""
    in_usd, currencies = table.find("amount_usd"), table.find("amount_currency")
    column = table.find("amount") or in_usd or table.need("amount")
    if in_usd and (column.title == in_usd.title or currencies is None):
        column, currencies = in_usd, in_usd.holding("USD")
    amounts = column.numbers()
    if currencies is not None:
        is_other = currencies.map(lambda cell: cell.upper() != str(currency or "USD").upper(), bool)
        if in_usd and str(currency).upper() == "USD":
            amounts[is_other] = in_usd[is_other].numbers()
        else:
            advice = (
                'give `currency` as that of the margin. Several currencies need "USD" and a column AmountUSD'
            )
            currencies.require(~is_other, f"is not {currency or 'USD'}: {advice}")
    column.require(np.isfinite(amounts), "is not a number")
    return amounts


def write_crif(sensitivities: Mapping[str, Iterable[Sensitivity]], simm: Simm, path: PathLike) -> None:
    """Write one date's sensitivities, given by netting set in the currency of `simm`."""
    rows = [(name, name, *row) for name, rows in sensitivities.items() for row in rows]
    table = pd.DataFrame(rows, columns=["TradeID", "PortfolioID", *_TITLES]).astype({"Amount": float})
    table = table.assign(AmountCurrency=simm.currency, AmountUSD=table["Amount"] / simm.usd, IMModel="SIMM")
    write_csv(table, path)


def write_day0_crif(valuation: Valuation, path: PathLike) -> dict[str, tuple[float, float]]:
    """Write a `valuation`'s day-0 sensitivities to `path` as CRIF, for its netting sets under `Simm`.

    The result maps each of those sets to the margin that we receive and the margin that we post.
    """
    sets = valuation.portfolio.netting_sets
    if not (simms := [each.initial_margin for each in sets if isinstance(each.initial_margin, Simm)]):
        raise InputError("a CRIF file needs a netting set whose initial_margin is a Simm, with its buckets")
    if len(units := {(each.currency, each.usd) for each in simms}) > 1:
        raise InputError(f"a book has one currency, but its Simms have `currency` and `usd` {sorted(units)}")
    from simcal.simulation.steps import day0_simm_rows

    found = day0_simm_rows(valuation)
    rows = {i: [row._replace(amount=row.amount.item()) for row in found[i]] for i in found}
    write_crif({sets[i].id: rows[i] for i in rows}, simms[0], path)
    return {sets[i].id: sets[i].initial_margin.margin(rows[i]) for i in rows}
