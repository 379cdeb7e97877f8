"""Which columns of a quote file hold its quotes, whether they are vols or prices, and in which unit."""

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats.quote_layouts import Columns
from simcal.formats.table import Column


def quoted_values(columns: Columns, rows: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """bid, ask and mid (vols in decimals, or prices), and the flags is_price and two_sided.

    `rows` has each quote's expiry, strike and side. A bid and an ask win over a single figure, which may
    be a stale last trade, and at equal rank vols win over prices.
    """
    columns = {name: column for name, column in columns.items() if (column.cells != "").any()}
    source = next(iter(columns.values())).source
    if bare := [name for name in ("bid", "ask", "mid") if name in columns]:
        unit = _unit_of_bare(columns, columns[bare[-1]], rows)
        notes.append(f"The {' and '.join(bare)} columns are read as {unit}s.")
        columns = {unit if name == "mid" else f"{name} {unit}": columns[name] for name in bare} | columns
    sided = [unit for unit in ("vol", "price") if f"bid {unit}" in columns and f"ask {unit}" in columns]
    units = [*sided, *(unit for unit in ("vol", "price") if unit in columns)]
    if not units:
        raise InputError(f"{source} needs values in a column named vol or price, or in both bid and ask")
    unit = "vol" if "vol" in units and not rows.side.any() else units[0]
    names = (f"bid {unit}", f"ask {unit}") if unit in sided else (unit,)
    values = np.array([columns[name].numbers() for name in names])
    is_price = np.full(len(rows), unit == "price")
    if unit == "vol":
        values /= _vol_scale(columns[names[-1]], values[-1], notes)
    if "currency" in columns and unit == "vol" and "price" in columns:  # ORE has one or the other on a row
        is_price = np.isnan(values[0])
        values[0, is_price] = columns["price"].numbers()[is_price]
    if (is_price & (rows.side == 0)).any():
        raise InputError(f"{source} has prices, so each row needs a type: call or put")
    bid, ask = values if unit in sided else (np.nan, np.nan)
    return pd.DataFrame(
        {"bid": bid, "ask": ask, "mid": values.mean(axis=0), "is_price": is_price, "two_sided": unit in sided}
    )


def _vol_scale(column: Column, values: np.ndarray, notes: list[str]) -> int:
    signed = column.map(lambda cell: "%" in cell, bool)
    if column.titled_percent or not (plain := (values > 0) & ~signed).any():
        return 1
    typical = np.median(values[plain])
    if typical >= 2 and (typical <= 4 or signed.any()):
        column.refuse(
            (plain & (values >= 2)).argmax(), "may be a decimal or a percentage: write % after each vol"
        )
    if typical > 4:
        notes.append("Vols are read as percentages.")
    return 100 if typical > 4 else 1


def _unit_of_bare(columns: Columns, column: Column, rows: pd.DataFrame) -> str:
    """Whether columns titled only bid, ask or mid hold vols or prices."""
    values = column.numbers()
    if column.titled_percent or any("%" in cell for cell in column.cells):
        return "vol"
    for unit, other in (("vol", "price"), ("price", "vol")):
        if unit in columns and (ratios := np.log(columns[unit].numbers() / values)).size:
            ratios = abs(ratios[np.isfinite(ratios)])
            if len(ratios) and (np.median(ratios) < 0.2 or unit == "vol"):
                return unit if np.median(ratios) < 0.2 else other
    smiles = rows.assign(value=values)[values > 0].sort_values("strike").groupby(["expiry", "side"]).value
    shape = smiles.agg(["first", "last", "min", "max", "size"]).query("size > 1").reset_index()
    # Prices fall away to one end of the strikes. Where vols vary as much, they turn up again.
    steep = (shape["max"] > 3 * shape["min"]) & (shape[["first", "last"]].min(axis=1) <= 1.05 * shape["min"])
    steep &= shape["max"] > 1e-3 * rows.strike.median()
    if not rows.side.any() and not steep.mean() > 0.5:
        return "vol"
    sloped = (shape["first"] - shape["last"]) * shape.side > 0
    if rows.side.any() and not sloped.mean() < 0.8 and (not steep.mean() < 0.5 or (shape.side < 0).any()):
        return "price"
    raise InputError(
        f"{column.source}: the column {column.title!r} may hold vols or prices: title the columns "
        "bid_vol and ask_vol (or vol), or bid_price and ask_price (or price) with a type"
    )
