"""The keys of a scenario file. docs/scenario-file.md describes them."""

from __future__ import annotations

import re
import tomllib
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator

import simcal
from simcal.errors import InputError
from simcal.files import PathLike
from simcal.formats.faults import Faults
from simcal.formats.scenario.values import date_of, lowered, numbers, whole, word
from simcal.formats.sheets import read_bytes, text_of
from simcal.market.grid import AXES, Grid

FORMAT = 1
MAX_BYTES = 10 * 10**6
MAX_DEPTH = 32


def _grid(value: Any) -> Grid:
    if not isinstance(value, dict):
        return Grid.of(word(value))
    table = lowered(value, ("expiries", *AXES), ["expiries"])
    return Grid(**{name: numbers(each, tenors=name == "expiries") for name, each in table.items()})


def _stress(table: Any) -> Any:
    shifts = lowered(table, simcal.Stress.__dataclass_fields__)
    return simcal.Stress(
        **{
            field: {name: numbers(x) for name, x in shift.items()}
            if isinstance(shift, dict)
            else numbers(shift)
            for field, shift in shifts.items()
        }
    )


def _options(table: Any) -> dict[str, Any]:
    """Read the keywords of a calibrator. Those of a plug-in are passed on as they are."""
    options = lowered(table)
    for name in options.keys() & {"fixed", "bounds"}:
        options[name] = {param: numbers(value) for param, value in lowered(options[name]).items()}
    return options | {name: word(options[name]) for name in options.keys() & {"curve", "pricer", "weights"}}


Number = Annotated[float, Field(strict=True), BeforeValidator(numbers)]
Whole = Annotated[int, Field(strict=True), BeforeValidator(whole)]
Numbers = Annotated[Any, BeforeValidator(numbers)]
Date = Annotated[Any, BeforeValidator(date_of)]
Word = Annotated[str, BeforeValidator(word)]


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
    date: Date = None
    spot: Number | None = None
    rate: Any = None
    dividend: Any = None
    drift: Any = None
    cash_dividends: Any = None
    currency: str | None = None
    rate_model: Any = None
    foreign: str | None = None
    foreign_rate_model: Any = None


class CurrencySection(Section):
    rate: Any = None
    rate_model: Any = None


class TableSection(Section):
    """The options of every table."""

    sheet: str | None = None
    columns: dict[str, str] | None = None
    codes: dict[str, dict[str, Any]] | None = None
    unit: Any = None
    row: Any = None
    day_first: bool | None = None


class ConventionsSection(TableSection):
    """What quotes mean where their file does not say."""

    exercise: str | None = None
    delta: str | None = None
    atm: str | None = None
    butterfly: str | None = None


class ReadingSection(ConventionsSection):
    """The keywords of `read_quotes` that are not the market's."""

    expiry: Any = None


class RealWorldSection(ConventionsSection):
    history: str | None = None
    closes: str | None = None
    model: str | None = None
    underlying: str | None = None
    period: tuple[Date, Date] | None = None
    splits: dict[str, Number] | None = None
    cash_dividends: dict[str, Number] | None = None
    borrow: str | None = None
    drift: Any = None


class QuotesSection(ReadingSection):
    file: str
    expiries: tuple[Number, Number] | None = None
    z: tuple[Number, Number] | None = None
    all_quotes: bool = False
    anchor: bool = True
    curve: str | None = None
    weights: str | None = None
    fixed: dict[str, Number] | None = None
    bounds: dict[str, tuple[Number, Number]] | None = None


class UnderlyingSection(Section):
    model: ModelSection | None = None
    quotes: QuotesSection | None = None
    market: MarketSection = MarketSection()
    real_world: RealWorldSection | None = None


class NettingSetSection(Section):
    counterparty: Any = None
    collateral: Any = None
    break_date: Any = None


class BookSection(TableSection):
    """The keys of [portfolio] that are not keywords of `Portfolio`."""

    file: str | None = None
    ignore: list[str] | str | None = None
    fixings: Any = None
    calendars: dict[str, str] | str | None = None
    trades: list[dict[str, Any]] = []
    netting_sets: dict[str, NettingSetSection] = {}
    agreements: Any = None
    counterparties: Any = None
    limits: Any = None


class PortfolioSection(BookSection):
    """Its terms, such as `own_credit`, are still tables here, since they may need day 0 and the rate."""

    own_credit: Any = None
    funding: Any = None
    pricing: Any = None
    capital: Any = None
    quantile: Number | None = None
    integration: Word | None = None
    first_to_default: bool | None = None
    pfe_buckets: list[Any] | None = None
    pfe_quantiles: Numbers = None


class ScenarioSection(UnderlyingSection):
    paths: Whole
    times: Any
    seed: Whole = 0
    steps_per_year: Whole = 250
    grid: Annotated[Any, PlainValidator(_grid)] = "default"
    underlying: str | None = None
    underlyings: dict[str, UnderlyingSection] = {}
    correlation: Any = None
    driver_correlation: Any = None
    vol_correlation: Any = None
    currency: str | None = None
    currencies: dict[str, CurrencySection] = {}
    rate_correlation: dict[str, dict[str, Number]] = {}
    calibrator: CalibratorSection | None = None
    portfolio: PortfolioSection | None = None
    stresses: dict[str, Annotated[Any, BeforeValidator(_stress)]] = {}
    monitor: Whole = 0
    keep: list[Word] | None = None
    what_if: bool = True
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
        faults = Faults()
        for each in error.errors():
            problem = each.get("ctx", {}).get("error") or f"{each['msg']}, not {str(each['input'])[:60]!r}"
            faults.found.append(
                ": ".join(filter(None, [str(path), ".".join(map(str, each["loc"])), str(problem)]))
            )
        faults.refuse()
    except InputError:
        raise
    except ValueError:  # Python refuses to read an integer of thousands of digits
        raise InputError(f"{path} has a number with too many digits") from None
    if sections.format != FORMAT:
        raise InputError(f"{path} has format {sections.format}, and this simcal reads format {FORMAT}")
    return sections
