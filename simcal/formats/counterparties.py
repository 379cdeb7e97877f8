"""Counterparties, their limits and their margin agreements, from tables. docs/limits.md has the columns."""

from __future__ import annotations

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from simcal.errors import InputError, number, one_of
from simcal.files import PathLike
from simcal.formats.cells import MISSING, Spelling, key, listed, tenor_of
from simcal.formats.column import SPREAD_SIZES, Column
from simcal.formats.faults import Faults
from simcal.formats.layout import Layout, TableOptions, titled
from simcal.formats.portfolio import holds_data, refuse_other_unit
from simcal.formats.table import has_title, read_table
from simcal.formats.trade_rows import FLAGS
from simcal.risk.simm import Simm
from simcal.trades.limits import LATER, End, checked_limits
from simcal.trades.netting import MAX_LEVELS, Collateral, Counterparty, Credit, NettingSet, VarMargin

Limits = dict[str, dict[End, float]]
_COUNTERPARTY = "counterparty counterparty_id counterparty_name cpty"
_COLLATERAL = [each.name for each in dataclasses.fields(Collateral)]
# Each table's names, with the other titles that they go by.
_FIRM_TITLES = {"counterparty": f"{_COUNTERPARTY} name id", "parent": "parent parent_id group"}
_FIRM_TITLES |= {
    "hazard": "hazard hazard_rate",
    "recovery": "recovery recovery_rate",
    "cds": "cds cds_spread",
}
_FIRM_TITLES |= {name: name for name in ("underlying", "elasticity", "jump", "shares_threshold")}
_LIMIT_TITLES = {"counterparty": f"{_COUNTERPARTY} name", "tenor": "tenor bucket", "limit": "limit pfe_limit"}
_SET_TITLES = {"netting_set": "netting_set netting_set_id id", "counterparty": _COUNTERPARTY}
_SET_TITLES |= {name: name for name in (*_COLLATERAL, "break_date", "im_threshold", "im_quantile")}
_SET_TITLES |= {
    "collateral": "collateral csa",
    "minimum_transfer": "minimum_transfer minimum_transfer_amount mta",
}
_SET_TITLES |= {
    "margin_period_days": "margin_period_days mpor_days",
    "initial_margin": "initial_margin im_model",
}
_WORDS = ("netting_set", "counterparty", "parent", "underlying", "currency", "flows", "initial_margin")
_RATES = ("hazard", "cds", "spread", "own_spread")
_UNLIMITED = ("inf", "infinite", "infinity", "unlimited")
_CASES: dict[str, Callable[[str], str]] = {"flows": str.lower, "currency": str.upper}
_USUAL_CDS = "5Y"
_FAULTY = object()  # in place of a cell that could not be read


def read_limits(path: PathLike, ignore: Sequence[str] = (), **options: Unpack[TableOptions]) -> Limits:
    """Read limits on PFE by counterparty and tenor, with a row for each limit or a column for each tenor."""
    found, faults, names = Limits(), Faults(), dict[str, str]()
    for place, row in _rows(path, _LIMIT_TITLES, "limit", ignore, options, faults):
        with faults.noting(place):
            name = names.setdefault(row["counterparty"].casefold(), row["counterparty"])
            if "tenor" in row and "limit" not in row:
                raise InputError("the limit is missing")
            given = row.get("by tenor", {}) | (
                {row.get("tenor", LATER): row["limit"]} if "limit" in row else {}
            )
            for end, size in checked_limits(repr(name), given):
                if end in found.setdefault(name, {}):
                    raise InputError(f"{name!r} has two limits up to {end}: give one for each tenor")
                found[name][end] = size
    faults.refuse()
    return found


def read_counterparties(
    path: PathLike,
    limits: Limits | None = None,
    ignore: Sequence[str] = (),
    **options: Unpack[TableOptions],
) -> dict[str, Counterparty]:
    """Read counterparties by name, with their parents and credit. `limits` are as from `read_limits`."""
    terms, faults = dict[str, dict[str, Any]](), Faults()
    for place, row in _rows(path, _FIRM_TITLES, "cds", ignore, options, faults):
        with faults.noting(place):
            if (name := row.pop("counterparty")).casefold() in map(str.casefold, terms):
                raise InputError(f"{name!r} is listed twice")
            terms[name] = {each: row.pop(each) for each in row.keys() & {"parent", "shares_threshold"}}
            if cds := row.pop("by tenor", {}) | ({_USUAL_CDS: row.pop("cds")} if "cds" in row else {}):
                row["cds"] = cds
            if row and "recovery" not in row:
                raise InputError("the credit needs a recovery, such as 40%")
            terms[name]["credit"] = Credit(**row) if row else None
    found = {}
    with faults.noting(str(path)):
        found = with_parents(terms, limits or {})
    faults.refuse()
    return found


def with_parents(terms: Mapping[str, Mapping[str, Any]], limits: Limits) -> dict[str, Counterparty]:
    """Build counterparties from their keywords, in which a parent is a name."""
    faults, found, further = Faults(), dict[str, Counterparty](), {}
    for name, own in limits.items():
        with faults.noting("limits"):
            further[known_name(name, terms)] = own

    def built(name: str, below: tuple[str, ...]) -> Counterparty:
        if name in below or len(below) > MAX_LEVELS:
            raise InputError(
                f"the parents of {listed(sorted(below))} form a circle, or over {MAX_LEVELS} levels"
            )
        if name not in found:
            own = dict(terms[name])
            if own.get("parent") is not None:
                own["parent"] = built(known_name(str(own["parent"]), terms), (*below, name))
            if name in further and own.setdefault("limits", further[name]) != further[name]:
                raise InputError(f"{name!r} has limits in two places: keep one of them")
            found[name] = Counterparty(name, **own)
        return found[name]

    for name in terms:
        with faults.noting():
            built(name, ())
    faults.refuse()
    return found


def known_name(written: str, names: Collection[str]) -> str:
    """Return a counterparty's name as it is listed. A misspelt one would silently escape its limits."""
    if written in names:
        return written
    for name in (name for name in names if name.casefold() == written.strip().casefold()):
        return name
    raise InputError(
        f"{written!r} is not among the counterparties ({listed(names, 8)}): add it, or correct the name"
    )


def counterparty_named(name: str, counterparties: Mapping[str, Counterparty]) -> Counterparty:
    """Return the listed one. Where none is listed, any name is a counterparty without terms."""
    return counterparties[known_name(name, counterparties)] if counterparties else Counterparty(name)


def read_netting_sets(
    path: PathLike,
    counterparties: Mapping[str, Counterparty] | None = None,
    simm: Simm | None = None,
    ignore: Sequence[str] = (),
    **options: Unpack[TableOptions],
) -> list[NettingSet]:
    """Read a netting set with its margin agreement from each row. `simm` serves the rows that ask for it."""
    found, faults, spellings = dict[str, NettingSet](), Faults(), dict[str, str]()
    for place, row in _rows(path, _SET_TITLES, "", ignore, options, faults):
        with faults.noting(place):
            id, name, break_date = (
                row.pop(each, None) for each in ("netting_set", "counterparty", "break_date")
            )
            if id.casefold() in found:
                raise InputError(f"{id!r} is listed twice")
            firm: Any = name and counterparty_named(
                spellings.setdefault(name.casefold(), name), counterparties or {}
            )
            if (is_margined := row.pop("collateral", None)) == "" and row:
                raise InputError(
                    "it has margin terms, but does not say whether it has collateral: write yes or no"
                )
            collateral = _collateral(row, simm) if is_margined or (is_margined is None and row) else None
            found[id.casefold()] = NettingSet(id, firm, collateral, break_date=break_date)
    faults.refuse()
    return list(found.values())


def _collateral(row: dict[str, Any], simm: Simm | None) -> Collateral:
    terms = {name.removeprefix("im_"): row.pop(name) for name in row.keys() & {"im_threshold", "im_quantile"}}
    kind = one_of("initial_margin", row.pop("initial_margin", "none").lower(), ("var", "simm", "none", "no"))
    if kind == "var":
        row["initial_margin"] = VarMargin(**terms)
    elif kind == "simm":
        if simm is None:
            raise InputError("SIMM needs its calibration: give it as `simm` beside this file")
        row["initial_margin"] = own = copy.copy(simm)
        own.threshold = number("im_threshold", terms.get("threshold", simm.threshold), 0)
    elif any(terms.values()):
        raise InputError("im_threshold and im_quantile need an initial_margin, which is simm or var")
    row |= {name: case(row[name]) for name, case in _CASES.items() if name in row}
    return Collateral(**row)


def _rows(
    path: PathLike,
    titles: Mapping[str, str],
    by_tenor: str,
    ignore: Sequence[str],
    options: TableOptions,
    faults: Faults,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place of each sound row, and its filled cells by name. The first of the `titles` is needed.

    A column with a tenor in its title holds the name `by_tenor`, and those cells come as "by tenor".
    """
    first, wanted = next(iter(titles)), f"the columns {listed(titles)}"

    def is_header(row: list[str]) -> int:
        return has_title(row, titles[first]) * sum(has_title(row, each) for each in titles.values())

    table = read_table(path, is_header, wanted, layout=Layout.of(options, titles, by_tenor))
    columns: dict[tuple[str, Any], Column] = {(first, None): table.need(titles[first])}
    columns |= {(name, None): column for name, each in titles.items() if (column := table.find(each))}
    known, written = {each.title for each in columns.values()}, [each.title for each in table.columns]
    known |= {
        written[i]
        for title in ([ignore] if isinstance(ignore, str) else ignore)
        for i in titled(title, written)
    }
    for column in (each for each in table.columns if each.title not in known and holds_data(each)):
        words = [each.replace("_", "[ _]?") for each in reversed(titles.get(by_tenor, "").split())]
        end = re.sub(rf"[(\[].*?[)\]]|{'|'.join(words)}|[_:]", " ", column.title, flags=re.IGNORECASE).strip()
        if by_tenor and (tenor := LATER if key(end) == LATER else tenor_of(end)):
            if (
                columns.setdefault((by_tenor, tenor), own := table.layout.decoded(by_tenor, column))
                is not own
            ):
                faults.found.append(f"{path} has two columns for {tenor}: keep one of them")
        else:
            faults.found.append(
                f"{path}: the column {column.title!r} is none of {listed(titles)}. Name it, as in `columns` "
                f'{{"NAME": "{column.title}"}}, or leave it out with `ignore`'
            )
    cells = {name: _cells(name[0], column, faults) for name, column in columns.items()}
    for i, row_number in enumerate(table.columns[0].rows):
        row, place = dict[str, Any](), f"{path}, row {row_number}"
        for (name, tenor), values in cells.items():
            if values[i] is not None:
                (row.setdefault("by tenor", {}) if tenor else row)[tenor or name] = values[i]
        if first not in row:
            faults.found.append(f"{place}: the {first.replace('_', ' ')} is missing")
        elif not any(values[i] is _FAULTY for values in cells.values()):
            yield place, row


def _cells(name: str, column: Column, faults: Faults) -> list[Any]:
    """Return each cell's value: None if it is empty, and _FAULTY if it is among the `faults`."""
    empty = "" if name == "collateral" else None  # an empty cell there differs from having no such column
    found: list[Any] = [empty if cell.lower() in MISSING else _FAULTY for cell in column.cells]
    units = ["decimal"]
    with faults.noting():
        refuse_other_unit(column, name)
        if name in _RATES:
            units = column.plausible_units(SPREAD_SIZES)
        for i in np.flatnonzero([each is _FAULTY for each in found]):
            with faults.noting():
                found[i] = _value(name, column[i : i + 1], units)
    return found


def _value(name: str, cell: Column, units: list[str]) -> Any:
    text = cell.cells[0]
    if name in _WORDS:
        return text
    if name in ("collateral", "shares_threshold"):
        cell.require(np.array([text.lower() in FLAGS]), "is neither yes nor no")
        return FLAGS[text.lower()]
    if name in ("tenor", "break_date"):
        return cell.map(lambda each: when_of(each, cell.spelling, cell.unit))[0]
    if name.endswith("threshold") and text.lower() in _UNLIMITED:
        return math.inf
    return float(
        (cell.rates(units, f'`unit` as {{{{"{name}": "{{}}"}}}}') if name in _RATES else cell.numbers())[0]
    )


def when_of(cell: str, spelling: Spelling, unit: str = "") -> Any:
    """Return a tenor, a date, a number of years or of the `unit`, or LATER."""
    if cell.strip().lower() == LATER:
        return LATER
    in_unit = tenor_of(cell + unit[0]) if unit in ("days", "weeks", "months") else None
    if found := in_unit or tenor_of(cell) or spelling.date(cell):
        return found
    if not re.search(r"\d", cell):
        raise InputError("is not a tenor such as 6M, a date, or a number of years")
    return spelling.number(cell)
