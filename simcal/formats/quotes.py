"""Option quotes from CSV, Excel, yfinance chains and ORE market data files."""

import contextlib
import datetime
from typing import Any

import numpy as np
import pandas as pd

from simcal.errors import InputError
from simcal.formats import quote_axes
from simcal.formats.quote_layouts import EXPIRIES, STRIKES, Columns, read_columns
from simcal.formats.quote_values import quoted_values
from simcal.formats.table import Column, PathLike
from simcal.kernels.black import implied_vol, intrinsic_value
from simcal.market.curves import Curve, Market
from simcal.market.dates import as_date
from simcal.market.parity import implied_forwards
from simcal.market.quotes import Quotes

_SAME = 0.02  # spots or forwards further apart belong to another date or underlying
_FAR = 20  # a vol this many times off the median is in another unit, or a placeholder


def read_quotes(
    path: PathLike,
    *,
    date: datetime.date | str | None = None,
    underlying: str | None = None,
    spot: float | None = None,
    rate: float | Curve | None = None,
    dividend: float | Curve | None = None,
    sheet: str | None = None,
) -> Quotes:
    """Read one underlying's quotes on one date, as European implied vols. docs/quotes.md lists the layouts.

    `date` and `underlying` pick among several in the file, and `date` supplies day 0 where the file has none.
    `spot`, `rate` and `dividend` (continuous decimals) replace the file's. A forward that the file states,
    or that put-call parity implies, is always kept. The result counts what was left out and notes what was
    assumed: print it.
    """
    Market(100 if spot is None else spot, rate or 0.0, dividend or 0.0)  # checks the three
    reading = _Reading(str(path))
    columns = read_columns(path, sheet, reading.notes)
    columns, underlying = _one_underlying(columns, underlying)
    columns, today = _one_date(columns, None if date is None else as_date(date), reading.notes)
    with np.errstate(all="ignore"):
        reading.load(columns, today, spot, {"rate": rate, "dividend": dividend})
        reading.drop_bad_prices()
        reading.find_forwards()
        reading.find_vols()
    return Quotes(
        **{n: reading.rows[n].to_numpy() for n in ("expiry", "strike", "forward", "bid", "ask", "discount")},
        vol=reading.rows.mid.to_numpy(),
        spot=reading.spot,
        date=today,
        underlying=underlying,
        left_out=reading.left_out,
        notes=("Quotes are treated as European.", *reading.notes),
    )


def _pick(columns: Columns, name: str, values: np.ndarray, wanted: Any, shown: Any) -> Columns:
    """The rows with the wanted value, or with the only one."""
    distinct, first = np.unique(values, return_index=True)
    if (len(distinct) > 1) if wanted is None else (wanted not in distinct):
        choices = ", ".join(str(each)[:30] for each in shown[first[:20]]) + ", ..." * (len(first) > 20)
        problem = f"more than one {name}" if wanted is None else f"no quotes for the {name} {wanted}"
        raise InputError(
            f"{columns[name].source} has {problem}: give `{name}` (--{name}) as one of {choices}"
        )
    keep = values == (distinct[0] if wanted is None else wanted)
    return {each: column[keep] for each, column in columns.items()}


def _one_underlying(columns: Columns, wanted: str | None) -> tuple[Columns, str | None]:
    if "underlying" not in columns:
        return columns, wanted
    names = columns["underlying"].cells
    if "currency" in columns:  # ORE also lists equities that have no options
        quoted = pd.Series(names).isin(set(names[columns["strike"].cells != ""])).to_numpy()
        columns, names = {name: column[quoted] for name, column in columns.items()}, names[quoted]
        if not len(names):
            raise InputError(f"{columns['strike'].source} has no option quotes")
    elif len(names) > 1 and len(set(names)) == len(names) and wanted not in names:
        return columns, wanted  # these name the contracts
    columns = _pick(
        columns, "underlying", columns["underlying"].map(str.upper), wanted and wanted.upper(), names
    )
    if "currency" in columns:
        currency = columns["currency"]
        currency.require(
            currency.cells == currency.cells[0], f"is not {currency.cells[0]}: quanto is not modelled"
        )
    return columns, columns["underlying"].cells[0] or wanted


def _one_date(
    columns: Columns, wanted: datetime.date | None, notes: list[str]
) -> tuple[Columns, datetime.date | None]:
    if "date" in columns:
        dates = columns["date"].dates()
        columns = _pick(columns, "date", dates, wanted and np.datetime64(wanted), dates)
        return columns, wanted or dates[0].item()
    if wanted is None and "last trade" in columns and (traded := columns["last trade"].cells != "").any():
        wanted = columns["last trade"][traded].dates().max().item()
        notes.append(f"The date is that of the latest trade, {wanted}.")
    if wanted is None and "years" in columns and "expiry" in columns:
        with contextlib.suppress(InputError):  # the dates are not needed, so they need not be readable
            dates, years = columns["expiry"].dates().astype(int), columns["years"].numbers()
            for start in (dates - 365 * years, dates - 365.25 * years):
                if (abs(start - start[0].round()) < 0.01).all() and 0 < start[0] < 1e5:
                    return columns, np.datetime64(round(start[0]), "D").item()
    return columns, wanted


def _known(column: Column, name: str) -> np.ndarray:
    """Numbers that may be missing, but must otherwise be sensible."""
    values = column.numbers()
    if name.startswith(("rate", "dividend")):
        column.require(
            ~(abs(values) >= 0.5), "is not a rate in decimals: write 0.02 or 2%, or put % in the title"
        )
    else:
        column.require(~(values <= 0), "must be above 0")
        column.require(~(values > 2) | (name != "discount"), "is not a discount factor")
    return values


class _Reading:
    """The rows of a file on their way to vols."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.notes: list[str] = []
        self.left_out: dict[str, int] = {}
        self.rows = pd.DataFrame()
        self.spot: float | None = None

    def drop(self, bad: Any, reason: str) -> None:
        if count := int(bad.sum()):
            self.left_out[reason] = self.left_out.get(reason, 0) + count
            self.rows = self.rows[~bad].copy()
        if self.rows.empty:
            reasons = "; ".join(f"left out {count:,}: {reason}" for reason, count in self.left_out.items())
            raise InputError(f"{self.source} has no usable quotes; {reasons}")

    def load(self, columns: Columns, today: datetime.date | None, spot: float | None, given: dict) -> None:
        self.spot = spot
        if spot is None and "spot" in columns and np.isfinite(spots := _known(columns["spot"], "spot")).any():
            self.spot = float(np.nanmedian(spots))
            columns["spot"].require(
                ~(abs(spots / self.spot - 1) > _SAME), f"is not the others' {self.spot:g}"
            )
        pillars = {}
        if "currency" in columns:
            pillars = {name: _pillars(columns, name, today) for name in ("dividend", "forward")}
            columns = {name: column[columns["strike"].cells != ""] for name, column in columns.items()}
        if not (name := next((name for name in EXPIRIES if name in columns), None)):
            columns["contract"].refuse(0, "does not give an expiry, and there is no expiry column")
        if not len(columns[name].cells):
            raise InputError(f"{self.source} has no option quotes on {today}")
        rows = pd.DataFrame({"expiry": quote_axes.expiries(columns[name], name, today, self.notes)})
        rows["side"] = quote_axes.sides(columns["type"]) if "type" in columns else 0.0
        for name in ("forward", "discount", "rate", "dividend"):
            rows[name] = _known(columns[name], name) if name in columns else np.nan
        if "forward" in columns:
            gaps = abs(rows.forward / rows.groupby("expiry").forward.transform("median") - 1).to_numpy()
            columns["forward"].require(~(gaps > _SAME), "is not the forward on the expiry's other rows")
        if (points := pillars.get("dividend")) is not None:
            rows["dividend"] = Curve.from_averages(*points).integral(rows.expiry) / rows.expiry
        if (points := pillars.get("forward")) is not None and self.spot:
            carry = Curve.from_averages(points[0], np.log(points[1] / self.spot) / points[0])
            rows["forward"] = self.spot * np.exp(carry.integral(rows.expiry))
        for name, curve in given.items():
            if curve is not None:
                rows[name] = Curve.of(name, curve, -50, 50).integral(rows.expiry) / rows.expiry
        if given["rate"] is not None:
            rows["discount"] = np.nan
        rows["discount"] = rows.discount.fillna(np.exp(-rows.rate * rows.expiry))
        name = next(name for name in (*STRIKES, "label") if name in columns)
        level = self.spot or (rows.forward.median() if rows.forward.notna().any() else None)
        rows["kind"], rows["strike"] = quote_axes.strike_labels(
            columns[name], name, rows.side.to_numpy(), level
        )
        if name == "label" and (rows.kind == "strike").any():
            self.notes.append("The matrix's labels are read as absolute strikes.")
        for kind in sorted(set(rows.kind) - {"strike"}):
            self.notes.append(f"Strikes given as {kind} are read as {_KINDS[kind]}.")
        self.rows = rows.join(quoted_values(columns, rows, self.notes))

    def drop_bad_prices(self) -> None:
        self.drop(self.rows.expiry <= 0, "expired")
        self.drop(self.rows.two_sided & ~(self.rows.bid > 0), "no bid")
        self.drop(self.rows.two_sided & ~(self.rows.ask > 0), "no ask")
        self.drop(self.rows.bid > self.rows.ask, "crossed")
        self.drop(~(self.rows.mid > 0), "no quote")

    def find_forwards(self) -> None:
        """The file's, or else from put-call parity, or else from the spot and the rates."""
        rows = self.rows
        priced = rows[rows.is_price & (rows.kind == "strike") & rows.forward.isna()]
        implied = implied_forwards(priced.assign(price=priced.mid)) if len(priced) else priced
        if len(implied):
            what = "Forwards and discount factors" if priced.discount.isna().any() else "Forwards"
            self.notes.append(f"{what} are implied from put-call parity.")
            for name in ("forward", "discount"):
                rows[name] = rows[name].fillna(rows.expiry.map(implied[name]))
        rows["forward"] = rows.forward.fillna(rows.groupby("expiry").forward.transform("median"))
        if rows.forward.notna().any():
            self.drop(~(rows.forward > 0), "no forward for the expiry")
            rows = self.rows
        assumed = rows.forward.isna() | rows.is_price | (rows.kind == "spot delta")
        if (assumed & rows.discount.isna()).any():
            if rows.discount.notna().any():
                self.drop(assumed & rows.discount.isna(), "no rate")
                rows = self.rows
            elif self.spot or rows.is_price.any():
                self.notes.append("No rate is given, so it is taken as 0: give `rate` (--rate) otherwise.")
        relative = rows.kind.isin(["moneyness", "log moneyness", "delta"]) & ~rows.is_price
        if self.spot is None and rows.forward.isna().any() and relative.all():
            self.spot = 100.0
            self.notes.append("No spot is given, so it is taken as 100: give `spot` (--spot) otherwise.")
        if self.spot is None and (rows.forward.isna() | rows.kind.str.startswith("spot")).any():
            raise InputError(
                f"{self.source} needs the spot for these quotes: give `spot` (--spot), or add a column"
            )
        if rows.forward.isna().any():
            if rows.dividend.isna().any():
                self.notes.append(
                    "Forwards come from the spot and the rate, with no dividends where none are given."
                )
            rows["forward"] = (
                self.spot * np.exp(-rows.dividend.fillna(0) * rows.expiry) / rows.discount.fillna(1)
            )

    def find_vols(self) -> None:
        rows = self.rows
        if (rows.is_price & rows.kind.str.endswith("delta")).any():
            raise InputError(
                f"{self.source} has prices by delta, which do not give a strike: quote vols instead"
            )
        rows["strike"] = quote_axes.strikes(
            rows.kind.to_numpy(),
            rows.strike.to_numpy(),
            rows.forward.to_numpy(),
            self.spot or np.nan,
            rows.discount.fillna(1).to_numpy(),
            (rows.mid * np.sqrt(rows.expiry)).to_numpy(),
        )
        self.drop(~((rows.strike > 0) & np.isfinite(rows.strike / rows.forward)), "no strike has this delta")
        if self.rows.is_price.any():
            self._invert()
        typical = self.rows.mid.median()
        self.drop(
            abs(np.log(self.rows.mid / typical)) > np.log(_FAR), f"vol over {_FAR} times off the median"
        )
        rows = self.rows
        outside = (rows.side > 0) == (rows.strike >= rows.forward)
        has_twin = (outside & (rows.side != 0)).groupby([rows.expiry, rows.strike]).transform("any")
        self.drop(~outside & (rows.side != 0) & has_twin, "in the money, beside an out-of-the-money quote")
        self.drop(self.rows.duplicated(["expiry", "strike", "mid"]), "duplicate")
        if repeats := self.rows.duplicated(["expiry", "strike"]).sum():
            self.notes.append(
                f"{repeats:,} quotes repeat an expiry and strike with another vol; all are kept."
            )
        self._check_level()

    def _invert(self) -> None:
        rows = self.rows
        intrinsic = intrinsic_value(rows.forward, rows.strike, rows.side > 0) * rows.discount.fillna(1)
        self.drop(rows.is_price & (rows.mid <= intrinsic), "below intrinsic")
        rows = self.rows
        terms = {name: rows[name].to_numpy() for name in ("forward", "strike", "expiry")}
        for name in ("bid", "ask", "mid"):
            vols = implied_vol(
                (rows[name] / rows.discount.fillna(1)).to_numpy(), **terms, call=rows.side.to_numpy() > 0
            )
            rows[name] = np.where(rows.is_price, vols, rows[name])
        # A bid below the intrinsic value leaves the vol unbounded below.
        rows.loc[rows.two_sided & rows.bid.isna(), "bid"] = 0.0
        self.drop(~(rows.mid > 0), "above the price of any vol")

    def _check_level(self) -> None:
        moneyness = self.rows.strike / self.rows.forward
        if moneyness.min() > 3 or moneyness.max() < 1 / 3:
            raise InputError(
                f"{self.source} has strikes from {self.rows.strike.min():g} to {self.rows.strike.max():g} "
                f"around a forward of {self.rows.forward.median():g}: check the spot, or "
                'title the column "moneyness"'
            )


_KINDS = {
    "moneyness": "strike / forward",
    "spot moneyness": "strike / spot",
    "log moneyness": "ln(strike / forward)",
    "delta": "Black's forward delta, without premium adjustment",
    "spot delta": "Black's spot delta, without premium adjustment",
}


def _pillars(
    columns: Columns, name: str, today: datetime.date | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """The times and values of a curve in an ORE file."""
    given = columns[f"{name} pillar"].cells != ""
    if not given.any():
        return None
    times = quote_axes.expiries(columns["expiry"][given], "years", today, [])
    points = pd.Series(_known(columns[f"{name} pillar"][given], name), times)[times > 0].dropna()
    points = points.groupby(level=0).mean()
    return (points.index.to_numpy(), points.to_numpy()) if len(points) else None
