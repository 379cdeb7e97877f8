"""Numbers and dates as people write them. A cell that reads two ways is settled by the rest of its file."""

import contextlib
import datetime
import functools
import math
import re
import unicodedata
from collections.abc import Iterable

from simcal.errors import InputError

MISSING = frozenset(["", "-", "--", "na", "n/a", "#n/a", "#n/a n/a", "nan", "null", "none"])
# 1,234 and 1.234 are each a thousand in one country and about one in another.
TWO_WAYS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_NUMBER = {
    mark: rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+|\d+|(?=[{mark}]\d))"
    rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    for mark, other in (".,", ",.")
}
_TIME = r"(?:[T ]\d{1,2}:\d\d[\d:. +\-APMZUTC]{0,24})?"
_YEAR_FIRST = re.compile(r"(\d{4})([-/.]?)(\d\d|(?<=\D)\d)\2(\d\d|(?<=\D)\d)(?:[.,]0)?" + _TIME)
_YEAR_LAST = re.compile(rf"^(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|\d\d){_TIME}$", re.MULTILINE)
_MONTH_NAMES = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_SERIAL = re.compile(r"([2-7]\d{4})(?:[.,]0+)?")
_SERIAL_ZERO = datetime.date(1899, 12, 30)


@functools.lru_cache(1024)
def key(title: str) -> str:
    """A title or keyword without case, spaces, punctuation, or a unit in brackets."""
    plain = unicodedata.normalize("NFKC", title).casefold()
    return re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\W_]", "", plain)


class Spelling:
    """Reads the cells of one file. `commas` says that commas separate its fields."""

    def __init__(self, columns: Iterable[Iterable[str]], commas: bool = True) -> None:
        self._columns, self.commas = columns, commas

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
    def _day_first(self) -> bool | None:
        found = [(int(m[1]), int(m[3])) for lines in self._lines() for m in _YEAR_LAST.finditer(lines)]
        proofs = {first > 12 for first, second in found if (first > 12) != (second > 12)}
        if len(proofs) > 1:
            raise InputError("is among dates with the day first and with the month first: write YYYY-MM-DD")
        return next(iter(proofs), None)

    def number(self, cell: str) -> float:
        """NaN for a missing value. 20% is 0.2."""
        text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        if text.lower() in MISSING:
            return math.nan
        scale, text = 100 if text.endswith("%") else 1, text.removesuffix("%").rstrip()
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
        """None if the cell does not look like a date. A time of day is ignored."""
        if serial := _SERIAL.fullmatch(cell):
            return _SERIAL_ZERO + datetime.timedelta(int(serial[1]))
        if match := _YEAR_FIRST.fullmatch(cell):
            return _checked_date(int(match[1]), int(match[3]), int(match[4]))
        if match := _YEAR_LAST.fullmatch(cell):
            day, month, year = int(match[1]), int(match[3]), int(match[4])
            # Only countries that put the day first write dates with points.
            if self._day_first is None and match[2] != "." and day != month:
                raise InputError("may have the day or the month first: write dates as YYYY-MM-DD")
            if self._day_first is False:
                day, month = month, day
            return _checked_date(year + 2000 * (year < 100), month, day)
        if len(cell) < 30 and re.search("[A-Za-z]{3}", cell):
            words = " ".join(re.findall(r"\d+|[^\W\d]+", cell))
            for spelling in _MONTH_NAMES:
                with contextlib.suppress(ValueError):
                    return datetime.datetime.strptime(words, spelling).date()
        return None


def _checked_date(year: int, month: int, day: int) -> datetime.date:
    with contextlib.suppress(ValueError):
        if 1900 <= year <= 2200:
            return datetime.date(year, month, day)
    raise InputError("is not a date")
