"""Numbers and dates as people write them. A cell that reads two ways is settled by the rest of its file."""

import datetime
import functools
import math
import re
import unicodedata
from collections.abc import Iterable

import dateutil.parser

from simcal.errors import InputError

MISSING = frozenset(["", "-", "--", "na", "n/a", "#n/a", "#n/a n/a", "nan", "null", "none"])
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
_SERIAL = re.compile(r"([2-7]\d{4})(?:[.,]0+)?")
_SERIAL_ZERO = datetime.date(1899, 12, 30)


@functools.lru_cache(1024)
def letters(title: str) -> str:
    """A title or keyword without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", title).casefold())


@functools.lru_cache(1024)
def key(title: str) -> str:
    """A title as it is matched: the `letters` outside its brackets, or else all of them."""
    outside = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", unicodedata.normalize("NFKC", title))
    return letters(outside) or letters(title)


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
        """NaN for a missing value. 20% is 0.2, and (5) and 5- are -5."""
        text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        if text.lower() in MISSING:
            return math.nan
        text = re.sub(r" ?[$€£¥₹] ?", "", text)
        text = _ACCOUNTANTS_MINUS.sub(lambda match: "-" + (match[1] or match[2]).strip(), text)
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
        if not (match := _DATE.fullmatch(cell)):
            return None
        day_first = False
        if parts := _YEAR_LAST.fullmatch(cell):
            first, second = int(parts[1]), int(parts[3])
            is_clear = max(first, second) > 12 or first == second
            # Only countries that put the day first write dates with points.
            if self._day_first is None and not is_clear and parts[2] != ".":
                raise InputError("may have the day or the month first: write dates as YYYY-MM-DD")
            day_first = self._day_first is not False
        return _parsed(match[1], day_first)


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
