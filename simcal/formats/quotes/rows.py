"""The cells of one underlying's quotes on one date, as the numbers of a `Chain`."""

import datetime
import re

import numpy as np
import pandas as pd
from dateutil.easter import easter

from simcal.errors import InputError
from simcal.formats.cells import unit_in_cell
from simcal.formats.column import Column
from simcal.formats.quotes import axes as quote_axes
from simcal.formats.quotes.ore import ore_years
from simcal.formats.quotes.titles import EXPIRIES, STRIKES, Columns
from simcal.market.curves import Curve
from simcal.market.dates import DAYS_PER_YEAR

_SAME = 0.02  # spots or forwards further apart belong to another date or underlying
_SETTLED_AT_THE_OPEN = ["SPX", "NDX", "RUT", "DJX", "VIX", "VIXW"]
_TRADING_DAY = 6.5 / 24
_LAST_TRADE = re.compile("last|ltp|最新", re.IGNORECASE)
_RARE_RATE = 0.2  # few markets with listed options have rates above 20%


def _checked_numbers(column: Column, name: str) -> np.ndarray:
    """Read numbers that may be missing, and refuse implausible ones. Vendors write a missing spot as 0."""
    values = column.numbers()
    if name == "dividend":  # ORE's are always decimals
        column.require(~(abs(values) >= 0.5), "is not a yield in decimals: write 0.02, or give `dividend`")
    elif name != "points":
        values = np.where((values == 0) & (name == "spot"), np.nan, values)
        column.require(~(values <= 0), "must be above 0")
        column.require(~(values > 2) | (name != "discount"), "is not a discount factor")
    return values


def has_no_unit(column: Column) -> bool:
    """Return whether neither the user, the title nor the cells say what unit a column is in."""
    return not (column.unit or column.scale not in (None, 1) or any(map(unit_in_cell, set(column.cells))))


def _rates(columns: Columns, name: str, notes: list[str]) -> np.ndarray:
    """Return the rates or the dividend yields as decimals."""
    column = columns[name]
    units = column.plausible_units()
    if has_no_unit(column) and np.nanmax(np.append(abs(values := column.numbers()), 0)) > 0:
        vols = next((columns[each] for each in ("vol", "ask_vol") if each in columns), None)
        if name == "dividend":
            # A large one may be an amount of cash, and a small one is in percent if the rate is.
            is_rate_decimal = "rate" not in columns or not has_no_unit(columns["rate"])
            is_rate_decimal = is_rate_decimal or columns["rate"].plausible_units() == ["decimal"]
            units = units if units == ["decimal"] and is_rate_decimal else ["decimal", "%"]
        elif "%" in units and np.nanmax(abs(values)) > _RARE_RATE and vols and _are_percentages(vols):
            units = ["%"]
        notes += ["The rates are read as percentages."] * (units == ["%"])
    return column.rates(units, f'`unit` as {{{{"{name}": "{{0}}"}}}} (--unit {name}={{0}})')


def _are_percentages(vols: Column) -> bool:
    """Return whether vols are bare numbers of percent, so that the file's other bare numbers are too."""
    values = vols.numbers()
    return bool(has_no_unit(vols) and (values > 0).any() and np.median(values[values > 0]) > 4)


def _unit(columns: Columns) -> np.ndarray | float:
    return columns["unit"].numbers() if "unit" in columns else 1.0


def spot_of(columns: Columns) -> float | None:
    """Return the file's one spot, from a column or from outside the table, or None."""
    for column in (columns[name] for name in ("spot", "stated_spot") if name in columns):
        if np.isfinite(spots := _checked_numbers(column, "spot") * _unit(columns)).any():
            spot = float(np.nanmedian(spots))
            column.require(~(abs(spots / spot - 1) > _SAME), f"is not the others' {spot:g}")
            return spot
    return None


def curves_of(columns: Columns, today: datetime.date | None, spot: float | None) -> dict[str, Curve]:
    """Build the curves of the `dividend` and of the forward's `growth` from the pillars in an ORE file."""
    curves = dict[str, Curve]()
    for name in ("dividend", "forward", "points"):
        if (column := columns.get(f"{name}_pillar")) is None or not (given := column.cells != "").any():
            continue
        times = ore_years(columns["expiry"][given], today)
        values = _checked_numbers(column[given], name) * (
            1 if name == "dividend" else columns["unit"][given].numbers()
        )
        points = pd.Series(values, times)[times > 0].dropna().groupby(level=0).mean()
        if len(points) and name == "dividend":
            curves[name] = Curve.from_averages(points.index, points)
        elif len(points) and spot:
            growth = np.log(points / spot + (name == "points")) / points.index
            curves["growth"] = Curve.from_averages(points.index, growth)
    return curves


def rows_of(
    columns: Columns,
    today: datetime.date | None,
    spot: float | None,
    curves: dict[str, Curve],
    notes: list[str],
) -> pd.DataFrame:
    """Read the cells into the table that `Chain` describes. `curves` replace the columns of their names."""
    rows = pd.DataFrame({"expiry": _expiries(columns, today, notes)})
    rows["side"] = quote_axes.sides(columns["type"]) if "type" in columns else 0.0
    for name in ("forward", "discount", "rate", "dividend"):
        if name in curves:
            rows[name] = curves[name].integral(rows.expiry) / rows.expiry
        else:
            is_used = name in columns and not (name == "discount" and "rate" in curves)
            if is_used and name in ("rate", "dividend"):
                rows[name] = _rates(columns, name, notes)
            else:
                rows[name] = _checked_numbers(columns[name], name) if is_used else np.nan
    if "forward" in columns:
        gaps = abs(rows.forward / rows.groupby("expiry").forward.transform("median") - 1).to_numpy()
        columns["forward"].require(~(gaps > _SAME), "is not the forward on the expiry's other rows")
    if "growth" in curves and spot:
        rows["forward"] = spot * np.exp(curves["growth"].integral(rows.expiry))
    rows["discount"] = rows.discount.fillna(np.exp(-rows.rate * rows.expiry))
    rows["in_forwards"] = columns["in_coins"].cells != "" if "in_coins" in columns else False
    name = next(name for name in (*STRIKES, "label") if name in columns)
    level = spot or (rows.forward.median() if rows.forward.notna().any() else None)
    rows = rows.assign(**quote_axes.strike_labels(columns[name], name, rows.side.to_numpy(), level))
    rows["strike"] *= np.where(rows.kind == "strike", _unit(columns), 1)
    if name == "label" and (rows.kind == "strike").any():
        notes.append("The matrix's labels are read as absolute strikes.")
    if name == "label" and "forward" in columns and columns.keys() & {"spot", "stated_spot"}:
        # Vendors' surfaces give the spot beside the forwards because their strikes are shares of it.
        rows["kind"] = rows.kind.replace("moneyness", "spot moneyness")
    return rows.assign(**_values(columns, rows, notes))


def _expiries(columns: Columns, today: datetime.date | None, notes: list[str]) -> np.ndarray:
    if "unit" in columns:  # only ORE's files have that column
        return ore_years(columns["expiry"], today)
    name = next(name for name in EXPIRIES if name in columns)
    if name == "expiry" and today is None and "days" in columns:
        name = "days"
    years = quote_axes.expiries(columns[name], name, today, notes)
    if name == "years" or today is None or not columns.keys() & {"root", "am_settlement", "us_listed"}:
        return years
    at_open = np.isin(columns.get("root", columns[name]).cells, _SETTLED_AT_THE_OPEN)
    if "am_settlement" in columns:
        flags = columns["am_settlement"].numbers()
        at_open = np.where(np.isnan(flags), at_open, flags == 1)
    if at_open.any():
        notes.append("Options that settle at the open expire 6.5 hours before those at the close.")
    if today.year <= 2015:
        # US options then bore the date of the Saturday after their last trading day, which is a Thursday
        # before Good Friday.
        dates = np.datetime64(today) + np.round(years * DAYS_PER_YEAR).astype("timedelta64[D]")
        for day in {*dates.tolist()}:
            if isinstance(day, datetime.date) and day.weekday() == 5:
                early = 2 if day + datetime.timedelta(1) == easter(day.year) else 1
                years = years - (dates == np.datetime64(day)) * early / DAYS_PER_YEAR
    return years - at_open * _TRADING_DAY / DAYS_PER_YEAR


def _values(columns: Columns, rows: pd.DataFrame, notes: list[str]) -> dict[str, np.ndarray]:
    """Return the quotes, from the prices or the vols as `_prices_are_better` decides."""
    columns = {name: column for name, column in columns.items() if (column.cells != "").any()}
    if bare := [name for name in ("bid", "ask", "mid") if name in columns]:
        unit = _unit_of_bare(columns, columns[bare[-1]], rows)
        notes.append(f"The {' and '.join(bare)} columns are read as {unit}s.")
        columns = {unit if name == "mid" else f"{name}_{unit}": columns[name] for name in bare} | columns
    sided = [unit for unit in ("vol", "price") if f"bid_{unit}" in columns and f"ask_{unit}" in columns]
    units = [*sided, *(unit for unit in ("vol", "price") if unit in columns)]
    source, blank = next(iter(columns.values())).source, np.full(len(rows), np.nan)
    if not units:
        raise InputError(f"{source} needs values in a column named vol or price, or in both bid and ask")

    def read(unit: str) -> np.ndarray:
        used = [columns[name] for name in ((f"bid_{unit}", f"ask_{unit}") if unit in sided else (unit,))]
        values = np.array([column.numbers() for column in used])
        is_level = ~rows.kind.isin(["risk reversal", "butterfly"]).to_numpy()
        return values * (
            _unit(columns) if unit == "price" else _vol_scale(used[-1], values[-1], is_level, notes)
        )

    unit = (
        "price" if "vol" not in units or ("price" in units and _prices_are_better(columns, rows)) else "vol"
    )
    values, is_price = read(unit), np.full(len(rows), unit == "price")
    price = read("price").mean(axis=0) if "price" in units and rows.side.any() else blank
    if "unit" in columns and unit == "vol":  # ORE has a vol or a price on each row
        is_price = np.isfinite(price)
        values[0, is_price] = price[is_price]
    if (is_price & (rows.side == 0)).any():
        titles = {
            name: columns[name].title for name in ("bid_price", "ask_price", "price") if name in columns
        }
        example = ", ".join(f'"put_{name}": "{title}"' for name, title in titles.items())
        raise InputError(
            f"{source} has prices, so each row needs a type: call or put. If all are puts, give "
            f"columns={{{example}}} (--column), or the same with call_ for calls. "
            "If a column tells, name it as type"
        )
    own_vol = columns["own_vol"].numbers() if "own_vol" in columns and unit == "price" else blank
    if (own_vol > 0).any() and np.median(own_vol[own_vol > 0]) > 4:
        own_vol = own_vol / 100
    bid, ask = values if unit in sided else (blank, blank)
    found = {"bid": bid, "ask": ask, "mid": values.mean(axis=0), "price": price, "own_vol": own_vol}
    return found | {"is_price": is_price, "two_sided": np.full(len(rows), unit in sided)}


def _prices_are_better(columns: Columns, rows: pd.DataFrame) -> bool:
    """Return whether to read the prices of a table that has vols too.

    A vendor's vols rest on its own forward, which is often just the spot. So a bid and an ask win, and so
    does one price where parity can give a forward that the file lacks, unless it may be an old trade.
    """
    if not rows.side.any() or "unit" in columns:
        return False
    if columns.keys() >= {"bid_price", "ask_price"}:
        return True
    has_pairs = (rows.groupby(["expiry", "strike"]).side.nunique() > 1).mean() > 0.5
    return bool(has_pairs) and "forward" not in columns and not _LAST_TRADE.search(columns["price"].title)


def _vol_scale(column: Column, values: np.ndarray, is_level: np.ndarray, notes: list[str]) -> float:
    """Return 0.01 if a column's plain numbers are percentages, and else 1. Refuse them if it is unclear."""
    signed = column.map(lambda cell: "%" in cell, bool)
    if (
        column.given_unit
        or column.titled_percent
        or column.scale not in (None, 1)
        or not (plain := is_level & (values > 0) & ~signed).any()
    ):
        return 1
    typical = np.median(values[plain])
    if typical >= 2 and (typical <= 4 or signed.any()):
        column.refuse(
            (plain & (values >= 2)).argmax(),
            'may be a decimal or a percentage: give `unit`, as in {"vol": "%"} (--unit vol=%)',
        )
    if typical > 500:
        column.refuse((plain & (values > 500)).argmax(), "is neither a decimal nor a percentage")
    notes += ["Vols are read as percentages."] * bool(typical > 4)
    return 0.01 if typical > 4 else 1


def _unit_of_bare(columns: Columns, column: Column, rows: pd.DataFrame) -> str:
    """Decide whether a column titled only bid, ask or mid holds a "price" or a "vol".

    It holds prices if rows have a type, unless it matches the vol column.

    Prices fall by a large factor towards one end of the strikes, and vols do not: the file must show that.
    """
    values = column.numbers()
    if column.titled_percent or any("%" in cell for cell in column.cells):
        return "vol"
    if "own_vol" in columns and (abs(columns["own_vol"].numbers() / values - 1) < 0.2).mean() > 0.5:
        return "vol"
    smiles = rows.assign(value=values)[values > 0].sort_values("strike").groupby(["expiry", "side"]).value
    shape = smiles.agg(["first", "last", "min", "max", "size"]).query("size > 1").reset_index()
    steep = (shape["max"] > 3 * shape["min"]) & (shape[["first", "last"]].min(axis=1) <= 1.05 * shape["min"])
    steep &= shape["max"] > 1e-3 * rows.strike.median()
    if not rows.side.any() and not steep.mean() > 0.5:
        return "vol"
    sloped = (shape["first"] - shape["last"]) * shape.side > 0
    if rows.side.any() and not sloped.mean() < 0.7 and (not steep.mean() < 0.5 or (shape.side < 0).any()):
        return "price"
    raise InputError(
        f"{column.source}: the column {column.title!r} may hold vols or prices: title the columns bid_vol "
        "and ask_vol (or vol), or bid_price and ask_price (or price) with a type, or name them with --column"
    )
