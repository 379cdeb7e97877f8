"""The elements of ORE's XML files, which remember what has been read so that nothing is ignored."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar
from xml.etree.ElementTree import Element

from simcal.errors import InputError, number
from simcal.files import PathLike
from simcal.market.dates import as_date
from simcal.xml_files import read_xml

Choice = TypeVar("Choice")
_FLAGS = dict.fromkeys(["true", "yes", "y", "1"], True) | dict.fromkeys(["false", "no", "n", "0"], False)
_SERIAL_ZERO = datetime.date(1899, 12, 30)


class Node:
    """An element whose fields are read by path, such as "OptionData/LongShort".

    As in ORE, an empty field is the same as a missing one. A field without a default is required.
    """

    def __init__(self, element: Element, read: set[Element] | None = None) -> None:
        self.element, self._read = element, set() if read is None else read

    @classmethod
    def of_file(cls, path: PathLike, root: str) -> Node:
        """Return the root of a file, which must have this tag."""
        if (element := read_xml(path)).tag != root:
            raise InputError(f"{path} starts with <{element.tag}>, but this file of ORE's has <{root}>")
        return cls(element)

    def all(self, path: str) -> list[Node]:
        return [Node(each, self._read) for each in self.element.iterfind(path)]

    def has(self, path: str) -> bool:
        return any(text.strip() for each in self.element.iterfind(path) for text in each.itertext())

    def child(self, path: str) -> Node:
        if not self.has(path):
            raise InputError(f"{self.element.tag} needs {path}")
        return self.all(path)[0]

    def text(self, path: str = ".", default: str | None = None) -> str:
        found = self.element.find(path)
        if found is not None and (text := (found.text or "").strip()):
            self._read.add(found)
            return text
        if default is None:
            raise InputError(f"{self.element.tag} needs {'a value' if path == '.' else path}")
        return default

    def _refusal(self, path: str, problem: str) -> InputError:
        return InputError(f"{self.element.tag if path == '.' else path} {self.text(path)[:40]!r} {problem}")

    def number(self, path: str = ".", default: float | None = None) -> float:
        if not (text := self.text(path, None if default is None else "")) and default is not None:
            return default
        try:
            return number(path, float(text))
        except ValueError:
            raise self._refusal(path, "is not a number such as 1250.5") from None

    def positive(self, path: str) -> float:
        return number(path, self.number(path), 0, above=True)

    def numbers(self, path: str) -> tuple[float, ...]:
        return tuple(each.number() for each in self.all(path))

    def choice(self, path: str, choices: Mapping[str, Choice], default: str | None = None) -> Choice:
        """Return what `choices` has for the field's word, in any letter case."""
        word = self.text(path, default).casefold()
        for name, meaning in choices.items():
            if name.casefold() == word:
                return meaning
        raise self._refusal(path, f"is not one that simcal reads ({', '.join(choices)})")

    def flag(self, path: str, default: bool = False) -> bool:
        return self.choice(path, _FLAGS, str(default))

    def date(self, path: str = ".") -> datetime.date:
        """Read a date as ORE does: the year first, or the day first, or a spreadsheet's serial number."""
        text = self.text(path)
        try:
            if re.fullmatch(r"\d{3,6}", text):
                return as_date(_SERIAL_ZERO + datetime.timedelta(int(text)))
            parts = re.split("[-/.:]", text)
            if len(parts) == 3 and len(parts[0]) == 2:
                parts.reverse()
                if len(parts[0]) == 2:
                    parts[0] = ("19" if int(parts[0]) > 80 else "20") + parts[0]
            return as_date("-".join(parts))
        except ValueError:
            raise self._refusal(path, "is not a date: write it as YYYY-MM-DD") from None

    def accept(self, path: str, *values: str | float) -> None:
        """Allow a field that holds one of the `values` under which it changes nothing."""
        if not self.has(path):
            return
        if isinstance(values[0], str):
            self.choice(path, dict.fromkeys(map(str, values)))
        elif (self.flag(path) if isinstance(values[0], bool) else self.number(path)) not in values:
            raise self._refusal(path, "is not supported")

    def skip(self, *paths: str) -> None:
        """Allow fields that change no payment, whatever they hold."""
        for path in paths:
            self._read.update(inner for each in self.element.iterfind(path) for inner in each.iter())

    def check_all_read(self) -> None:
        """Refuse the first field or attribute below this element that nothing has read."""
        for path in self._unread(self.element, ""):
            raise InputError(f"simcal does not read its {path}")

    def _unread(self, element: Element, above: str) -> Iterator[str]:
        for child in element:
            if (child.text or "").strip() and child not in self._read:
                yield above + child.tag
            # Attributes such as startDate make a field change with time.
            yield from (f"{above}{child.tag}/@{name}" for name, text in child.items() if text.strip())
            yield from self._unread(child, f"{above}{child.tag}/")
