"""Numbers and dates as people write them. A cell that reads two ways is settled by the rest of its file."""

import contextlib
import datetime
import functools
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import dateutil.parser
import pandas as pd

from simcal.errors import InputError
from simcal.market.dates import DAYS_PER_YEAR, tenor, tenor_years

MISSING = frozenset(["", ".", "-", "--", "nd", "na", "n/a", "#n/a", "#n/a n/a", "nan", "null", "none"])
PER_UNIT = {"decimal": 1, "%": 100, "bp": 10_000}
TENOR = re.compile(
    r"(\d{1,5}(?:[.,]\d{1,6})?)[ _-]?(d|w|m|y)(?:ays?|eeks?|ks?|onths?|ths?|os?|ears?|rs?)? ?", re.IGNORECASE
)
_PER_YEAR = {"y": 1, "m": 12, "w": DAYS_PER_YEAR / 7, "d": DAYS_PER_YEAR}
_NAMED_TENORS = {"ON": "1D", "O/N": "1D", "OVERNIGHT": "1D", "TN": "2D", "T/N": "2D", "SW": "1W"}
_LONGEST_TENOR = 200  # years, beyond which a date may overflow
# 1,234 and 1.234 are each a thousand in one country and about one in another.
TWO_WAYS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_LAKHS = r"[1-9]\d?(?:,\d\d)+,\d{3}"
_NUMBER = {
    mark: rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other}'\u2019 ]\d{{3}})+|{indian}\d+|(?=[{mark}]\d))"
    rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    for mark, other, indian in ((".", ",", _LAKHS + "|"), (",", ".", ""))
}
_ACCOUNTANTS_MINUS = re.compile(r"^\(([^()+-]+)\)$|^([^()+-]+)-$")
_TIME = r"(?:,?[T ]\d{1,2}:\d\d[\w:. +\-]{0,24})?"
_YEAR_LAST = re.compile(rf"^(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|\d\d){_TIME}$", re.MULTILINE)
_DATE = re.compile(
    rf"(\d{{8}}|\d+[-/.]\d+[-/.]\d+|(?=.*[A-Za-z]{{3}})[\w ,./-]{{6,30}}?)(?:(?<=\d{{8}})[.,]0)?{_TIME}"
)
_WRITTEN_DATE = re.compile(
    r"(?:(?:19|20)\d\d[01]\d[0-3]\d|\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d\d(?:\d\d)?"
    r"|\d\d?[- ]?[A-Za-z]{3,9}[- ]?\d{2,4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4})(?:$|[T ,])"
)
_SERIAL = re.compile(r"([2-7]\d{4})(?:[.,]0+)?")
_SINCE_1970 = re.compile(r"(1\d{9})(?:\d{3})?(?:\.0+)?")  # seconds or milliseconds
_ORDER = "give `day_first` as true or false, or write dates as YYYY-MM-DD"
_SERIAL_ZERO = datetime.date(1899, 12, 30)


@functools.lru_cache(1024)
def letters(title: str) -> str:
    """Strip a title or keyword of its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", title).casefold())


@functools.lru_cache(1024)
def key(title: str) -> str:
    """Reduce a title to what is matched: the `letters` outside its brackets, or else all of them."""
    outside = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", unicodedata.normalize("NFKC", title))
    return letters(outside) or letters(title)


def words(title: str) -> list[str]:
    """Return the words of a title such as "ZeroRate_bp", in lower case."""
    return [each.lower() for each in re.findall("[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", title)]


def listed(titles: Iterable[str], most: int = 40) -> str:
    shown = [title[:40] for title in titles if title]
    return ", ".join(shown[:most]) + ", ..." * (len(shown) > most)


def unit_in_cell(cell: str) -> str:
    """Return "%" or "bp" if a number is written with it, and else an empty text."""
    return (
        "%" if "%" in cell or "\N{FULLWIDTH PERCENT SIGN}" in cell else "bp" if "bp" in cell.lower() else ""
    )


def as_cell(value: Any, number_format: str = "") -> str:
    """Write a typed value as text that reads only one way."""
    if isinstance(value, str):
        return value
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    if "%" in number_format and isinstance(value, int | float):
        # A sign in quotation marks or after a backslash is only text, and the number is shown as it is.
        is_scaled = "%" in re.sub(r'"[^"]*"|\\.', "", number_format)
        return as_cell(round(100 * value, 12) if is_scaled else value) + "%"
    text = str(value).removesuffix(".0")
    return text + "0" if re.fullmatch(TWO_WAYS, text) else text


def tenor_of(cell: str) -> str | float | None:
    """Return a tenor such as "1 Mo" or "1 yr 6 mths" as "1M" or "1Y6M", a broken one in years, or None."""
    cell = _NAMED_TENORS.get(cell.upper(), cell)
    if not cell or TENOR.sub("", cell):
        return None
    counts = dict.fromkeys(_PER_YEAR, 0.0)
    for count, letter in TENOR.findall(cell):
        counts[letter.lower()] += float(count.replace(",", "."))
    years = sum(count / _PER_YEAR[letter] for letter, count in counts.items())
    if years > _LONGEST_TENOR or not all(count.is_integer() for count in counts.values()):
        return years
    return "".join(f"{count:.0f}{letter.upper()}" for letter, count in counts.items() if count) or "0D"


class Spelling:
    """Reads the cells of one file. `commas` says that commas separate its fields.

    `day_first` is the order of day and month where the user knows it. The cells may not contradict it.
    """

    def __init__(
        self, columns: Iterable[Iterable[str]], commas: bool = True, day_first: bool | None = None
    ) -> None:
        self._columns, self.commas, self._given_day_first = columns, commas, day_first

    def _lines(self) -> Iterable[str]:
        return ("\n".join(column) for column in self._columns)

    @functools.cached_property
    def _decimal_mark(self) -> str | None:
        """The mark that the file's other numbers prove, "" if they prove none, and None if both."""
        proven = ""
        for mark in ".,":
            proof = re.compile(
                rf"^(?!{TWO_WAYS} ?%?$)(?=[^{mark}\n]*[{mark}]){_NUMBER[mark]} ?%?$", re.MULTILINE
            )
            proven += mark * any(mark in lines and proof.search(lines) for lines in self._lines())
        return proven if len(proven) < 2 else None

    @functools.cached_property
    def _proven_day_first(self) -> bool | None:
        found = [(int(m[1]), int(m[3])) for lines in self._lines() for m in _YEAR_LAST.finditer(lines)]
        proofs = {first > 12 for first, second in found if (first > 12) != (second > 12)}
        if len(proofs) > 1:
            raise InputError("is among dates with the day first and with the month first: write YYYY-MM-DD")
        return next(iter(proofs), None)

    @property
    def _day_first(self) -> bool | None:
        proven, given = self._proven_day_first, self._given_day_first
        if given is not None and proven not in (None, given):
            raise InputError(
                f"is among dates with the {'day' if proven else 'month'} first, against the order that "
                "`day_first` or the date asked for gives: correct that"
            )
        return proven if given is None else given

    def learn_order(self, cells: Iterable[str], known: datetime.date) -> None:
        """Settle the order of day and month, if nothing else does and one order finds `known` in `cells`."""
        pairs = {
            (int(m[1]), int(m[3]))
            for m in map(_YEAR_LAST.fullmatch, set(cells))
            if m and m[2] != "." and int(m[4]) % 100 == known.year % 100
        }
        day_first, month_first = (known.day, known.month) in pairs, (known.month, known.day) in pairs
        with contextlib.suppress(InputError):  # the cell that is read names the cause
            if day_first != month_first and self._day_first is None:
                self._given_day_first = day_first

    @staticmethod
    def is_written_date(cell: str) -> bool:
        """Return whether a cell is a date by its look, in whichever order, and could be no usual number."""
        return bool(_WRITTEN_DATE.match(cell))

    def number(self, cell: str) -> float:
        """Read a cell as a number, or NaN if it is missing.

        20% is 0.2, 20bp is 0.002, and (5) and 5- are -5.
        """
        text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        if text.lower() in MISSING:
            return math.nan
        text = re.sub(r" ?[$€£¥₹] ?", "", text)
        text = _ACCOUNTANTS_MINUS.sub(lambda match: "-" + (match[1] or match[2]).strip(), text)
        scale = PER_UNIT.get(unit_in_cell(text), 1)
        text = re.sub(r"\s*(%|bps?)$", "", text, flags=re.IGNORECASE)
        marks = [mark for mark in ".," if re.fullmatch(_NUMBER[mark], text)]
        if re.fullmatch(TWO_WAYS, text):
            usual = self.commas and "." in text and self._decimal_mark != ","
            marks = ["." if usual else self._decimal_mark or ""]
            if not marks[0]:
                whole = re.sub("[.,]", "", text)
                raise InputError(f"may have a decimal or a thousands mark: write {text}0 or {whole}")
        if not marks:
            raise InputError("is not a number")
        value = float(re.sub(rf"[^\d{marks[0]}eE+-]", "", text).replace(",", ".")) / scale
        if not math.isfinite(value):
            raise InputError("is too large")
        return value

    def date(self, cell: str) -> datetime.date | None:
        """Read a cell as a date, or None if it does not look like one. A time of day is ignored."""
        if serial := _SERIAL.fullmatch(cell):
            return _SERIAL_ZERO + datetime.timedelta(int(serial[1]))
        if seconds := _SINCE_1970.fullmatch(cell):
            return datetime.datetime.fromtimestamp(int(seconds[1]), datetime.UTC).date()
        if not (match := _DATE.fullmatch(cell)):
            return None
        day_first = False
        if parts := _YEAR_LAST.fullmatch(cell):
            first, second = int(parts[1]), int(parts[3])
            is_clear = max(first, second) > 12 or first == second
            # Only countries that put the day first write dates with points.
            if self._day_first is None and not is_clear and parts[2] != ".":
                raise InputError(f"may have the day or the month first: {_ORDER}")
            day_first = self._day_first is not False
        return _parsed(match[1], day_first)


def years_of(cell: str, spelling: Spelling, today: datetime.date | None, unit: str = "y") -> float:
    """Return a date, a tenor such as 3M or 1Y6M, or a number of `unit`, in years from `today`."""
    if (written := tenor_of(cell)) is not None:
        if isinstance(written, float):
            return written
        if (period := tenor(written)) is not None:
            return tenor_years(period, today)
    if date := spelling.date(cell):
        if today is None:
            raise InputError("is a date, so the quotes' own date is needed: give `date` (--date)")
        return (date - today).days / DAYS_PER_YEAR
    if not re.fullmatch(r"[\d\s.,eE+-]+", cell):
        raise InputError("is not a date, a tenor such as 3M, or a number of years")
    return spelling.number(cell) / _PER_YEAR[unit]


@functools.lru_cache(4096)
def _parsed(text: str, day_first: bool) -> datetime.date | None:
    try:
        # A part that the text leaves out shows as a difference between two defaults.
        date, again = (
            dateutil.parser.parse(text, default=default, dayfirst=day_first, ignoretz=True).date()
            for default in (datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3))
        )
    except (ValueError, ArithmeticError):
        if re.search("[A-Za-z]", text):
            return None
        raise InputError("is not a date") from None
    if date == again and not 1900 <= date.year <= 2200:
        raise InputError("is not a date from 1900 to 2200")
    return date if date == again else None
