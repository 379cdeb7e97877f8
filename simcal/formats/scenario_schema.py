"""The keys of a scenario file. docs/scenario-file.md describes them."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import re
import tomllib
from collections.abc import Collection
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator

from simcal.errors import InputError
from simcal.formats.cells import Spelling
from simcal.formats.sheets import PathLike, read_bytes, text_of
from simcal.market.curves import Curve
from simcal.market.grid import Grid

FORMAT = 1
MAX_BYTES = 10 * 10**6
MAX_DEPTH = 32


def lowered(
    table: Any, allowed: Collection[str] | None = None, required: Collection[str] = ()
) -> dict[str, Any]:
    """A table whose keys may be in any letter case, with - or a space for _."""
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


def _numbers(value: Any) -> Any:
    """Numbers that were written as text, such as "2%" or "0,02", also within lists."""
    if isinstance(value, list):
        return [_numbers(item) for item in value]
    if not (isinstance(value, str) and re.search(r"\d", value)):
        return _word(value)
    try:
        return Spelling([]).number(value)
    except InputError as error:
        raise InputError(f"{value!r} {error}") from None


def _whole(value: Any) -> Any:
    value = _numbers(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _level(value: Any) -> Any:
    """A number, or a curve of `values` that are flat between `times`, or of `averages` from day 0."""
    if not isinstance(value, dict):
        return _numbers(value)
    table = lowered(value, ("times", "values", "averages"), ["times"])
    if len(table) != 2:
        raise InputError("a curve needs times, and either values or averages (such as zero rates)")
    times, (kind, levels) = table.pop("times"), table.popitem()
    return (Curve if kind == "values" else Curve.from_averages)(_numbers(times), _numbers(levels))


def _date(value: Any) -> datetime.date:
    text = value.isoformat()[:10] if isinstance(value, datetime.date) else str(value)
    try:
        date = Spelling([]).date(text)
    except InputError as error:
        raise InputError(f"{text!r} {error}") from None
    if date is None:
        raise InputError(f"{text!r} is not a date: write it as YYYY-MM-DD")
    return date


def _grid(value: Any) -> Grid:
    if not isinstance(value, dict):
        return Grid.of(_word(value))
    table = lowered(value, ("expiries", "z", "moneyness"), ["expiries"])
    return Grid(**{name: _numbers(each) for name, each in table.items()})


def built(kind: type, table: Any) -> Any:
    """A dataclass, which checks its own values, from a table of its fields."""
    fields = dataclasses.fields(kind)
    table = lowered(
        table, [f.name for f in fields], [f.name for f in fields if f.default is dataclasses.MISSING]
    )
    return kind(**{name: _level(value) for name, value in table.items()})


def _terms(name: str, table: Any) -> Any:
    import simcal

    return built(getattr(simcal, name), table)


def _options(table: Any) -> dict[str, Any]:
    """The keywords of a calibrator. Those of a plug-in are passed on as they are."""
    options = lowered(table)
    for name in options.keys() & {"fixed", "bounds"}:
        options[name] = {param: _numbers(value) for param, value in lowered(options[name]).items()}
    return options | {name: _word(options[name]) for name in options.keys() & {"curve", "pricer", "weights"}}


Number = Annotated[float, Field(strict=True), BeforeValidator(_numbers)]
Whole = Annotated[int, Field(strict=True), BeforeValidator(_whole)]
Word = Annotated[str, BeforeValidator(_word)]
Level = Annotated[Any, BeforeValidator(_level)]
Credit = Annotated[Any, BeforeValidator(functools.partial(_terms, "Credit"))]


class Section(pydantic.BaseModel):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _keys(cls, table: Any) -> dict[str, Any]:
        fields = cls.model_fields
        if isinstance(table, str) and "file" in fields:
            table = {"file": table}
        allowed = None if cls.model_config.get("extra") == "allow" else fields
        return _options(lowered(table, allowed, [name for name in fields if fields[name].is_required()]))


class ModelSection(Section, extra="allow"):
    name: str


class CalibratorSection(Section, extra="allow"):
    name: str = "direct"
    model: str = "heston"


class MarketSection(Section):
    date: Annotated[Any, BeforeValidator(_date)] = None
    spot: Number | None = None
    rate: Level = None
    dividend: Level = None
    drift: Level = None


class ReadingSection(Section):
    """The keywords of `read_quotes` that are not the market's."""

    sheet: str | None = None
    columns: dict[str, str] | None = None
    expiry: Any = None
    exercise: str | None = None
    delta: str | None = None
    atm: str | None = None
    butterfly: str | None = None


class QuotesSection(ReadingSection):
    file: str
    expiries: tuple[Number, Number] | None = None
    z: tuple[Number, Number] | None = None
    all_quotes: bool = False
    curve: str | None = None
    weights: str | None = None
    fixed: dict[str, Number] | None = None
    bounds: dict[str, tuple[Number, Number]] | None = None


class UnderlyingSection(Section):
    model: ModelSection | None = None
    quotes: QuotesSection | None = None
    market: MarketSection = MarketSection()


class NettingSetSection(Section):
    counterparty: Credit = None
    collateral: Annotated[Any, BeforeValidator(functools.partial(_terms, "Collateral"))] = None


class PortfolioSection(Section):
    file: str | None = None
    sheet: str | None = None
    trades: list[dict[str, Any]] = []
    netting_sets: dict[str, NettingSetSection] = {}
    own_credit: Credit = None
    funding: Annotated[Any, BeforeValidator(functools.partial(_terms, "Funding"))] = None
    pricing: Annotated[Any, BeforeValidator(functools.partial(_terms, "Pricing"))] = None
    quantile: Number | None = None
    integration: Word | None = None


class ScenarioSection(UnderlyingSection):
    paths: Whole
    times: Any
    seed: Whole = 0
    steps_per_year: Whole = 250
    grid: Annotated[Any, PlainValidator(_grid)] = "default"
    underlying: str | None = None
    underlyings: dict[str, UnderlyingSection] = {}
    correlation: Annotated[Any, BeforeValidator(_numbers)] = None
    driver_correlation: Annotated[Any, BeforeValidator(_numbers)] = None
    vol_correlation: Annotated[Any, BeforeValidator(_numbers)] = None
    calibrator: CalibratorSection | None = None
    portfolio: PortfolioSection | None = None
    monitor: Whole = 0
    keep: list[Word] | None = None
    chunk_size: Whole | None = None
    format: Whole = FORMAT


def read_sections(path: PathLike) -> ScenarioSection:
    text = text_of(read_bytes(path, MAX_BYTES), str(path))
    try:
        if re.search(rf"(?:\.[^.=,\n]+){{{MAX_DEPTH}}}|(?:[\[{{][^\[\]{{}}]*){{{MAX_DEPTH}}}", text):
            raise InputError(f"{path} is nested more than {MAX_DEPTH} deep")
        sections = ScenarioSection.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = f": {text.split(chr(10))[int(place[1]) - 1].strip()[:80]!r}" if place else ""
        raise InputError(
            f"{path} is not valid TOML: {error}{line}. Write key = value, with a decimal point in numbers, "
            "quotation marks around text, dates as YYYY-MM-DD, and # before a title or remark"
        ) from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = first.get("ctx", {}).get("error") or f"{first['msg']}, not {str(first['input'])[:60]!r}"
        place_and_problem = filter(None, [str(path), ".".join(map(str, first["loc"])), str(problem)])
        raise InputError(": ".join(place_and_problem)) from None
    except InputError:
        raise
    except ValueError:  # Python refuses to read an integer of thousands of digits
        raise InputError(f"{path} has a number with too many digits") from None
    if sections.format != FORMAT:
        raise InputError(f"{path} has format {sections.format}, and this simcal reads format {FORMAT}")
    return sections
