"""The values in a scenario file: numbers and words as people type them, curves, and tables of terms."""

import contextlib
import dataclasses
import datetime
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import simcal
from simcal.errors import InputError
from simcal.files import user_path
from simcal.formats.cells import Spelling, tenor_of
from simcal.formats.curves import CurveTable, Maturity
from simcal.formats.faults import at
from simcal.formats.layout import TableOptions
from simcal.market.bootstrap import discount_curve, par_spreads, swap_curve, zero_curve
from simcal.market.curves import Curve
from simcal.market.dates import tenor
from simcal.market.rates import HullWhite

_BOOTSTRAPS: dict[str, Callable[..., Curve]] = {
    "zero_rates": zero_curve,
    "discount_factors": discount_curve,
    "swap_rates": swap_curve,
}
# A typed curve is in decimals. But rates and spreads above 20% fall with the maturity, so a curve that rises
# to there was most likely typed in percent.
_DISTRESSED = 0.2


def lowered(
    table: Any, allowed: Collection[str] | None = None, required: Collection[str] = ()
) -> dict[str, Any]:
    """Normalise and check a table's keys, which may be in any letter case, with - or a space for _."""
    if not isinstance(table, dict):
        raise InputError(f"must be a table of keys and values, not {table!r}")
    result = {}
    for written, value in table.items():
        name = re.sub("[- ]", "_", written.strip().lower())
        if allowed is not None and name not in allowed:
            raise InputError(f"unknown key {written!r}; the keys allowed here are {', '.join(allowed)}")
        if name in result:
            raise InputError(f"the key {name!r} is given twice")
        result[name] = value
    if missing := [name for name in required if name not in result]:
        raise InputError(f"needs the key{'s' * (len(missing) > 1)} {', '.join(missing)}")
    return result


def numbers(value: Any, tenors: bool = False) -> Any:
    """Convert numbers written as text, such as "2%" or "0,02", also within lists.

    With `tenors`, a tenor is left as it is.
    """
    if isinstance(value, list):
        return [numbers(item, tenors) for item in value]
    if tenors and tenor(value):
        return value
    if not (isinstance(value, str) and re.search(r"\d", value)):
        return word(value)
    try:
        return Spelling([]).number(value)
    except InputError as error:
        raise InputError(f"{value!r} {error}") from None


def whole(value: Any) -> Any:
    value = numbers(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def date_of(value: Any) -> datetime.date:
    text = value.isoformat()[:10] if isinstance(value, datetime.date) else str(value)
    try:
        date = Spelling([]).date(text)
    except InputError as error:
        raise InputError(f"{text!r} {error}") from None
    if date is None:
        raise InputError(f"{text!r} is not a date: write it as YYYY-MM-DD")
    return date


def file_in(folder: Path, written: str) -> Path:
    """Resolve a path that is written in a scenario file, and may be relative to that file's `folder`."""
    return folder / user_path(written.replace("\\", "/"))


def keywords(function: Callable[..., Any], table: Any, *required: str) -> dict[str, Any]:
    """Read a table of the `required` keys and of keywords of `function`, typed like their defaults."""
    options = [
        each for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY
    ]
    given = lowered(table, [*required, *(each.name for each in options)], required)
    for each in options:
        if type(given.get(each.name, each.default)) is not type(each.default):
            raise InputError(f"{each.name} must be like {each.default!r}, not {given[each.name]!r}")
    return {
        name: value if name in (*required, "calendar", "day_count") else word(value)
        for name, value in given.items()
    }


def file_and_options(given: Any, folder: Path, *further: str) -> tuple[Path, dict[str, Any]]:
    """Return the path and the options in "NAME" or { file = "NAME", ... }, which are those of every table."""
    options = lowered(
        {"file": given} if isinstance(given, str) else given,
        ("file", *further, *TableOptions.__annotations__),
        ["file"],
    )
    return file_in(folder, str(options.pop("file"))), options


@contextlib.contextmanager
def showing_options(given: Any) -> Iterator[None]:
    """Add where options go to an error that advises one, if only a file's name is `given`."""
    try:
        yield
    except InputError as error:
        if isinstance(given, str) and (option := re.search(r"`(\w+)`", str(error))):
            raise InputError(
                f'{error}. Here that is written {{ file = "{given}", {option[1]} = ... }}'
            ) from None
        raise


def is_file(quotes: Any) -> bool:
    return isinstance(quotes, str) or (isinstance(quotes, dict) and "file" in map(str.lower, quotes))


def _curve_table(quotes: Any, folder: Path, today: datetime.date | None) -> CurveTable:
    path, options = file_and_options(quotes, folder, "column")
    return CurveTable(path, options.pop("column", None), options, today)


def by_maturity(quotes: Any, kind: str, folder: Path, today: datetime.date | None) -> dict[Maturity, float]:
    """Read a table such as { 6M = 0.03, "1.5" = 0.032 }, or a file. `kind` is as in `CurveTable.values`."""
    if is_file(quotes):
        with showing_options(quotes):
            return _curve_table(quotes, folder, today).values(kind)
    if not isinstance(quotes, dict) or any(isinstance(value, dict) for value in quotes.values()):
        raise InputError(
            f'needs a file or a table by maturity, as in {{ 6M = 0.03, "1.5" = 0.032 }}, not {quotes!r}'
        )
    spelling = Spelling([list(quotes)])
    found = {_maturity(when, spelling): numbers(value) for when, value in quotes.items()}
    if len(found) < len(quotes):
        raise InputError(f"two of {', '.join(quotes)} are the same maturity: give one value for it")
    bare = [value for value in quotes.values() if isinstance(value, float)]
    if kind in ("rate", "spread") and len(bare) > 1 and _DISTRESSED < bare[-1] < 1 and bare[0] < bare[-1]:
        raise InputError(
            f'{bare[-1]:g} may be a percentage: write "{bare[-1]:g}%", or else "{100 * bare[-1]:g}%", '
            "and the others likewise"
        )
    return found


def _maturity(cell: str, spelling: Spelling) -> Any:
    return (
        tenor_of(cell)
        or spelling.date(cell)
        or (cell if re.search("[A-Za-z]", cell) else spelling.number(cell))
    )


def level(value: Any, folder: Path, today: datetime.date | None = None) -> Any:
    """Read a number or a curve. A curve has `values` or `averages` by `times`, or quotes by maturity."""
    if not isinstance(value, dict):
        return numbers(value)
    for name in lowered(value).keys() & _BOOTSTRAPS:
        options = keywords(_BOOTSTRAPS[name], value, name)
        kind = "discount factor" if name == "discount_factors" else "rate"
        return _BOOTSTRAPS[name](by_maturity(options.pop(name), kind, folder, today), today, **options)
    table = lowered(value, ("times", "values", "averages", *_BOOTSTRAPS), ["times"])
    if len(table) != 2:
        raise InputError("a curve needs times, and either values or averages (such as zero rates)")
    times, (kind, levels) = table.pop("times"), table.popitem()
    return (Curve if kind == "values" else Curve.from_averages)(numbers(times), numbers(levels))


def terms(kind: type, table: Any, folder: Path, today: datetime.date | None = None) -> dict[str, Any]:
    """Read a table of a dataclass's fields as its keywords."""
    fields = {field.name.lower(): field for field in dataclasses.fields(kind) if field.init}
    needed = [name for name, field in fields.items() if field.default is field.default_factory]
    return {
        fields[name].name: _term(name, value, folder, today)
        for name, value in lowered(table, fields, needed).items()
    }


def _term(name: str, value: Any, folder: Path, today: datetime.date | None) -> Any:
    with at(name):
        if name == "cds":
            return value  # `credit` has read it
        if name == "initial_margin":
            return initial_margin(value, folder)
        return value if re.search("currency|underlying", name) else level(value, folder, today)


def credit(table: Any, folder: Path, today: datetime.date | None, rate: float | Curve) -> Any:
    """Build a `Credit`. A file of CDS quotes may give the recovery, and upfronts become par spreads."""
    given = lowered(table)
    coupon = numbers(given.pop("coupon", None))
    if "cds" not in given:
        if coupon is not None:
            raise InputError("a coupon goes with `cds`, which then holds upfronts")
        return built(simcal.Credit, given, folder, today)
    with at("cds"), showing_options(given["cds"]):
        if is_file(given["cds"]):
            file = _curve_table(given["cds"], folder, today)
            if "recovery" not in given and file.holds("recovery"):
                if len(recoveries := set(file.values("recovery").values())) > 1:
                    raise InputError(
                        f"{file.source} has several recoveries: give one as recovery, beside cds"
                    )
                given["recovery"] = recoveries.pop()
            if coupon is None and file.quotes_upfronts:
                if not file.holds("coupon"):
                    raise InputError(
                        f"{file.source} has upfronts: give their coupon beside cds, as in coupon = 0.01"
                    )
                coupon = file.values("coupon")
            given["cds"] = file.values("spread" if coupon is None else "upfront")
        else:
            given["cds"] = by_maturity(given["cds"], "spread" if coupon is None else "upfront", folder, today)
        if coupon is not None and "recovery" in given:
            given["cds"] = par_spreads(given["cds"], coupon, numbers(given["recovery"]), rate, today)
    return built(simcal.Credit, given, folder, today)


def initial_margin(table: Any, folder: Path) -> Any:
    """Build a `Simm` if the table names a calibration file, and otherwise a `VarMargin`."""
    if "simm" not in lowered(table):
        return built(simcal.VarMargin, table, folder)
    further = "threshold", "exempt_principal", "day_counts"
    options = lowered(table, ("simm", "buckets", "currency", "usd", "version", *further))
    if not isinstance(options.get("buckets", {}), dict):
        raise InputError("buckets must be a table by underlying, as in { SPX = 11 }")
    options |= {name: str(options[name]) for name in options.keys() & {"simm", "currency", "version"}}
    file = file_in(folder, options.pop("simm"))
    return simcal.Simm(
        file, **options | {name: numbers(options[name]) for name in options.keys() & {"usd", "threshold"}}
    )


def rate_model(table: Any, rate: Curve, folder: Path) -> HullWhite:
    """Build a rate model from `reversion` and `vol`, or fit it to `swaption_vols`.

    Those are written as in { 5Yx10Y = 0.009 }.
    """
    if "swaption_vols" not in (given := lowered(table)):
        return built(HullWhite, table, folder)
    options = lowered(given, ("swaption_vols", "reversion", "piecewise", "every", "day_count"), ["reversion"])
    vols = {}
    for written, vol in lowered(options.pop("swaption_vols")).items():
        if len(parts := written.replace("_", "").split("x")) != 2:
            raise InputError(
                f"write a swaption as its expiry x the swap's length, as in 5Yx10Y, not {written!r}"
            )
        vols[_maturity(parts[0], Spelling([])), _maturity(parts[1], Spelling([]))] = numbers(vol)
    day_count = options.pop("day_count", "ACT/365")
    return HullWhite.fit(
        vols, rate, day_count=day_count, **{name: numbers(value) for name, value in options.items()}
    )


def built(kind: type, table: Any, folder: Path, today: datetime.date | None = None) -> Any:
    """Make an object of the dataclass `kind` from a table of its fields. It checks its own values."""
    return kind(**terms(kind, table, folder, today))
